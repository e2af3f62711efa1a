"""The one pass from source pixels to the batch: crop, resize, flip, scale, cast and lay out.

As in Pillow, rows are resized first and then columns, with 8-bit pixels rounded after each. Sixteen rows at
a time are transposed, so that both passes are weighted sums of whole vectors.
"""

from typing import Any

import numpy as np

from feedline.core.jit import helper, inlined, kernel
from feedline.core.ragged import Array
from feedline.vision.geometry import HORIZONTAL, LENGTH, RESIZED, VERTICAL
from feedline.vision.simd import (
    FRACTION_BITS,
    LANES,
    empty_sum,
    load,
    multiply_add,
    splat,
    store,
    to_pixels,
    transpose,
)
from feedline.vision.taps import fill_taps, source_range, tap_count

# The columns of `regions`: where each image's pixels start in the flat array, and what part of it they are.
OFFSET, TOP, LEFT, WIDTH = range(4)
SQUARE = LANES * LANES
VECTOR_BYTES = 4 * LANES
# A weight of one. Its type chooses the arithmetic: Pillow's own, rounded to 8-bit levels, or floats.
FIXED_POINT, FLOATING_POINT = np.int32(1 << FRACTION_BITS), np.float32(1)


@kernel
def render(
    pixels: Array,
    regions: Array,
    windows: Array,
    resampling: int,
    unit: Any,
    scale: Array,
    shift: Array,
    planar: bool,
    out: Array,
) -> None:
    """Write images, end to end, into the flat `out`: as (C, H, W) if `planar`, else as (H, W, C).

    `pixels` is flat (H, W, C) data, where each region must cover its image's source box. `scale` and
    `shift` have an item for each channel.
    """
    channels, written, spare = len(scale), 0, np.zeros(SQUARE, np.float32)
    for image in range(len(windows)):
        down, across, region = windows[image, VERTICAL], windows[image, HORIZONTAL], regions[image]
        height, width = down[RESIZED, LENGTH], across[RESIZED, LENGTH]
        (top, bottom), (left, right) = source_range(down, resampling), source_range(across, resampling)
        first_rows, first_columns = np.empty(height, np.int64), np.empty(width, np.int64)
        row_weights = np.empty((height, tap_count(down, resampling, top, bottom)), type(unit))
        column_weights = np.empty((width, tap_count(across, resampling, left, right)), type(unit))
        fill_taps(down, resampling, top, bottom, unit, first_rows, row_weights)
        fill_taps(across, resampling, left, right, unit, first_columns, column_weights)

        # A line is one resized row: a plane for each channel, or one of interleaved channels.
        planes, plane_size = (channels, width) if planar else (1, width * channels)
        plane_stride = _whole_vectors(plane_size)
        line_size, source_size = planes * plane_stride, (right - left) * channels
        ring_lines = 2 * LANES
        while ring_lines < row_weights.shape[1] + LANES:
            ring_lines *= 2
        columns = _aligned(_whole_vectors(source_size) * LANES, unit)
        resized, ring = _aligned(LANES * line_size, unit), _aligned(ring_lines * line_size, unit)
        scales, shifts = _aligned(line_size, scale[0]), _aligned(line_size, shift[0])
        steps = (plane_stride, 1) if planar else (1, channels)  # in a line: to the next channel, and pixel
        for x in range(width):
            for channel in range(channels):
                item = channel * steps[0] + x * steps[1]
                scales[item], shifts[item] = scale[channel], shift[channel]

        stride = region[WIDTH] * channels
        corner = region[OFFSET] + (top - region[TOP]) * stride + (left - region[LEFT]) * channels
        upside_down, ready = first_rows[0] > first_rows[height - 1], 0
        for step in range(height):
            y = height - 1 - step if upside_down else step
            while ready < first_rows[y] + row_weights.shape[1]:
                rows = min(LANES, bottom - top - ready)
                _transpose_rows(pixels, corner + ready * stride, stride, rows, source_size, spare, columns)
                _resize_across(columns, first_columns, column_weights, channels, steps, resized)
                lines = (ready & (ring_lines - 1)) * line_size
                for item in range(0, line_size, LANES):
                    transpose(resized, item * LANES, LANES, LANES, ring, lines + item, line_size)
                ready += LANES
            for plane in range(planes):
                at = written + (plane * height + y) * plane_size
                taps = (first_rows[y], ring_lines - 1, line_size, plane * plane_stride)
                _resize_down(ring, taps, row_weights[y], scales, shifts, spare, out, at, plane_size)
        written += height * width * channels


