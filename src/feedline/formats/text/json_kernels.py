"""Kernels that parse JSON records of a known type into the values of each of its fields.

A type is a table of nodes in depth-first order, whose first is the record's struct. Parsing notes each value that it
meets on a tape, which is then sorted by node. It gives up at anything that does not fit the type exactly.
"""

from typing import Any

import numpy as np
from numba import types

from feedline.core.jit import copy_items, helper, inlined, kernel, load_word, store_word, trailing_zeros
from feedline.core.ragged import Array
from feedline.formats.text.json_scan import is_space, item_end
from feedline.formats.text.records import QUOTE, SPACE

#: The columns of the table. `STOP` is the node after its last descendant, and a key is a span of the array of keys.
KIND, PARENT, STOP, CHILDREN, KEY_START, KEY_SIZE = range(6)
#: A value of the kind ANY is passed over, and is not checked.
STRUCT, LIST, TEXT, INTEGER, FLOAT, BOOL, NULL, ANY = range(8)
FAILED = -1
#: Text is copied a word at a time, which may write this far past its end.
SPARE_BYTES = 8

_BACKSLASH, _COMMA, _COLON, _OPEN_LIST, _OPEN_OBJECT, _U, _N, _T = b"\\,:[{unt"
_ZERO, _NINE, _MINUS, _PLUS, _POINT, _EXPONENT = b"09-+.e"
_LOWER_CASE = 0x20
#: What is added to an opening bracket to give its closing one.
_TO_CLOSING = 2
_NULL, _TRUE, _FALSE = (int.from_bytes(word, "little") for word in (b"null", b"true", b"false"))
_ONES = np.uint64(0x0101010101010101)
_ESCAPED = np.zeros(256, np.uint8)
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.array([int(chr(byte), 16) if chr(byte) in "0123456789abcdefABCDEF" else FAILED for byte in range(256)])
#: A float holds these exactly, so one product or quotient of them is rounded correctly.
_POWERS_OF_TEN, _EXACT = np.array([float(10**power) for power in range(23)]), 1 << 53
_MAX_DIGITS = 19

_strtod = types.ExternalFunction("strtod", types.float64(types.int64, types.int64))


@inlined
def _after_space(data: Array, at: int, last: int) -> int:
    while data[at] <= SPACE and at < last and is_space(data[at]):
        at += 1
    return at


@inlined
def _after_word(data: Array, at: int, word: int) -> int:
    while word and data[at] == word & 0xFF:
        at, word = at + 1, word >> 8
    return FAILED if word else at


@inlined
def _bytes_below(word: Any, limit: int) -> Any:
    """The top bit of each byte of `word` that is below `limit`. It is right up to the first that is."""
    return (word - _ONES * np.uint64(limit)) & ~word & _ONES << np.uint64(7)


@helper
def _escaped_unit(data: Array, at: int) -> int:
    """The value of the escape of four hexadecimal digits at `at`."""
    unit = 0 if data[at] == _BACKSLASH and data[at + 1] == _U else FAILED
    for digit in range(at + 2, at + 6):
        if unit < 0:
            break
        unit = unit << 4 | _HEX[data[digit]]
    return unit


@helper
def _unescape(data: Array, at: int, text: Array, end: int) -> tuple[int, int]:
    """Writes the character of the escape at `at` as UTF-8. A lone surrogate is left for validation to find."""
    unit = _escaped_unit(data, at)
    if unit < 0:
        return FAILED, end
    low = _escaped_unit(data, at + 6)
    is_pair = (unit >> 10 == 0x36) & (low >> 10 == 0x37)
    code = 0x10000 + ((unit & 0x3FF) << 10) + (low & 0x3FF) if is_pair else unit
    more = 0 if code < 0x80 else 1 if code < 0x800 else 2 if code < 0x10000 else 3
    text[end] = code >> 6 * more | (0xF80 >> more if more else 0)
    for byte in range(1, more + 1):
        text[end + byte] = 0x80 | code >> 6 * (more - byte) & 0x3F
    return at + 6 + 6 * is_pair, end + more + 1


