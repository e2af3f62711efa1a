"""The annotation columns (boxes, masks, keypoints and labels), and how they are updated when an image's pixels move."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.core.columns import Blobs, Column, Columns
from feedline.core.errors import DataError, RowError, UsageError, each
from feedline.core.op import Setting, allocator
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.schema import conform, field_of
from feedline.vision.execute import execute
from feedline.vision.images import DecodedImages, Images
from feedline.vision.objects import VISIBILITY, Objects
from feedline.vision.opened import holds_opened, open_images
from feedline.vision.passes import Fill
from feedline.vision.png_masks import PngMasks
from feedline.vision.program import Program

IMAGE, BOXES, MASKS, MASK, KEYPOINTS = "image", "boxes", "masks", "mask", "keypoints"
#: Columns that hold positions in the image, and so become wrong if its pixels move without them.
OF_OBJECTS = (BOXES, MASKS, KEYPOINTS)
#: A column called "mask" may be something else, such as an attention mask, so its values are checked as well.
TIED_TO_PIXELS = (*OF_OBJECTS, MASK)
AREA = "area"
#: Columns with one item for each object, which is dropped when the object is.
PER_OBJECT = ("labels", "iscrowd", "difficult", AREA)
#: A column whose lengths match the differing object counts of this many rows is taken to be per object.
MIN_ROWS_TO_INFER = 4


class Annotations:
    """Every column but the image, by role. Any that is not in TIED_TO_PIXELS has one item for each object."""

    def __init__(self, columns: Columns, setting: Setting, sizes: Array, orient: bool | None) -> None:
        self._columns, self._other, self._orient = columns, setting.other, orient
        self._boxes = packed(BOXES, columns[BOXES], 1, (4,)) if BOXES in columns else None
        self._keypoints, self._has_one_figure = None, False
        # Empty lists say nothing about the shape.
        if (axes := max(map(np.ndim, columns.get(KEYPOINTS, ())), default=0)) > 1:
            self._has_one_figure = axes == 2
            rows = [np.asarray(row)[None] for row in columns[KEYPOINTS]] if self._has_one_figure else columns[KEYPOINTS]
            self._keypoints = packed(KEYPOINTS, rows, 2, (2, 3))
        self.objects = Objects(self._boxes, self._keypoints, setting.metadata.get("keypoint_names"))
        self.objects.check_boxes(sizes)

    def after(self, program: Program, sizes: Array) -> Columns:
        """The annotation columns after `program` has been applied to images of these `sizes`."""
        files = PngMasks.of(self._columns[MASK]) if MASK in self._columns else None
        rest = {name: column for name, column in self._columns.items() if not (files and name == MASK)}
        moved = with_masks_decoded(rest, self._orient)
        per_object = [name for name in moved if name not in (MASK, KEYPOINTS if self._has_one_figure else "")]
        kept = None
        zooms = np.broadcast_to(self.objects.zooms, len(sizes))
        # The factor by which the objects' areas have changed: one for each image, or one for each object.
        growth: Any = None if self._keypoints is None else zooms
        if self._keypoints is not None:
            moved[KEYPOINTS] = self._moved_keypoints(self._keypoints)
            if not self._has_one_figure:
                still = self.objects.visible.any(axis=1) | ~self.objects.had_keypoints
                kept = Ragged(still, self._keypoints.offsets)
        for name in {MASK, MASKS} & moved.keys():
            masks = _as_masks(moved[name])
            if name == MASK or masks[0].ndim == 2:
                moved[name] = _moved_maps(name, masks, program, sizes)
                per_object = [other for other in per_object if other != name]
                continue
            moved[name] = planes = _moved_planes(MASKS, masks, program, sizes)
            if self._boxes is None:
                if any(pixel_pass.fill.masks for pixel_pass in program.passes):  # the padding is no part of an object
                    planes = _moved_planes(None, masks, program, sizes)
                before, now = ([np.count_nonzero(row, axis=(1, 2)) for row in rows] for rows in (masks, planes))
                kept = Ragged.from_rows([(new > 0) | (old == 0) for old, new in zip(before, now, strict=True)])
                growth = [new / np.maximum(old, 1) for old, new in zip(before, now, strict=True)]
        if files:
            moved[MASK] = _moved(MASK, files, np.arange(len(sizes)), program, sizes, program.fixed_size)
        if self._boxes is not None:
            moved[BOXES] = Ragged(self.objects.boxes.astype(np.float32), self._boxes.offsets)
            kept = Ragged(self.objects.kept, self._boxes.offsets)
            growth = Ragged(self.objects.shares * zooms[self.objects.box_rows], self._boxes.offsets)
        if AREA in moved and growth is not None:
            moved[AREA] = _ragged_if_numbers(each(_scaled_areas, moved[AREA], growth))
        if kept is None:
            return moved
        if not kept.values.all():
            self._check_none_left_out(kept.lengths)
        return moved | {name: _only(name, moved[name], kept) for name in per_object}

    def _check_none_left_out(self, counts: Array) -> None:
        """Raise if a column that was not given to the op seems to have one item for each object."""
        if len(counts) < MIN_ROWS_TO_INFER or counts.min() == counts.max():
            return
        for name, column in self._other.items():
            is_listed = isinstance(column, list) and all(map(_has_items, column))
            lengths = column.lengths if isinstance(column, Ragged) else list(map(len, column if is_listed else ()))
            if np.array_equal(lengths, counts):
                raise UsageError(f"{name!r} has an item for each object, and objects are being dropped: add it to on=")

    def _moved_keypoints(self, before: Ragged) -> Column:
        points = self.objects.keypoints.astype(np.float32)
        if points.shape[-1] > VISIBILITY:
            points[~self.objects.visible] = 0  # as COCO marks those that are not labelled
        return points if self._has_one_figure else Ragged(points, before.offsets)


def _scaled_areas(areas: Any, growth: Any) -> Any:
    if np.asarray(areas).dtype.kind not in "iuf" or np.ndim(areas) < np.ndim(growth):  # not the objects' areas
        return areas
    if np.ndim(growth) and len(areas) != len(growth):
        raise _miscounted(AREA, len(areas), len(growth))
    return np.float32(np.multiply(areas, growth))


def _has_items(row: Any) -> bool:
    return isinstance(row, list) or getattr(row, "ndim", 0) > 0


def packed(name: str, column: Column, axes: int, widths: Sequence[int]) -> Ragged:
    """The column as a Ragged of objects. Each object has `axes` axes, and the last one's size is among `widths`."""
    if isinstance(column, np.ndarray) and column.ndim > 1:
        rows = _evenly_ragged(column)
    elif isinstance(column, Ragged) and column.shapes is None and not isinstance(column.values, Ragged):
        rows = column
    else:
        arrays = [np.asarray(row) for row in column]
        filled = [array for array in arrays if array.size] or [a for a in arrays if a.ndim > axes][:1]
        if len({array.shape[1:] for array in filled}) > 1 or not all(array.ndim for array in arrays):
            raise UsageError(f"the objects in {name!r} differ in shape")
        values = np.concatenate(filled) if filled else np.empty((0, *[widths[-1]] * axes), np.float32)
        rows = Ragged(values, offsets_of([len(array) if array.size else 0 for array in arrays]))
    if rows.values.ndim != axes + 1 or rows.values.shape[-1] not in widths or rows.dtype.kind not in "iuf":
        wanted = "(objects, 4), as xyxy" if name == BOXES else "(objects, keypoints, 2 or 3)"
        raise UsageError(f"{name} must be numbers shaped {wanted}, not {(None, *rows.values.shape[1:])}")
    return rows


