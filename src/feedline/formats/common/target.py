"""What the user asked to open, and the rules that every format shares for finding its files and splits in that."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, TypeAlias

from feedline.core.errors import DataError, UsageError, quoted
from feedline.core.lazy import lazy
from feedline.formats.common.commit_markers import committed
from feedline.formats.common.copies import check_one_dataset
from feedline.formats.common.left_out import check_no_rival_table, first_further_down, other_files
from feedline.formats.common.listing import MAX_DEPTH, Listing, VirtualPath, listing
from feedline.formats.common.nested_outputs import is_marked
from feedline.formats.common.numbered_sets import check_sets
from feedline.formats.common.splits import SPLITS as SPLITS
from feedline.formats.common.splits import hub_split, is_named_for, splits_named
from feedline.formats.common.suffixes import TABLES, plain_stem, suffix_of, without_numbers
from feedline.formats.files.kinds import kind_of
from feedline.storage.cache.indexes import IndexCache
from feedline.storage.remote.path import RemotePath

PathLike: TypeAlias = str | os.PathLike[str]
Location: TypeAlias = PathLike | Sequence[PathLike] | Sequence[tuple[PathLike, Any]]
#: Whether a file is in some format, given its path and its first bytes.
Test: TypeAlias = Callable[[Path, bytes], bool]

HEAD_BYTES = 16 << 10
#: How many files of one name pattern are tried before the pattern is passed over.
TRIED_IN_A_SET = 3
#: Folders named `key=value` are searched deeper, but one that links to itself has no end.
MAX_KEYS = 16
#: Files that accompany records, and never hold them.
SIDECARS = (".idx", ".lst", ".db", ".json", ".txt", ".csv", ".xml", ".md", ".crc", "lock.mdb")


@dataclass
class Target:
    """What a format is asked to detect or open: a file or folder at `path`, or the `entries` of a list or a glob.

    Example:
        paths = target.chosen(lambda path, head: head.startswith(b"MINE"))
        indexes = target.cache.get("mine", paths, build_index)
    """

    path: Path
    entries: Sequence[Any]
    split: str | None
    cache: IndexCache
    #: Whether `files` includes those in a folder's subfolders.
    is_deep: bool = False
    #: Whether `path` is the subfolder that `split=` chose. `split` is then None.
    is_split: bool = False
    #: Whether the format was detected, and not given as `format=`.
    is_detected: bool = False
    #: Subfolders whose own files are left out of `files`.
    left_out: frozenset[Path] = frozenset()
    _heads: dict[Path, bytes] = field(default_factory=dict)

    @staticmethod
    def at(location: Location, split: str | None, cache: IndexCache) -> Target:
        """The target for a local path, glob or list. `urls.remote_target` makes those for URLs."""
        if not isinstance(location, str | os.PathLike):
            if not isinstance(location, list | tuple) or not location:
                raise UsageError(
                    "open takes a path, a glob, a URL, or a list of them that is not empty. For a data frame, give its "
                    "column of paths, or use from_arrays(frame).read_files(...)"
                )
            return Target(Path(os.devnull), location, split, cache)
        path = Path(location).expanduser().absolute()
        if path.exists():
            return Target(path, (), split, cache)
        if matches := in_order(glob.glob(os.fspath(path), recursive=True)):
            return Target(path, matches, split, cache)
        raise DataError(f"nothing matches {path}" if glob.has_magic(os.fspath(path)) else f"{path} does not exist")

    def __str__(self) -> str:
        return f"the list that starts with {self.entries[0]}" if self.entries else str(self.path)

    @lazy
    def is_folder(self) -> bool:
        return not self.entries and self.path.is_dir()

    @lazy
    def listing(self) -> Listing:
        """The folder's `listing`, read once for all formats."""
        return listing(self.path)

    @lazy
    def files(self) -> list[Path]:
        """The files that may hold records. A folder's or a list's media files and sidecars are left out."""
        if self.is_folder:
            found = _files_in(self.path, MAX_DEPTH if self.is_deep else 0)
            return [path for path in found if path.parent not in self.left_out]
        if not self.entries:
            return [self.path]
        names = [entry for entry in self.entries if isinstance(entry, str | os.PathLike | RemotePath)]
        paths = [as_path(name) for name in names if may_hold_records(text_of(name))]
        folders = {path for path in paths if path.is_dir()}
        if glob.has_magic(self.path.name):  # a glob also matches an output of `convert` inside its folder
            paths = [path for path in paths if not (path in folders and is_marked(path))] or paths
        return [file for path in paths for file in (_files_in(path, 0) if path in folders else [path])]

    def within(self, path: Path) -> Target:
        """The target for another file or folder, with the same split and cache."""
        return Target(path, (), self.split, self.cache)

    def without(self, folders: Collection[Path]) -> Target:
        """A copy whose `files` leave out those directly in these subfolders."""
        rest = replace(self, left_out=self.left_out.union(folders) - {self.path})
        rest.files = [path for path in self.files if path.parent not in rest.left_out]  # without listing them again
        return rest

    def head(self, path: Path) -> bytes:
        """The first HEAD_BYTES of a file, read once for all formats. It is empty for a folder."""
        if path not in self._heads:
            if self.entries:
                path.stat()  # raises if it is missing
            self._heads[path] = b""
            if path.is_file():
                with path.open("rb") as file:
                    self._heads[path] = file.read(HEAD_BYTES)
        return self._heads[path]

    def matching(self, test: Test) -> list[Path]:
        """The files that pass `test`, with any whose names differ only in digits, so that damage hides no file."""
        if self.entries:
            return self.files if any(test(path, self.head(path)) for path in self.files[:TRIED_IN_A_SET]) else []
        fitting = (paths for paths in self._sets if any(test(p, self.head(p)) for p in paths[:TRIED_IN_A_SET]))
        return [path for paths in fitting for path in paths]

    def chosen(self, test: Test, is_converted: Callable[[Path], bool] = lambda path: False) -> list[Path]:
        """The files to read: the `matching` ones of the split, checked to be whole sets.

        If none matches, the user named the format. Then all are taken, and reading them says what is wrong.
        """
        return self.checked(self.matching(test) or self.files, is_converted)

    def checked(self, files: list[Path], is_converted: Callable[[Path], bool] = lambda path: False) -> list[Path]:
        """The files of the split. Raises unless a folder's are one dataset, and the whole of it."""
        if not files:
            raise DataError(f"{self} holds no files of records")
        current = committed(files) if self.is_folder else files
        own = self._of_one_hub_split(self.of_split(current))
        check_sets(self.unnamed(own), is_converted)
        if self.is_folder:
            check_one_dataset(self.path, [self._name_of(path) for path in own], self.split, len(own) < len(current))
            self._check_none_left_out(own, set(files))
        return own

    def _check_none_left_out(self, own: list[Path], found: set[Path]) -> None:
        besides = other_files(self.path, self.listing, found, MAX_DEPTH * self.is_deep)
        word = (self.split or "").lower()
        others = {path: was_searched for path, was_searched in besides if word in self._name_of(path).lower()}
        if other := first_further_down(own, others):
            self.of_split([*own, other])  # which asks for a split, if they are of two
            ending = own[0].suffix if own[0].suffix == other.suffix else f"{suffix_of(other.name)}*"
            raise UsageError(
                f"{self} has {own[0].name!r}, and more such files further down, as in {other.parent}: open "
                f"{str(self.path / f'**/*{ending}')!r} for all of them, or a glob such as "
                f"{str(own[0].with_name(f'*{own[0].suffix}'))!r} for some"
            )
        if self.is_detected:
            check_no_rival_table(self.path, own, others)

    def unnamed(self, files: list[Path]) -> list[Path]:
        """The files that were found in a folder, and not chosen by the user by name or by a glob."""
        if self.is_folder:
            return files
        named = {as_path(entry) for entry in self.entries if isinstance(entry, str | os.PathLike | RemotePath)}
        return [path for path in files if path not in named and path != self.path]

    def of_split(self, files: list[Path]) -> list[Path]:
        """The files whose names say that they are of `split`. A folder with several splits needs one chosen."""
        words = splits_named(names := [self._name_of(path) for path in files])
        splits = [{SPLITS[word] for word in own} for own in words]
        spellings = sorted({min(own) for own in words if len(own) == 1})
        present = sorted({SPLITS[word] for word in spellings})
        present = present if len(present) == len(spellings) else spellings  # some datasets have a "dev" and an "eval"
        if self.split is None:
            if len(present) > 1 and self.is_folder:
                raise self.choice_of(present)
            return files
        if (wanted := SPLITS.get(word := self.split.lower())) is None:
            whole_word = re.compile(rf"(?<![^\W_]){re.escape(self.split)}(?![^\W\d_]|(?<=\d)\d)")
            fits = [bool(whole_word.search(name)) for name in names]
        elif len(alike := [other for other in spellings if SPLITS[other] == wanted]) > 1:
            if word not in alike:
                raise self.choice_of(alike)
            fits = [own == {word} for own in words]
        else:  # "train_val" counts only where there is no "train"
            fits = [own == {wanted} if alike else wanted in own for own in splits]
        if not any(fits):
            hint = f", only {quoted(present)}" if present else ""
            if files and self.is_folder and self.is_detected and not present:
                hint = f" among files such as {names[0]!r}. For files of another format, give format="
            raise UsageError(f"{self} has no split {self.split!r}{hint}")
        # YouTube-8M has "trainAb.tfrecord" beside "train0a.tfrecord", and nothing tells that from "trainer.tfrecord".
        lengths = set(map(len, compress(names, fits))) if wanted else set()
        for path, name, own in zip(files, names, words, strict=True):
            if not own and len(name) in lengths and path.name.startswith(word):
                raise UsageError(f"{self} has {name!r}, which may or may not be of {word!r}: open a glob of that split")
        return list(compress(files, fits))

    def _of_one_hub_split(self, files: list[Path]) -> list[Path]:
        """On the Hugging Face Hub, "train", "train_sft" and "train_gen" are three splits."""
        splits = [hub_split(path.name) for path in files]
        if not (self.is_folder and all(splits) and len(set(splits)) > 1):
            return files
        if self.split not in splits:
            raise self.choice_of(sorted(set(splits)))
        return [path for path, split in zip(files, splits, strict=True) if split == self.split]

    def in_split_folder(self) -> Target:
        """The target for the subfolder that is named after `split`, or this one if there is none."""
        if self.split is None or not self.is_folder:
            return self
        names = [self.split]
        if not (self.path / self.split).is_dir():
            wanted = SPLITS.get(self.split.lower())
            # Spark writes a table as a folder, which is often named as a file would be.
            words = {name: plain_stem(name) if suffix_of(name) in TABLES else name.lower() for name in self.listing[1]}
            names = [name for name, word in words.items() if wanted and SPLITS.get(word) == wanted]
            names = [name for name in names if words[name] == self.split.lower()] or names
        if names and is_marked(self.path / names[0]) and any(is_named_for(self.split, n) for n in self.listing[0]):
            return self  # it was converted from those files
        if len({os.path.realpath(str(self.path / name)) for name in names}) > 1:
            raise self.choice_of(names)
        return replace(self, path=self.path / names[0], split=None, is_split=True) if names else self

    def check_no_split(self) -> None:
        """Refuse `split=`, for data that has no splits."""
        if self.split is not None:
            raise UsageError(f"{self} has no split {self.split!r}")

    def required_split(self, present: Sequence[str]) -> str:
        """The standard name of `split`, which must be one of `present`. For formats that always have splits."""
        split = SPLITS.get((self.split or "").lower())
        if split is None or split not in present:
            raise self.choice_of(present)
        return split

    def choice_of(self, splits: Sequence[str]) -> UsageError:
        return UsageError(
            f"{self} holds the splits {quoted(splits)}: open one, as with split={splits[0]!r}, or all with a glob"
        )

    @lazy
    def _sets(self) -> list[list[Path]]:
        sets: dict[str, list[Path]] = {}
        for path in self.files:
            sets.setdefault(without_numbers(str(path)), []).append(path)
        return list(sets.values())

    def _name_of(self, path: Path) -> str:
        """A file's path within the folder, or else its name."""
        return str(path)[len(str(self.path)) :].lstrip("/") if self.is_folder else path.name


