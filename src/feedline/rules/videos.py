"""Rules for videos. Those opened with no option for clips are one record each for `DecodeVideo` and `convert`."""

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from feedline.combine.nested import passing_indices
from feedline.core.errors import UsageError
from feedline.core.op import flattened
from feedline.core.traits import Trait
from feedline.order.spec import Batch, BatchByLength, Keep, OrderOps, Repeat, RepeatEach, Share, Shuffle, Slice
from feedline.plan.recipe import Recipe


def for_map(recipe: Recipe, steps: Any) -> Recipe:
    if not hasattr(recipe.source, "encoded_videos"):
        return recipe
    from feedline.media.video import DecodeVideo  # only now, since it loads the audio ops

    return _of_files(recipe) if any(isinstance(step, DecodeVideo) for step in flattened(steps)) else recipe


def for_convert(recipe: Recipe) -> Recipe:
    """Unless a map changes them, the videos stay encoded: their clips would be hundreds of times larger."""
    if not hasattr(recipe.source, "encoded_videos") or any(stage.touches("video") for stage in recipe.stages):
        return recipe
    return _of_files(recipe)


def for_split(recipe: Recipe) -> OrderOps:
    """What each part must add to its selection, when the user has not said which records belong together."""
    if Trait.RELATED_CLIPS not in recipe.traits:
        return ()
    # These may yet be read as whole videos, so the refusal waits until their clips are counted.
    return (Keep(_refuse_split),) if hasattr(recipe.source, "encoded_videos") else _refuse_split()


def _refuse_split() -> NoReturn:
    raise UsageError(
        "split would put clips of one video in several parts, so that validation would see what training has seen. "
        'Open the videos with origins=True and give group="video_index", or open them with decode=False for '
        "DecodeVideo. To divide videos all the same, give group=False"
    )


def _of_files(recipe: Recipe) -> Recipe:
    """The recipe that the same calls would have made of the videos' files."""
    source: Any = recipe.source
    for move in (*recipe.order.moves, recipe.order.batch):
        _for_files(move)
    selection = [move for move in recipe.selection if not (isinstance(move, Keep) and move.find is _refuse_split)]
    return replace(recipe, source=source.encoded_videos(), selection=tuple(map(_for_files, selection)))


def _for_files(move: Any) -> Any:
    """Only an operation that knows nothing of the records can be kept as it is."""
    if isinstance(move, Keep) and isinstance(move.find, partial) and move.find.func is passing_indices:
        return Keep(partial(passing_indices, _of_files(*move.find.args)))
    if isinstance(move, Shuffle | Repeat | RepeatEach | Share | Batch | BatchByLength | None):
        return move
    # The count for `skip` often comes from `len`, which is in clips.
    if isinstance(move, Slice) and not move.start:
        return move
    raise UsageError(
        "these records were chosen among the videos' clips, but DecodeVideo takes whole videos: "
        "open them with fl.open(path, decode=False)"
    )
