"""Decides whether an archive stands for a folder of files, and finds that folder in it."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from pathlib import Path

from feedline.formats.common import tar
from feedline.formats.common.listing import is_wanted, listing
from feedline.formats.common.target import Target
from feedline.formats.files.archives import ZIP_STARTS, Archive, ArchivePath
from feedline.formats.files.kinds import kind_of
from feedline.formats.webdataset.layout import COLUMNS_NOTE
from feedline.storage.cache.indexes import IndexCache

#: This many of a tar's members are looked at, so that most WebDataset shards need no second index.
FIRST_MEMBERS = 32
_ARCHIVE_NAME = re.compile(r".+\.(zip|tar|tgz|tar\.gz)", re.IGNORECASE | re.DOTALL)
#: Files that describe the folders beside them.
_TABLE_NAME = re.compile(r"metadata\.(csv|jsonl)|.+\.(tsv|ya?ml)|val_annotations\.txt", re.IGNORECASE)


def is_archive(target: Target) -> bool:
    if target.entries or target.is_folder or isinstance(target.path, ArchivePath):
        return False
    head = target.head(target.path)
    return head.startswith(ZIP_STARTS) or tar.first_names(head) is not None


def folder_in(target: Target, is_certain: bool) -> Target | None:
    """The archive's dataset as a folder. Unless that `is_certain`, None for a tar that holds WebDataset's samples."""
    head = target.head(target.path)
    is_certain = is_certain or head.startswith(ZIP_STARTS)
    if not is_certain and (COLUMNS_NOTE.encode() in head or _starts_with_samples(target.path)):
        return None
    archive = Archive(target.path, target.cache)
    if not is_certain:
        names = _wanted(archive.names())
        is_one_folder = len({name.rpartition("/")[0] for name in names}) < 2
        if is_one_folder or not any(map(kind_of, names)) or _share_keys(names):
            return None
    return below_top_folders(replace(target, path=archive.root))


def below_top_folders(target: Target) -> Target:
    """Go down through the folders that only wrap the dataset. A lone folder of files further down is a class."""
    while target.in_split_folder() is target:
        if not (inner := wrapped_by(target.path)) or (target.path.name and not listing(inner)[1]):
            break
        target = replace(target, path=inner)
    return target


def wrapped_by(folder: Path) -> Path | None:
    """Its only subfolder, if it has no data of its own."""
    files, folders = listing(folder)
    is_wrapper = len(folders) == 1 and not any(kind_of(name) or _TABLE_NAME.fullmatch(name) for name in files)
    return folder / folders[0] if is_wrapper else None


def as_folder(path: Path, cache: IndexCache) -> Path:
    """Where a folder is called for, an archive stands for its top."""
    return Archive(path, cache).root if _ARCHIVE_NAME.fullmatch(path.name) and path.is_file() else path


def unwrapped(folder: Path, names: Iterable[str] = ()) -> Path:
    """For an archive's top, the first folder down its wrappers that holds one of `names`, or else the innermost."""
    if isinstance(folder, ArchivePath) and not folder.key:
        names = list(names)
        while not any((folder / name).exists() for name in names) and (inner := wrapped_by(folder)):
            folder = inner
    return folder


def through_archive(path: Path, cache: IndexCache) -> Path:
    """`path` itself, or what it names within an archive on the way to it, as in "data.zip/train"."""
    outer, parts = path, list[str]()
    while outer.name:
        outer, parts = outer.parent, [outer.name, *parts]
        if _ARCHIVE_NAME.fullmatch(outer.name) and not path.is_file() and outer.is_file():
            return Archive(outer, cache).root / "/".join(parts)
    return path


def _starts_with_samples(path: Path) -> bool:
    names = _wanted(name.removeprefix("./") for name in tar.leading_names(path, FIRST_MEMBERS))
    return _share_keys(names) or (bool(names) and not any("/" in name for name in names))


def _wanted(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.endswith("/") and all(map(is_wanted, name.split("/")))]


def _share_keys(names: list[str]) -> bool:
    """Whether most of the media have the key of a member with another suffix, as "0.jpg" has that of "0.cls"."""
    keys = [name[: name.find(".", name.rfind("/") + 1)] for name in names]
    suffixes = Counter(key for key, _ in set(zip(keys, (name.rpartition(".")[2] for name in names), strict=True)))
    keys = list(compress(keys, map(kind_of, names))) or keys
    return 2 * sum(suffixes[key] > 1 for key in keys) > len(keys) or any(name.endswith(".cls") for name in names)
