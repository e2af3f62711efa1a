"""The classes of a folder or a list, numbered together with those of the splits beside it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from feedline.core.errors import DataError
from feedline.formats.common.listing import listing
from feedline.formats.common.nested_outputs import is_marked
from feedline.formats.common.splits import SPLITS, is_training, pattern_of, shared_classes
from feedline.formats.common.target import Target
from feedline.formats.files.archived_folders import below_top_folders
from feedline.formats.files.archives import Archive, ArchivePath
from feedline.formats.files.layouts import inputs_among
from feedline.formats.shards.manifest import STAGING
from feedline.storage.remote.client import DeniedError, StoreError
from feedline.storage.remote.path import RemotePath

#: What people call the one folder that they put unlabelled files in, since torchvision needs one.
_UNLABELLED = re.compile(r"unknown|unlabell?ed|no_?(label|class)|none|dummy|all|data|files|0")


def is_empty(folder: Path) -> bool:
    """Whether it is an empty class, which keeps its number. The output folder of a conversion is not one."""
    return listing(folder) == ([], []) and not is_marked(folder) and not (folder / STAGING).is_dir()


def classes_of(target: Target, own: set[str], classes_in: Callable[[Path, set[str]], set[str]]) -> list[str]:
    """The classes of the target and of the splits beside it, in the order of their numbers.

    `own` are the target's. `classes_in(split, known)` returns another split's, given the classes found so far.
    """
    path, is_folder = target.path, target.is_folder
    others, is_one_of_them = _splits_beside(path, is_folder), True
    if not others and not isinstance(path, RemotePath) and path.is_symlink():
        others = _splits_beside(path.resolve(), is_folder)
    if not others and isinstance(path, ArchivePath) and is_folder:
        others = _archives_beside(target, path.archive.file)
    if not others and (target.is_split or pattern_of(path.name)):  # such as "holdout" or "test_hard"
        plain = pattern_of("train" if is_folder else f"train{path.suffix}")
        others, is_one_of_them = _named_like(plain, path, is_folder), False
    splits = {path: own} if is_one_of_them else {}
    for other in others:
        try:
            splits[other] = classes_in(other, own.union(*splits.values()))
        except (PermissionError, DataError) as error:
            if isinstance(error, StoreError) and not isinstance(error, DeniedError):
                raise
            # Only the training split must be readable. Others may be withheld, or have blank labels.
            if is_training(other.name if pattern_of(other.name) else other.parent.name):
                raise DataError(f"{path} is numbered with {other}, unless you give classes=[...]: {error}") from None
    uses = Counter(name for names in splits.values() for name in names)
    classes = shared_classes({str(split): names for split, names in splits.items() if _is_labelled(split, names, uses)})
    if not is_one_of_them and own.isdisjoint(classes):
        return sorted(own)
    # Classes that only this split has come last, so that the other splits' numbers stay the same.
    return classes + sorted(own.difference(classes))


def class_folders(find: Callable[[Path], Iterator[str]], split: Path, known: set[str]) -> set[str]:
    """A split's class folders. `known` ones are not looked into, so that opening "val" does not list all of "train"."""
    return {name for name in listing(split)[1] if name in known or any(find(split / name)) or is_empty(split / name)}


def _splits_beside(path: Path, is_folder: bool) -> list[Path]:
    """The other splits of the same dataset: "train" for "val", or "train/photos" for "val/photos"."""
    if others := _named_like(pattern_of(path.name), path, is_folder):
        return others
    repeats = path.name == path.parent.name  # such as "val/val", which unpacking an archive leaves
    # A web server has no folders to look for, only the files in them.
    folders = _named_like(pattern_of(path.parent.name), path.parent, True, check_guesses=is_folder)
    return list(filter(partial(_is_there, is_folder), (f / (f.name if repeats else path.name) for f in folders)))


def _archives_beside(target: Target, file: Path) -> list[Path]:
    """The folders of classes in the archives of the other splits: "train.zip" for "val.zip"."""
    roots = (Archive(other, target.cache).root for other in _named_like(pattern_of(file.name), file, False))
    return [below_top_folders(Target(root, (), None, target.cache)).path for root in roots]


def _named_like(pattern: str | None, path: Path, is_folder: bool, check_guesses: bool = True) -> list[Path]:
    if pattern is None:
        return []
    names: list[str] = []
    with suppress(PermissionError, DeniedError):
        names = listing(path.parent)[is_folder]
    # The parent may not be listable, as on a web server or without permission, so try the usual names.
    if not names:
        guesses = (pattern.replace("/", word) for word in SPLITS)
        names = [name for name in guesses if not check_guesses or _is_there(is_folder, path.parent / name)]
    return [path.parent / name for name in names if name != path.name and pattern_of(name) == pattern]


def _is_there(is_folder: bool, path: Path) -> bool:
    with suppress(PermissionError):
        return path.is_dir() if is_folder else path.is_file()
    return False


def _is_labelled(split: Path, names: set[str], uses: Counter[str]) -> bool:
    """Whether a split's `names` are real classes, and not "images" and "masks" or one placeholder."""
    if inputs_among(sorted(names)) is not None:
        return False
    if len(names) != 1 or uses[name := min(names)] > 1 or is_training(split.name):
        return True
    return not (_UNLABELLED.fullmatch(name.lower()) or pattern_of(name))
