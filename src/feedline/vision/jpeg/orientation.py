"""A JPEG's orientation tag, read as Pillow reads it but without the cost of opening the image."""

import re
import struct
from typing import NamedTuple

from feedline.core.ragged import Array
from feedline.vision.jpeg.header import SEGMENT_PREAMBLE, segment_end

UPRIGHT = 1
ORIENTATION_TAG = 0x0112
_EXIF_NAME_BYTES = len(b"Exif\0\0")
_ENTRY_BYTES = 12
_SHORT = 3
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')


def read_orientation(data: Array, exif: int, xmp: int) -> int:
    """`exif` and `xmp` are where those segments start, or 0."""
    tagged = _from_exif(_body(data, exif)[_EXIF_NAME_BYTES:]) if exif else None
    if tagged is None and xmp and (match := _XMP_ORIENTATION.search(_body(data, xmp))):
        return int(match[1])
    return UPRIGHT if tagged is None else tagged


def _body(data: Array, segment: int) -> memoryview:
    return data.data[segment + SEGMENT_PREAMBLE : segment_end(data, segment)]


def _from_exif(tiff: memoryview) -> int | None:
    order = "<" if bytes(tiff[:2]) == b"II" else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (entries,) = struct.unpack_from(order + "H", tiff, directory)
        for at in range(directory + 2, directory + 2 + entries * _ENTRY_BYTES, _ENTRY_BYTES):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == ORIENTATION_TAG:
                return int(struct.unpack_from(order + ("H" if kind == _SHORT else "I"), tiff, at + 8)[0])
    except struct.error:
        pass  # damaged metadata does not spoil the pixels
    return None


class Turn(NamedTuple):
    """How stored pixels become upright: transposed first, and then reversed along either axis."""

    transposed: bool
    rows_reversed: bool
    columns_reversed: bool

    def upright(self, stored: Array) -> Array:
        pixels = stored.swapaxes(0, 1) if self.transposed else stored
        return pixels[:: -1 if self.rows_reversed else 1, :: -1 if self.columns_reversed else 1]

    def stored_box(self, box: list[int], height: int, width: int) -> list[int]:
        """Where a box in the upright image of this size lies in the stored one."""
        top, left, bottom, right = box
        if self.rows_reversed:
            top, bottom = height - bottom, height - top
        if self.columns_reversed:
            left, right = width - right, width - left
        return [left, top, right, bottom] if self.transposed else [top, left, bottom, right]


TURNS = {
    2: Turn(False, False, True),
    3: Turn(False, True, True),
    4: Turn(False, True, False),
    5: Turn(True, False, False),
    6: Turn(True, False, True),
    7: Turn(True, True, True),
    8: Turn(True, True, False),
}
