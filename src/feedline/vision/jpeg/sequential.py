"""Decodes a box of a sequential JPEG to the very pixels that libjpeg gives there.

With a crop index it reads only the MCUs around the box. Without, it skips over the others, up to the file's end, so
that damage is detected. It gives up on anything irregular, which leaves libjpeg to judge the file.

Two images are read side by side, so each one's decoding can pause after any run of MCUs.
"""

from typing import Any, NamedTuple

import numpy as np

from feedline.core.jit import helper, inlined, kernel, load_word, never_inline, peek, prefetch
from feedline.core.memory import CACHE_LINE
from feedline.core.ragged import Array
from feedline.vision.jpeg.bits import is_image_end, unstuff
from feedline.vision.jpeg.blocks import (
    ALL,
    NOTHING,
    PREDICTORS,
    Scan,
    end_run,
    read_either_run,
    read_run,
    scan_for,
    start_run,
)
from feedline.vision.jpeg.header import MARKER, MAX_COMPONENTS, RESTART_MARKERS, RST0, RST7, mcu_grid
from feedline.vision.jpeg.huffman import BAD
from feedline.vision.jpeg.index import (
    CHECKPOINT_BYTES,
    position_of,
    predictor_of,
    read_checkpoint,
    segment_of,
    segment_start,
    segments_in_row,
)
from feedline.vision.jpeg.planes import Area, Planes, area_of, planes_for, write_rows
from feedline.vision.jpeg.tables import Tables

#: How an image was decoded. If one way fails, the one before it is tried.
NOT_DECODED, IN_SEQUENCE, BY_INDEX = range(3)
#: So much of the next row's bits is fetched while this row is decoded. The hardware follows a longer run by itself.
_PREFETCHED_BYTES = 2048
#: The `way` that is being tried, the `mcu` after the current run as the whole scan counts them, and the bits in the
#: stream. With an index, also the `checkpoint` that the run must end on.
_PROGRESS = np.dtype([(name, np.int64) for name in ("way", "mcu", "end", "checkpoint")])


class Decoding(NamedTuple):
    """Of one `box` of top, left, bottom and right, to `out`, as RGB made upright by its `Turn`."""

    scan: Scan
    crop_index: Array
    area: Area
    planes: Planes
    box: Array
    turn: Array
    out: Array
    progress: Array


@kernel
def start(data: Array, headers: Array, tables: Tables, index: Array, box: Array, turn: Array, out: Array) -> Decoding:
    area = area_of(headers[0], box)
    scan, planes = scan_for(data, headers, tables, area), planes_for(data, headers[0], area)
    decoding = Decoding(scan, index, area, planes, box, turn, out, np.zeros(1, _PROGRESS))
    _start_over(decoding, BY_INDEX if len(index) else IN_SEQUENCE)
    return decoding


@inlined
def way_of(decoding: Decoding) -> Any:
    return decoding.progress[0].way


@helper
def finish_either(one: Decoding, other: Decoding, is_alone: bool) -> bool:
    """Decode until one of the two is finished, and return whether that is the first. If `is_alone`, they are one."""
    never_inline()
    while True:
        if is_alone:
            read_run(one.scan)
        if is_alone or read_either_run(one.scan, other.scan):
            if not _go_on(one):
                return True
        elif not _go_on(other):
            return False


@helper
def _go_on(decoding: Decoding) -> bool:
    """Take the run that has been read, and start the next. Returns whether there is one."""
    never_inline()
    scan, area, progress = decoding.scan, decoding.area, decoding.progress[0]
    if progress.way == NOT_DECODED:
        return False
    (rows, columns), position = mcu_grid(scan.headers[0]), end_run(scan, progress.end)
    is_sound = position != BAD and (progress.way == IN_SEQUENCE or _meets_checkpoint(decoding, position))
    if is_sound and progress.mcu % columns == 0:
        row = progress.mcu // columns - 1
        if area.first_row <= row < area.stop_row:
            box, turn, out = decoding.box, decoding.turn, decoding.out
            is_sound = write_rows(scan.headers[0], area, decoding.planes, row, scan.strips, box, turn, out)
        elif row + 1 == area.first_row:
            scan.strips[:] = 0
        if is_sound and row + 1 == (area.stop_row if progress.way == BY_INDEX else rows):
            return False
    return (is_sound and _start_run(decoding, position)) or _start_over(decoding, progress.way - 1)


