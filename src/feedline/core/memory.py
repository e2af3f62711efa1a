"""Memory for large arrays. The kernel must fault in and zero fresh pages, so those of dead arrays are reused."""

import math
import time
import weakref
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

#: Below this, malloc reuses memory by itself.
POOLED_FROM_BYTES = 128 << 10
MAX_SPARE_BYTES = 384 << 20
IDLE_SECONDS = 5.0
SIZES_IN_A_DOUBLING = 4
CACHE_LINE = 64


class _Pool:
    """It has no lock, since arrays may die on any thread at any point. A race can only miscount its bytes."""

    def __init__(self) -> None:
        self._leases: dict[int, weakref.ref[NDArray[Any]]] = {}
        self.clear()

    def clear(self) -> None:
        self._spare: defaultdict[int, list[tuple[memoryview, float]]] = defaultdict(list)  # each with when it died
        self._bytes, self._swept = 0, time.monotonic()

    def lend(self, size: int, dtype: DTypeLike, count: int) -> NDArray[Any]:
        block = self._reuse(size)
        if block is None:
            fresh = np.empty(size + CACHE_LINE, np.uint8)
            block = fresh.data[-fresh.ctypes.data % CACHE_LINE :][:size]
        # A block is a memoryview so that views name the lease as their base, and so keep it alive.
        lease = np.frombuffer(block, dtype, count)
        self._leases[id(block)] = weakref.ref(lease, lambda _: self._take_back(block))
        return lease

    def _reuse(self, size: int) -> memoryview | None:
        for _ in range(SIZES_IN_A_DOUBLING):
            if blocks := self._spare.get(size):
                with suppress(IndexError):
                    block, _ = blocks.pop()  # the latest is the likeliest to be in the cache
                    self._bytes -= size
                    return block
            size = _round_up(size + 1)
        return None

    def _take_back(self, block: memoryview) -> None:
        del self._leases[id(block)]
        if self._bytes + len(block) > MAX_SPARE_BYTES:
            self.clear()
        if len(block) <= MAX_SPARE_BYTES:
            self._spare[len(block)].append((block, now := time.monotonic()))
            self._bytes += len(block)
            if now - self._swept > IDLE_SECONDS:
                self._sweep(now)

    def _sweep(self, now: float) -> None:
        """Let go of what only a passing peak needed, so that memory does not creep up to the worst of them."""
        self._swept = now
        for size, blocks in self._spare.copy().items():
            with suppress(IndexError):
                while now - blocks[0][1] > IDLE_SECONDS:
                    del blocks[0]
                    self._bytes -= size


_pool = _Pool()
release_spare = _pool.clear


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """`np.empty`, but if large, in aligned memory that is reused once it and all its views have been dropped."""
    count = math.prod(map(int, shape))
    size = count * np.dtype(dtype).itemsize
    if size < POOLED_FROM_BYTES:
        return np.empty(shape, dtype)
    return _pool.lend(_round_up(size), dtype, count).reshape(shape)


def _round_up(size: int) -> int:
    """To one of a few sizes, so that similar arrays fit each other's blocks."""
    step = (1 << (size.bit_length() - 1)) // SIZES_IN_A_DOUBLING
    return -(-size // step) * step
