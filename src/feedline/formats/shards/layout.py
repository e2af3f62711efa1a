"""How columns lie in a shard. This is a stored format.

Each column is one or more parts, and each part has a checksum for every row. A part's rows are either all one size, or
a flat list of items each. A column's first part is the Arrow column of its name. An object column is instead one part
for each buffer of that Arrow column. Any other parts, and the checksums, are fields of one more Arrow column, HIDDEN.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core.columns import Blobs, Column
from feedline.core.errors import DataError, UsageError, each_row
from feedline.core.from_arrow import to_blobs
from feedline.core.lazy import lazy
from feedline.core.numbers import BFLOAT16
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.schema import BYTES, TEXT, Field, Schema, conform
from feedline.formats.shards.buffers import Buffer, buffers_of, put_together
from feedline.formats.shards.manifest import HIDDEN

CHECKSUMS = "checksums"
DIGEST = b"feedline.digest"
#: In the metadata of an Arrow column whose uint16 values are the bits of bfloat16 ones.
DTYPE = "feedline.dtype"
#: Arrow packs booleans into bits, and has neither complex numbers nor bfloat16.
_STORED_AS = {"bool": "uint8", "complex64": "float32", "complex128": "float64", BFLOAT16: "uint16"}


@dataclass(frozen=True)
class Part:
    column: str
    role: str | None  # None for what is in the Arrow column of that name, and not in HIDDEN
    field: Field
    buffer: Buffer | None = None  # which of an object column's buffers it is

    @property
    def name(self) -> str:
        return self.column if self.role is None else f"{self.column}.{self.role}"

    @property
    def description(self) -> str:
        """This goes into a shard's digest, so that the same bytes with another meaning have another one."""
        if self.buffer is None:
            return f"{self.name}: {self.field}"
        return f"{self.name}: {self.buffer.role} of {self.buffer.path}, {self.buffer.type}"

    @lazy
    def varies(self) -> bool:
        return not self.field.is_numeric or self.field.varying_axes > 0

    @lazy
    def item(self) -> np.dtype[Any]:
        return np.dtype(self.field.dtype if self.field.is_numeric else np.uint8)

    @lazy
    def item_shape(self) -> tuple[int, ...]:
        return tuple(size for size in self.field.shape if size is not None)

    @lazy
    def width(self) -> int:
        """The bytes in a row, or in each of its items if it varies."""
        return self.item.itemsize * math.prod(self.item_shape)


def parts_of(schema: Schema) -> list[Part]:
    return [part for name, field in schema.items() for part in _parts(name, field)]


def checksums_part(parts: Sequence[Part]) -> Part:
    return Part(HIDDEN, CHECKSUMS, Field("uint32", (len(parts),)))


def _parts(name: str, field: Field) -> list[Part]:
    if name.startswith(HIDDEN):
        raise UsageError(f"the column name {name!r} is reserved: rename it")
    if field.dtype == "object":
        if field.arrow_type is None:
            raise UsageError(
                f"column {name!r} holds objects of no declared type: cast it to a Field with an arrow_type"
            )
        parts = [Part(name, None, buffer.field, buffer) for buffer in buffers_of(field.arrow_type)]
        return [*parts, Part(name, "notes", TEXT)] if pa.types.is_nested(field.arrow_type) else parts
    if field == BYTES:
        return [Part(name, None, field), Part(name, "crop_index", BYTES)]
    if _is_list_of_strings(field):
        return _parts(name, _as_numbers(field))
    axes = field.varying_axes
    if axes < 2:
        return [Part(name, None, field)]
    flat = Part(name, None, Field(field.dtype, field.shape[axes - 1 :]))
    if field.nested:
        return [flat, *(Part(name, f"lengths{level}", Field("int64", (None,))) for level in range(1, axes))]
    return [flat, Part(name, "shapes", Field("int64", (axes,)))]


def split(column: Any, field: Field) -> list[Array | Ragged]:
    """The parts of a column that has the form of `field`. For an object column, see `split_objects`."""
    if field == TEXT and isinstance(column, pa.LargeStringArray):
        return [to_blobs(column).data]
    if field == TEXT:
        try:
            encoded = list(map(str.encode, column))
        except UnicodeError:  # the slower way names the row
            encoded = each_row(len(column), lambda row: _utf8(column[row]))
        return [Blobs.from_rows(encoded).data]
    if field == BYTES:
        blobs = column if isinstance(column, Blobs) else Blobs.from_rows(column)
        return [blobs.data, blobs.crop_index_or_blanks()]
    if _is_list_of_strings(field):
        rows = each_row(len(column), lambda row: _strings_to_numbers(column[row]))
        return split(conform("", rows, _as_numbers(field)), _as_numbers(field))
    lengths = []
    while field.nested and isinstance(column.values, Ragged):
        lengths.append(Ragged(column.values.lengths, column.offsets))
        column = Ragged(column.values.values, column.values.offsets[column.offsets])
    if field.varying_axes > 1 and not field.nested:
        return [Ragged(column.values, column.offsets), column.shapes]
    return [column, *lengths]


