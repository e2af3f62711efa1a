"""Sources with random access, joined end to end, side by side, or in given proportions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from feedline.core.columns import Columns, Names, concatenate, take
from feedline.core.errors import RowError, UsageError, quoted
from feedline.core.fetching import Fetching, Ranges, Reach, fetch_from, reach_of
from feedline.core.lazy import lazy
from feedline.core.ragged import Array, offsets_of
from feedline.core.random import derive, digest, key_of
from feedline.core.schema import OBJECT, Schema, conform, widest
from feedline.core.source import Picks, Source
from feedline.order.arrange import Scattered, blocks_of, files_of
from feedline.order.permutation import permute


def common_names(each: Sequence[Names | None]) -> Names | None:
    known = [names for names in each if names is not None]
    for names in known:
        if set(names) != set(known[0]):
            raise UsageError(
                f"one dataset has the columns {quoted(known[0])} and another {quoted(names)}: "
                "select or rename until they match"
            )
    return known[0] if len(known) == len(each) else None


def joined_names(each: Sequence[Names | None]) -> Names | None:
    names = [name for part in each for name in part or ()]
    if clash := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"two of the zipped datasets have a column {clash!r}: rename one")
    return None if None in each else tuple(names)


class _Combined(Source, Fetching, Scattered):
    def __init__(self, parts: Sequence[Source]) -> None:
        self._parts = parts
        self.classes = next((part.classes for part in parts if part.classes), None)
        facts = [fact for part in parts for fact in part.metadata.items()]
        disputed = {name for name, value in facts if value != dict(facts)[name]}
        self.metadata = {name: value for name, value in facts if name not in disputed}
        for trait in ("runs_python", "is_random", "reshuffles", "repeats"):
            setattr(self, trait, any(getattr(part, trait) for part in parts))
        self.default_locality = max(filter(None, (part.default_locality for part in parts)), default=None)

    @property
    def reach(self) -> Reach:
        return min((reach for reach in map(reach_of, self._parts) if reach.ahead), default=Reach())

    @lazy
    def _lengths(self) -> list[int]:
        return [part.length or 0 for part in self._parts]

    def fingerprint(self) -> str:
        return digest(type(self).__name__, self.length, *(part.fingerprint() for part in self._parts))


class Concat(_Combined):
    @lazy
    def _bounds(self) -> Array:
        return offsets_of(self._lengths)

    @property
    def length(self) -> int:
        return int(self._bounds[-1])

    @property
    def names(self) -> Names | None:
        return common_names([part.names for part in self._parts])

    @lazy
    def schema(self) -> Schema:
        schemas = [part.schema or {} for part in self._parts if part.length] or [self._parts[0].schema or {}]
        common_names([tuple(schema) for schema in schemas])
        merged = {name: widest(schema[name] for schema in schemas) for name in schemas[0]}
        for name, field in merged.items():
            if field == OBJECT and OBJECT not in (fields := {schema[name] for schema in schemas}):
                kinds = " and ".join(sorted(map(str, fields)))
                raise UsageError(f"the datasets' columns {name!r} hold {kinds}: map or cast until they match")
        return merged

    @property
    def file_bounds(self) -> Array | None:
        if not self.default_locality or any(p.default_locality and p.file_bounds is None for p in self._parts):
            return None
        own = [blocks_of(p.length or 0) if (bounds := p.file_bounds) is None else bounds for p in self._parts]
        return offsets_of(np.concatenate([np.diff(bounds) for bounds in own]))

    def files_of(self, indices: Array) -> Array:
        owners, inner = self._locate(Picks.of(indices))
        files = np.empty_like(indices)
        for owner in np.unique(owners).tolist():
            own = files_of(self._parts[owner], inner.indices[owners == owner])
            files[owners == owner] = own * len(self._parts) + owner
        return files

    def fetch(self, records: Ranges, columns: Sequence[str] | None) -> Iterator[None]:
        owners, inner = self._locate_ranges(records)
        for owner in np.unique(owners).tolist():
            yield from fetch_from(self._parts[owner], inner.only(owners == owner).merged(), columns)

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        owners, inner = self._locate(picks)
        grouped = owners.argsort(kind="stable")
        parts = []
        for rows in np.split(grouped, np.flatnonzero(np.diff(owners[grouped])) + 1):
            owner = int(owners[rows[0]])
            try:
                own = Picks(inner.indices[rows], inner.passes[rows], picks.draw.child(owner))
                parts.append(self._widened(self._parts[owner].read(own, columns)))
            except RowError as failure:
                raise RowError(int(rows[failure.row]), failure.error) from None
        if len(parts) == 1:
            return parts[0]
        common_names([tuple(part) for part in parts])
        return {name: take(concatenate([part[name] for part in parts]), grouped.argsort()) for name in parts[0]}

    def describe(self, pick: Picks) -> str:
        (owner,), inner = self._locate(pick)
        where = self._parts[owner].describe(replace(inner, draw=pick.draw.child(int(owner))))
        return f"{where} in dataset {owner}"

    def _locate(self, picks: Picks) -> tuple[Array, Picks]:
        """Which part each row comes from, and the picks within those parts."""
        owners = self._bounds.searchsorted(picks.indices, side="right") - 1
        return owners, replace(picks, indices=picks.indices - self._bounds[owners])

    def _locate_ranges(self, records: Ranges) -> tuple[Array, Ranges]:
        owners, pieces = records.cut_at(self._bounds)
        return owners, pieces.shifted(-self._bounds[owners])

    def _widened(self, columns: Columns) -> Columns:
        """A part's arrays in the form that fits every part. Lists get theirs when they are batched."""
        return {
            name: column if isinstance(column, list) else conform(name, column, self.schema[name])
            for name, column in columns.items()
        }


