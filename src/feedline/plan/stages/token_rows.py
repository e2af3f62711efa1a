"""Refuses `ids + [eos]` on a row that is an array, where NumPy would add to every token and the user means to append.

The same column is a list straight from a tokenizer and an array once it is stored, so a correct program could
otherwise go wrong with no sign.
"""

from typing import Any

import numpy as np

from feedline.core.columns import Column
from feedline.core.errors import UsageError
from feedline.core.ragged import Ragged


class _Tokens(np.ndarray[Any, Any]):
    """A row of integers while a function has it. Its slices are of this class too, but not what is computed from it."""

    __array_priority__ = -1.0

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if not array.ndim else array.view(np.ndarray)

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))

    def __add__(self, other: Any) -> Any:
        return super().__add__(_checked(other))

    def __radd__(self, other: Any) -> Any:
        return super().__radd__(_checked(other))

    def __iadd__(self, other: Any) -> Any:
        return super().__iadd__(_checked(other))


def _checked(other: Any) -> Any:
    """NumPy itself refuses most lists of other lengths."""
    if type(other) is list and len(other) == 1:
        raise UsageError(
            f"this row is a NumPy array, so + {other} would add to each of its values: to join them, use "
            f"row.tolist() + {other} or np.concatenate. To add, leave out the brackets"
        )
    return other


def has_token_rows(column: Column) -> bool:
    """Whether its rows are arrays of integers with one axis, judging by the first."""
    if not isinstance(column, np.ndarray | Ragged | list) or not len(column):
        return False
    first = column[0]
    return type(first) is np.ndarray and first.ndim == 1 and first.dtype.kind in "iu"


def guarded(column: Column) -> list[Any]:
    return [row.view(_Tokens) if type(row) is np.ndarray else row for row in column]


def unguarded(column: Column) -> list[Any]:
    return [row.view(np.ndarray) if type(row) is _Tokens else row for row in column]
