"""Reads a Parquet file's footer, and decodes columns of its row groups."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from feedline.core.errors import UsageError
from feedline.core.from_arrow import FieldPath, as_type
from feedline.core.ragged import Array
from feedline.formats.arrow.byte_ranges import open_file, read_range
from feedline.formats.arrow.footers import ColumnFacts, Nulls, TableFormat, footer_index
from feedline.formats.arrow.parquet_chunks import (
    COMPRESSED,
    DATA_OFFSET,
    DICTIONARY_OFFSET,
    NULL_COUNT,
    TYPE,
    UNCOMPRESSED,
    VALUES,
    read_chunks,
)
from feedline.storage.cache.indexes import Index, is_remote

#: A footer can take longer to parse than a row group takes to decode, so the latest few are kept.
KEPT_FOOTERS = 32
#: The end of a file is read in one piece of this size, which holds most footers.
TAIL_BYTES = 64 << 10
MAGIC = b"PAR1"
#: What a value takes once decoded, by the number of its physical type. A BYTE_ARRAY, which is text or bytes, takes
#: its length besides. Saved states depend on these.
_VALUE_BYTES = np.array([1, 4, 8, 8, 4, 8, 8, 8])
_INT96, _BYTE_ARRAY = 3, 6


class _Footer(NamedTuple):
    metadata: Any
    schema: Any
    leaves: list[tuple[FieldPath, Nulls]]
    rows: Array
    #: As `read_chunks` gives them.
    chunks: Array


class Parquet(TableFormat):
    name = "parquet"

    def __init__(self) -> None:
        self._footers = lru_cache(KEPT_FOOTERS)(_parsed_footer)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parquet, ()

    def read_footer(self, path: Path) -> Index:
        _, schema, leaves, rows, chunks = _parsed_footer(path)
        sizes, counts = _decoded_sizes(chunks), chunks[rows > 0, :, NULL_COUNT]
        per_leaf = np.array([(counts > 0).any(axis=0), (counts < 0).any(axis=0), sizes.sum(axis=0)]).tolist()
        columns: dict[FieldPath, ColumnFacts] = {}
        for (column, if_counted), has_counted, is_uncounted, size in zip(leaves, *per_leaf, strict=True):
            nulls = if_counted if has_counted else min(if_counted, Nulls.UNKNOWN) if is_uncounted else Nulls.NONE
            if column in columns:
                nulls, size = max(nulls, columns[column].nulls), size + columns[column].size
            columns[column] = ColumnFacts(nulls, size)
        return footer_index(schema, rows.tolist(), sizes.sum(axis=1).tolist(), columns)

    def decode(self, path: Path, footer: Index, group: int, columns: Sequence[FieldPath], mapped: Any = None) -> Any:
        parsed = self._footers(path)
        with open_file(path, _byte_ranges(parsed, group, set(columns)) if is_remote(path) else ()) as file:

            def read(columns: Iterable[FieldPath], unit: str = "ns") -> Any:
                options = {"page_checksum_verification": True, "coerce_int96_timestamp_unit": unit}
                reader = parquet.ParquetFile(file, metadata=parsed.metadata, pre_buffer=False, **options)
                # Arrow's threads must not call a Python file, or the interpreter may hang at exit.
                return reader.read_row_group(group, list(map(".".join, columns)), use_threads=not is_remote(path))

            for leaf in np.flatnonzero(parsed.chunks[group, :, TYPE] == _INT96):
                if _is_within(column := parsed.leaves[leaf][0], set(columns)):
                    _check_fit_nanoseconds(path, partial(read, [column]), parsed.schema)
            return read(columns)


def _check_fit_nanoseconds(path: Path, read_in: Callable[[str], Any], schema: Any) -> None:
    """Arrow reads Spark's INT96 times as nanoseconds, and lets a date such as 9999-12-31 wrap around."""
    (field,) = (wide := read_in("us")).schema
    # Old versions of pyarrow wrote times before 1970 that read rightly only as nanoseconds. They are still whole
    # microseconds, which a time that has wrapped around is not.
    if not (_converts(wide, schema.field(field.name).type) or _converts(read_in("ns"), field.type)):
        raise UsageError(
            f"{path} has an INT96 time in {field.name!r} outside the years 1677 to 2262: leave that out with "
            "columns=[...], or write it with spark.sql.parquet.outputTimestampType=TIMESTAMP_MICROS"
        )


def _converts(table: Any, kind: Any) -> bool:
    try:
        as_type(table.column(0).combine_chunks(), kind)
    except pa.ArrowInvalid:
        return False
    return True


def _is_within(column: FieldPath, columns: set[FieldPath]) -> bool:
    return any(column[: count + 1] in columns for count in range(len(column)))


def _parsed_footer(path: Path) -> _Footer:
    """A file ends with its footer, the footer's length in four bytes, and the magic."""
    with open_file(path) as file:
        tail = read_range(file, max(file.size() - TAIL_BYTES, 0), TAIL_BYTES)
        size = int.from_bytes(tail[-8:-4], "little") + 8
        if tail.endswith(MAGIC) and size > len(tail):
            tail = read_range(file, file.size() - size, size)
    reader = parquet.ParquetFile(pa.BufferReader(MAGIC + tail[-size:]), pre_buffer=False)
    metadata, schema = reader.metadata, reader.schema_arrow
    if len(leaves := list(_leaves(schema))) != metadata.num_columns:
        raise ValueError("its schema does not match its columns")
    return _Footer(metadata, schema, leaves, *read_chunks(tail[-size:], metadata.num_row_groups, len(leaves)))


def _leaves(fields: Any, path: FieldPath = (), is_nullable: bool = False) -> Iterator[tuple[FieldPath, Nulls]]:
    """For each of Parquet's flat columns: the column that it is part of, and what it means if it counts any nulls."""
    for field in fields:
        kind = field.type
        if isinstance(kind, pa.StructType):
            yield from _leaves(kind, (*path, field.name), is_nullable or field.nullable)
        elif not getattr(kind, "storage_type", kind).num_fields:
            yield (*path, field.name), Nulls.SOME if is_nullable or field.nullable else Nulls.NONE
        else:  # Parquet counts an empty list as a null
            yield from [((*path, field.name), Nulls.UNKNOWN)] * _leaf_count(kind)


def _leaf_count(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(number).type) for number in range(kind.num_fields)) or 1


def _decoded_sizes(chunks: Array) -> Array:
    """A footer gives a chunk's size once decompressed, at which dictionaries and runs are still encoded."""
    kinds, encoded = chunks[..., TYPE], chunks[..., UNCOMPRESSED]
    values = chunks[..., VALUES] * _VALUE_BYTES.take(kinds, mode="clip")
    sizes: Array = np.where(kinds == _BYTE_ARRAY, encoded + values, np.maximum(encoded, values))
    return sizes


def _byte_ranges(footer: _Footer, group: int, columns: set[FieldPath]) -> Iterator[tuple[int, int]]:
    for (column, _), chunk in zip(footer.leaves, footer.chunks[group].tolist(), strict=True):
        if _is_within(column, columns):
            start = min(chunk[DATA_OFFSET], chunk[DICTIONARY_OFFSET] or chunk[DATA_OFFSET])
            yield start, start + chunk[COMPRESSED]
