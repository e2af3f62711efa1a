"""`mindspore.dataset.vision`. Arrays are resized as OpenCV does it, and PIL images as Pillow does."""

from collections.abc import Sequence
from enum import IntEnum, StrEnum
from typing import Any, TypeAlias

import numpy as np

from feedline import vision as V
from feedline.compat.cropping import FlooredCenterCrop, RoundedCenterCrop
from feedline.compat.mindspore.operations import Holds, Step, Transform
from feedline.compat.mindspore.transforms import TypeCast
from feedline.compat.spellings import refuse
from feedline.core.errors import UsageError
from feedline.core.op import Op
from feedline.core.ragged import Array
from feedline.vision.kernels.colour import WHITE
from feedline.vision.program import Program

__all__ = [
    "HWC2CHW",
    "Border",
    "CenterCrop",
    "Decode",
    "Inter",
    "Normalize",
    "Pad",
    "RandomColorAdjust",
    "RandomCrop",
    "RandomCropDecodeResize",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Rescale",
    "Resize",
    "ToPIL",
    "ToTensor",
]

Size: TypeAlias = int | Sequence[int]
Interval: TypeAlias = tuple[float, float]
CROP_ATTEMPTS = 10


class Inter(IntEnum):
    NEAREST = 0
    ANTIALIAS = 1
    BILINEAR = LINEAR = 2
    BICUBIC = CUBIC = 3
    AREA = 4
    PILCUBIC = 5


class Border(StrEnum):
    CONSTANT = "constant"
    EDGE = "edge"
    REFLECT = "reflect"
    SYMMETRIC = "symmetric"


class _Native(Transform):
    """The same native steps for arrays and PIL images."""

    def __init__(self, *steps: Step) -> None:
        self._steps = steps

    def steps(self, is_pil: bool) -> Sequence[Step]:
        return self._steps


class _KeepsKind(_Native):
    gives = None


class _Resizing(Transform):
    gives: Holds | None = None

    def __init__(self, op: Any, size: Size, interpolation: Inter, **options: Any) -> None:
        names = {Inter.NEAREST: "nearest", Inter.BILINEAR: "bilinear", Inter.BICUBIC: "bicubic"}
        if (name := (names | {Inter.PILCUBIC: "bicubic"}).get(interpolation)) is None:
            refuse(type(self).__name__, interpolation=interpolation)
        self._interpolation = interpolation
        self._pillow: Op = op(size, interpolation=name, antialias=True, **options)
        self._opencv: Op = op(size, interpolation=name, antialias=interpolation == Inter.PILCUBIC, **options)

    def steps(self, is_pil: bool) -> Sequence[Step]:
        if self._interpolation == Inter.NEAREST and not is_pil:
            raise UsageError("Inter.NEAREST picks the pixels that Pillow does, so it needs Decode(to_pil=True)")
        return [self._pillow if is_pil else self._opencv]


class Decode(_Native):
    """To RGB. As in MindSpore, an EXIF orientation is not applied."""

    def __init__(self, to_pil: bool = False) -> None:
        super().__init__(V.Decode(orient=False))
        self.gives = Holds.PIL if to_pil else Holds.ARRAYS


class ToPIL(_Native):
    gives = Holds.PIL

    def __init__(self) -> None:
        super().__init__()


class Resize(_Resizing):
    def __init__(self, size: Size, interpolation: Inter = Inter.BILINEAR) -> None:
        super().__init__(V.Resize, size, interpolation)


class RandomResizedCrop(_Resizing):
    def __init__(
        self,
        size: Size,
        scale: Interval = (0.08, 1.0),
        ratio: Interval = (3 / 4, 4 / 3),
        interpolation: Inter = Inter.BILINEAR,
        max_attempts: int = CROP_ATTEMPTS,
    ) -> None:
        refuse(type(self).__name__, max_attempts=None if max_attempts == CROP_ATTEMPTS else max_attempts)
        super().__init__(V.RandomResizedCrop, size, interpolation, scale=scale, ratio=ratio)


class RandomCropDecodeResize(RandomResizedCrop):
    gives = Holds.ARRAYS

    def steps(self, is_pil: bool) -> Sequence[Step]:
        return [*Decode().steps(is_pil), *super().steps(is_pil)]


class CenterCrop(Transform):
    gives = None

    def __init__(self, size: Size) -> None:
        self._rounded, self._floored = RoundedCenterCrop(size), FlooredCenterCrop(size)

    def steps(self, is_pil: bool) -> Sequence[Step]:
        return [self._rounded if is_pil else self._floored]


class RandomCrop(_KeepsKind):
    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill_value: Size = 0,
        padding_mode: Border = Border.CONSTANT,
    ) -> None:
        super().__init__(V.RandomCrop(size, padding, pad_if_needed, fill_value, padding_mode.value))


class Pad(_KeepsKind):
    def __init__(self, padding: Size, fill_value: Size = 0, padding_mode: Border = Border.CONSTANT) -> None:
        super().__init__(V.Pad(padding, fill_value, padding_mode.value))


class RandomHorizontalFlip(_KeepsKind):
    def __init__(self, prob: float = 0.5) -> None:
        super().__init__(V.RandomHorizontalFlip(prob))


class RandomVerticalFlip(_KeepsKind):
    def __init__(self, prob: float = 0.5) -> None:
        super().__init__(V.RandomVerticalFlip(prob))


class RandomColorAdjust(_KeepsKind):
    def __init__(
        self,
        brightness: float | Interval = (1, 1),
        contrast: float | Interval = (1, 1),
        saturation: float | Interval = (1, 1),
        hue: float | Interval = (0, 0),
    ) -> None:
        super().__init__(V.ColorJitter(brightness, contrast, saturation, hue))


class Rescale(_Native):
    def __init__(self, rescale: float, shift: float) -> None:
        super().__init__(V.Rescale(rescale, shift))


class Normalize(_Native):
    def __init__(self, mean: Sequence[float], std: Sequence[float], is_hwc: bool = True) -> None:
        super().__init__(_NormalizeInLayout(mean, std, is_hwc))


class HWC2CHW(_Native):
    def __init__(self) -> None:
        super().__init__(V.ToCHW())


class ToTensor(_Native):
    """Divides any type by 255, where torchvision's divides only uint8."""

    def __init__(self, output_type: Any = np.float32) -> None:
        dtype = TypeCast(output_type).dtype
        super().__init__(V.Rescale(1 / WHITE), V.ToCHW(), *([] if dtype == np.float32 else [dtype]))


class _NormalizeInLayout(V.Normalize):
    name = "Normalize"

    def __init__(self, mean: Sequence[float], std: Sequence[float], is_hwc: bool) -> None:
        super().__init__(mean, std)
        self._is_hwc = is_hwc

    def plan(self, program: Program, keys: Array) -> None:
        if program.planar == self._is_hwc and program.channels > 1:
            raise UsageError(f"Normalize has is_hwc={self._is_hwc}, but these images need is_hwc={not self._is_hwc}")
        super().plan(program, keys)
