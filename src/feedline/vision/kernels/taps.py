"""Which source pixels make each output pixel along one axis, and with what weights. The filters are Pillow's."""

import math
from typing import Any

import numpy as np

from feedline.core.jit import brief_kernel, helper, inlined, kernel
from feedline.core.ragged import Array
from feedline.vision.geometry import EXTENT, FILTER, FLIPPED, HIGH, LENGTH, LOW, RESIZED, SOURCE, START, Filter
from feedline.vision.kernels.simd import WEIGHT_BITS

#: The one parameter of the cubic filter: Pillow's, and that of OpenCV and of torch without antialiasing.
SHARPNESS, ALIASED_SHARPNESS = -0.5, -0.75
_NONE, _NEAREST, _, _BICUBIC, _ALIASED_BILINEAR, _ALIASED_BICUBIC, _LANCZOS, _BOX, _HAMMING, _MIXED = map(int, Filter)
LANCZOS_LOBES = 3.0
#: What an output pixel's weights add up to, in the type that they are to have.
FLOAT_ONE, FIXED_POINT_ONE = np.float32(1), np.int32(1 << WEIGHT_BITS)


@inlined
def locate(window: Array, offset: int) -> Any:
    return window[START] + (window[LENGTH] - 1 - offset if window[FLIPPED] else offset)


@inlined
def _is_either(value: int, first: int, second: int) -> bool:
    """`in` with a tuple takes much longer to compile."""
    return (value == first) | (value == second)


@inlined
def _own_filter(axis: Array, resampling: int) -> Any:
    return axis[RESIZED, FILTER] if resampling == _MIXED else resampling


@inlined
def _scales(axis: Array, resampling: int) -> tuple[float, float, float]:
    """Source pixels per resized pixel, how much the filter is widened, and how far it then reaches."""
    step = axis[SOURCE, LENGTH] / axis[RESIZED, EXTENT]
    widening = 1.0 if _is_either(resampling, _ALIASED_BILINEAR, _ALIASED_BICUBIC) else max(step, 1.0)
    if _is_either(resampling, _NONE, _NEAREST) or (step == 1.0 and resampling != _ALIASED_BICUBIC):
        return step, widening, 0.5  # other taps weigh nothing
    if _is_either(resampling, _LANCZOS, _BOX):
        return step, widening, widening * (LANCZOS_LOBES if resampling == _LANCZOS else 0.5)
    return step, widening, widening * (2.0 if _is_either(resampling, _BICUBIC, _ALIASED_BICUBIC) else 1.0)


@inlined
def _span(axis: Array, centre: float, reach: float) -> tuple[int, int]:
    """The offsets in the source window that lie within `reach` of `centre`."""
    return max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), axis[SOURCE, LENGTH])


@inlined
def _cubic(distance: float, sharpness: float) -> float:
    if distance < 1.0:
        return ((sharpness + 2.0) * distance - (sharpness + 3.0)) * distance * distance + 1.0
    return (((distance - 5.0) * distance + 8.0) * distance - 4.0) * sharpness if distance < 2.0 else 0.0


@inlined
def _sinc(distance: float) -> float:
    return math.sin(math.pi * distance) / (math.pi * distance) if distance else 1.0


@inlined
def _weight(distance: float, resampling: int) -> float:
    if _is_either(resampling, _NONE, _NEAREST):
        return 1.0
    if _is_either(resampling, _BICUBIC, _ALIASED_BICUBIC):
        return _cubic(abs(distance), SHARPNESS if resampling == _BICUBIC else ALIASED_SHARPNESS)
    if resampling == _LANCZOS:
        return _sinc(distance) * _sinc(distance / LANCZOS_LOBES) if abs(distance) < LANCZOS_LOBES else 0.0
    if resampling == _HAMMING:
        return _sinc(distance) * (0.54 + 0.46 * math.cos(math.pi * distance)) if abs(distance) < 1.0 else 0.0
    if resampling == _BOX:
        return 1.0 if -0.5 < distance <= 0.5 else 0.0
    return max(1.0 - abs(distance), 0.0)


@helper
def source_range(axis: Array, resampling: int) -> tuple[int, int]:
    """The source pixels that the output depends on: never none, and never outside the image."""
    resampling = _own_filter(axis, resampling)
    step, _, reach = _scales(axis, resampling)
    source, resized = axis[SOURCE], axis[RESIZED]
    reach += resampling == _NEAREST  # its centres drift by rounding
    first = locate(source, _span(axis, (resized[LOW] + 0.5) * step, reach)[0])
    last = locate(source, _span(axis, (resized[HIGH] - 0.5) * step, reach)[1] - 1)
    low = min(max(min(first, last), source[LOW]), source[EXTENT] - 1)
    return low, max(min(max(first, last) + 1, source[HIGH]), low + 1)


