"""A COCO dataset's images, each with its objects."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from feedline.core.columns import Blobs, Column, Columns
from feedline.core.errors import DataError, RowError, each, each_row
from feedline.core.lazy import lazy
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.schema import BYTES, TEXT, Field, Schema
from feedline.core.source import Picks, Source
from feedline.formats.coco import masks
from feedline.formats.coco.annotations import is_inverted
from feedline.formats.common import detection
from feedline.formats.files.loose_files import each_file, read_file, within
from feedline.storage.cache.indexes import Index
from feedline.storage.local.versions import Versions, check_older
from feedline.storage.remote.failures import OutageError

NAMES_TRIED = 8
#: The columns that are wrong unless the image has its annotated size.
_SIZE_DEPENDENT = frozenset({"boxes", "masks", "keypoints", "orig_size"})


class Coco(Source):
    has_paths = True

    def __init__(self, path: Path, index: Index, root: Path | None) -> None:
        self._path = path
        self._index = index
        self._versions, self._opened = Versions([path]), time.time_ns()
        self._versions.samples = [index.digest]
        self._arrays = index.arrays
        self._given_root = root
        self._names = Ragged(index.arrays["names"], index.arrays["name_offsets"])
        self.classes = index.facts["classes"]
        self.metadata = {name: index.facts[name] for name in ("category_ids", "keypoint_names") if name in index.facts}

    @property
    def length(self) -> int:
        return len(self._names)

    @lazy
    def schema(self) -> Schema:
        schema = {"image": BYTES} | detection.FIELDS
        if "captions" in self._arrays:
            schema = {name: schema[name] for name in ("image", "image_id", "orig_size")}
            schema["captions"] = Field("text", (None,))
        if "image_id" not in self._arrays:
            schema["image_id"] = TEXT
        if "area" in self._arrays:
            schema["area"] = Field("float32", (None,))
        if "segmentations" in self._arrays:
            schema["masks"] = Field("uint8", (None, None, None))
        if "keypoints" in self._arrays:
            schema["keypoints"] = Field("float32", (None, *self._arrays["keypoints"].shape[1:]))
        return schema

    def fingerprint(self) -> str:
        return self._index.digest

    def describe(self, pick: Picks) -> str:
        return f"{self._path}, image {self._name(pick.indices[0])} (record {pick.indices[0]})"

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        names, indices = list(self.schema if columns is None else columns), picks.indices
        sizes, found = self._arrays["orig_size"][indices], dict[str, Column]()
        if "image" in names or ({"masks", "orig_size"} & set(names) and not sizes.all()):
            files = each_file(self._given_root or self._path, self._image, indices)
            if _SIZE_DEPENDENT.intersection(names):
                sizes = np.array(each(self._checked_size, files, indices), np.int64).reshape(-1, 2)
            found["image"] = Blobs.from_rows(files)
        return {name: found[name] if name in found else self._column(name, indices, sizes) for name in names}

    def read_paths(self, picks: Picks) -> list[str]:
        return each(lambda index: str(self._file(index)), picks.indices)

    def _column(self, name: str, indices: Array, sizes: Array) -> Column:
        if name == "orig_size":
            return sizes
        if name == "masks":
            return self._masks(indices, sizes)
        if name == "boxes":
            return self._boxes(indices)
        if name == "captions":
            texts, offsets = Ragged(self._arrays[name], self._arrays["caption_offsets"]), self._arrays["object_offsets"]
            return [[bytes(text).decode() for text in texts[offsets[i] : offsets[i + 1]]] for i in indices.tolist()]
        if self.schema[name].varying_axes:
            return self._of_objects(name, indices)
        return self._arrays[name][indices] if name in self._arrays else [self._index.facts[name][i] for i in indices]

    def _of_objects(self, name: str, indices: Array) -> Ragged:
        return Ragged(self._arrays[name], self._arrays["object_offsets"]).take(indices)

    def _name(self, index: int) -> str:
        return os.fsdecode(bytes(self._names[index]))

    def _file(self, index: int) -> Path:
        return self._root / within(self._root, self._name(index), "its file name")

    def _image(self, index: int) -> bytes:
        content = read_file(path := self._file(index))
        check_older(path, self._opened)
        return bytes(detection.as_annotated(content, tuple(self._arrays["orig_size"][index].tolist())))

    def _checked_size(self, image: bytes, index: int) -> tuple[int, int]:
        """The file's (height, width), which must be what the annotations give, if they do."""
        height, width = self._arrays["orig_size"][index].tolist()
        try:
            stored, upright = detection.stored_and_upright_size(image)
        except DataError:
            if height and width:
                return height, width  # Decode reads more formats, and explains damage better
            raise
        if (height or upright[0], width or upright[1]) != upright:
            raise DataError(
                f"the image is {upright[1]}x{upright[0]}, but it was annotated at {width}x{height}, so its objects "
                "would be misplaced: use the images that were annotated, or scale the annotations"
            )
        start, stop = self._arrays["object_offsets"][index : index + 2]
        if stored != upright and not (height or width) and start < stop and "boxes" in self._arrays:
            raise DataError(
                "its orientation tag turns it, and only its height and width can tell which way it was annotated: "
                "add them to its entry"
            )
        return upright

    def _boxes(self, indices: Array) -> Ragged:
        boxes = self._of_objects("boxes", indices)
        if (inverted := is_inverted(boxes.leaves)).any():
            row = int(boxes.offsets.searchsorted(inverted.argmax(), "right")) - 1
            raise RowError(row, DataError("a bbox has a negative width or height: COCO's are x, y, width and height"))
        return boxes

    def _masks(self, indices: Array, image_sizes: Array) -> Ragged:
        spans = self._of_objects("segmentations", indices)
        shapes = np.column_stack([spans.lengths, image_sizes])
        sizes = shapes.prod(axis=1)

        def check(row: int) -> None:
            if sizes[row] > masks.MAX_BYTES:
                raise DataError(f"its masks are over the limit of {masks.MAX_BYTES:,} bytes")

        each_row(len(indices), check)
        rows = Ragged(np.zeros(sizes.sum(), np.uint8), offsets_of(sizes), shapes)
        with self._path.open("rb", buffering=0) as file:

            def draw(row: int) -> None:
                for (start, size), mask in zip(spans[row].tolist(), rows[row], strict=True):
                    if size:
                        file.seek(start)
                        masks.draw(file.read(size), mask)

            try:
                each_row(len(indices), draw)
            finally:
                each_row(1, self._versions.check)
        return rows

    @lazy
    def _root(self) -> Path:
        """The first of the usual places that has the first images."""
        if self._given_root is not None:
            return self._given_root
        here, tag = self._path.parent, self._path.stem.rpartition("_")[2]
        bases = [here, here.parent] if here.name.lower().startswith("annotation") else [here]
        places = [base / folder for base in bases for folder in (tag, f"images/{tag}", "images", "data", "")]
        names = [self._name(index) for index in range(min(self.length, NAMES_TRIED))]
        for place in places:
            for name in names:
                if _holds(place, name):
                    return place
        raise DataError(f"the images are not in any usual place, such as {places[0]}: give their folder as root=")


def _holds(folder: Path, name: str) -> bool:
    try:
        return (folder / within(folder, name, "")).is_file()
    except OutageError:
        raise  # or a later folder, with other images of the same names, could be chosen
    except (DataError, OSError, ValueError):
        return False
