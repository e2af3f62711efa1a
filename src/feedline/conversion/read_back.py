"""Checks that a new dataset will open, with its format's own reader, before the dataset is published."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from feedline.conversion.packing import Conform
from feedline.core.errors import DataError, RowError, UsageError
from feedline.core.schema import MAX_AXES, Schema, stored_field
from feedline.core.source import Picks
from feedline.formats import open_source
from feedline.formats.common.writers import writer_of
from feedline.formats.shards.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest
from feedline.formats.shards.staging import Staging
from feedline.plan.chunk import Chunk
from feedline.storage.remote.client import StoreError
from feedline.storage.write.scratch import scratch_folder


def check_manifest(manifest: Manifest) -> None:
    for name, field in manifest.schema.items():
        try:
            stored_field(field.dtype, field.shape, field.nested)
        except ValueError:
            raise UsageError(
                f"column {name!r} is {field}, and the limit is {MAX_AXES} axes, each under 2^31: reshape it"
            ) from None
    try:
        text = manifest.to_json().encode()
        Manifest.from_json(text, MANIFEST)
    except (DataError, TypeError, ValueError) as error:
        raise UsageError(f"the dataset would not open, so it is not written: {error}") from None
    if len(text) > MAX_MANIFEST_BYTES:
        raise UsageError(
            f"the manifest, with the classes and metadata, is over the limit of {MAX_MANIFEST_BYTES:,} bytes"
        )


def try_a_record(format: str, probes: Sequence[Chunk], schema: Schema) -> None:
    """Write one record and read it back, so that columns which the format cannot hold are refused at once."""
    try:
        rows = [Conform(schema).run(chunk.rows, chunk) for chunk in probes[:1]]
    except RowError:  # the conversion will name the record
        return
    kind = writer_of(format)
    with scratch_folder() as scratch:
        writer = kind(scratch, [kind.file_name("trial", 0, 1)], 0, schema)
        for columns in rows:
            writer.add(list(columns.values()))
        writer.finish()
        _read_back(format, [str(writer.path)], scratch, {})


def check_staged(staging: Staging, format: str, names: Sequence[str], options: Mapping[str, Any]) -> None:
    """Open the finished files, since some limits, such as that on a record's size, depend on the values."""
    with staging.output.scratch() as scratch:
        _read_back(format, [f"{staging.output}/{staging.place_of(name)}" for name in names], scratch, options)


def _read_back(format: str, files: list[str], cache: Path, options: Mapping[str, Any]) -> None:
    try:
        source = open_source(files, format, {**options, "cache_dir": cache, "progress": False})[1]
        if source.length:
            source.read(Picks.of([0]), None)
    except StoreError:
        raise
    except (DataError, RowError) as error:
        cause = error.error if isinstance(error, RowError) else error
        raise DataError(f"as {format}, the dataset would not open, so it is not published: {cause}") from None
