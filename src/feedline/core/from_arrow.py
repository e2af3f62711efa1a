"""Turns Arrow's types into Fields, and its arrays into columns. This imports pyarrow, so import it late.

Arrow has several encodings of the same values. `plain_type` picks one, which every other function here expects,
and `as_type` converts an array to it. A format needs only:

    chosen = select(schema, columns, nulls)         # or select_from_files, for schemas that may differ
    array = chosen[name].array(table)               # plain, with nulls replaced by their stand-in
    field = chosen[name].field(has_nulls(array))    # decide this once, for all of the data
    column = to_column(array, field)
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from feedline.core.columns import Blobs, Column
from feedline.core.errors import DataError, RowError, UsageError, check_columns, quoted
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.schema import BYTES, OBJECT, TEXT, Field, stored_field

#: A column's name, and then the name of a field at each level of structs.
FieldPath: TypeAlias = tuple[str, ...]

_HUGGING_FACE_ARRAYS = {f"datasets.features.features.Array{axes}DExtensionType" for axes in range(2, 6)}
_UUID = "arrow.uuid"
_MANY_STRINGS = 256
_MISFITS = (pa.ArrowException, TypeError, ValueError, OverflowError)


@dataclass(frozen=True)
class ArrowColumn:
    """A selected column: where it is in a table, its plain type, and what replaces its nulls."""

    path: FieldPath
    type: Any
    stand_in: Any = None

    def field(self, has_nulls: bool) -> Field:
        """Its Field, given whether any record of the dataset still has a null in it."""
        field = OBJECT if has_nulls else field_of_type(self.type)
        return Field("object", arrow_type=self.type) if field == OBJECT else field  # so that shards keep the type

    def array(self, table: Any) -> Any:
        """Its values in a Table or a RecordBatch, as one array. They are null if the table lacks the column."""
        parts = [as_type(chunk, self.type) for chunk in values_at(table, self.path)]
        return self.filled(parts[0] if len(parts) == 1 else pa.concat_arrays(parts))

    def filled(self, array: Any) -> Any:
        return array if self.stand_in is None else _filled(array, self.stand_in)


def select(
    schema: Any, columns: Sequence[str] | None = None, nulls: Mapping[str, Any] | None = None
) -> dict[str, ArrowColumn]:
    """The columns that `columns=` names (None for all), with the stand-ins that `nulls=` gives."""
    return select_from_files([("the table", schema)], columns, nulls)


def select_from_files(
    schemas: Sequence[tuple[object, Any]], columns: Sequence[str] | None = None, nulls: Mapping[str, Any] | None = None
) -> dict[str, ArrowColumn]:
    """`select` for pairs of a file's name and its schema. Only the selected columns must have types that agree."""
    present = list(dict.fromkeys(name for _, schema in schemas for name in schema.names))
    if not isinstance(nulls, Mapping | None):
        raise UsageError(f"nulls must give a stand-in for each column, as in nulls={{'x': 0}}, not {nulls!r}")
    nulls = nulls or {}
    names = present if columns is None else columns
    for name in nulls:
        if not any(path_of(schema, name) for _, schema in schemas):
            check_columns([name], present)
    for name in set(nulls).difference(names, present):
        if name.split(".")[0] in names:
            raise UsageError(f"nulls names the field {name!r}: select it too, as with columns=[{name!r}]")
    chosen = {}
    for name in names:
        paths = [path_of(schema, name) for _, schema in schemas]
        if (path := next(filter(None, paths), None)) is None:
            raise UsageError(f"unknown column {name!r}: choose from {quoted(present)}")
        found = [(file, field_at(schema, path, file)) for file, schema in schemas]
        kind = _common_type(name, [(file, plain_type(field)) for file, field in found if field is not None])
        chosen[name] = _with_stand_in(name, path, kind, nulls[name]) if name in nulls else ArrowColumn(path, kind)
    return chosen


def path_of(fields: Any, name: str) -> FieldPath | None:
    """Where a name such as "meta.lang" leads in a schema or a struct type. A column may have dots in its own name."""
    if not isinstance(name, str):
        return None
    if fields.get_all_field_indices(name):
        return (name,)
    for cut in (at for at, letter in enumerate(name) if letter == "."):
        index = fields.get_field_index(name[:cut])
        is_struct = index >= 0 and types.is_struct(fields[index].type)
        if is_struct and (rest := path_of(fields[index].type, name[cut + 1 :])):
            return (name[:cut], *rest)
    return None


