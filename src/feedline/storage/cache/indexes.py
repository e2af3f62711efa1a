"""Builds and caches the index of each data file. On request, a remote file's index is also stored beside it."""

from __future__ import annotations

import io
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from feedline.core import cpus
from feedline.core.errors import DataError
from feedline.core.progress import progress_bar
from feedline.core.ragged import Array
from feedline.core.random import digest
from feedline.storage.cache.disk import DRAFT, EXPANDED, Cache
from feedline.storage.cache.entries import Cacheable, Entry
from feedline.storage.cache.expansion import Draft, check_fits, with_draft
from feedline.storage.local.versions import SAMPLED_BYTES, sample_starts
from feedline.storage.remote import requests, threads
from feedline.storage.remote.client import DeniedError, MissingError
from feedline.storage.remote.path import RemotePath

#: Raise this when any format's index changes. Older ones are then built again.
VERSION = 2
MAX_THREADS = 8
WRITTEN_AT_ONCE = 1 << 20
#: The folder, beside remote files, that holds their stored indexes.
STORED = ".feedline-indexes"


@dataclass
class Index:
    """What a format has learnt from scanning one file, such as its records' offsets."""

    arrays: dict[str, Array] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # must survive a round trip through JSON
    #: The file that offsets refer to: the original, or its expanded copy. The cache sets this, `size` and `digest`.
    data: Path | Copy = Path()
    size: int = 0
    digest: str = ""


@dataclass
class Building:
    """What a format's index builder is given. `data` is the file to scan: the original, until it is expanded."""

    original: Path
    data: Path
    draft: Draft

    def content(self) -> Any:
        """`data` as an Arrow buffer."""
        from feedline.storage.local.mmap_guard import Mapping  # only now, since it loads Arrow and Numba

        if isinstance(self.data, RemotePath):
            return self.data.entry().complete().mapping.buffer
        return Mapping(self.data).buffer

    @contextmanager
    def expanding(self) -> Iterator[IO[bytes]]:
        """Yield a file in the cache to write the decompressed data to, which then becomes `data`.

        This is for compressed files, which have no random access.
        """
        out = io.BufferedWriter(self.draft, WRITTEN_AT_ONCE)
        try:
            yield out
            out.flush()
        finally:
            self.draft.close()  # so that a failed copy's last bytes are never written
        self.data = self.draft.path

    def expand(self, chunks: Iterable[Any]) -> None:
        """Write `chunks` as the expanded copy."""
        with self.expanding() as out:
            out.writelines(chunks)

    def damage(self, offset: int, cause: str) -> DataError:
        """An error that names the file and the offset."""
        return DataError(
            f"{self.original}, offset {offset}{'' if self.data == self.original else ' once expanded'}: {cause}"
        )


Builder = Callable[[Building], Index]


class IndexCache:
    def __init__(self, cache: Cache, progress: bool | None = None, stores_indexes: bool = False) -> None:
        self._cache, self._progress, self._stores_indexes = cache, progress, stores_indexes
        #: The copies already counted in `Cache.wanted`, and the files whose indexes are stored. A format may ask twice.
        self._seen: set[object] = set()

    @property
    def disk(self) -> Cache:
        """The cache that holds the indexes."""
        return self._cache

    def get(self, kind: str, paths: Sequence[Path], build: Builder, reads_all: bool = True) -> list[Index]:
        """The index of each file, built now if there is none or the file has changed.

        A remote file is downloaded whole first. Pass `reads_all=False` if `build` reads only a part of it.
        """
        are_remote = any(map(is_remote, paths[:1]))
        each = partial(threads.for_each_file, are_remote=are_remote)
        entries = each(lambda path: _IndexFile(self._cache, kind, path, build, reads_all), paths)
        indexes = each(_IndexFile.load, entries)
        if missing := [number for number, index in enumerate(indexes) if index is None]:
            pool = ThreadPoolExecutor(MAX_THREADS if are_remote else min(MAX_THREADS, cpus.usable()))
            try:
                with progress_bar("Indexing", len(missing), self._progress) as advance:
                    built = pool.map(_IndexFile.build, [entries[number] for number in missing])
                    for number, index in zip(missing, built, strict=True):
                        indexes[number] = index
                        advance(1)
            finally:
                pool.shutdown(cancel_futures=True)
        found = [index for index in indexes if index is not None]
        if not are_remote:  # a full shuffle needs all their copies at once
            if copies := {index.data.cache_name: index.size for index in found if isinstance(index.data, Copy)}:
                self._cache.wanted += 2 * sum(size for name, size in copies.items() if name not in self._seen)
                self._seen.update(copies)
        elif self._stores_indexes:
            new = [pair for pair in zip(entries, found, strict=True) if pair[0].path not in self._seen]
            each(lambda pair: _IndexFile.store(*pair), new)
            self._seen.update(paths)
        return found


class Copy(Cacheable):
    """The expanded copy of a compressed file, which is made again if it has been evicted."""

    def __init__(self, indexed: _IndexFile, size: int) -> None:
        self.indexed, self.cache, self._size = indexed, indexed.cache, size

    @property
    def cache_name(self) -> str:
        return os.fspath(self.indexed.copy)

    def open_entry(self) -> Entry:
        entry = self._existing() or self._remade()
        entry.is_expanded = True
        return entry

    def _existing(self) -> Entry | None:
        try:
            entry = Entry(os.open(self.cache_name, os.O_RDONLY), self._size, self.cache)
        except FileNotFoundError:
            return None
        return entry if os.fstat(entry.descriptor).st_size == self._size else None

    def _remade(self) -> Entry:
        check_fits(self.cache, self.indexed.path, self._size)
        with self.indexed.exclusive():
            entry = self._existing() or self.indexed.run_builder()[1]  # another rank may have just made it
        if entry is None or entry.size != self._size:
            raise DataError(f"{self.indexed.path} does not expand as its index says")
        return entry


