"""A chunk of images, as the ops see it before any pixel is touched."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.core.columns import Blobs, Column
from feedline.core.errors import DataError, RowError, UsageError
from feedline.core.ragged import Array

#: Pillow's own limit, so that every image that it reads is within ours.
MAX_PIXELS = 178_956_970
USUAL_CHANNELS = (1, 3, 4)


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise DataError(f"a {width}x{height} image is over the limit of {MAX_PIXELS:,} pixels")


class Region(NamedTuple):
    """(H, W, C) pixels, and where their corner lies in the whole image."""

    pixels: Array
    top: int = 0
    left: int = 0


class Images(ABC):
    """Images of one type and layout, with `sizes` as (height, width) rows."""

    sizes: Array
    channels: int
    dtype: np.dtype[Any] = np.dtype(np.uint8)
    planar = False
    has_channel_axis = True
    #: All of them as one (N, H, W, C) array, if they came that way.
    stack: Array | None = None

    @abstractmethod
    def regions(self, boxes: Array) -> Iterator[Region]:
        """For each image in turn, pixels that cover at least its box of top, left, bottom and right."""

    def whole(self) -> Iterator[Array]:
        boxes = np.hstack([np.zeros_like(self.sizes), self.sizes])
        return (region.pixels for region in self.regions(boxes))


class DecodedImages(Images):
    """Arrays shaped (H, W), (H, W, C) or (C, H, W), all with the same `kind_of`."""

    def __init__(self, arrays: Array | Sequence[Array]) -> None:
        self.dtype, self.has_channel_axis, self.planar, self.channels = kind_of(arrays[0])
        self._arrays = arrays
        if isinstance(arrays, np.ndarray):
            self.stack = self._channels_last(arrays)
            self.sizes = np.tile(self.stack.shape[1:3], (len(arrays), 1))
        else:
            self.sizes = np.array([self._channels_last(array).shape[:2] for array in arrays], np.int64)
        if not self.sizes.all():
            raise RowError(int(self.sizes.min(axis=1).argmin()), DataError("the image has no pixels"))

    def regions(self, boxes: Array) -> Iterator[Region]:
        return (Region(self._channels_last(array)) for array in self._arrays)

    def _channels_last(self, pixels: Array) -> Array:
        if not self.has_channel_axis:
            return pixels[..., None]
        return np.moveaxis(pixels, -3, -1) if self.planar else pixels


def as_arrays(column: Column) -> Array | list[Array]:
    if isinstance(column, np.ndarray):
        return column
    if isinstance(column, Blobs) or isinstance(column[0], bytes):
        raise UsageError("this column holds encoded bytes: put Decode() before the other image ops")
    return [np.asarray(image) for image in column]


def kind_of(image: Array) -> tuple[np.dtype[Any], bool, bool, int]:
    """An image's type, whether it has a channel axis, whether that comes first, and its channels."""
    if image.ndim not in (2, 3) or image.dtype.kind not in "biuf":
        raise UsageError(f"image ops need arrays of 2 or 3 axes, not {image.dtype} shaped {image.shape}")
    if image.ndim == 2:
        return image.dtype, False, False, 1
    first, _, last = image.shape
    planar = last not in USUAL_CHANNELS and (first in USUAL_CHANNELS or first < last)
    return image.dtype, True, planar, first if planar else last
