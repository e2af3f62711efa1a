"""Lets Decode take PIL images, as torch's and Hugging Face's datasets give them, as it takes their files."""

from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from feedline.core.columns import Column
from feedline.core.errors import DataError, each_row
from feedline.core.ragged import Array
from feedline.vision import pillow
from feedline.vision.encoded import EncodedImages, ImageHeaders, as_blobs
from feedline.vision.images import DecodedImages
from feedline.vision.jpeg.orientation import TURNS, Turn


class OpenedImages(DecodedImages):
    """A chunk of PIL images, perhaps among files' bytes, with the methods of `EncodedImages`."""

    def __init__(self, column: Column, mode: str | None, orient: bool) -> None:
        self._turns: dict[int, Turn] = {}
        values = list(column)
        self._upright = each_row(len(values), lambda row: self._pixels(row, values[row], mode, orient))
        super().__init__(self._upright, planar=False)
        self.sizes = np.array([pixels.shape[:2] for pixels in self._upright])

    def _pixels(self, row: int, value: Any, mode: str | None, orient: bool) -> Array:
        if not isinstance(value, Image.Image):
            file = EncodedImages(as_blobs([value]), mode, orient)
            if turn := file.turns().get(0):
                self._turns[row] = turn
            return file.whole()[0]
        try:
            pixels = pillow.pixels_of(value, mode)
            turn = TURNS.get(pillow.orientation_of(value)) if orient else None
        except (OSError, ValueError) as error:  # it was opened lazily, or Pillow cannot convert its mode
            raise DataError(f"the image cannot be decoded: {error}") from error
        if turn:
            self._turns[row] = turn
        return turn.upright(pixels) if turn else pixels

    def turns(self) -> dict[int, Turn]:
        return self._turns

    def whole(self) -> list[Array]:
        return self._upright


Decodable: TypeAlias = EncodedImages | OpenedImages


def holds_opened(column: Column) -> bool:
    return isinstance(column, list) and any(isinstance(value, Image.Image) for value in column)


def open_images(column: Column, mode: str | None, orient: bool) -> Decodable:
    return OpenedImages(column, mode, orient) if holds_opened(column) else EncodedImages(as_blobs(column), mode, orient)


def headers_of(column: Column, orient: bool) -> Decodable:
    """For the images' `sizes` and `turns`. Files are not decoded."""
    return OpenedImages(column, "L", orient) if holds_opened(column) else ImageHeaders(as_blobs(column), orient)
