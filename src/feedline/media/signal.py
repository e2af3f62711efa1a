"""A few sounds whose samples are computed on demand, so that the ops before a crop process only the cropped part.

They go through each step together, in one call of a kernel, so that threads seldom wait for the GIL.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.core import memory
from feedline.core.errors import DataError, RowError, UsageError
from feedline.core.ragged import Array, offsets_of
from feedline.core.schema import field_of

#: In one sound, over all its channels: 2 GiB of float32.
MAX_SAMPLES = 1 << 29
MAX_RATE = 1_000_000
#: Kernels may read a vector's worth past the last value.
SPARE_VALUES = 16


class Buffer(NamedTuple):
    """Where some sounds lie in a flat float32 array. Channel c of sound i starts at `offsets[i] + c * strides[i]`.

    A spectrogram's frequencies count as channels here.
    """

    values: Array
    offsets: Array
    strides: Array

    @staticmethod
    def empty(channels: int, lengths: Array) -> Buffer:
        offsets = offsets_of(channels * lengths)
        return Buffer(memory.empty((offsets[-1] + SPARE_VALUES,), np.float32), offsets[:-1], lengths)

    def sound(self, number: int, shape: tuple[int, ...]) -> Array:
        """A view of the start of one sound, whose last axis is time."""
        size, (*channels, length) = self.values.itemsize, shape
        at, strides = int(self.offsets[number]) * size, (int(self.strides[number]) * size, size)
        return np.ndarray((math.prod(channels), length), np.float32, self.values, at, strides).reshape(shape)


class Sound(NamedTuple):
    """One sound that NumPy or FFmpeg computes."""

    #: Time is the last axis.
    shape: tuple[int, ...]
    #: Fills a float32 array with the values from a start on, which must lie within the sound.
    write: Callable[[int, Array], None]
    rate: int = 0

    @staticmethod
    def of(values: Any) -> Sound:
        array = np.asarray(values)
        if array.dtype.kind != "f" or not array.ndim:
            raise UsageError(
                f"audio ops take arrays of floats, with time last, not {field_of([values])}: "
                "put Decode() first for a file's bytes, or scale integers to -1..1"
            )
        return Sound(array.shape, lambda start, out: np.copyto(out, array[..., start : start + out.shape[-1]]))


@dataclass(slots=True)
class _Held:
    """The `fill` of sounds that have been computed already."""

    buffer: Buffer
    channels: int

    def __call__(self, starts: Array, stops: Array, out: Buffer) -> None:
        from feedline.media.kernels import copy  # only now, since it loads Numba

        copy(self.buffer, starts, stops, self.channels, out)


@dataclass(slots=True)
class Signals:
    #: Each sound's row in its chunk, for errors.
    rows: Array
    #: The axes before time, which they all share.
    shape: tuple[int, ...]
    lengths: Array
    #: Writes each sound's values from its start to its stop, which must lie within it. It skips those that are equal.
    fill: Callable[[Array, Array, Buffer], None]
    #: The sample rates. They are known only after Decode or Resample.
    rates: Array | None = None
    is_waveform: bool = True

    @staticmethod
    def of(rows: Array, sounds: Sequence[Sound]) -> Signals:
        def fill(starts: Array, stops: Array, out: Buffer) -> None:
            for number in np.flatnonzero(starts < stops).tolist():
                shape = (*sounds[number].shape[:-1], stops[number] - starts[number])
                sounds[number].write(starts[number], out.sound(number, shape))

        return Signals(rows, sounds[0].shape[:-1], np.array([sound.shape[-1] for sound in sounds]), fill)

    @property
    def channels(self) -> int:
        return math.prod(self.shape)

    def holding(self, buffer: Buffer, shape: tuple[int, ...], is_waveform: bool) -> Signals:
        """The same rows, with the values in `buffer`."""
        rates = self.rates if is_waveform else None
        return Signals(self.rows, shape, buffer.strides, _Held(buffer, math.prod(shape)), rates, is_waveform)

    def whole(self) -> Buffer:
        """All the values. The caller may change them, and must not use these signals again."""
        if isinstance(self.fill, _Held):
            return self.fill.buffer
        return self.window(np.zeros_like(self.lengths), self.lengths)

    def window(self, starts: Array, stops: Array) -> Buffer:
        """The values from `starts` to `stops`, with zeros for any part that is outside a sound."""
        self.check_size(counts := stops - starts, self.channels)
        self.write(starts, stops, out := Buffer.empty(self.channels, counts))
        return out

    def write(self, starts: Array, stops: Array, out: Buffer) -> None:
        """Write a `window` to `out`."""
        from feedline.media.kernels import clear_outside

        firsts, lasts, offsets = clear_outside(starts, stops, self.lengths, self.channels, out)
        self.fill(firsts, lasts, Buffer(out.values, offsets, out.strides))

    def refuse(self, are_wrong: Array, problem: Callable[[int], str]) -> None:
        """Raise for the first sound that is wrong, if any. `problem` is given its place among these."""
        if are_wrong.any():
            number = int(are_wrong.argmax())
            raise RowError(int(self.rows[number]), DataError(problem(number)))

    def check_size(self, lengths: Array, channels: int) -> None:
        self.refuse(lengths > MAX_SAMPLES // max(channels, 1), lambda at: _too_many(int(lengths[at]) * channels))

    def check_rate(self, name: str, expected: int, advice: str = "") -> None:
        if (rates := self.rates) is not None:
            fix = f"use Decode(sample_rate={expected}){advice}"
            self.refuse(
                rates != expected, lambda at: f"it has {rates[at]} samples a second, but {name} is {expected}: {fix}"
            )


def places_by(keys: Sequence[Any]) -> dict[Any, Array]:
    """Where each distinct key occurs."""
    places: dict[Any, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return {key: np.array(found) for key, found in places.items()}


def check_size(samples: int) -> None:
    if samples > MAX_SAMPLES:
        raise DataError(_too_many(samples))


def _too_many(samples: int) -> str:
    return f"it would have {samples:,} samples or more, over the limit of {MAX_SAMPLES:,}"
