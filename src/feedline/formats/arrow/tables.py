"""The Source for Parquet and Arrow files."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core import from_arrow
from feedline.core.columns import Blobs, Column, Columns
from feedline.core.errors import DataError, RowError, each_row, quoted
from feedline.core.from_arrow import ArrowColumn
from feedline.core.lazy import lazy
from feedline.core.prefetchable import Prefetchable, PrefetchLimits, Ranges
from feedline.core.ragged import Array
from feedline.core.random import digest
from feedline.core.schema import BYTES, OBJECT, TEXT, Field, Schema
from feedline.core.source import Picks, Source
from feedline.formats.arrow import scans
from feedline.formats.arrow.decoded import DecodedGroups
from feedline.formats.arrow.footers import TableFormat, naming_damage
from feedline.formats.arrow.row_groups import RowGroups
from feedline.formats.arrow.storable import storable
from feedline.formats.arrow.vocabulary import CodedText
from feedline.formats.common.partitions import partition_columns
from feedline.formats.common.target import Target
from feedline.formats.files.loose_files import read_within
from feedline.storage.cache.cached_files import PREFETCH_BYTES, PREFETCH_FRACTION, REMOTE_LOCALITY

#: A dataset keeps the decoded row groups of this many selections of columns.
KEPT_SELECTIONS = 4


class Tables(Source, Prefetchable):
    """Rows of Parquet or Arrow files. Opening reads their footers, and reading decodes only what it needs."""

    def __init__(
        self,
        format: TableFormat,
        target: Target,
        paths: Sequence[Path],
        columns: Sequence[str] | None,
        nulls: Mapping[str, Any] | None,
    ) -> None:
        self._groups = groups = RowGroups(format, paths, target.cache)
        schemas = _distinct_schemas(groups)
        stored = {name for _, schema in schemas for name in schema.names}
        # A key that the files hold too is read from them.
        keys = {key: values for key, values in partition_columns(target, paths).items() if key not in stored}
        of_keys = pa.schema([(key, values.type) for key, values in keys.items()])
        self._columns = from_arrow.select_from_files([*schemas, (target, of_keys)], columns, nulls)
        #: Each selected partition column's value for each file.
        self._keys = {name: self._columns[name].array(pa.table(keys)) for name in keys if name in self._columns}
        _check_related(schemas)
        self.classes = _classes(groups, self._columns)
        self.default_locality = groups.default_locality
        if groups.is_large:
            self.version_1_files = groups.file_bounds, REMOTE_LOCALITY if groups.are_remote else None
        self._as_arrays: list[str] = []
        self._decoded: dict[tuple[str, ...], DecodedGroups] = {}
        if not (groups.are_remote or groups.is_large or groups.mapped):
            groups.indexes.disk.wanted += 2 * int(groups.sizes.sum())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoded": {}}

    @property
    def length(self) -> int:
        return int(self._groups.bounds[-1])

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._columns)

    @property
    def schema(self) -> Schema:
        return self._schema

    @lazy
    def _schema(self) -> Schema:
        return {name: self._field(name, column) for name, column in self._columns.items()}

    def _field(self, name: str, column: ArrowColumn) -> Field:
        if _is_file(column.type):
            return BYTES
        if name in self._keys:
            return column.field(from_arrow.has_nulls(self._keys[name]))
        if column.stand_in is not None or column.field(False) == OBJECT:
            return column.field(False)
        return column.field(scans.has_nulls(self._groups, column))

    @property
    def file_bounds(self) -> Array:
        """Large data is shuffled, and shared among ranks, by row group."""
        return self._groups.bounds if self._groups.is_large else self._groups.file_bounds

    def fingerprint(self) -> str:
        return digest(*(footer.digest for footer in self._groups.footers))

    def describe(self, pick: Picks) -> str:
        index, bounds = int(pick.indices[0]), self._groups.file_bounds
        file = int(bounds.searchsorted(index, "right")) - 1
        return f"{self._groups.paths[file]}, row {index - bounds[file]} (record {index})"

    def row_lengths(self, column: str) -> Array | None:
        chosen = self._columns[column]
        if not from_arrow.is_list(chosen.type) or self.schema[column] == OBJECT:
            return None
        if pa.types.is_fixed_size_list(chosen.type):
            return np.full(self.length, chosen.type.list_size)
        return scans.row_lengths(self._groups, chosen)

    @property
    def prefetch_limits(self) -> PrefetchLimits:
        if not self._groups.are_remote or not (decoded := self._decoded_of(self.names)):
            return PrefetchLimits()
        fitting = decoded.records_that_fit
        distance = min(PREFETCH_BYTES / decoded.bytes_per_record, fitting * PREFETCH_FRACTION)
        return PrefetchLimits(int(distance), fitting // 2)

    def fetch(self, records: Ranges, columns: Sequence[str] | None) -> Iterator[None]:
        if decoded := self._decoded_of(self.names if columns is None else columns):
            yield from decoded.fetch(np.unique(records.cut_at(self._groups.bounds)[0]))

    def for_shards(self, stored: Schema) -> "Tables":
        """The same rows for `convert` to store unchanged as `stored`. Objects and text may be Arrow arrays."""
        if BYTES in stored.values():  # its rows are fingerprinted before they are packed
            return self
        source = copy.copy(self)
        source._as_arrays = [
            name
            for name, column in self._columns.items()
            if (field := self.schema[name]) == stored.get(name)
            and (field == TEXT or stored[name].arrow_type == column.type)
            and not (column.stand_in is not None and pa.types.is_nested(column.type))
        ]
        source._decoded = self._decoded
        return source

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        names, schema = self.names if columns is None else columns, self.schema
        groups = self._groups.bounds.searchsorted(picks.indices, "right") - 1
        files, mapped = self._groups.files[groups], self._groups.mapped
        arrays = {name: self._keys[name].take(files) for name in names if name in self._keys}
        if not len(picks):
            arrays = {name: pa.nulls(0, self._columns[name].type) for name in names}
        elif decoded := self._decoded_of(names):
            with mapped.reading(files) if mapped else nullcontext():
                taken = decoded.take(groups, picks.indices - self._groups.bounds[groups], not self._as_arrays)
            arrays |= zip(self._stored(names), taken, strict=True)
        stored = {
            name: storable(self._columns[name].filled(arrays[name])) for name in self._as_arrays if name in arrays
        }
        return {
            name: stored.get(name) or self._column(arrays[name], self._columns[name], schema[name], files)
            for name in names
        }

    def _stored(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(sorted(set(names).difference(self._keys)))

    def _decoded_of(self, names: Sequence[str]) -> DecodedGroups | None:
        """None if no column has to be read from the files."""
        if not (stored := self._stored(names)):
            return None
        if (decoded := self._decoded.get(stored)) is None:
            for oldest in list(self._decoded)[: 1 - KEPT_SELECTIONS]:
                self._decoded.pop(oldest, None)
            fresh = DecodedGroups(self._groups, [self._columns[name] for name in stored])
            decoded = self._decoded.setdefault(stored, fresh)
        return decoded

    def _column(self, array: Any, column: ArrowColumn, field: Field, files: Array) -> Column:
        if isinstance(array, CodedText):
            try:
                rest: Any = self._column(array.rest, column, field, files)
            except RowError as failure:
                raise RowError(int(np.flatnonzero(array.codes == 0)[failure.row]), failure.error) from None
            return array.vocabulary.strings(array.codes, rest)
        array = column.filled(array)
        if _is_file(array.type):
            contents, paths = (array.flatten()[array.type.get_field_index(name)] for name in ("bytes", "path"))
            if pa.types.is_large_binary(contents.type) and not contents.null_count:
                return from_arrow.to_blobs(contents)
            return Blobs.from_rows(each_row(len(array), partial(self._content, contents, paths, files)))
        if field == BYTES and not array.null_count:
            return from_arrow.to_blobs(array)
        try:
            return from_arrow.to_column(array, field)
        except (pa.ArrowException, ValueError, OverflowError):  # such as text that is not UTF-8
            each_row(len(array), lambda row: _check_value(array.slice(row, 1)))
            raise

    def _content(self, contents: Any, paths: Any, files: Array, row: int) -> bytes:
        if (content := contents[row].as_py()) is not None:
            return bytes(content)
        if not (path := paths[row].as_py()):
            raise DataError("it has neither the file's bytes nor its path")
        return read_within(self._groups.paths[files[row]].parent, path, "its path")


def _distinct_schemas(groups: RowGroups) -> list[tuple[Path, Any]]:
    """Each with the first file that has it."""
    firsts: dict[tuple[bytes, str | None], Path] = {}
    for path, footer in zip(groups.paths, groups.footers, strict=True):
        counter = footer.facts["range_index"]
        firsts.setdefault((footer.arrays["schema"].tobytes(), counter and counter[0]), path)
    schemas = []
    for (serialized, index_name), path in firsts.items():
        with naming_damage(path):
            schema = pa.ipc.read_schema(pa.py_buffer(serialized))
        schemas.append((path, schema if index_name is None else schema.append(pa.field(index_name, pa.int64()))))
    return schemas


def _check_related(schemas: Sequence[tuple[Path, Any]]) -> None:
    """A file may lack some columns, which are null in it. One that shares few with the first is another table."""
    names = [set(schema.names) for _, schema in schemas]
    for (path, schema), own in zip(schemas[1:], names[1:], strict=True):
        if own and names[0] and 2 * len(own & names[0]) <= min(len(own), len(names[0])):
            raise DataError(f"{path} has other columns than {schemas[0][0]} ({quoted(schema.names)}): open them apart")


def _classes(groups: RowGroups, selected: Mapping[str, ArrowColumn]) -> list[str] | None:
    """The class names of `label`, or else of the first column that has any. A selected column's must not differ."""
    firsts: dict[str, tuple[Path, list[str]]] = {}
    differing = set()
    for path, footer in zip(groups.paths, groups.footers, strict=True):
        for column, names in footer.facts["classes"].items():
            first, expected = firsts.setdefault(column, (path, names))
            if names != expected and column in selected:
                raise DataError(f"{path} has other class names than {first}: open them apart")
            if names != expected:
                differing.add(column)
    column = "label" if "label" in firsts else next(iter(firsts), "")
    return firsts[column][1] if firsts and column not in differing else None


def _is_file(kind: Any) -> bool:
    """Hugging Face stores an image or a sound as a struct of its bytes and its path."""
    return bool(pa.types.is_struct(kind) and sorted(field.name for field in kind) == ["bytes", "path"])


def _check_value(array: Any) -> None:
    try:
        array.validate(full=True)
        from_arrow.to_python(array)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise DataError(f"a value is damaged, or Python cannot hold it: {error}") from None
