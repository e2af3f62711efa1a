"""The Source protocol: records that can be read in any order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.core.columns import Columns, Sample
from feedline.core.ragged import Array
from feedline.core.random import derive, key_of
from feedline.core.schema import Schema

#: How many records are looked at to infer what Python code yields.
PROBED_RECORDS = 16


@dataclass(frozen=True)
class Draw:
    """What every random choice of an epoch is keyed by. `branch` tells combined sources apart."""

    seed: int = 0
    epoch: int = 0
    branch: tuple[int, ...] = ()

    def key(self, *purpose: int | str) -> int:
        return key_of(self.seed, self.epoch, *self.branch, "for", *purpose)

    def child(self, number: int) -> Draw:
        return replace(self, branch=(*self.branch, number))


@dataclass(frozen=True, eq=False)
class Picks:
    """The records that a chunk of work is made of. A format needs only `indices`."""

    indices: Array
    passes: Array  # which occurrence of the record in the epoch each row is
    draw: Draw
    samples: Sequence[Sample] | None = None  # rows that are already in hand: a stream's, or filler

    @staticmethod
    def of(indices: Sequence[int] | Array, samples: Sequence[Sample] | None = None) -> Picks:
        return Picks(np.asarray(indices, np.int64), np.zeros(len(indices), np.int64), Draw(), samples)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: slice) -> Picks:
        samples = None if self.samples is None else self.samples[rows]
        return Picks(self.indices[rows], self.passes[rows], self.draw, samples)

    def keys(self) -> Array:
        return derive(derive(self.draw.key("records"), self.indices), self.passes)


class Source(ABC):
    """Records by index. A source knows nothing of shuffling, ranks or batches, and is safe on threads."""

    classes: list[str] | None = None
    metadata: Mapping[str, Any] = {}
    #: Reading runs the user's Python code, so `processes=True` moves it to the workers.
    runs_python = False
    #: Reading applies a random op.
    is_random = False
    #: Which record an index names changes with the epoch.
    reshuffles = False
    #: One record may stand at several indices.
    repeats = False
    #: The `locality` of a shuffle that is given none, where a file is dear to fetch.
    default_locality: int | None = None

    @property
    @abstractmethod
    def length(self) -> int | None:
        """The number of records, which only a stream may not know."""

    @property
    @abstractmethod
    def schema(self) -> Schema | None:
        """The columns whose form is known without reading records. If some are not, `names` must list them all."""

    @abstractmethod
    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        """Fresh copies of `columns` (None for all). A bad record raises RowError."""

    @abstractmethod
    def fingerprint(self) -> str:
        """The same for the same data, wherever it lies. Saved states are checked against it."""

    @property
    def names(self) -> tuple[str, ...] | None:
        """The columns' names, if they are known without reading."""
        return None if self.schema is None else tuple(self.schema)

    def row_lengths(self, column: str) -> Array | None:
        """Every record's length in `column`, if that is known without reading the values."""
        return None

    @property
    def file_bounds(self) -> Array | None:
        """The index at which each file starts, and then the length, for records that share files."""
        return None

    def describe(self, pick: Picks) -> str:
        """Where the one picked record is, for an error message."""
        return f"record {pick.indices[0]}"


class Stream(Source):
    """Records that come only in order. Its picks carry their samples, so nothing is left to read."""

    @abstractmethod
    def samples(self, draw: Draw) -> Iterator[Sample]:
        """One pass over the stream."""

    @abstractmethod
    def head(self) -> Sequence[Sample]:
        """The first few samples, which no pass loses."""

    @property
    def schema(self) -> Schema | None:
        return None

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        raise TypeError("a stream has no random access")
