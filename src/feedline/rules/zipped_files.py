"""Refuses to zip files with others of the same names or numbers in another order."""

import re
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from feedline.core.errors import UsageError
from feedline.core.ragged import Array
from feedline.core.source import Picks, Source
from feedline.plan.recipe import Recipe

#: So many names are compared first, since reading millions takes seconds.
SAMPLED = 1024


def check_names_line_up(recipes: Sequence[Recipe]) -> None:
    """As text, "1.jpg" sorts before "10.jpg", but "1_mask.png" after "10_mask.png"."""
    plain = (recipe.source for recipe in recipes if not (recipe.selection or recipe.order.before))
    for first, second in combinations([source for source in plain if source.has_paths and not source.parts], 2):
        if not (length := first.length) or length != second.length:
            continue
        some = np.arange(0, length, length // SAMPLED + 1)
        if _keys(first, some) == _keys(second, some):
            continue
        own, others = _keys(first, np.arange(length)), _keys(second, np.arange(length))
        if sorted(own) == sorted(others):
            pick = Picks.of([next(row for row in range(length) if own[row] != others[row])])
            raise UsageError(
                f"zip would pair {first.read_paths(pick)[0]} with {second.read_paths(pick)[0]}, since these files are "
                'listed in different orders: pair them by name, as in fl.open({"image": "images", "mask": "masks"})'
            )


def _keys(source: Source, indices: Array) -> list[str]:
    stems = (path.rpartition("/")[2].rpartition(".")[0] for path in source.read_paths(Picks.of(indices)))
    return [" ".join(re.findall("0*([0-9]+)", stem)) or stem for stem in stems]
