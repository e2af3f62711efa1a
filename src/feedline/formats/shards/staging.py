"""Publishes a dataset so that a crash at any moment leaves the old one or the whole new one.

1. The new files are written to a staging folder inside the output.
2. One atomic write switches readers to them, while they are still there. For shards on a disk that write is the
   manifest. Otherwise it is a marker file, which sends readers to the staging folder.
3. `settle` moves them to their final places. If it is killed, the next conversion finishes it.

In an object store, moving means copying. So shards whose names are free are uploaded straight to their final places,
and the manifest is written last. An append is the same, with a manifest that also lists the shards that were there.

The claim is a file that names the conversion in progress, and the files that it may have left outside staging.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from feedline.core.errors import DataError, FeedlineError, UsageError
from feedline.core.random import digest
from feedline.formats.common.listing import listing
from feedline.formats.common.target import Target
from feedline.formats.common.writers import WRITTEN_NAME
from feedline.formats.shards.manifest import MANIFEST, STAGING, Manifest
from feedline.storage.remote.client import MissingError
from feedline.storage.remote.path import RemotePath
from feedline.storage.write.outputs import LocalFolder, Output

DRAFTS, RECEIPTS, CLAIM, LEASES = (f"{STAGING}/.{name}" for name in ("drafts", "receipts", "claim", "leases"))
#: The markers. With the first, the staged files are the folder's only dataset. With the second, it has others too.
READY, READY_BESIDE_OTHERS = (f"{STAGING}/.{name}" for name in ("ready", "ready-beside-others"))


def published_in(folder: Path) -> Path:
    """Where a folder's dataset lies: in the folder, unless its files are still on their way there."""
    if not (folder / STAGING).is_dir():
        return folder
    if (folder / READY).exists():
        return folder / STAGING
    if (folder / READY_BESIDE_OTHERS).exists():
        raise _half_placed(folder)
    if listing(folder) == ([], []):
        raise DataError(f"a conversion to {folder} is still running, or did not finish")
    return folder


def check_placed(target: Target) -> None:
    """Refuse a glob or a list of files while their conversion is moving them into place, since it would miss some."""
    is_list = target.path == Path(os.devnull)
    by_folder: dict[Path, list[str]] = {}
    for path in target.files:
        if WRITTEN_NAME.fullmatch(path.name) and not (is_list and isinstance(path, RemotePath)):
            by_folder.setdefault(path.parent, []).append(path.name)
    for folder, names in by_folder.items():
        for marker in (READY, READY_BESIDE_OTHERS) if (folder / STAGING).is_dir() else ():
            with suppress(FileNotFoundError, MissingError):
                note = _parsed_note((folder / marker).read_bytes())
                if not is_list or {*note.get("files", names), *note.get("stale", ())}.intersection(names):
                    raise _half_placed(folder)


def _half_placed(folder: Path) -> DataError:
    return DataError(f"a conversion is putting its files into {folder}, or was killed as it did: run it again")


@dataclass(frozen=True)
class Staging:
    """Where one conversion puts its files, and how it publishes them. Every process that writes shards gets a copy."""

    output: Output
    token: str
    #: The files go straight to their final places, and not to the staging folder.
    is_direct: bool

    @property
    def within(self) -> str:
        return "" if self.is_direct else STAGING

    def place_of(self, name: str) -> str:
        return name if self.is_direct else f"{STAGING}/{name}"

    def check_claim(self) -> None:
        """Raise if another conversion has started since. Where there are no locks, the latest one wins."""
        if read_note(self.output, CLAIM).get("token") != self.token:
            raise UsageError(
                f"another conversion has taken over {self.output}, or this machine cannot see it: "
                "pass exist_ok=True on every rank, and with Ray convert to a URL or to a folder that all nodes share"
            )

    def keep_only(self, names: Collection[str]) -> None:
        """Delete what earlier conversions wrote and never published, except these files."""
        unused = _unpublished(self.output) - (set(names) if self.is_direct else set())
        staged = {f"{STAGING}/{name}" for name in self.output.sizes(STAGING) if self.is_direct or name not in names}
        self.output.delete(unused | staged - {CLAIM})

    def publish_shards(self, manifest: Manifest, older: Sequence[str]) -> None:
        """Switch to the dataset of `manifest`, and delete the `older` files that it replaces."""
        names = [shard.file for shard in manifest.shards]
        self.check_claim()
        if self.is_direct:
            self.output.write(MANIFEST, manifest.to_json().encode())
            clear_staging(self.output)
        elif self.output.is_remote:
            self.output.write(self.place_of(MANIFEST), manifest.to_json().encode())
            self.publish_files([*names, MANIFEST], older, has_other_records=False)
        else:
            stale = sorted({*older} - {*names, MANIFEST})
            self.output.write(MANIFEST, replace(manifest, replacing=stale).to_json().encode())
            settle(self.output)

    def publish_files(self, names: Sequence[str], older: Sequence[str], has_other_records: bool) -> None:
        note = {"files": names, "stale": older}
        self.check_claim()
        write_note(self.output, READY_BESIDE_OTHERS if has_other_records else READY, note)
        settle(self.output)


