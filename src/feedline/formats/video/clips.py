"""Videos cut into clips, each of which is a record."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline.core import memory
from feedline.core.columns import Columns
from feedline.core.errors import DataError, RowError, UsageError, check_choice, check_count
from feedline.core.lazy import lazy
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.random import digest
from feedline.core.schema import Field, Schema
from feedline.core.source import Picks, Source
from feedline.core.traits import Trait
from feedline.formats.files.source import Files
from feedline.storage.remote.failures import MissingError, StoreError

CHANNELS = 3
ORIGINS = {"video_index": Field("int64"), "first_frame": Field("int64")}
#: For each frame's number, the arrays to write its pixels into.
Wanted = dict[int, list[Array]]


@dataclass(frozen=True)
class Cut:
    """`length` frames, `stride` apart, starting every `step` frames. `on_short` is as the user gave it."""

    length: int
    step: int
    stride: int
    on_short: str | None

    @property
    def spelling(self) -> str:
        """How it is written in fingerprints. Saved states depend on this text, so it must never change."""
        return f"Cut(length={self.length}, step={self.step}, stride={self.stride})"

    @staticmethod
    def of(sequence_length: int, step: int | None, stride: int, on_short: str | None = None) -> Cut:
        check_choice("on_short", on_short or "skip", ("repeat", "skip"))
        length, stride = check_count("sequence_length", sequence_length), check_count("stride", stride)
        step = length * stride if step is None else check_count("step", step)
        return Cut(length, step, stride, on_short)

    @property
    def span(self) -> int:
        """The frames from a clip's first to its last, including those that the stride skips."""
        return (self.length - 1) * self.stride + 1


class Videos(ABC):
    """Numbered videos, or ranges within them, whose frames can be decoded in any order."""

    #: One record for each video, with its path, its label and any other columns.
    files: Files
    #: Each video's first frame, and the one after its last.
    ranges: Array
    #: Each video's height and width.
    sizes: Array

    def indexed(self) -> Videos:
        """Itself, once `ranges` and `sizes` are known. Raises DataError if a video is damaged."""
        return self

    @abstractmethod
    def decode(self, video: int, wanted: Wanted) -> None:
        """Write each wanted frame's RGB pixels, or raise DataError."""

    @abstractmethod
    def fingerprint(self) -> str: ...