@brief_kernel
def source_boxes(windows: Array, resampling: int, boxes: Array) -> None:
    """Fill `boxes` with the top, left, bottom and right of what each image's output depends on."""
    for image in range(len(windows)):
        for axis in range(2):
            boxes[image, axis], boxes[image, 2 + axis] = source_range(windows[image, axis], resampling)


@kernel
def taps_for(axis: Array, resampling: int, one: Any) -> tuple[int, int, Array, Array]:
    """The source range, and then `firsts` and `weights`.

    Output pixel i is `weights[i]` times the source pixels from `firsts[i]` on, counted within that range.
    `one` is FLOAT_ONE or FIXED_POINT_ONE.
    """
    resampling = _own_filter(axis, resampling)
    (low, high), length = source_range(axis, resampling), axis[RESIZED, LENGTH]
    # Rounding can add a pixel to a span, which only the box filter gives any weight.
    taps = min(int(np.ceil(2.0 * _scales(axis, resampling)[2])) + (resampling == _BOX), high - low)
    firsts, weights = np.empty(length, np.int64), np.empty((length, taps), type(one))
    _fill_taps(axis, resampling, low, high, one, firsts, weights)
    return low, high, firsts, weights


@helper
def _fill_taps(axis: Array, resampling: int, low: int, high: int, one: Any, firsts: Array, weights: Array) -> None:
    """It is in several parts, since Numba's time grows faster than a function's length."""
    step, widening, reach = _scales(axis, resampling)
    source, resized, taps = axis[SOURCE], axis[RESIZED], weights.shape[1]
    added_up = step / 2  # Pillow adds up its steps to find the nearest pixel, and the rounding decides ties
    for _ in range(resized[START]):
        added_up += step
    for offset in range(resized[LENGTH]):
        position = resized[START] + offset
        output = resized[LENGTH] - 1 - offset if resized[FLIPPED] else offset
        centre = (position + 0.5) * step
        span = (int(added_up), int(added_up) + 1) if resampling == _NEAREST else _span(axis, centre, reach)
        added_up += step if position >= 0 else 0.0
        first = max(min(min(locate(source, span[0]), locate(source, span[1] - 1)), high - taps), low)
        firsts[output] = first - low
        for tap in range(taps):
            weights[output, tap] = 0
        if resized[LOW] <= position < resized[HIGH]:
            shape = resampling, centre, 1.0 / widening
            _weigh(source, shape, _weighed_span(resampling, span, centre, reach), first, one, weights[output])


@inlined
def _weighed_span(resampling: int, span: tuple[int, int], centre: float, reach: float) -> tuple[int, int]:
    """The aliased bicubic filter repeats the edge, where the others leave out what is beyond it."""
    start = int(np.floor(centre - reach + 0.5))
    return (start, start + 2 * int(reach)) if resampling == _ALIASED_BICUBIC else span


@inlined
def _weigh(source: Array, shape: Any, span: tuple[int, int], first: int, one: Any, weights: Array) -> None:
    """One output pixel's `weights`, which are zeros so far, for the source pixels from `first` on."""
    (resampling, centre, narrowing), total = shape, 0.0
    is_fixed_point = not type(one)(0.5)  # a constant, as `isinstance` would be, which takes Numba longer
    for offset in range(span[0], span[1] if is_fixed_point else span[0]):
        total += _weight((offset - centre + 0.5) * narrowing, resampling)
    for offset in range(span[0], span[1]):
        weight = _weight((offset - centre + 0.5) * narrowing, resampling)
        total += 0.0 if is_fixed_point else weight
        pixel = locate(source, min(max(offset, 0), source[LENGTH] - 1))
        if max(first, source[LOW]) <= pixel < min(first + len(weights), source[HIGH]):
            # In fixed point each weight is rounded once, when it is already a share of the total.
            weights[pixel - first] += _rounded(weight / total * one) if is_fixed_point else weight
    for tap in range(0 if is_fixed_point else len(weights)):
        weights[tap] /= np.float32(total)


@inlined
def _rounded(value: float) -> Any:
    return np.trunc(value + np.copysign(0.5, value))
