"""Refuses an audio op that needs another sample rate than earlier ops leave, or whose rate cannot be checked.

A file's own rate is checked by the op that decodes it, but only for the ops that follow in the same dataset.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

from feedline.core.errors import UsageError
from feedline.core.source import Source
from feedline.plan.recipe import Recipe
from feedline.plan.stages.columns import Rename, Stage
from feedline.plan.stages.ops import OpStage

if TYPE_CHECKING:
    from feedline.media.fused import AudioOp, NeededRate


def check_sample_rates(recipe: Recipe, added: Sequence[Stage]) -> None:
    """`added` are about to follow the recipe's stages."""
    for number, stage in enumerate(added):
        if isinstance(stage, OpStage) and _is_for_audio(stage.op) and (needed := stage.op.needed_rate):
            for column in stage.on:
                op, name, has_function = _origin([*recipe.stages, *recipe.batch_stages, *added[:number]], column, False)
                if op is None:
                    _check_parts(recipe.source, name, needed, has_function)
                elif not has_function and op.new_rate not in (None, needed.rate):
                    raise _mismatch(op, op.new_rate, needed)


def _is_for_audio(op: object) -> TypeGuard[AudioOp]:
    return hasattr(op, "new_rate")  # which spares every other program the import of the audio ops


def _origin(stages: Sequence[Stage], column: str, has_function: bool) -> tuple[AudioOp | None, str, bool]:
    """The last op that decides the column's rate, or else its first name. And whether a function may have resampled."""
    for stage in reversed(stages):
        if isinstance(stage, Rename):
            column = stage.inverse().new_names.get(column, column)
        elif isinstance(stage, OpStage) and column in stage.into:
            if _is_for_audio(op := stage.op) and (op.starts_from_bytes or op.new_rate or op.needed_rate):
                return op, column, has_function
            column = stage.on[stage.into.index(column)]
        else:
            has_function |= stage.runs_python and stage.touches(column)
    return None, column, has_function


def _check_parts(source: Source, column: str, needed: NeededRate, has_function: bool) -> None:
    for part in source.parts:
        op, name, may_resample = _origin(part.recipe.stages if hasattr(part, "recipe") else (), column, has_function)
        if op is None:
            _check_parts(part, name, needed, may_resample)
        elif not (rate := op.new_rate or (op.needed_rate and op.needed_rate.rate)):
            raise UsageError(
                f"{needed.name} is {needed.rate}, but the sounds keep their files' own rates, which are not known "
                f"after cache, concat, mix or zip: use Decode(sample_rate={needed.rate})"
            )
        elif rate != needed.rate and (needed.is_default or not may_resample):
            raise _mismatch(op, rate, needed)


def _mismatch(op: AudioOp, rate: int | None, needed: NeededRate) -> UsageError:
    return UsageError(
        f"{needed.name} is {needed.rate}, but {op.name} leaves the sounds at {rate} samples a second: "
        "give them one rate. If a function between the two resamples, give each of them its sample_rate"
    )
