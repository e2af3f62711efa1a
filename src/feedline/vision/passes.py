"""Pixel passes: the traversals of the pixels that a Program is made of. Each has its parameters for a whole chunk."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from feedline.core.ragged import Array
from feedline.vision.geometry import HIGH, LOW, SOURCE, Border, Filter, Geometry
from feedline.vision.images import Layout
from feedline.vision.kernels.blur import blur
from feedline.vision.kernels.buffers import OFFSET
from feedline.vision.kernels.colour import WHITE, grey, recolour
from feedline.vision.kernels.move import move
from feedline.vision.kernels.pick import pick
from feedline.vision.kernels.render import render
from feedline.vision.kernels.simd import can_store_float16
from feedline.vision.kernels.taps import FIXED_POINT_ONE, FLOAT_ONE, source_boxes
from feedline.vision.kernels.warp import warp

DType: TypeAlias = np.dtype[Any]
UINT8, FLOAT16, FLOAT32 = map(np.dtype, (np.uint8, np.float16, np.float32))


@dataclass(frozen=True)
class Fill:
    """The padding for an `image` (one value, or one for each channel), its `mask`, and its objects' `masks`."""

    image: tuple[float, ...] = (0.0,)
    mask: float = 0.0
    masks: float = 0.0


NO_FILL = Fill()


class PixelPass(ABC):
    """Makes images of these `sizes`, `channels` and `dtype`, from the flat (H, W, C) output of the previous pass."""

    sizes: Array
    channels: int
    dtype: DType
    #: Whether it modifies its input instead of writing a new array.
    in_place = False
    planar = False
    fill = NO_FILL

    def prepare(self, source: Layout, target: Layout) -> None:
        self.source, self.target = source, target

    @abstractmethod
    def run(self, pixels: Array, rows: slice, out: Array) -> None: ...

    def for_masks(self, rows: Array, channels: int, dtype: DType, fill: Fill) -> PixelPass | None:
        """A pass that moves masks as this one moves the images `rows`, or None if it moves no pixels."""
        return None


class KernelPass(PixelPass):
    """A pass that calls a kernel.

    Kernels read uint8 and float32, and some also write float16. Other types are converted to float32, or copied as
    bytes.
    """

    #: Whether it only copies values and never computes new ones, so that any type can be moved exactly, as bytes.
    only_copies = False
    writes_float16 = True

    @abstractmethod
    def call(self, pixels: Array, regions: Array, rows: slice, fill: Array, out: Array) -> None:
        """`fill` has an item for each channel."""

    def prepare(self, source: Layout, target: Layout) -> None:
        super().prepare(source, target)
        self._fill = np.full(self.channels, self.fill.image, np.float32)

    def run(self, pixels: Array, rows: slice, out: Array) -> None:
        regions, is_readable = self.source.regions[rows], pixels.dtype in (UINT8, FLOAT32)
        if not is_readable and self.only_copies and pixels.dtype == out.dtype:
            self._run_on_bytes(pixels, regions.copy(), rows, out)
            return
        pixels = pixels if is_readable else pixels.astype(FLOAT32)
        if out.dtype in (UINT8, FLOAT32):
            self.call(pixels, regions, rows, self._fill, out)
        elif out.dtype == FLOAT16 and self.writes_float16 and can_store_float16():
            self.call(pixels, regions, rows, self._fill, out.view(np.uint16))
        else:
            floats = np.empty(out.size, FLOAT32)
            self.call(pixels, regions, rows, self._fill, floats)
            out[:] = _nearest_values(floats, out.dtype)

    def _run_on_bytes(self, pixels: Array, regions: Array, rows: slice, out: Array) -> None:
        regions[:, OFFSET] *= out.itemsize
        fill = np.full(self.channels, self.fill.image).astype(out.dtype).view(UINT8).astype(FLOAT32)
        moved = np.empty_like(out) if self.planar else out
        self.for_bytes(len(fill)).call(pixels.view(UINT8), regions, rows, fill, moved.view(UINT8))
        for row in range(rows.start, rows.stop) if self.planar else ():
            self.target.view(out, rows, row, planar=True)[:] = self.target.view(moved, rows, row)

    def for_bytes(self, channels: int) -> KernelPass:
        return self