def field_at(schema: Any, path: FieldPath, file: object = "the table") -> Any:
    """The Arrow field at `path`, or None if there is none."""
    fields, field = schema, None
    for name in path:
        indices = fields.get_all_field_indices(name) if isinstance(fields, pa.Schema | pa.StructType) else []
        if len(indices) > 1:
            raise DataError(f"{file} has two columns of one name, {name!r}")
        if not indices:
            return None
        field = fields[indices[0]]
        fields = field.type
    return field


def values_at(table: Any, path: FieldPath) -> list[Any]:
    """A column or field of a Table or a RecordBatch, as one or more arrays. They are null if the table lacks it."""
    if table.schema.get_field_index(path[0]) < 0 or not table.num_rows:
        return [pa.nulls(table.num_rows)]
    column = table.column(path[0])
    return [_field_at(chunk, path[1:]) for chunk in getattr(column, "chunks", [column])]


def _field_at(array: Any, path: FieldPath) -> Any:
    for name in path:
        index = array.type.get_field_index(name) if types.is_struct(array.type) else -1
        array = array.flatten()[index] if index >= 0 else pa.nulls(len(array))
    return array


def _common_type(name: str, kinds: Iterable[tuple[object, Any]]) -> Any:
    (first, common), *others = kinds
    for file, kind in others:
        if kind == common:
            continue
        try:
            both = [pa.schema([(name, common)]), pa.schema([(name, kind)])]
            common = pa.unify_schemas(both, promote_options="permissive")[0].type
        except pa.ArrowException:
            raise DataError(
                f"{file} has other columns than {first}: {name!r} holds {kind} in it, and {common} before it. "
                "Open them apart, or leave that column out with columns=[...]"
            ) from None
    return common


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not types.is_map(kind)


def _is_any_list(kind: Any) -> bool:
    return is_list(kind) or isinstance(kind, pa.ListViewType | pa.LargeListViewType)


def plain_type(field: Any) -> Any:
    """The type of an Arrow field or type, without dictionaries, run ends, views or extension types.

    Text, bytes and lists get 64-bit offsets, so that arrays of any size can be joined. Tensors become lists.
    """
    kind = field.type if isinstance(field, pa.Field) else field
    if (shape := _hugging_face_shape(field, kind)) is not None:
        leaf = getattr(kind, "storage_type", kind)
        while is_list(leaf):
            leaf = leaf.value_type
        return _lists_of(plain_type(leaf), shape)
    if isinstance(kind, pa.FixedShapeTensorType):
        axes = kind.permutation or range(len(kind.shape))
        return _lists_of(plain_type(kind.value_type), [kind.shape[axis] for axis in axes] or [1])
    if isinstance(kind, pa.BaseExtensionType):
        return kind if kind.extension_name == _UUID else plain_type(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary(kind) or types.is_binary_view(kind) or types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if types.is_map(kind):
        return pa.map_(plain_type(kind.key_field), plain_type(kind.item_field))
    if _is_any_list(kind):
        return _lists_of(plain_type(kind.value_field), [getattr(kind, "list_size", None)])
    if types.is_struct(kind):
        return pa.struct([(inner.name, plain_type(inner)) for inner in kind])
    return kind


def _lists_of(kind: Any, shape: Sequence[int | None]) -> Any:
    for size in reversed(shape):
        kind = pa.large_list(kind) if size is None else pa.list_(kind, size)
    return kind


def _hugging_face_shape(field: Any, kind: Any) -> Sequence[int | None] | None:
    """An ArrayND is an extension type once `datasets` has been imported. Until then it is in the field's metadata."""
    metadata = getattr(field, "metadata", None) or {}
    if getattr(kind, "extension_name", None) in _HUGGING_FACE_ARRAYS:
        described = kind.__arrow_ext_serialize__()
    elif metadata.get(b"ARROW:extension:name", b"").decode(errors="replace") in _HUGGING_FACE_ARRAYS:
        described = metadata.get(b"ARROW:extension:metadata", b"")
    else:
        return None
    try:
        shape: list[int | None] = json.loads(described)[0]
        stored_field("uint8", shape)
    except (ValueError, TypeError, LookupError):
        raise DataError(f"a Hugging Face array column has no valid shape: {described!r:.80}") from None
    return shape


def as_type(array: Any, kind: Any) -> Any:
    """`array` as the plain type `kind`. Raises pyarrow's ArrowInvalid if that would change a value."""
    own = array.type
    if own == kind:
        return array
    if types.is_null(own):
        return pa.nulls(len(array), kind)
    if isinstance(own, pa.FixedShapeTensorType):
        return as_type(_tensors_as_lists(array), kind)
    if isinstance(own, pa.BaseExtensionType):
        return as_type(array.storage, kind)
    if types.is_dictionary(own):
        return as_type(array.dictionary, kind).take(array.indices)
    if types.is_run_end_encoded(own):
        runs = array.run_ends.to_numpy().searchsorted(np.arange(len(array)) + array.offset, "right")
        return as_type(array.values, kind).take(runs)
    if types.is_struct(own):
        fields = [as_type(_field_at(array, (inner.name,)), inner.type) for inner in kind]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=_null_mask(array))
    if types.is_map(own):
        pairs = array.view(pa.list_(pa.field("entries", pa.struct([own.key_field, own.item_field]), False)))
        keys, items = pairs.flatten().flatten()
        offsets = pa.array(offsets_of(list_lengths(pairs)), pa.int32())
        keys, items = as_type(keys, kind.key_type), as_type(items, kind.item_type)
        return pa.MapArray.from_arrays(offsets, keys, items, mask=_null_mask(array))
    if _is_any_list(own):
        lists = _lists(as_type(array.flatten(), kind.value_type), list_lengths(array), _null_mask(array))
        return lists if lists.type == kind else lists.cast(kind)
    return array.cast(kind)


