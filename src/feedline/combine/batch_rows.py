"""Turns what the maps of a batch returned into columns of rows, with no padding. It runs on the workers."""

from __future__ import annotations

import array
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from feedline.combine.unpadding import check_padding_stayed, unpadded
from feedline.core import user_lock
from feedline.core.arrays import as_columns
from feedline.core.columns import Blobs, Column, Columns, Names, row_count, take
from feedline.core.errors import RowError, UsageError, check_columns
from feedline.core.pictures import Crops
from feedline.core.ragged import Ragged, offsets_of
from feedline.core.schema import Field, Schema, field_of, widen_to
from feedline.core.source import Picks
from feedline.core.traits import Trait
from feedline.plan.chunk import Chunk
from feedline.plan.optimize import Plan
from feedline.plan.recipe import VALID, length_column
from feedline.plan.stages.columns import Stage


class SourceValues(list[Any]):
    """Values that the maps passed on. They keep their source's field, which one batch of them might not show."""

    field: Field


def field_of_rows(column: Column) -> Field:
    return column.field if isinstance(column, SourceValues) else field_of(column)


@dataclass(frozen=True)
class BatchToRows(Stage):
    """Runs `maps` on a batch, and then `then` on the rows that they returned. With no rows it gives no columns."""

    maps: tuple[Stage, ...]
    pad: Mapping[str, Any]
    #: The maps expect the column `valid`, as after `last="fill"`. They are never given filler.
    adds_valid: bool
    #: The fields that are known of the batch's columns.
    known: Schema
    then: Plan | None = None

    @property
    def runs_python(self) -> bool:  # type: ignore[override]
        return any(stage.runs_python for stage in self.maps + (self.then.stages if self.then else ()))

    @property
    def name(self) -> str:
        return "unbatch"

    def names_after(self, names: Names) -> None:
        return None

    def pruned(self, needed: set[str]) -> tuple[Stage, None]:
        return self, None

    def run(self, columns: Columns, chunk: Chunk) -> Columns:
        given = columns | ({VALID: np.ones(len(chunk.picks), bool)} if self.adds_valid else {})
        mapped = replace(chunk, columns=dict(given), seconds={})
        if self.maps:
            Plan(None, None, (), self.maps[:-1]).run_batch(mapped)
        # A function may fill the same array again, so its arrays are copied before the next call can start.
        with user_lock.held() if self.maps and Trait.SERIAL in self.maps[-1].traits else nullcontext():
            returned = Plan(None, None, (), self.maps[-1:]).run_batch(mapped).rows
            returned = {name: _copied(values) for name, values in self._without_padding(returned, given).items()}
        rows = {name: self._column(name, values, given) for name, values in returned.items()}
        if len(set(map(len, rows.values()))) > 1:
            lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in rows.items())
            raise UsageError(
                f"unbatch needs columns with as many rows as each other, but {lengths}: "
                "return only the columns that belong to the new rows, or select them before unbatch"
            )
        if self.adds_valid and not (valid := np.asarray(rows.pop(VALID, True), bool)).all():
            rows = {name: take(column, np.flatnonzero(valid)) for name, column in rows.items()}
        return map_rows(self.then, rows) if row_count(rows) else {}

    def _column(self, name: str, values: Any, given: Columns) -> Column:
        if isinstance(values, Blobs):
            return list(values)
        if isinstance(values, Crops):
            return list(map(list, zip(*values, strict=True)))
        if not isinstance(values, list | tuple):
            return as_columns({name: values})[name]
        for original, field in self.known.items():
            if field.dtype == "object" and _come_from(values, given.get(original), is_named_alike=original == name):
                (kept := SourceValues(values)).field = field
                return kept
        return _packed(name, list(values))

    def _without_padding(self, returned: Columns, given: Columns) -> Columns:
        """Each padded column cut back to its rows' lengths, and without the column of those lengths."""
        rows = dict(returned)
        for padded in (name for name in self.pad if name in given):
            before, lengths = np.asarray(given[padded]), np.asarray(given[length_column(padded)])
            axes = 1 + lengths.reshape(len(lengths), -1).shape[1]  # the rows, and those that are padded
            new_lengths: Any = rows.pop(length_column(padded), None)
            for name, values in returned.items():
                if name in (*self.pad, *map(length_column, self.pad)) and name != padded:
                    continue
                shape = _dense_shape(values)
                is_padded = shape[1:axes] == before.shape[1:axes]
                if values is given[padded]:
                    if np.array_equal(new_lengths, lengths) or new_lengths is None:  # a map may have written to it
                        check_padding_stayed(name, before, before, lengths, self.pad[padded])
                    rows[name] = unpadded(before, lengths, self.pad[padded])
                elif name == padded and is_padded and new_lengths is not None and len(new_lengths) == shape[0]:
                    if np.array_equal(new_lengths, lengths):  # a map that gives new lengths says what to keep
                        check_padding_stayed(name, before, np.asarray(values), lengths, self.pad[padded])
                    rows[name] = unpadded(np.asarray(values), np.asarray(new_lengths), self.pad[padded])
                elif (is_padded or (name == padded and len(shape) > 1)) and values is not given.get(name):
                    if (lengths.reshape(len(lengths), -1) != before.shape[1:axes]).any():
                        raise UsageError(
                            f"unbatch cannot tell which values of {name!r} are the padding of {padded!r}: "
                            "return its rows as a Ragged without their padding, or batch without pad="
                        )
                    rows[name] = list(values) if name == padded else values
        return rows