@inlined
def _string(data: Array, at: int, text: Array, end: int) -> tuple[int, int]:
    """Copies the string at `at` to `text[end:]`, and returns where each then ends."""
    if data[at] != QUOTE:
        return FAILED, end
    at += 1
    while at >= 0:
        while at + 8 <= len(data):
            word = load_word(data, at)
            store_word(text, end, word)
            quotes, backslashes = word ^ _ONES * np.uint64(QUOTE), word ^ _ONES * np.uint64(_BACKSLASH)
            special = _bytes_below(quotes, 1) | _bytes_below(backslashes, 1) | _bytes_below(word, SPACE)
            if special:
                plain = trailing_zeros(special) >> 3
                at, end = at + plain, end + plain
                break
            at, end = at + 8, end + 8
        byte = data[at]
        if byte == QUOTE:
            return at + 1, end
        if byte != _BACKSLASH:
            text[end] = byte
            at, end = at + 1 if byte >= SPACE else FAILED, end + 1
        elif _ESCAPED[data[at + 1]]:
            text[end] = _ESCAPED[data[at + 1]]
            at, end = at + 2, end + 1
        else:
            at, end = _unescape(data, at, text, end)
    return FAILED, end


@inlined
def _digits(data: Array, at: int, value: Any) -> tuple[int, Any]:
    """Appends the digits at `at` to `value`, which wraps around if there are too many."""
    while _ZERO <= data[at] <= _NINE:
        at, value = at + 1, value * np.uint64(10) + np.uint64(data[at] - _ZERO)
    return at, value


@helper
def _number(data: Array, address: int, start: int, is_float: bool, stopped: Array) -> tuple[int, int]:
    """Where the number at `start` ends, and its value or its float's bits. `strtod` sets `stopped`."""
    is_negative = data[start] == _MINUS
    first = start + is_negative
    at, value = _digits(data, first, np.uint64(0))
    count, whole_end, power = at - first, at, 0
    if not count or (count > 1 and data[first] == _ZERO):
        return FAILED, 0
    whole = -np.int64(value) if is_negative else np.int64(value)
    if not is_float:
        return at if count <= _MAX_DIGITS and np.int64(value) >= 0 else FAILED, whole  # type: ignore[return-value]
    if data[at] == _POINT:
        at, value = _digits(data, at + 1, value)
        power = whole_end + 1 - at
        if not power:
            return FAILED, 0
    count -= power
    if data[at] | _LOWER_CASE == _EXPONENT:
        sign, first = data[at + 1], at + 1 + ((data[at + 1] == _MINUS) | (data[at + 1] == _PLUS))
        at, exponent = _digits(data, first, np.uint64(0))
        if not 0 < at - first <= 3:
            return FAILED, 0
        power += -int(np.int64(exponent)) if sign == _MINUS else int(np.int64(exponent))
    if count <= _MAX_DIGITS and value <= np.uint64(_EXACT) and abs(power) < len(_POWERS_OF_TEN):
        size = value / _POWERS_OF_TEN[-power] if power < 0 else value * _POWERS_OF_TEN[power]
        result = float(whole) if at == whole_end else -size if is_negative else size
    else:
        result = _strtod(address + start, stopped.ctypes.data)
        # An integer here would be rounded, and in another locale `strtod` stops at the point.
        if at == whole_end or stopped[0] != address + at or np.isinf(result):
            return FAILED, 0
    return at, np.float64(result).view(np.int64)  # type: ignore[return-value]


@inlined
def _child_named(nodes: Array, keys: Array, parent: int, child: int, text: Array, start: int, size: int) -> int:
    """It looks from `child` on, which is right if the keys come in their usual order."""
    for _ in range(nodes[parent, CHILDREN]):
        child = child if child < nodes[parent, STOP] else parent + 1
        if nodes[child, KEY_SIZE] == size:
            same, first = 0, nodes[child, KEY_START]
            while same < size and text[start + same] == keys[first + same]:
                same += 1
            if same == size:
                return child
        child = nodes[child, STOP]
    return FAILED


@helper
def _note_null(nodes: Array, node: int, tape: Array, count: int) -> int:
    """A null struct's fields are null too."""
    stop = nodes[node, STOP]
    while node < stop:
        tape[count, 0], tape[count, 1], count = ~node, 0, count + 1
        node = node + 1 if nodes[node, KIND] == STRUCT else nodes[node, STOP]
    return count


