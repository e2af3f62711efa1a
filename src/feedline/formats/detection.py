"""The columns that every detection dataset has."""

import io
from typing import Any

import numpy as np

from feedline.core.columns import Sample
from feedline.core.errors import DataError
from feedline.core.ragged import Array
from feedline.core.schema import Field, Schema

FIELDS: Schema = {
    "image_id": Field("int64"),
    "orig_size": Field("int64", (2,)),  # height, width
    "boxes": Field("float32", (None, 4)),
    "labels": Field("int64", (None,)),
    "iscrowd": Field("bool", (None,)),
}
ORIENTATION_TAG = 0x0112
#: EXIF orientations from this one on swap the width and height.
FIRST_TRANSPOSED = 5
_START_OF_JPEG = b"\xff\xd8"
_UPRIGHT_SEGMENT = b"\xff\xe1\0\x22Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x01\0\0\0\0\0\0"


def has_area(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] > boxes[:, :2]).all(axis=1) & np.isfinite(boxes).all(axis=1))


def from_unit_boxes(image: Any, boxes: Array, labels: Array, **per_object: Array) -> Sample:
    """The columns for an encoded or decoded image whose boxes are fractions of its size."""
    size = image.shape[:2] if isinstance(image, np.ndarray) else stored_size_and_orientation(image)[0]
    boxes = np.asarray(boxes, np.float32).reshape(-1, 4) * np.array(size[::-1] * 2, np.float32)
    kept = has_area(boxes)
    per_object = {"labels": labels, "iscrowd": np.zeros(len(boxes), bool)} | per_object
    image = image if isinstance(image, np.ndarray) else as_annotated(image, size)
    return {"image": image, "orig_size": size, "boxes": boxes[kept]} | {n: v[kept] for n, v in per_object.items()}


def stored_size_and_orientation(image: Any) -> tuple[tuple[int, int], int]:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(image), formats=("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")) as opened:
            orientation = opened.getexif().get(ORIENTATION_TAG) if opened.format in ("JPEG", "MPO") else None
            return (opened.height, opened.width), orientation if isinstance(orientation, int) else 1
    except Exception as error:  # Pillow's plugins raise all kinds
        raise DataError(f"the image's header cannot be read: {error}") from None


def as_annotated(image: Any, size: tuple[int, int]) -> Any:
    """A JPEG, marked upright if its EXIF tag would turn it away from the (height, width) that it was annotated at."""
    if image[:2] != _START_OF_JPEG or size[0] == size[1] or b"Exif\0" not in bytes(image[: 1 << 17]):
        return image
    stored, orientation = stored_size_and_orientation(image)
    return (
        _START_OF_JPEG + _UPRIGHT_SEGMENT + image[2:] if orientation >= FIRST_TRANSPOSED and stored == size else image
    )
