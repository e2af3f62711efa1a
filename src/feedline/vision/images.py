"""Chunks of images: their sizes and types, which ops plan with, and how their pixels are loaded."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core.columns import Blobs, Column
from feedline.core.errors import DataError, RowError, UsageError
from feedline.core.pictures import has_palette
from feedline.core.ragged import Array, offsets_of
from feedline.vision.channel_axis import planar_by_shape, planar_rows
from feedline.vision.kernels.buffers import HEIGHT, OFFSET, TOP, WIDTH

#: Pillow's own limit, so that every image that it reads is within ours.
MAX_PIXELS = 178_956_970


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise DataError(f"a {width}x{height} image is over the limit of {MAX_PIXELS:,} pixels")


class Layout:
    """Where each image lies in one flat array. With `corners`, only the part that starts at each corner is there."""

    def __init__(self, sizes: Array, channels: int, corners: Array | int = 0) -> None:
        self.sizes, self.channels = sizes, channels
        self.offsets = offsets_of(sizes[:, 0] * sizes[:, 1] * channels)
        self._bounds: list[int] = self.offsets.tolist()
        self.regions = np.empty((len(sizes), WIDTH + 1), np.int64)
        self.regions[:, OFFSET] = self.offsets[:-1]
        self.regions[:, TOP:HEIGHT] = corners
        self.regions[:, HEIGHT:] = sizes

    def span(self, rows: slice) -> slice:
        return slice(self._bounds[rows.start], self._bounds[rows.stop])

    def items(self, rows: slice) -> int:
        return int(self._bounds[rows.stop] - self._bounds[rows.start])

    def view(self, pixels: Array, rows: slice, row: int, planar: bool = False) -> Array:
        """One image as (H, W, C), from the `pixels` of `rows`."""
        start, stop = (bound - self._bounds[rows.start] for bound in self._bounds[row : row + 2])
        if planar:
            return pixels[start:stop].reshape(self.channels, *self.sizes[row]).transpose(1, 2, 0)
        return pixels[start:stop].reshape(*self.sizes[row], self.channels)


class Images(ABC):
    """Images of one type and layout, with `sizes` as (height, width) rows."""

    sizes: Array
    channels: int
    dtype: np.dtype[Any] = np.dtype(np.uint8)
    planar = False
    has_channel_axis = True
    #: The size that they all have, if their column's type guarantees one.
    fixed_size: tuple[int, int] | None = None
    #: All their pixels as one flat array, if they are already stored that way.
    flat: Array | None = None
    #: Whether they may be loaded at a reduced scale, where a resize would shrink them anyway.
    is_draft = False

    def reduced(self, most: Array) -> "tuple[Images, Array]":
        """The same images with their sides halved up to `most` times each, and how many times they were."""
        return self, np.zeros_like(most)

    @abstractmethod
    def cover(self, boxes: Array | None) -> Layout:
        """Prepare to load at least each (top, left, bottom, right) box, or whole images. Returns the layout."""

    @abstractmethod
    def load(self, rows: slice, space: Array) -> Array:
        """Write the pixels of `rows` into the flat array `space`, and return it."""

    def load_resized(self, arguments: tuple[Any, ...], out: Array, offsets: Array) -> list[int] | None:
        """Load and resize at once, with a pass's `render_arguments`, to these `offsets` in `out`.

        Returns the rows that are still to do, or None if all are.
        """
        return None


class DecodedImages(Images):
    """Arrays shaped (H, W), (H, W, C) or (C, H, W), all alike. They are loaded as a type that holds all of theirs."""

    def __init__(self, arrays: Array | Sequence[Array], planar: bool | None = None) -> None:
        self.dtype, self.has_channel_axis, self.planar, self.channels = kind_of(arrays[0], planar)
        self._arrays = arrays
        if isinstance(arrays, np.ndarray):
            self.fixed_size = self._size_of(arrays[0])
            self.sizes = np.full((len(arrays), 2), self.fixed_size)
        else:
            self._check_channels()
            self.dtype = np.result_type(*{array.dtype for array in arrays}) if len(arrays) > 1 else self.dtype
            self.sizes = np.array([self._size_of(array) for array in arrays], np.int64)
        if isinstance(arrays, np.ndarray) or len(arrays) == 1:
            pixels = self._channels_last(arrays if isinstance(arrays, np.ndarray) else arrays[0])
            # Numba would compile every kernel again for an array that is read-only.
            self.flat = pixels.reshape(-1) if pixels.flags.c_contiguous and pixels.flags.writeable else None
        if not self.sizes.all():
            raise RowError(int(self.sizes.min(axis=1).argmin()), DataError("the image has no pixels"))

    @property
    def first(self) -> Array:
        return self._channels_last(self._arrays[0])

    def cover(self, boxes: Array | None) -> Layout:
        return Layout(self.sizes, self.channels)

    def load(self, rows: slice, space: Array) -> Array:
        arrays = self._arrays[rows]
        at = 0
        for part in [arrays] if isinstance(arrays, np.ndarray) else arrays:
            pixels = self._channels_last(part)
            _copy(pixels, space[at : at + pixels.size].reshape(pixels.shape))
            at += pixels.size
        return space

    def _check_channels(self) -> None:
        """The kernels find each image by its size and the first one's channels."""
        first, axis = self._arrays[0], 0 if self.planar else -1
        for row, array in enumerate(self._arrays):
            if array.ndim != first.ndim or (self.has_channel_axis and array.shape[axis] != self.channels):
                raise RowError(
                    row, DataError(f"it is shaped {array.shape} and another {first.shape}: give them the same channels")
                )

    def _size_of(self, image: Array) -> tuple[int, int]:
        height, width = image.shape[1:] if self.planar else image.shape[:2]
        return height, width

    def _channels_last(self, pixels: Array) -> Array:
        if not self.has_channel_axis:
            return pixels[..., None]
        return np.moveaxis(pixels, -3, -1) if self.planar else pixels