@kernel
def parse(data: Array, address: int, bounds: Array, nodes: Array, keys: Array, text: Array, tape: Array) -> int:
    """Parses the records between `bounds`, which each end in a newline, and returns the length of the tape.

    A row of `tape` has a node, inverted for a null, and its value: for text its size in `text`, and for a list its
    length. `data` lies at `address`.
    """
    # Of each node, its latest row of the tape. Of each struct, the child that is expected next.
    latest, expected = np.full(len(nodes), FAILED), np.zeros(len(nodes), np.int64)
    count, end, stopped = 0, 0, np.zeros(1, np.int64)
    for record in range(len(bounds) - 1):
        at, last, node = bounds[record], bounds[record + 1] - 1, 0
        while node >= 0:
            at = _after_space(data, at, last)
            if count + 2 * len(nodes) > len(tape):
                return FAILED
            byte, kind, parent, value = data[at], nodes[node, KIND], nodes[node, PARENT], 0
            latest[node] = count
            if byte == _N and node:
                at, count = _after_word(data, at, _NULL), _note_null(nodes, node, tape, count)
            else:
                if kind == TEXT:
                    at, stop = _string(data, at, text, end)
                    value, end = stop - end, stop
                elif (kind == INTEGER) | (kind == FLOAT):
                    at, value = _number(data, address, at, kind == FLOAT, stopped)
                elif kind == BOOL:
                    at, value = _after_word(data, at, _TRUE if byte == _T else _FALSE), int(byte == _T)
                elif kind == ANY:
                    at = item_end(data[: last + 1], at)[0]
                elif kind != NULL and byte == (_OPEN_LIST if kind == LIST else _OPEN_OBJECT):
                    at, parent, expected[node] = at + 1, node, node + 1
                else:
                    return FAILED
                tape[count, 0], tape[count, 1], count = node, value, count + 1
            if at < 0:
                return FAILED
            node = FAILED
            while parent >= 0:  # close what ends here, and find the node of the next value
                at, row, is_list = _after_space(data, at, last), latest[parent], nodes[parent, KIND] == LIST
                if data[at] == (_OPEN_LIST if is_list else _OPEN_OBJECT) + _TO_CLOSING:
                    if not is_list and tape[row, 1] < nodes[parent, CHILDREN]:
                        if parent:  # within an object, a missing key is not the same as a null
                            return FAILED
                        for child in range(1, len(nodes)):
                            if not nodes[child, PARENT] and latest[child] < row:
                                count = _note_null(nodes, child, tape, count)
                    at, parent = at + 1, nodes[parent, PARENT]
                    continue
                if tape[row, 1]:
                    if data[at] != _COMMA:
                        return FAILED
                    at = _after_space(data, at + 1, last)
                tape[row, 1] += 1
                node = parent + 1
                if not is_list:
                    at, stop = _string(data, at, text, end)
                    node = _child_named(nodes, keys, parent, expected[parent], text, end, stop - end)
                    if at < 0 or node < 0 or latest[node] > row:
                        return FAILED
                    at = _after_space(data, at, last)
                    if data[at] != _COLON:
                        return FAILED
                    at, expected[parent] = at + 1, nodes[node, STOP]
                break
        if _after_space(data, at, last) != last:
            return FAILED
    return count


@kernel
def sort_by_node(nodes: Array, tape: Array, text: Array, values: Array, is_valid: Array, sorted_text: Array) -> Array:
    """Fills the last three from `tape` and `text`. Returns where each node's values and text start, and then end."""
    bounds = np.zeros((len(nodes) + 1, 2), np.int64)
    for row in range(len(tape)):
        node = max(tape[row, 0], ~tape[row, 0])
        bounds[node + 1, 0] += 1
        bounds[node + 1, 1] += tape[row, 1] * (nodes[node, KIND] == TEXT)
    places, at = np.zeros((len(nodes), 2), np.int64), 0
    for node in range(len(nodes)):
        for column in range(2):
            places[node, column] = bounds[node, column]
            bounds[node + 1, column] += bounds[node, column]
    for row in range(len(tape)):
        node, value = max(tape[row, 0], ~tape[row, 0]), tape[row, 1]
        values[places[node, 0]], is_valid[places[node, 0]] = value, tape[row, 0] >= 0
        places[node, 0] += 1
        if nodes[node, KIND] == TEXT:
            copy_items(text, at, sorted_text, places[node, 1], value)
            at, places[node, 1] = at + value, places[node, 1] + value
    return bounds
