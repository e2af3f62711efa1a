"""Feedline's own format: Arrow IPC files with a checksum for every value, and a manifest."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from feedline.core.errors import DataError
from feedline.core.source import Source
from feedline.formats import Target
from feedline.formats.shards.manifest import MANIFEST, SHARD_NAME, STAGING, Manifest


def detect(target: Target) -> bool:
    if not isinstance(target, Path):
        return bool(SHARD_NAME.fullmatch(Path(str(target[0])).name))
    if not target.is_dir():
        return target.name == MANIFEST or bool(SHARD_NAME.fullmatch(target.name))
    if (target / STAGING).is_dir() or Manifest.is_in(target):
        return True
    return any(SHARD_NAME.fullmatch(path.name) for path in target.glob("*.arrow"))


def open(target: Target) -> Source:
    from feedline.formats.shards.reader import Shards  # only now, since it loads Arrow and Numba

    if isinstance(target, Path) and (target.is_dir() or target.name == MANIFEST):
        folder = target if target.is_dir() else target.parent
        return Shards(folder, Manifest.read(folder))
    paths = [Path(path).absolute() for path in ([target] if isinstance(target, Path) else target)]
    return Shards(paths[0].parent, _only(paths))


def _only(paths: Sequence[Path]) -> Manifest:
    folder = paths[0].parent
    manifest = Manifest.read(folder)
    listed = {folder / shard.file: shard for shard in manifest.shards}
    if stranger := next((path for path in paths if path not in listed), None):
        raise DataError(f"{stranger} is not a shard of the dataset in {folder}: open each dataset, and concat them")
    return replace(manifest, shards=[listed[path] for path in paths])
