"""The C library's calls on files, for kernels, which make them without the GIL."""

import os
from typing import Any

import numpy as np
from numba import types

from feedline.core.jit import helper
from feedline.core.ragged import Array

#: Opening a pipe by mistake would otherwise block for ever.
_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
_SEEK_END = os.SEEK_END
_INT, _WORD = types.int32, types.int64

_open = types.ExternalFunction("open", _INT(_WORD, _INT))
_lseek = types.ExternalFunction("lseek", _WORD(_INT, _WORD, _INT))
_pread = types.ExternalFunction("pread", _WORD(_INT, _WORD, _WORD, _WORD))
_close = types.ExternalFunction("close", _INT(_INT))


@helper
def open_to_read(path: Array) -> Any:
    """The descriptor, or -1. A zero ends `path`."""
    return np.int64(_open(np.int64(path.ctypes.data), _FLAGS))


@helper
def size_of(descriptor: int) -> Any:
    return _lseek(descriptor, 0, _SEEK_END)


@helper
def read(descriptor: int, start: int, out: Array) -> bool:
    """Whether it could fill `out`."""
    done = 0
    while done < len(out):
        count = _pread(descriptor, np.int64(out.ctypes.data) + done, len(out) - done, start + done)
        if count <= 0:
            return False
        done += count
    return True


@helper
def close(descriptor: int) -> None:
    _close(descriptor)