def _null_mask(array: Any) -> Any:
    return array.is_null() if array.null_count else None


def _lists(values: Any, lengths: Array, mask: Any = None) -> Any:
    return pa.LargeListArray.from_arrays(offsets_of(lengths), values, mask=mask)


def list_lengths(array: Any) -> Array:
    """How many items each list has. A null has none."""
    if types.is_fixed_size_list(array.type):
        lengths = np.full(len(array), array.type.list_size)
    elif not len(array):
        lengths = np.zeros(0, np.int64)
    else:
        lengths = np.diff(_viewed(array.offsets)) if is_list(array.type) else _viewed(array.sizes)
    return lengths * _viewed(array.is_valid()) if array.null_count else lengths


def _tensors_as_lists(array: Any) -> Any:
    kind, stored = array.type, array.storage
    values, shape = stored.flatten(), kind.shape or [1]
    count = len(stored) - stored.null_count
    if kind.permutation and kind.permutation != sorted(kind.permutation):
        order = np.arange(len(values)).reshape(count, *shape).transpose(0, *(axis + 1 for axis in kind.permutation))
        values, shape = values.take(order.ravel()), order.shape[1:]
    for axis in range(len(shape) - 1, 0, -1):
        values = _lists(values, np.full(count * math.prod(shape[:axis]), shape[axis]))
    return _lists(values, shape[0] * stored.is_valid().to_numpy(zero_copy_only=False), _null_mask(stored))


def field_of_type(kind: Any) -> Field:
    """The Field of a column of this plain type that has no nulls."""
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return Field(np.dtype(kind.to_pandas_dtype()).name)  # unlike `pa.array`, this does not import pandas
    if is_list(kind) and (inner := field_of_type(kind.value_type)) != OBJECT:
        is_fixed = types.is_fixed_size_list(kind) and inner.is_numeric and not inner.varying_axes
        nested = inner.is_numeric and inner.varying_axes > 0
        return Field(inner.dtype, (kind.list_size if is_fixed else None, *inner.shape), nested)
    return TEXT if types.is_large_string(kind) else BYTES if types.is_large_binary(kind) else OBJECT


def has_nulls(array: Any) -> bool:
    """Whether a row, or an item of a list at any depth, is null."""
    return bool(array.null_count or (is_list(array.type) and has_nulls(array.flatten())))


def _with_stand_in(name: str, path: FieldPath, kind: Any, value: Any) -> ArrowColumn:
    """For lists, a stand-in is either a whole row or one item."""
    value = value.tolist() if isinstance(value, np.ndarray | np.number | np.bool_) else value
    try:
        # A column of nothing but nulls has no type of its own.
        kind = plain_type(pa.scalar(value).type) if types.is_null(kind) else kind
        fitted = kind = pa.float64() if types.is_integer(kind) and is_nan(value) else kind  # as in pandas
        while is_list(fitted) and not isinstance(value, list | tuple):
            fitted = fitted.value_type
        stand_in = pa.array([value], fitted)
        is_exact = types.is_floating(fitted) or field_of_type(fitted).shape or types.is_struct(fitted)
        if not has_nulls(stand_in) and (is_exact or to_python(stand_in)[0] == value):
            return ArrowColumn(path, kind, stand_in[0])
    except _MISFITS:
        pass
    raise UsageError(f"nulls gives {value!r:.80} for {name!r}, which holds {kind}: give a value of that type")


