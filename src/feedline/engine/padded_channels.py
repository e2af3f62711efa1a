"""Refuses padding that would invent channels: a silent one for a mono sound, or transparency for an RGB image."""

from collections.abc import Mapping
from enum import Enum, auto
from itertools import pairwise

import numpy as np

from feedline.core.columns import Column
from feedline.core.errors import UsageError
from feedline.core.ragged import Array, Ragged
from feedline.engine.padding import as_padding, row_shapes
from feedline.plan.recipe import Recipe
from feedline.plan.stages.columns import Rename
from feedline.plan.stages.ops import OpStage

#: The channels of 7.1 sound, and of RGBA.
MOST_OF_A_SOUND, MOST_OF_AN_IMAGE = 8, 4


class Content(Enum):
    IMAGE = auto()
    #: A sound that was stored or that a function left, with time on any axis.
    SOUND = auto()
    TIME_LAST = auto()


def columns_with_channels(recipe: Recipe) -> Mapping[str, Content]:
    """The padded columns that hold sounds or images, as their names or the ops that made them show."""
    by_name = {"audio": Content.SOUND, "image": Content.IMAGE}
    found = dict(by_name)
    for stage in recipe.stages:
        if isinstance(stage, Rename):
            found = stage.carried(found)
        elif isinstance(stage, OpStage):
            usual = getattr(stage.op, "default_column", "")  # an op that is always given `on` may have none
            for name, role in zip(stage.into, stage.roles or [usual] * len(stage.into), strict=True):
                if role in by_name and "mask" not in name:  # the first axis of masks counts objects
                    found[name] = Content.TIME_LAST if role == "audio" else Content.IMAGE
        else:
            found |= {name: Content.SOUND for name in found if found[name] is Content.TIME_LAST and stage.touches(name)}
    return {name: content for name, content in (by_name | found).items() if name in recipe.pad}


def check_channels(name: str, column: Column, cuts: Array, content: Content, given: object) -> None:
    """Raise if the rows of a batch differ in channels, unless the `given` padding names that axis."""
    if not isinstance(column, Ragged) or (shapes := row_shapes(column)).shape[1] < 2:
        return
    axis = as_padding(given).axis
    named = set() if axis is None else set((np.atleast_1d(axis) % shapes.shape[1]).tolist())
    for start, stop in pairwise(cuts.tolist()):
        least, most = shapes[start:stop].min(axis=0).tolist(), shapes[start:stop].max(axis=0).tolist()
        varying = [axis for axis in range(len(most)) if least[axis] < most[axis]]
        if not (channels := set(_channel_axes(content, varying, most)) - named):
            continue
        examples = list(map(tuple, np.unique(shapes[start:stop], axis=0)[[0, -1]].tolist()))
        fix = 'V.Decode("RGB")' if content is Content.IMAGE else "M.Downmix()"
        raise UsageError(
            f"rows of {name!r} have shapes such as {examples}, so padding would give some of them blank channels: "
            f"make them alike with {fix} before batch, or allow it with Padding axis={tuple(sorted(channels | named))}"
        )


def _channel_axes(content: Content, varying: list[int], most: list[int]) -> list[int]:
    """Those of the `varying` axes that hold channels, given the greatest size along each axis."""
    last = len(most) - 1
    if content is Content.TIME_LAST:
        return [axis for axis in varying if axis != last]
    if content is Content.SOUND:
        if len(varying) > 1:
            return sorted(varying, key=most.__getitem__)[:-1]  # time is the longest
        return [axis for axis in varying if most[axis] <= MOST_OF_A_SOUND < max(most)]
    ends = [axis for axis in (last - 2, last) if last >= 2 and most[axis] <= MOST_OF_AN_IMAGE]
    return ends if set(ends) <= set(varying) else []
