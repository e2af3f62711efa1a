"""What the text formats share: an index of each record's bytes and line, and the reading of those bytes."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from feedline.core.columns import Column, Columns, take
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.schema import Schema
from feedline.core.source import Picks
from feedline.formats.common.partitions import partition_columns
from feedline.formats.common.records import RecordFiles, spans_index
from feedline.formats.common.target import Target
from feedline.storage.cache.indexes import Building, Index

#: The rows of the table that a scanning kernel fills, which has a column for each record.
START, SIZE, LINE, FAULT = range(4)
#: The parts of the state that a kernel carries from one call to the next.
POSITION, LINE_NUMBER = range(2)
NEWLINE, RETURN, SPACE, TAB, QUOTE = b'\n\r \t"'
RECORDS_AT_ONCE = 1 << 16
#: Opens some files, given `columns` and `nulls`.
Opener: TypeAlias = Callable[[Sequence[str] | None, Mapping[str, Any] | None], "TextRecords"]


def scan_records(building: Building, scan: Callable[[Array], int], has_faults: bool = False) -> Index:
    """Calls `scan`, which fills a table and returns how many records it found, until it finds no more."""
    table = np.zeros((4, RECORDS_AT_ONCE), np.int64)
    parts: list[dict[str, Array]] = []
    while not parts or len(parts[-1]["starts"]):
        found = table[:, : scan(table)]
        arrays = spans_index(building, found[START].copy(), found[SIZE]).arrays
        faults = {"faults": found[FAULT].astype(np.uint8)} if has_faults else {}
        parts.append(arrays | {"lines": found[LINE].astype(np.uint32)} | faults)
    return Index({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def ending_in_newlines(records: Ragged) -> Ragged:
    """A parser needs a newline after each record, which a file's last line and an array's items lack."""
    lacks = records.values[records.offsets[1:] - 1] != NEWLINE
    if not lacks.any():
        return records
    values = np.insert(records.values, records.offsets[1:][lacks], NEWLINE)
    return Ragged(values, records.offsets + offsets_of(lacks))


class TextRecords(RecordFiles):
    """Each index also has the `lines` on which its records start."""

    #: Of the columns in the files.
    _schema: Schema
    #: Set by `with_partitions`: all the columns, and each file's value of those that its folders give.
    _whole_schema: Schema | None = None
    _keys: Mapping[str, Column] = {}

    @abstractmethod
    def parse(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        """As `read`, for the columns in the files."""

    @property
    def schema(self) -> Schema:
        return self._whole_schema or self._schema

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        if not self._keys:
            return self.parse(picks, columns)
        names = self.schema if columns is None else columns
        stored = self.parse(picks, None if columns is None else [name for name in names if name not in self._keys])
        files = self.locate(picks.indices)
        return {name: take(self._keys[name], files) if name in self._keys else stored[name] for name in names}

    def describe(self, pick: Picks) -> str:
        index = int(pick.indices[0])
        path = self._paths[int(self.locate(pick.indices)[0])]
        return f"{path}, line {self.arrays['lines'][index]} (record {index})"

    def lines(self, indices: Array) -> Ragged:
        return ending_in_newlines(self.payloads(indices))


def with_partitions(
    target: Target, paths: Sequence[Path], columns: Sequence[str] | None, nulls: Mapping[str, Any] | None, open: Opener
) -> TextRecords:
    """The records that `open` gives, with a column for each key of Hive's folders that the files do not hold."""
    if keys := partition_columns(target, paths):
        stored = open(None, None).schema
        keys = {key: values for key, values in keys.items() if key not in stored}
    if not keys:
        return open(columns, nulls)
    import pyarrow as pa

    from feedline.core import from_arrow
    from feedline.formats.text.kinds import checked_nulls

    table, nulls = pa.table(keys), checked_nulls(nulls)
    source = open(
        None if columns is None else [name for name in columns if name not in keys],
        {name: value for name, value in nulls.items() if name not in keys},
    )
    numbers = {path: number for number, path in enumerate(paths)}
    table = table.take([numbers[path] for path in source._paths])  # empty files may have been left out
    names = [key for key in keys if columns is None or key in columns]
    chosen = from_arrow.select(table.schema, names, {key: nulls[key] for key in keys if key in nulls})
    arrays = {key: column.array(table) for key, column in chosen.items()}
    fields = source.schema | {key: chosen[key].field(from_arrow.has_nulls(array)) for key, array in arrays.items()}
    source._keys = {key: from_arrow.to_column(array, fields[key]) for key, array in arrays.items()}
    source._whole_schema = {name: fields[name] for name in (fields if columns is None else columns)}
    return source
