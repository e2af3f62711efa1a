"""Times Feedline and every installed peer, turn about, and prints their medians and the ratios.

Each contestant has a process of its own, which is stopped while the others run. `install_peers.sh` makes the peers'
environments.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import inputs
import psutil
from reference import BATCH, RECORD_FORMATS, WARM_UP_SECONDS, add_common_options, record

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = {"dali": "dali", "tfdata": "tfdata", "mindspore": "mindspore"}  # the rest share "torch"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_GCE_CHECK": "true"}
BOTH = ("converted", "in place")
#: SPDL is left to `train` and `eval`, where it is the slowest.
IMAGE_PEERS = ("dali", "tfdata", "ffcv", "dataloader", "mindspore")
RECIPE_PEERS = ("dali", "dataloader", "dataloader_pillow")
EVICTION_SECONDS = 0.5


@dataclass
class Contest:
    """Feedline's `ways` of doing a workload, and the peers. "/0" after a peer means no workers."""

    workload: str
    ways: tuple[str, ...]
    peers: tuple[str, ...]
    images: str = "photographs"
    batch: int = BATCH
    is_cold: bool = False


FORMATS = (*RECORD_FORMATS, "paddle", "parquet", "1 shard", "5,000 shards")
CLICKS = ("converted", "ten times the rows in 100 shards", "5,000 shards", "tfrecord", "mindrecord", "parquet", "numpy")
TOKEN_PEERS = ("dataloader", "dataloader/0", "dataloader_numpy", "dataloader_numpy/0", "hfdatasets")
CONTESTS = {
    "train": Contest("train", (*BOTH, "index --crops", *FORMATS), (*IMAGE_PEERS, "spdl")),
    "eval": Contest("eval", BOTH, (*IMAGE_PEERS, "spdl")),
    "lossy": Contest("train", ("--max-side 500 --quality 90",), ("ffcv_lossy",)),
    **{recipe: Contest(recipe, BOTH, RECIPE_PEERS) for recipe in ("jitter", "randaugment", "simclr")},
    "coco": Contest("coco", BOTH, RECIPE_PEERS, batch=16),
    "cifar": Contest("cifar", ("converted", "arrays", "CIFAR's files"), IMAGE_PEERS[1:], batch=256),
    "thumbnails": Contest("train", BOTH, IMAGE_PEERS, "thumbnails"),
    "12 megapixels": Contest("train", BOTH, IMAGE_PEERS, "camera", batch=8),
    "progressive": Contest("train", BOTH, IMAGE_PEERS, "progressive"),
    "PNG": Contest("train", BOTH, ("dali", "dataloader", "mindspore"), "png"),
    "batch of 1": Contest("train", BOTH, IMAGE_PEERS, batch=1),
    "batch of 1,024": Contest("train", ("converted",), ("dali", "tfdata"), batch=1024),
    "cold cache": Contest("train", BOTH, ("dali", "tfdata", "dataloader"), "distinct", is_cold=True),
    "clicks": Contest("clicks", CLICKS, ("tfdata", "mindspore", "hfdatasets"), batch=1000),
    "tokens": Contest("tokens", ("converted",), TOKEN_PEERS),
    "slow_map": Contest("slow_map", ("processes",), ("dataloader",)),
    "trivial_map": Contest("trivial_map", ("threads",), ("dataloader", "dataloader/0")),
}


