"""Records that the user's Python code supplies: by index, or from a generator."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain, islice
from typing import Any, Self

from feedline.core import user_lock
from feedline.core.arrays import digest_of_samples
from feedline.core.columns import Columns, Names, Sample, fresh, from_samples, to_samples
from feedline.core.errors import DataError, RowError, UsageError, quoted
from feedline.core.functions import Function
from feedline.core.lazy import lazy
from feedline.core.ragged import Array
from feedline.core.random import digest
from feedline.core.source import PROBED_RECORDS, Draw, JoinedRead, Picks, Source, Stream, probe_indices
from feedline.core.traits import Trait, of_python

#: The column for items that are single values, and not dicts or tuples.
LONE_VALUE = "value"


def as_sample(item: Any, names: Names | None) -> Sample:
    """An item as a dict. `names` name a tuple's parts, or choose among a dict's keys."""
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


def check_indexed_by_position(items: Any) -> None:
    """In pandas, `[i]` is a frame's column, and the value of a series that has the label i."""
    if (pandas := sys.modules.get("pandas")) is None:
        return
    if isinstance(items, pandas.DataFrame):
        raise UsageError("a pandas frame's [i] is a column, and not a row: use fl.from_arrays(frame)")
    if isinstance(items, pandas.Series) and not items.index.equals(pandas.RangeIndex(len(items))):
        raise UsageError("this pandas series' [i] goes by label, and not by position: give series.tolist()")


class Items(Source):
    """A source over any object with `len` and `[i]`."""

    schema = None

    def __init__(self, items: Any, names: Names | None, thread_safe: bool = False) -> None:
        self._items, self._names, self._length = items, names, len(items)
        self._thread_safe = thread_safe or isinstance(items, range)
        self.traits = of_python(self._thread_safe)
        classes = getattr(items, "classes", None)
        self.classes = list(classes) if isinstance(classes, list | tuple) else None

    @property
    def length(self) -> int:
        return self._length

    @property
    def names(self) -> Names | None:
        return self._names

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        return self._read(self._items.__getitem__, columns, picks.indices.tolist())

    def _read(self, get: Callable[[Any], Any], columns: Sequence[str] | None, keys: Iterable[Any]) -> Columns:
        names = self._names
        # A copy, since the object may fill the same buffer again, and a map may change what it is given.
        samples = user_lock.call_each(
            lambda key: fresh(as_sample(get(key), names)), keys, thread_safe=self._thread_safe
        )
        return from_samples(samples, columns)

    def content_digests(self) -> dict[str, str]:
        """A digest of a few records for each column that reads the same twice. Others are randomly augmented."""
        picks = Picks.of(probe_indices(self._length))
        with suppress(RowError):  # the epoch will report it, or replace it
            first, second = (
                {name: digest_of_samples(to_samples({name: rows})) for name, rows in self.read(picks, None).items()}
                for _ in range(2)
            )
            return dict(first.items() & second.items())
        return {}

    @property
    def join_key(self) -> Hashable:
        return self._names, self._thread_safe

    @classmethod
    def joined(cls, sources: Sequence[Self]) -> JoinedRead:
        sequences = [source._items for source in sources]

        def read(which: Array, indices: Array, columns: Sequence[str] | None) -> Columns:
            keys = zip(which.tolist(), indices.tolist(), strict=True)
            return sources[0]._read(lambda key: sequences[key[0]][key[1]], columns, keys)

        return read

    def fingerprint(self) -> str:
        # Items may be augmented as they are read, so their values cannot be part of it.
        kind = self._items if isinstance(self._items, range) else type(self._items).__name__
        return digest(kind, self._length, self._names)


class Generated(Stream):
    """The items of `generate()`, which is called once for each pass."""

    def __init__(
        self, generate: Callable[..., Iterable[Any]], names: Names | None, length: int | None, thread_safe: bool = False
    ) -> None:
        self._generate, self._names, self._length = Function.of(generate, 0), names, length
        self.traits = Trait.NONE if thread_safe else Trait.SERIAL
        if self._generate.takes_epoch:
            self.traits |= Trait.TAKES_EPOCH | Trait.RESHUFFLES
        self._begun: list[Iterator[Sample]] = []  # the pass that `head` started, which the first epoch continues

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
        is_begun = self._begun and not (self._generate.takes_epoch and draw.stream_pass)
        for count, sample in enumerate(self._begun.pop() if is_begun else self._pass(draw.stream_pass), start=1):
            if self._length is not None and count > self._length:
                raise DataError(f"the generator has more than length={self._length} items: correct it, or use take")
            yield sample
        if head and not count:
            raise UsageError("the generator is used up: from_generator needs a function that starts it anew")
        if self._length is not None and count < self._length:
            raise DataError(f"the generator ended after {count} items, but length={self._length}")

    def fingerprint(self) -> str:
        return digest("generator", self._length, self._names)

    def content_digests(self) -> dict[str, str]:
        return {"first items": digest_of_samples(self._head[0])}

    def reading(self) -> AbstractContextManager[None]:
        return user_lock.held(feeds_group=True) if Trait.SERIAL in self.traits else nullcontext()

    @lazy
    def _head(self) -> tuple[list[Sample], Exception | None]:
        rest, samples = self._pass(0), list[Sample]()
        try:
            with self.reading():
                samples.extend(islice(rest, PROBED_RECORDS))
        except Exception as error:
            self._begun.append(chain(samples, _raising(error)))
            return samples, error
        self._begun.append(chain(samples, rest))
        return samples, None

    def _pass(self, epoch: int) -> Iterator[Sample]:
        count = 0
        try:
            items = self._generate.call(**{"epoch": epoch} if self._generate.takes_epoch else {})
            for item in user_lock.counted(items):
                # A generator may fill the same buffer again before this item is batched.
                yield {name: fresh(value) for name, value in as_sample(item, self._names).items()}
                count += 1
        except Exception as error:
            error.add_note(f"Raised while loading record {count} of the stream")
            raise


def _raising(error: Exception) -> Iterator[Sample]:
    raise error
    yield
