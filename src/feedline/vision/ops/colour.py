"""The ops that change colours and leave every pixel in its place."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core.errors import UsageError, check_count
from feedline.core.ragged import Array
from feedline.core.random import derive, uniform
from feedline.vision.fused import ImageOp
from feedline.vision.kernels.colour import Edit
from feedline.vision.ops.arguments import (
    as_fill,
    between,
    height_and_width,
    interval,
    numbers,
    positive_interval,
    probability,
    spread,
)
from feedline.vision.ops.resizing import ATTEMPTS, attempted_sizes
from feedline.vision.program import Program

BITS = 8


class ColorJitter(ImageOp):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: A (min, max) range of factors, or one number x for (1 - x, 1 + x). None changes nothing.
        contrast: As for `brightness`.
        saturation: As for `brightness`.
        hue: A (min, max) range within -0.5 to 0.5 of the colour wheel, or one number x for (-x, x).

    Example:
        >>> V.ColorJitter(brightness=(2, 2))(np.uint8([[10, 200]])).tolist()
        [[20, 255]]
    """

    is_random = True

    def __init__(self, brightness: Any = None, contrast: Any = None, saturation: Any = None, hue: Any = None) -> None:
        factors = {Edit.BRIGHTNESS: brightness, Edit.CONTRAST: contrast, Edit.SATURATION: saturation}
        ranges = {edit: spread(edit.name.lower(), _or_0(given), 1, least=0) for edit, given in factors.items()}
        ranges[Edit.HUE] = spread("hue", _or_0(hue), 0, -0.5, 0.5)
        changes = [bounds != ((0, 0) if edit == Edit.HUE else (1, 1)) for edit, bounds in ranges.items()]
        self.edits, self.bounds = np.where(changes, list(ranges), Edit.NONE), np.array(list(ranges.values()))

    def plan(self, program: Program, keys: Array) -> None:
        draws = uniform(keys, 2 * len(self.edits)).T
        order = draws[:, : len(self.edits)].argsort(axis=1)
        low, high = self.bounds.T[:, order]
        program.recolour(self.edits[order], low + (high - low) * draws[:, len(self.edits) :])


def _or_0(value: Any) -> Any:
    return 0 if value is None else value


class Grayscale(ImageOp):
    """Convert to greyscale, with Pillow's weights.

    Args:
        num_output_channels: 1, or 3 for three equal channels.

    Example:
        >>> V.Grayscale()(np.zeros((48, 64, 3), np.uint8)).shape
        (48, 64, 1)
    """

    def __init__(self, num_output_channels: int = 1) -> None:
        if num_output_channels not in (1, 3):
            raise UsageError(f"num_output_channels must be 1 or 3, not {num_output_channels!r}")
        self.num_output_channels = num_output_channels

    def plan(self, program: Program, keys: Array) -> None:
        program.grey(self.num_output_channels)


class _RandomEdit(ImageOp):
    is_random = True
    edit: Edit
    amount = 0.0

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(p)

    def plan(self, program: Program, keys: Array) -> None:
        program.recolour(np.where(uniform(keys, 1)[0] < self.p, self.edit, Edit.NONE), self.amount)


class RandomGrayscale(_RandomEdit):
    """Randomly convert to greyscale, keeping the number of channels.

    Args:
        p: The probability of applying it to each image.

    Example:
        >>> V.RandomGrayscale(p=1)(np.uint8([[[255, 0, 0]]])).tolist()
        [[[76, 76, 76]]]
    """

    edit = Edit.SATURATION

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)


class RandomSolarize(_RandomEdit):
    """Randomly invert the values at or above a threshold.

    Args:
        threshold: On the pixels' own scale: 0 to 255 for uint8, and 0 to 1 for floats.
        p: The probability of applying it to each image.

    Example:
        >>> V.RandomSolarize(128, p=1)(np.uint8([[10, 200]])).tolist()
        [[10, 55]]
    """

    edit = Edit.SOLARIZE

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        super().__init__(p)
        self.amount = numbers("threshold", threshold)[0]

    def plan(self, program: Program, keys: Array) -> None:
        if self.amount > 1 and not program.is_uint8:
            raise UsageError(f"the threshold {self.amount} is above every float pixel: divide it by 255")
        super().plan(program, keys)


class RandomInvert(_RandomEdit):
    """Randomly invert the colours.

    Args:
        p: The probability of applying it to each image.

    Example:
        >>> V.RandomInvert(p=1)(np.uint8([[10, 200]])).tolist()
        [[245, 55]]
    """

    edit, amount = Edit.SOLARIZE, -np.inf


