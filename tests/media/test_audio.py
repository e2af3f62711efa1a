import io
import math
import re
import struct

import av
import numpy as np
import pytest
import soundfile
from helpers import gap
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import upfirdn
from sounds import by_ffmpeg, encoded, frames_of, libsndfile, read_by_ffmpeg, sound

import feedline as fl
from feedline import media as M

FILES = [
    *(("WAV", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")),
    *(("WAVEX", subtype) for subtype in ("PCM_16", "PCM_24", "FLOAT", "ULAW")),
    *(("RF64", "PCM_16"), ("FLAC", "PCM_16"), ("FLAC", "PCM_24"), ("AIFF", "PCM_16")),
    *(("AU", "PCM_16"), ("NIST", "PCM_16"), ("NIST", "ULAW"), ("MP3", None), ("OGG", "VORBIS")),
]


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("format", "subtype"), FILES)
def test_decoding_matches_libsndfile(format, subtype, channels):
    data = encoded(sound(channels=channels), format=format, subtype=subtype)
    samples = M.Decode()(data)
    assert samples.dtype == np.float32
    assert gap(samples, libsndfile(data)) <= (1e-5 if format in ("MP3", "OGG") else 0)


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_many_channels_keep_their_order(format):
    data = encoded(sound(channels=8), format=format)
    assert gap(M.Decode()(data), libsndfile(data)) == 0
    assert gap(M.Downmix()(M.Decode()(data)), libsndfile(data).mean(axis=0)) < 1e-6


def test_files_as_programs_leave_them():
    wav, mp3, flac = (encoded(sound(), format=format) for format in ("WAV", "MP3", "FLAC"))
    at = wav.index(b"data")
    for clean, untidy in [
        (wav, wav[:4] + b"\xff" * 4 + wav[8 : at + 4] + b"\xff" * 4 + wav[at + 8 :]),  # written to a pipe
        (wav, wav[:at] + b"note\3\0\0\0odd\0" + wav[at:] + b"LIST\4\0\0\0INFO"),
        (mp3, mp3 + b"TAG" + b"caf\xe9".ljust(125, b"\0")),
        (mp3, mp3 + b"LYRICSBEGIN" + b"la " * 30),
        (flac, flac + b"TAG" + bytes(125)),
    ]:
        assert gap(M.Decode()(untidy), M.Decode()(clean)) == 0


@pytest.mark.parametrize(("format", "codec"), [("flac", "flac"), ("mp4", "aac"), ("mp3", "libmp3lame")])
def test_tags_need_not_be_utf_8(format, codec):
    data = by_ffmpeg(sound(), format, codec, title="cafe au lait")
    latin = data.replace(b"cafe au", b"caf\xe9 au")
    assert latin != data
    assert gap(M.Decode()(latin), M.Decode()(data)) == 0


@pytest.mark.parametrize("codec", ["aac", "libopus", "libmp3lame", "alac"])
@pytest.mark.parametrize("length", [480, 19200, 12345, 20481])
def test_an_m4a_loses_the_encoder_s_padding(codec, length):
    samples = sound(length)
    found = M.Decode()(by_ffmpeg(samples, "mp4", codec))
    # Some writers round the length to the millisecond.
    assert abs(found.shape[1] - length) <= (0 if codec == "alac" or length % 48 == 0 else 48)
    assert np.corrcoef(found[0, :400], samples[0, :400])[0, 1] > 0.8


def test_an_m4a_with_apple_s_tag_loses_the_padding():
    def box(name, body):
        return (8 + len(body)).to_bytes(4) + name + body

    text = f" 00000000 {1024:08X} {13 * 1024 - 12345:08X} {12345:016X} 00000000".encode()
    parts = box(b"mean", bytes(4) + b"com.apple.iTunes") + box(b"name", bytes(4) + b"iTunSMPB")
    tag = box(b"----", parts + box(b"data", b"\0\0\0\1" + bytes(4) + text))
    title = "x" * (len(tag) - 24)  # whose box the tag replaces
    data = by_ffmpeg(sound(13 * 1024), "ipod", "aac", title=title)
    at = data.index(title.encode()) - 24
    assert M.Decode()(data[:at] + tag + data[at + len(tag) :]).shape == (2, 12345)


@pytest.mark.parametrize("format", ["WAV", "WAVEX", "FLAC", "MP3", "AIFF", "OGG", "NIST"])
def test_a_damaged_file_is_named(tmp_path, format):
    data = encoded(sound(60_000), format=format)
    middle = len(data) // 2
    holed = [data[:middle] + bytes(2000) + data[middle + 2000 :]] if format in ("FLAC", "MP3", "OGG") else []
    for damaged in (b"", b"not a sound" * 99, data[:30], data[:middle], *holed):
        (tmp_path / "bad.wav").write_bytes(damaged)
        with pytest.raises(fl.DataError, match=r"bad\.wav"):
            list(fl.open(tmp_path).map(M.Decode()))


OGGS = {
    "libsndfile's Vorbis": lambda: encoded(sound(200_000), format="OGG"),
    "libsndfile's Opus": lambda: encoded(sound(200_000), 48000, "OGG", "OPUS"),
    "FFmpeg's Opus": lambda: by_ffmpeg(sound(200_000), "ogg", "libopus"),
}


@pytest.mark.parametrize("name", OGGS)
def test_an_ogg_is_whole_or_refused(name):
    data = OGGS[name]()
    whole, pages = M.Decode()(data), [match.start() for match in re.finditer(b"OggS", data)]
    assert whole.shape == (2, 200_000)
    assert gap(M.Decode()(data + b"TAG" + bytes(125)), whole) == 0
    for end in (pages[-1], pages[-1] + 9, pages[-1] + 30, pages[-2] + 300, len(data) - 1):
        with pytest.raises(fl.DataError, match=r"truncated.*allow_unfinished=True"):
            M.Decode()(data[:end])
        start = M.Decode(allow_unfinished=True)(data[:end])
        assert 0 < start.shape[1] < 200_000
        assert gap(start, whole[:, : start.shape[1]]) == 0
    flipped = bytearray(data)
    flipped[pages[3] + 400] ^= 1
    for damaged in (flipped, data[: pages[3]] + data[pages[4] :]):
        with pytest.raises(fl.DataError, match="damaged"):
            M.Decode(allow_unfinished=True)(damaged)


@pytest.mark.parametrize("rate", [44100, 48000, 22050, 8000])
def test_an_mp3_with_no_count_that_ends_amid_a_frame(rate):
    data = by_ffmpeg(sound(30_000), "mp3", "libmp3lame", rate, write_xing="0")
    whole = M.Decode()(data)
    for at, size in frames_of(data)[10:20]:
        assert M.Decode()(data[: at + size]).shape[1] < whole.shape[1]
        for end in (at + 2, at + size // 2, at + size - 1):
            with pytest.raises(fl.DataError, match=r"truncated.*allow_unfinished=True"):
                M.Decode()(data[:end])
            assert gap(M.Decode(allow_unfinished=True)(data[:end])[:, :5000], whole[:, :5000]) < 1e-5


def test_raw_aac_is_whole_or_refused():
    data = by_ffmpeg(sound(20_000), "adts", "aac")
    assert gap(M.Decode()(data), read_by_ffmpeg(data)) == 0
    at, size = frames_of(data)[10]
    tag = b"ID3\3\0\0\0\0\0\x10" + bytes(16)
    assert gap(M.Decode()(tag + data[:at] + tag + data[at:] + b"TAG" + bytes(125)), read_by_ffmpeg(data)) == 0
    for damaged in (data[: at + 3], data[: at + size // 2], data[:-1], data[:at] + bytes(size) + data[at + size :]):
        with pytest.raises(fl.DataError, match="damaged"):
            M.Decode()(damaged)


@pytest.mark.parametrize("after", [b"", b"TAG" + bytes(125)])
@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize("format", ["MP3", "FLAC"])
def test_a_picture_in_an_ape_tag_is_no_sound(format, has_header, after):
    data, picture = encoded(sound(30_000), format=format), np.random.default_rng(0).bytes(60_000)
    footer = b"APETAGEX" + struct.pack("<4I8x", 2000, len(picture) + 32, 1, has_header << 31)
    tag = footer * has_header + picture + footer + after
    assert gap(M.Decode()(data + tag), libsndfile(data)) < 1e-5
    with pytest.raises(fl.DataError, match=r"truncated|damaged"):
        M.Decode()(data[: len(data) // 2] + tag)


@pytest.mark.parametrize("stub", [b"", b"f", b"ID3", b"ID3\3\0\0\0\0\0\0"])
def test_a_stub_is_not_taken_for_the_file_after_it(stub):
    files = [encoded(sound(), format="FLAC"), stub, encoded(sound(), format="FLAC")]
    with pytest.raises(fl.DataError, match="record 1"):
        list(fl.from_arrays({"audio": files}).map(M.Duration()).batch(3))


@pytest.mark.parametrize("value", ["a.flac", {"bytes": None, "path": "a.flac"}])
def test_paths_are_to_be_read_first(value):
    with pytest.raises(fl.UsageError, match=re.escape('read_files("path", "audio")')):
        fl.from_arrays({"audio": [value]}).map(M.Decode())[0]


def test_a_file_never_leads_to_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(encoded(sound()))
    script = b"ffconcat version 1.0\nfile other.wav\n"
    with av.open(io.BytesIO(script)) as unguarded:
        assert unguarded.streams.audio
    with pytest.raises(fl.DataError, match="no audio"):
        M.Decode()(script)


@pytest.mark.parametrize("rates", [(44100, 16000), (48000, 16000), (8000, 16000), (16000, 22050), (999, 1000)])
@pytest.mark.parametrize("method", ["sinc_interp_hann", "sinc_interp_kaiser"])
def test_resampling_matches_scipy_with_the_same_filter(rates, method):
    samples, (down, up) = sound(701), (rate // math.gcd(*rates) for rate in rates)
    cutoff = 0.99 / max(up, down)
    half = math.ceil(6 / cutoff / down) * down
    x = np.arange(-half, half + 1) * cutoff
    shape = np.sqrt(np.maximum(1 - (x / 6) ** 2, 0))
    window = 0.5 + 0.5 * np.cos(np.pi * x / 6) if "hann" in method else np.i0(14.769656 * shape) / np.i0(14.769656)
    filtered = upfirdn(np.sinc(x) * window * (abs(x) < 6) * cutoff * up, samples, up, down)
    expected = filtered[:, half // down :][:, : math.ceil(701 * up / down)]
    assert gap(M.Resample(*rates, method)(samples), expected) < 2e-6


def test_resampling_keeps_what_fits_and_removes_what_would_alias():
    def tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(rate) / rate)

    resampled = M.Resample(44100, 16000)(tone(1000, 44100) + tone(14000, 44100))
    assert gap(resampled[50:-50], tone(1000, 16000)[50:-50]) < 0.005


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_fft": 512, "win_length": 301, "hop_length": 160, "center": False},
        {"n_fft": 255, "pad_mode": "constant", "power": 1.0, "normalized": "frame_length"},
        {"pad_mode": "replicate", "window_fn": "hamming_window", "pad": 7, "normalized": True},
    ],
)
def test_spectrograms_match_torch(options):
    torch = pytest.importorskip("torch")
    options = {name: getattr(torch, value) if name == "window_fn" else value for name, value in options.items()}
    samples, get = sound(), options.get
    length = get("win_length", n_fft := get("n_fft", 400))
    window = get("window_fn", torch.hann_window)(length)
    spectra = torch.stft(
        torch.nn.functional.pad(torch.from_numpy(samples), [get("pad", 0)] * 2),
        *(n_fft, get("hop_length", length // 2), length, window, get("center", True), get("pad_mode", "reflect")),
        normalized=get("normalized") == "frame_length",
        return_complex=True,
    )
    expected = (spectra / (window.norm() if get("normalized") is True else 1)).abs().numpy() ** get("power", 2)
    assert gap(M.Spectrogram(**options)(samples), expected) < 1e-5 * expected.max()


@pytest.mark.parametrize(("scale", "norm"), [("htk", None), ("slaney", "slaney")])
def test_mel_bands_are_triangles_even_in_mels(scale, norm):
    hertz = np.arange(0, 8000.01, 0.02)
    slaney = np.where(hertz < 1000, hertz * 3 / 200, 15 + 27 * np.log(np.maximum(hertz, 1) / 1000) / np.log(6.4))
    mels = 2595 * np.log10(1 + hertz / 700) if scale == "htk" else slaney
    corners = np.interp(np.linspace(*np.interp([20, 7600], hertz, mels), 42), mels, hertz)
    bands = [corners[n : n + 3] for n in range(40)]
    filters = [np.interp(np.arange(201) * 40, at, [0, 2 / (at[2] - at[0]) if norm else 1, 0]) for at in bands]
    expected = filters @ M.Spectrogram()(sound())
    found = M.MelSpectrogram(f_min=20, f_max=7600, n_mels=40, norm=norm, mel_scale=scale)(sound())
    assert np.allclose(found, expected, rtol=1e-4)


def test_decibels():
    assert gap(M.AmplitudeToDB()([100.0, 1, 0]), [20, 0, -100]) < 1e-4
    assert gap(M.AmplitudeToDB("magnitude", top_db=50)([[100.0, 1], [0.1, 0]]), [[40, 0], [-10, -10]]) < 1e-4


def test_crops():
    ramp = np.arange(1.0, 6)
    assert M.CropOrPad(4, offset=2)(ramp).tolist() == [3, 4, 5, 0]
    assert M.CropOrPad(2, offset=9)(ramp).tolist() == [0, 0]
    assert M.RandomCrop(6)(ramp).tolist() == [1, 2, 3, 4, 5, 0]
    dataset = fl.from_arrays({"audio": np.tile(ramp, (900, 1))}).map(M.RandomCrop(3)).batch(900)
    (batch,), (same,) = (dataset.loader(workers=workers, seed=0) for workers in (0, 2))
    assert np.array_equal(batch["audio"], same["audio"])
    assert (np.diff(batch["audio"]) == 1).all()
    assert gap(np.bincount(batch["audio"][:, 0].astype(int)), [0, 300, 300, 300]) < 50


@settings(max_examples=40)
@given(
    st.sampled_from([8000, 11025, 16000, 44100]),
    st.sampled_from(["WAV", "FLAC"]),
    st.integers(1, 20_000),
    st.integers(1, 9000),
    st.integers(0, 9000),
)
def test_fused_ops_give_what_they_give_one_by_one(rate, format, length, crop, offset):
    data = encoded(sound(length), rate, format)
    rest = [M.Downmix(), M.CropOrPad(crop, offset)]
    expected = M.Resample(rate, 16000)(libsndfile(data))
    for op in rest:
        expected = op(expected)
    assert gap(fl.from_items([{"audio": data}]).map([M.Decode(16000), *rest])[0]["audio"], expected) == 0


@pytest.mark.parametrize(("rate", "bits"), [(44100, 320_000), (44100, 32_000), (24000, 8000), (8000, 16_000)])
@pytest.mark.parametrize("is_counted", [True, False])
def test_a_crop_of_an_mp3_is_that_of_a_sequential_decode(rate, bits, is_counted):
    samples = sound(60_000) * (np.arange(60_000) % 9000 > 6000)  # silence fills the reservoir that bursts then use
    if bits < 320_000:
        data = by_ffmpeg(samples, "mp3", "libmp3lame", rate, encoder={"b": str(bits)}, write_xing=str(int(is_counted)))
    else:  # PyAV 19.2's encoder fails once it has written about 17 kB
        options = {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0}
        soundfile.write(buffer := io.BytesIO(), samples.T, rate, **options)
        data = buffer.getvalue()[0 if is_counted else 144 * bits // rate :]  # the first frame holds the count
    whole = M.Decode()(data)
    assert gap(whole, read_by_ffmpeg(data)) < 1e-5
    for offset in range(0, 59_000, 1013):
        crop = fl.from_items([{"audio": data}]).map([M.Decode(), M.CropOrPad(700, offset)])[0]["audio"]
        assert gap(crop, whole[:, offset : offset + 700]) == 0, offset


@pytest.fixture
def folder(tmp_path):
    for name, rate, channels in [("cat/a.wav", 8000, 1), ("cat/b.FLAC", 16000, 2), ("dog/c.mp3", 44100, 2)]:
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(sound(8820, channels), rate, path.suffix[1:].upper()))
    return tmp_path / "data"


def test_cover_art_does_not_hide_the_sounds(folder):
    (folder / "cat/cover.jpg").write_bytes(b"")
    (folder / "list.csv").write_text("cat/a.wav,cat/cover.jpg\n")
    with pytest.raises(fl.UsageError, match="format='audio_folder'"):
        fl.open(folder)
    with pytest.raises(fl.UsageError, match="'image_list', 'audio_list'"):
        fl.open(folder / "list.csv")
    assert [len(fl.open(folder, format=format)) for format in ("audio_folder", "image_folder")] == [3, 1]
    for number in range(12):
        (folder / f"dog/{number}.jpg").write_bytes(b"")
    assert len(fl.open(folder)) == 13


def test_a_recipe_on_a_folder_and_on_its_shards(folder, tmp_path):
    mono = [M.Decode(), M.Downmix(), M.Resample(new_freq=16000)]
    recipe = [*mono, M.RandomCrop(8000), M.MelSpectrogram(n_mels=40), M.AmplitudeToDB()]
    sounds = fl.open(folder)
    shards = fl.convert(folder, tmp_path / "shards")
    assert shards.classes == sounds.classes == ["cat", "dog"]
    (batch,) = sounds.map(recipe).batch(3).loader(seed=0)
    assert (batch["audio"].shape, batch["label"].tolist()) == ((3, 40, 41), [0, 0, 1])
    assert np.array_equal(shards.map(recipe).batch(3).loader(seed=0).peek()["audio"], batch["audio"])

    for waves in (sounds.map(mono), fl.convert(sounds.map(mono), tmp_path / "waves")):
        (padded,) = waves.batch(3, pad={"audio": 0})
        assert padded["audio_length"].tolist() == [17640, 8820, 3200]
    assert isinstance(next(iter(sounds.map(mono).batch(1)))["audio"], fl.Ragged)
    assert sounds.map([M.Decode(), M.CropOrPad(9)]).schema["audio"] == fl.Field("float32", (None, 9))
    assert next(iter(sounds.skip(1).map([M.Decode(), M.CropOrPad(9)]).batch(2)))["audio"].shape == (2, 2, 9)


@pytest.mark.parametrize(
    ("ops", "complaint"),
    [
        (lambda: [M.Decode(), M.MelSpectrogram()], r"a\.wav.*8000 samples a second.*Decode\(sample_rate=16000\)"),
        (lambda: [M.Decode(), M.Resample(44100, 16000)], r"a\.wav.*orig_freq is 44100"),
        (lambda: [M.Decode(), np.negative, M.Resample()], "needs orig_freq"),
        (lambda: [M.Decode(), np.negative, M.MelSpectrogram(16000)], r"a\.wav.*8000 samples a second"),
        (lambda: [M.Decode(), np.negative, M.Downmix(), np.negative, M.Resample(44100)], "orig_freq is 44100"),
        (lambda: [M.Decode(22050), np.negative, M.Downmix(), M.MelSpectrogram()], "22050 samples a second"),
        (lambda: [M.Downmix()], r"put Decode\(\) first"),
        (lambda: [M.Decode(), M.Decode()], "needs a file's bytes"),
        (lambda: [M.Decode(), M.Spectrogram(), M.Downmix()], "before any spectrogram"),
        (lambda: [M.Decode(), M.CropOrPad(200), M.Spectrogram()], "needs 201"),
        (lambda: [M.Decode(), M.CropOrPad(1 << 40)], "over the limit"),
        (lambda: [M.Spectrogram(win_length=500)], "at most n_fft"),
    ],
)
def test_mistakes_name_their_fix(folder, ops, complaint):
    with pytest.raises(fl.FeedlineError, match=complaint):
        list(fl.open(folder).map(ops()))


def test_a_function_may_stand_between_ops_and_may_resample(folder):
    def first(*ops):
        return fl.open(folder).map(list(ops))[0]["audio"]

    expected = first(M.Decode(16000), M.MelSpectrogram())
    assert gap(first(M.Decode(16000), np.array, M.MelSpectrogram()), expected) == 0
    assert gap(first(M.Decode(), np.array, M.Resample(8000), np.array, M.MelSpectrogram()), expected) == 0
    assert gap(first(M.Decode(8000), lambda x: M.Resample(8000)(x), M.MelSpectrogram(16000)), expected) == 0
