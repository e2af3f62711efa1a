"""The inverse cosine transform of INT_LANES blocks at once, one in each lane, so that nothing is ever transposed.

It is the algorithm of Loeffler, Ligtenberg and Moschytz, with libjpeg's precision and rounding, and so its pixels.
"""

import math
from typing import Any

import numpy as np

from feedline.core.jit import helper, inlined
from feedline.core.ragged import Array
from feedline.vision.jpeg.header import BLOCK_SIDE
from feedline.vision.jpeg.huffman import CODED_ORDER, in_strip
from feedline.vision.kernels.integers import (
    INT_LANES,
    bits_of_any,
    load_integers,
    store_integers,
    store_levels,
    take_integers,
)

CONSTANT_BITS = 13
#: The precision that the first pass keeps for the second. The two together also multiply by 8.
EXTRA_BITS, GAIN_BITS = 2, 3
MIDDLE_LEVEL = 128
#: Only damage takes the first pass's results past plus or minus this, where libjpeg's 16-bit sums wrap round.
MOST_BETWEEN = 1 << 14
DOWN_BITS, ACROSS_BITS = CONSTANT_BITS - EXTRA_BITS, CONSTANT_BITS + EXTRA_BITS + GAIN_BITS
DOWN_BIAS = 1 << (DOWN_BITS - 1)
ACROSS_BIAS = (MIDDLE_LEVEL << ACROSS_BITS) + (1 << (ACROSS_BITS - 1))


def _cosines(*sixteenths: int) -> int:
    """The sum of the cosines of so many sixteenths of pi, less those of the negative ones, times the root of 2."""
    total = sum(math.copysign(1, angle) * math.cos(angle * math.pi / 16) for angle in sixteenths)
    return round(math.sqrt(2) * total * (1 << CONSTANT_BITS))


# The factor of each input, or of the sum of several.
_OF_2_6, _OF_2, _OF_6 = _cosines(6), _cosines(2, -6), _cosines(-2, -6)
_OF_1, _OF_3 = _cosines(1, 3, -5, -7), _cosines(1, 3, 5, -7)
_OF_5, _OF_7 = _cosines(1, 3, -5, 7), _cosines(-1, 3, 5, -7)
_OF_1_7, _OF_3_5, _OF_3_7, _OF_1_5 = _cosines(7, -3), _cosines(-1, -3), _cosines(-3, -5), _cosines(5, -3)
_OF_ALL_ODD = _cosines(3)
#: For each side that a block can be reduced to, 1, 2 or 4: from row `side` on, each input's factor in each output.
#: An output is the mean of those that it stands for, and the factors are their sums.
_REDUCING = np.array(
    [[0] * BLOCK_SIDE]
    + [
        [_cosines(*((2 * x + 1) * frequency if frequency else 4 for x in group)) for frequency in range(BLOCK_SIDE)]
        for side in (1, 2, 4)
        for group in np.arange(BLOCK_SIDE).reshape(side, -1).tolist()
    ],
    np.int32,
)


@helper
def transform_blocks(
    strips: Array, start: int, quanta: Array, between: Array, out: Array, at: int, stride: int
) -> bool:
    """Write INT_LANES blocks side by side as 8 rows of `out`, and clear them. False if libjpeg may differ."""
    bits = load_integers(strips, start) * 0
    for x in range(BLOCK_SIDE):
        column = inverse(eight_of(_dequantized, (strips, start, quanta, x)), DOWN_BIAS, DOWN_BITS)
        for y in range(BLOCK_SIDE):
            store_integers(between, (y * BLOCK_SIDE + x) * INT_LANES, column[y])
            bits = bits | (column[y] + MOST_BETWEEN)
    for y in range(BLOCK_SIDE):
        store_levels(out, at + y * stride, inverse(eight_of(_in_row, (between, y)), ACROSS_BIAS, ACROSS_BITS))
    return bool(0 <= bits_of_any(bits) < 2 * MOST_BETWEEN)


