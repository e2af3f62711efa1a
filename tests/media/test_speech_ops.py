"""The ops and the batching that speech recognition uses, against torchaudio and Hugging Face."""

import io

import numpy as np
import pytest
import soundfile
from helpers import gap
from sounds import encoded, libsndfile, sound

import feedline as fl
from feedline import media as M
from feedline.core.random import uniform
from feedline.media.headers import FLAC_HEAD_BYTES, stated_duration
from feedline.media.segments import cut, duration_of


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transforms():
    return pytest.importorskip("torchaudio.transforms")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("TimeMasking", arguments) for arguments in [(30,), (30, True), (80,), (80, False, 0.2), (0,)]),
        *(("FrequencyMasking", arguments) for arguments in [(8,), (8, True), (27,)]),
    ],
)
def test_masks_are_torchaudio_s_for_the_same_draws(torch, transforms, monkeypatch, name, arguments):
    values = np.random.default_rng(0).uniform(1, 2, (3, 20, 50)).astype(np.float32)
    masks = 3 if True in arguments else 1
    for seed in range(40):
        draws = uniform(np.random.default_rng(seed).bit_generator.random_raw(1), 2 * masks).reshape(masks, 2).T
        waiting = list(torch.from_numpy(draws))
        monkeypatch.setattr(torch, "rand", lambda *_, waiting=waiting, **__: waiting.pop(0))
        expected = getattr(transforms, name)(*arguments)(torch.from_numpy(values), -1.0)
        assert gap(getattr(M, name)(*arguments, mask_value=-1)(values, seed), expected.numpy()) == 0
    assert values.min() >= 1


def test_each_sound_and_each_listing_has_a_mask_of_its_own():
    ones = fl.from_arrays({"audio": np.ones((200, 4, 100), np.float32)})
    (batch,) = ones.map([M.TimeMasking(20)] * 2).batch(200).loader(seed=0)
    hidden = batch["audio"][:, 0] == 0
    assert len(np.unique(hidden, axis=0)) > 190
    assert 20 < hidden.sum(axis=1).max() <= 38


@pytest.mark.parametrize("factor", [0.9, 0.95, 1.0, 1.1, 2])
def test_speeds_are_torchaudio_s(torch, transforms, factor):
    samples = sound(5001)
    expected, _ = transforms.SpeedPerturbation(16000, [factor])(torch.from_numpy(samples))
    assert gap(M.SpeedPerturbation(16000, [factor])(samples), expected.numpy()) < 1e-5


def test_each_sound_draws_a_speed():
    samples, factors = sound(990, 1)[0], [0.9, 1.0, 1.1]
    dataset = fl.from_arrays({"audio": np.tile(samples, (300, 1))}).map(M.SpeedPerturbation(16000, factors))
    (batch,), (same,) = (dataset.batch(300).loader(workers, seed=0) for workers in (0, 2))
    assert np.array_equal(batch["audio"].values, same["audio"].values)
    lengths, counts = np.unique(batch["audio"].lengths, return_counts=True)
    assert (lengths.tolist(), gap(counts, [100] * 3) < 30) == ([900, 990, 1100], True)
    expected = {len(row): row for row in (M.SpeedPerturbation(16000, [factor])(samples) for factor in factors)}
    assert all(gap(row, expected[len(row)]) == 0 for row in batch["audio"])
    assert dataset.map(M.CropOrPad(950)).batch(300).loader().peek()["audio"].shape == (300, 950)


@pytest.mark.parametrize("n_mels", [80, 128])
def test_whisper_s_features_are_hugging_face_s(n_mels):
    extract = pytest.importorskip("transformers").WhisperFeatureExtractor(feature_size=n_mels)
    for samples in (sound(20_001, 1)[0], sound(500_000, 1)[0], np.zeros(10, np.float32)):
        expected = extract(samples, sampling_rate=16000).input_features[0]
        assert expected.shape == (n_mels, 3000)
        assert gap(M.WhisperLogMel(n_mels)(samples), expected) < 1e-4
    expected = extract(samples := sound(20_001, 1)[0], sampling_rate=16000, padding="longest").input_features[0]
    assert gap(M.WhisperLogMel(n_mels, None)(samples), expected) < 1e-4


