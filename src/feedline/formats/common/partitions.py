"""Hive's partitions: folders named `key=value`, each of which gives a column to the files under it."""

import glob
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from feedline.formats.common.listing import MAX_DEPTH, listing
from feedline.formats.common.target import MAX_KEYS, Target, may_hold_records, natural_order

#: How Hive, Spark and pyarrow write a null.
NULL = "__HIVE_DEFAULT_PARTITION__"
#: Not "007", which as a number would lose its zeros.
_INTEGER = re.compile("0|-?[1-9][0-9]{0,18}")


def with_deep_partitions(target: Target) -> Target:
    """A folder is searched only a few levels deep, and a dataset may have more keys than that."""
    if not (target.is_folder and target.is_deep) or not (deeper := _files_below(target.path, 0)):
        return target
    whole = target.without(())
    whole.files = [*whole.files, *deeper]
    return whole


def _files_below(folder: Path, depth: int) -> list[Path]:
    files, folders = listing(folder)
    names = sorted(filter(may_hold_records, files), key=natural_order) if depth > MAX_DEPTH else []
    own = [folder / name for name in names]
    keyed = [name for name in folders if "=" in name and depth < MAX_KEYS]
    return own + [path for name in keyed for path in _files_below(folder / name, depth + 1)]


def folders_below(target: Target, paths: Sequence[Path]) -> list[list[str]]:
    """The folders that lead to each file from what the user opened: a folder, a glob's start, or a list's root."""
    folders = [str(path).split("/")[:-1] for path in paths]
    if target.is_folder:
        depth = len(str(target.path).rstrip("/").split("/"))
    elif target.entries and glob.has_magic(str(target.path)):
        depth = len(list(takewhile(lambda part: not glob.has_magic(part), str(target.path).split("/"))))
    else:
        depth = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))
    return [own[depth:] for own in folders]


def partition_columns(target: Target, paths: Sequence[Path]) -> dict[str, Any]:
    """An Arrow array for each key, with its value for each file."""
    pairs = [dict(name.split("=", 1) for name in own if name.find("=") > 0) for own in folders_below(target, paths)]
    return {
        unquote(key): _typed([None if own.get(key, NULL) == NULL else unquote(own[key]) for own in pairs])
        for key in dict.fromkeys(key for own in pairs for key in own)
    }


def _typed(texts: Sequence[str | None]) -> Any:
    """Integers are int32 where they fit, as pyarrow reads them."""
    import pyarrow as pa

    array, present = pa.array(texts), [text for text in texts if text is not None]
    if present and all(text.lower() in ("true", "false") for text in present):
        return array.cast(pa.bool_())
    if present and all(map(_INTEGER.fullmatch, present)) and (most := max(abs(int(t)) for t in present)) < 1 << 63:
        return array.cast(pa.int32() if most < 1 << 31 else pa.int64())
    return array
