"""A keyed permutation that is computed at any position, with no array of its length.

Saved states depend on these exact values.
"""

import math

import numpy as np

from feedline.core.ragged import Array
from feedline.core.random import FIRST_MULTIPLIER, SECOND_MULTIPLIER, derive

ROUNDS = 6
#: A Feistel network mixes very short lengths badly, so those are sorted by random keys instead.
SORTED_UP_TO = 256


def permute(positions: Array, length: int, keys: Array) -> Array:
    """Where `positions` go in a permutation of `length`. There is one key, or one for each position."""
    if length <= SORTED_UP_TO:
        distinct, which = np.unique(keys, return_inverse=True)
        orders = derive(distinct[:, None], np.arange(length)).argsort(axis=1, kind="stable")
        return orders[which, positions]
    round_keys = derive(keys, np.arange(ROUNDS)[:, None])
    moved = _feistel(positions.astype(np.uint64), length, round_keys)
    # The network permutes a rectangle slightly larger than `length`: walk on from whatever lands outside.
    while len(outside := np.flatnonzero(moved >= length)):
        moved[outside] = _feistel(moved[outside], length, round_keys[:, outside] if len(keys) > 1 else round_keys)
    return moved.view(np.int64)


def _feistel(values: Array, length: int, round_keys: Array) -> Array:
    columns = math.isqrt(length - 1) + 1
    sides = [-(-length // columns), columns]
    row = values // columns
    halves = [row, values - row * columns]
    for number, key in enumerate(round_keys):
        changed, side = halves[number % 2], sides[number % 2]
        mixed = halves[1 - number % 2] + key
        mixed *= FIRST_MULTIPLIER
        mixed ^= mixed >> 32
        mixed *= SECOND_MULTIPLIER
        mixed >>= 32
        mixed *= side
        mixed >>= 32
        changed += mixed
        np.minimum(changed, changed - side, out=changed)  # modulo `side`, since unsigned numbers wrap
    moved: Array = halves[0] * columns + halves[1]
    return moved
