"""Measures what a value costs in shuffled batches from shards of 250 columns, and of 2,000.

The cost should not grow with the columns: the target is at most 1.5 times. Both tables hold the same number of values,
and are timed in turn with no workers, as they are and through a select, a cast and a rename of every column.

Then it times a CSV file of MNIST's shape as one array of features, beside a DataLoader over the table that pandas read.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from reference import forever, new_parser, parse, pull, rate_of, sized

import feedline as fl

try:
    import torch
except ImportError:
    torch = None

VALUES, BATCH = sized(32_768_000, 4000), sized(256, 2)
COLUMN_COUNTS = sized((250, 2000), (25, 200))
DIGITS, PIXELS, DIGITS_IN_A_BATCH = sized(42_000, 200), [f"pixel{number}" for number in range(784)], 64


def table(count, folder):
    values = np.random.default_rng(0).random((count, VALUES // count), np.float32)
    return fl.convert({f"c{number}": column for number, column in enumerate(values)}, folder, progress=False)


def rearranged(dataset):
    names = list(dataset.schema)[::-1]
    return dataset.select(names).cast(names, "float64").rename({name: name.upper() for name in names})


def nanoseconds_a_value(dataset, count, seconds):
    with dataset.shuffle().batch(BATCH, last="drop").loader(workers=0, seed=0) as loader:
        pull(batches := forever(loader), seconds / 2)
        return 1e9 / (pull(batches, seconds) * BATCH * count)


def stacked(batch):
    return {"x": np.stack([batch[name] for name in PIXELS], axis=1, dtype=np.float32), "label": batch["label"]}


def data_loader(path):
    """It takes a whole batch with one index, which is several times as fast as the usual row by row."""
    frame, data = pd.read_csv(path), torch.utils.data
    rows = data.TensorDataset(torch.tensor(frame[PIXELS].to_numpy(np.float32)).contiguous(), torch.tensor(frame.label))
    batches = data.BatchSampler(data.RandomSampler(rows), DIGITS_IN_A_BATCH, drop_last=True)
    return data.DataLoader(rows, sampler=batches, batch_size=None)


def stacked_once(path):
    rows = fl.open(path, progress=False).batch(4096).map(stacked).unbatch().cache()
    return rows.shuffle().batch(DIGITS_IN_A_BATCH, last="drop").loader()


def stacked_each_time(path):
    return fl.open(path, progress=False).shuffle().batch(DIGITS_IN_A_BATCH, last="drop").map(stacked).loader()


def time_digits(path, seconds):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (DIGITS, len(PIXELS))) * (rng.random((DIGITS, len(PIXELS))) < 0.2)
    pd.DataFrame(pixels, columns=PIXELS).assign(label=rng.integers(0, 10, DIGITS)).to_csv(path, index=False)
    peers = [data_loader] if torch else []
    for make in (stacked_once, stacked_each_time, *peers):
        started = time.perf_counter()
        next(batches := forever(make(path)))
        first, rate = time.perf_counter() - started, rate_of(batches, DIGITS_IN_A_BATCH, seconds)
        print(f"{make.__name__:20}{first:6.2f} s to the first batch, then {rate:10,.0f} rows a second", flush=True)
        batches.close()


def main():
    options = parse(new_parser(__doc__, seconds=1, rounds=3))
    print(f"{'ns a value':14}{''.join(f'{count:>8,} columns' for count in COLUMN_COUNTS)}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEEDLINE_CACHE_DIR"] = f"{scratch}/cache"
        tables = {count: table(count, Path(scratch, str(count))) for count in COLUMN_COUNTS}
        for name, prepare in {"read": lambda dataset: dataset, "rearranged": rearranged}.items():
            rounds = [
                [nanoseconds_a_value(prepare(dataset), count, options.seconds) for count, dataset in tables.items()]
                for _ in range(options.rounds)
            ]
            narrow, wide = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name:14}{narrow:16,.1f}{wide:16,.1f}{wide / narrow:8.2f}", flush=True)
        time_digits(Path(scratch, "digits.csv"), options.seconds)


if __name__ == "__main__":
    main()
