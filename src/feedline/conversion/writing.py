"""Deals a dataset's rows to shards. The bytes written do not depend on the number of workers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from feedline.conversion.encoding import Encode
from feedline.core.columns import size_in_bytes, take
from feedline.core.errors import DataError, UsageError
from feedline.core.source import Draw
from feedline.dataset import Dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.scan import scan, schedule_for
from feedline.formats.shards import layout, staging
from feedline.formats.shards.manifest import Manifest, ShardEntry, shard_name
from feedline.formats.shards.writer import ShardWriter
from feedline.order.steps import Batch

#: A block is an Arrow record batch. Opening a shard visits each, and writing holds a few in memory.
BLOCK_BYTES = 16 << 20
MAX_BLOCK_ROWS = 1 << 18
SHARD_BYTES = 512 << 20
#: Rows are read in steps smaller than blocks, since the size of a row is only an estimate.
STEP_BYTES = 4 << 20
MAX_STEP_ROWS = 4096

Rows = list[Any]  # the values of each part
OpenWriter = Callable[[str], ShardWriter]


@dataclass(frozen=True)
class Settings:
    shards: int | None
    prefix: str
    seed: int
    workers: int | None
    overwrite: bool
    progress: bool | None


def write_shards(dataset: Dataset, folder: Path, settings: Settings) -> None:
    if not settings.overwrite:
        staging.check_free(folder)  # before any work is done
    recipe, pipeline = dataset.recipe, Pipeline(dataset.recipe)
    length, schema = schedule_for(pipeline, settings.seed).steps(0), pipeline.sample_schema()
    if not schema:
        raise UsageError("the dataset has no records, so its columns are unknown and there is nothing to convert")
    parts = layout.parts_of(schema)
    parts.append(layout.checksums_part(parts))

    sizes = [size_in_bytes(chunk.rows) for chunk in pipeline.probe()]
    row_bytes = max(sum(sizes) // max(len(sizes), 1), 1)
    count = settings.shards or -(-(length or 1) * row_bytes // SHARD_BYTES)
    filling_at_once = count if length is None else 1
    block_rows = min(max(BLOCK_BYTES // (row_bytes * filling_at_once), 1), MAX_BLOCK_ROWS)
    step = Batch(min(max(STEP_BYTES // row_bytes, 2), MAX_STEP_ROWS))
    encoded = replace(recipe, stages=(*recipe.stages, Encode(schema)), order=replace(recipe.order, batch=step))
    names = [shard_name(settings.prefix, number, count) for number in range(count)]

    with (
        staging.staging(folder, names, settings.overwrite) as scratch,
        closing(scan(encoded, settings.workers, Draw(settings.seed))) as steps,
        _progress_bar(length, settings.progress) as advance,
    ):

        def rows() -> Iterator[Rows]:
            for columns in steps:
                yield list(columns.values())
                advance(len(columns["0"]))

        def open_writer(name: str) -> ShardWriter:
            return ShardWriter(scratch / name, parts, block_rows)

        if length is None:
            entries = _deal_in_turn(rows(), [open_writer(name) for name in names])
        else:
            entries = _deal_in_runs(rows(), names, open_writer, length)
        staging.publish(folder, Manifest(schema, dataset.classes, block_rows, entries))


def _deal_in_runs(steps: Iterator[Rows], names: list[str], open_writer: OpenWriter, length: int) -> list[ShardEntry]:
    entries, rows = [], list[Any]([[]])
    bounds = [number * length // len(names) for number in range(len(names) + 1)]
    for name, (start, stop) in zip(names, pairwise(bounds), strict=True):
        writer = open_writer(name)
        while room := stop - start - writer.rows:
            rows = rows if len(rows[0]) else next(steps)
            writer.add([part[:room] for part in rows])
            rows = [part[room:] for part in rows]
        entries.append(writer.finish())
    if len(rows[0]) or next(steps, None):  # which also lets a generator raise after its last item
        raise DataError(f"the dataset has more than the {length} records that it reported")
    return entries


def _deal_in_turn(steps: Iterable[Rows], writers: list[ShardWriter]) -> list[ShardEntry]:
    dealt = 0
    for rows in steps:
        count = len(rows[0])
        for first in range(min(count, len(writers))):
            own = np.arange(first, count, len(writers))
            writers[(dealt + first) % len(writers)].add([take(part, own) for part in rows])
        dealt += count
    return [writer.finish() for writer in writers]


@contextmanager
def _progress_bar(total: int | None, wanted: bool | None) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    shown = console.is_terminal or console.is_jupyter if wanted is None else wanted
    columns = (
        "Converting",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    if not shown:
        yield lambda _: None
        return
    with Progress(*columns, console=console) as bar:
        yield partial(bar.advance, bar.add_task("", total=total))
