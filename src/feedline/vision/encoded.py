"""Encoded images, decoded only as far as a crop needs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg

from feedline.core.columns import Blobs
from feedline.core.errors import DataError, RowError
from feedline.core.ragged import Array
from feedline.vision import pillow
from feedline.vision.images import MAX_PIXELS, Images, Region, check_size
from feedline.vision.jpeg.header import MAX_COMPONENTS, read_headers
from feedline.vision.jpeg.huffman import BAD
from feedline.vision.jpeg.orientation import read_orientation
from feedline.vision.jpeg.splice import splice

#: libjpeg's warnings that mean lost pixels. The others are about files that are merely untidy.
_DAMAGE = ("premature end of data segment", "bad huffman code", "bad arithmetic code", "instead of rst")


class Turn(NamedTuple):
    """How stored pixels become upright: transposed first, and then reversed along either axis."""

    transposed: bool
    rows_reversed: bool
    columns_reversed: bool

    def stored_box(self, box: list[int], height: int, width: int) -> list[int]:
        """Where a box in the upright image of this size lies in the stored one."""
        top, left, bottom, right = box
        if self.rows_reversed:
            top, bottom = height - bottom, height - top
        if self.columns_reversed:
            left, right = width - right, width - left
        return [left, top, right, bottom] if self.transposed else [top, left, bottom, right]

    def upright(self, stored: Region, height: int, width: int) -> Region:
        pixels, top, left = stored
        if self.transposed:
            pixels, top, left = pixels.swapaxes(0, 1), left, top
        if self.rows_reversed:
            pixels, top = pixels[::-1], height - top - pixels.shape[0]
        if self.columns_reversed:
            pixels, left = pixels[:, ::-1], width - left - pixels.shape[1]
        return Region(pixels, top, left)


_TURNS = {
    2: Turn(False, False, True),
    3: Turn(False, True, True),
    4: Turn(False, True, False),
    5: Turn(True, False, False),
    6: Turn(True, False, True),
    7: Turn(True, True, True),
    8: Turn(True, True, False),
}


class EncodedImages(Images):
    """A chunk of files. Their upright `sizes` are known at once, and `regions` decodes."""

    def __init__(self, blobs: Blobs, mode: str | None, orient: bool) -> None:
        self._files, self._indexes = blobs.data, blobs.crop_index
        self._mode, self._orient = mode, orient
        self.channels = len(mode or "")
        self._headers = headers = read_headers(self._files)
        self._turns: dict[int, Turn] = {}
        self.sizes = np.stack([headers["height"], headers["width"]], axis=1)
        self._is_jpeg = (headers["scan"] > 0).tolist()

        too_large = self.sizes.prod(axis=1) > MAX_PIXELS
        unusual = (headers["scan"] == 0) | (headers["exif"] > 0) | (headers["xmp"] > 0) | too_large
        self._decoded: dict[int, Array] = {}
        for row in np.flatnonzero(unusual).tolist():
            try:
                self._inspect(row)
            except DataError as error:
                raise RowError(row, error) from None

    def _inspect(self, row: int) -> None:
        data, header = self._files[row], self._headers[row]
        if not self._is_jpeg[row]:
            # A PNG may give its orientation after its pixels, so its size is certain only once it is decoded.
            self._decoded[row] = pillow.decode(data.tobytes(), self._mode, self._orient)
            self.sizes[row] = self._decoded[row].shape[:2]
            return
        check_size(*self.sizes[row].tolist())
        if self._orient and (turn := _TURNS.get(read_orientation(data, header["exif"], header["xmp"]))):
            self._turns[row] = turn
            if turn.transposed:
                self.sizes[row] = header["width"], header["height"]

    def regions(self, boxes: Array) -> Iterator[Region]:
        stored = boxes.copy() if self._turns else boxes
        for row, turn in self._turns.items():
            stored[row] = turn.stored_box(boxes[row].tolist(), *self.sizes[row].tolist())
        spliced, placements = None, [[0] * 4] * len(boxes)
        if self._indexes is not None and self._mode == "RGB":
            buffer, placed = splice(self._files, self._headers, self._indexes, stored)
            spliced, placements = buffer.data, placed.tolist()

        for row, (start, stop, top, left) in enumerate(placements):
            if stop == BAD:
                raise DataError("its crop index does not match the JPEG")
            try:
                region = Region(simplejpeg.decode_jpeg(spliced[start:stop]), top, left) if spliced and stop else None
            except ValueError:
                region = None  # the whole file will show whether it is damaged or only untidy
            region = region or self._decode(row)
            yield self._turns[row].upright(region, *self.sizes[row].tolist()) if row in self._turns else region

    def _decode(self, row: int) -> Region:
        if not self._is_jpeg[row]:
            return Region(self._decoded.pop(row))
        data = self._files[row]
        if self._mode == "RGB" and self._headers[row]["components"] <= MAX_COMPONENTS:
            try:
                return self._whole(row, simplejpeg.decode_jpeg(data))
            except (ValueError, KeyError) as error:  # KeyError is for samplings that it has no name for
                if any(sign in str(error).lower() for sign in _DAMAGE):
                    raise DataError(f"the JPEG is damaged: {error}") from None
        return self._whole(row, pillow.decode_jpeg(data.tobytes(), self._headers[row]["scan"], self._mode))

    def _whole(self, row: int, pixels: Array) -> Region:
        # The kernels trust the size that we read, so the decoder must have read the same.
        if pixels.shape[:2] != (self._headers[row]["height"], self._headers[row]["width"]):
            raise DataError("the JPEG is damaged: its header gives two sizes")
        return Region(pixels)
