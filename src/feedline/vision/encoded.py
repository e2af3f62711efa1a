"""Encoded images, decoded only as far as a crop needs."""

from itertools import pairwise
from typing import Any

import numpy as np
import simplejpeg

from feedline.core.columns import Blobs, Column
from feedline.core.errors import DataError, RowError, UsageError, each_row
from feedline.core.ragged import Array, Ragged
from feedline.core.schema import Field, field_of
from feedline.vision import pillow
from feedline.vision.images import MAX_PIXELS, Images, Layout, check_size
from feedline.vision.jpeg.header import MAX_COMPONENTS, read_headers
from feedline.vision.jpeg.huffman import BAD
from feedline.vision.jpeg.orientation import TURNS, Turn, read_orientation
from feedline.vision.jpeg.splice import splice

#: libjpeg's warnings that mean lost pixels. The others are about files that are merely untidy.
_DAMAGE = ("premature end of data segment", "bad huffman code", "bad arithmetic code", "instead of rst")


class EncodedImages(Images):
    """A chunk of files. Their upright `sizes` are known at once, and `load` decodes."""

    def __init__(self, blobs: Blobs, mode: str | None, orient: bool) -> None:
        self._files, self._indexes = blobs.data, blobs.crop_index
        self._mode, self._orient = mode, orient
        self.channels = len(mode or "")
        self._headers = headers = read_headers(self._files)
        self._turns: dict[int, Turn] = {}
        self.sizes = np.stack([headers["height"], headers["width"]], axis=1)
        self._is_jpeg = headers["scan"] > 0

        too_large = self.sizes.prod(axis=1) > MAX_PIXELS
        unusual = ~self._is_jpeg | (headers["exif"] > 0) | (headers["xmp"] > 0) | too_large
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
        if self._orient and (turn := TURNS.get(read_orientation(data, header["exif"], header["xmp"]))):
            self._turns[row] = turn
            if turn.transposed:
                self.sizes[row] = header["width"], header["height"]

    def whole(self) -> list[Array]:
        """Each image on its own, for a mode in which their kinds may differ."""

        def upright(row: int) -> Array:
            return self._turns[row].upright(self._decode(row)) if row in self._turns else self._decode(row)

        return each_row(len(self.sizes), upright)

    def cover(self, boxes: Array | None) -> Layout:
        whole = np.hstack([np.zeros_like(self.sizes), self.sizes])
        wanted = self._turned(whole if boxes is None else boxes, to_upright=False)
        # libjpeg decodes a splice, or else a whole file, straight into place. Of the rest, only the box is kept.
        is_direct = self._is_jpeg & (self._headers["components"] <= MAX_COMPONENTS) & (self._mode == "RGB")
        self._boxes = np.where(is_direct[:, None], self._turned(whole, to_upright=False), wanted)
        files, spans = self._files.values.data, pairwise(self._files.offsets.tolist())
        self._jpegs = [files[slice(*span)] if direct else None for span, direct in zip(spans, is_direct, strict=True)]
        if self._indexes is not None and self._mode == "RGB":
            buffer, spliced, covered = splice(self._files, self._headers, self._indexes, wanted)
            if (unfit := spliced[:, 1] == BAD).any():
                raise RowError(int(unfit.argmax()), DataError("its crop index does not match the JPEG"))
            self._boxes = np.where(spliced[:, 1:] > 0, covered, self._boxes)
            for row, (start, stop) in enumerate(spliced.tolist()):
                if stop:
                    self._jpegs[row] = buffer.data[start:stop]
        self._shapes = [
            (bottom - top, right - left, self.channels) for top, left, bottom, right in self._boxes.tolist()
        ]
        upright = self._turned(self._boxes, to_upright=True)
        self._layout = Layout(upright[:, 2:] - upright[:, :2], self.channels, upright[:, :2])
        return self._layout

    def _turned(self, boxes: Array, to_upright: bool) -> Array:
        boxes = boxes.copy()
        for row, turn in self._turns.items():
            move = turn.upright_box if to_upright else turn.stored_box
            boxes[row] = move(boxes[row].tolist(), *self.sizes[row].tolist())
        return boxes

    def load(self, rows: slice, space: Array) -> Array:
        places = pairwise(
            (self._layout.offsets[rows.start : rows.stop + 1] - self._layout.offsets[rows.start]).tolist()
        )
        for row, (start, stop) in enumerate(places, rows.start):
            try:
                pixels = self._decode_directly(row, space[start:stop])
                if pixels is None:
                    top, left, bottom, right = self._boxes[row]
                    pixels = self._decode(row)[top:bottom, left:right]
                elif row not in self._turns:
                    continue
            except DataError as error:
                raise RowError(row, error) from None
            self._layout.view(space, rows, row)[:] = self._turns[row].upright(pixels) if row in self._turns else pixels
        return space

    def _decode_directly(self, row: int, out: Array) -> Array | None:
        """None leaves it to `_decode` to show whether the file is damaged or only untidy."""
        if self._jpegs[row] is None:
            return None
        try:
            pixels: Array = simplejpeg.decode_jpeg(self._jpegs[row], buffer=out)
        except (ValueError, KeyError):
            return None
        return pixels if pixels.shape == self._shapes[row] else None

    def _decode(self, row: int) -> Array:
        """All of the image, as it is stored."""
        if not self._is_jpeg[row]:
            return self._decoded.pop(row)
        data, header = self._files[row], self._headers[row]
        if self._mode == "RGB" and header["components"] <= MAX_COMPONENTS:
            try:
                simplejpeg.decode_jpeg(data)
            except (ValueError, KeyError) as error:  # KeyError is for samplings that it has no name for
                if any(sign in str(error).lower() for sign in _DAMAGE):
                    raise DataError(f"the JPEG is damaged: {error}") from None
        pixels = pillow.decode_jpeg(data.tobytes(), header["scan"], self._mode)
        # The kernels trust the size that we read, so the decoder must have read the same.
        if pixels.shape[:2] != (header["height"], header["width"]):
            raise DataError("the JPEG is damaged: its header gives two sizes")
        return pixels


def as_blobs(column: Column) -> Blobs:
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