class Mix(Concat):
    """The shortest sequence that has the parts in proportion to `weights`, and every record at least once."""

    def __init__(self, parts: Sequence[Source], weights: Sequence[float]) -> None:
        super().__init__(parts)
        self._weights, self.repeats = weights, True
        self.default_locality = None  # its neighbouring records come from anywhere

    @lazy
    def _bounds(self) -> Array:
        if not all(self._lengths):
            raise UsageError("mix cannot draw from an empty dataset: leave it out")
        scale = max(length / weight for length, weight in zip(self._lengths, self._weights, strict=True))
        return offsets_of([max(round(scale * w), n) for n, w in zip(self._lengths, self._weights, strict=True)])

    def fingerprint(self) -> str:
        return digest(super().fingerprint(), self._bounds.tolist())

    def _locate(self, picks: Picks) -> tuple[Array, Picks]:
        # A random interleaving: a regular one would fall in step with the ranks, and give each one part.
        slots = permute(picks.indices, self.length, derive(key_of("mix"), 0))
        owners, inner = super()._locate(replace(picks, indices=slots))
        indices, passes = inner.indices.copy(), inner.passes.copy()
        for owner in np.unique(owners).tolist():
            rows, length = owners == owner, self._lengths[owner]
            laps, offsets = np.divmod(indices[rows], length)
            indices[rows] = permute(offsets, length, derive(key_of("mix", owner), 0))  # a part lap is unbiased
            passes[rows] = passes[rows] * math.ceil(np.diff(self._bounds)[owner] / length) + laps
        return owners, Picks(indices, passes, picks.draw)

    def _locate_ranges(self, records: Ranges) -> tuple[Array, Ranges]:
        owners, inner = self._locate(Picks.of(records.numbers))
        return owners, Ranges(inner.indices, inner.indices + 1)


class Zip(_Combined):
    @property
    def length(self) -> int:
        if len(set(self._lengths)) > 1:
            raise UsageError(f"zip needs datasets of one length, not {self._lengths}: take the same from each")
        return self._lengths[0]

    @property
    def names(self) -> Names | None:
        return joined_names([part.names for part in self._parts])

    @lazy
    def schema(self) -> Schema:
        return {name: field for part in self._parts for name, field in (part.schema or {}).items()}

    @property
    def file_bounds(self) -> Array | None:
        return next((bounds for part in self._parts if (bounds := part.file_bounds) is not None), None)

    def files_of(self, indices: Array) -> Array:
        return files_of(max(self._parts, key=lambda part: part.default_locality or 0), indices)

    def fetch(self, records: Ranges, columns: Sequence[str] | None) -> Iterator[None]:
        for part in self._parts:
            yield from fetch_from(part, records, _own_columns(part, columns))

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        parts = [
            part.read(replace(picks, draw=picks.draw.child(number)), _own_columns(part, columns))
            for number, part in enumerate(self._parts)
        ]
        joined_names([tuple(part) for part in parts])
        return {name: column for part in parts for name, column in part.items()}

    def describe(self, pick: Picks) -> str:
        places = (part.describe(replace(pick, draw=pick.draw.child(n))) for n, part in enumerate(self._parts))
        return " zipped with ".join(dict.fromkeys(places))


def _own_columns(part: Source, columns: Sequence[str] | None) -> list[str] | None:
    return None if columns is None or part.names is None else [name for name in columns if name in part.names]
