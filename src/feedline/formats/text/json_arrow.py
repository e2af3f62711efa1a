"""Parses JSON straight into Arrow arrays, for lists of numbers, and for a conversion that no Python code sees.

That is many times as fast as building dicts, lists and strings only to take them apart again, and needs no GIL.
It is used only for chunks where it gives exactly the same values: any other chunk is left to the ordinary parser.
"""

from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from feedline.core import memory
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.formats.text import json_kernels
from feedline.formats.text.json_kernels import ANY, BOOL, FLOAT, INTEGER, LIST, NULL, STRUCT, TEXT

_LEAVES = {pa.large_string(): TEXT, pa.int64(): INTEGER, pa.float64(): FLOAT, pa.bool_(): BOOL, pa.null(): NULL}


class ArrowParser:
    """For records whose keys have these plain types. Keys with no type, or one that JSON lacks, are passed over."""

    def __init__(self, kinds: dict[str, Any]) -> None:
        self._kinds = {name: kind if _is_json(kind) else None for name, kind in kinds.items()}
        #: If not, what is passed over may be invalid.
        self.checks_all = all(kind is not None for kind in self._kinds.values())
        rows, keys = list[list[int]](), bytearray()

        def add(name: str, code: int, children: Collection[tuple[str, Any]], parent: int) -> None:
            number, key = len(rows), name.encode(errors="surrogatepass")
            rows.append([code, parent, 0, len(children), len(keys), len(key)])
            keys.extend(key)
            for inner, kind in children:
                add(inner, _code(kind), [(field.name, field.type) for field in _fields(kind)], number)
            rows[number][json_kernels.STOP] = len(rows)

        add("", STRUCT, self._kinds.items(), -1)
        self._nodes, self._keys = np.array(rows, np.int64), np.frombuffer(keys, np.uint8)

    def parse(self, lines: Ragged) -> dict[str, Any]:
        """An array for each key, or None for one that is passed over. It is empty if some record does not fit."""
        data, nodes = lines.values, self._nodes
        text = memory.empty((len(data) + json_kernels.SPARE_BYTES,), np.uint8)
        # A value takes two bytes or more, unless it is implied by a missing key. Unused memory is never touched.
        tape = memory.empty((len(data) // 2 + (len(lines) + 2) * len(nodes), 2), np.int64)
        count = json_kernels.parse(data, data.ctypes.data, lines.offsets, nodes, self._keys, text, tape)
        if count == json_kernels.FAILED:
            return {}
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
            return {}


def _code(kind: Any) -> int:
    if kind is None:
        return ANY
    return STRUCT if types.is_struct(kind) else LIST if types.is_large_list(kind) else _LEAVES.get(kind, ANY)


def _fields(kind: Any) -> list[Any]:
    return [] if kind is None else [kind.field(number) for number in range(kind.num_fields)]


def _is_json(kind: Any) -> bool:
    return _code(kind) != ANY and all(_is_json(field.type) for field in _fields(kind))


def _array(kind: Any, parts: Iterator[tuple[Array, Array, Array]]) -> Any:
    """The array of the next node, which takes those of its descendants too."""
    values, is_valid, text = next(parts)
    if kind is None or types.is_null(kind):
        return None if kind is None else pa.nulls(len(values))
    own: list[Any] = [] if types.is_struct(kind) else [values]
    if types.is_boolean(kind):
        own = [np.packbits(values, bitorder="little")]
    elif types.is_large_list(kind) or types.is_large_string(kind):
        own = [offsets_of(values)] if kind.num_fields else [offsets_of(values), text]
    validity = None if is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    children = [_array(field.type, parts) for field in _fields(kind)]
    array = pa.Array.from_buffers(kind, len(values), [validity, *map(pa.py_buffer, own)], children=children or None)
    if types.is_large_string(kind):
        array.validate(full=True)  # which checks its UTF-8
    return array
