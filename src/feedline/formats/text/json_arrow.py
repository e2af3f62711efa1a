"""Parses JSON straight into Arrow arrays, for lists of numbers, and for a conversion that no Python code sees.

That is many times as fast as building dicts, lists and strings only to take them apart again, and needs no GIL.
It is used only for chunks where it gives exactly the same values: any other chunk is left to the ordinary parser.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from feedline.core import memory
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.formats.text import json_kernels
from feedline.formats.text.json_kernels import BOOL, FLOAT, INTEGER, LIST, NULL, STRUCT, TEXT

_LEAVES = {pa.large_string(): TEXT, pa.int64(): INTEGER, pa.float64(): FLOAT, pa.bool_(): BOOL, pa.null(): NULL}


def parser_for(kinds: dict[str, Any]) -> "ArrowParser | None":
    """For records whose keys have these plain types. None if one has no type, or JSON has no values of it."""
    try:
        return ArrowParser(kinds) if all(kind is not None for kind in kinds.values()) else None
    except TypeError:
        return None


class ArrowParser:
    def __init__(self, kinds: dict[str, Any]) -> None:
        self._kinds, rows, keys = kinds, list[list[int]](), bytearray()

        def add(name: str, kind: Any, parent: int) -> None:
            code = STRUCT if types.is_struct(kind) else LIST if types.is_large_list(kind) else _LEAVES.get(kind)
            if code is None:
                raise TypeError(kind)
            number, key = len(rows), name.encode(errors="surrogatepass")
            rows.append([code, parent, 0, kind.num_fields, len(keys), len(key)])
            keys.extend(key)
            for child in map(kind.field, range(kind.num_fields)):
                add(child.name, child.type, number)
            rows[number][json_kernels.STOP] = len(rows)

        add("", pa.struct(kinds), -1)
        self._nodes, self._keys = np.array(rows, np.int64), np.frombuffer(keys, np.uint8)

    def parse(self, lines: Ragged) -> dict[str, Any] | None:
        """An array for each key, or None if some record does not fit."""
        data, nodes = lines.values, self._nodes
        text = memory.empty((len(data) + json_kernels.SPARE_BYTES,), np.uint8)
        # A value takes two bytes or more, unless it is implied by a missing key. Unused memory is never touched.
        tape = memory.empty((len(data) // 2 + (len(lines) + 2) * len(nodes), 2), np.int64)
        count = json_kernels.parse(data, data.ctypes.data, lines.offsets, nodes, self._keys, text, tape)
        if count == json_kernels.FAILED:
            return None
        values, is_valid = memory.empty((count,), np.int64), memory.empty((count,), np.uint8)
        strings = memory.empty(data.shape, np.uint8)
        bounds = json_kernels.sort_by_node(nodes, tape[:count], text, values, is_valid, strings)[1:].tolist()
        parts = (
            (values[first:stop], is_valid[first:stop], strings[start:end])
            for (first, start), (stop, end) in pairwise(bounds)
        )
        try:
            return {name: _array(kind, parts) for name, kind in self._kinds.items()}
        except pa.ArrowInvalid:
            return None


def _array(kind: Any, parts: Iterator[tuple[Array, Array, Array]]) -> Any:
    """The array of the next node, which takes those of its descendants too."""
    values, is_valid, text = next(parts)
    if types.is_null(kind):
        return pa.nulls(len(values))
    own: list[Any] = [] if types.is_struct(kind) else [values]
    if types.is_boolean(kind):
        own = [np.packbits(values, bitorder="little")]
    elif types.is_large_list(kind) or types.is_large_string(kind):
        own = [offsets_of(values)] if kind.num_fields else [offsets_of(values), text]
    validity = None if is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    children = [_array(kind.field(number).type, parts) for number in range(kind.num_fields)]
    array = pa.Array.from_buffers(kind, len(values), [validity, *map(pa.py_buffer, own)], children=children or None)
    if types.is_large_string(kind):
        array.validate(full=True)  # which checks its UTF-8
    return array
