"""Makes Python's strings from Arrow's. Equal short ones become one object, since allocating is most of the cost."""

from typing import Any

import numpy as np
from numba import types

from feedline.core.copying import RANGES_AHEAD
from feedline.core.jit import brief_kernel, inlined, load_word, prefetch
from feedline.core.ragged import Array
from feedline.core.random import GOLDEN

#: Longer text seldom repeats, and takes longer to compare than to copy.
MAX_SHARED_BYTES = 64
#: The table of strings seen has this many bits of hash, so that it stays in the CPU's cache.
TABLE_BITS = 12
_WORD = 8

# Python's C API, with objects as their addresses. The kernel that calls these keeps the GIL.
_decoded = types.ExternalFunction("PyUnicode_FromStringAndSize", types.int64(types.int64, types.int64))
_new_reference = types.ExternalFunction("Py_NewRef", types.int64(types.int64))
_set_item = types.ExternalFunction("PyList_SetItem", types.int32(types.int64, types.int64, types.int64))
_item = types.ExternalFunction("PyList_GetItem", types.int64(types.int64, types.int64))
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())


def to_strings(array: Any, empty: object = "") -> list[Any]:
    """The values of a large_string array, with `empty` for each that is. Raises ValueError if one is damaged."""
    validity, offsets, text = array.buffers()
    rows = [None] * len(array)
    bounds = _viewed(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    is_valid = _viewed(validity if array.null_count else None, np.uint8)
    done = _fill(
        _viewed(text, np.uint8), text.address if text else 0, bounds, is_valid, array.offset, id(empty), id(rows)
    )
    if done < len(rows):
        raise ValueError("the text is damaged, or is not UTF-8")
    return rows


def look_up(codes: Array, addresses: Array, others: list[Any]) -> list[Any]:
    """The object at `addresses[code]` for each code, or for a 0 the next of `others`. Keep them all alive."""
    rows = [None] * len(codes)
    _look_up(codes, addresses, id(others), len(others), id(rows))
    return rows


@brief_kernel
def _look_up(codes: Array, addresses: Array, others: int, count: int, rows: int) -> None:
    taken = 0
    for row in range(len(codes)):
        prefetch(addresses[codes[min(row + RANGES_AHEAD, len(codes) - 1)]])
        if not codes[row] and taken == count:
            raise ValueError("there must be another value for each code of 0")
        value = addresses[codes[row]] if codes[row] else _item(others, taken)
        taken += not codes[row]
        _set_item(rows, row, _new_reference(value))


def _viewed(buffer: Any, dtype: Any) -> Array:
    """Read-only whatever the buffer is, so that one compiled kernel serves."""
    view: Array = np.frombuffer(buffer or b"", dtype, buffer.size // np.dtype(dtype).itemsize if buffer else 0)
    view.flags.writeable = False
    return view


@brief_kernel
def _fill(text: Array, address: int, bounds: Array, is_valid: Array, first_bit: int, empty: int, rows: int) -> int:
    """Sets the items of the list at `rows`, and returns how many were sound. `text` lies at `address`."""
    # For each hash, the latest string that had it: its start, its size, and its object, which the list keeps alive.
    seen = np.zeros((1 << TABLE_BITS, 3), np.int64)
    for row in range(len(bounds) - 1):
        if len(is_valid) and not is_valid[(first_bit + row) >> 3] >> ((first_bit + row) & 7) & 1:
            continue
        start, size = bounds[row], bounds[row + 1] - bounds[row]
        if start < 0 or not 0 <= size <= len(text) - start:
            return row
        is_shared = size <= MAX_SHARED_BYTES and start + size + _WORD <= len(text)
        slot = _hash(text, start, size) if is_shared else 0
        if not size:
            string = _new_reference(empty)
        elif is_shared and seen[slot, 1] == size and _are_equal(text, seen[slot, 0], start, size):
            string = _new_reference(seen[slot, 2])
        else:
            string = _decoded(address + start, size)
            if not string:
                _clear_error()
                return row
            if is_shared:
                seen[slot, 0], seen[slot, 1], seen[slot, 2] = start, size, string
        _set_item(rows, row, string)
    return len(bounds) - 1


@inlined
def _word(text: Array, at: int, left: int) -> Any:
    """The next eight bytes, of which only `left` count."""
    return load_word(text, at) << np.uint64(_WORD * max(_WORD - left, 0) & 63)


@inlined
def _hash(text: Array, start: int, size: int) -> int:
    mixed = np.uint64(0)
    for at in range(0, size, _WORD):
        mixed = (mixed ^ mixed >> np.uint64(32) ^ _word(text, start + at, size - at)) * GOLDEN
    return np.int64(mixed >> np.uint64(64 - TABLE_BITS))  # type: ignore[return-value]


@inlined
def _are_equal(text: Array, first: int, second: int, size: int) -> bool:
    differing = np.uint64(0)
    for at in range(0, size, _WORD):
        differing |= _word(text, first + at, size - at) ^ _word(text, second + at, size - at)
    return not differing
