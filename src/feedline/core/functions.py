"""Inspects users' functions: for `rng` and `epoch` parameters, and for being torchvision's or timm's transforms."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from types import FrameType
from typing import Any, Self

import numpy as np

from feedline.core.errors import UsageError

_TRANSFORM_MODULES = (
    "torchvision.transforms",
    *(f"timm.data.{name}" for name in ("transforms", "auto_augment", "random_erasing", "naflex_transforms")),
)
#: torchvision's transforms that take an array, or only hand it on.
_TAKE_ARRAYS = {
    *("ToTensor", "ToImage", "ToPILImage", "ToPureTensor", "Identity", "Lambda"),
    *("Compose", "RandomApply", "RandomChoice", "RandomOrder"),
}
#: Watching slows each call and return, so it ends after this many.
_WATCHED_EVENTS = 100_000


class _OnTensor:
    """Gives one of torchaudio's transforms the tensor that it expects."""

    def __init__(self, transform: Callable[..., Any]) -> None:
        self._transform, self.__name__ = transform, type(transform).__name__

    def __call__(self, values: Any, *others: Any) -> Any:
        import torch

        return self._transform(torch.as_tensor(values), *others)


@dataclass(frozen=True)
class Function:
    call: Callable[..., Any]
    takes_rng: bool = False
    takes_epoch: bool = False

    @classmethod
    def of(cls, call: Callable[..., Any], arguments: int) -> Self:
        """Inspect `call`. Its first `arguments` parameters receive data, even if they are named `rng` or `epoch`."""
        check_not_transform(call)
        if type(call).__module__.startswith("torchaudio."):
            return cls(_OnTensor(call))
        try:
            parameters = list(inspect.signature(call).parameters.values())
        except ValueError:  # a builtin with no signature
            return cls(call)
        for_data = [each.name for each in parameters[:arguments] if each.kind != each.KEYWORD_ONLY]
        free = {each.name for each in parameters} - set(for_data)
        is_bound = isinstance(call, partial) and "epoch" in call.keywords
        return cls(call, "rng" in free, "epoch" in free and not is_bound)

    @property
    def name(self) -> str:
        return str(getattr(self.call, "__name__", type(self.call).__name__))


def is_transform(step: Any) -> bool:
    """Whether it is a transform of torchvision's or timm's, a subclass's, or an `nn.Sequential` that holds one.

    Those take PIL images and tensors, and most of torchvision's v2 return a NumPy array untouched.
    """
    if is_transform_class(type(step)):
        return True
    kinds = type(step).__mro__
    is_sequential = any(kind.__name__ == "Sequential" and kind.__module__.startswith("torch.") for kind in kinds)
    return is_sequential and any(map(is_transform, step))


def is_transform_class(kind: type) -> bool:
    return any(base.__module__.startswith(_TRANSFORM_MODULES) for base in kind.__mro__)


def check_not_transform(step: Any) -> None:
    """Refuse a transform where it would be called with a NumPy array."""
    if is_transform(step):
        raise UsageError(
            f"{type(step).__name__} takes no NumPy arrays, which it would be given here: give it to map itself, or "
            "within torchvision's own Compose, RandomApply or RandomChoice, or use the op in feedline.vision"
        )


class TransformWatch:
    """Watches the first run of a user's function for a torchvision transform that is given an array or bytes.

    v2 returns those untouched, so the function would seem to work. Only a call shows this, since the function may
    convert them first. A profile function sees the calls of this thread alone, and changes nothing of torchvision's.
    """

    has_passed = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        if "torchvision.transforms" not in sys.modules or sys.getprofile():
            self.has_passed = True
            yield
            return
        events = count()

        def watch(frame: FrameType, event: str, result: Any) -> None:
            if next(events) == _WATCHED_EVENTS:
                sys.setprofile(None)
            if event == "call" and frame.f_code.co_name == "forward":
                _check_forward(frame)

        sys.setprofile(watch)
        try:
            yield
        finally:
            sys.setprofile(None)
        self.has_passed = True


def _check_forward(frame: FrameType) -> None:
    kind = type(frame.f_locals.get("self"))
    if not kind.__module__.startswith("torchvision.transforms") or kind.__name__ in _TAKE_ARRAYS:
        return
    given = sys.modules["torch.utils._pytree"].tree_leaves(dict(frame.f_locals))
    if any(isinstance(value, sys.modules["torch"].Tensor | sys.modules["PIL.Image"].Image) for value in given):
        return
    if any(isinstance(value, bytes) or (isinstance(value, np.ndarray) and value.ndim > 1) for value in given):
        raise UsageError(
            f"your function gives torchvision's {kind.__name__} a NumPy array or a file's bytes, which it cannot "
            "transform: give map the transform itself, or `transforms.Lambda(function)`, which passes it a PIL image"
        )
