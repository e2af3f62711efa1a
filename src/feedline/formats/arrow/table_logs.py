"""Finds the current files of a table that keeps a log, since such a table leaves its replaced files in place."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from feedline.core.errors import DataError, UsageError
from feedline.formats.common.listing import listing
from feedline.formats.common.target import Target

DELTA_LOG = "_delta_log"
_COMMIT = re.compile(r"([0-9]{20})\.json")
_CHECKPOINT = re.compile(r"([0-9]{20})\.checkpoint(?:\.[0-9]{10}\.([0-9]{10}))?\.parquet")
#: Those of Delta's features for readers that leave a data file's rows as they are, unless its entry says otherwise.
_HARMLESS = {"columnMapping", "deletionVectors", "timestampNtz", "vacuumProtocolCheck", "variantType"}
_ADVICE = "export its rows with its own library, and open that"


def current_files(target: Target, files: list[Path]) -> list[Path]:
    """The files to read, given those that were found: without any that their tables have replaced."""
    unnamed, current = set(target.unnamed(files)), dict[Path, set[Path] | None]()
    kept: list[Path] = []
    for folder, group in groupby(files, lambda path: path.parent if path in unnamed else None):
        if folder is not None and (root := _table_of(folder)) not in current:
            current[root] = _current_in(root)
        own = None if folder is None else current[root]
        kept += [path for path in group if own is None or path in own]
    for listed in filter(None, current.values()) if target.is_folder else ():
        for path in sorted(path for path in listed.difference(kept) if str(path).startswith(f"{target.path}/")):
            if not path.is_file():
                raise DataError(f"{path} is missing, though its table's log lists it")
            kept.append(path)
    # A log says which files make its table, whatever else lies there.
    return target.of_split(kept) if kept and current.get(target.path) else target.checked(kept)


def _table_of(folder: Path) -> Path:
    return _table_of(folder.parent) if "=" in folder.name else folder


def _current_in(root: Path) -> set[Path] | None:
    """None if the folder has no log."""
    if (root / DELTA_LOG).is_dir():
        try:
            return _replayed(root)
        except (UsageError, DataError):
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DataError(f"{root / DELTA_LOG} is damaged: {error!r}") from None
    metadata = root.with_name("metadata") if root.name == "data" else None
    is_iceberg = metadata and metadata.is_dir() and any(".metadata.json" in name for name in listing(metadata)[0])
    if is_iceberg or (root / ".hoodie").is_dir():
        raise UsageError(
            f"{root} is of {'an Iceberg' if is_iceberg else 'a Hudi'} table, whose files may hold deleted rows: "
            f"{_ADVICE}. If rows were only ever added, open {str(root / '**/*.parquet')!r}"
        )
    return None


def _replayed(root: Path) -> set[Path]:
    entries: dict[str, Any] = {}
    latest: dict[str, Any] = {"protocol": {}, "metaData": {}}
    for actions in _versions(root / DELTA_LOG):
        for action in actions:
            if action.get("remove"):
                entries.pop(unquote(action["remove"]["path"]), None)
        # A version may remove a file and add it again, in either order.
        entries |= {unquote(action["add"]["path"]): action["add"] for action in actions if action.get("add")}
        latest |= {name: action[name] for action in actions for name in latest if action.get(name)}
    features = set(latest["protocol"].get("readerFeatures") or ()) - _HARMLESS
    if dict(latest["metaData"].get("configuration") or {}).get("delta.columnMapping.mode", "none") != "none":
        features.add("column mapping")
    for name, entry in entries.items():
        if entry.get("deletionVector"):
            features.add("deletion vectors")
        if _table_of((root / name).parent) != root or ".." in name.split("/"):
            features.add("files outside its partitions")
    if features:
        raise UsageError(f"{root} is a Delta table with {min(features)}, which Feedline does not read: {_ADVICE}")
    return {root / name for name in entries}


def _versions(log: Path) -> Iterator[list[dict[str, Any]]]:
    """The actions of the last whole checkpoint, and then those of each commit after it."""
    from pyarrow import parquet

    names, first = listing(log)[0], 0
    checkpoints = groupby(filter(None, map(_CHECKPOINT.fullmatch, reversed(names))), lambda match: match.groups("1"))
    for (version, count), matches in checkpoints:
        parts = [log / match[0] for match in matches]
        if len(parts) == int(count):
            actions = []
            for path in parts:
                with path.open("rb") as file:
                    table = parquet.ParquetFile(file, pre_buffer=False)
                    actions += table.read(["add", "metaData", "protocol"], use_threads=False).to_pylist()
            yield actions
            first = int(version) + 1
            break
    commits = [match for match in map(_COMMIT.fullmatch, names) if match and int(match[1]) >= first]
    for expected, commit in enumerate(commits, first):
        if int(commit[1]) != expected:
            raise DataError(f"{log} lacks version {expected}, and has no checkpoint that Feedline reads: {_ADVICE}")
        yield [json.loads(line) for line in (log / commit[0]).read_bytes().splitlines() if line.strip()]
