"""From the coefficients of a row of MCUs to the pixels of a box, in their place."""

from typing import Any, NamedTuple

import numpy as np

from feedline.core.jit import copy_items, helper, inlined, kernel
from feedline.core.ragged import Array
from feedline.core.vectors import LANES
from feedline.vision.jpeg.colour import to_rgb, upsample
from feedline.vision.jpeg.header import (
    BLOCK_SIDE,
    BLOCK_SIZE,
    MAX_COMPONENTS,
    halved,
    read_u16,
)
from feedline.vision.jpeg.huffman import (
    NATURAL_ORDER,
    STRIP,
    in_strips,
)
from feedline.vision.jpeg.idct import reduce_blocks, transform_blocks
from feedline.vision.kernels.integers import INT_LANES
from feedline.vision.kernels.simd import RGB

#: Each plane keeps its latest rows: two MCUs' worth, since a pixel's chroma blends with the next row's.
RING_ROWS = 32
STRIP_WIDTH = LANES * BLOCK_SIDE
_OVERRUN = 4 * LANES


class Area(NamedTuple):
    """The MCUs that a box depends on. Each of their rows has `block_rows` rows of blocks, of so many `strips`."""

    first_row: int
    stop_row: int
    first: int
    stop: int
    block_rows: int
    strips: int


class Planes(NamedTuple):
    """The buffers for turning coefficients into pixels. Each row of a plane has `stride` bytes."""

    stride: int
    quanta: Array
    between: Array
    rings: Array
    sums: Array
    chroma: Array
    line: Array


