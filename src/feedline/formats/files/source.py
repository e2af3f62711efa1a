"""The source behind every folder and list: files, their labels, and any other columns that a table gives them."""

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from feedline.core.columns import Column, Columns
from feedline.core.errors import DataError, RowError, each
from feedline.core.ragged import Array, Ragged
from feedline.core.random import digest
from feedline.core.schema import BYTES, TEXT, Field, Schema
from feedline.core.source import Picks, Source
from feedline.formats.files.kinds import IMAGE, Kind
from feedline.formats.files.label_sets import LabelSets
from feedline.formats.files.labels import LABEL, number_classes
from feedline.formats.files.loose_files import decoded, each_file, packed, path_text, read_many
from feedline.formats.files.segments import read_segments
from feedline.storage.remote.buckets import Bucket
from feedline.storage.remote.path import RemotePath

FINGERPRINTED_FILES = 64
ROWS_READ_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Annotations:
    """The columns of a table that go with each file, such as captions."""

    table: Source
    #: The table's own name for each column.
    names: dict[str, str]
    #: Each file's row in the table, or None if they are in the same order.
    rows: Array | None = None

    @property
    def schema(self) -> Schema:
        fields = self.table.schema or {}
        return {name: fields[own] for name, own in self.names.items()}

    def read(self, files: Array, columns: Sequence[str] | None) -> Columns:
        names = {name: own for name, own in self.names.items() if columns is None or name in columns}
        if not names:
            return {}
        picks = Picks.of(files if self.rows is None else self.rows[files])
        try:
            rows = self.table.read(picks, list(names.values()))
        except RowError as failure:
            if not (isinstance(self.table, Files) and type(failure.error) is DataError):
                raise
            file = self.table.file(picks.indices[failure.row])
            raise RowError(failure.row, DataError(f"{file}: {failure.error}")) from None
        return {name: rows[own] for name, own in names.items()}


