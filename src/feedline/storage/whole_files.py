"""Reads many small files end to end without the GIL, which Python would hand over seven times for each."""

import os

import numpy as np
from numba import types

from feedline.core import memory
from feedline.core.jit import kernel
from feedline.core.ragged import Array, Ragged
from feedline.storage.runs import pread

#: The first guess at a file's size. Pages that are never written cost nothing.
USUAL_BYTES = 192 << 10
#: Opening a pipe by mistake would otherwise block for ever.
_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
_SEEK_END = os.SEEK_END
_FAILED = -1

_open = types.ExternalFunction("open", types.int32(types.int64, types.int32))
_lseek = types.ExternalFunction("lseek", types.int64(types.int32, types.int64, types.int32))
_close = types.ExternalFunction("close", types.int32(types.int32))


def read_whole_files(folder: bytes, names: Ragged, most_bytes: int) -> Ragged | None:
    """None if one is missing, empty, larger than `most_bytes` or otherwise not plain, for the caller to look into."""
    offsets, prefix = np.zeros(len(names) + 1, np.int64), np.frombuffer(folder, np.uint8)
    out, done = memory.empty((len(names) * USUAL_BYTES,), np.uint8), 0
    while True:
        done, wanted = _read(prefix, names.values, names.offsets, done, most_bytes, out, offsets)
        if wanted == _FAILED:
            return None
        if done == len(names):
            # A batch that is kept must not keep the unused room alive.
            return Ragged(out[: offsets[-1]] if 4 * offsets[-1] > len(out) else out[: offsets[-1]].copy(), offsets)
        filled, out = out[: offsets[done]], memory.empty((2 * (offsets[done] + wanted),), np.uint8)
        out[: len(filled)] = filled


@kernel
def _read(
    folder: Array, names: Array, name_offsets: Array, first: int, most_bytes: int, out: Array, offsets: Array
) -> tuple[int, int]:
    """Returns how many files are done, and the size of the next if it does not fit, or _FAILED."""
    for number in range(first, len(offsets) - 1):
        name = names[name_offsets[number] : name_offsets[number + 1]]
        descriptor = _open_path(np.concatenate((folder, name, np.zeros(1, np.uint8))))
        if descriptor < 0:
            return number, _FAILED
        size, at = _lseek(descriptor, 0, _SEEK_END), offsets[number]
        fits = 0 < size <= min(most_bytes, len(out) - at)
        is_read = fits and pread(descriptor, np.int64(out.ctypes.data) + at, size, 0) == size
        _close(descriptor)
        if not is_read:
            return number, size if not fits and 0 < size <= most_bytes else _FAILED
        offsets[number + 1] = at + size
    return len(offsets) - 1, 0


@kernel
def _open_path(path: Array) -> int:
    """A function of its own, whose caller keeps `path` alive: Numba frees an array after its last mention."""
    for at in range(len(path) - 1):
        if not path[at]:
            return _FAILED
    return int(_open(np.int64(path.ctypes.data), _FLAGS))
