"""Decides which format a path is in, and which of its files and subfolders that format should open."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import NamedTuple

from feedline.core.errors import DataError, UsageError, quoted
from feedline.formats.common.listing import VirtualPath, listing
from feedline.formats.common.nested_outputs import converted_folders, is_marked
from feedline.formats.common.splits import is_named_for, pattern_of
from feedline.formats.common.target import SIDECARS, Target, path_in
from feedline.formats.files.archived_folders import folder_in, is_archive, wrapped_by
from feedline.formats.files.archives import ArchivePath
from feedline.formats.files.folders import names_in
from feedline.formats.files.illustrations import has_only_illustrations
from feedline.formats.files.kinds import AUDIO, KINDS, VIDEO
from feedline.formats.files.layouts import split_folders
from feedline.formats.files.lists import is_manifest
from feedline.formats.registry import Format, Priority, broken_plugins, format_named, registered
from feedline.formats.shards import is_plainly_ours
from feedline.formats.shards.manifest import MANIFEST
from feedline.formats.shards.staging import check_placed, published_in
from feedline.storage.remote.client import StoreError

#: The formats that can read their files from a zip or a tar.
IN_ARCHIVES = (*(f"{kind.column}_{form}" for kind in KINDS for form in ("folder", "list")), "yolo", "mnist")
FOLDERS = tuple(f"{kind.column}_folder" for kind in KINDS)


class _Attempt(NamedTuple):
    """If one of `formats` detects `tested`, it opens `opened`."""

    tested: Target
    formats: list[Format]
    opened: Target


def choose_format(whole: Target, name: str | None) -> tuple[str, Target]:
    """The format's name and what it should open. `name` is the user's `format=`."""
    format, target = _chosen(_unwrapped(whole, name), name)
    while format in FOLDERS and (inner := _inner_folder(target)):
        format, target = _chosen(inner, name)
    if isinstance(target.path, ArchivePath) and format not in IN_ARCHIVES:
        raise UsageError(f"{target} is read as {format!r}, which cannot be done within an archive: unpack it")
    return format, target


def _inner_folder(target: Target) -> Target | None:
    """The subfolder to open in its place: the one with its split, or one that it was unpacked into under its name."""
    if not target.is_folder:
        return None
    files, folders = target.listing
    # Such as "seg_train". A lone "train_station" among classes is not a split.
    if (split := target.split) and len(named := [n for n in split_folders(folders) if is_named_for(split, n)]) == 1:
        own = target.path / named[0]
        if not (tables := [name for name in files if is_named_for(split, name) and name.endswith(SIDECARS)]):
            return replace(target, path=own, split=None, is_split=True)
        if table := next((name for name in tables if name.endswith(".csv")), None):
            raise UsageError(
                f"{target} has both {table!r} and {own.name!r}. For the table with its files: "
                f"fl.open({str(target.path / table)!r}, root={str(own)!r}). For just the files, open that folder"
            )
    is_doubled = folders == [target.path.name]
    if not (is_doubled or split) or not (inner := wrapped_by(target.path)):
        return None
    if not isinstance(inner, VirtualPath) and inner.is_symlink():  # it may lead in a circle
        return None
    return replace(target, path=inner) if (is_doubled and pattern_of(inner.name)) or listing(inner)[1] else None


def _unwrapped(whole: Target, name: str | None) -> Target:
    """The folder that an archive stands for, unless some format reads the archive itself."""
    if name not in (None, *IN_ARCHIVES) or not is_archive(whole):
        return whole
    readers = [format for format in registered().values() if format.name != "webdataset"]
    if name is None and _Detector(skips_failures=True).best_fits(readers, whole):
        return whole
    return folder_in(whole, is_certain=name is not None) or whole


def _chosen(whole: Target, name: str | None) -> tuple[str, Target]:
    named = None if name is None else format_named(name)
    if whole.entries:
        check_placed(whole)
    if name is None and whole.path.name == MANIFEST and not whole.is_folder and is_manifest(whole):
        return "audio_list", replace(whole, is_detected=True)  # NeMo's usual name for it is that of our shards' too
    whole = _published(whole)
    if name in (None, "feedline") and is_plainly_ours(whole):
        return "feedline", whole
    part = _published(whole.in_split_folder())
    if name in (None, "feedline") and part is not whole and is_plainly_ours(part):
        return "feedline", part
    detector = _Detector(skips_failures=named is None)
    is_archived = isinstance(whole.path, ArchivePath)
    # COCO is looked for too, or its images would open without their annotations.
    names = [name] if name else [*IN_ARCHIVES, "coco"] if is_archived else registered()
    for attempt in _attempts(whole, part, list(map(format_named, names))):
        fitting = detector.best_fits(attempt.formats, attempt.tested)
        if fitting == ["image_list"] and name is None:  # a list that also names videos or sounds is ambiguous
            fitting += detector.best_fits([format_named("video_list"), format_named("audio_list")], attempt.tested)
        if len(fitting) > 1:
            raise UsageError(f"{attempt.opened} fits the formats {quoted(fitting)}: choose one with format=")
        if fitting:
            return fitting[0], replace(attempt.opened, is_detected=name is None)
    if name is not None:
        return name, part
    if is_archived:
        raise DataError(f"{part} holds nothing that can be read within an archive: unpack it, and open that")
    if part.entries and os.path.isdir(first := str(path_in(part.entries[0]))):
        raise UsageError(f"a list or a glob names files, but {first} is a folder: open each, and use fl.concat")
    start = " holds"
    if not part.is_folder and part.files:
        start = f", offset 0: its first bytes, {part.head(part.files[0])[:12]!r}, are in"
    failures = {**broken_plugins(), **detector.failures}
    untried = "".join(f". The format {name!r} could not be tried: {error!r}" for name, error in failures.items())
    raise DataError(
        f"{part}{start} no format that Feedline opens. If the files' names do not show theirs, give it, as in "
        f"format='csv' (--from csv). The formats are {quoted(registered())}{untried}"
    )


def _published(target: Target) -> Target:
    path = published_in(target.path) if target.is_folder else target.path
    return target if path == target.path else replace(target, path=path)


def _attempts(whole: Target, part: Target, candidates: Sequence[Format]) -> Iterator[_Attempt]:
    """In order of precedence. `part` is the subfolder that `split=` chose, or else `whole` itself."""
    owners = [format for format in candidates if format.priority >= Priority.WHOLE_FOLDER]
    records = [format for format in candidates if Priority.RECORDS <= format.priority < Priority.WHOLE_FOLDER]
    media = [format for format in candidates if Priority.MEDIA <= format.priority < Priority.RECORDS]
    generic = [format for format in candidates if format.priority < Priority.MEDIA]
    yield _Attempt(whole, owners, whole)
    yield _Attempt(part, [] if part is whole else owners, part)
    pictures = [format for format in records if format.name == "image_folder"]
    if not (pictures and len(records) > 1 and part.is_folder and has_only_illustrations(part.path)):
        pictures = []
    records = [format for format in records if format not in pictures]
    yield _Attempt(part, records, part)
    if not part.is_folder or not (records or generic):
        yield _Attempt(part, media + generic, part)
        return
    # Subfolders are searched only now, since listing them would be slow under a folder of images.
    deep = replace(part, is_deep=True)
    unmarked = deep.without(set(filter(is_marked, {path.parent for path in deep.files})))
    foreign = [format for format in records if format.name != "feedline"]
    # A subfolder that looks like an output of `convert` must not hide the data that it was converted from.
    yield _Attempt(unmarked.without(converted_folders(deep.files)), foreign, unmarked)
    # A single sound or video is taken for a sample that came with the records, and not for a dataset.
    if not any(next(islice(names_in(kind, part.path), 1, None), None) for kind in (VIDEO, AUDIO)):
        yield _Attempt(unmarked, foreign, unmarked)
    yield _Attempt(part, media, part)
    yield _Attempt(part, generic, part)
    yield _Attempt(unmarked, generic, unmarked)
    yield _Attempt(part, pictures, part)
    yield _Attempt(deep, records, deep)


class _Detector:
    """Calls the formats' `detect`. An outside format that raises is left out, so that the others still open."""

    def __init__(self, skips_failures: bool) -> None:
        self._skips_failures = skips_failures
        self.failures: dict[str, Exception] = {}

    def best_fits(self, formats: Sequence[Format], target: Target) -> list[str]:
        """The names of the formats that fit, of the highest priority at which any does."""
        ranked = sorted(formats, key=lambda format: -format.priority)
        for _, equals in groupby(ranked, lambda format: format.priority):
            if fitting := [format.name for format in equals if self._fits(format, target)]:
                return fitting
        return []

    def _fits(self, format: Format, target: Target) -> bool:
        if format.name in self.failures:
            return False
        try:
            reader = format.load_reader()
            return hasattr(reader, "detect") and bool(reader.detect(target))
        except Exception as error:
            if format.is_built_in or not self._skips_failures or isinstance(error, StoreError):
                raise
            self.failures[format.name] = error
            warnings.warn(f"the format {format.name!r} is left out, since its detection raised {error!r}", stacklevel=2)
            return False
