"""Objects and prefixes as paths, so that formats find and read them as they do local files."""

from __future__ import annotations

import errno
import fnmatch
import glob
import io
import os
import platform
import posixpath
import stat
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from feedline.core.random import digest
from feedline.storage import pools, transfers
from feedline.storage.cache import FETCHED, Cache, private
from feedline.storage.entries import Cacheable, cache_errors
from feedline.storage.pages import PAGE_BYTES, REQUEST_PAGES, PagedEntry
from feedline.storage.stores import DeniedError, MissingError, Store, locate
from feedline.storage.transfers import Status

#: Whoever lists one folder usually lists its neighbours next, so this many are listed together.
LISTED_AT_ONCE = 32
#: Objects up to this size that are read whole take one request, and none of the bookkeeping of pages.
SMALL_BYTES = REQUEST_PAGES * PAGE_BYTES
CRC_BYTES = 4

if TYPE_CHECKING:
    _Base = Path
else:
    _Base = object


class Bucket:
    """A store as one dataset sees it. An object's first status stands for good, so any change is noticed."""

    def __init__(self, store: Store, cache: Cache) -> None:
        self.store, self.cache = store, cache
        self._statuses: dict[str, Status] = {}
        self._listings: dict[str, tuple[list[str], list[str]]] = {}
        self._folders: set[str] = set()
        #: Stands in for the version of objects that have none, which may have changed since any earlier run.
        self._visit = os.urandom(8).hex()

    def status(self, key: str) -> Status:
        if key not in self._statuses:
            if posixpath.dirname(key) in self._listings or not key:
                raise MissingError(f"{self.store.url(key)} does not exist")
            (found,) = transfers.status(self.store, key)
            self._statuses.setdefault(key, found)
        return self._statuses[key]

    def is_folder(self, key: str) -> bool:
        try:
            return key in self._folders or (key not in self._statuses and any(self.listing(key)))
        except DeniedError:  # a reader of our shards needs no right to list
            return False

    def note_folder(self, key: str) -> None:
        """It is known to hold something, so it need not be listed to tell."""
        self._folders.add(key)

    def version(self, key: str) -> str:
        return self.status(key).version or self._visit

    def listing(self, key: str) -> tuple[list[str], list[str]]:
        """The names of the objects and of the prefixes directly under `key`."""
        if self.store.is_web:
            return [], []
        if key not in self._listings:
            parent, name = posixpath.split(key)
            folders = self._listings[parent][1] if parent in self._listings else [name]
            if name not in folders:
                return [], []
            later = (posixpath.join(parent, folder) for folder in folders if folder > name)
            neighbours = islice((other for other in later if other not in self._listings), LISTED_AT_ONCE - 1)
            started = [pools.request(self._list, other) for other in neighbours]
            self._list(key)
            for request in started:
                request.exception()  # a neighbour that fails is listed again if it is needed
        return self._listings[key]

    def _list(self, key: str) -> None:
        (found,) = transfers.children(self.store, key)
        for name, status in found.items():
            if status is not None:
                self._statuses.setdefault(posixpath.join(key, name), status)
        names = sorted(found)
        self._listings[key] = [n for n in names if found[n] is not None], [n for n in names if found[n] is None]


class Stat(NamedTuple):
    st_mode: int
    st_size: int
    st_ino: str
    st_dev: int = 0


