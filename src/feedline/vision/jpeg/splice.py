"""Cuts a small valid JPEG out of a large one, with the very same pixels inside the crop."""

from typing import Any

import numpy as np

from feedline.core import memory
from feedline.core.jit import copy_from_address, helper, inlined, kernel
from feedline.core.ragged import Array, Ragged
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
    read_dc,
    skip_ac,
)
from feedline.vision.jpeg.index import CHECKPOINT_BYTES, fits_checkpoint, read_checkpoint, segment_start

#: libjpeg upsamples chroma in another way in images narrower than this.
MIN_WIDTH = 5
#: A rewritten DC difference takes at most this many bytes.
DC_BYTES = 4
#: Room for the added DC tables, and for reading past the end of a corrupt run.
SLACK = MAX_COMPONENTS * (SEGMENT_PREAMBLE + 1 + MAX_CODE_BITS + DC_CATEGORIES + DC_BYTES) + BLOCK_REACH
#: libjpeg-turbo takes its fast path only while this much is left, which may be any bytes after the image's end.
TRAILING_BYTES = 6 * 512
_NO_BOX = (0, 0, 0, 0)


def splice(files: Ragged, headers: Array, indexes: Ragged, boxes: Array) -> tuple[Array, Array, Array]:
    """For each file with an index, a JPEG that covers its box of top, left, bottom and right.

    Returns one buffer, where each file's JPEG starts and stops in that, and the box of the original that it holds.
    The stop is 0 without an index, and BAD for an index that does not fit.
    """
    # Rewritten DC differences may add to a file's data, and stuffing may then double it.
    room = files.lengths + headers["height"] * MAX_COMPONENTS * DC_BYTES // BLOCK_SIDE + SLACK
    scratch = np.empty((2, room.max()), np.uint8)
    out = memory.empty((2 * room.sum() + TRAILING_BYTES,), np.uint8)
    placements = np.zeros((len(files), 6), np.int64)
    _splice_all(files.values, files.offsets, headers, indexes.values, indexes.offsets, boxes, scratch, out, placements)
    return out, placements[:, :2], placements[:, 2:]


@kernel
def _splice_all(
    files: Array,
    file_offsets: Array,
    headers: Array,
    indexes: Array,
    index_offsets: Array,
    boxes: Array,
    scratch: Array,
    out: Array,
    placements: Array,
) -> None:
    codes = np.empty((MAX_COMPONENTS, DC_CATEGORIES), np.int64)
    lookups = np.empty(LOOKUP_SHAPE, np.uint16)
    work = (scratch[0], scratch[1], codes, lookups, np.empty((3, MAX_COMPONENTS), np.int64))
    start = 0
    for row in range(len(headers)):
        data = files[file_offsets[row] : file_offsets[row + 1]]
        index = indexes[index_offsets[row] : index_offsets[row + 1]]
        if len(index):
            size, box = _splice(data, headers[row], index, boxes[row], work, out[start:])
            stop = BAD if size == BAD else start + size + TRAILING_BYTES
            placements[row, 0] = start
            placements[row, 1] = stop
            for side in range(4):
                placements[row, 2 + side] = box[side]
            start += max(size, 0)


@helper
def _splice(data: Array, header: Any, index: Array, box: Array, work: Any, out: Array) -> tuple[int, Any]:
    """Write the JPEG to `out`. Returns its size, or BAD, and its box."""
    stream, joined, codes, lookups, predictors = work
    if not header.spliceable:
        return BAD, _NO_BOX
    mcu_rows, mcu_columns = mcu_grid(header)
    segments = len(index) // (CHECKPOINT_BYTES * mcu_rows) - 1
    if not 1 <= segments <= mcu_columns or len(index) != mcu_rows * (segments + 1) * CHECKPOINT_BYTES:
        return BAD, _NO_BOX

    # Upsampled chroma blends with its neighbour, so keep a pixel of margin.
    down = header.mcu_height > BLOCK_SIDE
    across = header.mcu_width > BLOCK_SIDE
    top, bottom = max(box[0] - down, 0), min(box[2] + down, header.height)
    left = max(min(box[1] - across, header.width - MIN_WIDTH), 0)
    right = min(box[3] + across, header.width)
    first_row = top // header.mcu_height
    stop_row = (bottom - 1) // header.mcu_height + 1
    first = _segment_of(left // header.mcu_width, segments, mcu_columns)
    stop = _segment_of((right - 1) // header.mcu_width, segments, mcu_columns) + 1
    top = first_row * header.mcu_height
    left = segment_start(first, segments, mcu_columns) * header.mcu_width
    right = min(segment_start(stop, segments, mcu_columns) * header.mcu_width, header.width)

    size = _write_header(data, header, bottom - top, right - left, codes, out)
    if size == BAD:
        return BAD, _NO_BOX
    fill_lookups(data, header, lookups)

    # The DC predictors where a run starts and ends in the original, and where the last run ended.
    at_start, at_stop, carried = predictors[0], predictors[1], predictors[2]
    carried[:] = 0
    scan, written, previous_end = data[header.scan :], 0, 0
    for mcu_row in range(first_row, stop_row):
        start = read_checkpoint(index, mcu_row * (segments + 1) + first, at_start)
        end = read_checkpoint(index, mcu_row * (segments + 1) + stop, at_stop)
        if not previous_end <= start < end <= 8 * len(scan):
            return BAD, _NO_BOX
        whole_bytes, reached = unstuff(scan, start >> 3, end >> 3, stream)
        if reached != end >> 3:
            return BAD, _NO_BOX
        stream[whole_bytes] = scan[reached] if end & 7 else 0
        run = (start & 7, 8 * whole_bytes + (end & 7))
        written = _append_run(data, header, lookups, codes, stream, run, at_start, carried, joined, written)
        if written == BAD:
            return BAD, _NO_BOX
        previous_end, at_stop, carried = end, carried, at_stop

    written = put(joined, written, 0xFF, 8) & -8 if written & 7 else written  # pad with ones to a byte
    size = stuff(joined, written >> 3, out, size)
    return _write_u16(out, size, MARKER << 8 | EOI), (top, left, bottom, right)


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
            difference, ac_start = read_dc(data, header, lookups, component, stream, position)
            if ac_start == BAD or ac_start > end:
                return BAD
            if block == 0:
                value = at_start[component] + difference
                if not fits_checkpoint(value):
                    return BAD
                bits, count = encode_dc(codes[component], value - carried[component])
                written = put(joined, append(joined, written, stream, copied, position), bits, count)
                copied = ac_start
            if component == header.components - 1:
                break
            position = skip_ac(data, header, lookups, component, stream, ac_start)
            if position == BAD or position > end:
                return BAD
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
