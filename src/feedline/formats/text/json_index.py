"""Indexes a JSON file, and notes the kinds of value under each key in a sample of its records.

Parsing a whole corpus before the first batch would take far longer than indexing it, hence the sample. It depends only
on the file.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from feedline.core.errors import DataError
from feedline.core.ragged import Array, offsets_of
from feedline.core.random import derive
from feedline.formats.common.records import bytes_of
from feedline.formats.text import json_frames, json_scan
from feedline.formats.text.files import expand_to_utf8
from feedline.formats.text.json_members import find_array
from feedline.formats.text.json_parsing import ABSENT, any_object, parse_one, value_at
from feedline.formats.text.kinds import NULL, kinds_of
from feedline.formats.text.records import LINE_NUMBER, POSITION, scan_records
from feedline.storage.cache.indexes import Building, Index

#: A file's sample has about this many bytes, and never fewer records than this. A smaller file is parsed whole.
SAMPLED_BYTES, SAMPLED_RECORDS = 1 << 20, 256
PARSED_BYTES_AT_ONCE = 1 << 20
MAX_COLUMNS = 16_384


def are_whole(indexes: Sequence[Index]) -> bool:
    return all(index.facts["is_whole"] for index in indexes)


def kinds_in(indexes: Sequence[Index], fact: str | None = None) -> dict[str, int]:
    """The kinds of each of the "keys" or the "fields", or of both, over all the files."""
    merged: dict[str, int] = {}
    for name in [fact] if fact else ["keys", "fields"]:
        merged |= _merged([index.facts[name] for index in indexes if index.facts["sound"]])
    return merged


def _merged(parts: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """A key that some part lacks is null there."""
    merged = dict.fromkeys((name for part in parts for name in part), 0)
    for part in parts:
        for name in merged:
            merged[name] |= part.get(name, NULL)
    return merged


def index_json(
    is_array: bool,
    field: str | None,
    orient: str | None,
    encoding: str,
    dotted: Sequence[str],
    is_whole: bool,
    building: Building,
) -> Index:
    expand_to_utf8(
        building, encoding, partial(json_frames.frame_as_lines, building.original, orient) if orient else None
    )
    data, state = bytes_of(building), np.array([0, 1, json_scan.OPENING])
    if field is not None:
        state[POSITION], stop, state[LINE_NUMBER] = find_array(building.original, data, field)
        data = data[:stop]
    if is_array:
        index = scan_records(building, partial(json_scan.find_items, data, state))
        _check_array_ended(building, data, state)
    else:
        index = scan_records(building, partial(json_scan.find_lines, data, data.ctypes.data, state))
    starts, sizes, lines = (index.arrays[name] for name in ("starts", "sizes", "lines"))
    chosen = np.arange(len(starts)) if is_whole else _sample(len(starts), len(data))
    keys: list[dict[str, int]] = []
    fields: list[dict[str, int]] = []
    failures: dict[int, str] = {}
    for records in _sound_records(data, starts[chosen], sizes[chosen], failures):
        named = (((name, value_at(record, name, ABSENT)) for name in dotted) for record in records)
        keys = [_merged([*keys, _kinds_by_name(map(dict.items, records), len(records))])]
        fields = [_merged([*fields, _kinds_by_name(named if dotted else (), len(records))])]
        if len(keys[0]) > MAX_COLUMNS:
            raise DataError(f"{building.original}: its records have more than {MAX_COLUMNS:,} different keys")
    index.facts = {"keys": _merged(keys), "fields": _merged(fields), "sound": bool(keys)}
    index.facts["is_whole"] = len(chosen) == len(starts)
    for start, cause in failures.items():
        index.facts["failure"] = f"line {lines[starts.searchsorted(start)]}: {cause}"
    return index


def _kinds_by_name(records: Iterable[Iterable[tuple[str, Any]]], count: int) -> dict[str, int]:
    """Of `count` records, given as pairs of a name and a value. A name that some record lacks is null there."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for name, value in chain.from_iterable(records):
        if value is not ABSENT:
            columns[name].append(value)
    return {name: kinds_of(values) | NULL * (len(values) < count) for name, values in columns.items()}


def _check_array_ended(building: Building, data: Array, state: Array) -> None:
    at, expected = state[POSITION], state[json_scan.EXPECTED]
    if expected == json_scan.OPENING:
        cause = (
            f"it starts with {bytes(data[at : at + 24])!r}, but must be one array of objects in UTF-8. "
            'If it has an object on each line, give format="jsonl". '
            f'If an object holds the array, give its key, as in field="data". {json_frames.ADVICE}'
        )
    elif at < len(data):
        cause = f"the array is truncated, or is not valid JSON, from {bytes(data[at : at + 24])!r} on"
    elif expected != json_scan.NOTHING:
        cause = "the array never ends: the file is truncated"
    else:
        return
    raise DataError(f"{building.original}, line {state[LINE_NUMBER]}: {cause}")


def _sample(count: int, size: int) -> Array:
    """The first record, the last, and one from each of some equal parts, out of step with any pattern in the data."""
    parts = max(SAMPLED_RECORDS, count * SAMPLED_BYTES // max(size, 1))
    if parts >= count:
        return np.arange(count)
    bounds = np.arange(parts + 1) * count // parts
    jitter = (derive(0, np.arange(parts)) >> 1).astype(np.int64) % np.diff(bounds)
    return np.unique(np.concatenate([[0, count - 1], bounds[:-1] + jitter]))


def _sound_records(
    data: Array, starts: Array, sizes: Array, failures: dict[int, str]
) -> Iterator[list[dict[str, Any]]]:
    """Lists of parsed records, none of them empty. Bad records are left out, and are reported when they are read.

    `failures` gets the start of the first bad one, and what is wrong with it.
    """
    cuts = np.flatnonzero(np.diff(offsets_of(sizes)[:-1] // PARSED_BYTES_AT_ONCE)) + 1
    view = data.data
    for first, last in pairwise([0, *cuts.tolist(), len(starts)]):
        records = []
        for start, size in zip(starts[first:last].tolist(), sizes[first:last].tolist(), strict=True):
            try:
                records.append(parse_one(any_object, view[start : start + size]))
            except DataError as error:
                if not failures:
                    failures[start] = str(error)
        if records:
            yield records
