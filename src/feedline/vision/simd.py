"""Sixteen float32 lanes as one Numba value. LLVM maps them to whatever vectors the CPU has."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from feedline.core.jit import call_llvm, intrinsic, pointer_to

LANES = 16
VECTOR_BYTES = 4 * LANES

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS, _BYTES = (ir.VectorType(item, LANES) for item in (ir.FloatType(), _I32, ir.IntType(8)))


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_vector = _VectorType(f"float32x{LANES}")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _load(context: Any, builder: Any, array_type: Any, array: Any, at: Any) -> Any:
    pointer = pointer_to(context, builder, array_type, array, at, LANES)
    if array_type.dtype == types.uint8:
        return builder.uitofp(builder.load(builder.bitcast(pointer, _BYTES.as_pointer()), align=1), _FLOATS)
    return builder.load(builder.bitcast(pointer, _FLOATS.as_pointer()), align=1)


def _store(context: Any, builder: Any, array_type: Any, array: Any, at: Any, vector: Any) -> Any:
    if array_type.dtype == types.uint8:
        vector = builder.trunc(builder.fptosi(vector, _INTS), _BYTES)
    pointer = pointer_to(context, builder, array_type, array, at, LANES)
    return builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def _shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(_INTS, lanes))


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """`array[at:at + LANES]` of a flat uint8 or float32 array."""
    return _vector(array, types.int64), lambda context, builder, _, args: _load(context, builder, array, *args)


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        _store(context, builder, array, *args)

    return types.void(array, types.int64, _vector), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first = builder.insert_element(ir.Constant(_FLOATS, ir.Undefined), args[0], _I32(0))
        return _shuffle(builder, first, first, [0] * LANES)

    return _vector(types.float32), emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *args)

    return _vector(_vector, _vector, _vector), emit


@intrinsic
def floor_to_level(_: Any, vector: Any) -> Any:
    """Round down to a whole number from 0 to 255."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        level = call_llvm(builder, f"llvm.floor.v{LANES}f32", _FLOATS, args[0])
        for comparison, bound in ((">", 0.0), ("<", 255.0)):
            limit = ir.Constant(_FLOATS, [bound] * LANES)
            level = builder.select(builder.fcmp_ordered(comparison, level, limit), level, limit)
        return level

    return _vector(_vector), emit


@intrinsic
def transpose(_: Any, square: Any, out: Any, at: Any, stride: Any, rows: Any, streamed: Any) -> Any:
    """Write the LANES vectors in `square`, transposed, as rows of `out`. Any past `rows` land on the last.

    `streamed` rows bypass the cache. They must be aligned floats, and `finish_streaming` must follow.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        source, target, start, step, row_count, is_streamed = args
        vectors = [_load(context, builder, square, source, _I64(row * LANES)) for row in range(LANES)]
        # Interleaving the first half of the rows with the second, four times over, is a transposition.
        half = LANES // 2
        zips = [[side + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for side in (0, half)]
        for _ in range(4):
            vectors = [_shuffle(builder, vectors[i], vectors[i + half], z) for i in range(half) for z in zips]
        last = builder.sub(row_count, _I64(1))
        rows = [builder.select(builder.icmp_signed("<", _I64(row), last), _I64(row), last) for row in range(LANES)]
        with builder.if_else(is_streamed) as branches:
            for branch, streams in zip(branches, (out.dtype == types.float32, False), strict=True):
                with branch:
                    for row, vector in zip(rows, vectors, strict=True):
                        write = _store(
                            context, builder, out, target, builder.add(start, builder.mul(row, step)), vector
                        )
                        if streams:
                            write.align = VECTOR_BYTES
                            write.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(square, out, types.int64, types.int64, types.int64, types.boolean), emit


@intrinsic
def finish_streaming(_: Any) -> Any:
    def emit(context: Any, builder: Any, *_: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit
