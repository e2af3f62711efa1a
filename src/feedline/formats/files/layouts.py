"""Folders whose subfolders are not classes: splits, or images beside their masks and annotations."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from feedline.core.errors import UsageError, quoted
from feedline.formats.common.listing import listing
from feedline.formats.common.splits import SPLITS, is_training, pattern_of
from feedline.formats.common.suffixes import TABLES, plain_stem, suffix_of
from feedline.formats.files.kinds import stem_of

#: Folders of inputs, never classes: the names used by YOLO, VOC, ADE20K, Cityscapes and MMSegmentation.
_INPUTS = re.compile(r"images|imgs|jpegimages|leftimg8bit|img_dir")
#: These may also be classes, so they mean inputs only alone, or beside a folder of annotations that is named alike.
_LIKELY_INPUTS = re.compile(r"(?<![a-z])(images?|imgs?|rgb|frames|videos|audio|wavs|clips)(?![a-z])")
ANNOTATIONS = re.compile(
    r"(?<![a-z])(masks?|labels?|annotations?|ann(_dir)?|seg|segmentations?|gt|ground[-_ ]?truth)(?![a-z])"
)
_MASK_ENDING = re.compile(r"[-_. ](masks?|seg|segmentation|gt|labels?)$", re.IGNORECASE)
#: Of files that describe another's pixels.
_MAP_ENDING = re.compile(
    rf"{_MASK_ENDING.pattern}|[-_. ](depth|disp(arity)?|normals?|alpha|matte|trimap|instances?|semantic|anno)$",
    re.IGNORECASE,
)
#: With more subfolders than this, all are classes, even those called "train" or "test".
MAX_PARTS = 16


class NotClassesError(UsageError):
    """The subfolders of `folder`, which is `opened` or lies in it, are the parts of a dataset.

    `inputs` is the one with its images or sounds. If `is_in_each`, every subfolder of `opened` has such parts.
    """

    def __init__(self, opened: Path, folder: Path, parts: Sequence[str], inputs: str, is_in_each: bool = False) -> None:
        super().__init__(
            f"{opened} is not a folder of classes, for {'it' if folder == opened else folder} holds "
            f"{quoted(parts[:8])}. If it is, list them in classes="
        )
        self.folder, self.inputs, self.is_in_each, self.is_alone = folder, inputs, is_in_each, len(parts) == 1

    def __reduce__(self) -> tuple[type[UsageError], tuple[str]]:
        return UsageError, (str(self),)


def split_folders(names: Sequence[str]) -> list[str]:
    """Those of a folder's subfolders that are splits. A lone "train" among other names is a class."""
    words = {name.lower() for name in names}
    if words <= SPLITS.keys() or ("train" in words and {word.rstrip("0123456789") for word in words} <= SPLITS.keys()):
        return list(names)
    if len(names) > MAX_PARTS:
        return []
    patterns = Counter(map(pattern_of, names))
    trained = {pattern_of(name) for name in names if is_training(name)}
    return [name for name in names if (pattern := pattern_of(name)) in trained and patterns[pattern] > 1]


def inputs_among(names: Sequence[str]) -> str | None:
    """The subfolder that holds the inputs, if these are the parts of a dataset and not its classes."""
    if len(names) > MAX_PARTS:
        return None
    annotated = {ANNOTATIONS.sub("/", name.lower()) for name in names if ANNOTATIONS.search(name.lower())}
    for name in names:
        pattern = _LIKELY_INPUTS.sub("/", name.lower())
        if _INPUTS.fullmatch(name.lower()) or pattern in annotated or (pattern == "/" and len(names) == 1):
            return name
    return None


