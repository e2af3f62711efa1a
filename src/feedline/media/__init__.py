"""Audio ops, with torchaudio's names, arguments and defaults. Consecutive ops run as one."""

from feedline.media.spectra import AmplitudeToDB, MelSpectrogram, Spectrogram
from feedline.media.waveforms import CropOrPad, Decode, Downmix, RandomCrop, Resample

__all__ = [
    "AmplitudeToDB",
    "CropOrPad",
    "Decode",
    "Downmix",
    "MelSpectrogram",
    "RandomCrop",
    "Resample",
    "Spectrogram",
]
