"""Turns Huffman codes into coefficients.

A code and the value after it are one symbol. Everything about a symbol is in one entry of a lookup table, so that the
loop over a block has no branch but its end, and waits on nothing but that table.
"""

from typing import Any

import numpy as np

from feedline.core.jit import helper, inlined
from feedline.core.ragged import Array
from feedline.vision.jpeg.bits import WORD, peek
from feedline.vision.jpeg.header import BLOCK_SIDE, BLOCK_SIZE, MAX_CODE_BITS, TABLE_SLOTS, blocks_in_mcu, read_u8
from feedline.vision.kernels.simd import LANES

BAD = -1
DC_CATEGORIES = 12  # a difference takes 0 to 11 bits
LOOKUP_BITS = 11
LOOKUP_SHAPE = (2 * TABLE_SLOTS, 1 << LOOKUP_BITS)
END_OF_BLOCK, SIXTEEN_ZEROS = 0x00, 0xF0
#: How far past its start a block can be read, whatever the data: buffers are this much longer.
BLOCK_REACH = BLOCK_SIZE * (MAX_CODE_BITS + 15) // 8 + 2 * WORD

# An entry's lowest byte is how many bits the symbol takes, and the next how far it moves along the block. The rest is
# what to subtract from those bits to leave the value. That depends on the value's first bit, so the lookup includes it.
_ADVANCE, _BIAS = 8, 16
#: The end of a block moves this far, which tells it from a run that overshoots.
ENDED = 128
#: The entry for a symbol that is too long for the table, or is none. It leaves the loop over a block as its end does.
_UNKNOWN_ADVANCE = ENDED + BLOCK_SIZE
UNKNOWN = _UNKNOWN_ADVANCE << _ADVANCE
#: With no more bits than this in a value, one window holds two symbols and the code of a third.
_SHORT_VALUE_BITS = 11

#: Coefficients lie in strips of LANES blocks, the same one of each side by side. A spare row takes what is not one.
STRIP = (BLOCK_SIZE + 1) * LANES
_ZIGZAG = sorted(
    range(BLOCK_SIZE),
    key=lambda at: ((diagonal := sum(divmod(at, BLOCK_SIDE))), at if diagonal % 2 else -at),
)
#: For each place in the order of coding, its place in the block.
NATURAL_ORDER = np.array(_ZIGZAG + [BLOCK_SIZE] * _UNKNOWN_ADVANCE, np.uint16)
IN_STRIP = NATURAL_ORDER * np.uint16(LANES)

#: Where each block of an MCU goes: at `first + mcu * step` among the blocks of the strips from `start` on.
PLACE = np.dtype([(name, np.int64) for name in ("component", "start", "first", "step")])
MAX_BLOCKS = 6


@helper
def fill_lookups(data: Array, header: Any, lookups: Array) -> None:
    for slot in range(len(lookups)):
        if header.tables[slot]:
            fill_lookup(data, header, slot, lookups[slot])


