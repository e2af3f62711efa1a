"""Refuses to zip files with others of the same names or numbers in another order."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from feedline.combine.cache import Cached
from feedline.core.errors import UsageError
from feedline.core.ragged import Array
from feedline.core.source import Picks, Source
from feedline.order.spec import OrderOps
from feedline.plan.recipe import Recipe

#: So many names are compared first, since reading millions takes seconds.
SAMPLED = 1024


def check_names_line_up(recipes: Sequence[Recipe]) -> None:
    """As text, "1.jpg" sorts before "10.jpg", but "1_mask.png" after "10_mask.png"."""
    unshuffled = [_origin(recipe) for recipe in recipes if not recipe.order.before]
    for (first, selection), (second, other) in combinations(unshuffled, 2):
        are_plain = all(source.has_paths and not source.parts for source in (first, second))
        # Other selections, as in `zip([frames, frames.skip(1)])`, are meant to pair other records.
        if not are_plain or selection != other or not (length := first.length) or length != second.length:
            continue
        some = np.arange(0, length, length // SAMPLED + 1)
        if _keys(first, some) == _keys(second, some):
            continue
        own, others = _keys(first, np.arange(length)), _keys(second, np.arange(length))
        if 2 * (Counter(own) & Counter(others)).total() > length:
            pick = Picks.of([next(row for row in range(length) if own[row] != others[row])])
            raise UsageError(
                f"zip would pair {first.read_paths(pick)[0]} with {second.read_paths(pick)[0]}, since these files are "
                'not listed alike: pair them by name, as in fl.open({"image": "images", "mask": "masks"}). '
                "If they are unrelated, shuffle one first"
            )


def _origin(recipe: Recipe) -> tuple[Source, OrderOps]:
    """The source beneath any caches, and what is selected of it."""
    if not isinstance(recipe.source, Cached):
        return recipe.source, recipe.selection
    source, earlier = _origin(recipe.source.parts[0].recipe)  # type: ignore[attr-defined]
    return source, (*earlier, *recipe.selection)


def _keys(source: Source, indices: Array) -> list[str]:
    stems = (path.rpartition("/")[2].rpartition(".")[0] for path in source.read_paths(Picks.of(indices)))
    return [" ".join(re.findall("0*([0-9]+)", stem)) or stem.partition(".")[0] for stem in stems]
