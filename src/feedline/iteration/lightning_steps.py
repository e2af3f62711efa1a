"""Keeps Lightning's count of an epoch's steps in line with its loaders'.

Lightning takes a loader's length once, and its checkpoints hold the steps taken in the epoch. It ends an epoch,
validates and steps its schedulers when the two meet. They are wrong if epochs differ in length, or after a resume on
another world size or batch size, and it has no hook for a loader to say so. So they are corrected as each epoch starts.
"""

import math
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from feedline.core.errors import UsageError
from feedline.order.cursor import Cursor
from feedline.order.schedule import Schedule

_FIT_LOOP_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_WHOLE_EPOCHS = "resume from the end of an epoch, as saved by ModelCheckpoint(save_on_train_epoch_end=True)"


def fit_loop_over(loader: object) -> Any:
    """The loop of `Trainer.fit`, if it is starting an epoch with `loader` among its loaders. Otherwise None."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "on_advance_start" and frame.f_globals.get("__name__") in _FIT_LOOP_MODULES:
            loop = frame.f_locals["self"]
            return loop if any(each is loader for each in loaders_of(loop)) else None
    return None


def loaders_of(loop: Any) -> list[Any]:
    return list(getattr(getattr(loop, "_combined_loader", None), "flattened", []))


def resumes_mid_epoch(loop: Any) -> bool:
    return bool(loop.epoch_loop.restarting and not loop.epoch_loop.batch_progress.is_last_batch)


def holds_a_batch(loop: Any) -> bool:
    """Where an epoch has no length, Lightning fetches one batch ahead."""
    return bool(getattr(loop._data_fetcher, "batches", None))


def align(loop: Any, epoch: int, places: Mapping[int, tuple[Schedule, Cursor]]) -> None:
    """Make `loop` end `epoch` when its loaders do. `places` has where ours go on from, by their numbers among all."""
    combined, limit = loop._combined_loader, loop.trainer.limit_train_batches
    steps = {number: schedule.steps(epoch) for number, (schedule, _) in places.items()}
    limits = list(combined.limits)
    for number, count in steps.items():
        if count:
            limits[number] = min(count, limit) if isinstance(limit, int) else max(int(count * limit), 1)
    length = _of_all(loop, limits)
    if loop.max_batches != math.inf:
        _set_length(loop, limits, length)
    if not loop.epoch_loop.restarting:
        return
    progress = loop.epoch_loop.batch_progress
    if not progress.is_last_batch:
        _resume(loop, epoch, places, limits, length)
    elif length != math.inf:
        _set_steps_taken(progress.current, length)


def _resume(
    loop: Any, epoch: int, places: Mapping[int, tuple[Schedule, Cursor]], limits: list[Any], length: Any
) -> None:
    counters = loop.epoch_loop.batch_progress.current
    # What is left by Lightning's count, and by each loader's own where it has one.
    counted = [limit - counters.ready for limit in limits]
    left, ended = list(counted), []
    for number, (schedule, cursor) in places.items():
        steps_left = schedule.steps_left(cursor) if cursor.position or cursor.pass_number else None
        if cursor.epoch > epoch or steps_left == 0:
            ended.append(number)
            left[number] = 0
        elif steps_left is not None and limits[number] == schedule.steps(epoch):
            left[number] = steps_left
    if len(places) < len(limits) and any(own > 0 and own != count for own, count in zip(left, counted, strict=True)):
        raise UsageError(
            "the world size or a batch size has changed, and a training loader that is not Feedline's cannot say how "
            f"much of this epoch is left: restore the sizes, or {_WHOLE_EPOCHS}"
        )
    if len(ended) < len(limits):
        for number in ended:
            _mark_as_ended(loop, number)
    if length != math.inf and left != counted:
        # Lightning always takes a step here. If too little is left for one, the loader gives the next epoch's first.
        _set_steps_taken(counters, length - max(_of_all(loop, left), 1))


def _of_all(loop: Any, steps: list[Any]) -> Any:
    """The steps of the loaders together, given each one's."""
    return min(steps) if loop._combined_loader._mode == "min_size" else max(steps)


def _mark_as_ended(loop: Any, number: int) -> None:
    """A checkpoint does not say which of the shorter loaders have run out in this epoch."""
    combined = loop._combined_loader
    if combined._mode == "max_size_cycle":
        combined._iterator._consumed[number] = True
    elif combined._mode == "max_size":
        if holds_a_batch(loop):
            raise UsageError(
                "a training loader had run out at this checkpoint, and Lightning has started it again because "
                f"another has no length: give from_generator its length=, or {_WHOLE_EPOCHS}"
            )
        combined._iterator.iterators[number] = iter(())


def _set_length(loop: Any, limits: list[Any], length: int) -> None:
    trainer = loop.trainer
    loop._combined_loader.limits = limits
    loop.max_batches = loop._data_fetcher.length = length
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(int(length * trainer.val_check_interval), 1)


def _set_steps_taken(counters: Any, steps: int) -> None:
    """The counters keep their differences, which tell Lightning where in a step the checkpoint was saved."""
    shift = steps - counters.ready
    for name in ("ready", "started", "processed", "completed"):
        setattr(counters, name, getattr(counters, name) + shift)
