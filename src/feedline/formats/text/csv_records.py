"""Reads the rows of CSV files as columns, a chunk in one call of Arrow's parser."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from feedline.core import from_arrow
from feedline.core.columns import Column, Columns
from feedline.core.errors import DataError, RowError, UsageError, check_columns, each_row, quoted
from feedline.core.random import digest
from feedline.core.schema import Field
from feedline.core.source import Picks
from feedline.core.strings import to_strings
from feedline.formats.text import csv_scan
from feedline.formats.text.csv_header import table_of
from feedline.formats.text.csv_index import STRAY_QUOTE, Dialect, parse
from feedline.formats.text.files import NOT_UTF8
from feedline.formats.text.kinds import (
    MISSING,
    NULL,
    arrow_type,
    checked_nulls,
    filled_cells,
    typed_column,
    with_stand_in,
)
from feedline.formats.text.records import TextRecords
from feedline.storage.cache.indexes import Index


class _CsvColumn(NamedTuple):
    #: Its number in a row, which is what the parser calls it.
    place: str
    typed: from_arrow.ArrowColumn
    field: Field
    #: If so, it is text with empty cells, which the parser gives as "".
    has_empty_text: bool
    stand_in: Any

    def column(self, table: Any) -> Column:
        cells = table.column(self.place)
        array = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
        if self.has_empty_text:
            return to_strings(array, empty=self.stand_in)
        return from_arrow.to_column(filled_cells(self.typed, array), self.field)


def _column(name: str, place: int, kinds: int, declared: Any, nulls: Mapping[str, Any]) -> _CsvColumn:
    kind = arrow_type(with_stand_in(kinds, nulls.get(name))) if declared is None else _declared_type(name, declared)
    if kind is None or (pa.types.is_null(kind) and (kinds & MISSING or name not in nulls)):
        kind = pa.large_string()
    try:
        typed = typed_column(name, kind, nulls)
    except UsageError as error:
        if not (isinstance(nulls[name], str) or pa.types.is_integer(kind)):
            raise
        other = "text" if isinstance(nulls[name], str) else "float32"
        raise UsageError(f"{error}, or give the column another, as in types={{{name!r}: {other!r}}}") from None
    is_text = pa.types.is_large_string(typed.type)
    has_nulls = bool(kinds & (NULL if is_text else NULL | MISSING))
    has_empty_text = is_text and has_nulls and nulls.get(name) != ""
    return _CsvColumn(str(place), typed, typed.field(has_nulls and name not in nulls), has_empty_text, nulls.get(name))


def _declared_type(name: str, declared: Any) -> Any:
    if declared in ("text", str):
        return pa.large_string()
    try:
        if (dtype := np.dtype(declared)).kind in "biuf" and dtype.name not in ("float16", "float128"):
            return pa.from_numpy_dtype(dtype)
    except TypeError:
        pass
    raise UsageError(f'types gives {declared!r} for {name!r}: give "text", "bool", or a type such as "float32"')


class CsvRecords(TextRecords):
    def __init__(
        self,
        paths: Sequence[Path],
        indexes: Sequence[Index],
        columns: Sequence[str] | None,
        nulls: Mapping[str, Any] | None,
        names: Sequence[str] | None,
        header: bool | None,
        types: Mapping[str, Any],
        dialect: Dialect,
    ) -> None:
        filled = [(path, index) for path, index in zip(paths, indexes, strict=True) if index.facts]
        if not filled:
            raise DataError(f"{paths[0]} is empty")
        paths, tables = [path for path, _ in filled], [table_of(path, index, names, header) for path, index in filled]
        super().__init__(paths, [table.index for table in tables])
        present, self._delimiter = tables[0].names, tables[0].index.facts["delimiter"]
        self._quoting, self._decimal = dialect.quoting is not False, dialect.decimal or "."
        for path, table in zip(paths, tables, strict=True):
            if (table.names, delimiter := table.index.facts["delimiter"]) != (present, self._delimiter):
                raise DataError(
                    f"{path} has the columns {quoted(table.names):.300}, separated by {delimiter!r}, and {paths[0]} "
                    f"has {quoted(present):.300}, separated by {self._delimiter!r}: open each apart, and concat them"
                )
        if not isinstance(types, Mapping):
            raise UsageError(f"types must give a type for each column, as in types={{'zip': 'text'}}, not {types!r}")
        places, nulls = {name: place for place, name in enumerate(present) if name}, checked_nulls(nulls)
        check_columns([*(columns or ()), *nulls, *types], places)
        self._width, self._columns = len(present), dict[str, _CsvColumn]()
        have_commas = {place for table in tables for place in table.index.facts.get("decimal_commas", ())}
        for name in places if columns is None else columns:
            if places[name] in have_commas and types.get(name) not in ("text", str):
                raise UsageError(
                    f'column {name!r} of {paths[0]} has cells such as 1,5. If those are numbers, give decimal=",". '
                    'If they are text, give decimal="."'
                )
            kinds = reduce(or_, (table.kinds[places[name]] for table in tables))
            self._columns[name] = _column(name, places[name], kinds, types.get(name), nulls)
        self._schema = {name: column.field for name, column in self._columns.items()}

    def fingerprint(self) -> str:
        return digest(super().fingerprint(), self._delimiter, str(self._quoting))

    def parse(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        chosen = self._columns if columns is None else {name: self._columns[name] for name in columns}
        if not (chosen and len(picks)):
            return {name: from_arrow.to_column(pa.array([], own.typed.type), own.field) for name, own in chosen.items()}
        if (faults := self.arrays["faults"][picks.indices]).any():
            row = int(faults.nonzero()[0][0])
            raise RowError(row, DataError(self._cause(faults[row])))
        lines, options = self.lines(picks.indices), _options(list(chosen.values()), self._decimal)
        try:
            table = self._parse(lines.values, options)
        except DataError:
            each_row(len(lines), lambda row: self._parse(lines[row], options))
            raise
        return {name: column.column(table) for name, column in chosen.items()}

    def _parse(self, text: Any, options: Any) -> Any:
        try:
            return parse(text, self._delimiter, self._quoting, self._width, options)
        except pa.ArrowInvalid as error:
            cause = f"it is not UTF-8: {NOT_UTF8}" if "UTF8" in str(error) else f"a cell is not of its type: {error}"
            raise DataError(cause) from None

    def _cause(self, fault: int) -> str:
        if fault == csv_scan.WRONG_WIDTH:
            return f"it does not have {self._width} cells, as the first row does"
        return STRAY_QUOTE if fault == csv_scan.STRAY_QUOTE else "it repeats the header"


def _options(columns: Sequence[_CsvColumn], decimal: str) -> Any:
    return csv.ConvertOptions(
        column_types={column.place: column.typed.type for column in columns},
        include_columns=[column.place for column in columns],
        null_values=["", *csv_scan.MISSING_WORDS],
        decimal_point=decimal,
        true_values=[*csv_scan.TRUE_WORDS, "1"],
        false_values=[*csv_scan.FALSE_WORDS, "0"],
    )
