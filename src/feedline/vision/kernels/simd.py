"""The intrinsics of the image kernels, on vectors of float32."""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from feedline.core.jit import call_llvm, intrinsic
from feedline.core.vectors import LANES, Vector, broadcast, interleaved, read, shuffle, write

LANE_BYTES = 4
VECTOR_BYTES = LANE_BYTES * LANES
RGB = 3
#: Integer weights have this many bits after the point, as Pillow's do.
WEIGHT_BITS = 22

_BYTE, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_FLOATS, INTS = (ir.VectorType(item, LANES) for item in (ir.FloatType(), _I32))
_vector = Vector(types.float32)


@cache
def can_store_float16() -> bool:
    """Without an instruction for it, LLVM calls a function that Numba does not link, and the process aborts."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    if triple.startswith("x86_64"):
        return {"+f16c", "+avx"} <= set(features.split(","))
    return bool(triple.startswith(("aarch64", "arm64")))


def _widened(builder: Any, items: Any) -> Any:
    return builder.uitofp(items, _FLOATS) if items.type.element == _BYTE else items


def _narrowed(builder: Any, dtype: Any, vector: Any) -> Any:
    """Bytes are cut down to 0..255. Numba has no float16, so uint16 stands for it."""
    if dtype == types.uint16:
        return builder.fptrunc(vector, ir.VectorType(ir.HalfType(), LANES))
    if dtype != types.uint8 or vector.type != _FLOATS:
        return vector
    return builder.trunc(_clipped_to_levels(builder, builder.fptosi(vector, INTS)), ir.VectorType(_BYTE, LANES))


def _clipped_to_levels(builder: Any, integers: Any) -> Any:
    kind = integers.type
    for name, bound in (("smax", 0), ("smin", 255)):
        integers = call_llvm(builder, f"llvm.{name}.v{kind.count}i32", kind, integers, kind([bound] * kind.count))
    return integers


def packed_levels(builder: Any, vectors: list[Any]) -> Any:
    """Up to four vectors of integers, clipped to 0..255, as the bytes of each lane."""
    kind = vectors[0].type
    word = kind(None)
    for byte, vector in enumerate(vectors):
        word = builder.or_(word, builder.shl(_clipped_to_levels(builder, vector), kind([8 * byte] * kind.count)))
    return word


def _load(context: Any, builder: Any, array_type: Any, array: Any, at: Any) -> Any:
    return _widened(builder, read(context, builder, array_type, array, at, LANES))


def _store(context: Any, builder: Any, array_type: Any, array: Any, at: Any, vector: Any, streams: bool) -> None:
    stored = write(context, builder, array_type, array, at, _narrowed(builder, array_type.dtype, vector))
    if streams and array_type.dtype == types.float32:
        stored.align = VECTOR_BYTES
        stored.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """`array[at:at + LANES]` of a flat uint8 or float32 array."""
    return _vector(array, types.int64), lambda context, builder, _, args: _load(context, builder, array, *args)


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        _store(context, builder, array, args[0], args[1], args[2], streams=False)

    return types.void(array, types.int64, _vector), emit


@intrinsic
def stream(_: Any, array: Any, at: Any, vector: Any) -> Any:
    """A `store` that bypasses the cache. It must be aligned, and `finish_streaming` must follow."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        _store(context, builder, array, args[0], args[1], args[2], streams=True)

    return types.void(array, types.int64, _vector), emit


@intrinsic
def store_one(_: Any, array: Any, at: Any, value: Any) -> Any:
    """`array[at] = value`, converted as `store` converts."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        items = _narrowed(builder, array.dtype, builder.insert_element(_FLOATS(None), args[2], _I32(0)))
        write(context, builder, array, args[0], args[1], shuffle(builder, items, items, [0]))

    return types.void(array, types.int64, types.float32), emit


@intrinsic
def load_rgb(_: Any, array: Any, at: Any) -> Any:
    """The LANES pixels from `array[at]` on, as a vector for each of their three channels."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        items = read(context, builder, array, args[0], args[1], RGB * LANES)
        planes = [shuffle(builder, items, items, list(range(first, RGB * LANES, RGB))) for first in range(RGB)]
        return context.make_tuple(builder, signature.return_type, [_widened(builder, plane) for plane in planes])

    return types.UniTuple(_vector, RGB)(array, types.int64), emit


