"""Sizes work items by what the latest one cost: cheap steps are grouped, and expensive ones are split among workers."""

import math
from collections import deque
from statistics import median

from feedline.engine.batch_maker import WorkResult
from feedline.order.work import WorkItem

#: Steps are grouped into work items of up to this long, which dwarfs the cost of handing them out.
ITEM_SECONDS = 0.025
#: A longer step is split into pieces of about this long, so that the loader can stop soon.
PIECE_SECONDS = 0.1
#: Handing work out holds the GIL, so a work item lasts this long for each busy worker, up to a limit.
SECONDS_FOR_A_WORKER, MAX_ITEM_SECONDS = 0.01, 0.25
#: Batches made together share their arrays, so one that is kept keeps about this much alive for each busy worker.
#: The limit leaves room in flight for a whole work item on every worker, since each piece would plan anew.
ITEM_BYTES, MAX_ITEM_BYTES = 8 << 20, 112 << 20
MAX_STEPS_PER_ITEM = 64
#: The memory for batches that wait for the consumer, finished or not. Two work items are always allowed.
BYTES_IN_FLIGHT = 256 << 20
MIN_ITEMS_IN_FLIGHT = 2
#: Each busy worker may take this share of those bytes, even if together they take more.
SHARE_FOR_A_WORKER = 0.55
#: The busy workers are this many times as many as would just keep up with the consumer.
HEADROOM = 2
#: The consumer's time is the median over this many work items, since one long pause says little about the next.
REMEMBERED_ITEMS = 9
#: An epoch's first steps go singly, since they also pay for cold caches.
WARM_UP_ITEMS = 4
#: A consumer whose steps are shorter than this does little but load, so it gains nothing from a quick start.
LEAST_CONSUMER_SECONDS = 0.001


class Autotuner:
    def __init__(self, workers: int) -> None:
        self._workers, self._busy = max(workers, 1), min(max(workers, 1), MIN_ITEMS_IN_FLIGHT)
        self._items_seen, self._steps = 0, 1
        self._step_seconds = self._step_bytes = math.inf
        self._consumer_seconds = deque([0.0], REMEMBERED_ITEMS)

    def observe(self, result: WorkResult) -> None:
        if steps := len(result.steps):
            self._step_seconds = max(sum(result.seconds.values()) / steps, 1e-9)
            self._step_bytes = max(result.nbytes / steps, 1)
            self._items_seen += 1
        if steps and self._items_seen >= WARM_UP_ITEMS:
            needed = self._step_seconds / max(median(self._consumer_seconds), 1e-9)
            self._busy = min(max(math.ceil(HEADROOM * needed), MIN_ITEMS_IN_FLIGHT), self._workers)
            by_bytes = min(math.ceil(self._busy * ITEM_BYTES / self._step_bytes), MAX_ITEM_BYTES / self._step_bytes)
            fitting = min(self._item_seconds / self._step_seconds, by_bytes)
            self._steps = max(int(min(fitting, 4 * self._steps, MAX_STEPS_PER_ITEM)), 1)

    def observe_consumer(self, seconds: float) -> None:
        """Record the consumer's time for one step."""
        self._consumer_seconds.append(seconds)

    @property
    def keeps_up(self) -> bool:
        """Whether the workers make steps at least about as fast as the consumer takes them."""
        seconds = median(self._consumer_seconds)
        return seconds >= LEAST_CONSUMER_SECONDS and HEADROOM * seconds * self._workers >= self._step_seconds

    @property
    def first_step_seconds(self) -> float:
        """About how long the consumer waits for a step that is begun only when asked for. Pieces scale poorly."""
        return self._step_seconds / math.sqrt(self._workers)

    def steps_per_item(self) -> int:
        return self._steps

    def items_in_flight(self) -> int:
        fitting = BYTES_IN_FLIGHT / (self._steps * self._step_bytes)
        for_the_busy = min(fitting * self._busy * SHARE_FOR_A_WORKER, _with_spare(self._busy))
        return int(max(min(fitting, _with_spare(self._workers)), for_the_busy, MIN_ITEMS_IN_FLIGHT))

    def pieces(self, item: WorkItem, is_first: bool) -> int:
        """How many pieces to split `item` into."""
        seconds = len(item) * self._step_seconds
        by_time = round(min(seconds / max(PIECE_SECONDS, self._item_seconds), 2 * self._workers))
        # Every worker needs a piece even when few items are in flight: at an epoch's ends, or when they are large.
        items_at_once = min(self.items_in_flight() - 1, item.steps_left / len(item) / 2)
        by_workers = self._workers if is_first else math.ceil(self._busy / items_at_once)
        pieces = min(max(by_time, by_workers), len(item.picks))
        return pieces if len(item) == 1 else max(int(min(pieces, seconds / ITEM_SECONDS)), 1)

    @property
    def _item_seconds(self) -> float:
        return min(max(self._busy * SECONDS_FOR_A_WORKER, ITEM_SECONDS), MAX_ITEM_SECONDS)


def _with_spare(workers: int) -> int:
    """Enough work items in flight that a slow one does not leave the workers idle."""
    return workers + workers // 4 + 2
