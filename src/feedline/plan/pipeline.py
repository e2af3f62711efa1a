"""A recipe bound to its data: it turns picks into rows, and says which record an error came from."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.core.columns import Column, Sample
from feedline.core.errors import DataError, RowError, UsageError
from feedline.core.lazy import lazy
from feedline.core.random import derive, digest
from feedline.core.schema import Field, Schema, conform, field_of, widest
from feedline.core.source import Draw, Picks, Stream, probe_indices
from feedline.core.traits import Trait
from feedline.order.arrange import OrderBuilder, Records
from feedline.order.index_maps import IndexMap, Range
from feedline.order.spec import Keep
from feedline.plan.chunk import BatchBuffers, Chunk
from feedline.plan.null_probe import rows_with_nulls
from feedline.plan.optimize import Plan, Runner
from feedline.plan.recipe import Recipe
from feedline.plan.stages.cast import cast


class Pipeline:
    """A recipe with its optimised plan, and what is worked out once about its data."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.source = recipe.source
        self.plan = Plan.of(recipe)

    @lazy
    def records(self) -> Records:
        """The selected records of a source with random access."""
        return Records.of(self.source, self.recipe.selection)

    @lazy
    def _subsets(self) -> list[IndexMap]:
        subsets: list[IndexMap] = [Range(self.source.length or 0)]
        for move in self.recipe.selection:
            subsets.append(OrderBuilder(Draw(), Records.plain(subsets[-1].length)).whole((move,)))
        return subsets[1:]

    def chunk(self, picks: Picks) -> Chunk:
        """A chunk for these picks, with their indices in the selection turned into indices in the source."""
        if picks.samples is not None:
            return Chunk(picks, [picks.indices] * (len(self.recipe.selection) + 1))
        numbering, passes = [picks.indices], picks.passes
        for subset in reversed(self._subsets):
            indices, passes = subset.at(np.maximum(numbering[0], 0), passes)  # the fill sample is -1
            numbering.insert(0, indices)
        return Chunk(replace(picks, indices=numbering[0], passes=passes), numbering)

    def run(self, picks: Picks, runner: Runner | None = None, place: tuple[BatchBuffers, slice] | None = None) -> Chunk:
        """Read the picks and map them, or raise RowError."""
        chunk = self.chunk(picks)
        chunk.place = place
        return (runner or self.plan).run_samples(chunk)

    def describe(self, pick: Picks) -> str:
        return "the fill sample" if pick.indices[0] < 0 else self.source.describe(self.chunk(pick).picks)

    def blame(self, failure: RowError, picks: Picks) -> Exception:
        """The error to raise, naming the record: in the message of one of ours, or in a note on the user's own."""
        error = failure.error
        record = self.describe(picks[failure.row : failure.row + 1])
        if type(error) in (DataError, UsageError):
            blamed = type(error)(f"{record}: {error}").with_traceback(error.__traceback__)
            blamed.__cause__ = error.__cause__
            return blamed
        error.add_note(f"Raised while loading {record}")
        return error

    def as_record(self, sample: Mapping[str, Any]) -> Sample:
        """The user's fill sample in the source's own types, so that maps treat it as they do the records."""
        fields = {name: field for name, field in (self.source.schema or {}).items() if field.is_numeric}
        try:
            typed = {name: _typed(name, sample[name], fields[name]) for name in sample if name in fields}
        except RowError:
            raise UsageError(f"the fill sample does not fit the source's schema, {self.source.schema}") from None
        return dict(sample) | {name: next(iter(column)) for name, column in typed.items()}

    def substitute(self, pick: Picks, attempt: int) -> Picks:
        """A record to stand in for a bad one. The choice depends on neither the ranks nor the workers."""
        choice = int(derive(pick.keys(), attempt)[0])
        if isinstance(self.source, Stream):
            head = self.source.head()
            return replace(pick, indices=np.array([choice % len(head)]), samples=[head[choice % len(head)]])
        return replace(pick, indices=np.array([choice % self.records.selection.length]), samples=None)

    @lazy
    def known_fields(self) -> Schema:
        """The fields that are certain without running anything."""
        known = self.source.schema or {}
        for stage in self.recipe.stages:
            known = stage.known_after(known)
        return known

    def sample_schema(self, runner: Runner | None = None) -> Schema:
        """The columns before batching. What Python code yields is inferred from a fixed few records."""
        names, known = self.recipe.sample_names, self.known_fields
        if names is not None and known.keys() >= set(names):
            return {name: known[name] for name in names}
        probes = self.probe(runner)
        for row in self._rows_with_nulls:
            with suppress(RowError):
                probes.append(self.run(Picks.of([row]), runner))
        return {
            name: known.get(name) or widest(field_of(chunk.rows[name]) for chunk in probes if name in chunk.rows)
            for name in (probes[0].rows if probes else ())
        }

    @lazy
    def _rows_with_nulls(self) -> list[int]:
        source, read = self.source, self.plan.columns
        if isinstance(source, Stream) or Trait.PYTHON in source.traits:
            return []
        objects = [name for name, field in (source.schema or {}).items() if field.dtype == "object"]
        return rows_with_nulls(
            lambda picks, names: source.read(self.chunk(picks).picks, names),
            [name for name in objects if read is None or name in read],
            self.records.selection.length,
        )

    def probe(self, runner: Runner | None = None) -> list[Chunk]:
        """Run a few records from all over the data, each as its own chunk. Bad ones are skipped."""
        if isinstance(self.source, Stream):
            picks = Picks.of(range(len(self.source.head())), self.source.head())
        else:
            picks = Picks.of(probe_indices(self.records.selection.length))
        chunks = []
        for row in range(len(picks)):
            with suppress(RowError):
                chunks.append(self.run(picks[row : row + 1], runner))
        if len(picks) and not chunks:
            try:
                chunks.append(self.run(picks[:1], runner))
            except RowError as failure:
                raise self.blame(failure, picks) from failure.error.__cause__
        return chunks

    @lazy
    def fingerprint(self) -> str:
        """Identifies the source's data and the subset of it that is selected."""
        return self.fingerprint_with(self.source.fingerprint())

    def fingerprint_with(self, of_source: str) -> str:
        selection = [move.indices.tobytes() if isinstance(move, Keep) else move for move in self.recipe.selection]
        return digest(of_source, *selection)

    @lazy
    def quick_fingerprint(self) -> str:
        return self.fingerprint_with(self.source.quick_fingerprint())


def _typed(name: str, value: Any, field: Field) -> Column:
    """A fraction is rounded to a float column's precision, but never cut off to fit a column of integers."""
    return (cast if np.dtype(field.dtype).kind == "f" else conform)(name, [value], field)
