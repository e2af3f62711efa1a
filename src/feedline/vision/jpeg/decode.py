"""Decodes a box of a sequential JPEG to the very pixels that libjpeg gives there.

With a crop index it reads only the MCUs around the box. Without, it steps over the others, to the file's end so that
damage shows. It gives up on anything irregular, which leaves libjpeg to judge the file.
"""

from typing import Any, NamedTuple

import numpy as np

from feedline.core.jit import copy_items, helper, inlined, kernel
from feedline.core.ragged import Array
from feedline.vision.jpeg.bits import peek, unstuff
from feedline.vision.jpeg.colour import to_rgb, upsample
from feedline.vision.jpeg.header import (
    BLOCK_SIDE,
    BLOCK_SIZE,
    EOI,
    MARKER,
    MAX_COMPONENTS,
    RESTART_MARKERS,
    RST0,
    RST7,
    mcu_grid,
    read_u16,
)
from feedline.vision.jpeg.huffman import (
    BAD,
    BLOCK_REACH,
    LOOKUP_SHAPE,
    MAX_BLOCKS,
    NATURAL_ORDER,
    PLACE,
    STRIP,
    fill_lookups,
    place_nowhere,
    read_mcus,
)
from feedline.vision.jpeg.idct import transform_strip
from feedline.vision.jpeg.index import CHECKPOINT_BYTES, read_checkpoint, segment_of, segment_start
from feedline.vision.kernels.simd import LANES, RGB

#: Each plane keeps its latest rows: two MCUs' worth, since a pixel's chroma blends with the next row's.
RING_ROWS = 32
STRIP_WIDTH = LANES * BLOCK_SIDE
#: How an image was decoded.
NOT_DECODED, IN_SEQUENCE, BY_INDEX = range(3)


class _Scan(NamedTuple):
    """What reading MCUs takes. `wanted` places their blocks in the `strips`, and `unwanted` in a spare one."""

    lookups: Array
    stream: Array
    predictors: Array
    wanted: Array
    unwanted: Array
    strips: Array


class _Planes(NamedTuple):
    """What making pixels takes. Each row of blocks has `strips` strips, and each row of a plane `stride` bytes."""

    strips: int
    stride: int
    quanta: Array
    between: Array
    rings: Array
    sums: Array
    chroma: Array
    line: Array


@kernel
def decode_boxes(
    files: Array,
    file_offsets: Array,
    headers: Array,
    indexes: Array,
    index_offsets: Array,
    boxes: Array,
    turns: Array,
    out: Array,
    ways: Array,
) -> int:
    """Write each file's box of top, left, bottom and right, end to end, as RGB made upright by its `Turn`.

    `ways` gets how each was decoded. Returns how many were not.
    """
    written, undecoded = 0, 0
    lookups = np.empty(LOOKUP_SHAPE, np.uint32)
    for row in range(len(headers)):
        data, header, box = files[file_offsets[row] : file_offsets[row + 1]], headers[row], boxes[row]
        index = indexes[index_offsets[row] : index_offsets[row + 1]]
        size = (box[2] - box[0]) * (box[3] - box[1]) * RGB
        ways[row] = NOT_DECODED
        if header.is_plain:
            fill_lookups(data, header, lookups)
            for way in range(BY_INDEX if len(index) else IN_SEQUENCE, NOT_DECODED, -1):
                own_index = index if way == BY_INDEX else index[:0]
                if _decode(data, header, lookups, own_index, box, turns[row], out[written : written + size]):
                    ways[row] = way
                    break
        written += size
        undecoded += ways[row] == NOT_DECODED
    return undecoded


