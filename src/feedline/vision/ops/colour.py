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
    """Each is a range of factors, or how far from 1 they reach. `hue` is a share of a turn. The order is random."""

    is_random = True

    def __init__(self, brightness: Any = None, contrast: Any = None, saturation: Any = None, hue: Any = None) -> None:
        factors = {Edit.BRIGHTNESS: brightness, Edit.CONTRAST: contrast, Edit.SATURATION: saturation}
        ranges = {edit: spread(edit.name.lower(), _or_0(reach), 1, least=0) for edit, reach in factors.items()}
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
    """The luma, in 1 or 3 channels."""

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
    """With probability `p`, the luma in every channel."""

    edit = Edit.SATURATION

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)


class RandomSolarize(_RandomEdit):
    """With probability `p`, invert the values from `threshold` up, which is on the pixels' own scale."""

    edit = Edit.SOLARIZE

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        super().__init__(p)
        self.amount = numbers("threshold", threshold)[0]

    def plan(self, program: Program, keys: Array) -> None:
        if self.amount > 1 and not program.is_uint8:
            raise UsageError(f"the threshold {self.amount} is above every float pixel: divide it by 255")
        super().plan(program, keys)


class RandomInvert(_RandomEdit):
    """With probability `p`, the negative."""

    edit, amount = Edit.SOLARIZE, -np.inf


class RandomPosterize(_RandomEdit):
    """With probability `p`, keep the top `bits` of each value."""

    edit = Edit.POSTERIZE

    def __init__(self, bits: int, p: float = 0.5) -> None:
        super().__init__(p)
        if check_count("bits", bits, least=0) > BITS:
            raise UsageError(f"bits must be at most {BITS}, not {bits}")
        self.amount = bits


class RandomAdjustSharpness(_RandomEdit):
    """With probability `p`, smooth (a factor of 0) or sharpen (above 1)."""

    edit = Edit.SHARPNESS

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        super().__init__(p)
        self.amount = interval("sharpness_factor", (sharpness_factor,) * 2)[0]


class RandomAutocontrast(_RandomEdit):
    """With probability `p`, stretch each channel to the full range."""

    edit = Edit.AUTOCONTRAST


class RandomEqualize(_RandomEdit):
    """With probability `p`, flatten each channel's histogram."""

    edit = Edit.EQUALIZE


class GaussianBlur(ImageOp):
    """Blur with a kernel of odd (width, height), and a `sigma` that is fixed or drawn from a range."""

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        self.sides = height_and_width(kernel_size, "kernel_size")[::-1]
        if not all(side % 2 for side in self.sides):
            raise UsageError(f"kernel_size must be odd, not {kernel_size!r}")
        self.sigma = positive_interval("sigma", np.repeat(sigma, 2) if np.size(sigma) == 1 else sigma)
        self.is_random = self.sigma[0] < self.sigma[1]

    def plan(self, program: Program, keys: Array) -> None:
        program.blur(self.sides, between(self.sigma, uniform(keys, 1)[0]))


class RandomErasing(ImageOp):
    """With probability `p`, fill a share (`scale`) of the area, with a random height-to-width `ratio`.

    `value` is a number, one for each channel, or "random": standard normal noise, or any level in uint8.
    """

    is_random = True

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: Any = 0.0,
        inplace: bool = False,
    ) -> None:
        self.p, self.scale = probability(p), interval("scale", scale, most=1)
        self.ratio = positive_interval("ratio", ratio)
        self.value = None if isinstance(value, str) and value == "random" else as_fill(value)

    def plan(self, program: Program, keys: Array) -> None:
        sizes, draws = program.sizes, uniform(keys, 2 * ATTEMPTS + 3)
        attempts = attempted_sizes(sizes, self.scale, self.ratio, draws)[..., ::-1]
        fits = (attempts < sizes).all(axis=-1)
        sides = attempts[fits.argmax(axis=0), np.arange(len(sizes))]
        corners = (draws[-2:].T * (sizes - sides + 1)).astype(np.int64)
        is_erased = fits.any(axis=0) & (draws[-3] < self.p)
        program.erase(np.hstack([corners, corners + sides]) * is_erased[:, None], self.value, derive(keys, len(draws)))
