"""What a column holds, how that is inferred from Python values, and how values are packed to match."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from feedline.core.columns import Blobs, Column
from feedline.core.errors import RowError, UsageError
from feedline.core.numbers import BFLOAT16, as_numpy, is_number, numpy_dtype
from feedline.core.pictures import check_bit_depth
from feedline.core.ragged import Array, Ragged, offsets_of

SCALAR_TYPES = (int, float, str, bytes, np.generic)
_EXACT_IN_FLOAT64 = 2.0**53
_MASKED = "its mask would be lost. Use .filled(value), and keep np.ma.getmaskarray(values) as a column of its own"
_LISTED = ("text", "bytes", "object")
#: Limits on the shapes that files declare. Arrow counts along an axis in 32 bits.
MAX_AXES, MAX_SIZE, MAX_ITEMS = 32, 1 << 31, 1 << 46


@dataclass(frozen=True)
class Field:
    """The type and shape of one row of a column, as `ds.schema` gives it and `ds.cast` declares it.

    Args:
        dtype: The name of a NumPy type, or "bfloat16", "text", "bytes" or "object". Objects are all other Python
            values, such as dicts, times, and anything that may be None.
        shape: The axes of one row. None is an axis whose length varies by row, and batches of such rows are `Ragged`.
            Text or bytes with the shape `(None,)` are lists of them.
        nested: Whether rows are lists of lists whose inner lengths vary within one row too.
        arrow_type: For objects, the pyarrow type that `convert` stores them as. By default it is inferred.
            Fields that differ only in this are equal, since their batches are alike.

    Example:
        ds.cast({"tokens": fl.Field("uint16", (None,))})
        ds.cast({"meta": fl.Field("object", arrow_type=pa.struct({"lang": pa.string()}))})
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    nested: bool = False
    arrow_type: Any = dataclasses.field(default=None, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.dtype not in _LISTED:
            try:
                object.__setattr__(self, "dtype", numpy_dtype(self.dtype).name)
            except TypeError:
                raise UsageError(f"{self.dtype!r} is not a NumPy type, 'text', 'bytes' or 'object'") from None
        if self.arrow_type is not None and not (self.dtype == "object" and hasattr(self.arrow_type, "num_fields")):
            raise UsageError("arrow_type takes a pyarrow type, as in fl.Field('object', arrow_type=pa.int64())")
        # A Ragged flattens the leading axes up to the last that varies, so they all count as varying.
        varying = self.varying_axes
        object.__setattr__(self, "shape", (None,) * varying + tuple(self.shape[varying:]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__()  # a worker process may not know bfloat16 yet

    def __repr__(self) -> str:
        declared = "" if self.arrow_type is None else f", arrow_type={self.arrow_type}"
        return f"Field(dtype={self.dtype!r}, shape={self.shape!r}, nested={self.nested!r}{declared})"

    def __str__(self) -> str:
        axes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{axes}]" if axes else self.dtype

    @property
    def is_numeric(self) -> bool:
        """Whether its batches are arrays or `Ragged`, and not lists."""
        return self.dtype not in _LISTED

    @property
    def varying_axes(self) -> int:
        """How many of its leading axes vary by row."""
        return max((axis + 1 for axis, size in enumerate(self.shape) if size is None), default=0)


Schema: TypeAlias = dict[str, Field]

TEXT, BYTES, OBJECT = (Field(name) for name in _LISTED)
# An empty Python list fits any column of variable length.
_EMPTY_LIST = Field("object", (None,))


def stored_field(dtype: Any, shape: Any, nested: Any = False) -> Field:
    """A field as a file describes it. Raises ValueError or TypeError unless a column could have it."""
    sizes = [size for size in shape if size is not None]
    if type(dtype) is not str or (dtype not in _LISTED and not is_number(numpy_dtype(dtype))):
        raise ValueError(f"{dtype!r} is not a type that a column can have")
    are_sizes = len(shape) <= MAX_AXES and all(type(size) is int and 0 <= size < MAX_SIZE for size in sizes)
    if not are_sizes or math.prod(filter(None, sizes)) >= MAX_ITEMS:
        raise ValueError(f"{shape} is an impossible shape")
    return Field(dtype, tuple(shape), bool(nested))


def field_of(column: Column) -> Field:
    """The narrowest field that fits every row of `column`."""
    if isinstance(column, Blobs):
        return BYTES
    if isinstance(column, np.ndarray):
        return Field(column.dtype.name, column.shape[1:])
    if isinstance(column, Ragged):
        inner = field_of(column.values)
        varying = 1 if column.shapes is None else column.shapes.shape[1]
        return Field(inner.dtype, (None,) * varying + inner.shape, isinstance(column.values, Ragged))
    examples = {type(value): value for value in column}
    if not all(issubclass(kind, SCALAR_TYPES) for kind in examples):
        return widest(map(_field_of_value, column))
    extremes = []
    if int in examples:  # whose type depends on their size
        integers = column if len(examples) == 1 else [value for value in column if type(value) is int]
        extremes = [min(integers), max(integers)]
    return widest(map(_field_of_value, [*examples.values(), *extremes]))


def widest(fields: Iterable[Field]) -> Field:
    """The narrowest field that fits the rows of all of `fields`."""
    fields = list(fields)
    distinct = list(dict.fromkeys(fields))
    if distinct == [OBJECT] and any(field.arrow_type != fields[0].arrow_type for field in fields):
        return OBJECT
    return reduce(_widen, distinct) if distinct else OBJECT


def _field_of_value(value: Any) -> Field:
    if isinstance(value, str):
        return TEXT
    if isinstance(value, bytes | bytearray | memoryview):
        return BYTES
    if isinstance(value, Ragged):
        inner = field_of(value)
        return Field(inner.dtype, (None, *inner.shape), nested=True)
    if isinstance(value, list | tuple):
        if not value:
            return _EMPTY_LIST
        inner = field_of(list(value))
        if inner == _EMPTY_LIST:
            return inner
        if inner.dtype == "object":
            return OBJECT
        if not inner.is_numeric:
            return Field(inner.dtype, (None, *inner.shape))
        return Field(inner.dtype, (len(value), *inner.shape), nested=inner.varying_axes > 0)
    if value is None or type(value) is dict:
        return OBJECT
    array = as_numpy(value)
    return Field(array.dtype.name, array.shape) if is_number(array.dtype) else OBJECT


def _widen(a: Field, b: Field) -> Field:
    if _EMPTY_LIST in (a, b):
        other = b if a == _EMPTY_LIST else a
        return replace(other, shape=(None, *other.shape[1:])) if other.shape else OBJECT
    if not (a.is_numeric and b.is_numeric) or len(a.shape) != len(b.shape):
        return a if a == b else OBJECT
    shape = tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True))
    # NumPy cannot promote bfloat16 with every type, and float32 holds all of its values.
    dtype = np.promote_types(*("float32" if f.dtype == BFLOAT16 and a.dtype != b.dtype else f.dtype for f in (a, b)))
    if dtype.kind == "f" and "float" not in a.dtype + b.dtype:
        dtype = np.dtype(np.uint64)  # NumPy's float64 would round them. A negative value is refused when it is packed
    return Field(dtype.name, shape, a.nested or b.nested)


