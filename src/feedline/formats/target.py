"""What the user asked to open, and the rules that every format shares for finding its files and splits in that."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from feedline.core.errors import DataError, UsageError, quoted
from feedline.core.lazy import lazy
from feedline.formats.kinds import kind_of
from feedline.storage.indexes import IndexCache
from feedline.storage.remote import RemotePath

PathLike: TypeAlias = str | os.PathLike[str]
Location: TypeAlias = PathLike | Sequence[PathLike] | Sequence[tuple[PathLike, Any]]
#: Whether a file is in some format, given its path and its first bytes.
Test: TypeAlias = Callable[[Path, bytes], bool]

HEAD_BYTES = 16 << 10
#: How many files of one name pattern are tried before the pattern is passed over.
TRIED_IN_A_SET = 3
MAX_DEPTH = 3
#: What archivers and file managers leave behind, besides names that start with a dot.
JUNK = frozenset({"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "lost+found", "$recycle.bin"})
#: Files that accompany records, and never hold them.
SIDECARS = (".idx", ".lst", ".db", ".json", ".txt", ".csv", ".xml", ".md", ".crc", "lock.mdb")
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass
class Target:
    """A file or folder at `path`, or the `entries` of a list or a glob."""

    path: Path
    entries: Sequence[Any]
    split: str | None
    cache: IndexCache
    #: A folder's files include those in its subfolders.
    is_deep: bool = False
    _heads: dict[Path, bytes] = field(default_factory=dict)

    @staticmethod
    def at(location: Location, split: str | None, cache: IndexCache) -> Target:
        """Of local files. `urls.py` does the same for remote ones."""
        if not isinstance(location, str | os.PathLike):
            if not isinstance(location, list | tuple) or not location:
                raise UsageError("open takes a path, a glob, a URL, or a list of them that is not empty")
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
    def files(self) -> list[Path]:
        """Those that may hold records."""
        if self.is_folder:
            return _files_in(self.path, MAX_DEPTH if self.is_deep else 0)
        if not self.entries:
            return [self.path]
        names = [entry for entry in self.entries if isinstance(entry, str | os.PathLike | RemotePath)]
        paths = [as_path(name) for name in names if may_hold_records(text_of(name))]
        return [file for path in paths for file in (_files_in(path, 0) if path.is_dir() else [path])]

    def head(self, path: Path) -> bytes:
        if path not in self._heads:
            if self.entries:
                path.stat()  # raises if it is missing
            self._heads[path] = b""
            if path.is_file():
                with path.open("rb") as file:
                    self._heads[path] = file.read(HEAD_BYTES)
        return self._heads[path]

    def matching(self, test: Test) -> list[Path]:
        """The files in some format. One that is named like those counts too, so that damage never hides a file."""
        if self.entries:
            return self.files if any(test(path, self.head(path)) for path in self.files[:TRIED_IN_A_SET]) else []
        fitting = (paths for paths in self._sets if any(test(p, self.head(p)) for p in paths[:TRIED_IN_A_SET]))
        return [path for paths in fitting for path in paths]

    def chosen(self, test: Test) -> list[Path]:
        """The files to read. If none fits, the user has named the format, and reading them will say what is wrong."""
        files = self.matching(test) or self.files
        if not files:
            raise DataError(f"{self} holds no files of records")
        return self.of_split(files)

    def of_split(self, files: list[Path]) -> list[Path]:
        splits = [self._splits_of(path) for path in files]
        present = sorted({min(found) for found in splits if len(found) == 1})
        if self.split is None:
            if len(present) > 1 and self.is_folder:
                raise UsageError(f"{self} holds the splits {quoted(present)}: open one, as with split={present[0]!r}")
            return files
        wanted = SPLITS.get(self.split.lower())
        own = [
            path
            for path, found in zip(files, splits, strict=True)
            if (wanted in found if wanted else self.split in self._name_of(path))
        ]
        if not own:
            raise UsageError(f"{self} has no split {self.split!r}" + (f", only {quoted(present)}" if present else ""))
        return own

    def in_split_folder(self) -> Target:
        if self.split is None or not self.is_folder:
            return self
        wanted = SPLITS.get(self.split.lower())
        alike = [name for name in listing(self.path)[1] if wanted and SPLITS.get(name.lower()) == wanted]
        for name in (self.split, *alike):
            if (self.path / name).is_dir():
                return replace(self, path=self.path / name, split=None)
        return self

    def check_no_split(self) -> None:
        if self.split is not None:
            raise UsageError(f"{self} has no split {self.split!r}")

    def required_split(self, present: Sequence[str]) -> str:
        """For formats that always hold these splits."""
        split = SPLITS.get((self.split or "").lower())
        if split is None or split not in present:
            raise UsageError(f"{self} holds the splits {quoted(present)}: open one, as with split={present[0]!r}")
        return split

    @lazy
    def _sets(self) -> list[list[Path]]:
        sets: dict[str, list[Path]] = {}
        for path in self.files:
            sets.setdefault(re.sub("[0-9]+", "0", str(path)), []).append(path)
        return list(sets.values())

    def _name_of(self, path: Path) -> str:
        return str(path)[len(str(self.path)) :] if self.is_folder else path.name

    def _splits_of(self, path: Path) -> set[str]:
        return {SPLITS[word] for word in re.findall("[a-z]+", self._name_of(path).lower()) if word in SPLITS}


def listing(folder: Path) -> tuple[list[str], list[str]]:
    """The names of its files and of its folders, sorted, without junk."""
    files: list[str] = []
    folders: list[str] = []
    if isinstance(folder, RemotePath):
        files, folders = folder.listing()
    else:
        with os.scandir(folder) as entries:
            for entry in entries:
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(filter(_is_wanted, files)), sorted(filter(_is_wanted, folders))


def as_path(name: PathLike) -> Path:
    return name if isinstance(name, RemotePath) else Path(name).absolute()


def text_of(name: PathLike) -> str:
    return str(name) if isinstance(name, RemotePath) else os.fspath(name)


def _is_wanted(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in JUNK


def in_order(matches: Sequence[Any]) -> list[Any]:
    """A glob's matches, less the folders of other matches: `**` finds both, and their files would count twice."""
    folders = {os.path.dirname(text_of(match).rstrip("/")) for match in matches}
    own = [match for match in matches if text_of(match).rstrip("/") not in folders]
    return sorted(own, key=lambda match: natural_order(text_of(match)))


def natural_order(name: str) -> list[Any]:
    """Part 2 comes before part 10."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split("([0-9]+)", name))]


def may_hold_records(name: str) -> bool:
    return not (kind_of(name) or name.lower().endswith(SIDECARS))


def _files_in(folder: Path, depth: int) -> list[Path]:
    files, folders = listing(folder)
    own = [folder / name for name in sorted(filter(may_hold_records, files), key=natural_order)]
    return own + [path for name in folders if depth for path in _files_in(folder / name, depth - 1)]
