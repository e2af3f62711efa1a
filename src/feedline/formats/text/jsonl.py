"""JSON Lines: an object on each line."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from feedline.core.errors import DataError, UsageError, check_choice
from feedline.core.source import Source
from feedline.formats.common.suffixes import suffix_of
from feedline.formats.common.target import HEAD_BYTES, TRIED_IN_A_SET, Target
from feedline.formats.text import json_frames
from feedline.formats.text.files import files_to_read, text_start, with_suffixes

SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_TWO_LINES = re.compile(rb"\{[^\n]*\n(\s*\n)?\{")


def _has_lines(target: Target, path: Path, _: bytes = b"") -> bool:
    """Whether it starts with two objects on lines of their own, or with a line too long to see the end of."""
    start = text_start(target, path)
    is_long = len(start) > HEAD_BYTES // 2 and start.startswith(b"{") and b"\n" not in start.rstrip()
    return is_long or bool(_TWO_LINES.match(start))


def _matching(target: Target) -> list[Path]:
    # Many corpora call their JSON Lines ".json", but so is whatever else lies beside them.
    return with_suffixes(target, *SUFFIXES).files or with_suffixes(target, ".json").matching(
        partial(_has_lines, target)
    )


def _check_none_left_out(target: Target, paths: list[Path]) -> None:
    """A ".json" file whose lines start as those of the ".jsonl" files beside it do is more of the same records."""
    if target.is_folder and suffix_of(paths[0].name) in SUFFIXES:
        for path in with_suffixes(target, ".json").matching(partial(_has_lines, target)):
            first_key, other = (text_start(target, each).partition(b":")[0] for each in (paths[0], path))
            if first_key == other and target.split is None:
                raise UsageError(f"{target} has records in both {paths[0].name!r} and {path.name!r}: give a glob")


def detect(target: Target) -> bool:
    named = [] if target.is_folder else target.files[:TRIED_IN_A_SET]
    return bool(_matching(target)) or any(_has_lines(target, path) for path in named)


def open(
    target: Target,
    columns: Sequence[str] | None = None,
    nulls: Mapping[str, Any] | None = None,
    full_scan: bool = False,
    encoding: str = "utf-8",
    field: str | None = None,
    orient: str | None = None,
) -> Source:
    """The columns and their types come from a sample of each file's records, or with `full_scan` from all of them.

    With `field`, each file is one object, and the records are the array under that key. With `orient`, each
    is a data frame that pandas wrote with that `orient`.
    """
    from feedline.formats.text.json_records import open_json

    if orient is not None:
        check_choice("orient", orient, json_frames.ORIENTS)
        if field is not None:
            raise UsageError("field= names an array of records, and orient= reads a whole file: give only one of them")
        paths = files_to_read(target, with_suffixes(target, ".json").files)
        return open_json(target, paths, False, columns, nulls, True, encoding, orient=orient)
    if field is not None:  # an object on one long line is detected as JSON Lines
        paths = files_to_read(target, with_suffixes(target, ".json").files)
        return open_json(target, paths, True, columns, nulls, full_scan, encoding, field)
    paths = files_to_read(target, _matching(target))
    _check_none_left_out(target, paths)
    source = open_json(target, paths, False, columns, nulls, full_scan, encoding)
    for path, count in zip(paths, np.diff(source.file_bounds), strict=True):
        if count == 1 and target.is_detected and suffix_of(path.name) not in SUFFIXES:
            raise DataError(
                f'{path} holds one JSON object. If the records are an array in it, give its key, as in field="data". '
                'If it is one record, give format="jsonl". '
                f"{json_frames.ADVICE}. "
                "If it only lies beside the records, open those with a glob"
            )
    return source
