"""Streams that are made from other datasets, at least one of which has no random access or no end."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import TypeAlias

import numpy as np

from feedline.core.columns import Sample
from feedline.core.errors import UsageError
from feedline.core.lazy import lazy
from feedline.core.random import endless_keys, uniform
from feedline.core.source import PROBED_RECORDS, Draw, Stream
from feedline.sources.combined import joined_names

#: Starts one pass over a dataset.
Opener: TypeAlias = Callable[[Draw], Iterator[Sample]]


class Derived(Stream):
    def __init__(self, opener: Opener, names: tuple[str, ...] | None, length: int | None, identity: str) -> None:
        self._opener = opener
        self._names = names
        self._length = length
        self._identity = identity

    @property
    def length(self) -> int | None:
        return self._length

    @property
    def names(self) -> tuple[str, ...] | None:
        return self._names

    def samples(self, draw: Draw) -> Iterator[Sample]:
        return self._opener(draw)

    def head(self) -> Sequence[Sample]:
        return self._head

    def fingerprint(self) -> str:
        return self._identity

    @lazy
    def _head(self) -> list[Sample]:
        return list(islice(self._opener(Draw()), PROBED_RECORDS))


def chained(parts: Sequence[Opener], draw: Draw) -> Iterator[Sample]:
    for number, part in enumerate(parts):
        yield from part(draw.child(number))


def zipped(parts: Sequence[Opener], endless: Sequence[bool], draw: Draw) -> Iterator[Sample]:
    """It ends with the parts that have an end, which must all have the same."""
    for samples in zip_longest(*(part(draw.child(number)) for number, part in enumerate(parts))):
        if None in samples:
            if any(sample is not None and not never for sample, never in zip(samples, endless, strict=True)):
                raise UsageError("zip needs datasets of one length, but one ended early: take the same from each")
            return
        joined_names([tuple(sample) for sample in samples])
        yield {name: value for sample in samples for name, value in sample.items()}


def mixed(parts: Sequence[Opener], weights: Sequence[float], draw: Draw) -> Iterator[Sample]:
    """A part that ends starts again, until every part has ended once."""
    thresholds = np.cumsum(weights)[:-1] / sum(weights)
    passes = [part(draw.child(number)) for number, part in enumerate(parts)]
    laps = [0] * len(parts)
    for keys in endless_keys(draw.key("mix")):
        for number in thresholds.searchsorted(uniform(keys, 1)[0], side="right").tolist():
            if (sample := next(passes[number], None)) is None:
                laps[number] += 1
                if all(laps):
                    return
                passes[number] = parts[number](draw.child(number).child(laps[number]))
                if (sample := next(passes[number], None)) is None:
                    raise UsageError("mix cannot draw from an empty dataset: leave it out")
            yield sample
