"""Changes of colour, on levels from 0 to 255 or floats from 0 to 1. The formulas are Pillow's, but for hue.

They are plain loops in float32, for the compiler to vectorise. Writing to a level drops the fraction, as Pillow does.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from feedline.core.jit import copy_items, helper, inlined, kernel
from feedline.core.ragged import Array
from feedline.vision.kernels.buffers import HEIGHT, WIDTH, start_of
from feedline.vision.kernels.simd import RGB


class Edit(IntEnum):
    """A change of colour, for `Program.recolour`. The meaning of its amount is:

    - BRIGHTNESS, CONTRAST, SATURATION, SHARPNESS: a factor, where 1 changes nothing.
    - HUE: a fraction of the colour wheel, from -0.5 to 0.5.
    - POSTERIZE: the number of high bits to keep.
    - SOLARIZE: the value from which pixels are inverted.
    - SOLARIZE_ADD: what is added to the values in the darker half of the range.
    - BLUR: the radius of Pillow's `ImageFilter.GaussianBlur`.
    - NONE, AUTOCONTRAST, EQUALIZE: the amount is ignored.
    """

    NONE = 0
    BRIGHTNESS = 1
    CONTRAST = 2
    SATURATION = 3
    HUE = 4
    SHARPNESS = 5
    POSTERIZE = 6
    SOLARIZE = 7
    AUTOCONTRAST = 8
    EQUALIZE = 9
    SOLARIZE_ADD = 10
    BLUR = 11


_NONE, _BRIGHTNESS, _CONTRAST, _SATURATION, _HUE, _SHARPNESS, _POSTERIZE, _SOLARIZE = map(int, list(Edit)[:8])
_AUTOCONTRAST, _EQUALIZE, _SOLARIZE_ADD, _BLUR = map(int, list(Edit)[8:])
_F = np.float32
LEVELS, WHITE = 256, 255.0
#: ITU-R 601 luma, in steps that float32 holds exactly.
LUMA_STEPS = 1 << 16
_RED, _GREEN, _BLUE = (_F(weight / LUMA_STEPS) for weight in (19595, 38470, 7471))
#: Sharpness moves away from the mean of a 3x3 square, in which the middle counts this many times.
MIDDLE_WEIGHT = 5
#: The colour wheel's sectors. Red is at 0, green at 2 and blue at 4.
SECTORS = _F(6)
SPAN_PIXELS = 256
#: The luma of this many floats, of up to 32 each, adds up within an int32.
SUMMED_PIXELS = 1024
#: Stops float error from rounding a whole level down. It is smaller than any real fraction of a level.
NUDGE = 1 / 1024
#: Pillow's Gaussian blur is this many box blurs along each axis, whose weights are whole multiples of 1 / BOX_STEPS.
BOX_BLURS, BOX_STEPS = 3, 1 << 24


@kernel
def recolour(
    pixels: Array, regions: Array, channels: int, white: Any, edits: Array, amounts: Array, out: Array
) -> None:
    """Apply each image's row of `edits` in turn, with its row of `amounts`."""
    for image in range(len(regions)):
        start, stride = start_of(regions, image), regions[image, WIDTH] * channels
        stop, left = start + regions[image, HEIGHT] * stride, 0
        for edit in edits[image]:
            left += _applies(edit, channels)
        source, own = pixels[start:stop], out[start:stop]
        if not left:
            copy_items(source, 0, own, 0, len(own))
        # An in-place loop is not vectorised, so the edits alternate between two buffers, and end in `out`.
        spare = np.empty(len(own) if left > 1 else 0, out.dtype)
        for slot in range(edits.shape[1]):
            if _applies(edits[image, slot], channels):
                target, left = own if left % 2 else spare, left - 1
                _edit(source, stride, channels, edits[image, slot], amounts[image, slot], white, target)
                source = target


@inlined
def _applies(edit: int, channels: int) -> bool:
    return (edit != _NONE) & ((channels == RGB) | (edit != _SATURATION) & (edit != _HUE))


