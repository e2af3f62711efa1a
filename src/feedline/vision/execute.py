"""Carries out a Program: fetches what each image's output depends on, and renders it into place."""

from typing import Any

import numpy as np

from feedline.core.errors import each_row
from feedline.core.op import Allocate
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.vision.geometry import Filter
from feedline.vision.images import MAX_PIXELS, Images, Region, check_size
from feedline.vision.program import Pass, Program
from feedline.vision.render import OFFSET, WIDTH, render
from feedline.vision.taps import source_boxes


def execute(program: Program, images: Images, allocate: Allocate) -> Array | Ragged:
    renderers, dtype = [], images.dtype
    for step in program.passes:
        planar = program.planar and step is program.passes[-1]
        renderers.append(_Renderer(step, dtype, images.channels, planar))
        dtype = renderers[-1].dtype
    *earlier, last = renderers
    out = _output(last, program.fixes_size, images.has_channel_axis, allocate)

    if images.stack is not None and isinstance(out, np.ndarray) and not earlier:
        regions = np.zeros((len(out), 4), np.int64)
        regions[:, OFFSET] = np.arange(len(out)) * images.stack[0].size
        regions[:, WIDTH] = images.stack.shape[2]
        last.render(images.stack, regions, slice(None), out)
        return out

    sources = images.regions(renderers[0].source_boxes())

    def draw(row: int) -> None:
        region = next(sources)
        for renderer in earlier:
            between = np.empty((*renderer.sizes[row], images.channels), renderer.dtype)
            renderer.render_one(region, row, between)
            region = Region(between)
        last.render_one(region, row, out[row])

    each_row(len(out), draw)
    return out


def _output(last: "_Renderer", fixed: bool, has_channel_axis: bool, allocate: Allocate) -> Array | Ragged:
    before = (last.channels,) if last.planar else ()
    after = (last.channels,) if has_channel_axis and not last.planar else ()
    if fixed:
        return allocate((*before, *last.sizes[0].tolist(), *after), last.dtype)
    shapes = np.insert(last.sizes, 0, last.channels, axis=1) if last.planar else last.sizes
    offsets = offsets_of(shapes.prod(axis=1))
    return Ragged(np.empty((offsets[-1], *after), last.dtype), offsets, shapes)


class _Renderer:
    """One pass, with its arguments for the kernel, which itself knows only uint8 and float32."""

    def __init__(self, step: Pass, source_dtype: np.dtype[Any], channels: int, planar: bool) -> None:
        self.sizes = step.geometry.sizes
        self.channels = channels
        self.planar = planar
        if self.sizes.prod(axis=1).max() > MAX_PIXELS:
            each_row(len(self.sizes), lambda row: check_size(*self.sizes[row].tolist()))
        self.dtype = np.dtype(np.float32) if step.is_scaled else source_dtype
        self._windows = step.geometry.finish()
        self._filter = int(step.geometry.filter)
        self._only_copies = not (step.geometry.moves_pixels or step.is_scaled or planar)
        self._only_moves = not step.is_scaled and step.geometry.filter in (Filter.NONE, Filter.NEAREST)
        self._resizes_floats = step.resizes_floats
        self._scale = np.full(channels, step.scale, np.float32)
        self._shift = np.full(channels, step.shift, np.float32)

    def source_boxes(self) -> Array:
        boxes = np.empty((len(self.sizes), 4), np.int64)
        source_boxes(self._windows, self._filter, boxes)
        return boxes

    def render_one(self, region: Region, row: int, out: Array) -> None:
        regions = np.array([(0, region.top, region.left, region.pixels.shape[1])])
        self.render(region.pixels, regions, slice(row, row + 1), out)

    def render(self, pixels: Array, regions: Array, rows: slice, out: Array) -> None:
        windows, flat = self._windows[rows], out.reshape(-1)
        if self._only_copies:
            flat[:] = pixels.reshape(-1)
        elif pixels.dtype == np.uint8:
            self._call(pixels, regions, windows, not self._resizes_floats, flat)
        elif self.dtype == np.float32:
            self._call(pixels.astype(np.float32, copy=False), regions, windows, False, flat)
        elif self._only_moves:
            self._move_bytes(pixels, regions, windows, flat)
        else:
            floats = np.empty(flat.size, np.float32)
            self._call(pixels.astype(np.float32), regions, windows, False, floats)
            flat[:] = _nearest_values(floats, self.dtype)

    def _call(self, pixels: Array, regions: Array, windows: Array, rounds: bool, out: Array) -> None:
        source = pixels.ravel() if pixels.flags.writeable else pixels.flatten()  # or Numba compiles a second kernel
        render(source, regions, windows, self._filter, rounds, self._scale, self._shift, self.planar, out)

    def _move_bytes(self, pixels: Array, regions: Array, windows: Array, out: Array) -> None:
        """Treat each byte as a channel, so that values of any type come through exactly."""
        source = np.array(pixels, order="C").reshape(-1).view(np.uint8)
        regions, moved = regions.copy(), np.empty(out.nbytes, np.uint8)
        regions[:, OFFSET] *= out.itemsize
        ones = np.ones(self.channels * out.itemsize, np.float32)
        render(source, regions, windows, self._filter, False, ones, 0 * ones, False, moved)
        values = moved.view(out.dtype).reshape(len(windows), -1, self.channels)
        out[:] = (values.swapaxes(1, 2) if self.planar else values).reshape(-1)


def _nearest_values(floats: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "f":
        return floats
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    nearest: Array = np.clip(np.rint(floats, dtype=float), low, high)
    return nearest