class RemotePath(Cacheable, _Base):
    """It has the part of Path's interface that formats use, but no `__fspath__`, so it never passes for a file here."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self.bucket, self.key, self.cache = bucket, key, bucket.cache

    def __str__(self) -> str:
        return self.bucket.store.url(self.key)

    def __repr__(self) -> str:
        return repr(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(self.key)

    def __truediv__(self, name: Any) -> RemotePath:
        return RemotePath(self.bucket, posixpath.normpath(f"/{self.key}/{name}").strip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self.bucket, posixpath.dirname(self.key))

    def with_name(self, name: str) -> RemotePath:
        return self.parent / name

    def with_suffix(self, suffix: str) -> RemotePath:
        return self.with_name(self.stem + suffix)

    def absolute(self) -> RemotePath:
        return self

    def is_file(self) -> bool:
        try:
            self.bucket.status(self.key)
        except (MissingError, DeniedError):
            return False
        return True

    def is_dir(self) -> bool:
        return self.bucket.is_folder(self.key)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def listing(self) -> tuple[list[str], list[str]]:
        return self.bucket.listing(self.key)

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        if not self.is_file() and self.is_dir():
            return Stat(stat.S_IFDIR, 0, str(self))
        return Stat(stat.S_IFREG, self.size, str(self))

    def matches(self) -> list[RemotePath]:
        """What this matches as a glob. As in a shell, a wildcard passes over names that start with a dot."""
        parts = self.key.split("/")
        first = next((number for number, part in enumerate(parts) if glob.has_magic(part)), None)
        if first is None:
            return []
        return list(dict.fromkeys(RemotePath(self.bucket, "/".join(parts[:first]))._matching(parts[first:])))

    def _matching(self, parts: list[str]) -> Iterator[RemotePath]:
        if not parts:
            yield self
            return
        (files, folders), (part, *rest) = self.listing(), parts
        if part == "**":
            yield from self._matching(rest or ["*"])
        for name in folders if rest or part == "**" else files + folders:
            if fnmatch.fnmatchcase(name, part) and (part.startswith(".") or not name.startswith(".")):
                yield from (self / name)._matching(parts if part == "**" else rest)

    # Its content

    @property
    def size(self) -> int:
        return self.bucket.status(self.key).size

    @property
    def version(self) -> str:
        return self.bucket.version(self.key)

    @property
    def identity(self) -> str:
        """Tells it from every other object, whatever credentials reach it."""
        return f"{self.bucket.store.endpoint} {self}"

    @property
    def cache_name(self) -> str:
        return self._cached_as("pages")

    def entry(self) -> PagedEntry:
        return cast(PagedEntry, super().entry())

    def open_entry(self) -> PagedEntry:
        return PagedEntry(Path(self.cache_name), self.size, self.cache, self._content)

    def open(self, mode: str = "r", buffering: int = -1, encoding: str | None = None) -> Any:  # type: ignore[override]
        if set(mode) - set("rbt"):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(self))
        if "b" in mode:
            return io.BufferedReader(_Reader(self.entry()), buffering) if buffering > 1 else _Reader(self.entry())
        return io.TextIOWrapper(io.BufferedReader(_Reader(self.entry().complete())), encoding)

    def read_bytes(self) -> bytes:
        if self.size > SMALL_BYTES:
            with self.open("rb") as file:
                return bytes(file.read())
        copy = Path(self._cached_as("whole"))
        with suppress(OSError):
            kept = copy.read_bytes()
            if _crc(data := kept[:-CRC_BYTES]) == kept[-CRC_BYTES:]:
                os.utime(copy)
                return data
        data = b"".join(self._content(0, self.size))
        with cache_errors(self.cache):
            if self.cache.can_hold(size := len(data) + CRC_BYTES):
                # In place, since a copy that is cut short fails its CRC.
                with self.cache.room_for(copy, size), open(copy, "wb", opener=private) as file:
                    file.writelines([data, _crc(data)])
        return data

    def _cached_as(self, form: str) -> str:
        version = digest(form, self.size, self.version, _boot())
        return f"{self.cache.folder}/{digest(self.identity)}.{version}{FETCHED}"

    def _content(self, start: int, stop: int) -> Iterator[bytes]:
        return transfers.content(self.bucket.store, self.key, self.bucket.status(self.key), start, stop)


class Remotes:
    """Turns the URLs of one dataset into paths."""

    def __init__(self, options: Mapping[str, Any] | None, cache: Cache) -> None:
        self._options, self._cache = options, cache
        self._buckets: dict[Store, Bucket] = {}

    def path(self, url: str) -> RemotePath:
        store, key = locate(url, self._options)
        if store not in self._buckets:
            self._buckets[store] = Bucket(store, self._cache)
        return RemotePath(self._buckets[store], key)


class _Reader(io.RawIOBase):
    def __init__(self, entry: PagedEntry) -> None:
        self._entry, self._at = entry, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        at = offset + (0, self._at, self._entry.size)[whence]
        if at < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._at = at
        return at

    def readall(self) -> bytes:
        return self.read(max(self._entry.size - self._at, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        entry, start = self._entry, self._at
        rest = memoryview(buffer).cast("B")[: max(entry.size - start, 0)]
        entry.need(start, start + len(rest))
        while rest and (count := os.preadv(entry.descriptor, [rest], self._at)):
            rest, self._at = rest[count:], self._at + count
        return self._at - start


def _crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(CRC_BYTES)


@cache
def _boot() -> str:
    """Fetched bytes are not synced, so a power cut may lose them. Nor may hosts share them over a network."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return platform.node()
