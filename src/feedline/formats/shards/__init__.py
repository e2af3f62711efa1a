"""Feedline's own format: Arrow IPC files with a checksum for every value, and a manifest."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from feedline.core.errors import DataError, UsageError
from feedline.core.source import Source
from feedline.formats.common.listing import listing
from feedline.formats.common.target import HEAD_BYTES, Target, may_hold_records
from feedline.formats.shards.manifest import FORMAT, HIDDEN, MANIFEST, SHARD_NAME, Manifest
from feedline.storage.remote.path import RemotePath

_NAMES_OUR_FORMAT = re.compile(rf'"format":\s*"{FORMAT}"'.encode())
#: How JSON Lines and JSON arrays start. NeMo's lists of sounds are usually called as our manifest is.
_HAS_RECORDS = re.compile(rb'\s*(\[|\{ *")')


def detect(target: Target) -> bool:
    if target.is_folder and Manifest.is_in(target.path):
        return True
    if target.path.name == MANIFEST:  # even a damaged one, so that `open` can say what is wrong with it
        head = target.head(target.path)
        return bool(_NAMES_OUR_FORMAT.search(head)) or not _HAS_RECORDS.match(head)
    return bool(target.matching(lambda path, _: is_shard(path)))


def is_shard(path: Path) -> bool:
    """Hugging Face names its Arrow files as we do, so the name alone does not tell."""
    if not SHARD_NAME.fullmatch(path.name):
        return False
    if Manifest.is_in(path.parent):
        return True
    with path.open("rb") as file:
        return HIDDEN.encode() in file.read(HEAD_BYTES)


def is_plainly_ours(target: Target) -> bool:
    """Whether the folder holds our dataset and nothing else. Detection then opens no shard, and lists no bucket."""
    if not (target.is_folder and Manifest.is_in(target.path)):
        return False
    return isinstance(target.path, RemotePath) or not any(
        not SHARD_NAME.fullmatch(name) and may_hold_records(name) for names in listing(target.path) for name in names
    )


def open(target: Target, *, columns: Sequence[str] | None = None, nulls: Mapping[str, Any] | None = None) -> Source:
    from feedline.formats.shards.reader import Shards  # imported here, since it loads Arrow and Numba

    if target.is_deep and (inner := next((path.parent for path in target.files if is_shard(path)), None)):
        raise UsageError(f"{target} has converted data only in subfolders: open one, as in fl.open({str(inner)!r})")
    target.check_no_split()
    if target.is_folder or target.path.name == MANIFEST:
        folder = target.path if target.is_folder else target.path.parent
        return Shards(folder, Manifest.read(folder), columns, nulls)
    paths = [path for path in target.files if path.name != MANIFEST]
    return Shards(paths[0].parent, _manifest_of(paths), columns, nulls)


def _manifest_of(paths: Sequence[Path]) -> Manifest:
    """Their folder's manifest, cut down to these shards."""
    folder = paths[0].parent
    manifest = Manifest.read(folder)
    listed = {folder / shard.file: shard for shard in manifest.shards}
    if unlisted := next((path for path in paths if path not in listed), None):
        raise DataError(f"{unlisted} is not a shard of the dataset in {folder}: open each dataset, and concat them")
    return replace(manifest, shards=[listed[path] for path in paths])
