"""Sixteen int32 lanes as one Numba value, with Python's operators. A plain integer stands for itself in every lane."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from feedline.core.jit import intrinsic
from feedline.vision.kernels.simd import INTS, LANE_BYTES, LANES, packed_levels, read, shuffle, write

_BYTE = ir.IntType(8)
_INSTRUCTIONS = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.lshift: "shl",
    operator.rshift: "ashr",
}


class _IntegersType(types.Type):  # type: ignore[misc]
    pass


_integers = _IntegersType(f"int32x{LANES}")
register_model(_IntegersType)(lambda manager, kind: models.PrimitiveModel(manager, kind, INTS))


def _define(operation: Any, instruction: str) -> None:
    def result(left: Any, right: Any) -> Any:
        return _integers if left == _integers and (right == _integers or isinstance(right, types.Integer)) else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = args
        if signature.args[1] != _integers:
            value = context.cast(builder, right, signature.args[1], types.int32)
            first = builder.insert_element(INTS(None), value, ir.IntType(32)(0))
            right = shuffle(builder, first, first, [0] * LANES)
        return getattr(builder, instruction)(left, right)

    type_callable(operation)(lambda _: result)
    for right in (_IntegersType, types.Integer):
        lower_builtin(operation, _IntegersType, right)(emit)


for _operation, _instruction in _INSTRUCTIONS.items():
    _define(_operation, _instruction)


@intrinsic
def load_integers(_: Any, array: Any, at: Any) -> Any:
    """`array[at:at + LANES]` of a flat uint8, int16 or int32 array."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        items = read(context, builder, array, args[0], args[1], LANES)
        if array.dtype == types.int32:
            return items
        return (builder.sext if array.dtype.signed else builder.zext)(items, INTS)

    return _integers(array, types.int64), emit


@intrinsic
def store_integers(_: Any, array: Any, at: Any, vector: Any) -> Any:
    """To a flat int32 array."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        write(context, builder, array, *args)

    return types.void(array, types.int64, _integers), emit


@intrinsic
def store_levels(_: Any, array: Any, at: Any, vectors: Any) -> Any:
    """Clip a tuple of up to 8 vectors to 0..255, and write them as bytes: each one's first lane, and so on."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        levels = cgutils.unpack_tuple(builder, args[2])
        words = packed_levels(builder, levels[:LANE_BYTES]), packed_levels(builder, levels[LANE_BYTES:])
        size = LANE_BYTES * LANES
        order = [
            number // LANE_BYTES * size + lane * LANE_BYTES + number % LANE_BYTES
            for lane in range(LANES)
            for number in range(len(vectors))
        ]
        first, second = (builder.bitcast(word, ir.VectorType(_BYTE, size)) for word in words)
        write(context, builder, array, args[0], args[1], shuffle(builder, first, second, order))

    return types.void(array, types.int64, vectors), emit