@helper
def fill_lookup(data: Array, header: Any, slot: int, lookup: Array) -> None:
    """Map the next LOOKUP_BITS bits to an entry."""
    counts = header.tables[slot]
    symbol_at, filled = counts + MAX_CODE_BITS, 0
    for length in range(1, LOOKUP_BITS):
        span = 1 << (LOOKUP_BITS - length - 1)
        for _ in range(data[counts + length - 1]):
            symbol = read_u8(data, symbol_at)
            for _ in range(2):
                entry = _entry(header, slot, length, symbol, filled // span)
                _fill(
                    lookup[filled : filled + span], entry if length_of(entry) <= length + _SHORT_VALUE_BITS else UNKNOWN
                )
                filled += span
            symbol_at += 1
    _fill(lookup[filled:], UNKNOWN)


@inlined
def _fill(entries: Array, entry: int) -> None:
    for at in range(len(entries)):
        entries[at] = entry


@inlined
def _entry(header: Any, slot: int, length: int, symbol: Any, code_and_bit: int) -> Any:
    zeros, value_bits = symbol >> 4, symbol & 15
    is_negative = not code_and_bit & 1  # the lower half of the range stands for negative values
    offset = ((1 << value_bits) - 1) * is_negative
    if slot < TABLE_SLOTS:
        is_valid, advance = symbol < DC_CATEGORIES, 0
    elif value_bits or symbol == SIXTEEN_ZEROS:
        is_valid, advance = True, zeros + 1
    else:  # in a progressive scan, its value is how many more blocks end with it
        is_valid, advance = symbol == END_OF_BLOCK or header.is_progressive != 0, ENDED
        value_bits, offset = zeros, 1 - (1 << zeros)
    bias = ((code_and_bit >> 1 << value_bits) + offset) & 0xFFFF
    return bias << _BIAS | advance << _ADVANCE | length + value_bits if is_valid else UNKNOWN


@helper
def _long_entry(data: Array, header: Any, slot: int, window: Any) -> Any:
    counts = header.tables[slot]
    first_code, symbol_at = np.int64(0), np.int64(counts + MAX_CODE_BITS)
    for length in range(1, MAX_CODE_BITS + 1):
        count, code_and_bit = read_u8(data, counts + length - 1), np.int64(window >> np.uint64(63 - length))
        if (code_and_bit >> 1) - first_code < count:
            symbol = read_u8(data, symbol_at + (code_and_bit >> 1) - first_code)
            return _entry(header, slot, length, symbol, code_and_bit)
        first_code, symbol_at = (first_code + count) << 1, symbol_at + count
    return UNKNOWN


@inlined
def _short_entry(lookups: Array, slot: int, window: Any) -> Any:
    return np.int64(lookups[np.uint64(slot), window >> np.uint64(64 - LOOKUP_BITS)])


@inlined
def entry_at(data: Array, header: Any, lookups: Array, slot: int, upcoming: Any, window: Any) -> Any:
    """For the symbol that `window` starts with, or UNKNOWN. `upcoming` has its first bits, and may be known sooner."""
    entry = _short_entry(lookups, slot, upcoming)
    return entry if entry != UNKNOWN else _long_entry(data, header, slot, window)


@inlined
def length_of(entry: Any) -> Any:
    return entry & 0xFF


@inlined
def advance_of(entry: Any) -> Any:
    return entry >> _ADVANCE & 0xFF


@inlined
def value_of(window: Any, entry: Any) -> Any:
    return np.int64(np.int16(np.int64(window >> np.uint64(-entry & 63)) - (entry >> _BIAS)))


@inlined
def after(window: Any, entry: Any) -> Any:
    return window << np.uint64(entry & 63)


@inlined
def in_strips(block: int) -> Any:
    """Where a block's first coefficient lies among the strips of its row."""
    return np.int64(np.uint64(block) // np.uint64(LANES) * np.uint64(STRIP) + np.uint64(block) % np.uint64(LANES))


@inlined
def _read_block(
    data: Array, header: Any, lookups: Array, component: int, stream: Array, position: int, out: Array, at: int
) -> tuple[int, int]:
    """Write the AC coefficients. Returns the DC difference and the block's end, which is BAD if it is corrupt."""
    window = peek(stream, position)
    entry = entry_at(data, header, lookups, header.dc_slot[component], window, window)
    difference, slot, coefficient = value_of(window, entry), header.ac_slot[component], 0
    while entry != UNKNOWN:
        position += length_of(entry)
        window = after(window, entry)
        while coefficient < BLOCK_SIZE - 1:
            # The rest of the last window holds the next code, so its entry need not wait for a fresh window.
            entry = _short_entry(lookups, slot, window)
            window, position, coefficient = _take(peek(stream, position), entry, position, coefficient, out, at)
            if coefficient >= BLOCK_SIZE - 1:
                break
            entry = _short_entry(lookups, slot, window)
            window, position, coefficient = _take(window, entry, position, coefficient, out, at)
        if coefficient < _UNKNOWN_ADVANCE:
            return difference, BAD if BLOCK_SIZE <= coefficient < ENDED else position
        window = peek(stream, position)
        entry = _long_entry(data, header, slot, window)
        _, _, coefficient = _take(window, entry, position, coefficient - _UNKNOWN_ADVANCE, out, at)
    return 0, BAD


@inlined
def _take(window: Any, entry: Any, position: int, coefficient: int, out: Array, at: int) -> tuple[Any, int, int]:
    coefficient += advance_of(entry)
    out[np.uint64(at) + IN_STRIP[np.uint64(coefficient)]] = value_of(window, entry)
    return after(window, entry), position + length_of(entry), coefficient


@helper
def read_mcus(
    data: Array,
    header: Any,
    lookups: Array,
    stream: Array,
    position: int,
    end: int,
    predictors: Array,
    places: Array,
    first: int,
    stop: int,
    out: Array,
) -> int:
    """Decode into the `places` of the MCUs from `first` to `stop`, which must be zero. Returns their end, or BAD."""
    for mcu in range(first, stop):
        for block in range(len(places)):
            place = places[block]
            at = place.start + in_strips(place.first + mcu * place.step)
            difference, position = _read_block(data, header, lookups, place.component, stream, position, out, at)
            if position == BAD or position > end:
                return BAD
            predictors[place.component] += difference
            out[at] = predictors[place.component]
    return position


@helper
def place_nowhere(header: Any, start: int, places: Array) -> int:
    """Fill `places` for MCUs that are only stepped over, into the strip at `start`. Returns how many they are."""
    count = 0
    for component in range(header.components):
        for _ in range(blocks_in_mcu(header, component)):
            place = places[count]
            place.component, place.start, place.first, place.step = component, start, 0, 0
            count += 1
    return count