def is_nan(value: Any) -> bool:
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def _filled(array: Any, stand_in: Any) -> Any:
    kind = array.type
    if kind == stand_in.type:
        if not array.null_count:
            return array
        if not types.is_nested(kind) and not types.is_float16(kind) and not isinstance(kind, pa.BaseExtensionType):
            return array.fill_null(stand_in)
        rows = np.where(array.is_null().to_numpy(zero_copy_only=False), len(array), np.arange(len(array)))
        return pa.concat_arrays([array, pa.repeat(stand_in, 1)]).take(rows)
    if not has_nulls(array):
        return array
    # The stand-in is an item. A null row becomes an empty list, or a full one where the size is fixed.
    array = _filled(array, pa.scalar([None] * getattr(kind, "list_size", 0), kind))
    return as_type(_lists(_filled(array.flatten(), stand_in), list_lengths(array)), kind)


def to_column(array: Any, field: Field) -> Column:
    """A plain array as a column of `field`, which shares no memory with it."""
    if field != OBJECT and has_nulls(array):
        row = next(row for row in range(len(array)) if has_nulls(array.slice(row, 1)))
        raise RowError(row, DataError(f"it has a null in a column of {field}: give a stand-in, with nulls="))
    return _numbers(array, field.shape) if field.is_numeric else to_python(array)


def to_blobs(array: Any) -> Blobs:
    """The bytes of large binaries or strings with no nulls. They share the array's memory, if that is writable."""
    _, offsets, values = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset) if len(array) else np.zeros(1, np.int64)
    data = Ragged(np.frombuffer(values or b"", np.uint8), bounds)[:]
    return Blobs(data.map_arrays(partial(np.require, requirements="W")))


def _viewed(array: Any) -> Array:
    """Numbers or booleans with no nulls. `to_numpy` would take a third of a second to import pandas."""
    data, dtype = array.buffers()[1] or b"", np.dtype(array.type.to_pandas_dtype())
    if dtype.kind != "b":
        return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize if len(array) else 0)
    first, skipped = divmod(array.offset, 8)
    bits = np.unpackbits(np.frombuffer(data, np.uint8)[first:], count=skipped + len(array), bitorder="little")
    return bits[skipped:].view(bool)


def _numbers(array: Any, shape: tuple[int | None, ...]) -> Any:
    if not shape:
        return _viewed(array).copy()
    values = _numbers(array.flatten(), shape[1:])
    return Ragged(values, offsets_of(list_lengths(array))) if shape[0] is None else values.reshape(len(array), *shape)


def to_python(array: Any) -> list[Any]:
    """`to_pylist`, but nanosecond times are NumPy's, since Python's hold only microseconds."""
    kind = array.type
    rows: list[Any]
    if types.is_large_string(kind) and len(array) >= _MANY_STRINGS:
        from feedline.core.strings import to_strings  # only now, since it loads Numba

        return to_strings(array)
    if types.is_large_string(kind) or types.is_large_binary(kind):
        # This is several times as fast as `to_pylist` in older pyarrow.
        return array.to_numpy(zero_copy_only=False).tolist()  # type: ignore[no-any-return]
    if not _has_nanoseconds(kind):
        return list(array.to_pylist())
    if types.is_struct(kind):
        names = [inner.name for inner in kind]
        rows = [dict(zip(names, row, strict=True)) for row in zip(*map(to_python, array.flatten()), strict=True)]
    elif types.is_map(kind):
        pairs = list(zip(to_python(array.keys), to_python(array.items), strict=True))
        rows = [pairs[start:stop] for start, stop in pairwise(array.offsets.to_pylist())]
    elif is_list(kind):
        items = to_python(array.flatten())
        rows = [items[start:stop] for start, stop in pairwise(offsets_of(list_lengths(array)).tolist())]
    else:
        unit = "datetime64[ns]" if types.is_timestamp(kind) else "timedelta64[ns]"
        rows = list(array.view(pa.int64()).fill_null(0).to_numpy().astype(unit))
    return [row if is_valid else None for row, is_valid in zip(rows, array.is_valid().to_pylist(), strict=True)]


def _has_nanoseconds(kind: Any) -> bool:
    if types.is_union(kind):
        return False
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return getattr(kind, "unit", None) == "ns" or any(map(_has_nanoseconds, inner))
