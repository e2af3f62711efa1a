"""Leaves out the files of failed or overwritten jobs, which Databricks keeps in a table's folder for two days."""

import json
import re
from pathlib import Path

from feedline.core.errors import DataError
from feedline.formats.common.listing import listing

_TRANSACTION = re.compile(r"-tid-([0-9]+)-")


def committed(files: list[Path]) -> list[Path]:
    """A job writes `_started_ID` beside its files first, and last `_committed_ID`, which names those it replaced."""
    jobs = {path: match[1] for path in files if (match := _TRANSACTION.search(path.name))}
    markers = {folder: set(listing(folder)[0]) for folder in {path.parent for path in jobs}}
    stale = {path for folder, names in markers.items() for path in _replaced(folder, names)}
    for path, job in jobs.items():
        if f"_started_{job}" in markers[path.parent] and f"_committed_{job}" not in markers[path.parent]:
            stale.add(path)
    if stale.issuperset(files):
        raise DataError(f"{files[0].parent} holds only the files of jobs that are unfinished, or were overwritten")
    return [path for path in files if path not in stale]


def _replaced(folder: Path, names: set[str]) -> list[Path]:
    replaced = []
    for marker in (folder / name for name in names if name.startswith("_committed_")):
        try:
            replaced += [folder / name for name in json.loads(marker.read_bytes())["removed"]]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DataError(f"{marker} is damaged: {error!r}. To read every file, open a glob") from None
    return replaced
