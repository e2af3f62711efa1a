"""What a run of image ops amounts to for one chunk: as few passes over the pixels as give the same result."""

from dataclasses import dataclass, field

import numpy as np

from feedline.core.errors import UsageError
from feedline.core.ragged import Array
from feedline.vision.geometry import Filter, Geometry, Sizes
from feedline.vision.images import Images

WHITE = 255.0
#: Pixels that reach past this are on the 0..255 scale, and statistics that do are meant for it.
UNIT_RANGE_CEILING = 16.0


@dataclass
class Pass:
    """Geometry, and then `pixel * scale + shift` as float32 if `is_scaled`."""

    geometry: Geometry
    scale: Array = field(default_factory=lambda: np.ones(1))
    shift: Array = field(default_factory=lambda: np.zeros(1))
    is_scaled: bool = False
    #: The scaling came first, so the resize saw floats and did not round.
    resizes_floats: bool = False


class Program:
    """Ops describe themselves to this, in order."""

    def __init__(self, images: Images) -> None:
        self.passes = [Pass(Geometry(images.sizes))]
        self.channels, self.planar = images.channels, images.planar
        self.is_uint8 = images.dtype == np.uint8
        #: The brightest level, where it is known.
        self.white = WHITE if self.is_uint8 or _looks_like_levels(images) else None
        #: Every image ends at one size, whatever its own.
        self.fixes_size = images.stack is not None

    @property
    def sizes(self) -> Array:
        return self.passes[-1].geometry.sizes

    def crop(self, offsets: Array, sizes: Sizes, may_pad: bool = False) -> None:
        if may_pad and self.passes[-1].shift.any():
            self._start_pass()  # padding is zero after the shift, not before it
        self.passes[-1].geometry.crop(offsets, sizes)
        self.fixes_size = np.ndim(sizes) == 1

    def flip(self, axis: int, chosen: Array) -> None:
        self.passes[-1].geometry.flip(axis, chosen)

    def resize(self, sizes: Sizes, resampling: Filter) -> None:
        if resampling == Filter.BICUBIC and self.is_uint8:
            # Overshoot is clipped between the two axes, so take them in the order that Pillow would.
            shrink = self.sizes - sizes
            height_first = shrink[:, 0] > np.maximum(2 * shrink[:, 1], 0)
            self._resize(np.where(np.stack([height_first, ~height_first], 1), sizes, self.sizes), resampling)
        self._resize(sizes, resampling)
        self.fixes_size = self.fixes_size or np.ndim(sizes) == 1

    def rescale(self, scale: Array, shift: Array) -> None:
        if len(scale) not in (1, self.channels):
            raise UsageError(f"the statistics are for {len(scale)} channels, but the image has {self.channels}")
        current = self.passes[-1]
        current.scale = current.scale * scale
        current.shift = current.shift * scale + shift
        current.is_scaled, self.is_uint8 = True, False
        if self.white is not None:
            self.white *= float(np.abs(scale).max())

    def _resize(self, sizes: Sizes, resampling: Filter) -> None:
        if self.passes[-1].geometry.filter != Filter.NONE:
            self._start_pass()
        current = self.passes[-1]
        current.geometry.resize(sizes, resampling)
        current.resizes_floats = current.is_scaled

    def _start_pass(self) -> None:
        self.passes.append(Pass(Geometry(self.sizes)))


def _looks_like_levels(images: Images) -> bool:
    """Whether pixels that are not uint8 are on the 0..255 scale all the same, judging by the first image."""
    return bool(next(images.whole())[::4, ::4].mean(dtype=float) > UNIT_RANGE_CEILING)
