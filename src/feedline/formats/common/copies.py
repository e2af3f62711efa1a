"""Notices that a folder's files are not parts of one dataset, but its versions, configurations or copies."""

import re
from collections.abc import Sequence
from pathlib import Path

from feedline.core.errors import UsageError
from feedline.formats.common.splits import SPLITS, split_words
from feedline.formats.common.suffixes import plain_stem, without_numbers

_WORDS = "all|backup|bak|clean|cleaned|copy|debug|dedup|deduped|filtered|final|full|interim|mini|new|old|orig"
_WORDS += r"|original|processed|preprocessed|raw|sample|small|subset|tiny|v[0-9]{1,2}(?:\.[0-9])?|\([0-9]\)|[0-9]+[km]"
_COPY_WORD = re.compile(rf"(?:^|[-_. ]+)(?:{_WORDS})(?![^-_. ])")
#: These say what a file or folder is by themselves. The last two are a version and a size.
_WHOLE_NAME = re.compile(
    r"all|backup|full|interim|(pre)?processed|raw|samples?|v[0-9]{1,2}|[0-9](\.[0-9]){2}|[0-9]+[km]"
)
#: Among more names than this, besides numbers, one such as "raw" or "ALL" is taken for a class or a ticker.
MAX_VERSIONS = 8
_PART = "(?:part|shard|chunk|batch|rank)"
#: "train_folds" is another table than "train", but "train_2" and "train_part2" are more of it.
_AFTER_SPLIT = re.compile(rf"(.*?(?<![a-z])(?:{'|'.join(SPLITS)}))[-_. ](?!{_PART})[a-z].*")


def check_one_dataset(folder: Path, names: Sequence[str], split: str | None, has_other_splits: bool) -> None:
    """Raise if the files `names`, which are paths within `folder`, should not be joined."""
    if rivals := _rivals(names, has_other_splits):
        own = folder / rivals[0]
        option = f", split={split!r}" if split and own.is_dir() and not split_words(rivals[0]) else ""
        raise UsageError(
            f"{folder} has both {rivals[0]!r} and {rivals[1]!r}, which may be versions of the same records, or "
            f"datasets of their own: open one, as in fl.open({str(own)!r}{option}). "
            "To join them, use fl.concat, or a glob of the files"
        )


def _rivals(names: Sequence[str], has_other_splits: bool) -> tuple[str, str] | None:
    children: dict[str, dict[str, list[str]]] = {}
    for name in names:
        folder, rest = "", name
        while rest:
            child, _, rest = rest.partition("/")
            children.setdefault(folder, {}).setdefault(child, []).append(rest)
            folder += f"{child}/"
    for folder, own in children.items():
        folders = {name: below for name, below in own.items() if below[0] and "=" not in name}
        # Each of NumPy's files is a column of its own.
        files = [name for name, below in own.items() if not below[0] and not name.endswith((".npy", ".npz"))]
        stems = {name.lower(): name for name in folders} | {plain_stem(name): name for name in files}
        if folder.endswith("snapshots/") and len(folders) > 1:  # revisions in Hugging Face's cache
            return folder + min(folders), folder + max(folders)
        if pair := (has_other_splits and _with_own_splits(folders)) or _copies(stems):
            return folder + pair[0], folder + pair[1]
    return None


def _with_own_splits(folders: dict[str, list[str]]) -> tuple[str, str] | None:
    split = [name for name, below in folders.items() if split_words(below[0]) and not split_words(name)]
    split = [name for name in split if not re.match(_PART, name.lower())]
    return (split[0], split[1]) if len(split) > 1 else None


def _copies(stems: dict[str, str]) -> tuple[str, str] | None:
    if len(stems) < 2 or len(set(map(without_numbers, stems))) > MAX_VERSIONS:
        return None
    originals: dict[str, str] = {}
    for stem, name in stems.items():
        if _WHOLE_NAME.fullmatch(stem):
            return next(other for other in stems.values() if other != name), name
        if (match := _AFTER_SPLIT.fullmatch(stem)) and match[1] in stems:
            return stems[match[1]], name
        if (original := _COPY_WORD.sub("", stem).lstrip("-_. ")) and originals.setdefault(original, name) != name:
            return originals[original], name
    return None
