"""`mindspore.dataset.transforms`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.compat.mindspore.operations import Compose, Step, Transform
from feedline.core.errors import UsageError

__all__ = ["Compose", "TypeCast"]


class TypeCast(Transform):
    """Fractions are cut off, as in MindSpore. An integer that does not fit raises, where MindSpore wraps it."""

    def __init__(self, data_type: Any) -> None:
        try:
            # The types of a real MindSpore print as "Int32" and the like.
            is_numpy = isinstance(data_type, type | np.dtype)
            self.dtype = np.dtype(data_type if is_numpy else str(data_type).lower())
        except TypeError:
            raise UsageError(f"TypeCast takes a number type, such as mstype.int32, not {data_type!r}") from None

    def steps(self, is_pil: bool) -> Sequence[Step]:
        return [self.dtype]
