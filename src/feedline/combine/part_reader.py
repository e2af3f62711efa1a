"""Reads rows that are scattered over the parts of a `concat` or a `mix`.

A call for each part would make a batch cost in proportion to the number of parts. So parts that hold the same kind of
source and go through the same maps are ordered, read and mapped together. That never changes a value.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from feedline.combine.nested import RecipeSource
from feedline.core import memory
from feedline.core.columns import Column, Columns, concatenate, take
from feedline.core.errors import RowError, UsageError, quoted
from feedline.core.ragged import Array
from feedline.core.schema import Field, Schema, widen_to
from feedline.core.source import Draw, Picks, row_keys
from feedline.core.traits import Trait
from feedline.order.index_maps import Stacked, rows_by_value, stack
from feedline.plan.chunk import Chunk
from feedline.plan.stages.columns import WithIndex, WithPath

Branch = tuple[int, ...]


class PartReader:
    """`branches` key each part's random values. At least `least_to_join` parts must be alike to be read as one."""

    def __init__(
        self, parts: Sequence[RecipeSource], branches: Sequence[Branch], schema: Schema, least_to_join: int
    ) -> None:
        self._schema = schema
        alike: dict[Hashable, list[int]] = {}
        for number, part in enumerate(parts):
            alike.setdefault(_join_key(part) if part.length else None, []).append(number)
        self._groups: list[_Single | _Joined] = []
        self._group_of, self._place_of = np.zeros((2, len(parts)), np.int64)
        for key, numbers in alike.items():
            joins = key is not None and len(numbers) >= least_to_join
            for members in [numbers] if joins else [[number] for number in numbers]:
                self._group_of[members], self._place_of[members] = len(self._groups), np.arange(len(members))
                own = [parts[number] for number in members], [branches[number] for number in members]
                self._groups.append(_Joined(*own) if joins else _Single(own[0][0], own[1][0]))

    def read(self, owners: Array, picks: Picks, columns: Sequence[str] | None) -> Columns:
        """Row i is `picks.indices[i]` of the part `owners[i]`."""
        if len(self._groups) == 1:
            return self._widened(self._groups[0].read(owners, picks, columns))

        def read_group(group: int, rows: Array) -> Columns:
            own = Picks(picks.indices[rows], picks.passes[rows], picks.draw)
            return self._widened(self._groups[group].read(self._place_of[owners[rows]], own, columns))

        return read_by_group(self._group_of[owners], read_group)

    def _widened(self, columns: Columns) -> Columns:
        """A part's arrays in the form that fits every part. Lists get theirs when they are batched."""
        return {name: _widened(name, column, self._schema.get(name)) for name, column in columns.items()}


def _widened(name: str, column: Column, field: Field | None) -> Column:
    if isinstance(column, list) or field is None:
        return column
    if isinstance(column, np.ndarray) and column.shape[1:] == field.shape and field.is_numeric:
        wide = np.dtype(field.dtype)
        if column.dtype == wide:
            return column
        if column.ndim < 3 and wide.kind in "iu" and np.can_cast(column.dtype, wide):  # no value need be checked
            widened = memory.empty(column.shape, wide)
            widened[...] = column
            return widened
    return widen_to(name, column, field)


def read_by_group(groups: Array, read: Callable[[int, Array], Columns]) -> Columns:
    """Call `read` with each distinct one of `groups` and its rows, and put the results back in the rows' order."""
    results, order = [], []
    for group, rows in rows_by_value(groups):
        try:
            results.append(read(group, rows))
        except RowError as failure:
            raise RowError(int(rows[failure.row]), failure.error) from None
        order.append(rows)
    if len(results) == 1:
        return results[0]
    check_same_names([tuple(result) for result in results])
    return {name: _merged([result[name] for result in results], order, len(groups)) for name in results[0]}


def _merged(parts: Sequence[Any], order: Sequence[Array], count: int) -> Column:
    first = parts[0]
    if all(
        isinstance(part, np.ndarray) and (part.dtype, part.shape[1:]) == (first.dtype, first.shape[1:])
        for part in parts
    ):
        merged = memory.empty((count, *first.shape[1:]), first.dtype)  # so each row is copied only once
        for part, rows in zip(parts, order, strict=True):
            merged[rows] = part
        return merged
    back = np.empty(count, np.int64)
    back[np.concatenate(order)] = np.arange(count)
    return take(concatenate(parts), back)


def check_same_names(each: Sequence[Sequence[str]]) -> None:
    for names in each:
        if set(names) != set(each[0]):
            raise UsageError(
                f"one dataset has the columns {quoted(each[0])} and another {quoted(names)}: "
                "select or rename until they match"
            )


class _Single:
    def __init__(self, part: RecipeSource, branch: Branch) -> None:
        self._part, self._branch = part, branch

    def read(self, which: Array, picks: Picks, columns: Sequence[str] | None) -> Columns:
        return self._part.read(replace(picks, draw=picks.draw.child(*self._branch)), columns)


class _Joined:
    def __init__(self, parts: Sequence[RecipeSource], branches: Sequence[Branch]) -> None:
        self._parts, self._branches = parts, branches
        sources = [part.recipe.source for part in parts]
        self._read = type(sources[0]).joined(sources)
        self._selections = stack([part.pipeline.records.selection for part in parts])
        self._latest: tuple[Draw, Stacked, Array] | None = None

    def read(self, which: Array, picks: Picks, columns: Sequence[str] | None) -> Columns:
        if columns is not None and not columns:
            return {}
        first, (orders, records_keys) = self._parts[0], self._arranged(picks.draw)
        selected, passes = orders(which, picks.indices, picks.passes)
        indices, passes = self._selections(which, selected, passes)
        keys = row_keys(records_keys[which], indices, passes) if Trait.RANDOM in first.traits else None
        plan = first.pruned(columns).plan
        chunk = Chunk(
            Picks(indices, passes, picks.draw, own_keys=keys), columns=self._read(which, indices, plan.columns)
        )
        return plan.run_samples(chunk).rows

    def _arranged(self, draw: Draw) -> tuple[Stacked, Array]:
        """Every part's order, and the key of its records' random values."""
        latest, draw = self._latest, replace(draw, loader_epoch=0, mix_offsets=())  # which change neither
        if latest is None or latest[0] != draw:
            draws = [draw.child(*branch) for branch in self._branches]
            orders = stack([part.order_for(own) for part, own in zip(self._parts, draws, strict=True)])
            self._latest = latest = draw, orders, np.array([own.records_key() for own in draws], np.uint64)
        return latest[1:]


def _join_key(part: RecipeSource) -> Hashable:
    source, stages = part.recipe.source, part.recipe.stages
    if (key := source.join_key) is None or any(isinstance(stage, WithIndex | WithPath) for stage in stages):
        return None
    return type(source), key, _identity(stages)


def _identity(value: Any) -> Hashable:
    """Equal only for stages that are sure to do the same: those with equal settings, and the very same functions."""
    if isinstance(value, list | tuple):
        return tuple(map(_identity, value))
    if type(value) is dict:
        return _identity(list(value.items()))
    if is_dataclass(value) and type(value).__module__.startswith("feedline."):
        return id(type(value)), _identity([getattr(value, field.name) for field in fields(value) if field.init])
    return value if isinstance(value, str | int | None) else (id(value),)