@inlined
def _whole_vectors(count: int) -> int:
    return -(-count // LANES) * LANES


@kernel
def _aligned(count: int, like: Any) -> Array:
    """At least `count` items, placed so that no vector straddles two cache lines."""
    items = np.empty(count + LANES, type(like))
    return items[-np.int64(items.ctypes.data) % VECTOR_BYTES // items.itemsize :]


@helper
def _transpose_rows(pixels: Array, at: int, stride: int, rows: int, size: int, spare: Array, columns: Array) -> None:
    """Turn up to LANES rows of `size` items into `size` vectors."""
    for item in range(0, size, LANES):
        if at + (rows - 1) * stride + item + LANES <= len(pixels):
            transpose(pixels, at + item, stride, rows, columns, item * LANES, LANES)
        else:  # a whole vector would reach past the end of the array
            for row in range(rows):
                for lane in range(size - item):
                    spare[row * LANES + lane] = pixels[at + row * stride + item + lane]
            transpose(spare, 0, LANES, rows, columns, item * LANES, LANES)


@inlined
def _by_tap_count(loop: Any, taps: int, arguments: Any) -> None:
    """Run `loop` with the usual tap counts as constants, so that the compiler unrolls its innermost sum."""
    if taps == 1:
        loop(1, *arguments)
    elif taps == 2:
        loop(2, *arguments)
    elif taps == 3:
        loop(3, *arguments)
    elif taps == 4:
        loop(4, *arguments)
    else:
        loop(taps, *arguments)


@helper
def _resize_across(
    columns: Array,
    firsts: Array,
    weights: Array,
    channels: int,
    steps: tuple[int, int],
    resized: Array,
) -> None:
    _by_tap_count(_sum_across, weights.shape[1], (columns, firsts, weights, channels, steps, resized))


@inlined
def _sum_across(
    taps: int,
    columns: Array,
    firsts: Array,
    weights: Array,
    channels: int,
    steps: tuple[int, int],
    resized: Array,
) -> None:
    for channel in range(channels):
        for x in range(len(firsts)):
            total, first = empty_sum(weights), firsts[x] * channels + channel
            for tap in range(taps):
                column = load(columns, (first + tap * channels) * LANES)
                total = multiply_add(column, splat(weights[x, tap]), total)
            store(resized, (channel * steps[0] + x * steps[1]) * LANES, to_pixels(total))


@helper
def _resize_down(
    ring: Array,
    lines: tuple[int, int, int, int],
    weights: Array,
    scales: Array,
    shifts: Array,
    spare: Array,
    out: Array,
    at: int,
    size: int,
) -> None:
    _by_tap_count(_sum_down, len(weights), (ring, lines, weights, scales, shifts, spare, out, at, size))


@inlined
def _sum_down(
    taps: int,
    ring: Array,
    lines: tuple[int, int, int, int],
    weights: Array,
    scales: Array,
    shifts: Array,
    spare: Array,
    out: Array,
    at: int,
    size: int,
) -> None:
    first_line, ring_mask, line_size, plane = lines
    for item in range(0, size, LANES):
        total = empty_sum(weights)
        for tap in range(taps):
            line = load(ring, ((first_line + tap) & ring_mask) * line_size + plane + item)
            total = multiply_add(line, splat(weights[tap]), total)
        values = multiply_add(to_pixels(total), load(scales, plane + item), load(shifts, plane + item))
        if item + LANES <= size:
            store(out, at + item, values)
        else:
            store(spare, 0, values)
            for lane in range(size - item):
                out[at + item + lane] = spare[lane]
