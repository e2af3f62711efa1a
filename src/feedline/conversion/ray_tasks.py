"""Writes each shard as a Ray task. A task changes nothing until its shard is whole, so Ray may run it again."""

import socket
from collections.abc import Mapping
from itertools import islice
from typing import Any

from feedline.conversion.receipts import Receipt
from feedline.conversion.writing import Advance, WritePlan
from feedline.core.errors import DataError, WorkerError
from feedline.engine.workers.choice import Workers
from feedline.engine.workers.ray_cluster import connected_ray
from feedline.engine.workers.ray_pool import RETRIES, TASK_OPTIONS, cluster_workers

MAX_TASKS_AT_ONCE = 10_000
#: How long a failed conversion waits for its other tasks to stop, before it tidies up.
STOP_SECONDS = 10


def run_on_ray(plan: WritePlan, earlier: Mapping[int, Receipt], workers: int | None, advance: Advance) -> list[Receipt]:
    """At most `workers` tasks run at once, each on one CPU."""
    ray = connected_ray()
    if workers is None:
        cluster_workers()  # raises if the cluster has no CPU to run a task on
    try:
        shared = ray.put(plan)
    except Exception as error:
        raise WorkerError(
            f'engine="ray" must send the dataset to its workers, but {error.__cause__ or error}. '
            "Create that object inside the function, or convert without Ray"
        ) from error
    fingerprint = plan.reader.recipe.source.fingerprint()
    task = ray.remote(_finish_shard).options(**TASK_OPTIONS)
    waiting, running, receipts = iter(range(len(plan.names))), dict[Any, int](), list[Receipt]()
    try:
        while len(receipts) < len(plan.names):
            for number in islice(waiting, (workers or MAX_TASKS_AT_ONCE) - len(running)):
                running[task.remote(shared, fingerprint, number, earlier.get(number))] = number
            (done,), _ = ray.wait(list(running))
            number = running.pop(done)
            receipts.append(_result(ray, done, plan.names[number]))
            advance(len(plan.span(number)))
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)
        if running:
            ray.wait(list(running), num_returns=len(running), timeout=STOP_SECONDS)
    return receipts


def _finish_shard(plan: WritePlan, fingerprint: str, number: int, earlier: Receipt | None) -> Receipt:
    if plan.reader.recipe.source.fingerprint() != fingerprint:
        raise DataError(
            f"the source's files are missing on {socket.gethostname()}, or are not the same: "
            "convert from a URL, or from a folder that all nodes share"
        )
    (receipt,) = plan.run([number], {number: earlier} if earlier else {}, Workers(0), lambda _: None)
    return receipt


def _result(ray: Any, done: Any, name: str) -> Receipt:
    try:
        receipt: Receipt = ray.get(done)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error  # keeps the error's own type, and shows the worker's traceback
    except ray.exceptions.RayError as error:
        raise WorkerError(f"Ray could not write {name}, in up to {RETRIES + 1} tries: {error}") from None
    return receipt