@dataclass
class GeometryPass(KernelPass):
    """Crops, flips and resizes, and then computes `pixel * scale + shift` as `dtype`."""

    geometry: Geometry
    channels: int
    dtype: DType
    fill: Fill = NO_FILL
    scale: Array = field(default_factory=lambda: np.ones(1))
    shift: Array = field(default_factory=lambda: np.zeros(1))
    is_scaled: bool = False
    is_padded: bool = False
    #: The resize's input is 8-bit, so its output is rounded to whole levels.
    rounds: bool = False
    #: The resize uses Pillow's fixed-point arithmetic, from uint8 to uint8.
    is_exact: bool = False
    planar: bool = False

    @property
    def sizes(self) -> Array:  # type: ignore[override]
        return self.geometry.sizes

    @property
    def only_copies(self) -> bool:  # type: ignore[override]
        return not self.is_scaled and self.geometry.filter in (Filter.NONE, Filter.NEAREST)

    @property
    def is_identity(self) -> bool:
        return not (self.geometry.moves_pixels or self.is_scaled or self.planar)

    @property
    def pads_with_zeros(self) -> bool:
        return self.fill == NO_FILL and self.geometry.border == Border.CONSTANT

    def source_boxes(self) -> Array:
        """The top, left, bottom and right of what each image's output depends on."""
        windows = self.geometry.finish()
        if self.geometry.border != Border.CONSTANT:
            return np.hstack([windows[:, :, SOURCE, LOW], windows[:, :, SOURCE, HIGH]])
        boxes = np.empty((len(windows), 4), np.int64)
        source_boxes(windows, int(self.geometry.filter), boxes)
        return boxes

    def prepare(self, source: Layout, target: Layout) -> None:
        super().prepare(source, target)
        self._windows, self._is_identity = self.geometry.finish(), self.is_identity
        self._filter, self._border = int(self.geometry.filter), int(self.geometry.border)
        self._arithmetic = (np.full(self.channels, self.scale, FLOAT32), np.full(self.channels, self.shift, FLOAT32))

    def call(self, pixels: Array, regions: Array, rows: slice, fill: Array, out: Array) -> None:
        windows = self._windows[rows]
        copies = not (self.is_scaled or self.planar) and pixels.dtype == out.dtype
        if self._is_identity and copies:
            out[:] = pixels
        elif self._filter == Filter.NEAREST and copies:
            pick(pixels, regions, windows, self.channels, out)
        elif self._filter:
            one, rounds = (FIXED_POINT_ONE, False) if self.is_exact else (FLOAT_ONE, self.rounds)
            render(pixels, regions, windows, self._filter, one, rounds, *self._arithmetic, self.planar, out)
        else:
            move(pixels, regions, windows, self._border, fill, copies, *self._arithmetic, self.planar, out)

    def render_arguments(self) -> tuple[Any, ...] | None:
        """Once it is prepared, those of `render` that `decode_chunk` passes on, if that can do this pass."""
        if not self._filter or self.is_exact or self.dtype != FLOAT32:
            return None
        return self.source.regions, self._windows, self._filter, self.rounds, *self._arithmetic, self.planar

    def for_bytes(self, channels: int) -> GeometryPass:
        pixel_pass = replace(self, channels=channels, fill=NO_FILL, planar=False)
        pixel_pass.prepare(self.source, self.target)
        return pixel_pass

    def for_masks(self, rows: Array, channels: int, dtype: DType, fill: Fill) -> PixelPass | None:
        if not self.geometry.moves_pixels:
            return None
        return GeometryPass(self.geometry.nearest(rows), channels, dtype, fill)