def conform(name: str, column: Column, field: Field) -> Column:
    """`column` in the form that `field` calls for. No value is changed to make it fit."""
    if not isinstance(column, list):
        if field_of(column) == field:
            return column
        if not (isinstance(column, np.ndarray) and field.is_numeric):
            column = list(column)
    if field.dtype == "object":
        return column
    try:
        return _pack(column, field)
    except (TypeError, ValueError):
        for row, value in enumerate(column):
            try:
                _pack([value], field)
            except (TypeError, ValueError):
                raise RowError(row, _misfit(name, value, field)) from None
        raise


def widen_to(name: str, column: Column, field: Field) -> Column:
    """`conform`, for a field that was inferred from other rows too."""
    if len(field.shape) > 1 and field.is_numeric:
        check_bit_depth(name, column, field.dtype)
    return conform(name, column, field)


def _misfit(name: str, value: Any, field: Field) -> UsageError:
    if _is_masked(value):
        return UsageError(f"column {name!r} cannot become an array: {_MASKED}")
    found = _field_of_value(value)
    wider = _widen(found, field)
    if wider == field:
        return UsageError(
            f"column {name!r} holds {value!r:.80} here, which its type, {field}, cannot hold exactly: "
            "cast or map the values to one type that can, such as text for ids"
        )
    return UsageError(
        f"column {name!r} holds {found} here, but {field} in the records that its form was inferred from. "
        f"If both are right, declare it: .cast({{{name!r}: fl.Field({wider.dtype!r}, {wider.shape})}})"
        + (f", or batch it with pad={{{name!r}: 0}}" if wider.is_numeric and wider.shape != field.shape else "")
        + (". If it has nulls, you can give fl.open a stand-in for them with nulls=" if wider == OBJECT else "")
    )


