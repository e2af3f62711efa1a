"""Sizes a conversion, has its shards written, and publishes them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from feedline.combine.unbatch import Unbatched, unbatched_source
from feedline.conversion import MAX_SHARDS, convert, read_back, resume
from feedline.conversion.appending import ConformToStored, check_fits
from feedline.conversion.existing import ExistingFiles
from feedline.conversion.packing import Conform, Pack, schema_to_write
from feedline.conversion.ray_tasks import run_on_ray
from feedline.conversion.reading import Reader
from feedline.conversion.receipts import Receipt, check_delivered, reusable_receipts
from feedline.conversion.widening import CheckWidth, SchemaTooNarrow, storable
from feedline.conversion.writing import WritePlan
from feedline.core.errors import UsageError
from feedline.core.progress import progress_bar
from feedline.core.random import digest, key_of
from feedline.core.schema import BYTES, Field, Schema
from feedline.core.source import Draw, Stream, nested_in
from feedline.dataset import Dataset
from feedline.engine.scan import schedule_for
from feedline.engine.workers.choice import Workers
from feedline.formats.common.writers import writer_of
from feedline.formats.shards import layout
from feedline.formats.shards.manifest import Manifest, shard_name
from feedline.formats.shards.places import OFFSET_BYTES
from feedline.formats.shards.staging import Staging, clear_staging, staged
from feedline.formats.shards.writer import ShardWriter
from feedline.plan.chunk import Chunk
from feedline.plan.optimize import Plan
from feedline.plan.pipeline import Pipeline
from feedline.plan.recipe import Recipe
from feedline.plan.stages.columns import Stage
from feedline.storage.write.leases import Lease
from feedline.storage.write.outputs import Output
from feedline.storage.write.scratch import scratch_folder

#: A block is an Arrow record batch. Opening a shard visits each, and writing holds a few in memory.
BLOCK_BYTES = 16 << 20
MAX_BLOCK_ROWS = 1 << 18
SHARD_BYTES = 512 << 20
#: Rows are read in chunks smaller than blocks, since the size of a row is only an estimate.
CHUNK_BYTES = 4 << 20
MAX_CHUNK_ROWS = 4096
#: A table's rows take so little time that chunks of the size above would spend a fifth of theirs in Python.
MAX_TABLE_CHUNK_ROWS = 16_384
#: After this many, an object column is widened no further, since its keys are probably data.
MAX_RESTARTS = 8


@dataclass(kw_only=True)
class Conversion:
    """One call of `convert`, which describes the fields."""

    dataset: Dataset
    output: Output
    format: str
    shards: int | None
    prefix: str
    seed: int
    workers: Workers
    engine: str
    overwrite: bool
    append: bool
    maps_version: str | None
    progress: bool | None
    storage_options: Mapping[str, Any]
    #: In rows, or in batches if the source is an `unbatch`. None for a stream that does not say.
    _length: int | None = None
    _probes: Sequence[Chunk] = ()
    #: The columns as they have been seen so far. `_schema` is how they are stored.
    _inferred: Schema = field(default_factory=dict)

    def run(self, lease: Lease) -> list[str]:
        """Returns the names of the files of records. The output must be settled."""
        self._lease = lease
        self._may_widen: tuple[str, ...] = ()
        #: The dataset that is being appended to.
        self._stored = ExistingFiles(self.output, self.prefix).manifest_to_extend() if self.append else None
        if self._stored:  # or each append would repeat the draws of the records before it
            self.seed = key_of(self.seed, sum(shard.rows for shard in self._stored.shards)) >> 1
        self._replaced_by([])  # so that a refusal comes before any work is done
        if (self.shards or 1) > 1 and _needs_counting(self.dataset.recipe):
            # To keep their order, the rows are first stored in one shard, which tells how many there are.
            with scratch_folder() as folder:
                count, processes = self.workers.count, self.workers.new_pool is not None
                counted = convert(
                    self.dataset, folder, seed=self.seed, workers=count, processes=processes, progress=self.progress
                )
                return replace(self, dataset=counted).run(lease)
        self._measure()
        if self._stored and (self._length == 0 or not self._probes):
            clear_staging(self.output)
            return []
        restarts = 0
        while True:
            try:
                return self._write_shards() if self.format == "feedline" else self._write_records()
            except SchemaTooNarrow as narrow:
                (wider,) = narrow.args
                forms = {n: f if f.arrow_type is None else f.arrow_type for n, f in wider.items() if self._is_new(n, f)}
                changed = ", ".join(f"{name!r} to {form}" for name, form in forms.items())
                logging.getLogger("feedline").warning("A batch widens %s, so the conversion starts again", changed)
                self._inferred, self._schema = wider, self._to_write(wider)
                if (restarts := restarts + 1) >= MAX_RESTARTS:
                    self._may_widen = ()

    def _is_new(self, name: str, field: Field) -> bool:
        return repr(field) not in (repr(self._inferred[name]), repr(self._schema[name]))

    def _to_write(self, inferred: Schema) -> Schema:
        return schema_to_write(storable(inferred), self.format, Pipeline(self.dataset.recipe), self._probes)

    def _measure(self) -> None:
        """Find the schema, and estimate from a few records how many shards are needed."""
        pipeline = Pipeline(self.dataset.recipe)
        self._schedule = schedule_for(pipeline, self.seed)
        self._inferred, self._probes = pipeline.sample_schema(), pipeline.probe()
        if self._stored:
            check_fits(self._stored, self.dataset, self._inferred, str(self.output))
        elif not self._inferred:
            raise UsageError("the dataset has no records, so its columns are unknown and there is nothing to convert")
        self._schema = self._stored.schema if self._stored else self._to_write(self._inferred)
        # A generator may not give the same records twice, and the types of stored columns are settled.
        origins = [source for source in nested_in(self.dataset.recipe.source) if not source.parts]
        is_settled = self._stored or any(isinstance(source, Stream) for source in origins)
        self._may_widen = () if is_settled else tuple(n for n, f in self._inferred.items() if f.arrow_type is None)
        sizes = [sum(map(_stored_size, chunk.rows.values())) for chunk in self._probes]
        self._row_bytes = max(sum(sizes) // max(len(sizes), 1), 1)
        self._unbatched = unbatched_source(self.dataset.recipe)
        if self._unbatched:
            self._length = self._unbatched.batch_count(Draw(self.seed))
            rows = int((self._length or 0) * self._unbatched.probe.rows_per_batch)
        else:
            self._length = self._schedule.steps(0)
            rows = self._length or 0
        self._count = self.shards or -(-(rows or 1) * self._row_bytes // SHARD_BYTES)

    def _write_shards(self) -> list[str]:
        parts = layout.parts_of(self._schema)
        parts.append(layout.checksums_part(parts))
        filling_at_once = self._count if self._length is None else 1
        block_rows = min(max(BLOCK_BYTES // (self._row_bytes * filling_at_once), 1), MAX_BLOCK_ROWS)
        manifest = self._stored or Manifest(self._schema, self.dataset.classes, self.dataset.metadata, block_rows, [])
        block_rows, first = manifest.block_rows, len(manifest.shards)
        if first and first + self._count > MAX_SHARDS:
            raise UsageError(f"the dataset would have over {MAX_SHARDS:,} shards: convert it to fewer, in a new folder")
        names = [shard_name(self.prefix, first + number, first + self._count) for number in range(self._count)]
        read_back.check_manifest(manifest)
        older = self._replaced_by(names)

        def open_writer(folder: Path, number: int) -> ShardWriter:
            return ShardWriter(folder / names[number], parts, block_rows)

        with staged(self.output, names, older) as staging:
            pack = Pack(self._schema, self._may_widen, is_appending=bool(self._stored))
            receipts = self._write(staging, names, open_writer, [pack], block_rows=block_rows)
            manifest = replace(manifest, shards=[*manifest.shards, *filter(None, (each.entry for each in receipts))])
            read_back.check_manifest(manifest)
            self._check_lease()
            staging.publish_shards(manifest, older)
        return names

    def _write_records(self) -> list[str]:
        writer = writer_of(self.format)
        names, schema = [writer.file_name(self.prefix, n, self._count) for n in range(self._count)], self._schema
        read_back.try_a_record(self.format, self._probes, schema)
        self._check_lease()
        existing = ExistingFiles(self.output, self.prefix)
        older = existing.replaced_by(self.format, names, self.overwrite)
        if self.format == "paddle":
            existing.check_paddle_columns(list(schema))
        with staged(self.output, [], older) as staging:
            receipts = self._write(
                staging, names, lambda folder, n: writer(folder, names, n, schema), only_appends=writer.only_appends
            )
            files = sorted({name for receipt in receipts for name in receipt.files})
            read_back.check_staged(staging, self.format, names, self.storage_options)
            self._check_lease()
            staging.publish_files(files, older, existing.hold_other_records)
        return names

    def _write(
        self,
        staging: Staging,
        names: Sequence[str],
        open_writer: Callable[[Path, int], Any],
        last_stages: Sequence[Stage] = (),
        only_appends: bool = True,
        block_rows: int = 0,
    ) -> list[Receipt]:
        recipe = self.dataset.recipe
        is_unchanged = self.format == "feedline" and not recipe.stages and not self._stored
        most_rows = MAX_CHUNK_ROWS
        if is_unchanged and hasattr(recipe.source, "for_shards"):  # then it can skip making Python's objects
            recipe = replace(recipe, source=recipe.source.for_shards(self._schema))
            most_rows = MAX_CHUNK_ROWS if BYTES in self._schema.values() else MAX_TABLE_CHUNK_ROWS
        # A stream may not give the same items twice, so its conversion cannot start again with a wider schema.
        may_widen = self._unbatched and not self._stored and not isinstance(self._unbatched.recipe.source, Stream)
        checks = [CheckWidth(self._inferred)] if may_widen else []
        conforming = (ConformToStored if self._stored else Conform)(self._schema)
        recipe = replace(recipe, stages=(*recipe.stages, *checks, conforming, *last_stages))
        stages = Plan.of(recipe).stages
        # A lone shard is finished only at the end, and so are those of a stream, which fill side by side.
        may_resume = self._length is not None and self._count > 1 and not self._unbatched
        rerun = resume.stages_to_rerun(stages, self.maps_version) if may_resume else None
        chunk_rows = min(max(CHUNK_BYTES // self._row_bytes, 2), most_rows)
        rank, world = self._schedule.rank, self._schedule.world
        reader = Reader(recipe, self.seed, rank, world, chunk_rows, rerun, counts_batches=bool(self._unbatched))
        settings = digest(
            *(self.format, names[0], self._schema, block_rows, chunk_rows, staging.is_direct, self.maps_version),
            resume.digest_of_stages(stages[rerun:]) if may_resume else None,
        )
        plan = WritePlan(reader, self._length, names, open_writer, only_appends, settings, staging)
        earlier = reusable_receipts(staging, settings)
        label = "Converting batches" if self._unbatched else "Converting"
        with progress_bar(label, self._length, self.progress) as advance:
            if self.engine == "ray":
                receipts = run_on_ray(plan, earlier, self.workers.count, advance)
            else:
                receipts = plan.run(range(self._count), earlier, self.workers, advance)
        check_delivered(staging, receipts)
        return sorted(receipts, key=lambda receipt: receipt.number)

    def _replaced_by(self, names: Sequence[str]) -> list[str]:
        self._check_lease()
        existing = ExistingFiles(self.output, self.prefix)
        if self._stored:
            existing.check_free(names)
            return []
        return existing.replaced_by(self.format, names, self.overwrite)

    def _check_lease(self) -> None:
        if not self._lease.is_held():
            raise UsageError(f"another conversion has taken over {self.output}: pass exist_ok=True on every rank")


def _needs_counting(recipe: Recipe) -> bool:
    """Whether it holds the rows of an `unbatch`, and these cannot be cut into shards by their batches."""
    if (unbatched := unbatched_source(recipe)) is not None:
        return unbatched.batch_count(Draw()) is None
    return isinstance(recipe.source, Stream) and any(isinstance(part, Unbatched) for part in nested_in(recipe.source))


def _stored_size(value: Any) -> int:
    """Roughly the bytes that a value takes in a shard. Not its size in memory, which would vary from run to run."""
    if isinstance(value, dict):
        return sum(map(_stored_size, value.values()))
    if isinstance(value, list | tuple):
        return OFFSET_BYTES + sum(map(_stored_size, value))
    if isinstance(value, str | bytes):
        return OFFSET_BYTES + len(value)
    return int(value.nbytes if hasattr(value, "nbytes") else np.asarray(value).nbytes)
