"""The least work that a recipe needs: unused columns and stages pruned, and neighbouring ops fused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from feedline.core.columns import Names, fresh, from_samples
from feedline.core.image_layout import LayoutLink
from feedline.core.lazy import lazy
from feedline.core.op import Op
from feedline.core.source import Source
from feedline.core.traits import Trait
from feedline.core.user_lock import work_clock
from feedline.plan.chunk import Chunk
from feedline.plan.recipe import VALID, Recipe, length_column
from feedline.plan.stages.columns import Rename, Select, Stage
from feedline.plan.stages.functions import FunctionStage
from feedline.plan.stages.ops import OpStage

READ = "read"


class Runner(Protocol):
    """Runs a plan's stages, here or in another process."""

    def run_samples(self, chunk: Chunk) -> Chunk: ...

    def run_batch(self, chunk: Chunk) -> Chunk: ...


@dataclass(frozen=True)
class Plan:
    """The columns to read and the stages to run, after pruning and fusing."""

    source: Source | None  # None in a worker process that is sent rows already read
    columns: Names | None
    stages: tuple[Stage, ...]
    batch_stages: tuple[Stage, ...]

    @staticmethod
    def of(recipe: Recipe) -> Plan:
        names = recipe.names
        batch_stages, needed = _prune(recipe.batch_stages, None if names is None else set(names))
        if needed is not None and recipe.order.batch is not None:
            added = {*map(length_column, recipe.pad), *({VALID} - set(recipe.sample_names or ()))}
            needed = needed - added | {name for name in recipe.pad if length_column(name) in needed}
        stages, needed = _prune(recipe.stages, needed)
        columns = None
        if needed is not None:
            known = recipe.source.names
            columns = tuple(sorted(needed)) if known is None else tuple(name for name in known if name in needed)
        stages, batch_stages = fuse(stages), fuse(batch_stages)
        both = _linked(_with_checks_ahead([*stages, *batch_stages]))
        return Plan(recipe.source, columns, both[: len(stages)], both[len(stages) :])

    @lazy
    def serial_stages(self) -> set[str]:
        """The names of the stages that run on one thread at a time."""
        names = {stage.name for stage in self.stages + self.batch_stages if Trait.SERIAL in stage.traits}
        return names | {READ} if self.source is not None and Trait.SERIAL in self.source.traits else names

    def read(self, chunk: Chunk) -> Chunk:
        started = work_clock()
        if chunk.picks.samples is not None:
            columns = from_samples(chunk.picks.samples, self.columns)
            chunk.columns = {name: list(map(fresh, column)) for name, column in columns.items()}
        else:
            assert self.source is not None
            chunk.columns = self.source.read(chunk.picks, self.columns)
        if any(stage.needs_paths for stage in self.stages):
            source = self.source if chunk.picks.samples is None else None  # the fill sample has no file
            chunk.paths = [""] * len(chunk.picks) if source is None else source.read_paths(chunk.picks)
        chunk.seconds[READ] = work_clock() - started
        return chunk

    def run_samples(self, chunk: Chunk) -> Chunk:
        return _run(self.stages, self.read(chunk) if chunk.columns is None else chunk)

    def run_batch(self, chunk: Chunk) -> Chunk:
        return _run(self.batch_stages, chunk)


def _run(stages: Sequence[Stage], chunk: Chunk) -> Chunk:
    for stage in stages:
        started = work_clock()
        stage.names_after(tuple(chunk.rows))  # the first chance to check, after a function of dicts
        chunk.columns = stage.run(chunk.rows, chunk)
        name = stage.name
        chunk.seconds[name] = chunk.seconds.get(name, 0.0) + work_clock() - started
    return chunk


def _prune(stages: Sequence[Stage], needed: set[str] | None) -> tuple[tuple[Stage, ...], set[str] | None]:
    """Work back from the `needed` columns, where None stands for all."""
    kept: list[Stage | None] = []
    for stage in reversed(stages):
        if needed is None and isinstance(stage, Select):
            needed = set(stage.columns)
        least, needed = (stage, None) if needed is None else stage.pruned(needed)
        kept.append(least)
    return tuple(stage for stage in reversed(kept) if stage is not None), needed


def fuse(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    """Merge each op into the one before it wherever they can run as one."""
    fused: list[Stage] = []
    for stage in stages:
        # An op may join an earlier one across stages that leave its columns alone.
        columns = stage.on + stage.followers if isinstance(stage, OpStage) else ()
        earlier = next((n for n in reversed(range(len(fused))) if any(map(fused[n].touches, columns))), None)
        if earlier is not None and (both := fused[earlier].fused(stage)):
            fused[earlier] = both
        else:
            fused.append(stage)
    return tuple(fused)


def _linked(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    """Link each op or function to the last on its column."""
    linked, links = [], dict[str, LayoutLink]()
    for stage in stages:
        own: dict[str, LayoutLink] = {}
        if isinstance(stage, OpStage):
            pairs = zip(stage.on, stage.into, strict=True)
            own = {into: LayoutLink(links.get(on), stage.op.knows_layout) for on, into in pairs}
        elif isinstance(stage, FunctionStage):
            names = stage.outputs if stage.on else links
            own = {name: LayoutLink(links.get(stage.source_of(name)), is_certain=True) for name in names}
        elif isinstance(stage, Rename):
            links = stage.carried(links)
        linked.append(replace(stage, links=own) if isinstance(stage, OpStage | FunctionStage) else stage)
        links |= own
    return tuple(linked)


def _with_checks_ahead(stages: list[Stage]) -> tuple[Stage, ...]:
    """A function or batching between two ops drops what the first knows, such as a rate, so the first checks it."""
    next_ops: dict[str, Op] = {}
    for number, stage in reversed(list(enumerate(stages))):
        if isinstance(stage, OpStage):
            op = stage.op
            for name in stage.into:
                op = op.leading_to(next_ops.pop(name)) if name in next_ops else op
            next_ops |= dict.fromkeys(stage.on, op)
            stages[number] = stage if op is stage.op else replace(stage, op=op)
        elif isinstance(stage, Rename):
            next_ops = stage.inverse().carried(next_ops)
    return tuple(stages)