def _pack(values: Any, field: Field) -> Column:
    if not field.is_numeric:
        # For plain text and bytes the type alone decides, so one value of each type stands for the rest.
        examples = values if field.shape else dict(zip(map(type, values), values, strict=True)).values()
        if any(_widen(_field_of_value(value), field) != field for value in examples):
            raise TypeError(field)
        return list(values)
    varying = field.varying_axes
    if field.nested:
        inner = Field(field.dtype, field.shape[1:], nested=varying > 2)
        return Ragged(_pack(list(chain.from_iterable(values)), inner), offsets_of(list(map(len, values))))
    if not varying:
        return _array(values, field.dtype, (len(values), *field.shape))
    if not len(values):
        flat = _array([], field.dtype, (0, *field.shape[varying:]))
        return Ragged(flat, offsets_of([]), np.empty((0, varying), np.int64) if varying > 1 else None)
    return Ragged.from_rows([_array(value, field.dtype, field.shape) for value in values], varying)


def _array(value: Any, dtype: str, shape: tuple[int | None, ...]) -> Array:
    array = exact_array(value)
    if array.shape == (0,) and shape and not shape[0]:
        return np.empty((0, *(size or 0 for size in shape[1:])), dtype)
    if not is_number(array.dtype) or array.ndim != len(shape):
        raise TypeError(array.dtype)
    if any(size is not None and size != found for size, found in zip(shape, array.shape, strict=True)):
        raise ValueError(array.shape)
    if array.dtype == dtype:
        return array
    if array.dtype.name == BFLOAT16:
        array = array.astype(np.float32)
    if array.dtype.kind == "c" and np.dtype(dtype).kind != "c":
        raise TypeError(array.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        packed = array.astype(dtype)
        # Compared both ways, since NumPy compares a large integer with a float by rounding it.
        returned = (packed if array.dtype.kind == "c" else packed.real).astype(array.dtype)
        if (((packed != array) | (returned != array)) & (array == array)).any():
            raise ValueError(array.dtype)
    if array.dtype.kind in "fc" and packed.dtype.kind in "biu" and np.isnan(array).any():
        raise ValueError(array.dtype)
    return packed


def exact_array(value: Any) -> Array:
    """`np.asarray`, which raises ValueError where that would round an integer or drop a mask."""
    array = as_numpy(value)
    if (
        array is not value
        and (type(value) is not list or array.ndim > 1 or array.dtype.kind == "f")
        and _is_masked(value)
    ):
        raise ValueError(_MASKED)
    if array.dtype.kind != "f" or array is value:
        return array
    if "int" in str(getattr(value, "dtype", getattr(value, "type", ""))).lower():  # from pandas or Arrow
        raise ValueError("some of its integers are missing. Fill them in first, as with fillna(0)")
    if isinstance(value, list | tuple) and array.dtype == np.float64 and (abs(array) >= _EXACT_IN_FLOAT64).any():
        # Python's own numbers compare exactly, where NumPy's would be rounded first.
        numbers = [n.item() if isinstance(n, np.generic) else n for n in np.array(value, object).ravel().tolist()]
        if all(isinstance(number, int) and number >= 0 for number in numbers):
            return np.array(numbers, np.uint64).reshape(array.shape)
        if any(isinstance(n, int) and n != rounded for n, rounded in zip(numbers, array.ravel().tolist(), strict=True)):
            raise ValueError("no one type holds all of its numbers exactly")
    return array


def _is_masked(value: Any) -> bool:
    """Whether it, or any of its rows, has masked values. There are none until `numpy.ma` has been imported."""
    if (masked := sys.modules.get("numpy.ma")) is None or not hasattr(masked, "is_masked"):
        return False
    if isinstance(value, list):
        kinds = set(map(type, value))
        return any(issubclass(kind, masked.MaskedArray) for kind in kinds) and any(map(masked.is_masked, value))
    return isinstance(value, masked.MaskedArray) and bool(masked.is_masked(value))