@helper
def reduce_blocks(
    strips: Array, start: int, quanta: Array, between: Array, out: Array, at: int, stride: int, halvings: int
) -> None:
    """`transform_blocks` at a half, a quarter or an eighth of the size."""
    side = BLOCK_SIDE >> halvings
    for x in range(BLOCK_SIDE):
        column = eight_of(_dequantized, (strips, start, quanta, x))
        for y in range(side):
            mean = _reduced(column, side + y, DOWN_BIAS, DOWN_BITS, halvings)
            store_integers(between, (y * BLOCK_SIDE + x) * INT_LANES, mean)
    for y in range(side):
        row, place, last = eight_of(_in_row, (between, y)), at + y * stride, 2 * side - 1
        a = _reduced(row, side, ACROSS_BIAS, ACROSS_BITS, halvings)
        d = _reduced(row, last, ACROSS_BIAS, ACROSS_BITS, halvings)
        if side == 1:
            store_levels(out, place, (a,))
        elif side == 2:
            store_levels(out, place, (a, d))
        else:
            b = _reduced(row, side + 1, ACROSS_BIAS, ACROSS_BITS, halvings)
            store_levels(out, place, (a, b, _reduced(row, side + 2, ACROSS_BIAS, ACROSS_BITS, halvings), d))


@inlined
def _reduced(inputs: Any, output: int, bias: int, bits: int, halvings: int) -> Any:
    total = inputs[0] * _REDUCING[output, 0] + (bias << halvings)
    for frequency in range(1, BLOCK_SIDE):
        total = total + inputs[frequency] * _REDUCING[output, frequency]
    return total >> (bits + halvings)


@inlined
def _dequantized(y: int, strips: Array, start: int, quanta: Array, x: int) -> Any:
    number = np.uint64(y * BLOCK_SIDE + x)
    return take_integers(strips, in_strip(start, CODED_ORDER[number])) * quanta[number]


@inlined
def _in_row(x: int, between: Array, y: int) -> Any:
    return load_integers(between, (y * BLOCK_SIDE + x) * INT_LANES)


@inlined
def eight_of(item: Any, arguments: Any) -> Any:
    first = item(0, *arguments), item(1, *arguments), item(2, *arguments), item(3, *arguments)
    return (*first, item(4, *arguments), item(5, *arguments), item(6, *arguments), item(7, *arguments))


@inlined
def inverse(inputs: Any, bias: int, bits: int) -> Any:
    in0, in1, in2, in3, in4, in5, in6, in7 = inputs
    total, difference = ((in0 + in4) << CONSTANT_BITS) + bias, ((in0 - in4) << CONSTANT_BITS) + bias
    shared = (in2 + in6) * _OF_2_6
    outer, inner = shared + in2 * _OF_2, shared + in6 * _OF_6
    even0, even1, even2, even3 = total + outer, difference + inner, difference - inner, total - outer

    shared = (in1 + in3 + in5 + in7) * _OF_ALL_ODD
    of_1_7, of_3_5 = (in1 + in7) * _OF_1_7, (in3 + in5) * _OF_3_5
    of_3_7, of_1_5 = (in3 + in7) * _OF_3_7 + shared, (in1 + in5) * _OF_1_5 + shared
    odd0, odd1 = in1 * _OF_1 + of_1_7 + of_1_5, in3 * _OF_3 + of_3_5 + of_3_7
    odd2, odd3 = in5 * _OF_5 + of_3_5 + of_1_5, in7 * _OF_7 + of_1_7 + of_3_7

    first = (even0 + odd0) >> bits, (even1 + odd1) >> bits, (even2 + odd2) >> bits, (even3 + odd3) >> bits
    return (*first, (even3 - odd3) >> bits, (even2 - odd2) >> bits, (even1 - odd1) >> bits, (even0 - odd0) >> bits)
