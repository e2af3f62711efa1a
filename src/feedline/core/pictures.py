"""Recognises PIL images, masks and lists of crops, without importing Pillow or torch."""

import re
import sys
from functools import lru_cache
from typing import Any

import numpy as np

from feedline.core.errors import RowError, UsageError

_IMAGE_AXES = 3
_MASK_WORDS = re.compile(
    r"(?<![a-z])(mask|label|annotation|seg|segmap|segmentation|semantic|panoptic|trimap)s?(?![a-z])"
)
#: These name the second of two photographs as often as they name a mask.
_DOUBTFUL_WORDS = re.compile(r"(?<![a-z])(target|gt)s?(?![a-z])")
#: The types of pixels whose white is not 255.
_OTHER_DEPTHS = {"uint16", "int16", "int32", "float16", "float32", "float64"}


class Crops(list[Any]):
    """A batch of lists of crops, as torch collates them: an array for each place in the list, with a row for each."""


def is_pil_image(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def has_palette(value: Any) -> bool:
    return is_pil_image(value) and value.mode in ("P", "PA")


def check_no_palette(images: list[Any]) -> None:
    """As an array, such an image would be its palette's indices."""
    for row, image in enumerate(images):
        if has_palette(image):
            advice = 'map vision.Decode() for its colours, or Decode("UNCHANGED") for its indices'
            raise RowError(row, UsageError(f"the image is a PIL image with a palette: {advice}"))


@lru_cache(maxsize=1024)
def mask_words_in(name: str) -> tuple[bool, bool]:
    """Whether a column's name has a word that names a mask, and whether it has one that may."""
    return bool(_MASK_WORDS.search(name.lower())), bool(_DOUBTFUL_WORDS.search(name.lower()))


def may_name_mask(name: str) -> bool:
    return any(mask_words_in(name))


def check_bit_depth(name: str, images: Any, dtype: str) -> None:
    """In a wider type, an 8-bit image would be nearly black, and `ToTensor` would no longer scale it."""
    others = _OTHER_DEPTHS if dtype == "uint8" else {"uint8"} if dtype in _OTHER_DEPTHS else set()
    for row, image in enumerate(images if isinstance(images, list) else images[:1]):
        if (own := _type_of(image)) in others and not may_name_mask(name):
            cause = (
                f"column {name!r} holds {own} pixels here and {dtype} ones elsewhere, whose scales differ. "
                'Give them one scale, with Decode() or ToDtype("float32", scale=True). '
                f"If they have one already, use .cast({{{name!r}: {np.promote_types(own, dtype).name!r}}})"
            )
            raise RowError(row, UsageError(cause))


def _type_of(image: Any) -> str:
    if is_pil_image(image):
        return _name_of(np.dtype(sys.modules["PIL.ImageMode"].getmode(image.mode).typestr))
    return _name_of(getattr(image, "dtype", None))


@lru_cache(maxsize=64)
def _name_of(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def may_be_crops(value: Any) -> bool:
    """Whether it is a list of images that is no array: they are torch's, or they differ in both height and width."""
    if not isinstance(value, list | tuple) or len(value) < 2:
        return False
    if all(hasattr(item, "untyped_storage") and item.ndim >= _IMAGE_AXES for item in value):
        return True
    if not all(isinstance(item, np.ndarray) or hasattr(item, "untyped_storage") for item in value):
        return False
    shapes = {tuple(item.shape) for item in value}
    return len(set(map(len, shapes))) == 1 and sum(len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True)) > 1
