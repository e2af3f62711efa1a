"""A YOLO dataset's images, each with the objects of its label file. A label file is read with its image."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from feedline.core.columns import Column, Columns
from feedline.core.errors import DataError, RowError, each
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.random import digest
from feedline.core.schema import BYTES, Field, Schema
from feedline.core.source import Picks
from feedline.formats.coco import masks
from feedline.formats.common import detection
from feedline.formats.files.source import ImageFiles, TextFiles
from feedline.formats.yolo.config import Config
from feedline.formats.yolo.labels import Object, objects_in

_OF_OBJECTS = frozenset({"boxes", "labels", "iscrowd", "masks", "keypoints"})
_SIZE_DEPENDENT = frozenset({"boxes", "masks", "keypoints", "orig_size"})
#: COCO's flag for a keypoint that can be seen.
VISIBLE = 2


class Yolo(ImageFiles):
    def __init__(
        self,
        root: Path,
        images: list[str],
        labels: list[str],
        config: Config,
        numbers: list[int] | None,
        has_masks: bool,
        encoding: str,
    ) -> None:
        """`labels` has each image's label file, or "". `numbers` has the new number of each class in those."""
        super().__init__(root, images)
        self._label_files = TextFiles(root, labels, "objects", encoding)
        self._has_labels = np.array(list(map(bool, labels)))
        self._config, self._has_masks, self.classes = config, has_masks, config.classes
        self._numbers = None if numbers is None else np.array(numbers, np.int64)
        # YOLO's tools show and train on an image as its orientation tag turns it.
        self.metadata = {"annotations_are_upright": True}

    @property
    def schema(self) -> Schema:
        schema = {"image": BYTES} | detection.FIELDS
        if self._has_masks:
            schema["masks"] = Field("uint8", (None, None, None))
        if self._config.keypoints:
            schema["keypoints"] = Field("float32", (None, self._config.keypoints[0], 3))
        return schema

    def content_digests(self) -> dict[str, str]:
        return {"labels": digest(self._label_files.fingerprint(), self.classes)}

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        names, indices = list(self.schema if columns is None else columns), picks.indices
        rows: Columns = {"image_id": indices.copy()}
        sizes = np.zeros((len(indices), 2), np.int64)
        if "image" in names or _SIZE_DEPENDENT.intersection(names):
            rows["image"] = images = self.contents(indices)
            if _SIZE_DEPENDENT.intersection(names):
                sizes[:] = np.reshape(each(lambda image: detection.stored_and_upright_size(image)[1], images), (-1, 2))
        rows["orig_size"] = sizes
        objects = self._objects(indices) if _OF_OBJECTS.intersection(names) else []
        return {name: rows[name] if name in rows else self._of_objects(name, objects, sizes) for name in names}

    def _objects(self, indices: Array) -> list[list[Object]]:
        rows = np.flatnonzero(self._has_labels[indices])
        count, (points, values) = self._config.class_count, self._config.keypoints or (0, 0)
        try:
            found = each(
                lambda text: objects_in(text, count, points * values), self._label_files.contents(indices[rows])
            )
        except RowError as failure:
            row, error = int(rows[failure.row]), failure.error
            named = DataError(f"{self._label_files.file(indices[row])}: {error}")
            raise RowError(row, named if type(error) is DataError else error) from None
        by_row = dict(zip(rows.tolist(), found, strict=True))
        return [by_row.get(row, []) for row in range(len(indices))]

    def _of_objects(self, name: str, objects: list[list[Object]], sizes: Array) -> Column:
        if name == "masks":
            return Ragged.from_rows(each(self._masks, objects, sizes.tolist()), 3)
        counts, flat = list(map(len, objects)), [one for own in objects for one in own]
        scales = np.repeat(sizes[:, ::-1], counts, axis=0)
        values: Array
        if name == "boxes":
            values = (np.reshape([one.box for one in flat], (-1, 4)) * np.tile(scales, 2)).astype(np.float32)
        elif name == "keypoints":
            values = self._keypoints(flat, scales)
        elif name == "labels":
            values = np.array([one.label for one in flat], np.int64)
            values = values if self._numbers is None else self._numbers[values]
        else:
            values = np.zeros(len(flat), bool)
        return Ragged(values, offsets_of(counts))

    def _keypoints(self, objects: list[Object], scales: Array) -> Array:
        """Where no visibility is given, a negative coordinate marks a point that is missing."""
        given = np.reshape([one.points for one in objects], (-1, *(self._config.keypoints or ())))
        visibility = given[..., 2:] if given.shape[-1] == 3 else VISIBLE * (given >= 0).all(axis=-1, keepdims=True)
        points = given[..., :2] * scales[:, None] * (visibility > 0)
        return np.concatenate([points, visibility], axis=-1, dtype=np.float32)

    def _masks(self, objects: list[Object], size: list[int]) -> Array:
        if len(objects) * size[0] * size[1] > masks.MAX_BYTES:
            raise DataError(f"its masks are over the limit of {masks.MAX_BYTES:,} bytes")
        drawn = np.zeros((len(objects), *size), np.uint8)
        for one, mask in zip(objects, drawn, strict=True):
            if not one.points or self._config.keypoints:
                raise DataError("an object has a box and no polygon: open it without masks=True")
            masks.draw(json.dumps([(np.reshape(one.points, (-1, 2)) * size[::-1]).ravel().tolist()]).encode(), mask)
        return drawn