def _copy(pixels: Array, out: Array) -> None:
    if pixels.strides[-1] > pixels.strides[-2]:  # channels first: NumPy's inner loop would be over the channels
        for channel in range(pixels.shape[-1]):
            out[..., channel] = pixels[..., channel]
    else:
        out[...] = pixels


def as_arrays(column: Column) -> Array | list[Array]:
    if isinstance(column, np.ndarray):
        return column
    if isinstance(column, Blobs) or isinstance(column[0], bytes):
        raise UsageError(
            "this column holds encoded bytes: put Decode() before the other image ops, or for videos DecodeVideo"
        )
    return [np.asarray(_in_colour(image) if has_palette(image) else image) for image in column]


def _in_colour(image: Any) -> Any:
    colours = image.convert("RGBA")  # which spares Pillow's warning about a palette with transparency
    return colours if image.mode == "PA" else colours.convert("RGB")


def kind_of(image: Array, planar: bool | None = None) -> tuple[np.dtype[Any], bool, bool, int]:
    """An image's type, whether it has a channel axis, whether that comes first, and its channels.

    Without `planar`, a shape that fits both layouts is taken to have its channels last.
    """
    if image.ndim not in (2, 3) or image.dtype.kind not in "biuf":
        raise UsageError(f"image ops need arrays of 2 or 3 axes, or 4 for a clip, not {image.dtype} {image.shape}")
    if image.ndim == 2:
        return image.dtype, False, False, 1
    first, _, last = image.shape
    planar = bool(planar_by_shape(image.shape)) if planar is None else planar
    return image.dtype, True, planar, first if planar else last


def sizes_of(column: Column, default: bool | None = None) -> Array:
    """The (height, width) of each image, or of each clip's frames. `default` is as for `planar_rows`."""
    arrays = as_arrays(column)
    frames = [image[0] if image.ndim > 3 and len(image) else image for image in arrays]
    rows = zip(frames, planar_rows(column, arrays, default), strict=True)
    return np.array([frame.shape[1:] if kind_of(frame, planar)[2] else frame.shape[:2] for frame, planar in rows])
