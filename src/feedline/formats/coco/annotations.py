"""Turns an annotation file into flat arrays. Segmentations stay in the file, and only their byte ranges are kept."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np

from feedline.core.columns import Blobs
from feedline.core.errors import DataError
from feedline.core.ragged import Array, offsets_of
from feedline.formats.coco import masks
from feedline.formats.coco.text import Parsed, is_empty
from feedline.formats.common.detection import has_area
from feedline.formats.files.loose_files import packed
from feedline.storage.cache.indexes import Building, Index

Id = int | str
MAX_SIDE = 1 << 20
_NO_BOX = (np.nan,) * 4


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    height: int | None = None
    width: int | None = None
    coco_url: msgspec.Raw = msgspec.Raw()


class _Category(msgspec.Struct, gc=False):
    id: Id
    name: str = ""
    keypoints: tuple[Id, ...] | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id | None = None
    bbox: tuple[float | None, ...] | None = None
    iscrowd: int | bool | None = 0
    segmentation: msgspec.Raw = msgspec.Raw()
    keypoints: tuple[float | None, ...] | None = None
    area: Any = None
    caption: Any = None
    segments_info: msgspec.Raw = msgspec.Raw()


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []


class _Categories(msgspec.Struct):
    categories: list[_Category] = []


def index_annotations(building: Building, with_area: bool = False) -> Index:
    with _reading(building):
        return _index(Parsed(building.original.read_bytes(), _File), with_area)


def index_categories(building: Building) -> Index:
    with _reading(building):
        return Index(facts=_classes(Parsed(building.original.read_bytes(), _Categories).content.categories))


@contextmanager
def _reading(building: Building) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"{building.original} cannot be read as COCO annotations: {error}") from None


def _index(parsed: Parsed[_File], with_area: bool) -> Index:
    images, annotations, categories = parsed.content.images, parsed.content.annotations, parsed.content.categories
    if any(a.segments_info for a in annotations):
        raise ValueError(
            "it is a panoptic file, whose segments are the colours of PNG files, and Feedline does not read those. "
            "Open the instances file, or convert this one to that form"
        )
    ids = [image.id for image in images]
    owners = _numbers("image", ids, [a.image_id for a in annotations])
    names = packed(_name_in_url(image) if image.file_name is None else image.file_name for image in images)
    sizes = np.array([(image.height or 0, image.width or 0) for image in images], np.int64).reshape(-1, 2)
    if sizes.size and not 0 <= sizes.min() <= sizes.max() <= MAX_SIDE:
        raise ValueError(f"an image's height and width must be from 1 to {MAX_SIDE:,}")
    arrays = {"names": names.values, "name_offsets": names.offsets, "orig_size": sizes}

    if annotations and all(isinstance(a.caption, str) and a.category_id is None for a in annotations):
        kept = owners.argsort(kind="stable")
        captions = Blobs.from_rows([annotations[number].caption.encode() for number in kept.tolist()]).data
        arrays |= {"captions": captions.values, "caption_offsets": captions.offsets}
        facts: dict[str, Any] = {"classes": None}
    else:
        kept, of_objects = _objects(parsed, owners)
        arrays |= of_objects
        facts = _classes(categories)
        if skeletons := {category.keypoints for category in categories if category.keypoints}:
            facts["keypoint_names"] = (
                list(map(str, skeletons.pop())) if len(skeletons) == 1 else []
            )  # [] if categories differ
    if with_area:
        arrays["area"] = _areas(annotations, kept)
    arrays["object_offsets"] = offsets_of(np.bincount(owners[kept], minlength=len(images)))
    if all(type(number) is int for number in ids):
        arrays["image_id"] = np.array(ids, np.int64)
    else:
        facts["image_id"] = list(map(str, ids))
    return Index(arrays, facts)


def _areas(annotations: Sequence[_Annotation], kept: Array) -> Array:
    for number in kept.tolist():
        if type(annotations[number].area) not in (int, float):
            raise ValueError(f"annotations[{number}] has no number as its area: open it without area=True")
    return np.array([annotations[number].area for number in kept.tolist()], np.float32)


def _name_in_url(image: _Image) -> str:
    """LVIS gives only COCO's URL, which ends in the image's folder and name. Each of its splits has several folders."""
    if not (url := msgspec.json.decode(image.coco_url or b"null", type=str | None)):
        raise ValueError(f"the image with the id {image.id!r} has no file_name")
    return "/".join(url.split("/")[-2:])


def _classes(categories: Sequence[_Category]) -> dict[str, Any]:
    return {"classes": [c.name or str(c.id) for c in categories], "category_ids": [c.id for c in categories]}


def _objects(parsed: Parsed[_File], owners: Array) -> tuple[Array, dict[str, Array]]:
    """The annotations that are kept, in their images' order, and their columns."""
    annotations, listed = parsed.content.annotations, [category.id for category in parsed.content.categories]
    labels = _numbers("category", listed, [a.category_id for a in annotations])
    boxes = _boxes(annotations)
    # A box with a negative size is kept, so that reading its record raises an error that names it.
    kept = np.flatnonzero(has_area(boxes) | is_inverted(boxes))
    kept = kept[owners[kept].argsort(kind="stable")]
    arrays = {
        "boxes": boxes[kept],
        "labels": labels[kept],
        "iscrowd": np.array([bool(a.iscrowd) for a in annotations], bool)[kept],
    }
    if (spans := parsed.places([a.segmentation for a in annotations])).any():
        arrays["segmentations"] = spans[kept]
    if any(a.keypoints for a in annotations):
        arrays["keypoints"] = _keypoints([annotations[number].keypoints or () for number in kept.tolist()])
    return kept, arrays


