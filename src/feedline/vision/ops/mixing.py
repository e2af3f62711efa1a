"""MixUp and CutMix, which blend each sample of a batch with the one before it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core.columns import Column, Columns, Names
from feedline.core.errors import UsageError, check_count, quoted
from feedline.core.op import Allocate, Op, Setting
from feedline.core.ragged import Array
from feedline.core.schema import field_of
from feedline.vision.annotations import IMAGE, MASK, OF_OBJECTS
from feedline.vision.channel_axis import planar_rows
from feedline.vision.find_masks import left_behind, masks_among
from feedline.vision.kernels.blend import blend_with_previous
from feedline.vision.ops.arguments import positive_interval

LABEL = "label"


class Mixer(Op):
    """An op that mixes a batch's images, with one random draw for the batch, and turns labels into class weights."""

    default_column, other_default_columns = IMAGE, (LABEL,)
    is_random = needs_batches = True
    num_classes: int | None

    @property
    def tied_columns(self) -> Names:
        return OF_OBJECTS

    @property
    def doubtful_columns(self) -> Names:
        return (MASK,)

    def check_inputs(self, own: Columns, roles: Names | None, other: Columns) -> None:
        for name in masks_among(other, list(own.values())[(roles or (IMAGE,)).index(IMAGE)]):
            raise left_behind(self.name, name, "select the other columns first")

    @abstractmethod
    def mix(self, images: Array, generator: np.random.Generator, out: Array) -> float:
        """Write the mixed images to `out`, and return the weight of each image's own label."""

    def roles_of(self, on: Names, given: Names | None) -> Names:
        roles = given or (on if {IMAGE, LABEL} <= set(on) else (IMAGE, LABEL, *on[2:]))
        if len(set(roles)) != len(on) or not {IMAGE, LABEL} <= set(roles) or {MASK, *OF_OBJECTS} & set(roles):
            raise UsageError(f"{self.name} takes the columns of the image and of the label, not {quoted(on)}")
        return roles

    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        raise UsageError(f"{self.name} needs the labels too: call it on a dict of {IMAGE!r} and {LABEL!r}")

    def apply_together(self, columns: Columns, keys: Sequence[Array], allocate: Allocate, setting: Setting) -> Columns:
        images, shares = columns[IMAGE], self._shares(np.asarray(columns[LABEL]))
        if not isinstance(images, np.ndarray) or images.ndim < 3:
            raise UsageError(f"{self.name} needs decoded images of one size, not {field_of(images)}")
        out = allocate(images.shape[1:], images.dtype)
        own = np.float32(self.mix(images, np.random.default_rng(int(keys[0].sum())), out))
        targets = {name: self._target(name, columns[name]) for name in columns if name not in (IMAGE, LABEL)}
        mixed: Columns = {IMAGE: out}
        for name, rows in ({LABEL: shares} | targets).items():
            mixed[name] = own * rows + (1 - own) * np.roll(rows, 1, axis=0)
        return mixed

    def _target(self, name: str, column: Column) -> Array:
        if not isinstance(column, np.ndarray) or column.dtype.kind != "f":
            raise UsageError(f"{self.name} can mix {name!r} as it does the labels only if that is floats of one shape")
        return column

    def _shares(self, labels: Array) -> Array:
        if labels.ndim == 2 and self.num_classes in (None, labels.shape[1]) and labels.shape[1] > 1:
            return labels.astype(np.float32)
        if self.num_classes is None or labels.shape[1:] not in ((), (1,)) or labels.dtype.kind not in "iu":
            raise UsageError(
                f"{self.name} needs whole-number labels and num_classes=, or labels shaped (batch, classes)"
            )
        if not 0 <= labels.min() <= labels.max() < self.num_classes:
            raise UsageError(
                f"the labels reach from {labels.min()} to {labels.max()}, but num_classes is {self.num_classes}"
            )
        return np.asarray(labels.reshape(-1, 1) == np.arange(self.num_classes), np.float32)


class _BetaMixer(Mixer):
    def __init__(self, alpha: float = 1.0, num_classes: int | None = None) -> None:
        self.alpha = positive_interval("alpha", (alpha, alpha))[0]
        self.num_classes = None if num_classes is None else check_count("num_classes", num_classes)


class MixUp(_BetaMixer):
    """Blend each image of a batch with the previous one. Map it after `batch`.

    `label` becomes float32 class weights, shaped (batch, classes).

    Args:
        alpha: Each batch's blending weight is drawn from Beta(alpha, alpha).
        num_classes: The number of classes. It is not needed if the labels are already shaped (batch, classes).

    Example:
        >>> batch = {"image": np.zeros((2, 48, 64, 3), np.uint8), "label": [0, 3]}
        >>> V.MixUp(num_classes=5)(batch)["label"].shape
        (2, 5)
    """

    def mix(self, images: Array, generator: np.random.Generator, out: Array) -> float:
        own = generator.beta(self.alpha, self.alpha)
        rows = np.require(images, None if images.dtype == np.uint8 else np.float32, ("C", "W")).reshape(len(images), -1)
        blended = out.reshape(rows.shape) if rows.dtype == out.dtype else np.empty_like(rows)
        blend_with_previous(rows, np.float32(own), np.float32(0 if out.dtype.kind == "f" else 0.5), blended)
        if rows.dtype != out.dtype:
            out[:] = blended.reshape(out.shape)
        return own


class CutMix(_BetaMixer):
    """Paste a rectangle of the previous image onto each image of a batch. Map it after `batch`.

    `label` becomes float32 class weights, shaped (batch, classes), in proportion to the areas.

    Args:
        alpha: The fraction of its own area that an image keeps is drawn from Beta(alpha, alpha), once a batch.
        num_classes: The number of classes. It is not needed if the labels are already shaped (batch, classes).

    Example:
        >>> batch = {"image": np.zeros((2, 48, 64, 3), np.uint8), "label": [0, 3]}
        >>> V.CutMix(num_classes=5)(batch)["label"].shape
        (2, 5)
    """

    def mix(self, images: Array, generator: np.random.Generator, out: Array) -> float:
        channels = (slice(None),) if images.ndim > 3 and not planar_rows(images, images)[0] else ()
        size = np.array(images.shape[: images.ndim - len(channels)][-2:])
        half_size = (size * np.sqrt(1 - generator.beta(self.alpha, self.alpha)) / 2).astype(np.int64)
        centre = generator.integers(size)
        low, high = np.maximum(centre - half_size, 0), np.minimum(centre + half_size, size)
        box: Any = (..., *map(slice, low, high), *channels)
        out[:] = images
        out[1:][box], out[:1][box] = images[:-1][box], images[-1:][box]
        return float(1 - (high - low).prod() / size.prod())


class MixerChoice(Mixer):
    """One of `options` for each batch, each a list of at most one mixer."""

    def __init__(self, options: Sequence[Sequence[Mixer]], chances: Array) -> None:
        classes = {mixer.num_classes for option in options for mixer in option}
        if len(classes) > 1 or max(map(len, options)) > 1:
            raise UsageError("each choice must be one MixUp or CutMix, and all must have the same num_classes")
        self.options, self.chances, (self.num_classes,) = options, chances, classes

    def mix(self, images: Array, generator: np.random.Generator, out: Array) -> float:
        for mixer in self.options[generator.choice(len(self.options), p=self.chances)]:
            return mixer.mix(images, generator, out)
        out[:] = images
        return 1.0
