"""Sizes a conversion, and runs it. The bytes written do not depend on the number of workers."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from feedline.conversion.dealing import Rows, deal
from feedline.conversion.encoding import Conform, Encode
from feedline.core.columns import size_in_bytes
from feedline.core.errors import UsageError
from feedline.core.progress import progress_bar
from feedline.core.source import Draw
from feedline.dataset import Dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.scan import scan, schedule_for
from feedline.engine.stages import Stage
from feedline.formats.shards import layout, staging
from feedline.formats.shards.manifest import Manifest, shard_name
from feedline.formats.shards.writer import ShardWriter
from feedline.formats.writers import RecordWriter
from feedline.order.steps import Batch

#: A block is an Arrow record batch. Opening a shard visits each, and writing holds a few in memory.
BLOCK_BYTES = 16 << 20
MAX_BLOCK_ROWS = 1 << 18
SHARD_BYTES = 512 << 20
#: Rows are read in steps smaller than blocks, since the size of a row is only an estimate.
STEP_BYTES = 4 << 20
MAX_STEP_ROWS = 4096


@dataclass
class Conversion:
    dataset: Dataset
    folder: Path
    shards: int | None
    prefix: str
    seed: int
    workers: int | None
    overwrite: bool
    progress: bool | None

    def run(self, format: str) -> list[Path]:
        """Returns the files of records."""
        if not self.overwrite:
            staging.check_free(self.folder)  # before any work is done
        pipeline = Pipeline(self.dataset.recipe)
        self._length = schedule_for(pipeline, self.seed).steps(0)
        self._schema = pipeline.sample_schema()
        if not self._schema:
            raise UsageError("the dataset has no records, so its columns are unknown and there is nothing to convert")
        sizes = [size_in_bytes(chunk.rows) for chunk in pipeline.probe()]
        self._row_bytes = max(sum(sizes) // max(len(sizes), 1), 1)
        self._count = self.shards or -(-(self._length or 1) * self._row_bytes // SHARD_BYTES)
        if format == "feedline":
            names = self._write_shards()
        else:
            names = self._write_records(import_module(f"feedline.formats.{format}.writer").Writer)
        return [self.folder / name for name in names]

    def _write_shards(self) -> list[str]:
        parts = layout.parts_of(self._schema)
        parts.append(layout.checksums_part(parts))
        filling_at_once = self._count if self._length is None else 1
        block_rows = min(max(BLOCK_BYTES // (self._row_bytes * filling_at_once), 1), MAX_BLOCK_ROWS)
        names = [shard_name(self.prefix, number, self._count) for number in range(self._count)]
        with staging.staging(self.folder, names, self.overwrite) as scratch, self._rows(Encode(self._schema)) as rows:
            entries = deal(
                rows, lambda n: ShardWriter(scratch / names[n], parts, block_rows), self._count, self._length
            )
            manifest = Manifest(self._schema, self.dataset.classes, self.dataset.metadata, block_rows, entries)
            staging.publish(self.folder, manifest)
        return names

    def _write_records(self, writer: type[RecordWriter]) -> list[str]:
        names = [writer.file_name(self.prefix, number, self._count) for number in range(self._count)]
        older = writer.files_in(self.folder, self.prefix)
        with staging.staging(self.folder, older, self.overwrite) as scratch, self._rows() as rows:
            paths = [scratch / name for name in names]
            deal(rows, lambda number: writer(paths, number, self._schema), self._count, self._length)
            staging.publish_files(self.folder, older)
        return names

    @contextmanager
    def _rows(self, *stages: Stage) -> Iterator[Iterator[Rows]]:
        recipe = self.dataset.recipe
        step = Batch(min(max(STEP_BYTES // self._row_bytes, 2), MAX_STEP_ROWS))
        stages = (*recipe.stages, Conform(self._schema), *stages)
        steps = scan(
            replace(recipe, stages=stages, order=replace(recipe.order, batch=step)), self.workers, Draw(self.seed)
        )

        def counted() -> Iterator[Rows]:
            for columns in steps:
                yield (rows := list(columns.values()))
                advance(len(rows[0]))

        with closing(steps), progress_bar("Converting", self._length, self.progress) as advance:
            yield counted()