class RandomPosterize(_RandomEdit):
    """Randomly reduce the number of bits in each value.

    Args:
        bits: How many high bits to keep, from 0 to 8.
        p: The probability of applying it to each image.

    Example:
        >>> V.RandomPosterize(2, p=1)(np.uint8([[10, 200]])).tolist()
        [[0, 192]]
    """

    edit = Edit.POSTERIZE

    def __init__(self, bits: int, p: float = 0.5) -> None:
        super().__init__(p)
        if check_count("bits", bits, least=0) > BITS:
            raise UsageError(f"bits must be at most {BITS}, not {bits}")
        self.amount = bits


class RandomAdjustSharpness(_RandomEdit):
    """Randomly sharpen or smooth the image.

    Args:
        sharpness_factor: 0 smooths, 1 changes nothing, and more than 1 sharpens.
        p: The probability of applying it to each image.

    Example:
        >>> V.RandomAdjustSharpness(2, p=1)(np.zeros((48, 64, 3), np.uint8)).shape
        (48, 64, 3)
    """

    edit = Edit.SHARPNESS

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        super().__init__(p)
        self.amount = interval("sharpness_factor", (sharpness_factor,) * 2)[0]


class RandomAutocontrast(_RandomEdit):
    """Randomly stretch each channel so that it spans the full range.

    Args:
        p: The probability of applying it to each image.

    Example:
        >>> V.RandomAutocontrast(p=1)(np.uint8([[10, 200]])).tolist()
        [[0, 255]]
    """

    edit = Edit.AUTOCONTRAST


class RandomEqualize(_RandomEdit):
    """Randomly equalise each channel's histogram.

    Args:
        p: The probability of applying it to each image.

    Example:
        >>> V.RandomEqualize(p=1)(np.zeros((48, 64, 3), np.uint8)).shape
        (48, 64, 3)
    """

    edit = Edit.EQUALIZE


class GaussianBlur(ImageOp):
    """Apply a Gaussian blur, with reflected edges.

    Args:
        kernel_size: One odd number, or (width, height).
        sigma: The standard deviation in pixels, or a (min, max) range to draw it from.

    Example:
        >>> V.GaussianBlur(5, sigma=(0.1, 2.0))(np.zeros((48, 64, 3), np.uint8)).shape
        (48, 64, 3)
    """

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        self.sides = height_and_width(kernel_size, "kernel_size")[::-1]
        if not all(side % 2 for side in self.sides):
            raise UsageError(f"kernel_size must be odd, not {kernel_size!r}")
        self.sigma = positive_interval("sigma", np.repeat(sigma, 2) if np.size(sigma) == 1 else sigma)
        self.is_random = self.sigma[0] < self.sigma[1]

    def plan(self, program: Program, keys: Array) -> None:
        program.blur(self.sides, between(self.sigma, uniform(keys, 1)[0]))


class RandomErasing(ImageOp):
    """Randomly overwrite a rectangle of the image.

    Args:
        p: The probability of applying it to each image.
        scale: The range of the rectangle's area, as a fraction of the image's.
        ratio: The range of its height divided by its width.
        value: A number, one for each channel, or "random": standard normal noise, or uniform noise for uint8.
            "random_color" draws one such colour for each rectangle. These are timm's modes "pixel" and "rand".
        inplace: Ignored. It is accepted because torchvision has it.
        count: How many rectangles, or a (min, max) range. As in timm, `scale` is divided among them.

    Example:
        >>> int(V.RandomErasing(p=1, value=255)(np.zeros((48, 64, 3), np.uint8), rng=0).max())
        255
    """

    is_random = True

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: Any = 0.0,
        inplace: bool = False,
        count: int | Sequence[int] = 1,
    ) -> None:
        self.p, self.scale = probability(p), interval("scale", scale, most=1)
        self.ratio = positive_interval("ratio", ratio)
        self.is_plain = isinstance(value, str) and value == "random_color"
        self.value = None if self.is_plain or (isinstance(value, str) and value == "random") else as_fill(value)
        self.counts = height_and_width(count, "count")
        interval("count", self.counts)

    def plan(self, program: Program, keys: Array) -> None:
        sizes, draws = program.sizes, uniform(keys, 2 * ATTEMPTS + 3)
        (least, most), is_chosen = self.counts, draws[-3] < self.p
        # Given that an image is chosen, its draw is uniform below p.
        counts = least + (draws[-3] * is_chosen / (self.p or 1) * (most - least + 1)).astype(np.int64)
        for number in range(most):
            if number:
                keys = derive(keys, len(draws) + 1)
                draws = uniform(keys, len(draws))
            attempts = attempted_sizes(sizes.prod(axis=1) / counts, self.scale, self.ratio, draws)[..., ::-1]
            fits = (attempts < sizes).all(axis=-1)
            sides = attempts[fits.argmax(axis=0), np.arange(len(sizes))]
            corners = (draws[-2:].T * (sizes - sides + 1)).astype(np.int64)
            is_erased = fits.any(axis=0) & is_chosen & (number < counts)
            boxes = np.hstack([corners, corners + sides]) * is_erased[:, None]
            program.erase(boxes, self.value, derive(keys, len(draws)), self.is_plain)
