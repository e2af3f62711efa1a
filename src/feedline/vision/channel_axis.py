"""Decides whether each image of a column has its channels first or last."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from feedline.core.columns import Column
from feedline.core.errors import RowError, UsageError
from feedline.core.image_layout import Trust, given_layouts, is_planar, trust
from feedline.core.pictures import is_pil_image
from feedline.core.ragged import Array, Ragged
from feedline.vision.kernels.simd import RGB

USUAL_CHANNELS = (1, RGB, 4)


def planar_by_shape(shape: tuple[int, ...]) -> bool | None:
    """For an image or a clip. None if the channels could be at either end."""
    if len(shape) < 3:
        return False
    first, last = shape[-3], shape[-1]
    if last in USUAL_CHANNELS:
        return None if first in USUAL_CHANNELS and shape[-3:] != (1, 1, 1) else False
    return first in USUAL_CHANNELS or first < last


def _planar_if_clear(shape: tuple[int, ...]) -> bool | None:
    """As `planar_by_shape`, but an unusual number of channels must stand out from the height and the width."""
    if len(shape) > 2 and shape[-3] not in USUAL_CHANNELS and shape[-1] not in USUAL_CHANNELS:
        (short, long), middle = sorted((shape[-3], shape[-1])), shape[-2]
        if not (2 * short <= min(long, middle) or short < long == middle):
            return None
    return planar_by_shape(shape)


def planar_rows(column: Column, arrays: Array | Sequence[Any], default: bool | None = None) -> list[bool]:
    """Whether each row has its channels first. `arrays` are the rows as arrays. Without a `default`, doubt is an error.

    The layout that the step before left decides if it is certain. If not, a row's own shape or type decides first, then
    the other rows, that layout, and earlier rows.
    """
    left, trusted = is_planar.get(), trust.get()
    if left is not None and trusted is Trust.CERTAIN:
        if isinstance(arrays, np.ndarray):
            return [left and arrays.ndim > 3] * len(arrays)
        return [left and getattr(array, "ndim", 0) > 2 for array in arrays]
    if trusted is Trust.NONE and default is None and getattr(arrays[0], "ndim", 0) > 3:
        cause = (
            f"a function has left a clip shaped {tuple(arrays[0].shape)}, which may start with its frames or with its "
            'channels. If the frames are first, start the ops after it with ToCHW(old_layout="CHW"). '
            "If not, transpose the clip after the last op"
        )
        raise RowError(0, UsageError(cause))
    found = _planar_alone(column, arrays)
    earlier = given_layouts.get()
    earlier = {} if earlier is None else earlier
    own = arrays[:1] if isinstance(arrays, np.ndarray) else arrays
    for row, (planar, array) in enumerate(zip(found, own, strict=False)):
        shape: tuple[int, ...] = getattr(array, "shape", ())
        if planar is None or len(shape) < 3:
            continue
        ends = earlier.setdefault(planar, set())
        if default is None and planar is _planar_if_clear(shape):
            ends.update(its_ends := ((-3, shape[-3]), (-1, shape[-1])))
            # If images of both layouts have one length at the same end, they may all have their channels there.
            is_disputed = not earlier.get(not planar, set()).isdisjoint(its_ends)
            if is_disputed or (trusted is Trust.LIKELY and left is (not planar)):
                raise _doubt(row, shape)
    if None not in found:
        return found
    others = {planar for planar, array in zip(found, arrays, strict=True) if getattr(array, "ndim", 0) > 2} - {None}
    for known in (_only(others), left, _only(earlier), _planar_by_storage(column), default):
        if known is not None:
            return [known if planar is None else planar for planar in found]
    # A tiny RGB image is common, and a channels-first grey or RGBA image that is three pixels wide is not.
    shapes = {row: arrays[row].shape for row, planar in enumerate(found) if planar is None}
    for row, shape in shapes.items():
        if shape[-1] != RGB or shape[-3] == RGB:
            raise _doubt(row, shape)
    return list(map(bool, found))


def _doubt(row: int, shape: tuple[int, ...]) -> RowError:
    cause = (
        f"an image shaped {tuple(shape[-3:])} may have its channels first or last: start the ops with "
        'ToHWC(old_layout="HWC") if they are last, or with ToCHW(old_layout="CHW") if they are first'
    )
    return RowError(row, UsageError(cause))


def _only(layouts: Iterable[bool]) -> bool | None:
    found = tuple(layouts)
    return found[0] if len(found) == 1 else None


def _planar_alone(column: Column, arrays: Array | Sequence[Any]) -> list[Any]:
    """What each row's own shape or type says, which is None where they leave it open."""
    if isinstance(arrays, np.ndarray):
        shared = _planar_if_clear(arrays.shape[1:])
        return [_planar_by_strides(arrays[0]) if shared is None else shared] * len(arrays)
    found = [_planar_if_clear(getattr(array, "shape", ())) for array in arrays]
    if set(found) == {False}:
        return found
    values = column if isinstance(column, list) else arrays
    # Tensors have their channels first, unless the others show that these were made from arrays as they were.
    of_tensors = {planar for planar, value in zip(found, values, strict=True) if hasattr(value, "untyped_storage")}
    for row, value in enumerate(values):
        if is_pil_image(value):
            found[row] = False
        elif found[row] is None:
            found[row] = of_tensors != {None, False} if hasattr(value, "untyped_storage") else _planar_by_strides(value)
    return found


def _planar_by_strides(image: Any) -> bool | None:
    if isinstance(image, np.ndarray) and image.shape[-3] > 1:
        first, middle, last = map(abs, image.strides[-3:])
        if 0 < first < last <= middle:  # as `transpose(2, 0, 1)` leaves them
            return True
        if 0 < middle < first < last and image.shape[-2] > 1:  # as `transpose(1, 2, 0)` does
            return False
    return None


def _planar_by_storage(column: Column) -> bool | None:
    """A column of images of many sizes, stored with one length for the last axis, has its channels there."""
    if not isinstance(column, Ragged) or column.shapes is None or column.values.ndim != 2:
        return None
    varies = (column.shapes != column.shapes[0]).any(axis=0)
    return None if varies[-1] and not varies[-2] else False
