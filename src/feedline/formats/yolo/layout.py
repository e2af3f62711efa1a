"""Finds a YOLO dataset's splits, its images and their label files. All names are relative to its root."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from feedline.core.errors import DataError
from feedline.formats.common.listing import listing
from feedline.formats.common.splits import is_named_for
from feedline.formats.common.target import Target
from feedline.formats.files.folders import names_in
from feedline.formats.files.kinds import IMAGE, TEXT_SUFFIX, stem_of
from feedline.formats.files.layouts import split_folders
from feedline.formats.files.loose_files import read_text, within
from feedline.formats.yolo.config import Config

#: The folders or lists of images, by split. A dataset with no splits has the one split "".
Splits = dict[str, list[str]]
_LABELS_FOR = {"images": "labels", "Images": "Labels"}
_LAST_IMAGES = re.compile(rf"(.*/|)({'|'.join(_LABELS_FOR)})(/.*|)", re.DOTALL)


def splits_by_folder(root: Path, folders: list[str]) -> Splits:
    """From "images/train" or "train/images". `folders` are the root's."""
    for images, labels in _LABELS_FOR.items():
        if images in folders and labels in folders:
            return {name: [f"{images}/{name}"] for name in split_folders(listing(root / images)[1])} or {"": [images]}
    places = ((name, f"{name}/{images}") for name in split_folders(folders) for images in _LABELS_FOR)
    found = {name: [place] for name, place in reversed(list(places)) if (root / place).is_dir()}
    return dict(sorted(found.items()))


def splits_by_config(root: Path, config: Config) -> Splits:
    """Those whose places are all found."""
    found = {split: [_found(root, config.start, e) for e in entries] for split, entries in config.splits.items()}
    return {split: list(filter(None, places)) for split, places in found.items() if all(places)}


def _found(root: Path, start: str, entry: str) -> str | None:
    """A config's paths are mostly those of its author's machine, so their first folders are dropped until one fits."""
    parts = _parts(entry)
    whole = parts if entry.startswith("/") else _parts(f"{start}/{entry}")
    shortest = min(len(parts), 2)  # "images" alone is not "val/images"
    tails = ("/".join(whole[at:]) for at in range(len(whole) - shortest + 1))
    return next((tail or "." for tail in tails if (root / tail).exists()), None)


def _parts(path: str) -> list[str]:
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..") and "\0" not in part]


def chosen_places(target: Target, by_config: Splits, by_folder: Splits) -> list[str]:
    present = by_folder if len(by_folder) > len(by_config) else by_config
    if target.split is None:
        if len({tuple(places) for places in present.values()}) > 1:
            raise target.choice_of(sorted(present, key=lambda name: "train" not in name))
        return next(iter(present.values()), ["."])
    for splits in (by_config, by_folder):
        if target.split in splits:
            return splits[target.split]
        if alike := [name for name in splits if is_named_for(target.split, name)]:
            if len(alike) > 1:
                raise target.choice_of(alike)
            return splits[alike[0]]
    if not any(present):
        target.check_no_split()
    raise target.choice_of(list(present))


def images_in(root: Path, places: Iterable[str], encoding: str) -> Iterator[str]:
    for place in places:
        if (root / place).is_dir():
            yield from names_in(IMAGE, root / place, prefix="" if place == "." else f"{place}/")
            continue
        for number, line in enumerate(read_text(root / place, encoding).split("\n"), 1):
            if line := line.strip():
                where = f"{root / place}, line {number}"
                if not IMAGE.names(line):
                    raise DataError(f"{where}: {line!r:.200} is not an image's path")
                yield within(root, posixpath.join(posixpath.dirname(place), line), where)


def label_folder(folder: str) -> str:
    """Its last "images" becomes "labels". With none, the labels lie beside the images."""
    match = _LAST_IMAGES.fullmatch(folder)
    return f"{match[1]}{_LABELS_FOR[match[2]]}{match[3]}" if match else folder


def label_files(root: Path, images: Iterable[str]) -> Iterator[str]:
    """Each image's label file, or "" if it has none."""

    @cache
    def labels_for(folder: str) -> dict[str, str]:
        folder = label_folder(folder) if (root / label_folder(folder)).is_dir() else folder
        names = listing(root / folder)[0] if (root / folder).is_dir() else []
        return {stem_of(name): posixpath.join(folder, name) for name in names if name.lower().endswith(TEXT_SUFFIX)}

    for image in images:
        folder, _, name = image.rpartition("/")
        yield labels_for(folder).get(stem_of(name), "")
