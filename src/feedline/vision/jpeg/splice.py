"""Cuts a small valid JPEG out of a large one, with the very same pixels inside the crop."""

from typing import Any

import numpy as np

from feedline.core.jit import copy_from_address, helper, inlined, kernel
from feedline.core.ragged import Array
from feedline.vision.jpeg.bits import append, put, stuff, unstuff
from feedline.vision.jpeg.header import (
    BLOCK_SIDE,
    DHT,
    EOI,
    MARKER,
    MAX_CODE_BITS,
    MAX_COMPONENTS,
    SEGMENT_PREAMBLE,
    SOI,
    blocks_in_mcu,
    mcu_grid,
    segment_end,
)
from feedline.vision.jpeg.huffman import (
    BAD,
    BLOCK_REACH,
    DC_CATEGORIES,
    LOOKUP_SHAPE,
    complete_dc_table,
    encode_dc,
    fill_lookups,
    read_block,
)
from feedline.vision.jpeg.index import CHECKPOINT_BYTES, fits_checkpoint, read_checkpoint, segment_start

#: libjpeg upsamples chroma in another way in images narrower than this.
MIN_WIDTH = 5
#: A rewritten DC difference takes at most this many bytes.
DC_BYTES = 4
DC_SEGMENT_BYTES = SEGMENT_PREAMBLE + 1 + MAX_CODE_BITS + DC_CATEGORIES


@kernel
def splice(
    data: Array, headers: Array, row: int, index: Array, top: int, left: int, bottom: int, right: int
) -> tuple[Array, int, int]:
    """A JPEG that covers the crop, and its top and left in the original. It is empty if the index is bad."""
    header, nothing = headers[row], (np.empty(0, np.uint8), 0, 0)
    if not header.spliceable:
        return nothing
    mcu_rows, mcu_columns = mcu_grid(header)
    segments = len(index) // (CHECKPOINT_BYTES * mcu_rows) - 1
    if not 1 <= segments <= mcu_columns or len(index) != mcu_rows * (segments + 1) * CHECKPOINT_BYTES:
        return nothing

    # Upsampled chroma blends with its neighbour, so keep a pixel of margin.
    down, across = header.mcu_height > BLOCK_SIDE, header.mcu_width > BLOCK_SIDE
    top, bottom = max(top - down, 0), min(bottom + down, header.height)
    left, right = max(min(left - across, header.width - MIN_WIDTH), 0), min(right + across, header.width)
    first_row, stop_row = top // header.mcu_height, (bottom - 1) // header.mcu_height + 1
    first = _segment_of(left // header.mcu_width, segments, mcu_columns)
    stop = _segment_of((right - 1) // header.mcu_width, segments, mcu_columns) + 1
    top, left = first_row * header.mcu_height, segment_start(first, segments, mcu_columns) * header.mcu_width
    right = min(segment_start(stop, segments, mcu_columns) * header.mcu_width, header.width)

    room = len(data) + mcu_rows * MAX_COMPONENTS * DC_BYTES + BLOCK_REACH
    stream, joined = np.empty(room, np.uint8), np.empty(room, np.uint8)
    out = np.empty(2 * room + MAX_COMPONENTS * DC_SEGMENT_BYTES, np.uint8)
    codes, lookups = np.empty((MAX_COMPONENTS, DC_CATEGORIES), np.int64), np.empty(LOOKUP_SHAPE, np.uint16)
    size = _write_header(data, header, bottom - top, right - left, codes, out)
    if size == BAD:
        return nothing
    fill_lookups(data, header, lookups)

    # The DC predictors where a run starts and ends in the original, and where the last run ended.
    predictors = np.zeros((3, MAX_COMPONENTS), np.int64)
    at_start, at_stop, carried = predictors[0], predictors[1], predictors[2]
    scan, written, previous_end = data[header.scan :], 0, 0
    for mcu_row in range(first_row, stop_row):
        start = read_checkpoint(index, mcu_row * (segments + 1) + first, at_start)
        end = read_checkpoint(index, mcu_row * (segments + 1) + stop, at_stop)
        if not previous_end <= start < end <= 8 * len(scan):
            return nothing
        whole_bytes, reached = unstuff(scan, start >> 3, end >> 3, stream)
        if reached != end >> 3:
            return nothing
        stream[whole_bytes] = scan[reached] if end & 7 else 0
        run = (start & 7, 8 * whole_bytes + (end & 7))
        written = _append_run(data, header, lookups, codes, stream, run, at_start, carried, joined, written)
        if written == BAD:
            return nothing
        previous_end, at_stop, carried = end, carried, at_stop

    written = put(joined, written, 0xFF, 8) & -8 if written & 7 else written  # pad with ones to a byte
    size = stuff(joined, written >> 3, out, size)
    return out[: _write_u16(out, size, MARKER << 8 | EOI)], top, left


@inlined
def _segment_of(mcu_column: int, segments: int, mcu_columns: int) -> int:
    return ((mcu_column + 1) * segments - 1) // mcu_columns


@helper
def _append_run(
    data: Array,
    header: Any,
    lookups: Array,
    codes: Array,
    stream: Array,
    run: tuple[int, int],
    at_start: Array,
    carried: Array,
    joined: Array,
    written: int,
) -> int:
    """Append one row's run of MCUs. Only each component's first DC difference changes."""
    position, end = run
    copied = position
    for component in range(header.components):
        for block in range(blocks_in_mcu(header, component)):
            difference, ac_start, block_end = read_block(data, header, lookups, component, stream, position)
            if block_end == BAD or block_end > end:
                return BAD
            if block == 0:
                value = at_start[component] + difference
                if not fits_checkpoint(value):
                    return BAD
                bits, count = encode_dc(codes[component], value - carried[component])
                written = put(joined, append(joined, written, stream, copied, position), bits, count)
                copied = ac_start
            position = block_end
    return append(joined, written, stream, copied, end)


@helper
def _write_header(data: Array, header: Any, height: int, width: int, codes: Array, out: Array) -> int:
    """The original's tables with the new size, no restarts, and complete DC tables. Returns its size."""
    size = _write_u16(out, 0, MARKER << 8 | SOI)
    for number in range(header.kept_count):
        segment, copy = header.kept[number], size
        size = _copy_segment(data, segment, out, size)
        if segment == header.frame:
            _write_u16(out, _write_u16(out, copy + SEGMENT_PREAMBLE + 1, height), width)
    for component in range(header.components):
        slot, table = header.dc_slot[component], size + SEGMENT_PREAMBLE + 1
        table_size = complete_dc_table(data, header.tables[slot], out[table:], codes[component])
        if table_size == BAD:
            return BAD
        _write_u16(out, _write_u16(out, size, MARKER << 8 | DHT), table + table_size - size - 2)
        out[table - 1] = slot
        size = table + table_size
    return _copy_segment(data, header.scan_header, out, size)


@inlined
def _copy_segment(data: Array, segment: int, out: Array, size: int) -> int:
    count = int(segment_end(data, segment) - segment)
    copy_from_address(np.int64(data.ctypes.data) + segment, out, size, count)
    return size + count


@inlined
def _write_u16(out: Array, at: int, value: int) -> int:
    out[at], out[at + 1] = value >> 8, value & 0xFF
    return at + 2
