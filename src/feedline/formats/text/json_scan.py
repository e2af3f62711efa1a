"""Kernels that find where JSON records start and end, without parsing them."""

from numba import types

from feedline.core.jit import helper, kernel
from feedline.core.ragged import Array
from feedline.formats.text.records import LINE, LINE_NUMBER, NEWLINE, POSITION, QUOTE, RETURN, SIZE, SPACE, START, TAB

#: A third part of the state of `find_items`, and its values.
EXPECTED = 2
OPENING, FIRST_ITEM, ITEM, SEPARATOR, NOTHING = range(5)
_BACKSLASH, _COMMA, _OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"\\,[]{}"

_memchr = types.ExternalFunction("memchr", types.int64(types.int64, types.int32, types.int64))


@helper
def after_mark(data: Array, at: int) -> int:
    """Skips a byte-order mark, which may start any line of files that were joined end to end."""
    return at + 3 if at + 2 < len(data) and data[at] == 0xEF and data[at + 1] == 0xBB and data[at + 2] == 0xBF else at


@helper
def is_space(byte: int) -> bool:
    return (byte == SPACE) | (byte == NEWLINE) | (byte == RETURN) | (byte == TAB)


@kernel
def find_lines(data: Array, address: int, state: Array, table: Array) -> int:
    """Fills `table` with the next lines that are not blank, and returns their number. `data` lies at `address`."""
    at, line, count = state[POSITION], state[LINE_NUMBER], 0
    while at < len(data) and count < table.shape[1]:
        newline = _memchr(address + at, NEWLINE, len(data) - at)
        stop = newline - address + 1 if newline else len(data)
        at = after_mark(data, at)
        while at < stop and is_space(data[at]):
            at += 1
        if at < stop:
            table[START, count], table[SIZE, count], table[LINE, count] = at, stop - at, line
            count += 1
        at, line = stop, line + 1
    state[POSITION], state[LINE_NUMBER] = at, line
    return count


@helper
def item_end(data: Array, at: int) -> tuple[int, int]:
    """Where the item at `at` ends, and how many newlines it has. It ends at -1 if it never does."""
    depth = newlines = 0
    while at < len(data):
        byte = data[at]
        if byte == QUOTE:
            at += 1
            while at < len(data) and data[at] != QUOTE:
                if data[at] == NEWLINE:  # which no string may hold, so its closing quote is missing
                    return -1, 0
                at += 2 if data[at] == _BACKSLASH else 1
        elif (byte == _OPEN_LIST) | (byte == _OPEN_OBJECT):
            depth += 1
        elif (byte == _CLOSE_LIST) | (byte == _CLOSE_OBJECT):
            depth -= 1
            if depth <= 0:
                return at + 1 + depth, newlines
        elif byte == _COMMA and depth == 0:
            return at, newlines
        elif byte == NEWLINE:
            newlines += 1
        at += 1
    return -1, 0


@kernel
def find_items(data: Array, state: Array, table: Array) -> int:
    """As `find_lines`, for the items of an array. It stops for good at the first byte that is out of place."""
    at, line, expected, count = state[POSITION], state[LINE_NUMBER], state[EXPECTED], 0
    at = after_mark(data, at) if at == 0 else at
    while at < len(data) and count < table.shape[1]:
        byte = data[at]
        if is_space(byte):
            line += byte == NEWLINE
        elif expected == OPENING and byte == _OPEN_LIST:
            expected = FIRST_ITEM
        elif (expected == FIRST_ITEM) | (expected == SEPARATOR) and byte == _CLOSE_LIST:
            expected = NOTHING
        elif expected == SEPARATOR and byte == _COMMA:
            expected = ITEM
        elif (expected == FIRST_ITEM) | (expected == ITEM):
            stop, newlines = item_end(data, at)
            if stop <= at:
                break
            table[START, count], table[SIZE, count], table[LINE, count] = at, stop - at, line
            at, line, expected, count = stop - 1, line + newlines, SEPARATOR, count + 1
        else:
            break
        at += 1
    state[POSITION], state[LINE_NUMBER], state[EXPECTED] = at, line, expected
    return count
