"""`concat`, `zip` and `mix`. The result has random access if every part has it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from feedline.combine.concat_zip import Concat, Zip
from feedline.combine.labels import check_same_classes
from feedline.combine.mix import MAX_LENGTH, Mix
from feedline.combine.nested import RecipeSource
from feedline.combine.streams import ChainedStream, MixedStream, ZippedStream
from feedline.core.errors import UsageError, check_count
from feedline.core.source import Stream
from feedline.dataset import Dataset
from feedline.order.spec import Order, Repeat
from feedline.plan.recipe import Recipe
from feedline.rules.zipped_files import check_names_line_up

ENDLESSLY = (Repeat(None),)


def concat(datasets: Sequence[Dataset]) -> Dataset:
    """The records of each dataset in turn. Types and shapes widen to fit them all.

    Args:
        datasets: They have the same columns and number their classes alike. Each keeps its own maps and shuffles.

    Example:
        fl.concat([fl.open("2025"), fl.open("2026")]).shuffle()
    """
    recipes = _recipes("concat", datasets)
    check_same_classes(parts := [RecipeSource(recipe) for recipe in recipes])
    if any(recipe.order.is_endless for recipe in recipes[:-1]):
        raise UsageError("concat would never get past a dataset that repeats for ever: use mix")
    return Dataset(Recipe(Concat(parts) if all(map(_is_indexed, recipes)) else ChainedStream(recipes)))


def zip(datasets: Sequence[Dataset]) -> Dataset:
    """The columns of several datasets, side by side.

    Args:
        datasets: They are equally long, and share no column name. Each keeps its own order, so shuffle afterwards.

    Example:
        fl.zip([fl.open("photos"), fl.from_arrays({"weight": weights})])
    """
    recipes = _recipes("zip", datasets)
    if all(map(_is_indexed, recipes)):
        check_names_line_up(recipes)
        return Dataset(Recipe(Zip([RecipeSource(recipe) for recipe in recipes])))
    return Dataset(Recipe(ZippedStream(recipes)))


def mix(datasets: Sequence[Dataset], weights: Sequence[float], length: int | None = None) -> Dataset:
    """Records drawn from several datasets in given proportions.

    Each dataset goes through its own order, repeats nothing until it is used up, and goes on where it stopped in the
    next epoch. A saved state resumes under other weights.

    Args:
        datasets: They have the same columns.
        weights: A number of 0 or more for each dataset.
        length: The records in an epoch. By default, the fewest that hold every record.

    Example:
        fl.mix([web.shuffle(), code.shuffle()], [0.8, 0.2], length=10**9)
    """
    recipes = _recipes("mix", datasets)
    if len(weights) != len(recipes) or not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UsageError(f"mix needs a weight of 0 or more for each of the {len(recipes)} datasets, not {weights!r}")
    if length is not None and (length := check_count("length", length)) > MAX_LENGTH:
        raise UsageError(f"length is over the limit of {MAX_LENGTH:,}: for a mix without end, use repeat()")
    shares = [float(weight) for weight in weights]
    drawn = [number for number, share in enumerate(shares) if share]
    # A mix starts each part again by itself, so a part's `repeat()` says only that the mix has no end.
    parts = [RecipeSource(_one_pass(recipe)) for recipe in recipes]
    check_same_classes([parts[number] for number in drawn])
    if not all(_is_indexed(parts[number].recipe) for number in drawn):
        return Dataset(Recipe(MixedStream([recipes[n] for n in drawn], [shares[n] for n in drawn], length)))
    is_endless = length is None and any(recipes[number].order.is_endless for number in drawn)
    return Dataset(Recipe(Mix(parts, shares, length, is_endless), order=Order(ENDLESSLY if is_endless else ())))


def _recipes(method: str, datasets: Sequence[Dataset]) -> list[Recipe]:
    if not isinstance(datasets, list | tuple) or not datasets or not all(isinstance(d, Dataset) for d in datasets):
        raise UsageError(f"{method} takes a list of datasets")
    if any(dataset.recipe.order.shard or dataset.recipe.order.batch for dataset in datasets):
        raise UsageError(f"{method} works on whole datasets of records: shard and batch its result instead")
    return [dataset.recipe for dataset in datasets]


def _is_indexed(recipe: Recipe) -> bool:
    return not (isinstance(recipe.source, Stream) or recipe.order.is_endless)


def _one_pass(recipe: Recipe) -> Recipe:
    moves = recipe.order.before
    return replace(recipe, order=Order(moves[:-1])) if moves[-1:] == ENDLESSLY else recipe
