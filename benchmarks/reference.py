"""What Feedline's and the peers' benchmarks share: data, work, options and the stopwatch. It needs only NumPy."""

import argparse
import os
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
#: The folder of the tests' `servers` and `web` modules.
TEST_SERVERS = ROOT / "tests" / "support"
#: Little data and next to no time, to check that a script runs. Its figures then mean nothing.
os.environ["FEEDLINE_COMPILE_IN_BACKGROUND"] = "0"  # or a first run would time libjpeg, beside a compiler
IS_QUICK = os.environ.get("FEEDLINE_BENCHMARK_QUICK") == "1"


def sized(full, quick):
    return quick if IS_QUICK else full


BATCH = 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
#: The same, for pixels from 0 to 255.
MEAN_LEVELS, STD_LEVELS = ([255 * value for value in values] for values in (MEAN, STD))
TOKEN_COLUMNS = {
    "source_ids": "src",
    "source_mask": "src_mask",
    "target_ids": "tgt",
    "target_mask": "tgt_mask",
    "label_ids": "labels",
}
RECORD_FORMATS = ("tfrecord", "mxnet", "lmdb", "mindrecord", "webdataset")
CLICKS, CIFAR_IMAGES, SENTENCES = sized(200_000, 2000), 50_000, sized(100_000, 500)
NUMBERS = 100_000
#: How a script's `--scale` reaches the processes that it starts.
SCALE_VARIABLE = "FEEDLINE_BENCHMARK_SCALE"
DOCUMENTS, ROW_TOKENS, CORPUS_WEIGHTS = sized(200_000, 2000), 2048, (0.8, 0.2)
WARM_UP_SECONDS = sized(1, 0)
#: More than any contestant keeps ready, and even, since a DataLoader's workers deliver in rounds.
LEAST_BATCHES = sized(8, 2)


def click_rows(rows=CLICKS):
    """A table for a click-through model: 39 categorical features, their values and a label."""
    rng = np.random.default_rng(0)
    ids, values = rng.integers(200_000, size=(rows, 39), dtype=np.int32), rng.random((rows, 39), np.float32)
    return {"feat_ids": ids, "feat_vals": values, "label": rng.integers(2, size=(rows, 1)).astype(np.float32)}


def cifar_rows():
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(CIFAR_IMAGES, 32, 32, 3), dtype=np.uint8)
    return {"image": pixels, "label": rng.integers(10, size=CIFAR_IMAGES)}


def write_cifar_files(folder):
    """The five training files of CIFAR-10's binary edition."""
    folder.mkdir(exist_ok=True)
    rows = cifar_rows()
    planes = rows["image"].transpose(0, 3, 1, 2).reshape(CIFAR_IMAGES, -1)
    for number, part in enumerate(np.split(np.column_stack([rows["label"].astype(np.uint8), planes]), 5), 1):
        part.tofile(folder / f"data_batch_{number}.bin")
    return folder


def token_rows():
    """Sentence pairs: five int64 columns of 8 to 128 tokens."""
    rng = np.random.default_rng(0)
    source, target = rng.integers(8, 129, (2, SENTENCES))
    lengths = {name: source if name.startswith("source") else target for name in TOKEN_COLUMNS}
    return {name: np.split(rng.integers(0, 32_000, n.sum()), n.cumsum()[:-1]) for name, n in lengths.items()}


def document_lengths(count, seed):
    """Log-normal, as web pages' are, with a median of 400 tokens. Longer ones than a row are cut to it."""
    return np.random.default_rng(seed).lognormal(np.log(400), 1, count).astype(np.int64).clip(1, ROW_TOKENS)


def corpus(number):
    """The tokens of one dataset of the mixture, and the offsets of its documents."""
    count = round(DOCUMENTS * CORPUS_WEIGHTS[number] * int(os.environ.get(SCALE_VARIABLE, 1)))
    offsets = np.append(0, document_lengths(count, number).cumsum())
    return np.random.default_rng(number).integers(1, 50_000, offsets[-1], np.uint16), offsets


def busy_millisecond(value):
    """Pure Python, which holds the GIL, for one millisecond of CPU time."""
    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        sum(range(200))
    return value


def add_one(value):
    return value + 1


PYTHON_MAPS = {"slow_map": busy_millisecond, "trivial_map": add_one}


def forever(loader):
    while True:
        batch = None
        for batch in loader:
            yield batch
        if batch is None:
            raise ValueError("an epoch has too few samples for one batch")


def pull(batches, seconds, least=LEAST_BATCHES):
    """Batches a second."""
    count, started = 0, time.perf_counter()
    while count < least or count % 2 or time.perf_counter() - started < seconds:
        next(batches)
        count += 1
    return count / (time.perf_counter() - started)


def rate_of(batches, batch_size, seconds):
    """Samples a second in the steady state."""
    next(batches)
    pull(batches, WARM_UP_SECONDS)
    return batch_size * pull(batches, seconds)


def new_parser(description, seconds=None, rounds=None):
    """With the options that all scripts have, and those for which a default is given."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="any folder with JPEGs under it; install_peers.sh's by default")
    parser.add_argument("--peers", type=Path, default=ROOT / ".peers", help="the folder that install_peers.sh filled")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    if seconds:
        parser.add_argument("--seconds", type=float, default=sized(seconds, 0.01), help="of each timing")
    if rounds:
        parser.add_argument("--rounds", type=int, default=sized(rounds, 1))
    return parser


def parse(parser):
    options = parser.parse_args()
    options.peers = options.peers.absolute()
    options.images = (options.images or options.peers / "photographs/jpegs").absolute()
    return options


def chosen(parser, names, known):
    """All of `known` if there are no `names`."""
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no {unknown[0]!r}: choose from {'; '.join(known)}")
    return names or list(known)
