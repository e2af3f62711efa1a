"""From rows of a JPEG's planes to a row of RGB, with libjpeg's upsampling and rounding.

Every array here has room for whole vectors past its last sample.
"""

from typing import Any

import numpy as np

from feedline.core.jit import helper, inlined, prefetch
from feedline.core.ragged import Array
from feedline.vision.jpeg.idct import MIDDLE_LEVEL
from feedline.vision.kernels.integers import (
    INT_LANES,
    SHORT_LANES,
    load_integers,
    load_shorts,
    store_levels,
    store_shorts,
)
from feedline.vision.kernels.simd import RGB

#: A large box is not in the CPU's cache, and a store must first fetch its line.
_PREFETCH_AHEAD = 4096
FACTOR_BITS = 16
_HALF = 1 << (FACTOR_BITS - 1)
# JFIF's factors, to the five decimals that libjpeg has.
_RED_OF_CR, _GREEN_OF_CB, _GREEN_OF_CR, _BLUE_OF_CB = (
    round(factor * 2**FACTOR_BITS) for factor in (1.40200, -0.34414, -0.71414, 1.77200)
)


@helper
def upsample(
    near: Array, far: Array, count: int, across: int, down: int, is_lower: int, sums: Array, out: Array
) -> None:
    """Make a full row from `count` samples. Each pixel takes 3 parts of its own sample to 1 of the nearest other.

    `far` is that other's row. The rounding alternates between neighbours, so that it has no drift.
    """
    if across != 2:
        for x in range(0, count, INT_LANES):
            own = load_integers(near, x)
            if down == 2:
                store_levels(out, x, (level_down(blend(own, load_integers(far, x)), is_lower),))
            else:
                store_levels(out, 4 * x, (own, own, own, own))  # a quarter of the width is only repeated
        return
    for x in range(0, count, SHORT_LANES):
        store_shorts(sums, 1 + x, blend(load_shorts(near, x), load_shorts(far, x)))
    sums[0], sums[count + 1] = sums[1], sums[count]
    left_bias, right_bias = biases_across(down)
    for x in range(0, count, SHORT_LANES):
        own = load_shorts(sums, 1 + x)
        left = level_across(own, load_shorts(sums, x), left_bias)
        store_shorts(out, 2 * x, left | level_across(own, load_shorts(sums, 2 + x), right_bias) << 8)


@inlined
def blend(own: Any, other: Any) -> Any:
    return own * 3 + other


@inlined
def level_down(blended: Any, is_lower: int) -> Any:
    """For chroma that is halved only in height."""
    return (blended + (1 + is_lower)) >> 2


@inlined
def biases_across(down: int) -> tuple[int, int]:
    """For the left pixel of a pair, and for the right."""
    return (8, 7) if down == 2 else (4, 8)


@inlined
def level_across(own: Any, other: Any, bias: int) -> Any:
    """From two blends of rows."""
    return (blend(own, other) + bias) >> 4


@helper
def to_rgb(first: Array, second: Array, third: Array, is_ycbcr: bool, count: int, out: Array) -> None:
    for x in range(0, count, INT_LANES):
        prefetch(np.int64(out.ctypes.data) + RGB * x + _PREFETCH_AHEAD)
        planes = load_integers(first, x), load_integers(second, x), load_integers(third, x)
        store_levels(out, RGB * x, from_ycbcr(planes[0], planes[1], planes[2]) if is_ycbcr else planes)


@inlined
def from_ycbcr(luma: Any, cb: Any, cr: Any) -> Any:
    red = cr * _RED_OF_CR + (_HALF - MIDDLE_LEVEL * _RED_OF_CR)
    green = cb * _GREEN_OF_CB + cr * _GREEN_OF_CR + (_HALF - MIDDLE_LEVEL * (_GREEN_OF_CB + _GREEN_OF_CR))
    blue = cb * _BLUE_OF_CB + (_HALF - MIDDLE_LEVEL * _BLUE_OF_CB)
    return luma + (red >> FACTOR_BITS), luma + (green >> FACTOR_BITS), luma + (blue >> FACTOR_BITS)
