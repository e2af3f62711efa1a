"""Finds masks among columns that the user has not marked as masks, so that no op corrupts or misaligns them."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from feedline.core.columns import Column, Columns, Names
from feedline.core.errors import UsageError
from feedline.core.pictures import mask_words_in
from feedline.vision import pillow
from feedline.vision.annotations import IMAGE, MASK, MASKS


class Picture(NamedTuple):
    """What can be told about an image-like value without decoding it."""

    #: Its height and width, the shorter first.
    sides: list[int]
    is_file: bool
    is_float: bool
    is_grey_levels: bool
    #: Its type is one that photographs do not have: palette indices, booleans or wide integers.
    holds_classes: bool
    #: Conversion to 8-bit grey or colour would change its values.
    needs_stored_values: bool = False


def picture_in(column: Column) -> Picture | None:
    """Describe the column's first row, or return None if that does not look like an image."""
    if (isinstance(column, np.ndarray) and column.ndim < 3) or not len(column):
        return None
    value: Any = next(iter(column))
    if isinstance(value, bytes | Image.Image):
        header = pillow.read_header(value) if isinstance(value, bytes) else pillow.Header(value.size, value.mode)
        if header is None:
            return None
        sides, mode = sorted(header.size), header.mode
        return Picture(
            sides, isinstance(value, bytes), mode == "F", mode == "L", mode in ("1", "P", "I"), mode[0] in "PI"
        )
    if len(shape := getattr(value, "shape", ())) < 2:
        return None
    dtype = np.asarray(value).dtype
    sides = sorted(max(pairwise(shape), key=math.prod))
    is_grey = dtype == np.uint8 and sum(side > 1 for side in shape) == 2
    return Picture(sides, False, dtype.kind == "f", is_grey, dtype.kind == "b" or dtype.name in ("int32", "int64"))


def mask_in(name: str, column: Column, image: Column) -> Picture | None:
    """The column's Picture, if its name and its values both suggest a mask."""
    is_named_so, may_be = mask_words_in(name)
    if not (is_named_so or may_be) or (picture := picture_in(column)) is None:
        return None
    if is_named_so or picture.holds_classes:
        return picture
    beside = picture_in(image)
    return picture if picture.is_grey_levels and beside and not (beside.is_grey_levels or beside.is_float) else None


def covers(picture: Picture, image: Column) -> bool:
    """Whether `picture` can show the same scene as `image`, and is not just a table with two axes."""
    return picture.is_file or ((beside := picture_in(image)) is not None and picture.sides == beside.sides)


def masks_among(columns: Columns, image: Column) -> Columns:
    """Those of `columns` that are masks of `image`."""
    found = ((name, mask_in(name, column, image)) for name, column in columns.items())
    return {name: columns[name] for name, mask in found if mask and (name in (MASK, MASKS) or covers(mask, image))}


def how_to_name(name: str, on: Names, roles: Names | None) -> str:
    """Advice for an error message: the `on=` that makes the column `name` a mask."""
    pairs = zip(roles or (IMAGE, *on[1:]), on, strict=True)
    by_role = {IMAGE: IMAGE} | {role: column for role, column in pairs if column != name}
    free = [role for role in ((name,) if name in (MASK, MASKS) else ()) + (MASK, MASKS) if role not in by_role]
    if not free:
        return f"stack it with {by_role[MASK]!r}, as another channel"
    by_role[free[0]] = name
    return f"give map on={list(by_role) if list(by_role) == list(by_role.values()) else by_role!r}"


def left_behind(op: str, name: str, advice: str) -> UsageError:
    return UsageError(
        f"{op} moves pixels, so {name!r} would no longer match the image: {advice}. "
        "If it does not describe the image's pixels, rename it first"
    )
