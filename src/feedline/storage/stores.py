"""Object stores and web servers: the client for a URL, and errors that give no credential away."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

from feedline.core.errors import DataError, FeedlineError, UsageError, check_choice, needs_extra
from feedline.core.lazy import lazy

WEB_SCHEMES = ("https", "http")
SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", *WEB_SCHEMES)
#: The limit is on silence, not on a whole transfer, which may be of any size.
CLIENT = {"connect_timeout": "10s", "read_timeout": "30s", "timeout": "1h"}
RETRY = {
    "max_retries": 8,
    "retry_timeout": timedelta(minutes=2),
    "backoff": {"init_backoff": timedelta(milliseconds=100), "max_backoff": timedelta(seconds=10), "base": 2},
}
#: How each cloud's environment variables start, by how its schemes do.
VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_", "ab": "AZURE_"}
#: What s3fs, and so pandas, calls these options.
S3_SPELLINGS = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "anon": "skip_signature",
    "region_name": "region",
}
MAX_CAUSE = 400
MIN_SECRET = 6  # shorter values are flags such as "true"
CHANGED = "it has changed since it was opened"

_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+]*)://(?P<host>[^/?#]*)/*(?P<rest>.*)", re.DOTALL)
_USER = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?<=http://)[^/\s]*@|(?<=https://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s\"')]*")
_SECRET_NAME = re.compile("key|secret|token|password|credential|authorization|cookie|proxy_url", re.IGNORECASE)
_ENDPOINT = re.compile(r"(aws_|azure_storage_|azure_|google_)?(endpoint(_url)?(_s3)?|base_url)", re.IGNORECASE)
_SERVER_CODE = re.compile(r"<Code>(\w+)</Code>")
#: A forked child must not use its parent's connections, nor close them, so clients are kept for good, by process.
_clients: dict[tuple[int, str], Any] = {}


class StoreError(DataError):
    """The store, the network or the cache has failed, so no one record is to blame."""


class MissingError(StoreError):
    """There is no such object."""


class DeniedError(StoreError):
    """Which is also what S3 says of a missing object, to those who may not list the bucket."""


_KINDS = {"FileNotFoundError": MissingError, "PermissionDeniedError": DeniedError, "UnauthenticatedError": DeniedError}


def is_url(location: object) -> bool:
    return isinstance(location, str) and _URL.match(location) is not None


def without_credentials(text: str) -> str:
    """`text`, less the query string and the user and password of every URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def locate(url: str, options: Mapping[str, Any] | None = None) -> tuple[Store, str]:
    """The bucket or web server of `url`, and the key in it, which has no slash at either end."""
    parts = _URL.fullmatch(url)
    if parts is None:
        raise UsageError(f"{without_credentials(url)} is not a URL")
    scheme, host, key = parts["scheme"].lower(), parts["host"], parts["rest"]
    check_choice("URL scheme", scheme, SCHEMES)
    if not isinstance(options or {}, Mapping):
        raise UsageError("storage_options must be a dict, such as {'region': 'us-east-1'}")
    user = query = ""
    if scheme in WEB_SCHEMES:
        user, _, host = host.rpartition("@")
        key, _, query = key.partition("#")[0].partition("?")
        key = unquote(key)
    if ":" in host and ("@" in url or not host.rpartition(":")[2].isdigit()) and not (user or host.endswith("]")):
        raise UsageError(f"this {scheme}:// URL seems to hold a password: give credentials in storage_options")
    if not host:
        raise UsageError(f"this {scheme}:// URL names no bucket or server")
    return Store(f"{scheme}://{host}", options or {}, user, query), key.strip("/")


