"""Finds records with nulls, so that a column's form is not inferred only from records that have none."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.core.columns import Columns
from feedline.core.errors import RowError
from feedline.core.source import Picks

#: The first records are searched in steps that end at these.
_STOPS = (0, 64, 1024, 4096, 16384)


def rows_with_nulls(read: Callable[[Picks, Sequence[str]], Columns], names: Sequence[str], length: int) -> list[int]:
    """For each column in `names` of numbers or lists of them, the first row with a null, if it is early."""
    rows: set[int] = set()
    for start, stop in pairwise(np.minimum(_STOPS, length).tolist()):
        if names and start < stop:
            with suppress(RowError):
                columns = read(Picks.of(np.arange(start, stop)), names)
                columns = {name: columns[name] for name in names if _holds_numbers(columns[name])}
                firsts = {name: _first_null(column) for name, column in columns.items()}
                rows |= {start + row for row in firsts.values() if row is not None}
                names = [name for name, row in firsts.items() if row is None]
    return sorted(rows)


def _holds_numbers(values: Any) -> bool:
    first = next((value for value in values if value is not None and (type(value) is not list or value)), 0)
    return _holds_numbers(first) if type(first) is list else type(first) in (int, float, bool)


def _first_null(values: Any) -> int | None:
    return next((row for row, value in enumerate(values) if _has_null(value)), None)


def _has_null(value: Any) -> bool:
    return any(item is None for item in value) if type(value) is list else value is None