def as_path(name: PathLike) -> Path:
    return name if isinstance(name, VirtualPath) else Path(name).absolute()


def absolute(name: PathLike) -> Path:
    """As `as_path`, but with no "~" or ".." left, so that it can be compared as text."""
    return name if isinstance(name, VirtualPath) else Path(os.path.abspath(os.path.expanduser(name)))


def text_of(name: PathLike) -> str:
    return str(name) if isinstance(name, VirtualPath) else os.fspath(name)


def in_order(matches: Sequence[Any]) -> list[Any]:
    """A glob's matches in natural order. Folders of other matches are dropped, or `**` would count files twice."""
    folders = {os.path.dirname(text_of(match).rstrip("/")) for match in matches}
    own = [match for match in matches if text_of(match).rstrip("/") not in folders]
    return sorted(own, key=lambda match: natural_order(text_of(match)))


def natural_order(name: str) -> list[Any]:
    """A sort key by which part 2 comes before part 10."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split("([0-9]+)", name))]


def may_hold_records(name: str) -> bool:
    return not (kind_of(name) or name.lower().endswith(SIDECARS))


def _files_in(folder: Path, depth: int) -> list[Path]:
    files, folders = listing(folder)
    own = [folder / name for name in sorted(filter(may_hold_records, files), key=natural_order)]
    below = (path for name in folders if depth for path in _files_in(folder / name, depth - 1))
    return own + [path for path in below if ".tfevents" not in path.name]  # TensorBoard's logs are TFRecords


def path_in(entry: Any) -> Any:
    """An entry of a Python list is a path, or a tuple that starts with one."""
    return entry[0] if isinstance(entry, list | tuple) and entry else entry
