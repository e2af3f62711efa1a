"""The fast tables of a sequential scan, in which one lookup covers several Huffman symbols.

For blocks that are kept, it covers two if both codes fit in its bits, as most do. For those that are skipped, it covers
as many as fit. A block's end counts as one more coefficient, of zero.
"""

from typing import Any, NamedTuple

import numpy as np

from feedline.core.jit import helper, inlined, kernel
from feedline.core.ragged import Array
from feedline.core.vectors import LANES
from feedline.vision.jpeg.bits import WORD
from feedline.vision.jpeg.header import BLOCK_SIZE, MAX_CODE_BITS, MAX_COMPONENTS, MAX_SYMBOLS, read_u8
from feedline.vision.jpeg.huffman import (
    ENDED,
    LOOKUP_BITS,
    LOOKUP_SHAPE,
    SHORT_VALUE_BITS,
    UNKNOWN,
    advance_of,
    bias_of,
    entry_of,
    fill_lookup,
    length_of,
)
from feedline.vision.kernels.scalars import count_up_to, item_at

_ENTRIES = 1 << LOOKUP_BITS
_TABLE = np.dtype(
    [
        # For the next LOOKUP_BITS bits: what the symbols take together, how far they move along the block, and AT_END
        # if they end it. Then the same for skipping.
        *((kind + name, np.uint8, _ENTRIES) for kind in ("", "skipped_") for name in ("length", "advance", "ends")),
        # The first symbol alone, and the bias of the last. A lone symbol is both.
        ("first_advance", np.uint8, _ENTRIES),
        ("first_value", np.int8, _ENTRIES),
        ("bias", np.int16, _ENTRIES),
        # For a code of any length: where those of each length end among 16-bit windows, what takes one to its symbol's
        # number, and each symbol's entries, by the first bit of its value.
        ("limits", np.int32, MAX_CODE_BITS),
        ("shifts", np.int32, MAX_CODE_BITS),
        ("entries", np.uint32, 2 * MAX_SYMBOLS),
    ]
)
#: The offsets of the fields within a table.
LENGTH, ADVANCE, ENDS, FOR_SKIPPING, _, _, FIRST_ADVANCE, FIRST_VALUE, BIAS, _LIMITS, _SHIFTS, _SYMBOL_ENTRIES = (
    field[1] for field in (_TABLE.fields or {}).values()
)
TABLE_BYTES, _MAX_FIRST_VALUE = _TABLE.itemsize, 127
#: It is the size of `blocks.PLACE`, and a shift by it clears any advance.
AT_END = 32
#: Advances are in words of a strip, which an address can be scaled by. These span one coefficient, and a whole block.
WORDS_APART = LANES * np.dtype(np.int16).itemsize // WORD
BLOCK_WORDS = BLOCK_SIZE * WORDS_APART
#: The advance of a symbol that a table does not cover.
NOT_COVERED = BLOCK_WORDS - 1
#: In a smaller file, joining symbols costs more than it saves, unless other files share its tables.
JOINED_FROM_BYTES = 12 << 10
# While the skipping fields are made, each entry is one number, so that adding two joins them.
_WORDS_SHIFT, _ENDS_SHIFT = 8, 24


class Tables(NamedTuple):
    """`lookups` are by slot. `fast` has each component's DC and AC table, unless an earlier one has the same."""

    lookups: Array
    fast: Array
    are_joined: bool
    can_skip: bool


@kernel
def tables_for(data: Array, header: Any, skips_much: bool, are_shared: bool) -> Tables:
    joins, runs = are_shared or len(data) >= JOINED_FROM_BYTES, np.zeros(2 * _ENTRIES, np.uint32)
    fast = np.empty(2 * MAX_COMPONENTS, _TABLE)
    tables = Tables(np.empty(LOOKUP_SHAPE, np.uint32), fast, joins, joins and skips_much)
    for component in range(header.components):
        for is_ac in range(1, -1, -1) if first_alike(header, component) == component else range(0):
            slot = header.ac_slot[component] if is_ac else header.dc_slot[component]
            lookup, table = tables.lookups[slot], fast[2 * component + is_ac]
            fill_lookup(data, header, slot, lookup)
            _fill_singles(lookup, table)
            _fill_codes(data, header, slot, table)
            if joins and is_ac:
                _pair(data[header.tables[slot] :], lookup, table)
            if tables.can_skip:
                for bits in range(1 if is_ac else LOOKUP_BITS, LOOKUP_BITS + 1):
                    _fill_runs(data, header, slot, bits, runs)
                _skip_runs(runs[_ENTRIES:], table)
    return tables


@kernel
def tables_after(
    data: Array, header: Any, skips_much: bool, other_data: Array, other_header: Any, other: Tables
) -> Tables:
    """`tables_for`, or those of another file if it has the same codes, as most from one camera or program do."""
    are_shared = header.components == other_header.components
    for component in range(header.components if are_shared else 0):
        dc, ac = header.dc_slot[component], header.ac_slot[component]
        are_shared &= dc == other_header.dc_slot[component] and ac == other_header.ac_slot[component]
        for slot in (dc, ac):
            are_shared = are_shared and _are_equal(data[header.tables[slot] :], other_data[other_header.tables[slot] :])
    if are_shared and other.are_joined and (other.can_skip or not skips_much):
        return other
    return tables_for(data, header, skips_much, are_shared)