@contextmanager
def staged(output: Output, shards: Sequence[str], older: Sequence[str]) -> Iterator[Staging]:
    """Claim the output. Publish inside the block. `shards` names the new files, if a manifest will list them."""
    old = _shards_in(output)
    # A claimed file is deleted unless the manifest lists it. So files can be written directly only if all those that
    # they replace are in the current manifest, which keeps them safe until the switch.
    is_direct = output.is_remote and bool(shards) and set(shards).isdisjoint(old) and {*older} <= {*old, MANIFEST}
    staging = Staging(output, os.urandom(8).hex(), is_direct)
    output.delete_tree(DRAFTS)
    # Before the switch this lets the new files be deleted, and after it the old ones.
    files = sorted(_unpublished(output).union([*shards, *old] if is_direct else []))
    try:
        write_note(output, CLAIM, {"token": staging.token, "files": files})
        yield staging
    except BaseException:
        with suppress(OSError, FeedlineError):
            if read_note(output, CLAIM).get("token", staging.token) == staging.token:
                _tidy_after_failure(output)
        raise


def placed_files(output: Output) -> dict[str, int]:
    """The sizes of the files in the folder, less what an unfinished conversion has put there."""
    sizes, unpublished = output.sizes(), _unpublished(output)
    return {name: size for name, size in sorted(sizes.items()) if name not in unpublished}


def is_settled(output: Output) -> bool:
    """Whether `settle` has nothing to do."""
    manifest = current_manifest(output)
    is_moving = manifest is not None and manifest.replacing is not None
    return not is_moving and all(output.read(marker) is None for marker in (READY, READY_BESIDE_OTHERS))


def settle(output: Output) -> None:
    """Move a published dataset's files out of the staging folder, or finish doing so after a crash."""
    for marker in (READY, READY_BESIDE_OTHERS):
        content = output.read(marker)
        if note := _parsed_note(content or b""):
            _copy_into_place(output, _checked_names(note["files"]), _checked_names(note["stale"]))
            output.delete([marker])
            output.sync(STAGING)
            clear_staging(output)
        elif content is not None:
            raise DataError(f"{output}/{marker} is damaged: the files beside it are the dataset, so move them up")
    if isinstance(output, LocalFolder) and (manifest := current_manifest(output)) and manifest.replacing is not None:
        for shard in manifest.shards:
            manifest.path_of(output.path, shard).replace(output.path / shard.file)
        output.delete(manifest.replacing)
        output.sync()
        output.write(MANIFEST, replace(manifest, replacing=None).to_json().encode())
        clear_staging(output)


def write_note(output: Output, name: str, note: dict[str, Any], durably: bool = True) -> None:
    """A note is a small JSON file under a checksum: a marker, a claim or a receipt."""
    text = json.dumps(note).encode()
    output.write(name, digest(text).encode() + b"\n" + text, durably)


def read_note(output: Output, name: str) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    return _parsed_note(output.read(name) or b"")


def _parsed_note(content: bytes) -> dict[str, Any]:
    checksum, _, text = content.partition(b"\n")
    return dict(json.loads(text)) if checksum == digest(text).encode() else {}


def _copy_into_place(output: Output, files: list[str], stale: list[str]) -> None:
    """Old files go first and the manifest comes last, so that other programs never see old and new files mixed."""
    present = output.sizes()
    leaving = [name for name in dict.fromkeys((*stale, *files)) if name in present]
    output.delete(name for name in leaving if name == MANIFEST)
    output.delete(name for name in leaving if name != MANIFEST)
    for names in ([name for name in files if name != MANIFEST], [name for name in files if name == MANIFEST]):
        output.each(lambda name: output.copy(f"{STAGING}/{name}", name), names)
    output.sync()


def _tidy_after_failure(output: Output) -> None:
    """Delete all but the finished shards, which the next conversion may keep."""
    output.delete_tree(DRAFTS)
    settle(output)
    if not output.sizes(RECEIPTS):
        clear_staging(output)


def clear_staging(output: Output) -> None:
    """Delete all that conversions have left beside the published dataset."""
    output.delete(_unpublished(output))
    for within in (RECEIPTS, DRAFTS):
        output.delete_tree(within)
    output.delete([f"{STAGING}/{name}" for name in output.sizes(STAGING)])  # the leases go when their holder ends


def _unpublished(output: Output) -> set[str]:
    """The shards that a conversion wrote outside the staging folder, and that no manifest lists."""
    claimed = _checked_names(read_note(output, CLAIM).get("files", []))
    return set(claimed).difference(_shards_in(output)) if claimed else set()


def _checked_names(names: list[str]) -> list[str]:
    if stray := next((name for name in names if "/" in name), None):
        raise DataError(f"a note in {STAGING} names {stray!r}, which is not in its own folder")
    return names


def _shards_in(output: Output) -> list[str]:
    manifest = current_manifest(output)
    return [] if manifest is None else [shard.file for shard in manifest.shards]


def current_manifest(output: Output) -> Manifest | None:
    content = output.read(MANIFEST)
    with suppress(DataError):
        return Manifest.from_json(content or b"", output)
    return None
