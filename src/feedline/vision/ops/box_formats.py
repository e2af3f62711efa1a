"""ConvertBoundingBoxFormat, which changes how boxes are written and moves no pixel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core.columns import Blobs, Column, Columns, Names
from feedline.core.errors import RowError, UsageError, check_choice, quoted
from feedline.core.op import CORNERS, Allocate, Op, Setting
from feedline.core.ragged import Array, Ragged
from feedline.vision.annotations import BOXES, IMAGE, TIED_TO_PIXELS, packed
from feedline.vision.images import sizes_of
from feedline.vision.objects import Objects
from feedline.vision.opened import headers_of
from feedline.vision.ops.arguments import spelling

#: For each format, its two pairs of numbers as weighted sums of the box's two corners.
_FROM_CORNERS = {
    CORNERS: np.array([[1, 0], [0, 1.0]]),
    "xywh": np.array([[1, 0], [-1, 1.0]]),
    "cxcywh": np.array([[0.5, 0.5], [-1, 1]]),
}


class ConvertBoundingBoxFormat(Op):
    """Convert boxes between formats, as float32. Other ops take xyxy in pixels, so convert to that first, or last.

    Args:
        format: "xyxy" (two corners), "xywh" (the first corner and the size, as in COCO) or "cxcywh" (the centre and
            the size, as in DETR and YOLO), or torchvision's enum.
        old_format: The format that the boxes have now.
        normalized: Whether to give them as fractions of the image's width and height, as DETR and YOLO do.
        old_normalized: Whether they are such fractions now.

    Example:
        >>> sample = {"image": np.zeros((40, 80, 3), np.uint8), "boxes": [[0, 10, 40, 30]]}
        >>> V.ConvertBoundingBoxFormat("cxcywh", normalized=True)(sample)["boxes"].tolist()
        [[0.25, 0.5, 0.5, 0.5]]
    """

    default_column = BOXES

    def __init__(
        self, format: Any, old_format: Any = "xyxy", normalized: bool = False, old_normalized: bool = False
    ) -> None:
        self.format, self.old_format = spelling(format).lower(), spelling(old_format).lower()
        check_choice("format", self.format, _FROM_CORNERS)
        check_choice("old_format", self.old_format, _FROM_CORNERS)
        self.normalized, self.old_normalized = bool(normalized), bool(old_normalized)
        if (self.format, self.normalized) == (self.old_format, self.old_normalized):
            raise UsageError(f"this converts {self.format} to itself: give old_format=, the format that the boxes have")
        self._weights = _FROM_CORNERS[self.format] @ np.linalg.inv(_FROM_CORNERS[self.old_format])
        self.takes_other_boxes = (self.old_format, self.old_normalized) != (CORNERS, False)
        self._needs_sizes = self.normalized != self.old_normalized
        self.other_default_columns = (IMAGE,) if self._needs_sizes else ()

    def box_format_after(self, before: str | None) -> str:
        if before not in (None, old := _described(self.old_format, self.old_normalized)):
            raise UsageError(
                f"{self.name} takes boxes that are {old}, but the ops before it leave them as {before}: "
                f"correct old_format and old_normalized, or convert to {CORNERS} before any op that moves pixels"
            )
        return _described(self.format, self.normalized)

    def roles_of(self, on: Names, given: Names | None) -> Names:
        roles = given or on
        if BOXES not in roles and roles[0] not in (IMAGE, *TIED_TO_PIXELS) and roles[1:] in ((), (IMAGE,)):
            roles = (BOXES, *roles[1:])
        if BOXES not in roles:
            raise UsageError(f'{self.name} needs the boxes: give map on=["image", "boxes"]')
        if IMAGE not in roles and roles[0] not in TIED_TO_PIXELS:
            roles = (IMAGE, *roles[1:])
        if self._needs_sizes and IMAGE not in roles:
            raise UsageError(f'{self.name} needs the image\'s size: give map on=["image", "boxes"]')
        return roles

    def check_inputs(self, own: Columns, roles: Names | None, other: Columns) -> None:
        if padded := [name for name in own if f"{name}_length" in other]:
            raise UsageError(f"{self.name} would take the padding in {quoted(padded)} for data: map before batch")

    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        if self._needs_sizes:
            raise UsageError(f"{self.name} needs the image's size: call it on a dict of {IMAGE!r} and {BOXES!r}")
        return self.apply_together({BOXES: column}, keys, allocate, Setting())[BOXES]

    def apply_together(self, columns: Columns, keys: Sequence[Array], allocate: Allocate, setting: Setting) -> Columns:
        given = columns[BOXES]
        has_one_each = isinstance(given, np.ndarray) and given.ndim == 2 and given.size > 0
        boxes = packed(BOXES, np.asarray(given)[:, None] if has_one_each else given, 1, (4,))
        pairs = self._weights @ boxes.values.reshape(-1, 2, 2)
        if self._needs_sizes:
            sizes = _sizes_of(columns[IMAGE])
            if not self.takes_other_boxes:
                Objects(boxes, None).check_boxes(sizes)
            frames = np.repeat(sizes[:, None, ::-1], boxes.lengths, axis=0)
            pairs = pairs / frames if self.normalized else pairs * frames
        values = pairs.reshape(-1, 4).astype(np.float32)
        converted = values.reshape(given.shape) if isinstance(given, np.ndarray) else Ragged(values, boxes.offsets)
        return columns | {BOXES: converted}


def _described(format: str, normalized: bool) -> str:
    return f"normalized {format}" if normalized else format


def _sizes_of(images: Column) -> Array:
    if not (isinstance(images, Blobs) or isinstance(images[0], bytes)):
        return sizes_of(images)
    headers = headers_of(images, orient=True)
    for row, turn in headers.turns().items():
        if turn.transposed:
            cause = "the image's orientation tag turns it, so Decode decides its size: convert the boxes after Decode"
            raise RowError(row, UsageError(cause))
    return headers.sizes
