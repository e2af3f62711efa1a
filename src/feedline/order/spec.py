"""The operations that decide a dataset's order, as the user wrote them.

The `repr` of most of them is part of fingerprints and saved states. So each is written out, and must never change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

from feedline.core.lazy import lazy
from feedline.core.ragged import Array
from feedline.core.source import Picks
from feedline.core.traits import Trait, union

SHARD_MODES = ("global", "stick", "rotate")
LAST_POLICIES = ("partial", "fill", "drop")
FILLS = ("wrap", "last")


@dataclass(frozen=True)
class Shuffle:
    buffer: int | None = None
    locality: int | None = None
    reshuffle: bool = True
    #: How many shuffles came before it in the pipeline.
    number: int = 0
    #: Used in place of the loader's seed, so that a subset cut from this shuffle is the same in every loader.
    seed: int | None = None
    #: The source chose `locality`. It is left out of the repr, which fingerprints are made from.
    has_default_locality: bool = field(default=False, compare=False)

    def __repr__(self) -> str:
        return (
            f"Shuffle(buffer={self.buffer!r}, locality={self.locality!r}, reshuffle={self.reshuffle!r}, "
            f"number={self.number!r}, seed={self.seed!r})"
        )


@dataclass(frozen=True)
class Repeat:
    times: int | None

    def __repr__(self) -> str:
        return f"Repeat(times={self.times!r})"


@dataclass(frozen=True)
class RepeatEach:
    times: int

    def __repr__(self) -> str:
        return f"RepeatEach(times={self.times!r})"


class Groups(NamedTuple):
    """Positions sorted by a column's value, and how many have each value."""

    members: Array
    sizes: Array


@dataclass(frozen=True, eq=False)
class Sampler:
    """Draws from all the selected records, so it is always the first operation. It reads its data when first needed."""

    #: The draws in a pass. By default, as many as there are records.
    size: int | None
    #: A column's name, or a digest of the weights.
    by: str


@dataclass(frozen=True, eq=False)
class ByWeight(Sampler):
    find: Callable[[], Array]

    def __repr__(self) -> str:
        return f"ByWeight(size={self.size!r}, by={self.by!r})"

    @lazy
    def totals(self) -> Array:
        return self.find()


@dataclass(frozen=True, eq=False)
class Balance(Sampler):
    power: float
    find: Callable[[], Groups]

    def __repr__(self) -> str:
        return f"Balance(size={self.size!r}, by={self.by!r}, power={self.power!r})"

    @lazy
    def groups(self) -> Groups:
        return self.find()


@dataclass(frozen=True)
class Slice:
    start: int
    stop: int | None

    def __repr__(self) -> str:
        return f"Slice(start={self.start!r}, stop={self.stop!r})"


@dataclass(frozen=True)
class Share:
    """The part between two fractions of the length."""

    start: float
    stop: float

    def __repr__(self) -> str:
        return f"Share(start={self.start!r}, stop={self.stop!r})"


@dataclass(frozen=True, eq=False)
class Keep:
    """The records that pass a filter, found when first needed."""

    find: Callable[[], Array]

    def __repr__(self) -> str:
        return "Keep()"

    @lazy
    def indices(self) -> Array:
        return self.find()


@dataclass(frozen=True, eq=False)
class Subset(Keep):
    """Records in any order."""

    has_repeats: bool = False

    def __repr__(self) -> str:
        return "Subset()"


@dataclass(frozen=True)
class Shard:
    rank: int | None = None
    world: int | None = None
    mode: str = "global"
    size: int | None = None

    def __repr__(self) -> str:
        return f"Shard(mode={self.mode!r}, size={self.size!r})"


@dataclass(frozen=True)
class Batch:
    size: int
    last: str = "partial"
    fill: str | Mapping[str, Any] = "wrap"

    def __repr__(self) -> str:
        return f"Batch(size={self.size!r}, last={self.last!r})"


@dataclass(frozen=True)
class BatchByLength:
    column: str
    max_tokens: float | None
    size: int | None
    boundaries: tuple[float, ...] | None
    last: str
    #: The column that gives the lengths, in place of `column` itself.
    lengths: str | None = None
    #: From `column`'s `Padding`. Only `max_tokens` counts them.
    multiple: int = 1
    padded_length: int | None = None

    def __repr__(self) -> str:
        later = f", lengths={self.lengths!r}" if self.lengths else ""
        if self.max_tokens and (self.multiple > 1 or self.padded_length):
            later += f", multiple={self.multiple}, padded_length={self.padded_length}"
        return (
            f"BatchByLength(column={self.column!r}, max_tokens={self.max_tokens!r}, size={self.size!r}, "
            f"boundaries={self.boundaries!r}, last={self.last!r}{later})"
        )