class Store:
    """A bucket or web server. `options` are obstore's, with its `client_options` and `retry_config` laid over ours."""

    def __init__(self, root: str, options: Mapping[str, Any], user: str = "", query: str = "") -> None:
        self.root, self._query = root, query
        self.is_web = root.partition(":")[0] in WEB_SCHEMES
        self.is_signed = bool(query)
        if root.startswith("s3"):
            spelt = {**options, **options.get("client_kwargs", {})}
            options = {S3_SPELLINGS.get(name, name): value for name, value in spelt.items() if name != "client_kwargs"}
        client: dict[str, Any] = CLIENT | dict(options.get("client_options") or {})
        self._options = {**options, "client_options": client}
        self._options["retry_config"] = RETRY | dict(options.get("retry_config") or {})
        if "http://" in (root[:7], self.endpoint[:7]):
            client.setdefault("allow_http", True)
        if user:
            login = base64.b64encode(unquote(user if ":" in user else f"{user}:").encode()).decode()
            client["default_headers"] = {**client.get("default_headers", {}), "Authorization": f"Basic {login}"}

    def __repr__(self) -> str:
        return f"Store({self.root!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and self._settings == other._settings

    def __hash__(self) -> int:
        return hash(self._settings)

    @lazy
    def endpoint(self) -> str:
        """The server that stands in for the cloud's own, if any."""
        settings = {**self._environment, **self._options.get("config", {}), **self._options}
        named = [str(v) for name, v in settings.items() if _ENDPOINT.fullmatch(name) and not self.is_web]
        return without_credentials(named[-1]) if named else ""

    @property
    def retries(self) -> int:
        return int(self._options["retry_config"]["max_retries"])

    @property
    def retry_seconds(self) -> float:
        return float(self._options["retry_config"]["retry_timeout"].total_seconds())

    @property
    def client(self) -> Any:
        """The obstore store, whose paths are keys. Use it inside `errors`."""
        name = os.getpid(), self._settings
        if name not in _clients:
            _clients.setdefault(name, self._connect())
        return _clients[name]

    @lazy
    def _settings(self) -> str:
        return repr((self.root, self._query, self._options, self._environment))

    @property
    def _environment(self) -> dict[str, str]:
        """The variables that the client reads."""
        prefix = VARIABLES.get(self.root[:2], "\0")
        return {name: value for name, value in os.environ.items() if name.startswith(prefix)}

    def url(self, key: str) -> str:
        """For messages: it holds no credential."""
        return f"{self.root}/{key}" if key else self.root

    @contextmanager
    def errors(self, key: str, failed: str = "cannot be read") -> Iterator[None]:
        """Put this around calls of the client. Its own error is not shown, since that may quote a credential."""
        try:
            yield
        except FeedlineError:
            raise
        except Exception as error:
            is_denied = "status code: 403" in str(error)  # as a listing reports it
            kind = _KINDS.get(type(error).__name__, DeniedError if is_denied else StoreError)
            raise kind(f"{self.url(key)} {failed}: {self._cause(error)}") from None

    def _connect(self) -> Any:
        with needs_extra("a URL"):
            from obstore import store
        try:
            if not self.is_web:
                return store.from_url(self.root, **self._options)
            for name in self._options:
                check_choice("storage option for a web server", name, ("client_options", "retry_config"))
            return store.HTTPStore(f"{self.root}/?{self._query}" if self._query else self.root, **self._options)
        except FeedlineError:
            raise
        except Exception as error:
            cause = self._cause(error)
        raise UsageError(f"the storage_options for {self.root} cannot be used: {cause}")

    def _cause(self, error: Exception) -> str:
        if isinstance(error, FileNotFoundError):
            return "it does not exist"
        if type(error).__name__ == "PreconditionError":
            return CHANGED
        # A server's reply may echo the request, credentials and all, so only its code is kept.
        text = str(error).partition("\n\nDebug source:")[0]
        code = _SERVER_CODE.search(text)
        text = re.sub(r"(status code: \d+[\w ]*):.*|(Unauthorized|Forbidden):.*", r"\1\2", text, flags=re.DOTALL)
        secrets = [self._query, *_secrets_in(self._options), *_secrets_in(os.environ)]
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "...") if len(secret) >= MIN_SECRET else text
        return " ".join(without_credentials(text).split())[:MAX_CAUSE] + (f" ({code[1]})" if code else "")


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and _SECRET_NAME.search(name):
            yield value
