"""The inner loops of cropping, downmixing and resampling. Each takes a few sounds, laid out as `Buffer`s."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from feedline.core.jit import copy_items, inlined, kernel
from feedline.core.ragged import Array
from feedline.core.vectors import LANES, multiply_add
from feedline.media.vectors import aligned, load, store, store_first, sums


def channel_of(buffer: Any, sound: int, channel: int) -> Any:
    """The values from the channel's start on."""
    return buffer.values[buffer.offsets[sound] + channel * buffer.strides[sound] :]


register_jitable(channel_of)  # a `helper` cannot return a slice


@kernel
def clear_outside(starts: Array, stops: Array, lengths: Array, channels: int, out: Any) -> tuple[Array, Array, Array]:
    """Write zeros for what lies outside each sound. Returns the bounds of the rest, and its offsets in `out`."""
    firsts, lasts, offsets = np.empty_like(starts), np.empty_like(starts), np.empty_like(starts)
    for sound in range(len(starts)):
        start, stop = starts[sound], stops[sound]
        first, last = max(start, 0), min(stop, lengths[sound])
        before, after = first - start, last - start
        if first >= last:
            first = last = before = after = 0
        firsts[sound], lasts[sound], offsets[sound] = first, last, out.offsets[sound] + before
        for channel in range(channels):
            values = channel_of(out, sound, channel)
            values[:before] = 0
            values[after : stop - start] = 0
    return firsts, lasts, offsets


@kernel
def copy(source: Any, starts: Array, stops: Array, channels: int, out: Any) -> None:
    for sound in range(len(starts)):
        for channel in range(channels):
            values = channel_of(source, sound, channel)
            copy_items(values, starts[sound], channel_of(out, sound, channel), 0, stops[sound] - starts[sound])


@kernel
def from_pcm16(frames: Array, channels: int, channel: int, out: Array) -> None:
    """One channel of interleaved 16-bit samples, given as bytes, scaled to -1..1."""
    samples, scale = frames.view(np.int16)[channel:], np.float32(2**-15)
    if channels == 1:  # a constant stride lets the loop use vectors
        _scale_strided(samples, 1, scale, out)
    elif channels == 2:
        _scale_strided(samples, 2, scale, out)
    else:
        _scale_strided(samples, channels, scale, out)


@inlined
def _scale_strided(samples: Array, stride: int, scale: Any, out: Array) -> None:
    for at in range(len(out)):
        out[at] = np.float32(samples[np.uint64(at * stride)]) * scale


@kernel
def average(source: Any, channels: int, out: Any) -> None:
    for sound in range(len(source.offsets)):
        count, total = source.strides[sound], channel_of(out, sound, 0)
        copy_items(channel_of(source, sound, 0), 0, total, 0, count)
        for channel in range(1, channels):
            values, divisor = channel_of(source, sound, channel), np.float32(channels if channel == channels - 1 else 1)
            for at in range(count):
                total[at] = (total[at] + values[at]) / divisor


@kernel
def interpolate(
    source: Any, starts: Array, stops: Array, channels: int, taps: Array, down: int, up: int, out: Any
) -> None:
    """`taps` has a filter for each of the `up` phases. `source` starts where the first output's filter does."""
    size, whole, part = len(taps) // up, down // up, down % up
    products = aligned(LANES * LANES, np.float32)
    for sound in range(len(starts)):
        count = stops[sound] - starts[sound]
        for channel in range(channels):
            samples, results = channel_of(source, sound, channel), channel_of(out, sound, channel)
            at, phase = 0, starts[sound] * down % up
            for first in range(0, count, LANES):
                for lane in range(min(LANES, count - first)):
                    total, tap = load(samples, at) * load(taps, phase * size), LANES
                    while tap < size:
                        total = multiply_add(load(samples, at + tap), load(taps, phase * size + tap), total)
                        tap += LANES
                    store(products, lane * LANES, total)
                    carry = phase + part >= up
                    at, phase = at + whole + carry, phase + part - carry * up
                store_first(results, first, sums(products), count - first)
