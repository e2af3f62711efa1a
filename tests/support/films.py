"""Writes small videos, and decodes them the plain way: every frame, in turn."""

import os
from contextlib import suppress
from fractions import Fraction
from itertools import count

import av
import numpy as np
from helpers import picture

X264 = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0:b-pyramid=normal:ref=3"
X265 = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0:log-level=none:pools=none:frame-threads=1"
UNEVEN = np.random.default_rng(0).integers(1, 9, 40).cumsum()
OPEN_GOP = {"x264-params": f"{X264}:open-gop=1"}
B_FRAMES = {"g": "12", "bf": "2"}
VIDEOS = {
    **{f"b-frames.{suffix}": {} for suffix in ("mp4", "mov", "mkv", "flv", "avi", "ts")},
    **{f"open-gop.{suffix}": {"options": OPEN_GOP} for suffix in ("mp4", "mkv", "avi", "ts")},
    **{f"uneven-and-late.{suffix}": {"ticks": UNEVEN + 250} for suffix in ("mp4", "mkv", "ts")},
    **{f"sound.{suffix}": {"has_sound": True} for suffix in ("mp4", "mkv", "ts")},
    "edit-list.mp4": {"ticks": range(-5, 35)},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "live.mkv": {"muxer": {"live": "1"}},
    "gradual-refresh.mp4": {"options": {"x264-params": "keyint=8:intra-refresh=1:bframes=0:ref=1"}, "size": (64, 160)},
    "interlaced.mp4": {"options": {"x264-params": f"{X264}:interlaced=1"}},
    "ten-bits.mp4": {"pix_fmt": "yuv422p10le"},
    "odd-size.mp4": {"pix_fmt": "yuv444p", "size": (33, 47)},
    "odd-size.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}, "size": (33, 47)},
    "full-range.mp4": {"color_range": 2},
    "bt709.mp4": {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 1},
    "negative-delays.mp4": {"muxer": {"movflags": "negative_cts_offsets"}},
    "no-edit-list.mp4": {"muxer": {"use_editlist": "0"}},
    "segment-index.mp4": {"muxer": {"movflags": "dash+frag_keyframe+global_sidx"}},
    "headers-in-band.mp4": {"options": {"x264-params": f"{X264}:repeat-headers=1"}},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": X265}},
    "hevc.ts": {"codec": "libx265", "options": {"x265-params": X265}},
    "hevc-layers.mkv": {"codec": "libx265", "options": {"x265-params": f"{X265}:temporal-layers=3"}},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "12"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}},
    "av1.mkv": {"codec": "libsvtav1", "options": {"g": "12", "preset": "11"}, "size": (64, 64)},
    "mpeg4.avi": {"codec": "mpeg4", "options": B_FRAMES},
    "gaps.avi": {"codec": "mpeg4", "options": B_FRAMES, "ticks": UNEVEN},
    "bt709.mkv": {"codec": "mpeg4", "options": B_FRAMES, "colorspace": 1, "color_range": 2},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": B_FRAMES},
    "mjpeg.avi": {"codec": "mjpeg", "options": {}, "pix_fmt": "yuvj420p"},
    "ffv1.mkv": {"codec": "ffv1", "options": {}},
    "raw.avi": {"codec": "rawvideo", "options": {}, "pix_fmt": "bgr24"},
}


def scenes(frames, size=(48, 64), seed=0):
    """A pan over a picture, so that every frame differs and leans on its neighbours."""
    wide = picture(size[0] + frames, size[1] + 2 * frames, seed)
    return [np.ascontiguousarray(wide[n : n + size[0], 2 * n : 2 * n + size[1]]) for n in range(frames)]


def write_video(
    path, frames=40, codec="libx264", options=None, *, size=(48, 64), seed=0, ticks=None, muxer=None, **settings
):
    """`ticks` are the frames' times, in 25ths of a second."""
    options = {"x264-params": X264} if options is None else options
    turn, has_sound = settings.pop("turn", None), settings.pop("has_sound", False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=muxer) as container:
        sound = container.add_stream("aac", rate=8000, layout="mono") if has_sound else None
        stream = container.add_stream(codec, rate=25, options=options)
        for name, value in ({"height": size[0], "width": size[1], "thread_count": 1} | settings).items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        if codec == "libsvtav1":
            open_unprivileged(stream.codec_context)
        for pixels, tick in zip(scenes(frames, size, seed), count() if ticks is None else ticks, strict=False):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = int(tick), Fraction(1, 25)
            container.mux(stream.encode(frame))
            if sound:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 320), np.float32), "fltp", "mono")
                silence.sample_rate, silence.pts = 8000, 320 * int(tick)
                container.mux(sound.encode(silence))
        container.mux(stream.encode())
    return path


def open_unprivileged(encoder):
    """As root, SVT-AV1 gives its threads and the caller real-time priority, which can freeze a machine of few cores."""
    user = os.geteuid()
    with suppress(OSError):
        os.seteuid(user or 65534)
    try:
        encoder.open()
    finally:
        os.seteuid(user)


def remux(source, path, first_packet=0, shift=0):
    """Cut without encoding, as `ffmpeg -ss ... -c copy` does. Frames shifted below 0 are hidden by an edit list."""
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in [packet for packet in old.demux(video=0) if packet.size][first_packet:]:
            ticks = round(shift / 25 / packet.time_base)
            packet.stream, packet.pts, packet.dts = stream, packet.pts + ticks, packet.dts + ticks
            new.mux(packet)
    return path


def all_frames(source):
    with av.open(str(source)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
