"""The line that opens a folder whose subfolders are not classes. One that pairs files is tried first."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline.core.errors import FeedlineError
from feedline.formats.common.listing import listing
from feedline.formats.common.splits import is_training
from feedline.formats.common.target import Target
from feedline.formats.files.folders import names_in
from feedline.formats.files.kinds import Kind
from feedline.formats.files.layouts import ANNOTATIONS, MAX_PARTS, NotClassesError, split_folders
from feedline.formats.files.pairs import open_pairs

#: The masks of VOC, Cityscapes and Oxford's pets, which lie beside other annotations.
_USUAL_MASKS = ("SegmentationClass", "gtFine", "gtCoarse", "annotations/trimaps")
_VOC_SPLITS = {"SegmentationClass": "ImageSets/Segmentation", "Annotations": "ImageSets/Main"}


def advice_for(kind: Kind, target: Target, refusal: NotClassesError) -> str:
    root, inputs = refusal.folder, refusal.inputs
    splits = split_folders(listing(root / inputs)[1])
    split = (target.split or next(filter(is_training, splits), splits[0])) if splits else None

    def locate(place: Any) -> Target:
        return Target(root / place, (), split, target.cache)

    for column, own, partner in _pairings(kind, root, inputs):
        places = {kind.column: own, column: partner}
        ids = partner in _VOC_SPLITS and f"{_VOC_SPLITS[partner]}/{target.split or 'train'}.txt"
        if refusal.is_in_each:
            root, places = target.path, {name: f"*/{place}/*" for name, place in places.items()}
        attempts: list[dict[str, Any]] = [{"ids": ids}] if ids and (root / ids).is_file() else []
        for options in [*attempts, {}, {"unpaired": "skip"}]:
            with suppress(FeedlineError):
                open_pairs(places, locate, **options)
                given = {"root": str(root)} | ({"split": split} if split else {}) | options
                arguments = ", ".join(f"{name}={value!r}" for name, value in given.items())
                return f"To pair each {kind.column} file with its {column}: fl.open({places!r}, {arguments})"
        root = refusal.folder
    folder = root / inputs / split if split else root / inputs
    if refusal.is_in_each:
        return f"To open {inputs!r} alone: fl.open({ {kind.column: f'*/{inputs}/*'}!r}, root={str(target.path)!r})"
    if refusal.is_alone and "/" in next(names_in(kind, folder), ""):
        return f"If the classes are one level down: fl.open({str(folder)!r})"
    return f"To open {inputs!r} without annotations: fl.open({str(folder)!r}, labels=False)"


def _pairings(kind: Kind, root: Path, inputs: str) -> Iterator[tuple[str, str, str]]:
    """The partner's column, and the places of the inputs and the partners, likeliest first."""
    named = [name for name in listing(root)[1][:MAX_PARTS] if name != inputs and ANNOTATIONS.search(name.lower())]
    named.sort(key=lambda name: not name.startswith(inputs))
    for name in dict.fromkeys([*(name for name in _USUAL_MASKS if (root / name).is_dir()), *named]):
        if name.startswith("gt") and any(own.endswith("_labelIds.png") for own in names_in(kind, root / name)):
            yield "mask", inputs, f"{name}/*_labelIds.png"
        elif any(names_in(kind, root / name)):
            yield "mask", inputs, name
        elif files := listing(root / name)[0]:
            suffix = os.path.splitext(files[0])[1][1:].lower()
            yield "text" if suffix == "txt" else suffix or "file", inputs, name
    if any(name.endswith("_seg.png") for name in names_in(kind, root / inputs)):  # the whole of ADE20K
        yield "mask", f"{inputs}/*.jpg", f"{inputs}/*_seg.png"