class Files(Source):
    """One record for each of `names`, which are relative to `root`. Its bytes are the column `kind.column`."""

    has_paths = True

    def __init__(self, root: Path, names: Iterable[str] | Ragged, kind: Kind) -> None:
        self._column, self.folder = kind.column, root
        self.file_names = names if isinstance(names, Ragged) else packed(names)
        self._opened = time.time_ns()
        #: Each file's label, or its row of labels, or which of `label_sets` it has.
        self.labels: Array | None = None
        self.label_sets: LabelSets | None = None
        #: For sounds that are only parts of their files: the offset and the duration of each.
        self.segments: Array | None = None
        self.annotations: list[Annotations] = []

    @property
    def length(self) -> int:
        return len(self.file_names)

    @property
    def schema(self) -> Schema:
        return {self._column: BYTES} | self.annotation_schema

    @property
    def annotation_schema(self) -> Schema:
        """Every column but the files' bytes."""
        label = {} if self.labels is None else {LABEL: Field(self.labels.dtype.name, self.labels.shape[1:])}
        if self.label_sets is not None:
            label = {LABEL: Field("float32", (len(self.label_sets.classes),))}
        return label | {name: field for table in self.annotations for name, field in table.schema.items()}

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        rows: Columns = {}
        if columns is None or self._column in columns:
            rows[self._column] = self.contents(picks.indices)
        return rows | self.read_annotations(picks.indices, columns)

    def contents(self, indices: Array) -> Column:
        """The column that these files give."""
        paths = map(self.file, indices.tolist())
        if self.segments is not None:
            return read_segments(self.folder, paths, self.segments[indices], self._opened)
        return read_many(self.folder, self.file_names.take(indices), paths, self._opened)

    def read_paths(self, picks: Picks) -> list[str]:
        return [path_text(self.folder, self.name(index)) for index in picks.indices.tolist()]

    def read_annotations(self, indices: Array, columns: Sequence[str] | None) -> Columns:
        """Those of `columns` that are in `annotation_schema`."""
        rows: Columns = {}
        if self.labels is not None and (columns is None or LABEL in columns):
            labels = self.labels[indices]
            rows[LABEL] = labels if self.label_sets is None else self.label_sets.multi_hot(labels)
        for table in self.annotations:
            rows |= table.read(indices, columns)
        return rows

    def annotate(self, table: Source, names: dict[str, str] | None = None) -> None:
        """Add the columns of a table that has a row for each file. `names` chooses among them, as in `Annotations`."""
        self.annotations.append(Annotations(table, names or {name: name for name in table.names or ()}))

    def pop_numbers(self, name: str) -> Array:
        """Take a column out of the annotations, as float64 with NaN for a null."""
        indices = np.arange(self.length)
        parts = np.split(indices, range(ROWS_READ_AT_ONCE, self.length, ROWS_READ_AT_ONCE))
        try:
            numbers = np.concatenate(
                [np.array(self.read_annotations(part, [name])[name], np.float64) for part in parts]
            )
            numbers = numbers.reshape(self.length)
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(f"{self.folder}: its list should have a number in each row of {name!r}: {error}") from None
        self.annotations = [
            replace(table, names={new: own for new, own in table.names.items() if new != name})
            for table in self.annotations
        ]
        return numbers

    def describe(self, pick: Picks) -> str:
        paired = [each.table for each in self.annotations if type(each.table) is Files and each.rows is None]
        return (
            f"{' with '.join(str(files.file(pick.indices[0])) for files in (self, *paired))} (record {pick.indices[0]})"
        )

    def fingerprint(self) -> str:
        # Names alone do not tell apart two folders of "0001.jpg", and every file's size would take too long.
        some = range(0, self.length, self.length // FINGERPRINTED_FILES + 1)
        sizes = each_file(self.folder, _size_of, map(self.file, some))
        own = digest(self.file_names.values.data, b"" if self.labels is None else self.labels.tobytes(), sizes)
        return own if self.segments is None else digest(own, self.segments.tobytes())

    def content_digests(self) -> dict[str, str]:
        # These stay out of the fingerprint, so that correcting a caption does not spoil a saved state.
        tables = [annotations.table.quick_fingerprint() for annotations in self.annotations]
        return {"annotations": digest(*tables)} if tables else {}

    def number_classes(self, names: Sequence[str], which: Array, classes: Sequence[str] | None) -> None:
        """Label each file i as `names[which[i]]`, numbered by `classes` or else in sorted order."""
        self.labels, self.classes = number_classes(names, which, classes)

    def keep(self, indices: Array) -> None:
        """Keep only these files, in this order, each with its label and annotations."""
        self.file_names = self.file_names.take(indices)
        self.labels = None if self.labels is None else self.labels[indices]
        self.segments = None if self.segments is None else self.segments[indices]
        self.annotations = [
            replace(table, rows=indices if table.rows is None else table.rows[indices]) for table in self.annotations
        ]

    def name(self, index: int) -> str:
        """Its path from the root."""
        return os.fsdecode(bytes(self.file_names[index]))

    def file(self, index: int) -> Path:
        return self.folder / self.name(index)


class ImageFiles(Files):
    def __init__(self, root: Path, names: Iterable[str] | Ragged) -> None:
        super().__init__(root, names, IMAGE)


class TextFiles(Files):
    """Files that each hold one text, such as a caption. It loses the white space around it."""

    def __init__(self, root: Path, names: Iterable[str], column: str, encoding: str) -> None:
        super().__init__(root, names, Kind(column, ()))
        self._encoding = encoding

    @property
    def schema(self) -> Schema:
        return {self._column: TEXT} | self.annotation_schema

    def contents(self, indices: Array) -> Column:
        return each(lambda content: decoded(content, self._encoding).strip(), super().contents(indices))


class UrlFiles(Files):
    """Files that each have a URL of their own, which may have its own server and signature."""

    def __init__(self, root: Path, names: Iterable[str], kind: Kind, urls: Sequence[RemotePath]) -> None:
        super().__init__(root, names, kind)
        numbers: dict[Bucket, int] = {}
        self._which = np.array([numbers.setdefault(url.bucket, len(numbers)) for url in urls], np.int32)
        self._buckets, self._addresses = list(numbers), packed(url.address for url in urls)

    def file(self, index: int) -> Path:
        return RemotePath.of(self._buckets[self._which[index]], os.fsdecode(bytes(self._addresses[index])))

    def read_paths(self, picks: Picks) -> list[str]:
        return [str(self.file(index)) for index in picks.indices.tolist()]


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size if path.exists() else -1
    except OSError:
        return -1
