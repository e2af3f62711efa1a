"""The requests that reading makes of a store. Each is a generator, so that a forked process can have it relayed."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.storage.relay import fork_safe
from feedline.storage.stores import CHANGED, Store, StoreError

#: A body is taken in pieces that fit a core's cache.
PIECE_BYTES = 256 << 10
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 5


class Status(NamedTuple):
    size: int
    #: The object's ETag, or else the time that it was written. It is empty if the server gives neither.
    version: str


class NoRangesError(StoreError):
    """The server sends only whole files."""


@fork_safe
def status(store: Store, key: str) -> Iterator[Status]:
    with store.errors(key):
        # A URL that is signed for GET refuses HEAD.
        meta = _first_byte(store, key).meta if store.is_signed else store.client.head(key)
    yield _status_in(meta)


@fork_safe
def children(store: Store, key: str) -> Iterator[dict[str, Status | None]]:
    """What lies directly under `key`, by name, where a folder has no status."""
    with store.errors(key, "cannot be listed"):
        found = store.client.list_with_delimiter(key or None)
    start = len(key) + bool(key)
    files = {meta["path"][start:]: _status_in(meta) for meta in found["objects"]}
    # Some tools mark a folder with an empty object of its name.
    yield {name: about for name, about in files.items() if name} | {p[start:]: None for p in found["common_prefixes"]}


@fork_safe
def content(store: Store, key: str, about: Status, start: int, stop: int) -> Iterator[bytes]:
    """Exactly the bytes from `start` to `stop` of the object that `about` describes.

    The client tries a request again until a reply begins. A body that then breaks off is taken up here.
    """
    failures, first, heard_at = 0, start, time.monotonic()
    while start < stop:
        result = _get(store, key, about, start, stop, may_restart=(first, stop) == (0, about.size))
        at, reached = result.range[0], start
        try:
            with store.errors(key):
                # With an ETag the client itself takes up a broken body, and no piece in hand is lost.
                for piece in result.stream(PIECE_BYTES if result.meta["e_tag"] else 0):
                    if wanted := piece[max(start - at, 0) : stop - at]:
                        yield wanted
                        heard_at = time.monotonic()
                    at += len(piece)
                    start += len(wanted)
            if start < stop:
                raise StoreError(f"{store.url(key)} cannot be read: the reply ends at {start:,}, before {stop:,}")
        except StoreError:
            failures = failures + 1 if start == reached else 1
            if failures > store.retries or time.monotonic() - heard_at > store.retry_seconds:
                raise
            time.sleep(min(FIRST_PAUSE_SECONDS * 2 ** (failures - 1), LONGEST_PAUSE_SECONDS))


@fork_safe
def whole(store: Store, key: str) -> Iterator[bytes]:
    """A small object, in one request."""
    with store.errors(key):
        data = bytes(store.client.get(key).bytes())
    yield data


@fork_safe
def put(store: Store, key: str, data: bytes) -> Iterator[None]:
    with store.errors(key, "cannot be written"):
        store.client.put(key, data)
    yield


def _get(store: Store, key: str, about: Status, start: int, stop: int, may_restart: bool) -> Any:
    try:
        result = _request(store, key, None if (start, stop) == (0, about.size) else (start, stop))
    except NoRangesError:
        if not may_restart:
            raise
        result = _request(store, key, None)
    # Not by If-Match, which weak ETags never satisfy and simple servers ignore.
    if _status_in(result.meta) != about:
        raise StoreError(f"{store.url(key)} cannot be read: {CHANGED}")
    return result


def _request(store: Store, key: str, span: tuple[int, int] | None) -> Any:
    with store.errors(key):
        try:
            return store.client.get(key, options={"range": span} if span else {})
        except Exception as error:
            if "Range request not supported" in str(error) or "non-partial response" in str(error):
                raise NoRangesError(f"{store.url(key)} is on a server that sends only whole files") from None
            if "416 Range Not Satisfiable" in str(error):
                raise StoreError(f"{store.url(key)} cannot be read: {CHANGED}") from None
            raise


def _first_byte(store: Store, key: str) -> Any:
    try:
        return _request(store, key, (0, 1))
    except NoRangesError:
        return _request(store, key, None)
    except StoreError as error:
        if CHANGED not in str(error):
            raise
        return _request(store, key, None)  # it is empty


def _status_in(meta: Any) -> Status:
    # Listings and replies differ in their quotes, and in how finely they give the time.
    tag, seconds = (meta["e_tag"] or "").removeprefix("W/").strip('"'), int(meta["last_modified"].timestamp())
    return Status(meta["size"], tag or str(seconds or ""))
