"""Times Feedline and every installed peer, turn about, and prints their medians and the ratios.

Each contestant has a process of its own, which is stopped while the others run.
"""

import os
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import inputs
import recordings
import results
from contestant import Contestant, python_for, wait_until_ready
from reference import BATCH, RECORD_FORMATS, SCALE_VARIABLE, chosen, new_parser, parse, sized

BOTH = ("converted", "in place")
#: SPDL is left to `train` and `eval`, where it is the slowest.
IMAGE_PEERS = ("dali", "tfdata", "ffcv", "dataloader", "mindspore")
RECIPE_PEERS = ("dali", "dataloader", "dataloader_pillow")
CLIP_PEERS, AUDIO_PEERS = ("dataloader_av", "dataloader_av_threaded"), ("dataloader_scipy", "dataloader_torchaudio")
TOKEN_PEERS = ("dataloader_padded", "dataloader_padded/0", "dataloader_numpy", "dataloader_numpy/0", "hfdatasets")
#: A peer with less than this share of the fastest one's speed runs no further rounds.
CONTENDING = 0.7
EVICTION_SECONDS = 0.5


@dataclass
class Contest:
    """Feedline's `ways` of doing a workload, and the peers. "/0" after a peer means no workers."""

    workload: str
    ways: tuple[str, ...]
    peers: tuple[str, ...]
    inputs: str | None = "photographs"
    batch: int = BATCH
    is_cold: bool = False


FORMATS = (*RECORD_FORMATS, "paddle", "parquet", "1 shard", "5,000 shards")
CLICKS = ("converted", "ten times the rows in 100 shards", "5,000 shards", "tfrecord", "mindrecord", "parquet", "numpy")
PACKINGS = ("converted", "whole documents", "packed anew")
CONTESTS = {
    "train": Contest("train", (*BOTH, "index --crops", *FORMATS), (*IMAGE_PEERS, "spdl")),
    "eval": Contest("eval", BOTH, (*IMAGE_PEERS, "spdl")),
    "lossy": Contest("train", ("--max-side 500 --quality 90",), ("ffcv_lossy",)),
    **{recipe: Contest(recipe, BOTH, RECIPE_PEERS) for recipe in ("jitter", "randaugment", "simclr")},
    "coco": Contest("coco", BOTH, RECIPE_PEERS, batch=16),
    "cifar": Contest("cifar", ("converted", "arrays", "CIFAR's files"), IMAGE_PEERS[1:], None, batch=256),
    "thumbnails": Contest("train", BOTH, IMAGE_PEERS, "thumbnails"),
    "12 megapixels": Contest("train", BOTH, IMAGE_PEERS, "camera", batch=8),
    "12 megapixels, draft": Contest("draft", BOTH, ("dataloader_draft",), "camera", batch=8),
    "progressive": Contest("train", BOTH, IMAGE_PEERS, "progressive"),
    "PNG": Contest("train", BOTH, ("dali", "dataloader", "mindspore"), "png"),
    "batch of 1": Contest("train", BOTH, IMAGE_PEERS, batch=1),
    "batch of 1,024": Contest("train", ("converted",), ("dali", "tfdata"), batch=sized(1024, 128)),
    "cold cache": Contest("train", BOTH, ("dali", "tfdata", "dataloader"), "distinct", is_cold=True),
    "clicks": Contest("clicks", CLICKS, ("tfdata", "mindspore", "hfdatasets"), None, batch=1000),
    "tokens": Contest("tokens", ("converted",), TOKEN_PEERS, None),
    "packed": Contest("packed", PACKINGS, ("litdata", "litdata/0", "mosaic", "mosaic/0"), None, batch=16),
    "packing": Contest(
        "packed", PACKINGS, ("grain_split", "grain_split/0", "grain_whole", "grain_whole/0"), None, batch=16
    ),
    "slow_map": Contest("slow_map", ("processes",), ("dataloader_map",), None),
    "trivial_map": Contest("trivial_map", ("threads",), ("dataloader_map", "dataloader_map/0"), None),
    "clips": Contest("clips", ("in place",), CLIP_PEERS, "videos", batch=8),
    "clips, short groups": Contest("clips", ("in place",), CLIP_PEERS, "videos with short groups", batch=8),
    **{
        f"audio {kind}": Contest("audio", ("threads", "processes"), AUDIO_PEERS, kind, batch=32)
        for kind in recordings.SOUND_FORMATS
    },
}


