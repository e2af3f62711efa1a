"""`Dataset.unbatch`: the rows that maps of batches return, as a stream that can also be read a batch at a time."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from feedline.combine.batch_rows import BatchToRows, field_of_rows, map_rows
from feedline.combine.nested import RecipeSource
from feedline.core.columns import Column, Columns, Names, Sample, row_count, take, to_samples
from feedline.core.errors import DataError, UsageError, quoted
from feedline.core.random import digest
from feedline.core.schema import Schema, field_of, widest
from feedline.core.source import PROBED_RECORDS, Draw, Stream
from feedline.core.traits import REORDERS, Trait
from feedline.engine.batch_maker import BatchMaker
from feedline.engine.scan import schedule_for
from feedline.engine.workers.choice import Workers
from feedline.order.cursor import Cursor
from feedline.order.schedule import Schedule
from feedline.order.work import WorkItem, WorkItems
from feedline.plan.optimize import Plan
from feedline.plan.pipeline import Pipeline
from feedline.plan.recipe import VALID, Recipe, length_column
from feedline.plan.stages.columns import WithIndex

#: The field of a column whose rows are all empty lists, which says nothing about their type.
ONLY_EMPTY_LISTS = field_of([[]])
#: At most this many batches with rows are mapped to learn the columns' forms.
PROBED_BATCHES = 16


class _Pass:
    """The work items of one pass, a batch in each. It can be begun on one thread and finished on others."""

    def __init__(self, schedule: Schedule, epoch: int, first: int = 0) -> None:
        cursor = schedule.start_of(epoch)
        if first and schedule.passes == 1:
            with closing(_one_by_one(schedule, cursor)) as items:
                cursor, first = next(items).cursor_after(first), 0
        self.items: Iterator[WorkItem] = islice(_one_by_one(schedule, cursor), first, None)
        #: The batches that have been taken from `items` and not yet delivered, and their rows.
        self.taken: list[WorkItem] = []
        self.made: list[Columns] = []

    def taking(self) -> Iterator[WorkItem]:
        for item in self.items:
            self.taken.append(item)
            yield item


def _one_by_one(schedule: Schedule, cursor: Cursor) -> Generator[WorkItem, None, None]:
    with closing(schedule.work_items(cursor)) as items:
        while item := items.take(1):
            if len(item) == 1:
                yield item
                continue
            for step in range(len(item)):  # a stream's last item may hold more
                start, stop = item.cuts[step : step + 2].tolist()
                yield replace(item, picks=item.picks[start:stop], cuts=np.array([0, stop - start]))


class _SingleBatches(WorkItems):
    """A batch in each work item, however many are asked for. Closing it leaves `items` to be continued."""

    def __init__(self, items: Iterator[WorkItem]) -> None:
        self._items = items

    def take(self, steps: int) -> WorkItem | None:
        return next(self._items, None)


@dataclass
class Probe:
    """What the first batches showed."""

    schema: Schema = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    rows_per_batch: float = 0.0


class Unbatched(Stream):
    """The rows that a batched recipe's maps return. Its length is unknown until they have all run."""

    length: int | None = None

    def __init__(self, recipe: Recipe) -> None:
        order = recipe.order
        if order.batch is None:
            raise UsageError("unbatch turns batches into rows, and these are rows already: put it after batch")
        if order.shard:
            raise UsageError("unbatch after shard would leave the ranks with unequal steps: shard its result instead")
        if order.is_endless:
            raise UsageError("unbatch cannot follow repeat(), which never ends: repeat its result instead")
        self.recipe, self.workers = recipe, Workers()
        self.parts = (RecipeSource(recipe.unbatched()),)
        self.classes, self.metadata = recipe.source.classes, recipe.source.metadata
        self.traits = recipe.traits & ~Trait.PYTHON  # which runs on its own workers, as the stream is read
        # Copies share these, so that the batches which were probed are not mapped again.
        self._probes: list[Probe] = []
        self._begun: list[_Pass] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_begun": [], "workers": Workers()}

    def on(self, workers: Workers) -> Unbatched:
        other = Unbatched.__new__(Unbatched)
        vars(other).update(vars(self), recipe=run_on(self.recipe, workers), workers=workers)
        return other

    @property
    def names(self) -> Names | None:
        names = self.recipe.names
        added = {*map(length_column, self.recipe.pad), *([VALID] if self.recipe.fills else [])}
        return None if names is None else tuple(name for name in names if name not in added)

    @property
    def schema(self) -> Schema:
        # An array's width is left to be inferred, so that a later `pad=` can let it vary.
        return {name: form for name, form in self.probe.schema.items() if form.varying_axes or not form.shape}

    def head(self) -> Sequence[Sample]:
        return self.probe.samples

    def fingerprint(self) -> str:
        return digest("unbatch", Pipeline(self.recipe).fingerprint, self.recipe.order.moves)

    def samples(self, draw: Draw) -> Iterator[Sample]:
        with closing(self.chunks(draw)) as chunks:
            for rows in chunks:
                yield from to_samples(rows)

    def batch_count(self, draw: Draw) -> int | None:
        return self._schedule(draw).steps(draw.epoch)

    def chunks(
        self, draw: Draw, then: Plan | None = None, first: int = 0, count: int | None = None
    ) -> Generator[Columns, None, None]:
        """The rows of each of `count` batches from number `first` on, after the stages of `then`."""
        is_as_probed = draw == Draw() or not self.traits & (REORDERS | Trait.RANDOM | Trait.TAKES_EPOCH)
        try:
            begun = (self._begun if is_as_probed and not first else []).pop()
        except IndexError:
            begun = _Pass(self._schedule(draw), draw.epoch, first)
        if self.workers.new_pool:  # where a function may give other values than here, as `hash` does
            begun.items, begun.made = chain(begun.taken, begun.items), []
        made = begun.made[:count]
        yield from (map_rows(then, rows) if rows else rows for rows in made)
        items = islice(begun.items, None if count is None else count - len(made))
        pipeline = self._pipeline(then)
        with self.workers.runner(pipeline.plan) as runner:
            yield from self.workers.steps(_SingleBatches(items), BatchMaker(pipeline, runner))

    @property
    def probe(self) -> Probe:
        if not self._probes:
            self._probes.append(self._first_batches())
        return self._probes[0]

    def _first_batches(self) -> Probe:
        """Map batches until the columns' forms are known, and keep their rows for the first pass."""
        begun, probe, with_rows = _Pass(self._schedule(Draw()), 0), Probe(), 0
        with closing(Workers(0).steps(_SingleBatches(begun.taking()), BatchMaker(self._pipeline(None)))) as chunks:
            for rows in chunks:
                begun.made.append(rows)
                if not (count := row_count(rows)):
                    continue
                with_rows += 1
                probe.schema = widened(probe.schema, rows)
                some = np.arange(0, count, -(-count // PROBED_RECORDS))
                probe.samples += to_samples({name: take(column, some) for name, column in rows.items()})
                # An array may be as wide as its batch's longest row, which only a second batch can show.
                has_array = any(isinstance(column, np.ndarray) and column.ndim > 1 for column in rows.values())
                is_unsure = ONLY_EMPTY_LISTS in probe.schema.values() or (has_array and with_rows == 1)
                if not is_unsure or with_rows == PROBED_BATCHES:
                    break
        probe.rows_per_batch = sum(map(row_count, begun.made)) / max(len(begun.made), 1)
        self._begun.append(begun)
        return probe

    def _schedule(self, draw: Draw) -> Schedule:
        """With a partial last batch in place of a filled one, since rows made from filler could not be told apart."""
        order = self.recipe.order
        if order.batch and self.recipe.fills:
            order = replace(order, batch=replace(order.batch, last="partial"))
        pipeline = Pipeline(replace(self.recipe, order=order, batch_stages=()))
        pipeline.plan = Plan.of(self.recipe)  # so that only the columns which the maps need are prefetched
        return schedule_for(pipeline, draw.nested_seed, base=replace(draw, branch=(), pins_fixed_shuffles=True))

    def _pipeline(self, then: Plan | None) -> Pipeline:
        pipeline = Pipeline(self.recipe)
        stage = BatchToRows(pipeline.plan.batch_stages, self.recipe.pad, self.recipe.fills, pipeline.known_fields, then)
        pipeline.plan = replace(pipeline.plan, batch_stages=(stage,))
        return pipeline


def widened(schema: Schema, rows: Columns) -> Schema:
    """`schema`, with fields that also fit `rows`."""
    if schema and schema.keys() != rows.keys():
        raise DataError(f"the maps returned the columns {quoted(rows)} for one batch, and {quoted(schema)} for others")
    found = {name: field_of_rows(rows[name]) for name in schema or rows}
    return {name: widest([schema.get(name, form), form]) for name, form in found.items()}


def python_values(column: Column) -> Column:
    """Undoes the packing of a batch that happened to hold only numbers, in a column that also has nulls."""
    return column.tolist() if hasattr(column, "tolist") else column


def run_on(recipe: Recipe, workers: Workers) -> Recipe:
    """`recipe`, with the maps before its `unbatch`, if it has one, running on these workers."""
    return replace(recipe, source=recipe.source.on(workers)) if isinstance(recipe.source, Unbatched) else recipe


def unbatched_source(recipe: Recipe) -> Unbatched | None:
    """The source, if it is an `unbatch` whose batches can each go through the rest of `recipe` on their own."""
    needs_indices = any(stage.is_random or isinstance(stage, WithIndex) for stage in recipe.stages)
    is_plain = recipe.order.is_plain and not recipe.selection and not needs_indices
    return recipe.source if is_plain and isinstance(recipe.source, Unbatched) else None


def row_stages(recipe: Recipe) -> Plan:
    """What follows `unbatch` in a recipe that has an `unbatched_source`."""
    return replace(Plan.of(recipe), source=None)
