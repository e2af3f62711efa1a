"""A loader's saved state. This is a stored format: every later release must load it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from feedline.core.errors import UsageError
from feedline.engine.pipeline import Pipeline
from feedline.order.cursor import Cursor
from feedline.order.steps import Move, Order, Repeat, Shard, Shuffle, Slice

VERSION = 1
#: A schedule keeps a few numbers for each rank, and multiplies a cursor's counts in 64 bits.
MAX_WORLD, MAX_COUNT = 1 << 20, 1 << 56
_LIMITS = {"seed": math.inf, "world": MAX_WORLD}


def save(pipeline: Pipeline, seed: int, cursor: Cursor) -> dict[str, Any]:
    identity = {"fingerprint": pipeline.fingerprint, "order": _spelling(pipeline.recipe.order)}
    return {"version": VERSION, "seed": seed, **asdict(cursor), **identity}


def load(pipeline: Pipeline, saved: Mapping[str, Any]) -> tuple[int, Cursor]:
    expected = save(pipeline, 0, Cursor())
    if not isinstance(saved, Mapping) or type(saved.get("version")) is not int:
        raise UsageError("this is not a loader's state: pass what state_dict() returned")
    if saved["version"] != VERSION:
        raise UsageError(f"this state has version {saved['version']}: upgrade Feedline to load it")
    for name, example in expected.items():
        value = saved.get(name)
        if type(value) is not type(example) or (type(value) is int and not 0 <= value <= _LIMITS.get(name, MAX_COUNT)):
            raise UsageError(f"this state is damaged: its {name!r} is {value!r}")
    if saved["fingerprint"] != expected["fingerprint"]:
        raise UsageError(
            "this state was saved from other data: open the same records with the same subsets, "
            f"or start an epoch of these with set_epoch({saved['epoch']})"
        )
    cursor = Cursor(**{field.name: saved[field.name] for field in fields(Cursor)})
    if cursor != Cursor(cursor.epoch) and saved["order"] != expected["order"]:
        raise UsageError(
            f"this state was saved partway through the order {saved['order']!r}, not {expected['order']!r}: "
            f"restore that order, or call set_epoch({cursor.epoch + 1})"
        )
    return saved["seed"], cursor


def _spelling(order: Order) -> str:
    """All that a position depends on, apart from what `Cursor.layout` covers."""
    shard = order.shard or Shard()
    words = [*map(_word, order.before), f"shard({shard.mode}, {shard.size})", *map(_word, order.within)]
    return " ".join([*words, *(["batch", *map(_word, order.after)] if order.after else [])])


def _word(move: Move) -> str:
    match move:
        case Shuffle():
            return f"shuffle({move.buffer}, {move.locality}, {move.reshuffle})"
        case Repeat():
            return f"repeat({move.times})"
        case Slice():
            return f"slice({move.start}, {move.stop})"
    raise TypeError(move)
