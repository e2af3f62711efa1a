"""Sequences that are computed at any position. Each wraps another, down to the plain range of records."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from feedline.core.ragged import Array, offsets_of
from feedline.core.random import derive
from feedline.order.permutation import permute

#: The length of a run that never ends. Sums of two still fit in an int64.
ENDLESS = 1 << 61


class Run(ABC):
    length: int

    @abstractmethod
    def at(self, positions: Array, passes: Array) -> tuple[Array, Array]:
        """The index at each position, and the pass over the data that it belongs to."""

    def indices(self, positions: Array) -> Array:
        return self.at(positions, np.zeros_like(positions))[0]

    def positions_of(self, bounds: Array) -> Array | None:
        """For a run of rising indices, how many of them lie below each bound."""
        return None


class Range(Run):
    def __init__(self, length: int) -> None:
        self.length = length

    def at(self, positions: Array, passes: Array) -> tuple[Array, Array]:
        return positions, passes

    def positions_of(self, bounds: Array) -> Array | None:
        return bounds


class Window(Run):
    """`inner[start:stop:stride]`."""

    def __init__(self, inner: Run, start: int, stop: int | None = None, stride: int = 1) -> None:
        self._inner, self._start, self._stride = inner, start, stride
        endless = inner.length == ENDLESS and stop is None
        self.length = ENDLESS if endless else len(range(inner.length)[start:stop:stride])

    def at(self, positions: Array, passes: Array) -> tuple[Array, Array]:
        moved = self._start + positions * self._stride
        if moved.max(initial=0) >= self._inner.length:  # filler asks for positions past the end, which wrap
            moved %= max(self._inner.length, 1)
        return self._inner.at(moved, passes)

    def positions_of(self, bounds: Array) -> Array | None:
        inner = self._inner.positions_of(bounds)
        return None if inner is None else np.clip(-((self._start - inner) // self._stride), 0, self.length)


class Lookup(Run):
    def __init__(self, inner: Run, positions: Array) -> None:
        self._inner = inner
        self._positions = positions
        self.length = len(positions)

    def at(self, positions: Array, passes: Array) -> tuple[Array, Array]:
        return self._inner.at(self._positions[positions], passes)


class Repeated(Run):
    def __init__(self, inner: Run, times: int | None) -> None:
        self._inner, self._times = inner, times or 1
        self.length = min(inner.length * (ENDLESS if times is None else times), ENDLESS)

    def at(self, positions: Array, passes: Array) -> tuple[Array, Array]:
        laps, positions = np.divmod(positions, max(self._inner.length, 1))
        return self._inner.at(positions, passes * self._times + laps)


class Keyed(Run):
    """A run in a random order, which is new for each pass if `reshuffle`."""

    def __init__(self, inner: Run, key: int, reshuffle: bool) -> None:
        self._inner = inner
        self._key = key
        self._reshuffle = reshuffle
        self.length = inner.length

    def _keys(self, passes: Array) -> Array:
        """One key, or one for each position if they differ."""
        if not self._reshuffle or not len(passes):
            return derive(self._key, 0)
        return derive(self._key, passes[:1] if passes.min() == passes.max() else passes)


class Shuffled(Keyed):
    def at(self, positions: Array, passes: Array) -> tuple[Array, Array]:
        return self._inner.at(permute(positions, self.length, self._keys(passes)), passes)


class ShuffledBlocks(Keyed):
    """Whole blocks in a random order, each in its own order."""

    def __init__(self, inner: Run, bounds: Array, key: int, reshuffle: bool) -> None:
        super().__init__(inner, key, reshuffle)
        self._starts, self._sizes = bounds[:-1], np.diff(bounds)
        self._latest: tuple[int, Array, Array] | None = None

    def at(self, positions: Array, passes: Array) -> tuple[Array, Array]:
        keys = np.broadcast_to(self._keys(passes), positions.shape)
        moved = np.empty_like(positions)
        for key in np.unique(keys).tolist():
            starts, offsets = self._arrangement(key)
            chosen = keys == key
            blocks = offsets.searchsorted(positions[chosen], side="right") - 1
            moved[chosen] = starts[blocks] + positions[chosen] - offsets[blocks]
        return self._inner.at(moved, passes)

    def _arrangement(self, key: int) -> tuple[Array, Array]:
        latest = self._latest
        if latest is None or latest[0] != key:
            order = derive(key, np.arange(len(self._sizes))).argsort(kind="stable")
            self._latest = latest = key, self._starts[order], offsets_of(self._sizes[order])
        return latest[1:]


class ShuffledWindows(Keyed):
    """Consecutive windows of `size`, each shuffled within itself."""

    def __init__(self, inner: Run, size: int, key: int, reshuffle: bool) -> None:
        super().__init__(inner, key, reshuffle)
        self._size = size

    def at(self, positions: Array, passes: Array) -> tuple[Array, Array]:
        windows, offsets = np.divmod(positions, self._size)
        keys = derive(self._keys(passes), windows)
        whole_windows, rest = divmod(self.length, self._size)
        for chosen, size in ((windows < whole_windows, self._size), (windows == whole_windows, rest)):
            if chosen.any():
                offsets[chosen] = permute(offsets[chosen], size, keys[chosen])
        return self._inner.at(windows * self._size + offsets, passes)


class Interleaved(Run):
    """One record from each lane in turn. Lanes differ in length by at most one, and longer ones come first."""

    def __init__(self, lane: Callable[[int], Run], lanes: int, length: int) -> None:
        self._lane, self._lanes, self.length = lane, lanes, length

    def at(self, positions: Array, passes: Array) -> tuple[Array, Array]:
        offsets, lanes = np.divmod(positions, self._lanes)
        indices, passes = np.empty_like(positions), passes.copy()
        for lane in np.unique(lanes).tolist():
            chosen = lanes == lane
            indices[chosen], passes[chosen] = self._lane(lane).at(offsets[chosen], passes[chosen])
        return indices, passes
