"""What the names of files and folders say about splits, and one numbering of classes over all of a dataset's."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

from feedline.core.errors import DataError

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(SPLITS)})(?![a-z])")
_HUB_FILE = re.compile(rf"((?:{'|'.join(SPLITS)})(?:_[a-z]+)*)-[0-9]{{5}}-of-[0-9]{{5}}[-.]")


def split_words(name: str) -> list[str]:
    return _SPLIT_WORD.findall(name.lower())


def is_training(name: str) -> bool:
    return any(SPLITS[word] == "train" for word in split_words(name))


def is_named_for(split: str, name: str) -> bool:
    """Whether its one split word means `split`, as that of "seg_val" means "valid"."""
    return [SPLITS[word] for word in split_words(name)] == [SPLITS.get(split.lower())]


def pattern_of(name: str) -> str | None:
    """The name without its split word, so the same for "cats_train" and "cats_val". None if it has no such word."""
    pattern, count = _SPLIT_WORD.subn("/", name.lower())
    return pattern if count else None


def splits_named(names: Sequence[str]) -> list[set[str]]:
    """The split words in each name. An extra one that all the names share, as in "train_data/", is ignored."""
    shared = len(os.path.commonpath([os.path.dirname(name) for name in names] or [""]))
    words = [split_words(name[shared:]) for name in names]
    words = words if any(words) else [split_words(name) for name in names]
    for end in (0, -1):
        while words and all(len(own) > 1 and own[end] == words[0][end] for own in words):
            for own in words:
                own.pop(end)
    return [set(own) for own in words]


def hub_split(name: str) -> str:
    """The split of a file that is named as the Hugging Face Hub names them, such as "train_sft". Otherwise empty."""
    return match[1] if (match := _HUB_FILE.match(name)) else ""


def shared_classes(splits: Mapping[str, Collection[str]]) -> list[str]:
    """The classes of all these splits, in sorted order."""
    spellings: dict[str, tuple[str, str]] = {}
    for split, names in splits.items():
        for name in names:
            other, where = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold(), (name, split))
            # Single letters may differ only in case: "a" and "A" are two classes of handwriting.
            if other != name and len(name) > 1 and not _any_has_both(splits.values(), name, other):
                raise DataError(
                    f"the class {other!a} of {where} and {name!a} of {split} differ only in case or Unicode form: "
                    "spell them alike, or open each with its classes=[...]"
                )
    return sorted(set[str]().union(*splits.values()))


def _any_has_both(splits: Iterable[Collection[str]], name: str, other: str) -> bool:
    return any(name in names and other in names for names in splits)