def join(parts: Sequence[Any], field: Field) -> Column:
    """The column that `split` made these parts from."""
    flat, *others = parts
    if not others and field.is_numeric:
        return flat  # type: ignore[no-any-return]
    if field == TEXT:
        return [value.decode(errors="replace") for value in Blobs(flat)]
    if field == BYTES:
        return Blobs(flat, others[0])
    if _is_list_of_strings(field):
        return _numbers_to_strings(join(parts, _as_numbers(field)), field)  # type: ignore[no-any-return]
    if not field.nested:
        return Ragged(flat.values, flat.offsets, others[0]).checked()
    values = flat.values
    for lengths in reversed(others):
        values = Ragged(values, offsets_of(lengths.values))
    return Ragged(values, others[0].offsets).checked()


def _is_list_of_strings(field: Field) -> bool:
    return not field.is_numeric and bool(field.shape)


def _as_numbers(field: Field) -> Field:
    return Field("uint8", (*field.shape, None), nested=True)


def _strings_to_numbers(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_strings_to_numbers(item) for item in value]
    return np.frombuffer(_utf8(value) if isinstance(value, str) else value, np.uint8)


def _numbers_to_strings(value: Any, field: Field) -> Any:
    if isinstance(value, Ragged):
        return [_numbers_to_strings(item, field) for item in value]
    return value.tobytes().decode(errors="replace") if field.dtype == "text" else value.tobytes()


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeError as error:
        raise DataError(f"its text is not valid Unicode: {error}") from None


def to_record_batch(parts: Sequence[Part], values: Sequence[Array | Ragged]) -> Any:
    """One block, from the rows of each part. `parts` ends with the checksums."""
    shown, hidden, remaining = {}, {}, iter(values)
    for part in parts:
        if part.role:
            hidden[part.name] = _to_arrow(part, next(remaining))
        elif part.buffer is None:
            shown[part.name] = _to_arrow(part, next(remaining))
        elif part.name not in shown:  # this takes the rows of all of the column's buffers
            shown[part.name] = put_together(part.buffer.type, remaining)  # type: ignore[arg-type]
    shown[HIDDEN] = pa.StructArray.from_arrays(list(hidden.values()), list(hidden))
    marked = {part.name: {DTYPE: BFLOAT16} for part in parts if part.field.dtype == BFLOAT16}
    schema = pa.schema([pa.field(name, array.type, metadata=marked.get(name)) for name, array in shown.items()])
    return pa.record_batch(list(shown.values()), schema=schema)


def arrow_schema(parts: Sequence[Part]) -> Any:
    nothing = [np.empty((0, *part.item_shape), part.item) for part in parts]
    rows = [Ragged(a, offsets_of([])) if part.varies else a for part, a in zip(parts, nothing, strict=True)]
    return to_record_batch(parts, rows).schema


def stored_parts(batch: Any, parts: Sequence[Part]) -> Iterator[Any]:
    """Each part's Arrow array in a block, or its Arrow buffer if it is one."""
    columns = iter(batch.columns)
    extras = batch.column(HIDDEN)
    hidden = (extras.field(index) for index in range(extras.type.num_fields))
    for part in parts:
        if part.buffer is None:
            yield next(hidden if part.role else columns)
            continue
        if not part.buffer.path and part.buffer.role == "validity":
            buffers = iter(next(columns).buffers())
        yield next(buffers)


def _to_arrow(part: Part, rows: Array | Ragged) -> Any:
    if not isinstance(rows, Ragged):
        return _fixed_to_arrow(rows)
    offsets = pa.py_buffer(np.ascontiguousarray(rows.offsets))
    if not part.field.is_numeric:
        kind = pa.large_string() if part.field == TEXT else pa.large_binary()
        return pa.Array.from_buffers(kind, len(rows), [None, offsets, pa.py_buffer(rows.values)])
    items = _fixed_to_arrow(rows.values)
    return pa.Array.from_buffers(pa.large_list(items.type), len(rows), [None, offsets], children=[items])


def _fixed_to_arrow(rows: Array) -> Any:
    rows = np.ascontiguousarray(rows)
    stored = _STORED_AS.get(rows.dtype.name, rows.dtype.name)
    shape = (*rows.shape, 2) if rows.dtype.kind == "c" else rows.shape
    flat = rows.reshape(-1).view(stored)
    array = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(flat)])
    for axis in reversed(range(1, len(shape))):
        count = math.prod(shape[:axis])
        array = pa.Array.from_buffers(pa.list_(array.type, shape[axis]), count, [None], children=[array])
    return array
