"""Gives columns the form that the schema calls for, and cuts them into batches."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.core.columns import Blobs, Column, Columns, to_samples
from feedline.core.errors import UsageError
from feedline.core.pictures import check_no_palette, may_be_crops
from feedline.core.ragged import Array
from feedline.core.schema import OBJECT, Field, Schema, field_of, widen_to
from feedline.core.traits import Trait
from feedline.core.user_lock import off_the_clock
from feedline.engine.crops import CropsRow, Forms, by_place, checked_rows, shared_forms
from feedline.engine.dense import DenseColumns
from feedline.engine.padded_channels import check_channels, columns_with_channels
from feedline.engine.padding import Padding, as_padding, check_rows_fit, needs_axis, pad_batches, sets_size
from feedline.order.spec import BatchByValue
from feedline.plan.optimize import Runner
from feedline.plan.pipeline import Pipeline
from feedline.plan.recipe import length_column


class Collator:
    """Packs lists of Python values into arrays, and checks that rows fit their padding.

    Inferring a column's form runs the user's code on a few more records, so it is done only when needed, and once.
    """

    def __init__(self, pipeline: Pipeline, runner: Runner | None) -> None:
        self._pipeline, self._runner, self._known = pipeline, runner, pipeline.known_fields
        #: By column. A padding gains its `axis` when the first rows show that it needs one.
        self.paddings = {name: as_padding(given) for name, given in pipeline.recipe.pad.items()}
        self._sized = [name for name, padding in self.paddings.items() if sets_size(padding)]
        self._with_channels = columns_with_channels(pipeline.recipe)
        self._inferred: Schema | None = None
        self._dense: DenseColumns | None = None
        self._crops: dict[str, Forms | None] = {}
        self._lock = threading.Lock()

    def dense_columns(self) -> DenseColumns | None:
        """None unless each batch holds one bucket."""
        rule = self._pipeline.recipe.order.batch
        if self._dense is None and isinstance(rule, BatchByValue) and rule.per_group is None:
            with off_the_clock(), self._lock:
                self._dense = self._dense or DenseColumns(rule, self._pipeline, self._runner)
        return self._dense

    def cut(self, columns: Columns, cuts: Array) -> list[Columns]:
        recipe = self._pipeline.recipe
        for name, content in self._with_channels.items():
            check_channels(name, columns.get(name, []), cuts, content, recipe.pad[name])
        rule = recipe.order.batch
        if isinstance(rule, BatchByValue) and not rule.per_group and Trait.PYTHON in recipe.traits:
            rule.values.check_one_in_each(columns, cuts)
        return cut_batches(columns, cuts, self.paddings, self.dense_columns())

    def pack(self, columns: Columns) -> Columns:
        """Raises `RowError` for a row that does not fit."""
        columns = {name: self._packed(name, rows) if isinstance(rows, list) else rows for name, rows in columns.items()}
        for name in self._sized:
            if name in columns:
                check_rows_fit(name, columns[name], self._padding(name, columns[name]))
        return columns

    def _packed(self, name: str, values: list[Any]) -> Column:
        if values and (forms := self._crop_forms(name, values[0])):
            return checked_rows(name, values, forms)
        field = self._field(name, values)
        if name == "image" and field.is_numeric:
            check_no_palette(values)
        return widen_to(name, values, field)

    def _crop_forms(self, name: str, row: Any) -> Forms | None:
        """Like any other form, it is decided by the probed records."""
        if name not in self._crops and name not in self.paddings and may_be_crops(row):
            with off_the_clock(), self._lock:
                if name not in self._crops:
                    chunks = self._pipeline.probe(self._runner)
                    self._crops[name] = shared_forms(row for chunk in chunks for row in chunk.rows.get(name, ()))
        return self._crops.get(name)

    def _field(self, name: str, values: list[Any]) -> Field:
        if name in self._known:
            # Its source or cast has checked the values, and text or bytes would stay a list.
            return self._known[name] if self._known[name].is_numeric else OBJECT
        if self._inferred is None:
            if set(map(type, values)) in ({str}, {bytes}):
                return OBJECT  # they stay a list whatever the other rows hold
            with off_the_clock(), self._lock:
                if self._inferred is None:
                    self._inferred = self._pipeline.sample_schema(self._runner)
        field = self._inferred.get(name, OBJECT)
        if name in self.paddings and not field.is_numeric:
            field = field_of(values)  # the records that it was inferred from were all empty
        if name in self.paddings and field.is_numeric and field.shape:
            return replace(field, shape=(None, *field.shape[1:]))
        if field.is_numeric and field.shape and (dense := self.dense_columns()) and name in dense.names:
            return replace(field, shape=(None,) * len(field.shape))  # the probed records may all be of one bucket
        return field if field.is_numeric else OBJECT

    def _padding(self, name: str, column: Column) -> Padding:
        if needs_axis(column, self.paddings[name]):
            with off_the_clock(), self._lock:
                if self.paddings[name].axis is None:
                    self.paddings[name] = replace(self.paddings[name], axis=self._varying_axis(name))
        return self.paddings[name]

    def _varying_axis(self, name: str) -> int:
        shapes = {np.shape(row) for chunk in self._pipeline.probe(self._runner) for row in chunk.rows[name]}
        axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
        if len(axes) != 1:
            # Of three axes that vary, the first counts masks or frames.
            for_images = "axis=(1, 2) for an image after ToTensor, or axis=(0, 1) for one before it"
            advice = f"axis={tuple(axes[-2:])}" if axes else f"axis=-1 for a sound, {for_images}"
            raise UsageError(
                f"rows of {name!r} have shapes such as {sorted(shapes)[:3]}, so it is unclear which axis to pad: "
                f"give Padding {advice}"
            )
        return axes[0]


def cut_batches(
    columns: Columns, cuts: Array, paddings: Mapping[str, Padding], dense: DenseColumns | None = None
) -> list[Columns]:
    """One batch for each pair of neighbouring `cuts`."""
    bounds = list(pairwise(cuts.tolist()))
    sizes = [stop - start for start, stop in bounds]

    def cut(column: Column) -> list[Any]:
        if isinstance(column, np.ndarray) and len(sizes) > 1 and min(sizes) == max(sizes):
            return list(column.reshape(len(sizes), sizes[0], *column.shape[1:]))  # twice as fast as slicing
        if isinstance(column, list) and column and isinstance(column[0], CropsRow):
            return [by_place(column[start:stop]) for start, stop in bounds]
        if isinstance(column, list) and sizes == [len(column)]:
            return [column]  # a copy would touch every value twice more
        return [column[start:stop] for start, stop in bounds]

    parts: Columns = {}
    for name, column in columns.items():
        if name not in paddings:
            parts[name] = (dense and dense.cut(name, column, cuts)) or cut(column)
        else:
            parts[name], lengths = pad_batches(name, column, cuts, sizes, paddings[name])
            parts[length_column(name)] = cut(lengths)
    return to_samples(parts)


def without_blobs(columns: Columns) -> Columns:
    return {name: list(column) if isinstance(column, Blobs) else column for name, column in columns.items()}
