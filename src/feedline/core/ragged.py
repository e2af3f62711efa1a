"""Rows of different lengths, kept in flat arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.core import memory
from feedline.core.errors import UsageError

Array: TypeAlias = NDArray[Any]


def offsets_of(lengths: ArrayLike) -> Array:
    """The running totals of `lengths`, from 0."""
    lengths = np.asarray(lengths, np.int64)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


def spans(starts: Array, lengths: Array) -> Array:
    """`range(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    indices: Array = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return indices


@dataclass(frozen=True, eq=False, slots=True)
class Ragged:
    """Rows of different lengths in one flat array: row i is `values[offsets[i]:offsets[i + 1]]`.

    A batch holds one for each column whose rows vary, unless it is padded. `from_arrays` takes one as a column.
    `len`, indexing, slicing and iteration work as for a list of arrays.

    Args:
        values: All the rows, end to end. It is a NumPy array, a tensor if the loader delivers those, or for lists of
            lists another Ragged.
        offsets: Where each row starts in `values`, and then where the last one ends.
        shapes: Only for rows that vary along several axes, such as images. Those axes are flattened in `values`,
            and `shapes[i]` has their sizes in row i.

    Example:
        rows = fl.Ragged(np.array([7, 8, 9]), np.array([0, 1, 3]))
        assert rows.tolist() == [[7], [8, 9]] and rows.lengths.tolist() == [1, 2]
    """

    values: Any
    offsets: Any
    shapes: Any = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        if self.shapes is None and isinstance(self.offsets, np.ndarray):  # it spares a call for each row
            return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int | slice) -> Any:
        """One row, or a Ragged view of a slice of rows."""
        rows = range(len(self))[index]
        if isinstance(rows, int):
            row = self.values[self.offsets[rows] : self.offsets[rows + 1]]
            return row if self.shapes is None else row.reshape(*self.shapes[rows], *row.shape[1:])
        if rows.step != 1:
            return self.take(np.array(rows, np.int64))
        offsets = self.offsets[rows.start : rows.start + len(rows) + 1]
        shapes = None if self.shapes is None else self.shapes[index]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0], shapes)

    @property
    def lengths(self) -> Any:
        """`len(row)` for each row."""
        return self.offsets[1:] - self.offsets[:-1] if self.shapes is None else self.shapes[:, 0]

    @property
    def leaves(self) -> Any:
        """The innermost array of values."""
        return self.values.leaves if isinstance(self.values, Ragged) else self.values

    @property
    def dtype(self) -> Any:
        """The type of the values."""
        return self.leaves.dtype

    @property
    def nbytes(self) -> int:
        """The size of the values and the offsets."""
        return int(self.values.nbytes + self.offsets.nbytes)

    def tolist(self) -> list[Any]:
        """The rows as nested lists."""
        return [row.tolist() for row in self]

    def with_leaves(self, leaves: Array) -> Ragged:
        """The same rows with other innermost values, as in `rows.with_leaves(rows.leaves + 1)`."""
        values = self.values.with_leaves(leaves) if isinstance(self.values, Ragged) else leaves
        return Ragged(values, self.offsets, self.shapes)

    def map_arrays(self, convert: Callable[[Any], Any]) -> Ragged:
        """The same rows with every array passed through `convert`."""
        values = self.values.map_arrays(convert) if isinstance(self.values, Ragged) else convert(self.values)
        return Ragged(values, convert(self.offsets), None if self.shapes is None else convert(self.shapes))

    def to(self, *args: Any, **options: Any) -> Ragged:
        """As `Tensor.to`, which Lightning and Accelerate call to move a batch. Only the values change their type."""
        leaves = self.leaves.to(*args, **options)
        return self.with_leaves(leaves).map_arrays(lambda tensor: tensor.to(leaves.device))

    def checked(self) -> Ragged:
        """The same rows as NumPy arrays. Raises UsageError unless the offsets and shapes fit the values."""
        values = self.values.checked() if isinstance(self.values, Ragged) else np.asarray(self.values)
        offsets = np.asarray(self.offsets, np.int64)
        sizes = np.diff(offsets)
        if len(offsets) == 0 or offsets[0] < 0 or offsets[-1] > len(values) or (sizes < 0).any():
            raise UsageError("a Ragged's offsets must never fall, and must lie within its values")
        shapes = None if self.shapes is None else np.asarray(self.shapes, np.int64)
        if shapes is not None and ((shapes < 0).any() or not np.array_equal(shapes.prod(axis=1), sizes)):
            raise UsageError("a Ragged's shapes must multiply to the sizes that its offsets give")
        if not isinstance(values, Ragged):
            if values.dtype.hasobject:
                raise UsageError("a Ragged's values must be numbers")
            values = np.ascontiguousarray(values)
        trimmed: Ragged = Ragged(values, offsets, shapes)[:]
        return trimmed

    def take(self, indices: Array) -> Ragged:
        """A copy of the rows at `indices`."""
        starts = self.offsets[:-1][indices]
        shapes = None if self.shapes is None else self.shapes[indices]
        return self._gather(starts, self.offsets[1:][indices] - starts, shapes)

    def slices(self, indices: Array, starts: Array, stops: Array) -> Ragged:
        """A copy of `self[indices[i]][starts[i]:stops[i]]` for every i. The slices must lie within their rows."""
        firsts = self.offsets[:-1][indices]
        if self.shapes is None:
            return self._gather(firsts + starts, stops - starts, None)
        shapes = self.shapes[indices]
        shapes[:, 0], inner = stops - starts, shapes[:, 1:].prod(axis=1)
        return self._gather(firsts + starts * inner, (stops - starts) * inner, shapes)

    def _gather(self, starts: Array, sizes: Array, shapes: Array | None) -> Ragged:
        from feedline.core.copying import copy_rows  # only now, since it loads Numba

        offsets = offsets_of(sizes)
        if isinstance(self.values, Ragged):
            return Ragged(self.values.take(spans(starts, sizes)), offsets)
        values = memory.empty((offsets[-1], *self.values.shape[1:]), self.values.dtype)
        copy_rows(self.values, starts, offsets, values)
        return Ragged(values, offsets, shapes)

    @staticmethod
    def from_rows(rows: Sequence[ArrayLike], varying_axes: int = 1) -> Ragged:
        """A Ragged of arrays that differ only along their first `varying_axes` axes."""
        arrays = [np.asarray(row) for row in rows]
        if varying_axes == 1:
            return Ragged(np.concatenate(arrays), offsets_of([len(array) for array in arrays]))
        shapes = np.array([array.shape[:varying_axes] for array in arrays], np.int64)
        sizes = shapes.prod(axis=1)
        flat = [a.reshape(size, *a.shape[varying_axes:]) for a, size in zip(arrays, sizes, strict=True)]
        return Ragged(np.concatenate(flat), offsets_of(sizes), shapes)

    @staticmethod
    def concatenate(parts: Sequence[Ragged]) -> Ragged:
        """The rows of all of `parts`, one after another."""
        inner = [part.values for part in parts]
        values = Ragged.concatenate(inner) if isinstance(inner[0], Ragged) else memory.concatenate(inner)
        offsets = offsets_of(np.concatenate([np.diff(part.offsets) for part in parts]))
        shapes = None if parts[0].shapes is None else np.concatenate([part.shapes for part in parts])
        return Ragged(values, offsets, shapes)
