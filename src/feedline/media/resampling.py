"""The ops that resample a waveform: to another rate, or to another speed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from feedline.core.errors import DataError, RowError, UsageError, check_choice, check_count
from feedline.core.ragged import Array
from feedline.core.random import uniform
from feedline.media.fused import AudioOp, NeededRate
from feedline.media.signal import MAX_RATE, Buffer, Signals, check_size, places_by

#: torchaudio's default shape of the Kaiser window.
KAISER_BETA = 14.769656459379492


class SincFilter(NamedTuple):
    width: int = 6
    rolloff: float = 0.99
    #: The shape of a Kaiser window, or None for Hann's.
    beta: float | None = None


class Resample(AudioOp):
    """Change a waveform's sample rate, by windowed sinc interpolation.

    Args:
        orig_freq: The input's rate. After `Decode` it can be left out, and is then each file's own.
        new_freq: The output's rate.
        resampling_method: "sinc_interp_hann" or "sinc_interp_kaiser".
        lowpass_filter_width: The filter's zero crossings on each side. More is sharper and slower.
        rolloff: The filter's cutoff, as a fraction of the lower Nyquist frequency.
        beta: The shape of the Kaiser window.

    Example:
        >>> M.Resample(48000, 16000)(np.zeros(4800, np.float32)).shape
        (1600,)
    """

    def __init__(
        self,
        orig_freq: int | None = None,
        new_freq: int = 16000,
        resampling_method: str = "sinc_interp_hann",
        lowpass_filter_width: int = 6,
        rolloff: float = 0.99,
        beta: float | None = None,
    ) -> None:
        check_choice("resampling_method", resampling_method, ("sinc_interp_hann", "sinc_interp_kaiser"))
        if not 0 < rolloff <= 1:
            raise UsageError(f"rolloff must be above 0 and at most 1, not {rolloff!r}")
        self.orig_freq = None if orig_freq is None else as_rate("orig_freq", orig_freq)
        self.needed_rate = None if self.orig_freq is None else NeededRate(self.orig_freq, "orig_freq")
        self.new_rate: int = as_rate("new_freq", new_freq)
        beta = None if resampling_method == "sinc_interp_hann" else KAISER_BETA if beta is None else beta
        self.filter = SincFilter(check_count("lowpass_filter_width", lowpass_filter_width), rolloff, beta)

    def transform(self, signals: Signals, keys: Array) -> Signals:
        if self.orig_freq:
            signals.check_rate("orig_freq", self.orig_freq)
            rates = [self.orig_freq] * len(keys)
        elif signals.rates is None:
            raise UsageError("Resample needs orig_freq, unless only audio ops stand between it and Decode")
        else:
            rates = signals.rates.tolist()
        return replace(_resampled(signals, rates, self.new_rate, self.filter), rates=np.full(len(keys), self.new_rate))


class SpeedPerturbation(AudioOp):
    """Play a waveform at a speed that is drawn for each sound, which changes its pitch and its length.

    Args:
        orig_freq: The waveform's rate, which the output has too. A decoded file with another rate is an error.
        factors: The speeds to choose from, each as likely. Above 1 is faster, and so shorter.

    Example:
        >>> M.SpeedPerturbation(16000, [0.8])(np.zeros(8000, np.float32)).shape
        (10000,)
    """

    is_random = varies_length = True

    def __init__(self, orig_freq: int, factors: Sequence[float]) -> None:
        self.orig_freq = as_rate("orig_freq", orig_freq)
        self.needed_rate = NeededRate(self.orig_freq, "SpeedPerturbation's orig_freq")
        if np.ndim(factors) != 1 or not len(factors) or not all(1 <= f * self.orig_freq <= MAX_RATE for f in factors):
            raise UsageError(f"factors must be a list of speeds above 0, such as [0.9, 1.0, 1.1], not {factors!r}")
        #: The rates that the sound is taken to have. They are rounded down, as torchaudio's are.
        self.rates = np.array([int(factor * self.orig_freq) for factor in factors])

    def transform(self, signals: Signals, keys: Array) -> Signals:
        if not signals.is_waveform:
            raise UsageError("SpeedPerturbation takes a waveform: put it before any spectrogram")
        signals.check_rate("SpeedPerturbation's orig_freq", self.orig_freq)
        rates = self.rates[(uniform(keys, 1)[0] * len(self.rates)).astype(np.int64)]
        return _resampled(signals, rates.tolist(), self.orig_freq, SincFilter())


def _resampled(signals: Signals, rates: list[int], new_rate: int, sinc: SincFilter) -> Signals:
    if set(rates) == {new_rate}:
        return signals
    from feedline.media.kernels import interpolate  # only now, since it loads Numba

    def fill(all_starts: Array, all_stops: Array, out: Buffer) -> None:
        for rate, places in places_by(rates).items():
            stops = all_starts.copy()  # which skips the sounds that have other rates
            stops[places] = all_stops[places]
            if rate == new_rate:
                signals.fill(all_starts, stops, out)
                continue
            common = math.gcd(rate, new_rate)
            down, up = rate // common, new_rate // common
            try:
                taps, before = _taps(down, up, sinc)
            except DataError as error:
                raise RowError(int(signals.rows[places[0]]), error) from None
            firsts = all_starts * down // up - before
            lasts = np.where(all_starts < stops, (stops - 1) * down // up - before + len(taps) // up, firsts)
            interpolate(signals.window(firsts, lasts), all_starts, stops, signals.channels, taps, down, up, out)

    return replace(signals, lengths=-(-signals.lengths * new_rate // rates), fill=fill)


@lru_cache(maxsize=32)
def _taps(down: int, up: int, sinc: SincFilter) -> tuple[Array, int]:
    """A filter for each of the `up` phases, end to end, and how many input samples early the filters start."""
    from feedline.core.vectors import LANES
    from feedline.media.vectors import aligned

    width, rolloff, beta = sinc
    cutoff = min(up / down, 1) * rolloff
    radius = math.ceil(width / cutoff)
    count = -(-2 * radius // LANES) * LANES  # padded with zeros, so that its loop is all vectors
    check_size(8 * up * count)  # for the arrays below, in float64
    crossings = (np.arange(count) - (radius - 1) - np.arange(up)[:, None] / up) * cutoff
    inside = (crossings / width).clip(-1, 1)
    window = np.cos(inside * np.pi / 2) ** 2 if beta is None else np.i0(beta * np.sqrt(1 - inside**2)) / np.i0(beta)
    taps = aligned(up * count, np.float32)
    taps[:] = (np.sinc(inside * width) * window * cutoff * (abs(inside) < 1)).ravel()
    return taps, radius - 1


def as_rate(name: str, rate: float) -> int:
    whole = check_count(name, int(rate) if isinstance(rate, float) and rate.is_integer() else rate)
    if whole > MAX_RATE:
        raise UsageError(f"{name} is over the limit of {MAX_RATE:,}")
    return whole
