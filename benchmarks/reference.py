"""What Feedline's and the peers' benchmarks share: data, work and the stopwatch. It needs only NumPy."""

import os
import time
from pathlib import Path

import numpy as np

SHARED = Path(__file__).resolve().parents[2] / "shared"
BATCH = {"train": 64, "eval": 64, "clicks": 1000, "tokens": 64, "slow_map": 64, "trivial_map": 64}
TOKEN_COLUMNS = {
    "source_ids": "src",
    "source_mask": "src_mask",
    "target_ids": "tgt",
    "target_mask": "tgt_mask",
    "label_ids": "labels",
}
RECORD_FORMATS = ("tfrecord", "mxnet", "lmdb", "mindrecord", "webdataset")
WARM_UP_SECONDS = 2


def token_rows(rows=100_000):
    """Sentence pairs: five int64 columns of 8 to 128 tokens."""
    rng = np.random.default_rng(0)
    source, target = rng.integers(8, 129, (2, rows))
    lengths = {name: source if name.startswith("source") else target for name in TOKEN_COLUMNS}
    return {name: np.split(rng.integers(0, 32_000, n.sum()), n.cumsum()[:-1]) for name, n in lengths.items()}


def busy_millisecond(value):
    """Pure Python, which holds the GIL, for one millisecond of CPU time."""
    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        sum(range(200))
    return value


def forever(loader):
    while True:
        yield from loader


def rate_of(batches, batch_size, seconds):
    """Samples a second in the steady state."""
    next(batches)
    for duration in (WARM_UP_SECONDS, seconds):
        samples, started = 0, time.perf_counter()
        while time.perf_counter() - started < duration:
            next(batches)
            samples += batch_size
        rate = samples / (time.perf_counter() - started)
    return rate


def add_common_options(parser):
    parser.add_argument("--images", type=Path, default=SHARED / "images", help="a folder with *.JPEG files in it")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=6)
