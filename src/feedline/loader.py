"""The Loader: epochs of a dataset, and the state that resumes them."""

from __future__ import annotations

import copy
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, Self

from feedline.core import memory
from feedline.core.errors import (
    DataError,
    UnknownLengthError,
    UsageError,
    WorkerError,
    check_choice,
    check_count,
)
from feedline.core.lazy import lazy
from feedline.deliver import Batch, delivery_for
from feedline.deliver.scaling import Scaling
from feedline.engine import offload, rules, state
from feedline.engine.jobs import BatchMaker, Outcome
from feedline.engine.launcher import default_workers
from feedline.engine.pace import Pace
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Plan
from feedline.engine.pool import CHANNELS, Pool
from feedline.engine.processes import ProcessPool
from feedline.engine.recipe import Recipe
from feedline.engine.scan import schedule_for
from feedline.engine.stats import Stats
from feedline.engine.threads import outcomes
from feedline.order.cursor import Cursor
from feedline.order.schedule import Schedule


class _Progress:
    """How far an epoch has been delivered. The cursor is worked out only when someone asks."""

    def __init__(self, start: Cursor) -> None:
        self.start, self.steps, self.errors, self.is_live = start, 0, 0, False
        self.cursor_after: Callable[[int], Cursor] = lambda _: start

    @property
    def cursor(self) -> Cursor:
        return self.cursor_after(self.steps)


