"""A Ray cluster as the loader's workers.

Each piece is a task. Tasks hold no CPU between pieces, so loaders can share a cluster, and a piece is a pure function
of its picks, so Ray may run it again when a worker or a node dies.
"""

from __future__ import annotations

import atexit
import copy
import pickle
import threading
from concurrent import futures
from functools import lru_cache
from typing import Any

import numpy as np

from feedline.core.arrays import Arrays
from feedline.core.errors import UsageError, WorkerError
from feedline.core.source import Stream
from feedline.engine.launcher import launched_as
from feedline.engine.workers.base import LIVENESS_SECONDS, ONE_HASH, Reply, WorkerPool
from feedline.engine.workers.ray_cluster import connected_ray
from feedline.engine.workers.server import Server, failure_reply
from feedline.plan.chunk import Chunk
from feedline.plan.optimize import Plan
from feedline.plan.stages.columns import Stage
from feedline.plan.stages.ops import OpStage

RETRIES = 3
TASK_OPTIONS = {"num_cpus": 1, "max_retries": RETRIES, "runtime_env": {"env_vars": ONE_HASH}}
#: A worker keeps this many plans unpacked: training's and validation's, from a couple of ranks.
PLANS_KEPT = 4

_CUT_OFF = "the loader was closed, or Ray was shut down, during this epoch"
_exiting = threading.Event()


def cluster_workers() -> int:
    """The cluster's CPUs, shared among the ranks."""
    if not (cpus := int(connected_ray().cluster_resources().get("CPU", 0))):
        raise UsageError("the Ray cluster has no CPUs: add some, or pass workers= if it will scale up by itself")
    return max(cpus // launched_as()[1], 1)


class RayPool(WorkerPool):
    def __init__(self, plan: Plan, count: int) -> None:
        """`count` is how many pieces the loader's threads ask for at once, which needs nothing of the pool."""
        super().__init__(plan, reads_here=isinstance(plan.source, Arrays | Stream))  # these exist only here
        self._ray = ray = connected_ray()
        self._connection = ray.get_runtime_context().get_worker_id()
        self.refresh()
        self._task = ray.remote(**TASK_OPTIONS)(load_piece)
        atexit.unregister(_exiting.set)
        atexit.register(_exiting.set)  # the latest handler runs first, so this comes before Ray's own

    def refresh(self) -> None:
        self._stored_plan = self._ray.put(self._pickled_plan('engine="ray"'))

    @property
    def is_usable(self) -> bool:
        return super().is_usable and self._is_connected

    @property
    def _is_connected(self) -> bool:
        """After `ray.shutdown`, one more call to Ray would silently start another."""
        if _exiting.is_set() or not self._ray.is_initialized():
            return False
        return bool(self._ray.get_runtime_context().get_worker_id() == self._connection)

    def _is_worth_sending(self, stage: Stage) -> bool:
        return stage.runs_python or isinstance(stage, OpStage)

    def _ask(self, request: bytes) -> Reply:
        if not self.is_usable:
            raise WorkerError(_CUT_OFF)
        task = self._task.remote([self._stored_plan], request)  # in a list, the plan is not fetched for each piece
        result = task.future()
        while not futures.wait([result], LIVENESS_SECONDS).done:
            if not self.is_usable:
                if self._is_connected:
                    self._ray.cancel(task, force=True)
                raise WorkerError(_CUT_OFF)
        try:
            answer = result.result()
        except self._ray.exceptions.WorkerCrashedError as error:
            raise WorkerError(f"a Ray worker died each of the {RETRIES + 1} times that a piece was tried") from error
        except self._ray.exceptions.RayError as error:
            raise WorkerError(f"Ray could not load a piece: {error}") from error
        reply: Reply = pickle.loads(answer) if isinstance(answer, bytes) else answer
        return reply

    def _call(self, method: str, chunk: Chunk) -> Chunk:
        """Ray's arrays are read-only views of its store, so each is copied once: into the batch, where it can be."""
        chunk = super()._call(method, chunk)
        for name, column in chunk.rows.items():
            if type(column) is np.ndarray and column.ndim and not column.dtype.hasobject:
                chunk.rows[name] = own = chunk.allocator(name, len(column))(column.shape[1:], column.dtype)
                own[...] = column
            else:
                chunk.rows[name] = copy.deepcopy(column)
        return chunk


def load_piece(stored_plan: list[Any], request: bytes) -> Any:
    try:
        return _server(*stored_plan).answer(request)
    except Exception as error:  # a SystemExit is how Ray stops a worker, and must not reach the trainer
        return failure_reply(error)


@lru_cache(PLANS_KEPT)
def _server(stored_plan: Any) -> Server:
    return Server(connected_ray().get(stored_plan))
