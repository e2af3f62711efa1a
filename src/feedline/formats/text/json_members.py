"""Finds the array of records in a JSON file that is one object, such as SQuAD's."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from feedline.core.errors import DataError, UsageError
from feedline.core.ragged import Array
from feedline.formats.text import json_scan
from feedline.formats.text.records import LINE, LINE_NUMBER, POSITION, RECORDS_AT_ONCE, SIZE, START

_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_CLOSING = re.compile(rb"\}\s*")
_KEY_OF_ARRAY = re.compile(rb'("(?:[^"\\]|\\.)*")\s*:\s*(?=\[)')


def find_array(path: Path, data: Array, field: str) -> tuple[int, int, int]:
    """Where the array under the key `field` starts and stops, and the line that it starts on."""
    arrays = list(_arrays(path, data))
    found = [place for key, place in arrays if key == field]
    if not found:
        keys = [key for key, _ in arrays]
        raise UsageError(f"{path} has no array under field={field!r}. The keys with arrays are {keys!r:.200}")
    if len(found) > 1:
        raise DataError(f"{path} has the key {field!r} {len(found)} times: give each array a key of its own")
    return found[0]


def _arrays(path: Path, data: Array) -> Iterator[tuple[str, tuple[int, int, int]]]:
    """An object's members are separated as an array's items are, so the same kernel finds them."""
    view = data.data
    if not (opening := _OPENING.match(view)):
        raise UsageError(f"{path} is not one JSON object, so it has no fields: leave out field=")
    state = np.array([opening.end(), 1 + opening[0].count(b"\n"), json_scan.FIRST_ITEM])
    table = np.zeros((4, RECORDS_AT_ONCE), np.int64)
    while count := json_scan.find_items(data, state, table):
        for start, size, line in table[[START, SIZE, LINE], :count].T.tolist():
            if key := _KEY_OF_ARRAY.match(view, start, start + size):
                try:
                    name = json.loads(key[1])
                except ValueError as error:
                    raise DataError(f"{path}, line {line}: the key is not valid JSON in UTF-8: {error}") from None
                yield name, (key.end(), start + size, line + key[0].count(b"\n"))
    if not _CLOSING.fullmatch(view, state[POSITION]):
        raise DataError(
            f"{path}, line {state[LINE_NUMBER]}: field= needs a file that is one JSON object, "
            "but this is truncated, is not valid JSON, or has more after the object"
        )
