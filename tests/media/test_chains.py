"""Any chain of audio ops, on files of mixed rates, channels and lengths, against each op alone on each file."""

import io

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline import media as M

FILES = st.tuples(st.sampled_from([8000, 16000, 44100]), st.sampled_from([1, 2, 6]), st.integers(600, 1500))
STEPS = st.one_of(
    st.tuples(st.just("resample"), st.sampled_from([8000, 16000])),
    st.tuples(st.just("crop"), st.integers(600, 1500)),
    st.tuples(st.just("downmix"), st.none()),
)


def op_for(kind, argument, rate=None):
    return M.Resample(rate, argument) if kind == "resample" else M.CropOrPad(argument) if argument else M.Downmix()


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(FILES, min_size=2, max_size=4), st.lists(STEPS, max_size=4), st.booleans())
def test_a_chain_gives_each_file_what_its_ops_give_alone(forms, steps, ends_in_spectrogram):
    files, expected, last = [], [], [M.Spectrogram(16)] * ends_in_spectrogram
    for rate, channels, length in forms:
        samples = np.random.default_rng(length).uniform(-1, 1, (length, channels))
        soundfile.write(file := io.BytesIO(), samples, rate, "PCM_16", format="WAV")
        files.append(file.getvalue())
        values = soundfile.read(io.BytesIO(files[-1]), dtype="float32", always_2d=True)[0].T
        for kind, argument in steps:
            values, rate = op_for(kind, argument, rate)(values), argument if kind == "resample" else rate
        expected.append(last[0](values) if last else values)
    ops = [M.Decode(), *(op_for(*step) for step in steps), *last]
    (batch,) = fl.from_arrays({"audio": files}).map(ops).batch(len(files)).loader(0)
    for found, wanted in zip(batch["audio"], expected, strict=True):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


def ramp(length, rate=16000):
    soundfile.write(file := io.BytesIO(), np.arange(length) / 65536, rate, format="WAV", subtype="FLOAT")
    return file.getvalue()


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_pair_is_cropped_at_one_place_whatever_its_tails(is_fused):
    pairs = fl.from_arrays({"noisy": [ramp(8000 + 20 * n) for n in range(-20, 20)], "clean": [ramp(8000)] * 40})
    decoded = pairs.map([M.Decode(), M.Downmix()], on=["noisy", "clean"])
    (batch,) = (decoded if is_fused else decoded.cache()).map(M.RandomCrop(500), on=["noisy", "clean"]).batch(40)
    assert np.array_equal(np.array(batch["noisy"]), np.array(batch["clean"]))
    assert len({row[0] for row in batch["clean"]}) > 30


@pytest.mark.parametrize(
    ("other", "cause"), [(ramp(8000, 8000), "rates"), (ramp(4000), "lengths")], ids=["rate", "length"]
)
def test_a_pair_that_one_crop_cannot_suit_is_refused(other, cause):
    pairs = fl.from_arrays({"noisy": [ramp(8000)], "clean": [other]})
    with pytest.raises(fl.DataError, match=f"have the {cause}"):
        pairs.map([M.Decode(), M.RandomCrop(500)], on=["noisy", "clean"])[0]


def test_channels_last_are_not_averaged_as_samples():
    with pytest.raises(fl.UsageError, match="transpose"):
        M.Downmix()(np.zeros((32000, 2)))
