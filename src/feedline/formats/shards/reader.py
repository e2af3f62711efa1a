"""Reads any rows of any shards, and verifies each value against its checksum."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.core.columns import Columns
from feedline.core.errors import DataError, RowError
from feedline.core.lazy import lazy
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.random import digest
from feedline.core.schema import Schema
from feedline.core.source import Picks, Source
from feedline.formats.shards import layout
from feedline.formats.shards.manifest import Manifest
from feedline.storage.checksum import checksums
from feedline.storage.files import FileSet

# Where a part of a block lies in its file.
VALUES, VALUES_SIZE, OFFSETS = range(3)
OFFSET_BYTES = 8


class _Places(NamedTuple):
    shards: Array
    blocks: Array  # numbered through the whole dataset
    rows: Array  # within the block


class Shards(Source):
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._manifest, self.classes = folder, manifest, manifest.classes
        shards = manifest.shards
        self._files = FileSet([manifest.path_of(folder, shard) for shard in shards], [s.bytes for s in shards])
        rows = np.array([shard.rows for shard in shards], np.int64)
        self._bounds, self._first_blocks = offsets_of(rows), offsets_of(-(-rows // manifest.block_rows))
        self._parts = layout.parts_of(manifest.schema)
        self._parts.append(layout.checksums_part(self._parts))
        self._buffers = np.zeros((len(self._parts), 3, self._first_blocks[-1]), np.int64)
        self._opened: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, (self._folder, self._manifest)

    @property
    def length(self) -> int:
        return int(self._bounds[-1])

    @property
    def schema(self) -> Schema:
        return self._manifest.schema

    @property
    def file_bounds(self) -> Array:
        return self._bounds

    def fingerprint(self) -> str:
        return digest(*(shard.digest for shard in self._manifest.shards))

    def describe(self, pick: Picks) -> str:
        index = int(pick.indices[0])
        shard = int(self._bounds.searchsorted(index, "right")) - 1
        return f"{self._files.paths[shard]}, row {index - self._bounds[shard]} (record {index})"

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        places = self._locate(picks.indices)
        expected = self._read_part(len(self._parts) - 1, places)
        result: Columns = {}
        for name in self.schema if columns is None else columns:
            values = []
            for number, part in enumerate(self._parts):
                if part.column == name:
                    values.append(self._read_part(number, places))
                    _refuse(
                        checksums(values[-1]) != expected[:, number],
                        f"{part.name!r} does not match its checksum",
                    )
            result[name] = layout.join(values, self.schema[name])
        return result

    def _locate(self, indices: Array) -> _Places:
        shards = self._bounds.searchsorted(indices, "right") - 1
        for shard in np.flatnonzero(np.bincount(shards)).tolist():
            try:
                self._files.check(shard)
                if shard not in self._opened:
                    self._open(shard)
            except (DataError, OSError, ValueError, pa.ArrowException) as error:
                cause = error if isinstance(error, DataError) else DataError(f"the shard cannot be read: {error}")
                raise RowError(int((shards == shard).argmax()), cause) from None
        rows = indices - self._bounds[shards]
        blocks = rows // self._manifest.block_rows
        return _Places(shards, self._first_blocks[shards] + blocks, rows - blocks * self._manifest.block_rows)

    def _read_part(self, number: int, places: _Places) -> Any:
        part, buffers = self._parts[number], self._buffers[number]
        width, count = part.item.itemsize * math.prod(part.item_shape), len(places.rows)
        if not part.varies:
            starts = buffers[VALUES][places.blocks] + places.rows * width
            data = self._files.gather(places.shards, starts, np.full(count, width))
            return data.view(part.item).reshape(count, *part.item_shape)
        starts = buffers[OFFSETS][places.blocks] + places.rows * OFFSET_BYTES
        pairs = self._files.gather(places.shards, starts, np.full(count, 2 * OFFSET_BYTES)).view(np.int64)
        firsts, stops = pairs[::2], pairs[1::2]
        items = buffers[VALUES_SIZE][places.blocks] // max(width, 1)
        _refuse(
            (firsts < 0) | (stops < firsts) | ((stops > items) & (width > 0)),
            f"{part.name!r} has bad offsets",
        )
        lengths = stops - firsts
        data = self._files.gather(places.shards, buffers[VALUES][places.blocks] + firsts * width, lengths * width)
        offsets = offsets_of(lengths)
        return Ragged(data.view(part.item).reshape(offsets[-1], *part.item_shape), offsets)

    def _open(self, shard: int) -> None:
        """Find where each block's buffers lie, and make sure that they lie within the file."""
        entry, block_rows = self._manifest.shards[shard], self._manifest.block_rows
        file = self._files.mapping(shard)
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
        first, stop = self._first_blocks[shard : shard + 2].tolist()
        if reader.schema != self._arrow_schema or reader.num_record_batches != stop - first:
            raise DataError("the shard's columns or blocks are not those that the manifest lists")
        for block in range(stop - first):
            batch, metadata = reader.get_batch_with_custom_metadata(block)
            batch.validate()
            if batch.num_rows != min(block_rows, entry.rows - block * block_rows):
                raise DataError("the shard's row count is not the one that the manifest lists")
            for number, part in enumerate(self._parts):
                buffers = layout.arrow_array(batch, part).buffers()
                needed = 0 if part.varies else batch.num_rows * part.item.itemsize * math.prod(part.item_shape)
                place = self._buffers[number, :, first + block]
                place[VALUES], place[VALUES_SIZE] = _place_of(buffers[-1], needed, file)
                if part.varies:
                    place[OFFSETS], _ = _place_of(buffers[1], (batch.num_rows + 1) * OFFSET_BYTES, file)
        if (metadata or {}).get(layout.DIGEST) != entry.digest.encode():
            raise DataError("the shard is not the one that the manifest lists")
        self._opened.add(shard)

    @lazy
    def _arrow_schema(self) -> Any:
        return layout.arrow_schema(self._parts)


def _place_of(buffer: Any, needed: int, file: Any) -> tuple[int, int]:
    start, size = (buffer.address - file.address, buffer.size) if buffer is not None and buffer.size else (0, 0)
    if size < needed or not 0 <= start <= file.size - size:
        raise DataError("the shard's layout is damaged")
    return start, size


def _refuse(bad: Array, problem: str) -> None:
    if bad.any():
        raise RowError(int(bad.argmax()), DataError(f"the shard is damaged: {problem}"))
