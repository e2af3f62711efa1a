"""The documents that are packed: their lengths, and parts of them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline.combine.concat_zip import Concat
from feedline.combine.nested import RecipeSource
from feedline.core.arrays import Arrays
from feedline.core.columns import Blobs, Column
from feedline.core.errors import DataError, RowError, UsageError
from feedline.core.ragged import Array, Ragged
from feedline.core.schema import Field, conform
from feedline.core.source import Picks, Source
from feedline.engine.scan import scan_records
from feedline.order.spec import Order
from feedline.plan.chunk import Chunk
from feedline.plan.stages.columns import Cast, Rename, Select


def stored_column(documents: RecipeSource, column: str) -> str | None:
    """Its name in the source, if no stage can have changed its lengths."""
    plan = documents.pruned([column]).plan
    keeps_lengths = plan.columns and all(isinstance(stage, Select | Rename | Cast) for stage in plan.stages)
    return plan.columns[0] if plan.columns and keeps_lengths else None


def lengths_of(documents: RecipeSource, column: str) -> Array:
    """Of its selected records, before its order, and in the narrowest type that holds them."""
    lengths = _stored_lengths(documents, column)
    if lengths is None:
        recipe = replace(documents.pruned([column]).recipe, order=Order())
        lengths = np.concatenate([np.empty(0, np.int64), *(_lengths(part[column]) for part in scan_records(recipe))])
    # A source's own array may be a map of its index file, which a copy would only add to.
    return (
        lengths
        if lengths.itemsize <= 4
        else lengths.astype(np.uint16 if lengths.max(initial=0) < 1 << 16 else np.uint32)
    )


def _stored_lengths(documents: RecipeSource, column: str) -> Array | None:
    source, selection = documents.recipe.source, documents.pipeline.records.selection
    if (name := stored_column(documents, column)) is None:
        return None
    if isinstance(source, Concat) and not any(part.recipe.order.before for part in source.parts):
        stored: Array | None = np.concatenate([lengths_of(part, name) for part in source.parts])
    else:
        stored = source.row_lengths(name)
    if stored is None or not documents.recipe.selection:
        return stored
    return np.asarray(stored[selection.indices(np.arange(selection.length))])


def _lengths(column: Column) -> Array:
    return np.asarray(column.lengths if isinstance(column, Ragged) else [len(row) for row in column], np.int64)


def read_pieces(
    documents: RecipeSource, picks: Picks, fields: dict[str, Field], starts: Array, stops: Array, lengths: Array
) -> dict[str, tuple[Array, Array]]:
    """For each column: some values, and where each piece starts among them. `lengths` are the documents' as planned."""
    ((source, own),) = documents.route(picks)
    pieces = {
        name: _sliced(documents, source, own, name, starts, stops) for name in fields if _can_slice(documents, name)
    }
    whole = [name for name in fields if name not in pieces]
    for name, column in documents.read(picks, whole).items():
        rows = _as_ragged(name, column, fields[name])
        if len(wrong := np.flatnonzero(rows.lengths != lengths)):
            row = int(wrong[0])
            problem = f"{name!r} has length {rows.lengths[row]}, but had {lengths[row]} when the rows were planned"
            raise RowError(row, DataError(problem))
        pieces[name] = rows.values, rows.offsets[:-1] + starts
    return pieces


def _can_slice(documents: RecipeSource, column: str) -> bool:
    source, name = documents.recipe.source, stored_column(documents, column)
    if name is None or not hasattr(source, "read_slices"):
        return False
    return not (isinstance(source, Arrays) and isinstance(source.columns[name], list))  # as a map leaves it in a cache


def _sliced(
    documents: RecipeSource, source: Source, picks: Picks, column: str, starts: Array, stops: Array
) -> tuple[Array, Array]:
    """Reads no more of a long document than the piece."""
    name = stored_column(documents, column)
    chunk = Chunk(picks, columns={name: source.read_slices(picks, name, starts, stops)})  # type: ignore[attr-defined,dict-item]
    rows = documents.pruned([column]).plan.run_samples(chunk).rows[column]
    assert isinstance(rows, Ragged)
    return rows.values, rows.offsets[:-1]


def _as_ragged(name: str, column: Column, field: Field) -> Ragged:
    if isinstance(column, np.ndarray):
        return Ragged(column.reshape(-1, *column.shape[2:]), np.arange(len(column) + 1) * column.shape[1])
    assert not isinstance(column, Blobs)
    rows = conform(name, column, field)
    assert isinstance(rows, Ragged)
    return rows


def sequence_fields(documents: RecipeSource, columns: Sequence[str]) -> dict[str, Field]:
    """The form of these columns, with their first axis free to vary."""
    schema, fields = documents.pruned(columns).sample_schema(), {}
    for name, field in schema.items():
        if not field.is_numeric or not field.shape or None in field.shape[1:]:
            raise UsageError(
                f"pack needs a sequence of numbers in each record, but {name!r} is {field}: tokenise it first"
            )
        fields[name] = Field(field.dtype, (None, *field.shape[1:]))
    return fields
