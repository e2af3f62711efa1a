"""Reads runs of bytes from many files at once."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core.copying import copy_runs
from feedline.core.errors import DataError, RowError
from feedline.core.ragged import Array, offsets_of
from feedline.storage import handles

#: Runs at least this long are read, so that they never count towards the process's memory. Shorter ones are
#: copied from a mapping, since a system call for each would cost many times the copy.
READ_FROM_BYTES = 4096
#: Linux allows a process about 65,000 mappings.
MAX_MAPPED_FILES = 16_384


class FileSet:
    """Files of known sizes, by number. None is touched until it is needed."""

    def __init__(self, paths: Sequence[Path], sizes: Sequence[int]) -> None:
        self.paths, self._sizes = paths, np.array(sizes, np.int64)
        self._mappings: dict[int, Any] = {}
        self._addresses = np.zeros(len(paths), np.int64)
        self._keeps_mappings = len(paths) <= MAX_MAPPED_FILES
        self._token = object()
        weakref.finalize(self, handles.release, self._token, len(paths))

    def check(self, number: int) -> None:
        """Call this before each `gather`: touching the mapping of a file that has shrunk kills the process."""
        self._check_size(number, os.stat(self.paths[number]).st_size)

    def mapping(self, number: int) -> Any:
        """The whole file as an Arrow buffer, which holds no descriptor."""
        if number in self._mappings:
            return self._mappings[number]
        with pa.memory_map(os.fspath(self.paths[number])) as file:
            buffer = file.read_buffer()
        self._check_size(number, buffer.size)
        if self._keeps_mappings:
            buffer = self._mappings.setdefault(number, buffer)
            self._addresses[number] = buffer.address
        return buffer

    def gather(self, files: Array, starts: Array, sizes: Array) -> Array:
        """The runs, end to end. Each must lie within a file whose `mapping` has been asked for."""
        targets = offsets_of(sizes)
        out = np.empty(targets[-1], np.uint8)
        if self._keeps_mappings and len(out) < READ_FROM_BYTES * len(files):
            copy_runs(self._addresses[files] + starts, sizes, out, targets)
            return out
        view, bounds = out.data, targets.tolist()
        for row, (number, start) in enumerate(zip(files.tolist(), starts.tolist(), strict=True)):
            try:
                self._read_into(view[bounds[row] : bounds[row + 1]], number, start)
            except OSError as error:
                raise RowError(row, DataError(f"the file cannot be read: {error.strerror or error}")) from None
        return out

    def _read_into(self, view: memoryview, number: int, start: int) -> None:
        handle = handles.handle_for(self._token, number, self.paths[number])
        while len(view):
            count = os.preadv(handle.descriptor, [view], start)
            if not count:
                raise OSError("it is truncated")
            view, start = view[count:], start + count

    def _check_size(self, number: int, size: int) -> None:
        if size != self._sizes[number]:
            raise DataError(f"the file has {size:,} bytes, not {self._sizes[number]:,}: it is truncated or replaced")
