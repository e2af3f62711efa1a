"""Decodes an audio file's bytes to a Sound: uncompressed WAV directly, and what `codecs` refuses by FFmpeg."""

import io
import re
import struct
from typing import Any

import numpy as np

from feedline.core.errors import DataError
from feedline.core.ffmpeg import RIFF_CHUNK, UNKNOWN_SIZES_FROM, av, decoding_errors, open_stream
from feedline.core.ragged import Array, offsets_of
from feedline.media.headers import without_ape_tag
from feedline.media.kernels import from_pcm16
from feedline.media.signal import MAX_RATE, Sound, check_size
from feedline.media.truncation import check_aac, check_flac, mp3_is_finished, ogg_is_finished

RIFF_HEADER_BYTES = 12
WAV_FORMAT = struct.Struct("<HHIIHH")
PCM, IEEE_FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
#: Where an extensible format has its true encoding, and the bytes that follow any of the standard ones.
SUBFORMAT_AT, SUBFORMAT_END = 24, bytes.fromhex("000000001000800000aa00389b71")
#: The NumPy type of a WAV's samples, by its encoding and its bits per sample.
PLAIN_TYPES = {(PCM, 8): "u1", (PCM, 16): "<i2", (PCM, 32): "<i4", (IEEE_FLOAT, 32): "<f4", (IEEE_FLOAT, 64): "<f8"}
PLAIN_TYPES[PCM, 24] = "V3"
#: An MP3's length is a guess unless its first frame has one of these, and then it may include two frames of padding.
MP3_COUNT_TAGS, MP3_PADDING = (b"Xing", b"Info"), 2 * 1152
MP3_FIRST_FRAME_BYTES = 1441
#: Such a tag that counts both frames and bytes. It starts at most MP3_MAX_HEADER_BYTES into its frame.
MP3_COUNTS = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f](....)(....)", re.DOTALL)
#: Apple's encoders give the padding at each end and then the true length, in hexadecimal, and write no edit list.
APPLE_LENGTH = re.compile(r" ?(?:[0-9A-F]{8} ){3}([0-9A-F]{16})")
#: An MP3 frame may keep its data in the frames before it, and its samples overlap with theirs.
MP3_RESERVOIR_BYTES, MP3_MAX_HEADER_BYTES, MP3_OVERLAPPING_FRAMES = 511, 38, 2
#: How many packets at the end may hold padding.
PADDED_PACKETS = 8
MAX_END_PADDING = 4096


def decode(data: memoryview, allow_unfinished: bool) -> Sound:
    sound = _plain_wav(data) or _decoded(without_ape_tag(data), allow_unfinished)
    if not 0 < sound.rate <= MAX_RATE:
        raise DataError(f"its sample rate, {sound.rate}, is not from 1 to {MAX_RATE:,}")
    return sound


