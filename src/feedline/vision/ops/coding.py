"""Decode and Encode, which convert between image files' bytes and pixels."""

import io
from collections.abc import Sequence

import numpy as np
import simplejpeg
from PIL import Image

from feedline.core.columns import Blobs, Column, Columns
from feedline.core.errors import DataError, UsageError, check_choice, check_count, each_row
from feedline.core.op import Allocate, Setting
from feedline.core.ragged import Array
from feedline.vision.annotations import IMAGE
from feedline.vision.channel_axis import USUAL_CHANNELS, planar_rows
from feedline.vision.fused import Decoder, OnImages
from feedline.vision.images import DecodedImages, as_arrays
from feedline.vision.opened import Decodable, open_images
from feedline.vision.ops.arguments import spelling

_PILLOW_MODES = {"RGB": "RGB", "GRAY": "L", "RGB_ALPHA": "RGBA", "UNCHANGED": None}
MAX_QUALITY = 100
MAX_JPEG_SIDE = 65_500


class Decode(Decoder):
    """Decode an image file's bytes, in any format that Pillow reads, or a PIL image, to (H, W, C) uint8 pixels.

    Args:
        mode: "RGB", "GRAY", "RGB_ALPHA", or "UNCHANGED", which keeps a palette's indices and 16-bit values.
        orient: Whether to apply the file's orientation tag. "image" applies it to the image only, for masks, boxes
            and keypoints that were made for the upright image.
        draft: Decode a JPEG at a half, a quarter or an eighth of its size, as Pillow's `draft` does, if the resize
            that follows would shrink it at least that much. It is faster for large photographs, and changes pixels.

    Example:
        >>> data = V.Encode()(np.zeros((48, 64, 3), np.uint8))
        >>> V.Decode("GRAY")(data).shape
        (48, 64, 1)
    """

    def __init__(self, mode: str = "RGB", orient: bool | str = True, draft: bool = False) -> None:
        self.mode, self.orient, self.draft = spelling(mode).upper(), orient, bool(draft)
        check_choice("mode", self.mode, _PILLOW_MODES)
        if isinstance(orient, str) and orient != IMAGE:
            raise UsageError(f'orient must be True, False or "image", not {orient!r}')
        self.orients, self.annotations_are_upright = bool(orient), orient == IMAGE

    @property
    def fixes_kind(self) -> bool:
        return self.mode != "UNCHANGED"

    def open(self, column: Column) -> Decodable:
        images = open_images(column, _PILLOW_MODES[self.mode], self.orients)
        images.is_draft = self.draft
        return images


class Encode(OnImages):
    """Encode uint8 pixels as an image file's bytes.

    Args:
        format: "JPEG", which is written with 4:2:0 chroma subsampling, or "PNG".
        quality: A JPEG's quality, from 1 to 100.

    Example:
        >>> V.Encode("PNG")(np.zeros((48, 64, 3), np.uint8))[1:4]
        b'PNG'
    """

    def __init__(self, format: str = "JPEG", quality: int = 90) -> None:
        self.format, self.quality = spelling(format).upper().replace("JPG", "JPEG"), check_count("quality", quality)
        check_choice("format", self.format, ("JPEG", "PNG"))
        if self.quality > MAX_QUALITY:
            raise UsageError(f"quality must be from 1 to {MAX_QUALITY}, not {quality}")

    def apply_together(self, columns: Columns, keys: Sequence[Array], allocate: Allocate, setting: Setting) -> Columns:
        return columns | {IMAGE: self.apply(columns[IMAGE], keys, allocate)}

    def apply(self, column: Column, keys: Sequence[Array], allocate: Allocate) -> Column:
        arrays = as_arrays(column)
        planar = planar_rows(column, arrays)
        return Blobs.from_rows(each_row(len(arrays), lambda row: self._encode(arrays[row], planar[row])))

    def _encode(self, image: Array, planar: bool) -> bytes:
        pixels = np.ascontiguousarray(DecodedImages([image], planar).first)
        channels, allowed = pixels.shape[2], USUAL_CHANNELS if self.format == "PNG" else (1, 3)
        if pixels.dtype != np.uint8 or channels not in allowed:
            raise UsageError(
                f"a {self.format} takes uint8 pixels with a channel count among {allowed}, "
                f"not {pixels.dtype} with {channels}"
            )
        if self.format == "PNG":
            Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(file := io.BytesIO(), "PNG")
            return file.getvalue()
        if max(pixels.shape) > MAX_JPEG_SIDE:
            raise DataError(f"a JPEG's side is at most {MAX_JPEG_SIDE:,} pixels")
        colours = ("GRAY", "Gray") if channels == 1 else ("RGB", "420")
        return bytes(simplejpeg.encode_jpeg(pixels, self.quality, *colours))