@helper
def _start_over(decoding: Decoding, best_way: int) -> bool:
    """Start the first run, in the best way that can. Returns whether any could."""
    never_inline()
    scan, progress = decoding.scan, decoding.progress[0]
    if progress.mcu:
        scan.strips[:] = 0
    for way in range(best_way, NOT_DECODED, -1):
        progress.way, progress.mcu = way, decoding.area.first_row * mcu_grid(scan.headers[0])[1]
        if way == IN_SEQUENCE:
            progress.mcu, progress.end = 0, _unstuff_scan(scan.data, scan.headers[0], scan.stream)
            scan.predictors[:] = 0
        if _start_run(decoding, 0):
            return True
    progress.way = NOT_DECODED
    return False


@helper
def _start_run(decoding: Decoding, position: int) -> bool:
    never_inline()
    if way_of(decoding) == BY_INDEX:
        return _start_by_index(decoding.scan, decoding.crop_index, decoding.area, decoding.progress[0])
    return _start_in_sequence(decoding.scan, decoding.area, decoding.progress[0], position)


@helper
def _unstuff_scan(data: Array, header: Any, stream: Array) -> int:
    """All of it, with its restart markers. Returns its bits, or BAD unless the image's end comes next."""
    size, at = unstuff(data, header.scan, len(data), stream, 0)
    while header.restart_interval and at + 1 < len(data) and RST0 <= data[at + 1] <= RST7:
        stream[size], stream[size + 1] = MARKER, data[at + 1]
        size, at = unstuff(data, at + 2, len(data), stream, size + 2)
    return 8 * size if is_image_end(data, at) else BAD


@inlined
def _start_in_sequence(scan: Scan, area: Area, progress: Any, at: int) -> bool:
    """The run goes from any restart marker at `at` to the row's end, the area's edge or the next marker."""
    interval, columns, mcu = scan.headers[0].restart_interval, mcu_grid(scan.headers[0])[1], progress.mcu
    if interval and mcu and mcu % interval == 0:
        at = (at + 7) & -8
        marker = MARKER << 8 | RST0 + (mcu // interval - 1) % RESTART_MARKERS
        if at + 16 > progress.end or np.int64(peek(scan.stream, at) >> np.uint64(48)) != marker:
            return False
        at += 16
        scan.predictors[:] = 0
    (row, column), stop = divmod(mcu, columns), columns
    keeps = PREDICTORS if row < area.stop_row else NOTHING
    if area.first_row <= row < area.stop_row and column < area.stop:
        keeps, stop = (PREDICTORS, area.first) if column < area.first else (ALL, area.stop)
    count = min(stop - column, interval - mcu % interval if interval else columns)
    start_run(scan, at, column, column + count, keeps)
    progress.mcu += count
    return bool(progress.end != BAD)


@inlined
def _start_by_index(scan: Scan, index: Array, area: Area, progress: Any) -> bool:
    """The run goes from the checkpoint before the area's part of the next row to the one after it."""
    segments, columns = segments_in_row(index, scan.headers[0]), mcu_grid(scan.headers[0])[1]
    if not segments:
        return False
    row_start, stored = progress.mcu // columns * (segments + 1), scan.data[scan.headers[0].scan :]
    before, after = segment_of(area.first, segments, columns), segment_of(area.stop - 1, segments, columns) + 1
    progress.checkpoint = load_word(index, (row_start + after) * CHECKPOINT_BYTES)
    start = read_checkpoint(index, row_start + before, scan.predictors)
    end = position_of(np.uint64(progress.checkpoint))
    if not start < end <= 8 * len(stored):
        return False
    size, reached = unstuff(stored, start >> 3, end >> 3, scan.stream, 0)
    if reached != end >> 3:
        return False
    following = row_start + segments + 1 + before
    if following < len(index) // CHECKPOINT_BYTES:
        ahead = np.int64(stored.ctypes.data) + (position_of(load_word(index, following * CHECKPOINT_BYTES)) >> 3)
        for line in range(ahead, ahead + min(size, _PREFETCHED_BYTES) + CACHE_LINE, CACHE_LINE):
            prefetch(line)
    scan.stream[size] = stored[reached] if end & 7 else 0
    start_run(scan, start & 7, segment_start(before, segments, columns), segment_start(after, segments, columns), ALL)
    progress.mcu, progress.end = progress.mcu + columns, 8 * size + (end & 7)
    return True


@inlined
def _meets_checkpoint(decoding: Decoding, position: int) -> bool:
    progress = decoding.progress[0]
    for component in range(MAX_COMPONENTS):
        if decoding.scan.predictors[component] != predictor_of(np.uint64(progress.checkpoint), component):
            return False
    return bool(position == progress.end)
