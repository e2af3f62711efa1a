"""Carries out a Program's steps: fetches what each image's output depends on, and renders it into place."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from feedline.core import memory
from feedline.core.errors import each_row
from feedline.core.op import Allocate
from feedline.core.ragged import Array, Ragged
from feedline.vision.images import MAX_PIXELS, Images, Layout, check_size
from feedline.vision.steps import Pass, Step

#: Images go through the steps in groups: few enough to stay in the cache, and enough that Python's share is small.
GROUP_BYTES = 8 << 20


def execute(
    steps: Sequence[Step], images: Images, fixed_size: tuple[int, int] | None, allocate: Allocate
) -> Array | Ragged:
    first = steps[0]
    is_cropped = isinstance(first, Pass) and first.geometry.moves_pixels and images.flat is None
    layout = source = images.cover(cast(Pass, first).source_boxes() if is_cropped else None)
    # The bytes that must be held for the images up to each one.
    held = source.offsets * (images.dtype.itemsize if images.flat is None else 0)
    last_written = max(number for number, step in enumerate(steps) if not step.in_place)
    for number, step in enumerate(steps):
        step.prepare(layout, layout if step.in_place else _checked_layout(step))
        layout = step.target
        if number < last_written and not step.in_place:
            held += layout.offsets * step.dtype.itemsize
    result = _output(steps[-1], fixed_size, images.has_channel_axis, allocate)
    flat = (result.values if isinstance(result, Ragged) else result).reshape(-1)
    only_loads = len(steps) == 1 and isinstance(first, Pass) and first.is_idle

    groups = list(_groups(held.tolist()))
    needs_space = images.flat is None and not only_loads
    space = memory.empty((max(map(source.items, groups)) if needs_space else 0,), images.dtype)
    for rows in groups:
        final = flat[layout.span(rows)]
        if images.flat is None:
            pixels = images.load(rows, final if only_loads else space[: source.items(rows)])
        else:
            pixels = images.flat[source.span(rows)]
        for number, step in enumerate(() if pixels is final else steps):
            if step.in_place:
                out = pixels
            else:
                out = final if number == last_written else memory.empty((step.target.items(rows),), step.dtype)
            step.run(pixels, rows, out)
            pixels = out
    return result


def _groups(held: list[int]) -> Iterator[slice]:
    """An image that is too large is a group of its own."""
    start = 0
    while start < len(held) - 1:
        stop = max(bisect_right(held, held[start] + GROUP_BYTES) - 1, start + 1)
        yield slice(start, stop)
        start = stop


def _checked_layout(step: Step) -> Layout:
    sizes = step.sizes
    if sizes.prod(axis=1, dtype=float).max() > MAX_PIXELS:
        each_row(len(sizes), lambda row: check_size(*sizes[row].tolist()))
    return Layout(sizes, step.channels)


def _output(last: Step, size: tuple[int, int] | None, has_channel_axis: bool, allocate: Allocate) -> Array | Ragged:
    before = (last.channels,) if last.planar else ()
    after = (last.channels,) if (has_channel_axis or last.channels > 1) and not last.planar else ()
    if size is not None:
        return allocate((*before, *size, *after), last.dtype)
    sizes, offsets = last.target.sizes, last.target.offsets // (1 if last.planar else last.channels)
    shapes = np.insert(sizes, 0, last.channels, axis=1) if last.planar else sizes.copy()
    return Ragged(memory.empty((offsets[-1], *after), last.dtype), offsets, shapes)
