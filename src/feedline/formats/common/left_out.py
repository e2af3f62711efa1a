"""Notices that a folder has records besides the files that a format found in it."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

from feedline.core.errors import UsageError
from feedline.formats.common.listing import Listing, listing
from feedline.formats.common.nested_outputs import converted_folders, is_marked
from feedline.formats.common.splits import split_words
from feedline.formats.common.suffixes import TABLES, plain_stem, suffix_of, without_numbers
from feedline.formats.files.kinds import kind_of

#: So many of the subfolders that were not searched are looked into, for records that would be lost.
CHECKED_FOLDERS = 256
#: So few files, so small in all, may be notes on a table of another format that is so many times larger.
FEW_FILES, SMALL_BYTES, OUTWEIGHING = 8, 1 << 20, 10


def other_files(root: Path, top: Listing, found: set[Path], searched_depth: int) -> Iterator[tuple[Path, bool]]:
    """Those of a folder and of some subfolders, besides `found`. Each comes with whether its folder was searched."""
    searched = {path.parent for path in found}
    folders, left = deque([(root, 0)]), CHECKED_FOLDERS
    while folders and left:
        folder, depth = folders.popleft()
        names, inner = listing(folder) if depth else top
        was_searched = depth <= searched_depth or folder in searched
        left -= not was_searched
        paths = [path for name in names if not kind_of(name) and (path := folder / name) not in found]
        if paths and not (depth and is_marked(folder)):
            yield from ((path, was_searched) for path in paths)
        # Writers keep their own files in folders such as "_temporary".
        folders += [(folder / name, depth + 1) for name in inner if "=" in name or not name.startswith("_")]


def first_further_down(own: list[Path], others: Mapping[Path, bool]) -> Path | None:
    """A file like `own` in a folder that was not searched."""
    kinds = set(map(_kind_of_file, own))
    alike = (path for path, was_searched in others.items() if not was_searched and _kind_of_file(path) in kinds)
    # DALI's indexes are often named exactly as their TFRecords are.
    alike = (path for path in alike if path.suffix or not re.search("idx|index", path.parent.name))
    return next((path for path in alike if not converted_folders([path])), None)


def check_no_rival_table(root: Path, own: list[Path], others: Mapping[Path, bool]) -> None:
    """Raise for a table of another format that continues the numbered set `own`, or is likelier to be the data."""
    kinds, stems = {suffix_of(path.name) for path in own}, {plain_stem(path.name) for path in own}
    numbered, suffixes = set(map(without_numbers, stems)) - stems, set(TABLES) - kinds
    tables = [path for path in others if suffix_of(path.name) in suffixes and plain_stem(path.name) not in stems]
    size = sum(path.stat().st_size for path in own) if tables and len(own) <= FEW_FILES else SMALL_BYTES
    has_split = bool(tables) and any(split_words(str(path).removeprefix(str(root))) for path in own)
    for table in tables:
        is_outweighed = size < SMALL_BYTES and table.stat().st_size > OUTWEIGHING * size
        is_only_split = not has_split and table.parent == root and plain_stem(table.name) == "train"
        if is_outweighed or is_only_split or without_numbers(plain_stem(table.name)) in numbered:
            raise UsageError(
                f"{root} has both {own[0].name!r} and {table.name!r}, which are of two formats: choose one with "
                "format=. To have both, open each so, and use fl.concat"
            )


def _kind_of_file(path: Path) -> str:
    return without_numbers(suffix_of(path.name) or path.name)
