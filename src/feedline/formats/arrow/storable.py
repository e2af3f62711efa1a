"""Lets a conversion to shards store Arrow's arrays as they are, where Python's values would give the same bytes."""

from typing import Any

import pyarrow as pa
from pyarrow import types


def storable(array: Any) -> Any:
    """An array that has just been gathered, with nothing left under its nulls. None if it must pass through Python."""
    if not (_is_simple(array.type) or _is_simple_throughout(array)):
        return None
    try:
        array.validate(full=True)
    except pa.ArrowException:  # the other way names the row
        return None
    if not array.null_count:
        return array
    blank = pa.scalar("" if types.is_large_string(array.type) else 0).cast(array.type)
    return pa.Array.from_buffers(array.type, len(array), array.buffers()[:1] + array.fill_null(blank).buffers()[1:])


def _is_simple(kind: Any) -> bool:
    return bool(types.is_integer(kind) or kind in (pa.large_string(), pa.bool_(), pa.float32(), pa.float64()))


def _is_simple_throughout(array: Any) -> bool:
    if array.null_count:
        return False
    if types.is_struct(array.type):
        return all(map(_is_simple_throughout, array.flatten()))
    return _is_simple_throughout(array.flatten()) if types.is_large_list(array.type) else _is_simple(array.type)