@contextmanager
def evicting(contestant, images):
    """Drops its files from the page cache, more often than it could read them all."""
    own = [path for path in contestant.folder.rglob("*") if path.is_file() and path.stat().st_size > 1 << 20]
    files, done = own or list(images.iterdir()), threading.Event()

    def evict():
        while not done.wait(EVICTION_SECONDS):
            for path in files:
                os.posix_fadvise(descriptor := os.open(path, os.O_RDONLY), 0, 0, os.POSIX_FADV_DONTNEED)
                os.close(descriptor)

    (evictor := threading.Thread(target=evict)).start()
    try:
        yield
    finally:
        done.set()
        evictor.join()


def hold(contest, options):
    """Feedline's contestants by way and the installed peers by name, with their runs."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        maker = recordings if contest.inputs in recordings.KINDS else inputs
        folder = maker.made(contest.inputs, options.images, Path(scratch)) if contest.inputs else scratch

        def start(name, threads, python=sys.executable):
            job = contest.workload, folder, contest.batch, threads, scratch
            return stack.enter_context(Contestant(name, *job, python))

        ours, peers = {way: start(f"feedline, {way}", options.threads) for way in contest.ways}, {}
        for entry in contest.peers:
            peer, _, threads = entry.partition("/")
            if python := python_for(peer, options.peers):
                peers[entry] = start(peer, int(threads or options.threads), python)
            else:
                print(f"Skipping {entry}: it is not installed in {options.peers}", file=sys.stderr)
        wait_until_ready([*ours.values(), *peers.values()])
        os.sync()  # or writing the data back would take CPU time from the first runs
        contending = list(peers.values())
        for _ in range(options.rounds):
            for contestant in (*ours.values(), *contending):
                with evicting(contestant, folder) if contest.is_cold else nullcontext():
                    contestant.run(options.seconds)
            fastest = max((peer.medians()[0] for peer in contending), default=0)
            contending = [peer for peer in contending if peer.medians()[0] >= CONTENDING * fastest]
    return ours, peers


def measure(name, contest, options):
    """Prints a contest's figures, and saves them if asked to and none of its peers is missing."""
    ours, peers = hold(contest, options)
    rates = {entry: peer.medians()[0] for entry, peer in peers.items()}
    print(f"\n{name:44}{'samples/s':>12}{'ratio':>8}{'CPU us':>10}{'MB':>7}   each round")
    for who, contestant in ({each.name: each for each in ours.values()} | peers).items():
        rate, cpu, memory = contestant.medians()
        ratio = f"{rate / max(rates.values()):.2f}x" if rates else ""
        rounds = " ".join(f"{run[0]:,.0f}" for run in contestant.runs)
        print(f"  {who:42}{rate:12,.0f}{ratio:>8}{cpu:10,.1f}{memory:7,.0f}   {rounds}", flush=True)
    if not peers or len(peers) < len(contest.peers):
        if options.save:
            print("Not saved, since the fastest peer may be one that did not run", file=sys.stderr)
        return
    _, peer_cpu, peer_memory = peers[max(rates, key=rates.get)].medians()
    for way, contestant in ours.items():
        rate, cpu, memory = contestant.medians()
        costs = {"cpu_us": cpu, "peer_cpu_us": peer_cpu, "peak_mb": memory, "peer_peak_mb": peer_memory}
        has_images = contest.inputs not in (None, *recordings.SOUND_FORMATS)
        results.save(options, f"{name}, {way}", rate, rates, has_images, **costs)


def main():
    parser = new_parser(__doc__, seconds=2, rounds=3)
    parser.add_argument("contests", nargs="*", help=f"any of: {'; '.join(CONTESTS)}. All by default")
    parser.add_argument("--ways", nargs="*", help="only these of Feedline's ways, such as converted")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the documents of packed and packing")
    results.add_options(parser)
    options = parse(parser)
    os.environ[SCALE_VARIABLE] = str(options.scale)
    for name in chosen(parser, options.contests, CONTESTS):
        contest = CONTESTS[name]
        ways = tuple(way for way in contest.ways if options.ways is None or way in options.ways)
        measure(name, replace(contest, ways=ways), options)


if __name__ == "__main__":
    main()
