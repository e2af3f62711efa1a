"""Changes a column's type, but never an integer's value."""

import numpy as np

from feedline.core import memory
from feedline.core.columns import Column
from feedline.core.errors import RowError, UsageError, each_row
from feedline.core.numbers import is_number
from feedline.core.ragged import Array, Ragged
from feedline.core.schema import Field, conform, exact_array, field_of

#: For fewer values than this, loading a kernel would cost more than it ever saved.
MANY = 1 << 14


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
    return _cast_rows(name, exact_array(value)[None], dtype)[0]


def _cast_rows(name: str, values: Array, dtype: str) -> Array:
    if not is_number(values.dtype):
        advice = "use map, or for nulls, give fl.open a stand-in with nulls=" if values.dtype == object else "use map"
        raise UsageError(f"column {name!r} does not hold numbers, so cast cannot make it {dtype}: {advice}")
    if values.dtype == dtype:
        return values
    result = memory.empty(values.shape, dtype)
    if values.dtype.kind == "f" and np.can_cast(values.dtype, result.dtype):  # a wider float needs no check
        result[...] = values
        return result
    if _cast_many_integers(values, result):
        return result
    with np.errstate(invalid="ignore", over="ignore"):
        np.copyto(result, values, casting="unsafe")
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


def _cast_many_integers(values: Array, result: Array) -> bool:
    if values.size < MANY or values.dtype.kind not in "iu" or result.dtype.kind not in "iu":
        return False
    from feedline.plan.stages.kernels import cast_integers

    return cast_integers(values.ravel(), result.reshape(-1))
