"""Decodes the blocks of a sequential scan, a run at a time. A run is some MCUs of one row.

Where a block ends cannot be predicted, so the loop has no branch for that. Each lookup must wait for the one before it,
so the loop reads the runs of two images side by side. There is a loop for each mix of runs that are kept and skipped.
"""

from typing import Any, NamedTuple

import numpy as np

from feedline.core.jit import helper, inlined, kernel, never_inline, swap_bytes
from feedline.core.ragged import Array
from feedline.core.vectors import LANES
from feedline.vision.jpeg.bits import WORD
from feedline.vision.jpeg.header import BLOCK_SIDE, MAX_COMPONENTS, blocks_in_mcu, mcu_grid
from feedline.vision.jpeg.huffman import (
    BAD,
    BLOCK_REACH,
    ENDED,
    LOOKUP_BITS,
    STRIP,
    UNKNOWN,
    advance_of,
    after,
    entry_at,
    in_strips,
    length_of,
    value_of,
)
from feedline.vision.jpeg.planes import Area, block_row_of
from feedline.vision.jpeg.tables import (
    ADVANCE,
    AT_END,
    BIAS,
    BLOCK_WORDS,
    ENDS,
    FIRST_ADVANCE,
    FIRST_VALUE,
    FOR_SKIPPING,
    LENGTH,
    NOT_COVERED,
    TABLE_BYTES,
    WORDS_APART,
    Tables,
    any_entry,
    first_alike,
    words_in,
)
from feedline.vision.kernels.scalars import address_of, choose, item_at, set_word, word_at

#: What a run keeps of its blocks.
NOTHING, PREDICTORS, ALL = range(3)

#: One block of a row of MCUs: the addresses of its AC table, its first coefficient, and the next block's DC table.
#: If it is skipped, it is given the bit that it ends at. It has AT_END bytes, so adding that goes on to the next.
PLACE = np.dtype([(name, np.int64) for name in ("ac_table", "address", "next_table", "end")])
(_AC_TABLE, _ADDRESS, _NEXT_TABLE, _END), _PLACE_BYTES = range(4), AT_END
#: A cursor is how far a run has been read, in addresses, which take fewer instructions than indices: of the next bit,
#: its block's PLACE and its fast table. Then come the words of the block so far, and what is fixed for the run.
_BIT, _PLACE, _TABLE, _WORDS, _START, _FIRST, _STOP, _KEEPS, _CURSOR_SIZE = range(9)


@inlined
def blocks_of(header: Any) -> Any:
    """How many an MCU has."""
    return blocks_in_mcu(header, 0) + header.components - 1


class Scan(NamedTuple):
    """What reading MCUs needs. `stream` holds their bits, and `places` points into `tables`, `strips` and `spare`."""

    data: Array
    headers: Array  # its own alone, since Numba cannot return a record in a tuple
    tables: Tables
    stream: Array
    predictors: Array
    places: Array
    strips: Array
    spare: Array
    cursor: Array


