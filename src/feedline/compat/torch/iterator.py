"""One epoch of a DataLoader on Feedline's engine.

The sampler, `target_transform` and `collate_fn` run on the caller's thread, since they may draw from the global random
generators, which all threads share. The sampler is asked at the very moments at which torch would ask it.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from queue import Empty, SimpleQueue
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, _DatasetKind, default_collate
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter

from feedline.compat.torch.datasets import NativeDataset
from feedline.core import memory
from feedline.core.columns import Columns
from feedline.core.random import derive, key_of
from feedline.core.source import Picks
from feedline.engine.autotune import Autotuner
from feedline.engine.batch_maker import BatchMaker
from feedline.engine.launcher import launched_as
from feedline.engine.workers.threads import work_results
from feedline.order.work import WorkItem, WorkItems
from feedline.vision.annotations import IMAGE
from feedline.vision.translate.seeding import python_and_numpy_seeded
from feedline.vision.translate.table import Container


@dataclass(frozen=True)
class _Step:
    #: What the sampler gave.
    index: Any
    #: Decides its random values.
    key: int
    #: The number of each row's part and its index there, or None if the dataset must load it itself.
    places: list[tuple[int, int]] | None


class _SampledItems(WorkItems):
    """Hands the engine the steps that the sampler has given so far."""

    def __init__(self, starts: list[int], steps_left: float) -> None:
        self._starts, self._steps_left, self._has_ended = starts, steps_left, False
        self._queue: SimpleQueue[_Step | None] = SimpleQueue()
        self.put = self._queue.put

    def take(self, steps: int) -> WorkItem | None:
        taken: list[_Step] = []
        with suppress(Empty):
            while len(taken) < steps and not self._has_ended:
                if (step := self._queue.get(block=not taken)) is None:
                    self._has_ended = True
                else:
                    taken.append(step)
        if not taken:
            return None
        rows = [step.places or [] for step in taken]
        indices = np.array([self._starts[part] + index for part, index in chain.from_iterable(rows)])
        # By position too, so that a record that comes twice is augmented anew.
        keys = np.concatenate([derive(step.key, np.arange(len(own))) for step, own in zip(taken, rows, strict=True)])
        picks = replace(Picks.of(indices), own_keys=derive(keys, indices))
        item = WorkItem(picks, np.array([0, *accumulate(map(len, rows))]), None, max(self._steps_left, len(taken)))
        self._steps_left -= len(taken)
        return item


class NativeIterator(_BaseDataLoaderIter):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._epochs, self._tuner = 0, Autotuner(self._num_workers)
        self._fetcher = _DatasetKind.create_fetcher(  # type: ignore[no-untyped-call]
            self._dataset_kind, self._dataset, self._auto_collation, self._collate_fn, self._drop_last
        )
        self._stop: Any = None

    def start(self, loader: DataLoader[Any], dataset: NativeDataset) -> Self:
        """Begin an epoch. With `persistent_workers` there are several, as on torch's iterator."""
        if self._stop:
            self._stop()
        if self._num_workers:
            self._reset(loader)
        self._native, self._epochs, self._steps_asked = dataset, self._epochs + 1, 0
        rank = _rank_of(self._index_sampler)
        # Where torch's draws may differ by process in spite of one seed, ours do too.
        may_differ = loader.worker_init_fn is not None if self._num_workers else dataset.draws_outside_torch
        self._rank = rank if rank is not None else launched_as()[0] if may_differ else 0
        self._pending: deque[_Step] = deque()
        steps = float("inf")
        with suppress(TypeError, NotImplementedError):
            steps = len(self) if self._num_workers else steps
        self._items = _SampledItems(dataset.starts, steps)
        self._is_stacked = self._auto_collation and self._collate_fn is default_collate
        pins = self._is_stacked and self._pin_memory and torch.cuda.is_available()
        send = partial(_stacked, torch.cuda.current_device() if pins else None) if self._is_stacked else None
        maker = BatchMaker(dataset.pipeline(), form="internal", send=send)
        self._made = _images_of(self._items, maker, self._num_workers, self._tuner)
        self._stop = weakref.finalize(self, _stop, self._items, self._made)
        for _ in range(self._num_workers * (loader.prefetch_factor or 0)):
            self._ask_sampler()
        return self

    def _next_data(self) -> Any:
        if self._pending or not self._num_workers:
            self._ask_sampler()
        if not self._pending:
            self._stop()
            raise StopIteration
        step = self._pending.popleft()
        images = None if step.places is None else next(self._made, None)
        if images is None:  # so the dataset itself raises its own error, or makes do as it would
            with self._as_in_a_worker(step):
                batch = self._fetcher.fetch(step.index)
        else:
            batch = self._collated(step, images)
        if self._pin_memory:
            batch = pin_memory(batch, self._pin_memory_device)  # type: ignore[no-untyped-call]
        return batch

    def _ask_sampler(self) -> None:
        try:
            index: Any = next(self._sampler_iter)
        except StopIteration:
            return
        places = None
        with suppress(LookupError, TypeError, ValueError):
            # A copy, since a sampler may go on to reuse its list.
            index = list(index) if self._auto_collation else index
            if self._num_workers or not self._native.has_changed():  # torch's workers have copies, which see no change
                places = list(map(self._native.locate, index if self._auto_collation else [index])) or None
        self._pending.append(step := _Step(index, self._next_key(), places))
        if places is not None:
            self._items.put(step)

    def _next_key(self) -> int:
        """As in torch, the draws follow the base seed with workers, and the global generator without."""
        self._steps_asked += 1
        if self._num_workers:
            return key_of(int(self._base_seed), self._rank, self._epochs, self._steps_asked)
        if not self._native.is_random:
            return 0
        return key_of(int(torch.empty((), dtype=torch.int64, device="cpu").random_()), self._rank)

    def _collated(self, step: _Step, images: Any) -> Any:
        parts, places = self._native.parts, step.places or []
        is_plain = self._is_stacked and all(part.target_transform is None for part in parts)
        with nullcontext() if is_plain else self._as_in_a_worker(step):
            targets: Any = tuple(parts[part].target(index) for part, index in places)
            if isinstance(images, torch.Tensor):
                return [images, default_collate(targets)]
            samples: list[Any] = list(zip(map(self._as_transformed, images), targets, strict=True))
            return self._collate_fn(samples if self._auto_collation else samples[0])

    def _as_transformed(self, pixels: Any) -> Any:
        if self._native.container is Container.CHW_ARRAY:
            return pixels
        if self._native.container is Container.TV_IMAGE:
            from torchvision import tv_tensors

            return tv_tensors.Image(torch.from_numpy(pixels))
        return torch.from_numpy(pixels)

    def _as_in_a_worker(self, step: _Step) -> AbstractContextManager[None]:
        return _seeded(step.key) if self._num_workers else nullcontext()


