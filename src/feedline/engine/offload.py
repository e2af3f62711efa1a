"""Finds the scaling ops that end a column's maps. A device can apply them, so pixels may cross to it as uint8."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline.core.ragged import Array
from feedline.core.source import Picks, Stream
from feedline.engine.batch_maker import BatchMaker
from feedline.order.cursor import Cursor
from feedline.order.schedule import Schedule
from feedline.order.work import WorkItem
from feedline.plan.chunk import Chunk
from feedline.plan.optimize import Plan, fuse
from feedline.plan.pipeline import Pipeline
from feedline.plan.recipe import Recipe
from feedline.plan.stages.ops import OpStage

_PROBE = "probe"


@dataclass
class Tail:
    """Stages that change one column in place, and whose result nothing later reads."""

    stages: list[OpStage] = field(default_factory=list)

    def trace(self, image: Array) -> list[Array]:
        """What `image` is after each op. They are fused as usual, so they make the same checks."""
        stages = [replace(stage, on=(_PROBE,), into=(_PROBE,)) for stage in self.stages]
        plans = (Plan(None, None, fuse(stages[: last + 1]), ()) for last in range(len(stages)))
        chunks = (plan.run_samples(Chunk(Picks.of([0]), columns={_PROBE: image[None]})) for plan in plans)
        return [np.asarray(chunk.rows[_PROBE])[0] for chunk in chunks]


def scaling_tails(recipe: Recipe) -> dict[str, Tail]:
    """The scaling ops that end each column's maps, by the column's final name."""
    tails: dict[str, Tail] = {}
    if recipe.order.batch is None:
        return tails
    for stages, padded in ((recipe.stages, recipe.pad), (recipe.batch_stages, {})):
        for stage in stages:
            if isinstance(stage, OpStage) and stage.op.is_scaling and len(stage.on) == 1 and stage.on == stage.into:
                tails.setdefault(stage.on[0], Tail()).stages.append(stage)
            else:
                tails = stage.carried(tails)
        tails = {name: tail for name, tail in tails.items() if name not in padded}  # padding comes after the shift
    return tails


def without(recipe: Recipe, tails: Iterable[Tail]) -> Recipe:
    """`recipe` without the stages in `tails`. The others keep their random keys."""
    removed = {id(stage) for tail in tails for stage in tail.stages}
    stages, batch_stages = (
        tuple(stage for stage in group if id(stage) not in removed) for group in (recipe.stages, recipe.batch_stages)
    )
    return replace(recipe, stages=stages, batch_stages=batch_stages)


def example_batch(recipe: Recipe, schedule: Schedule, cursor: Cursor) -> dict[str, Any]:
    """A batch of one record, which is about to be read anyway. It is empty on an error, which the epoch will raise."""
    if isinstance(recipe.source, Stream):
        head = recipe.source.head()[:1]
        picks = Picks.of(range(len(head)), head)
    else:
        picks = item.picks[:1] if (item := schedule.next_item(cursor)) else Picks.of([])
    if not len(picks):
        return {}
    item = WorkItem(picks, np.array([0, 1]), np.ones(1, bool) if recipe.fills else None)
    result = BatchMaker(Pipeline(recipe)).make(item)
    if not isinstance(result.error, Exception | None):
        raise result.error  # such as Ctrl-C
    return result.steps[0] if result.steps else {}
