"""Copies runs of bytes end to end, from mappings or from descriptors, and verifies them."""

import numpy as np
from numba import types

from feedline.core.copying import copy_run, copy_runs
from feedline.core.jit import kernel
from feedline.core.ragged import Array
from feedline.storage.checksum import checksum, hash_rows

#: Reading bytes that are still being stored stalls the CPU, so hashing keeps this many runs behind copying.
HASH_LAG = 2


def copy_mapped(
    bases: Array, which: Array, starts: Array, offsets: Array, width: int, out: Array, expected: Array | None
) -> int:
    """As `copy_runs`. Returns how many runs, from the first, match any `expected` checksums."""
    if expected is not None:
        return _copy_verified(bases, which, starts, offsets, width, out, expected)
    copy_runs(bases, which, starts, offsets, width, out)
    return len(starts)


def count_sound(data: Array, offsets: Array, width: int, expected: Array | None) -> int:
    if expected is not None and (damaged := hash_rows(data, offsets, width) != expected).any():
        return int(damaged.argmax())
    return len(offsets) - 1


@kernel
def _copy_verified(
    bases: Array, which: Array, starts: Array, offsets: Array, width: int, out: Array, expected: Array
) -> int:
    """Hashing as it goes fills the wait for the next runs."""
    for run in range(len(starts) + HASH_LAG):
        if run < len(starts):
            copy_run(bases, which, starts, offsets, width, out, run)
        if run >= HASH_LAG and checksum(out, offsets, width, run - HASH_LAG) != expected[run - HASH_LAG]:
            return run - HASH_LAG
    return len(starts)


pread = types.ExternalFunction("pread", types.int64(types.int32, types.int64, types.int64, types.int64))


@kernel
def read_runs(descriptors: Array, starts: Array, sizes: Array, out: Array) -> int:
    """Read the runs without taking the GIL between them. Returns how many were read whole."""
    address = np.int64(out.ctypes.data)
    for run in range(len(starts)):
        start, stop = starts[run], starts[run] + sizes[run]
        while start < stop:
            count = pread(descriptors[run], address, stop - start, start)
            if count <= 0:
                return run
            address, start = address + count, start + count
    return len(starts)
