"""The source behind `from_arrays`: columns that the user holds, and the digests that fingerprint them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedline.core.columns import Blobs, Column, Columns, Sample, row_count, size_in_bytes, slice_rows, take
from feedline.core.errors import RowError, UsageError
from feedline.core.lazy import lazy
from feedline.core.lazy_columns import ArrayOnDisk, LazyColumn, is_large_array_on_disk
from feedline.core.numbers import is_number
from feedline.core.pictures import is_pil_image, may_be_crops
from feedline.core.ragged import Array, Ragged
from feedline.core.random import digest
from feedline.core.schema import Schema, conform, exact_array, field_of, widen_to
from feedline.core.source import PROBED_RECORDS, JoinedRead, Picks, Source

#: A column's fingerprint covers rows spread evenly over it, up to this many bytes and Python values.
FINGERPRINT_BYTES = 32 << 20
FINGERPRINT_VALUES = 10_000
_TABLES = {
    *(("pyarrow", name) for name in ("Table", "RecordBatch")),
    *((library, "DataFrame") for library in ("pandas", "polars")),
    ("datasets", "Dataset"),
}


class Arrays(Source):
    """Records from columns in memory, or from lazy ones."""

    def __init__(self, columns: Mapping[str, Column | LazyColumn]) -> None:
        self.columns: dict[str, Any] = dict(columns)

    @property
    def length(self) -> int:
        return row_count(self.columns)

    @property
    def names(self) -> tuple[str, ...] | None:
        return tuple(self.columns) or None

    @lazy
    def schema(self) -> Schema:
        return {name: c.field if isinstance(c, LazyColumn) else field_of(c) for name, c in self.columns.items()}

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        return {
            name: take(self.columns[name], picks.indices) for name in (self.columns if columns is None else columns)
        }

    def row_lengths(self, column: str) -> Array | None:
        stored = self.columns[column]
        if isinstance(stored, LazyColumn):
            return stored.row_lengths()
        if isinstance(stored, np.ndarray) and stored.ndim > 1:
            return np.full(len(stored), stored.shape[1])
        return stored.lengths if isinstance(stored, Ragged) else None

    def read_slices(self, picks: Picks, column: str, starts: Array, stops: Array) -> Ragged:
        """Items `starts[i]:stops[i]` of each picked row of a list column."""
        stored, indices = self.columns[column], picks.indices
        if isinstance(stored, LazyColumn):
            stored, indices = stored.take(indices), np.arange(len(indices))
        return slice_rows(column, stored, indices, starts, stops)

    def fingerprint(self) -> str:
        return digest(self.length, *(digest(name, _digest_of(self.columns[name])) for name in sorted(self.columns)))

    def quick_fingerprint(self) -> str:
        stride = self.length // PROBED_RECORDS + 1
        return digest(self.length, *(digest(name, _digest_of(rows[::stride])) for name, rows in self.columns.items()))

    def content_digests(self) -> dict[str, str]:
        return {}

    @property
    def join_key(self) -> Hashable:
        forms = tuple(map(type, self.columns.values()))
        return (forms, *self.schema.items()) if all(map(_is_flat, self.columns.values())) else None

    @classmethod
    def joined(cls, sources: Sequence[Self]) -> JoinedRead:
        from feedline.core.joined_arrays import JoinedArrays

        return JoinedArrays([source.columns for source in sources]).read


def _is_flat(column: Column) -> bool:
    """Whether `JoinedArrays` can read it: a list, or rows that can be copied from their addresses."""
    if isinstance(column, Ragged):
        return column.shapes is None and isinstance(column.values, np.ndarray) and _is_flat(column.values)
    return isinstance(column, list) or (isinstance(column, np.ndarray) and column.flags.c_contiguous)


def table_library(value: Any) -> str | None:
    """The library that a table or a frame is from, found without importing any. None for anything else."""
    classes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__}
    return next((library for library, _ in classes & _TABLES), None)


def is_plain_table(value: Any) -> bool:
    """Whether it is a table whose rows are just what its columns hold. Hugging Face can transform or decode them."""
    if (library := table_library(value)) != "datasets":
        return library is not None
    return value.format["type"] != "custom" and "decode=True" not in repr(value.features)


def as_columns(arrays: Any) -> Columns:
    """The columns of the user's dict or table, checked. Arrays are not copied, and large ones on disk are not read."""
    if library := table_library(arrays):
        from feedline.core.table_objects import columns_of  # only now, since it loads Arrow

        arrays = columns_of(arrays, library)
    if not isinstance(arrays, Mapping) or not arrays or not all(isinstance(name, str) for name in arrays):
        raise UsageError('from_arrays takes a table, or a dict of columns by name, such as {"x": x, "y": y}')
    columns: dict[str, Any] = {name: _as_column(name, values) for name, values in arrays.items()}
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise UsageError(f"the columns must have as many rows as each other, but {lengths}")
    return columns


