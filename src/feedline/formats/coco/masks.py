"""Segmentations as (H, W) uint8 masks."""

import re
from typing import Any

import msgspec
import numpy as np

from feedline.core.errors import DataError, needs_extra
from feedline.core.ragged import Array

#: Compressed run lengths have five bits in each character, counted from "0", with flags for "more" and for the sign.
FIRST_CHARACTER, MORE, SIGN, BITS = 48, 0x20, 0x10, 5
MAX_SHIFT = 60
#: The most that one image's masks may take.
MAX_BYTES = 4 << 30
#: pycocotools allocates by the length of a polygon's edges, so its points must be near the image.
MAX_OVERSHOOT = 4
#: Some exporters leave out the list around an object's only polygon.
_LONE_POLYGON = re.compile(rb"\[\s*[-\d]")


class _Runs(msgspec.Struct):
    size: tuple[int, int]
    counts: list[int] | str


def draw(segmentation: Any, mask: Array) -> None:
    """Fill `mask` from the JSON text of polygons or of runs."""
    height, width = mask.shape
    if isinstance(shape := _parsed(segmentation), _Runs):
        if shape.size != (height, width):
            raise DataError(f"a mask is {shape.size[1]}x{shape.size[0]}, and its image {width}x{height}")
        counts: Any = shape.counts
    else:
        counts = _runs_of_polygons(shape, height, width)
    runs = _runs(counts, height, width)
    mask[:] = np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs).reshape(width, height).T


def outline(segmentation: Any) -> Array:
    """Points (x, y) that have the same bounding box as the segmentation."""
    if not isinstance(shape := _parsed(segmentation), _Runs):
        return np.array([value for points in shape for value in points[: len(points) // 2 * 2]]).reshape(-1, 2)
    height = shape.size[0]
    ends = np.cumsum(_runs(shape.counts, *shape.size), dtype=np.int64)
    spans = ends[: len(ends) // 2 * 2].reshape(-1, 2)
    xs, ys = np.divmod(spans[spans[:, 0] < spans[:, 1]] - (0, 1), max(height, 1))
    ys[xs[:, 0] < xs[:, 1]] = 0, height - 1  # a run that goes on in the next column touches both edges
    return np.stack([np.add(xs, (0, 1)), np.add(ys, (0, 1))], axis=-1).reshape(-1, 2)


def _parsed(segmentation: Any) -> list[list[float]] | _Runs:
    try:
        if _LONE_POLYGON.match(segmentation):
            segmentation = b"[%b]" % bytes(segmentation)
        shape = msgspec.json.decode(segmentation, type=list[list[float]] | _Runs, strict=False)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DataError(f"a segmentation is damaged: {error}") from None
    return shape if isinstance(shape, _Runs) else [points for points in shape if len(points) >= 6]


def _runs(counts: list[int] | str, height: int, width: int) -> list[int]:
    runs = _decompressed(counts) if isinstance(counts, str) else counts
    if min(runs, default=0) < 0 or sum(runs) != height * width:
        raise DataError("a mask's runs do not add up to its size")
    return runs


def _runs_of_polygons(polygons: list[list[float]], height: int, width: int) -> Any:
    """By pycocotools, whose rasteriser is the definition that every benchmark scores against."""
    if not polygons:
        return [height * width]
    if any(len(points) % 2 or max(map(abs, points)) > MAX_OVERSHOOT * max(height, width) for points in polygons):
        raise DataError("a polygon has half a point, or one far outside its image")
    with needs_extra("COCO's polygon masks"):
        from pycocotools import mask
    return mask.merge(mask.frPyObjects(polygons, height, width))["counts"].decode()


def _decompressed(text: str) -> list[int]:
    runs: list[int] = []
    value = shift = 0
    for code in (byte - FIRST_CHARACTER for byte in text.encode()):
        value = value | (code & (MORE - 1)) << shift
        shift = min(shift + BITS, MAX_SHIFT)
        if not code & MORE:
            # From the fourth on, each is given as its difference from the run two before.
            runs.append(value - (1 << shift if code & SIGN else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
