"""Runs many epochs, and abandons many iterators, and checks that memory, threads and descriptors stay flat.

The garbage collector is off, since a training loop may not run it for a long time. Only errors that are raised need it,
because their tracebacks make cycles. The exit code is 1 if anything grew.
"""

import argparse
import gc
import io
import os
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import feedline as fl
from feedline import vision as V
from feedline.core import memory

RECORDS, BATCH = 24, 4
#: What may be gained over a whole run. Allocators wander by a few megabytes, while one kept batch is over 0.4 of them.
ALLOWED = {"MB": 24, "objects": 150, "threads": 0, "descriptors": 0, "processes": 0}
WARM_UP_ROUNDS = 20
SETTLING_SECONDS = 10


def photographs(folder, format="feedline"):
    def jpeg(seed):
        pixels, file = np.random.default_rng(seed).integers(0, 256, (40, 48, 3), np.uint8), io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG")
        return file.getvalue()

    records = {"image": [jpeg(n) for n in range(RECORDS)], "label": np.arange(RECORDS)}
    shards = fl.convert(records, Path(folder, format), shards=3, format=format, overwrite=True)
    return shards.shuffle().map([V.Decode(), V.RandomResizedCrop(96), V.ToTensor()]).batch(BATCH)


def slabs(source, bad=None):
    def slab(number):
        if number == bad:
            raise KeyError(number)
        return np.full(1 << 17, number, np.uint8)

    return source.map(slab, on="value").batch(BATCH)


def numbers():
    return fl.from_items(range(RECORDS))


#: Each gives a dataset, from a folder to write in, and its loader's options.
PIPELINES = {
    "images": lambda folder: (photographs(folder), {}),
    "records": lambda folder: (photographs(folder, "tfrecord"), {}),
    "stream": lambda _: (slabs(fl.from_generator(lambda: iter(range(RECORDS))).shuffle(buffer=8)), {}),
    "processes": lambda _: (slabs(numbers()), {"processes": True}),
    "replacing": lambda _: (slabs(numbers(), bad=5), {"on_error": "replace"}),
    "failing": lambda _: (slabs(numbers(), bad=5), {}),
    "torch": lambda folder: (photographs(folder), {"output": "torch", "dtype": "bfloat16", "channels_last": True}),
    "jax": lambda folder: (photographs(folder), {"output": "jax"}),
}


def whole_epoch(loader, _):
    with suppress(KeyError):
        for _ in loader:
            pass


def abandoned_iterator(loader, _):
    next(iter(loader))


def dropped_loader(_, new_loader):
    next(iter(new_loader()))


HABITS = {"epochs": whole_epoch, "iterators": abandoned_iterator, "loaders": dropped_loader}


def usage(collects):
    """Once the workers have ended. One that is still busy when its iterator is dropped ends a moment later."""
    deadline = time.monotonic() + SETTLING_SECONDS
    while any(thread.name == "feedline" for thread in threading.enumerate()) and time.monotonic() < deadline:
        time.sleep(0.01)
    if collects:
        gc.collect()
    memory.release_spare()
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        "MB": sum(process.memory_info().rss for process in processes) >> 20,
        "objects": len(gc.get_objects()),
        "threads": threading.active_count(),
        "descriptors": sum(process.num_fds() for process in processes),
        "processes": len(processes),
    }


def growth(dataset, options, habit, rounds, collects):
    def new_loader():
        return dataset.loader(workers=2, **options)

    with new_loader() as loader:
        for _ in range(WARM_UP_ROUNDS):
            habit(loader, new_loader)
        gc.collect()
        before = usage(collects)
        for _ in range(rounds):
            habit(loader, new_loader)
            if collects:
                gc.collect(1)
        return {name: amount - before[name] for name, amount in usage(collects).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipelines", nargs="*", default=list(PIPELINES), help=f"of {', '.join(PIPELINES)}")
    parser.add_argument("--rounds", type=int, default=1000)
    arguments, has_leaked = parser.parse_args(), False
    gc.disable()
    print(f"{f'growth in {arguments.rounds:,} rounds':24}", *(f"{name:>11}" for name in ALLOWED))
    for name in arguments.pipelines:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FEEDLINE_CACHE_DIR"] = f"{folder}/indexes"
            dataset, options = PIPELINES[name](folder)
            for rounds_of, habit in HABITS.items():
                if habit is dropped_loader and options.get("processes"):
                    continue  # each would start interpreters
                grown = growth(dataset, options, habit, arguments.rounds, collects=name == "failing")
                leaks = any(grown[what] > most for what, most in ALLOWED.items())
                has_leaked |= leaks
                print(f"{name:12}{rounds_of:12}", *(f"{n:11,}" for n in grown.values()), "LEAK" * leaks, flush=True)
    sys.exit(has_leaked)


if __name__ == "__main__":
    main()
