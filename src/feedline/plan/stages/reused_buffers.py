"""Copies the results of a function that fills one buffer again and again, and returns it each time."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from feedline.core.ragged import Ragged

#: A function's first results are all copied, and each is compared with a few before it.
WATCHED_CALLS, COMPARED_RESULTS = 16, 2


class BufferWatch:
    """Copying every result would slow all functions, so it goes on only for one that is seen to reuse memory."""

    def __init__(self) -> None:
        self._calls, self._reuses = 0, False
        #: The parts are kept with their places, so that nothing else can be allocated there.
        self._latest: deque[tuple[list[Any], set[Any]]] = deque(maxlen=COMPARED_RESULTS)

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferWatch, ()

    def around(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """`call`, with results that later calls cannot change."""
        return partial(self._call, call) if self._reuses or self._calls < WATCHED_CALLS else call

    def _call(self, call: Callable[..., Any], *arguments: Any) -> Any:
        given = list(_values_in(arguments))  # before the call, which may put its buffer into a dict
        result, parts = call(*arguments), list[Any]()
        if self._reuses:
            return _copy(result, given, parts)
        if self._calls >= WATCHED_CALLS:
            return result
        result = _copy(result, given, parts)
        places = {place for part in parts for place in _places(part)}
        if any(places & earlier for _, earlier in list(self._latest)):
            self._reuses = True
        self._latest.append((parts, places))
        self._calls += 1
        if self._reuses or self._calls >= WATCHED_CALLS:
            self._latest.clear()
        return result


def _values_in(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, dict):
        for inner in value.values() if type(value) is dict else value:
            yield from _values_in(inner)
    else:
        yield value.leaves if type(value) is Ragged else value


def _is_given(value: Any, given: list[Any]) -> bool:
    arrays = (each for each in given if isinstance(value, np.ndarray) and isinstance(each, np.ndarray))
    return any(value is each for each in given) or any(np.may_share_memory(value, each) for each in arrays)


def _copy(value: Any, given: list[Any], parts: list[Any]) -> Any:
    """Copies the mutable parts of `value` that the function was not `given`, and adds them to `parts`."""
    kind = type(value)
    if kind is tuple:
        return tuple(_copy(inner, given, parts) for inner in value)
    is_array = isinstance(value, np.ndarray) and value.flags.writeable and value.size > 0
    if not (is_array or kind in (list, dict, bytearray) or hasattr(kind, "untyped_storage")) or _is_given(value, given):
        return value
    parts.append(value)
    if kind is dict:
        return {name: _copy(inner, given, parts) for name, inner in value.items()}
    if kind is list and value and not isinstance(value[0], int | float | str | bytes):
        return [_copy(inner, given, parts) for inner in value]
    return value.copy("K") if is_array else value.copy() if kind in (list, bytearray) else value.clone()


def _places(part: Any) -> Iterator[Any]:
    """Slices of one buffer start or end at the same address."""
    if isinstance(part, np.ndarray):
        yield from enumerate(byte_bounds(part))
    else:
        yield id(part) if type(part) in (list, dict, bytearray) else (0, part.data_ptr())