def test_whisper_s_features_do_not_depend_on_the_batch():
    rows = [sound(3000 + at, 1)[0] / 100**at for at in range(3)]
    files = fl.from_arrays({"audio": [encoded(row[None], 16000, subtype="FLOAT") for row in rows]})
    (batch,) = files.map([M.Decode(), M.Downmix(), M.WhisperLogMel(chunk_length=1)]).batch(3).loader(workers=0)
    assert gap(batch["audio"], [M.WhisperLogMel(chunk_length=1)(row) for row in rows]) == 0


@pytest.mark.parametrize("n_fft", [2, 3, 6, 30, 97, 256, 400, 441, 1024, 1102])
@pytest.mark.parametrize(("pad_mode", "numpy_s"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")])
def test_transforms_of_every_size_are_numpy_s(n_fft, pad_mode, numpy_s):
    samples = sound(1500)
    padded = np.pad(samples.astype(np.float64), [(0, 0), (n_fft // 2,) * 2], numpy_s)
    frames = np.lib.stride_tricks.sliding_window_view(padded, n_fft, -1)[:, ::41]
    expected = abs(np.fft.rfft(frames * np.hamming(n_fft))).swapaxes(1, 2) ** 1.5
    found = M.Spectrogram(n_fft, hop_length=41, window_fn=np.hamming, power=1.5, pad_mode=pad_mode)(samples)
    assert gap(found, expected) < 2e-6 * expected.max()


@pytest.mark.parametrize(
    ("ops", "complaint"),
    [
        (lambda: [M.Decode(), M.WhisperLogMel()], r"8000 samples a second.*Decode\(sample_rate=16000\)"),
        (lambda: [M.Decode(), np.negative, M.WhisperLogMel()], "8000 samples a second"),
        (lambda: [M.Decode(), M.SpeedPerturbation(16000, [1.1])], "orig_freq is 16000"),
        (lambda: [M.Decode(), M.Spectrogram(), M.SpeedPerturbation(8000, [1.1])], "before any spectrogram"),
        (lambda: [M.Decode(), M.FrequencyMasking(3)], "takes a spectrogram"),
        *((lambda bad=bad: [M.SpeedPerturbation(8000, bad)], "list of speeds") for bad in (1.1, [], [0], [np.nan])),
        (lambda: [M.Decode(8000), np.negative, M.WhisperLogMel()], "8000 samples a second"),
        (lambda: [M.WhisperLogMel(sample_rate=8000)], "rate is 16000"),
        (lambda: [M.TimeMasking(3, p=2)], "from 0 to 1"),
    ],
)
def test_mistakes_name_their_fix(ops, complaint):
    with pytest.raises(fl.FeedlineError, match=complaint):
        list(fl.from_arrays({"audio": [encoded(sound(), 8000)]}).map(ops()))


@pytest.mark.parametrize(
    "op", [M.SpeedPerturbation(16000, [0.9, 1.1]), M.Resample(16000, 8000), M.RandomCrop(4), M.Spectrogram(4)]
)
def test_a_padded_batch_keeps_its_lengths_right(op):
    padded = fl.from_arrays({"audio": [np.ones(5), np.ones(9)]}).batch(2, pad={"audio": 0})
    with pytest.raises(fl.UsageError, match="map it before batch"):
        list(padded.map(op))
    (batch,) = padded.map(op, on="audio", into="other")
    assert (batch["audio"].shape, batch["audio_length"].tolist()) == ((2, 9), [5, 9])
    assert len(list(padded.map(op).select("audio"))) == len(list(padded.map(M.AmplitudeToDB()))) == 1


@pytest.mark.parametrize("rates", [(48000, 8000), (8000, 48000), (48000, 44100), (8000, 8000)])
@pytest.mark.parametrize("after", [[], [M.Spectrogram(64)], [M.CropOrPad(50)]])
def test_a_crop_before_resampling_gives_each_file_its_own_length(rates, after):
    files, ops = [encoded(sound(), rate) for rate in rates], [M.Decode(), M.Downmix(), M.CropOrPad(900), M.Resample()]
    alone = [M.Resample(rate)(M.Downmix()(M.Decode()(file))[:900]) for file, rate in zip(files, rates, strict=True)]
    for op in after:
        alone = list(map(op, alone))
    (batch,) = fl.from_arrays({"audio": files}).map([*ops, *after]).batch(2)
    assert isinstance(batch["audio"], np.ndarray) == (alone[0].shape == alone[1].shape)
    for found, expected in zip(batch["audio"], alone, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


BETWEEN = {
    "batch": lambda sounds: sounds.batch(2),
    "rename": lambda sounds: sounds.rename("audio", "x").rename("x", "audio").batch(2),
    "cache": lambda sounds: sounds.cache(),
    "concat": lambda sounds: fl.concat([sounds, sounds]),
    "mix of caches": lambda sounds: fl.mix([sounds.cache(), sounds.cache()], [1, 1]),
    "zip": lambda sounds: fl.zip([sounds, fl.from_arrays({"n": [1, 2]})]),
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_the_rate_is_checked_whatever_comes_between_the_ops(between):
    files = fl.from_arrays({"audio": [encoded(sound(), 16000), encoded(sound(), 8000)]})

    def mels(decoded_at, *arguments):
        sounds = files.map([M.Decode(decoded_at), M.Downmix(), M.CropOrPad(800)])
        return [row["audio"].shape[-2:] for row in between(sounds).map(M.MelSpectrogram(*arguments, n_mels=8))]

    assert set(mels(16000)) == set(mels(8000, 8000)) == {(8, 5)}
    for rates in ([None], [8000], [16000, 8000]):
        with pytest.raises(fl.FeedlineError, match="sample_rate is"):
            mels(*rates)


def test_map_gives_torchaudio_a_tensor(torch, transforms):
    waves, mel = np.random.default_rng(0).random((2, 800), np.float32), transforms.MelSpectrogram(n_mels=8)
    (batch,) = fl.from_arrays({"audio": waves}).map(mel, on="audio").batch(2)
    np.testing.assert_allclose(batch["audio"], mel(torch.from_numpy(waves)), rtol=1e-4)


def test_decode_takes_hugging_face_s_struct():
    data = encoded(sound(), format="FLAC")
    (row,) = fl.from_items([{"audio": {"bytes": data, "path": "a.flac"}}]).map(M.Decode())
    assert gap(row["audio"], libsndfile(data)) == 0


@pytest.mark.parametrize(
    ("format", "subtype"),
    [("WAV", None), ("WAV", "PCM_24"), ("FLAC", None), ("FLAC", "PCM_24"), ("MP3", None), ("OGG", None)],
)
def test_a_segment_is_a_file_of_just_its_samples(format, subtype):
    data = encoded(sound(32_000), 16000, format, subtype)
    whole = M.Decode()(data)
    assert duration_of(data) == 2
    assert stated_duration(data[:FLAC_HEAD_BYTES]) == (2 if format == "FLAC" else None)
    spans = {(0.29, 1): (4640, 20640), (None, 0.5): (0, 8000), (1.5, None): (24000, None), (1.5, 0.6): (24000, None)}
    for (offset, duration), (start, stop) in spans.items():
        segment = cut(data, offset, duration)
        assert gap(M.Decode()(segment), whole[:, start:stop]) == gap(libsndfile(segment), whole[:, start:stop]) == 0
        assert soundfile.info(io.BytesIO(segment)).samplerate == 16000
    for offset, duration in [(None, 1.95), (None, 7), (None, None), (0, 2), (0, 0)]:
        assert cut(data, offset, duration) == data
    for offset, duration in [(2, 0.1), (1, 2), (-1, 1), (0, np.nan), (np.inf, 1)]:
        with pytest.raises(fl.DataError, match=r"outside the file|from 0 up"):
            cut(data, offset, duration)


def test_a_nemo_manifest_may_have_the_name_of_the_shards_own(tmp_path):
    (tmp_path / "a.flac").write_bytes(data := encoded(sound(32_000), 16000, "FLAC"))
    (tmp_path / "manifest.json").write_text('{"audio_filepath": "a.flac", "offset": 0.5, "duration": 1, "text": "a"}\n')
    fl.convert(tmp_path / "manifest.json", tmp_path / "shards")
    for path in ("manifest.json", "shards/manifest.json"):
        (row,) = fl.open(tmp_path / path).map(M.Decode())
        assert gap(row["audio"], libsndfile(data)[:, 8000:24000]) == 0


@pytest.fixture
def corpus(tmp_path):
    seconds = np.random.default_rng(0).integers(10, 100, 40) / 100
    for number, length in enumerate(seconds):
        (tmp_path / f"{number}.flac").write_bytes(encoded(sound(round(length * 16000), 1), 16000, "FLAC"))
    lines = [f"{number}.flac,{length},{number}\n" for number, length in enumerate(seconds)]
    (tmp_path / "list.csv").write_text("path,duration,number\n" + "".join(lines))
    return tmp_path / "list.csv"


@pytest.mark.parametrize("is_stored", [True, False])
def test_buckets_go_by_durations_and_decode_each_sound_once(corpus, monkeypatch, is_stored):
    from feedline.media.codecs import flac

    decode, decoded = flac.decode, []

    def counted(data, files, starts, stops, *rest):
        decoded.append(int((starts < stops).sum()))
        decode(data, files, starts, stops, *rest)

    monkeypatch.setattr(flac, "decode", counted)
    sounds = (
        fl.open(corpus) if is_stored else fl.open(corpus).select("audio", "number").map(M.Duration(), into="duration")
    )
    ops = [M.Decode(), M.Downmix(), M.SpeedPerturbation(16000, [0.9, 1, 1.1]), M.MelSpectrogram(n_mels=8)]
    buckets = sounds.shuffle().map(ops).batch_by_length("audio", lengths="duration", max_tokens=4, pad={"audio": 0})
    loader = buckets.loader(workers=0, seed=0)
    assert len(loader) > 4
    assert not decoded
    batches = list(loader)
    assert sorted(np.concatenate([batch["number"] for batch in batches])) == list(range(40))
    assert sum(decoded) <= 40 + 8  # a few rows are loaded to learn the schema
    for batch in batches:
        rows, _, frames = batch["audio"].shape
        assert rows * batch["duration"].max() <= 4
        assert rows * (frames - 1) * 200 / 16000 <= 4 / 0.9
        assert batch["audio_length"][:, -1].max() == frames


@pytest.mark.parametrize(
    "ops",
    [
        [M.Decode()],
        [M.Decode(), M.Downmix(), M.MelSpectrogram(n_mels=80)],
        [M.Decode(), M.Spectrogram(16, hop_length=9)],
    ],
)
def test_buckets_of_decoded_sounds_measure_their_time(corpus, ops):
    sounds = fl.open(corpus).map(ops)
    budget = 3 * max(row["audio"].shape[-1] for row in sounds)
    shapes = [batch["audio"].shape for batch in sounds.batch_by_length("audio", max_tokens=budget, pad={"audio": 0})]
    assert budget * 0.9 < max(shape[0] * shape[-1] for shape in shapes) <= budget
