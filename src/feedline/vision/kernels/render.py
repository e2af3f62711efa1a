"""One pass from source pixels to the batch: crop, resize, flip, scale, cast and lay out.

It makes LANES output rows at a time. They are resized vertically and transposed, resized horizontally, and
transposed back into place, so that both resizes are weighted sums of whole vectors.
"""

from typing import Any

import numpy as np

from feedline.core.jit import helper, inlined, kernel
from feedline.core.ragged import Array
from feedline.vision.geometry import HORIZONTAL, LENGTH, RESIZED, VERTICAL
from feedline.vision.kernels.buffers import LEFT, TOP, WIDTH, aligned_floats, is_streamed, start_of
from feedline.vision.kernels.simd import (
    LANES,
    finish_streaming,
    floor_to_level,
    load,
    multiply_add,
    splat,
    store,
    store_one,
    transpose,
)
from feedline.vision.kernels.taps import fill_taps, source_range, tap_count

# What one item of an output row is made from.
_ITEM = np.dtype([("first", np.uint32), ("weights", np.uint32), ("scale", np.float32), ("shift", np.float32)])


@kernel
def render(
    pixels: Array,
    regions: Array,
    windows: Array,
    resampling: int,
    rounds: bool,
    scale: Array,
    shift: Array,
    planar: bool,
    out: Array,
) -> None:
    """Write images, end to end, into the flat `out`: as (C, H, W) if `planar`, else as (H, W, C).

    `pixels` is flat (H, W, C) data, where each region must cover its image's source box. If it `rounds`, the
    resize gives 8-bit levels. `scale` and `shift` come after that, and have an item for each channel.
    """
    channels = len(scale)
    written = 0
    square = aligned_floats(LANES * LANES)
    for image in range(len(windows)):
        down = windows[image, VERTICAL]
        across = windows[image, HORIZONTAL]
        region = regions[image]
        height, width = down[RESIZED, LENGTH], across[RESIZED, LENGTH]
        top, bottom = source_range(down, resampling)
        left, right = source_range(across, resampling)
        row_starts = np.empty(height, np.int64)
        first_columns = np.empty(width, np.int64)
        row_weights = np.empty((height, tap_count(down, resampling, top, bottom)), np.float32)
        column_weights = np.empty((width, tap_count(across, resampling, left, right)), np.float32)
        fill_taps(down, resampling, top, bottom, row_starts, row_weights)
        fill_taps(across, resampling, left, right, first_columns, column_weights)

        stride = region[WIDTH] * channels
        source_size = (right - left) * channels
        corner = start_of(regions, image) + (top - region[TOP]) * stride + (left - region[LEFT]) * channels
        for y in range(height):
            row_starts[y] = corner + row_starts[y] * stride
        items = np.empty(width * channels, _ITEM)
        for x in range(width):
            for channel in range(channels):
                item = items[channel * width + x if planar else x * channels + channel]
                item.first = (first_columns[x] * channels + channel) * LANES
                item.weights = x
                item.scale, item.shift = scale[channel], shift[channel]

        planes, row_size = (channels, width) if planar else (1, width * channels)
        streamed = is_streamed(out, written, row_size, height * width * channels)
        columns = aligned_floats(source_size * LANES)
        for y in range(0, height, LANES):
            rows = min(LANES, height - y)
            _resize_down(pixels, row_starts[y:], row_weights[y:], stride, source_size, square, columns)
            for plane in range(planes):
                target = (out, written + (plane * height + y) * row_size, rows, streamed)
                own_items = items[plane * row_size : (plane + 1) * row_size]
                _resize_across(columns, own_items, column_weights, channels, rounds, square, target)
        written += height * width * channels
    finish_streaming()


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
def _resize_down(
    pixels: Array, starts: Array, weights: Array, stride: int, size: int, square: Array, columns: Array
) -> None:
    """Make the next LANES rows, each of `size` items, and leave them in `columns` as `size` vectors."""
    taps, last_row = weights.shape[1], len(starts) - 1
    if size < LANES:  # too narrow for a vector
        for item in range(size):
            for lane in range(LANES):
                row, total = min(lane, last_row), 0.0
                for tap in range(taps):
                    total += pixels[starts[row] + tap * stride + item] * weights[row, tap]
                columns[item * LANES + lane] = total
        return
    for block in range(0, size, LANES):
        item = min(block, size - LANES)  # the last block overlaps the one before it
        _by_tap_count(_sum_rows, taps, (pixels, starts, weights, stride, item, square))
        transpose(square, columns, item * LANES, LANES, LANES, False)


@inlined
def _sum_rows(taps: int, pixels: Array, starts: Array, weights: Array, stride: int, item: int, square: Array) -> None:
    for lane in range(LANES):
        row, total = np.uint64(min(lane, len(starts) - 1)), splat(0.0)
        for tap in range(taps):
            total = multiply_add(load(pixels, starts[row] + tap * stride + item), splat(weights[row, tap]), total)
        store(square, lane * LANES, total)


@helper
def _resize_across(
    columns: Array, items: Array, weights: Array, channels: int, rounds: bool, square: Array, target: Any
) -> None:
    """Make `items` from `columns`, and write them as rows of one plane of the output."""
    out, at, rows, streamed = target
    size = len(items)
    for block in range(0, size, LANES):
        first = max(min(block, size - LANES), 0)
        arguments = (columns, items[first : first + LANES], weights, channels * LANES, rounds, square)
        _by_tap_count(_sum_columns, weights.shape[1], arguments)
        if size >= LANES:
            transpose(square, out, at + first, size, rows, streamed)
        else:
            for row in range(rows):
                for item in range(size):
                    store_one(out, at + row * size + item, square[item * LANES + row])


@inlined
def _sum_columns(
    taps: int, columns: Array, items: Array, weights: Array, step: int, rounds: bool, square: Array
) -> None:
    for lane in range(len(items)):
        item, total = items[lane], splat(0.5 if rounds else 0.0)
        for tap in range(taps):
            total = multiply_add(load(columns, item.first + tap * step), splat(weights[item.weights, tap]), total)
        total = floor_to_level(total) if rounds else total
        store(square, lane * LANES, multiply_add(total, splat(item.scale), splat(item.shift)))
