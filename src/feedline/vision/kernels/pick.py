"""A nearest-neighbour resize that keeps the values and the layout, as for masks. It is a fast case of `render`."""

from typing import Any

import numpy as np

from feedline.core.jit import copy_items, inlined, kernel, prefetch
from feedline.core.memory import CACHE_LINE
from feedline.core.ragged import Array
from feedline.vision.geometry import HORIZONTAL, VERTICAL, Filter
from feedline.vision.kernels.buffers import LEFT, TOP, WIDTH, start_of
from feedline.vision.kernels.simd import RGB
from feedline.vision.kernels.taps import FLOAT_ONE, taps_for

_NEAREST = int(Filter.NEAREST)
_PADDING = -1
_ROWS_AHEAD = 2


@kernel
def pick(pixels: Array, regions: Array, windows: Array, channels: int, out: Array) -> None:
    written = 0
    for image in range(len(windows)):
        region = regions[image]
        top, _, rows, row_weights = taps_for(windows[image, VERTICAL], _NEAREST, FLOAT_ONE)
        left, right, columns, column_weights = taps_for(windows[image, HORIZONTAL], _NEAREST, FLOAT_ONE)
        for x in range(len(columns)):
            columns[x] = (left - region[LEFT] + columns[x]) * channels if column_weights[x, 0] else _PADDING
        size = len(columns) * channels
        for y in range(len(rows)):
            start = start_of(regions, image) + (top - region[TOP] + rows[y]) * region[WIDTH] * channels
            # Rows are skipped, which the CPU's own prefetcher does not foresee.
            ahead = start + (rows[min(y + _ROWS_AHEAD, len(rows) - 1)] - rows[y]) * region[WIDTH] * channels
            address = np.int64(pixels.ctypes.data) + (ahead + (left - region[LEFT]) * channels) * pixels.itemsize
            for byte in range(0, (right - left) * channels * pixels.itemsize, CACHE_LINE):
                prefetch(address + byte)
            if not row_weights[y, 0]:
                out[written : written + size] = 0
            elif channels == RGB:  # constants, so that a pixel is one move
                _pick_row(pixels, start, columns, RGB, out, written)
            elif channels == 1:
                _pick_row(pixels, start, columns, 1, out, written)
            else:
                _pick_row(pixels, start, columns, channels, out, written)
            written += size


@inlined
def _pick_row(pixels: Array, start: int, columns: Array, channels: int, out: Array, at: Any) -> None:
    for x in range(len(columns)):
        if columns[x] != _PADDING:
            copy_items(pixels, start + columns[x], out, at + x * channels, channels)
        else:
            for channel in range(channels):
                out[np.uint64(at + x * channels + channel)] = 0
