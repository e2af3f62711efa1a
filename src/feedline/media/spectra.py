"""The ops that give spectrograms, shaped (..., frequencies, frames)."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.core.errors import UsageError, check_choice, check_count
from feedline.core.ragged import Array, offsets_of
from feedline.media.fused import AudioOp, NeededRate
from feedline.media.signal import SPARE_VALUES, Buffer, Signals
from feedline.media.waveforms import cropped

#: In the order of their numbers in the kernel.
PAD_MODES = ("constant", "reflect", "replicate", "circular")
HTK_MELS, HTK_HERTZ = 2595 / math.log(10), 700
#: Slaney's scale is linear up to a knee, and logarithmic above it.
SLANEY_KNEE_HERTZ, SLANEY_KNEE_MELS, SLANEY_LOG_STEP = 1000, 15, math.log(6.4) / 27
#: What silence is raised to, so that it has a logarithm.
LEAST_MAGNITUDE = 1e-10
WHISPER_RATE, WHISPER_N_FFT, WHISPER_HOP = 16000, 400, 160


class Spectrogram(AudioOp):
    """Compute a waveform's spectrogram, shaped (..., n_fft // 2 + 1, frames).

    Args:
        n_fft: The size of each Fourier transform.
        win_length: The window's length. The default is `n_fft`.
        hop_length: The samples from one frame to the next. The default is `win_length // 2`.
        pad: The number of zeros to add at each end of the waveform.
        window_fn: A function from a length to a window. The default is the Hann window.
        power: The exponent of the magnitudes: 1 for magnitude, 2 for power.
        normalized: "window" or True divides by the window's L2 norm, and "frame_length" by the root of `n_fft`.
        wkwargs: Keyword arguments for `window_fn`.
        center: Whether to pad the waveform so that each frame is centred on its time.
        pad_mode: How `center` pads: "reflect", "constant", "replicate" or "circular".

    Example:
        >>> M.Spectrogram(n_fft=400)(np.zeros(8000, np.float32)).shape
        (201, 41)
    """

    def __init__(
        self,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        pad: int = 0,
        window_fn: Callable[..., Any] | None = None,
        power: float = 2.0,
        normalized: bool | str = False,
        wkwargs: Mapping[str, Any] | None = None,
        center: bool = True,
        pad_mode: str = "reflect",
    ) -> None:
        self.n_fft, self.pad = check_count("n_fft", n_fft, least=2), check_count("pad", pad, least=0)
        length = self.n_fft if win_length is None else check_count("win_length", win_length, least=2)
        self.hop_length = length // 2 if hop_length is None else check_count("hop_length", hop_length)
        check_choice("pad_mode", pad_mode, PAD_MODES)
        if power is None or not power > 0:
            raise UsageError(f"power must be above 0, not {power!r}. For complex values, map torchaudio's Spectrogram")
        self.power, self.center, self.pad_mode = power, center, pad_mode

        window = np.hanning(length + 1)[:-1] if window_fn is None else np.asarray(window_fn(length, **wkwargs or {}))
        if length > self.n_fft or window.shape != (length,):
            raise UsageError(f"the window must have win_length values, and at most n_fft, not {window.shape}")
        if isinstance(normalized, str):
            check_choice("normalized", normalized, ("window", "frame_length"))
        if normalized:
            window = window / math.sqrt(self.n_fft if normalized == "frame_length" else np.square(window).sum())
        spare = self.n_fft - length
        self.window = np.pad(window, (spare // 2, spare - spare // 2)).astype(np.float32)
        #: A sparse matrix from frequencies to outputs: its rows' bounds, its entries' columns, and their values.
        self.filters = np.arange(n_fft // 2 + 2), np.arange(n_fft // 2 + 1), np.ones(n_fft // 2 + 1, np.float32)

    def transform(self, signals: Signals, keys: Array) -> Signals:
        return self._spectrograms(signals, 0)

    def _spectrograms(self, signals: Signals, dropped_frames: int) -> Signals:
        from feedline.media.fourier import spectrograms, transform_of  # only now, since it loads Numba

        if not signals.is_waveform:
            raise UsageError(f"{self.name} takes a waveform, and this is a spectrogram already")
        lengths, margin = signals.lengths, self.n_fft // 2 if self.center else 0
        least = max(self.n_fft - 2 * margin, margin + 1 if self.pad_mode == "reflect" else 1)
        signals.refuse(
            lengths < least - 2 * self.pad,
            lambda at: (
                f"it has {lengths[at]} samples, and {self.name} needs {least}: put CropOrPad or RandomCrop first"
            ),
        )
        padded = signals.window(np.full(len(lengths), -self.pad - margin), lengths + (self.pad + margin))
        frames = (padded.strides - self.n_fft) // self.hop_length + (1 - dropped_frames)
        signals.check_size(frames, signals.channels * self.n_fft)
        shape = (*signals.shape, len(self.filters[0]) - 1)
        out, padding = Buffer.empty(math.prod(shape), frames), (margin, PAD_MODES.index(self.pad_mode))
        framing = self.window, self.hop_length, transform_of(self.n_fft)
        spectrograms(padded, signals.channels, padding, *framing, float(self.power), self.filters, out)
        return signals.holding(out, shape, is_waveform=False)


class MelSpectrogram(Spectrogram):
    """Compute a waveform's mel spectrogram, shaped (..., n_mels, frames).

    Args:
        sample_rate: The waveform's rate, by default 16000. A decoded file with another rate is an error.
        f_min: The lowest frequency, in hertz.
        f_max: The highest frequency. The default is half the sample rate.
        n_mels: The number of triangular mel filters.
        norm: "slaney" gives every filter the same area.
        mel_scale: "htk" or "slaney".
        n_fft: The size of each Fourier transform.
        win_length: The window's length. The default is `n_fft`.
        hop_length: The samples from one frame to the next. The default is `win_length // 2`.
        pad: The number of zeros to add at each end of the waveform.
        window_fn: A function from a length to a window. The default is the Hann window.
        power: The exponent of the magnitudes: 1 for magnitude, 2 for power.
        normalized: "window" or True divides by the window's L2 norm, and "frame_length" by the root of `n_fft`.
        wkwargs: Keyword arguments for `window_fn`.
        center: Whether to pad the waveform so that each frame is centred on its time.
        pad_mode: How `center` pads: "reflect", "constant", "replicate" or "circular".

    Example:
        >>> M.MelSpectrogram(16000, n_mels=64)(np.zeros(8000, np.float32)).shape
        (64, 41)
    """

    def __init__(
        self,
        sample_rate: int | None = None,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        f_min: float = 0.0,
        f_max: float | None = None,
        pad: int = 0,
        n_mels: int = 128,
        window_fn: Callable[..., Any] | None = None,
        power: float = 2.0,
        normalized: bool | str = False,
        wkwargs: Mapping[str, Any] | None = None,
        center: bool = True,
        pad_mode: str = "reflect",
        *,
        norm: str | None = None,
        mel_scale: str = "htk",
    ) -> None:
        super().__init__(n_fft, win_length, hop_length, pad, window_fn, power, normalized, wkwargs, center, pad_mode)
        is_default = sample_rate is None
        self.sample_rate = sample_rate = 16000 if sample_rate is None else check_count("sample_rate", sample_rate)
        self.needed_rate = NeededRate(sample_rate, "MelSpectrogram's sample_rate", is_default)
        check_choice("mel_scale", mel_scale, ("htk", "slaney"))
        if norm is not None:
            check_choice("norm", norm, ("slaney",))
        f_max = sample_rate // 2 if f_max is None else f_max
        if not 0 <= f_min < f_max:
            raise UsageError(f"f_min must be 0 or more and below f_max, not {f_min!r} and {f_max!r}")
        mels = np.linspace(_mels(f_min, mel_scale), _mels(f_max, mel_scale), check_count("n_mels", n_mels) + 2)
        corners = _hertz(mels, mel_scale)[:, None]
        low, peak, high = corners[:-2], corners[1:-1], corners[2:]
        bins = np.linspace(0, sample_rate // 2, n_fft // 2 + 1)
        triangles = np.minimum((bins - low) / (peak - low), (high - bins) / (high - peak)).clip(0, None)
        weights = (triangles * (2 / (high - low) if norm else 1)).astype(np.float32)
        bands, columns = weights.nonzero()
        self.filters = offsets_of(np.count_nonzero(weights, axis=1)), columns.copy(), weights[bands, columns]

    def transform(self, signals: Signals, keys: Array) -> Signals:
        signals.check_rate("MelSpectrogram's sample_rate", self.sample_rate)
        return super().transform(signals, keys)


class WhisperLogMel(MelSpectrogram):
    """Compute Whisper's input features from a waveform at 16 kHz, shaped (..., n_mels, frames).

    They are those of Hugging Face's `WhisperFeatureExtractor`, with 100 frames a second.

    Args:
        n_mels: 80, or 128 for large-v3 and turbo.
        chunk_length: The seconds to which each sound is padded with zeros, or cut. None keeps its own length.
        sample_rate: It can only be 16000. Give it to say that a function of yours has resampled to that.

    Example:
        >>> M.WhisperLogMel()(np.zeros(16000, np.float32)).shape
        (80, 3000)
    """

    def __init__(self, n_mels: int = 80, chunk_length: int | None = 30, *, sample_rate: int | None = None) -> None:
        if sample_rate not in (None, WHISPER_RATE):
            raise UsageError(f"Whisper's rate is {WHISPER_RATE}, not {sample_rate!r}: use Decode({WHISPER_RATE}) first")
        slaney: dict[str, Any] = {"norm": "slaney", "mel_scale": "slaney"}
        super().__init__(WHISPER_RATE, WHISPER_N_FFT, hop_length=WHISPER_HOP, n_mels=n_mels, **slaney)
        self.length = None if chunk_length is None else check_count("chunk_length", chunk_length) * WHISPER_RATE
        self.fixes_length = self.length is not None
        self.needed_rate = NeededRate(WHISPER_RATE, "Whisper's rate", is_default=sample_rate is None)

    def transform(self, signals: Signals, keys: Array) -> Signals:
        signals.check_rate("Whisper's rate", WHISPER_RATE)
        mels = self._spectrograms(cropped(signals, 0, self.length) if self.length else signals, dropped_frames=1)
        # That is (log10(mels) + 4) / 4, with the logarithms kept within 8 of their peak.
        return _logarithms(mels, multiplier=1 / 4, depth=8 / 4, shift=1)


class AmplitudeToDB(AudioOp):
    """Convert a spectrogram to decibels.

    Args:
        stype: Whether the values are "power" or "magnitude".
        top_db: If given, values more than this many decibels below the sound's own peak are raised to that level.

    Example:
        >>> M.AmplitudeToDB()([1.0, 100.0]).round().tolist()
        [0.0, 20.0]
    """

    keeps_length = True

    def __init__(self, stype: str = "power", top_db: float | None = None) -> None:
        check_choice("stype", stype, ("power", "magnitude"))
        if top_db is not None and not top_db >= 0:
            raise UsageError(f"top_db must be 0 or more, not {top_db!r}")
        self.multiplier, self.top_db = 10 if stype == "power" else 20, top_db

    def transform(self, signals: Signals, keys: Array) -> Signals:
        return _logarithms(signals, self.multiplier, self.top_db)


def _logarithms(signals: Signals, multiplier: float, depth: float | None, shift: float = 0) -> Signals:
    """`multiplier * log10(signals) + shift`, raised to at most `depth` below each sound's peak."""
    buffer = signals.whole()
    values = buffer.values[:-SPARE_VALUES]
    np.log(np.maximum(values, LEAST_MAGNITUDE, out=values), out=values)
    values *= multiplier / math.log(10)
    if shift:
        values += shift
    if depth is not None:
        for sound in np.split(values, buffer.offsets[1:]):
            np.maximum(sound, sound.max(initial=-np.inf) - depth, out=sound)
    return signals.holding(buffer, signals.shape, is_waveform=False)


def _mels(hertz: float, scale: str) -> float:
    if scale == "htk":
        return HTK_MELS * math.log1p(hertz / HTK_HERTZ)
    knees = hertz / SLANEY_KNEE_HERTZ
    return SLANEY_KNEE_MELS * knees if knees < 1 else SLANEY_KNEE_MELS + math.log(knees) / SLANEY_LOG_STEP


def _hertz(mels: Array, scale: str) -> Array:
    if scale == "htk":
        return np.asarray(HTK_HERTZ * np.expm1(mels / HTK_MELS))
    above = mels - SLANEY_KNEE_MELS
    return SLANEY_KNEE_HERTZ * np.where(above < 0, mels / SLANEY_KNEE_MELS, np.exp(SLANEY_LOG_STEP * above))
