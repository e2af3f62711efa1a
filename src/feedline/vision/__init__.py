"""Image ops, with torchvision's names, arguments and defaults. Consecutive ops run as one."""

from feedline.vision.ops import (
    CenterCrop,
    Decode,
    Normalize,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Rescale,
    Resize,
    ToCHW,
    ToTensor,
)

__all__ = [
    "CenterCrop",
    "Decode",
    "Normalize",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Rescale",
    "Resize",
    "ToCHW",
    "ToTensor",
]
