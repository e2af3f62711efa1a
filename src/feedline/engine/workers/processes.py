"""Worker processes, which the threads hand their Python-heavy stages to.

They are fresh interpreters, so they need no `__main__` guard and inherit no locks. Rows travel over
sockets, so nothing needs shared memory and a killed run leaves nothing behind.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue

from feedline.core.errors import WorkerError
from feedline.core.traits import Trait
from feedline.engine.workers.base import CHANNELS, LIVENESS_SECONDS, ONE_HASH, Reply, WorkerPool
from feedline.engine.workers.server import NEW_PLAN
from feedline.plan.optimize import Plan
from feedline.plan.stages.columns import Stage

#: The workers are the parallelism, so libraries within them should add none.
_SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_START = "import sys; sys.path[:] = sys.argv[2:]; from feedline.engine.workers.server import serve; serve(sys.argv[1])"

Worker = subprocess.Popen[bytes]


class ProcessPool(WorkerPool):
    def __init__(self, plan: Plan, count: int) -> None:
        super().__init__(plan, reads_here=plan.source is None or Trait.PYTHON not in plan.source.traits)
        self.refresh()
        self._free: SimpleQueue[tuple[Worker, Connection]] = SimpleQueue()
        workers: list[tuple[Worker, list[Connection]]] = []
        self._shut_down = weakref.finalize(self, _shut_down, workers, self._owner)
        workers.extend(_spawn() for _ in range(count))
        #: The plan that each worker was sent last, and a lock that keeps its other channel waiting meanwhile.
        self._sent: dict[Worker, bytes] = {}
        self._sending = {worker: threading.Lock() for worker, _ in workers}
        for number in range(CHANNELS):
            for worker, channels in workers:
                self._free.put((worker, channels[number]))

    def refresh(self) -> None:
        self._pickled = NEW_PLAN + self._pickled_plan("processes=True")

    def close(self) -> None:
        super().close()
        self._shut_down()

    def _is_worth_sending(self, stage: Stage) -> bool:
        return stage.runs_python  # the others release the GIL

    def _ask(self, request: bytes) -> Reply:
        worker, channel = self._free.get()
        try:
            with self._sending[worker]:
                if self._sent.get(worker) is not (pickled := self._pickled):
                    self._exchange(worker, channel, pickled)
                    self._sent[worker] = pickled
            reply: Reply = pickle.loads(self._exchange(worker, channel, request))
        finally:
            self._free.put((worker, channel))
        return reply

    @staticmethod
    def _exchange(worker: Worker, channel: Connection, message: bytes) -> bytes:
        try:
            channel.send_bytes(message)
            # A child of the worker may hold its end of the socket open, so a dead worker need not close it.
            while not channel.poll(LIVENESS_SECONDS):
                if worker.poll() is not None:
                    raise EOFError
            return channel.recv_bytes()
        except (EOFError, OSError):
            raise WorkerError(f"a worker process {_ending(worker)}") from None


def _spawn() -> tuple[Worker, list[Connection]]:
    ours, theirs = zip(*(Pipe() for _ in range(CHANNELS)), strict=True)
    descriptors = [channel.fileno() for channel in theirs]
    worker = subprocess.Popen(
        [sys.executable, "-c", _START, ",".join(map(str, descriptors)), *map(str, sys.path)],
        stdin=subprocess.PIPE,  # never written to: it closes when this process ends, and so ends the worker
        pass_fds=descriptors,
        env=_SINGLE_THREADED | ONE_HASH | dict(os.environ),
        start_new_session=True,  # Ctrl-C is for the consumer to handle
    )
    for channel in theirs:
        channel.close()
    return worker, list(ours)


def _ending(worker: Worker) -> str:
    try:
        code = worker.wait(timeout=1)
    except subprocess.TimeoutExpired:
        return "closed its connection"
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} (exit code {code}); signal 9 often means that memory ran out"


def _shut_down(workers: list[tuple[Worker, list[Connection]]], owner: int) -> None:
    if os.getpid() != owner:
        return  # a forked child must leave its parent's workers alone
    for worker, _ in workers:
        worker.kill()
    for worker, _ in workers:
        worker.communicate()
