"""Makes the Python strings of a text column's common values once, where making one for each row would cost the most.

Each decoded row group gets a code for each row: a place in the column's vocabulary, or 0 for any other value.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from feedline.core.ragged import Array
from feedline.core.strings import look_up, to_strings

CODE = np.dtype(np.uint16)
#: A vocabulary is made from up to this many rows. Each of its values occurs twice, so the codes are enough.
SAMPLED_ROWS = 1 << 16
#: It is not worth having for fewer rows, for longer text, or if it would cover a smaller share of the rows.
LEAST_ROWS, MAX_MEAN_BYTES, LEAST_SHARE = 512, 64, 1 / 4


class CodedText(NamedTuple):
    """Rows of text. The Arrow array `rest` has the values of those whose code is 0."""

    vocabulary: Vocabulary
    codes: Array
    rest: Any


class Vocabulary:
    def __init__(self, values: Any) -> None:
        self._values = values
        self._strings = [None, *to_strings(values)]
        self._addresses = np.fromiter(map(id, self._strings), np.int64)

    def strings(self, codes: Array, others: list[Any]) -> list[Any]:
        return look_up(codes, self._addresses, others)

    @staticmethod
    def of(array: Any) -> Vocabulary | None:
        """The values that repeat in one row group's text."""
        sample = array[:SAMPLED_ROWS]
        if len(sample) < LEAST_ROWS or sample.nbytes > MAX_MEAN_BYTES * len(sample) or not _is_valid(sample):
            return None
        values, counts = sample.drop_null().value_counts().flatten()
        counts = counts.to_numpy()
        if counts[counts > 1].sum() < LEAST_SHARE * len(sample):
            return None
        return Vocabulary(values.filter(counts > 1).cast(pa.large_string()))

    def codes(self, array: Any) -> Array:
        if len(array) < len(self._values) // 4 or not _is_valid(array):  # looking up starts by hashing all the values
            return np.zeros(len(array), CODE)
        places = compute.index_in(array, self._values.cast(array.type), skip_nulls=True)
        return np.asarray(places.fill_null(-1).to_numpy() + 1, CODE)


def _is_valid(array: Any) -> bool:
    """Arrow's functions trust offsets. Damage is reported when its row is read."""
    try:
        array.validate(full=True)
    except pa.ArrowException:
        return False
    return True
