"""Worker processes, which the threads hand their Python-heavy stages to.

They are fresh interpreters, so they need no `__main__` guard and inherit no locks. Rows travel over
sockets, so nothing needs shared memory and a killed run leaves nothing behind.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import weakref
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

import cloudpickle

from feedline.core.errors import RowError, WorkerError
from feedline.engine.chunk import Chunk
from feedline.engine.plan import Plan

#: Each process has its next piece waiting while the last one's result travels back.
CHANNELS = 2
LIVENESS_SECONDS = 0.2
#: The workers are the parallelism, so libraries within them should add none.
_SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_START = "import sys; sys.path[:] = sys.argv[2:]; from feedline.engine.worker import serve; serve(sys.argv[1])"

Worker = subprocess.Popen[bytes]


class RemoteTraceback(Exception):
    """The traceback that an error had in a worker process."""


class ProcessPool:
    def __init__(self, plan: Plan, count: int) -> None:
        self._plan, self.owner = plan, os.getpid()
        self._reads_here = plan.source is None or not plan.source.runs_python
        try:
            pickled = cloudpickle.dumps(replace(plan, source=None) if self._reads_here else plan)
        except Exception as error:
            raise WorkerError(
                f"processes=True must send the pipeline to its workers, but {error}. "
                "Create that object inside the function, or use threads"
            ) from error
        self._free: SimpleQueue[tuple[Worker, Connection]] = SimpleQueue()
        workers: list[tuple[Worker, list[Connection]]] = []
        self.close = weakref.finalize(self, _shut_down, workers, self.owner)
        workers.extend(_spawn() for _ in range(count))
        for worker, channels in workers:
            self._exchange(worker, channels[0], pickled, wait=False)
        for number in range(CHANNELS):
            for worker, channels in workers:
                self._free.put((worker, channels[number]))

    @property
    def is_usable(self) -> bool:
        return self.close.alive and self.owner == os.getpid()

    def run_samples(self, chunk: Chunk) -> Chunk:
        if self._reads_here:
            chunk = self._plan.read(chunk)
            if not any(stage.runs_python for stage in self._plan.stages):
                return self._plan.run_samples(chunk)
        return self._call(Plan.run_samples.__name__, chunk)

    def run_batch(self, chunk: Chunk) -> Chunk:
        if not any(stage.runs_python for stage in self._plan.batch_stages):
            return self._plan.run_batch(chunk)
        return self._call(Plan.run_batch.__name__, chunk)

    def _call(self, method: str, chunk: Chunk) -> Chunk:
        sent = replace(chunk, place=None, picks=replace(chunk.picks, samples=None))
        request = cloudpickle.dumps((method, sent if chunk.columns is not None else replace(chunk, place=None)))
        worker, channel = self._free.get()
        try:
            result, failure = pickle.loads(self._exchange(worker, channel, request))
        finally:
            self._free.put((worker, channel))
        if failure is None:
            chunk.columns, chunk.seconds = result
            return chunk
        row, error, trace = failure
        error.__cause__ = RemoteTraceback(f"\n{trace}")
        raise error if row is None else RowError(row, error)

    @staticmethod
    def _exchange(worker: Worker, channel: Connection, message: bytes, wait: bool = True) -> Any:
        try:
            channel.send_bytes(message)
            # A child of the worker may hold its end of the socket open, so silence proves nothing.
            while wait and not channel.poll(LIVENESS_SECONDS):
                if worker.poll() is not None:
                    raise EOFError
            return channel.recv_bytes() if wait else None
        except (EOFError, OSError):
            raise WorkerError(f"a worker process {_ending(worker)}") from None


def _spawn() -> tuple[Worker, list[Connection]]:
    ours, theirs = zip(*(Pipe() for _ in range(CHANNELS)), strict=True)
    descriptors = [channel.fileno() for channel in theirs]
    worker = subprocess.Popen(
        [sys.executable, "-c", _START, ",".join(map(str, descriptors)), *map(str, sys.path)],
        stdin=subprocess.PIPE,  # never written to: it closes when this process ends, and so ends the worker
        pass_fds=descriptors,
        env=_SINGLE_THREADED | dict(os.environ),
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
