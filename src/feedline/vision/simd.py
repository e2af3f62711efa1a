"""Sixteen float32 or int32 lanes as one Numba value. LLVM maps them to whatever vectors the CPU has."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from feedline.core.jit import call_llvm, intrinsic, pointer_to

LANES = 16
#: Integer weights are fixed-point numbers with this many bits of fraction, as Pillow's are.
FRACTION_BITS = 22

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS, _BYTES = (ir.VectorType(item, LANES) for item in (ir.FloatType(), _I32, ir.IntType(8)))
_LLVM_TYPES = {types.float32: _FLOATS, types.int32: _INTS, types.uint8: _BYTES}


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        super().__init__(f"{dtype}x{LANES}")
        self.dtype = dtype


register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _LLVM_TYPES[kind.dtype]))


def _convert(builder: Any, vector: Any, wanted: Any) -> Any:
    if vector.type == wanted:
        return vector
    if vector.type == _BYTES:
        vector = builder.zext(vector, _INTS)
    elif vector.type == _FLOATS:
        vector = builder.fptosi(vector, _INTS)
    return builder.sitofp(vector, wanted) if wanted == _FLOATS else builder.trunc(vector, wanted)


def _load(context: Any, builder: Any, array_type: Any, array: Any, at: Any) -> Any:
    pointer = pointer_to(context, builder, array_type, array, at, LANES)
    return builder.load(builder.bitcast(pointer, _LLVM_TYPES[array_type.dtype].as_pointer()), align=1)


def _store(context: Any, builder: Any, array_type: Any, array: Any, at: Any, vector: Any) -> None:
    vector = _convert(builder, vector, _LLVM_TYPES[array_type.dtype])
    pointer = pointer_to(context, builder, array_type, array, at, LANES)
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def _shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(_INTS, lanes))


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """`array[at:at + LANES]` of a flat array."""
    signature = _Vector(array.dtype)(array, types.int64)
    return signature, lambda context, builder, _, args: _load(context, builder, array, *args)


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    """`array[at:at + LANES] = vector`, converted to the array's type."""
    signature = types.void(array, types.int64, vector)
    return signature, lambda context, builder, _, args: _store(context, builder, array, *args)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first = builder.insert_element(ir.Constant(_LLVM_TYPES[value], ir.Undefined), args[0], _I32(0))
        return _shuffle(builder, first, first, [0] * LANES)

    return _Vector(value)(value), emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in the type of `b` and `c`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        left = _convert(builder, args[0], args[1].type)
        if b.dtype == types.int32:
            return builder.add(builder.mul(left, args[1]), args[2])
        return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, left, *args[1:])

    return b(a, b, c), emit


@intrinsic
def empty_sum(_: Any, weights: Any) -> Any:
    """What a sum with these weights starts from: zero, or the half that rounds a fixed-point sum."""
    start = 1 << (FRACTION_BITS - 1) if weights.dtype == types.int32 else 0.0
    return _Vector(weights.dtype)(weights), lambda *_: ir.Constant(_LLVM_TYPES[weights.dtype], [start] * LANES)


@intrinsic
def to_pixels(_: Any, total: Any) -> Any:
    """A fixed-point sum as levels from 0 to 255. A float sum stays as it is."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if total.dtype == types.float32:
            return args[0]
        level = builder.ashr(args[0], ir.Constant(_INTS, [FRACTION_BITS] * LANES))
        for name, bound in (("smax", 0), ("smin", 255)):
            level = call_llvm(builder, f"llvm.{name}.v{LANES}i32", _INTS, level, ir.Constant(_INTS, [bound] * LANES))
        return level

    return total(total), emit


@intrinsic
def transpose(_: Any, source: Any, at: Any, stride: Any, rows: Any, out: Any, to: Any, out_stride: Any) -> Any:
    """Transpose a square of LANES by LANES items. Past `rows`, the source's last row is read again."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        source_array, start, step, row_count, out_array, out_start, out_step = args
        last = builder.sub(row_count, _I64(1))
        vectors = []
        for row in map(_I64, range(LANES)):
            offset = builder.mul(builder.select(builder.icmp_signed("<", row, last), row, last), step)
            vectors.append(_load(context, builder, source, source_array, builder.add(start, offset)))
        # Interleaving the first half of the rows with the second, four times over, is a transposition.
        half = LANES // 2
        zips = [[side + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for side in (0, half)]
        for _ in range(4):
            vectors = [_shuffle(builder, vectors[i], vectors[i + half], z) for i in range(half) for z in zips]
        for row, vector in enumerate(vectors):
            target = builder.add(out_start, builder.mul(_I64(row), out_step))
            _store(context, builder, out, out_array, target, vector)

    index = types.int64
    return types.void(source, index, index, index, out, index, index), emit
