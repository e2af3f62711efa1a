"""Reads runs of bytes from many files at once."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from feedline.core import memory
from feedline.core.errors import DataError, RowError
from feedline.core.fetching import Reach
from feedline.core.ragged import Array
from feedline.storage import handles
from feedline.storage.mappings import Mapping, guard
from feedline.storage.runs import copy_mapped, count_sound, read_runs
from feedline.storage.stores import MissingError, StoreError

#: Runs at least this long are read, so that they never count towards the process's memory. Shorter ones are
#: copied from a mapping, since a system call for each would cost many times the copy.
READ_FROM_BYTES = 4096
#: Linux allows a process about 65,000 mappings.
MAX_MAPPED_FILES = 16_384
TRUNCATED = "the file is truncated, or its disk has failed"

#: Parses or checks a file, given its number.
Opener: TypeAlias = Callable[[int], None]


class FileSet(ABC):
    """Files of known sizes, by number. None is touched until it is needed."""

    #: The `locality` of a shuffle that is given none.
    default_locality: int | None = None

    def __init__(self, paths: Sequence[Any], sizes: Sequence[int], maps: bool = True) -> None:
        self.paths, self.sizes, self._maps = paths, np.array(sizes, np.int64), maps
        self._ready = np.zeros(len(paths), bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.paths, self.sizes.tolist(), self._maps)

    @abstractmethod
    def reading(self, files: Array, on_first_use: Opener | None = None) -> AbstractContextManager[None]:
        """Put this around each use of `files`, which has one for each row. It raises RowError for a bad file."""

    @abstractmethod
    def mapping(self, number: int, starts: Array | None = None, stops: Array | None = None) -> Any:
        """A whole file as an Arrow buffer. If spans are given, only those can be relied on."""

    @abstractmethod
    def parsed(self, number: int, parse: Callable[[Any], Any]) -> Any:
        """What `parse` makes of a file's mapping, which is kept as long as that is."""

    def mappings(self, files: Array, starts: Array, stops: Array) -> dict[int, Any]:
        """The `mapping` of each file, for spans in several."""
        buffers = {}
        for number in set(files.tolist()):
            with blaming(files, number):
                buffers[number] = self.mapping(number)
        return buffers

    def reach(self, records: int) -> Reach:
        """For `Fetching`, if the files hold this many records."""
        return Reach()

    def fetch(self, files: Array, starts: Array, stops: Array) -> Iterator[None]:
        """Bring spans near, in few requests. It yields often, so that it can be given up."""
        return iter(())

    def gather(
        self, files: Array, starts: Array, offsets: Array, width: int = 1, expected: Array | None = None
    ) -> Array:
        """The bytes of runs, end to end, verified against any `expected` checksums.

        Run i has `offsets[i + 1] - offsets[i]` items of `width` bytes, and must lie within its file.
        """
        out = memory.empty((int(offsets[-1]) * width,), np.uint8)
        if (sound := self._fill(out, files, starts, offsets, width, expected)) < len(files):
            raise RowError(sound, DataError("the file is damaged: a value does not match its checksum"))
        return out

    @abstractmethod
    def _fill(self, out: Array, files: Array, starts: Array, offsets: Array, width: int, expected: Array | None) -> int:
        """Returns how many runs, from the first, are sound."""

    def _check_size(self, number: int, size: int) -> None:
        if size != self.sizes[number]:
            raise DataError(f"the file has {size:,} bytes, not {self.sizes[number]:,}: it is truncated or replaced")


class LocalFiles(FileSet):
    def __init__(self, paths: Sequence[Path], sizes: Sequence[int], maps: bool = True) -> None:
        super().__init__(paths, sizes, maps and len(paths) <= MAX_MAPPED_FILES)
        self._mappings: dict[int, Mapping] = {}
        self._parsed: dict[int, Any] = {}
        self._addresses = np.zeros(len(paths), np.int64)
        self._token = object()
        weakref.finalize(self, handles.release, self._token, len(paths))

    @contextmanager
    def reading(self, files: Array, on_first_use: Opener | None = None) -> Iterator[None]:
        numbers = np.flatnonzero(np.bincount(files))
        guard()
        for number in numbers[~self._ready[numbers]].tolist():
            with blaming(files, number):
                self._map(number)
                if on_first_use:
                    on_first_use(number)
                self._ready[number] = True
        try:
            yield
        finally:
            # Afterwards, since a file that shrinks during the read gives zeros. It also explains any error.
            self._check_whole(files, numbers)

    def mapping(self, number: int, starts: Array | None = None, stops: Array | None = None) -> Any:
        return self._map(number).buffer

    def parsed(self, number: int, parse: Callable[[Any], Any]) -> Any:
        self._check_size(number, os.stat(self.paths[number]).st_size)  # Arrow trusts the offsets that it reads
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

    def _check_whole(self, files: Array, numbers: Array) -> None:
        for number in () if self._all_reach_their_ends(numbers) else numbers.tolist():
            with blaming(files, number):
                self._check_size(number, os.stat(self.paths[number]).st_size)
        for number in numbers.tolist() if Mapping.any_torn() else ():
            if number in self._mappings and self._mappings[number].is_torn:
                raise RowError(int((files == number).argmax()), DataError(TRUNCATED))

    def _all_reach_their_ends(self, numbers: Array) -> bool:
        """In one call, where a `stat` of each would hand over the GIL each time."""
        if len(self.paths) > handles.capacity():
            return False
        try:
            last_bytes = self._read(
                numbers, self.sizes[numbers] - 1, np.ones_like(numbers), np.empty(len(numbers), np.uint8)
            )
        except DataError:
            return False
        return last_bytes == len(numbers)

    def _fill(self, out: Array, files: Array, starts: Array, offsets: Array, width: int, expected: Array | None) -> int:
        if self._maps and len(out) <= READ_FROM_BYTES * len(files):
            return copy_mapped(self._addresses, files, starts, offsets, width, out, expected)
        # Each file of a group is open until the group has been read.
        group = max(len(files), 1) if len(self.paths) <= handles.capacity() else 1
        targets = offsets * width
        sizes = np.diff(targets)
        for first in range(0, len(files), group):
            rows = slice(first, first + group)
            done = self._read(files[rows], starts[rows], sizes[rows], out[targets[first] :])
            if done < len(files[rows]):
                raise RowError(first + done, DataError(TRUNCATED))
        return count_sound(out, offsets, width, expected)

    def _read(self, files: Array, starts: Array, sizes: Array, out: Array) -> int:
        numbers = files.tolist()
        try:
            held = {number: handles.handle_for(self._token, number, self.paths[number]) for number in set(numbers)}
        except OSError as error:
            raise DataError(f"{error.filename} cannot be opened: {error.strerror}") from None
        return read_runs(np.array([held[number].descriptor for number in numbers]), starts, sizes, out)


@contextmanager
def blaming(files: Array, number: int) -> Iterator[None]:
    """Blame what goes wrong with a file on the first row that needs it."""
    try:
        yield
    except (DataError, OSError, ValueError, pa.ArrowException) as error:
        if isinstance(error, StoreError) and not isinstance(error, MissingError):
            raise  # no other record would fare better
        cause = DataError(str(error) if isinstance(error, DataError) else f"the file cannot be read: {error}")
        raise RowError(int((files == number).argmax()), cause) from None
