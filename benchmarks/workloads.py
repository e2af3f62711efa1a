"""Feedline's side of each workload, through its public API and command line."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from inputs import image_paths, write_coco
from reference import BATCH, MEAN, RECORD_FORMATS, STD, TOKEN_COLUMNS, busy_millisecond, token_rows

import feedline as fl
from feedline import vision as V

CROP = [V.Decode(), V.RandomResizedCrop(224), V.RandomHorizontalFlip()]
FINISH = [V.ToTensor(), V.Normalize(MEAN, STD)]
RECIPES = {
    "train": [*CROP, *FINISH],
    "eval": [V.Decode(), V.Resize(256), V.CenterCrop(224), *FINISH],
    "jitter": [*CROP, V.ColorJitter(0.4, 0.4, 0.4, 0.1), *FINISH],
    "randaugment": [*CROP, V.RandAugment(), *FINISH, V.RandomErasing(0.25)],
    "simclr": [
        *CROP,
        V.RandomApply([V.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
        V.RandomGrayscale(0.2),
        V.RandomApply([V.GaussianBlur(23)], 0.5),
        *FINISH,
    ],
    "coco": [V.Decode(), V.RandomIoUCrop(), V.RandomHorizontalFlip(), V.Resize((640, 640)), *FINISH],
}


def photographs(folder, at_least=None):
    return [(path, 0) for path in image_paths(Path(folder), at_least)]


def train_on(images, batch=BATCH):
    return images.shuffle().shard().map(RECIPES["train"], on="image").batch(batch, last="drop")


def command_line(*arguments):
    subprocess.run([Path(sys.executable).with_name("feedline"), *map(str, arguments)], check=True, capture_output=True)


def label_list(options, folder):
    (path := folder.with_suffix(".txt")).write_text("".join(f"{path} 0\n" for path in image_paths(options.images)))
    return path


def with_cached_crops(images, options, folder):
    command_line("index", listed := label_list(options, folder), "--root", options.images, "--crops")
    return fl.open(listed, root=options.images)


def shrunk(images, options, folder):
    command_line(
        "convert", label_list(options, folder), folder, "--root", options.images, "--max-side=500", "--quality=90"
    )
    return fl.open(folder)


def in_lmdb(images, options, folder):
    import lmdb

    from feedline.formats.caffe_records import MESSAGES

    with lmdb.open(str(folder), map_size=1 << 36) as database, database.begin(write=True) as writing:
        for number, sample in enumerate(images):
            datum = MESSAGES["Datum"](data=sample["image"], label=sample["label"], encoded=True)
            writing.put(b"%08d" % number, datum.SerializeToString())
    return fl.open(folder)


def in_parquet(columns, folder):
    import pyarrow as pa
    import pyarrow.parquet

    pyarrow.parquet.write_table(pa.table(columns), path := folder.with_suffix(".parquet"), row_group_size=1000)
    return fl.open(path)


def converted(images, options, folder, shards=4, format="feedline"):
    return fl.convert(images, folder, shards=shards, format=format)


#: The ways of storing images.
STORES = {
    "converted": converted,
    "in place": lambda images, *_: images,
    "index --crops": with_cached_crops,
    "--max-side 500 --quality 90": shrunk,
    "1 shard": partial(converted, shards=1),
    "5,000 shards": lambda images, *where: converted(images.repeat(3), *where, shards=5000),
    **{format: partial(converted, format=format) for format in (*RECORD_FORMATS, "paddle")},
    "lmdb": in_lmdb,
    "parquet": lambda images, _, folder: in_parquet({"image": [sample["image"] for sample in images]}, folder),
}


def on_images(recipe, store, options, folder):
    columns = {"on": "image"}
    if recipe == "coco":
        images = fl.open(write_coco(options.images, folder.with_suffix(".json")), root=options.images)
        images, columns = images.select("image", "boxes", "labels"), {"on": ["image", "boxes"]}
    else:
        images = fl.open(photographs(options.images))
    images = STORES[store](images, options, folder)
    images = images.shard() if recipe == "eval" else images.shuffle().shard()
    if recipe == "simclr":
        columns["into"] = ["image", "other"]
    return images.map(RECIPES[recipe], **columns).batch(options.batch, last="drop")


def cifar(store, options, folder):
    rng = np.random.default_rng(0)
    rows = {"image": rng.integers(0, 256, (50_000, 32, 32, 3), dtype=np.uint8), "label": rng.integers(0, 10, 50_000)}
    if store == "CIFAR's files":
        folder.mkdir()
        planes = rows["image"].transpose(0, 3, 1, 2).reshape(50_000, -1)
        for number, part in enumerate(np.split(np.column_stack([rows["label"].astype(np.uint8), planes]), 5), 1):
            part.tofile(folder / f"data_batch_{number}.bin")
        images = fl.open(folder, split="train")
    else:
        images = fl.convert(rows, folder) if store == "converted" else fl.from_arrays(rows)
    ops = [V.RandomCrop(32, padding=4), V.RandomHorizontalFlip(), *FINISH]
    return images.shuffle().shard().map(ops).batch(options.batch, last="drop")


def clicks(options, scratch, rows=200_000, shards=1, format="feedline"):
    rng = np.random.default_rng(0)
    table = {
        "feat_ids": rng.integers(0, 200_000, (rows, 39), dtype=np.int32),
        "feat_vals": rng.random((rows, 39), dtype=np.float32),
        "label": rng.integers(0, 2, (rows, 1)).astype(np.float32),
    }
    if format == "mindrecord":  # with shapes of [-1], as the peer's file has
        table = {name: fl.Ragged(v.ravel(), np.arange(rows + 1) * v.shape[1]) for name, v in table.items()}
    if format == "parquet":
        stored = in_parquet({name: list(column) for name, column in table.items()}, scratch)
    elif format == "numpy":
        np.savez(path := scratch.with_suffix(".npz"), **table)
        stored = fl.open(path)
    else:
        stored = fl.convert(table, scratch, shards=shards, format=format)
    return stored.shuffle().shard().batch(options.batch, last="drop")


def tokens(options, scratch):
    rows = fl.convert(token_rows(), scratch, shards=4).shuffle().shard()
    renamed = rows.cast(list(TOKEN_COLUMNS), "int32").rename(TOKEN_COLUMNS)
    return renamed.batch(options.batch, last="drop", pad=dict.fromkeys(TOKEN_COLUMNS.values(), 0))


def python_map(function, options, scratch):
    numbers = fl.from_arrays({"x": np.arange(100_000)})
    return numbers.shuffle().map(function, on="x").batch(options.batch, last="drop")


WORKLOADS = {
    **{f"{recipe}, {store}": partial(on_images, recipe, store) for recipe in RECIPES for store in STORES},
    **{f"cifar, {store}": partial(cifar, store) for store in ("converted", "arrays", "CIFAR's files")},
    "clicks, converted": clicks,
    "clicks, ten times the rows in 100 shards": partial(clicks, rows=2_000_000, shards=100),
    "clicks, 5,000 shards": partial(clicks, shards=5000),
    **{
        f"clicks, {format}": partial(clicks, format=format) for format in ("tfrecord", "mindrecord", "parquet", "numpy")
    },
    "tokens, converted": tokens,
    "slow_map, processes": partial(python_map, busy_millisecond),
    "trivial_map, threads": partial(python_map, lambda x: x + 1),
}
