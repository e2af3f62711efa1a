"""Bit-level access to entropy-coded data. A file stores each FF byte as FF 00, which is called stuffing."""

from typing import Any

import numpy as np

from feedline.core.jit import helper, inlined, load_word, store_word, swap_bytes, trailing_zeros
from feedline.core.ragged import Array
from feedline.vision.jpeg.header import MARKER

WORD = 8
#: The most bits that one peek or put handles: a word, less a byte for starting within one.
MAX_BITS = 56
_LOW_BITS = np.uint64(0x0101010101010101)
_HIGH_BITS = np.uint64(0x8080808080808080)


@inlined
def peek(data: Array, position: int, count: int) -> Any:
    """The `count` bits at bit `position`. A whole word must be readable there."""
    word = swap_bytes(load_word(data, position >> 3)) << np.uint64(position & 7)
    return np.int64(word >> np.uint64(64 - count))


@inlined
def put(out: Array, position: int, value: int, count: int) -> int:
    """Append 1 to MAX_BITS bits at bit `position`, clearing the rest of the word; return the new end."""
    used = position & 7
    kept = np.uint64(out[position >> 3] & (0xFF00 >> used)) << np.uint64(MAX_BITS)
    store_word(out, position >> 3, swap_bytes(kept | np.uint64(value) << np.uint64(64 - used - count)))
    return position + count


@helper
def append(out: Array, position: int, data: Array, start: int, stop: int) -> int:
    """Append the bits of `data` from `start` to `stop`; return the new end."""
    count = -position & 7  # reach a byte boundary first, so that the loop never reads back what it wrote
    while start < stop:
        count = min(count or MAX_BITS, stop - start)
        position = put(out, position, peek(data, start, count), count)
        start += count
        while stop - start >= MAX_BITS:
            store_word(out, position >> 3, swap_bytes(peek(data, start, 64)))
            position, start = position + MAX_BITS, start + MAX_BITS
        count = 0
    return position


@inlined
def _copy_until_marker_byte(data: Array, at: int, stop: int, out: Array, size: int) -> int:
    """Copy from `data[at]` to `out[size]`, up to `stop` or the first FF; return how many bytes."""
    count = 0
    while at + count + WORD <= stop:
        word = load_word(data, at + count)
        store_word(out, size + count, word)
        found = (~word - _LOW_BITS) & word & _HIGH_BITS
        if found:
            return int(count + (trailing_zeros(found) >> 3))
        count += WORD
    while at + count < stop and data[at + count] != MARKER:
        out[size + count] = data[at + count]
        count += 1
    return count


@helper
def unstuff(data: Array, at: int, stop: int, out: Array) -> tuple[int, int]:
    """Copy up to `stop` or a marker, without the stuffing. Returns the size and where reading ended."""
    size = 0
    while True:
        count = _copy_until_marker_byte(data, at, stop, out, size)
        at, size = at + count, size + count
        if at + 1 >= stop or data[at + 1] != 0:
            return size, at
        out[size] = MARKER
        at, size = at + 2, size + 1


@helper
def stuff(data: Array, stop: int, out: Array, size: int) -> int:
    """Append `data[:stop]` to `out[:size]` with stuffing, which may double it. Returns the new size."""
    at = 0
    while True:
        count = _copy_until_marker_byte(data, at, stop, out, size)
        at, size = at + count, size + count
        if at == stop:
            return size
        out[size], out[size + 1] = MARKER, 0
        at, size = at + 1, size + 2