def is_inverted(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] < boxes[:, :2]).any(axis=1))


def _boxes(annotations: Sequence[_Annotation]) -> Array:
    """Corners. An object that is given no box has the one around its segmentation, or else around its keypoints."""
    given = [a.bbox or _NO_BOX for a in annotations]
    if set(map(len, given)) - {len(_NO_BOX)}:
        number = next(number for number, box in enumerate(given) if len(box) != len(_NO_BOX))
        raise ValueError(f"annotations[{number}].bbox is not x, y, width and height")
    boxes = np.array(given, float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    # Exporters of masks or keypoints write four zeros for a box that they did not work out.
    for number in np.flatnonzero(np.isnan(boxes).any(axis=1) | ~boxes.any(axis=1)).tolist():
        own = annotations[number]
        if not is_empty(own.segmentation):
            try:
                points = masks.outline(own.segmentation)
            except DataError as error:
                raise ValueError(f"annotations[{number}] has no bbox, and {error}") from None
        else:
            (points,) = _keypoints([own.keypoints or ()])
            points = points[points[:, 2] > 0, :2]
        boxes[number] = (*points.min(axis=0), *points.max(axis=0)) if len(points) else np.nan
    if annotations and all(a.bbox is None for a in annotations) and np.isnan(boxes).all():
        raise ValueError("no annotation has a bbox, a segmentation, keypoints or a caption")
    return boxes.astype(np.float32)


def _numbers(kind: str, listed: Sequence[Id], used: Sequence[Id | None]) -> Array:
    """The place in `listed` of each id that is used. 7 and "7" are one id."""
    places: dict[Id | None, int] = {str(value): place for place, value in enumerate(listed)}
    if len(places) < len(listed):
        raise ValueError(f"two entries in its list have one {kind} id")
    try:
        places |= {value: places[str(value)] for value in set(used)}
    except KeyError as error:
        raise ValueError(f"an annotation has the {kind} id {error.args[0]}, which is not listed") from None
    return np.fromiter(map(places.__getitem__, used), np.int64, len(used))


def _keypoints(lists: Sequence[Sequence[float | None]]) -> Array:
    """(objects, points, 3). Where categories have different numbers of points, the rest are unlabelled."""
    longest = max(map(len, lists), default=0)
    if any(len(values) % 3 for values in lists) or longest * len(lists) > 64 * sum(map(len, lists)) + (1 << 26):
        raise ValueError("its keypoints are not even lists of x, y and visibility")
    points = np.zeros((len(lists), longest), np.float32)
    for row, values in zip(points, lists, strict=True):
        row[: len(values)] = values
    triples = points.reshape(len(lists), longest // 3, 3)
    triples[np.isnan(triples).any(axis=-1)] = 0
    return triples
