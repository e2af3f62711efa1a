"""Applies ops to one value, for code that calls them as functions."""

import random
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from feedline.core.errors import RowError
from feedline.core.op import Op
from feedline.core.random import derive


def apply_now(ops: Sequence[Op], value: Any, key: int | None = None) -> Any:
    """`value` through `ops`, which must fuse into one. Without a `key`, draws follow `random.seed`."""
    keys = derive(random.getrandbits(63) if key is None else key, np.arange(len(ops)))
    try:
        (result,) = reduce(_fused, ops).apply([value], list(keys[:, None]), _one_row)
    except RowError as failure:
        raise failure.error from None
    return result


def _fused(first: Op, second: Op) -> Op:
    both = first.fuse(second)
    assert both is not None
    return both


def _one_row(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return np.empty((1, *shape), dtype)
