"""Makes arrays of the columns whose shape a bucket decides, for batches that each hold one bucket."""

from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.core.columns import Column, Names, Sample, to_samples
from feedline.core.errors import RowError, UsageError, check_columns
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.source import Picks
from feedline.engine.padding import row_shapes
from feedline.order.by_value import grouped
from feedline.order.spec import BatchByValue
from feedline.plan.optimize import Runner
from feedline.plan.pipeline import Pipeline

#: So many records of so many buckets are compared. They are chosen among the dataset's first records.
PROBED_IN_A_BUCKET, PROBED_BUCKETS, FIRST_RECORDS = 4, 8, 1 << 16


class DenseColumns:
    """The columns that the user named, or else those that have one shape within each of a few buckets."""

    def __init__(self, rule: BatchByValue, pipeline: Pipeline, runner: Runner | None) -> None:
        self._bucket = rule.column
        if rule.dense is None:
            self.names = _with_one_shape(_probe_buckets(rule, pipeline, runner))
        else:
            check_columns(rule.dense, pipeline.recipe.sample_names or rule.dense)
            self.names = rule.dense

    def cut(self, name: str, column: Column, cuts: Array) -> list[Any] | None:
        """The batches between `cuts` as views of a Ragged's values, or None for any other column."""
        if name not in self.names or not isinstance(column, Ragged) or isinstance(column.values, Ragged):
            return None
        shapes, batches = row_shapes(column), []
        for start, stop in pairwise(cuts.tolist()):
            if (shapes[start:stop] != shapes[start]).any():
                examples = " and ".join(str(tuple(each)) for each in np.unique(shapes[start:stop], axis=0)[:2].tolist())
                raise UsageError(
                    f"rows of {name!r} with one {self._bucket!r} have the shapes {examples}, so they make no array. "
                    f"Give them one shape, or pad them, or leave {name!r} out of batch_by(..., dense=[...])"
                )
            values = column.values[column.offsets[start] : column.offsets[stop]]
            batches.append(values.reshape(stop - start, *shapes[start]))
        return batches


def _probe_buckets(rule: BatchByValue, pipeline: Pipeline, runner: Runner | None) -> list[list[Sample]]:
    first = Picks.of(np.arange(min(pipeline.records.selection.length, FIRST_RECORDS)))
    members, sizes = grouped(rule.values.of(first))
    starts, buckets = offsets_of(sizes), list[list[Sample]]()
    for bucket in (-sizes).argsort(kind="stable")[:PROBED_BUCKETS]:
        buckets.append([])
        for place in np.unique(np.linspace(0, sizes[bucket] - 1, PROBED_IN_A_BUCKET).astype(np.int64)):
            with suppress(RowError):
                buckets[-1] += to_samples(pipeline.run(Picks.of([members[starts[bucket] + place]]), runner).rows)
    return buckets


def _with_one_shape(buckets: list[list[Sample]]) -> Names:
    verdicts: dict[str, bool] = {}
    for samples in filter(None, buckets):
        for name in samples[0]:
            verdicts[name] = verdicts.get(name, True) and len({_shape_of(sample.get(name)) for sample in samples}) == 1
    if "boxes" in verdicts:
        from feedline.vision.annotations import OF_OBJECTS, PER_OBJECT

        # Where most images have one object, a few records agree by chance.
        verdicts |= dict.fromkeys((*OF_OBJECTS, *PER_OBJECT), False)
    return tuple(name for name, has_one_shape in verdicts.items() if has_one_shape)


def _shape_of(value: Any) -> object:
    return tuple(value.shape) if hasattr(value, "shape") else len(value) if hasattr(value, "__len__") else ()
