"""One register of int32 lanes, or thirty-two int16 lanes, as one Numba value with Python's operators.

A plain integer stands for itself in every lane.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from feedline.core.jit import call_llvm, intrinsic
from feedline.core.vectors import LANES, broadcast, cpu_has, read, shuffle, write
from feedline.vision.kernels.simd import LANE_BYTES, VECTOR_BYTES, packed_levels

#: The inverse transform has a dozen values at once, which fit the registers only if each takes one.
INT_LANES = LANES if cpu_has("avx512bw") else LANES // 2
SHORT_LANES = 2 * LANES
_INTS = ir.VectorType(ir.IntType(32), INT_LANES)
_SHORTS, _BYTES = ir.VectorType(ir.IntType(16), SHORT_LANES), ir.VectorType(ir.IntType(8), VECTOR_BYTES)
_INSTRUCTIONS = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.or_: "or_",
    operator.lshift: "shl",
    operator.rshift: "ashr",
}


class _IntegersType(types.Type):  # type: ignore[misc]
    pass


_integers, _shorts = _IntegersType(f"int32x{INT_LANES}"), _IntegersType(f"int16x{SHORT_LANES}")
register_model(_IntegersType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _INTS if kind == _integers else _SHORTS)
)


def _define(operation: Any, instruction: str) -> None:
    def result(left: Any, right: Any) -> Any:
        return left if isinstance(left, _IntegersType) and (right == left or isinstance(right, types.Integer)) else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = args
        if isinstance(signature.args[1], types.Integer):
            item = types.Integer.from_bitwidth(left.type.element.width)
            right = broadcast(builder, context.cast(builder, right, signature.args[1], item), left.type.count)
        return getattr(builder, instruction)(left, right)

    type_callable(operation)(lambda _: result)
    for right in (_IntegersType, types.Integer):
        lower_builtin(operation, _IntegersType, right)(emit)


for _operation, _instruction in _INSTRUCTIONS.items():
    _define(_operation, _instruction)


@intrinsic
def load_shorts(_: Any, array: Any, at: Any) -> Any:
    """`array[at:at + SHORT_LANES]` of a flat uint8 or int16 array."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.zext(read(context, builder, array, args[0], args[1], SHORT_LANES), _SHORTS)

    return _shorts(array, types.int64), emit


@intrinsic
def store_shorts(_: Any, array: Any, at: Any, vector: Any) -> Any:
    """To a flat int16 array, or as pairs of bytes to a uint8 array."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        items = builder.bitcast(args[2], _BYTES if array.dtype == types.uint8 else _SHORTS)
        write(context, builder, array, args[0], args[1], items)

    return types.void(array, types.int64, _shorts), emit


@intrinsic
def load_integers(_: Any, array: Any, at: Any) -> Any:
    """`array[at:at + INT_LANES]` of a flat uint8, int16 or int32 array."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        items = read(context, builder, array, args[0], args[1], INT_LANES)
        if array.dtype == types.int32:
            return items
        return (builder.sext if array.dtype.signed else builder.zext)(items, _INTS)

    return _integers(array, types.int64), emit


@intrinsic
def take_integers(_: Any, array: Any, at: Any) -> Any:
    """`load_integers` from an int16 array, which leaves zeros behind."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        items = read(context, builder, array, args[0], args[1], INT_LANES)
        write(context, builder, array, args[0], args[1], items.type(None))
        return builder.sext(items, _INTS)

    return _integers(array, types.int64), emit


@intrinsic
def store_integers(_: Any, array: Any, at: Any, vector: Any) -> Any:
    """To a flat int32 array."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        write(context, builder, array, *args)

    return types.void(array, types.int64, _integers), emit


@intrinsic
def bits_of_any(_: Any, vector: Any) -> Any:
    """The bitwise or of the lanes."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return call_llvm(builder, f"llvm.vector.reduce.or.v{INT_LANES}i32", _INTS.element, args[0])

    return types.int32(_integers), emit


@intrinsic
def store_levels(_: Any, array: Any, at: Any, vectors: Any) -> Any:
    """Clip a tuple of up to 8 vectors to 0..255, and write them as bytes: each one's first lane, and so on.

    Three vectors overwrite the space of four.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        levels = cgutils.unpack_tuple(builder, args[2])
        groups = [_as_bytes(builder, levels[at : at + 4]) for at in range(0, len(levels), 4)]
        order = [
            (number // 4 * INT_LANES + lane // 4 * 4 + number % 4) * LANE_BYTES + lane % 4
            for lane in range(INT_LANES)
            for number in range(len(levels))
        ]
        # Without AVX-512, bytes move slowly between the halves of a register, so each half is written by itself.
        size = len(order) // 2 if len(levels) == 3 and INT_LANES < LANES else len(order)
        for start in range(0, len(order), size):
            spare = [order[start]] * (size // 3) * (len(levels) == 3)
            items = shuffle(builder, groups[0], groups[-1], order[start : start + size] + spare)
            write(context, builder, array, args[0], builder.add(args[1], args[1].type(start)), items)

    return types.void(array, types.int64, vectors), emit


def _as_bytes(builder: Any, vectors: list[Any]) -> Any:
    """Up to four vectors, clipped to 0..255, as one of bytes: four lanes of each in turn, and then the next four."""
    a, b, c, d = (vectors * 4)[:4]
    shorts, levels = (ir.VectorType(ir.IntType(bits), INT_LANES * 32 // bits) for bits in (16, 8))
    if not cpu_has("avx2"):
        order = [lane * LANE_BYTES + n for at in range(0, INT_LANES, 4) for n in range(4) for lane in range(at, at + 4)]
        packed = builder.bitcast(packed_levels(builder, [a, b, c, d]), levels)
        return shuffle(builder, packed, packed, order)
    # These clip as they narrow, in a quarter of the instructions. The compiler does not find them by itself.
    name = "llvm.x86.avx512.{}.512" if INT_LANES == LANES else "llvm.x86.avx2.{}"
    pairs = [call_llvm(builder, name.format("packssdw"), shorts, *pair) for pair in ((a, b), (c, d))]
    return call_llvm(builder, name.format("packuswb"), levels, *pairs)
