"""Just enough Huffman coding to step over blocks and to rewrite a DC difference."""

from typing import Any

import numpy as np

from feedline.core.jit import helper, inlined
from feedline.core.ragged import Array
from feedline.vision.jpeg.bits import MAX_BITS, WORD, peek
from feedline.vision.jpeg.header import BLOCK_SIZE, MAX_CODE_BITS, TABLE_SLOTS

BAD = -1
DC_CATEGORIES = 12  # a difference takes 0 to 11 bits
LOOKUP_BITS = 10
LOOKUP_SHAPE = (2 * TABLE_SLOTS, 1 << LOOKUP_BITS)
END_OF_BLOCK, SIXTEEN_ZEROS = 0x00, 0xF0
#: How far past its start a block can be read, whatever the data: buffers are this much longer.
BLOCK_REACH = BLOCK_SIZE * (MAX_CODE_BITS + 15) // 8 + 2 * WORD


@helper
def fill_lookups(data: Array, header: Any, lookups: Array) -> None:
    """For each table, map the next LOOKUP_BITS bits to `length << 8 | symbol`, or 0 for a longer code."""
    for slot in range(len(lookups)):
        counts = header.tables[slot]
        if not counts:
            continue
        lookup, symbol_at, filled = lookups[slot], counts + MAX_CODE_BITS, 0
        for length in range(1, LOOKUP_BITS + 1):
            for _ in range(data[counts + length - 1]):
                prefixed = lookup[filled : filled + (1 << (LOOKUP_BITS - length))]
                prefixed[:] = length << 8 | data[symbol_at]
                symbol_at, filled = symbol_at + 1, filled + len(prefixed)
        lookup[filled:] = 0


@helper
def _long_code(data: Array, counts: int, bits: Any) -> Any:
    first_code, symbol_at = np.int64(0), np.int64(counts + MAX_CODE_BITS)
    for length in range(1, MAX_CODE_BITS + 1):
        count = np.int64(data[counts + length - 1])
        rank = (bits >> (MAX_CODE_BITS - length)) - first_code
        if rank < count:
            return length << 8 | np.int64(data[symbol_at + rank])
        first_code, symbol_at = (first_code + count) << 1, symbol_at + count
    return 0


@inlined
def _decode(data: Array, counts: int, lookup: Array, window: Any) -> tuple[int, int]:
    """The length and symbol of the code at the top of `window`. The length is 0 if it is no code."""
    entry = np.int64(lookup[window >> np.uint64(64 - LOOKUP_BITS)])
    if not entry:
        entry = _long_code(data, counts, np.int64(window >> np.uint64(64 - MAX_CODE_BITS)))
    return int(entry >> 8), int(entry & 0xFF)


@inlined
def read_dc(data: Array, header: Any, lookups: Array, component: int, stream: Array, position: int) -> tuple[int, int]:
    """The DC difference that starts a block, and where it ends, which is BAD if it is corrupt."""
    slot = header.dc_slot[component]
    length, category = _decode(data, header.tables[slot], lookups[slot], np.uint64(peek(stream, position, 64)))
    if not length or category >= DC_CATEGORIES:
        return 0, BAD
    difference = peek(stream, position + length, category) if category else 0
    if category and difference >> (category - 1) == 0:
        difference -= (1 << category) - 1
    return difference, position + length + category


@inlined
def skip_ac(data: Array, header: Any, lookups: Array, component: int, stream: Array, position: int) -> int:
    """Where the block whose AC codes start at `position` ends, or BAD."""
    slot = header.ac_slot[component]
    counts, lookup, coefficient = header.tables[slot], lookups[slot], 1
    # Codes are shifted out of a register, which is quicker than a load that depends on the last code.
    window, available = np.uint64(0), 0
    while coefficient < BLOCK_SIZE:
        if available < MAX_CODE_BITS:
            window, available = np.uint64(peek(stream, position, 64)), MAX_BITS
        length, symbol = _decode(data, counts, lookup, window)
        zeros, value_bits = symbol >> 4, symbol & 15
        taken = length + value_bits
        position = position + taken
        window = window << np.uint64(taken)
        available = available - taken
        if not value_bits and symbol != SIXTEEN_ZEROS:
            return position if length and symbol == END_OF_BLOCK else BAD
        coefficient += zeros + 1
    return position if coefficient == BLOCK_SIZE else BAD


@helper
def complete_dc_table(data: Array, counts: int, table: Array, codes: Array) -> int:
    """Copy a DC table to `table`, giving the categories that it lacks 16-bit codes after all the others.

    An optimised table has only the categories that its image used. `codes[category]` becomes
    `length << 16 | code`. Returns the table's size, or BAD if it has no room.
    """
    codes[:] = 0
    code, size = 0, MAX_CODE_BITS
    for length in range(1, MAX_CODE_BITS + 1):
        code <<= 1
        table[length - 1] = data[counts + length - 1]
        for _ in range(data[counts + length - 1]):
            category = data[counts + size]
            if category >= DC_CATEGORIES or codes[category]:
                return BAD
            table[size], codes[category] = category, length << MAX_CODE_BITS | code
            code, size = code + 1, size + 1
    for category in range(DC_CATEGORIES):
        if not codes[category]:
            table[size] = category
            codes[category] = MAX_CODE_BITS << MAX_CODE_BITS | code
            table[MAX_CODE_BITS - 1] += 1
            code, size = code + 1, size + 1
    return size if code < 1 << MAX_CODE_BITS else BAD  # a code of all ones is forbidden


@inlined
def encode_dc(codes: Array, difference: int) -> tuple[int, int]:
    """The bits that code a DC difference, and how many they are."""
    category = 0
    while abs(difference) >> category:
        category += 1
    length = codes[category] >> MAX_CODE_BITS
    code = codes[category] & 0xFFFF
    value = difference if difference >= 0 else difference + (1 << category) - 1
    return code << category | value, length + category
