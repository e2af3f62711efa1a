"""Times Feedline and every installed peer, turn about, and prints their medians and the ratio.

Each runs in a process of its own. `install_peers.sh` makes the peers' environments.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from reference import RECORD_FORMATS, SHARED, add_common_options

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = {"dali": "dali", "tfdata": "tfdata", "mindspore": "mindspore"}  # the rest share "torch"
IMAGE_PEERS = ["dali", "tfdata", "ffcv", "dataloader", "mindspore", "spdl"]
#: For each of the peers' workloads: Feedline's ways of doing it, and the peers. "/0" means no workers.
CONTESTS = {
    "train": (["train", "train_in_place", *(f"train_{format}" for format in RECORD_FORMATS)], IMAGE_PEERS),
    "eval": (["eval"], IMAGE_PEERS),
    "clicks": (
        ["clicks", "clicks_large", "clicks_tfrecord", "clicks_mindrecord"],
        ["tfdata", "mindspore", "hfdatasets"],
    ),
    "tokens": (["tokens"], ["dataloader", "dataloader/0", "dataloader_numpy", "dataloader_numpy/0", "hfdatasets"]),
    "slow_map": (["slow_map"], ["dataloader"]),
    "trivial_map": (["trivial_map"], ["dataloader", "dataloader/0"]),
}
SHARED_WORKLOADS = ("train", "eval", "clicks")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_GCE_CHECK": "true"}


def commands(workload, options):
    """By name, the command for each contestant."""
    common = ["--images", options.images, "--seconds", options.seconds, "--threads", options.threads]
    ours, peers = CONTESTS[workload]
    found = {f"feedline {name}": [sys.executable, HERE / "workloads.py", name, *common] for name in ours}
    script = SHARED / "bench" / "peers.py" if workload in SHARED_WORKLOADS else HERE / "more_peers.py"
    for entry in peers:
        peer, _, threads = entry.partition("/")
        python = options.peers / ENVIRONMENTS.get(peer, "torch") / "bin" / "python"
        if python.exists() and script.exists():
            found[entry] = [python, script, peer, workload, *common[:-1], threads or options.threads]
        else:
            print(f"Skipping {entry}: it needs {python} and {script}", file=sys.stderr)
    return found


def rate(command):
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | OFFLINE)
    if run.returncode:
        sys.exit(f"{command} failed:\n{run.stderr[-2000:]}")
    return json.loads(run.stdout.splitlines()[-1])["samples_per_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(CONTESTS)}; all by default")
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".peers", help="the peers' environments")
    parser.add_argument("--rounds", type=int, default=3)
    add_common_options(parser)
    options = parser.parse_args()
    for workload in options.workloads or CONTESTS:
        contestants = commands(workload, options)
        rounds = [{name: rate(command) for name, command in contestants.items()} for _ in range(options.rounds)]
        medians = {name: statistics.median(rates[name] for rates in rounds) for name in contestants}
        best = max((value for name, value in medians.items() if not name.startswith("feedline")), default=None)
        print(f"\n{workload}: samples a second, and the ratio to the fastest peer")
        for name, median in medians.items():
            each = " ".join(f"{rates[name]:,}" for rates in rounds)
            print(f"  {name:28}{median:12,.0f}{f'{median / best:7.2f}x' if best else ''}   ({each})", flush=True)


if __name__ == "__main__":
    main()
