"""Files and their labels, which folders and lists both come down to."""

import os
import stat
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from feedline.core.columns import Blobs, Columns
from feedline.core.errors import DataError, UsageError, each
from feedline.core.ragged import Array, Ragged
from feedline.core.random import digest
from feedline.core.schema import BYTES, Field, Schema
from feedline.core.source import Picks, Source
from feedline.formats.kinds import IMAGE, Kind

MAX_FILE_BYTES = 2 << 30
FINGERPRINTED_FILES = 64


def is_image_name(name: str) -> bool:
    return IMAGE.names(name)


def packed(names: Iterable[str]) -> Ragged:
    data, ends = bytearray(), array("q", [0])
    for name in names:
        data += os.fsencode(name)
        ends.append(len(data))
    return Ragged(np.frombuffer(data, np.uint8), np.frombuffer(ends, np.int64))


def within(folder: Path, path: str, where: str) -> str:
    """A path that a data file gives, relative to `folder`, which it may not leave."""
    path = os.path.normpath(path.replace("\\", "/"))
    if os.path.isabs(path):
        path = os.path.relpath(path, folder)
    if path.startswith("../") or "\0" in path:
        raise DataError(f"{where}: {path!r} lies outside {folder}. If that is meant, pass a root= that holds it")
    return path


class Files(Source):
    """`names` are relative to `root`, and kept in one flat buffer: there may be many millions."""

    def __init__(self, root: Path, names: Iterable[str] | Ragged, kind: Kind) -> None:
        self._column = kind.column
        self._root = os.path.join(os.fsencode(root), b"")
        self._files = names if isinstance(names, Ragged) else packed(names)
        self.labels: Array | None = None

    @property
    def length(self) -> int:
        return len(self._files)

    @property
    def schema(self) -> Schema:
        return {self._column: BYTES} | ({} if self.labels is None else {"label": Field(self.labels.dtype.name)})

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        rows: Columns = {}
        if columns is None or self._column in columns:
            rows[self._column] = Blobs.from_rows(each(read_file, map(self.path, picks.indices.tolist())))
        if self.labels is not None and (columns is None or "label" in columns):
            rows["label"] = self.labels[picks.indices]
        return rows

    def describe(self, pick: Picks) -> str:
        return f"{os.fsdecode(self.path(pick.indices[0]))} (record {pick.indices[0]})"

    def fingerprint(self) -> str:
        # Names alone do not tell apart two folders of "0001.jpg", and a size for each would take too long.
        some = range(0, self.length, self.length // FINGERPRINTED_FILES + 1)
        sizes = [os.path.getsize(path) if os.path.exists(path) else -1 for path in map(self.path, some)]
        return digest(self._files.values.data, b"" if self.labels is None else self.labels.tobytes(), sizes)

    def number_classes(self, names: Sequence[str], which: Array, classes: Sequence[str] | None) -> None:
        """Label each file i as `names[which[i]]`, numbered by `classes` or else in sorted order."""
        self.classes = sorted(names) if classes is None else list(classes)
        numbers = {name: number for number, name in enumerate(self.classes)}
        if unknown := [name for name in names if name not in numbers]:
            raise UsageError(f"the class {unknown[0]!r} is not in classes=: add it there")
        self.labels = np.array([numbers[name] for name in names], np.int64)[which]

    def path(self, index: int) -> bytes:
        return self._root + bytes(self._files[index])


class ImageFiles(Files):
    def __init__(self, root: Path, names: Iterable[str] | Ragged) -> None:
        super().__init__(root, names, IMAGE)


def read_file(path: bytes) -> bytes:
    try:
        # Opening a pipe by mistake would otherwise block for ever.
        with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise DataError("it is not a regular file")
            if status.st_size > MAX_FILE_BYTES:
                raise DataError(f"it has {status.st_size:,} bytes, over the limit of {MAX_FILE_BYTES:,}")
            return file.readall()
    except OSError as error:
        raise DataError(f"the file cannot be read: {error.strerror}") from None
