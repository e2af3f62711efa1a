"""Memory for large arrays. The kernel must fault in and zero fresh pages, so those of dead arrays are reused."""

import math
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

#: Below this, malloc reuses memory by itself.
POOLED_FROM_BYTES = 128 << 10
MAX_SPARE_BYTES = 256 << 20
CACHE_LINE = 64


class _Pool:
    """It has no lock, since arrays may die on any thread at any point. A race can only miscount its bytes."""

    def __init__(self) -> None:
        self._leases: dict[int, weakref.ref[NDArray[Any]]] = {}
        self.clear()

    def clear(self) -> None:
        self._spare: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._bytes = 0

    def lend(self, size: int, dtype: DTypeLike, count: int) -> NDArray[Any]:
        try:
            block = self._spare[size].pop()  # the latest is the likeliest to be in the cache
            self._bytes -= size
        except IndexError:
            fresh = np.empty(size + CACHE_LINE, np.uint8)
            block = fresh.data[-fresh.ctypes.data % CACHE_LINE :][:size]
        # A block is a memoryview so that views name the lease as their base, and so keep it alive.
        lease = np.frombuffer(block, dtype, count)
        self._leases[id(block)] = weakref.ref(lease, lambda _: self._take_back(block))
        return lease

    def _take_back(self, block: memoryview) -> None:
        del self._leases[id(block)]
        if self._bytes + len(block) > MAX_SPARE_BYTES:
            self.clear()
        if len(block) <= MAX_SPARE_BYTES:
            self._spare[len(block)].append(block)
            self._bytes += len(block)


_pool = _Pool()
release_spare = _pool.clear


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """`np.empty`, but if large, in aligned memory that is reused once it and all its views have been dropped."""
    count = math.prod(map(int, shape))
    size = count * np.dtype(dtype).itemsize
    if size < POOLED_FROM_BYTES:
        return np.empty(shape, dtype)
    step = 1 << (size.bit_length() - 3)  # four sizes to each doubling, so that similar arrays fit each other
    return _pool.lend(-(-size // step) * step, dtype, count).reshape(shape)
