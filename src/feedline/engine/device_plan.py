"""Rewrites a plan so that it leaves its images' pixels to a device, or refuses it. Worker processes need no torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import cast

from feedline.core.columns import Columns, Names
from feedline.core.errors import UsageError
from feedline.core.schema import BYTES, Schema
from feedline.plan.chunk import Chunk
from feedline.plan.optimize import Plan
from feedline.plan.recipe import Recipe
from feedline.plan.stages.columns import Rename, Select, Stage
from feedline.plan.stages.ops import OpStage
from feedline.vision.annotations import IMAGE
from feedline.vision.device.deferred import Deferred, deferring, refusal
from feedline.vision.device.packed import Packed
from feedline.vision.fused import OnImages
from feedline.vision.translate.chain import Transforms


@dataclass(frozen=True)
class Pack(Stage):
    """The last stage on samples. It packs the Deferred `columns`."""

    columns: Names

    @property
    def name(self) -> str:
        return "pack for the device"

    def names_after(self, names: Names) -> Names:
        return names

    def pruned(self, needed: set[str]) -> tuple[Stage, set[str]]:
        return self, needed

    def run(self, columns: Columns, chunk: Chunk) -> Columns:
        return columns | {name: Packed(cast(list[Deferred], columns[name])[0]).rows() for name in self.columns}


def device_plan(recipe: Recipe) -> tuple[Plan, Names, Names]:
    """The plan, and the columns that hold packed images: in its samples, and in its batches."""
    plan, stages, names = Plan.of(_with_scaling_first(recipe)), [], set[str]()
    known = recipe.source.schema or {}
    for stage in plan.stages:
        changed, names = _deferring(stage, names, _decodes(stage, known))
        stages.append(changed)
        known = stage.known_after(known)
    pack = Pack(tuple(sorted(names)))
    for name in names & recipe.pad.keys():
        raise refusal(f"batch(pad=...) of {name!r}", remedy="give the images one size, as Letterbox does")
    for stage in plan.batch_stages:
        if _decodes(stage, known):
            raise refusal(stage.name, " after batch", "put it before batch")
        names = _names_after(stage, names, " after batch")
    if not names:
        raise UsageError(
            'decode_on="device" has nothing to decode: map V.Decode() before batch, '
            "and after any concat, mix, cache, or filter of a stream"
        )
    return replace(plan, stages=(*stages, pack)), pack.columns, tuple(sorted(names))


def _with_scaling_first(recipe: Recipe) -> Recipe:
    """The scaling ops that directly follow `batch` give the same before it."""

    def scales(stage: Stage) -> bool:
        is_scaling = isinstance(stage, OpStage) and stage.op.is_scaling and stage.on == stage.into
        return is_scaling and not any(map(stage.touches, recipe.pad))

    moved = tuple(takewhile(scales, recipe.batch_stages))
    return replace(recipe, stages=recipe.stages + moved, batch_stages=recipe.batch_stages[len(moved) :])


def _decodes(stage: Stage, known: Schema) -> bool:
    """Transforms decode the files that they are given, with no Decode."""
    if not (isinstance(stage, OpStage) and isinstance(stage.op, OnImages)):
        return False
    image = stage.on[stage.roles.index(IMAGE) if stage.roles else 0]
    return stage.op.decoder is not None or (isinstance(stage.op, Transforms) and known.get(image) == BYTES)


def _deferring(stage: Stage, names: set[str], decodes: bool) -> tuple[Stage, set[str]]:
    """What runs in the stage's place, and the columns that are then deferred. `names` are those before it."""
    if not isinstance(stage, OpStage) or not (decodes or names & set(stage.on)):
        return stage, _names_after(stage, names, "")
    op, roles = deferring(stage.op), stage.roles or (IMAGE,) * len(stage.on)
    for role, name in zip(roles, stage.on, strict=True):
        if (name in names) != (role == IMAGE and not decodes):
            raise refusal(op.name, f" on {name!r}, which is decoded {'already' if name in names else 'on the host'}")
    images = {name for role, name in zip(roles, stage.into, strict=True) if role == IMAGE}
    return replace(stage, op=op), names - set(stage.into) | images


def _names_after(stage: Stage, names: set[str], where: str) -> set[str]:
    """For a stage that has no pixels to work on."""
    if isinstance(stage, Rename | Select):
        return set(stage.carried(dict.fromkeys(names)))
    for name in filter(stage.touches, sorted(names)):
        remedy = "name only other columns with on=" if stage.runs_python else "apply it in your training loop"
        raise refusal(stage.name, f"{where}, which would need the pixels of {name!r} on the host", remedy)
    return names
