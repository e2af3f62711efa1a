"""The index holds only where each sample lies. Its headers are walked again on reading, to find its fields."""

import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from feedline.core.columns import Blobs, Column, Columns
from feedline.core.errors import DataError, each, each_row
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.schema import BYTES, TEXT, Field, Schema, stored_field
from feedline.core.source import Picks
from feedline.formats import npy, tar
from feedline.formats.records import PARSE_ERRORS, RecordFiles, packed_columns, spans_index
from feedline.formats.webdataset import COLUMNS_NOTE, KEY
from feedline.storage.indexes import Building, Index

MAX_FIELDS = 4096
_KEY_AND_FIELD = re.compile(r"((?:.*/|)[^./]+)\.([^/]*)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__($|/)")
_WHOLE_NUMBER = re.compile(rb"\s*-?[0-9]{1,18}\s*")


def _key_and_field(name: str) -> tuple[str, str] | None:
    match = _KEY_AND_FIELD.fullmatch(name)
    return (match[1], match[2].lower()) if match and not _METADATA.match(name) else None


def _is_class(field: str) -> bool:
    return field.rpartition(".")[2] == "cls"


def index_samples(building: Building) -> Index:
    starts: list[int] = []
    ends: list[int] = []
    notes = dict[str, str]()
    counts = Counter[str]()
    not_numbers = set()
    key = None
    own = set[str]()
    for member, data in tar.walk(building, notes):
        if (named := _key_and_field(member.name)) is None:
            continue
        if named[0] != key:
            key, own = named[0], set()
            starts.append(member.header)
            ends.append(0)
        if (field := named[1]) in own or (field not in counts and len(counts) == MAX_FIELDS):
            cause = f"sample {key!r} has {field!r} twice" if field in own else f"there are over {MAX_FIELDS} fields"
            raise building.damage(member.header, cause)
        own.add(field)
        counts[field], ends[-1] = counts[field] + 1, member.end
        if _is_class(field) and not _WHOLE_NUMBER.fullmatch(data[member.start : member.start + member.size]):
            not_numbers.add(field)
    facts = {"counts": counts, "not_numbers": sorted(not_numbers), "columns": notes.get(COLUMNS_NOTE)}
    return spans_index(building, starts, np.subtract(ends, starts), **facts)


class Samples(RecordFiles):
    """Unless `convert` wrote the files, a class is a number, and other fields are bytes, empty where absent."""

    def __init__(self, paths: Sequence[Path], indexes: Sequence[Index]) -> None:
        super().__init__(paths, indexes)
        notes = {index.facts["columns"] for index in indexes}
        self._fields: dict[str, str] = {}  # by column
        if len(notes) == 1 and (note := notes.pop()):
            self._schema = self._noted_schema(paths[0], note)
            return
        counts = sum((Counter(index.facts["counts"]) for index in indexes), Counter[str]())
        not_numbers = {field for index in indexes for field in index.facts["not_numbers"]}
        self._schema = {KEY: TEXT}
        for field in sorted(counts):
            is_number = _is_class(field) and field not in not_numbers
            self._fields[field] = field
            self._schema[field] = Field("int64") if is_number else BYTES

    def _noted_schema(self, path: Path, note: str) -> Schema:
        try:
            columns = json.loads(note)
            self._fields = {name: str(field) for name, (field, _, _) in columns.items() if name != KEY}
            return {name: stored_field(dtype, shape) for name, (_, dtype, shape) in columns.items()}
        except (*PARSE_ERRORS, AttributeError, RecursionError) as error:
            raise DataError(f"{path}, offset 0: its list of columns is damaged: {error}") from None

    @property
    def schema(self) -> Schema:
        return self._schema

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        starts = self.arrays["starts"][picks.indices]
        stops = starts + self.arrays["sizes"][picks.indices]
        with self.files.reading(files := self.locate(picks.indices)):
            mapped = self.files.mappings(files, starts, stops)
            found = each(self._members, map(mapped.get, files.tolist()), starts.tolist(), stops.tolist())
            return {name: self._column(name, files, found) for name in (self._schema if columns is None else columns)}

    def _members(self, file: Any, start: int, stop: int) -> tuple[str, dict[str, tar.Member]]:
        try:
            members = list(tar.members(memoryview(file), start, stop))
        except tar.TarError as error:
            raise DataError(str(error)) from None
        named = [(name, member) for member in members if (name := _key_and_field(member.name))]
        return named[0][0][0] if named else "", {field: member for (_, field), member in named}

    def _column(self, name: str, files: Array, found: list[tuple[str, dict[str, tar.Member]]]) -> Column:
        if name not in self._fields:
            return [key for key, _ in found]
        field = self._fields[name]

        def span_of(row: int) -> tuple[int, int]:
            key, members = found[row]
            if field not in members and self._schema[name] != BYTES:
                raise DataError(f"sample {key!r} has no {field!r}: select the other columns")
            return members[field][2:] if field in members else (0, 0)

        starts, sizes = np.array(each_row(len(found), span_of), np.int64).reshape(-1, 2).T.copy()
        offsets = offsets_of(sizes)
        blobs = Blobs(Ragged(self.files.gather(files, starts, offsets), offsets))
        if self._schema[name] == BYTES:
            return blobs
        contents = list(blobs)
        samples = each_row(len(contents), lambda row: {name: _decode(field, contents[row])})
        return packed_columns(samples, [name], self._schema)[name]


def _decode(field: str, content: bytes) -> Any:
    try:
        if field.endswith("npy"):
            return npy.load(io.BytesIO(content))
        return int(content) if _is_class(field) else content.decode()
    except ValueError as error:
        raise DataError(f"its {field!r} is damaged: {error}") from None
