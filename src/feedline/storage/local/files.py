"""Reads spans (byte ranges) from many files at once: the FileSet interface, and its implementation for local files."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from feedline.core import memory
from feedline.core.columns import Blobs
from feedline.core.errors import DataError, RowError, UsageError
from feedline.core.prefetchable import PrefetchLimits
from feedline.core.ragged import Array
from feedline.storage.local import open_files, syscalls
from feedline.storage.local.gather import copy_mapped, have_stamps, read_verified
from feedline.storage.local.mmap_guard import Mapping, guard
from feedline.storage.local.versions import Versions
from feedline.storage.remote.client import MissingError, StoreError

#: Spans at least this long are read with `pread`, so that they never count towards the process's memory. Shorter ones
#: are copied from a memory map, since a system call for each would cost many times the copy.
READ_FROM_BYTES = 4096
#: Linux allows a process about 65,000 mappings.
MAX_MAPPED_FILES = 16_384
TRUNCATED = "the file is truncated, or its disk has failed"
NO_NUMBERS, NO_PATHS, UNVERIFIED = (np.empty(0, dtype) for dtype in (np.int64, np.uint8, np.uint32))

#: Parses or checks a file, given its number.
Opener: TypeAlias = Callable[[int], None]


class FileSet(ABC):
    """A numbered list of files of known sizes. No file is opened until it is needed."""

    #: The `locality` that `shuffle()` uses when the user gives none.
    default_locality: int | None = None
    #: Detects rewritten files. It is None where checksums or the cache detect them instead.
    versions: Versions | None = None

    def __init__(self, paths: Sequence[Any], sizes: Sequence[int], maps: bool = True) -> None:
        self.paths, self.sizes, self._maps = paths, np.array(sizes, np.int64), maps
        self._ready = np.zeros(len(paths), bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.paths, self.sizes.tolist(), self._maps), {"versions": self.versions}

    def expect(self, samples: Sequence[str]) -> None:
        """Set the digest that each file had when it was indexed, so that a rewritten file is detected."""
        if self.versions is not None:
            self.versions.samples = list(samples)

    @abstractmethod
    def reading(self, files: Array, on_first_use: Opener | None = None) -> AbstractContextManager[None]:
        """The context in which to read rows. `files` holds each row's file number.

        It calls `on_first_use` once for each file, and raises RowError if a file is missing, truncated or rewritten.
        """

    @abstractmethod
    def mapping(self, number: int, starts: Array | None = None, stops: Array | None = None) -> Any:
        """A whole file as an Arrow buffer. If `starts` and `stops` are given, only those spans are sure to be valid."""

    @abstractmethod
    def parsed(self, number: int, parse: Callable[[Any], Any]) -> Any:
        """`parse(mapping)` for one file. The result is cached for as long as the mapping is."""

    def mappings(self, files: Array, starts: Array, stops: Array) -> dict[int, Any]:
        """The `mapping` of each of `files`, by file number, with at least the given spans valid."""
        buffers = {}
        for number in set(files.tolist()):
            with file_errors(files, number):
                buffers[number] = self.mapping(number)
        return buffers

    def prefetch_limits(self, records: int) -> PrefetchLimits:
        """How many records may be prefetched, given that the files hold `records` in all."""
        return PrefetchLimits()

    def fetch(self, files: Array, starts: Array, stops: Array) -> Iterator[None]:
        """Download these spans into the cache, in few requests. Yields after each, so that the caller can cancel."""
        return iter(())

    def gather(
        self, files: Array, starts: Array, offsets: Array, width: int = 1, expected: Array | None = None
    ) -> Array:
        """Read spans into one byte array, and verify them against the `expected` checksums, if given.

        Span i starts at byte `starts[i]` of file `files[i]`, and has `offsets[i + 1] - offsets[i]` items of `width`
        bytes. It must lie within its file.
        """
        out = memory.empty((int(offsets[-1]) * width,), np.uint8)
        if (valid := self._fill(out, files, starts, offsets, width, expected)) < len(files):
            raise RowError(valid, DataError("the file is damaged: a value does not match its checksum"))
        return out

    @abstractmethod
    def _fill(self, out: Array, files: Array, starts: Array, offsets: Array, width: int, expected: Array | None) -> int:
        """Read the spans into `out`. Returns the index of the first that fails its checksum, or their count."""

    def _check_size(self, number: int, size: int) -> None:
        if size != self.sizes[number]:
            raise DataError(f"the file has {size:,} bytes, not {self.sizes[number]:,}: it is truncated or replaced")


class _Access(NamedTuple):
    """The arguments with which `read_verified` opens `files`. `held` keeps their descriptors open."""

    files: Array
    arguments: tuple[Array, Array, Array]
    held: dict[int, open_files.Handle]


class _ThreadState(threading.local):
    access: _Access | None = None


class LocalFiles(FileSet):
    """Files on a local disk.

    `is_verified` says that the caller checks all that it reads against checksums that also detect another version of
    the file. Sizes and times are then checked only after an error, and not after every read.
    """

    def __init__(
        self, paths: Sequence[Path], sizes: Sequence[int], maps: bool = True, is_verified: bool = False
    ) -> None:
        super().__init__(paths, sizes, maps and len(paths) <= MAX_MAPPED_FILES)
        self._mappings: dict[int, Mapping] = {}
        self._parsed: dict[int, Any] = {}
        self._addresses = np.zeros(len(paths), np.int64)
        self._token, self._thread, self._is_verified = object(), _ThreadState(), is_verified
        self._encoded_paths: dict[int, bytes] = {}
        self.versions = None if is_verified else Versions(paths)
        weakref.finalize(self, open_files.release, self._token, len(paths))

    @property
    def keeps_mappings(self) -> bool:
        return self._maps

    @contextmanager
    def reading(self, files: Array, on_first_use: Opener | None = None) -> Iterator[None]:
        guard()
        is_ready = self._ready[files]
        for number in () if is_ready.all() else np.unique(files[~is_ready]).tolist():
            with file_errors(files, number):
                self._map(number)
                if self.versions is not None:
                    self.versions.check(number, is_first_use=True)
                if on_first_use:
                    on_first_use(number)
                self._ready[number] = True
        is_trusted = False
        try:
            yield
            is_trusted = self._is_verified
        finally:
            try:
                if not is_trusted:  # check after the read, since a file that shrinks during it gives zeros
                    self._check_unchanged(files)
            finally:
                self._thread.access = None

    def mapping(self, number: int, starts: Array | None = None, stops: Array | None = None) -> Any:
        return self._map(number).buffer

    def parsed(self, number: int, parse: Callable[[Any], Any]) -> Any:
        self._check_size(number, os.stat(self.paths[number]).st_size)  # Arrow trusts the offsets that it reads
        if self.versions is not None:
            self.versions.check(number)
        if number not in self._parsed:
            self._parsed[number] = parse(self.mapping(number))
        return self._parsed[number]

    def _map(self, number: int) -> Mapping:
        if number in self._mappings:
            return self._mappings[number]
        mapping = Mapping(self.paths[number])
        self._check_size(number, mapping.buffer.size)
        if self._maps:
            mapping = self._mappings.setdefault(number, mapping)
            self._addresses[number] = mapping.address
        return mapping

    def _check_unchanged(self, files: Array) -> None:
        numbers = np.flatnonzero(np.bincount(files))
        for number in () if self._are_unchanged(numbers) else numbers.tolist():
            with file_errors(files, number):
                handle = self._handle(number) if len(self.paths) <= open_files.capacity() else None
                self._check_size(number, os.stat(handle.descriptor if handle else self.paths[number]).st_size)
                if self.versions is not None:
                    self.versions.check(number, handle.descriptor if handle else None)
        for number in numbers.tolist() if Mapping.any_truncated() else ():
            if number in self._mappings and self._mappings[number].is_truncated:
                raise RowError(int((files == number).argmax()), DataError(TRUNCATED))

    def _are_unchanged(self, numbers: Array) -> bool:
        """Check all the files in one kernel call, because each `os.stat` would release and retake the GIL."""
        with suppress(DataError):
            if self.versions is not None and syscalls.HAS_STATX:
                access = self._access_to(numbers)
                return have_stamps(*access.arguments, self.versions.stamps, numbers)
        return False

    def _fill(self, out: Array, files: Array, starts: Array, offsets: Array, width: int, expected: Array | None) -> int:
        # The checksums themselves must come from the mapping, since a descriptor may refer to a newer file.
        if self._maps and (len(out) <= READ_FROM_BYTES * len(files) or (self._is_verified and expected is None)):
            return copy_mapped(self._addresses, files, starts, offsets, width, out, expected)
        return self._read(out, files, starts, offsets, width, expected)

    def _read(self, out: Array, files: Array, starts: Array, offsets: Array, width: int, expected: Array | None) -> int:
        access = self._thread.access
        if access is None or access.files is not files:  # reused while the columns of the same rows are read
            access = self._thread.access = self._access_to(files)
        checksums = UNVERIFIED if expected is None else expected
        read, valid = read_verified(*access.arguments, starts, offsets, width, out, checksums)
        if read < len(files):
            self._handle(int(files[read]))  # raises a clearer error if the file cannot be opened
            raise RowError(read, DataError(TRUNCATED))
        return valid

    def _access_to(self, files: Array) -> _Access:
        numbers = files.tolist()
        if len(self.paths) > open_files.capacity():  # too many to keep open, so each is opened for one read
            paths = Blobs.from_rows([self._path_bytes(number) for number in numbers]).data
            return _Access(files, (NO_NUMBERS, paths.values, paths.offsets), {})
        held = {number: self._handle(number) for number in set(numbers)}
        descriptors = np.array([held[number].descriptor for number in numbers], np.int64)
        return _Access(files, (descriptors, NO_PATHS, NO_NUMBERS), held)

    def _path_bytes(self, number: int) -> bytes:
        if number not in self._encoded_paths:
            self._encoded_paths[number] = os.fsencode(self.paths[number]) + b"\0"
        return self._encoded_paths[number]

    def _handle(self, number: int) -> open_files.Handle:
        try:
            return open_files.handle_for(self._token, number, self.paths)
        except OSError as error:
            raise DataError(f"{error.filename} cannot be opened: {error.strerror}") from None


@contextmanager
def file_errors(files: Array, number: int) -> Iterator[None]:
    """Turn an error from file `number` into a RowError for the first row that is in that file."""
    try:
        yield
    except (DataError, OSError, ValueError, pa.ArrowException) as error:
        if isinstance(error, StoreError | UsageError) and not isinstance(error, MissingError):
            raise  # the store, the cache or the options are at fault, so skipping this record would not help
        cause = DataError(str(error) if isinstance(error, DataError) else f"the file cannot be read: {error}")
        raise RowError(int((files == number).argmax()), cause) from None
