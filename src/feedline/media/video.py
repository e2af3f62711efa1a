"""DecodeVideo, which takes one clip from each video's bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.core import memory
from feedline.core.columns import Blobs, Column
from feedline.core.errors import UsageError, check_choice, check_count, each_row
from feedline.core.image_layout import is_planar
from feedline.core.op import Allocate, Op, allocator
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.random import uniform
from feedline.media.contents import content_of

if TYPE_CHECKING:
    from feedline.core.video.in_memory import Clip

SAMPLINGS = ("uniform", "random", "center")
MAX_FRAMES = 1 << 16
CHANNELS = 3
HOW_TO_OPEN = "open videos with fl.open(path, decode=False), and with no sequence_length"


class DecodeVideo(Op):
    """Decode one clip from a video file's bytes, as (frames, H, W, 3) uint8 RGB.

    Image ops that follow it fuse with it, and draw once for the whole clip.

    Args:
        frames: The number of frames in the clip. A video that is too short repeats some.
        sampling: "uniform" spreads them from the video's first frame to its last. "random" takes consecutive frames
            from anywhere, and "center" from the middle.
        stride: For "random" and "center", the frames from one of the clip's frames to the next.
        orient: Whether to turn a phone's video upright.

    Example:
        >>> import av, io
        >>> with av.open(file := io.BytesIO(), "w", "mp4") as video:
        ...     stream = video.add_stream("mpeg4", width=64, height=48)
        ...     frames = [av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8), "rgb24") for _ in range(20)]
        ...     video.mux([packet for frame in [*frames, None] for packet in stream.encode(frame)])
        >>> M.DecodeVideo(4, "random", stride=2)(file.getvalue()).shape
        (4, 48, 64, 3)
    """

    default_column = "video"

    def __init__(self, frames: int, sampling: str = "uniform", stride: int = 1, *, orient: bool = True) -> None:
        check_choice("sampling", sampling, SAMPLINGS)
        self.frames, self.stride = check_count("frames", frames), check_count("stride", stride)
        self.sampling, self.orient, self.is_random = sampling, orient, sampling == "random"
        if self.frames > MAX_FRAMES:
            raise UsageError(f"frames is over the limit of {MAX_FRAMES:,}")
        if sampling == "uniform" and stride != 1:
            raise UsageError(
                'sampling="uniform" spreads the frames over the whole video, so it has no stride: '
                f'use DecodeVideo({frames}, "random", stride={stride}), or "center"'
            )

    def numbers(self, count: int, draw: float) -> list[int]:
        """The clip's frames, in a video that has `count`. `draw` is from 0 up to 1."""
        places = range(self.frames)
        if self.sampling == "uniform":
            return [place * (count - 1) // max(self.frames - 1, 1) for place in places]
        spare = max(count - 1 - (self.frames - 1) * self.stride, 0)
        first = int(draw * (spare + 1)) if self.is_random else spare // 2
        return [min(first + place * self.stride, count - 1) for place in places]

    def each_clip(self, column: Column, keys: Array, finish: Callable[[int, Clip], Any]) -> list[Any]:
        """Call `finish` with each row's number and clip. Only one clip's frames are in memory at a time."""
        from feedline.core.video.in_memory import decode_clip  # only now, since it loads PyAV

        files, draws = column.data if isinstance(column, Blobs) else column, uniform(keys, 1)[0].tolist()

        def run(row: int) -> Any:
            content = content_of(files[row], "video", self.name, HOW_TO_OPEN)
            return finish(row, decode_clip(content, partial(self.numbers, draw=draws[row]), self.orient))

        return each_row(len(files), run)

    def first_frames(self, column: Column) -> Column:
        """A clip of one frame from each video."""
        return DecodeVideo(1, orient=self.orient).apply(column, [np.zeros(len(column), np.uint64)], allocator(0))

    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        is_planar.set(False)
        # Videos may differ in size, so the column is ragged even where these ones agree.
        return Ragged.concatenate(self.each_clip(column, keys[0], _pixels))

    def fuse(self, following: Op) -> Op | None:
        from feedline.media.video_and_images import fused  # only now, so that audio ops load no image ops

        return fused(self, following)


def _pixels(_: int, clip: Clip) -> Ragged:
    pixels = memory.empty((len(clip.frames), *clip.size, CHANNELS), np.uint8)
    for place, frame in enumerate(pixels):
        frame[:] = clip.pixels(place)
    values = pixels.reshape(-1, CHANNELS)
    return Ragged(values, offsets_of([len(values)]), np.array([pixels.shape[:-1]]))
