"""The six formats of folders and lists, of images, sounds and videos, as the registry loads them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import numpy as np

from feedline.core.errors import DataError, UsageError, check_columns
from feedline.core.source import Source
from feedline.formats.common.listing import listing
from feedline.formats.common.target import PathLike, Target
from feedline.formats.files import speech
from feedline.formats.files.advice import advice_for
from feedline.formats.files.archives import ArchivePath
from feedline.formats.files.captions import add_captions
from feedline.formats.files.folders import Others, names_in, open_folder
from feedline.formats.files.kinds import AUDIO, IMAGE, UTF_8, VIDEO, Kind
from feedline.formats.files.labels import LABEL, Labelling
from feedline.formats.files.layouts import NotClassesError, check_are_classes
from feedline.formats.files.list_parser import checked_names
from feedline.formats.files.lists import Listed, ListOptions, is_list_of, open_list_file, open_python_list
from feedline.formats.files.metadata import metadata_of, open_with_metadata
from feedline.formats.video.clips import Clips, Cut
from feedline.formats.video.opening import open_videos


@dataclass(frozen=True)
class Folder:
    """A folder of files: flat, with a subfolder for each class, or with a metadata file."""

    kind: Kind

    def detect(self, target: Target) -> bool:
        return target.is_folder and any(names_in(self.kind, target.path))

    def listed(
        self,
        target: Target,
        labels: bool | None = None,
        classes: Sequence[str] | None = None,
        label: str | Sequence[str] | None = None,
        metadata: bool = True,
        captions: bool | None = None,
        encoding: str = UTF_8,
        nulls: Mapping[str, Any] | None = None,
        label_separator: str | bool | None = None,
    ) -> Listed:
        kind, has_labels = self.kind, True if labels is None else labels
        if isinstance(has_labels, bool) and metadata:
            labelling = _labelling(has_labels, label, classes, label_separator)
            if table := metadata_of(kind, target):
                listed = open_with_metadata(kind, target, table, ListOptions(labelling, encoding, None, nulls))
                return _finished(kind, listed, label)
            if kind is AUDIO and (table := speech.table_in(target)):
                options = {"encoding": encoding, "nulls": nulls, "label_separator": label_separator}
                return List(kind).listed(table, None, labels, classes, label, **options)  # type: ignore[arg-type]
        if label is not None or nulls is not None:
            raise UsageError(f"label= and nulls= need a metadata file with a column 'file_name' in {target}")
        if kind is AUDIO and metadata and (subset := speech.librispeech_subset(target)):
            return Listed(speech.open_librispeech(subset, bool(labels or classes), classes, encoding))
        if kind is IMAGE and metadata and has_labels is True and (tiny := _tiny_imagenet(target, classes, encoding)):
            return tiny
        try:
            if target.split is not None and target.is_folder and (folders := target.listing[1]):
                check_are_classes(target.path, folders, partial(names_in, kind))  # which says where the splits are
            files = open_folder(kind, target, has_labels, classes, others=(others := Others()))
        except NotClassesError as refusal:
            raise UsageError(f"{refusal}. {advice_for(kind, target, refusal)}") from None
        if captions is not False:
            add_captions(kind, files, others.texts, bool(captions), encoding)
        return Listed(files)


@dataclass(frozen=True)
class List:
    """Files named in a text file, a Python list or a glob. A lone file is a list of one."""

    kind: Kind

    def detect(self, target: Target) -> bool:
        return is_list_of(self.kind, target)

    def listed(
        self,
        target: Target,
        root: PathLike | None = None,
        labels: Sequence[Any] | bool | None = None,
        classes: Sequence[str] | None = None,
        label: str | Sequence[str] | None = None,
        names: Sequence[str] | None = None,
        encoding: str = UTF_8,
        nulls: Mapping[str, Any] | None = None,
        label_separator: str | bool | None = None,
        suffix: str | None = None,
        quoting: bool | None = None,
        path_column: str | None = None,
    ) -> Listed:
        target.check_no_split()
        labelling = _labelling(labels is not False, label, classes, label_separator)
        given = None if isinstance(labels, bool) else labels
        if target.entries or self.kind.names(target.path.name):
            own: dict[str, object] = {"label": label, "names": names, "nulls": nulls, "suffix": suffix}
            own |= {"label_separator": label_separator, "quoting": quoting, "path_column": path_column}
            if unfit := [name for name, value in own.items() if value is not None]:
                raise UsageError(f"{unfit[0]}= is for the columns of a list that is a file")
            return open_python_list(self.kind, target.entries or [target.path], root, given, labelling)
        if given is not None:
            raise UsageError("labels=[...] is for a Python list of paths. To name a file's column, use label=")
        takes_ids = root is not None or suffix is not None
        options = ListOptions(labelling, encoding, checked_names(names), nulls, quoting, takes_ids, suffix, path_column)
        listed = open_list_file(self.kind, target, root, options)
        if self.kind is AUDIO:
            if root is None:
                speech.find_clips(listed.files)
            speech.add_clip_durations(listed.files, target)
        return _finished(self.kind, listed, label)


def _labelling(
    is_wanted: bool, label: str | Sequence[str] | None, classes: Sequence[str] | None, separator: str | bool | None
) -> Labelling:
    """Several columns of labels are read as any others are, and then joined by `_finished`."""
    if isinstance(label, list | tuple) and label and is_wanted:
        return Labelling(False)
    return Labelling(is_wanted, label, classes, separator)  # type: ignore[arg-type]


def _finished(kind: Kind, listed: Listed, label: str | Sequence[str] | None) -> Listed:
    files = listed.files
    if isinstance(label, list | tuple):
        check_columns(label, files.annotation_schema)
        labels = np.column_stack([files.pop_numbers(name) for name in label]).astype(np.float32)
        if np.isnan(labels).any():
            row, at = np.argwhere(np.isnan(labels))[0]
            raise DataError(f"{files.file(row)} has no {label[at]!r}: fill it in, or give nulls={{{label[at]!r}: 0}}")
        if LABEL in files.annotation_schema:
            raise UsageError(f"there is already a column {LABEL!r}: name it in label= too")
        files.labels, files.classes = labels, list(label)
    if kind is AUDIO:
        speech.cut_to_segments(files)
    return listed


def _tiny_imagenet(target: Target, classes: Sequence[str] | None, encoding: str) -> Listed | None:
    """Its validation images lie in one folder, with a list of their classes, which are the training split's folders."""
    table, images, train = target.path / "val_annotations.txt", target.path / "images", target.path.parent / "train"
    if not (target.is_folder and table.is_file() and images.is_dir()):
        return None
    if classes is None and train.is_dir():
        classes = listing(train)[1]
    return List(IMAGE).listed(target.within(table), images, None, classes, None, ["image", LABEL], encoding)


