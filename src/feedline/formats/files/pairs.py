"""Files that are paired by name across folders or patterns, as images are with their masks."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from feedline.core.errors import DataError, UsageError, check_choice, quoted
from feedline.formats.common.target import PathLike, Target
from feedline.formats.files.archived_folders import as_folder, unwrapped, wrapped_by
from feedline.formats.files.folders import names_in
from feedline.formats.files.kinds import ANY, CAPTION, KINDS, UTF_8, Kind, kind_of, stem_of
from feedline.formats.files.layouts import split_folders
from feedline.formats.files.loose_files import read_text
from feedline.formats.files.source import Files, TextFiles

_WILDCARD = re.compile(r"(\*+|\?|\[!?[^]]+\])")
_ANY_FOLDERS = "((?:[^/]+/)*)"
_LAST_WORDS = re.compile(r"(?:x[2-8][a-z]?)?(?:[-_.][^\W\d_][^-_./]*)*[-_.]?$")


@dataclass
class _Side:
    """One column's files."""

    column: str
    folder: Path
    is_pattern: bool
    #: Each file's key, by its path from the folder.
    keys: dict[str, str]

    def by_key(self) -> dict[str, str]:
        names = {key: name for name, key in self.keys.items()}
        if len(names) < len(self.keys):
            first, key = next((name, key) for name, key in self.keys.items() if names[key] != name)
            example = str(self.folder / f"*{os.path.splitext(first)[1]}")
            raise DataError(
                f"{self.folder} has both {first!r} and {names[key]!r} for {self.column!r}: "
                f"choose with a pattern, such as {example!r}"
            )
        return names


def root_of_pairs(root: Target, places: Mapping[str, Any]) -> Target:
    """The folder that the places start from: `root`, or one that it only wraps, or its folder for `split`."""
    starts = [str(place).partition("/")[0] for place in places.values()]
    starts = [start for start in starts if start and not glob.has_magic(start)]
    inner: Target | None = root
    while starts and inner and inner.is_folder:
        if any((inner.path / start).exists() for start in starts):
            return inner
        if (part := inner.in_split_folder()) is not inner:
            inner = part
        else:
            inner = inner.within(below) if (below := wrapped_by(inner.path)) else None
    return root


def open_pairs(
    places: Mapping[str, Any],
    locate: Callable[[PathLike], Target],
    ids: PathLike | Sequence[str] | None = None,
    unpaired: str = "raise",
    encoding: str = UTF_8,
) -> Files:
    """A column for each of `places`, which are folders or patterns. `locate` finds one, without expanding it."""
    check_choice("unpaired", unpaired, ("raise", "skip"))
    if not places or not all(isinstance(k, str) and isinstance(v, str | os.PathLike) for k, v in places.items()):
        raise UsageError(
            'open takes a folder or a pattern for each column, as in {"image": "images", "mask": "masks"}. '
            "For columns in memory, use from_arrays"
        )
    sides: list[_Side] = []
    for column, place in places.items():
        sides.append(_side(column, locate(place), sides))
    _share_out(sides)
    first, *others = named = [side.by_key() for side in sides]
    if any(first.keys().isdisjoint(other) for other in others):
        named = list(map(_without_shared_ending, named))
    if ids is not None:
        keys = [key if key in named[0] or not kind_of(key) else stem_of(key) for key in _ids(ids, locate, encoding)]
    else:
        keys = list(dict.fromkeys(key for names in named for key in names))
    paired = [key for key in keys if all(key in names for names in named)]
    if len(paired) < len(keys) and (unpaired == "raise" or not paired):
        raise _unpaired(keys, len(paired), sides, named)
    files, *partners = (
        _files(side, [names[key] for key in paired], encoding) for side, names in zip(sides, named, strict=True)
    )
    for partner in partners:
        files.annotate(partner)
    return files


def _side(column: str, target: Target, earlier: Sequence[_Side]) -> _Side:
    folder, parts = target.path, list[str]()
    while not (folder := as_folder(folder, target.cache)).is_dir() and folder.name:
        folder, parts = folder.parent, [folder.name, *parts]
    if parts and not glob.has_magic(parts[0]):
        raise DataError(f"{folder / parts[0]} is not a folder")
    target = target.within(folder)
    if parts[:-1] in ([], ["**"]):
        target = target.within(unwrapped(folder, [target.split] if target.split else [])).in_split_folder()
    target.check_no_split()
    names = list(names_in(ANY, target.path))
    if parts:
        keys = _keys_by_pattern(parts, names)
    else:
        taken = {name for side in earlier if side.folder == target.path for name in side.keys}
        keys = {name: stem_of(name) for name in _of_one_kind(column, [name for name in names if name not in taken])}
        subfolders = list(dict.fromkeys(name.partition("/")[0] for name in keys if "/" in name))
        if len(splits := split_folders(subfolders)) > 1:
            raise target.choice_of(splits)
    if not keys:
        raise DataError(f"{target.path} has no files for {column!r}" + f" that match {'/'.join(parts)!r}" * bool(parts))
    return _Side(column, target.path, bool(parts), keys)


