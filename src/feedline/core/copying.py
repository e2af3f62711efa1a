"""The one kernel that moves scattered runs of bytes: it gathers rows, pads them and reads mapped files."""

import math

import numpy as np

from feedline.core.jit import copy_from_address, kernel, prefetch
from feedline.core.ragged import Array

CACHE_LINE = 64
RUNS_AHEAD = 12  # far enough to hide a miss to main memory
PREFETCH_BYTES = 256  # the hardware follows longer runs unaided


@kernel
def copy_runs(addresses: Array, sizes: Array, out: Array, targets: Array) -> None:
    """Copy `sizes[i]` bytes from `addresses[i]` to `out[targets[i]:]`. The caller checks all three."""
    for run in range(len(addresses)):
        ahead = min(run + RUNS_AHEAD, len(addresses) - 1)
        first_line = addresses[ahead] & -CACHE_LINE
        for line in range(first_line, addresses[ahead] + min(sizes[ahead], PREFETCH_BYTES), CACHE_LINE):
            prefetch(line)
        copy_from_address(addresses[run], out, targets[run], sizes[run])


def copy_rows(values: Array, starts: Array, counts: Array, out: Array, targets: Array) -> None:
    """`out[targets[i]:][:counts[i]] = values[starts[i]:][:counts[i]]` for every i."""
    values = np.ascontiguousarray(values)
    width = values.itemsize * math.prod(values.shape[1:])
    addresses = values.ctypes.data + starts * width
    copy_runs(addresses, counts * width, out.reshape(-1).view(np.uint8), targets * width)
