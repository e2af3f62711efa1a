"""Runs any number of image ops as one. A single op takes the same path."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.columns import Blobs, Column
from feedline.core.errors import DataError, UsageError, each_row
from feedline.core.op import Allocate, Op
from feedline.core.ragged import Array, Ragged
from feedline.core.schema import Field, field_of
from feedline.vision.encoded import EncodedImages
from feedline.vision.execute import execute
from feedline.vision.images import DecodedImages, Images, as_arrays, kind_of
from feedline.vision.program import Program


class ImageOp(Op):
    default_column = "image"

    @abstractmethod
    def plan(self, program: Program, keys: Array) -> None:
        """Add this op to `program`, with one random key for each image."""

    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        return FusedImageOps((self,)).apply(column, keys, allocate)

    def fuse(self, following: Op) -> Op | None:
        return FusedImageOps((self,)).fuse(following)


class Decoder(ImageOp):
    """An op that starts from bytes, and so can only be first."""

    @abstractmethod
    def open(self, blobs: Blobs) -> EncodedImages: ...

    @property
    @abstractmethod
    def fixes_kind(self) -> bool:
        """Whether every file gives 8-bit pixels with the same channels."""

    def plan(self, program: Program, keys: Array) -> None:
        pass


@dataclass(frozen=True)
class FusedImageOps(Op):
    ops: tuple[ImageOp, ...]

    @property
    def name(self) -> str:
        return "+".join(op.name for op in self.ops)

    def fuse(self, following: Op) -> Op | None:
        if isinstance(following, ImageOp) and not isinstance(following, Decoder):
            return FusedImageOps((*self.ops, following))
        return None

    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        first = self.ops[0]
        if isinstance(first, Decoder):
            encoded = first.open(_as_blobs(column))
            if first.fixes_kind:
                return self._run(encoded, keys, allocate)
            decoded = encoded.whole()
            column = each_row(len(column), lambda _: next(decoded))

        arrays = as_arrays(column)
        if not isinstance(column, list):
            return self._run(DecodedImages(arrays), keys, allocate)
        # Values from Python may differ in every way, and whether they share a size is not ours to settle.
        if len(set(map(kind_of, arrays))) == 1:
            drawn = self._run(DecodedImages(arrays), keys, allocate)
            return drawn if isinstance(drawn, np.ndarray) else list(drawn)
        return each_row(len(arrays), lambda row: self._run_alone(arrays[row], [k[row : row + 1] for k in keys]))

    def _run(self, images: Images, keys: Sequence[Array], allocate: Allocate) -> Array | Ragged:
        program = Program(images)
        for op, op_keys in zip(self.ops, keys, strict=True):
            op.plan(program, op_keys)
        return execute(program, images, allocate)

    def _run_alone(self, image: Array, keys: Sequence[Array]) -> Any:
        return self._run(DecodedImages([image]), keys, lambda shape, dtype: np.empty((1, *shape), dtype))[0]


def _as_blobs(column: Column) -> Blobs:
    if isinstance(column, Blobs):
        return column
    if isinstance(column, Ragged) and field_of(column) == Field("uint8", (None,)):
        return Blobs(column)

    def file_at(row: int) -> bytes:
        value: Any = column[row]
        if value is None:
            raise DataError("the image is missing (None)")
        if not isinstance(value, bytes | bytearray | memoryview) and np.ndim(value) != 1:
            raise UsageError(f"Decode needs a file's bytes, but this column holds {field_of([value])}")
        return bytes(value)

    return Blobs.from_rows(each_row(len(column), file_at))
