"""Bit-level access to entropy-coded data. A file stores each FF byte as FF 00, which is called stuffing."""

from typing import Any

import numpy as np

from feedline.core.jit import helper, inlined, load_word, store_word, swap_bytes, trailing_zeros
from feedline.core.ragged import Array
from feedline.vision.jpeg.header import EOI, MARKER

WORD = 8
_LOW_BITS = np.uint64(0x0101010101010101)
_HIGH_BITS = np.uint64(0x8080808080808080)


@inlined
def peek(data: Array, position: int) -> Any:
    """At least 57 bits from bit `position` on, at the top of a word. A whole word must be readable there."""
    return swap_bytes(load_word(data, position >> 3)) << np.uint64(position & 7)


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
def unstuff(data: Array, at: int, stop: int, out: Array, size: int) -> tuple[int, int]:
    """Append to `out[:size]`, up to `stop` or a marker, without the stuffing. Returns the size and where it ended."""
    while True:
        count = _copy_until_marker_byte(data, at, stop, out, size)
        at, size = at + count, size + count
        if at + 1 >= stop or data[at + 1] != 0:
            return size, at
        out[size] = MARKER
        at, size = at + 2, size + 1


@inlined
def is_image_end(data: Array, at: int) -> Any:
    """Whether the marker that `unstuff` stopped at is the image's last."""
    return at + 1 < len(data) and data[at + 1] == EOI
