"""The Op protocol: a transform of many rows of a column at once, which may fuse with the next op."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from feedline.core import memory
from feedline.core.columns import Column, Columns, Names
from feedline.core.errors import RowError, UsageError, check_columns
from feedline.core.functions import check_not_transform
from feedline.core.image_layout import LayoutLink
from feedline.core.ragged import Array

#: Given one row's shape and type, returns the array for all the output rows. It may be a slice of the batch.
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]
#: The format of boxes that ops can move: (left, top, right, bottom) in pixels.
CORNERS = "xyxy"


def allocator(rows: int) -> Allocate:
    return lambda shape, dtype: memory.empty((rows, *shape), dtype)


@dataclass(frozen=True)
class Setting:
    """What an op may look at besides its own columns: the source's `metadata`, and the `other` columns."""

    metadata: Mapping[str, Any] = field(default_factory=dict)
    other: Columns = field(default_factory=dict)


class Op(ABC):
    """A transform for `Dataset.map` that takes many rows in one call, on any thread.

    A subclass sets `default_column` and defines `apply`. One that draws random values sets `is_random`.

    Example:
        class Double(Op):
            default_column = "x"

            def apply(self, column, keys, allocate):
                return np.asarray(column) * 2
    """

    #: The column that `map` applies it to when given no `on`, and any more that it then takes.
    default_column: str
    other_default_columns: Names = ()
    is_random = False
    #: It only scales and shifts each channel, casts, or changes the layout, which a device can do as well.
    is_scaling = False
    #: It mixes rows, so it must come after `batch`.
    needs_batches = False
    #: It calls the user's Python.
    runs_python = False
    #: It takes its boxes to be in another format than CORNERS.
    takes_other_boxes = False
    #: The layout that it reports for its images is that of every one, whatever their shapes suggest.
    knows_layout = False

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def tied_columns(self) -> Names:
        """The columns that must be transformed with its own if they are present, as boxes must with a crop."""
        return ()

    @property
    def doubtful_columns(self) -> Names:
        """The columns that may be tied, depending on their values. `check_inputs` is given them to decide."""
        return ()

    @property
    def following_columns(self) -> Names:
        """The columns that `apply_together` is given if they are present, even when `on` does not name them."""
        return ()

    @abstractmethod
    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        """Transform every row, or raise RowError.

        Args:
            column: The rows.
            keys: An array with a random key for each row, for each op that was fused into this one. So fusing never
                changes an op's random values.
            allocate: Gives an array for the result, which saves a copy. Using it is optional.
        """

    def roles_of(self, on: Names, given: Names | None) -> Names | None:
        """The role, such as "boxes", of each column in `on`, or None if the op applies to each of them alone."""
        return None

    def box_format_after(self, before: str | None) -> str | None:
        """The format in which it leaves its boxes, given any that they are known to have. Raises if it is wrong."""
        return before

    def as_input(self, name: str, column: Column) -> Column:
        """What `apply` is given for the column `name`, for an op to which the name says how to read the values."""
        return column

    def check_inputs(self, own: Columns, roles: Names | None, other: Columns) -> None:  # noqa: B027
        """Raise if the op would corrupt one of its `own` columns, or leave one of the `other` no longer matching."""

    def for_columns(self, own: Columns, keys: Sequence[Array]) -> Op:
        """The op to `apply` to each of several columns without roles, if its draws must suit them all."""
        return self

    def apply_together(self, columns: Columns, keys: Sequence[Array], allocate: Allocate, setting: Setting) -> Columns:
        """`apply` for several columns, keyed by role. `allocate` is for the role `default_column`."""
        raise NotImplementedError

    def fuse(self, following: Op) -> Op | None:
        """One op with the effect of this one and then `following`, if there is such an op."""
        return None

    def leading_to(self, later: Op) -> Op:
        """This op, with any check that it must make on behalf of `later`, the next op on its column.

        It is used where users' functions come between the two, so that they cannot fuse.
        """
        return self

    def __call__(self, value: Any, rng: np.random.Generator | int | None = None) -> Any:
        """Apply it to one value, or to a dict of them by role. `rng` is a generator, or the seed for one."""
        return call_ops([self], value, rng)


def flattened(ops: Any) -> list[Any]:
    """The ops and functions in nested lists, in order."""
    return [leaf for op in ops for leaf in flattened(op)] if isinstance(ops, list | tuple) else [ops]


def box_format_after(before: str | None, step: Any) -> str | None:
    """As `Op.box_format_after`, for an op or the user's function. A function may convert boxes that ops have moved."""
    if isinstance(step, Op):
        return step.box_format_after(before)
    return None if before == CORNERS else before


def call_ops(ops: Sequence[Any], value: Any, rng: np.random.Generator | int | None) -> Any:
    """Apply ops and functions to one value, outside any dataset."""
    for op in ops:
        check_not_transform(op)
    is_random = any(isinstance(op, Op) and op.is_random for op in ops)
    keys = np.zeros((len(ops), 1), np.uint64)
    if is_random:
        keys = np.random.default_rng(rng).bit_generator.random_raw(keys.shape)
    if isinstance(value, Mapping) and "boxes" in value:
        reduce(box_format_after, ops, None)
    start, link = 0, None
    while start < len(ops):
        op, stop = ops[start], start + 1
        while stop < len(ops) and isinstance(op, Op) and (both := op.fuse(ops[stop])):
            op, stop = both, stop + 1
        try:
            if isinstance(op, Op):
                with (link := LayoutLink(link, op.knows_layout)):
                    value = _call_op(op, value, list(keys[start:stop]))
            else:
                before, value = _image_in(value), op(value)
                (link := LayoutLink(link, is_certain=True)).follow([before], [_image_in(value)])
        except RowError as failure:
            raise failure.error from None
        start = stop
    return value


def _image_in(value: Any) -> Any:
    return value.get("image") if isinstance(value, Mapping) else value


def _call_op(op: Op, value: Any, keys: Sequence[Array]) -> Any:
    if not isinstance(value, Mapping):
        return next(iter(op.apply([value], keys, allocator(1))))
    check_columns((op.default_column, *op.other_default_columns), value)
    known = (op.default_column, *op.other_default_columns, *op.tied_columns, *op.following_columns)
    own = {name: value[name] for name in known if name in value}
    if op.needs_batches:
        if set(own) & set(op.tied_columns):
            raise UsageError(f"{op.name} cannot move boxes, masks or keypoints")
        batch: Columns = {name: np.asarray(column) for name, column in own.items()}
        op.check_inputs(batch, tuple(batch), {name: value[name] for name in op.doubtful_columns if name in value})
        return {**value, **op.apply_together(batch, keys, allocator(len(batch[op.default_column])), Setting())}
    columns: Columns = {name: [part] for name, part in value.items()}
    if not (roles := op.roles_of(tuple(value), None)):
        op.check_inputs({op.default_column: columns.pop(op.default_column)}, None, columns)
        return {**value, op.default_column: _call_op(op, value[op.default_column], keys)}
    op.check_inputs(columns, roles, {})
    rows = op.apply_together(columns, keys, allocator(1), Setting())
    return {name: next(iter(rows[name])) for name in value}
