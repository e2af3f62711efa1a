"""The base classes of image ops, and FusedImageOps, which runs a chain of one or more of them together."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.core.columns import Column, Columns, Names
from feedline.core.errors import RowError, UsageError, check_choice, each_row
from feedline.core.image_layout import is_planar
from feedline.core.op import CORNERS, Allocate, Op, Setting, allocator
from feedline.core.pictures import has_palette, may_name_mask
from feedline.core.ragged import Array, Ragged
from feedline.core.schema import field_of
from feedline.vision.annotations import (
    IMAGE,
    MASK,
    OF_OBJECTS,
    PER_OBJECT,
    TIED_TO_PIXELS,
    Annotations,
    with_masks_decoded,
)
from feedline.vision.channel_axis import planar_rows
from feedline.vision.compile_ahead import expected
from feedline.vision.execute import execute
from feedline.vision.geometry import Filter
from feedline.vision.images import DecodedImages, Images, as_arrays, kind_of
from feedline.vision.input_checks import check_image_inputs
from feedline.vision.opened import Decodable, holds_opened
from feedline.vision.orient_annotations import aligned
from feedline.vision.program import Program

CLIP_AXES = 4


class OnImages(Op):
    """An op on an image column, which also knows the roles of the annotation columns beside it."""

    default_column = IMAGE
    #: Whether it moves pixels, so that boxes, masks and keypoints must move too.
    is_geometric = False

    @property
    def tied_columns(self) -> Names:
        return OF_OBJECTS if self.is_geometric else ()

    @property
    def doubtful_columns(self) -> Names:
        return (MASK,) if self.is_geometric else ()

    @property
    def following_columns(self) -> Names:
        return PER_OBJECT if self.is_geometric else ()

    @property
    def decoder(self) -> Decoder | None:
        """The Decoder that it is, or starts with."""
        return None

    def joined_to(self, earlier: tuple[ImageOp, ...]) -> Op | None:
        """For an op that is no ImageOp: one op with the effect of the `earlier` ones and then its own, if any."""
        return None

    def box_format_after(self, before: str | None) -> str | None:
        if self.is_geometric and before not in (None, CORNERS):
            raise UsageError(
                f"{self.name} moves boxes that are {CORNERS} in pixels, but they have been converted to {before}: "
                "put ConvertBoundingBoxFormat after it"
            )
        return CORNERS if self.is_geometric else before

    def as_input(self, name: str, column: Column) -> Column:
        """A mask's palette keeps its indices, where an image's would become colours."""
        if isinstance(column, list) and may_name_mask(name) and not self.decoder:
            return [np.asarray(value) if has_palette(value) else value for value in column]
        return column

    def roles_of(self, on: Names, given: Names | None) -> Names | None:
        for role, name in zip(given or on, on, strict=True):
            if role != name:
                check_choice("role", role, (IMAGE, *TIED_TO_PIXELS, *PER_OBJECT))
        roles = given or on
        if not set(roles) & set(TIED_TO_PIXELS):
            return None
        if IMAGE in roles:
            return roles
        if roles[0] in (*TIED_TO_PIXELS, *PER_OBJECT):
            if len(roles) == 1:
                return None
            raise UsageError(f"{self.name} needs the image too: name it first in on=")
        return (IMAGE, *roles[1:])


class ImageOp(OnImages):
    """The base class of image ops that fuse with their neighbours.

    An ImageOp never touches pixels. Its `plan` calls methods of a `Program`, for a whole chunk of images at once.
    Feedline then decodes only the pixels that the ops need, and moves boxes, masks and keypoints to match.

    Attributes:
        is_random: Set it if `plan` uses its `keys`.
        is_geometric: Set it if the op crops, pads, flips, resizes or warps, so that annotations are read and moved too.
        filter: The `Filter` with which it resamples, if it does, so that blending a mask's classes can be refused.
        crops_at_random: Set it if it draws positions in pixels, so that paired images of two sizes can be refused.

    Example:
        >>> class TopHalf(ImageOp):
        ...     is_geometric = True
        ...
        ...     def plan(self, program, keys):
        ...         program.crop(np.array([0, 0]), program.size_or_sizes // [2, 1])
        >>> TopHalf()(np.zeros((48, 64, 3), np.uint8)).shape
        (24, 64, 3)
    """

    filter = Filter.NONE
    crops_at_random = False
    #: Whether it treats all values alike, so that it does not matter which axis holds the channels.
    ignores_layout = False
    #: Whether the user has said that its input has the channels first.
    is_given_planar: bool | None = None

    @property
    def knows_layout(self) -> bool:  # type: ignore[override]
        return not self.ignores_layout

    @property
    def blends(self) -> bool:
        """Whether it mixes neighbouring pixels."""
        return self.filter not in (Filter.NONE, Filter.NEAREST)

    @property
    def keeps_values(self) -> bool:
        """Whether it only moves pixels and never changes a value, which makes it safe for a mask."""
        return self.is_geometric and not self.blends

    def check_inputs(self, own: Columns, roles: Names | None, other: Columns) -> None:
        FusedImageOps((self,)).check_inputs(own, roles, other)

    @abstractmethod
    def plan(self, program: Program, keys: Array) -> None:
        """Describe this op's effect on a chunk of images, by calling methods of `program`.

        It may be called on several threads at once, so it must not change `self`.

        Args:
            program: The images' current sizes and type, and the methods that transform them.
            keys: One random key for each image. `uniform(keys, n)` turns them into n numbers for each. Use no other
                source of randomness, or results will not be reproducible.
        """

    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        return FusedImageOps((self,)).apply(column, keys, allocate)

    def apply_together(self, columns: Columns, keys: Sequence[Array], allocate: Allocate, setting: Setting) -> Columns:
        return FusedImageOps((self,)).apply_together(columns, keys, allocate, setting)

    def fuse(self, following: Op) -> Op | None:
        return FusedImageOps((self,)).fuse(following)


class Decoder(ImageOp):
    """An op that takes encoded bytes, and so can only be first in a chain."""

    keeps_values = True
    #: Whether it applies orientation tags, and whether annotations are known to be for the upright image.
    orients = True
    annotations_are_upright = False
    #: It is false if the boxes are converted to corners only later, so that they cannot be turned with the image.
    boxes_are_corners = True

    @property
    def decoder(self) -> Decoder:
        return self

    def leading_to(self, later: Op) -> Decoder:
        if not later.takes_other_boxes:
            return self
        told = copy.copy(self)
        told.boxes_are_corners = False
        return told

    @abstractmethod
    def open(self, column: Column) -> Decodable: ...

    @property
    @abstractmethod
    def fixes_kind(self) -> bool:
        """Whether every file gives 8-bit pixels with the same channels."""

    def plan(self, program: Program, keys: Array) -> None:
        pass


@dataclass(frozen=True)
class FusedImageOps(OnImages):
    ops: tuple[ImageOp, ...]

    @property
    def name(self) -> str:
        return "+".join(op.name for op in self.ops)

    @property
    def is_geometric(self) -> bool:  # type: ignore[override]
        return any(op.is_geometric for op in self.ops)

    @property
    def knows_layout(self) -> bool:  # type: ignore[override]
        return any(op.knows_layout for op in self.ops)

    def fuse(self, following: Op) -> Op | None:
        if isinstance(following, ImageOp) and not isinstance(following, Decoder):
            return expected(FusedImageOps((*self.ops, following)))
        return following.joined_to(self.ops) if isinstance(following, OnImages) else None

    @property
    def decoder(self) -> Decoder | None:
        return self.ops[0] if isinstance(self.ops[0], Decoder) else None

    def leading_to(self, later: Op) -> Op:
        if self.decoder and later.takes_other_boxes:
            return replace(self, ops=(self.decoder.leading_to(later), *self.ops[1:]))
        return self

    def check_inputs(self, own: Columns, roles: Names | None, other: Columns) -> None:
        check_image_inputs(self, own, roles, other)

    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        return self.apply_together({IMAGE: column}, keys, allocate, Setting())[IMAGE]

    def apply_together(self, columns: Columns, keys: Sequence[Array], allocate: Allocate, setting: Setting) -> Columns:
        column, first = columns[IMAGE], self.ops[0]
        others = {role: other for role, other in columns.items() if role != IMAGE}
        if isinstance(first, Decoder):
            encoded = first.open(column)
            are_upright = first.annotations_are_upright or setting.metadata.get("annotations_are_upright")
            if others and not are_upright and encoded.turns():
                decoded = with_masks_decoded(others, first.orients)
                others = aligned(others, decoded, encoded, setting.metadata, first.boxes_are_corners)
            elif not self.is_geometric:  # masks that move are decoded later, when the part that is needed is known
                others = with_masks_decoded(others, first.orients)
            if first.fixes_kind:
                return self._run(encoded, others, keys, allocate, setting)
            column = encoded.whole()

        arrays = as_arrays(column)
        given = False if isinstance(first, Decoder) else first.is_given_planar
        default = False if all(op.ignores_layout for op in self.ops) else None
        planar = planar_rows(column, arrays, default) if given is None else [given] * len(arrays)
        if arrays[0].ndim == CLIP_AXES:
            if others and self.is_geometric:
                raise UsageError(f"{self.name} cannot move boxes, masks or keypoints with a clip")
            return others | {IMAGE: self._run_on_clips(arrays, planar, keys, allocate)}
        are_alike = isinstance(column, np.ndarray) or len(set(map(kind_of, arrays, planar))) == 1
        if are_alike and not isinstance(column, list):
            return self._run(DecodedImages(arrays, planar[0]), others, keys, allocate, setting)
        # Arrays from the user's Python may differ in any way, so the result is a list unless an op fixes the size.
        if are_alike and isinstance(column, list):
            with _blaming(column, 0) if holds_opened(column) else nullcontext():
                result = self._run(DecodedImages(arrays, planar[0]), others, keys, allocate, setting)
            return result | {IMAGE: list(result[IMAGE])} if isinstance(result[IMAGE], Ragged) else result

        def run_alone(row: int) -> Columns:
            own = {role: other[row : row + 1] for role, other in others.items()}
            with _blaming(column, row):
                image = DecodedImages([arrays[row]], planar[row])
                return self._run(image, own, _of_row(keys, row), allocator(1), setting)

        rows = each_row(len(arrays), run_alone)
        if len(set(planar)) > 1:
            is_planar.set(None)
        return {role: [next(iter(row[role])) for row in rows] for role in columns}

    def _run(
        self, images: Images, others: Columns, keys: Sequence[Array], allocate: Allocate, setting: Setting
    ) -> Columns:
        orient = self.decoder.orients if self.decoder else None
        annotations = Annotations(others, setting, images.sizes, orient) if others and self.is_geometric else None
        program = Program(images, annotations.objects if annotations else None)
        for op, op_keys in zip(self.ops, keys, strict=True):
            calls = program.geometric_calls
            op.plan(program, op_keys)
            if program.geometric_calls > calls and not op.is_geometric:
                raise UsageError(f"{op.name} moves pixels, so its class must set is_geometric = True")
        if not all(op.ignores_layout for op in self.ops):
            is_planar.set(program.planar)
        image = self._pixels(program, images, allocate)
        return (annotations.after(program, images.sizes) if annotations else others) | {IMAGE: image}

    def _pixels(self, program: Program, images: Images, allocate: Allocate) -> Column:
        """A subclass leaves this step to a device."""
        return execute(program.finish(), images, program.fixed_size, allocate)

    def _run_on_clips(
        self, clips: Array | list[Array], planar: list[bool], keys: Sequence[Array], allocate: Allocate
    ) -> Column:
        """Treat each frame as an image with its clip's keys, so that the frames share their random draws."""
        if isinstance(clips, list):
            return each_row(
                len(clips),
                lambda row: next(
                    iter(self._run_on_clips(clips[row][None], [planar[row]], _of_row(keys, row), allocator(1)))
                ),
            )
        count, length = clips.shape[:2]
        stacked: list[Array] = []

        def allocate_frames(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
            stacked.append(allocate((length, *shape), dtype))
            return stacked[0].reshape(count * length, *shape)

        if not length:
            raise UsageError(f"{self.name} was given a clip with no frames: {field_of(clips)}")
        frames = DecodedImages(clips.reshape(count * length, *clips.shape[2:]), planar[0])
        try:
            result = self._run(frames, {}, [np.repeat(own, length) for own in keys], allocate_frames, Setting())[IMAGE]
        except RowError as failure:
            raise RowError(failure.row // length, failure.error) from None
        if stacked:
            return stacked[0]
        images = list(result)
        return [np.stack(images[first : first + length]) for first in range(0, count * length, length)]


@contextmanager
def _blaming(images: Any, row: int) -> Iterator[None]:
    """Name the record in a refusal that may be due to its own type or channels."""
    try:
        yield
    except UsageError as error:
        mode = images[row].mode if isinstance(images, list) and holds_opened(images[row : row + 1]) else "RGB"
        advice = "" if mode == "RGB" else f". It is a PIL image of mode {mode}: put Decode() first to make it RGB"
        raise RowError(row, UsageError(f"{error}{advice}")) from None


def _of_row(keys: Sequence[Array], row: int) -> list[Array]:
    return [own[row : row + 1] for own in keys]
