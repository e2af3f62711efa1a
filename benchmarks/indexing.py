"""Measures how fast record files are indexed and reopened, and COCO beside pycocotools."""

import argparse
import contextlib
import io
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import workloads
from pycocotools.coco import COCO
from reference import RECORD_FORMATS, add_common_options

import feedline as fl


def timed(work):
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def first_open(name, folder):
    """From the page cache, with the kernels loaded."""
    with tempfile.TemporaryDirectory() as cache:
        seconds, dataset = timed(lambda: fl.open(folder, cache_dir=cache))
        index_bytes = sum(file.stat().st_size for file in Path(cache).iterdir())
    # MindRecord files have holes, which are no data.
    data = sum(512 * file.stat().st_blocks for file in folder.iterdir() if file.suffix not in (".db", ".idx"))
    print(f"{name:18} indexed at {data / seconds / 1e9:5.1f} GB/s, to {index_bytes / len(dataset):.1f} bytes a record")


def many_files(folder):
    fl.convert({"id": np.arange(1_000_000)}, folder, format="tfrecord", shards=1000)
    print(f"1,000 indexed TFRecord files reopen in {timed(lambda: fl.open(folder))[0]:.2f} s")


def coco(folder, images=118_000, objects=860_000):
    """Polygons of about as many points as train2017's, so that the file is about as large."""
    rng = np.random.default_rng(0)
    polygons = [(rng.random(2 * rng.integers(4, 50)) * 480).round(2).tolist() for _ in range(5000)]
    annotations = [
        {"segmentation": [polygons[n % 5000]], "area": 702.1057, "iscrowd": 0, "image_id": owner}
        | {"bbox": polygons[n % 5000][:4], "category_id": n % 80, "id": n}
        for n, owner in enumerate(rng.integers(images, size=objects).tolist())
    ]
    listed = [{"file_name": f"{n:012}.jpg", "height": 480, "width": 640, "id": n} for n in range(images)]
    categories = [{"id": n, "name": f"class {n}"} for n in range(80)]
    path = folder / "instances.json"
    path.write_text(json.dumps({"images": listed, "annotations": annotations, "categories": categories}))
    del annotations
    first, again = (timed(lambda: fl.open(path))[0] for _ in range(2))
    with contextlib.redirect_stdout(io.StringIO()):
        peer = timed(lambda: COCO(path))[0]
    size = path.stat().st_size / 1e6
    print(f"COCO, {size:.0f} MB: first open {first:.1f} s, pycocotools {peer:.1f} s, reopen {again:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_options(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FEEDLINE_CACHE_DIR"] = cache
        for name in [*(f"train_{format}" for format in RECORD_FORMATS), "clicks_tfrecord", "clicks_mindrecord"]:
            with tempfile.TemporaryDirectory() as scratch:
                workloads.WORKLOADS[name](options, Path(scratch))
                os.sync()
                first_open(name, Path(scratch))
        for measure in (many_files, coco):
            with tempfile.TemporaryDirectory() as scratch:
                measure(Path(scratch))


if __name__ == "__main__":
    main()
