"""The intrinsics of the audio kernels, on vectors of an array's own type. Vectors of floats have `+`, `-` and `*`."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, register_jitable, type_callable

from feedline.core.jit import call_llvm, intrinsic, pointer_to
from feedline.core.memory import CACHE_LINE
from feedline.core.ragged import Array
from feedline.core.vectors import LANES, Vector, broadcast, call_on_floats, interleaved, read, shuffle, write

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _define(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: a if isinstance(a, Vector) and a == b else None)
    lower_builtin(function, Vector, Vector)(lambda context, builder, _, args: getattr(builder, instruction)(*args))


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


def aligned(count: int, dtype: Any) -> Array:
    """An empty array that starts at a cache line, so that no vector in it straddles two."""
    memory = np.empty(count + LANES, dtype)
    skipped = (CACHE_LINE - np.int64(memory.ctypes.data) % CACHE_LINE) % CACHE_LINE // memory.itemsize
    return memory[skipped : skipped + count]


register_jitable(aligned)


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """`array[at:at + LANES]` of a flat array."""
    signature = Vector(array.dtype)(array, types.int64)
    return signature, lambda context, builder, _, args: read(context, builder, array, *args)


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        write(context, builder, array, *args)

    return types.void(array, types.int64, Vector(array.dtype)), emit


@intrinsic
def store_first(_: Any, array: Any, at: Any, vector: Any, count: Any) -> Any:
    """`store` the first `count` lanes, or all of them if that is fewer."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        is_whole = builder.icmp_signed(">=", args[3], _I64(LANES))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                write(context, builder, array, *args[:3])
            with part, cgutils.for_range(builder, args[3]) as loop:
                item = pointer_to(context, builder, array, args[0], builder.add(args[1], loop.index), 1)
                builder.store(builder.extract_element(args[2], loop.index), item)

    return types.void(array, types.int64, Vector(array.dtype), types.int64), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """`value` in every lane."""
    return Vector(value)(value), lambda context, builder, _, args: broadcast(builder, args[0])


@intrinsic
def floor(_: Any, vector: Any) -> Any:
    return vector(vector), lambda context, builder, _, args: call_on_floats(builder, "floor", vector, args)


@intrinsic
def to_float64(_: Any, integers: Any) -> Any:
    floats = ir.VectorType(ir.DoubleType(), LANES)
    return Vector(types.float64)(integers), lambda context, builder, _, args: builder.sitofp(args[0], floats)


@intrinsic
def to_int32(_: Any, floats: Any) -> Any:
    integers = ir.VectorType(_I32, LANES)
    return Vector(types.int32)(floats), lambda context, builder, _, args: builder.fptosi(args[0], integers)


@intrinsic
def backwards_from(_: Any, first: Any, rest: Any) -> Any:
    """The first lane of `first`, and then the lanes of `rest` from its last down to its second."""
    lanes = [0, *range(2 * LANES - 1, LANES, -1)]
    return first(first, first), lambda context, builder, _, args: shuffle(builder, args[0], args[1], lanes)


@intrinsic
def transpose(_: Any, array: Any, at: Any, stride: Any, rows: Any, out: Any, out_at: Any, out_stride: Any) -> Any:
    """Transpose a square of LANES rows from `array` to `out`. Only `rows` are read: the last stands for the rest."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        source, start, step, count, target, out_start, out_step = args
        last, vectors = builder.mul(builder.sub(count, _I64(1)), step), []
        for row in range(LANES):
            offset = call_llvm(builder, "llvm.smin.i64", _I64, builder.mul(_I64(row), step), last)
            vectors.append(read(context, builder, array, source, builder.add(start, offset)))
        for row, vector in enumerate(interleaved(builder, vectors)):
            write(context, builder, out, target, builder.add(out_start, builder.mul(_I64(row), out_step)), vector)

    return types.void(array, types.int64, types.int64, types.int64, out, types.int64, types.int64), emit


@intrinsic
def sums(_: Any, square: Any) -> Any:
    """The sum of each of the LANES vectors in `square`. Each is added up in the same order."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vectors = [read(context, builder, square, args[0], _I64(row * LANES)) for row in range(LANES)]
        while len(vectors) > 1:
            vectors = [
                builder.fadd(*(shuffle(builder, a, b, [*range(side, 2 * LANES, 2)]) for side in (0, 1)))
                for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]

    return Vector(square.dtype)(square), emit


@intrinsic
def equal_bytes(_: Any, data: Any, at: Any, byte: Any) -> Any:
    """A bit for each of the 64 bytes from `data[at]` on, which is set if it equals `byte`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        found, wanted = read(context, builder, data, args[0], args[1], 64), broadcast(builder, args[2], 64)
        return builder.bitcast(builder.icmp_unsigned("==", found, wanted), _I64)

    return types.uint64(data, types.int64, types.uint8), emit
