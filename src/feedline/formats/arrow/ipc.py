"""Arrow IPC files and streams, Feather among them, and the datasets that Hugging Face saves."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from feedline.core.errors import DataError, UsageError, quoted
from feedline.core.source import Source
from feedline.formats.arrow import FILE_MAGIC, STREAM_MAGIC
from feedline.formats.common.partitions import with_deep_partitions
from feedline.formats.common.target import Target
from feedline.formats.shards import is_shard

#: Hugging Face lists a saved dataset's files in the first, and the splits of several in the second.
STATE, SPLIT_LIST = "state.json", "dataset_dict.json"


def _fits(path: Path, head: bytes) -> bool:
    # Hugging Face leaves the results of its own maps beside a dataset.
    if path.name.startswith("cache-") and path.with_name("dataset_info.json").exists():
        return False
    return not is_shard(path) and (
        head.startswith(FILE_MAGIC) or (head.startswith(STREAM_MAGIC) and head[7:8] == b"\0")
    )


def detect(target: Target) -> bool:
    return bool(with_deep_partitions(target).matching(_fits))


def open(target: Target, columns: Sequence[str] | None = None, nulls: Mapping[str, Any] | None = None) -> Source:
    from feedline.formats.arrow.ipc_file import Ipc
    from feedline.formats.arrow.tables import Tables

    _check_one_split(target)
    target = with_deep_partitions(target)
    paths = target.checked(_as_saved(target, target.matching(_fits) or target.files))
    return Tables(Ipc(), target, paths, columns, nulls)


def _check_one_split(target: Target) -> None:
    """A saved dataset lists its splits, whose names may be other than train, validation and test."""
    if target.is_folder and target.split is None:
        splits = _json_in(target.path / SPLIT_LIST).get("splits")
        if isinstance(splits, list) and len(splits) > 1:
            raise UsageError(f"{target} holds the splits {quoted(splits)}: open one, as with split={splits[0]!r}")


def _as_saved(target: Target, files: list[Path]) -> list[Path]:
    """Saving over a dataset leaves its older files in place, so a folder's are those that its state lists."""
    unnamed, paths = set(target.unnamed(files)), list[Path]()
    for folder, group in groupby(files, lambda path: path.parent if path in unnamed else None):
        listed = None if folder is None else _listed_in(folder)
        paths += group if listed is None else listed
    return paths


def _listed_in(folder: Path) -> list[Path] | None:
    if "_data_files" not in (state := _json_in(folder / STATE)):
        return None
    if state.get("_indices_data_files"):
        raise DataError(
            f"{folder} keeps its choice of rows in a file apart: load it with `datasets`, and save it again"
        )
    try:
        names = [entry["filename"] for entry in state["_data_files"]]
    except (TypeError, KeyError):
        raise DataError(f"{folder / STATE} is damaged: its list of files has no names") from None
    for name in names:
        if not isinstance(name, str) or "/" in name or "\0" in name:
            raise DataError(f"{folder / STATE} lists {name!r}, which is not a file in its own folder")
        if not (folder / name).is_file():
            raise DataError(
                f"{folder} lacks {name!r}, which its {STATE} lists: restore it, or open a list of the others"
            )
    return [folder / name for name in names]


def _json_in(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is damaged: {error}") from None
    return content if isinstance(content, dict) else {}
