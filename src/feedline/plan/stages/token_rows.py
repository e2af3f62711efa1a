"""Refuses what goes wrong with no sign when a row of tokens is an array, and the user's code was written for a list.

The same column is a list straight from a tokenizer and an array once it is stored. On an array, `ids + [eos]` adds to
every token, and `np.where(mask, ids, -100)` wraps around if the type is unsigned.
"""

from operator import is_
from typing import Any

import numpy as np

from feedline.core.columns import Column, Columns
from feedline.core.errors import UsageError
from feedline.core.ragged import Ragged

#: NumPy's functions that cast a constant to the array's type without checking it.
_UNCHECKED = (np.where, np.pad, np.full_like)
#: Two slices of one column that are apart and this long are a head and a tail. Shorter ones may be parts of a box.
_LEAST_HEAD = 16


class _Tokens(np.ndarray[Any, Any]):
    """Numbers while a function has them. Their slices are of this class too, but not what is computed from them."""

    __array_priority__ = -1.0

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if not array.ndim else array.view(np.ndarray)

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))

    def __add__(self, other: Any) -> Any:
        return super().__add__(self._checked(other))

    def __radd__(self, other: Any) -> Any:
        return super().__radd__(self._checked(other))

    def __iadd__(self, other: Any) -> Any:
        return super().__iadd__(self._checked(other))

    def _checked(self, other: Any) -> Any:
        if self.ndim == 1 and _is_meant_to_join(self, other):
            raise UsageError(
                f"this row is a NumPy array, so + {other!r:.40} would add to its values: to join them, use "
                "row.tolist() + [...] or np.concatenate. To add, give a number, or use np.add"
            )
        return other


def _is_meant_to_join(row: _Tokens, other: Any) -> bool:
    """NumPy itself refuses most other lengths. Adding a list of differing numbers is taken to be meant."""
    is_list, are_integers = type(other) is list, row.dtype.kind in "iu"
    if not (is_list or (isinstance(other, _Tokens) and other.ndim == 1)):
        return False
    if len(row) != len(other):
        return 1 in (len(row), len(other)) and (is_list or are_integers)
    if is_list:  # padding may be as long as the row
        return len(other) == 1 or (are_integers and len(other) > 1 and other[1:] == other[:-1])
    are_apart = _owner(row) is _owner(other) and not np.may_share_memory(row, other)
    return are_integers and len(row) >= _LEAST_HEAD and are_apart


def _owner(array: Any) -> Any:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


class _UnsignedTokens(_Tokens):
    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _UNCHECKED and self.dtype.kind == "u" and "dtype" not in kwargs:
            _check_not_negative(function, self.dtype, [*args[1:], *kwargs.values()])
        return super().__array_function__(function, types, args, kwargs)


def _check_not_negative(function: Any, dtype: Any, arguments: list[Any]) -> None:
    if function is np.where and not any(isinstance(value, _UnsignedTokens) for value in arguments):
        return  # it is only the condition
    values = (value for each in arguments for value in (each if type(each) is tuple else (each,)))
    for negative in (value for value in values if type(value) is int and value < 0):
        raise UsageError(
            f"this row is {dtype}, in which np.{function.__name__} would turn {negative} into a large number: "
            "use row.astype(np.int64), or cast the column first"
        )


def has_token_rows(column: Column) -> bool:
    """Whether its rows are arrays of numbers with one axis, or a Ragged of those, judging by the first."""
    if isinstance(column, np.ndarray):  # which must be quick, since a table may have thousands
        return column.ndim == 2 and column.dtype.kind in "iufb"
    if not isinstance(column, Ragged | list) or not len(column):
        return False
    first = column[0]
    first = first.leaves if isinstance(first, Ragged) else first
    return type(first) is np.ndarray and first.ndim == 1 and first.dtype.kind in "iufb"


def guarded(value: Any) -> Any:
    """A view of a column, or of one of its rows."""
    if type(value) is np.ndarray:
        return value.view(_UnsignedTokens if value.dtype.kind == "u" else _Tokens)
    if type(value) is Ragged:
        return value.with_leaves(guarded(value.leaves))
    return [guarded(row) if type(row) is not list else row for row in value] if type(value) is list else value


def unguarded(value: Any) -> Any:
    """What a function returned for a column or a row, with plain arrays again."""
    if isinstance(value, _Tokens):
        return value.view(np.ndarray)
    if type(value) is Ragged and isinstance(value.leaves, _Tokens):
        return value.with_leaves(unguarded(value.leaves))
    if type(value) is list and any(isinstance(row, _Tokens | Ragged) for row in value):
        return [unguarded(row) if type(row) is not list else row for row in value]
    return value


def check_not_repeated(given: Columns, returned: Columns) -> None:
    """The other way round, a batch's column of numbers is a list if it has nulls, and `column * 2` then repeats it."""
    for name, column in given.items():
        if type(column) is list and column and isinstance(column[0], int | float | None):
            count, lists = len(column), (rows for rows in returned.values() if type(rows) is list)
            longer = [rows for rows in lists if len(rows) > count and all(map(is_, rows, column))]
            if longer and any(np.shape(rows)[:1] == (count,) for rows in returned.values() if type(rows) is np.ndarray):
                raise UsageError(
                    f"{name!r} has nulls, so it is a list, which * and + make longer: "
                    f"open it with nulls={{{name!r}: ...}}, or use np.array(batch[{name!r}], float)"
                )
