"""Our own decoders of FLAC and MP3, against libsndfile's and FFmpeg's."""

from itertools import pairwise

import numpy as np
import pytest
from helpers import gap
from hypothesis import given, settings
from hypothesis import strategies as st
from sounds import by_ffmpeg, encoded, frames_of, libsndfile, read_by_ffmpeg, sound

import feedline as fl
from feedline import media as M
from feedline.core.op import call_ops
from feedline.media import decoding


@pytest.fixture
def without_ffmpeg(monkeypatch):
    """FFmpeg takes whatever our decoders refuse, which would hide their faults."""
    monkeypatch.delattr(decoding, "decode")


def crop(data, length, offset):
    return call_ops([M.Decode(), M.CropOrPad(length, offset)], data, None)


def assert_crops_match(data, whole):
    for length, offset in np.random.default_rng(0).integers(1, whole.shape[1], (6, 2)).tolist():
        expected = whole[:, offset : offset + length]
        assert gap(crop(data, expected.shape[1], offset), expected) == 0


def varied(length=30_000, channels=2):
    """Silence, a constant, loud noise, clicks, coarse steps and like channels: each is coded in its own way."""
    rng, samples = np.random.default_rng(0), sound(length, channels)
    silence, constant, noise, clicks, steps, alike, _ = np.array_split(samples, 7, axis=1)
    silence[:], constant[:], noise[:] = 0, 0.25, rng.uniform(-1, 0.999, noise.shape)
    clicks[:] = 0.9 * (rng.random(clicks.shape) < 0.001)
    steps[:] = np.round(steps * 64) / 64
    alike[1:] = alike[0] + 0.01 * alike[1:]
    return samples


@pytest.mark.parametrize("channels", [1, 2, 3, 8])
@pytest.mark.parametrize(
    ("subtype", "rate"), [("PCM_S8", 11025), ("PCM_16", 16000), ("PCM_24", 37800), ("PCM_16", 7000)]
)
def test_flac_from_the_reference_encoder(without_ffmpeg, subtype, rate, channels):
    data = encoded(varied(channels=channels), rate, "FLAC", subtype)
    assert gap(M.Decode()(data), libsndfile(data)) == 0
    assert M.Duration()(data) == 30_000 / rate
    assert_crops_match(data, libsndfile(data))


@pytest.mark.parametrize(
    "options",
    [
        *({"ch_mode": mode} for mode in ("indep", "left_side", "right_side", "mid_side")),
        *({"frame_size": size} for size in ("16", "192", "250", "1152", "4097", "65535")),
        {"lpc_type": "fixed"},
        {"lpc_type": "none"},
        {"min_prediction_order": "32", "max_prediction_order": "32"},
        {"min_partition_order": "8", "max_partition_order": "8"},
    ],
    ids=str,
)
def test_flac_in_every_coding(without_ffmpeg, options):
    data = by_ffmpeg(varied(), "flac", "flac", encoder=options)
    assert gap(M.Decode()(data), libsndfile(data)) == 0
    assert_crops_match(data, libsndfile(data))


def test_flac_with_tags_or_no_stated_length(without_ffmpeg):
    data = encoded(sound(), format="FLAC")
    piped = data[:22] + bytes(4) + data[26:]
    for untidy in (b"ID3\3\0\0\0\0\1\0" + bytes(128) + data, data + b"TAG" + bytes(125), piped):
        assert gap(M.Decode()(untidy), libsndfile(data)) == 0


