"""The ops that give waveforms: float32, with time as the last axis."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from feedline.core.columns import Column
from feedline.core.errors import DataError, RowError, UsageError, check_count
from feedline.core.op import Allocate, Op
from feedline.core.ragged import Array
from feedline.core.random import uniform
from feedline.media.files import decoded
from feedline.media.fused import AudioOp
from feedline.media.resampling import Resample, as_rate
from feedline.media.signal import Buffer, Signals

#: Longer than any sound, and small enough to be multiplied by a rate.
FAR_PAST_THE_END = 1 << 42
#: Two recordings of one sound may differ in their tails, by an encoder's padding or an echo, down to this ratio.
ALIKE_LENGTHS = 0.9
#: More channels than this, with few samples each, are a sound whose axes are the wrong way round.
MANY_CHANNELS = 64


class Decode(AudioOp):
    """Decode an audio file's bytes to float32 (channels, samples), from -1 to 1.

    Args:
        sample_rate: The rate to resample to. By default each file keeps its own.
        allow_unfinished: Whether to accept an Ogg or MP3 file whose end is missing, which is otherwise an error.

    Example:
        >>> import io, wave
        >>> with wave.open(file := io.BytesIO(), "wb") as sound:
        ...     sound.setparams((2, 2, 44100, 0, "NONE", ""))
        ...     sound.writeframes(bytes(4 * 44100))
        >>> M.Decode(sample_rate=16000)(file.getvalue()).shape
        (2, 16000)
    """

    starts_from_bytes = True

    def __init__(self, sample_rate: int | None = None, *, allow_unfinished: bool = False) -> None:
        self.allow_unfinished = allow_unfinished
        self.resample = None if sample_rate is None else Resample(None, as_rate("sample_rate", sample_rate))
        self.new_rate = self.resample.new_rate if self.resample else None

    def read(self, column: Column) -> Iterator[Signals]:
        return decoded(column, self.allow_unfinished)

    def transform(self, signals: Signals, keys: Array) -> Signals:
        return self.resample.transform(signals, keys) if self.resample else signals


class Duration(Op):
    """An audio file's length in seconds, as `Decode` would give it. WAV, FLAC and MP3 are not decoded to find it.

    Args:
        allow_unfinished: As for `Decode`.

    Example:
        >>> import io, wave
        >>> with wave.open(file := io.BytesIO(), "wb") as sound:
        ...     sound.setparams((1, 2, 16000, 0, "NONE", ""))
        ...     sound.writeframes(bytes(48000))
        >>> float(M.Duration()(file.getvalue()))
        1.5
    """

    default_column = "audio"

    def __init__(self, *, allow_unfinished: bool = False) -> None:
        self.allow_unfinished = allow_unfinished

    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        seconds = np.empty(len(column))
        for signals in decoded(column, self.allow_unfinished):
            assert signals.rates is not None
            seconds[signals.rows] = signals.lengths / signals.rates
        return seconds


class Downmix(AudioOp):
    """Average the channels of a (channels, samples) waveform, to give (samples,).

    Example:
        >>> M.Downmix()([[0.0, 1.0], [1.0, 1.0]]).tolist()
        [0.5, 1.0]
    """

    fixes_channels = keeps_length = True

    def transform(self, signals: Signals, keys: Array) -> Signals:
        from feedline.media.kernels import average  # only now, since it loads Numba

        if not signals.is_waveform or len(signals.shape) > 1 or not signals.channels:
            raise UsageError("Downmix takes one waveform, shaped (channels, samples): put it before any spectrogram")
        if signals.channels > MANY_CHANNELS >= signals.lengths.max():
            raise UsageError(f"this sound has {signals.channels:,} channels: transpose (samples, channels) first")

        def fill(starts: Array, stops: Array, out: Buffer) -> None:
            average(signals.window(starts, stops), signals.channels, out)

        return replace(signals, shape=(), fill=signals.fill if signals.channels == 1 else fill)


class CropOrPad(AudioOp):
    """Take a fixed number of samples, padding with zeros after the sound's end.

    Args:
        length: The number of samples.
        offset: The index of the first sample to take.

    Example:
        >>> M.CropOrPad(3, offset=1)([0.25, 0.5, 1.0]).tolist()
        [0.5, 1.0, 0.0]
    """

    fixes_length = True

    def __init__(self, length: int, offset: int = 0) -> None:
        self.length, self.offset = check_count("length", length), check_count("offset", offset, least=0)

    def transform(self, signals: Signals, keys: Array) -> Signals:
        return cropped(signals, min(self.offset, FAR_PAST_THE_END), self.length)


class RandomCrop(AudioOp):
    """Take a fixed number of samples from a random position. A shorter sound is padded with zeros at its end.

    Several columns in `on` are cropped at the same place, and must have one rate and about one length.

    Args:
        length: The number of samples.

    Example:
        >>> M.RandomCrop(8000)(np.zeros((2, 16000), np.float32)).shape
        (2, 8000)
    """

    is_random = crops_at_random = fixes_length = True
    #: For columns that are cropped alike, the length of each row's shortest sound.
    _shortest: Array | None = None

    def __init__(self, length: int) -> None:
        self.length = check_count("length", length)

    def for_pairs(self, lengths: Array, rates: Array) -> AudioOp:
        paired = copy.copy(self)
        paired._shortest, longest = lengths.min(axis=0), lengths.max(axis=0)
        are_unlike = (paired._shortest < ALIKE_LENGTHS * longest) & (longest > min(self.length, FAR_PAST_THE_END))
        for row in np.flatnonzero(are_unlike | (rates != rates[0]).any(axis=0))[:1].tolist():
            what, values = ("rates", rates) if len(set(rates[:, row])) > 1 else ("lengths", lengths)
            raise RowError(
                row,
                DataError(
                    f"its sounds have the {what} {values[:, row].tolist()}, so one draw would crop other moments of "
                    "them: make those alike first, or give unrelated sounds a map each"
                ),
            )
        return paired

    def transform(self, signals: Signals, keys: Array) -> Signals:
        lengths = signals.lengths if self._shortest is None else self._shortest[signals.rows]
        choices = np.maximum(lengths - min(self.length, FAR_PAST_THE_END), 0) + 1
        return cropped(signals, (uniform(keys, 1)[0] * choices).astype(np.int64), self.length)


def cropped(signals: Signals, offsets: Array | int, length: int) -> Signals:
    def fill(starts: Array, stops: Array, out: Buffer) -> None:
        signals.write(starts + offsets, stops + offsets, out)

    return replace(signals, lengths=np.full(len(signals.rows), min(length, FAR_PAST_THE_END)), fill=fill)