class Loader:
    """Each iteration is one epoch. `Dataset.loader` makes one, and describes its arguments."""

    batch_sampler = None  # Lightning expects one of whatever has a `sampler`

    def __init__(
        self,
        recipe: Recipe,
        workers: int | None = None,
        seed: int = 0,
        output: str = "numpy",
        device: Any = None,
        processes: bool = False,
        on_error: str = "raise",
        max_errors: int = 100,
        engine: str = "local",
        dtype: Any = None,
        channels_last: bool = False,
    ) -> None:
        self._arguments = (workers, seed, output, device, processes, on_error, max_errors, engine, dtype, channels_last)
        check_choice("on_error", on_error, ("raise", "replace"))
        check_choice("engine", engine, ("local", "ray"))
        pool: Callable[[Plan, int], Pool] | None = ProcessPool if processes else None
        if engine == "ray" and workers != 0:
            from feedline.engine.ray_pool import RayPool, cluster_workers

            pool, workers = RayPool, cluster_workers() if workers is None else workers
        self.workers = default_workers() if workers is None else check_count("workers", workers, least=0)
        self.seed = check_count("seed", seed, least=0)
        self._max_errors = check_count("max_errors", max_errors, least=0)
        self._replaces = on_error == "replace"
        self._new_pool = pool if self.workers else None
        self._pipeline = Pipeline(recipe)
        self._delivery = delivery_for(output, device, dtype, channels_last)
        self._pace, self._stats = Pace(self.workers), Stats(self.workers)
        self._known_schedule: Schedule | None = None
        self._pool: Pool | None = None
        self._known_maker: BatchMaker | None = None
        self._iterators: weakref.WeakSet[Generator[Outcome, None, None]] = weakref.WeakSet()
        self._closings = 0
        weakref.finalize(self, memory.release_spare)
        self._next, self._progress = Cursor(), _Progress(Cursor())

    def __len__(self) -> int:
        """The steps in a whole epoch, which all ranks share if the dataset is batched."""
        return steps_of(self._schedule, self._progress.start.epoch)

    def __iter__(self) -> Iterator[Batch]:
        rules.check_sharded(self._pipeline.recipe)
        while True:
            start = self._next
            self._progress = progress = _Progress(start)
            self._next = following = self._schedule.next_epoch(start)
            progress.is_live = True
            try:
                yield from self._deliver(progress)
            finally:
                progress.is_live = False
            progress.cursor_after = lambda _, cursor=following: cursor  # type: ignore[misc]
            if progress.steps or not start.position:
                return  # otherwise the saved epoch had too little left for a step, so the next one follows

    def __getitem__(self, index: object) -> NoReturn:
        raise UsageError(f"a loader has no loader[i]. {rules.NO_DATALOADER}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as launchers that spawn make, goes on from the batch that comes next."""
        return Loader, (self._pipeline.recipe, *self._arguments), (self.seed, self._upcoming)

    def __setstate__(self, place: tuple[int, Cursor]) -> None:
        self.seed, cursor = place
        self._move_to(cursor)

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next. If that is the epoch of a state just loaded, its position is kept."""
        if check_count("epoch", epoch, least=0) == self._next.epoch:
            self._move_to(self._next)
        else:
            has_windows = self._pipeline.recipe.order.shard and self._pipeline.recipe.order.shard.size
            self._move_to(self._schedule.start_of(int(epoch)) if has_windows else Cursor(int(epoch)))

    @property
    def sampler(self) -> SimpleNamespace:
        """For `loader.sampler.set_epoch`, which is all that Lightning calls when it resumes from an epoch's end."""

        def set_epoch(epoch: int) -> None:
            # Lightning takes the first batch of a loader with no length before it names the epoch.
            if not (self._progress.is_live and self._progress.start.epoch == epoch):
                self.set_epoch(epoch)

        return SimpleNamespace(set_epoch=set_epoch)

    def peek(self) -> Batch:
        """The batch that comes next, without moving on."""
        rules.check_sharded(self._pipeline.recipe)
        for start in (self._upcoming, self._schedule.next_epoch(self._upcoming)):
            for deal in self._schedule.deals(start, lambda: 1):
                outcome = self._maker().make(deal)
                if not outcome.steps and outcome.error:
                    raise outcome.error
                return self._delivery.receive(outcome.steps[0])
        raise UsageError("the dataset is empty, so there is no batch to peek at")

    def state_dict(self) -> dict[str, Any]:
        """A small JSON-able dict of what has been delivered. Batches made ahead do not count."""
        return state.save(self._pipeline, self.seed, self._progress.cursor)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on from `saved`, with its seed. The world size, batch size and workers may all differ."""
        self.seed, cursor = state.load(self._pipeline, saved)
        self._known_schedule = None
        self._move_to(cursor)

    def stats(self, show: bool = True) -> Stats:
        """Print, and return, the time in each stage, how long the consumer waited, and the bottleneck."""
        if show:
            print(self._stats)
        return copy.deepcopy(self._stats)

    @property
    def last_batch_padded_size(self) -> int:
        """How many rows of this rank's last batch are filler, in the latest epoch."""
        return self._schedule.filler_rows(self._progress.start)

    def close(self) -> None:
        """Stop all threads and processes. A later epoch starts new ones."""
        self._closings += 1
        for iterator in list(self._iterators):
            with suppress(ValueError):  # another thread is inside it, and will find the loader closed
                iterator.close()
        self._close_pool()
        memory.release_spare()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _schedule(self) -> Schedule:
        if self._known_schedule is None:
            self._known_schedule = schedule_for(self._pipeline, self.seed)
        return self._known_schedule

    @property
    def _upcoming(self) -> Cursor:
        return self._progress.cursor if self._progress.is_live else self._next

    @lazy
    def _host_pipeline(self) -> Pipeline:
        """What is left for the workers, once the device has taken over what it can."""
        recipe = self._pipeline.recipe
        if not (self._delivery.find_device() and (tails := offload.scaling_tails(recipe))):
            return self._pipeline
        example = offload.example_batch(offload.without(recipe, tails.values()), self._schedule, self._upcoming)
        learnt = {name: Scaling.learn(tail.trace, example.get(name)) for name, tail in tails.items()}
        self._delivery.scalings = {name: scaling for name, scaling in learnt.items() if scaling}
        return Pipeline(offload.without(recipe, [tails[name] for name in self._delivery.scalings]))

    def _move_to(self, cursor: Cursor) -> None:
        self._next, self._progress = cursor, _Progress(cursor)

    def _maker(self) -> BatchMaker:
        if self._new_pool and not (self._pool and self._pool.is_usable):
            self._pool = self._new_pool(self._host_pipeline.plan, self.workers)
            self._known_maker = None
        if self._known_maker is None:
            send = self._delivery.send if self._delivery.converts else None
            self._known_maker = BatchMaker(self._host_pipeline, self._pool, self._replaces, send=send)
        return self._known_maker

    def _close_pool(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = self._known_maker = None

    def _outcomes(self, progress: _Progress) -> Generator[Outcome, None, None]:
        threads = self.workers * (CHANNELS if self._new_pool else 1)
        while (cursor := progress.cursor).epoch == progress.start.epoch:
            process, deals = os.getpid(), partial(self._schedule.deals, cursor)
            with closing(outcomes(deals, self._maker(), threads, self._pace)) as made:
                for outcome in made:
                    yield outcome
                    if os.getpid() != process:
                        break  # forked: the threads stayed behind, so start others from here
                else:
                    return

    def _deliver(self, progress: _Progress) -> Iterator[Batch]:
        stats, receive = self._stats, self._delivery.receive if self._delivery.converts else None
        closings = self._closings
        asked = time.perf_counter()
        self._iterators.add(made := self._outcomes(progress))
        try:
            for outcome in made:
                stats.stages.update(outcome.seconds)
                rows, steps = outcome.deal.cuts.tolist(), outcome.steps[::-1]
                outcome.steps = []  # so that a batch is freed as soon as the consumer drops it
                for number in range(len(steps)):
                    if outcome.replaced:
                        self._count_errors(progress, outcome.replaced.get(number, []))
                    if receive:
                        steps[-1] = receive(steps[-1])
                    progress.cursor_after = outcome.deal.cursor_after
                    progress.steps = number + 1
                    stats.steps += 1
                    stats.samples += rows[number + 1] - rows[number]
                    given = time.perf_counter()
                    stats.waited += given - asked
                    yield steps.pop()
                    asked = time.perf_counter()
                    stats.busy += asked - given
                    if self._closings != closings:
                        raise UsageError("the loader was closed during this epoch: iterate again for a new one")
                if outcome.error:
                    raise outcome.error
        except (KeyboardInterrupt, WorkerError):
            self._close_pool()
            raise
        finally:
            made.close()

    def _count_errors(self, progress: _Progress, errors: list[Exception]) -> None:
        for error in errors:
            if progress.errors == self._max_errors:
                latest = ": ".join([*getattr(error, "__notes__", ()), str(error)])
                raise DataError(
                    f"more than max_errors={self._max_errors} records are bad in this epoch. {latest}"
                ) from error
            progress.errors += 1
            self._stats.errors += 1


def steps_of(schedule: Schedule, epoch: int) -> int:
    steps = schedule.steps(epoch)
    if steps is None:
        raise UnknownLengthError(
            "this dataset has no length, being a stream or repeated for ever: "
            "give from_generator its length=, or fix the epoch's length with shard(size=...)"
        )
    return steps
