"""The image ops. Each only checks its arguments and describes itself to a Program."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core.columns import Blobs
from feedline.core.errors import UsageError, check_choice, check_count
from feedline.core.ragged import Array
from feedline.core.random import uniform
from feedline.vision.encoded import EncodedImages
from feedline.vision.fused import Decoder, ImageOp
from feedline.vision.geometry import HORIZONTAL, Filter
from feedline.vision.program import UNIT_RANGE_CEILING, WHITE, Program

_PILLOW_MODES = {"RGB": "RGB", "GRAY": "L", "RGB_ALPHA": "RGBA", "UNCHANGED": None}
_FILTERS = {
    "nearest": Filter.NEAREST,
    "nearest_exact": Filter.NEAREST,
    "bilinear": Filter.BILINEAR,
    "bicubic": Filter.BICUBIC,
}
CROP_ATTEMPTS = 10


class Decode(Decoder):
    """Bytes in any format that Pillow reads, to (H, W, C) uint8 pixels, turned upright unless `orient` is off.

    `mode` is "RGB", "GRAY", "RGB_ALPHA" or "UNCHANGED", which keeps a palette's indices and 16-bit values.
    """

    def __init__(self, mode: str = "RGB", orient: bool = True) -> None:
        self.mode, self.orient = _spelling(mode).upper(), orient
        check_choice("mode", self.mode, _PILLOW_MODES)

    @property
    def fixes_kind(self) -> bool:
        return self.mode != "UNCHANGED"

    def open(self, blobs: Blobs) -> EncodedImages:
        return EncodedImages(blobs, _PILLOW_MODES[self.mode], self.orient)


class RandomResizedCrop(ImageOp):
    """Crop a random share (`scale`) of the area at a random width-to-height `ratio`, and resize to `size`."""

    is_random = is_geometric = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool = True,
    ) -> None:
        self.size = _height_and_width(size)
        self.filter = _filter(interpolation, antialias)
        self.scale = _interval("scale", scale)
        self.ratio = _interval("ratio", ratio)
        if self.ratio[0] == 0:
            raise UsageError(f"ratio must be above 0, not {ratio!r}")

    def plan(self, program: Program, keys: Array) -> None:
        sizes = program.sizes
        draws = uniform(keys, 2 * CROP_ATTEMPTS + 2)
        area = sizes.prod(axis=1) * _between(self.scale, draws[:CROP_ATTEMPTS])
        aspect = np.exp(_between(np.log(self.ratio).tolist(), draws[CROP_ATTEMPTS:-2]))
        attempts = np.rint(np.sqrt(np.stack([area / aspect, area * aspect], axis=-1))).astype(np.int64)
        fits = ((attempts > 0) & (attempts <= sizes)).all(axis=-1)
        crops = attempts[fits.argmax(axis=0), np.arange(len(sizes))]
        offsets = (draws[-2:].T * (sizes - crops + 1)).astype(np.int64)
        for row in np.flatnonzero(~fits.any(axis=0)):
            crops[row] = self._largest_allowed(*sizes[row])
            offsets[row] = (sizes[row] - crops[row]) // 2
        program.crop(offsets, crops)
        program.resize(self.size, self.filter)

    def _largest_allowed(self, height: int, width: int) -> tuple[int, int]:
        if width / height < self.ratio[0]:
            return max(round(width / self.ratio[0]), 1), width
        return height, max(min(round(height * self.ratio[1]), width), 1)


class Resize(ImageOp):
    """Resize to (height, width), or the shorter side to one number, with the longer at most `max_size`."""

    is_geometric = True

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool = True,
    ) -> None:
        self.filter = _filter(interpolation, antialias)
        self.max_size = None if max_size is None and size is not None else check_count("max_size", max_size)
        self.size = None if size is None else _height_and_width(size)
        self.keeps_aspect = size is None or np.size(size) == 1
        if self.size and self.max_size and not (self.keeps_aspect and self.max_size > self.size[0]):
            raise UsageError("max_size needs size to be one number, and must be greater than it")

    def plan(self, program: Program, keys: Array) -> None:
        program.resize(self._fit(program.sizes) if self.keeps_aspect else np.array(self.size), self.filter)

    def _fit(self, sizes: Array) -> Array:
        short = sizes.min(axis=1, keepdims=True)
        long = sizes.max(axis=1, keepdims=True)
        new_short, new_long = short, long
        if self.size:
            new_short = np.full_like(short, self.size[0])
            new_long = self.size[0] * long // short
        if self.max_size:
            capped = (new_long > self.max_size) | (self.size is None)
            new_short = np.where(capped, np.maximum(self.max_size * new_short // new_long, 1), new_short)
            new_long = np.where(capped, self.max_size, new_long)
        fitted: Array = np.where(sizes == short, new_short, new_long)
        return fitted


class CenterCrop(ImageOp):
    """The middle `size` of the image, padded with zeros if the image is smaller."""

    is_geometric = True

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = _height_and_width(size)

    def plan(self, program: Program, keys: Array) -> None:
        spare = program.sizes - self.size
        offsets = np.where(spare < 0, -(-spare // 2), np.rint(spare / 2)).astype(np.int64)
        program.crop(offsets, self.size, may_pad=True)


class RandomHorizontalFlip(ImageOp):
    """Mirror the image with probability `p`."""

    is_random = is_geometric = True

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise UsageError(f"p must be from 0 to 1, not {p!r}")
        self.p = p

    def plan(self, program: Program, keys: Array) -> None:
        program.flip(HORIZONTAL, uniform(keys, 1)[0] < self.p)


class Rescale(ImageOp):
    """`pixel * scale + shift`, as float32."""

    is_scaling = True

    def __init__(self, scale: float, shift: float = 0.0) -> None:
        self.scale, self.shift = float(scale), float(shift)

    def plan(self, program: Program, keys: Array) -> None:
        program.rescale(np.array([self.scale]), np.array([self.shift]))


class Normalize(ImageOp):
    """`(pixel - mean) / std` for each channel, as float32, in either layout. `inplace` changes nothing."""

    is_scaling = True

    def __init__(self, mean: Sequence[float], std: Sequence[float], inplace: bool = False) -> None:
        try:
            self.mean, self.std = np.broadcast_arrays(*(np.asarray(v, float).ravel() for v in (mean, std)))
        except ValueError:
            raise UsageError(f"mean and std need a number for each channel, not {mean!r} and {std!r}") from None
        if not (self.std > 0).all():
            raise UsageError(f"std must be above 0, not {std!r}")

    def plan(self, program: Program, keys: Array) -> None:
        largest = max(np.abs(self.mean).max(), self.std.max())
        if program.white is not None and largest <= 1 and program.white > UNIT_RANGE_CEILING:
            raise UsageError(
                "Normalize has statistics for 0..1 pixels, but these are 0..255: "
                "put ToTensor() or Rescale(1 / 255) before it, or multiply mean and std by 255"
            )
        if program.white is not None and math.isclose(program.white, 1) and largest > UNIT_RANGE_CEILING:
            raise UsageError(
                "Normalize has statistics for 0..255 pixels, but these are 0..1: "
                "divide mean and std by 255, or use ToCHW() in place of ToTensor()"
            )
        program.rescale(1 / self.std, -self.mean / self.std)
        program.white = None


class ToCHW(ImageOp):
    """Lay pixels out as (C, H, W), keeping their type and values."""

    is_scaling = True

    def plan(self, program: Program, keys: Array) -> None:
        program.planar = True


class ToTensor(ImageOp):
    """(C, H, W) float32, with uint8 pixels divided by 255. Other types keep their values, as in torchvision."""

    is_scaling = True

    def plan(self, program: Program, keys: Array) -> None:
        program.rescale(np.array([1 / WHITE if program.is_uint8 else 1.0]), np.zeros(1))
        program.planar = True


def _spelling(option: Any) -> str:
    """The name of an option given as text, or as one of torchvision's or Pillow's enums."""
    return str(getattr(option, "name", option))


def _filter(interpolation: Any, antialias: bool) -> Filter:
    name = _spelling(interpolation).lower().replace("-", "_")
    check_choice("interpolation", name, _FILTERS)
    if not antialias and name == "bicubic":
        raise UsageError("antialias=False needs bilinear or nearest interpolation")
    return Filter.ALIASED_BILINEAR if name == "bilinear" and not antialias else _FILTERS[name]


def _height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    sides = [check_count("size", side) for side in np.ravel(size).tolist()]
    if len(sides) not in (1, 2):
        raise UsageError(f"size must be one number or (height, width), not {size!r}")
    return sides[0], sides[-1]


def _interval(name: str, bounds: Sequence[float]) -> tuple[float, float]:
    if np.shape(bounds) != (2,) or not 0 <= bounds[0] <= bounds[1]:
        raise UsageError(f"{name} must be (least, most), neither below 0, not {bounds!r}")
    return float(bounds[0]), float(bounds[1])


def _between(bounds: Sequence[float], draws: Array) -> Array:
    low, high = bounds
    return low + (high - low) * draws
