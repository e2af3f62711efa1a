"""Sizes work by what the latest job cost: cheap steps are grouped, and dear ones are split among workers."""

import math

from feedline.engine.jobs import Outcome
from feedline.order.cursor import Deal

#: Steps are grouped up to the first and split down to the second: long enough to dwarf the cost of handing
#: work out, and short enough to stop soon.
JOB_SECONDS, PIECE_SECONDS = 0.025, 0.1
#: That cost holds the GIL, so with many workers a job lasts this long for each, up to a limit.
SECONDS_FOR_A_WORKER, MAX_JOB_SECONDS = 0.01, 0.25
#: Batches made together share their arrays, so one that is kept keeps this much alive for each worker, at most.
JOB_BYTES = 8 << 20
MAX_STEPS_IN_A_JOB = 64
#: For each worker, the finished and unfinished batches that wait. There are never fewer than two.
BYTES_IN_FLIGHT = 144 << 20
MIN_JOBS_IN_FLIGHT = 2
#: An epoch's first steps go singly, since they also pay for cold caches.
WARM_UP_JOBS = 4


class Pace:
    def __init__(self, workers: int) -> None:
        self._workers, self._jobs_seen = workers, 0
        self._job_seconds = min(max(workers * SECONDS_FOR_A_WORKER, JOB_SECONDS), MAX_JOB_SECONDS)
        self._steps = 1
        self._step_seconds = math.inf
        self._step_bytes = math.inf

    def observe(self, outcome: Outcome) -> None:
        if steps := len(outcome.steps):
            self._step_seconds = max(sum(outcome.seconds.values()) / steps, 1e-9)
            self._step_bytes = max(outcome.nbytes / steps, 1)
            self._jobs_seen += 1
        if steps and self._jobs_seen >= WARM_UP_JOBS:
            fitting = min(self._job_seconds / self._step_seconds, max(self._workers, 1) * JOB_BYTES / self._step_bytes)
            self._steps = max(int(min(fitting, 4 * self._steps, MAX_STEPS_IN_A_JOB)), 1)

    def steps_in_a_job(self) -> int:
        return self._steps

    def jobs_in_flight(self) -> int:
        """Some are spare, so that one slow job does not leave the workers idle behind it."""
        fitting = max(self._workers, MIN_JOBS_IN_FLIGHT) * BYTES_IN_FLIGHT / (self._steps * self._step_bytes)
        return max(int(min(fitting, self._workers + self._workers // 4 + 2)), MIN_JOBS_IN_FLIGHT)

    def pieces(self, deal: Deal, is_first: bool) -> int:
        seconds = len(deal) * self._step_seconds
        by_time = round(min(seconds / max(PIECE_SECONDS, self._job_seconds), 2 * self._workers))
        # Every worker needs a piece even when few jobs are about: an epoch's first and last, or very large ones.
        jobs_about = 1 if is_first else min(self.jobs_in_flight() - 1, deal.steps_left / len(deal) / 2)
        pieces = min(max(by_time, math.ceil(self._workers / jobs_about)), len(deal.picks))
        return pieces if len(deal) == 1 else max(int(min(pieces, seconds / JOB_SECONDS)), 1)
