"""Arrow IPC files and streams, Feather among them, and the datasets that Hugging Face saves."""

from pathlib import Path

from feedline.core.source import Source
from feedline.formats.shards import is_shard
from feedline.formats.target import Target

FILE_MAGIC, STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"


def _fits(path: Path, head: bytes) -> bool:
    # Hugging Face leaves the results of its own maps beside a dataset.
    if path.name.startswith("cache-") and path.with_name("dataset_info.json").exists():
        return False
    return not is_shard(path) and (
        head.startswith(FILE_MAGIC) or (head.startswith(STREAM_MAGIC) and head[7:8] == b"\0")
    )


def detect(target: Target) -> bool:
    return bool(target.matching(_fits))


def open(target: Target) -> Source:
    from feedline.formats.tables import Tables, index_arrow

    paths = target.chosen(_fits)
    return Tables(paths, target.cache.get("arrow", paths, index_arrow))
