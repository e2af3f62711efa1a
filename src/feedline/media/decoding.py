"""An audio file's bytes to a Signal. Plain WAV is read in place, and the rest is FFmpeg's."""

import io
import struct

import numpy as np

from feedline.core.containers import RIFF_CHUNK, UNKNOWN_SIZES_FROM, av, open_stream
from feedline.core.errors import DataError
from feedline.core.ragged import Array
from feedline.media.signal import MAX_RATE, Signal, check_size

RIFF_HEADER_BYTES = 12
WAV_FORMAT = struct.Struct("<HHIIHH")
PCM, IEEE_FLOAT = 1, 3
#: By a WAV's encoding and bits.
PLAIN_TYPES = {(PCM, 8): "u1", (PCM, 16): "<i2", (PCM, 32): "<i4", (IEEE_FLOAT, 32): "<f4", (IEEE_FLOAT, 64): "<f8"}
#: An MP3's length is a guess unless its first frame has one of these, and then it may include two frames of padding.
MP3_COUNT_TAGS, MP3_PADDING = (b"Xing", b"Info"), 2 * 1152
MP3_FIRST_FRAME_BYTES = 1441
VORBIS_BLOCK = 4096


def decode(data: memoryview) -> Signal:
    signal = _plain_wav(data) or _decoded(data)
    if not 0 < (signal.rate or 0) <= MAX_RATE:
        raise DataError(f"its sample rate, {signal.rate}, is not from 1 to {MAX_RATE:,}")
    return signal


def _plain_wav(data: memoryview) -> Signal | None:
    if bytes(data[:4]) + bytes(data[8:RIFF_HEADER_BYTES]) != b"RIFFWAVE":
        return None
    at, form = RIFF_HEADER_BYTES, None
    while at + RIFF_CHUNK.size <= len(data):
        name, size = RIFF_CHUNK.unpack_from(data, at)
        at += RIFF_CHUNK.size
        body = data[at : at + size]
        if name == b"fmt " and len(body) >= WAV_FORMAT.size:
            form = WAV_FORMAT.unpack_from(body)
        elif name == b"data" and form and size:  # a size of 0 may be one that was never filled in
            if len(body) < size < UNKNOWN_SIZES_FROM:
                raise DataError(f"the file is truncated: it has {len(body):,} of {size:,} bytes of samples")
            encoding, channels, rate, _, block, bits = form
            if (encoding, bits) not in PLAIN_TYPES or not channels or block != channels * bits // 8:
                return None
            samples = np.frombuffer(body, PLAIN_TYPES[encoding, bits], len(body) // block * channels)
            return _signal(samples.reshape(-1, channels).T, rate)
        at += size + size % 2
    return None


def _decoded(data: memoryview) -> Signal:
    with open_stream(io.BytesIO(data), "audio") as stream:
        fifo, start, failure = av.AudioFifo(), 0, None
        channels = stream.layout.nb_channels
        for packet in stream.container.demux(stream):
            start = start or packet.pos or 0
            if failure and packet.size:
                raise failure
            try:
                frames = packet.decode()
            except av.InvalidDataError as error:
                if stream.container.format.name != "mp3":
                    raise
                failure, frames = error, []  # forgiven at the very end, where tags of many kinds stand
            for frame in frames:
                frame.pts = None
                try:
                    fifo.write(frame)
                except ValueError:
                    raise DataError("its rate or its channels change along the way") from None
                check_size(fifo.samples * channels)
        stated = round((stream.duration or 0) * stream.time_base * stream.rate)
        promised = _promised_samples(stream.container.format.name, stated, data[:start])
        # FFmpeg leaves the padding on a Vorbis stream of a single page.
        is_padded = (stream.container.format.name, stream.name) == (
            "ogg",
            "vorbis",
        ) and 0 < fifo.samples - stated < VORBIS_BLOCK
    if fifo.samples < promised:
        raise DataError(f"the file is truncated or damaged: it has {fifo.samples:,} of {promised:,} samples")
    if (whole := fifo.read(stated if is_padded else 0)) is None:
        raise DataError("the file has no samples")
    samples = whole.to_ndarray()
    return _signal(samples if whole.format.is_planar else samples.reshape(whole.samples, -1).T, whole.sample_rate)


def _promised_samples(container: str, stated: int, before: memoryview) -> int:
    """How many there must be at least, where the bytes `before` the first packet say so."""
    if container == "mp3":
        is_counted = any(tag in bytes(before[-MP3_FIRST_FRAME_BYTES:]) for tag in MP3_COUNT_TAGS)
        return stated - MP3_PADDING if is_counted else 0
    return stated if container == "flac" else 0


def _signal(samples: Array, rate: int) -> Signal:
    half_range = 2.0 ** (8 * samples.itemsize - 1)

    def compute(start: int, stop: int) -> Array:
        values = samples[:, start:stop].astype(np.float32, order="C")
        if samples.dtype.kind == "u":
            values -= half_range
        if samples.dtype.kind != "f":
            values *= 1 / half_range
        return values

    return Signal(samples.shape, compute, rate)
