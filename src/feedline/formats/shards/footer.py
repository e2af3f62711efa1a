"""Finds an Arrow file's footer and block headers, so that a remote shard can be opened without its values."""

import struct
from typing import Any

import numpy as np

from feedline.core.errors import DataError
from feedline.formats.common.flatbuffers import FlatTable
from feedline.storage.local.files import FileSet

#: The file ends with the footer's length and the magic number.
TRAILER = struct.Struct("<i6s")
#: Usually the whole footer is in this many bytes from the end.
TAIL_BYTES = 8 << 10
#: The number of the footer's field that lists the record batches.
BATCHES_FIELD = 3
BLOCK = np.dtype([("start", "<i8"), ("header_bytes", "<i4"), ("padding", "<i4"), ("body_bytes", "<i8")])


def map_metadata(files: FileSet, number: int) -> tuple[Any, list[range]]:
    """The file's mapping, with at least its footer and the header of each record batch, and where those headers lie."""
    size = int(files.sizes[number])
    try:
        tail = files.mapping(number, np.array([max(size - TAIL_BYTES, 0)]), np.array([size]))
        footer = max(size - TRAILER.size - TRAILER.unpack_from(tail, size - TRAILER.size)[0], 0)
        table = FlatTable(files.mapping(number, np.array([footer]), np.array([size])), footer)
        blocks = table.structs(BATCHES_FIELD, BLOCK.itemsize // 8).reshape(-1).view(BLOCK).copy()
    except (struct.error, ValueError):
        raise DataError("the shard's footer is damaged") from None
    starts, stops = blocks["start"], blocks["start"] + blocks["header_bytes"]
    headers = list(map(range, starts.tolist(), stops.tolist()))
    # A block ends with its checksums, which every read needs, so they come with the next block's header.
    firsts = np.append(np.maximum(starts - TAIL_BYTES, 0), footer)
    return files.mapping(number, firsts, np.append(stops, size)), headers
