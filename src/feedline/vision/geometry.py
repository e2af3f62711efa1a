"""Any run of crops and flips around one resize, folded into a few numbers for each image."""

from enum import IntEnum
from typing import TypeAlias

import numpy as np

from feedline.core.ragged import Array

#: (height, width), for each image or for all.
Sizes: TypeAlias = Array | tuple[int, int]

VERTICAL, HORIZONTAL = 0, 1

# Each axis has two windows: one on the source, and one on what the resize makes of the first.
SOURCE, RESIZED = 0, 1
# A window's fields. It may reach beyond LOW and HIGH, and is zero there. EXTENT is what it is a window on.
START, LENGTH, FLIPPED, LOW, HIGH, EXTENT = range(6)
FIELDS = 6


class Filter(IntEnum):
    NONE = 0
    NEAREST = 1
    BILINEAR = 2
    BICUBIC = 3
    ALIASED_BILINEAR = 4


class Geometry:
    def __init__(self, sizes: Array) -> None:
        self.windows = np.zeros((len(sizes), 2, 2, FIELDS), np.int64)  # image, axis, window, field
        self.filter = Filter.NONE
        self.moves_pixels = False
        self._open(SOURCE, sizes)

    @property
    def sizes(self) -> Array:
        """The images' sizes after the ops so far."""
        return self._window[..., LENGTH].copy()

    def crop(self, offsets: Array, sizes: Sizes) -> None:
        self.moves_pixels, window = True, self._window
        start = window[..., START]
        low = window[..., LOW]
        high = window[..., HIGH]
        start += np.where(window[..., FLIPPED], window[..., LENGTH] - offsets - sizes, offsets)
        window[..., LENGTH] = sizes
        np.maximum(low, start, out=low)
        np.minimum(high, start + sizes, out=high)

    def flip(self, axis: int, chosen: Array) -> None:
        self.moves_pixels = True
        self._window[:, axis, FLIPPED] ^= chosen

    def resize(self, sizes: Sizes, resampling: Filter) -> None:
        self.moves_pixels, self.filter = True, resampling
        self._open(RESIZED, sizes)

    def finish(self) -> Array:
        """The windows, as the kernels take them."""
        if self.filter == Filter.NONE:
            self._open(RESIZED, self.sizes)
        return self.windows

    def _open(self, which: int, sizes: Sizes) -> None:
        self._window = self.windows[:, :, which]
        self._window[..., LENGTH] = self._window[..., HIGH] = self._window[..., EXTENT] = sizes