@kernel
def _edit(pixels: Array, stride: int, channels: int, edit: int, amount: Any, white: Any, out: Array) -> None:
    if edit == _BRIGHTNESS:
        _scale_about(pixels, _F(0), amount, white, out)
    elif edit == _CONTRAST:
        _scale_about(pixels, _mean_luma(pixels, channels, white), amount, white, out)
    elif edit == _SATURATION:
        _saturate(pixels, amount, white, out)
    elif edit == _HUE:
        _turn_hue(pixels, amount, white, out)
    elif edit == _SHARPNESS:
        _sharpen(pixels, stride, channels, amount, white, out)
    elif edit == _POSTERIZE:
        _posterize(pixels, amount, white, out)
    elif edit == _SOLARIZE:
        _solarize(pixels, amount, white, out)
    elif edit == _SOLARIZE_ADD:
        _lift_shadows(pixels, amount, white, out)
    elif edit == _BLUR:
        _blur_by_boxes(pixels, stride, channels, amount, white, out)
    elif edit == _AUTOCONTRAST:
        _stretch(pixels, channels, white, out)
    else:
        _equalize(pixels, channels, white, out)


@kernel
def grey(pixels: Array, channels: int, white: Any, out: Array) -> None:
    """Three channels to one, or one to three."""
    if channels == RGB:
        for pixel in range(len(out)):
            red, green, blue = _rgb(pixels, pixel)
            out[pixel] = luma_of(red, green, blue, white)
    else:
        for pixel in range(len(pixels)):
            out[RGB * pixel] = out[RGB * pixel + 1] = out[RGB * pixel + 2] = pixels[pixel]


@inlined
def _rgb(pixels: Array, pixel: int) -> Any:
    at = np.uint64(RGB * pixel)  # unsigned, or each access would check for a negative index
    return _F(pixels[at]), _F(pixels[at + np.uint64(1)]), _F(pixels[at + np.uint64(2)])


@inlined
def _set_rgb(pixels: Array, pixel: int, red: Any, green: Any, blue: Any) -> None:
    at = np.uint64(RGB * pixel)
    pixels[at], pixels[at + np.uint64(1)], pixels[at + np.uint64(2)] = red, green, blue


@inlined
def _rounded(value: Any, white: Any) -> Any:
    return np.floor(value + _F(0.5)) if white > 1 else value


@inlined
def _clipped(value: Any, high: Any) -> Any:
    value = value if value > 0 else _F(0)
    return value if value < high else high


@inlined
def luma_of(red: Any, green: Any, blue: Any, white: Any) -> Any:
    return _rounded(unrounded_luma(red, green, blue), white)


@inlined
def unrounded_luma(red: Any, green: Any, blue: Any) -> Any:
    return _RED * red + _GREEN * green + _BLUE * blue


@inlined
def _blend(base: Any, value: Any, factor: Any, white: Any) -> Any:
    return _clipped(base + factor * (value - base), white)


@helper
def _scale_about(pixels: Array, base: Any, factor: Any, white: Any, out: Array) -> None:
    for item in range(len(pixels)):
        out[item] = _blend(base, _F(pixels[item]), factor, white)


@helper
def _mean_luma(pixels: Array, channels: int, white: Any) -> Any:
    total, count, steps = 0, len(pixels) // channels, _F(1 if white > 1 else LUMA_STEPS)
    for start in range(0, count, SUMMED_PIXELS):
        part = np.int32(0)  # a sum of floats is not vectorised, and one of int64 fills half as many lanes
        if channels == RGB:
            for pixel in range(start, min(start + SUMMED_PIXELS, count)):
                red, green, blue = _rgb(pixels, pixel)
                part = np.int32(part + np.int32(luma_of(red, green, blue, white) * steps))
        else:
            for pixel in range(start, min(start + SUMMED_PIXELS, count)):
                part = np.int32(part + np.int32(_F(pixels[np.uint64(pixel)]) * steps))
        total += int(part)
    return _F(_rounded(total / (count * np.float64(steps)), white))


