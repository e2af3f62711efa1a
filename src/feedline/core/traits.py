"""The facts about a dataset that decide what may safely be done with it.

Each source, stage and order states its own, and a dataset has the union of everything inside it, at any depth.
"""

from collections.abc import Iterable
from enum import Flag, auto
from functools import reduce
from operator import or_


class Trait(Flag):
    NONE = 0
    #: A record's values depend on the seed or the epoch.
    RANDOM = auto()
    #: One of the user's functions has an `epoch` parameter.
    TAKES_EPOCH = auto()
    #: A shuffle puts the records in a new order in each epoch.
    RESHUFFLES = auto()
    #: A shuffle mixes only a few files at a time.
    LOCALITY = auto()
    #: One record may appear at several positions.
    REPEATS = auto()
    #: Records are clips that a random split would leak: from one of several videos, or sharing frames.
    RELATED_CLIPS = auto()
    #: There is a `mix`, whose parts continue from one epoch into the next instead of restarting.
    MIX = auto()
    #: The user's Python code runs, so `processes=True` has something to move to its workers.
    PYTHON = auto()
    #: Some of that code is not known to be thread-safe.
    SERIAL = auto()


#: With either of these, the record at a given position changes from epoch to epoch.
REORDERS = Trait.RESHUFFLES | Trait.MIX


def union(traits: Iterable[Trait]) -> Trait:
    return reduce(or_, set(traits), Trait.NONE)


def of_python(thread_safe: bool) -> Trait:
    """The traits of a stage or source that runs the user's Python code."""
    return Trait.PYTHON if thread_safe else Trait.PYTHON | Trait.SERIAL
