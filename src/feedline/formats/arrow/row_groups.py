"""The row groups of a dataset's files: where each is, how it is decoded, and the order that suits their size."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core.from_arrow import FieldPath
from feedline.core.ragged import Array, offsets_of
from feedline.formats.arrow.footers import TableFormat, naming_damage, size_in
from feedline.storage.cache.cached_files import REMOTE_LOCALITY
from feedline.storage.cache.indexes import Building, Index, IndexCache, is_remote
from feedline.storage.local.files import LocalFiles
from feedline.storage.local.versions import Versions

#: Data that decodes to more than this is shuffled by row group: about WINDOW_BYTES of them at a time, and at least
#: LEAST_IN_A_WINDOW. Saved states depend on all three.
LARGE_BYTES = 4 << 30
WINDOW_BYTES = 256 << 20
LEAST_IN_A_WINDOW = 4


class RowGroups:
    """They are numbered through all of the files."""

    def __init__(self, format: TableFormat, paths: Sequence[Path], indexes: IndexCache) -> None:
        self.format, self.paths, self.indexes = format, paths, indexes
        self.footers = indexes.get(f"{format.name} footer", paths, self._index_footer, reads_all=False)
        self.first_groups = offsets_of([len(footer.arrays["rows"]) for footer in self.footers])
        self.files = np.repeat(np.arange(len(paths)), np.diff(self.first_groups))
        #: The record at which each starts, and then the number of records.
        self.bounds = offsets_of(np.concatenate([footer.arrays["rows"] for footer in self.footers]))
        #: About how many bytes each takes once decoded.
        self.sizes = np.concatenate([footer.arrays["sizes"] for footer in self.footers])
        self.are_remote = any(map(is_remote, paths))
        #: Set if every file is read where it lies.
        self.mapped: LocalFiles | None = None
        if not self.are_remote and all(footer.facts["is_mappable"] for footer in self.footers):
            self.mapped = LocalFiles(paths, [footer.size for footer in self.footers])
        self._versions = (self.mapped and self.mapped.versions) or Versions(paths)
        self._versions.samples = [footer.digest for footer in self.footers]
        self._stamps = self._versions.stamps.copy()

    def _index_footer(self, building: Building) -> Index:
        with naming_damage(building.original):
            return self.format.read_footer(building.original)

    @property
    def file_bounds(self) -> Array:
        return self.bounds[self.first_groups]

    @property
    def is_large(self) -> bool:
        return bool(self.sizes.sum() > LARGE_BYTES)

    @property
    def default_locality(self) -> int | None:
        """In row groups if the data is large, and otherwise in files."""
        if self.is_large and self.mapped is None:
            return max(WINDOW_BYTES * int(np.count_nonzero(self.sizes)) // int(self.sizes.sum()), LEAST_IN_A_WINDOW)
        return REMOTE_LOCALITY if self.are_remote else None

    def size_of(self, columns: Sequence[FieldPath]) -> int:
        """About how many bytes these columns take once decoded."""
        wanted = {column[0] for column in columns}
        return sum(size_in(footer, wanted) for footer in self.footers)

    def identity(self, group: int) -> tuple[Any, ...]:
        """Tells a row group from every other, and from its own other versions."""
        file = int(self.files[group])
        path: Any = self.paths[file]
        name = (
            (path.identity, path.version) if is_remote(path) else (os.path.realpath(path), self._stamps[file].tolist())
        )
        return *map(repr, name), self.footers[file].digest, group - int(self.first_groups[file])

    def decode(self, group: int, columns: Sequence[FieldPath], mapped: Any = None) -> Any:
        """See `TableFormat.decode`."""
        file = int(self.files[group])
        with self._unchanged(file):
            number = group - int(self.first_groups[file])
            table = self.format.decode(self.paths[file], self.footers[file], number, columns, mapped)
            table.validate()
        if table.num_rows != self.bounds[group + 1] - self.bounds[group]:
            raise ValueError("the file is damaged: a row group does not have as many rows as its footer says")
        if (counter := self.footers[file].facts["range_index"]) and (counter[0],) in columns:
            name, start, step = counter
            rows = np.arange(table.num_rows) + (self.bounds[group] - self.bounds[self.first_groups[file]])
            return table.append_column(name, pa.array(start + rows * step))
        return table

    @contextmanager
    def _unchanged(self, file: int) -> Iterator[None]:
        try:
            yield
        finally:  # after an error too, which a change would explain
            self._versions.check(file)
