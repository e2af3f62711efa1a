"""The columns of an Arrow table, a pandas or polars frame, or a Hugging Face dataset. This imports pyarrow."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core import lazy_columns
from feedline.core.columns import Column
from feedline.core.errors import UsageError
from feedline.core.from_arrow import as_type, has_nulls, list_lengths, select, to_column
from feedline.core.lazy_columns import LazyColumn, take_by_group
from feedline.core.ragged import Array, offsets_of


class ArrowChunks(LazyColumn):
    """An Arrow column, which may be mapped from files. With an `order`, its row i is the table's row `order[i]`."""

    def __init__(self, name: str, table: Any, order: Array | None = None) -> None:
        column, stored = select(table.select([name]).schema)[name], table.column(name)
        self._chunks = [as_type(chunk, column.type) for chunk in stored.chunks] or [pa.nulls(0, column.type)]
        self._bounds, self._order = offsets_of(list(map(len, self._chunks))), order
        length = len(stored) if order is None else len(order)
        super().__init__(column.field(any(map(has_nulls, self._chunks))), length, sum(c.nbytes for c in self._chunks))

    def take(self, indices: Array) -> Column:
        if not len(indices):
            return to_column(self._chunks[0][:0], self.field)
        indices = indices if self._order is None else self._order[indices]
        return take_by_group(indices, self._bounds.searchsorted(indices, "right") - 1, self._read)

    def row_lengths(self) -> Array | None:
        if not (self.field.is_numeric and self.field.shape):
            return None
        lengths = np.concatenate([list_lengths(chunk) for chunk in self._chunks])
        return lengths if self._order is None else lengths[self._order]

    def _read(self, chunk: int, indices: Array) -> Column:
        return to_column(self._chunks[chunk].take(indices - self._bounds[chunk]), self.field)


def columns_of(table: Any, library: str) -> dict[str, Any]:
    """Lazy columns, or arrays and lists for `as_columns` to check. `library` is what `table_library` gave."""
    if library == "pandas":
        return _of_pandas(table)
    if library == "datasets":
        return _of_hugging_face(table)
    table = pa.table(table)
    _check_names(table.column_names)
    return {name: _column(name, table) for name in table.column_names}


def _column(name: str, table: Any, order: Array | None = None) -> Column | LazyColumn:
    column = ArrowChunks(name, table, order)
    return column[:] if column.field.is_numeric and column.nbytes <= lazy_columns.LOADED_BYTES else column


def _of_pandas(frame: Any) -> dict[str, Any]:
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)  # an index with a name is data, as after `set_index` or `groupby`
    _check_names(list(frame.columns))
    columns: dict[str, Any] = {}
    for name, series in frame.items():
        if series.dtype == object:  # Arrow would have to guess a type for these
            cells = zip(series, series.isna(), strict=True)
            columns[name] = [None if is_null else _with_lists(value) for value, is_null in cells]
        elif isinstance(series.dtype, np.dtype) and series.dtype.kind not in "mM":
            columns[name] = series.to_numpy()  # Arrow would take NaN for a null
        else:
            columns[name] = _column(name, pa.table({name: pa.array(series)}))
    return columns


def _with_lists(value: Any) -> Any:
    """pandas reads a file's lists of text, dicts or lists as arrays of objects, which tokenizers and shards refuse."""
    if type(value) is dict:
        return {key: _with_lists(inner) for key, inner in value.items()}
    if type(value) is np.ndarray and value.dtype == object and value.ndim:
        return list(map(_with_lists, value))
    return value


def _of_hugging_face(dataset: Any) -> dict[str, Any]:
    form, table = dataset.format, dataset.data.table
    if form["type"] == "custom":
        raise UsageError("a Hugging Face dataset's columns lack its transform: use fl.from_items(dataset)")
    # After `shuffle`, `select` or `filter`, the table is still whole. No public name gives the rows without copying it.
    order = None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(np.int64)
    names = table.column_names if form["output_all_columns"] else form["columns"]
    for name in names:
        if hasattr(dataset.features[name], "decode_example"):
            contents = _contents(table.column(name))
            table = table if contents.null_count else table.set_column(table.column_names.index(name), name, contents)
    return {name: _column(name, table, order) for name in names}


def _contents(files: Any) -> Any:
    """The bytes of a column of images, sounds or videos, which are null where only a path is stored."""
    return files.flatten()[files.type.get_field_index("bytes")]


def _check_names(names: list[Any]) -> None:
    if not all(isinstance(name, str) for name in names):
        raise UsageError("the frame's columns must have text for names: use frame.rename(columns=str)")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"the table has several columns named {repeated[0]!r}: rename them")