@kernel
def scan_for(data: Array, headers: Array, tables: Tables, area: Area) -> Scan:
    """There is a PLACE for each block in a row of MCUs, and one more.

    Blocks outside the `area` are needed only for their first coefficients, so they overlap, in `spare`.
    """
    header = headers[0]
    blocks, across, columns = blocks_of(header), header.mcu_width // BLOCK_SIDE, mcu_grid(header)[1]
    places = np.zeros(columns * blocks + 1, PLACE)
    strips, spare = np.zeros(area.block_rows * area.strips * STRIP, np.int16), np.empty(len(places) + STRIP, np.int16)
    for block in range(blocks):
        component = max(block - blocks_in_mcu(header, 0) + 1, 0)
        start = block_row_of(header, component, block // across) * area.strips * STRIP
        first, stride = (0, 1) if component else (block % across, across)
        dc_table = address_of(tables.fast, 2 * first_alike(header, component), 2)
        for column in range(columns):
            place = places[column * blocks + block]
            places[column * blocks + block - 1].next_table, place.ac_table = dc_table, dc_table + TABLE_BYTES
            if area.first <= column < area.stop:
                at = start + in_strips(first + (column - area.first) * stride)
                place.address = address_of(strips, at, STRIP - LANES + 1)
            else:
                place.address = address_of(spare, column * blocks + block, STRIP)
    # A run is checked against the data's end only once it has been read.
    stream = np.empty(len(data) + len(places) * BLOCK_REACH, np.uint8)
    predictors, cursor = np.zeros(MAX_COMPONENTS, np.int64), np.zeros(_CURSOR_SIZE, np.int64)
    return Scan(data, headers, tables, stream, predictors, places, strips, spare, cursor)


@inlined
def start_run(scan: Scan, position: int, first: int, stop: int, keeps: int) -> None:
    """Set the cursor for a row's MCUs from `first` to `stop`, which begin at bit `position` of the stream.

    Their strips must be zero. Where the tables cannot skip, it keeps ALL.
    """
    cursor, first, blocks = scan.cursor, first * blocks_of(scan.headers[0]), (stop - first) * blocks_of(scan.headers[0])
    start = 8 * address_of(scan.stream, position >> 3, (blocks + 1) * BLOCK_REACH) + (position & 7)
    place = address_of(scan.places, first, blocks + 1)
    _store((start, place, scan.places[first - 1].next_table, 0), cursor)
    cursor[_START], cursor[_FIRST], cursor[_STOP] = start, place, place + blocks * _PLACE_BYTES
    cursor[_KEEPS] = keeps if scan.tables.can_skip else ALL


@inlined
def read_run(scan: Scan) -> None:
    if scan.cursor[_KEEPS] == ALL:
        _keep(scan.cursor)
    else:
        _skip(scan.cursor)


@inlined
def read_either_run(one: Scan, other: Scan) -> bool:
    """Read until one of the two runs has ended. Returns whether that is the first."""
    first, second = (one.cursor, other.cursor) if one.cursor[_KEEPS] == ALL else (other.cursor, one.cursor)
    if second[_KEEPS] == ALL:
        _keep_both(first, second)
    elif first[_KEEPS] == ALL:
        _keep_and_skip(first, second)
    else:
        _skip_both(first, second)
    return bool(one.cursor[_PLACE] == one.cursor[_STOP])


@inlined
def end_run(scan: Scan, end: int) -> Any:
    """Add up the differences of its first coefficients. Returns where it ended, or BAD if that is past `end`."""
    header, cursor, predictors = scan.headers[0], scan.cursor, scan.predictors
    position, keeps, start = cursor[_BIT] - 8 * address_of(scan.stream, 0, 0), cursor[_KEEPS], cursor[_START]
    if cursor[_TABLE] == BAD or position > end:
        return BAD
    lumas, blocks, block = blocks_in_mcu(header, 0), blocks_of(header), 0
    for place in range(cursor[_FIRST], cursor[_STOP] if keeps != NOTHING else 0, _PLACE_BYTES):
        component, block = np.uint64(max(block - lumas + 1, 0)), 0 if block + 1 == blocks else block + 1
        if keeps == ALL:
            predictors[component] += item_at(word_at(place, _ADDRESS), 0, np.int16)
            _put(predictors[component], word_at(place, _ADDRESS), WORDS_APART)
        else:
            window, start = _window_at(start), word_at(place, _END)
            entry = entry_at(scan.data, header, scan.tables.lookups, header.dc_slot[component], window, window)
            predictors[component] += value_of(window, entry)
    return position


def _loop_for_one(keeps: bool) -> Any:
    def read(cursor: Array) -> None:
        never_inline()
        state, stop = _state_of(cursor), cursor[_STOP]
        rest = _window_at(state[_BIT])
        while state[_PLACE] != stop:
            goes_on, state, rest = _look_up(state, rest, _window_at(state[_BIT]), stop, keeps)
            if goes_on:
                _, state, rest = _look_up(state, rest, rest, stop, keeps)
        _store(state, cursor)

    return helper(read)


def _loop_for_two(keeps: bool, other_keeps: bool) -> Any:
    def read_two(cursor: Array, other_cursor: Array) -> None:
        never_inline()
        one, stop, other, other_stop = _state_of(cursor), cursor[_STOP], _state_of(other_cursor), other_cursor[_STOP]
        rest, other_rest = _window_at(one[_BIT]), _window_at(other[_BIT])
        while one[_PLACE] != stop and other[_PLACE] != other_stop:
            goes_on, one, rest = _look_up(one, rest, _window_at(one[_BIT]), stop, keeps)
            if goes_on:
                window = _window_at(other[_BIT])
                goes_on, other, other_rest = _look_up(other, other_rest, window, other_stop, other_keeps)
            if goes_on:
                goes_on, one, rest = _look_up(one, rest, rest, stop, keeps)
            if goes_on:
                goes_on, other, other_rest = _look_up(other, other_rest, other_rest, other_stop, other_keeps)
        _store(one, cursor)
        _store(other, other_cursor)

    return helper(read_two)


_keep, _skip = _loop_for_one(True), _loop_for_one(False)
_keep_both, _skip_both = _loop_for_two(True, True), _loop_for_two(False, False)
_keep_and_skip = _loop_for_two(True, False)


@inlined
def _look_up(state: Any, rest: Any, window: Any, stop: int, keeps: bool) -> tuple[bool, Any, Any]:
    """Read one lookup's symbols. Returns whether the run goes on in this `window`, the state, and the window's rest.

    The lookup takes its bits from the `rest` of the window before, since those are known sooner than a new window is.
    """
    bit, place, table, words = state
    upcoming, own = np.int64(rest >> np.uint64(64 - LOOKUP_BITS)), table if keeps else table + FOR_SKIPPING
    length, ends = item_at(own + LENGTH, upcoming, np.uint8), item_at(own + ENDS, upcoming, np.uint8)
    reached = words + item_at(own + ADVANCE, upcoming, np.uint8)
    if reached >= NOT_COVERED:
        state = _after_any_symbol(state, stop, keeps)
        return False, state, _window_at(state[_BIT])
    if keeps:
        address, first = word_at(place, _ADDRESS), words + item_at(table + FIRST_ADVANCE, upcoming, np.uint8)
        _put(item_at(table + FIRST_VALUE, upcoming, np.int8), address, first)
        _put(np.int64(window >> np.uint64(-length & 63)) - item_at(table + BIAS, upcoming, np.int16), address, reached)
    else:
        set_word(place, _END, bit + length)
    state = _moved(bit + length, place, reached, ends)
    return state[_PLACE] != stop, state, after(window, length)


@inlined
def _after_any_symbol(state: Any, stop: int, keeps: bool) -> Any:
    """For one that is too long for a lookup, or is near its block's last coefficient. A bad one ends the run as BAD."""
    bit, place, table, words = state
    window = _window_at(bit)
    entry = any_entry(table, window)
    words += words_in(entry)
    if entry == UNKNOWN or words > BLOCK_WORDS:
        return bit, stop, BAD, words
    if keeps:
        _put(value_of(window, entry), word_at(place, _ADDRESS), words)
    else:
        set_word(place, _END, bit + length_of(entry))
    is_last = (words == BLOCK_WORDS) | (advance_of(entry) == ENDED)
    return _moved(bit + length_of(entry), place, words, AT_END * is_last)


@inlined
def _moved(bit: int, place: int, words: int, ends: int) -> Any:
    """The state after a symbol. `ends` is 0, or AT_END for the next block."""
    table = choose(ends != 0, word_at(place, _NEXT_TABLE), word_at(place, _AC_TABLE))
    return bit, place + ends, table, words >> (ends & 63)


@inlined
def _state_of(cursor: Array) -> Any:
    return cursor[_BIT], cursor[_PLACE], cursor[_TABLE], cursor[_WORDS]


@inlined
def _store(state: Any, cursor: Array) -> None:
    cursor[_BIT], cursor[_PLACE], cursor[_TABLE], cursor[_WORDS] = state


@inlined
def _window_at(bit: int) -> Any:
    """`peek`, by address."""
    return swap_bytes(np.uint64(item_at(bit >> 3, 0, np.int64))) << np.uint64(bit & 7)


@inlined
def _put(value: Any, address: int, words: int) -> None:
    """Write the last coefficient within so many `words` of the block at `address`."""
    set_word(address - WORDS_APART * WORD, words, np.int16(value))
