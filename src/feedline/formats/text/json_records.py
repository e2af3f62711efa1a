"""Reads JSON records as columns. Their types come from a sample, so every chunk is checked against them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core import from_arrow
from feedline.core.columns import Column, Columns, fresh
from feedline.core.errors import DataError, RowError, UsageError, check_columns, each
from feedline.core.ragged import Ragged
from feedline.core.random import digest
from feedline.core.schema import OBJECT, TEXT, Field, Schema
from feedline.core.source import Picks
from feedline.formats.common.target import Target
from feedline.formats.text.files import checked_encoding
from feedline.formats.text.json_arrow import ArrowParser
from feedline.formats.text.json_index import are_whole, index_json, kinds_in
from feedline.formats.text.json_parsing import BAD_JSON, any_object, dots_in, parse_one, parser, value_at
from feedline.formats.text.kinds import arrow_type, checked_nulls, has_nulls, kinds_of, typed_column, with_stand_in
from feedline.formats.text.records import TextRecords, with_partitions
from feedline.storage.cache.indexes import Index, IndexCache

_FULL_SCAN = "The columns and their types came from a sample of the records: add full_scan=True to fl.open"


def open_json(
    target: Target,
    paths: Sequence[Path],
    is_array: bool,
    columns: Sequence[str] | None,
    nulls: Mapping[str, Any] | None,
    full_scan: bool,
    encoding: str,
    field: str | None = None,
    orient: str | None = None,
) -> TextRecords:
    if not isinstance(field, str | None):
        raise UsageError(f'field must be the key of the array of records, such as "data", not {field!r}')
    records = partial(_records, target.cache, paths, is_array, full_scan, checked_encoding(encoding), field, orient)
    return with_partitions(target, paths, columns, nulls, records)


def _records(
    cache: IndexCache,
    paths: Sequence[Path],
    is_array: bool,
    full_scan: bool,
    encoding: str,
    field: str | None,
    orient: str | None,
    columns: Sequence[str] | None,
    nulls: Mapping[str, Any] | None,
) -> "JsonRecords":
    nulls = checked_nulls(nulls)
    # Keys within objects are often data, and countless. So only those that the user names are looked at.
    dotted = sorted({name for name in (*(columns or ()), *nulls) if isinstance(name, str) and "." in name})

    def indexes_from(is_whole: bool) -> list[Index]:
        kind = f"json {'array' if is_array else 'lines'} {encoding}{' whole' * is_whole}"
        kind += f" {digest(*dotted)}" if dotted else ""
        kind += "" if field is None else f" field {digest(field)}"
        kind += "" if orient is None else f" orient {orient}"
        return cache.get(kind, paths, partial(index_json, is_array, field, orient, encoding, dotted, is_whole))

    indexes = indexes_from(bool(full_scan))
    named = [*(columns or ()), *nulls]
    if named and not are_whole(indexes) and not set(kinds_in(indexes)).issuperset(named):
        indexes = indexes_from(True)  # the name may be of a key that few records have
    return JsonRecords(paths, indexes, columns, nulls, orient or field)


@dataclass(frozen=True)
class _JsonColumn:
    name: str
    #: The keys of a record that it may be found under.
    keys: tuple[str, ...]
    kinds: int
    field: Field
    #: None where no Arrow type holds its values.
    typed: from_arrow.ArrowColumn | None
    stand_in: Any

    @staticmethod
    def of(name: str, kinds: int, nulls: Mapping[str, Any], may_be_field: bool) -> "_JsonColumn":
        keys = (name, *(name[:cut] for cut in dots_in(name))) if may_be_field else (name,)
        if (kind := arrow_type(kinds := with_stand_in(kinds, nulls.get(name)))) is None:
            return _JsonColumn(name, keys, kinds, OBJECT, None, nulls.get(name))
        typed = typed_column(name, kind, nulls)
        if typed.type != kind:  # it has only nulls, and takes the type of its stand-in
            kinds |= kinds_of([typed.stand_in.as_py()]) if typed.field(False).dtype not in ("bytes", "object") else 0
        field = typed.field(has_nulls(kinds) and name not in nulls)
        # Objects may be anything outside the sample, so they declare no Arrow type.
        return _JsonColumn(name, keys, kinds, OBJECT if field == OBJECT else field, typed, None)

    def values(self, of_key: Callable[[str], list[Any]]) -> list[Any]:
        values = of_key(self.name)
        for key in self.keys[1:]:
            rest = self.name[len(key) + 1 :]
            values = [
                value_at(outer, rest) if own is None else own for own, outer in zip(values, of_key(key), strict=True)
            ]
        return values

    def column(self, values: list[Any]) -> Column:
        if self.typed is None or (self.field == OBJECT and self.typed.stand_in is None):
            return values if self.stand_in is None else [fresh(self.stand_in) if v is None else v for v in values]
        if not self._holds(kinds := kinds_of(values)):
            row = next(row for row, value in enumerate(values) if not self._holds(kinds_of([value])))
            value = "null or missing" if values[row] is None else f"{values[row]!r:.80}"
            stand_in = f", or give a stand-in with nulls={{{self.name!r}: ...}}" * has_nulls(kinds_of([values[row]]))
            # A UsageError, since `on_error="replace"` must not drop a sound record.
            raise RowError(row, UsageError(f"{self.name!r} is {value} here, not {self.field}. {_FULL_SCAN}{stand_in}"))
        if self.field.is_numeric and not self.field.shape and not has_nulls(kinds):
            return np.array(values, self.field.dtype)  # Arrow would take a third of a second to import pandas
        if self.field.is_numeric or has_nulls(kinds):
            return from_arrow.to_column(self.typed.filled(pa.array(values, self.typed.type)), self.field)
        return values

    def from_array(self, array: Any, may_stay: bool) -> Any:
        """The column for a parsed Arrow array, which `may_stay` one if it has objects or text. None if it won't do."""
        has_stand_in = self.stand_in is not None or (self.typed is not None and self.typed.stand_in is not None)
        if array is None or ((self.field != OBJECT or has_stand_in) and from_arrow.has_nulls(array)):
            return None
        if self.field in (OBJECT, TEXT) and may_stay:
            return array
        return None if self.field == OBJECT else from_arrow.to_column(array, self.field)

    def _holds(self, kinds: int) -> bool:
        assert self.typed is not None
        if has_nulls(kinds) and self.typed.stand_in is None:
            return False
        return bool(arrow_type(kinds | self.kinds) in (self.typed.type, pa.null()))


