"""A list's other columns, kept in memory and typed by the rules of the `csv` format. This loads Arrow and Numba."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.columns import Columns
from feedline.core.errors import check_columns
from feedline.core.from_arrow import has_nulls, to_column
from feedline.core.jit import kernel
from feedline.core.ragged import Array
from feedline.core.random import digest
from feedline.core.schema import Schema
from feedline.core.source import Picks, Source, probe_indices
from feedline.formats.files.plain_rows import Texts
from feedline.formats.text.csv_scan import MISSING_WORDS, TRUE_WORDS, cell_kind
from feedline.formats.text.kinds import MISSING, arrow_type, checked_nulls, filled_cells, typed_column


class Cells:
    """Collects the text of some of a list's columns. `places` gives each one's position, by its name."""

    def __init__(self, places: Mapping[str, int], may_be_quoted: bool) -> None:
        self._places, self._may_be_quoted = places, may_be_quoted
        self._chunks: dict[str, list[Any]] = {name: [] for name in places}

    def add(self, columns: Sequence[Sequence[str]]) -> None:
        for name, at in self._places.items():
            cells = columns[at]
            self._chunks[name].append(cells.array if isinstance(cells, Texts) else pa.array(cells, pa.large_string()))

    def table(self, nulls: Mapping[str, Any] | None) -> Source:
        nulls = checked_nulls(nulls)
        check_columns(nulls, self._places)
        arrays, schema = {}, {}
        for name in self._places:
            texts = pa.concat_arrays(self._chunks.pop(name))
            array = _typed(_unquoted(texts) if self._may_be_quoted else texts, name in nulls)
            column = typed_column(name, array.type, nulls)
            arrays[name] = filled_cells(column, array.cast(column.type))
            schema[name] = column.field(has_nulls(arrays[name]))
        return _Table(arrays, schema)


def _unquoted(texts: Any) -> Any:
    """Only a CSV writer puts a cell in quotes and doubles all those within it. Any other quotes are the text's own."""
    are_quoted = pc.match_substring_regex(texts, r'^"[^"]*(""[^"]*)+"$')
    if not pc.any(are_quoted).as_py():
        return texts
    inner = pc.replace_substring(pc.utf8_slice_codeunits(texts.filter(are_quoted), 1, -1), '""', '"')
    return pc.replace_with_mask(texts, are_quoted, inner)


def _typed(texts: Any, has_stand_in: bool) -> Any:
    """Numbers or booleans if every cell is one, and otherwise text. Empty cells become nulls."""
    _, offsets, data = texts.buffers()
    kinds = _kinds_of(np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int64, len(texts) + 1))
    kind = arrow_type(kinds)
    if kind == pa.null() and has_stand_in and not kinds & MISSING:
        return pa.nulls(len(texts))  # which takes the type of its stand-in
    is_text = kind is None or kind in (pa.null(), pa.large_string())
    values = pc.if_else(pc.is_in(texts, pa.array([""] if is_text else ["", *MISSING_WORDS])), None, texts)
    if kind == pa.bool_():
        return pc.if_else(values.is_valid(), pc.is_in(values, pa.array(TRUE_WORDS)), None)
    return values if is_text else values.cast(kind)


@kernel
def _kinds_of(data: Array, offsets: Array) -> int:
    kinds = 0
    for row in range(len(offsets) - 1):
        kinds |= cell_kind(data, offsets[row], offsets[row + 1], ord("."))
    return kinds


class _Table(Source):
    def __init__(self, arrays: dict[str, Any], schema: Schema) -> None:
        self._arrays, self._schema = arrays, schema

    @property
    def length(self) -> int:
        return len(next(iter(self._arrays.values())))

    @property
    def schema(self) -> Schema:
        return self._schema

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        names = self._schema if columns is None else columns
        return {name: to_column(self._arrays[name].take(picks.indices), self._schema[name]) for name in names}

    def fingerprint(self) -> str:
        some = probe_indices(self.length)
        return digest(self.length, {name: array.take(some).to_pylist() for name, array in self._arrays.items()})
