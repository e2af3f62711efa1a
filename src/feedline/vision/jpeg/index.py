"""The crop index: where decoding can start within a JPEG's entropy-coded data.

Each row of MCUs is cut into the same number of segments. The index holds, row by row, a checkpoint for the
start of every segment and one for the row's end. A checkpoint is a little-endian 64-bit word: the bit
position within the stored scan, above the three DC predictors. This is a stored format.
"""

from typing import Any

import numpy as np

from feedline.core.jit import helper, inlined, kernel, load_word, store_word
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.vision.jpeg.bits import unstuff
from feedline.vision.jpeg.header import (
    MARKER,
    MAX_CODE_BITS,
    MAX_COMPONENTS,
    RST0,
    blocks_in_mcu,
    mcu_grid,
    read_headers,
)
from feedline.vision.jpeg.huffman import (
    BAD,
    BLOCK_REACH,
    DC_CATEGORIES,
    LOOKUP_SHAPE,
    complete_dc_table,
    fill_lookups,
    read_dc,
    skip_ac,
)

CHECKPOINT_BYTES = 8
PREDICTOR_BITS = 11
PREDICTOR_BIAS = 1 << (PREDICTOR_BITS - 1)
POSITION_SHIFT = MAX_COMPONENTS * PREDICTOR_BITS
MAX_FILE_BYTES = 1 << (64 - POSITION_SHIFT - 3)
RESTART_MARKERS = 8
#: An index may add this much to its file. Dense files, the slowest to decode, so get the finest grid.
SIZE_BUDGET = 0.075


def build_crop_indexes(files: Ragged) -> Ragged:
    """An index for each file: empty where it is no JPEG, is damaged, or is of a kind that cannot be cut."""
    headers = read_headers(files)
    budget = (files.lengths * SIZE_BUDGET).astype(np.int64)
    space = Ragged(np.empty(budget.sum(), np.uint8), offsets_of(budget))
    indexes = [space.values[:0]] * len(files)
    for row in np.flatnonzero(headers["spliceable"]).tolist():
        index = space[row]
        indexes[row] = index[: _build(files[row], headers, row, index)]
    return Ragged.from_rows(indexes) if indexes else space


@inlined
def segment_start(segment: int, segments: int, mcu_columns: int) -> int:
    return segment * mcu_columns // segments


@inlined
def read_checkpoint(index: Array, number: int, predictors: Array) -> Any:
    """Fill `predictors` and return the bit position."""
    word = load_word(index, number * CHECKPOINT_BYTES)
    for component in range(MAX_COMPONENTS):
        biased = np.int64(word >> np.uint64(component * PREDICTOR_BITS)) & (2 * PREDICTOR_BIAS - 1)
        predictors[component] = biased - PREDICTOR_BIAS
    return np.int64(word >> np.uint64(POSITION_SHIFT))


@inlined
def _write_checkpoint(index: Array, number: int, position: int, predictors: Array) -> None:
    word = np.uint64(position) << np.uint64(POSITION_SHIFT)
    for component in range(MAX_COMPONENTS):
        word |= np.uint64((predictors[component] + PREDICTOR_BIAS) << (component * PREDICTOR_BITS))
    store_word(index, number * CHECKPOINT_BYTES, word)


@inlined
def fits_checkpoint(predictor: int) -> bool:
    return -PREDICTOR_BIAS <= predictor < PREDICTOR_BIAS


@kernel
def _build(data: Array, headers: Array, row: int, index: Array) -> int:
    """Walk the whole scan and fill as much of `index` as makes a regular grid. Returns that size, or 0."""
    header = headers[row]
    mcu_rows, mcu_columns = mcu_grid(header)
    segments = min(mcu_columns, len(index) // (CHECKPOINT_BYTES * mcu_rows) - 1)
    if segments < 1 or len(data) >= MAX_FILE_BYTES:
        return 0
    table = np.empty(MAX_CODE_BITS + DC_CATEGORIES, np.uint8)
    codes = np.empty(DC_CATEGORIES, np.int64)
    for component in range(header.components):
        if complete_dc_table(data, header.tables[header.dc_slot[component]], table, codes) == BAD:
            return 0
    lookups = np.empty(LOOKUP_SHAPE, np.uint16)
    fill_lookups(data, header, lookups)
    stream = np.empty(len(data) + BLOCK_REACH, np.uint8)
    predictors = np.empty(MAX_COMPONENTS, np.int64)

    at = header.scan
    rows_per_restart = header.restart_interval // mcu_columns or mcu_rows
    for first_row in range(0, mcu_rows, rows_per_restart):
        if first_row:
            restart = RST0 + (first_row // rows_per_restart - 1) % RESTART_MARKERS
            if at + 2 > len(data) or data[at + 1] != restart:
                return 0
            at += 2
        size, end = unstuff(data, at, len(data), stream)
        predictors[:] = 0
        position, counted, stored_at = 0, 0, at - header.scan
        for mcu_row in range(first_row, min(first_row + rows_per_restart, mcu_rows)):
            column = 0
            for segment in range(segments + 1):
                mcus = segment_start(segment, segments, mcu_columns) - column
                position = _walk(data, header, lookups, stream, position, 8 * size, mcus, predictors)
                if position == BAD:
                    return 0
                stored_at += _stuffed_size(stream[counted : position >> 3])
                column, counted = column + mcus, position >> 3
                number = mcu_row * (segments + 1) + segment
                _write_checkpoint(index, number, 8 * stored_at + (position & 7), predictors)
        at = end
    return int(mcu_rows * (segments + 1) * CHECKPOINT_BYTES)


@helper
def _walk(
    data: Array, header: Any, lookups: Array, stream: Array, at: int, end: int, mcus: int, predictors: Array
) -> int:
    """Step over `mcus` MCUs, keeping the DC predictors. Returns the position after them, or BAD."""
    for _ in range(mcus):
        for component in range(header.components):
            for _ in range(blocks_in_mcu(header, component)):
                difference, at = read_dc(data, header, lookups, component, stream, at)
                predictors[component] += difference
                if at == BAD or not fits_checkpoint(predictors[component]):
                    return BAD
                at = skip_ac(data, header, lookups, component, stream, at)
                if at == BAD or at > end:
                    return BAD
    return at


@inlined
def _stuffed_size(unstuffed: Array) -> int:
    size = len(unstuffed)
    for at in range(len(unstuffed)):
        size += unstuffed[at] == MARKER
    return size
