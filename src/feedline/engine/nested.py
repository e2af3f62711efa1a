"""A whole dataset as the source of another: for combining, caching and filtering."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.core.columns import Columns, Names, concatenate
from feedline.core.fetching import Fetching, Ranges, Reach, fetch_from, reach_of
from feedline.core.lazy import lazy
from feedline.core.ragged import Array
from feedline.core.random import digest
from feedline.core.schema import Schema
from feedline.core.source import Draw, Picks, Source
from feedline.engine.maps import Function, FunctionStage
from feedline.engine.pipeline import Pipeline
from feedline.engine.recipe import Recipe
from feedline.engine.scan import scan_records
from feedline.engine.stages import Select
from feedline.order.arrange import Arranger, Scattered, files_of, has_shuffle, length_after
from feedline.order.runs import Outlook

#: The column in which a filter's verdicts travel.
PASSES = "_feedline.passes"


class RecipeSource(Source, Fetching, Scattered):
    """The records of a finite recipe that is neither sharded nor batched, in its order and through its maps."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._whole = recipe, Pipeline(recipe)
        self._pruned: dict[Names, Pipeline] = {}
        self.classes, self.metadata = recipe.source.classes, recipe.source.metadata
        self.is_random = recipe.is_random
        self.reshuffles = recipe.reshuffles
        self.repeats = recipe.source.repeats or recipe.order.repeats
        self.runs_python = recipe.source.runs_python or any(stage.runs_python for stage in recipe.stages)
        self.default_locality = None if recipe.order.before else recipe.source.default_locality

    @property
    def length(self) -> int:
        return length_after(self._whole.records.selection.length, self._recipe.order.before)

    @property
    def names(self) -> Names | None:
        return self._recipe.names

    @lazy
    def schema(self) -> Schema:
        return self._whole.sample_schema()

    @property
    def file_bounds(self) -> Array | None:
        # Only for remote data: saved states of local data count on the blocks that stand in for files.
        bounds = self._recipe.source.file_bounds if self.default_locality else None
        return None if bounds is None else self._whole.records.selection.positions_of(bounds)

    def files_of(self, indices: Array) -> Array:
        selected = self._ordered(Picks.of(indices)).indices
        return files_of(self._recipe.source, self._whole.records.selection.indices(selected))

    @property
    def reach(self) -> Reach:
        return Reach() if has_shuffle(self._recipe.order.before) else reach_of(self._recipe.source)

    def fetch(self, records: Ranges, columns: Sequence[str] | None) -> Iterator[None]:
        if columns is None or columns:
            outlook, whole = Outlook(0, 0, is_first=True), self._whole.records
            selected = Arranger(Draw(), whole).whole(self._recipe.order.before).needed(records, outlook)
            own = whole.selection.needed(selected, outlook)
            yield from fetch_from(self._recipe.source, own, self._pipeline(columns).plan.columns)

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        if columns is not None and not columns:
            return {}
        return self._pipeline(columns).run(self._ordered(picks)).rows

    def describe(self, pick: Picks) -> str:
        return self._whole.describe(self._ordered(pick))

    def fingerprint(self) -> str:
        return digest(self._whole.fingerprint, self._recipe.order.before)

    def _ordered(self, picks: Picks) -> Picks:
        run = Arranger(picks.draw, self._whole.records).whole(self._recipe.order.before)
        indices, passes = run.at(picks.indices, picks.passes)
        return Picks(indices, passes, picks.draw)

    def _pipeline(self, columns: Sequence[str] | None) -> Pipeline:
        if columns is None:
            return self._whole
        if (names := tuple(columns)) not in self._pruned:
            self._pruned[names] = Pipeline(replace(self._recipe, stages=(*self._recipe.stages, Select(names))))
        return self._pruned[names]


def all_columns(recipe: Recipe) -> Columns:
    parts = list(scan_records(recipe))
    return {name: concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def with_verdicts(recipe: Recipe, test: Callable[..., Any], on: Names | None) -> Recipe:
    """`recipe` with the column PASSES, which says whether each record passes `test`."""
    if on is None:
        stage = FunctionStage(
            (Function.of(lambda sample: sample | {PASSES: bool(test(sample))}),), 0, None, None, False
        )
    else:
        stage = FunctionStage((Function.of(lambda *values: bool(test(*values))),), 0, on, (PASSES,), False)
    return replace(recipe, stages=(*recipe.stages, stage))


def passing_indices(judged: Recipe) -> Array:
    verdicts = replace(judged, stages=(*judged.stages, Select((PASSES,))))
    parts = [np.asarray(columns[PASSES], bool) for columns in scan_records(verdicts)]
    return np.flatnonzero(np.concatenate([np.empty(0, bool), *parts]))
