"""Finds files by their names, including the kinds that `Target.files` leaves out as sidecars (.json, .csv, .idx)."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from feedline.formats.common.listing import MAX_DEPTH, listing
from feedline.formats.common.target import MAX_KEYS, Target, as_path, natural_order
from feedline.storage.remote.path import RemotePath


def narrowed(target: Target, accepts: Callable[[str], bool]) -> Target:
    """The same target, whose `files` are those with a name that `accepts` is true of. It is given lower case."""

    def inside(folder: Path, depth: int | None) -> Iterator[Path]:
        files, folders = listing(folder)
        yield from (folder / name for name in sorted(files, key=natural_order) if accepts(name.lower()))
        for name in sorted(folders, key=natural_order):
            if depth is not None and depth < (MAX_KEYS if "=" in name else MAX_DEPTH):
                yield from inside(folder / name, depth + 1)

    found: list[Path] = []
    if target.is_folder:
        found += inside(target.path, 0 if target.is_deep else None)
    for entry in () if target.is_folder else target.entries or [target.path]:
        if isinstance(entry, str | os.PathLike | RemotePath):
            path = as_path(entry)
            # Asking a store whether each of a long list of images is a folder would take a request for each.
            if not (accepts(path.name.lower()) and path.suffix) and _may_be_folder(path) and path.is_dir():
                found += inside(path, None)
            elif accepts(path.name.lower()):
                found.append(path)
    result = replace(target)
    result.files = found
    return result


def _may_be_folder(path: Path) -> bool:
    return not (isinstance(path, RemotePath) and path.suffix)
