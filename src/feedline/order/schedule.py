"""What every step of an epoch holds on one rank, as a pure function of the order, the seed and a cursor."""

from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import dataclass, field, replace

from feedline.core.errors import UsageError
from feedline.core.source import Draw
from feedline.order.cursor import Cursor
from feedline.order.spec import Batch, Order, OrderOps, Repeat, Slice, passes_of
from feedline.order.work import WorkItem, WorkItems

#: Few enough that a stream of large items never holds many of them.
STEPS_SKIPPED_AT_ONCE = 4


@dataclass
class Schedule(ABC):
    """One rank's epochs. `IndexedSchedule` is for sources with random access, and `StreamSchedule` for streams."""

    order: Order
    seed: int
    rank: int
    world: int
    #: What every epoch's `Draw` has in common: all but the seed and the epoch.
    base: Draw = field(default_factory=Draw, kw_only=True)

    @abstractmethod
    def steps(self, epoch: int) -> int | None:
        """The steps in a whole epoch, unless it is endless or of unknown length."""

    @abstractmethod
    def steps_left(self, cursor: Cursor) -> int | None:
        """The steps from `cursor` to the end of its epoch, where they are known without reading."""

    @abstractmethod
    def filler_rows(self, cursor: Cursor) -> int:
        """How many rows of this rank's last batch are filler."""

    @abstractmethod
    def has_equal_shares(self, cursor: Cursor) -> bool:
        """Whether every rank is known to have as many records left as every other."""

    @abstractmethod
    def pass_items(self, cursor: Cursor) -> WorkItems:
        """The rest of the pass at `cursor`."""

    def work_items(self, cursor: Cursor) -> WorkItems:
        """The rest of the epoch at `cursor`."""
        return _EpochItems(self, cursor)

    def next_item(self, cursor: Cursor) -> WorkItem | None:
        """The step at `cursor`, or the first of the next epoch if none is left. None if there is no data."""
        for start in (cursor, self.next_epoch(cursor)):
            with closing(self.work_items(start)) as items:
                if item := items.take(1):
                    return item
        return None

    def cursor_at(self, cursor: Cursor, step: int) -> Cursor:
        """The cursor after the first `step` steps of the epoch that `cursor` is in."""
        origin = max(cursor.origin - cursor.pass_number * self.records_in_a_window, 0)
        start = Cursor(cursor.epoch, origin=origin)
        return self._advanced(start, step) if step else start

    def _advanced(self, start: Cursor, step: int) -> Cursor:
        """`cursor_at`, by going through the steps."""
        left = step
        with closing(self.work_items(start)) as items:
            while item := items.take(min(left, STEPS_SKIPPED_AT_ONCE)):
                if left <= len(item):
                    return item.cursor_after(left)
                left -= len(item)
        raise past_the_end(step, step - left)

    def start_of(self, epoch: int) -> Cursor:
        return Cursor(epoch, origin=epoch * (self.passes or 1) * self.records_in_a_window)

    def next_epoch(self, cursor: Cursor) -> Cursor:
        later_passes = (self.passes or cursor.pass_number + 1) - cursor.pass_number - 1
        return Cursor(cursor.epoch + 1, origin=self.after_pass(cursor).origin + later_passes * self.records_in_a_window)

    def after_pass(self, cursor: Cursor) -> Cursor:
        origin = cursor.origin + self._window_size(cursor)
        if cursor.pass_number + 1 == self.passes:
            return Cursor(cursor.epoch + 1, origin=origin)
        return Cursor(cursor.epoch, cursor.pass_number + 1, origin=origin)

    @property
    def passes(self) -> int | None:
        """The passes over the batches in an epoch: the count of a final `repeat`, or None if it is endless."""
        last = self.order.after[-1] if self.order.after else None
        return last.times if isinstance(last, Repeat) else 1

    @property
    def batch_operations(self) -> OrderOps:
        after = self.order.after
        return after[:-1] if after and isinstance(after[-1], Repeat) else after

    @property
    def size(self) -> int | None:
        """From `shard(size=n)`. Each pass is then a window of n records a rank, on endless repeats of the data."""
        return self.order.shard.size if self.order.shard else None

    @property
    def records_in_a_window(self) -> int:
        return self._window_size(Cursor())

    def draw(self, cursor: Cursor) -> Draw:
        """What the random keys of the epoch at `cursor` are made from."""
        as_version_1 = self.base.as_version_1 or cursor.as_version_1
        cuts_batches = any(isinstance(operation, Slice) for operation in self.order.after) and not as_version_1
        return replace(
            self.base,
            seed=self.seed,
            # With shard(size=n), epochs are slices of one endless sequence, so keys use the pass and not the epoch.
            epoch=cursor.epoch if self.size is None else 0,
            loader_epoch=self.base.loader_epoch or cursor.epoch,
            passes_in_epoch=passes_of(self.order.moves, self.base.passes_in_epoch),
            pins_fixed_shuffles=self.base.pins_fixed_shuffles or cuts_batches,
            as_version_1=as_version_1,
        )

    def records_before(self, cursor: Cursor, length: int) -> int:
        """How far `cursor` is along the passes over `length` records, counted from the start of the first epoch."""
        if self.size is not None:
            return cursor.origin + cursor.position
        in_a_pass = length * (passes_of(self.order.before + self.order.within) or 1)
        # Where passes never end, each epoch is a sequence of its own.
        earlier_epochs = cursor.epoch * length * (passes_of(self.order.moves) or 0)
        return earlier_epochs + cursor.pass_number * in_a_pass + cursor.position

    def first_pass(self, cursor: Cursor) -> int:
        return cursor.pass_number if self.size is None else 0

    def _window_size(self, cursor: Cursor) -> int:
        """How many records a pass under `shard(size=...)` delivers over all ranks."""
        records = (self.size or 0) * (cursor.world or self.world)
        batch = self.order.batch
        if records and isinstance(batch, Batch) and batch.last == "drop":
            delivered = 0 if cursor.layout else cursor.position
            records -= (records - delivered) % (batch.size * self.world)
        return records

    def _at_position(self, cursor: Cursor, position: int, layout: str = "") -> Cursor:
        return replace(cursor, position=position, world=cursor.world or self.world, layout=layout)

    @staticmethod
    def _check_layout(cursor: Cursor, layout: str) -> None:
        if cursor.position and cursor.layout != layout:
            raise UsageError(
                f"this state resumes mid-epoch only with {cursor.layout or 'the same order'}, "
                f"not {layout or 'this one'}: restore those, or call set_epoch({cursor.epoch + 1})"
            )


class _EpochItems(WorkItems):
    """One pass after another, until the epoch ends."""

    def __init__(self, schedule: Schedule, cursor: Cursor) -> None:
        self._schedule, self._cursor, self._epoch = schedule, cursor, cursor.epoch
        self._pass: WorkItems | None = None

    def take(self, steps: int) -> WorkItem | None:
        while self._cursor.epoch == self._epoch:
            is_new = self._pass is None
            self._pass = self._pass or self._schedule.pass_items(self._cursor)
            if item := self._pass.take(steps):
                return item
            self.close()
            if is_new and not self._cursor.position:
                return None  # there is no data, however often it is repeated
            self._cursor = self._schedule.after_pass(self._cursor)
        return None

    def close(self) -> None:
        items, self._pass = self._pass, None
        if items is not None:
            items.close()


def past_the_end(step: int, steps: int) -> UsageError:
    return UsageError(f"there is no step {step} in an epoch of {steps}: to go to a later epoch, call set_epoch first")
