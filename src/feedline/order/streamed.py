"""The schedule of records that come only in order. Every rank reads them all, and keeps its own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from feedline.core.arrays import digest_of_samples
from feedline.core.columns import Sample
from feedline.core.errors import UsageError
from feedline.core.random import derive, endless_keys
from feedline.core.source import Draw, Picks, Stream
from feedline.order.arrange import Records, length_after, shuffle_key
from feedline.order.batches import EvenBatcher, no_full_batch
from feedline.order.cursor import Cursor
from feedline.order.index_maps import as_copy
from feedline.order.indexed import IndexedSchedule
from feedline.order.schedule import Schedule
from feedline.order.spec import Batch, OrderOp, OrderOps, Repeat, RepeatEach, Shuffle, Slice, passes_of
from feedline.order.work import WorkItem, WorkItems

#: How many of the items before a position show that a stream is still the same.
CHECKED_ITEMS = 4


class Item(NamedTuple):
    number: int
    pass_number: int
    sample: Sample


@dataclass
class StreamSchedule(Schedule):
    stream: Stream
    selection: OrderOps
    #: Under `shard(size=...)`: the items after the latest window, and their origin, to save reading up to it.
    _rest: tuple[int, Iterator[Item]] | None = None
    _filler_seen: int = 0

    def steps(self, epoch: int) -> int | None:
        counted = self._as_indexed()
        return None if counted is None else counted.steps(epoch)

    def steps_left(self, cursor: Cursor) -> int | None:
        counted = self._as_indexed()
        return None if counted is None or cursor.layout or self.batch_operations else counted.steps_left(cursor)

    def filler_rows(self, cursor: Cursor) -> int:
        counted = self._as_indexed()
        return self._filler_seen if counted is None else counted.filler_rows(cursor)

    def has_equal_shares(self, cursor: Cursor) -> bool:
        counted = self._as_indexed()
        return self.order.is_endless if counted is None else counted.has_equal_shares(cursor)

    def _as_indexed(self) -> IndexedSchedule | None:
        """An indexed schedule with as many steps as this one, or None if the stream's length is unknown."""
        if self.size is not None:
            length = self.world
        elif self.stream.length is not None:
            length = length_after(self.stream.length, self.selection)
        else:
            return None
        records = Records.plain(length)
        return IndexedSchedule(self.order, self.seed, self.rank, self.world, records)

    def pass_items(self, cursor: Cursor) -> WorkItems:
        return _StreamItems(self, cursor)

    def _items_of_pass(self, cursor: Cursor) -> Iterator[Item]:
        ranks, draw = cursor.world or self.world, self.draw(cursor)
        operations = [(operation, 1) for operation in self.selection + self.order.before]
        operations += [(operation, ranks) for operation in self.order.within]
        if self.size is None:
            yield from self._ordered_items(operations, draw, self.first_pass(cursor))
            return
        rest, self._rest = self._rest, None
        if rest is not None and rest[0] == cursor.origin:
            items = rest[1]
        else:
            items = islice(self._ordered_items([*operations, (Repeat(None), 1)], draw, 0), cursor.origin, None)
        window = self._window_size(cursor)
        yield from islice(items, window)
        self._rest = cursor.origin + window, items

    def _ordered_items(self, operations: list[tuple[OrderOp, int]], draw: Draw, pass_number: int) -> Iterator[Item]:
        """One pass through `operations`, each with the number of ranks that it applies to separately."""
        if not operations:
            passes_before = (self.base.stream_pass or draw.epoch) * (passes_of(self.order.moves) or 1)
            samples = self.stream.samples_of_pass(replace(draw, stream_pass=passes_before + pass_number), pass_number)
            yield from (Item(number, pass_number, sample) for number, sample in enumerate(samples))
            return
        *earlier, (operation, ranks) = operations
        match operation:
            case Repeat(times):
                for repeat in count() if times is None else range(times):
                    item = None
                    for item in self._ordered_items(earlier, draw, pass_number * (times or 1) + repeat):
                        yield item
                    if item is None:
                        return
            case RepeatEach(times):
                for item in self._ordered_items(earlier, draw, pass_number):
                    for marked in as_copy(np.full(times, item.pass_number), np.arange(times)).tolist():
                        yield Item(item.number, marked, deepcopy(item.sample))  # since a map may change it
            case Slice(start, stop):
                items = self._ordered_items(earlier, draw, pass_number)
                yield from islice(items, start * ranks, None if stop is None else stop * ranks)
            case Shuffle(buffer=int(buffer)):
                key = int(derive(shuffle_key(draw, operation, 0), pass_number if operation.reshuffle else 0)[0])
                yield from _shuffle(self._ordered_items(earlier, draw, pass_number), buffer, ranks, key)


@dataclass(frozen=True, kw_only=True)
class _StreamItem(WorkItem):
    schedule: StreamSchedule
    #: The cursor that the pass was read from, and the position of this work item's first step.
    cursor: Cursor
    position: int
    #: All ranks' items: the last few before these steps, and those in them.
    earlier: list[Item]
    included: list[Item]
    batcher: EvenBatcher
    is_final: bool

    def cursor_after(self, steps: int) -> Cursor:
        if self.is_final and steps == self.batcher.steps:
            return self.schedule.after_pass(self.cursor)
        count = self.batcher.delivered(steps)
        last_items = _digest_of_last(self.earlier + self.included[max(count - CHECKED_ITEMS, 0) : count])
        return replace(self.schedule._at_position(self.cursor, self.position + count), last_items=last_items)


