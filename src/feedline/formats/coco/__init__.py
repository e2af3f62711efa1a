"""COCO's annotation files: boxes, crowd flags, masks and keypoints, or captions."""

import mmap
import os
import re
from functools import partial
from pathlib import Path

from feedline.core.errors import DataError, UsageError, quoted
from feedline.core.source import Source
from feedline.formats.common.listing import listing
from feedline.formats.common.target import Target, as_path
from feedline.formats.files.archives import ArchivePath
from feedline.storage.cache.entries import on_disk

#: A folder with more JSON files than this has one for each image, and is not searched for COCO annotations.
MAX_CANDIDATES = 32
_IMAGES = re.compile(rb'"images"\s*:\s*\[')


def _is_coco(path: Path) -> bool:
    if not path.name.lower().endswith(".json") or not path.is_file() or not path.stat().st_size:
        return False
    if isinstance(path, ArchivePath):
        return _has_cocos_keys(path.read_bytes())
    with on_disk(path) as name, name.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
        return _has_cocos_keys(text)


def _has_cocos_keys(text: bytes | mmap.mmap) -> bool:
    def has(*keys: str) -> bool:
        return all(text.find(f'"{key}"'.encode()) >= 0 for key in keys)

    # Either list is enough. Otherwise a truncated file would be missed, and its folder opened as plain images.
    if (at := text.find(b'"images"')) >= 0 and _IMAGES.search(text, at):
        return has("file_name") or has("categories")
    return has("annotations", "image_id", "bbox")


def _candidates(target: Target) -> list[Path]:
    if not target.is_folder:
        return [] if target.entries else [target.path]
    inner = target.path / "annotations"
    listings = [(target.path, target.listing[0]), (inner, listing(inner)[0] if inner.is_dir() else [])]
    files = [folder / name for folder, names in listings for name in names if name.lower().endswith(".json")]
    return files if len(files) <= MAX_CANDIDATES else []


def detect(target: Target) -> bool:
    return any(map(_is_coco, _candidates(target)))


def open(target: Target, root: str | os.PathLike[str] | None = None, area: bool = False) -> Source:
    """`root` is the folder of images, if it is not in one of the usual places. `area` adds each object's own."""
    from feedline.formats.coco.annotations import index_annotations, index_categories
    from feedline.formats.coco.numbering import numbered_as, training_file
    from feedline.formats.coco.reader import Coco

    files = [path for path in _candidates(target) if not target.is_folder or _is_coco(path)]
    if not files:
        raise DataError(f"{target} holds no COCO annotations")
    # The official download has captions and keypoints beside the instances.
    files = target.of_split([path for path in files if path.name.startswith("instances")] or files)
    if len(files) > 1:
        raise UsageError(f"{target} holds {quoted(path.name for path in files)}: open one of those files")
    kind = "coco records with area" if area else "coco records"
    (index,) = target.cache.get(kind, files, partial(index_annotations, with_area=area))
    if index.facts["classes"] and (training := training_file(files[0])):
        index = numbered_as(index, *target.cache.get("coco categories", [training], index_categories))
    return Coco(files[0], index, None if root is None else as_path(root))
