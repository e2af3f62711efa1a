"""The Loader: epochs of a dataset, and the state that resumes them."""

from __future__ import annotations

import copy
import sys
import time
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn, Self

from feedline import rules
from feedline.combine.mix import Mix
from feedline.combine.unbatch import run_on
from feedline.core import memory
from feedline.core.errors import (
    DataError,
    UnknownLengthError,
    UsageError,
    WorkerError,
    check_choice,
    check_count,
)
from feedline.core.traits import REORDERS, Trait
from feedline.deliver import Batch, delivery_for
from feedline.deliver.global_arrays import data_shard
from feedline.engine.batch_maker import WorkResult
from feedline.engine.scan import rank_of
from feedline.engine.stats import Stats
from feedline.engine.workers.choice import Workers
from feedline.iteration import checkpoint
from feedline.iteration.agreement import Agreement
from feedline.iteration.checkpoint import State
from feedline.iteration.epochs import Epochs, Iteration
from feedline.iteration.producer import Producer
from feedline.iteration.seeds import call_site, default_seed, is_for_trainer
from feedline.iteration.trainers import DataLoaderInterface, check_trainer_evaluation, shown_to_accelerate
from feedline.order.cursor import Cursor
from feedline.order.schedule import Schedule
from feedline.plan.pipeline import Pipeline
from feedline.plan.recipe import Recipe


