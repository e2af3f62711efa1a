"""Keeps Lightning's count of an epoch's steps in line with the loader's.

Lightning takes a loader's length once, and its checkpoints hold the steps taken in the epoch. It ends an epoch,
validates and steps its schedulers when the two meet. They are wrong if epochs differ in length, or after a resume on
another world size or batch size, and it has no hook for a loader to say so. So they are corrected as each epoch starts.
"""

import math
import sys
import traceback
from typing import Any

from feedline.order.cursor import Cursor
from feedline.order.schedule import Schedule

_FIT_LOOP_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


def fit_loop_over(loader: object) -> Any:
    """The loop of `Trainer.fit`, if it is starting an epoch with `loader` as its only loader. Otherwise None."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "on_advance_start" and frame.f_globals.get("__name__") in _FIT_LOOP_MODULES:
            loop = frame.f_locals["self"]
            loaders: list[object] = getattr(getattr(loop, "_combined_loader", None), "flattened", [])
            return loop if len(loaders) == 1 and loaders[0] is loader else None
    return None


def align(loop: Any, schedule: Schedule, cursor: Cursor) -> None:
    """Make `loop` end the epoch that goes on from `cursor` when the loader does."""
    if loop.max_batches == math.inf or not (steps := schedule.steps(cursor.epoch)):
        return
    limit = loop.trainer.limit_train_batches
    length = min(steps, limit) if isinstance(limit, int) else max(int(steps * limit), 1)
    _set_length(loop, length)
    if not loop.epoch_loop.restarting:
        return
    progress = loop.epoch_loop.batch_progress
    if progress.is_last_batch:
        _set_steps_taken(progress.current, length)
    elif length == steps and (cursor.position or cursor.pass_number):
        left = schedule.steps_left(cursor)
        # Lightning always takes a step here. If too little is left for one, the loader gives the next epoch's first.
        if left is not None:
            _set_steps_taken(progress.current, steps - max(left, 1))


def _set_length(loop: Any, length: int) -> None:
    trainer = loop.trainer
    loop._combined_loader.limits = [length]
    loop.max_batches = loop._data_fetcher.length = length
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(int(length * trainer.val_check_interval), 1)


def _set_steps_taken(counters: Any, steps: int) -> None:
    """The counters keep their differences, which tell Lightning where in a step the checkpoint was saved."""
    shift = steps - counters.ready
    for name in ("ready", "started", "processed", "completed"):
        setattr(counters, name, getattr(counters, name) + shift)
