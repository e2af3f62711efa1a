"""The idx files of MNIST and its kin, plain or gzipped. They are small, so they are loaded whole."""

import math
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from feedline.core.arrays import Arrays
from feedline.core.errors import DataError, UsageError, quoted
from feedline.core.ragged import Array
from feedline.core.source import Source
from feedline.formats.common.listing import listing
from feedline.formats.common.target import Target
from feedline.storage import compression

MAX_BYTES = 2 << 30
_MAX_HEADER_BYTES = 16
#: By the third byte of the header.
TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IMAGES = re.compile(r"(?P<start>.*?(?P<split>train|t10k|test)?[-_.]?)images[-.]idx3[-.]ubyte(\.gz)?")
_LABELS = ("labels-idx1-ubyte", "labels.idx1-ubyte", "labels.idx1.ubyte", "labels-idx2-int")
#: torchvision keeps the files in "MNIST/raw".
_SUBFOLDERS = re.compile(r"raw|gzip|.*mnist.*", re.IGNORECASE)


def _image_files(folder: Path, files: list[str], folders: list[str], depth: int = 2) -> list[Path]:
    """One for each set of images, which torchvision keeps both plain and gzipped."""
    matches = [match for name in reversed(files) if "idx3" in name and (match := _IMAGES.fullmatch(name))]
    if found := {match["start"]: folder / match[0] for match in matches}:
        return list(found.values())[::-1]
    inner = [folder / name for name in folders if depth and _SUBFOLDERS.fullmatch(name)]
    return [path for subfolder in inner for path in _image_files(subfolder, *listing(subfolder), depth - 1)]


def _candidates(target: Target) -> list[Path]:
    if target.is_folder:
        return _image_files(target.path, *target.listing)
    return [target.path] if not target.entries and _IMAGES.fullmatch(target.path.name) else []


def detect(target: Target) -> bool:
    return bool(_candidates(target))


def open(target: Target) -> Source:
    """Images are (height, width), as they are stored."""
    if not (files := _candidates(target)):
        raise DataError(f"{target} has no file of images that is named as 'train-images-idx3-ubyte' is")
    if len(files) > 1 or target.split is not None:
        wanted = target.required_split(sorted(set(map(_split_of, files)), reverse=True))
        files = [path for path in files if _split_of(path) == wanted]
    if len(files) > 1:
        raise UsageError(f"{target} holds {quoted(map(str, files))}: open one of those files")
    (path,) = files
    start = path.name.rpartition("images")[0]
    candidates = (path.parent / f"{start}{name}{suffix}" for name in _LABELS for suffix in ("", ".gz"))
    if (labels_path := next((candidate for candidate in candidates if candidate.is_file()), None)) is None:
        raise DataError(f"{path} needs {start}{_LABELS[0]} beside it")
    images, labels = _array(path), _array(labels_path)
    if images.ndim != 3 or labels.ndim > 2 or not labels.size or len(labels) != len(images):
        raise DataError(f"{path} has the shape {images.shape}, and {labels_path} {labels.shape}: they do not match")
    # QMNIST has further columns after the class.
    return Arrays({"image": images, "label": labels.reshape(len(labels), -1)[:, 0].astype(np.int64)})


def _split_of(path: Path) -> str:
    return "test" if (match := _IMAGES.fullmatch(path.name)) and match["split"] in ("t10k", "test") else "train"


def _array(path: Path) -> Array:
    content = bytearray()
    try:
        stored = path.read_bytes()
        for piece in compression.inflate([stored]) if stored.startswith(b"\x1f\x8b") else [stored]:
            content += piece
            if len(content) >= _MAX_HEADER_BYTES and len(content) > _layout(path, content)[-1]:
                break  # so that no more is inflated than the header calls for
    except zlib.error as error:
        raise DataError(f"{path}: the compressed data is damaged: {error}") from None
    dtype, shape, start, size = _layout(path, content)
    if len(content) != size:
        raise DataError(f"{path}, offset {len(content)}: the file is truncated or damaged, for it should end at {size}")
    return np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.name, copy=False)


def _layout(path: Path, content: bytearray) -> tuple[np.dtype[Any], list[int], int, int]:
    """The values' type and shape, and where they start and end."""
    if len(content) < 4 or any(content[:2]) or content[2] not in TYPES or not 0 < content[3] <= 3:
        raise DataError(f"{path}, offset 0: it does not start as an idx file does")
    dtype, start = np.dtype(TYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    if math.prod(filter(None, shape)) * dtype.itemsize > MAX_BYTES:
        raise DataError(f"{path} has the shape {tuple(shape)}, which is over the limit of {MAX_BYTES:,} bytes")
    return dtype, shape, start, start + math.prod(shape) * dtype.itemsize