@helper
def area_of(header: Any, box: Array) -> Area:
    # Upsampled chroma blends with its neighbour, so keep a pixel of margin.
    down, across = header.mcu_height > BLOCK_SIDE, header.mcu_width > BLOCK_SIDE
    mcu_height, mcu_width = header.mcu_height >> header.halvings, header.mcu_width >> header.halvings
    first_row = max(box[0] - down, 0) // mcu_height
    stop_row = (min(box[2] + down, halved(header.height, header.halvings)) - 1) // mcu_height + 1
    first = max(box[1] - across, 0) // mcu_width
    stop = (min(box[3] + across, halved(header.width, header.halvings)) - 1) // mcu_width + 1
    strips = -(-(stop - first) * header.mcu_width // STRIP_WIDTH)
    return Area(first_row, stop_row, first, stop, header.mcu_height // BLOCK_SIDE + header.components - 1, strips)


@inlined
def block_row_of(header: Any, component: int, row_in_mcu: int) -> Any:
    """The luma's rows of blocks come first, and then one for each chroma."""
    return header.mcu_height // BLOCK_SIDE + component - 1 if component else row_in_mcu


@kernel
def planes_for(data: Array, header: Any, area: Area) -> Planes:
    stride = area.strips * STRIP_WIDTH + 4 * LANES
    quanta = np.empty(MAX_COMPONENTS * BLOCK_SIZE, np.int32)
    read_quanta(data, header, quanta)
    between, sums = np.empty(BLOCK_SIZE * LANES, np.int32), np.empty(stride, np.int16)
    rings = np.empty(MAX_COMPONENTS * RING_ROWS * stride, np.uint8)
    return Planes(
        stride, quanta, between, rings, sums, np.empty(2 * stride, np.uint8), np.empty(RGB * stride, np.uint8)
    )


@helper
def read_quanta(data: Array, header: Any, quanta: Array) -> None:
    """Each component's table in turn, row by row."""
    for component in range(header.components):
        table = header.quanta[header.quanta_slot[component]]
        is_wide = data[table - 1] >> 4
        for number in range(BLOCK_SIZE):
            quantum = read_u16(data, table + 2 * number) if is_wide else np.int64(data[table + number])
            quanta[component * BLOCK_SIZE + np.int64(NATURAL_ORDER[number])] = quantum


@helper
def write_rows(
    header: Any, area: Area, planes: Planes, row: int, strips: Array, box: Array, turn: Array, out: Array
) -> bool:
    """Take the `strips` of each row of MCUs in turn, and clear them. `out` gets the box as RGB, upright by `turn`.

    False if a coefficient is out of range.
    """
    lumas, (down, _) = header.mcu_height // BLOCK_SIDE, _subsampling(header)
    for block_row in range(area.block_rows):
        component = max(block_row - lumas + 1, 0)
        halvings = header.halvings - (component > 0 and down < lumas)
        y = (row if component else row * lumas + block_row) * BLOCK_SIDE >> halvings
        width = (area.stop - area.first) * (BLOCK_SIDE if component else header.mcu_width)
        quanta, at = planes.quanta[component * BLOCK_SIZE :], _line_start(planes, component, y)
        for block in range(0, width // BLOCK_SIDE, INT_LANES):
            start, place = block_row * area.strips * STRIP + in_strips(block), at + (block * BLOCK_SIDE >> halvings)
            if halvings:
                reduce_blocks(strips, start, quanta, planes.between, planes.rings, place, planes.stride, halvings)
            elif not transform_blocks(strips, start, quanta, planes.between, planes.rings, place, planes.stride):
                return False
    # With subsampled chroma, the last row of pixels waits for the next row of MCUs.
    height = header.mcu_height >> header.halvings
    top = row * height - (down - 1)
    bottom = box[2] if row == area.stop_row - 1 else min(top + height, box[2])
    size, is_upright = RGB * (box[3] - box[1]), not (turn[0] or turn[1] or turn[2])
    for y in range(max(top, box[0]), bottom):
        at = (y - box[0]) * size
        # Whole vectors run past a row's end, into the box's rows that are yet to come.
        if is_upright and (box[2] - y - 1) * size >= _OVERRUN:
            _make_line(header, planes, y, area.first, area.stop, box, out[at:])
        else:
            _make_line(header, planes, y, area.first, area.stop, box, planes.line)
            _write_line(planes.line, box, turn, y - box[0], out)
    return True


@inlined
def _subsampling(header: Any) -> tuple[int, int]:
    """The pixels down and across for each chroma sample. Chroma that is halved both ways is reduced once less."""
    down, across = header.mcu_height // BLOCK_SIDE, header.mcu_width // BLOCK_SIDE
    return (1, 1) if header.halvings and down == across else (down, across)


@inlined
def _line_start(planes: Planes, component: int, y: int) -> int:
    return (component * RING_ROWS + y % RING_ROWS) * planes.stride


@inlined
def nearest_samples(pixel: int, pixels: int) -> tuple[int, int]:
    """Along an axis of so many `pixels` whose chroma is halved: a pixel's own sample, and the nearest other."""
    near = pixel >> 1
    return near, min(max(near + 2 * (pixel & 1) - 1, 0), (pixels - 1) >> 1)


@helper
def _make_line(header: Any, planes: Planes, y: int, first: int, stop: int, box: Array, line: Array) -> None:
    """Write the box's part of row `y` to `line`."""
    (down, across), side = _subsampling(header), BLOCK_SIDE >> header.halvings
    rings, left = planes.rings, box[1] - first * (header.mcu_width >> header.halvings)
    second = third = luma = rings[_line_start(planes, 0, y) + left :]
    if header.components > 1 and across == down == 1:
        second, third = rings[_line_start(planes, 1, y) + left :], rings[_line_start(planes, 2, y) + left :]
    elif header.components > 1:
        samples = -(-halved(header.width, header.halvings) // across)
        count = min(stop * side, samples) - first * side
        near, far = nearest_samples(y, halved(header.height, header.halvings)) if down == 2 else (y, y)
        for component in (1, 2):
            own, other = rings[_line_start(planes, component, near) :], rings[_line_start(planes, component, far) :]
            full = planes.chroma[(component - 1) * planes.stride :]
            if side > 1 and (across != 2 or samples > 2):
                upsample(own, other, count, across, down, y % down, planes.sums, full)
            else:  # libjpeg blends nothing that is so small
                for x in range(count * across):
                    full[x] = own[x // across]
        second, third = planes.chroma[left:], planes.chroma[planes.stride + left :]
    to_rgb(luma, second, third, header.is_ycbcr != 0, box[3] - box[1], line)


@helper
def _write_line(line: Array, box: Array, turn: Array, y: int, out: Array) -> None:
    height, width = box[2] - box[0], box[3] - box[1]
    transposed, rows_reversed, columns_reversed = turn[0], turn[1], turn[2]
    # From one stored row to the next in `out`, and from one stored column to the next.
    if transposed:
        row_step, step = -1 if columns_reversed else 1, -height if rows_reversed else height
    else:
        row_step, step = -width if rows_reversed else width, -1 if columns_reversed else 1
    at = max(-row_step, 0) * (height - 1) + max(-step, 0) * (width - 1) + y * row_step
    if step == 1:
        copy_items(line, 0, out, RGB * at, RGB * width)
    else:
        for x in range(width):
            copy_items(line, RGB * x, out, RGB * (at + x * step), RGB)
