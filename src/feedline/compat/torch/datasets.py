"""Recognises torchvision's and timm's datasets, and finds the image and the target that an index stands for."""

from __future__ import annotations

import operator
import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from feedline.compat.torch.files import DecodeAsPillow, image_files
from feedline.core.arrays import Arrays
from feedline.core.columns import Columns
from feedline.core.op import Op
from feedline.core.schema import Schema
from feedline.core.source import Picks, Source
from feedline.dataset import Dataset
from feedline.plan.pipeline import Pipeline
from feedline.vision.annotations import IMAGE
from feedline.vision.kernels.simd import RGB
from feedline.vision.translate.recognise import NotNative, class_name, exact_name, is_library_function, shown
from feedline.vision.translate.table import Container, Form, translated
from feedline.vision.translate.transform import parts_of

#: Turns an index in some dataset into the number of a `Part` and an index in that.
Locate: TypeAlias = Callable[[Any], tuple[int, int]]


@dataclass
class Part:
    """One dataset that holds images itself, as opposed to a Subset or a ConcatDataset."""

    dataset: Any
    source: Callable[[], Source]
    target_at: Callable[[int], Any]
    target_transform: Callable[[Any], Any] | None
    ops: list[Op]
    form: Form

    def target(self, index: int) -> Any:
        target = self.target_at(index)
        if target is None and class_name(type(self.dataset)) == "timm.ImageDataset":
            return -1
        return target if self.target_transform is None else self.target_transform(target)


class NativeDataset:
    """A torch dataset as Feedline's sources and ops, with its transforms as they are now. Raises NotNative."""

    def __init__(self, dataset: Any) -> None:
        self.parts: list[Part] = []
        #: Every dataset and transform within it.
        self._members: list[Any] = []
        self.locate = self._locator(dataset)
        transforms = [each for part in self.parts for each in parts_of(part.dataset.transform)]
        self._members += transforms
        self._first_settings = self._settings()
        if len({(part.form.container, part.form.dtype) for part in self.parts}) > 1:
            raise NotNative("the parts of the ConcatDataset give images of different types")
        self.container = self.parts[0].form.container
        self.is_random = any(op.is_random for part in self.parts for op in part.ops)
        #: timm draws from Python's and NumPy's generators, which `torch.manual_seed` leaves as they are.
        self.draws_outside_torch = any(type(each).__module__.startswith("timm.") for each in transforms)
        #: Where each part starts, in the numbering of `pipeline`.
        self.starts = [0, *accumulate(len(part.dataset) for part in self.parts)]

    def __str__(self) -> str:
        described = (f"{shown(part.dataset)} through {'+'.join(op.name for op in part.ops)}" for part in self.parts)
        return "; ".join(dict.fromkeys(described))

    def pipeline(self) -> Pipeline:
        """It gives batches of the column "image"."""
        mapped = [Dataset(part.source()).map(part.ops) for part in self.parts]
        whole = mapped[0] if len(mapped) == 1 else Dataset(_Parts(mapped, self.starts))
        return Pipeline(whole.batch(1).recipe)  # the work items say where each batch ends

    def has_changed(self) -> bool:
        """Whether a dataset or a transform within it has since been given another attribute or list of transforms."""
        settings = self._settings()
        return len(settings) != len(self._first_settings) or any(map(operator.is_not, settings, self._first_settings))

    def _settings(self) -> list[Any]:
        settings: list[Any] = []
        for attributes in (getattr(member, "__dict__", {}) for member in self._members):
            settings += attributes.values()
            if isinstance(transforms := attributes.get("transforms"), list):
                settings += transforms
        return settings

    def _locator(self, dataset: Any) -> Locate:
        name = exact_name(dataset)
        self._members.append(dataset)
        if name == "torch.Subset":
            inner, indices = self._locator(dataset.dataset), dataset.indices
            return lambda index: inner(indices[index])
        if name == "torch.ConcatDataset":
            inners, starts = list(map(self._locator, dataset.datasets)), [0, *dataset.cumulative_sizes]
            positions = range(starts[-1])

            def locate(index: Any) -> tuple[int, int]:
                number = bisect_right(starts, index := positions[index]) - 1
                return inners[number](index - starts[number])

            return locate
        if name not in _PARTS:
            raise NotNative(f"{shown(dataset)} is not one of the datasets that load natively")
        known = [number for number, part in enumerate(self.parts) if part.dataset is dataset]
        if not known:
            self.parts.append(_PARTS[name](dataset))
        number, positions = known[0] if known else len(self.parts) - 1, range(len(dataset))
        return lambda index: (number, positions[operator.index(index)])