def _plain_wav(data: memoryview) -> Sound | None:
    if bytes(data[:4]) + bytes(data[8:RIFF_HEADER_BYTES]) != b"RIFFWAVE":
        return None
    at, form = RIFF_HEADER_BYTES, None
    while at + RIFF_CHUNK.size <= len(data):
        name, size = RIFF_CHUNK.unpack_from(data, at)
        at += RIFF_CHUNK.size
        body = data[at : at + size]
        if name == b"fmt " and len(body) >= WAV_FORMAT.size:
            form = WAV_FORMAT.unpack_from(body)
            subformat = bytes(body[SUBFORMAT_AT : SUBFORMAT_AT + 16])
            # Samples with unused bits may be floats in disguise, which FFmpeg knows.
            if form[0] == EXTENSIBLE and subformat[2:] == SUBFORMAT_END and body[14:16] == body[18:20]:
                form = (int.from_bytes(subformat[:2], "little"), *form[1:])
        elif name == b"data" and form and size:  # a size of 0 may be one that was never filled in
            if len(body) < size < UNKNOWN_SIZES_FROM:
                raise DataError(f"the file is truncated: it has {len(body):,} of {size:,} bytes of samples")
            encoding, channels, rate, _, block, bits = form
            if (encoding, bits) not in PLAIN_TYPES or not channels or block != channels * bits // 8:
                return None
            samples = np.frombuffer(body, PLAIN_TYPES[encoding, bits], len(body) // block * channels)
            return _sound(samples.reshape(-1, channels).T, rate)
        at += size + size % 2
    return None


def _decoded(data: memoryview, allow_unfinished: bool) -> Sound:
    with open_stream(io.BytesIO(data), "audio") as stream:
        decoder, container = stream.codec_context, stream.container.format.name
        packets = [packet for packet in stream.container.demux(stream) if packet.size]
        if not packets:
            raise DataError("the file has no samples")
        rate = decoder.sample_rate
        samples_in_a_tick = float(stream.time_base * rate)
        stated = round((stream.duration or 0) * samples_in_a_tick)
        if container == "ogg":
            _check_finished(ogg_is_finished(bytes(data)) or allow_unfinished)
        if container == "aac":
            check_aac(data)
        if container == "mp3":
            first_frame = bytes(data[: packets[0].pos][-MP3_FIRST_FRAME_BYTES:])
            declared = stated - MP3_PADDING if any(tag in first_frame for tag in MP3_COUNT_TAGS) else 0
            is_finished = mp3_is_finished(bytes(packets[-1]), rate)
            packets, size = _without_tag(decoder, packets), len(data) - packets[0].pos + len(first_frame)
            if counts := MP3_COUNTS.search(first_frame):  # encoders differ in what they count, so both must fall short
                size += MP3_MAX_HEADER_BYTES - counts.start()
                is_finished &= len(packets) >= int.from_bytes(counts[1]) or size >= int.from_bytes(counts[2])
            sound = _mp3(decoder, packets, samples_in_a_tick, declared)
            _check_finished(is_finished or allow_unfinished)
            return sound
        samples, rate = _samples_in(decoder, [*packets, None])
        if container in ("flac", "nistsphere"):  # their ticks are samples, even if the header's rate is wrong
            _check_length(samples.shape[1], stream.duration or 0)
        if container == "flac" and sum(packet.size for packet in packets) > len(data) - packets[0].pos:
            raise DataError("the file is damaged: its frames overlap")  # FFmpeg has given one of them twice
        if container == "flac" and not stream.duration:
            check_flac(data, packets, samples.shape[1])
        # FFmpeg may leave the encoder's padding on a Vorbis stream of a single page, and on lossy sound in MP4.
        may_be_padded = (container, decoder.name) == ("ogg", "vorbis")
        if "mov" in container and not decoder.codec.lossless and packets[-1].duration:
            # An edit list's length may be rounded up to the millisecond.
            ticks = packets[-1].pts + packets[-1].duration - (stream.start_time or 0)
            may_be_padded, stated = True, min(stated, round(ticks * samples_in_a_tick))
            if apple := APPLE_LENGTH.match(stream.container.metadata.get("iTunSMPB", "")):
                stated = int(apple[1], 16) or stated
    is_padded = may_be_padded and stated > 0 and 0 < samples.shape[1] - stated < MAX_END_PADDING
    return _sound(samples[:, :stated] if is_padded else samples, rate)


def _check_finished(is_finished: bool) -> None:
    if not is_finished:
        raise DataError(
            "the file is truncated, or its writer never finished it: Decode(allow_unfinished=True) takes what is there"
        )


def _without_tag(decoder: Any, packets: list[Any]) -> list[Any]:
    """Drop the last packet if it is a tag: FFmpeg gives the tags at the end of an MP3 as one more packet."""
    decoder.flags2 |= av.codec.context.Flags2.skip_manual  # so that every packet gives all its samples
    try:
        return packets if decoder.decode(packets[-1]) else packets[:-1]
    except av.InvalidDataError:
        return packets[:-1]


def _check_length(length: int, declared: int) -> None:
    if length < max(declared, 1):
        raise DataError(f"the file is truncated or damaged: it has {length:,} of {declared:,} samples")


def _mp3(decoder: Any, packets: list[Any], samples_in_a_tick: float, declared: int) -> Sound:
    """A Sound that decodes only the packets that are asked for, and those before them that they depend on."""
    paddings = [_padding_of(packet) for packet in packets[:1] + packets[1:][-PADDED_PACKETS:]]
    durations = np.rint(np.array([packet.duration or 0 for packet in packets]) * samples_in_a_tick)
    starts = offsets_of(durations) - sum(before for before, _ in paddings)
    length = max(int(starts[-1]) - sum(after for _, after in paddings), 0)
    _check_length(length, declared)
    form = decoder.layout.nb_channels, decoder.sample_rate

    def write(start: int, out: Array) -> None:
        first, last = int(starts.searchsorted(start, "right")) - 1, int(starts.searchsorted(start + out.shape[1]))
        first, borrowed = max(first - MP3_OVERLAPPING_FRAMES, 0), 0
        while first and borrowed < MP3_RESERVOIR_BYTES:
            first -= 1
            borrowed += max(packets[first].size - MP3_MAX_HEADER_BYTES, 0)
        decoder.flush_buffers()
        samples, rate = _samples_in(decoder, packets[first:last])
        if (len(samples), rate) != form or samples.shape[1] != starts[last] - starts[first]:
            raise DataError("the file is damaged, or its rate or its channels change along the way")
        _sound(samples, rate).write(start - starts[first], out)

    return Sound((form[0], length), write, form[1])


def _padding_of(packet: Any) -> tuple[int, int]:
    """The samples that the encoder added before and after the sound."""
    has_any = packet.has_sidedata("skip_samples")
    return struct.unpack_from("<II", packet.get_sidedata("skip_samples")) if has_any else (0, 0)


def _samples_in(decoder: Any, packets: list[Any]) -> tuple[Array, int]:
    """Decode packets to (channels, samples) in the decoder's own type. Also returns the sample rate."""
    fifo, count, channels = av.AudioFifo(), 0, decoder.layout.nb_channels
    with decoding_errors():
        for packet in packets:
            for frame in decoder.decode(packet):
                frame.pts, count = None, count + frame.samples
                check_size(count * channels)
                try:
                    fifo.write(frame)
                except ValueError:
                    raise DataError("its rate or its channels change along the way") from None
    if (whole := fifo.read()) is None:
        raise DataError("the file has no samples")
    samples = whole.to_ndarray()
    return samples if whole.format.is_planar else samples.reshape(whole.samples, -1).T, whole.sample_rate


def _sound(samples: Array, rate: int) -> Sound:
    def write(start: int, out: Array) -> None:
        stored = samples[:, start : start + out.shape[1]]
        if stored.dtype == np.int16 and stored.T.flags.c_contiguous:  # as most WAV files have it
            frames = np.frombuffer(stored.T.data.toreadonly(), np.uint8)
            for channel, values in enumerate(out):
                from_pcm16(frames, len(out), channel, values)
            return
        if stored.dtype.kind == "V":  # NumPy has no integers of three bytes, so they become the top of four
            widened = np.zeros(stored.shape, [("low", "u1"), ("high", stored.dtype)])
            widened["high"] = stored
            stored = widened.view("<i4")
        out[...], half_range = stored, 2.0 ** (8 * stored.itemsize - 1)
        if stored.dtype.kind == "u":
            out -= half_range
        if stored.dtype.kind != "f":
            out *= 1 / half_range

    return Sound(samples.shape, write, rate)
