"""Times JSON Lines beside Hugging Face's `load_dataset("json")`: to the first shuffled batch, and converting.

Each timing is of a fresh process with an empty cache, reading files that are in the page cache. It is given twice: from
before the library is imported, and from after. `import feedline` leaves Numba and Arrow until they are needed, so both
of Feedline's timings include those. Converting is compared with `load_dataset` alone, which writes Arrow files and,
unlike Feedline, neither checksums nor syncs them. The peer's figure is the better of one process and one for each core.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from reference import BATCH, SCALE_VARIABLE, chosen, new_parser, parse, sized

FILES = 4
#: A virtual machine hands freed pages back to its host within seconds, and a run that comes sooner has them cheaply.
SETTLING_SECONDS = sized(6, 0)
RECORDS = {"web": sized(400_000, 200), "chat": sized(2_000_000, 400)}


def records_of(kind):
    return RECORDS[kind] * int(os.environ[SCALE_VARIABLE])


def write(kind, folder):
    """Web documents of about 2,500 characters with a few fields, or chats of two to four short messages."""
    text, rng = " ".join(topics.values()), np.random.default_rng(0)

    def passage(mean_log):
        start = rng.integers(len(text) - 1)
        return text[start : start + 1 + int(rng.lognormal(mean_log, 0.8))]

    def record(number):
        if kind == "web":
            return {"text": passage(7.5), "url": f"https://example.org/{number}", "score": rng.random()}
        roles = ["user", "assistant"] * int(rng.integers(1, 3))
        return {"messages": [{"role": role, "content": passage(4)} for role in roles], "source": "forum"}

    # Drawing every record afresh would take longer than all the timings.
    bodies = [json.dumps(record(number))[1:] for number in range(sized(5000, 50))]
    for part, numbers in enumerate(np.array_split(np.arange(records_of(kind)), FILES)):
        with (folder / f"part-{part}.jsonl").open("w") as file:
            file.writelines(f'{{"id": {n}, {bodies[n % len(bodies)]}\n' for n in numbers.tolist())
    os.sync()


def with_feedline(folder, scratch, workers):
    """Yields the name of each step as it ends. Converting starts afresh, in a process of its own."""
    import feedline as fl

    yield "import"
    dataset = fl.open(folder, cache_dir=scratch / "cache", progress=False)
    with dataset.shuffle().batch(BATCH).loader(workers, seed=0) as loader:
        assert len(next(iter(loader))["id"]) == BATCH
        assert len(dataset) == records_of(folder.name)
        yield "first batch"


def convert_with_feedline(folder, scratch, workers):
    import feedline as fl

    yield "import"
    dataset = fl.open(folder, cache_dir=scratch / "cache", progress=False)
    assert len(fl.convert(dataset, scratch / "shards", workers=workers, progress=False)) == records_of(folder.name)
    yield "convert"


def with_datasets(folder, scratch, workers):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=str(scratch))
    import datasets

    datasets.disable_progress_bars()
    yield "import"
    files, processes = sorted(map(str, folder.iterdir())), min(workers, FILES) if workers > 1 else None
    dataset = datasets.load_dataset("json", data_files=files, split="train", num_proc=processes)
    assert len(dataset) == records_of(folder.name)
    yield "convert"
    assert len(dataset.shuffle(seed=0, keep_in_memory=True)[:BATCH]["id"]) == BATCH
    yield "first batch"


def time_here(function, folder, scratch, workers):
    started = time.perf_counter()
    steps = globals()[function](Path(folder), Path(scratch), int(workers))
    print(json.dumps({step: time.perf_counter() - started for step in steps}))


def best_of(runs, folder):
    """For each Python and step, the least seconds with and without the import.

    A run is a Python, a function and its workers.
    """
    found = {}
    for python, function, workers in runs:
        time.sleep(SETTLING_SECONDS)
        with tempfile.TemporaryDirectory() as scratch:
            command = [python, __file__, "--child", function.__name__, folder, scratch, str(workers)]
            ended = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        for step, seconds in ended.items():
            found[python, step] = np.minimum(found.get((python, step), np.inf), [seconds, seconds - ended["import"]])
    return found


def main():
    parser = new_parser(__doc__, rounds=1)
    parser.add_argument("kinds", nargs="*", help=f"of {', '.join(RECORDS)}; all by default")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the records")
    options = parse(parser)
    os.environ[SCALE_VARIABLE] = str(options.scale)
    peer = options.peers / "torch/bin/python"
    own_runs = [(sys.executable, function, options.threads) for function in (with_feedline, convert_with_feedline)]
    peer_runs = [(peer, with_datasets, workers) for workers in sorted({1, options.threads}) if peer.exists()]
    for kind in chosen(parser, options.kinds, RECORDS):
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, kind)).mkdir()
            write(kind, folder)
            size = sum(path.stat().st_size for path in folder.iterdir())
            print(f"{kind}: {records_of(kind):,} records, {size / 1e6:.0f} MB")
            # Feedline has one more round, since its first may compile kernels.
            best = best_of(own_runs + (peer_runs + own_runs) * options.rounds, folder)
        for job in ("first batch", "convert"):
            line = f"  {job:12} {{}} {{:6.2f}} s, {{:6.2f}} s after the import"
            print(line.format("Feedline", *(ours := best[sys.executable, job])), flush=True)
            if (theirs := best.get((peer, job))) is not None:
                print(line.format("datasets", *theirs) + ": {:.2f}x, {:.2f}x".format(*theirs / ours))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        time_here(*sys.argv[2:])
    else:
        main()
