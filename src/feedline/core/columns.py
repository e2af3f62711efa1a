"""The forms that a column of rows takes on its way through a pipeline.

An ndarray holds rows of one shape, a Ragged rows that vary, and Blobs hold bytes. A list holds text, or
whatever Python code returned, which is packed into arrays when it is batched.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np

from feedline.core import memory
from feedline.core.errors import DataError, RowError, UsageError, quoted
from feedline.core.ragged import Array, Ragged, offsets_of, spans


@dataclass(frozen=True, eq=False, slots=True)
class Blobs:
    """Byte strings in one buffer. From shards, each also has a crop index, which is empty unless it is a JPEG."""

    data: Ragged
    crop_index: Ragged | None = None

    @staticmethod
    def from_rows(rows: Sequence[bytes]) -> Blobs:
        joined = np.frombuffer(bytearray().join(rows), np.uint8)
        return Blobs(Ragged(joined, offsets_of([len(row) for row in rows])))

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[bytes]:
        buffer = memoryview(self.data.values)
        return (bytes(buffer[start:stop]) for start, stop in pairwise(self.data.offsets.tolist()))

    def __getitem__(self, rows: slice) -> Blobs:
        return Blobs(self.data[rows], None if self.crop_index is None else self.crop_index[rows])

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def take(self, indices: Array) -> Blobs:
        index = None if self.crop_index is None else self.crop_index.take(indices)
        return Blobs(self.data.take(indices), index)

    def crop_index_or_blanks(self) -> Ragged:
        if self.crop_index is not None:
            return self.crop_index
        return Ragged(np.empty(0, np.uint8), np.zeros(len(self) + 1, np.int64))


Column: TypeAlias = Array | Ragged | Blobs | list[Any]
Columns: TypeAlias = dict[str, Column]
Names: TypeAlias = tuple[str, ...]
Sample: TypeAlias = dict[str, Any]

_IMMUTABLE = (int, float, str, bytes, np.generic, type(None))


def fresh(value: Any) -> Any:
    """A copy of a mutable value, so that a map which changes it in place does not change later epochs."""
    if isinstance(value, _IMMUTABLE):
        return value
    # The first item stands for the rest, unless it is None, which may be in place of anything.
    if isinstance(value, list) and all(item is not None and isinstance(item, _IMMUTABLE) for item in value[:1]):
        return list(value)
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)(map(fresh, value))
    if type(value) is dict:
        return {name: fresh(inner) for name, inner in value.items()}
    if callable(getattr(type(value), "untyped_storage", None)):
        return value.clone()  # a deep copy of one row of a torch tensor would copy all of its rows
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):  # a handle, or a tensor within a graph
        return value


def take(column: Column, indices: Array) -> Column:
    """A copy of the rows at `indices`."""
    if isinstance(column, list):
        return [fresh(column[index]) for index in indices.tolist()]
    if isinstance(column, np.ndarray):
        if not column.flags.c_contiguous or column.dtype.hasobject:
            return np.asarray(column[indices])  # `np.take` is faster, but would first copy the whole column
        # Large rows go to aligned memory, which JAX can share. With mode="raise", NumPy would copy them twice.
        rows = memory.empty((len(indices), *column.shape[1:]), column.dtype)
        return np.asarray(column).take(indices, axis=0, out=rows, mode="wrap")
    return column.take(indices)


def copied(column: Any) -> Any:
    """A copy that a map may change in place. After a map of batches, a column may be anything."""
    if isinstance(column, list | Ragged):
        return take(column, np.arange(len(column)))
    return column if isinstance(column, Blobs) else fresh(column)


def slice_rows(name: str, column: Column, indices: Array, starts: Array, stops: Array) -> Ragged:
    """A copy of items `starts[i]:stops[i]` of the row `indices[i]`, for every i."""
    starts, stops = np.asarray(starts, np.int64), np.asarray(stops, np.int64)
    if isinstance(column, np.ndarray) and column.ndim > 1:
        check_slices(name, np.full(len(indices), column.shape[1]), starts, stops)
        sizes = stops - starts
        return Ragged(np.asarray(column[np.repeat(indices, sizes), spans(starts, sizes)]), offsets_of(sizes))
    if not isinstance(column, Ragged):
        raise UsageError(f"column {name!r} does not hold lists of numbers, so its rows cannot be sliced")
    sizes = column.offsets[1:][indices] - column.offsets[:-1][indices]
    check_slices(name, sizes if column.shapes is None else column.shapes[indices, 0], starts, stops)
    return column.slices(indices, starts, stops)


def check_slices(name: str, lengths: Array, starts: Array, stops: Array) -> None:
    """Raises RowError for the first slice that does not lie within its row."""
    if (outside := (starts < 0) | (stops < starts) | (stops > lengths)).any():
        row = int(outside.argmax())
        problem = f"its {name!r} has {lengths[row]} items, but {starts[row]}:{stops[row]} were expected"
        raise RowError(row, DataError(f"{problem}: the data is damaged, or has changed since its lengths were read"))


def concatenate(parts: Sequence[Any]) -> Column:
    """The rows of all of `parts`, as a list if the parts differ in form."""
    if len(parts) == 1:
        return parts[0]  # type: ignore[no-any-return]
    if all(isinstance(part, np.ndarray) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    if all(isinstance(part, Ragged) and part.leaves.shape[1:] == parts[0].leaves.shape[1:] for part in parts):
        return Ragged.concatenate(parts)
    if all(isinstance(part, Blobs) for part in parts):
        indexes = Ragged.concatenate([part.crop_index_or_blanks() for part in parts])
        return Blobs(Ragged.concatenate([part.data for part in parts]), indexes)
    return list(chain.from_iterable(parts))


def size_in_bytes(value: Any) -> int:
    """Roughly how much memory a column, or a value in one, keeps alive."""
    if isinstance(value, dict):
        return sum(map(size_in_bytes, value.values()))
    if isinstance(value, list | tuple) and value:
        some = value[:: len(value) // 16 + 1]
        return sum(map(size_in_bytes, some)) * len(value) // len(some)
    return int(getattr(value, "nbytes", 0)) or sys.getsizeof(value)


def row_count(columns: Mapping[str, Column]) -> int:
    return len(next(iter(columns.values()), ()))


def to_samples(columns: Mapping[str, Column]) -> list[Sample]:
    samples: list[Sample] = [{} for _ in range(row_count(columns))]
    for name, column in columns.items():  # three times as fast as a `dict` of each row
        for sample, value in zip(samples, column, strict=True):
            sample[name] = value
    return samples


def from_samples(samples: Sequence[Mapping[str, Any]], columns: Sequence[str] | None = None) -> Columns:
    """Lists of the values of `columns`, or of every column."""
    if columns is None:
        columns = list(samples[0]) if samples else []
        if len(set(map(len, samples))) > 1:
            columns = list({name: None for sample in samples for name in sample})
    try:
        return {name: [sample[name] for sample in samples] for name in columns}
    except KeyError as error:
        (name,) = error.args
        row = next(row for row, sample in enumerate(samples) if name not in sample)
        raise RowError(row, missing_column(name, samples[row])) from None


def missing_column(name: str, present: Iterable[str]) -> DataError:
    return DataError(f"it has no column {name!r}, only {quoted(present)}")