def check_are_classes(folder: Path, names: Sequence[str], names_in: Callable[[Path], Iterator[str]]) -> None:
    """Raise unless the subfolders `names` are classes. `names_in` lists a folder's files."""
    if inputs := inputs_among(names) or _beside_masks(folder, names, names_in):
        raise NotClassesError(folder, folder, names, inputs)
    if splits := split_folders(names):
        raise UsageError(f"{folder} holds the splits {quoted(splits)}: open one, as with split={splits[0]!r}")
    # The parts may lie further down: in a folder that only wraps the dataset, or in every class's folder.
    inner, is_in_each = folder / names[0], len(names) > 1
    tables = {plain_stem(name) for name in listing(inner)[0] if suffix_of(name) in TABLES}
    if {"train", "test"} <= tables:
        raise UsageError(f"{inner} is no class, but a dataset with splits: fl.open({str(inner)!r}, split='train')")
    while len(parts := listing(inner)[1]) == 1 and not is_in_each and any(names_in(inner / parts[0])):
        inner /= parts[0]
    # Classes are read rightly as long as none of their annotations would pass for an input.
    annotations = (
        name for name in parts if _holds_annotations(name) and (not is_in_each or any(names_in(inner / name)))
    )
    if (inputs := inputs_among(parts)) is not None and any(annotations):
        raise NotClassesError(folder, inner, parts, inputs, is_in_each)


def check_no_masks_among(folder: Path, names: Sequence[str]) -> None:
    """Raise if many of these images are the masks of others, as "1_mask.png" is of "1.jpg"."""
    by_stem = {stem_of(name): name for name in names}
    endings = ((stem, match) for stem in by_stem if (match := _MAP_ENDING.search(stem)))
    pairs = [(by_stem[own], by_stem[stem]) for stem, match in endings if (own := stem[: match.start()]) in by_stem]
    if pairs and 4 * len(pairs) > len(names):
        image, mask = pairs[0]
        places = {"image": f"*{image[len(stem_of(image)) :]}", "mask": f"*{mask[len(stem_of(image)) :]}"}
        raise UsageError(
            f"{folder} holds masks among its images, such as {mask!r}. To pair them: fl.open({places!r}, "
            f"root={str(folder)!r}). If all are images, pass labels=False, or list the folders in classes="
        )


def check_no_dataset_within(folder: Path, firsts: Sequence[str], classes: Sequence[str]) -> None:
    """Raise if a subfolder holds the whole dataset, or a copy of it. `firsts` has the first file of each."""
    own = set(firsts)
    for name, _, rest in (first.partition("/") for first in firsts if first.count("/") > 1):
        inner = folder / name
        if len(firsts) > 2 and rest in own and {*classes} - {name} <= {*listing(inner)[1]}:
            raise UsageError(
                f"{folder} holds its classes again in {name!r}, which would be one more: fl.open({str(inner)!r}). "
                "If it is a class, list them all in classes="
            )
        if len(classes) == 1:
            for _ in range(rest.count("/")):
                if len(parts := listing(inner)[1]) > 1:
                    raise UsageError(
                        f"{folder} would have the one class {name!r}, with {quoted(parts[:8])} in it. If those are the "
                        f"classes or splits: fl.open({str(inner)!r}). If not, pass labels=False, or classes=[{name!r}]"
                    )
                inner /= parts[0]


def _holds_annotations(name: str) -> bool:
    return bool(ANNOTATIONS.search(name.lower())) or name.startswith(("Segmentation", "gtFine"))


def _beside_masks(folder: Path, names: Sequence[str], names_in: Callable[[Path], Iterator[str]]) -> str | None:
    """A subfolder of any name, with a PNG or the like for each of its files in "masks", or in "<its name>_masks"."""
    if len(names) > MAX_PARTS:
        return None
    pairs = [(own, name) for name in names if (own := _MASK_ENDING.sub("", name)) != name and own in names]
    masks = [name for name in names if ANNOTATIONS.fullmatch(name.lower()) and name.lower() != "ann"]  # a name too
    if len(masks) == 1 and not any(masks[0].lower() in name.lower() for name in {*names} - {*masks}):
        pairs += [(name, masks[0]) for name in names if name not in masks]

    @cache
    def keys(name: str, are_masks: bool) -> set[str]:
        files = list(names_in(folder / name))
        if are_masks and any(file.lower().endswith((".jpg", ".jpeg")) for file in files):
            return set()
        return {_MASK_ENDING.sub("", stem_of(file)) for file in files}

    return next((own for own, name in pairs if keys(name, True) and keys(name, True) == keys(own, False)), None)
