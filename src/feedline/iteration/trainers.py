"""The parts of torch's DataLoader interface that training frameworks expect of a loader.

To resume mid-epoch, Accelerate's `skip_first_batches` (which Hugging Face's Trainer calls) builds a torch DataLoader
from the loader's `dataset`, `batch_sampler` and `collate_fn`, and discards the sampler's first items. Ours are step
numbers, which cost nothing to discard. The first one that reaches the `dataset` makes the loader seek.
"""

from __future__ import annotations

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from types import FrameType, SimpleNamespace
from typing import Any

from feedline.core.errors import UsageError
from feedline.deliver import Batch
from feedline.engine.launcher import launched_as
from feedline.iteration import lightning_steps
from feedline.iteration.epochs import Iteration
from feedline.order.cursor import Cursor
from feedline.order.schedule import Schedule


def check_trainer_evaluation(consumer: FrameType, has_filler: Callable[[], bool]) -> None:
    """Hugging Face's Trainer joins the ranks' whole batches end to end, and drops only Accelerate's own filler."""
    module = consumer.f_globals.get("__name__", "")
    is_evaluating = consumer.f_code.co_name == "evaluation_loop" and module.startswith("transformers.")
    if is_evaluating and (launched_as()[1] > 1 or has_filler()):
        raise UsageError(
            "the Trainer would count this loader's filler as examples, or mix up the order of the ranks' predictions. "
            "Keep its own get_eval_dataloader and get_test_dataloader, and give it the dataset before shuffle, shard "
            "and batch: Trainer(eval_dataset=ds, data_collator=...), or trainer.predict(ds)"
        )


class _EpochForAccelerate:
    """What Accelerate's `GradientState` asks of the loader that is being iterated."""

    remainder = 0  # so that `gather_for_metrics` drops no rows

    def __init__(self, iteration: Iteration) -> None:
        self._iteration = iteration

    @property
    def end_of_dataloader(self) -> bool:
        return self._iteration.cursor.epoch > self._iteration.start.epoch


@contextmanager
def shown_to_accelerate(iteration: Iteration, gives_tensors: bool) -> Iterator[None]:
    """Let `accelerator.accumulate` see the epoch's last step, as it does for the loaders that it has prepared."""
    kind = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    is_in_use = getattr(kind, "_shared_state", None) and threading.current_thread() is threading.main_thread()
    state = kind() if kind and is_in_use and gives_tensors else None
    # A prepared loader that is running may be reading from this one, and has its own end and filler.
    if state is None or not isinstance(state.active_dataloader, _EpochForAccelerate | None):
        yield
        return
    state._add_dataloader(epoch := _EpochForAccelerate(iteration))
    try:
        yield
    finally:
        if state.initialized:
            state._remove_dataloader(epoch)


class DataLoaderInterface(ABC):
    """A base of `Loader`. Only frameworks need these attributes."""

    prefetch_factor = None  # a DataLoader without workers accepts no other value
    #: The consumer holds one batch that it has not trained on, so a saved state must not count it.
    _is_read_ahead = False

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def set_epoch(self, epoch: int) -> None: ...

    @abstractmethod
    def seek(self, step: int) -> None: ...

    @abstractmethod
    def _iterate_from(self, step: int) -> Iterator[Batch]:
        """The rest of this epoch, from `step` on."""

    @abstractmethod
    def _next_start(self) -> tuple[Schedule, Cursor]:
        """Its schedule, and where in it the next batch comes from."""

    @abstractmethod
    def _is_iterating(self, epoch: int) -> bool: ...

    @property
    def sampler(self) -> SimpleNamespace:
        """For `loader.sampler.set_epoch`, which is all that Lightning calls when it resumes from an epoch's end."""

        def set_epoch(epoch: int) -> None:
            loop = lightning_steps.fit_loop_over(self)
            if len(lightning_steps.loaders_of(loop)) > 1:
                self._set_epoch_among_others(loop, epoch)
            elif not self._is_iterating(epoch):
                self.set_epoch(epoch)
                if loop:
                    lightning_steps.align(loop, epoch, {0: self._next_start()})
            elif "lightning" in sys._getframe(1).f_globals["__name__"].partition(".")[0]:
                # It has taken a batch before naming the epoch, so the loader has no length, and it stays one ahead.
                self._is_read_ahead = True

        return SimpleNamespace(set_epoch=set_epoch)

    def _set_epoch_among_others(self, loop: Any, epoch: int) -> None:
        """A shorter loader runs out or starts again within Lightning's epoch, so its own may be a later one."""
        goes_on = lightning_steps.resumes_mid_epoch(loop)
        is_in_later_round = goes_on and self._next_start()[1].epoch > epoch
        if is_ahead := lightning_steps.holds_a_batch(loop):
            self._is_read_ahead = True
        if not (is_in_later_round or (is_ahead and self._is_iterating(epoch))):
            self.set_epoch(epoch)
            if epoch and not goes_on:
                self.seek(0)  # a position loaded in this epoch belongs to a further round of the one before
        loaders = enumerate(lightning_steps.loaders_of(loop))
        ours = {number: loader for number, loader in loaders if isinstance(loader, DataLoaderInterface)}
        if ours[max(ours)] is self:  # by now all of them have been given the epoch
            lightning_steps.align(loop, epoch, {number: loader._next_start() for number, loader in ours.items()})

    @property
    def batch_sampler(self) -> _StepSampler:
        return _StepSampler(self)

    @property
    def dataset(self) -> _BatchesByStep:
        return _BatchesByStep()

    @property
    def generator(self) -> Any:
        """Without one, the DataLoader would draw from torch's global generator, and so change the model's dropout."""
        return sys.modules["torch"].Generator() if "torch" in sys.modules else None

    @staticmethod
    def collate_fn(batch: Batch) -> Batch:
        return batch


class _StepSampler:
    """Yields each step's number, with the reader that all the steps of one iteration share."""

    def __init__(self, loader: DataLoaderInterface) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[_Reader, int]]:
        reader = _Reader(self._loader)
        return ((reader, step) for step in count())  # the reader's StopIteration ends the epoch

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


class _Reader:
    def __init__(self, loader: DataLoaderInterface) -> None:
        self._loader = loader
        self._batches: Iterator[Batch] | None = None

    def read(self, step: int) -> Batch:
        if self._batches is None:
            self._batches = self._loader._iterate_from(step)
        return next(self._batches)


class _BatchesByStep:
    """It has no length, which the Trainer would take for the number of records."""

    def __getitems__(self, request: tuple[_Reader, int]) -> Batch:
        reader, step = request
        return reader.read(step)
