"""A kernel that finds the rows of a CSV file, and notes the kinds of value in each column. It parses as Arrow does."""

from typing import NamedTuple

import numpy as np

from feedline.core.jit import helper, inlined, kernel
from feedline.core.ragged import Array
from feedline.formats.text.json_scan import after_mark
from feedline.formats.text.kinds import (
    BOOL,
    FLOAT,
    INTEGER,
    MISSING,
    NEGATIVE,
    NULL,
    PAST_64_BITS,
    PAST_FLOAT,
    PAST_INT64,
    TEXT,
)
from feedline.formats.text.records import FAULT, LINE, LINE_NUMBER, NEWLINE, POSITION, QUOTE, RETURN, SIZE, SPACE, START

#: More parts of the state: the number of cells in the last row that was found, and the first row's bytes.
CELLS, FIRST_START, FIRST_SIZE = range(2, 5)
#: What may be wrong with a row.
SOUND, WRONG_WIDTH, STRAY_QUOTE, REPEATS_FIRST = range(4)

MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N", " ")
TRUE_WORDS, FALSE_WORDS = ("true", "True", "TRUE"), ("false", "False", "FALSE")
_FLOAT_WORDS = ("nan", "NaN", "NAN", "inf", "Inf", "INF", "-inf", "-Inf", "-INF", "Infinity")
_KINDS = {MISSING: MISSING_WORDS, BOOL: TRUE_WORDS + FALSE_WORDS, FLOAT: _FLOAT_WORDS}
#: Each word as a big-endian number, and its kind.
_WORDS = np.array([(int.from_bytes(word.encode()), kind) for kind, words in _KINDS.items() for word in words])
_ZERO, _NINE, _MINUS, _PLUS, _EXPONENT = b"09-+e"
_LOWER_CASE = 0x20
_LIMITS = np.array([list(str(limit).zfill(20).encode()) for limit in (2**53, 2**63 - 1, 2**63, 2**64 - 1)], np.uint8)
_OF_FLOAT, _OF_INT64, _OF_NEGATIVE, _OF_UINT64 = range(4)


class Syntax(NamedTuple):
    delimiter: int
    quoting: bool
    point: int
    #: Whether a row of nothing but delimiters counts as blank, as a spreadsheet's empty row is saved.
    skips_empty_rows: bool


@inlined
def _after_digits(data: Array, at: int, stop: int) -> int:
    while at < stop and _ZERO <= data[at] <= _NINE:
        at += 1
    return at


@helper
def _exceeds(data: Array, start: int, stop: int, limit: int) -> bool:
    """Whether the digits are a greater number than one of `_LIMITS`."""
    if stop - start > 20:
        return True
    for place in range(20):
        digit = data[stop - 20 + place] if stop - 20 + place >= start else _ZERO
        if digit != _LIMITS[limit, place]:
            return bool(digit > _LIMITS[limit, place])
    return False


@helper
def _word_kind(data: Array, start: int, stop: int) -> int:
    if stop - start <= 8 and data[start]:
        word = 0
        for at in range(start, stop):
            word = word << 8 | data[at]
        for row in range(len(_WORDS)):
            if _WORDS[row, 0] == word:
                return int(_WORDS[row, 1])
    return TEXT


@inlined
def cell_kind(data: Array, first: int, last: int, point: int) -> int:
    """A plus sign or a leading zero makes a number text, since it is then an id or a telephone number."""
    if first == last:
        return NULL
    start, stop = first, last
    while start < stop and data[start] == SPACE:
        start += 1
    while start < stop and data[stop - 1] == SPACE:
        stop -= 1
    is_negative = start < stop and data[start] == _MINUS
    start += is_negative
    at = _after_digits(data, start, stop)
    digits = at - start
    if digits > 1 and data[start] == _ZERO:
        return TEXT
    if digits and at == stop:
        kind = INTEGER | NEGATIVE * is_negative
        if digits > 15 and _exceeds(data, start, stop, _OF_FLOAT):
            kind |= PAST_FLOAT | PAST_INT64 * (not is_negative and _exceeds(data, start, stop, _OF_INT64))
            kind |= PAST_64_BITS * _exceeds(data, start, stop, _OF_NEGATIVE if is_negative else _OF_UINT64)
        return kind
    if at < stop and data[at] == point:
        at = _after_digits(data, at + 1, stop)
        digits = at - start - 1
    if not digits:
        return _word_kind(data, first, last)
    if at + 1 < stop and data[at] | _LOWER_CASE == _EXPONENT:
        exponent = at + 1 + ((data[at + 1] == _MINUS) | (data[at + 1] == _PLUS))
        at = _after_digits(data, exponent, stop)
        if not 0 < at - exponent <= 3:
            return TEXT
    return FLOAT if at == stop else TEXT


