"""Keeps the decoded row groups that are in use, within a bound, and takes rows from them."""

import logging
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core.errors import DataError, RowError
from feedline.core.from_arrow import ArrowColumn, values_at
from feedline.core.lazy import lazy
from feedline.core.ragged import Array, offsets_of
from feedline.formats.arrow import gather
from feedline.formats.arrow.expanded import expanded, expanded_path
from feedline.formats.arrow.row_groups import RowGroups
from feedline.formats.arrow.vocabulary import CODE, CodedText, Vocabulary
from feedline.storage.cache.entries import cache_errors, spare_bytes
from feedline.storage.local.files import MAX_MAPPED_FILES, TRUNCATED, file_errors
from feedline.storage.local.mmap_guard import Mapping, guard
from feedline.storage.remote import threads

#: The most that is kept in the process's own memory. Data that is shuffled in full fits, whatever the cache's limit.
MEMORY_BYTES = 4 << 30
#: Large data is read a window at a time, so it keeps only this much, or three windows if that is more.
STREAMING_BYTES = 1 << 30
#: Local data that is smaller than the first, or has smaller row groups than the second, is not worth files.
SMALL_BYTES, SMALL_GROUP_BYTES = 32 << 20, 256 << 10
#: A read that decodes more than this takes its rows in parts, so that it never holds all of its row groups at once.
HELD_BY_A_READ_BYTES = 256 << 20
#: How many remote row groups are fetched side by side.
FETCHED_AT_ONCE = 8
#: It is logged when one read decodes again more row groups than this, and than two windows hold.
REPEATS_LOGGED = 64
#: Columns of numbers are gathered this many at a time, so that the indices of their cells stay small.
COLUMNS_AT_ONCE = 16
#: How often the cache is told which files are in use.
SWEEP_SECONDS = 1.0


@dataclass(slots=True)
class _Group:
    """One decoded row group. Its arrays stay alive for as long as a reader holds it."""

    arrays: Sequence[Any]
    layout: Array
    #: What it takes of the process's own memory.
    in_memory: int = 0
    #: Its file in the cache, if it has one.
    mapping: Mapping | None = None
    path: Path | None = None

    @property
    def size(self) -> int:
        return self.in_memory + (self.mapping.buffer.size if self.mapping else 0)


