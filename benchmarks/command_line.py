"""Times each command on folders of JPEGs and FLACs, JSON Lines and Parquet, at a usual size and at ten times it.

Each time is from launching the interpreter, with the kernels compiled. `info` comes first, so it builds any index.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import inputs
import numpy as np
import pyarrow as pa
import recordings
from peers import clicks
from pyarrow import parquet
from reference import chosen, new_parser, parse, sized

SCALES = (1, 10)


def linked(paths, count, folder):
    for number in range(count):
        path, own = paths[number % len(paths)], folder / f"class {number % 10}"
        own.mkdir(exist_ok=True)
        os.link(path, own / f"{number}{path.suffix}")


def write_jpegs(folder, count, options):
    linked(sorted(inputs.made("photographs", options.images, folder.parent).iterdir()), count, folder)


def write_flacs(folder, count, options):
    for number in range(8):
        recordings.write_sound(folder.parent / f"{number}.flac", number)
    linked(sorted(folder.parent.glob("*.flac")), count, folder)


def documents(count):
    lengths, text = np.random.default_rng(0).integers(100, 2000, count).tolist(), "Sixty zippers, five jugs.\n" * 80
    return ({"id": number, "text": text[:length]} for number, length in enumerate(lengths))


def write_json_lines(folder, count, options):
    with (folder / "web.jsonl").open("w") as file:
        file.writelines(json.dumps(document) + "\n" for document in documents(count))


def write_text_parquet(folder, count, options):
    parquet.write_table(pa.Table.from_pylist(list(documents(count))), folder / "web.parquet", row_group_size=10_000)


def write_clicks(folder, count, options):
    clicks.write(folder, count)
    (folder / "clicks.tsv").unlink()


#: How each is written, its records at the usual size, and its commands besides `info`, `verify` and `convert`.
DATA = {
    "jpegs": (write_jpegs, sized(2000, 10), ["index --crops", "show"]),
    "flacs": (write_flacs, sized(500, 10), []),
    "json lines": (write_json_lines, sized(50_000, 10), []),
    "parquet text": (write_text_parquet, sized(50_000, 10), []),
    "parquet clicks": (write_clicks, sized(100_000, 100), []),
}


def measure(name, scale, options):
    """Each command's seconds."""
    (write, count, others), found = DATA[name], {}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "data")).mkdir()
        write(folder, count * scale, options)
        os.sync()
        variables = os.environ | {"FEEDLINE_CACHE_DIR": f"{scratch}/cache"}
        for command in ("info", "verify", "convert", *others):
            words = [sys.executable, "-m", "feedline", *command.split(), folder, *["shards"] * (command == "convert")]
            started = time.perf_counter()
            result = subprocess.run(words, cwd=scratch, env=variables, capture_output=True, text=True)
            if result.returncode:
                sys.exit(f"feedline {command} failed on {name}: {result.stderr}")
            found[command] = time.perf_counter() - started
    return found


def main():
    parser = new_parser(__doc__)
    parser.add_argument("data", nargs="*", help=f"any of {', '.join(DATA)}; all by default")
    options = parse(parser)
    for name in chosen(parser, options.data, DATA):
        print(f"{name:16}" + "".join(f"{DATA[name][1] * scale:12,} records" for scale in SCALES))
        runs = [measure(name, scale, options) for scale in SCALES]
        for command in runs[0]:
            print(f"  {command:14}" + "".join(f"{run[command]:18.1f} s" for run in runs), flush=True)


if __name__ == "__main__":
    main()