@helper
def _are_equal(table: Array, other: Array) -> bool:
    """Of two Huffman tables, each from its counts on."""
    at, size = 0, MAX_CODE_BITS
    while at < size and table[at] == other[at]:
        size += read_u8(table, at) if at < MAX_CODE_BITS else 0
        at += 1
    return at == size


@inlined
def first_alike(header: Any, component: int) -> int:
    """The first component that has the same Huffman tables."""
    for other in range(component):
        if header.dc_slot[other] == header.dc_slot[component] and header.ac_slot[other] == header.ac_slot[component]:
            return other
    return component


@inlined
def words_in(entry: Any) -> Any:
    """How far a symbol moves along its block."""
    coefficients = max(np.uint8(advance_of(entry) & (ENDED - 1)), np.uint8(1))
    return np.uint8(min(np.uint16(coefficients * WORDS_APART), np.uint16(NOT_COVERED)))


@inlined
def any_entry(table: int, window: Any) -> Any:
    """For the symbol that `window` starts with, from the table at that address. It has no branch to mispredict."""
    shorter = count_up_to(table + _LIMITS, np.int32(window >> np.uint64(64 - MAX_CODE_BITS)))
    if shorter == MAX_CODE_BITS:
        return UNKNOWN
    code_and_bit = np.int64(window >> np.uint64(62 - shorter))
    return item_at(table + _SYMBOL_ENTRIES, code_and_bit + item_at(table + _SHIFTS, shorter, np.int32), np.uint32)


@helper
def _fill_codes(data: Array, header: Any, slot: int, table: Any) -> None:
    counts, code, number = header.tables[slot], 0, 0
    for length in range(1, MAX_CODE_BITS + 1):
        table.shifts[length - 1] = 2 * (number - code)
        for _ in range(data[counts + length - 1]):
            symbol = read_u8(data, counts + MAX_CODE_BITS + number)
            for bit in range(2):
                table.entries[2 * number + bit] = entry_of(header, slot, length, symbol, 2 * code + bit)
            code, number = code + 1, number + 1
        table.limits[length - 1], code = code << (MAX_CODE_BITS - length), code << 1


@helper
def _fill_singles(lookup: Array, table: Any) -> None:
    """A loop for each field, or the compiler would not use vectors."""
    for at in range(_ENTRIES):
        table.length[at] = length_of(lookup[at])
    for at in range(_ENTRIES):
        table.bias[at] = bias_of(lookup[at])
    for at in range(_ENTRIES):
        table.ends[at] = AT_END * (advance_of(lookup[at]) == ENDED)
    for at in range(_ENTRIES):
        table.first_advance[at] = table.advance[at] = words_in(lookup[at])


@helper
def _pair(counts: Array, lookup: Array, table: Any) -> None:
    """Add the second symbols. `counts` are how many codes there are of each length."""
    start = 0
    while start < len(lookup):
        first = np.int64(lookup[start])
        left = max(LOOKUP_BITS - length_of(first), 0) if first != UNKNOWN else 0
        value = np.int16((start >> left) - bias_of(first))
        seconds = 0  # short codes come first, so those that fit with their value's first bit are the first so many
        for length in range(1, left if advance_of(first) < ENDED and abs(value) <= _MAX_FIRST_VALUE else 0):
            seconds += read_u8(counts, length - 1) << (left - length)
        for rest in range(seconds):
            at, second = np.uint64(start + rest), np.int64(lookup[np.uint64(rest << length_of(first))])
            if second != UNKNOWN:
                table.first_value[at] = value
                table.length[at] += length_of(second)
                table.advance[at] += words_in(second)
                table.ends[at] = AT_END * (advance_of(second) == ENDED)
                table.bias[at] = bias_of(second) + (start >> left << length_of(second))
        start += 1 << left


@helper
def _fill_runs(data: Array, header: Any, slot: int, bits: int, runs: Array) -> None:
    """Set `runs[2**bits + n]` to all the symbols whose codes lie within the `bits` bits of n, or to 0 if none does.

    That is the first, and then the run of the bits that it leaves, which must have been filled from the AC table.
    """
    counts, at = header.tables[slot], 1 << bits
    symbol_at = counts + MAX_CODE_BITS
    for length in range(1, bits + 1):
        for _ in range(data[counts + length - 1]):
            entry = entry_of(header, slot, length, read_u8(data, symbol_at), 0)
            ends = advance_of(entry) == ENDED
            own = length_of(entry) | np.int64(words_in(entry)) << _WORDS_SHIFT | AT_END * ends << _ENDS_SHIFT
            rests = 1 << (0 if ends else max(bits - length_of(entry), 0))
            if entry == UNKNOWN or length_of(entry) > length + SHORT_VALUE_BITS:
                own, rests = 0, 1
            for n in range(1 << (bits - length)):
                runs[np.uint64(at + n)] = own + runs[np.uint64(rests + (n & (rests - 1)))]
            at, symbol_at = at + (1 << (bits - length)), symbol_at + 1
    runs[at : 2 << bits] = 0


@helper
def _skip_runs(runs: Array, table: Any) -> None:
    for at in range(_ENTRIES):
        table.skipped_length[at] = runs[at]
    for at in range(_ENTRIES):
        table.skipped_advance[at] = min(np.uint16(runs[at] >> _WORDS_SHIFT), NOT_COVERED) if runs[at] else NOT_COVERED
    for at in range(_ENTRIES):
        table.skipped_ends[at] = runs[at] >> _ENDS_SHIFT
