"""Changes a column's type, but never an integer's value."""

import numpy as np

from feedline.core.columns import Column
from feedline.core.errors import RowError, UsageError, each_row
from feedline.core.ragged import Array, Ragged
from feedline.core.schema import NUMERIC_KINDS, Field, conform, field_of


def cast(name: str, column: Column, target: str | Field) -> Column:
    if isinstance(target, Field):
        return conform(name, cast(name, column, target.dtype) if target.is_numeric else column, target)
    if isinstance(column, np.ndarray):
        return _cast_rows(name, column, target)
    if isinstance(column, Ragged):
        try:
            values = cast(name, column.values, target)
        except RowError as failure:
            raise RowError(int(column.offsets.searchsorted(failure.row, "right")) - 1, failure.error) from None
        return Ragged(values, column.offsets, column.shapes)
    rows = list(column)
    return each_row(len(rows), lambda row: _cast_value(name, rows[row], target))


def _cast_value(name: str, value: object, dtype: str) -> object:
    if isinstance(value, Ragged | list) and field_of([value]).nested:
        return cast(name, value, dtype)
    return _cast_rows(name, np.asarray(value)[None], dtype)[0]


def _cast_rows(name: str, values: Array, dtype: str) -> Array:
    if values.dtype.kind not in NUMERIC_KINDS:
        raise UsageError(f"column {name!r} does not hold numbers, so cast cannot make it {dtype}: use map")
    with np.errstate(invalid="ignore", over="ignore"):
        result = values.astype(dtype, copy=False)
        if result is values or not values.size or _surely_kept(values, result.dtype):
            return result
        if values.dtype.kind in "iu":
            changed = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
        elif result.dtype.kind in "iu":
            changed = np.trunc(values) != result  # a fraction is cut off, but nothing wraps around
        else:
            changed = np.isfinite(values) & ~np.isfinite(result)
    if not changed.any():
        return result
    where = tuple(np.argwhere(changed)[0].tolist())
    problem = f"casting {name!r} to {dtype} would change {values[where]} to {result[where]}: cast to a wider type"
    raise RowError(where[0], UsageError(problem))


def _surely_kept(values: Array, dtype: np.dtype[np.generic]) -> bool:
    if values.dtype.kind not in "iu" or dtype.kind not in "iu":
        return False
    limits = np.iinfo(dtype.name)
    return bool(limits.min <= values.min() and values.max() <= limits.max)