class Loader(DataLoaderInterface):
    """Delivers a dataset's batches. Each iteration is one epoch. `Dataset.loader` makes one, and has its arguments.

    loader = ds.shuffle().shard().batch(64).loader(output="torch")
    for epoch in range(10):
        for batch in loader:
            ...
    """

    def __init__(
        self,
        recipe: Recipe,
        workers: int | None = None,
        seed: int | None = None,
        output: str = "numpy",
        device: Any = None,
        processes: bool = False,
        on_error: str = "raise",
        max_errors: int = 100,
        engine: str = "local",
        dtype: Any = None,
        channels_last: bool = False,
        decode_on: str = "host",
        site: str = "",
    ) -> None:
        delivered_as = (dtype, channels_last, decode_on)
        self._arguments = (workers, seed, output, device, processes, on_error, max_errors, engine, *delivered_as)
        check_choice("on_error", on_error, ("raise", "replace"))
        chosen = Workers.of(workers, processes, engine)
        self._max_errors = check_count("max_errors", max_errors, least=0)
        recipe = run_on(recipe, chosen)
        self._pipeline, self._site = Pipeline(recipe), site or call_site()
        self._is_for_trainer = is_for_trainer()
        self._delivery = delivery_for(output, device, *delivered_as)
        self._gives_tensors = output == "torch"
        self._data_shard = data_shard(device)
        self._producer = Producer(self._pipeline, chosen, self._delivery, on_error == "replace", decode_on)
        self._stats = Stats(0)
        self._iterators: weakref.WeakSet[Generator[WorkResult, None, None]] = weakref.WeakSet()
        self._close_count = 0
        weakref.finalize(self, memory.release_spare)
        #: The seed or state that was given or loaded. Its cursor is where this loader began, and never advances.
        self._given = None if seed is None else State(check_count("seed", seed, least=0), True, Cursor())
        # By rank and world size, which may change until a process group has been set up.
        self._default_seeds: dict[tuple[int, int], int] = {}
        self._schedules: dict[tuple[int, int], Schedule] = {}
        self._agreements: dict[tuple[int, int], Agreement] = {}
        self._epochs = Epochs(Cursor())

    @property
    def workers(self) -> int:
        """The number of workers: as given, or this rank's share of the host's CPUs."""
        return self._producer.worker_count

    @property
    def seed(self) -> int:
        """As given or loaded, or else the one that this loader has derived for itself."""
        return self._state.seed

    def __len__(self) -> int:
        """The steps in a whole epoch, which all ranks share if the dataset is batched."""
        return steps_of(self._schedule, self._epochs.current.start.epoch)

    def __iter__(self) -> Iterator[Batch]:
        check_trainer_evaluation(sys._getframe(1), lambda: self.last_batch_padded_size > 0)
        self._check_shard()
        while True:
            schedule, epochs, site = self._schedule, self._epochs, call_site()
            start = epochs.next_start(self._keeps_count, site)
            iteration = epochs.begin(start, schedule.next_epoch(start), site)
            if (place := (schedule.rank, schedule.world)) not in self._agreements:
                self._agreements[place] = Agreement(self._pipeline, schedule, self._site)
            agreement = self._agreements[place]
            try:
                with (
                    agreement.watching(iteration, schedule, self._given is not None),
                    shown_to_accelerate(iteration, self._gives_tensors),
                ):
                    yield from self._deliver(iteration, schedule, epochs, agreement)
                    agreement.check(iteration)
                epochs.mark_as_loop(iteration)
                iteration.finish()
            finally:
                epochs.end(iteration)
            if iteration.delivered or not start.position:
                return  # otherwise the saved epoch had too little left for a step, so the next one follows

    def __getitem__(self, index: object) -> NoReturn:
        raise UsageError(f"a loader has no loader[i]. {rules.NO_DATALOADER}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled copy, such as a launcher sends to the processes it spawns, goes on from the next batch."""
        return Loader, (self._pipeline.recipe, *self._arguments), replace(self._state, cursor=self._upcoming)

    def __setstate__(self, given: State) -> None:
        self._given, self._epochs = given, Epochs(given.cursor)
        self._schedules.clear()

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next. If that is the epoch of a state just loaded, its position is kept."""
        shard, start = self._pipeline.recipe.order.shard, self._epochs.after_loops
        if check_count("epoch", epoch, least=0) != start.epoch:
            start = self._schedule.start_of(int(epoch)) if shard and shard.size else Cursor(int(epoch))
        self._go_to(start)

    def seek(self, step: int) -> None:
        """Make the next iteration start at `step` of this epoch, counted from 0. No record is read to get there.

        "This epoch" is the one that `state_dict()` names. Only a stream is read up to the step, without its maps.

            epoch, step = divmod(global_step, len(loader))
            loader.set_epoch(epoch)
            loader.seek(step)
        """
        self._go_to(self._schedule.cursor_at(self._epochs.current.cursor, check_count("step", step, least=0)))

    def peek(self) -> Batch:
        """The batch that comes next, without moving on."""
        self._check_shard()
        if (item := self._schedule.next_item(self._upcoming)) is None:
            raise UsageError("the dataset is empty, so there is no batch to peek at")
        result = self._producer.maker(self._schedule, self._upcoming).make(item)
        if not result.steps and result.error:
            raise result.error
        return self._delivery.receive(result.steps[0])

    def state_dict(self) -> dict[str, Any]:
        """A small JSON-able dict of what has been delivered. Batches made ahead do not count.

        Any one rank's state serves all ranks: `torch.save({"model": ..., "loader": loader.state_dict()}, path)`.
        """
        schedule = self._schedule if isinstance(self._pipeline.source, Mix) else None
        cursor = self._epochs.current.previous_cursor if self._is_read_ahead else self._epochs.current.cursor
        return checkpoint.save(self._pipeline, replace(self._state, cursor=cursor), schedule)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Make the next iteration go on from `saved`, which `state_dict` returned, with its seed.

        The world size, batch size, workers and a mix's weights may all differ. Other data raises `UsageError`.
        """
        self.__setstate__(checkpoint.load(self._pipeline, saved, self._place))

    def stats(self, show: bool = True) -> Stats:
        """Print, and return, the time in each stage, how long the consumer waited, and the bottleneck."""
        self._stats.workers = self.workers
        if show:
            print(self._stats)
        return copy.deepcopy(self._stats)

    @property
    def last_batch_padded_size(self) -> int:
        """How many rows of this rank's last batch are filler, in the latest epoch."""
        return self._schedule.filler_rows(self._epochs.current.start)

    def close(self) -> None:
        """Stop all threads and processes. A later epoch starts new ones."""
        self._close_count += 1
        for iterator in list(self._iterators):
            with suppress(ValueError):  # another thread is inside it, and will find the loader closed
                iterator.close()
        self._producer.close()
        memory.release_spare()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _go_to(self, cursor: Cursor) -> None:
        if (given := self._given) and given.mix_offsets and cursor.is_before(given.cursor):
            raise UsageError(
                "this mix's weights or length have changed, so it cannot go back before the state that was loaded: "
                f"go on in epoch {given.cursor.epoch}, or load an earlier state"
            )
        self._epochs = Epochs(cursor)

    def _iterate_from(self, step: int) -> Iterator[Batch]:
        if not step:
            return iter(self)
        epoch = self._epochs.current.cursor.epoch
        self.seek(step)
        return iter(self if self._upcoming.epoch == epoch else ())

    def _next_start(self) -> tuple[Schedule, Cursor]:
        return self._schedule, self._upcoming

    def _is_iterating(self, epoch: int) -> bool:
        return bool(self._epochs.live) and self._epochs.live[-1].start.epoch == epoch

    @property
    def _place(self) -> tuple[int, int]:
        """The rank and world size, found anew each time."""
        shard = self._pipeline.recipe.order.shard
        return self._data_shard if self._data_shard and shard and shard.rank is None else rank_of(shard)

    def _check_shard(self) -> None:
        rules.check_sharded(self._pipeline.recipe)
        if self._data_shard:
            rules.check_global_batches(self._pipeline.recipe, self._schedule, self._upcoming, self._data_shard)

    @property
    def _state(self) -> State:
        if self._given is not None:
            return self._given
        if not self._pipeline.recipe.traits & (REORDERS | Trait.RANDOM):
            return State(0, False, Cursor())
        if (place := self._place) not in self._default_seeds:
            self._default_seeds[place] = default_seed(
                self._pipeline.quick_fingerprint, self._site, *place, is_counted=not self._is_for_trainer
            )
        return State(self._default_seeds[place], False, Cursor())

    @property
    def _schedule(self) -> Schedule:
        if (place := self._place) not in self._schedules:
            self._schedules[place] = checkpoint.schedule_of(self._pipeline, self._state, place)
        return self._schedules[place]

    @property
    def _upcoming(self) -> Cursor:
        return self._epochs.current.cursor if self._epochs.live else self._epochs.next_start(self._keeps_count)

    @property
    def _keeps_count(self) -> bool:
        """Whether anything depends on the epochs' numbers: other ranks, or a function that takes the epoch."""
        return self._place[1] > 1 or Trait.TAKES_EPOCH in self._pipeline.recipe.traits

    def _deliver(
        self, iteration: Iteration, schedule: Schedule, epochs: Epochs, agreement: Agreement
    ) -> Iterator[Batch]:
        stats, receive = self._stats, self._delivery.receive if self._delivery.converts else None
        close_count, next_check = self._close_count, 1
        stats.serial_stages = self._producer.serial_stages
        asked = time.perf_counter()
        self._iterators.add(made := self._producer.results(iteration, schedule))
        try:
            for result in made:
                stats.stages.update(result.seconds)
                rows, steps = result.item.cuts.tolist(), result.steps[::-1]
                result.steps = []  # so that a batch is freed as soon as the consumer drops it
                for number in range(len(steps)):
                    if result.replaced:
                        self._count_errors(iteration, result.replaced.get(number, []))
                    if receive:
                        steps[-1] = receive(steps[-1])
                    iteration.item = result.item
                    iteration.steps = number + 1
                    iteration.delivered += 1
                    stats.steps += 1
                    stats.samples += rows[number + 1] - rows[number]
                    given = time.perf_counter()
                    stats.waited += given - asked
                    yield steps.pop()
                    asked = time.perf_counter()
                    stats.busy += asked - given
                    if self._close_count != close_count:
                        raise UsageError("the loader was closed during this epoch: iterate again for a new one")
                    if iteration.delivered == next_check:
                        agreement.check(iteration)
                        next_check *= 2
                    epochs.mark_as_loop(iteration)
                if result.error:
                    raise result.error
        except (KeyboardInterrupt, WorkerError):
            self._producer.close()
            raise
        finally:
            made.close()

    def _count_errors(self, iteration: Iteration, errors: list[Exception]) -> None:
        for error in errors:
            if iteration.errors == self._max_errors:
                latest = ": ".join([*getattr(error, "__notes__", ()), str(error)])
                raise DataError(
                    f"more than max_errors={self._max_errors} records are bad in this epoch. {latest}"
                ) from error
            iteration.errors += 1
            self._stats.errors += 1


def steps_of(schedule: Schedule, epoch: int) -> int:
    steps = schedule.steps(epoch)
    if steps is None:
        raise UnknownLengthError(
            "this dataset has no length, being a stream or repeated for ever: "
            "give from_generator its length=, or fix the epoch's length with shard(size=...)"
        )
    return steps
