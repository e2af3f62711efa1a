"""The tables of speech corpora: LibriSpeech's transcripts, Common Voice's clips and durations, and manifests."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from feedline.core.arrays import Arrays
from feedline.core.columns import Column
from feedline.core.errors import DataError, RowError
from feedline.core.ragged import Array
from feedline.core.schema import Field, Schema
from feedline.formats.common.listing import VirtualPath, listing
from feedline.formats.common.splits import SPLITS, split_words
from feedline.formats.common.target import Target
from feedline.formats.files.folders import Others, names_in, open_folder
from feedline.formats.files.kinds import AUDIO, Kind, stem_of
from feedline.formats.files.list_parser import is_common_voice
from feedline.formats.files.lists import is_manifest
from feedline.formats.files.loose_files import each_file, read_file, read_text
from feedline.formats.files.source import Files
from feedline.formats.files.table_list import AUDIO_FILEPATH

TRANSCRIPTS = ".trans.txt"
CLIPS, CLIP_DURATIONS = "clips", "clip_durations.tsv"
MAX_TABLES = 32
_UTTERANCE = re.compile(r"(?:.*/)?(([0-9]{1,18})-([0-9]{1,18}))-[0-9]+\.\w+")
#: Below a subset lie a speaker's folder and a chapter's.
_DEPTH_IN_A_SUBSET = 2


def librispeech_subset(target: Target) -> Target | None:
    """The subset, such as "dev-clean", that the target is, holds or lies in. None if it is not laid out that way."""
    first = next(names_in(AUDIO, target.path), "") if target.is_folder else ""
    if not (match := _UTTERANCE.fullmatch(first)):
        return None
    if not (target.path / os.path.dirname(first) / f"{match[1]}{TRANSCRIPTS}").is_file():
        return None
    for _ in range(first.count("/") - _DEPTH_IN_A_SUBSET):
        names = [name for name in listing(target.path)[1] if any(names_in(AUDIO, target.path / name))]
        fitting = _of_split(names, names, target.split)
        if len(fitting or names) != 1:
            raise target.choice_of(fitting or names)
        target = replace(target, path=target.path / (fitting or names)[0], split=None if fitting else target.split)
    return target


def open_librispeech(target: Target, labels: bool, classes: Sequence[str] | None, encoding: str) -> Files:
    """With `labels`, the subfolders are classes, which in a subset are its speakers."""
    files = open_folder(AUDIO, target, labels, classes, others=(others := Others()))
    tables = [target.path / name for name in others.texts if name.endswith(TRANSCRIPTS)]
    try:
        texts = each_file(target.path, lambda path: read_text(path, encoding), tables)
    except RowError as failure:  # a table is no record, and the error names it
        raise failure.error from None
    lines = ([*line.split(None, 1), ""] for text in texts for line in text.split("\n") if line.strip())
    transcripts = {cells[0]: cells[1].strip() for cells in lines}
    matches = [_UTTERANCE.fullmatch(files.name(index)) for index in range(files.length)]
    ids = [stem_of(os.path.basename(match[0])) if match else "" for match in matches]
    if missing := [index for index, own in enumerate(ids) if own not in transcripts]:
        raise DataError(
            f"{files.file(missing[0])} has no line in a {TRANSCRIPTS} file. {len(missing)} of {files.length} files "
            "lack one: restore those, or pass metadata=False to open the files alone"
        )
    numbers = np.array([(int(match[2]), int(match[3])) for match in matches if match], np.int64)
    columns: dict[str, Column] = {"text": [transcripts[own] for own in ids], "id": ids}
    files.annotate(Arrays(columns | {"speaker_id": numbers[:, 0].copy(), "chapter_id": numbers[:, 1].copy()}))
    files.annotate(_Durations(files.folder, files.file_names, Kind("duration", ())))
    return files


def table_in(target: Target) -> Target | None:
    """A Common Voice folder's table, or the manifest that `split=` names."""
    if not target.is_folder:
        return None
    files, folders = target.listing
    names = [name for name in files if name.endswith((".tsv", ".json", ".jsonl"))][:MAX_TABLES]
    tables = {name: replace(target, path=target.path / name, split=None) for name in names}
    if CLIPS in folders and (own := [name for name in names if _is_common_voice(tables[name])]):
        names = own
    elif target.split is None or not (names := [name for name in names if is_manifest(tables[name])]):
        return None
    stems = list(map(stem_of, names))
    if len(fitting := names if target.split is None else _of_split(names, stems, target.split)) != 1:
        raise target.choice_of(sorted(map(stem_of, fitting or names), key=lambda stem: "train" not in stem))
    return tables[fitting[0]]


