"""The op that `map` makes of transforms. It runs them fused as far as they translate, and calls the rest."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, takewhile
from typing import Any

import numpy as np
from PIL import Image

from feedline import vision as V
from feedline.core import user_lock
from feedline.core.columns import Blobs, Column, Columns, Names, from_samples, to_samples
from feedline.core.errors import RowError, UsageError, each_row
from feedline.core.functions import is_transform
from feedline.core.image_layout import is_planar
from feedline.core.op import Allocate, Op, Setting, allocator
from feedline.core.ragged import Array
from feedline.core.random import derive
from feedline.vision.annotations import IMAGE, TIED_TO_PIXELS, with_masks_decoded
from feedline.vision.channel_axis import USUAL_CHANNELS, planar_rows
from feedline.vision.fused import Decoder, FusedImageOps, ImageOp, OnImages
from feedline.vision.images import as_arrays
from feedline.vision.translate.recognise import NotNative, class_names, exact_name, shown
from feedline.vision.translate.transform import MustBeCalled, Transform, in_turn, parts_of

_MIXERS = {"v2.MixUp": V.MixUp, "v2.CutMix": V.CutMix}
#: The ops in one place of the pipeline, which share its random keys: one of ours, or some transforms.
Place = tuple[ImageOp, ...]


def with_ops_for_transforms(steps: Sequence[Any], is_batched: bool, thread_safe: bool, on: Any = None) -> list[Any]:
    """The steps of a `map`, with an op in the place of each run of torchvision's and timm's transforms."""
    result: list[Any] = []
    as_op = partial(Transform, is_paired=isinstance(on, list | tuple | Mapping) and len(on) > 1)
    for is_foreign, run in groupby(steps, is_transform):
        if not is_foreign:
            first, *rest = run
            if result and isinstance(result[-1], Transforms) and not isinstance(first, Op):
                result[-1] = replace(result[-1], gives_as_returned=True)
            result += [first, *rest]
            continue
        for mixes, transforms in groupby((each for step in run for each in in_turn(step)), _mixes):
            if mixes:
                result += map(_mixer, transforms)
            else:
                result.append(Transforms((tuple(map(as_op, transforms)),), is_batched, thread_safe))
    return result


def _mixes(transform: Any) -> bool:
    return any(_MIXERS.keys() & class_names(part) for part in parts_of(transform))


def _mixer(transform: Any) -> Any:
    try:
        name = exact_name(transform)
    except NotNative:
        name = ""
    if name in _MIXERS and getattr(transform._labels_getter, "__name__", "") == "_find_labels_default_heuristic":
        return _MIXERS[name](transform.alpha, transform.num_classes)
    if name == "v2.RandomChoice":
        return V.RandomChoice(
            [[] if _is_identity(each) else _mixer(each) for each in transform.transforms], transform.p
        )
    if name == "v2.RandomApply":
        return V.RandomApply(list(map(_mixer, transform.transforms)), transform.p)
    raise UsageError(
        f"map takes MixUp and CutMix as torchvision makes them, with no labels_getter, and not {shown(transform)}: "
        "use V.MixUp or V.CutMix, with on=[image, label] naming the columns"
    )


def _is_identity(transform: Any) -> bool:
    return class_names(transform)[:1] in (["v2.Identity"], ["torch.Identity"])


@dataclass(frozen=True)
class Transforms(OnImages):
    """Transforms, and any image ops that have fused with them. Files are decoded to RGB, and not turned."""

    places: tuple[Place, ...]
    is_batched: bool = False
    thread_safe: bool = False
    #: A plain function comes next, so it gets the PIL image or tensor that the last transform would give it.
    gives_as_returned: bool = False

    @property
    def ops(self) -> tuple[ImageOp, ...]:
        return tuple(op for place in self.places for op in place)

    @property
    def name(self) -> str:
        return "+".join(op.name for op in self.ops)

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return any(op.is_random for op in self.ops)

    @property
    def is_geometric(self) -> bool:  # type: ignore[override]
        return any(op.is_geometric for op in self.ops)

    @property
    def runs_python(self) -> bool:  # type: ignore[override]
        return any(isinstance(op, Transform) and op.runs_python for op in self.ops)

    @property
    def decoder(self) -> Decoder | None:
        return self.ops[0].decoder

    def box_format_after(self, before: str | None) -> str | None:
        converted = [op.box_format for op in self.ops if isinstance(op, Transform) and op.box_format]
        return [super().box_format_after(before), *converted][-1]

    def fuse(self, following: Op) -> Op | None:
        if isinstance(following, Transforms):
            thread_safe = self.thread_safe and following.thread_safe
            return replace(following, places=self.places + following.places, thread_safe=thread_safe)
        if isinstance(following, ImageOp) and not isinstance(following, Decoder):
            return replace(self, places=(*self.places, (following,)))
        return None

    def joined_to(self, earlier: tuple[ImageOp, ...]) -> Op | None:
        return replace(self, places=(*((op,) for op in earlier), *self.places))

    def check_inputs(self, own: Columns, roles: Names | None, other: Columns) -> None:
        without_roles = other | (dict(list(own.items())[1:]) if roles is None else {})
        for name, column in without_roles.items() if self.is_geometric else ():
            if isinstance(column, list) and any(map(_is_annotation, column[:1])):
                raise UsageError(
                    f"{self.name} moves pixels, so {name!r} would no longer match the image: make its masks and boxes "
                    "columns with roles in on=, or map `lambda sample: transform(sample)` over tv_tensors"
                )
        image = list(own.values())[roles.index(IMAGE) if roles else 0]
        FusedImageOps((*self._decoder_for(image), *self.ops)).check_inputs(own, roles, other)

    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        return self.apply_together({IMAGE: column}, keys, allocate, Setting())[IMAGE]

    def apply_together(self, columns: Columns, keys: Sequence[Array], allocate: Allocate, setting: Setting) -> Columns:
        decoder = self._decoder_for(columns[IMAGE])
        own_keys = [keys[0]] * len(decoder) + [
            derive(of_place, number) if isinstance(op, Transform) else of_place
            for place, of_place in zip(self.places, keys, strict=True)
            for number, op in enumerate(place)
        ]
        results = self._run((*decoder, *self.ops), own_keys, columns, allocate, setting)
        if not self.is_batched:
            return results
        # No collation follows a map of batches.
        dense = [role for role in results if role == IMAGE or isinstance(columns[role], np.ndarray)]
        return results | {role: _stacked(results[role]) for role in dense}

    def _decoder_for(self, images: Column) -> tuple[ImageOp, ...]:
        are_files = isinstance(images, Blobs) or (
            isinstance(images, list) and any(type(row) is bytes for row in images)
        )
        return (V.Decode(orient=False),) if are_files and isinstance(self.ops[0], Transform) else ()

    def _run(
        self, ops: Sequence[ImageOp], keys: Sequence[Array], columns: Columns, allocate: Allocate, setting: Setting
    ) -> Columns:
        images, stop = columns[IMAGE], len(ops)
        if isinstance(ops[0], Transform) and isinstance(images, list):
            if len(kinds := set(map(_pixels_kind, images))) > 1:
                return self._run_each_alone(ops, keys, columns, setting)
            stop = 0 if None in kinds else stop
        while stop:
            try:
                if stop == len(ops):
                    return self._given_on(FusedImageOps(tuple(ops)).apply_together(columns, keys, allocate, setting))
                fused = FusedImageOps(tuple(ops[:stop]))
                columns = fused.apply_together(columns, keys[:stop], allocator(len(images)), setting)
                break
            except (MustBeCalled, RowError) as error:
                if (transform := _untranslated(error)) is None:
                    raise
                stop = ops.index(transform)
                # An array would not say that it stands for a tv_tensors.Image, so that conversion is called too.
                stop -= stop > 0 and ops[stop - 1].name == "ToImage"
        called: list[Any] = list(takewhile(lambda op: isinstance(op, Transform), ops[stop:]))
        end = stop + len(called)
        columns = self._call(called, keys[stop:end], columns, self.gives_as_returned and end == len(ops))
        return self._run(ops[end:], keys[end:], columns, allocate, setting) if end < len(ops) else columns

    def _given_on(self, columns: Columns) -> Columns:
        if not self.gives_as_returned:
            return columns
        from feedline.vision.translate.calling import as_returned_by

        arrays = as_arrays(columns[IMAGE])
        rows = zip(arrays, planar_rows(columns[IMAGE], arrays), strict=True)
        return columns | {IMAGE: [as_returned_by(self.ops[-1].name, *row) for row in rows]}

    def _run_each_alone(
        self, ops: Sequence[ImageOp], keys: Sequence[Array], columns: Columns, setting: Setting
    ) -> Columns:
        """So that how a row is transformed never depends on the rows that share its chunk."""
        planar = planar_rows(columns[IMAGE], list(columns[IMAGE]))

        def run(row: int) -> Any:
            is_planar.set(planar[row])
            one = {role: column[row : row + 1] for role, column in columns.items()}
            result = self._run(ops, [own[row : row + 1] for own in keys], one, allocator(1), setting)
            return to_samples(result)[0]

        return from_samples(each_row(len(columns[IMAGE]), run))

    def _call(self, transforms: list[Transform], keys: Sequence[Array], columns: Columns, as_returned: bool) -> Columns:
        from feedline.vision.translate.calling import call_in_turn

        samples = to_samples(with_masks_decoded(columns, orient=False))
        call = partial(call_in_turn, transforms, seeds_globals=not self.thread_safe, as_returned=as_returned)
        thread_safe = self.thread_safe or all(transform.is_thread_safe for transform in transforms)
        seeds = np.stack(keys, axis=1).tolist()
        planar = planar_rows(columns[IMAGE], [sample[IMAGE] for sample in samples])
        return from_samples(user_lock.call_each(call, seeds, samples, planar, thread_safe=thread_safe))


def _is_annotation(value: Any) -> bool:
    """Whether it is a mask, boxes or keypoints as torchvision's datasets give them, alone or in a target's dict."""
    if isinstance(value, Mapping):
        return any(name in TIED_TO_PIXELS or _is_annotation(inner) for name, inner in value.items())
    kind = type(value)
    return kind.__module__.startswith("torchvision.") and kind.__name__ in ("Mask", "BoundingBoxes", "KeyPoints")


def _stacked(rows: Column) -> Any:
    """The rows as one array or tensor, if they are alike."""
    if not isinstance(rows, list) or len({(type(row), getattr(row, "shape", id(row))) for row in rows}) > 1:
        return rows
    if isinstance(rows[0], sys.modules["torch"].Tensor):
        return sys.modules["torch"].stack(rows)
    return np.stack(rows) if isinstance(rows[0], np.ndarray | np.generic) else rows


def _untranslated(error: BaseException | None) -> Transform | None:
    """The transform that stopped a plan. The error may have been turned into one that names a row."""
    while error is not None and not isinstance(error, MustBeCalled):
        error = error.__context__
    return error.transform if error else None


def _pixels_kind(image: Any) -> object:
    """A key that is equal for rows of one form. It is None for a row that only the transforms can take."""
    if isinstance(image, Image.Image):
        return image.mode if image.mode in ("RGB", "L") else None
    if isinstance(image, np.ndarray):
        return image.dtype, image.ndim, image.shape[-1] if image.ndim > 2 and image.shape[-1] in USUAL_CHANNELS else 0
    is_image = type(image) is sys.modules["torch"].Tensor and image.ndim == 3 and image.shape[-1] not in USUAL_CHANNELS
    return str(image.dtype) if is_image and str(image.dtype) in ("torch.uint8", "torch.float32") else None