def _evenly_ragged(rows: Array) -> Ragged:
    count, objects, *shape = rows.shape
    return Ragged(rows.reshape(count * objects, *shape), np.arange(count + 1) * objects)


def with_masks_decoded(columns: Columns, orient: bool | None) -> Columns:
    """Decode any mask files to their stored values, so that a palette image gives its indices.

    `orient` is Decode's. It is None if the image came decoded, and then a PIL image stays as it is, like the image.
    """
    decoded = {}
    for name in {MASK, MASKS} & columns.keys():
        column = columns[name]
        if isinstance(column, Blobs) or isinstance(column[0], bytes) or (orient is not None and holds_opened(column)):
            masks = open_images(column, None, orient is not False).whole()
            decoded[name] = [mask[..., 0] if mask.shape[2] == 1 else mask for mask in masks]
    return columns | decoded


def _as_masks(column: Column) -> list[Array]:
    masks = [np.asarray(mask) for mask in column]
    return [mask.reshape(0, 0, 0) if mask.shape == (0,) else mask for mask in masks]


def _moved_maps(role: str, masks: list[Array], program: Program, sizes: Array) -> Column:
    """Move masks of which each image has one."""
    # The size of its image tells where the channels of a mask are.
    planar = masks[0].shape[:2] != tuple(sizes[0]) if masks[0].shape[1:] == tuple(sizes[0]) else None
    return _moved(role, DecodedImages(masks, planar), np.arange(len(masks)), program, sizes, program.fixed_size)


