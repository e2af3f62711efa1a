"""Cuts a padded batch back into its rows, and notices a map that has moved values to where the padding was."""

from typing import Any

import numpy as np

from feedline.core.errors import UsageError
from feedline.core.ragged import Array
from feedline.engine.padding import as_padding


def unpadded(batch: Array, lengths: Array, padding: Any) -> list[Array]:
    is_left = as_padding(padding).side == "left"
    return [
        row[tuple(slice(size - n, None) if is_left else slice(n) for n, size in zip(sizes, row.shape, strict=False))]
        for row, sizes in zip(batch, lengths.reshape(len(lengths), -1).tolist(), strict=True)
    ]


def check_padding_stayed(name: str, before: Array, after: Array, lengths: Array, padding: Any) -> None:
    """Arithmetic leaves one value in all of a row's padding. A flip or a shift puts the row's own values there."""
    padding = as_padding(padding)
    is_padding = _padded_places(before.shape, lengths.reshape(len(lengths), -1), padding.side == "left")
    is_comparable = before.shape == after.shape
    if is_comparable and _are_all(after[is_padding], padding.value):
        return
    for old, new, places in zip(before, after, is_padding, strict=True):
        if not len(cells := new[places]):
            continue
        is_changed = is_comparable and not _are_all(cells, old[places])
        if not _are_all(cells, cells[0]) or (is_changed and _are_all(np.sort(old, None), np.sort(new, None))):
            raise UsageError(
                f"a map has put other values into the padding of {name!r}, so unbatch cannot tell which to keep: "
                "return its rows as a Ragged without their padding, or batch without pad="
            )


def _padded_places(shape: tuple[int, ...], sizes: Array, is_left: bool) -> Array:
    row, *places = np.indices(shape[: 1 + sizes.shape[1]], sparse=True)
    found = np.zeros(shape[: 1 + sizes.shape[1]], bool)
    for axis, place in enumerate(places):
        found |= (place.size - 1 - place if is_left else place) >= sizes[row, axis]
    return found


def _are_all(cells: Array, value: Any) -> bool:
    return bool(((cells == value) | ((cells != cells) & np.not_equal(value, value))).all())
