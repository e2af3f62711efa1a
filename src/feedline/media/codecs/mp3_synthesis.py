"""Turns an MP3 granule's frequency lines into samples. The 32 subbands are the lanes of two vectors.

Both cosine transforms are plain products of matrices, which in vectors cost less than reading the bits does.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from feedline.core.jit import helper, inlined, never_inline
from feedline.core.ragged import Array
from feedline.core.vectors import LANES, cpu_has, multiply_add
from feedline.media.codecs.bits import int64
from feedline.media.codecs.mp3_granules import LINES, SHORT, SLOTS, SUBBANDS
from feedline.media.codecs.mp3_tables import ALIASING, RESPONSE
from feedline.media.vectors import aligned, backwards_from, load, splat, store

#: A slot's samples are a weighted sum over this many slots, each of which has SLOT_VALUES.
TAPS, SLOT_VALUES = 16, 2 * SUBBANDS
#: What a channel keeps: the half of a block that overlaps the next, and then the slots of one granule and before it.
STATE_VALUES = LINES + (TAPS + SLOTS) * SLOT_VALUES
#: Six sums at once keep the multipliers busy: three, and three more that lie so far across and down from them.
#: Three whole rows take fewer loads, but more registers than AVX2 has.
_ACROSS, _DOWN = (LANES, 0) if cpu_has("avx512f") else (0, 3)


class Filters(NamedTuple):
    #: The cosines and sines for each of the lines at the subbands' edges.
    turns: Array
    #: For each block type, the (2 * SLOTS, SLOTS) matrix of the inverse transform with its window.
    blocks: Array
    #: Odd slots have their odd subbands negated.
    signs: Array
    cosines: Array
    window: Array


def _inverse_transform(lines: int) -> Array:
    return np.asarray(np.cos(np.outer(np.arange(2 * lines) + (lines + 1) / 2, np.arange(lines) + 0.5) * np.pi / lines))


@cache
def filters() -> Filters:
    turns = np.zeros((len(ALIASING), 2, SUBBANDS))
    turns[:, 0] = 1  # the last subband has no neighbour above it
    turns[:, :, :-1] = np.stack([np.cos(np.arctan(ALIASING)), np.sin(np.arctan(ALIASING))], 1)[:, :, None]

    long, short = (np.sin((np.arange(size) + 0.5) * np.pi / size) for size in (36, 12))
    start = np.concatenate([long[:SLOTS], np.ones(6), short[6:], np.zeros(6)])
    blocks = np.array([long, start, np.zeros(36), start[::-1]])[:, :, None] * _inverse_transform(SLOTS)
    for window in range(3):
        blocks[SHORT, 6 + 6 * window : 18 + 6 * window, window::3] = short[:, None] * _inverse_transform(6)

    cosines = np.cos(np.outer(np.arange(SUBBANDS) + 0.5, np.arange(SUBBANDS)) * np.pi / SUBBANDS)
    rising = np.array(RESPONSE.split(), np.float64) / 65536
    weights = np.concatenate([rising, rising[-2:0:-1]]).reshape(-1, SLOT_VALUES)
    # The window has the signs that the transform's values would have if all SLOT_VALUES were computed.
    weights[1::2] *= -1
    weights[:, LANES:] *= -1
    weights[:, LANES] = 0
    parts = []
    for values in (turns, blocks, np.resize([1, -1], LANES), cosines, weights):
        parts.append(aligned(values.size, np.float32))
        parts[-1][:] = values.ravel()
    return Filters(*parts)


@helper
def _multiply(left: Array, rows: int, columns: int, right: Array, out: Array) -> None:
    """`out = left @ right`, where `right` has SUBBANDS columns."""
    never_inline()
    for half in range(0, SUBBANDS, LANES + _ACROSS):
        for row in range(0, rows, 3 + _DOWN):
            a = b = c = d = e = f = splat(np.float32(0))
            for column in range(columns):
                at, start = column * SUBBANDS + half, row * columns + column
                pair = load(right, at), load(right, at + _ACROSS)
                a, b = _add_products(left, start, columns, pair, a, b)
                c, d = _add_products(left, start + columns, columns, pair, c, d)
                e, f = _add_products(left, start + 2 * columns, columns, pair, e, f)
            at, other = row * SUBBANDS + half, (row + _DOWN) * SUBBANDS + half + _ACROSS
            store(out, at, a)
            store(out, other, b)
            store(out, at + SUBBANDS, c)
            store(out, other + SUBBANDS, d)
            store(out, at + 2 * SUBBANDS, e)
            store(out, other + 2 * SUBBANDS, f)


@inlined
def _add_products(left: Array, at: int, columns: int, pair: Any, one: Any, other: Any) -> Any:
    weight, other_weight = splat(left[np.uint64(at)]), splat(left[np.uint64(at + _DOWN * columns)])
    return multiply_add(weight, pair[0], one), multiply_add(other_weight, pair[1], other)


@helper
def _undo_aliasing(lines: Array, turns: Array) -> None:
    for edge in range(len(ALIASING)):
        # The upper half goes first, so that no load overlaps the store before it.
        for half in (LANES, 0):
            below, above = (SLOTS - 1 - edge) * SUBBANDS + half, edge * SUBBANDS + half + 1
            a, b = load(lines, below), load(lines, above)
            cosine, sine = load(turns, 2 * edge * SUBBANDS + half), load(turns, (2 * edge + 1) * SUBBANDS + half)
            store(lines, below, a * cosine - b * sine)
            store(lines, above, b * cosine + a * sine)


@helper
def synthesise(lines: Array, kind: int, filters: Filters, state: Array, work: Array) -> None:
    """Replace `lines` by the granule's samples, which also depend on the two granules before it."""
    never_inline()
    if kind != SHORT:
        _undo_aliasing(lines, filters.turns)
    _multiply(filters.blocks[kind * 2 * SLOTS * SLOTS :], int64(2 * SLOTS), int64(SLOTS), lines, work)
    for at in range(0, LINES, LANES):
        total = load(work, at) + load(state, at)
        store(lines, at, total * load(filters.signs, 0) if at & SUBBANDS else total)
        store(state, at, load(work, LINES + at))
    _multiply(lines, int64(SLOTS), int64(SUBBANDS), filters.cosines, work)

    slots = state[LINES:]
    for at in range(0, TAPS * SLOT_VALUES, LANES):
        store(slots, at, load(slots, SLOTS * SLOT_VALUES + at))
    for slot in range(SLOTS):
        low, high, at = load(work, slot * SUBBANDS), load(work, slot * SUBBANDS + LANES), (TAPS + slot) * SLOT_VALUES
        store(slots, at, high)
        store(slots, at + LANES, backwards_from(low, high))
        store(slots, at + 2 * LANES, backwards_from(high, low))
        store(slots, at + 3 * LANES, low)
    for slot in range(SLOTS):
        for half in (0, LANES):
            even = odd = splat(np.float32(0))
            for age in range(0, TAPS, 2):
                at, weight = (TAPS + slot - age) * SLOT_VALUES + half, age * SUBBANDS + half
                even = multiply_add(load(filters.window, weight), load(slots, at), even)
                odd = multiply_add(load(filters.window, weight + SUBBANDS), load(slots, at - SUBBANDS), odd)
            store(lines, slot * SUBBANDS + half, even + odd)
