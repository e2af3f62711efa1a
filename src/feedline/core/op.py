"""The Op protocol: a transform of a whole column that says how it fuses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline.core.columns import Column
from feedline.core.ragged import Array

#: Given one row's shape and type, returns the array to write all rows into: a part of the batch itself.
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]


class Op(ABC):
    #: The column that `map` applies it to when given no `on`.
    default_column: str
    is_random = False
    #: It moves pixels, so boxes, masks and keypoints would no longer match.
    is_geometric = False
    #: It only scales and shifts each channel, casts, or changes the layout, which a device can do as well.
    is_scaling = False

    @property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        """Transform every row, or raise RowError.

        `keys` has an array of per-row random keys for each op that was fused into this one, so fusing
        never changes a draw.
        """

    def fuse(self, following: Op) -> Op | None:
        """One op with the effect of this one and then `following`, if there is such an op."""
        return None
