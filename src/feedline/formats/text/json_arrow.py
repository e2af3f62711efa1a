"""Parses JSON straight into Arrow arrays, for a conversion to shards that no Python code sees.

That is several times as fast as building dicts, lists and strings only to take them apart again, and needs no GIL.
It is used only for chunks where it gives exactly the same values: any other chunk is left to the ordinary parser.
"""

from typing import Any

import pyarrow as pa
from pyarrow import compute, json, types

from feedline.core import from_arrow
from feedline.core.columns import Columns
from feedline.core.ragged import Ragged
from feedline.core.schema import OBJECT, TEXT, Schema


def parse_to_arrow(lines: Ragged, schema: Schema, kinds: dict[str, Any]) -> Columns | None:
    """Columns of the plain types `kinds`, with Arrow arrays for objects and text. None if it cannot be sure."""
    try:
        expected = pa.schema([(name, _parsed_type(kind)) for name, kind in kinds.items()])
        reading = json.ReadOptions(use_threads=False, block_size=len(lines.values) + 1)
        parsing = json.ParseOptions(expected, newlines_in_values=True, unexpected_field_behavior="error")
        table = json.read_json(pa.BufferReader(pa.py_buffer(lines.values)), reading, parsing)
        table.validate(full=True)  # the parser lets invalid UTF-8 through
    except (pa.ArrowException, TypeError, OverflowError):
        return None
    arrays = {name: table.column(name).combine_chunks() for name in kinds}
    if table.num_rows != len(lines) or not all(map(_is_exact, arrays.values())):
        return None
    plain = {name: from_arrow.as_type(array, kinds[name]) for name, array in arrays.items()}
    return {
        name: array if schema[name] in (OBJECT, TEXT) else from_arrow.to_column(array, schema[name])
        for name, array in plain.items()
    }


def _parsed_type(kind: Any) -> Any:
    """The same type with the 32-bit offsets that the parser needs. Raises TypeError if JSON has no such values."""
    if types.is_large_list(kind):
        return pa.list_(_parsed_type(kind.value_type))
    if types.is_struct(kind) and kind.num_fields:
        return pa.struct([(field.name, _parsed_type(field.type)) for field in kind])
    if types.is_large_string(kind):
        return pa.string()
    if kind in (pa.bool_(), pa.int64(), pa.float64()):
        return kind
    raise TypeError(kind)


def _is_exact(array: Any) -> bool:
    """A null may have been a missing key, and a large float may have been an integer that was rounded."""
    if array.null_count:
        return False
    if types.is_struct(array.type):
        return all(map(_is_exact, array.flatten()))
    if types.is_list(array.type):
        return _is_exact(array.flatten())
    return not types.is_floating(array.type) or compute.all(compute.less(compute.abs(array), 2.0**53)).as_py() is True
