"""The work of a conversion that runs on the workers: indexing JPEGs, and checksumming every value."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.conversion.widening import SchemaTooNarrow
from feedline.core.arrays import Arrays
from feedline.core.columns import Blobs, Columns, Names, missing_column
from feedline.core.errors import DataError, RowError, UsageError
from feedline.core.numbers import BFLOAT16
from feedline.core.schema import BYTES, Field, Schema, widen_to
from feedline.core.source import nested_in
from feedline.formats.shards import layout
from feedline.formats.shards.manifest import HIDDEN
from feedline.formats.shards.objects import TypeTooNarrow, split_objects, with_arrow_type
from feedline.plan.chunk import Chunk
from feedline.plan.pipeline import Pipeline
from feedline.plan.stages.columns import Stage
from feedline.storage.checksum import checksums

CHECKSUMS = f"{HIDDEN}.checksums"


def schema_to_write(schema: Schema, format: str, pipeline: Pipeline, probes: Sequence[Chunk]) -> Schema:
    """`schema`, and for shards with the Arrow type of each object column.

    A type that is not declared is inferred: from all of the column if it is in memory, and otherwise from `probes`.
    """
    if format != "feedline":
        for name in (name for name, field in schema.items() if field.dtype == BFLOAT16):
            raise UsageError(f"{format} does not hold bfloat16: use .cast({{{name!r}: 'float32'}}), which is exact")
        return schema
    in_memory = [source.columns for source in nested_in(pipeline.source) if isinstance(source, Arrays)]

    def typed(name: str) -> Field:
        probed = [value for chunk in probes for value in chunk.rows.get(name, ())]
        lists = [columns[name] for columns in in_memory if isinstance(columns.get(name), list)]
        stored = [value for values in lists for value in values] if name in pipeline.known_fields else []
        found = with_arrow_type(name, schema[name], stored + probed, probed)
        # Times in nanoseconds pass through a map as NumPy's, which have no zone, so they take their source's.
        original = (pipeline.source.schema or {}).get(name, found)
        without_zones = re.sub(r"\[ns, tz=[^]]*]", "[ns]", str(original.arrow_type))
        return original if schema[name].arrow_type is None and without_zones == str(found.arrow_type) else found

    return {name: typed(name) if field.dtype == "object" else field for name, field in schema.items()}


@dataclass(frozen=True)
class Conform(Stage):
    """Puts the columns in the order and the form of `schema`."""

    schema: Schema

    def names_after(self, names: Names) -> None:
        return None

    def pruned(self, needed: set[str]) -> tuple[Stage, None]:
        return self, None

    def run(self, columns: Columns, chunk: Chunk) -> Columns:
        for name in columns.keys() ^ self.schema.keys():
            unexpected = DataError(f"it has a column {name!r}, which the first records lack")
            raise RowError(0, unexpected if name in columns else missing_column(name, columns))
        # A source's `for_shards` gives Arrow arrays that already have the stored type.
        return {
            name: columns[name] if isinstance(columns[name], pa.Array) else widen_to(name, columns[name], field)
            for name, field in self.schema.items()
        }


@dataclass(frozen=True)
class Pack(Conform):
    """Turns conforming columns into a shard's parts, named by their numbers, with the checksums last."""

    #: The object columns whose types were inferred, and for which the conversion may start again with wider ones.
    may_widen: tuple[str, ...] = ()
    is_appending: bool = False

    def run(self, columns: Columns, chunk: Chunk) -> Columns:
        parts: list[Any] = []
        for name, field in self.schema.items():
            column = columns[name]
            if field == BYTES:
                from feedline.vision.jpeg.index import build_crop_indexes  # only now, since it loads every image op

                blobs = column if isinstance(column, Blobs) else Blobs.from_rows(list(column))
                column = Blobs(blobs.data, build_crop_indexes(blobs.data))
            parts += self._split_objects(name, column) if field.dtype == "object" else layout.split(column, field)
        sums = np.stack([checksums(part) for part in parts], axis=1)
        return {str(number): part for number, part in enumerate(parts)} | {CHECKSUMS: sums}

    def _split_objects(self, name: str, values: Any) -> list[Any]:
        try:
            return split_objects(name, values, self.schema[name].arrow_type)
        except TypeTooNarrow as narrow:
            if name in self.may_widen:
                raise SchemaTooNarrow(self.schema | {name: narrow.wider}) from None
            remedy = (
                "Map the new records to fit the stored type, or convert both sets to a new folder"
                if self.is_appending
                else f"If the value is right, import pyarrow as pa and declare it: .cast({{{name!r}: {narrow.code}}})"
            )
            error = UsageError(f"column {name!r} does not fit its type, since {narrow.problem}. {remedy}")
            raise RowError(narrow.row, error) from None
