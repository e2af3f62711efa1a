"""`concat`, `zip` and `mix`. The result has random access if every part has it and ends."""

import builtins
import math
from collections.abc import Sequence
from functools import partial

from feedline.core.columns import Names
from feedline.core.errors import UsageError
from feedline.core.random import digest
from feedline.core.source import Source, Stream
from feedline.dataset import Dataset
from feedline.engine.nested import RecipeSource
from feedline.engine.pipeline import Pipeline
from feedline.engine.recipe import Recipe
from feedline.engine.scan import scan_samples, schedule_for
from feedline.sources import streams
from feedline.sources.combined import Concat, Mix, Zip, common_names, joined_names


def concat(datasets: Sequence[Dataset]) -> Dataset:
    """The records of each dataset in turn."""
    parts = _recipes("concat", datasets)
    _check_same_classes(parts)
    if any(part.order.is_endless for part in parts[:-1]):
        raise UsageError("concat would never get past a dataset that repeats for ever: use mix")
    if _all_indexed(parts):
        return Dataset(Recipe(Concat(_sources(parts))))
    lengths = [schedule_for(Pipeline(part), 0).steps(0) for part in parts]
    length = None if None in lengths else sum(filter(None, lengths))
    return _stream(parts, partial(streams.chained, _openers(parts)), common_names([p.names for p in parts]), length)


def zip(datasets: Sequence[Dataset]) -> Dataset:
    """The columns of equally long datasets, side by side. Each keeps its own order."""
    parts = _recipes("zip", datasets)
    if _all_indexed(parts):
        return Dataset(Recipe(Zip(_sources(parts))))
    opener = partial(streams.zipped, _openers(parts), [part.order.is_endless for part in parts])
    return _stream(parts, opener, joined_names([part.names for part in parts]))


def mix(datasets: Sequence[Dataset], weights: Sequence[float]) -> Dataset:
    """Records in proportion to `weights`, in an epoch long enough to hold each at least once."""
    parts = _recipes("mix", datasets)
    if len(weights) != len(parts) or not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UsageError(f"mix needs a weight of 0 or more for each of the {len(parts)} datasets, not {weights!r}")
    parts = [part for part, weight in builtins.zip(parts, weights, strict=True) if weight]
    shares = [float(weight) for weight in weights if weight]
    _check_same_classes(parts)
    if _all_indexed(parts):
        return Dataset(Recipe(Mix(_sources(parts), shares)))
    return _stream(parts, partial(streams.mixed, _openers(parts), shares), common_names([p.names for p in parts]))


def _recipes(method: str, datasets: Sequence[Dataset]) -> list[Recipe]:
    if not isinstance(datasets, list | tuple) or not datasets or not all(isinstance(d, Dataset) for d in datasets):
        raise UsageError(f"{method} takes a list of datasets")
    if any(dataset.recipe.order.shard or dataset.recipe.order.batch for dataset in datasets):
        raise UsageError(f"{method} works on whole datasets of records: shard and batch its result instead")
    return [dataset.recipe for dataset in datasets]


def _check_same_classes(parts: Sequence[Recipe]) -> None:
    """Label 0 of one image folder is seldom label 0 of another."""
    labelled = [
        part.source.classes
        for part in parts
        if part.source.classes and "label" in (part.names or ()) and not any(s.touches("label") for s in part.stages)
    ]
    if any(classes != labelled[0] for classes in labelled):
        raise UsageError("the datasets number their classes differently: open each with the same classes=[...]")


def _all_indexed(parts: Sequence[Recipe]) -> bool:
    return not any(isinstance(part.source, Stream) or part.order.is_endless for part in parts)


def _sources(parts: Sequence[Recipe]) -> list[Source]:
    return [RecipeSource(part) for part in parts]


def _openers(parts: Sequence[Recipe]) -> list[streams.Opener]:
    return [partial(scan_samples, part) for part in parts]


def _stream(parts: Sequence[Recipe], opener: streams.Opener, names: Names | None, length: int | None = None) -> Dataset:
    stream = streams.Derived(opener, names, length, digest(*(Pipeline(part).fingerprint for part in parts)))
    stream.is_random = any(p.is_random for p in parts)
    stream.reshuffles = any(p.reshuffles for p in parts)
    return Dataset(Recipe(stream))
