"""A JSON file that is one array of objects, or an object that holds one."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from feedline.core.source import Source
from feedline.formats.common.target import Target
from feedline.formats.text import jsonl
from feedline.formats.text.files import files_to_read, text_start, with_suffixes

_ARRAY_OF_OBJECTS = re.compile(rb"\[\s*\{")


def _matching(target: Target) -> list[Path]:
    named = with_suffixes(target, ".json")
    return named.matching(lambda path, _: bool(_ARRAY_OF_OBJECTS.match(text_start(target, path))))


def detect(target: Target) -> bool:
    # Any other ".json" that the user names counts too, so that `open` can say what is wrong with it.
    is_named = not target.is_folder and bool(with_suffixes(target, ".json").files)
    return bool(_matching(target)) or (is_named and not target.entries and not jsonl.detect(target))


def open(
    target: Target,
    columns: Sequence[str] | None = None,
    nulls: Mapping[str, Any] | None = None,
    full_scan: bool = False,
    encoding: str = "utf-8",
    field: str | None = None,
    orient: str | None = None,
) -> Source:
    """The options are those of JSON Lines."""
    if field is not None or orient is not None:
        return jsonl.open(target, columns, nulls, full_scan, encoding, field, orient)
    from feedline.formats.text.json_records import open_json

    return open_json(target, files_to_read(target, _matching(target)), True, columns, nulls, full_scan, encoding)