def _as_column(name: str, values: Any) -> Column | LazyColumn:
    if isinstance(values, LazyColumn):
        return values
    if is_large_array_on_disk(values):
        return ArrayOnDisk(name, values)
    if isinstance(values, Ragged):
        return values.checked()
    if isinstance(values, Mapping):  # NumPy would take the keys of a tokenizer's result for rows
        raise UsageError(
            f"column {name!r} is a mapping with the keys {list(values)!r:.200}, and not rows: make each key a column, "
            "as map(lambda batch: tokenizer(batch['text'])) does"
        )
    if isinstance(values, list | tuple):
        field = field_of(list(values))
        try:
            is_packed = field.is_numeric and not _holds_pictures(values)
            return widen_to(name, list(values), field) if is_packed else list(values)
        except RowError as failure:
            raise UsageError(f"record {failure.row}: {failure.error}") from None
    try:
        array = exact_array(values)
    except ValueError as error:
        raise UsageError(f"column {name!r} cannot become an array: {error}") from None
    if array.ndim == 0:
        raise UsageError(f"column {name!r} must be an array or a list with a row for each record")
    if array.dtype.kind in "mM" and np.datetime_data(array.dtype)[0] == "ns" and array.ndim == 1:
        return list(array)  # `tolist` would give integers, since Python's times hold only microseconds
    if not is_number(array.dtype):
        return _as_column(name, array.tolist())
    return array if array.dtype.isnative else array.astype(array.dtype.name)


def _holds_pictures(values: Sequence[Any]) -> bool:
    """Whether they are PIL images, whose modes an array would lose, or lists of crops, which batch by place."""
    return len(values) > 0 and (is_pil_image(values[0]) or may_be_crops(values[0]))


def digest_of_samples(samples: Sequence[Sample]) -> str:
    """Of their values, whatever kinds of arrays hold them."""
    return digest(*([(name, _content(_on_host(sample[name]))) for name in sorted(sample)] for sample in samples))


def _on_host(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [[str(name), _on_host(inner)] for name, inner in value.items()]
    if isinstance(value, list | tuple):
        return list(map(_on_host, value))
    try:
        return np.asarray(value) if hasattr(value, "__array__") or hasattr(value, "__array_interface__") else value
    except (TypeError, RuntimeError):  # a tensor on a device, or within a graph
        return value


def _digest_of(column: Column | LazyColumn) -> str:
    if isinstance(column, list) and _holds_pictures(column) and (field := field_of(column)).is_numeric:
        column = conform("", column, field)
    stride = size_in_bytes(column) // FINGERPRINT_BYTES + 1
    is_lazy = isinstance(column, LazyColumn)
    if isinstance(column, list) or (isinstance(column, LazyColumn) and not column.field.is_numeric):
        values = column[:: max(stride, len(column) // FINGERPRINT_VALUES)]
        # A table's values are plain data, so their reprs tell more than `_content` does.
        return digest(*map(repr if is_lazy else _content, values))
    some = column[::stride]
    return digest(_content(some.data if isinstance(some, Blobs) else some))


def _content(value: Any) -> object:
    """What a value holds. Other objects stand for their type, since their reprs can hold addresses."""
    if isinstance(value, Ragged):
        return _content(value.values), _content(value.offsets)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return digest(value.dtype.name, value.shape, value.tobytes())
    if isinstance(value, list | tuple):
        return [_content(item) for item in value]
    return value if isinstance(value, int | float | str | bytes) else type(value).__name__
