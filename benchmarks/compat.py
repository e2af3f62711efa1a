"""Times the example pipelines on MindSpore and on Feedline, from the same files, and `xmap_readers` on Paddle.

MindSpore runs the source of `examples/mindspore_pipelines.py` with only its imports changed.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path

import inputs
import numpy as np
import results
from reference import ROOT, chosen, new_parser, parse, sized

EXAMPLES = ROOT / "examples"
#: Each workload's function, its files and its arguments.
PIPELINES = {
    "clicks": ("clicks", "clicks", {}),
    "translation_test": ("translation_test", "test", {}),
    "unlabelled": ("unlabelled_images", "images", {}),
    "imagenet_train": ("imagenet", "images", {"training": True}),
    "imagenet_eval": ("imagenet", "images", {"training": False}),
    "colour_train": ("imagenet_in_colour", "images", {"training": True}),
    "colour_eval": ("imagenet_in_colour", "images", {"training": False}),
    "translation_train": ("translation_training", "training", {}),
}
FILES, IMAGES, CLICK_RECORDS, SENTENCES, TOKENS = 2, sized(1500, 256), sized(1024, 32), sized(20_000, 256), 128
NOISE = np.random.default_rng(0).integers(0, 16, 20_000, np.uint8).tobytes()
#: Each workload's mapper, threads and buffer.
XMAPS = {
    "trivial, buffer 1024": (lambda number: number + 1, 4, 1024),
    "trivial, buffer 16": (lambda number: number + 1, 4, 16),
    "outside the GIL": (lambda _: zlib.compress(NOISE), 4, 64),
    "waiting 0 to 8 ms": (lambda number: time.sleep(number * 7 % 9 / 1000), 16, 64),
}


def example(name, package="feedline.compat.mindspore"):
    namespace = {}
    exec((EXAMPLES / f"{name}.py").read_text().replace("feedline.compat.mindspore", package), namespace)
    return namespace


def rows_of(kind, options):
    """A MindRecord schema, and its rows."""
    rng, examples = np.random.default_rng(0), example("mindspore_pipelines")
    images, clicks, sentences = (count * options.scale for count in (IMAGES, CLICK_RECORDS, SENTENCES))
    if kind == "images":
        photos = [path.read_bytes() for path in inputs.photographs(options.images)[:IMAGES]]
        rows = [{"image": photos[number % len(photos)], "label": number % 1000} for number in range(images)]
        return {"image": {"type": "bytes"}, "label": {"type": "int64"}}, rows
    if kind == "clicks":
        shape = (clicks, examples["ROWS_IN_A_RECORD"] * examples["FEATURES"])
        table = {"feat_ids": rng.integers(0, 200_000, shape, np.int32), "feat_vals": rng.random(shape, np.float32)}
        table["label"] = rng.integers(0, 2, (clicks, examples["ROWS_IN_A_RECORD"])).astype(np.float32)
    else:
        mask = (np.arange(TOKENS) < rng.integers(8, TOKENS + 1, (sentences, 1))).astype(np.int64)
        names = examples["TEST_COLUMNS" if kind == "test" else "TRAINING_NAMES"]
        is_mask = {name: name.endswith(("mask", "padding")) for name in names}
        table = {name: mask if is_mask[name] else mask * rng.integers(1, 32_000, mask.shape) for name in names}
    schema = {name: {"type": column.dtype.name, "shape": [-1]} for name, column in table.items()}
    return schema, [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def write(kind, options):
    import feedline as fl
    from feedline.compat.mindspore import FileWriter

    schema, rows = rows_of(kind, options)
    writer = FileWriter(options.data / f"{kind}.mindrecord", FILES)
    writer.add_schema(schema)
    writer.write_raw_data(rows)
    writer.commit()
    fl.convert(mindrecords(kind, options), options.data / kind, shards=FILES, progress=False)


def mindrecords(kind, options):
    return [f"{options.data}/{kind}.mindrecord{number}" for number in range(FILES)]


def rate_of_epochs(batches, seconds):
    """Rows a second over whole epochs, after one to warm up. A shuffle buffer makes any part of one misleading."""
    for duration in (0, seconds):
        rows, started = 0, time.perf_counter()
        while not rows or time.perf_counter() - started < duration:
            rows += sum(len(next(iter(batch.values()))) for batch in batches)
    return rows / (time.perf_counter() - started)


def mindspore_rate(package, workload, files, workers, seconds):
    function, _, arguments = PIPELINES[workload]
    data = example("mindspore_pipelines", package)[function](files, workers=workers, **arguments)
    return rate_of_epochs(data.create_dict_iterator(output_numpy=True, do_copy=False), seconds)


def native_rate(workload, files, workers, seconds):
    function, _, arguments = PIPELINES[workload]
    return rate_of_epochs(example("native_pipelines")[function](files, **arguments).loader(workers), seconds)


def real_mindspore_rate(workload, options):
    """Its best. Cheap rows can go faster with one worker to a stage, and with longer queues."""
    from mindspore.dataset import config

    kind, rates = PIPELINES[workload][1], []
    settings = [(options.threads, config.get_prefetch_size())]
    for workers, prefetch in settings if kind == "images" else [*settings, (1, 128), (options.threads, 128)]:
        config.set_num_parallel_workers(workers)
        config.set_prefetch_size(prefetch)
        rates.append(mindspore_rate("mindspore", workload, mindrecords(kind, options), workers, options.seconds))
    return max(rates)


def xmap_rates(package, options):
    xmap_readers, rates = importlib.import_module(f"{package}.reader").xmap_readers, {}

    def numbers():
        end, start = time.perf_counter() + options.seconds, 0
        while time.perf_counter() < end:
            yield from range(start, start := start + 16)

    for name, (mapper, *settings) in XMAPS.items():
        started = time.perf_counter()
        rates[name] = sum(1 for _ in xmap_readers(mapper, numbers, *settings)()) / (time.perf_counter() - started)
    return rates


def in_peer(peer, workload, options):
    """None if it is not installed."""
    python = options.peers / peer / "bin" / "python"
    common = ["--threads", options.threads, "--seconds", options.seconds, "--data", options.data]
    if not python.exists():
        print(f"Skipping {peer}: it is not installed in {options.peers}", file=sys.stderr)
        return None
    run = subprocess.run([python, __file__, workload, "--as-peer", *map(str, common)], capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{peer} failed on {workload}:\n{run.stderr[-2000:]}")
    return json.loads(run.stdout.splitlines()[-1])


def median(rates):
    return None if None in rates else statistics.median(rates)


def cell(rate):
    return f"{rate:12,.0f}" if rate else " " * 12


def ratio(rate, peer):
    return f"{rate / peer:7.2f}x" if peer else " " * 8


def compare_pipeline(workload, options):
    kind = PIPELINES[workload][1]
    if not (options.data / kind).exists():
        write(kind, options)
    contestants = [partial(in_peer, "mindspore", workload, options)]
    for files in (mindrecords(kind, options), options.data / kind):
        for rate in (partial(mindspore_rate, "feedline.compat.mindspore"), native_rate):
            contestants.append(partial(rate, workload, files, options.threads, options.seconds))
    rounds = [[rate() for rate in contestants] for _ in range(options.rounds)]
    peer, *ours = map(median, zip(*rounds, strict=True))
    pairs = [f"{rate:12,.0f}{ratio(rate, peer)}{rate / native:10.0%}" for rate, native in (ours[:2], ours[2:])]
    for way, rate in (("in place", ours[0]), ("converted", ours[2])) if peer else ():
        results.save(options, f"compat.mindspore {workload}, {way}", rate, {"mindspore": peer}, kind == "images")
    print(f"  {workload:20}{cell(peer)}{''.join(pairs)}", flush=True)


def compare_xmap(options):
    rounds = [
        (in_peer("paddle", "xmap", options) or {}, xmap_rates("feedline.compat.paddle", options))
        for _ in range(options.rounds)
    ]
    print(f"{'xmap_readers, items a second':30}{'Paddle':>12}{'compat':>12}{'ratio':>8}")
    for name in XMAPS:
        peer, ours = (median([rates.get(name) for rates in side]) for side in zip(*rounds, strict=True))
        if peer:
            results.save(options, f"compat.paddle xmap, {name}", ours, {"paddle": peer}, has_images=False)
        print(f"  {name:28}{cell(peer)}{cell(ours)}{ratio(ours, peer)}")


def main():
    parser = new_parser(__doc__, seconds=1, rounds=1)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(PIPELINES)}, xmap; all by default")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--data", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the records")
    results.add_options(parser)
    options = parse(parser)
    workloads = chosen(parser, options.workloads, [*PIPELINES, "xmap"])
    if options.as_peer:
        (workload,) = workloads
        print(
            json.dumps(xmap_rates("paddle", options) if workload == "xmap" else real_mindspore_rate(workload, options))
        )
        return
    with tempfile.TemporaryDirectory() as scratch:
        options.data = Path(scratch)
        if pipelines := [workload for workload in workloads if workload != "xmap"]:
            columns = "".join(f"{title:>12}{'ratio':>8}{'of native':>10}" for title in ("in place", "converted"))
            print(f"{'Rows a second':22}{'MindSpore':>12}{columns}")
        for workload in pipelines:
            compare_pipeline(workload, options)
        if "xmap" in workloads:
            compare_xmap(options)


if __name__ == "__main__":
    main()
