"""`Dataset.cache`: another dataset's rows, kept in memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from feedline.combine.nested import RecipeSource
from feedline.combine.unbatch import python_values, row_stages, run_on, unbatched_source, widened
from feedline.core.arrays import Arrays
from feedline.core.columns import Column, Columns, Names, concatenate
from feedline.core.errors import RowError, check_columns
from feedline.core.lazy import lazy
from feedline.core.schema import Field, Schema, widen_to
from feedline.core.source import Draw, Picks
from feedline.core.traits import Trait
from feedline.engine.batch_maker import BatchMaker
from feedline.engine.scan import schedule_for
from feedline.engine.workers.choice import Workers
from feedline.order.spec import Batch, Order
from feedline.order.work import ROWS_IN_A_SCAN_STEP
from feedline.plan.pipeline import Pipeline
from feedline.plan.recipe import Recipe


class Cached(Arrays):
    """It is filled by `workers` when it is first needed, and by column if it follows `unbatch`."""

    def __init__(self, recipe: Recipe, workers: Workers) -> None:
        self._recipe, self._workers = run_on(Recipe(recipe.source, recipe.selection, recipe.stages), workers), workers
        self.classes, self.metadata = recipe.source.classes, recipe.source.metadata
        self.parts = (RecipeSource(self._recipe),)
        self.traits = recipe.source.traits & (Trait.REPEATS | Trait.RELATED_CLIPS)
        self.has_paths = recipe.source.has_paths

    @lazy
    def columns(self) -> Columns:
        recipe = self._recipe
        if (source := unbatched_source(recipe)) is None:
            pipeline = Pipeline(replace(recipe, order=Order(batch=Batch(ROWS_IN_A_SCAN_STEP))))
            schedule = schedule_for(pipeline, 0)
            with self._workers.runner(pipeline.plan) as runner:
                maker = BatchMaker(pipeline, runner, form="internal")
                parts = list(self._workers.steps(schedule.work_items(schedule.start_of(0)), maker))
            return {name: concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}
        parts = [rows for rows in source.chunks(Draw(), row_stages(recipe)) if rows]
        schema = reduce(widened, parts, Schema())
        return {name: _joined(name, [part.pop(name) for part in parts], form) for name, form in schema.items()}

    @property
    def names(self) -> Names | None:
        return self._recipe.names

    def read_paths(self, picks: Picks) -> list[str]:
        return self.parts[0].read_paths(picks)

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        check_columns(columns or (), self.columns)
        return super().read(picks, columns)


def _joined(name: str, parts: list[Column], form: Field) -> Column:
    if not form.is_numeric:
        return [value for part in parts for value in python_values(part)]
    try:
        return concatenate([widen_to(name, part, form) for part in parts])
    except RowError as failure:
        raise failure.error from None
