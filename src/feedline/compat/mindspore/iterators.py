"""MindSpore's iterators, which stop at the end of each epoch and then go on with the next."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np

from feedline.compat.mindspore.values import Tensor, as_array
from feedline.core.errors import UsageError
from feedline.core.ragged import Array
from feedline.loader import Loader

Row = TypeVar("Row")


class Epochs(Generic[Row]):
    def __init__(
        self,
        loader: Loader,
        names: Sequence[str],
        pack: Callable[[list[Array]], Row],
        limit: int | None,
        output_numpy: bool,
    ) -> None:
        self._loader, self._names, self._pack = loader, names, pack
        self._limit, self._output_numpy = limit, output_numpy
        self._started = 0
        self._epoch: Iterator[dict[str, Any]] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Row:
        if self._epoch is None:
            if self._started == self._limit:
                raise UsageError(f"this iterator has served its num_epochs={self._limit}: create another")
            self._epoch, self._started = iter(self._loader), self._started + 1
        try:
            step = next(self._epoch)
        except BaseException:
            self._epoch = None
            raise
        row = [value if type(value := step[name]) is np.ndarray else as_array(value) for name in self._names]
        return self._pack(row if self._output_numpy else [array.view(Tensor) for array in row])

    get_next = __next__
