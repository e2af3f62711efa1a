"""Turns an annotation file into flat arrays. Segmentations stay in the file, and only their places are kept."""

import codecs
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from feedline.core.errors import DataError
from feedline.core.ragged import Array, offsets_of
from feedline.formats.detection import has_area
from feedline.formats.image_files import packed
from feedline.storage.indexes import Building, Index

Id = int | str
MAX_SIDE = 1 << 20
_NO_SEGMENTATION = (b"", b"[]", b"null")


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    height: int
    width: int


class _Category(msgspec.Struct, gc=False):
    id: Id
    name: str = ""
    keypoints: tuple[Id, ...] | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    iscrowd: int | bool | None = 0
    segmentation: msgspec.Raw = msgspec.Raw()
    keypoints: tuple[float, ...] | None = None


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []


def index_annotations(building: Building) -> Index:
    text = building.original.read_bytes()
    body = memoryview(text)[len(codecs.BOM_UTF8) if text.startswith(codecs.BOM_UTF8) else 0 :]
    try:
        content = msgspec.json.decode(body, type=_File, strict=False)
        return _index(content, text)
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"{building.original} cannot be read as COCO annotations: {error}") from None


def _index(content: _File, text: bytes) -> Index:
    images, annotations = content.images, content.annotations
    owners = _numbers("image", [image.id for image in images], [a.image_id for a in annotations])
    labels = _numbers(
        "category", [category.id for category in content.categories], [a.category_id for a in annotations]
    )
    boxes = np.array([a.bbox for a in annotations], float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    kept = np.flatnonzero(has_area(boxes.astype(np.float32)))
    kept = kept[owners[kept].argsort(kind="stable")]

    names = packed(image.file_name for image in images)
    sizes = np.array([(image.height, image.width) for image in images], np.int64).reshape(-1, 2)
    if sizes.size and not 0 < sizes.min() <= sizes.max() <= MAX_SIDE:
        raise ValueError(f"an image's height and width must be from 1 to {MAX_SIDE:,}")
    arrays = {
        "names": names.values,
        "name_offsets": names.offsets,
        "orig_size": sizes,
        "object_offsets": offsets_of(np.bincount(owners[kept], minlength=len(images))),
        "boxes": boxes[kept].astype(np.float32),
        "labels": labels[kept],
        "iscrowd": np.array([bool(a.iscrowd) for a in annotations], bool)[kept],
    }
    if (spans := _places([a.segmentation for a in annotations], text)).any():
        arrays["segmentations"] = spans[kept]
    if any(a.keypoints for a in annotations):
        arrays["keypoints"] = _keypoints([annotations[number].keypoints or () for number in kept.tolist()])
    ids = [image.id for image in images]
    facts: dict[str, Any] = {"classes": [category.name or str(category.id) for category in content.categories]}
    if figures := {category.keypoints for category in content.categories if category.keypoints}:
        facts["keypoint_names"] = list(map(str, figures.pop())) if len(figures) == 1 else []  # or no one list fits all
    if all(type(number) is int for number in ids):
        arrays["image_id"] = np.array(ids, np.int64)
    else:
        facts["image_id"] = list(map(str, ids))
    return Index(arrays, facts | {"category_ids": [category.id for category in content.categories]})


def _numbers(kind: str, listed: Sequence[Id], used: Sequence[Id]) -> Array:
    """The place in `listed` of each id that is used. 7 and "7" are one id."""
    places: dict[Id, int] = {str(value): place for place, value in enumerate(listed)}
    if len(places) < len(listed):
        raise ValueError(f"two entries in its list have one {kind} id")
    try:
        places |= {value: places[str(value)] for value in set(used)}
    except KeyError as error:
        raise ValueError(f"an annotation has the {kind} id {error.args[0]}, which is not listed") from None
    return np.fromiter(map(places.__getitem__, used), np.int64, len(used))


def _places(parts: Sequence[msgspec.Raw], text: bytes) -> Array:
    """The start and size in `text` of each part, which is a view of it."""
    from pyarrow import py_buffer

    base = py_buffer(text).address
    spans = np.zeros((len(parts), 2), np.int64)
    spans[:, 1] = [0 if len(part) < 5 and bytes(part) in _NO_SEGMENTATION else len(part) for part in parts]
    spans[:, 0] = [py_buffer(part).address - base for part in parts]
    spans[spans[:, 1] == 0] = 0
    return spans


def _keypoints(lists: Sequence[Sequence[float]]) -> Array:
    """(objects, points, 3). Where categories have different numbers of points, the rest are unlabelled."""
    longest = max(map(len, lists), default=0)
    if any(len(values) % 3 for values in lists) or longest * len(lists) > 64 * sum(map(len, lists)) + (1 << 26):
        raise ValueError("its keypoints are not even lists of x, y and visibility")
    points = np.zeros((len(lists), longest), np.float32)
    for row, values in zip(points, lists, strict=True):
        row[: len(values)] = values
    return points.reshape(len(lists), longest // 3, 3)