@intrinsic
def store_rgb(_: Any, array: Any, at: Any, red: Any, green: Any, blue: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        red, green, blue = (_narrowed(builder, array.dtype, plane) for plane in args[2:])
        both = list(range(2 * LANES))
        planes = shuffle(builder, red, green, both), shuffle(builder, blue, blue, both)
        pixels = shuffle(builder, *planes, [item % RGB * LANES + item // RGB for item in range(RGB * LANES)])
        write(context, builder, array, args[0], args[1], pixels)

    return types.void(array, types.int64, _vector, _vector, _vector), emit


@intrinsic
def mirror_rgb(_: Any, array: Any, start: Any, out: Any, at: Any) -> Any:
    """Copy LANES pixels in reverse order, between arrays of one type."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        if array.dtype == out.dtype:
            items = read(context, builder, array, args[0], args[1], RGB * LANES)
            order = [pixel * RGB + channel for pixel in reversed(range(LANES)) for channel in range(RGB)]
            write(context, builder, out, args[2], args[3], shuffle(builder, items, items, order))

    return types.void(array, types.int64, out, types.int64), emit


@intrinsic
def reverse(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[0], list(reversed(range(LANES))))

    return _vector(_vector), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _vector(types.float32), lambda context, builder, _, args: broadcast(builder, args[0])


@intrinsic
def add_weighted(_: Any, array: Any, at: Any, weight: Any, total: Any) -> Any:
    """`total + load(array, at) * weight`. Integer weights keep an exact sum in its bits, which `weighted_sum` reads."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        items = read(context, builder, array, args[0], args[1], LANES)
        weights = broadcast(builder, args[2])
        if weight == types.float32:
            return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, _widened(builder, items), weights, args[3])
        levels = builder.zext(items, INTS) if array.dtype == types.uint8 else builder.fptosi(items, INTS)
        return builder.bitcast(builder.add(builder.bitcast(args[3], INTS), builder.mul(levels, weights)), _FLOATS)

    return _vector(array, types.int64, weight, _vector), emit


@intrinsic
def weighted_sum(_: Any, total: Any, weights: Any) -> Any:
    """What `add_weighted` has added up from items of `weights`: a whole level, if they are integers."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if weights.dtype == types.float32:
            return args[0]
        rounded = builder.add(builder.bitcast(args[0], INTS), INTS([1 << (WEIGHT_BITS - 1)] * LANES))
        return builder.sitofp(_clipped_to_levels(builder, builder.ashr(rounded, INTS([WEIGHT_BITS] * LANES))), _FLOATS)

    return _vector(_vector, weights), emit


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

    `streamed` rows are written as by `stream`.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        source, target, start, step, row_count, is_streamed = args
        vectors = [_load(context, builder, square, source, _I64(row * LANES)) for row in range(LANES)]
        if out.dtype == types.uint8:  # with four bytes to a lane, there is a quarter as much to move
            levels = [builder.fptosi(vector, INTS) for vector in vectors]
            spans = [slice(at, at + LANE_BYTES) for at in range(0, LANES, LANE_BYTES)]
            words = interleaved(builder, [packed_levels(builder, levels[span]) for span in spans])
            quarters = [shuffle(builder, word, word, list(range(LANES))[span]) for word in words for span in spans]
            vectors = [builder.bitcast(quarter, ir.VectorType(_BYTE, LANES)) for quarter in quarters]
        else:
            vectors = interleaved(builder, vectors)
        last = builder.sub(row_count, _I64(1))
        rows = [builder.select(builder.icmp_signed("<", _I64(row), last), _I64(row), last) for row in range(LANES)]
        with builder.if_else(is_streamed) as branches:
            for branch, streams in zip(branches, (True, False), strict=True):
                with branch:
                    for row, vector in zip(rows, vectors, strict=True):
                        at = builder.add(start, builder.mul(row, step))
                        _store(context, builder, out, target, at, vector, streams)

    return types.void(square, out, types.int64, types.int64, types.int64, types.boolean), emit


@intrinsic
def finish_streaming(_: Any) -> Any:
    def emit(context: Any, builder: Any, *_: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit
