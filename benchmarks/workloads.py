"""Times Feedline on one workload, through its public API, and prints a JSON line."""

import argparse
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from reference import (
    BATCH,
    RECORD_FORMATS,
    TOKEN_COLUMNS,
    add_common_options,
    busy_millisecond,
    forever,
    rate_of,
    token_rows,
)

import feedline as fl

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
#: The peers repeat the images to this many, so that an epoch hides its own start-up.
IMAGES_IN_AN_EPOCH = 4096


def photographs(folder):
    paths = sorted(Path(folder).rglob("*.JPEG"))
    return [(path, 0) for path in paths * -(-IMAGES_IN_AN_EPOCH // len(paths))]


def train_on(images):
    from feedline import vision as V

    ops = [V.Decode(), V.RandomResizedCrop(224), V.RandomHorizontalFlip(), V.ToTensor(), V.Normalize(MEAN, STD)]
    return images.shuffle().shard().map(ops, on="image").batch(BATCH["train"], last="drop")


def train(options, scratch):
    return train_on(fl.convert(photographs(options.images), scratch, shards=4))


def train_in_place(options, scratch):
    return train_on(fl.open(photographs(options.images)))


def train_on_records(format):
    def workload(options, scratch):
        photos = fl.open(photographs(options.images))
        if format != "lmdb":
            return train_on(fl.convert(photos, scratch, format=format, shards=4))
        import lmdb

        from feedline.formats.caffe_records import MESSAGES

        with lmdb.open(str(scratch), map_size=1 << 36) as database, database.begin(write=True) as writing:
            for number, sample in enumerate(photos):
                datum = MESSAGES["Datum"](data=sample["image"], label=sample["label"], encoded=True)
                writing.put(b"%08d" % number, datum.SerializeToString())
        return train_on(fl.open(scratch))

    return workload


def evaluate(options, scratch):
    from feedline import vision as V

    ops = [V.Decode(), V.Resize(256), V.CenterCrop(224), V.ToTensor(), V.Normalize(MEAN, STD)]
    return fl.convert(photographs(options.images), scratch, shards=4).map(ops).batch(BATCH["eval"], last="drop")


def clicks(options, scratch, rows=200_000, shards=1, format="feedline"):
    rng = np.random.default_rng(0)
    table = {
        "feat_ids": rng.integers(0, 200_000, (rows, 39), dtype=np.int32),
        "feat_vals": rng.random((rows, 39), dtype=np.float32),
        "label": rng.integers(0, 2, (rows, 1)).astype(np.float32),
    }
    if format == "mindrecord":  # with shapes of [-1], as the peer's file has
        table = {name: fl.Ragged(v.ravel(), np.arange(rows + 1) * v.shape[1]) for name, v in table.items()}
    return (
        fl.convert(table, scratch, shards=shards, format=format).shuffle().shard().batch(BATCH["clicks"], last="drop")
    )


def clicks_large(options, scratch):
    return clicks(options, scratch, rows=2_000_000, shards=100)


def tokens(options, scratch):
    rows = fl.convert(token_rows(), scratch, shards=4).shuffle().shard()
    renamed = rows.cast(list(TOKEN_COLUMNS), "int32").rename(TOKEN_COLUMNS)
    return renamed.batch(BATCH["tokens"], last="drop", pad=dict.fromkeys(TOKEN_COLUMNS.values(), 0))


def python_map(function, workload):
    numbers = fl.from_arrays({"x": np.arange(100_000)})
    return numbers.shuffle().map(function, on="x").batch(BATCH[workload], last="drop")


WORKLOADS = {
    "train": train,
    "train_in_place": train_in_place,
    **{f"train_{format}": train_on_records(format) for format in RECORD_FORMATS},
    "eval": evaluate,
    "clicks": clicks,
    "clicks_large": clicks_large,
    "clicks_tfrecord": partial(clicks, format="tfrecord"),
    "clicks_mindrecord": partial(clicks, format="mindrecord"),
    "tokens": tokens,
    "slow_map": lambda *_: python_map(busy_millisecond, "slow_map"),
    "trivial_map": lambda *_: python_map(lambda x: x + 1, "trivial_map"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--stats", action="store_true", help="also print the time in each stage")
    add_common_options(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEEDLINE_CACHE_DIR"] = f"{scratch}/.indexes"
        dataset = WORKLOADS[options.workload](options, Path(scratch))
        with dataset.loader(workers=options.threads, processes=options.workload == "slow_map") as loader:
            rate = rate_of(forever(loader), len(next(iter(loader.peek().values()))), options.seconds)
            if options.stats:
                loader.stats()
    print(json.dumps({"peer": "feedline", "workload": options.workload, "samples_per_s": round(rate)}))


if __name__ == "__main__":
    main()