class Contestant:
    def __init__(self, command, scratch):
        self.folder, self.runs = Path(tempfile.mkdtemp(dir=scratch)), []
        self._log = self.folder.with_suffix(".log")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*map(str, command), "--scratch", str(self.folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | OFFLINE,
                process_group=0,
            )

    def wait_until_ready(self):
        self._answer()
        os.killpg(self._process.pid, signal.SIGSTOP)

    def run(self, seconds):
        """Notes its samples a second, microseconds of CPU time for each, and megabytes of memory."""
        os.killpg(self._process.pid, signal.SIGCONT)
        self._pull(WARM_UP_SECONDS)
        started, used = time.perf_counter(), self._cpu_seconds()
        rate = self._pull(seconds)
        cores = (self._cpu_seconds() - used) / (time.perf_counter() - started)
        os.killpg(self._process.pid, signal.SIGSTOP)
        self.runs.append((rate, 1e6 * cores / rate, self._peak_bytes() / 1e6))

    def medians(self):
        return tuple(map(statistics.median, zip(*self.runs, strict=True)))

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _pull(self, seconds):
        for member in self._family():  # which starts a new peak
            Path(f"/proc/{member.pid}/clear_refs").write_text("5")
        print(seconds, file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        for line in self._process.stdout:
            if line.startswith("RATE "):
                return float(line.split()[1])
        sys.exit(f"{self._process.args} failed:\n{self._log.read_text()[-2000:]}")

    def _family(self):
        return [parent := psutil.Process(self._process.pid), *parent.children(recursive=True)]

    def _cpu_seconds(self):
        return sum(sum(member.cpu_times()[:4]) for member in self._family())

    def _peak_bytes(self):
        """The peak of the main process, and what each of its workers holds that is not shared."""
        parent, *workers = self._family()
        peak = next(line for line in Path(f"/proc/{parent.pid}/status").read_text().splitlines() if "VmHWM" in line)
        return 1024 * int(peak.split()[1]) + sum(worker.memory_full_info().uss for worker in workers)


def commands(contest, images, options):
    """By name, the command for each contestant."""
    script, common = HERE / "contestant.py", ["--images", images, "--batch", contest.batch, "--threads"]
    found = {
        f"feedline, {way}": [sys.executable, script, "feedline", f"{contest.workload}, {way}", *common, options.threads]
        for way in contest.ways
    }
    for entry in contest.peers:
        peer, _, threads = entry.partition("/")
        python = options.peers / ENVIRONMENTS.get(peer, "torch") / "bin" / "python"
        if python.exists():
            found[entry] = [python, script, peer, contest.workload, *common, threads or options.threads]
        else:
            print(f"Skipping {entry}: it needs {python}", file=sys.stderr)
    return {name: command for name, command in found.items() if any(part in name for part in options.only or [""])}


def run_cold(contestant, images, seconds):
    """Drop its files from the page cache, more often than it could read them all."""
    files = [path for folder in (images, contestant.folder) for path in folder.rglob("*") if path.is_file()]
    files = [
        path for path in files if path.is_relative_to(contestant.folder) and path.stat().st_size > 1 << 20
    ] or files
    done = threading.Event()

    def evict():
        while not done.wait(EVICTION_SECONDS):
            for path in files:
                os.posix_fadvise(descriptor := os.open(path, os.O_RDONLY), 0, 0, os.POSIX_FADV_DONTNEED)
                os.close(descriptor)

    (evictor := threading.Thread(target=evict)).start()
    try:
        contestant.run(seconds)
    finally:
        done.set()
        evictor.join()


def hold(name, options):
    contest = CONTESTS[name]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        images, contestants = inputs.made(contest.images, options.images, Path(scratch)), {}
        for who, command in commands(contest, images, options).items():
            contestants[who] = Contestant(command, scratch)
            stack.callback(contestants[who].stop)
        for contestant in contestants.values():
            contestant.wait_until_ready()
        os.sync()  # or writing the data back would take CPU time from the first runs
        for contestant in list(contestants.values()) * options.rounds:
            run_cold(contestant, images, options.seconds) if contest.is_cold else contestant.run(options.seconds)
    return contestants


def report(name, contestants):
    medians = {who: contestant.medians() for who, contestant in contestants.items()}
    best = max((who for who in medians if not who.startswith("feedline")), key=medians.get, default=None)
    print(f"\n{name:44}{'samples/s':>12}{'ratio':>8}{'CPU us':>10}{'MB':>7}")
    for who, (rate, cpu, memory) in medians.items():
        ratio, each = (
            f"{rate / medians[best][0]:.2f}x" if best else "",
            (f"{run[0]:,.0f}" for run in contestants[who].runs),
        )
        print(f"  {who:42}{rate:12,.0f}{ratio:>8}{cpu:10,.1f}{memory:7,.0f}   ({' '.join(each)})", flush=True)
        if best and who.startswith("feedline"):
            costs = {"cpu": (cpu, medians[best][1]), "memory": (memory, medians[best][2])}
            record(who.replace("feedline", name), rate, best, medians[best][0], **costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contests", nargs="*", help=f"any of: {'; '.join(CONTESTS)}. All by default")
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".peers", help="the peers' environments")
    parser.add_argument("--only", nargs="*", help="the contestants with any of these in their names")
    parser.add_argument("--rounds", type=int, default=3)
    add_common_options(parser)
    parser.set_defaults(seconds=2)
    options = parser.parse_args()
    for name in options.contests or CONTESTS:
        report(name, hold(name, options))


if __name__ == "__main__":
    main()
