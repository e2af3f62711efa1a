"""Schedules for recipes, and the passes over data that Feedline makes for its own needs."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import numpy as np

from feedline.core.columns import Blobs, Column, Columns, Sample, to_samples
from feedline.core.errors import UsageError
from feedline.core.fetching import reach_of
from feedline.core.ragged import Array, Ragged
from feedline.core.random import key_of
from feedline.core.source import Draw, Stream
from feedline.engine.ahead import FetchingSchedule
from feedline.engine.jobs import BatchMaker
from feedline.engine.launcher import default_workers, launched_as
from feedline.engine.pace import Pace
from feedline.engine.pipeline import Pipeline
from feedline.engine.recipe import Recipe
from feedline.engine.stages import Cast, Rename, Select
from feedline.engine.threads import outcomes
from feedline.order.indexed import IndexedSchedule
from feedline.order.schedule import Schedule
from feedline.order.steps import Batch, BatchByLength, Order
from feedline.order.streamed import StreamSchedule

ROWS_IN_A_SCAN_STEP = 256


def schedule_for(pipeline: Pipeline, seed: int) -> Schedule:
    """This is where the launcher is asked for the rank, and where filters and caches run."""
    recipe, shard = pipeline.recipe, pipeline.recipe.order.shard
    rank, world = 0, 1
    if shard is not None:
        rank, world = launched_as() if shard.rank is None or shard.world is None else (shard.rank, shard.world)
    if isinstance(recipe.source, Stream):
        return StreamSchedule(recipe.order, seed, rank, world, recipe.source, recipe.selection)
    schedule = partial(FetchingSchedule, plan=pipeline.plan) if reach_of(recipe.source).ahead else IndexedSchedule
    return schedule(recipe.order, seed, rank, world, pipeline.records, cache(partial(_lengths, pipeline)))


def scan(recipe: Recipe, workers: int | None = None, draw: Draw | None = None) -> Generator[Columns, None, None]:
    """One epoch of a batched recipe, in the forms that columns have inside a pipeline."""
    workers = default_workers() if workers is None else workers
    draw = draw or Draw()
    pipeline = Pipeline(recipe)
    schedule = schedule_for(pipeline, key_of(draw.seed, *draw.branch) if draw.branch else draw.seed)
    deals = partial(schedule.deals, schedule.start_of(draw.epoch))
    maker = BatchMaker(pipeline, form="internal")
    with closing(outcomes(deals, maker, workers, Pace(workers))) as made:
        for outcome in made:
            yield from outcome.steps
            if outcome.error:
                raise outcome.error


def scan_records(recipe: Recipe) -> Iterator[Columns]:
    """Every selected record once, in order, through the maps of samples."""
    return scan(Recipe(recipe.source, recipe.selection, recipe.stages, Order(batch=Batch(ROWS_IN_A_SCAN_STEP))))


def scan_samples(recipe: Recipe, draw: Draw) -> Iterator[Sample]:
    """One epoch of an unbatched recipe, on the caller's thread."""
    for columns in scan(replace(recipe, order=replace(recipe.order, batch=Batch(1))), workers=0, draw=draw):
        yield from to_samples(columns)


def _lengths(pipeline: Pipeline) -> Array:
    recipe, rule = pipeline.recipe, pipeline.recipe.order.batch
    assert isinstance(rule, BatchByLength)
    only = Recipe(recipe.source, recipe.selection, (*recipe.stages, Select((rule.column,))))
    plan = Pipeline(only).plan
    if any(stage.is_random for stage in plan.stages):
        raise UsageError(f"batch_by_length needs {rule.column!r} to keep its lengths: move random maps after it")
    if plan.columns and all(isinstance(stage, Select | Rename | Cast) for stage in plan.stages):
        stored = recipe.source.row_lengths(plan.columns[0])
        if stored is not None:
            return stored[pipeline.records.selection.indices(np.arange(pipeline.records.selection.length))]
    parts = [_row_lengths(rule.column, columns[rule.column]) for columns in scan_records(only)]
    return np.concatenate([np.empty(0, np.int64), *parts])


def _row_lengths(name: str, column: Column) -> Array:
    if isinstance(column, Blobs | Ragged):
        return np.asarray((column.data if isinstance(column, Blobs) else column).lengths)
    try:
        return np.array([len(row) for row in column], np.int64)
    except TypeError:
        raise UsageError(f"batch_by_length needs a column of sequences, and {name!r} is not one") from None
