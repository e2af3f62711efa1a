"""Times shuffled Criteo-style rows with nulls beside the peers, and the opening of 1,000 Parquet files.

A row has a label, 13 integers and 26 hashed texts. A batch has the integers as arrays, and the texts as lists.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contestant import OFFLINE, python_for
from peers import clicks
from pyarrow import parquet
from reference import chosen, forever, new_parser, parse, pull, rate_of, sized

import feedline as fl

ROWS, FILES = sized(1_000_000, 10_000), sized(1000, 20)
JOBS = ("parquet", "tsv", "open")


def shuffled(path, options):
    names = {"names": clicks.NAMES} if path.suffix == ".tsv" else {}
    dataset = fl.open(path, nulls=clicks.NULLS, **names).shuffle().batch(clicks.BATCH, last="drop")
    with dataset.loader(options.threads, seed=0) as loader:
        clicks.check(next(batches := forever(loader)))
        pull(batches, 0, least=len(loader))  # the first epoch also decodes, as the peers do before they start
        ours = rate_of(batches, clicks.BATCH, options.seconds)
    print(f"{f'{path.suffix[1:]}, rows a second':44}{ours:12,.0f}", flush=True)
    peers = {
        "Hugging Face datasets": ("hugging_face", 0),
        "DataLoader over pyarrow, no workers": ("data_loader", 0),
        f"DataLoader over pyarrow, {options.threads} workers": ("data_loader", options.threads),
    }
    for title, (peer, workers) in peers.items() if (python := python_for("hfdatasets", options.peers)) else ():
        command = [python, "-m", "peers.clicks", peer, path, str(workers), str(options.seconds)]
        theirs = float(subprocess.check_output(command, cwd=Path(__file__).parent, env=os.environ | OFFLINE))
        print(f"  {title:42}{theirs:12,.0f}{ours / theirs:8.2f}x", flush=True)


def opening(scratch):
    (folder := scratch / "many").mkdir()
    table = parquet.ParquetFile(scratch / "clicks.parquet").read_row_group(0)
    for number in range(FILES):
        parquet.write_table(table[number : number + 400], folder / f"{number}.parquet", row_group_size=100)
    cache = scratch / "empty cache"
    for run in ("first", "second"):
        seconds = float(subprocess.check_output([sys.executable, __file__, "--time-opening", folder, cache]))
        copied = sum(path.stat().st_size for path in cache.glob("*.data"))
        print(f"{f'opening {FILES:,} files, {run} run':44}{seconds:10.2f} s, {copied:,} bytes copied", flush=True)


def time_opening(folder, cache):
    """In a fresh process, so that it counts the imports that opening needs."""
    started = time.perf_counter()
    dataset = fl.open(folder, cache_dir=cache, progress=False)
    assert len(dataset) == 400 * FILES
    assert list(dataset.schema) == clicks.NAMES
    print(time.perf_counter() - started)


def main():
    parser = new_parser(__doc__, seconds=2)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; all by default")
    parser.add_argument("--time-opening", nargs=2, help="used by the script itself")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the rows")
    options = parse(parser)
    if options.time_opening:
        time_opening(*options.time_opening)
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEEDLINE_CACHE_DIR"] = f"{scratch}/cache"
        clicks.write(Path(scratch), ROWS * options.scale)
        for job in chosen(parser, options.jobs, JOBS):
            opening(Path(scratch)) if job == "open" else shuffled(Path(scratch, f"clicks.{job}"), options)


if __name__ == "__main__":
    main()
