"""Decodes the sequential JPEGs of a chunk, two at a time, and can resize each while it is still in the CPU's cache."""

from typing import Any

import numpy as np

from feedline.core.jit import kernel
from feedline.core.ragged import Array
from feedline.vision.jpeg.sequential import NOT_DECODED, Decoding, finish_either, start, way_of
from feedline.vision.jpeg.tables import Tables, tables_after, tables_for
from feedline.vision.kernels.render import render
from feedline.vision.kernels.simd import RGB
from feedline.vision.kernels.taps import FLOAT_ONE


@kernel
def decode_chunk(
    files: Array,
    file_offsets: Array,
    headers: Array,
    indexes: Array,
    index_offsets: Array,
    boxes: Array,
    turns: Array,
    pixels: Array,
    ways: Array,
    resizing: tuple[Any, ...] | None,
) -> int:
    """Write each file's box to `pixels`, end to end. `ways` gets how each was decoded. Returns how many were not.

    With `resizing`, `pixels` holds only two boxes at a time, one in each half, and they are passed on to `render`.
    """
    rows, spaces, count = np.empty_like(ways), np.zeros(len(ways) + 1, np.int64), 0
    for row in range(len(headers)):
        ways[row], rows[count] = NOT_DECODED, row
        count += headers[row].is_sequential != 0
        spaces[row + 1] = spaces[row] + (boxes[row, 2] - boxes[row, 0]) * (boxes[row, 3] - boxes[row, 1]) * RGB
    if not count:
        return len(headers)

    chunk = (files, file_offsets, headers, indexes, index_offsets, boxes, turns)
    lacks_index = index_offsets[1:] == index_offsets[:-1]
    row, free_half, undecoded = rows[0], len(pixels) // 2, len(headers)
    tables = tables_for(files[file_offsets[row] : file_offsets[row + 1]], headers[row], lacks_index[row], False)
    if resizing is not None:
        spaces[row] = 0
    waiting, waiting_row = _start(chunk, row, tables, pixels[spaces[row] :]), row
    # Each turn starts another image and finishes one of the two, until the last is left alone.
    for number in range(1, count + 1):
        decoding, row = waiting, waiting_row
        if number < count:
            row, scan = rows[number], waiting.scan
            if resizing is not None:
                spaces[row] = free_half
            data = files[file_offsets[row] : file_offsets[row + 1]]
            tables = tables_after(data, headers[row], lacks_index[row], scan.data, scan.headers[0], scan.tables)
            decoding = _start(chunk, row, tables, pixels[spaces[row] :])
        if not finish_either(decoding, waiting, number == count):
            decoding, row, waiting, waiting_row = waiting, waiting_row, decoding, row
        free_half = spaces[row]
        ways[row] = way_of(decoding)
        undecoded -= ways[row] != NOT_DECODED
        if resizing is not None and ways[row] != NOT_DECODED:
            regions, windows, resampling, rounds, scale, shift, planar, out, offsets = resizing
            one, own = slice(row, row + 1), out[offsets[row] : offsets[row + 1]]
            render(decoding.out, regions[one], windows[one], resampling, FLOAT_ONE, rounds, scale, shift, planar, own)
    return undecoded


@kernel
def _start(chunk: tuple[Array, ...], row: int, tables: Tables, space: Array) -> Decoding:
    files, file_offsets, headers, indexes, index_offsets, boxes, turns = chunk
    data, index = files[file_offsets[row] : file_offsets[row + 1]], indexes[index_offsets[row] : index_offsets[row + 1]]
    size = (boxes[row, 2] - boxes[row, 0]) * (boxes[row, 3] - boxes[row, 1]) * RGB
    return start(data, headers[row : row + 1], tables, index, boxes[row], turns[row], space[:size])
