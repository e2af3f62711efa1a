"""Single instructions that Numba has no spelling for."""

from typing import Any

from llvmlite import ir
from numba import types

from feedline.core.jit import intrinsic, pointer_to
from feedline.core.vectors import LANES, broadcast

#: How many bytes `copy_and_find` takes at once.
SEARCH_BYTES = 32


@intrinsic
def choose(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """A conditional move, which the compiler may not turn into a branch."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), emit


@intrinsic
def address_of(_: Any, array: Any, at: Any, count: Any) -> Any:
    """Of `array[at]`, for access to `count` items from there, which NUMBA_BOUNDSCHECK=1 checks."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ptrtoint(pointer_to(context, builder, array, *args), ir.IntType(64))

    return types.int64(array, types.int64, types.int64), emit


@intrinsic
def item_at(_: Any, address: Any, number: Any, kind: Any) -> Any:
    """Item `number` of an array of the NumPy type `kind` at `address`. The caller vouches for both."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first = builder.inttoptr(args[0], context.get_data_type(kind.dtype).as_pointer())
        return context.cast(builder, builder.load(builder.gep(first, [args[1]])), kind.dtype, types.int64)

    return types.int64(types.int64, types.int64, kind), emit


@intrinsic
def word_at(_: Any, address: Any, number: Any) -> Any:
    """`item_at` for int64, which is always loaded. Two plain loads and a `choose` would become one slower load."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first = builder.inttoptr(args[0], ir.IntType(64).as_pointer())
        return builder.load_atomic(builder.gep(first, [args[1]]), "monotonic", 8)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def count_up_to(_: Any, address: Any, most: Any) -> Any:
    """How many of the LANES int32 items at `address` are at `most` that."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        items = builder.load(builder.inttoptr(args[0], ir.VectorType(args[1].type, LANES).as_pointer()), align=4)
        flags = builder.bitcast(builder.icmp_signed("<=", items, broadcast(builder, args[1])), ir.IntType(LANES))
        return builder.zext(builder.ctpop(flags), ir.IntType(64))

    return types.int64(types.int64, types.int32), emit


@intrinsic
def set_word(_: Any, address: Any, number: Any, value: Any) -> Any:
    """Write `value`, as wide as its type is, at the start of int64 `number` from `address`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        word = builder.gep(builder.inttoptr(args[0], ir.IntType(64).as_pointer()), [args[1]])
        builder.store(args[2], builder.bitcast(word, args[2].type.as_pointer()))

    return types.void(types.int64, types.int64, value), emit


@intrinsic
def copy_and_find(_: Any, data: Any, start: Any, out: Any, at: Any, wanted: Any) -> Any:
    """Copy SEARCH_BYTES from `data[start]` to `out[at]`. Returns how many of them come before the first `wanted`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector, mask = ir.VectorType(ir.IntType(8), SEARCH_BYTES), ir.IntType(SEARCH_BYTES)
        source = pointer_to(context, builder, data, args[0], args[1], SEARCH_BYTES)
        target = pointer_to(context, builder, out, args[2], args[3], SEARCH_BYTES)
        items = builder.load(builder.bitcast(source, vector.as_pointer()), align=1)
        builder.store(items, builder.bitcast(target, vector.as_pointer()), align=1)
        first = builder.insert_element(vector(None), args[4], ir.IntType(32)(0))
        spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), SEARCH_BYTES)(None))
        found = builder.bitcast(builder.icmp_unsigned("==", items, spread), mask)
        return builder.zext(builder.cttz(found, ir.IntType(1)(0)), ir.IntType(64))

    return types.int64(data, types.int64, out, types.int64, types.uint8), emit