class Clips(Source):
    """The clips of `videos`, in order. `origins` adds the columns `video_index` and `first_frame`."""

    has_paths = True
    #: Whether opening reads the videos, and so finds what is wrong with them. Otherwise their first use does.
    reads_at_once = True

    def __init__(self, videos: Videos, cut: Cut, origins: bool) -> None:
        self._unread, self._files, self._cut, self._origins = videos, videos.files, cut, origins
        self.classes, self.path_column = videos.files.classes, videos.files.path_column
        if origins and (taken := ORIGINS.keys() & videos.files.annotation_schema.keys()):
            raise UsageError(f"origins=True adds a column {min(taken)!r}, but the list has one: rename it there")
        if self.reads_at_once:
            self.fingerprint()
        may_have_several = not self.reads_at_once or np.diff(self._bounds).max() > 1
        if may_have_several and (videos.files.length > 1 or cut.step < cut.span):
            self.traits = Trait.RELATED_CLIPS

    @lazy
    def _videos(self) -> Videos:
        return self._unread.indexed()

    @lazy
    def _frames(self) -> Array:
        frames: Array = self._videos.ranges[:, 1] - self._videos.ranges[:, 0]
        if self._cut.span > frames.max():
            longest = self._files.file(int(frames.argmax()))
            raise UsageError(
                f"a clip spans {self._cut.span} frames, but the longest video, {longest}, has {frames.max()}: "
                "lower sequence_length or stride"
            )
        return frames

    @lazy
    def _is_padded(self) -> Array:
        """Which videos give one clip that repeats their last frame. A damaged one that is skipped has no size."""
        is_short: Array = (self._frames < self._cut.span) & self._videos.sizes.all(axis=1)
        if self._cut.on_short is None and is_short.any():
            message = '%d videos, such as %s, are shorter than a clip and give none: pass on_short="repeat" or "skip"'
            logging.getLogger("feedline").warning(message, is_short.sum(), self._files.file(int(is_short.argmax())))
        return is_short & (self._cut.on_short == "repeat")

    @lazy
    def _bounds(self) -> Array:
        counts = (self._frames - self._cut.span) // min(self._cut.step, int(self._frames.max())) + 1
        return offsets_of(np.maximum(counts, self._is_padded))

    @lazy
    def _field(self) -> Field:
        sizes = np.unique(self._videos.sizes[np.diff(self._bounds) > 0], axis=0).tolist()
        return Field("uint8", (self._cut.length, *(sizes[0] if len(sizes) == 1 else (None, None)), CHANNELS))

    @property
    def names(self) -> tuple[str, ...]:
        return ("video", *self._files.annotation_schema, *(ORIGINS if self._origins else ()))

    @property
    def length(self) -> int:
        return int(self._bounds[-1])

    @property
    def file_bounds(self) -> Array:
        return self._bounds

    @property
    def schema(self) -> Schema:
        return {"video": self._field} | self._files.annotation_schema | (ORIGINS if self._origins else {})

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        videos, firsts = self._locate(picks.indices)
        rows: Columns = {"video_index": videos, "first_frame": firsts}
        rows |= self._files.read_annotations(videos, columns)
        if columns is None or "video" in columns:
            rows["video"] = self._decode(videos, firsts)
        return {name: rows[name] for name in (self.names if columns is None else columns)}

    def read_paths(self, picks: Picks) -> list[str]:
        return self._files.read_paths(Picks.of(self._locate(picks.indices)[0]))

    def describe(self, pick: Picks) -> str:
        (video,), (first,) = self._locate(pick.indices)
        frames = f"frames {first} to {min(first + self._cut.span - 1, self._last_frame(video))}"
        return f"{self._files.file(int(video))}, {frames} (record {pick.indices[0]})"

    def fingerprint(self) -> str:
        labels = b"" if self._files.labels is None else self._files.labels.tobytes()
        cut = self._cut.spelling + (", padded" if self._is_padded.any() else "")
        return digest(self._videos.fingerprint(), self._videos.ranges.tobytes(), labels, cut.encode())

    def _last_frame(self, video: int) -> int:
        """A range that lies between two frames has the one after it."""
        first, stop = self._videos.ranges[video].tolist()
        return int(max(first, stop - 1))

    def _locate(self, indices: Array) -> tuple[Array, Array]:
        videos = np.searchsorted(self._bounds, indices, "right") - 1
        return videos, self._videos.ranges[videos, 0] + (indices - self._bounds[videos]) * self._cut.step

    def _decode(self, videos: Array, firsts: Array) -> Array | Ragged:
        clips = self._allocate(videos)
        rows_of = defaultdict(list)
        for row, video in enumerate(videos.tolist()):
            rows_of[video].append(row)
        for video, rows in rows_of.items():
            try:
                self._fill(video, firsts[rows], [clips[row] for row in rows])  # shared frames are decoded once
            except DataError as failure:
                if isinstance(failure, StoreError) and not isinstance(failure, MissingError):
                    raise  # the store is failing, so this is no fault of one record
                for row in rows:  # find the clip that is damaged, since others may be whole
                    try:
                        self._fill(video, firsts[[row]], [clips[row]])
                    except DataError as error:
                        raise RowError(row, error) from None
        return clips

    def _fill(self, video: int, firsts: Array, clips: list[Array]) -> None:
        wanted: Wanted = defaultdict(list)
        last = self._last_frame(video)
        for first, clip in zip(firsts.tolist(), clips, strict=True):
            for place, pixels in enumerate(clip):
                wanted[min(first + place * self._cut.stride, last)].append(pixels)
        self._videos.decode(video, wanted)

    def _allocate(self, videos: Array) -> Array | Ragged:
        if not self._field.varying_axes:
            return memory.empty((len(videos), *filter(None, self._field.shape)), np.uint8)
        shapes = np.column_stack([np.full(len(videos), self._cut.length), self._videos.sizes[videos]])
        offsets = offsets_of(shapes.prod(axis=1))
        return Ragged(memory.empty((offsets[-1], CHANNELS), np.uint8), offsets, shapes)