@kernel
def _decode(data: Array, header: Any, lookups: Array, index: Array, box: Array, turn: Array, out: Array) -> bool:
    # Upsampled chroma blends with its neighbour, so keep a pixel of margin.
    down, across = header.mcu_height > BLOCK_SIDE, header.mcu_width > BLOCK_SIDE
    first_row = max(box[0] - down, 0) // header.mcu_height
    stop_row = (min(box[2] + down, header.height) - 1) // header.mcu_height + 1
    first = max(box[1] - across, 0) // header.mcu_width
    stop = (min(box[3] + across, header.width) - 1) // header.mcu_width + 1
    mcu_rows, mcu_columns = mcu_grid(header)

    strips = -(-(stop - first) * header.mcu_width // STRIP_WIDTH)
    stride = strips * STRIP_WIDTH + 4 * LANES
    block_rows = header.mcu_height // BLOCK_SIDE + header.components - 1
    wanted, unwanted = np.empty(MAX_BLOCKS, PLACE), np.empty(MAX_BLOCKS, PLACE)
    blocks = place_nowhere(header, block_rows * strips * STRIP, unwanted)
    _place_in_strips(header, strips, wanted)
    scan = _Scan(
        lookups,
        np.empty(len(data) + BLOCK_REACH, np.uint8),
        np.zeros(MAX_COMPONENTS, np.int64),
        wanted[:blocks],
        unwanted[:blocks],
        np.zeros((block_rows * strips + 1) * STRIP, np.int16),
    )
    planes = _Planes(
        strips,
        stride,
        np.empty(MAX_COMPONENTS * BLOCK_SIZE, np.int32),
        np.empty(BLOCK_SIZE * LANES, np.int32),
        np.empty(MAX_COMPONENTS * RING_ROWS * stride, np.uint8),
        np.empty(stride, np.int32),
        np.empty(2 * stride, np.uint8),
        np.empty(RGB * stride, np.uint8),
    )
    _read_quanta(data, header, planes.quanta)

    expected = np.empty(MAX_COMPONENTS, np.int64)
    position, done, y = 0, 0, box[0]
    end = 0 if len(index) else _unstuff_scan(data, header, scan.stream)
    for row in range(first_row, stop_row):
        if len(index):
            position = _read_by_index(data, header, scan, index, row, first, stop, expected)
        else:
            start, done_before, done = row * mcu_columns + first, done, row * mcu_columns + stop
            position = _read_on(data, header, scan, scan.unwanted, position, end, done_before, start)
            position = _read_on(data, header, scan, scan.wanted, position, end, start, done)
        if position == BAD:
            return False
        _transform_row(header, scan.strips, planes, row, stop - first)
        ready = box[2] if row == stop_row - 1 else min((row + 1) * header.mcu_height - down, box[2])
        while y < ready:
            _make_line(header, planes, y, first, stop, box)
            _write_line(planes.line, box, turn, y - box[0], out)
            y += 1
    if len(index):
        return True
    return _read_on(data, header, scan, scan.unwanted, position, end, done, mcu_rows * mcu_columns) != BAD


@helper
def _place_in_strips(header: Any, strips: int, places: Array) -> None:
    """Each row of blocks has its own strips: those of the luma first, and then one for each chroma."""
    across, down = header.mcu_width // BLOCK_SIDE, header.mcu_height // BLOCK_SIDE
    for block in range(across * down + header.components - 1):
        place, component = places[block], max(block - across * down + 1, 0)
        block_row = down + component - 1 if component else block // across
        place.component, place.start = component, block_row * strips * STRIP
        place.first, place.step = (0, 1) if component else (block % across, across)


@helper
def _read_quanta(data: Array, header: Any, quanta: Array) -> None:
    for component in range(header.components):
        table = header.quanta[header.quanta_slot[component]]
        is_wide = data[table - 1] >> 4
        for number in range(BLOCK_SIZE):
            quantum = read_u16(data, table + 2 * number) if is_wide else np.int64(data[table + number])
            quanta[component * BLOCK_SIZE + np.int64(NATURAL_ORDER[number])] = quantum


@helper
def _unstuff_scan(data: Array, header: Any, stream: Array) -> int:
    """All of it, with its restart markers. Returns its bits, or BAD unless the image's end comes next."""
    size, at = unstuff(data, header.scan, len(data), stream, 0)
    while header.restart_interval and at + 1 < len(data) and RST0 <= data[at + 1] <= RST7:
        stream[size], stream[size + 1] = MARKER, data[at + 1]
        size, at = unstuff(data, at + 2, len(data), stream, size + 2)
    return 8 * size if at + 1 < len(data) and data[at + 1] == EOI else BAD


@helper
def _read_on(data: Array, header: Any, scan: _Scan, places: Array, at: int, end: int, first: int, stop: int) -> int:
    """Read the MCUs from `first` to `stop`, as the whole scan counts them, and the restart markers among them."""
    interval, mcu = header.restart_interval, first
    while mcu < stop and at != BAD:
        if interval and mcu and mcu % interval == 0:
            at = (at + 7) & -8
            marker = MARKER << 8 | RST0 + (mcu // interval - 1) % RESTART_MARKERS
            if at + 16 > end or np.int64(peek(scan.stream, at) >> np.uint64(48)) != marker:
                return BAD
            at += 16
            scan.predictors[:] = 0
        reached = min(stop, (mcu // interval + 1) * interval) if interval else stop
        at, mcu = _read(data, header, scan, places, at, end, mcu - first, reached - first), reached
    return at


@inlined
def _read(data: Array, header: Any, scan: _Scan, places: Array, at: int, end: int, first: int, stop: int) -> int:
    if at == BAD:
        return BAD
    return read_mcus(
        data, header, scan.lookups, scan.stream, at, end, scan.predictors, places, first, stop, scan.strips
    )


@helper
def _read_by_index(
    data: Array, header: Any, scan: _Scan, index: Array, row: int, first: int, stop: int, expected: Array
) -> int:
    """Read one row's MCUs from the checkpoint before them. BAD unless reading on then meets the one after them."""
    mcu_rows, mcu_columns = mcu_grid(header)
    segments = len(index) // (CHECKPOINT_BYTES * mcu_rows) - 1
    if not 1 <= segments <= mcu_columns or len(index) != mcu_rows * (segments + 1) * CHECKPOINT_BYTES:
        return BAD
    before, after = segment_of(first, segments, mcu_columns), segment_of(stop - 1, segments, mcu_columns) + 1
    start = read_checkpoint(index, row * (segments + 1) + before, scan.predictors)
    end = read_checkpoint(index, row * (segments + 1) + after, expected)
    stored = data[header.scan :]
    if not start < end <= 8 * len(stored):
        return BAD
    size, reached = unstuff(stored, start >> 3, end >> 3, scan.stream, 0)
    if reached != end >> 3:
        return BAD
    scan.stream[size] = stored[reached] if end & 7 else 0
    at, end = start & 7, 8 * size + (end & 7)
    at = _read(data, header, scan, scan.unwanted, at, end, segment_start(before, segments, mcu_columns), first)
    at = _read(data, header, scan, scan.wanted, at, end, 0, stop - first)
    at = _read(data, header, scan, scan.unwanted, at, end, stop, segment_start(after, segments, mcu_columns))
    for component in range(MAX_COMPONENTS):
        if scan.predictors[component] != expected[component]:
            return BAD
    return at if at == end else BAD


@helper
def _transform_row(header: Any, strips: Array, planes: _Planes, row: int, mcus: int) -> None:
    down = header.mcu_height // BLOCK_SIDE
    for block_row in range(down + header.components - 1):
        component = max(block_row - down + 1, 0)
        y = BLOCK_SIDE * (row if component else row * down + block_row)
        width = mcus * (BLOCK_SIDE if component else header.mcu_width)
        quanta, at = planes.quanta[component * BLOCK_SIZE :], _line_start(planes, component, y)
        for strip in range(-(-width // STRIP_WIDTH)):
            start = (block_row * planes.strips + strip) * STRIP
            transform_strip(
                strips, start, quanta, planes.between, planes.rings, at + strip * STRIP_WIDTH, planes.stride
            )


@inlined
def _line_start(planes: _Planes, component: int, y: int) -> int:
    return (component * RING_ROWS + y % RING_ROWS) * planes.stride


@helper
def _make_line(header: Any, planes: _Planes, y: int, first: int, stop: int, box: Array) -> None:
    """Leave the box's part of row `y` in `planes.line`."""
    across, down = header.mcu_width // BLOCK_SIDE, header.mcu_height // BLOCK_SIDE
    rings, left = planes.rings, box[1] - first * header.mcu_width
    second = third = luma = rings[_line_start(planes, 0, y) + left :]
    if header.components > 1 and across == down == 1:
        second, third = rings[_line_start(planes, 1, y) + left :], rings[_line_start(planes, 2, y) + left :]
    elif header.components > 1:
        count = min(stop * BLOCK_SIDE, -(-header.width // across)) - first * BLOCK_SIDE
        near, is_lower = y // down, y % down
        far = min(max(near + 2 * is_lower - 1, 0), (header.height - 1) // 2) if down == 2 else near
        for component in (1, 2):
            own, other = rings[_line_start(planes, component, near) :], rings[_line_start(planes, component, far) :]
            full = planes.chroma[(component - 1) * planes.stride :]
            upsample(own, other, count, across, down, is_lower, planes.sums, full)
        second, third = planes.chroma[left:], planes.chroma[planes.stride + left :]
    to_rgb(luma, second, third, header.is_ycbcr != 0, box[3] - box[1], planes.line)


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
