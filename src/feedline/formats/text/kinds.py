"""The kinds of value that a column of a text file has been seen to hold, and the type that holds them all exactly.

A column's kinds are the bits below. Those of the items of its lists are shifted left by `LEVEL` bits, those of their
items by twice that, and so on. So `|` combines what was seen in different records or files.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from types import NoneType
from typing import Any

import pyarrow as pa

from feedline.core import from_arrow
from feedline.core.errors import DataError, UsageError

NULL, BOOL, INTEGER, FLOAT, TEXT, LIST, STRUCT = (1 << bit for bit in range(7))
#: These come with INTEGER: one that is negative, or past what float64, int64 or both 64-bit types hold exactly.
NEGATIVE, PAST_FLOAT, PAST_INT64, PAST_64_BITS = (1 << bit for bit in range(7, 11))
#: In CSV, a word such as "NA". It is a null among numbers, and text among text.
MISSING = 1 << 11
LEVEL = 12
#: Lists that are nested deeper stay Python lists.
MAX_LEVELS = 8
_SORTS = BOOL | INTEGER | FLOAT | TEXT | LIST | STRUCT
_BITS = {NoneType: NULL, bool: BOOL, int: INTEGER, float: FLOAT, str: TEXT, list: LIST, dict: STRUCT}


def kinds_of(values: Sequence[Any], levels: int = MAX_LEVELS) -> int:
    """The kinds of some values that were parsed from JSON."""
    classes = set(map(type, values))
    kinds = sum(_BITS[each] for each in classes)

    def only(wanted: type) -> Sequence[Any]:
        return values if len(classes) == 1 else [value for value in values if type(value) is wanted]

    if int in classes:
        least, most = min(integers := only(int)), max(integers)
        kinds |= NEGATIVE * (least < 0) | PAST_FLOAT * (max(-least, most) > 2**53) | PAST_INT64 * (most >= 2**63)
        kinds |= PAST_64_BITS * (least < -(2**63) or most >= 2**64)
    if list in classes:
        kinds |= (kinds_of(list(chain.from_iterable(only(list))), levels - 1) if levels else STRUCT) << LEVEL
    return kinds


def has_nulls(kinds: int) -> bool:
    """Whether a value, or an item of a list at any depth, is null."""
    return bool(kinds and (kinds & NULL or has_nulls(kinds >> LEVEL)))


def arrow_type(kinds: int) -> Any:
    """The plain type that holds all such values exactly, or None if there is none. Structs count as having none."""
    sorts = kinds & _SORTS
    if sorts == LIST:
        return None if (items := arrow_type(kinds >> LEVEL)) is None else pa.large_list(items)
    if sorts == INTEGER and not kinds & PAST_64_BITS:
        return pa.int64() if not kinds & PAST_INT64 else None if kinds & NEGATIVE else pa.uint64()
    if sorts in (FLOAT, FLOAT | INTEGER):
        return None if kinds & PAST_FLOAT else pa.float64()
    return {0: pa.null(), BOOL: pa.bool_(), TEXT: pa.large_string()}.get(sorts)


def with_stand_in(kinds: int, stand_in: Any) -> int:
    """NaN makes a column of integers one of floats."""
    return kinds | FLOAT if kinds & INTEGER and from_arrow.is_nan(stand_in) else kinds


def checked_nulls(nulls: object) -> Mapping[str, Any]:
    if not isinstance(nulls, Mapping | None):
        raise UsageError(f"nulls must give a stand-in for each column, as in nulls={{'x': 0}}, not {nulls!r}")
    return nulls or {}


def typed_column(name: str, kind: Any, nulls: Mapping[str, Any]) -> from_arrow.ArrowColumn:
    """One column of an Arrow type, with its stand-in if `nulls` has one."""
    try:
        schema = pa.schema([(name, kind)])
    except UnicodeEncodeError:
        raise DataError(f"the key {name!r} has a lone surrogate, which no column's name may have") from None
    return from_arrow.select(schema, None, {name: nulls[name]} if name in nulls else None)[name]


def filled_cells(column: from_arrow.ArrowColumn, cells: Any) -> Any:
    """With the stand-in for nulls, and also for "nan", which is how NumPy and MATLAB write a missing value."""
    if column.stand_in is None or not pa.types.is_floating(cells.type):
        return column.filled(cells)
    from pyarrow import compute  # only now, since it is slow to load

    return compute.if_else(cells.is_null(nan_is_null=True), column.stand_in, cells)
