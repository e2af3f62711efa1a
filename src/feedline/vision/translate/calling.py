"""Calls transforms that have no translation, each with the PIL image or tensors that it expects."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from feedline.core import image_layout
from feedline.core.columns import Sample
from feedline.core.errors import UsageError
from feedline.core.ragged import Array
from feedline.vision.annotations import BOXES, IMAGE, KEYPOINTS, MASK, MASKS
from feedline.vision.channel_axis import USUAL_CHANNELS
from feedline.vision.images import kind_of
from feedline.vision.translate.seeding import TorchDraws, python_and_numpy_seeded
from feedline.vision.translate.table import Container
from feedline.vision.translate.transform import Transform

#: The key under which v2 looks for the values to drop along with boxes.
_PER_OBJECT = "labels"


def call_in_turn(
    transforms: Sequence[Transform],
    seeds: Sequence[int],
    sample: Sample,
    is_planar: bool,
    seeds_globals: bool,
    as_returned: bool,
) -> Sample:
    """Apply the transforms to one sample, by role. The image is an array again at the end, unless `as_returned`."""
    # An array that a transform has returned is passed on as it is, as in a Compose.
    image, is_ours = sample[IMAGE], isinstance(sample[IMAGE], np.ndarray)
    others = {role: value for role, value in sample.items() if role != IMAGE}
    for transform, seed in zip(transforms, seeds, strict=True):
        if isinstance(image, Image.Image) and (transform.takes_only_tensors or transform.name == "ToPILImage"):
            image, is_ours, is_planar = as_arrays(image), True, False
        image, was_moved = presented(image, is_planar, transform) if is_ours else (image, False)
        with ExitStack() as stack:
            if transform.is_random:
                stack.enter_context(TorchDraws(seed))
                if seeds_globals and not transform.is_thread_safe:
                    stack.enter_context(python_and_numpy_seeded(seed))
            if others and transform.is_geometric:
                image, others = _call_with_annotations(transform, image, others)
            else:
                image = transform.original(image)
        if is_ours := was_moved and isinstance(image, torch.Tensor) and image.ndim > 2:
            image = as_arrays(image.movedim(-3, -1))
    others = {
        role: as_arrays(value) if isinstance(value, tv_tensors.BoundingBoxes) else value
        for role, value in others.items()
    }
    if isinstance(image, Image.Image | torch.Tensor):
        is_planar = isinstance(image, torch.Tensor)
    image_layout.is_planar.set(is_planar)
    image_layout.trust.set(image_layout.Trust.HINT)
    if as_returned:
        return others | {IMAGE: image}
    image = as_arrays(image)
    # As with ops, an image that came without an axis for its one channel does not gain one at the end.
    if isinstance(image, np.ndarray) and image.shape[2:] == (1,) and _has_no_channel_axis(sample[IMAGE]):
        image = image[..., 0]
    return others | {IMAGE: image}


def _has_no_channel_axis(image: Any) -> bool:
    return len(image.getbands()) == 1 if isinstance(image, Image.Image) else getattr(image, "ndim", 0) == 2


def presented(pixels: Array, is_planar: bool, transform: Transform) -> tuple[Any, bool]:
    """An image or a clip as `transform` takes it, and whether its channels had to be moved to the front."""
    _, has_channel_axis, _, channels = kind_of(pixels[(0,) * max(pixels.ndim - 3, 0)], is_planar)
    is_picture = pixels.ndim <= 3 and channels in USUAL_CHANNELS
    container = transform.container_for(is_planar, pixels.dtype == np.uint8 and is_picture)
    if container is Container.PIL:
        return _as_pil(pixels), False
    pixels = np.array(pixels if has_channel_axis else pixels[..., None])  # a copy, since some transforms work in place
    if container is Container.ARRAY and pixels.ndim <= 3:
        return pixels, False
    tensor = torch.from_numpy(pixels)
    return (tensor, False) if is_planar else (tensor.movedim(-1, -3), not transform.takes_arrays)


def as_returned_by(name: str, pixels: Array, is_planar: bool) -> Any:
    """What the transform of this name would have returned, had it not run as ops."""
    if is_planar:
        return pixels if name == "ToNumpy" else torch.from_numpy(pixels)
    return _as_pil(pixels) if pixels.dtype == np.uint8 and pixels.ndim <= 3 else pixels


def _as_pil(pixels: Array) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def as_arrays(value: Any) -> Any:
    """`value` with its PIL images as (H, W, C) arrays, its tensors as arrays, and crops of one size stacked."""
    if isinstance(value, Image.Image):
        return np.array(value).reshape(value.height, value.width, -1)
    if isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:
            raise UsageError('NumPy has no bfloat16: end in float32, and use loader(output="torch", dtype="bfloat16")')
        return np.ascontiguousarray(value.numpy(force=True)) if value.ndim else value.item()
    if isinstance(value, dict):
        return {name: as_arrays(inner) for name, inner in value.items()}
    if not isinstance(value, list | tuple):
        return value
    parts = list(map(as_arrays, value))
    are_alike = len({getattr(part, "shape", None) for part in parts}) == 1 and isinstance(parts[0], np.ndarray)
    return np.stack(parts) if are_alike else parts


def _call_with_annotations(transform: Transform, image: Any, others: Sample) -> tuple[Any, Sample]:
    if not transform.takes_annotations or KEYPOINTS in others:
        what = "keypoints" if transform.takes_annotations else "masks or boxes"
        raise UsageError(
            f"{transform.name} may move pixels, and cannot move {what} with them: use the op in feedline.vision"
            + ("" if transform.takes_annotations else " or torchvision.transforms.v2, or give map a plain function")
        )
    is_pil = isinstance(image, Image.Image)
    given: Sample = {IMAGE: image if is_pil else tv_tensors.Image(image)}
    size = (image.height, image.width) if is_pil else tuple(image.shape[-2:])
    masks = {role: np.array(others[role]) for role in (MASK, MASKS) if role in others}
    # Ours have their channels last, and torchvision's first.
    moved = [role for role, mask in masks.items() if role == MASK and mask.ndim == 3 and mask.shape[:2] == size]
    for role, mask in masks.items():
        given[role] = tv_tensors.Mask(np.moveaxis(mask, -1, 0) if role in moved else mask)
    if BOXES in others:
        # They stay torchvision's from one transform to the next, since an array would not say their format.
        if not isinstance(boxes := others[BOXES], tv_tensors.BoundingBoxes):
            boxes = tv_tensors.BoundingBoxes(
                np.array(boxes, np.float32).reshape(-1, 4), format="XYXY", canvas_size=size
            )
        given |= {BOXES: boxes, _PER_OBJECT: torch.arange(len(boxes))}

    returned = transform.original(given)
    image, numbers = returned[IMAGE], returned.get(_PER_OBJECT)
    if numbers is not None and len(numbers) < len(given[_PER_OBJECT]):
        kept = numbers.long().tolist()
        others = {role: _items(value, kept) for role, value in others.items() if role not in (MASK, MASKS, BOXES)}
    for role in masks:
        others = others | {role: as_arrays(returned[role].movedim(0, -1) if role in moved else returned[role])}
    return image, others | ({BOXES: returned[BOXES]} if BOXES in given else {})


def _items(values: Any, kept: list[int]) -> Any:
    return values[kept] if isinstance(values, np.ndarray) else [values[number] for number in kept]
