"""The base class of audio ops, and FusedAudioOps, which runs a chain of them as one."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from feedline.core import memory
from feedline.core.columns import Blobs, Column, Columns, Names
from feedline.core.errors import UsageError, each
from feedline.core.op import Allocate, Op
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.media.files import groups
from feedline.media.signal import Buffer, Signals, Sound, places_by


class NeededRate(NamedTuple):
    """The sample rate that an op requires of its input."""

    rate: int
    #: The argument that set it, for error messages.
    name: str
    is_default: bool = False


class AudioOp(Op):
    default_column = "audio"
    #: Whether the output always has the same length, and whether it never has a channel axis.
    fixes_length = fixes_channels = False
    #: Whether inputs of one length and rate can give outputs of several, and whether each output has its input's.
    varies_length = keeps_length = False
    starts_from_bytes = crops_at_random = False
    needed_rate: NeededRate | None = None
    #: The output's sample rate, if the user chose it.
    new_rate: int | None = None

    @abstractmethod
    def transform(self, signals: Signals, keys: Array) -> Signals:
        """Transform a few sounds, each of which has a random key."""

    def read(self, column: Column) -> Iterator[Signals]:
        """The rows of its input, in groups, if it is the first op."""
        sounds = each(Sound.of, column.data if isinstance(column, Blobs) else column)
        for rows in groups([4 * math.prod(sound.shape) for sound in sounds]):
            for places in places_by([sound.shape[:-1] for sound in sounds[rows]]).values():
                yield Signals.of(places + rows.start, [sounds[rows.start + place] for place in places.tolist()])

    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        return FusedAudioOps((self,)).apply(column, keys, allocate)

    def fuse(self, following: Op) -> Op | None:
        return FusedAudioOps((self,)).fuse(following)

    def check_inputs(self, own: Columns, roles: Names | None, other: Columns) -> None:
        FusedAudioOps((self,)).check_inputs(own, roles, other)

    def for_columns(self, own: Columns, keys: Sequence[Array]) -> Op:
        return FusedAudioOps((self,)).for_columns(own, keys)

    def for_pairs(self, lengths: Array, rates: Array) -> AudioOp:
        """An op that `crops_at_random`, for sounds with these lengths and rates (or 0), by column and then by row."""
        raise NotImplementedError

    def leading_to(self, later: Op) -> Op:
        return FusedAudioOps((self,)).leading_to(later)


@dataclass(frozen=True)
class FusedAudioOps(Op):
    ops: tuple[AudioOp, ...]
    #: The rate needed by an op that comes after a user's function. Rates do not pass through those, so it is checked
    #: here.
    needed_later: NeededRate | None = None

    @property
    def name(self) -> str:
        return "+".join(op.name for op in self.ops)

    def fuse(self, following: Op) -> Op | None:
        if isinstance(following, AudioOp) and not following.starts_from_bytes:
            return FusedAudioOps((*self.ops, following))
        return None

    def leading_to(self, later: Op) -> Op:
        later = FusedAudioOps((later,)) if isinstance(later, AudioOp) else later
        needed = later.needed_rate if isinstance(later, FusedAudioOps) else None
        # If the user has named both rates, the function in between may be resampling on purpose.
        if needed is None or (any(op.new_rate for op in self.ops) and not needed.is_default):
            return self
        return replace(self, needed_later=needed)

    def check_inputs(self, own: Columns, roles: Names | None, other: Columns) -> None:
        padded = [name for name, rows in own.items() if isinstance(rows, np.ndarray) and f"{name}_length" in other]
        if padded and (op := next((op for op in self.ops if not op.keeps_length), None)):
            raise UsageError(
                f"after {op.name}, '{padded[0]}_length' would no longer be right: map it before batch, "
                "or give the result another name with into="
            )

    def for_columns(self, own: Columns, keys: Sequence[Array]) -> Op:
        place = next((number for number, op in enumerate(self.ops) if op.crops_at_random), None)
        if place is None or not len(keys[0]):
            return self
        lengths, rates = np.zeros((2, len(own), len(keys[0])), np.int64)
        for number, column in enumerate(own.values()):
            for read in self.ops[0].read(column):
                signals = FusedAudioOps(self.ops[:place])._run(read, keys[:place])
                lengths[number, signals.rows] = signals.lengths
                rates[number, signals.rows] = 0 if signals.rates is None else signals.rates
        return replace(self, ops=(*self.ops[:place], self.ops[place].for_pairs(lengths, rates), *self.ops[place + 1 :]))

    @property
    def needed_rate(self) -> NeededRate | None:
        for op in self.ops:
            if op.needed_rate or op.new_rate or op.starts_from_bytes:
                return op.needed_rate
        return self.needed_later

    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        if not len(column):
            return []
        # The ops and the column's form decide the result's form, never what this chunk happens to hold.
        starts_from_bytes = self.ops[0].starts_from_bytes
        is_dense = has_one_length = isinstance(column, np.ndarray) and not starts_from_bytes
        is_list = isinstance(column, list) and not starts_from_bytes
        has_own_rates, length_follows_rate = starts_from_bytes, False
        for op in self.ops:
            has_one_length = op.fixes_length or (has_one_length and not op.varies_length)
            length_follows_rate |= has_own_rates and bool(op.new_rate) and not op.needed_rate
            length_follows_rate &= not op.fixes_length
            has_own_rates &= not op.new_rate
        is_list |= has_one_length and length_follows_rate  # only the files can tell whether they make an array
        results = (self._run(signals, keys) for signals in self.ops[0].read(column))
        if has_one_length and not is_list and (is_dense or any(op.fixes_channels for op in self.ops)):
            return _stacked(results, allocate)
        if any(op.fixes_length for op in self.ops):  # so that no sound is kept whole until all have been opened
            results = (part.holding(part.whole(), part.shape, part.is_waveform) for part in results)
        rows, shapes = _joined(list(results), len(column))
        if is_list or has_one_length:  # a list, since they may differ in channels
            return [np.array(row).reshape(shape) for row, shape in zip(rows, shapes, strict=True)]
        return rows if len(shapes[0]) == 1 else replace(rows, shapes=np.array(shapes, np.int64))

    def _run(self, signals: Signals, keys: Sequence[Array]) -> Signals:
        for op, own_keys in zip(self.ops, keys, strict=True):
            signals = op.transform(signals, own_keys[signals.rows])
        if self.needed_later:
            advice = ". If a function between the two resamples, give each of them its sample_rate"
            signals.check_rate(self.needed_later.name, self.needed_later.rate, advice)
        signals.check_size(signals.lengths, signals.channels)
        return signals


def _stacked(parts: Iterator[Signals], allocate: Allocate) -> Array:
    out = None
    for part in parts:
        shape = (*part.shape, int(part.lengths[0]))
        out = allocate(shape, np.dtype(np.float32)) if out is None else out
        misfits = (part.lengths != shape[-1]) | (shape != out.shape[1:])  # for which the kernels do not check
        part.refuse(misfits, lambda _: "it has another shape than the rest")
        target = Buffer(out.reshape(-1), part.rows * math.prod(shape), part.lengths)
        part.write(np.zeros_like(part.lengths), part.lengths, target)
    assert out is not None
    return out


def _joined(parts: list[Signals], count: int) -> tuple[Ragged, list[tuple[int, ...]]]:
    """The rows, flattened, and their shapes."""
    shapes: list[tuple[int, ...]] = [()] * count
    for part in parts:
        for row, length in zip(part.rows.tolist(), part.lengths.tolist(), strict=True):
            shapes[row] = (*part.shape, length)
    offsets = offsets_of(list(map(math.prod, shapes)))
    values = memory.empty((offsets[-1],), np.float32)
    for part in parts:
        part.write(np.zeros_like(part.lengths), part.lengths, Buffer(values, offsets[part.rows], part.lengths))
    return Ragged(values, offsets), shapes
