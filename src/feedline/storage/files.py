"""Reads runs of bytes from many files at once."""

import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numba import types

from feedline.core import memory
from feedline.core.copying import copy_run, copy_runs
from feedline.core.errors import DataError, RowError
from feedline.core.jit import kernel
from feedline.core.ragged import Array
from feedline.storage import handles
from feedline.storage.checksum import checksum, hash_rows

#: Runs at least this long are read, so that they never count towards the process's memory. Shorter ones are
#: copied from a mapping, since a system call for each would cost many times the copy.
READ_FROM_BYTES = 4096
#: Linux allows a process about 65,000 mappings.
MAX_MAPPED_FILES = 16_384
#: Reading bytes that are still being stored stalls the CPU, so hashing keeps this many runs behind copying.
HASH_LAG = 2


def map_file(path: Path) -> Any:
    """A whole file as an Arrow buffer, which holds no descriptor."""
    with pa.memory_map(os.fspath(path)) as file:
        return file.read_buffer()


class FileSet:
    """Files of known sizes, by number. None is touched until it is needed."""

    def __init__(self, paths: Sequence[Path], sizes: Sequence[int], maps: bool = True) -> None:
        self.paths, self._sizes = paths, np.array(sizes, np.int64)
        self._mappings: dict[int, Any] = {}
        self._addresses = np.zeros(len(paths), np.int64)
        self._ready = np.zeros(len(paths), bool)
        self._keeps_mappings = maps and len(paths) <= MAX_MAPPED_FILES
        self._token = object()
        weakref.finalize(self, handles.release, self._token, len(paths))

    def __reduce__(self) -> tuple[Any, ...]:
        return FileSet, (self.paths, self._sizes.tolist(), self._keeps_mappings)

    def prepare(self, files: Array, on_first_use: Callable[[int], None] | None = None) -> None:
        """Call this before each `gather`: touching the mapping of one that has shrunk kills the process."""
        numbers = np.flatnonzero(np.bincount(files))
        if self._ready[numbers].all() and self._all_reach_their_ends(numbers):
            return
        for number in numbers.tolist():
            try:
                self._check_size(number, os.stat(self.paths[number]).st_size)
                if not self._ready[number]:
                    self.mapping(number)
                    if on_first_use:
                        on_first_use(number)
                    self._ready[number] = True
            except (DataError, OSError, ValueError, pa.ArrowException) as error:
                cause = error if isinstance(error, DataError) else DataError(f"the file cannot be read: {error}")
                raise RowError(int((files == number).argmax()), cause) from None

    def _all_reach_their_ends(self, numbers: Array) -> bool:
        """In one call, where a `stat` of each would hand over the GIL each time."""
        if len(self.paths) > handles.capacity():
            return False
        try:
            last_bytes = self._read(
                numbers, self._sizes[numbers] - 1, np.ones_like(numbers), np.empty(len(numbers), np.uint8)
            )
        except DataError:
            return False
        return last_bytes == len(numbers)

    def mapping(self, number: int) -> Any:
        if number in self._mappings:
            return self._mappings[number]
        buffer = map_file(self.paths[number])
        self._check_size(number, buffer.size)
        if self._keeps_mappings:
            buffer = self._mappings.setdefault(number, buffer)
            self._addresses[number] = buffer.address
        return buffer

    def gather(
        self, files: Array, starts: Array, offsets: Array, width: int = 1, expected: Array | None = None
    ) -> Array:
        """The bytes of runs, end to end, verified against any `expected` checksums.

        Run i has `offsets[i + 1] - offsets[i]` items of `width` bytes, and must lie within a file that has
        been prepared.
        """
        out = memory.empty((int(offsets[-1]) * width,), np.uint8)
        sound = len(files)
        if not self._keeps_mappings or len(out) > READ_FROM_BYTES * len(files):
            self._read_in_groups(files, starts, offsets * width, out)
            if expected is not None and (damaged := hash_rows(out, offsets, width) != expected).any():
                sound = int(damaged.argmax())
        elif expected is None:
            copy_runs(self._addresses, files, starts, offsets, width, out)
        else:
            sound = _copy_verified(self._addresses, files, starts, offsets, width, out, expected)
        if sound < len(files):
            raise RowError(sound, DataError("the file is damaged: a value does not match its checksum"))
        return out

    def _read_in_groups(self, files: Array, starts: Array, targets: Array, out: Array) -> None:
        # Each file of a group is open until the group has been read.
        group = max(len(files), 1) if len(self.paths) <= handles.capacity() else 1
        sizes = np.diff(targets)
        for first in range(0, len(files), group):
            rows = slice(first, first + group)
            done = self._read(files[rows], starts[rows], sizes[rows], out[targets[first] :])
            if done < len(files[rows]):
                raise RowError(first + done, DataError("the file is truncated, or its disk has failed"))

    def _read(self, files: Array, starts: Array, sizes: Array, out: Array) -> int:
        numbers = files.tolist()
        try:
            held = {number: handles.handle_for(self._token, number, self.paths[number]) for number in set(numbers)}
        except OSError as error:
            raise DataError(f"{error.filename} cannot be opened: {error.strerror}") from None
        return _read_runs(np.array([held[number].descriptor for number in numbers]), starts, sizes, out)

    def _check_size(self, number: int, size: int) -> None:
        if size != self._sizes[number]:
            raise DataError(f"the file has {size:,} bytes, not {self._sizes[number]:,}: it is truncated or replaced")


@kernel
def _copy_verified(
    bases: Array, which: Array, starts: Array, offsets: Array, width: int, out: Array, expected: Array
) -> int:
    """Returns how many runs, from the first, are sound. Hashing as it goes fills the wait for the next ones."""
    for run in range(len(starts) + HASH_LAG):
        if run < len(starts):
            copy_run(bases, which, starts, offsets, width, out, run)
        if run >= HASH_LAG and checksum(out, offsets, width, run - HASH_LAG) != expected[run - HASH_LAG]:
            return run - HASH_LAG
    return len(starts)


_pread = types.ExternalFunction("pread", types.int64(types.int32, types.int64, types.int64, types.int64))


@kernel
def _read_runs(descriptors: Array, starts: Array, sizes: Array, out: Array) -> int:
    """Read the runs end to end without taking the GIL between them. Returns how many were read whole."""
    address = np.int64(out.ctypes.data)
    for run in range(len(starts)):
        start, stop = starts[run], starts[run] + sizes[run]
        while start < stop:
            count = _pread(descriptors[run], address, stop - start, start)
            if count <= 0:
                return run
            address, start = address + count, start + count
    return len(starts)
