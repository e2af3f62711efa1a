"""Sixteen numbers of one type as one Numba value, and what the image and audio kernels' intrinsics are built from.

LLVM maps such a value to whatever vectors the CPU has.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from feedline.core.jit import call_llvm, intrinsic, pointer_to
from feedline.core.kernel_cache import own_target

LANES = 16
_I32 = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"vector({dtype})")


@register_model(Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


def read(context: Any, builder: Any, array_type: Any, array: Any, at: Any, count: int = LANES) -> Any:
    pointer = pointer_to(context, builder, array_type, array, at, count)
    items = ir.VectorType(context.get_data_type(array_type.dtype), count)
    return builder.load(builder.bitcast(pointer, items.as_pointer()), align=1)


def write(context: Any, builder: Any, array_type: Any, array: Any, at: Any, items: Any) -> Any:
    pointer = pointer_to(context, builder, array_type, array, at, items.type.count)
    return builder.store(items, builder.bitcast(pointer, items.type.as_pointer()), align=1)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def broadcast(builder: Any, value: Any, count: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, _I32(0))
    return shuffle(builder, first, first, [0] * count)


def cpu_has(feature: str) -> bool:
    return f"+{feature}" in own_target().features


def split(builder: Any, vector: Any, count: int) -> list[Any]:
    """Into vectors of `count` lanes."""
    return [shuffle(builder, vector, vector, [*range(at, at + count)]) for at in range(0, vector.type.count, count)]


def joined(builder: Any, vectors: list[Any]) -> Any:
    """End to end. Their number must be a power of 2."""
    while len(vectors) > 1:
        lanes = list(range(2 * vectors[0].type.count))
        vectors = [shuffle(builder, a, b, lanes) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def interleaved(builder: Any, vectors: list[Any]) -> list[Any]:
    """Every vector's first lane, then every second, and so on. There are 4, 8 or 16 of them."""
    if cpu_has("avx512f"):  # it has any shuffle of two vectors as one instruction
        half = len(vectors) // 2
        zips = [[side + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for side in (0, LANES // 2)]
        for _ in range(half.bit_length()):
            vectors = [shuffle(builder, vectors[i], vectors[i + half], z) for i in range(half) for z in zips]
        return vectors
    # Elsewhere only these shuffles are single instructions. LLVM makes eight times as many of the ones above.
    pieces = []
    for halves in zip(*(split(builder, vector, LANES // 2) for vector in vectors), strict=True):
        squares = [_squares_transposed(builder, *halves[at : at + 4]) for at in range(0, len(halves), 4)]
        rows = [square[row] for row in range(4) for square in squares]
        for lanes in ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]):
            pieces += [shuffle(builder, a, b, lanes) for a, b in zip(rows[::2], rows[1::2], strict=True)]
    return [joined(builder, pieces[at : at + 2]) for at in range(0, len(pieces), 2)]


def _squares_transposed(builder: Any, a: Any, b: Any, c: Any, d: Any) -> list[Any]:
    """Four vectors of 8 lanes are two squares side by side. Each is transposed in its place."""
    singly = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
    in_pairs = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
    zipped = [(shuffle(builder, a, b, lanes), shuffle(builder, c, d, lanes)) for lanes in singly]
    return [shuffle(builder, upper, lower, lanes) for upper, lower in zipped for lanes in in_pairs]


def call_on_floats(builder: Any, name: str, kind: Vector, args: Any) -> Any:
    return call_llvm(builder, f"llvm.{name}.v{LANES}f{kind.dtype.bitwidth}", args[0].type, *args)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, a, a), lambda context, builder, _, args: call_on_floats(builder, "fmuladd", a, args)
