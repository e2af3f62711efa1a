"""Sizes work by what the latest job cost: cheap steps are grouped, and dear ones are split among workers."""

import math

from feedline.engine.jobs import Outcome

#: Long enough to dwarf the cost of handing work out, and short enough to stop soon and to share evenly.
PIECE_SECONDS = 0.025
#: Batches made together share their arrays, so one that is kept keeps at most this much alive.
JOB_BYTES = 4 << 20
MAX_STEPS_IN_A_JOB = 64
#: The finished and unfinished batches that wait for the consumer, but never fewer than two.
BYTES_IN_FLIGHT = 256 << 20
MIN_JOBS_IN_FLIGHT = 2
#: An epoch's first steps go singly, since they also pay for cold caches.
WARM_UP_JOBS = 4


class Pace:
    def __init__(self, workers: int) -> None:
        self._workers, self._jobs_seen = workers, 0
        self._steps, self._step_seconds, self._step_bytes = 1, math.inf, math.inf

    def observe(self, outcome: Outcome) -> None:
        if steps := len(outcome.steps):
            self._step_seconds = max(sum(outcome.seconds.values()) / steps, 1e-9)
            self._step_bytes = max(outcome.nbytes / steps, 1)
            self._jobs_seen += 1
        if steps and self._jobs_seen >= WARM_UP_JOBS:
            fitting = min(PIECE_SECONDS / self._step_seconds, JOB_BYTES / self._step_bytes)
            self._steps = max(int(min(fitting, 4 * self._steps, MAX_STEPS_IN_A_JOB)), 1)

    def steps_in_a_job(self) -> int:
        return self._steps

    def jobs_in_flight(self) -> int:
        fitting = BYTES_IN_FLIGHT / (self._steps * self._step_bytes)
        return max(int(min(fitting, self._workers + 2)), MIN_JOBS_IN_FLIGHT)

    def pieces(self, steps: int, rows: int) -> int:
        by_time = round(min(steps * self._step_seconds / PIECE_SECONDS, 2 * self._workers))
        to_occupy_all = -(-self._workers // (self.jobs_in_flight() - 1))
        return min(max(by_time, to_occupy_all), rows)