def _of_one_kind(column: str, names: list[str]) -> list[str]:
    """The files of the kind that the column is named after, or else those of the commonest kind or suffix."""
    if kind := next((kind for kind in KINDS if kind.column == column and any(map(kind.names, names))), None):
        return list(filter(kind.names, names))
    suffixes = [os.path.splitext(name)[1].lower() for name in names]
    sorts = {suffix: kind_of(suffix) or suffix for suffix in set(suffixes)}
    counts = Counter(map(sorts.get, suffixes))
    commonest = max(counts, key=lambda sort: (counts[sort], isinstance(sort, Kind)), default=None)
    return [name for name, suffix in zip(names, suffixes, strict=True) if sorts[suffix] is commonest]


def _keys_by_pattern(parts: list[str], names: list[str]) -> dict[str, str]:
    """A file's key is what the wildcards stand for, less its suffix. It may lie in any subfolder."""
    *folders, last = [*parts, "*"] if parts[-1] == "**" else parts
    stem, suffix = os.path.splitext(last)
    steps = [_ANY_FOLDERS if part == "**" else f"{_capturing(part)}/" for part in folders]
    steps += [] if folders[-1:] == ["**"] else [_ANY_FOLDERS]
    pattern, keys = re.compile("".join(steps) + _capturing(stem), re.DOTALL), {}
    for name in names:
        own = stem_of(name)
        if fnmatchcase(name[len(own) :], suffix or "*") and (match := pattern.fullmatch(own)):
            keys[name] = "/".join(group.rstrip("/") for group in match.groups() if group)
    return keys


def _capturing(part: str) -> str:
    """An expression for one part of a pattern, which captures from its first wildcard to its last."""
    pieces = _WILDCARD.split(part)
    pieces[::2] = map(re.escape, pieces[::2])
    pieces[1::2] = map(_expression, pieces[1::2])
    return pieces[0] if len(pieces) == 1 else f"{pieces[0]}({''.join(pieces[1:-1])}){pieces[-1]}"


def _expression(wildcard: str) -> str:
    if not wildcard.startswith("["):
        return "[^/]" if wildcard == "?" else "[^/]*"
    negation, members = ("^/", wildcard[2:-1]) if wildcard[1] == "!" else ("", wildcard[1:-1])
    return f"[{negation}{'-'.join(map(re.escape, members.split('-')))}]"


def _share_out(sides: Sequence[_Side]) -> None:
    """A file that two patterns match, as "*.png" and "*_mask.png" do, is left to the one that spells out more of it."""
    for side in sides:
        for other in sides:
            if other is not side and other.folder == side.folder and other.is_pattern:
                side.keys = {
                    name: key
                    for name, key in side.keys.items()
                    if name not in other.keys or len(key) < len(other.keys[name]) + side.is_pattern
                }


def _without_shared_ending(names: dict[str, str]) -> dict[str, str]:
    """Drop the last words that all the keys share, such as Cityscapes' "_leftImg8bit" or DIV2K's "x4"."""
    shared = os.path.commonprefix([key[::-1] for key in names])[::-1]  # noqa: RUF071 (these are not paths)
    ending = match[0] if (match := _LAST_WORDS.search(shared)) else ""
    return {key.removesuffix(ending): name for key, name in names.items()}


def _ids(ids: PathLike | Sequence[str], locate: Callable[[PathLike], Target], encoding: str) -> list[str]:
    if isinstance(ids, str | os.PathLike):
        path = locate(ids).path  # from `root`, or else as Python would find it
        ids = read_text(Path(ids) if os.path.isfile(ids) and not path.is_file() else path, encoding).splitlines()
    if not (keys := list(filter(None, (str(key).strip() for key in ids)))):
        raise UsageError("ids= is empty")
    return keys


def _unpaired(keys: list[str], paired: int, sides: Sequence[_Side], named: Sequence[dict[str, str]]) -> DataError:
    key = next(key for key in keys if not all(key in names for names in named))
    pairs = list(zip(sides, named, strict=True))
    lacking, own = next(pair for pair in pairs if key not in pair[1])
    subject = next((side.folder / names[key] for side, names in pairs if key in names), f"the id {key!r}")
    problem = f"{subject} has no {lacking.column!r} in {lacking.folder}"
    if not paired:
        return DataError(
            f"{problem}, and no other file has either. Files pair by their paths less the suffix, here "
            f"{quoted([key, *list(own)[:1]])}: give patterns that leave out what differs, such as 'masks/*_mask.png'"
        )
    return DataError(f"{problem}. To leave out the {len(keys) - paired} without a partner, pass unpaired='skip'")


def _files(side: _Side, names: list[str], encoding: str) -> Files:
    if all(map(CAPTION.names, names)):
        return TextFiles(side.folder, names, side.column, encoding)
    return Files(side.folder, names, Kind(side.column, ()))
