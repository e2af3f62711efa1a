"""Takes an array of any plain Arrow type apart into its buffers, row by row, and puts it together again.

Each buffer becomes a Ragged with one row for each record, so it is checksummed, cut and joined like any list column.
Bits become bytes and offsets become lengths, so that a row does not depend on its place. This is a stored format.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pyarrow import types

from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.schema import Field
from feedline.formats.shards.python_values import MAX_DEPTH, offset_type


@dataclass(frozen=True)
class Buffer:
    """One of the buffers of an array of `type`, which lies at `path` within its column's type."""

    path: tuple[str, ...]
    type: Any
    role: Literal["validity", "offsets", "values"]

    @property
    def holds_bits(self) -> bool:
        return self.role == "validity" or types.is_boolean(self.type)

    @property
    def field(self) -> Field:
        """The form of a record's share of it."""
        if self.role == "offsets":
            return Field("int64", (None,))
        is_bytes = self.holds_bits or _is_string(self.type)
        return Field("uint8", (None,) if is_bytes else (None, getattr(self.type, "storage_type", self.type).byte_width))

    @property
    def offset_dtype(self) -> np.dtype[Any]:
        return np.dtype(str(offset_type(self.type)))


def buffers_of(kind: Any, path: tuple[str, ...] = ()) -> Iterator[Buffer]:
    """In the order of Arrow's `Array.buffers`. Raises ValueError for a type that shards do not hold."""
    if not _is_stored(kind) or len(path) > 2 * MAX_DEPTH:
        raise ValueError(f"shards do not hold {kind}")
    yield Buffer(path, kind, "validity")
    if has_offsets(kind):
        yield Buffer(path, kind, "offsets")
    if has_values(kind):
        yield Buffer(path, kind, "values")
    for child in children_of(kind):
        yield from buffers_of(child.type, (*path, child.name))


def children_of(kind: Any) -> list[Any]:
    return [kind.field(index) for index in range(kind.num_fields)]


def has_offsets(kind: Any) -> bool:
    return bool(_is_string(kind) or types.is_large_list(kind) or types.is_map(kind))


def has_values(kind: Any) -> bool:
    return not (types.is_nested(kind) or types.is_null(kind))


def _is_string(kind: Any) -> bool:
    return bool(types.is_large_string(kind) or types.is_large_binary(kind))


def _is_stored(kind: Any) -> bool:
    if types.is_struct(kind):
        return len({child.name for child in kind}) == len(kind)
    is_single = types.is_primitive(kind) or types.is_null(kind) or types.is_decimal(kind) or kind == pa.uuid()
    return bool(is_single or has_offsets(kind) or types.is_fixed_size_list(kind))


def take_apart(array: Any) -> list[Ragged]:
    """One Ragged for each of `buffers_of` its type. The array must not be a slice."""
    return list(_take_apart(array.type, iter(array.buffers()), np.arange(len(array) + 1)))


def _take_apart(kind: Any, memory: Iterator[Any], bounds: Array) -> Iterator[Ragged]:
    """Record i has the items `bounds[i]:bounds[i + 1]` of this array."""
    count, validity = int(bounds[-1]), next(memory)
    is_valid = np.full(count, not types.is_null(kind), np.uint8) if validity is None else _bits(validity, count)
    yield Ragged(is_valid, bounds)
    if has_offsets(kind):
        offsets = np.frombuffer(next(memory), Buffer((), kind, "offsets").offset_dtype, count + 1).astype(np.int64)
        yield Ragged(np.diff(offsets), bounds)
        bounds = offsets[bounds]
    if types.is_boolean(kind):
        yield Ragged(_bits(next(memory) or b"", count), bounds)
    elif has_values(kind):
        shape = (int(bounds[-1]), *filter(None, Buffer((), kind, "values").field.shape))
        yield Ragged(np.frombuffer(next(memory) or b"", np.uint8, np.prod(shape)).reshape(shape), bounds)
    for child in children_of(kind):
        yield from _take_apart(child.type, memory, bounds * getattr(kind, "list_size", 1))


def _bits(buffer: Any, count: int) -> Array:
    return np.unpackbits(np.frombuffer(buffer, np.uint8), count=count, bitorder="little")


def put_together(kind: Any, rows: Iterator[Ragged]) -> Any:
    """The array that `take_apart` made the next of `rows` from."""
    is_valid = next(rows).values
    if types.is_null(kind):
        return pa.nulls(len(is_valid))
    memory = [None if is_valid.all() else np.packbits(is_valid, bitorder="little")]
    if has_offsets(kind):
        memory.append(offsets_of(next(rows).values).astype(Buffer((), kind, "offsets").offset_dtype))
    if has_values(kind):
        values = next(rows).values
        memory.append(np.packbits(values, bitorder="little") if types.is_boolean(kind) else values.reshape(-1))
    children = [put_together(child.type, rows) for child in children_of(kind)]
    buffers = [pa.py_buffer(each) if isinstance(each, np.ndarray) else each for each in memory]
    if types.is_map(kind) and (children[0].null_count or children[0].field(0).null_count):
        raise ValueError("a map has a null key")  # Arrow would abort the process
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(pa.Array.from_buffers(kind.storage_type, len(is_valid), buffers))
    return pa.Array.from_buffers(kind, len(is_valid), buffers, children=children or None)
