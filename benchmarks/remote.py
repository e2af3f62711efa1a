"""Times `train` from a real S3 server with 30 ms added to each request, beside local shards and WebDataset.

It runs with the server, the proxy and the loader on all cores, and again with half of the cores for the loader alone,
as if the server were elsewhere. `make seaweedfs` installs the server.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import obstore
import psutil
import workloads
from reference import add_common_options, record

import feedline as fl

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from servers import S3, find_weed, seaweedfs  # noqa: E402
from web import Proxy  # noqa: E402

DELAY_SECONDS = 0.03
RANKS = 4


@contextmanager
def delaying_proxy(endpoint):
    """In a process of its own, so that it takes neither the loader's GIL nor its CPU time."""
    with Proxy(endpoint, DELAY_SECONDS) as proxy:
        (process := multiprocessing.get_context("fork").Process(target=proxy.serve_forever)).start()
        try:
            yield proxy.url
        finally:
            process.kill()


def pin(process, cores):
    for thread in process.threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def epoch(location, threads, **options):
    """Images a second, and a CPU second, from `open` to the last batch."""
    started, used = time.perf_counter(), time.process_time()
    with workloads.train_on(fl.open(location, **options)).loader(workers=threads) as loader:
        count = sum(len(batch["label"]) for batch in loader)
    return count / (time.perf_counter() - started), count / (time.process_time() - used)


def webdataset(urls, threads, options):
    python = options.peers / "torch/bin/python"
    packages = next((options.peers / "wds").glob("lib/*/site-packages"), None)
    if not python.exists() or packages is None:
        return None
    command = [python, HERE / "webdataset_peer.py", packages, str(threads), str(options.seconds), *urls]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["samples_per_s"], None


def compare_speeds(local, url, tar_urls, storage, threads, options):
    rounds = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            remote = {"storage_options": storage, "cache_dir": cache}
            rates = {"local": epoch(local, threads), "first epoch": epoch(url, threads, **remote)}
            rates["cached"] = epoch(url, threads, **remote)
        rounds.append(rates | {"webdataset": webdataset(tar_urls, threads, options)})
    medians = {name: statistics.median(r[name][0] for r in rounds) for name in rounds[0] if rounds[0][name]}
    for name in ("first epoch", "cached") if threads == options.threads and "webdataset" in medians else ():
        record(f"train from S3, {name}", medians[name], "webdataset", medians["webdataset"])
    print(f"\n{threads} worker(s)   images/s  of local  to WebDataset  images a CPU second")
    for name, rate in medians.items():
        to_peer = f"{rate / medians['webdataset']:14.2f}x" if "webdataset" in medians else " " * 15
        own = f"{statistics.median(r[name][1] for r in rounds):21,.0f}" if name != "webdataset" else ""
        print(f"  {name:12}{rate:8,.0f}{rate / medians['local']:10.0%}{to_peer}{own}", flush=True)


def count_bytes(url, storage, proxy, size):
    """Each rank has a cache of its own, as on separate hosts."""
    sent, asked = proxy.sent, len(proxy.request_lines)
    for rank in range(RANKS):
        with tempfile.TemporaryDirectory() as cache:
            for _ in fl.open(url, storage_options=storage, cache_dir=cache).shuffle().shard(rank, RANKS).batch(64):
                pass
    share, requests = (proxy.sent - sent) / size, len(proxy.request_lines) - asked
    print(f"\n{RANKS} ranks fetch {share:.3f}x the dataset in an epoch, in {requests:,} requests")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".peers", help="the peers' environments")
    parser.add_argument("--records", type=int, default=8192)
    parser.add_argument("--shards", type=int, default=18, help="best not a multiple of the ranks")
    parser.add_argument("--rounds", type=int, default=3)
    add_common_options(parser)
    options = parser.parse_args()
    if not find_weed():
        sys.exit("This needs SeaweedFS: run make seaweedfs")

    with tempfile.TemporaryDirectory() as scratch:
        local, tars, served = (Path(scratch, name) for name in ("shards", "tars", "served"))
        served.mkdir()
        os.environ["FEEDLINE_CACHE_DIR"] = f"{scratch}/indexes"
        photos = fl.open(workloads.photographs(options.images)).repeat().take(options.records)
        fl.convert(photos, local, shards=options.shards)
        fl.convert(photos, tars, shards=options.shards, format="webdataset")
        size = sum(path.stat().st_size for path in local.iterdir())
        print(f"{options.records:,} images, {size / 1e6:,.0f} MB in {options.shards} shards")
        with seaweedfs(served) as server, delaying_proxy(server.endpoint) as endpoint:
            url, tar_folder, far = server.upload(local), server.key(server.upload(tars)), S3(endpoint)
            keys = [f"{tar_folder}/{path.name}" for path in sorted(tars.glob("*.tar"))]
            tar_urls = obstore.sign(far.client, "GET", keys, timedelta(hours=1))
            epoch(local, options.threads)
            with Proxy(server.endpoint).running() as counting:
                count_bytes(url, S3(counting.url).options, counting, size)  # which also loads the kernels
            os.sync()
            compare_speeds(local, url, tar_urls, far.options, options.threads, options)
            cores, half = sorted(os.sched_getaffinity(0)), max(options.threads // 2, 1)
            pin(psutil.Process(), cores[:half])
            for child in psutil.Process().children():
                pin(child, cores[half:] or cores)
            compare_speeds(local, url, tar_urls, far.options, half, options)


if __name__ == "__main__":
    main()
