"""The crop index: where decoding can start within a JPEG's entropy-coded data.

Each row of MCUs is cut into the same number of segments. The index holds, row by row, a checkpoint for the
start of every segment and one for the row's end. A checkpoint is a little-endian 64-bit word: the bit
position within the stored scan, above the three DC predictors. This is a stored format.
"""

from typing import Any

import numpy as np

from feedline.core.jit import inlined, kernel, load_word, store_word
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.vision.jpeg.bits import is_image_end, unstuff
from feedline.vision.jpeg.blocks import PREDICTORS, end_run, read_run, scan_for, start_run
from feedline.vision.jpeg.header import MARKER, MAX_COMPONENTS, RESTART_MARKERS, RST0, mcu_grid, read_headers
from feedline.vision.jpeg.huffman import BAD
from feedline.vision.jpeg.planes import Area
from feedline.vision.jpeg.tables import tables_for

CHECKPOINT_BYTES = 8
PREDICTOR_BITS = 11
PREDICTOR_BIAS = 1 << (PREDICTOR_BITS - 1)
POSITION_SHIFT = MAX_COMPONENTS * PREDICTOR_BITS
MAX_FILE_BYTES = 1 << (64 - POSITION_SHIFT - 3)
#: An index may add this much to its file. Dense files, the slowest to decode, so get the finest grid.
SIZE_BUDGET = 0.075


def build_crop_indexes(files: Ragged) -> Ragged:
    """An index for each file: empty where it is no JPEG, is damaged, or is of a kind that cannot be cut."""
    headers = read_headers(files)
    budget = (files.lengths * SIZE_BUDGET).astype(np.int64)
    space = Ragged(np.empty(budget.sum(), np.uint8), offsets_of(budget))
    indexes = [space.values[:0]] * len(files)
    for row in np.flatnonzero(headers["is_sequential"]).tolist():
        index = space[row]
        indexes[row] = index[: _build(files[row], headers, row, index)]
    return Ragged.from_rows(indexes) if indexes else space


@inlined
def segments_in_row(index: Array, header: Any) -> int:
    """0 if the index does not fit the image."""
    mcu_rows, mcu_columns = mcu_grid(header)
    segments = len(index) // (CHECKPOINT_BYTES * mcu_rows) - 1
    fits = 1 <= segments <= mcu_columns and len(index) == mcu_rows * (segments + 1) * CHECKPOINT_BYTES
    return segments if fits else 0


@inlined
def segment_start(segment: int, segments: int, mcu_columns: int) -> int:
    return segment * mcu_columns // segments


@inlined
def segment_of(mcu_column: int, segments: int, mcu_columns: int) -> int:
    return ((mcu_column + 1) * segments - 1) // mcu_columns


@inlined
def read_checkpoint(index: Array, number: int, predictors: Array) -> Any:
    """Fill `predictors` and return the bit position."""
    word = load_word(index, number * CHECKPOINT_BYTES)
    for component in range(MAX_COMPONENTS):
        predictors[component] = predictor_of(word, component)
    return position_of(word)


@inlined
def predictor_of(checkpoint: Any, component: int) -> Any:
    biased = np.int64(checkpoint >> np.uint64(component * PREDICTOR_BITS)) & (2 * PREDICTOR_BIAS - 1)
    return biased - PREDICTOR_BIAS


@inlined
def position_of(checkpoint: Any) -> Any:
    return np.int64(checkpoint >> np.uint64(POSITION_SHIFT))


@inlined
def _write_checkpoint(index: Array, number: int, position: int, predictors: Array) -> None:
    word = np.uint64(position) << np.uint64(POSITION_SHIFT)
    for component in range(MAX_COMPONENTS):
        word |= np.uint64((predictors[component] + PREDICTOR_BIAS) << (component * PREDICTOR_BITS))
    store_word(index, number * CHECKPOINT_BYTES, word)


@inlined
def _fit_checkpoint(predictors: Array) -> bool:
    first, second, third = predictors[0], predictors[1], predictors[2]
    return bool(min(first, second, third) >= -PREDICTOR_BIAS and max(first, second, third) < PREDICTOR_BIAS)


@kernel
def _build(data: Array, headers: Array, row: int, index: Array) -> int:
    """Walk the whole scan and fill as much of `index` as makes a regular grid. Returns that size, or 0.

    A file that would be left to libjpeg without an index gets none, since the two differ on damaged coefficients.
    """
    header = headers[row]
    mcu_rows, mcu_columns = mcu_grid(header)
    segments = min(mcu_columns, len(index) // (CHECKPOINT_BYTES * mcu_rows) - 1)
    if segments < 1 or len(data) >= MAX_FILE_BYTES or header.restart_interval % mcu_columns:
        return 0
    scan = scan_for(data, headers[row : row + 1], tables_for(data, header, True, False), Area(0, 0, 0, 0, 0, 0))
    stream, predictors = scan.stream, scan.predictors

    at = header.scan
    rows_per_restart = header.restart_interval // mcu_columns or mcu_rows
    for first_row in range(0, mcu_rows, rows_per_restart):
        if first_row:
            restart = RST0 + (first_row // rows_per_restart - 1) % RESTART_MARKERS
            if at + 2 > len(data) or data[at + 1] != restart:
                return 0
            at += 2
        size, end = unstuff(data, at, len(data), stream, 0)
        predictors[:] = 0
        position, counted, stored_at = 0, 0, at - header.scan
        for mcu_row in range(first_row, min(first_row + rows_per_restart, mcu_rows)):
            column = 0
            for segment in range(segments + 1):
                stop = segment_start(segment, segments, mcu_columns)
                start_run(scan, position, column, stop, PREDICTORS)
                read_run(scan)
                position = end_run(scan, 8 * size)
                if position == BAD or not _fit_checkpoint(predictors):
                    return 0
                stored_at += _stuffed_size(stream[counted : position >> 3])
                column, counted = stop, position >> 3
                number = mcu_row * (segments + 1) + segment
                _write_checkpoint(index, number, 8 * stored_at + (position & 7), predictors)
        if first_row + rows_per_restart < mcu_rows and (position + 7) >> 3 != size:
            return 0
        at = end
    if not is_image_end(data, at):
        return 0
    return int(mcu_rows * (segments + 1) * CHECKPOINT_BYTES)


@inlined
def _stuffed_size(unstuffed: Array) -> int:
    size = len(unstuffed)
    for at in range(len(unstuffed)):
        size += unstuffed[at] == MARKER
    return size
