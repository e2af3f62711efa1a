"""Tells an image op whether the step before it left the channels first, which a shape such as (3, 9, 3) hides."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from enum import IntEnum
from itertools import islice
from typing import Any

import numpy as np


class Trust(IntEnum):
    """What becomes of an image whose own shape suggests the other layout."""

    NONE = -1  # every image is an error, since a function may have swapped a clip's frames with its channels
    HINT = 0  # its shape decides
    LIKELY = 1  # it is an error
    CERTAIN = 2  # its shape is passed over


#: Whether the column that this thread is transforming has its channels first, or None if that is not known.
is_planar: ContextVar[bool | None] = ContextVar("is_planar", default=None)
trust: ContextVar[Trust] = ContextVar("trust", default=Trust.HINT)
#: The layouts of the images that the op has been given so far, where they were beyond doubt. Each has the lengths that
#: its images had at either end, as pairs of an axis and a length.
given_layouts: ContextVar[dict[bool, set[tuple[int, int]]] | None] = ContextVar("given_layouts", default=None)


class LayoutLink:
    """The layouts in which one op or function has left a column, and the link of the one before it."""

    def __init__(self, earlier: LayoutLink | None = None, is_certain: bool = False) -> None:
        self.earlier = earlier
        self.layouts: set[bool | None] = set()
        self.trust = Trust.CERTAIN if is_certain else Trust.HINT
        self._given: dict[bool, set[tuple[int, int]]] = {}

    @property
    def layout(self) -> bool | None:
        layouts = tuple(self.layouts)
        return layouts[0] if len(layouts) == 1 else None

    def __enter__(self) -> None:
        is_planar.set(self.earlier.layout if self.earlier else None)
        trust.set(self.earlier.trust if self.earlier else Trust.HINT)
        given_layouts.set(self._given)

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.layouts.add(is_planar.get())
            if self.trust is Trust.HINT:  # the op has passed over the layout, so any doubt remains
                self.trust = min(self.trust, trust.get())
        is_planar.set(None)
        trust.set(Trust.HINT)
        given_layouts.set(None)

    def follow(self, given: Iterable[Any], returned: Iterable[Any]) -> None:
        """Work out the layout from the rows that a user's function was given, and those that it returned."""
        if not self.earlier or (planar := self.earlier.layout) is None:
            return
        are_alike = hasattr(given, "ndim") and hasattr(returned, "ndim")  # in arrays, one row stands for all
        for before, after in islice(zip(given, returned, strict=False), 1 if are_alike else None):
            is_kept, sureness = _keeps_layout(before, after, planar)
            self.trust = min(self.trust, self.earlier.trust, sureness)
            if is_kept is not None:
                self.layouts.add(planar == is_kept)


def _keeps_layout(before: Any, after: Any, planar: bool) -> tuple[bool | None, Trust]:
    """Whether a function kept the layout, by where the number of channels and the image's size are to be found now."""
    old, new = getattr(before, "shape", ()), getattr(after, "shape", ())
    if not isinstance(old, tuple) or not isinstance(new, tuple) or min(len(old), len(new)) < 3:
        return None, Trust.HINT
    has_two_channel_axes = len(new) > 3 and new[-4] == new[-3] == _parts(old[-3:], planar)[0] > 1
    old, new = old[-3:], new[-3:]
    # An axis of one has the stride of its neighbour, so there a transposed view could pass for a slice.
    has_strides = isinstance(before, np.ndarray) and isinstance(after, np.ndarray) and 1 not in old[1:]
    if has_strides and before.strides[-3:] == after.strides[-3:] and np.may_share_memory(before, after):
        return True, Trust.CERTAIN
    if has_two_channel_axes:
        return planar, Trust.NONE
    channels, size = _parts(old, planar)
    readings = _parts(new, planar), _parts(new, not planar)
    kept, turned = ((its_channels == channels) + (its_size == size) for its_channels, its_size in readings)
    return (None, Trust.HINT) if kept == turned else (kept > turned, Trust(max(kept, turned)))


def _parts(shape: tuple[int, ...], planar: bool) -> tuple[int, tuple[int, ...]]:
    return (shape[0], shape[1:]) if planar else (shape[2], shape[:2])
