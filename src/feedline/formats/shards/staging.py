"""Replaces a folder's dataset so that, whenever the writer dies, the old one or the new one is there whole.

Shards are written to a staging folder. One atomic write of the manifest then switches to them where they
lie, and only after that do they move to their places.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from feedline.core.errors import DataError, UsageError
from feedline.formats.shards.manifest import MANIFEST, STAGING, Manifest
from feedline.storage.publish import replace_text, sole_writer, sync


@contextmanager
def staging(folder: Path, names: Sequence[str], overwrite: bool) -> Iterator[Path]:
    """The empty folder to write the shards `names` to. Call `publish` before leaving."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with sole_writer(folder):
        if not overwrite:
            check_free(folder, names)
        _tidy(folder)  # after a writer that was killed
        (folder / STAGING).mkdir()
        try:
            yield folder / STAGING
        finally:
            _tidy(folder)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def check_free(folder: Path, names: Sequence[str] = ()) -> None:
    if taken := next((name for name in (MANIFEST, *names) if (folder / name).exists()), None):
        raise UsageError(f"{folder} already holds {taken}: choose another folder, or pass overwrite=True (--overwrite)")


def publish(folder: Path, manifest: Manifest) -> None:
    old, new = _current(folder), {shard.file for shard in manifest.shards}
    stale = [shard.file for shard in old.shards if shard.file not in new] if old else []
    sync(folder / STAGING)
    replace_text(folder / MANIFEST, replace(manifest, replacing=stale).to_json(), folder / STAGING)


def publish_files(folder: Path, older: Sequence[str]) -> None:
    """For formats with no manifest to switch. While the staging folder is there, `open` refuses the folder."""
    if old := _current(folder):
        older = [*older, MANIFEST, *(shard.file for shard in old.shards)]
    for name in older:
        (folder / name).unlink(missing_ok=True)
    for path in list((folder / STAGING).iterdir()):
        path.replace(folder / path.name)
    sync(folder)


def _tidy(folder: Path) -> None:
    """Move published shards to their places, and delete any that were never published."""
    manifest = _current(folder)
    if manifest is not None and manifest.replacing is not None:
        (folder / STAGING).mkdir(exist_ok=True)
        for shard in manifest.shards:
            manifest.path_of(folder, shard).replace(folder / shard.file)
        for name in manifest.replacing:
            (folder / name).unlink(missing_ok=True)
        sync(folder)
        replace_text(folder / MANIFEST, replace(manifest, replacing=None).to_json(), folder / STAGING)
    with suppress(FileNotFoundError):
        shutil.rmtree(folder / STAGING)


def _current(folder: Path) -> Manifest | None:
    try:
        return Manifest.read(folder)
    except DataError:
        return None