class _Reader:
    """A format that finds its files as `layout` does, and makes a source of them with `finish`.

    `fl.open` checks options against the signature of `open`, which is made of those of both.
    """

    def __init__(self, layout: Folder | List, finish: Callable[..., Source]) -> None:
        found = inspect.signature(layout.listed).parameters
        own = list(inspect.signature(finish).parameters.values())[2:]

        def open(target: Target, **options: Any) -> Source:
            finding = {name: options.pop(name) for name in found if name in options}
            return finish(target, partial(layout.listed, target, **finding), **options)

        open.__signature__ = inspect.Signature([*found.values(), *own])  # type: ignore[attr-defined]
        self.detect, self.open = layout.detect, open


def _files(target: Target, listed: partial[Listed]) -> Source:
    return listed().files


def _images_or_frames(
    target: Target,
    listed: partial[Listed],
    sequence_length: int | None = None,
    step: int | None = None,
    stride: int = 1,
    origins: bool = False,
    on_short: str | None = None,
) -> Source:
    """With a `sequence_length` the images are frames, each folder of them is a video, and the records are clips."""
    if sequence_length is None:
        if (step, stride, origins, on_short) != (None, 1, False, None):
            raise UsageError("step, stride and origins are for clips from folders of frames: give sequence_length too")
        return listed().files
    from feedline.formats.video.frame_folders import FrameFolders  # only now, since it loads the image decoder

    options = listed.keywords
    if unfit := sorted(options.keys() - {"labels", "classes"}):
        raise UsageError(f"folders of frames have no metadata file, so {unfit[0]}= does not apply")
    cut = Cut.of(sequence_length, step, stride, on_short)
    return Clips(FrameFolders(target, options.get("labels", True), options.get("classes")), cut, origins)


@wraps(open_videos)
def _videos(target: Target, listed: partial[Listed], **options: Any) -> Source:
    """Clips are read through a table of each file's packets, which a member of an archive cannot have."""
    if not isinstance(target.path, ArchivePath):
        return open_videos(target, listed, **options)
    if options.keys() - {"decode"} or (found := listed()).ranges is not None:
        raise UsageError("videos in an archive open as bytes, for DecodeVideo: to cut them into clips, unpack it")
    return found.files


image_folder, image_list = _Reader(Folder(IMAGE), _images_or_frames), _Reader(List(IMAGE), _files)
audio_folder, audio_list = _Reader(Folder(AUDIO), _files), _Reader(List(AUDIO), _files)
video_folder, video_list = _Reader(Folder(VIDEO), _videos), _Reader(List(VIDEO), _videos)
