"""The base of worker pools outside this process. The loader's threads send them pieces to load."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TypeAlias

import cloudpickle

from feedline.core.columns import Columns
from feedline.core.errors import RowError, WorkerError
from feedline.engine.workers import snapshot
from feedline.plan.chunk import Chunk
from feedline.plan.optimize import Plan
from feedline.plan.stages.columns import Stage

#: Requests in flight for each worker, so that its next piece is waiting while the last one's result travels back.
CHANNELS = 2
LIVENESS_SECONDS = 0.2
#: Python salts `hash` anew in each process, so workers would otherwise give one text several ids.
ONE_HASH = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}

#: The columns and the seconds in each stage; or else the row to blame, the error and its traceback.
Reply: TypeAlias = tuple[tuple[Columns, dict[str, float]], tuple[int | None, Exception, str] | None]


class RemoteTraceback(Exception):
    """The traceback that an error had in a worker."""


class WorkerPool(ABC):
    """A `Runner` on other processes. With `reads_here`, this process reads the source and sends them its rows."""

    def __init__(self, plan: Plan, reads_here: bool) -> None:
        self._plan, self._reads_here = plan, reads_here
        self._owner, self._is_open = os.getpid(), True

    @property
    def is_usable(self) -> bool:
        return self._is_open and self._owner == os.getpid()

    def close(self) -> None:
        self._is_open = False

    @abstractmethod
    def refresh(self) -> None:
        """Give the workers the plan as it is now, since the user may have changed what their functions read."""

    def run_samples(self, chunk: Chunk) -> Chunk:
        if self._reads_here:
            chunk = self._plan.read(chunk)
            if not any(map(self._is_worth_sending, self._plan.stages)):
                return self._plan.run_samples(chunk)
        return self._call(Plan.run_samples.__name__, chunk)

    def run_batch(self, chunk: Chunk) -> Chunk:
        if not any(map(self._is_worth_sending, self._plan.batch_stages)):
            return self._plan.run_batch(chunk)
        return self._call(Plan.run_batch.__name__, chunk)

    @abstractmethod
    def _is_worth_sending(self, stage: Stage) -> bool: ...

    @abstractmethod
    def _ask(self, request: bytes) -> Reply:
        """What a worker's `Server` answers. Raises WorkerError if none does."""

    def _pickled_plan(self, option: str) -> bytes:
        try:
            pickled = snapshot.dumps(replace(self._plan, source=None) if self._reads_here else self._plan)
        except Exception as error:
            raise WorkerError(
                f"{option} must send the pipeline to its workers, but {error}. "
                "Create that object inside the function, or use threads"
            ) from error
        return pickled

    def _call(self, method: str, chunk: Chunk) -> Chunk:
        picks = chunk.picks if chunk.columns is None else replace(chunk.picks, samples=None)
        result, failure = self._ask(cloudpickle.dumps((method, replace(chunk, place=None, picks=picks))))
        if failure is None:
            chunk.columns, chunk.seconds = result
            return chunk
        row, error, trace = failure
        error.__cause__ = RemoteTraceback(f"\n{trace}")
        raise error if row is None else RowError(row, error)
