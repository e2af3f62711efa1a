"""Pads the rows of each batch to one shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from numbers import Integral, Number
from typing import Any

import numpy as np

from feedline.core import memory
from feedline.core.columns import Column
from feedline.core.errors import RowError, UsageError, check_choice, check_count
from feedline.core.ragged import Array, Ragged
from feedline.core.schema import field_of


@dataclass(frozen=True)
class Padding:
    """How to pad a column, for the `pad` argument of `batch` and `batch_by_length`.

    Rows are padded with `value`, on the "right" or "left" `side`, to the batch's longest row rounded up to a
    `multiple`. With a `length`, every batch has that length instead, and a longer row is an error.

    Where rows have several axes, `multiple` and `length` apply to the one that varies. If none or several do, name
    the `axis` (or a tuple of axes) of a row.

        ds.batch(8, pad={"ids": fl.Padding(0, side="left"), "labels": fl.Padding(-100, side="left")})
    """

    value: Any
    side: str = "right"
    multiple: int = 1
    length: int | None = None
    axis: int | tuple[int, ...] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_choice("side", self.side, ("right", "left"))
        check_count("multiple", self.multiple)
        if not isinstance(self.value, Number | np.generic | np.ndarray | Sequence) or isinstance(self.value, str):
            raise UsageError(f"the padding must be a number, not {self.value!r}")
        if self.length is not None and check_count("length", self.length) % self.multiple:
            raise UsageError(f"length={self.length} is not a multiple of {self.multiple}: give only one of them")
        if not all(isinstance(axis, Integral) for axis in _axes(self)):
            raise UsageError(f"axis takes a number or a tuple of numbers, not {self.axis!r}")


def as_padding(given: Any) -> Padding:
    """Accept a plain value in place of a `Padding`."""
    return given if isinstance(given, Padding) else Padding(given)


def needs_axis(column: Column, padding: Padding) -> bool:
    """Whether `padding` sets a size, and neither it nor the column's form says along which axis."""
    if padding.axis is not None or not sets_size(padding):
        return False
    if isinstance(column, Ragged):
        return column.shapes is not None and column.shapes.shape[1] > 1
    return isinstance(column, np.ndarray) and column.ndim > 2


def row_shapes(column: Array | Ragged) -> Array:
    """The shape of every row, as an array of (rows, axes)."""
    if isinstance(column, np.ndarray):
        return np.tile(np.array(column.shape[1:], np.int64), (len(column), 1))
    leading = column.lengths[:, None] if column.shapes is None else column.shapes
    return leading if isinstance(column.values, Ragged) else np.hstack([leading, _fixed_shapes(column)])


def check_rows_fit(name: str, column: Column, padding: Padding) -> None:
    """Raise `RowError` for the first row that is longer than the padding's fixed length."""
    if padding.length is not None and _can_pad(column):
        shapes = row_shapes(column)  # type: ignore[arg-type]
        lengths = shapes[:, _axes_within(name, padding, shapes.shape[1])].max(axis=1)
        for row in np.flatnonzero(lengths > padding.length)[:1].tolist():
            problem = f"{name!r} has length {lengths[row]}, which is over Padding(length={padding.length})"
            raise RowError(row, UsageError(f"{problem}: raise the length, or filter or truncate such rows"))


def pad_batches(
    name: str, column: Column, cuts: Array, sizes: list[int], padding: Padding
) -> tuple[list[Array], Array]:
    """The padded batches between `cuts`, which have `sizes` rows, and every row's length before padding."""
    if not _can_pad(column):
        raise UsageError(
            f"only arrays can be padded, and each row of {name!r} is {field_of(column)}: leave it out of pad=. "
            f"If it is lists with nulls, open it with nulls={{{name!r}: []}}"
        )
    assert isinstance(column, np.ndarray | Ragged)
    if isinstance(column, np.ndarray):
        lengths = np.full(len(column), column.shape[1])
        if not sets_size(padding):
            return np.split(column, cuts[1:-1]), lengths
    _check_value(name, padding.value, column.dtype)
    if isinstance(column, Ragged):
        if column.shapes is None and padding.axis in (None, 0):
            return _pad_first_axis(column, cuts, sizes, padding)
        lengths = column.lengths if column.shapes is None else column.shapes
    return [_pad_every_axis(name, column[start:stop], padding) for start, stop in pairwise(cuts.tolist())], lengths


def _pad_first_axis(column: Ragged, cuts: Array, sizes: list[int], padding: Padding) -> tuple[list[Array], Array]:
    """All the batches lie end to end in one array, so that padding them takes one kernel call."""
    from feedline.engine.padding_kernels import pad_rows, padded_widths

    values = np.ascontiguousarray(column.values)
    item = values.shape[1:]
    lengths, widths, starts = padded_widths(column.offsets, cuts, int(padding.multiple), int(padding.length or 0))
    filler = np.full((widths.max(), *item), padding.value, values.dtype)
    flat = memory.empty((starts[-1], *item), values.dtype)
    out, is_left = flat.reshape(-1).view(np.uint8), padding.side == "left"
    pad_rows(values.ctypes.data, column.offsets, filler[:1].nbytes, cuts, widths, filler.ctypes.data, is_left, out)
    batches = zip(starts.tolist(), sizes, widths.tolist(), strict=False)
    return [flat[at : at + count * width].reshape(count, width, *item) for at, count, width in batches], lengths


def _pad_every_axis(name: str, rows: Array | Ragged, padding: Padding) -> Array:
    shape = row_shapes(rows).max(axis=0)
    axes = _axes_within(name, padding, len(shape))
    shape[axes] = padding.length or -(-shape[axes] // padding.multiple) * padding.multiple
    out = np.full((len(rows), *shape), padding.value, rows.dtype)
    for target, row in zip(out, rows, strict=True):
        starts = shape - row.shape if padding.side == "left" else [0] * len(shape)
        target[tuple(slice(start, start + size) for start, size in zip(starts, row.shape, strict=True))] = row
    return out


def _can_pad(column: Column) -> bool:
    if isinstance(column, Ragged):
        return not isinstance(column.values, Ragged)
    return isinstance(column, np.ndarray) and column.ndim > 1


def _check_value(name: str, value: Any, dtype: np.dtype[Any]) -> None:
    if value != 0 and dtype.kind in "biu" and not (math.isfinite(value) and np.array(value).astype(dtype) == value):
        raise UsageError(f"{name!r} is {dtype}, which cannot hold the padding {value!r}: cast it first")


def sets_size(padding: Padding) -> bool:
    return padding.multiple > 1 or padding.length is not None


def _fixed_shapes(column: Ragged) -> Array:
    return np.tile(np.array(column.values.shape[1:], np.int64), (len(column), 1))


def _axes(padding: Padding) -> list[int]:
    return list(padding.axis) if isinstance(padding.axis, tuple) and padding.axis else [padding.axis or 0]  # type: ignore[list-item]


def _axes_within(name: str, padding: Padding, count: int) -> list[int]:
    if not all(-count <= axis < count for axis in _axes(padding)):
        raise UsageError(f"the rows of {name!r} have {count} axes, so there is no axis={padding.axis} to pad")
    return _axes(padding)