class PlanningColumn(Protocol):
    """The one thing that planned batches need to know about the data. The engine reads it."""

    def of(self, picks: Picks) -> Array:
        """For each picked record: its length, or the number of its value."""


class BucketColumn(PlanningColumn, Protocol):
    def check_one_in_each(self, columns: Mapping[str, Any], cuts: Array) -> None:
        """Refuse batches that have several values, though they were planned to have one each."""


@dataclass(frozen=True)
class BatchByValue:
    column: str
    size: int
    per_group: int | None
    last: str
    values: BucketColumn = field(compare=False)
    #: The columns to make arrays of in each batch. By default they are inferred.
    dense: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        return (
            f"BatchByValue(column={self.column!r}, size={self.size!r}, per_group={self.per_group!r}, "
            f"last={self.last!r})"
        )


#: Batches that are planned for a whole pass, and then shared among the ranks.
PlannedBatch: TypeAlias = BatchByLength | BatchByValue
OrderOp: TypeAlias = Shuffle | Repeat | RepeatEach | ByWeight | Balance | Slice | Share | Keep
OrderOps: TypeAlias = tuple[OrderOp, ...]


@dataclass(frozen=True)
class Order:
    """The operations `before` sharding, those `within` one rank's share, and those `after` batching."""

    before: OrderOps = ()
    shard: Shard | None = None
    within: OrderOps = ()
    batch: Batch | PlannedBatch | None = None
    after: OrderOps = ()

    @property
    def moves(self) -> OrderOps:
        return (*self.before, *self.within, *self.after)

    @property
    def reshuffles(self) -> bool:
        return self.samples or any(isinstance(operation, Shuffle) and operation.reshuffle for operation in self.moves)

    @property
    def samples(self) -> bool:
        return any(isinstance(operation, Sampler) for operation in self.before)

    @property
    def draws_batches(self) -> bool:
        """Whether the batches are new in each epoch, even with no shuffle."""
        return isinstance(self.batch, BatchByValue) and self.batch.per_group is not None

    @property
    def repeats(self) -> bool:
        return any(isinstance(operation, Repeat | RepeatEach | Sampler) for operation in self.moves)

    @property
    def traits(self) -> Trait:
        is_local = any(isinstance(operation, Shuffle) and operation.locality for operation in self.moves)
        facts = {Trait.RESHUFFLES: self.reshuffles, Trait.REPEATS: self.repeats, Trait.LOCALITY: is_local}
        return union(trait for trait, holds in facts.items() if holds)

    @property
    def is_plain(self) -> bool:
        return self == Order()

    @property
    def is_endless(self) -> bool:
        def never_end(operations: OrderOps, endless: bool) -> bool:
            for operation in operations:
                is_cut = isinstance(operation, Slice) and operation.stop is not None
                endless = operation == Repeat(None) or (endless and not is_cut)
            return endless

        has_size = self.shard is not None and self.shard.size is not None
        return never_end(self.after, never_end(self.before + self.within, False) and not has_size)

    def with_default_locality(self, locality: int | None) -> Order:
        """The order that the same calls give on a source that has this default."""

        def changed(operation: OrderOp) -> OrderOp:
            if isinstance(operation, Shuffle) and operation.has_default_locality:
                return replace(operation, locality=locality)
            return operation

        return replace(self, before=tuple(map(changed, self.before)), within=tuple(map(changed, self.within)))

    def then(self, operation: OrderOp) -> Order:
        if isinstance(operation, Slice):
            return replace(self, before=pinned(self.before), within=pinned(self.within))._append(operation)
        return self._append(operation)

    def _append(self, operation: OrderOp) -> Order:
        part = "after" if self.batch else "within" if self.shard else "before"
        operations: OrderOps = getattr(self, part)
        if isinstance(operation, Shuffle) and operations[-1:] == (Repeat(None),):
            operations = (*operations[:-1], operation, Repeat(None))  # there is no permutation of an endless sequence
        else:
            operations = (*operations, operation)
        changes: dict[str, Any] = {part: operations}
        return replace(self, **changes)


def pinned(operations: OrderOps) -> OrderOps:
    """Make fixed shuffles ignore the loader's seed, so that subsets cut from them never overlap."""
    return tuple(
        replace(operation, seed=0)
        if isinstance(operation, Shuffle) and operation.seed is None and not operation.reshuffle
        else operation
        for operation in operations
    )


def passes_of(operations: OrderOps, outer: int | None = 1) -> int | None:
    """How many passes over the records `operations` make, if they are repeated `outer` times. None is endless."""
    times = [outer, *(operation.times for operation in operations if isinstance(operation, Repeat))]
    return None if None in times else math.prod(filter(None, times))