def map_rows(plan: Plan | None, rows: Columns) -> Columns:
    """Run a plan whose stages need neither random values nor indices, on rows that are already read."""
    if plan is None:
        return rows
    check_columns(plan.columns or (), rows)
    picks = Picks.of(np.arange(row_count(rows)))
    columns = rows if plan.columns is None else {name: rows[name] for name in plan.columns}
    try:
        return plan.run_samples(Chunk(picks, [picks.indices], columns)).rows
    except RowError as failure:  # whose row is not one of the source's records
        failure.error.add_note(f"Raised in row {failure.row} of those that the maps of one batch returned")
        raise failure.error from failure.error.__cause__


def _copied(values: Any) -> Any:
    if isinstance(values, Ragged):
        return values.map_arrays(np.array)
    return values.copy() if isinstance(values, np.ndarray) else values


def _come_from(values: Any, original: Any, is_named_alike: bool) -> bool:
    """Whether `values` is that column, or some of its very objects under the same name."""
    if values is original:
        return True
    return is_named_alike and isinstance(original, list) and set(map(id, values)) <= set(map(id, original))


def _dense_shape(values: Any) -> tuple[int, ...]:
    """The shape of an array, or the first two axes of a list of equally long rows."""
    if isinstance(values, list | tuple):
        sizes = {len(row) if isinstance(row, list | tuple) or getattr(row, "shape", None) else None for row in values}
        return (len(values), *(size for size in sizes if size is not None)) if len(sizes) == 1 else ()
    return tuple(getattr(values, "shape", ()))


def _packed(name: str, rows: list[Any]) -> Column:
    """A list's rows vary in length, and so do the lists inside them, even if they are all alike in this batch."""
    if (integers := _lists_of_integers(rows)) is not None:
        return integers
    field = field_of(rows)
    if not (field.is_numeric and rows):
        return rows
    if field.shape:
        depth, inner = 0, rows
        while inner and type(inner[0]) is list:
            depth, inner = depth + 1, list(chain.from_iterable(inner))
        axes = max(depth, 1)
        field = Field(field.dtype, (None,) * axes + field.shape[axes:], field.nested or depth > 1)
    try:
        return widen_to(name, rows, field)
    except RowError as failure:
        raise failure.error from None


def _lists_of_integers(rows: list[Any]) -> Ragged | None:
    """What a tokenizer returns, packed in one pass. None for anything else."""
    if set(map(type, rows)) != {list} or type(next(chain.from_iterable(rows), None)) is not int:
        return None
    values = array.array("q")
    with suppress(TypeError, OverflowError):  # where NumPy would cut a fraction off, this raises
        for row in rows:
            values.fromlist(row)
        return Ragged(np.frombuffer(values, np.int64), offsets_of(list(map(len, rows))))
    return None