def _rank_of(sampler: Any) -> int | None:
    """The share of the data that a sampler says it serves. Unlike the process's rank, it is equal for its replicas.

    Ranks often have one seed, and leave it to a `worker_init_fn` to make their draws differ. Repeated augmentation
    needs that, since it puts the copies of a record at the same position on neighbouring ranks.
    """
    if sampler is None:
        return None
    for name in ("rank", "process_index"):  # the second is Accelerate's
        if isinstance(rank := getattr(sampler, name, None), int):
            return max(rank, 0)
    inner = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return None if inner is sampler else _rank_of(inner)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Give the user's code random values of its own, and leave the training loop's as they were."""
    with torch.random.fork_rng(devices=[]), python_and_numpy_seeded(seed):
        torch.default_generator.manual_seed(seed)
        yield


def _stacked(pinned_for: int | None, batch: Columns) -> dict[str, Any]:
    """What `default_collate` makes of the images, if they have one size. It runs on the worker that loaded them."""
    images: Any = batch[IMAGE]
    if not isinstance(images, np.ndarray):
        if len({image.shape for image in images}) > 1:
            return batch
        images = memory.concatenate([image[None] for image in images])
    tensor = torch.from_numpy(images)
    if pinned_for is not None:
        with torch.cuda.device(pinned_for):
            tensor = tensor.pin_memory()
    return {IMAGE: tensor}


def _images_of(items: WorkItems, maker: BatchMaker, workers: int, tuner: Autotuner) -> Generator[Any, None, None]:
    """Each step's images, or None for a step that has failed."""
    for result in work_results(items, maker, workers, tuner):
        if not isinstance(result.error, Exception | None):
            raise result.error
        failed, steps, result.steps = len(result.item) - len(result.steps), result.steps[::-1], []
        while steps:
            yield steps.pop()[IMAGE]
        yield from [None] * failed


def _stop(items: _SampledItems, made: Generator[Any, None, None]) -> None:
    items.put(None)  # the engine's thread may be waiting for a step
    with suppress(ValueError):  # another thread is inside it
        made.close()