class _IndexFile:
    """One file's index in the cache: a line of JSON, the arrays' bytes, and a CRC of both."""

    def __init__(self, cache: Cache, kind: str, path: Path, build: Builder, reads_all: bool = True) -> None:
        self._reads_all = reads_all
        self.cache, self.path, self._kind, self._build, self._stamp = cache, path, kind, build, _stamp_of(path)
        identity = path.identity if isinstance(path, RemotePath) else os.path.realpath(path)
        self._file = cache.folder / f"{digest(kind, identity)}.index"
        # The name depends on the file's version, so a process that still reads an older copy never sees other bytes.
        self.copy = self._file.with_suffix(f".{digest(self._stamp)}{EXPANDED}")

    def load(self) -> Index | None:
        """Read the index from the cache, or else from beside a remote file. None if it is missing or stale."""
        with suppress(OSError):
            if index := self._parsed(self._file.read_bytes()):
                return index
        if isinstance(self.path, RemotePath) and not self.path.query:
            with suppress(MissingError, DeniedError):
                (content,) = requests.whole(self.path.bucket.store, self._stored_key)
                if index := self._parsed(content):
                    self._save(content)
                    return index
        return None

    def build(self) -> Index:
        with self.exclusive():
            with suppress(OSError):  # another rank may have built it while this one waited
                if index := self._parsed(self._file.read_bytes()):
                    return index
            index, copy = self.run_builder()
            index.size = self._stamp[1] if copy is None else copy.size
            index.data = self.path if copy is None else Copy(self, copy.size)
            self._save(self._serialized(index))
            return index

    def store(self, index: Index) -> None:
        assert isinstance(self.path, RemotePath)
        list(requests.put(self.path.bucket.store, self._stored_key, self._serialized(index)))

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep other processes from building this index at the same time."""
        with self.cache.exclusive(self._file.with_suffix(".lock")):
            yield

    def run_builder(self) -> tuple[Index, Entry | None]:
        """The index, and the expanded copy if it needs one."""
        self._check_unchanged()
        # Keep a reference, so that the download stays readable even if it is evicted.
        fetched = self.path.entry().complete() if isinstance(self.path, RemotePath) and self._reads_all else None

        def build(draft: Draft) -> tuple[Index, Entry | None]:
            index = self._build(building := Building(self.path, self.path, draft))
            self._check_unchanged()
            index.digest = self._digest()
            return index, None if building.data == self.path else draft.keep()

        index, copy = with_draft(self.cache, self.path, self.copy, build)
        if copy and fetched and isinstance(self.path, RemotePath):
            self.path.discard()  # only the expanded copy is read from now on
        return index, copy

    def _check_unchanged(self) -> None:
        if _stamp_of(self.path) != self._stamp:
            raise DataError(f"{self.path} changed while it was being indexed or read: is it still being written?")

    def _save(self, content: bytes) -> None:
        draft = self._file.with_suffix(f".{os.urandom(8).hex()}{DRAFT}")
        with suppress(OSError):
            try:
                self.cache.make_folder()
                draft.write_bytes(content)
                draft.replace(self._file)
            finally:
                draft.unlink(missing_ok=True)

    @property
    def _stored_key(self) -> str:
        assert isinstance(self.path, RemotePath)
        return (self.path.parent / STORED / f"{self.path.name}.{self._kind.replace(' ', '-').lower()}").address

    def _parsed(self, content: bytes) -> Index | None:
        if zlib.crc32(memoryview(content)[:-4]).to_bytes(4) != content[-4:]:
            return None
        try:
            at = content.index(b"\n") + 1
            header, arrays = json.loads(content[:at]), {}
            if header["stamp"] != self._stamp:
                return None
            for name, (dtype, shape, count) in header["arrays"].items():
                arrays[name] = np.frombuffer(content, dtype, count, at).reshape(shape).copy()
                at += arrays[name].nbytes
            data = Copy(self, header["size"]) if header["is_expanded"] else self.path
            return Index(arrays, header["facts"], data, header["size"], header["digest"])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return None

    def _serialized(self, index: Index) -> bytes:
        layout = {name: (array.dtype.str, array.shape, array.size) for name, array in index.arrays.items()}
        is_expanded = isinstance(index.data, Copy)
        header = {"stamp": self._stamp, "is_expanded": is_expanded, "size": index.size, "digest": index.digest}
        line = json.dumps(header | {"arrays": layout, "facts": index.facts}).encode()
        content = b"".join([line, b"\n", *(array.tobytes() for array in index.arrays.values())])
        return content + zlib.crc32(content).to_bytes(4)

    def _digest(self) -> str:
        """A digest of the data file and not of its index, so that saved states survive changes to the index format."""
        size, samples = self._stamp[1], []
        with self.path.open("rb") as file:
            for start in sample_starts(size):
                file.seek(start)
                samples.append(file.read(SAMPLED_BYTES))
        return digest(size, *samples)


def is_remote(file: object) -> bool:
    return isinstance(file.indexed.path if isinstance(file, Copy) else file, RemotePath)


def _stamp_of(path: Path) -> list[Any]:
    if isinstance(path, RemotePath):
        return [VERSION, path.size, path.version]
    # The change time too, since copying tools set the modification time back.
    status = path.stat()
    return [VERSION, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
