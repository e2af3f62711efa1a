"""Padding lengthens sounds and enlarges images, but adds a channel only when it is asked to."""

import io
import wave

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline import media as M
from feedline import vision as V


def wav(channels, samples):
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((channels, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.full(channels * samples, 1 << 14, "<i2").tobytes())
    return data.getvalue()


def png(mode, size):
    Image.new(mode, size, "white").save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def ones(name, *shapes):
    return fl.from_items([{name: np.ones(shape, np.float32)} for shape in shapes])


SOUNDS = fl.from_arrays({"audio": [wav(1, 500), wav(2, 900)]})


@pytest.mark.parametrize("padding", [0, fl.Padding(0, multiple=4, axis=-1)])
@pytest.mark.parametrize(
    ("sounds", "name"),
    [
        (SOUNDS.map(M.Decode()), "audio"),
        (SOUNDS.map([M.Decode(), M.CropOrPad(4)]), "audio"),
        (SOUNDS.map([M.Decode(), M.MelSpectrogram(n_mels=8)]), "audio"),
        (SOUNDS.map([M.Decode(), np.negative], into="wave"), "wave"),
        (SOUNDS.map(M.Decode()).rename({"audio": "speech"}), "speech"),
        (SOUNDS.map(M.Decode()).cache(), "audio"),
        (ones("audio", (1, 500), (2, 500)), "audio"),
    ],
)
def test_mono_beside_stereo_is_refused(sounds, name, padding):
    with pytest.raises(fl.UsageError, match=rf"'{name}'.*blank channels.*Downmix.*axis=\(0"):
        list(sounds.batch(2, pad={name: padding}))


def test_sounds_with_time_first_are_refused_too():
    with pytest.raises(fl.UsageError, match=r"axis=\(1,\)"):
        list(ones("audio", (500, 1), (900, 2)).batch(2, pad={"audio": 0}))


def test_both_remedies_work():
    (batch,) = SOUNDS.map([M.Decode(), M.Downmix()]).batch(2, pad={"audio": 0})
    assert batch["audio"].sum(axis=-1).tolist() == [250, 450]
    (batch,) = SOUNDS.map(M.Decode()).batch(2, pad={"audio": fl.Padding(0, axis=(0,))})
    assert batch["audio"].sum(axis=-1).tolist() == [[250, 0], [450, 450]]


def test_batches_may_differ_from_each_other():
    shapes = [batch["audio"].shape for batch in SOUNDS.map(M.Decode()).batch(1, pad={"audio": 0})]
    assert shapes == [(1, 1, 500), (1, 2, 900)]


@pytest.mark.parametrize("ops", [[], [V.ToTensor()]])
@pytest.mark.parametrize("size", [(9, 8), (12, 7)])
def test_rgb_beside_rgba_is_refused(ops, size):
    images = fl.from_arrays({"jpg": [png("RGB", (9, 8)), png("RGBA", size)]})
    with pytest.raises(fl.UsageError, match=r'blank channels.*Decode\("RGB"\)'):
        list(images.map([V.Decode("UNCHANGED"), *ops], on="jpg").batch(2, pad={"jpg": 0}))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("audio", [(2, 500), (2, 900)]),
        ("audio", [(30, 80), (50, 80)]),
        ("image", [(2, 3, 3), (4, 2, 3)]),
        ("image", [(3, 2, 4), (3, 9, 3)]),
        ("image", [(2, 9), (4, 7)]),
        ("masks", [(1, 20, 30), (2, 30, 20)]),
    ],
)
def test_other_axes_are_padded(name, shapes):
    (batch,) = ones(name, *shapes).batch(2, pad={name: 0})
    most = np.max(shapes, axis=0)
    for row, shape in zip(batch[name], shapes, strict=True):
        assert np.array_equal(row, np.pad(np.ones(shape), [(0, more) for more in most - shape]))