@dataclass
class Warp(KernelPass):
    matrices: Array  # from points in the output to points in the source
    sizes: Array
    channels: int
    dtype: DType
    filter: Filter | Array  # for all images, or for each
    fill: Fill = NO_FILL
    writes_float16 = False

    @property
    def only_copies(self) -> bool:  # type: ignore[override]
        return isinstance(self.filter, Filter) and self.filter == Filter.NEAREST

    def prepare(self, source: Layout, target: Layout) -> None:
        super().prepare(source, target)
        self._filters = np.full(len(self.sizes), self.filter, np.int64)

    def call(self, pixels: Array, regions: Array, rows: slice, fill: Array, out: Array) -> None:
        warp(pixels, regions, self.matrices[rows], self.sizes[rows], self._filters[rows], fill, _half(out), out)

    def for_masks(self, rows: Array, channels: int, dtype: DType, fill: Fill) -> PixelPass:
        return Warp(self.matrices[rows], self.sizes[rows], channels, dtype, Filter.NEAREST, fill)


@dataclass
class Blur(KernelPass):
    sides: Array
    sigmas: Array
    sizes: Array
    channels: int
    dtype: DType
    writes_float16 = False

    def call(self, pixels: Array, regions: Array, rows: slice, fill: Array, out: Array) -> None:
        blur(pixels, regions, self.channels, self.sides, self.sigmas[rows], _half(out), out)


@dataclass
class Grey(KernelPass):
    sizes: Array
    channels: int
    dtype: DType
    writes_float16 = False

    def call(self, pixels: Array, regions: Array, rows: slice, fill: Array, out: Array) -> None:
        grey(pixels, self.source.channels, _white(out), out)


@dataclass
class Recolour(KernelPass):
    edits: Array  # a row for each image, like `amounts`
    amounts: Array
    sizes: Array
    channels: int
    dtype: DType
    writes_float16 = False

    def call(self, pixels: Array, regions: Array, rows: slice, fill: Array, out: Array) -> None:
        recolour(pixels, regions, self.channels, _white(out), self.edits[rows], self.amounts[rows], out)


@dataclass
class Erase(PixelPass):
    """Fills a box in each image with a `value`, or else with noise from its key. It takes either layout."""

    boxes: Array
    value: Array | None
    keys: Array
    sizes: Array
    channels: int
    dtype: DType
    #: The noise is one colour for the whole box.
    is_plain: bool = False
    in_place = True

    def prepare(self, source: Layout, target: Layout) -> None:
        super().prepare(source, target)
        if self.value is not None:  # a whole row, laid out as the pixels are, so that NumPy copies rows
            shape = (self.sizes[:, 1].max(), self.channels)
            self._line = np.full(shape, self.value.astype(self.dtype), order="F" if self.planar else "C")

    def run(self, pixels: Array, rows: slice, out: Array) -> None:
        for row, (top, left, bottom, right) in enumerate(self.boxes[rows].tolist(), rows.start):
            if top < bottom:
                patch = self.target.view(out, rows, row, self.planar)[top:bottom, left:right]
                if self.value is None:
                    patch[:] = self._noise(row, (self.channels,) if self.is_plain else patch.shape)
                else:
                    patch[:] = self._line[: right - left]

    def _noise(self, row: int, shape: tuple[int, ...]) -> Array:
        generator = np.random.default_rng(int(self.keys[row]))
        if self.dtype == UINT8:  # normal noise would be almost black
            return generator.integers(0, 256, shape, np.uint8)
        return generator.standard_normal(shape, np.float32)


def _white(out: Array) -> np.float32:
    return np.float32(WHITE if out.dtype == UINT8 else 1)


def _half(out: Array) -> float:
    return 0.5 if out.dtype == UINT8 else 0.0


def _nearest_values(floats: Array, dtype: DType) -> Array:
    if dtype.kind == "f":
        return floats
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    nearest: Array = np.clip(np.rint(floats, dtype=float), low, high)
    return nearest
