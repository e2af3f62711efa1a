"""Reads the one column of a dataset that an order is planned from, and runs no map that it does not need."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.core.columns import Column
from feedline.core.errors import DataError, UsageError
from feedline.core.lazy import lazy
from feedline.core.ragged import Array, Ragged
from feedline.core.source import Picks
from feedline.core.traits import REORDERS, Trait
from feedline.engine.batch_maker import BatchMaker
from feedline.engine.workers.choice import Workers
from feedline.order.by_value import grouped
from feedline.order.spec import Batch, Groups, Order
from feedline.order.work import ROWS_IN_A_SCAN_STEP, SpanItems
from feedline.plan.pipeline import Pipeline
from feedline.plan.recipe import VALID, Recipe
from feedline.plan.stages.columns import Select


class ScannedColumn(ABC):
    """A number for each record, from its value in the column `name`. `method` is the call that needs them."""

    def __init__(self, recipe: Recipe, name: str, method: str) -> None:
        stages = (*recipe.stages, Select((name,)))
        self._recipe = Recipe(recipe.source, recipe.selection, stages, Order(batch=Batch(ROWS_IN_A_SCAN_STEP)))
        self._name, self._method = name, method

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_pipeline"}

    def of(self, picks: Picks) -> Array:
        if self._recipe.source.traits & (REORDERS | Trait.RANDOM):  # a position's value then differs by epoch
            return self._measure(picks)
        numbers: Array = self.of_every_record[picks.indices]
        return numbers

    @lazy
    def of_every_record(self) -> Array:
        stored = self._stored()
        return self._measure(Picks.of(np.arange(self._pipeline.records.selection.length))) if stored is None else stored

    def _measure(self, picks: Picks) -> Array:
        """Read these records, whatever has been read before."""
        if not len(picks):
            return np.empty(0, np.int64)
        items = SpanItems([range(len(picks))], lambda at: picks[at.start : at.stop], ROWS_IN_A_SCAN_STEP, len(picks))
        with closing(Workers().steps(items, BatchMaker(self._pipeline, form="internal"))) as steps:
            return self._numbers((step[self._name] for step in steps), picks)

    @abstractmethod
    def _numbers(self, chunks: Iterator[Column], picks: Picks) -> Array: ...

    def _stored(self) -> Array | None:
        """Every record's number, if the source knows them without reading."""
        return None

    @lazy
    def _pipeline(self) -> Pipeline:
        only = Pipeline(self._recipe)
        if any(stage.is_random for stage in only.plan.stages):
            raise self._is_random()
        return only

    def _is_random(self) -> UsageError:
        return UsageError(f"{self._method} needs {self._name!r} to keep its values: move random maps after it")

    def _check_amounts(self, numbers: Array, picks: Picks, kind: str) -> None:
        for row in np.flatnonzero(~np.isfinite(numbers) | (numbers < 0))[:1].tolist():
            record = self._pipeline.describe(picks[row : row + 1])
            raise DataError(f"{record}: {self._name!r} is {numbers[row]}, which is not a {kind}: filter such rows out")


class ColumnWeights(ScannedColumn):
    def _numbers(self, chunks: Iterator[Column], picks: Picks) -> Array:
        weights = []
        for chunk in chunks:
            values = np.asarray(chunk if isinstance(chunk, np.ndarray) else [_as_weight(row) for row in chunk])
            if values.ndim != 1 or values.dtype.kind not in "iufb":
                raise UsageError(
                    f"sample needs a number in every row, and {self._name!r} has other values. "
                    f"To draw its values equally often, use balance({self._name!r})"
                )
            weights.append(values.astype(np.float64))
        self._check_amounts(joined := np.concatenate(weights), picks, "weight")
        return joined

    def totals(self) -> Array:
        return running_totals(self.of_every_record)


class ColumnValues(ScannedColumn):
    """Equal values get one number. The numbers count from 0, with no gap."""

    def __init__(self, recipe: Recipe, name: str, method: str, takes_lists: bool = False) -> None:
        super().__init__(recipe, name, method)
        self._takes_lists = takes_lists

    def groups(self) -> Groups:
        return grouped(self.of_every_record)

    def check_one_in_each(self, columns: Mapping[str, Any], cuts: Array) -> None:
        if self._name not in columns:
            return
        codes, valid = self._numbers(iter([columns[self._name]]), Picks.of([])), columns.get(VALID)
        for start, stop in pairwise(cuts.tolist()):
            own = codes[start:stop] if valid is None else codes[start:stop][valid[start:stop]]
            if (own != own[:1]).any():
                raise UsageError(
                    f"{self._name!r} has changed since {self._method} read it, so a batch would have several values: "
                    "make it without random draws, or cache() it first"
                )

    def _numbers(self, chunks: Iterator[Column], picks: Picks) -> Array:
        columns = list(chunks)
        if len(arrays := [own for own in columns if isinstance(own, np.ndarray) and own.ndim == 1]) == len(columns):
            codes: Array = np.unique(np.concatenate(arrays), return_inverse=True)[1]
            return codes
        if not self._takes_lists and any(isinstance(column, Ragged) for column in columns):
            raise UsageError(
                f"{self._method} needs one value in each row, and {self._name!r} holds lists of them: "
                "map each to one value, such as its rarest label"
            )
        numbers: dict[object, int] = {}
        return np.array([numbers.setdefault(self._key(row), len(numbers)) for rows in columns for row in rows])

    def _key(self, value: object) -> object:
        """A hashable form, which is equal for equal values. A tensor's own hash is only its identity."""
        if isinstance(value, str | bytes | int | None):
            return value
        plain = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(plain, list | tuple):
            return tuple(map(self._key, plain))
        if isinstance(plain, dict):
            raise UsageError(f"{self._method} needs plain values, and {self._name!r} holds dicts: map it to one field")
        return plain if plain == plain else None  # NaN differs from itself


def _as_weight(value: Any) -> object:
    """A plain number, or else text, which the caller refuses."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    return plain if isinstance(plain, int | float) else ""


def running_totals(weights: Array) -> Array:
    """As `Weighted` takes them."""
    if not weights.any():
        raise UsageError("sample needs a record with a weight above 0")
    totals = (weights / weights.max()).cumsum()
    ending_at_1: Array = totals / totals[-1]
    return ending_at_1
