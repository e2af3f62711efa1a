"""Columns of dtype "object" on their way into a shard: the Arrow type of each, and errors for what does not fit."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from feedline.core.columns import Blobs
from feedline.core.errors import RowError, UsageError
from feedline.core.from_arrow import has_nulls, is_list, plain_type
from feedline.core.ragged import Ragged, offsets_of
from feedline.core.schema import Field, field_of
from feedline.formats.shards.buffers import buffers_of, take_apart
from feedline.formats.shards.python_values import MAX_MISSING_KEYS, MISFITS, TooManyKeys, as_code, infer_type, to_arrow

#: After a path in a shard's list of nulls: some of the items of its lists are null.
ITEMS = "[]"


@dataclass
class TypeTooNarrow(Exception):
    """The value at `row` does not fit its column's type, but would fit the field `wider`, which `code` makes."""

    row: int
    problem: str
    wider: Field
    code: str


def with_arrow_type(name: str, field: Field, *examples: Sequence[Any]) -> Field:
    """An object field with the type that it declares, or else that of the first of `examples` that has one."""
    if field.arrow_type is not None:
        with suppress(ValueError):  # such as a union, whose values may yet be all of one kind
            list(buffers_of(kind := plain_type(field.arrow_type)))
            return Field("object", arrow_type=kind)
    for values in examples:
        try:
            return Field("object", arrow_type=plain_type(infer_type(values)))
        except TooManyKeys as error:
            raise _unstorable(name, error) from None
        except MISFITS as error:
            problem = error
    raise _unstorable(name, problem)


def split_objects(name: str, values: Sequence[Any], kind: Any) -> list[Ragged]:
    """The buffers of the values as an array of `kind`, and then their notes if the type is nested.

    The values may be such an array already.
    Raises TypeTooNarrow, or RowError if no type would hold them.
    """
    try:
        array, notes = (values, {}) if isinstance(values, pa.Array) else to_arrow(values := list(values), kind)
    except MISFITS as error:
        raise _first_misfit(name, values, kind, error) from None
    if not types.is_nested(kind):
        return take_apart(array)
    texts = Blobs.from_rows([json.dumps(notes[row], separators=(",", ":")).encode() for row in sorted(notes)]).data
    sizes = np.zeros(len(values), np.int64)
    sizes[sorted(notes)] = texts.lengths
    return [*take_apart(array), Ragged(texts.values, offsets_of(sizes))]


def null_paths(path: str, array: Any) -> Iterator[str]:
    """The dotted names of the column, and of the fields of its structs, that have nulls."""
    if array.null_count:
        yield path
    if is_list(array.type) and has_nulls(array.flatten()):
        yield path + ITEMS
    if types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from null_paths(f"{path}.{field.name}", child)


def _first_misfit(name: str, values: Sequence[Any], kind: Any, problem: Exception) -> Exception:
    row = 0
    for number, value in enumerate(values):
        try:
            to_arrow([value], kind)
        except MISFITS as error:
            row, problem = number, error
            break
    try:
        both = [pa.schema([("", each)]) for each in (kind, infer_type(values))]
        wider = plain_type(pa.unify_schemas(both, promote_options="permissive")[0].type)
        to_arrow(values, wider)
    except MISFITS as error:
        return RowError(row, _unstorable(name, error if isinstance(error, TooManyKeys) else problem))
    declared = f"fl.Field('object', arrow_type={as_code(wider)})"
    if kind == pa.large_list(pa.null()) and (found := field_of(list(values))).dtype != "object" and found.shape:
        # The lists that were seen first were all empty, and these need not be objects.
        declared = f"fl.Field({found.dtype!r}, {(None, *found.shape[1:])}{', nested=True' * found.nested})"
        return TypeTooNarrow(row, str(problem), replace(found, shape=(None, *found.shape[1:])), declared)
    return TypeTooNarrow(row, str(problem), Field("object", arrow_type=wider), declared)


def _unstorable(name: str, problem: Exception) -> UsageError:
    if isinstance(problem, TooManyKeys):
        return UsageError(
            f"the dicts in column {name!r} each lack over {MAX_MISSING_KEYS} of one another's keys. Declare them as a "
            f"map, as in .cast({{{name!r}: fl.Field('object', arrow_type=pa.map_(pa.string(), pa.int64()))}})"
        )
    return UsageError(
        f"column {name!r} cannot be stored exactly, since {problem}. Map its values to one kind, such as JSON text "
        f"with .map(json.dumps, on={name!r}), or select the other columns"
    )
