"""The schedule of records that can be read in any order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from feedline.core.errors import UsageError
from feedline.core.prefetchable import Ranges
from feedline.core.ragged import Array
from feedline.core.source import Draw, Picks
from feedline.order.arrange import OrderBuilder, Records, has_shuffle
from feedline.order.batches import Batcher, EvenBatcher, no_full_batch
from feedline.order.cursor import Cursor
from feedline.order.index_maps import ENDLESS, IndexMap, Lookahead, Range
from feedline.order.planned import PlannedBatcher, plan_batches
from feedline.order.schedule import Schedule, past_the_end
from feedline.order.sharding import share_out
from feedline.order.spec import Batch, BatchByLength, PlannedBatch, PlanningColumn, Slice
from feedline.order.work import WorkItem, WorkItems

#: Several work items are computed at once, since a few thousand rows cost little more than one.
ITEMS_AT_ONCE, ROWS_AT_ONCE = 16, 1 << 16
#: How many of an epoch's first records are hashed to key the order of its planned batches.
ORDER_SAMPLE = 64


@dataclass(frozen=True)
class PassPlan:
    """How the rest of one pass is ordered and cut into steps."""

    index_map: IndexMap
    batcher: Batcher
    #: The batcher's steps, in the order that they are delivered.
    steps: IndexMap
    #: A cursor's position counts steps, because the records delivered are not a prefix of the pass.
    counts_steps: bool
    #: As in `Cursor`.
    layout: str
    #: `index_map` wraps to the start of the pass by itself, when filler asks for positions past its end.
    wraps_itself: bool = False


@dataclass
class IndexedSchedule(Schedule):
    records: Records
    #: Only planned batches need it.
    column: PlanningColumn | None = None
    #: The source's own order changes with the epoch.
    reorders: bool = False
    _latest: tuple[Cursor, PassPlan] | None = None

    def steps(self, epoch: int) -> int | None:
        steps = self.plan_pass(self.start_of(epoch)).steps.length
        if steps and (steps == ENDLESS or self.passes is None):
            return None
        return steps * (self.passes or 0)

    def steps_left(self, cursor: Cursor) -> int | None:
        if (steps := self.steps(cursor.epoch)) is None or not self.passes:
            return None
        plan = self.plan_pass(cursor)
        in_later_passes = steps // self.passes * (self.passes - cursor.pass_number - 1)
        return plan.steps.length - (cursor.position if plan.counts_steps else 0) + in_later_passes

    def filler_rows(self, cursor: Cursor) -> int:
        batcher = self.plan_pass(cursor).batcher
        if batcher.steps in (0, ENDLESS):
            return 0
        _, records, rows = batcher.ranges(np.array([batcher.steps - 1]))
        return int(rows[0] - records[0])

    def has_equal_shares(self, cursor: Cursor) -> bool:
        batchers = (self.plan_pass(each).batcher for each in (cursor, self.next_epoch(cursor)))
        return all(isinstance(batcher, EvenBatcher) and batcher.is_level for batcher in batchers)

    def picks(self, cursor: Cursor, plan: PassPlan, first: int, stop: int) -> tuple[Picks, Array, Array | None]:
        """The rows from step `first` up to `stop` of a pass, where each step starts, and which rows are valid."""
        served = np.arange(first, stop)
        steps, passes = plan.steps.at(served, np.full_like(served, self.first_pass(cursor)))
        positions, cuts, valid = plan.batcher.rows(steps)
        indices, passes = self._look_up(plan, positions, np.repeat(passes, np.diff(cuts)), valid)
        return Picks(indices, passes, self.draw(cursor)), cuts, valid

    def needed(self, plan: PassPlan, first: int, stop: int, lookahead: Lookahead) -> Ranges:
        """The source's records to prefetch for the steps from `first` up to `stop`."""
        served = np.arange(first, stop)
        starts, records, _ = plan.batcher.ranges(plan.steps.at(served, np.full_like(served, lookahead.pass_number))[0])
        selected = plan.index_map.needed(Ranges(starts, starts + records).merged(), lookahead)
        return self.records.selection.needed(selected, Lookahead(0, 0, is_first=True)).merged()

    def pass_items(self, cursor: Cursor) -> WorkItems:
        return IndexedItems(self, cursor)

    def _advanced(self, start: Cursor, step: int) -> Cursor:
        # Passes have equal steps, unless their batches are planned and each holds other records.
        is_cut = any(isinstance(operation, Slice) for operation in self.order.before)
        passes_differ = isinstance(self.order.batch, PlannedBatch) and (self.reorders or is_cut or self.order.samples)
        cursor, left = start, step
        while cursor.epoch == start.epoch and (steps := (plan := self.plan_pass(cursor)).steps.length):
            if left <= steps:
                return self.cursor_after(cursor, plan, left)
            whole = 1 if passes_differ else min((left - 1) // steps, self.passes or left)
            origin = cursor.origin + (whole - 1) * self.records_in_a_window
            cursor = self.after_pass(Cursor(cursor.epoch, cursor.pass_number + whole - 1, origin=origin))
            left -= whole * steps
        raise past_the_end(step, step - left)

    def _look_up(self, plan: PassPlan, positions: Array, passes: Array, valid: Array | None) -> tuple[Array, Array]:
        batch, length = self.order.batch, plan.index_map.length
        if valid is None or valid.all() or not isinstance(batch, Batch):
            return plan.index_map.at(positions, passes)
        fill = batch.fill
        if plan.wraps_itself and (fill == "wrap" or not length):
            indices, passes = plan.index_map.at(positions, passes)
        elif not length:  # this rank has no record of its own to repeat
            indices = np.zeros_like(positions)
        elif fill == "wrap":
            indices, passes = plan.index_map.at(positions % length, passes)
        else:
            indices, passes = plan.index_map.at(np.minimum(positions, length - 1), passes)
        return np.where(valid, indices, -1) if isinstance(fill, Mapping) else indices, passes

    def cursor_after(self, cursor: Cursor, plan: PassPlan, steps: int) -> Cursor:
        """Where the epoch stands after the first `steps` steps of the plan that was made for `cursor`."""
        if steps == plan.steps.length:
            return self.after_pass(cursor)
        position = steps if plan.counts_steps else cursor.position + plan.batcher.delivered(steps)
        return self._at_position(cursor, position, plan.layout)

    def plan_pass(self, cursor: Cursor) -> PassPlan:
        latest = self._latest
        if latest is None or latest[0] != cursor:
            self._latest = latest = cursor, self._plan(cursor)
        return latest[1]

    def adopt_plan(self, cursor: Cursor, plan: PassPlan) -> None:
        """Take the plan that a copy of this schedule has made for `cursor`."""
        self._latest = cursor, plan

    def _plan(self, cursor: Cursor) -> PassPlan:
        if cursor.as_version_1 and self.records.version_1_files:
            bounds, locality = self.records.version_1_files
            scattered = self.records.scattered if locality else None
            records = replace(self.records, file_bounds=bounds, scattered=scattered, version_1_files=None)
            return replace(self, records=records, order=self.order.with_default_locality(locality))._plan(cursor)
        builder = OrderBuilder(self.draw(cursor), self.records)
        batch = self.order.batch
        counts_steps, wraps_itself, layout = bool(self.batch_operations), False, ""
        exact_layout = f"{self.world} rank(s) and {batch}"
        if isinstance(batch, PlannedBatch):
            rule = replace(batch, last="any") if isinstance(batch, BatchByLength) else batch
            layout = exact_layout if counts_steps else str(rule)
            self._check_layout(cursor, layout)
            index_map, cuts = self._planned(builder, batch, self.first_pass(cursor))
            start = 0 if counts_steps else cursor.position
            batcher: Batcher = PlannedBatcher(cuts, batch, self.rank, self.world, start)
        else:
            shares = share_out(self.order, builder, self.rank, self.world, cursor)
            counts_steps = counts_steps or not shares.are_even
            layout = exact_layout if counts_steps else ""
            self._check_layout(cursor, layout)
            if not counts_steps and cursor.position > sum(shares.lengths.tolist()):
                raise UsageError(f"this state is damaged: its position, {cursor.position}, is past the epoch's end")
            done = shares.delivered(0 if counts_steps else cursor.position)
            remaining = np.where(shares.lengths == ENDLESS, ENDLESS, shares.lengths - done)
            batcher = EvenBatcher(remaining, self.rank, batch, int(done[self.rank]))
            index_map, wraps_itself = shares.mine, shares.is_strided
        if batch and batch.last == "drop" and not batcher.steps and not cursor.position:
            raise no_full_batch(self.records.selection.length, self.world)
        steps = builder.apply(Range(batcher.steps), self.batch_operations)
        return PassPlan(index_map, batcher, steps, counts_steps, layout, wraps_itself)

    def _planned(self, builder: OrderBuilder, rule: PlannedBatch, first_pass: int) -> tuple[IndexMap, Array]:
        operations = self.order.before + self.order.within
        index_map = builder.whole(operations)
        indices, passes = index_map.at(np.arange(index_map.length), np.full(index_map.length, first_pass))
        key = None
        if self.order.draws_batches or self.order.samples:
            key = builder.draw.key("batches", first_pass)
        elif has_shuffle(operations):
            # Keyed by the shuffled order itself, so it changes exactly when that does.
            key = Draw(self.seed).key("batches", *indices[:ORDER_SAMPLE].tolist())
        elif self.reorders:
            key = builder.draw.key("batches", first_pass)
        assert self.column is not None
        return plan_batches(index_map, self.column.of(Picks(indices, passes, builder.draw)), rule, key)


@dataclass(frozen=True, kw_only=True)
class _IndexedItem(WorkItem):
    items: IndexedItems
    first_step: int

    def cursor_after(self, steps: int) -> Cursor:
        return self.items.schedule.cursor_after(self.items.cursor, self.items.plan, self.first_step + steps)


class IndexedItems(WorkItems):
    """The steps of one pass, from `cursor` on."""

    def __init__(self, schedule: IndexedSchedule, cursor: Cursor) -> None:
        self.schedule, self.cursor, self.plan = schedule, cursor, schedule.plan_pass(cursor)
        self.next_step = cursor.position if self.plan.counts_steps else 0
        # The rows that have been computed and not yet taken.
        self._picks, self._cuts = Picks.of([]), np.zeros(1, np.int64)
        self._valid: Array | None = None

    def take(self, steps: int) -> WorkItem | None:
        plan, first = self.plan, self.next_step
        if first >= plan.steps.length:
            return None
        if len(self._cuts) == 1:
            count = max(min(steps * ITEMS_AT_ONCE, ROWS_AT_ONCE // plan.batcher.usual_rows), steps)
            stop = min(first + count, plan.steps.length)
            self._picks, self._cuts, self._valid = self.schedule.picks(self.cursor, plan, first, stop)
        cuts = self._cuts[: steps + 1]
        self._cuts, self.next_step = self._cuts[len(cuts) - 1 :], first + len(cuts) - 1
        rows = slice(cuts[0], cuts[-1])
        valid, left = None if self._valid is None else self._valid[rows], plan.steps.length - first
        return _IndexedItem(self._picks[rows], cuts - cuts[0], valid, steps_left=left, items=self, first_step=first)