def find_clips(files: Files) -> None:
    """A Common Voice table's paths start from the folder "clips" beside it, unless someone has rewritten them."""
    if files.length and (files.folder / CLIPS / files.name(0)).is_file() and not files.file(0).is_file():
        files.folder /= CLIPS


def add_clip_durations(files: Files, table: Target) -> None:
    """Common Voice keeps them in a table of their own, in milliseconds. A clip that it lacks gets NaN."""
    path = table.path.parent / CLIP_DURATIONS
    if "duration" in files.schema or files.folder.name != CLIPS or not path.is_file():
        return
    import pyarrow as pa
    from pyarrow import compute, csv

    types = {"clip": pa.large_binary(), "duration[ms]": pa.float64()}
    try:
        parsing = csv.ParseOptions(delimiter="\t", quote_char=False)
        converting = csv.ConvertOptions(column_types=types, include_columns=list(types))
        clips, durations = csv.read_csv(pa.py_buffer(read_file(path)), None, parsing, converting).columns
    except pa.ArrowException as error:
        raise DataError(f"{path} should have the columns 'clip' and 'duration[ms]': {error}") from None
    buffers = [None, pa.py_buffer(files.file_names.offsets), pa.py_buffer(files.file_names.values)]
    rows = compute.index_in(pa.Array.from_buffers(pa.large_binary(), files.length, buffers), clips.combine_chunks())
    files.annotate(Arrays({"duration": durations.take(rows).to_numpy() / 1000}))


def cut_to_segments(files: Files) -> None:
    """Where a list gives each sound an `offset` and a `duration`, in seconds, that part of its file is the record."""
    names = files.annotation_schema
    has_offsets, is_nemo = "offset" in names, files.path_column == AUDIO_FILEPATH
    if not ((has_offsets or "duration" in names) if is_nemo else (has_offsets and "duration" in names)):
        return
    columns: dict[str, Array] = {name: files.pop_numbers(name) for name in ("offset", "duration") if name in names}
    if has_offsets:
        columns["offset"][np.isnan(columns["offset"])] = 0
    files.annotate(Arrays(columns))
    files.segments = np.column_stack(
        [columns.get(name, np.full(files.length, np.nan)) for name in ("offset", "duration")]
    )


def _is_common_voice(table: Target) -> bool:
    return is_common_voice(table.head(table.path).decode("utf-8-sig", errors="replace").partition("\n")[0])


def _of_split(names: list[str], stems: list[str], split: str | None) -> list[str]:
    """The name whose stem is `split`, or else those with a word that means it."""
    wanted = SPLITS.get((split or "").lower())
    alike = [name for name, stem in zip(names, stems, strict=True) if wanted in map(SPLITS.get, split_words(stem))]
    return [name for name, stem in zip(names, stems, strict=True) if stem == split] or alike


class _Durations(Files):
    """Each sound's length in seconds, from its header."""

    @property
    def schema(self) -> Schema:
        return {"duration": Field("float64")}

    def contents(self, indices: Array) -> Column:
        from feedline.media import headers, segments

        def duration_of(path: Path) -> float:
            head = read_file(path) if isinstance(path, VirtualPath) else read_file(path, headers.FLAC_HEAD_BYTES)
            return headers.stated_duration(head) or segments.duration_of(read_file(path))

        return np.array(each_file(self.folder, duration_of, map(self.file, indices.tolist())), np.float64)
