"""Sizes work by what the latest job cost: cheap steps are grouped, and dear ones are split among workers."""

import math

from feedline.engine.jobs import Outcome
from feedline.order.cursor import Deal

#: Steps are grouped up to the first and split down to the second: long enough to dwarf the cost of handing
#: work out, which holds the GIL, and short enough to stop soon.
JOB_SECONDS, PIECE_SECONDS = 0.025, 0.1
#: Batches made together share their arrays, so one that is kept keeps at most this much alive.
JOB_BYTES = 8 << 20
MAX_STEPS_IN_A_JOB = 64
#: The finished and unfinished batches that wait for the consumer, but never fewer than two.
BYTES_IN_FLIGHT = 256 << 20
MIN_JOBS_IN_FLIGHT = 2
#: An epoch's first steps go singly, since they also pay for cold caches.
WARM_UP_JOBS = 4


class Pace:
    def __init__(self, workers: int) -> None:
        self._workers, self._jobs_seen = workers, 0
        self._steps = 1
        self._step_seconds = math.inf
        self._step_bytes = math.inf

    def observe(self, outcome: Outcome) -> None:
        if steps := len(outcome.steps):
            self._step_seconds = max(sum(outcome.seconds.values()) / steps, 1e-9)
            self._step_bytes = max(outcome.nbytes / steps, 1)
            self._jobs_seen += 1
        if steps and self._jobs_seen >= WARM_UP_JOBS:
            fitting = min(JOB_SECONDS / self._step_seconds, JOB_BYTES / self._step_bytes)
            self._steps = max(int(min(fitting, 4 * self._steps, MAX_STEPS_IN_A_JOB)), 1)

    def steps_in_a_job(self) -> int:
        return self._steps

    def jobs_in_flight(self) -> int:
        fitting = BYTES_IN_FLIGHT / (self._steps * self._step_bytes)
        return max(int(min(fitting, self._workers + 2)), MIN_JOBS_IN_FLIGHT)

    def pieces(self, deal: Deal, is_first: bool) -> int:
        if len(deal) > 1:
            return 1  # its steps are cheap
        by_time = round(min(self._step_seconds / PIECE_SECONDS, 2 * self._workers))
        # Every worker needs a piece even when few jobs are about: an epoch's first and last, or very large ones.
        jobs_about = 1 if is_first else min(self.jobs_in_flight() - 1, deal.steps_left / 2)
        return min(max(by_time, math.ceil(self._workers / jobs_about)), len(deal.picks))