class JsonRecords(TextRecords):
    def __init__(
        self,
        paths: Sequence[Path],
        indexes: Sequence[Index],
        columns: Sequence[str] | None,
        nulls: Mapping[str, Any],
        part: str | None,
    ) -> None:
        super().__init__(paths, indexes)
        self._part = part
        keys, kinds = kinds_in(indexes, "keys"), kinds_in(indexes)
        if not keys:
            failures = (
                f"{p}, {i.facts['failure']}" for p, i in zip(paths, indexes, strict=True) if "failure" in i.facts
            )
            raise DataError(next(failures, f"{paths[0]} holds no records with any keys"))
        check_columns([*(columns or ()), *nulls], kinds)
        names = list(keys if columns is None else columns)
        for name in set(nulls).difference(names, keys):
            raise UsageError(f"nulls names the field {name!r}: select it too, as with columns=[{name!r}]")
        named = {*(columns or ()), *nulls}  # only the user's dots lead into objects, and not those of a file's keys
        self._columns = {name: _JsonColumn.of(name, kinds[name], nulls, name in named) for name in names}
        self._schema = {name: column.field for name, column in self._columns.items()}
        has_bad_records = any("failure" in index.facts for index in indexes)
        #: If so, a key outside the sample, or one that only a bad record has, would be lost, and is an error.
        self._wants_every_key = columns is None and (has_bad_records or not are_whole(indexes))
        # Python's parser is as good for text, and spares the first start the compiling of ours.
        has_lists = any(field.is_numeric and field.shape for field in self._schema.values())
        self._arrow_parser = ArrowParser({key: arrow_type(own) for key, own in keys.items()}) if has_lists else None
        self._gives_arrays = False

    def fingerprint(self) -> str:
        # One file may hold several arrays of the same length, or be read as a frame either way round.
        return super().fingerprint() if self._part is None else digest(super().fingerprint(), self._part)

    def for_shards(self, stored: Schema) -> "JsonRecords":
        """The same records for `convert` to store unchanged as `stored`. Objects and text may be Arrow arrays."""
        source = copy.copy(self)
        if stored == self.schema and all(len(column.keys) == 1 for column in self._columns.values()):
            kinds = {
                name: stored[name].arrow_type if column.field == OBJECT or not column.typed else column.typed.type
                for name, column in self._columns.items()
            }
            source._arrow_parser, source._gives_arrays = ArrowParser(kinds), True
        return source

    def parse(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        lines = self.lines(picks.indices)
        chosen = [self._columns[name] for name in (self._columns if columns is None else columns)]
        arrays = self._arrow_parser.parse(lines) if self._arrow_parser else {}
        found = {column.name: column.from_array(arrays.get(column.name), self._gives_arrays) for column in chosen}
        rest = [column for column in chosen if found[column.name] is None]
        if rest or not (arrays and self._arrow_parser and self._arrow_parser.checks_all):
            found |= self._through_python(lines, rest, self._wants_every_key and len(rest) == len(self._columns))
        return found

    def _through_python(self, lines: Ragged, chosen: list[_JsonColumn], is_strict: bool) -> Columns:
        keys = tuple(dict.fromkeys(key for column in chosen for key in column.keys))
        decoder, values_of = parser(keys, is_strict)
        try:
            records = decoder.decode_lines(lines.values.data)
        except BAD_JSON:
            records = []
        if len(records) != len(lines) or (is_strict and decoder is any_object):
            records = self._parse_each(lines, decoder, is_strict)
        return {column.name: column.column(column.values(partial(values_of, records))) for column in chosen}

    def _parse_each(self, lines: Ragged, decoder: Any, is_strict: bool) -> list[Any]:
        """The slow way, which finds the row that is at fault."""
        view = lines.values.data
        texts = [view[start:stop] for start, stop in pairwise(lines.offsets.tolist())]
        for row, record in enumerate(each(partial(parse_one, any_object), texts) if is_strict else ()):
            for key in record.keys() - self._columns.keys():
                advice = f"{_FULL_SCAN}, or name those that you want with columns=[...]"
                raise RowError(row, UsageError(f"it has the key {key!r}, which is not a column. {advice}"))
        return each(partial(parse_one, decoder), texts)
