"""The ops that change the pixels' scale, type or layout, and nothing else."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core.errors import UsageError, check_choice
from feedline.core.ragged import Array
from feedline.vision.fused import ImageOp
from feedline.vision.kernels.colour import WHITE
from feedline.vision.passes import FLOAT32, UINT8
from feedline.vision.program import UNIT_RANGE_CEILING, Program

#: torchvision's factor from 0..1 to levels, whose fractions are then dropped.
TO_LEVELS = 255.999


class Rescale(ImageOp):
    """Compute `pixel * scale + shift`. The result is float32, unless the pixels are float16.

    Args:
        scale: The factor.
        shift: The number to add afterwards.

    Example:
        >>> V.Rescale(0.5, shift=-1)(np.uint8([[0, 4]])).tolist()
        [[-1.0, 1.0]]
    """

    is_scaling = ignores_layout = True

    def __init__(self, scale: float, shift: float = 0.0) -> None:
        self.scale, self.shift = float(scale), float(shift)

    def plan(self, program: Program, keys: Array) -> None:
        program.rescale(np.array([self.scale]), np.array([self.shift]))


class Normalize(ImageOp):
    """Compute `(pixel - mean) / std`, in either layout. The result is float32, unless the pixels are float16.

    Args:
        mean: A number for each channel, on the same scale as the pixels: 0 to 1 after `ToTensor`.
        std: A number for each channel, on that scale too.
        inplace: Ignored. It is accepted because torchvision has it.

    Example:
        >>> V.Normalize(mean=[128], std=[64])(np.uint8([[0, 192]])).tolist()
        [[-2.0, 1.0]]
    """

    is_scaling = True

    def __init__(self, mean: Sequence[float], std: Sequence[float], inplace: bool = False) -> None:
        try:
            self.mean, self.std = np.broadcast_arrays(*(np.asarray(v, float).ravel() for v in (mean, std)))
        except ValueError:
            raise UsageError(f"mean and std need a number for each channel, not {mean!r} and {std!r}") from None
        if not (self.std > 0).all():
            raise UsageError(f"std must be above 0, not {std!r}")

    def plan(self, program: Program, keys: Array) -> None:
        largest = max(np.abs(self.mean).max(), self.std.max())
        if program.white is not None and largest <= 1 and program.white > UNIT_RANGE_CEILING:
            raise UsageError(
                "Normalize has statistics for 0..1 pixels, but these are 0..255: "
                "put ToTensor() or Rescale(1 / 255) before it, or multiply mean and std by 255"
            )
        if program.white is not None and math.isclose(program.white, 1) and largest > UNIT_RANGE_CEILING:
            raise UsageError(
                "Normalize has statistics for 0..255 pixels, but these are 0..1: "
                "divide mean and std by 255, or use ToCHW() in place of ToTensor()"
            )
        program.rescale(1 / self.std, -self.mean / self.std)
        program.white, program.is_shifted = None, True


class _ToLayout(ImageOp):
    is_scaling = keeps_values = True

    def __init__(self, old_layout: str | None = None) -> None:
        if old_layout is not None:
            check_choice("old_layout", old_layout, ("HWC", "CHW"))
            self.is_given_planar = old_layout == "CHW"


class ToCHW(_ToLayout):
    """Put the channels first, keeping the pixels' type and values.

    Args:
        old_layout: "HWC" or "CHW", for arrays whose shape fits both. It counts only in the first of consecutive ops.

    Example:
        >>> V.ToCHW()(np.zeros((48, 64, 3), np.uint8)).shape
        (3, 48, 64)
    """

    def plan(self, program: Program, keys: Array) -> None:
        program.planar = True


class ToTensor(ImageOp):
    """Convert to a (C, H, W) float32 NumPy array, dividing uint8 pixels by 255.

    Other types keep their values, as in torchvision.

    Example:
        >>> V.ToTensor()(np.uint8([[0, 255]])).tolist()
        [[[0.0, 1.0]]]
    """

    is_scaling = True

    def plan(self, program: Program, keys: Array) -> None:
        program.rescale(np.array([1 / WHITE if program.is_uint8 else 1.0]), np.zeros(1), FLOAT32)
        program.planar = True


class ToHWC(_ToLayout):
    """Put the channels last, keeping the pixels' type and values.

    Args:
        old_layout: As for `ToCHW`.

    Example:
        >>> V.ToHWC()(np.zeros((3, 48, 64), np.uint8)).shape
        (48, 64, 3)
    """

    def plan(self, program: Program, keys: Array) -> None:
        program.planar = False


class ToDtype(ImageOp):
    """Convert the pixels to another type. Values outside 0 to 255 are clipped for uint8.

    Args:
        dtype: uint8, float16 or float32, as a name or as a NumPy or torch type.
        scale: Whether to map an integer type's range to 0..1, or 0..1 to uint8's.

    Example:
        >>> V.ToDtype("float32", scale=True)(np.uint8([[0, 255]])).tolist()
        [[0.0, 1.0]]
    """

    is_scaling = ignores_layout = True

    def __init__(self, dtype: Any, scale: bool = False) -> None:
        name = str(dtype.__name__ if isinstance(dtype, type) else dtype).removeprefix("torch.")
        check_choice("dtype", name, ("uint8", "float16", "float32"))
        self.dtype, self.scale = np.dtype(name), scale

    def plan(self, program: Program, keys: Array) -> None:
        if program.dtype == self.dtype:
            return
        factor = 1.0
        if self.scale:
            factor = TO_LEVELS if self.dtype == UINT8 else 1.0
            factor /= np.iinfo(program.dtype).max if program.dtype.kind in "iu" else 1
        program.rescale(np.array([factor]), np.zeros(1), self.dtype)