def _part(dataset: Any, source: Callable[[], Source], target_at: Callable[[int], Any], decoders: list[Op]) -> Part:
    ops, form = ([], Form()) if dataset.transform is None else translated(dataset.transform, Form())
    if form.container is Container.PIL:
        raise NotNative(f"{shown(dataset)} gives PIL images, since no transform makes tensors of them")
    return Part(dataset, source, target_at, dataset.target_transform, [*decoders, *ops], form)


def _of_files(dataset: Any, root: Any, samples: Any) -> Part:
    return _part(dataset, lambda: image_files(root, samples), lambda index: samples[index][1], [DecodeAsPillow()])


def _folder(dataset: Any) -> Part:
    module = sys.modules["torchvision.datasets.folder"]
    is_default = dataset.loader is module.default_loader and sys.modules["torchvision"].get_image_backend() == "PIL"
    is_pillows = is_default or dataset.loader is module.pil_loader
    if not (is_pillows and is_library_function(dataset.loader) and is_library_function(module.pil_loader)):
        raise NotNative(f"{shown(dataset)} has a loader of its own ({shown(dataset.loader)})")
    return _of_files(dataset, getattr(dataset, "split_folder", dataset.root), dataset.samples)


def _timm_folder(dataset: Any) -> Part:
    if exact_name(dataset.reader) != "timm.ReaderImageFolder":
        raise NotNative(f"timm's ImageDataset reads with {shown(dataset.reader)}, and not from a folder")
    if dataset.load_bytes or getattr(dataset, "input_img_mode", None) != "RGB":
        raise NotNative("timm's ImageDataset does not decode to RGB")
    if getattr(dataset, "additional_features", None) is not None:
        raise NotNative("timm's ImageDataset has additional_features")
    return _of_files(dataset, dataset.reader.root, dataset.reader.samples)


def _cifar(dataset: Any) -> Part:
    data = dataset.data
    if not (isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.shape[3:] == (RGB,)):
        raise NotNative(f"{shown(dataset)}.data is not an array of uint8 RGB images")
    return _part(dataset, lambda: Arrays({IMAGE: data}), dataset.targets.__getitem__, [])


_PARTS: dict[str, Callable[[Any], Part]] = {
    "datasets.ImageFolder": _folder,
    "datasets.DatasetFolder": _folder,
    "datasets.ImageNet": _folder,
    "datasets.CIFAR10": _cifar,
    "datasets.CIFAR100": _cifar,
    "timm.ImageDataset": _timm_folder,
}


class _Parts(Source):
    """Several mapped datasets, end to end. Unlike in `fl.concat`, their images may differ in size."""

    def __init__(self, parts: Sequence[Dataset], starts: list[int]) -> None:
        self._pipelines, self._starts = [Pipeline(part.recipe) for part in parts], np.array(starts)

    @property
    def length(self) -> int:
        return int(self._starts[-1])

    @property
    def schema(self) -> Schema:
        return {}

    @property
    def names(self) -> tuple[str, ...]:
        return (IMAGE,)

    def fingerprint(self) -> str:
        return "".join(pipeline.fingerprint for pipeline in self._pipelines)

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        numbers, keys = self._starts.searchsorted(picks.indices, "right") - 1, picks.keys()
        images: list[Any] = [None] * len(picks)
        for number in np.unique(numbers).tolist():
            rows = np.flatnonzero(numbers == number)
            own = Picks(picks.indices[rows] - self._starts[number], picks.passes[rows], picks.draw, None, keys[rows])
            for row, image in zip(rows.tolist(), self._pipelines[number].run(own).rows[IMAGE], strict=True):
                images[row] = image
        return {IMAGE: images}