def _moved_planes(role: str | None, masks: list[Array], program: Program, sizes: Array) -> Ragged:
    """Move masks of which each object has one."""
    if any(mask.ndim != 3 for mask in masks):
        raise UsageError("masks must be shaped (objects, H, W), or (H, W) for one mask of the whole image")
    shapes = np.column_stack([list(map(len, masks)), program.sizes])
    planes = [plane for mask in masks for plane in mask]
    values = np.empty(0, masks[0].dtype if masks[0].shape[1] else np.uint8)
    if planes:
        owners = np.repeat(np.arange(len(masks)), shapes[:, 0])
        moved = _moved(role, DecodedImages(planes), owners, program, sizes, None)
        values = moved.values if isinstance(moved, Ragged) else moved
    return Ragged(values, offsets_of(shapes.prod(axis=1)), shapes)


def _moved(
    role: str | None, masks: Images, rows: Array, program: Program, sizes: Array, size: tuple[int, int] | None
) -> Array | Ragged:
    """Apply the geometry of `program` to masks. `rows` has each mask's image. Padding is the fill for `role`, or 0."""
    if (differ := (masks.sizes != sizes[rows]).any(axis=1)).any():
        number = int(differ.argmax())
        (height, width), (image_height, image_width) = masks.sizes[number], sizes[rows[number]]
        raise RowError(
            int(rows[number]), DataError(f"a mask is {width}x{height}, and its image {image_width}x{image_height}")
        )
    own = Program(masks)
    for pixel_pass in program.passes:
        fill = {MASK: pixel_pass.fill.mask, MASKS: pixel_pass.fill.masks, None: 0.0}[role]
        if masks.dtype.kind in "iu" and not np.iinfo(masks.dtype).min <= int(fill) <= np.iinfo(masks.dtype).max:
            raise UsageError(
                f"a {masks.dtype} mask cannot hold the fill {fill:g}: "
                f"give each its own, as with fill={{'image': {pixel_pass.fill.image[0]:g}, {role!r}: 0}}"
            )
        own.passes += filter(None, [pixel_pass.for_masks(rows, masks.channels, masks.dtype, Fill((fill,)))])
    own.sizes = program.sizes[rows]
    return execute(own.finish(), masks, size, allocator(len(rows)))


def _only(name: str, column: Column, kept: Ragged) -> Column:
    """`column` without the objects that are not `kept`."""
    if isinstance(column, np.ndarray):
        if column.ndim == 1:
            return column  # such as one label for the whole image
        column = _evenly_ragged(column)
    if not isinstance(column, Ragged):
        return _ragged_if_numbers(each(lambda row, wanted: _only_in_row(name, row, wanted), column, kept))
    if (differ := column.lengths != kept.lengths).any():
        raise RowError(row := int(differ.argmax()), _miscounted(name, column.lengths[row], kept.lengths[row]))
    if kept.values.all():
        return column
    offsets = offsets_of(kept.values)[kept.offsets]
    if column.shapes is None:
        nested = isinstance(column.values, Ragged)
        return Ragged(
            column.values.take(np.flatnonzero(kept.values)) if nested else column.values[kept.values], offsets
        )
    rows = [row[kept.values[start:stop]] for row, (start, stop) in zip(column, pairwise(kept.offsets), strict=True)]
    return Ragged.from_rows(rows, column.shapes.shape[1])


def _only_in_row(name: str, row: Any, kept: Array) -> Any:
    if np.isscalar(row):
        return row
    if len(row) != len(kept):
        raise _miscounted(name, len(row), len(kept))
    return [item for item, keep in zip(row, kept, strict=True) if keep] if isinstance(row, list | tuple) else row[kept]


def _ragged_if_numbers(rows: list[Any]) -> Column:
    """Make numeric rows Ragged, so that the column's form does not depend on which records lose an object."""
    field = field_of(rows)
    if not (field.is_numeric and field.shape):
        return rows
    return conform("", rows, replace(field, shape=(None, *field.shape[1:])))


def _miscounted(name: str, items: int, objects: int) -> DataError:
    return DataError(f"{name!r} has {items} items for {objects} objects")