@helper
def _saturate(pixels: Array, factor: Any, white: Any, out: Array) -> None:
    for pixel in range(len(pixels) // RGB):
        red, green, blue = _rgb(pixels, pixel)
        luma = luma_of(red, green, blue, white)
        red, green = _blend(luma, red, factor, white), _blend(luma, green, factor, white)
        _set_rgb(out, pixel, red, green, _blend(luma, blue, factor, white))


@helper
def _turn_hue(pixels: Array, turns: Any, white: Any, out: Array) -> None:
    """Exactly, as torchvision does for tensors. Pillow's 8-bit hues would lose several levels."""
    for pixel in range(len(pixels) // RGB):
        red, green, blue = _rgb(pixels, pixel)
        most, least = (red, green) if red > green else (green, red)
        most, least = most if most > blue else blue, least if least < blue else blue
        chroma = most - least
        lean = green - blue if most == red else blue - red if most == green else red - green
        sector = _F(0) if most == red else _F(2) if most == green else _F(4)
        hue = sector + lean / (chroma if chroma > 0 else _F(1)) + turns * SECTORS
        red = _rounded(most - chroma * _fading(hue), white)
        green = _rounded(most - chroma * _fading(hue - _F(2)), white)
        _set_rgb(out, pixel, red, green, _rounded(most - chroma * _fading(hue - _F(4)), white))


@inlined
def _fading(hue: Any) -> Any:
    """A channel is full within a sector of its own hue, and gone from two sectors away."""
    distance = abs(hue - SECTORS * np.floor(hue * (_F(1) / SECTORS) + _F(0.5)))
    return _clipped(distance - _F(1), _F(1))


@helper
def _sharpen(before: Array, stride: int, channels: int, factor: Any, white: Any, out: Array) -> None:
    """The outermost pixels stay as they are."""
    count = stride - 2 * channels
    copy_items(before, 0, out, 0, len(out))
    for row in range(stride, len(out) - stride, stride):
        above, level, below, own = before[row - stride :], before[row:], before[row + stride :], out[row + channels :]
        for item in range(count):
            left, middle, right = np.uint64(item), np.uint64(item + channels), np.uint64(item + 2 * channels)
            total = _F(above[left]) + _F(above[middle]) + _F(above[right]) + _F(level[left]) + _F(level[right])
            total += _F(below[left]) + _F(below[middle]) + _F(below[right]) + _F(MIDDLE_WEIGHT) * _F(level[middle])
            smooth = _rounded(total * _F(1 / (8 + MIDDLE_WEIGHT)), white)
            own[item] = _blend(smooth, _F(level[middle]), factor, white)


@helper
def _posterize(pixels: Array, bits: Any, white: Any, out: Array) -> None:
    if pixels.itemsize == 1:
        kept = np.uint8(0xFF00 >> min(max(int(bits), 0), 8))
        for item in range(len(pixels)):
            out[item] = np.uint8(pixels[item]) & kept
        return
    steps = _F(1 << int(bits))
    step = _F((LEVELS if white > 1 else 1) / steps)
    for item in range(len(pixels)):
        out[item] = _clipped(np.floor(_F(pixels[item]) * (_F(1) / step)), steps - _F(1)) * step


@helper
def _solarize(pixels: Array, threshold: Any, white: Any, out: Array) -> None:
    own_type = pixels.dtype.type  # uint8 fits four times as many values in a vector
    top, least = own_type(white), own_type(_clipped(np.ceil(threshold), white) if white > 1 else threshold)
    inverts = threshold <= white
    for item in range(len(pixels)):
        out[item] = own_type(top - pixels[item]) if inverts & (pixels[item] >= least) else pixels[item]


@helper
def _lift_shadows(pixels: Array, added: Any, white: Any, out: Array) -> None:
    for item in range(len(pixels)):
        value = _F(pixels[item])
        out[item] = _clipped(value + added, white) if value + value < white else value


@kernel
def _blur_by_boxes(pixels: Array, stride: int, channels: int, sigma: Any, white: Any, out: Array) -> None:
    """Each box has an equal share of the variance, for which the pixel beyond each of its ends counts in part."""
    variance = np.float64(sigma) ** 2 / BOX_BLURS
    reach = int((np.sqrt(12 * variance + 1) - 1) / 2)
    part = (2 * reach + 1) * (3 * variance - reach * (reach + 1)) / (6 * ((reach + 1) ** 2 - variance))
    inner = int(_F(BOX_STEPS) / _F(2 * _F(reach + part) + 1))
    weights = inner / BOX_STEPS, (BOX_STEPS - (2 * reach + 1) * inner) // 2 / BOX_STEPS
    copy_items(pixels, 0, out, 0, len(out))
    for size, step in ((stride, channels), (len(out), stride)):  # each row, and then all the columns at once
        padded, sums = np.empty(size + 2 * (reach + 1) * step, _F), np.empty(size, _F)
        for start in range(0, len(out), size):
            for _ in range(BOX_BLURS):
                _box_blur(out[start : start + size], step, reach, weights, white, padded, sums)


@helper
def _box_blur(line: Array, step: int, reach: int, weights: Any, white: Any, padded: Array, sums: Array) -> None:
    """Neighbours are `step` items apart, and the ends are repeated."""
    size, margin = len(line), (reach + 1) * step
    middle, beyond = padded[margin:], padded[2 * margin :]
    for item in range(size):
        middle[item], sums[item] = line[item], 0
    for first in range(0, margin, step):
        for item in range(step):
            padded[first + item], middle[size + first + item] = line[item], line[size - step + item]
    for tap in range(1, 2 * reach + 2):
        shifted = padded[tap * step :]
        for item in range(size):
            sums[item] += shifted[item]
    for item in range(size):
        line[item] = _rounded(sums[item] * weights[0] + (padded[item] + beyond[item]) * weights[1], white)


@kernel
def _stretch(pixels: Array, channels: int, white: Any, out: Array) -> None:
    """Autocontrast, in spans in which each position always has the same channel, so that the loops vectorise."""
    nudge = _F(NUDGE if white > 1 else 0)
    span = min(SPAN_PIXELS * channels, len(pixels))
    least, most = np.empty(span, pixels.dtype), np.empty(span, pixels.dtype)
    copy_items(pixels, 0, least, 0, span)
    copy_items(pixels, 0, most, 0, span)
    for start in range(0, len(pixels), span):
        own = pixels[start : start + span]
        for item in range(len(own)):
            least[item], most[item] = min(least[item], own[item]), max(most[item], own[item])
    scales, shifts = np.empty(span, _F), np.empty(span, _F)
    for channel in range(channels):
        low, high = least[channel], most[channel]
        for item in range(channel, span, channels):
            low, high = min(low, least[item]), max(high, most[item])
        for item in range(channel, span, channels):  # assigning to a slice takes Numba far longer to compile
            scales[item] = white / np.float64(high - low) if low < high else 1.0
            shifts[item] = low if low < high else 0
    for start in range(0, len(pixels), span):
        own, stretched = pixels[start : start + span], out[start : start + span]
        for item in range(len(own)):
            stretched[item] = (_F(own[item]) - shifts[item]) * scales[item] + nudge


@kernel
def _equalize(pixels: Array, channels: int, white: Any, out: Array) -> None:
    counts, tables = np.zeros((channels, LEVELS), np.int32), np.empty((channels, LEVELS), out.dtype)
    if channels == RGB:  # constants, so that a pixel's channels are counted side by side
        _count_levels(pixels, RGB, white, counts)
    else:
        _count_levels(pixels, 1, white, counts)
    for channel in range(channels):
        brightest = LEVELS - 1
        while not counts[channel, brightest]:
            brightest -= 1
        step = (len(pixels) // channels - counts[channel, brightest]) // (LEVELS - 1)
        darker = step // 2
        for level in range(LEVELS):
            flattened = min(darker // step, LEVELS - 1) if step else level
            tables[channel, level] = flattened * np.float64(white) / (LEVELS - 1)
            darker += counts[channel, level]
    if channels == RGB:
        _look_up_levels(pixels, RGB, white, tables, out)
    else:
        _look_up_levels(pixels, 1, white, tables, out)


@inlined
def _count_levels(pixels: Array, channels: int, white: Any, counts: Array) -> None:
    for pixel in range(len(pixels) // channels):
        for channel in range(channels):
            counts[channel, _level(pixels[np.uint64(channels * pixel + channel)], white)] += 1


@inlined
def _look_up_levels(pixels: Array, channels: int, white: Any, tables: Array, out: Array) -> None:
    for pixel in range(len(pixels) // channels):
        for channel in range(channels):
            at = np.uint64(channels * pixel + channel)
            out[at] = tables[channel, _level(pixels[at], white)]


@inlined
def _level(value: Any, white: Any) -> Any:
    return np.uint8(value) if white > 1 else np.uint8(_clipped(_F(value * LEVELS), _F(LEVELS - 1)))