def checksum(data, polynomial, bits):
    value = 0
    for byte in data:
        value ^= byte << bits - 8
        for _ in range(8):
            value = (value << 1 ^ (polynomial if value >> bits - 1 else 0)) % (1 << bits)
    return value.to_bytes(bits // 8)


def test_flac_with_frames_of_several_sizes_and_plain_residuals(without_ffmpeg):
    """The format allows both, but the usual encoders write neither."""
    sizes, samples = [300, 16, 5000, 77], np.random.default_rng(0).integers(-200, 200, 5393)
    fields = 16000 << 44 | 15 << 36 | len(samples)
    data = b"fLaC\x80\0\0\x22" + (16).to_bytes(2) + (5000).to_bytes(2) + bytes(6) + fields.to_bytes(8) + bytes(16)
    for start, size in zip(np.cumsum([0, *sizes]).tolist(), sizes, strict=False):
        header = b"\xff\xf9\x75\x08" + chr(start).encode() + (size - 1).to_bytes(2)
        part = samples[start : start + size]
        # A fixed predictor of order 1, its first sample, and one partition whose residuals have 10 bits each.
        bits = f"00010010{part[0] % 2**16:016b}0000001111{10:05b}" + "".join(f"{x % 2**10:010b}" for x in np.diff(part))
        bits += "0" * (-len(bits) % 8)
        frame = header + checksum(header, 0x07, 8) + int(bits, 2).to_bytes(len(bits) // 8)
        data += frame + checksum(frame, 0x8005, 16)
    assert gap(M.Decode()(data), libsndfile(data)) == gap(M.Decode()(data), samples[None] / 2**15) == 0
    assert_crops_match(data, libsndfile(data))


def test_an_mp3_s_checksums_are_checked(monkeypatch):
    plain = by_ffmpeg(sound(channels=1), "mp3", "libmp3lame", encoder={"b": "64000", "reservoir": "0"}, write_xing="0")
    data = bytearray()
    for at, size in frames_of(plain):  # each becomes a frame of 80 kbit/s, which has room for the checksum
        header, rest = bytes([0xFF, 0xFA, 0x64, plain[at + 3]]), plain[at + 4 : at + size]
        data += (header + checksum(bytes(byte ^ 0xFF for byte in header[2:]) + rest[:17], 0x8005, 16) + rest).ljust(
            240, b"\0"
        )
    with monkeypatch.context() as without_ffmpeg:
        without_ffmpeg.delattr(decoding, "decode")
        assert gap(M.Decode()(data), read_by_ffmpeg(plain)) < 1e-5
    data[3 * 240 + 11] ^= 1
    with pytest.raises(fl.DataError, match="damaged"):
        M.Decode()(data)


@pytest.mark.parametrize("length", [1, 15, 4096, 4097])
def test_a_short_flac(without_ffmpeg, length):
    data = encoded(sound(length), format="FLAC")
    assert gap(M.Decode()(data), libsndfile(data)) == 0


@pytest.mark.parametrize("rate", [8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000])
@pytest.mark.parametrize(
    ("channels", "options"), [(1, {"b": "64000"}), (2, {"b": "32000"}), (2, {"b": "320000", "joint_stereo": "0"})]
)
def test_mp3_at_every_rate(without_ffmpeg, rate, channels, options):
    data = by_ffmpeg(varied(16_000, channels), "mp3", "libmp3lame", rate, encoder=options)
    whole = M.Decode()(data)
    assert gap(whole, read_by_ffmpeg(data)) < 1e-5
    assert M.Duration()(data) == whole.shape[1] / rate
    assert_crops_match(data, whole)


def test_mp3_of_varying_bit_rate(without_ffmpeg):
    data = encoded(varied(), 44100, "MP3")
    whole = M.Decode()(data)
    assert gap(whole, libsndfile(data)) < 1e-5
    assert_crops_match(data, whole)


def test_mp3s_that_were_joined_keep_all_their_sound():
    data = by_ffmpeg(sound(20_000), "mp3", "libmp3lame", write_xing="0", id3v2_version="0")
    assert gap(M.Decode()(data + data), read_by_ffmpeg(data + data)) < 1e-5


FILES = {
    "FLAC": lambda: encoded(sound(40_000), format="FLAC"),
    "MP3": lambda: encoded(sound(40_000), format="MP3"),
    "FFmpeg's MP3": lambda: by_ffmpeg(sound(40_000), "mp3", "libmp3lame"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_an_error_whatever_the_crop(name):
    data = FILES[name]()
    frames = frames_of(data)
    for end in (len(data) - 1, len(data) - 2, len(data) - 30, *(at + more for at, _ in frames[-3:] for more in (0, 3))):
        with pytest.raises(fl.DataError, match=r"truncated|damaged"):
            crop(data[:end], 100, 0)
        with pytest.raises(fl.DataError, match=r"truncated|damaged"):
            M.Duration()(data[:end])
    (at, size) = frames[5]
    with pytest.raises(fl.DataError, match=r"truncated|damaged"):
        crop(data[:at] + data[at + size :], 100, 0)


def test_a_flipped_bit_in_a_flac_is_an_error_that_names_its_file(tmp_path):
    data = bytearray(FILES["FLAC"]())
    for number in range(40):
        (tmp_path / f"{number:02}.flac").write_bytes(data)
    data[len(data) // 2] ^= 4
    (tmp_path / "37.flac").write_bytes(data)
    with pytest.raises(fl.DataError, match=r"37\.flac.*damaged"):
        list(fl.open(tmp_path).map(M.Decode()).batch(40).loader(workers=0))


SMALL = [encoded(varied(7000), format="FLAC"), encoded(varied(7000), 44100, "MP3"), encoded(varied(7000), 8000, "MP3")]


@settings(max_examples=150)
@given(st.sampled_from(range(len(SMALL))), st.integers(0, 2**32), st.integers(1, 8))
def test_changed_bytes_give_a_sound_or_a_data_error(which, seed, changes):
    data, rng = np.frombuffer(SMALL[which], np.uint8).copy(), np.random.default_rng(seed)
    data[rng.integers(100, len(data), changes)] = rng.integers(256, size=changes)
    try:
        samples = M.Decode()(data)
    except fl.DataError:
        return
    assert samples.shape[0] == 2
    assert which or gap(samples, libsndfile(SMALL[0])) == 0


def test_formats_rates_and_channels_mix_in_one_batch():
    kinds = [("FLAC", 16000, 1), ("MP3", 48000, 1), ("WAV", 8000, 2), ("OGG", 22050, 1), ("MP3", 32000, 2)] * 8
    files = [encoded(sound(3000 + 99 * at, count, at), rate, kind) for at, (kind, rate, count) in enumerate(kinds)]
    for ops in ([M.Decode()], [M.Decode(16000), M.Downmix()], [M.Decode(16000), M.Downmix(), M.CropOrPad(1500, 99)]):
        (batch,) = fl.from_arrays({"audio": files}).map(ops).batch(40).loader(workers=0)
        for found, data in zip(batch["audio"], files, strict=True):
            assert gap(found, call_ops(ops, data, None)) == 0


@pytest.mark.parametrize("also", ["the stream's rate", "a stray copy of its header"])
def test_a_flac_whose_last_frame_is_damaged_twice_over(also):
    sound_file = encoded(np.hstack([np.zeros((2, 4096)), sound(200)]), format="FLAC", subtype="PCM_16")
    data, (last, _) = bytearray(sound_file), frames_of(sound_file)[-1]
    data[last + 5] ^= 0x20
    if also == "the stream's rate":
        data[18] = 143
    else:
        data[last + 18 : last + 26] = sound_file[last : last + 8]
    with pytest.raises(fl.DataError, match="damaged"):
        M.Decode()(bytes(data))


def without_our_decoders(sound_file):
    opened = decoding.decode(memoryview(sound_file), False)
    opened.write(0, samples := np.empty(opened.shape, np.float32))
    return samples


@pytest.mark.parametrize("bits", [16, 32])
def test_a_flac_with_no_stated_length_never_reads_short(bits):
    options = {"bits_per_raw_sample": "32", "strict": "experimental"} if bits == 32 else {}
    whole = by_ffmpeg(sound(20_000), "flac", "flac", encoder=options) if options else FILES["FLAC"]()
    piped, starts = whole[:22] + bytes(4) + whole[26:], [start for start, _ in frames_of(whole)]
    for sound_file in (piped, piped + b"TAG" + bytes(125)):
        assert gap(without_our_decoders(sound_file), M.Decode()(whole)) == 0
    last = starts[-1]
    damaged = [piped[: last + size] for size in range(1, 20)]
    damaged += [piped[:last] + bytes(len(piped) - last), piped + piped]
    damaged += [piped[:start] + piped[stop:] for start, stop in pairwise(starts[1:])]
    for at in (start + byte for start in starts[1:] for byte in range(6)):
        damaged.append(piped[:at] + bytes([piped[at] ^ 4]) + piped[at + 1 :])
    for sound_file in damaged:
        with pytest.raises(fl.DataError, match="damaged"):
            M.Decode()(sound_file)


def test_a_long_flac_with_no_stated_length_is_whole_by_ffmpeg_too():
    whole = by_ffmpeg(sound(40_000), "flac", "flac", encoder={"frame_size": "16"})  # numbers of one to three bytes
    piped = whole[:22] + bytes(4) + whole[26:]
    assert gap(without_our_decoders(piped), libsndfile(whole)) == 0
