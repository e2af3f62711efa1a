"""Reads parts of sounds, each as a file of its own."""

import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from feedline.core.columns import Blobs
from feedline.core.errors import DataError
from feedline.core.ragged import Array
from feedline.formats.common.listing import VirtualPath
from feedline.formats.files.loose_files import each_file, read_file
from feedline.storage.local.versions import check_older

#: A longer local file is mapped, so that only the segment's part of it is read.
MAPPED_FROM_BYTES = 1 << 20


def read_segments(folder: Path, paths: Iterable[Path], segments: Array, opened: int) -> Blobs:
    """`segments` has an offset and a duration for each of `paths`, in seconds. NaN is one that was not given."""
    from feedline.media.segments import cut
    from feedline.storage.local.files import TRUNCATED
    from feedline.storage.local.mmap_guard import Mapping, guard

    def read(row: tuple[Path, list[float]]) -> bytes:
        path, mapping = row[0], None
        offset, duration = (None if math.isnan(seconds) else seconds for seconds in row[1])
        if isinstance(path, VirtualPath):
            return bytes(cut(read_file(path), offset, duration))
        with suppress(OSError):  # reading the file then says what is wrong
            mapping = Mapping(path) if path.stat().st_size > MAPPED_FROM_BYTES else None
        content = bytes(
            cut(read_file(path) if mapping is None else memoryview(mapping.buffer).cast("B"), offset, duration)
        )
        if mapping is not None and mapping.is_truncated:
            raise DataError(TRUNCATED)
        check_older(path, opened)
        return content

    guard()
    return Blobs.from_rows(each_file(folder, read, zip(paths, segments.tolist(), strict=True)))