class _StreamItems(WorkItems):
    """The steps of one pass, from `cursor` on. Making one reads the stream up to there."""

    def __init__(self, schedule: StreamSchedule, cursor: Cursor) -> None:
        batch = schedule.order.batch
        assert batch is None or isinstance(batch, Batch)
        self._schedule, self._cursor, self._batch = schedule, cursor, batch
        self._step_size = schedule.world * (batch.size if batch else 1)
        self._buffer = buffer = _StreamBuffer(
            schedule.stream, schedule._items_of_pass(cursor), max(self._step_size, CHECKED_ITEMS)
        )
        self._has_ended = False
        buffer.skip(cursor.position)
        if cursor.last_items and buffer.error is None and cursor.last_items != _digest_of_last(buffer.latest):
            raise UsageError(
                f"the stream gives other items before position {cursor.position} than when this state was saved, so "
                "resuming would skip some and repeat others. Its order and values may depend only on an `epoch` "
                f"parameter, or on a map's `rng`. To start the next epoch instead, call set_epoch({cursor.epoch + 1})"
            )

    def take(self, steps: int) -> WorkItem | None:
        if self._has_ended:
            return None
        schedule, buffer, step_size = self._schedule, self._buffer, self._step_size
        world, last = schedule.world, self._batch.last if self._batch else None
        # Reading a little further shows where the stream ends, while there is still time to even out the ranks.
        wanted = steps * step_size + (step_size if last == "drop" else world if last == "partial" else 1)
        self._has_ended = is_final = buffer.fill(wanted) < wanted and buffer.error is None
        if buffer.error is not None and len(buffer.items) < step_size:
            raise buffer.error
        available = len(buffer.items) if is_final else min(len(buffer.items) // step_size, steps) * step_size
        remaining = -(((np.arange(world) - buffer.position) % world - available) // world)
        batcher = EvenBatcher(remaining, schedule.rank, self._batch)
        if not batcher.steps:
            if last == "drop" and not buffer.position:
                raise no_full_batch(available, world)
            return None
        offsets, cuts, valid = batcher.rows(np.arange(batcher.steps))
        first_own = (schedule.rank - buffer.position) % world
        items = [self._item_at(first_own + offset * world) for offset in offsets.tolist()]
        numbers, passes, samples = zip(*items, strict=True)
        schedule._filler_seen = 0 if valid is None else int((~valid[cuts[-2] :]).sum())
        item = _StreamItem(
            Picks(np.array(numbers), np.array(passes), schedule.draw(self._cursor), samples),
            cuts,
            valid,
            schedule=schedule,
            cursor=self._cursor,
            position=buffer.position,
            earlier=buffer.latest[-CHECKED_ITEMS:],
            included=buffer.items[:available],
            batcher=batcher,
            is_final=is_final,
        )
        buffer.advance(available)
        return item

    def _item_at(self, offset: int) -> Item:
        buffer = self._buffer
        if offset < len(buffer.items):
            return buffer.items[offset]
        assert self._batch is not None
        fill, total = self._batch.fill, buffer.position + len(buffer.items)
        if isinstance(fill, Mapping):
            return Item(-1, 0, dict(fill))
        if fill == "wrap":
            return buffer.first[(buffer.position + offset) % total]
        own = (
            offset - (offset - len(buffer.items)) // self._schedule.world * self._schedule.world - self._schedule.world
        )
        if own >= 0:
            return buffer.items[own]
        return buffer.latest[own] if -own <= len(buffer.latest) else buffer.first[0]


def _digest_of_last(items: list[Item]) -> str:
    return digest_of_samples([item.sample for item in items[-CHECKED_ITEMS:]])


def _shuffle(items: Iterable[Item], buffer: int, ranks: int, key: int) -> Iterator[Item]:
    """Shuffle through a buffer for each rank, so that every item keeps its position modulo `ranks`."""
    pools: list[list[Item]] = [[] for _ in range(ranks)]
    draws = (draw for keys in endless_keys(key) for draw in keys.tolist())

    def pop(pool: list[Item]) -> Item:
        chosen = next(draws) % len(pool)
        pool[chosen], pool[-1] = pool[-1], pool[chosen]
        return pool.pop()

    served = 0
    for position, item in enumerate(items):
        pool = pools[position % ranks]
        pool.append(item)
        if len(pool) == buffer:
            served += 1
            yield pop(pool)
    while pool := pools[served % ranks]:
        served += 1
        yield pop(pool)


class _StreamBuffer:
    """The items from `position` on, read ahead. An error waits until the items before it are served."""

    def __init__(self, stream: Stream, source: Iterator[Item], keep_first: int) -> None:
        self._stream, self._source, self._keep = stream, source, keep_first
        self.position = 0
        self.items: list[Item] = []
        self.error: Exception | None = None
        # Filler comes from the pass's first items, or the latest before `position`.
        self.first: list[Item] = []
        self.latest: list[Item] = []

    def fill(self, count: int) -> int:
        try:
            if self.error is None:
                with self._stream.reading():
                    self.items.extend(islice(self._source, max(count - len(self.items), 0)))
        except Exception as error:
            self.error = error
        if len(self.first) < self._keep:
            self.first = (self.first[: self.position] + self.items)[: self._keep]
        return len(self.items)

    def advance(self, count: int) -> None:
        self.latest = (self.latest + self.items[:count])[-self._keep :]
        self.position += count
        del self.items[:count]

    def skip(self, count: int) -> None:
        while self.position < count and (found := self.fill(min(count - self.position, self._keep))):
            self.advance(found)
