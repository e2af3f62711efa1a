"""Makes Python's strings from Arrow's. Equal short ones become one object, since allocating is most of the cost."""

from typing import Any

import numpy as np
from numba import types

from feedline.core.copying import RANGES_AHEAD
from feedline.core.jit import brief_kernel, inlined, kernel, load_word, prefetch
from feedline.core.ragged import Array
from feedline.core.random import GOLDEN

#: Longer text seldom repeats, and takes longer to compare than to copy.
MAX_SHARED_BYTES = 64
#: The table of strings seen has this many bits of hash, so that it stays in the CPU's cache.
TABLE_BITS = 12
_WORD = 8
_EMPTY, _NULL = -1, -2

# Python's C API, with objects as their addresses. Only kernels that keep the GIL may call these.
_decoded = types.ExternalFunction("PyUnicode_FromStringAndSize", types.int64(types.int64, types.int64))
_new_reference = types.ExternalFunction("Py_NewRef", types.int64(types.int64))
_set_item = types.ExternalFunction("PyList_SetItem", types.int32(types.int64, types.int64, types.int64))
_item = types.ExternalFunction("PyList_GetItem", types.int64(types.int64, types.int64))
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())


def to_strings(array: Any, empty: object = "") -> list[Any]:
    """The values of a large_string array, with `empty` for each that is. Raises ValueError if one is damaged."""
    validity, offsets, text = array.buffers()
    bounds = _viewed(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    is_valid = _viewed(validity if array.null_count else None, np.uint8)
    rows, sources = [None] * len(array), np.empty(len(array), np.int64)
    _find_sources(_viewed(text, np.uint8), bounds, is_valid, array.offset, sources)
    _make(text.address if text else 0, bounds, sources, id(empty), id(rows))
    return rows


def look_up(codes: Array, addresses: Array, others: list[Any]) -> list[Any]:
    """The object at `addresses[code]` for each code, or for a 0 the next of `others`. Keep them all alive."""
    rows = [None] * len(codes)
    _look_up(codes, addresses, id(others), len(others), id(rows))
    return rows


@brief_kernel
def _look_up(codes: Array, addresses: Array, others: int, count: int, rows: int) -> None:
    values, zeros, found = np.empty(len(codes), np.int64), np.empty(len(codes) + 1, np.int64), 0
    for row in range(len(codes)):
        values[row], zeros[found] = addresses[codes[row]], row
        found += not codes[row]
    if found != count:
        raise ValueError("there must be another value for each code of 0")
    for number in range(count):
        values[zeros[number]] = _item(others, number)
    for row in range(len(codes)):
        prefetch(values[min(row + RANGES_AHEAD, len(codes) - 1)])
        _set_item(rows, row, _new_reference(values[row]))


def _viewed(buffer: Any, dtype: Any) -> Array:
    """Read-only whatever the buffer is, so that one compiled kernel serves."""
    view: Array = np.frombuffer(buffer or b"", dtype, buffer.size // np.dtype(dtype).itemsize if buffer else 0)
    view.flags.writeable = False
    return view


@kernel
def _find_sources(text: Array, bounds: Array, is_valid: Array, first_bit: int, sources: Array) -> None:
    """For each row, an earlier one with the same text, or else itself, _EMPTY or _NULL."""
    latest = np.zeros(1 << TABLE_BITS, np.int32)  # by hash
    for row in range(len(sources)):
        start, size = bounds[row], bounds[row + 1] - bounds[row]
        if start < 0 or not 0 <= size <= len(text) - start:
            raise ValueError("the text is damaged: an offset lies outside it")
        sources[row] = row if size else _EMPTY
        if len(is_valid) and not is_valid[(first_bit + row) >> 3] >> ((first_bit + row) & 7) & 1:
            sources[row] = _NULL
        elif 0 < size <= MAX_SHARED_BYTES and start + size + _WORD <= len(text):
            slot = _hash(text, start, size)
            other = latest[slot]
            if bounds[other + 1] - bounds[other] == size and _are_equal(text, bounds[other], start, size):
                sources[row] = sources[other] if sources[other] >= 0 else row
            latest[slot] = row


@brief_kernel
def _make(text: int, bounds: Array, sources: Array, empty: int, rows: int) -> None:
    """Fills the list at `rows`. New strings come first, so that neither loop has a branch to mispredict."""
    made, new, count = np.empty(len(sources) + 2, np.int64), np.empty(len(sources) + 1, np.int64), 0
    made[_EMPTY], made[_NULL] = empty, _item(rows, 0) if len(sources) else 0
    for row in range(len(sources)):
        new[count] = row
        count += sources[row] == row
    for row in new[:count]:
        made[row] = _decoded(text + bounds[row], bounds[row + 1] - bounds[row])
        if not made[row]:
            _clear_error()
            raise ValueError("the text is damaged, or is not UTF-8")
        _set_item(rows, row, made[row])
    for row in range(len(sources)):
        _set_item(rows, row, _new_reference(made[sources[row]]))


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
