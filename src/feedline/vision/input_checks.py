"""Refuses inputs that a chain of image ops would corrupt, such as a mask that would be blended or left unmoved."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from feedline.core.columns import Column, Columns, Names
from feedline.core.errors import DataError, RowError, UsageError
from feedline.core.ragged import Array
from feedline.vision.annotations import IMAGE, TIED_TO_PIXELS
from feedline.vision.find_masks import covers, how_to_name, left_behind, mask_in, masks_among, picture_in
from feedline.vision.images import DecodedImages, Images, as_arrays, sizes_of
from feedline.vision.opened import headers_of
from feedline.vision.orient_annotations import check_none_left_stored, value_at
from feedline.vision.program import Program


class Chain(Protocol):
    """What the checks need of a FusedImageOps, which cannot be imported here because it imports this module."""

    @property
    def name(self) -> str: ...
    @property
    def ops(self) -> Sequence[Any]: ...
    @property
    def decoder(self) -> Any: ...
    @property
    def is_geometric(self) -> bool: ...


def check_image_inputs(chain: Chain, own: Columns, roles: Names | None, other: Columns) -> None:
    on = tuple(own)
    main = on[roles.index(IMAGE)] if roles else on[0]
    image, decoder = own[main], chain.decoder
    # If another column is called "image", any masks belong to that one.
    masks = {} if IMAGE in other else masks_among(other, image)
    if roles is None:
        for name in on:
            _check_not_spoilt(chain, name, own)
        if len(on) > 1:
            _check_one_size(chain, own)
    elif chain.is_geometric:
        for role, name in zip(roles, on, strict=True):
            if role not in (IMAGE, *TIED_TO_PIXELS) and (picture := picture_in(own[name])) and covers(picture, image):
                raise left_behind(chain.name, name, how_to_name(name, on, roles))
    for name in masks if chain.is_geometric else ():
        raise left_behind(chain.name, name, how_to_name(name, on, roles))
    if decoder and decoder.orients and not decoder.annotations_are_upright:
        masks |= {} if roles else masks_among({name: own[name] for name in on[1:]}, image)
        advice = {name: how_to_name(name, on, roles) for name in masks}
        for name in () if roles else on[1:]:
            if name not in masks and _is_drawn_over(own[name], image):
                masks[name], advice[name] = own[name], "give Decode(orient=False) to leave both so"
        if masks:
            check_none_left_stored(masks, headers_of(image, orient=True), advice)


def _is_drawn_over(column: Column, image: Column) -> bool:
    """Whether it is like a depth map: of the image's size, and no JPEG, which would have a tag of its own."""
    own, beside = picture_in(column), picture_in(image)
    if own is None or beside is None or own.sides != beside.sides:
        return False
    return not (own.is_file and value_at(column, 0).startswith(b"\xff\xd8"))


def _check_not_spoilt(chain: Chain, name: str, own: Columns) -> None:
    """Refuse ops that would corrupt a mask. Changing its values is allowed only if it is mapped alone."""
    on = tuple(own)
    if (mask := mask_in(name, own[name], own[on[0]])) is None or mask.is_float:
        return
    if chain.decoder and chain.decoder.fixes_kind and mask.needs_stored_values:
        harm, remedy = "decode its classes to colours", 'Decode("UNCHANGED")'
    elif any(op.blends for op in chain.ops):
        harm, remedy = "blend its classes", 'interpolation="nearest"'
    elif len(on) > 1 and not all(op.keeps_values for op in chain.ops):
        harm, remedy = "change its classes", "ops that only move pixels"
    else:
        return
    raise UsageError(
        f"{chain.name} would take {name!r} for a photograph and {harm}: {how_to_name(name, on, None)}, "
        f"or use {remedy}. If it is a photograph, rename it first"
    )


def _check_one_size(chain: Chain, own: Columns) -> None:
    if not any(op.crops_at_random for op in chain.ops):
        return
    with suppress(UsageError):  # if the error is real, the ops raise it later
        (first, sizes), *rest = ((name, _sizes_when_cropped(chain, column)) for name, column in own.items())
        for name, others in rest:
            if (differ := (sizes != others).any(axis=1)).any():
                row = int(differ.argmax())
                shown = [f"{width}x{height}" for height, width in (sizes[row], others[row])]
                cause = (
                    f"{first!r} is {shown[0]} and {name!r} is {shown[1]}, so one draw would crop other parts of them: "
                    "resize them to one size first, or give each a map of its own"
                )
                raise RowError(row, DataError(cause))


def _sizes_when_cropped(chain: Chain, column: Column) -> Array:
    images: Images
    if chain.decoder:
        images = headers_of(column, chain.decoder.orients)
    else:
        first = as_arrays(column)[0]
        images = DecodedImages([first[0] if first.ndim > 3 and len(first) else first])
        images.sizes = sizes_of(column, default=False)
    program = Program(images)
    for op in chain.ops:
        if op.crops_at_random:
            break
        if op.is_geometric:
            try:
                op.plan(program, np.zeros(len(column), np.uint64))
            except UsageError:  # a transform that has to be called is taken to keep the size, unless its name says not
                if any(word in op.name for word in ("Resize", "Scale", "Crop", "Size")):
                    raise
    return program.sizes
