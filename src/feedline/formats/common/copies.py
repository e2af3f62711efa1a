"""Notices that a folder's files are not parts of one dataset, but its versions, configurations or copies."""

import re
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

from feedline.core.errors import UsageError
from feedline.formats.common.splits import SPLITS, split_words
from feedline.formats.common.suffixes import plain_stem, without_numbers

_WORDS = "all|backup|bak|clean|cleaned|copy|debug|filtered|final|full|interim|mini|new|old|orig|original|processed"
_WORDS += r"|preprocessed|raw|sample|small|subset|tiny|v[0-9]{1,2}|\([0-9]\)"
_COPY_WORD = re.compile(rf"(?:^|[-_. ]+)(?:{_WORDS})(?![^-_. ])")
#: These say what a file or folder is by themselves. The last two are a version, and a revision in Hugging Face's cache.
_WHOLE_NAME = re.compile(
    r"all|backup|full|interim|(pre)?processed|raw|samples?|v[0-9]{1,2}|[0-9](\.[0-9]){2}|[0-9a-f]{40}"
)
_PART = "(?:part|shard|chunk|batch|rank)"
#: "train_folds" is another table than "train", but "train_2" and "train_part2" are more of it.
_AFTER_SPLIT = re.compile(rf"(.*?(?<![a-z])(?:{'|'.join(SPLITS)}))[-_. ](?!{_PART})[a-z].*")


def check_one_dataset(folder: Path, names: Sequence[str]) -> None:
    """Raise if the files `names`, which are paths within `folder`, should not be joined."""
    if rivals := _rivals(names):
        raise UsageError(
            f"{folder} has both {rivals[0]!r} and {rivals[1]!r}, which may be versions of the same records, or "
            f"datasets of their own: open one, as in fl.open({str(folder / rivals[0])!r}). "
            "To join them, use fl.concat, or a glob of the files"
        )


def _rivals(names: Sequence[str]) -> tuple[str, str] | None:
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
        if pair := _with_own_splits(folders) or _copies(stems):
            return folder + pair[0], folder + pair[1]
    return None


def _with_own_splits(folders: dict[str, list[str]]) -> tuple[str, str] | None:
    """Numbered folders are parts, unless their files have the same names, as folds' do."""
    split = [name for name, below in folders.items() if split_words(below[0]) and not split_words(name)]
    split = [name for name in split if not re.match(_PART, name.lower())]
    for first, second in combinations(split[:2] + split[2:][-1:], 2):
        if without_numbers(first) != without_numbers(second) or {*folders[first]} & {*folders[second]}:
            return first, second
    return None


def _copies(stems: dict[str, str]) -> tuple[str, str] | None:
    if len(stems) < 2:
        return None
    originals: dict[str, str] = {}
    for stem, name in stems.items():
        if _WHOLE_NAME.fullmatch(stem):
            return name, next(other for other in stems.values() if other != name)
        if (match := _AFTER_SPLIT.fullmatch(stem)) and match[1] in stems:
            return stems[match[1]], name
        if (original := _COPY_WORD.sub("", stem).lstrip("-_. ")) and originals.setdefault(original, name) != name:
            return originals[original], name
    return None
