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
    rows, spaces, count, written = np.empty_like(ways), np.empty_like(ways), 0, 0
    for row in range(len(headers)):
        ways[row], rows[count], spaces[count] = NOT_DECODED, row, written
        count += headers[row].is_sequential != 0
        written += (boxes[row, 2] - boxes[row, 0]) * (boxes[row, 3] - boxes[row, 1]) * RGB
    if not count:
        return len(headers)

    row, chunk = rows[0], (files, file_offsets, headers, indexes, index_offsets, boxes, turns)
    is_bare = index_offsets[1:] == index_offsets[:-1]
    tables = tables_for(files[file_offsets[row] : file_offsets[row + 1]], headers[row], is_bare[row], False)
    free, taken, undecoded = len(pixels) // 2, 0, len(headers)
    waiting, waiting_row = _start(chunk, row, tables, pixels[spaces[0] if resizing is None else taken :]), row
    for number in range(1, count + 1):
        decoding, row = waiting, waiting_row
        if number < count:
            row, scan = rows[number], waiting.scan
            data = files[file_offsets[row] : file_offsets[row + 1]]
            tables = tables_after(data, headers[row], is_bare[row], scan.data, scan.headers[0], scan.tables)
            decoding = _start(chunk, row, tables, pixels[spaces[number] if resizing is None else free :])
        if not finish_either(decoding, waiting, number == count):
            decoding, row, free, waiting, waiting_row, taken = waiting, waiting_row, taken, decoding, row, free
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
