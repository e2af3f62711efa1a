"""A chunk of encoded images. It picks a decoder for each, and decodes only the part that a crop needs."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from feedline.core import memory
from feedline.core.background import call_if_cached, call_if_compiled
from feedline.core.columns import Blobs, Column
from feedline.core.errors import DataError, RowError, UsageError, each_row
from feedline.core.ragged import Array, Ragged
from feedline.core.schema import Field, field_of
from feedline.vision import pillow
from feedline.vision.images import MAX_PIXELS, Images, Layout, check_size
from feedline.vision.jpeg.chunks import decode_chunk
from feedline.vision.jpeg.header import MAX_COMPONENTS, MAX_HALVINGS, halved, read_headers
from feedline.vision.jpeg.orientation import TURNS, Turn, read_orientation
from feedline.vision.jpeg.progressive import decode_progressive
from feedline.vision.jpeg.sequential import IN_SEQUENCE, NOT_DECODED
from feedline.vision.kernels.colour import WHITE, grey
from feedline.vision.kernels.simd import RGB
from feedline.vision.png import Png, read_png

#: The Pillow modes that our own decoders give.
OWN_MODES = ("RGB", "L")
#: libjpeg's warnings that mean lost pixels. The others are about files that are merely untidy.
_DAMAGE = ("premature end of data segment", "bad huffman code", "bad arithmetic code", "instead of rst")


class EncodedImages(Images):
    """A chunk of image files. Their upright `sizes` come from the headers, and `load` decodes the pixels.

    `library`, if given, decodes the files that our own decoders do not take.
    """

    def __init__(
        self, blobs: Blobs, mode: str | None, orient: bool, library: Callable[[bytes], Array] | None = None
    ) -> None:
        self.files, self.indexes = blobs.data, blobs.crop_index_or_blanks()
        self._mode, self._orient, self._library = mode, orient, library
        self.channels = len(mode or "")
        self.headers = headers = read_headers(self.files)
        self._turns: dict[int, Turn] = {}
        self.sizes = np.stack([headers["height"], headers["width"]], axis=1)
        self._is_jpeg = headers["scan"] > 0

        too_large = self.sizes.prod(axis=1) > MAX_PIXELS
        unusual = ~self._is_jpeg | (headers["exif"] > 0) | (headers["xmp"] > 0) | too_large
        self._decoded: dict[int, Array] = {}
        self._pngs: dict[int, Png] = {}
        self._has_stood_in = self._has_tried_resized = False
        for row in np.flatnonzero(unusual).tolist():
            try:
                self._inspect(row)
            except DataError as error:
                raise RowError(row, error) from None

    def _inspect(self, row: int) -> None:
        data, header = self.files[row], self.headers[row]
        if not self._is_jpeg[row] and (png := read_png(data.data)) and self._mode in OWN_MODES:
            check_size(png.height, png.width)
            self._pngs[row], self.sizes[row] = png, (png.height, png.width)
            return
        if not self._is_jpeg[row]:
            self.sizes[row] = self._size_by_pillow(row)
            return
        check_size(*self.sizes[row].tolist())
        if self._orient and (turn := TURNS.get(read_orientation(data, header["exif"], header["xmp"]))):
            self._turns[row] = turn
            if turn.transposed:
                self.sizes[row] = header["width"], header["height"]

    def _size_by_pillow(self, row: int) -> tuple[int, ...]:
        # A PNG may give its orientation after its pixels, so its size is certain only once it is decoded.
        self._decoded[row] = self._decode(row)
        return self._decoded[row].shape[:2]

    def turns(self) -> dict[int, Turn]:
        """How each image that is not stored upright is turned."""
        turns = dict(self._turns)
        for row in np.flatnonzero(~self._is_jpeg).tolist() if self._orient else ():
            header = None if row in self._pngs else pillow.read_header(self.files[row].tobytes())
            if header and header.orientation in TURNS:
                turns[row] = TURNS[header.orientation]
        return turns

    def reduced(self, most: Array) -> tuple[Images, Array]:
        is_ours = (self.headers["is_sequential"] | self.headers["is_progressive"]) > 0
        halvings = np.minimum(most, MAX_HALVINGS) * (is_ours & (self._mode in OWN_MODES))
        other = copy.copy(self)
        other.headers, other.sizes = self.headers.copy(), halved(self.sizes, halvings[:, None])
        other.headers["halvings"] = halvings
        return other, halvings

    def whole(self) -> list[Array]:
        """Decode each image to its own array, for when they may differ in type or channels."""
        return each_row(len(self.sizes), self._upright)

    def cover(self, boxes: Array | None) -> Layout:
        boxes = np.hstack([np.zeros_like(self.sizes), self.sizes]) if boxes is None else boxes
        self._layout = Layout(boxes[:, 2:] - boxes[:, :2], self.channels, boxes[:, :2])
        self._boxes, self.stored_boxes = boxes, boxes.copy()
        self.turn_flags = np.zeros((len(boxes), len(Turn._fields)), bool)
        for row, turn in self._turns.items():
            self.stored_boxes[row] = turn.stored_box(boxes[row].tolist(), *self.sizes[row].tolist())
            self.turn_flags[row] = turn
        #: How our own decoder read each file, if it did.
        self.ways = np.full(len(boxes), NOT_DECODED)
        return self._layout

    def load(self, rows: slice, space: Array) -> Array:
        """While our JPEG decoders are being compiled, libjpeg stands in. They read some files that it refuses."""
        try:
            return self._load(rows, space, self._call)
        except RowError:
            if not self._has_stood_in:
                raise
        return self._load(rows, space, operator.call)

    def load_resized(self, arguments: tuple[Any, ...], out: Array, offsets: Array) -> list[int] | None:
        if self._mode != "RGB" or 2 * np.count_nonzero(self.headers["is_sequential"]) <= len(self.headers):
            return None
        space = memory.empty((2 * np.diff(self._layout.offsets).max(),), np.uint8)
        own = (self.files.values, self.files.offsets, self.headers, self.indexes.values, self.indexes.offsets)
        wanted = (self.stored_boxes, self.turn_flags, space, self.ways, (*arguments, out, offsets))
        left = self._call(decode_chunk, *own, *wanted)
        self._has_tried_resized = True
        return None if left is None else self._undecoded(slice(0, len(self.ways)))

    def _call(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """None if a library must stand in, which it cannot do for a draft."""
        if self.is_draft:
            return kernel(*arguments)
        # The kernel that resizes holds the decoder too, which need not be compiled twice.
        is_spare = self._has_tried_resized and kernel is decode_chunk
        return (call_if_cached if is_spare else call_if_compiled)(kernel, *arguments)

    def _load(self, rows: slice, space: Array, call: Any) -> Array:
        if self._mode not in OWN_MODES or self._decode_ourselves(rows, space, call):
            for row in self._undecoded(rows):
                top, left, bottom, right = self._boxes[row]
                try:
                    self._layout.view(space, rows, row)[:] = self._upright(row)[top:bottom, left:right]
                except DataError as error:
                    raise RowError(row, error) from None
        return space

    def _decode_ourselves(self, rows: slice, space: Array, call: Any) -> bool:
        """Decode with our own JPEG and PNG decoders. Returns whether any file may still need a library."""
        files, indexes, ends = self.files, self.indexes, slice(rows.start, rows.stop + 1)
        rgb = space if self.channels == RGB else memory.empty((RGB * len(space),), np.uint8)
        own = (files.values, files.offsets[ends], self.headers[rows], indexes.values, indexes.offsets[ends])
        wanted = (self.stored_boxes[rows], self.turn_flags[rows], rgb, self.ways[rows], None)
        if (left := call(decode_chunk, *own, *wanted)) is None:
            left, self._has_stood_in = rows.stop - rows.start, True
        for row in self._undecoded(rows) if left else ():
            start = self._layout.items(slice(rows.start, row)) * RGB // self.channels
            if self._decode_other(row, rgb[start:], call):
                self.ways[row] = IN_SEQUENCE
        if rgb is not space:
            grey(rgb, RGB, np.float32(WHITE), space)
        return bool(left > 0)

    def _decode_other(self, row: int, out: Array, call: Any) -> bool:
        box, headers = self.stored_boxes[row], self.headers[row : row + 1]
        if headers[0]["is_progressive"]:
            is_decoded = call(decode_progressive, self.files[row], headers, box, self.turn_flags[row], out)
            self._has_stood_in |= is_decoded is None
            return bool(is_decoded)
        return row in self._pngs and self._pngs[row].decode(box, out)

    def _undecoded(self, rows: slice) -> list[int]:
        return list((rows.start + np.flatnonzero(self.ways[rows] == NOT_DECODED)).tolist())

    def _upright(self, row: int) -> Array:
        pixels = self._decode(row)
        if halvings := int(self.headers[row]["halvings"]):  # our decoder has given up on the file
            smaller = Image.fromarray(pixels.squeeze(2) if self.channels == 1 else pixels).reduce(1 << halvings)
            pixels = np.atleast_3d(np.asarray(smaller))
        return self._turns[row].upright(pixels) if row in self._turns else pixels

    def _decode(self, row: int) -> Array:
        """Decode the whole image with a library, without applying its orientation."""
        if row in self._decoded:
            return self._decoded.pop(row)
        data, header = self.files[row], self.headers[row]
        if self._library:
            pixels, has_size = self._library(data.tobytes()), self._is_jpeg[row] or row in self._pngs
            return _checked(pixels, *self.sizes[row].tolist()) if has_size else pixels
        if png := self._pngs.get(row):
            return _checked(pillow.decode(data.tobytes(), self._mode, orient=False), png.height, png.width)
        if not self._is_jpeg[row]:
            return pillow.decode(data.tobytes(), self._mode, self._orient)
        if self._mode == "RGB" and header["components"] <= MAX_COMPONENTS:
            try:
                return _checked(simplejpeg.decode_jpeg(data), header["height"], header["width"])
            except (ValueError, KeyError) as error:  # KeyError is for samplings that it has no name for
                if any(sign in str(error).lower() for sign in _DAMAGE):
                    raise DataError(f"the JPEG is damaged: {error}") from None
        return _checked(
            pillow.decode_jpeg(data.tobytes(), header["scan"], self._mode), header["height"], header["width"]
        )


class ImageHeaders(EncodedImages):
    """Gives only `sizes` and `turns`, and decodes nothing."""

    def __init__(self, blobs: Blobs, orient: bool) -> None:
        super().__init__(blobs, "RGB", orient)

    def _size_by_pillow(self, row: int) -> tuple[int, ...]:
        if (header := pillow.read_header(self.files[row].tobytes())) is None:
            return super()._size_by_pillow(row)  # raises an error that gives the cause
        is_left_stored = not self._orient and header.orientation in TURNS and TURNS[header.orientation].transposed
        return header.size[::-1] if is_left_stored else header.size


def _checked(pixels: Array, height: int, width: int) -> Array:
    """Check the decoder's size against the header's, on which the kernels rely for their bounds."""
    if pixels.shape[:2] != (height, width):
        raise DataError("the image is damaged: its header gives two sizes")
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
