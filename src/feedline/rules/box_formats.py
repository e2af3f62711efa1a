"""Refuses an op that would take boxes for another format than the one in which earlier ops have left them."""

from collections.abc import Sequence

from feedline.core.op import box_format_after
from feedline.plan.recipe import Recipe
from feedline.plan.stages.columns import Rename, Stage
from feedline.plan.stages.ops import OpStage


def check_box_formats(recipe: Recipe, added: Sequence[Stage]) -> None:
    """`added` are about to follow the recipe's stages. What its source's own datasets did counts too."""
    if any(map(_place_of_boxes, added)):
        parts = [part.recipe for part in recipe.source.parts if hasattr(part, "recipe")]
        for earlier in [part.stages for part in parts] or [()]:
            _follow([*earlier, *recipe.stages, *recipe.batch_stages, *added])


def _place_of_boxes(stage: Stage) -> list[int]:
    roles = stage.roles if isinstance(stage, OpStage) else None
    return [place for place, role in enumerate(roles or ()) if role == "boxes"]


def _follow(stages: Sequence[Stage]) -> None:
    formats: dict[str, str | None] = {}
    for stage in stages:
        if isinstance(stage, OpStage):
            for place in _place_of_boxes(stage):
                formats[stage.into[place]] = stage.op.box_format_after(formats.get(stage.on[place]))
        elif isinstance(stage, Rename):
            formats = stage.carried(formats)
        elif stage.runs_python:
            formats |= {name: box_format_after(formats[name], None) for name in filter(stage.touches, formats)}
