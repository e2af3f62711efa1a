"""What Feedline's and the peers' benchmarks share: data, work and the stopwatch. It needs only NumPy."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

SHARED = Path(__file__).resolve().parents[2] / "shared"
BATCH = 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TOKEN_COLUMNS = {
    "source_ids": "src",
    "source_mask": "src_mask",
    "target_ids": "tgt",
    "target_mask": "tgt_mask",
    "label_ids": "labels",
}
RECORD_FORMATS = ("tfrecord", "mxnet", "lmdb", "mindrecord", "webdataset")
WARM_UP_SECONDS = 1
#: More than any contestant keeps ready, and even, since a DataLoader's workers deliver in rounds.
LEAST_BATCHES = 8
#: The file that `record` adds its rows to.
RESULTS = "FEEDLINE_BENCHMARK_RESULTS"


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


def pull(batches, seconds):
    """Batches a second."""
    count, started = 0, time.perf_counter()
    while count < LEAST_BATCHES or count % 2 or time.perf_counter() - started < seconds:
        next(batches)
        count += 1
    return count / (time.perf_counter() - started)


def rate_of(batches, batch_size, seconds):
    """Samples a second in the steady state."""
    next(batches)
    pull(batches, WARM_UP_SECONDS)
    return batch_size * pull(batches, seconds)


def serve(batches, batch_size):
    """Answer each number of seconds on the standard input with the samples a second in that time."""
    next(batches)
    print("RATE 0", flush=True)
    for line in sys.stdin:
        print(f"RATE {batch_size * pull(batches, float(line))}", flush=True)


def record(path, rate, peer, peer_rate, **more):
    """Add a row to the table of `everything.py`, if that is what is running."""
    if RESULTS in os.environ:
        with open(os.environ[RESULTS], "a") as file:
            print(json.dumps({"path": path, "rate": rate, "peer": peer, "peer_rate": peer_rate, **more}), file=file)


def add_common_options(parser):
    parser.add_argument("--images", type=Path, default=SHARED / "images", help="a folder with *.JPEG files in it")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=6)