class DecodedGroups:
    """Some columns of a dataset's row groups, which are decoded when they are first needed. It is safe on threads."""

    def __init__(self, groups: RowGroups, columns: Sequence[ArrowColumn]) -> None:
        self._groups, self._columns, self._cache = groups, columns, groups.indexes.disk
        self._paths = [column.path for column in columns]
        self._size, count = groups.size_of(self._paths), len(groups.sizes)
        self._layout_bounds = offsets_of([gather.layout_rows(column.type) for column in columns]).tolist()
        # The layouts' last row describes the codes of the text columns, which `_vocabularies` has by number.
        self._layouts = np.zeros((count, self._layout_bounds[-1] + 1, len(gather.FACTS)), np.int64)
        self._vocabularies: dict[int, Vocabulary] | None = {} if groups.mapped else None
        self._alike_numbers = _alike_numbers(columns)
        self._kept, self._is_kept = np.full(count, None, object), np.zeros(count, bool)
        self._was_kept, self._used_at = np.zeros(count, bool), np.zeros(count)
        self._memory_sizes, self._mapped_sizes = np.zeros((2, count), np.int64)
        self._in_memory = self._mappings = self._mapped_since_sweep = 0
        self._swept_at, self._has_warned = time.monotonic(), False
        window = (groups.default_locality or 0) * self._size // max(count, 1)
        self._memory_limit = min(max(STREAMING_BYTES, 3 * window), MEMORY_BYTES) if groups.is_large else MEMORY_BYTES
        self._reset_locks()
        _instances.add(self)

    def _reset_locks(self) -> None:
        self._lock, self._decoding = threading.Lock(), weakref.WeakValueDictionary[int, Any]()

    @lazy
    def _uses_disk(self) -> bool:
        groups = self._groups
        is_small = self._size < max(SMALL_BYTES, SMALL_GROUP_BYTES * len(groups.sizes))
        if is_small and not groups.are_remote:
            return False
        with cache_errors(self._cache):
            return self._cache.limit >= 2 * min(self._size, MEMORY_BYTES)

    @property
    def records_that_fit(self) -> int:
        room = self._cache.limit if self._uses_disk else self._memory_limit
        return room * int(self._groups.bounds[-1]) // max(self._size, 1)

    @property
    def bytes_per_record(self) -> float:
        return max(self._size, 1) / max(int(self._groups.bounds[-1]), 1)

    def fetch(self, numbers: Array) -> Iterator[None]:
        """Decode these row groups ahead of their use."""
        for _ in self._loading(numbers[~self._is_kept[numbers]], numbers):
            yield

    def take(self, groups: Array, rows: Array, is_for_python: bool) -> list[Any]:
        """Each column's plain array, whose item i is `rows[i]` of the row group `groups[i]`.

        Where Python's values are to be made from it, it may be a slice of a larger one, or CodedText.
        """
        guard()
        numbers, which = np.unique(groups, return_inverse=True)
        with self._lock:
            self._used_at[numbers] = time.monotonic()
            is_all_kept = self._is_kept[numbers].all()
            held, layouts = self._kept[numbers], self._layouts[numbers]
        if is_all_kept:
            return self._gather(held, layouts, which, rows, is_for_python)
        self._note_repeats(int((self._was_kept[numbers] & ~self._is_kept[numbers]).sum()))
        del held
        parts, places = [], []
        for some, loaded in self._in_parts(numbers, groups):
            places.append(own := np.flatnonzero(np.isin(groups, some)))
            layouts = np.stack([group.layout for group in loaded])
            try:
                parts.append(self._gather(loaded, layouts, some.searchsorted(groups[own]), rows[own]))
            except RowError as failure:
                raise RowError(int(own[failure.row]), failure.error) from None
        if len(parts) == 1:
            return parts[0]
        back = np.concatenate(places).argsort()
        return [pa.concat_arrays(list(arrays)).take(back) for arrays in zip(*parts, strict=True)]

    def _gather(self, held: Any, layouts: Array, which: Array, rows: Array, is_for_python: bool = False) -> list[Any]:
        try:
            found = self._gather_numbers(layouts, which, rows) if is_for_python else {}
            found |= self._gather_coded(layouts, which, rows) if is_for_python and self._vocabularies else {}
            arrays = [
                found[at] if at in found else self._gather_column(at, held, layouts, which, rows)
                for at in range(len(self._columns))
            ]
        except (ValueError, pa.ArrowException) as error:
            if len(rows) == 1:
                raise RowError(0, DataError(str(error))) from None
            for row in range(len(rows)):
                try:
                    self._gather(held, layouts, which[row : row + 1], rows[row : row + 1])
                except RowError as failure:
                    raise RowError(row, failure.error) from None
            raise
        for number, group in enumerate(held if Mapping.any_truncated() else ()):
            if group.mapping and group.mapping.is_truncated:
                raise RowError(int((which == number).argmax()), DataError(f"{group.path}: {TRUNCATED}"))
        return arrays

    def _gather_numbers(self, layouts: Array, which: Array, rows: Array) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for places in self._alike_numbers:
            count = len(places)
            cells = np.arange(count).repeat(len(rows)), np.tile(which, count), np.tile(rows, count)
            found |= self._gather_alike(places, layouts, *cells)
        return found

    def _gather_coded(self, layouts: Array, which: Array, rows: Array) -> dict[int, Any]:
        vocabularies = self._vocabularies or {}
        matrix = gather.matrix_rows(layouts[:, -1, gather.DATA].copy(), which, rows, CODE, len(vocabularies))
        codes = np.ascontiguousarray(matrix.T)
        columns, others = np.divmod(np.flatnonzero(codes == 0), len(rows))
        rests = self._gather_alike(list(vocabularies), layouts, columns, which[others], rows[others])
        return {
            at: CodedText(vocabularies[at], own, rest) for (at, rest), own in zip(rests.items(), codes, strict=True)
        }

    def _gather_alike(
        self, places: list[int], layouts: Array, columns: Array, which: Array, rows: Array
    ) -> dict[int, Any]:
        """Cells of several columns of one type, in one call, since each call hands over the GIL.

        `columns` rises, and has each cell's number among the columns at `places`.
        """
        kind, bounds = self._columns[places[0]].type, self._layout_bounds
        stacked = np.concatenate([layouts[:, bounds[at] : bounds[at + 1]] for at in places])
        cells = gather.gather(kind, stacked, which + columns * len(layouts), rows)
        cuts = pairwise(columns.searchsorted(np.arange(len(places) + 1)).tolist())
        return {at: cells.slice(start, stop - start) for at, (start, stop) in zip(places, cuts, strict=True)}

    def _gather_column(self, at: int, held: Any, layouts: Array, which: Array, rows: Array) -> Any:
        kind, (start, stop) = self._columns[at].type, self._layout_bounds[at : at + 2]
        if gather.can_gather(kind):
            return gather.gather(kind, layouts[:, start:stop], which, rows)
        pairs = zip(which.tolist(), rows.tolist(), strict=True)
        return pa.concat_arrays([held[number].arrays[at].slice(row, 1) for number, row in pairs])

    def _in_parts(self, numbers: Array, groups: Array) -> Iterator[tuple[Array, list[_Group]]]:
        held, size, first = list[_Group](), 0, 0
        for loaded in self._loading(numbers, groups):
            held += loaded
            size += sum(group.size for group in loaded)
            if size > HELD_BY_A_READ_BYTES or first + len(held) == len(numbers):
                yield numbers[first : (first := first + len(held))], held
                held, size = [], 0

    def _loading(self, numbers: Array, groups: Array) -> Iterator[list[_Group]]:
        """These row groups, a few at a time. An error is blamed on the first of `groups` that needs it."""

        def load(number: int) -> _Group:
            with file_errors(groups, number):
                return self._kept[number] or self._load(number)

        are_remote, mean_size = self._groups.are_remote, self._size // max(len(self._kept), 1) + 1
        step = min(HELD_BY_A_READ_BYTES // mean_size + 1, FETCHED_AT_ONCE) if are_remote else 1
        for first in range(0, len(numbers), step):
            some = numbers[first : first + step]
            yield threads.for_each_file(load, some.tolist(), are_remote and not self._is_kept[some].all())

    def _load(self, number: int) -> _Group:
        with self._lock:
            decoding = self._decoding.setdefault(number, threading.Lock())
        with decoding:
            group: _Group | None = self._kept[number]
            if group is None:  # unless another thread has decoded it meanwhile
                group = self._decoded(number)
                self._keep(number, group)
        return group

    def _decoded(self, number: int) -> _Group:
        if (files := self._groups.mapped) is not None:
            return self._in_place(number, files.mapping(int(self._groups.files[number])))
        if not self._uses_disk:
            batch = self._batch(number)
            return self._group(batch.columns, in_memory=batch.get_total_buffer_size())
        columns = [(column.path, str(column.type), _bytes_of(column.stand_in)) for column in self._columns]
        path = expanded_path(self._cache, *self._groups.identity(number), repr(columns))
        batch, mapping = expanded(self._cache, path, lambda: self._batch(number))
        if mapping is None:
            return self._group(batch.columns, in_memory=batch.get_total_buffer_size())
        if batch.num_rows != np.diff(self._groups.bounds[number : number + 2]) or not all(
            map(gather.is_laid_out_as, batch.schema.types, [column.type for column in self._columns])
        ):
            raise DataError(f"its copy in the cache is damaged: delete {path}")
        return self._group(batch.columns, mapping=mapping, path=path)

    def _in_place(self, number: int, mapped: Any) -> _Group:
        table = self._groups.decode(number, self._paths, mapped)
        arrays = [_gatherable(table, column) for column in self._columns]
        start, stop = mapped.address, mapped.address + mapped.size
        buffers = [buffer for array in arrays for buffer in array.buffers() if buffer]
        copied = sum(buffer.size for buffer in buffers if not start <= buffer.address < stop)
        group = self._group(arrays, in_memory=copied)
        if not copied and all(gather.can_gather(column.type) for column in self._columns):
            group.arrays = [mapped]  # which keeps them alive, and is far smaller than their Python objects
        return group

    def _batch(self, number: int) -> Any:
        table = self._groups.decode(number, self._paths)
        arrays = [_gatherable(table, column, fills=True) for column in self._columns]
        return pa.RecordBatch.from_arrays(arrays, names=list(map(str, range(len(arrays)))))

    def _group(self, arrays: Sequence[Any], in_memory: int = 0, **file: Any) -> _Group:
        layout = np.zeros(self._layouts.shape[1:], np.int64)
        for array, column, start in zip(arrays, self._columns, self._layout_bounds, strict=False):
            if gather.can_gather(column.type):
                rows = list(gather.layout(array))
                layout[start : start + len(rows)] = rows
        if self._vocabularies is None:  # the first row group decides
            texts = [at for at, column in enumerate(self._columns) if column.type == pa.large_string()]
            found = {at: vocabulary for at in texts if (vocabulary := Vocabulary.of(arrays[at]))}
            with self._lock:
                self._vocabularies = found if self._vocabularies is None else self._vocabularies
        if self._vocabularies:
            # A row's codes lie together, so that a shuffled read finds them all in one place.
            codes = np.stack([vocabulary.codes(arrays[at]) for at, vocabulary in self._vocabularies.items()], axis=1)
            layout[-1, gather.DATA], arrays, in_memory = codes.ctypes.data, [*arrays, codes], in_memory + codes.nbytes
        return _Group(arrays, layout, in_memory, **file)

    def _keep(self, number: int, group: _Group) -> None:
        mapped = group.size - group.in_memory
        with self._lock:
            self._kept[number], self._layouts[number], self._used_at[number] = group, group.layout, time.monotonic()
            self._is_kept[number] = self._was_kept[number] = True
            self._memory_sizes[number], self._mapped_sizes[number] = group.in_memory, mapped
            self._in_memory += group.in_memory
            self._mappings += bool(mapped)
            self._mapped_since_sweep += mapped
            if self._in_memory > self._memory_limit:
                self._drop_oldest(self._memory_sizes, self._memory_limit * 15 // 16, number)
            if self._mappings > MAX_MAPPED_FILES:
                self._drop_oldest(self._mapped_sizes > 0, MAX_MAPPED_FILES * 15 // 16, number)
            is_due = time.monotonic() > self._swept_at + SWEEP_SECONDS
            if mapped and (is_due or self._mapped_since_sweep > spare_bytes(self._cache) // 4):
                self._sweep(number)

    def _sweep(self, newest: int) -> None:
        """Tell the cache which files are in use, and let go of evicted ones, which take up the disk while mapped."""
        since, self._swept_at, self._mapped_since_sweep = self._swept_at, time.monotonic(), 0
        evicted = self._mapped_sizes.copy()
        for number in np.flatnonzero(evicted).tolist():
            with suppress(OSError):
                (os.utime if self._used_at[number] > since else os.stat)(self._kept[number].path)
                evicted[number] = 0
        self._drop_oldest(evicted, spare_bytes(self._cache), newest)

    def _drop_oldest(self, sizes: Array, limit: int, newest: int) -> None:
        """Until the `sizes` of those that are left come to at most `limit`. The `newest` stays, however large."""
        numbers = np.flatnonzero(sizes)
        numbers = numbers[(-self._used_at[numbers]).argsort()]
        dropped = numbers[(sizes[numbers].cumsum() > limit) & (numbers != newest)]
        self._in_memory -= int(self._memory_sizes[dropped].sum())
        self._mappings -= int(np.count_nonzero(self._mapped_sizes[dropped]))
        self._kept[dropped], self._is_kept[dropped] = None, False
        self._memory_sizes[dropped] = self._mapped_sizes[dropped] = 0

    def _note_repeats(self, count: int) -> None:
        if count > max(2 * (self._groups.default_locality or 0), REPEATS_LOGGED) and not self._has_warned:
            self._has_warned = True
            logging.getLogger("feedline").warning(
                "the row groups of %s and the files beside it are being decoded again and again, which is slow: "
                "give a cache_limit= of %s bytes, or shuffle with a lower locality=",
                self._groups.paths[0],
                f"{2 * self._size:,}",
            )


def _alike_numbers(columns: Sequence[ArrowColumn]) -> list[list[int]]:
    """The places of the columns of numbers, in groups of one type."""
    places = defaultdict[Any, list[int]](list)
    for at, column in enumerate(columns):
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            places[column.type].append(at)
    step = COLUMNS_AT_ONCE
    return [own[first : first + step] for own in places.values() for first in range(0, len(own) - 1, step)]


def _gatherable(table: Any, column: ArrowColumn, fills: bool = False) -> Any:
    """A column of a row group as one array, converted only if `gather` cannot read it as it is.

    If it `fills` in the stand-ins, which makes a copy, each later read is spared that.
    """
    chunks, fills = values_at(table, column.path), fills and column.stand_in is not None
    is_ready = gather.can_gather(column.type) and gather.is_laid_out_as(chunks[0].type, column.type)
    if len(chunks) == 1 and is_ready and not (fills and chunks[0].null_count):
        return chunks[0]
    for chunk in chunks:
        chunk.validate(full=True)  # Arrow's conversions trust offsets
    return (column if fills else replace(column, stand_in=None)).array(table)


def _bytes_of(stand_in: Any) -> bytes:
    """Exact, where its text might be rounded or shortened."""
    return b"" if stand_in is None else bytes(pa.record_batch({"": pa.repeat(stand_in, 1)}).serialize())


_instances = weakref.WeakSet[DecodedGroups]()


def _after_fork() -> None:
    """A lock may have been held by a thread that the child does not have."""
    for instance in _instances:
        instance._reset_locks()


os.register_at_fork(after_in_child=_after_fork)
