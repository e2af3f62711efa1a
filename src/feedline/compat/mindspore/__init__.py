"""MindSpore's `dataset` package, for MindRecord files."""

import sys

from feedline.compat.mindspore import c_transforms, config, datasets, mstype, py_transforms, transforms, vision
from feedline.compat.mindspore.config import get_group_size, get_rank, get_seed, set_seed
from feedline.compat.mindspore.datasets import Dataset, MindDataset, Shuffle
from feedline.compat.mindspore.mindrecord import FileWriter
from feedline.compat.mindspore.vision import Inter
from feedline.compat.spellings import add_import_paths

__all__ = [
    "Dataset",
    "FileWriter",
    "Inter",
    "MindDataset",
    "Shuffle",
    "c_transforms",
    "config",
    "get_group_size",
    "get_rank",
    "get_seed",
    "mstype",
    "py_transforms",
    "set_seed",
    "transforms",
    "vision",
]

_package = sys.modules[__name__]
_OLD_SPELLINGS = {"c_transforms": c_transforms, "py_transforms": py_transforms}
_DATASET = {
    "engine": _package,
    "engine.datasets": datasets,
    "config": config,
    "vision": vision,
    "vision.utils": vision,
    "transforms": transforms,
    "transforms.vision": vision,
    "transforms.vision.utils": vision,
    **{
        f"{parent}.{name}": module
        for parent in ("vision", "transforms", "transforms.vision")
        for name, module in _OLD_SPELLINGS.items()
    },
}
add_import_paths(
    __name__,
    dict.fromkeys(("dataset", "common", "communication", "communication.management"), _package)
    | {"dtype": mstype, "common.dtype": mstype}
    | _DATASET
    | {f"dataset.{path}": module for path, module in _DATASET.items()},
)
