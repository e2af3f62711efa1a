"""Records that the user's Python code supplies: by index, or from a generator."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from feedline.core.columns import Columns, Names, Sample, fresh, from_samples
from feedline.core.errors import DataError, UsageError, each, quoted
from feedline.core.lazy import lazy
from feedline.core.random import digest
from feedline.core.source import PROBED_RECORDS, Draw, Picks, Source, Stream

#: The column for items that are lone values.
LONE_VALUE = "value"


def as_sample(item: Any, names: Names | None) -> Sample:
    if names is None and type(item) is dict:
        return item
    if names is None and hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, Mapping):
        if names is None:
            return dict(item)
        if all(name in item for name in names):
            return {name: item[name] for name in names}
        if len(names) > 1:
            raise DataError(f"it has the columns {quoted(item)}, not {quoted(names)}")
    has_parts = isinstance(item, tuple) or (isinstance(item, list) and len(names or ()) > 1)
    if has_parts and names is None:
        raise UsageError(f"the items are tuples: name their {len(item)} parts with columns=[...]")
    parts, names = item if has_parts else (item,), names or (LONE_VALUE,)
    if len(parts) != len(names):
        raise UsageError(f"an item has {len(parts)} part(s), but columns= names {len(names)}: {quoted(names)}")
    return dict(zip(names, parts, strict=True))


class Items(Source):
    """Anything with `len` and `[i]`."""

    runs_python = True
    schema = None

    def __init__(self, items: Any, names: Names | None) -> None:
        self._items, self._names, self._length = items, names, len(items)
        classes = getattr(items, "classes", None)
        self.classes = list(classes) if isinstance(classes, list | tuple) else None

    @property
    def length(self) -> int:
        return self._length

    @property
    def names(self) -> Names | None:
        return self._names

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        items, names = self._items, self._names
        return from_samples(each(lambda index: as_sample(items[index], names), picks.indices.tolist()), columns)

    def fingerprint(self) -> str:
        # Items may be augmented as they are read, so their content proves nothing.
        kind = self._items if isinstance(self._items, range) else type(self._items).__name__
        return digest(kind, self._length, self._names)


class Generated(Stream):
    """The items of `generate()`, which is called once for each pass."""

    def __init__(self, generate: Callable[[], Iterable[Any]], names: Names | None, length: int | None) -> None:
        self._generate, self._names, self._length = generate, names, length
        self._begun: list[Iterator[Sample]] = []  # the pass that `head` started, until an epoch takes it up

    @property
    def length(self) -> int | None:
        return self._length

    @property
    def names(self) -> Names | None:
        return self._names

    def head(self) -> Sequence[Sample]:
        samples, error = self._head
        if error is not None and not samples:
            raise error
        return samples

    def samples(self, draw: Draw) -> Iterator[Sample]:
        head, _ = self._head
        count = 0
        for count, sample in enumerate(self._begun.pop() if self._begun else self._pass(), start=1):
            if self._length is not None and count > self._length:
                raise DataError(f"the generator has more than length={self._length} items: correct it, or use take")
            yield sample
        if head and not count:
            raise UsageError("the generator is used up: from_generator needs a function that starts it anew")
        if self._length is not None and count < self._length:
            raise DataError(f"the generator ended after {count} items, but length={self._length}")

    def fingerprint(self) -> str:
        return digest("generator", self._length, self._names)

    @lazy
    def _head(self) -> tuple[list[Sample], Exception | None]:
        rest, samples = self._pass(), list[Sample]()
        try:
            samples.extend(islice(rest, PROBED_RECORDS))
        except Exception as error:
            self._begun.append(chain(samples, _raising(error)))
            return samples, error
        self._begun.append(chain(samples, rest))
        return samples, None

    def _pass(self) -> Iterator[Sample]:
        count = 0
        try:
            for item in self._generate():
                # A generator may fill the same buffer again before this item is batched.
                yield {name: fresh(value) for name, value in as_sample(item, self._names).items()}
                count += 1
        except Exception as error:
            error.add_note(f"Raised while loading record {count} of the stream")
            raise


def _raising(error: Exception) -> Iterator[Sample]:
    raise error
    yield
