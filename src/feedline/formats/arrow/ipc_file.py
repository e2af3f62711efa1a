"""Finds the record batches of an Arrow IPC file or stream, and decodes them.

pyarrow tells how many rows and nulls a batch has only by reading all of it, so the batches' headers are parsed here.
They are FlatBuffers, laid out in Arrow's `Message.fbs` and `File.fbs`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.core.from_arrow import FieldPath
from feedline.core.ragged import Array
from feedline.formats.arrow import FILE_MAGIC, STREAM_MAGIC
from feedline.formats.arrow.byte_ranges import open_file, read_range
from feedline.formats.arrow.footers import ColumnFacts, Nulls, TableFormat, footer_index
from feedline.formats.common.flatbuffers import FlatTable
from feedline.storage.cache.indexes import Index

#: The kinds of message.
DICTIONARY, BATCH = 2, 3
#: Most headers are shorter, and so take one read.
HEADER_BYTES = 4096


class _Message(NamedTuple):
    start: int
    stop: int
    kind: int
    header: FlatTable

    @property
    def batch(self) -> FlatTable:
        return self.header.table(1) if self.kind == DICTIONARY else self.header

    @property
    def null_counts(self) -> Array:
        """One for each field at each depth, depth first."""
        return self.batch.structs(1, 2)[:, 1]

    @property
    def is_compressed(self) -> bool:
        return self.batch.has(3)


class Ipc(TableFormat):
    name = "arrow"

    def read_footer(self, path: Path) -> Index:
        with open_file(path) as file:
            is_stream = read_range(file, 0, len(FILE_MAGIC)) != FILE_MAGIC
            file.seek(0)
            schema = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file).schema
            starts = [] if is_stream else _message_starts(file)
        with open_file(path, [(start, start + HEADER_BYTES) for start in starts]) as file:
            messages = list(_stream(file) if is_stream else filter(None, (_message(file, at) for at in starts)))
        batches = [message for message in messages if message.kind == BATCH]
        dictionaries = [message for message in messages if message.kind == DICTIONARY]
        null_counts = np.zeros(sum(_node_count(field.type) for field in schema), np.int64)
        for batch in batches:
            null_counts |= batch.null_counts.reshape(null_counts.shape)
        nulls = dict(_nulls(schema, null_counts.tolist(), any(message.null_counts.any() for message in dictionaries)))
        sizes = [batch.stop - batch.start for batch in batches]
        # A stream's batch can be decoded only after the schema, and the dictionaries that came before it.
        preludes = [messages[0], *dictionaries] if is_stream else []
        is_big_endian = is_stream and messages[0].header.number(0, "h")
        is_mappable = not is_big_endian and not (is_stream and dictionaries)
        return footer_index(
            schema,
            [batch.header.number(0, "q") for batch in batches],
            sizes,
            {column: ColumnFacts(found, sum(sizes) // len(nulls)) for column, found in nulls.items()},
            is_mappable and not any(message.is_compressed for message in (*batches, *dictionaries)),
            batches=np.array([batch[:2] for batch in batches], np.int64).reshape(-1, 2),
            preludes=np.array([message[:2] for message in preludes], np.int64).reshape(-1, 2),
        )

    def decode(self, path: Path, footer: Index, group: int, columns: Sequence[FieldPath], mapped: Any = None) -> Any:
        schema = pa.ipc.read_schema(pa.py_buffer(footer.arrays["schema"]))
        fields = sorted({number for column in columns for number in schema.get_all_field_indices(column[0])})
        options = pa.ipc.IpcReadOptions(included_fields=fields or [0], use_threads=False)
        (start, stop), preludes = footer.arrays["batches"][group].tolist(), footer.arrays["preludes"]
        if not len(preludes):
            with open_file(path) if mapped is None else pa.BufferReader(mapped) as file:
                return pa.ipc.open_file(file, options=options).get_batch(group)
        if mapped is not None:
            return pa.ipc.read_record_batch(mapped[start:stop], schema)
        ranges = [*preludes[preludes[:, 0] < start].tolist(), (start, stop)]
        with open_file(path, ranges) as file:
            stream = b"".join(read_range(file, start, stop - start) for start, stop in ranges)
        return pa.ipc.open_stream(stream, options=options).read_next_batch()


def _message_starts(file: Any) -> list[int]:
    """Of the dictionaries and batches that a file's footer lists."""
    end = file.size() - len(FILE_MAGIC) - 4
    size = int.from_bytes(read_range(file, end, 4), "little")
    footer = FlatTable(read_range(file, end - size, size))
    return [start for field in (2, 3) for start in footer.structs(field, 3)[:, 0].tolist()]


def _stream(file: Any) -> Iterator[_Message]:
    at = 0
    while at < file.size() and (message := _message(file, at)):
        yield message
        at = message.stop


def _message(file: Any, start: int) -> _Message | None:
    """None at the mark that ends a stream."""
    head = read_range(file, start, HEADER_BYTES)
    prefix = 8 if head.startswith(STREAM_MAGIC) else 4
    size = int.from_bytes(head[prefix - 4 : prefix], "little")
    if len(head) >= prefix and not size:
        return None
    message = FlatTable(head[prefix:][:size] if prefix + size <= len(head) else read_range(file, start + prefix, size))
    body = message.number(3, "q")
    if body < 0 or (stop := start + prefix + size + body) > file.size():
        raise ValueError("a message runs past the end")
    return _Message(start, stop, message.number(1, "B"), message.table(2))


def _node_count(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return 1 + sum(_node_count(kind.field(number).type) for number in range(kind.num_fields))


def _nulls(
    fields: Any, counts: list[int], in_dictionaries: bool, path: FieldPath = (), in_parent: bool = False
) -> Iterator[tuple[FieldPath, Nulls]]:
    at = 0
    for field in fields:
        own, *inner = counts[at : (at := at + _node_count(field.type))]
        if isinstance(field.type, pa.StructType):
            yield from _nulls(field.type, inner, in_dictionaries, (*path, field.name), in_parent or bool(own))
        elif own or in_parent:
            yield (*path, field.name), Nulls.SOME
        else:  # no row may use the items, or the dictionary's entries, that are null
            is_unknown = any(inner) or (in_dictionaries and "dictionary" in str(field.type))
            yield (*path, field.name), Nulls.UNKNOWN if is_unknown else Nulls.NONE