@inlined
def _ends_line(byte: int) -> bool:
    return (byte == NEWLINE) | (byte == RETURN)


@inlined
def _after_line(data: Array, at: int) -> int:
    while at < len(data) and not _ends_line(data[at]):
        at += 1
    return at + 2 if at + 1 < len(data) and data[at] == RETURN and data[at + 1] == NEWLINE else min(at + 1, len(data))


@helper
def _closing_quote(data: Array, at: int) -> tuple[int, int]:
    """Where the quoted cell that opens at `at` closes, and how many line ends it has."""
    newlines, at = 0, at + 1
    while at < len(data):
        if data[at] == QUOTE:
            if at + 1 == len(data) or data[at + 1] != QUOTE:
                break
            at += 1
        newlines += data[at] == NEWLINE
        at += 1
    return at, newlines


@helper
def _are_equal(data: Array, first: int, second: int, size: int) -> bool:
    at = 0
    while at < size and data[first + at] == data[second + at]:
        at += 1
    return at == size


@kernel
def skip_lines(data: Array, count: int) -> int:
    at = 0
    for _ in range(min(count, len(data))):
        at = _after_line(data, at)
    return at


@kernel
def find_rows(data: Array, syntax: Syntax, kinds: Array, state: Array, table: Array) -> int:
    """Fills `table` with the next rows that are not blank, and returns their number.

    A sound row has a cell for each of `kinds`, to which its cells' kinds are added.
    """
    at, line, count, width = state[POSITION], state[LINE_NUMBER], 0, len(kinds)
    own, (delimiter, quoting, point, skips_empty_rows) = np.zeros(width, np.int64), syntax
    while at < len(data) and count < table.shape[1]:
        at = start = after_mark(data, at)
        while at < len(data) and (skips_empty_rows if data[at] == delimiter else data[at] == SPACE):
            at += 1
        is_empty_cell = width == 1 and not skips_empty_rows and state[FIRST_SIZE] > 0 and start < len(data)
        if (at == len(data) or _ends_line(data[at])) and not is_empty_cell:
            at, line = _after_line(data, at), line + 1
            continue
        at, cells, newlines, fault = start, 0, 0, SOUND
        while True:
            first = at
            if quoting and at < len(data) and data[at] == QUOTE:
                last, inside = _closing_quote(data, at)
                first, at, newlines = at + 1, last + 1, newlines + inside
                if at > len(data) or (at < len(data) and data[at] != delimiter and not _ends_line(data[at])):
                    # Only this line is bad, so that one stray quote does not swallow the rows after it.
                    at, newlines, fault = first, newlines - inside, STRAY_QUOTE
                    break
            else:
                while at < len(data) and data[at] != delimiter and not _ends_line(data[at]):
                    at += 1
                last = at
            if cells < width:
                own[cells] = TEXT if kinds[cells] & TEXT and first < last else cell_kind(data, first, last, point)
            cells += 1
            if at == len(data) or data[at] != delimiter:
                break
            at += 1
        if fault == SOUND and cells != width:
            fault = WRONG_WIDTH
        elif (
            fault == SOUND
            and at - start == state[FIRST_SIZE]
            and _are_equal(data, start, state[FIRST_START], at - start)
        ):
            fault = REPEATS_FIRST
        if not state[FIRST_SIZE]:
            state[FIRST_START], state[FIRST_SIZE] = start, at - start
        for cell in range(width if fault == SOUND else 0):
            kinds[cell] |= own[cell]
        at = _after_line(data, at)
        table[START, count], table[SIZE, count], table[LINE, count], table[FAULT, count] = (
            start,
            at - start,
            line,
            fault,
        )
        state[CELLS], line, count = cells, line + newlines + 1, count + 1
    state[POSITION], state[LINE_NUMBER] = at, line
    return count
