"""Gives columns the form that the schema calls for, and cuts them into batches."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.core.columns import Blobs, Column, Columns
from feedline.core.errors import UsageError
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.schema import OBJECT, SCALAR_TYPES, Field, Schema, conform, field_of
from feedline.engine.recipe import length_column


class Forms:
    """Packs lists of Python values. `infer` runs the user's code again, so it is called only if it must be."""

    def __init__(self, known: Schema, infer: Callable[[], Schema], padded: Mapping[str, Any]) -> None:
        self._known, self._infer, self._padded = known, infer, padded
        self._inferred: Schema | None = None
        self._lock = threading.Lock()

    def settle(self, columns: Columns) -> Columns:
        return {
            name: conform(name, column, self._field(name, column)) if isinstance(column, list) else column
            for name, column in columns.items()
        }

    def _field(self, name: str, values: list[Any]) -> Field:
        if name in self._known:
            return self._known[name]
        if all(issubclass(kind, SCALAR_TYPES) for kind in set(map(type, values))):
            return field_of(values)
        if name in self._padded and (field := field_of(values)).is_numeric and field.shape:
            return replace(field, shape=(None, *field.shape[1:]))
        with self._lock:
            if self._inferred is None:
                self._inferred = self._infer()
        return self._inferred.get(name, OBJECT)


def cut_batches(columns: Columns, cuts: Array, pad: Mapping[str, Any]) -> list[Columns]:
    slices = [slice(*bounds) for bounds in pairwise(cuts.tolist())]
    parts: dict[str, list[Any]] = {}
    for name, column in columns.items():
        if name in pad:
            parts[name], lengths = _padded(name, column, cuts, pad[name])
            parts[length_column(name)] = [lengths[rows] for rows in slices]
        else:
            parts[name] = [column[rows] for rows in slices]
    return [dict(zip(parts, batch, strict=True)) for batch in zip(*parts.values(), strict=True)]


def without_blobs(columns: Columns) -> Columns:
    return {name: list(column) if isinstance(column, Blobs) else column for name, column in columns.items()}


def _padded(name: str, column: Column, cuts: Array, value: Any) -> tuple[list[Array], Array]:
    """Each batch padded to its own longest row, and every row's length."""
    from feedline.core.copying import copy_rows

    field = field_of(column)
    if not isinstance(column, np.ndarray | Ragged) or not field.shape or field.nested:
        raise UsageError(f"only arrays can be padded, and each row of {name!r} is {field}: leave it out of pad=")
    if isinstance(column, np.ndarray):
        return np.split(column, cuts[1:-1]), np.full(len(column), column.shape[1])
    with np.errstate(invalid="ignore"):
        if column.dtype.kind in "biu" and np.asarray(value).astype(column.dtype) != value:
            raise UsageError(f"{name!r} is {column.dtype}, which cannot hold the padding {value!r}: cast it first")
    if column.shapes is not None:
        return [_padded_on_every_axis(column[a:b], value) for a, b in pairwise(cuts.tolist())], column.shapes

    # All the batches lie end to end in one array, so that padding them takes one kernel call.
    lengths, rows, item = column.lengths, np.diff(cuts), column.values.shape[1:]
    widths = np.maximum.reduceat(lengths, cuts[:-1])
    targets = offsets_of(np.repeat(widths, rows))
    flat = np.full((targets[-1], *item), value, column.dtype)
    copy_rows(column.values, column.offsets[:-1], lengths, flat, targets[:-1])
    batches = zip(targets[cuts[:-1]].tolist(), rows.tolist(), widths.tolist(), strict=True)
    return [flat[at : at + count * width].reshape(count, width, *item) for at, count, width in batches], lengths


def _padded_on_every_axis(rows: Ragged, value: Any) -> Array:
    out = np.full((len(rows), *rows.shapes.max(axis=0), *rows.values.shape[1:]), value, rows.dtype)
    for target, row in zip(out, rows, strict=True):
        target[tuple(map(slice, row.shape))] = row
    return out
