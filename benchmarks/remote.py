"""Times `train` from a real S3 server with 30 ms added to each request, beside local shards and WebDataset.

It runs with the server, the proxy and the loader on all cores, and again with half of the cores for the loader alone,
as if the server were elsewhere. `make seaweedfs` installs the server.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import inputs
import obstore
import psutil
import results
import workloads
from contestant import Contestant, python_for
from reference import BATCH, TEST_SERVERS, new_parser, parse, sized

import feedline as fl
from feedline.storage.remote.requests import PIECE_BYTES

sys.path.append(str(TEST_SERVERS))

from servers import S3, find_weed, seaweedfs
from web import Proxy

DELAY_SECONDS = 0.03
RANKS = 4
#: The peer of each kind of epoch. WebDataset is timed in its steady state, once its workers have started.
PEERS = {"first epoch": "webdataset", "cached": "webdataset_cached"}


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


def download_seconds(url, storage):
    """The CPU time that obstore and the kernel alone need to put these objects on the disk."""
    store, used = obstore.store.from_url(url, client_options={"allow_http": True}, **storage), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        for number, listed in enumerate(store.list().collect()):
            with open(Path(folder, str(number)), "wb", buffering=0) as file:
                file.writelines(store.get(listed["path"]).stream(PIECE_BYTES))
        return time.process_time() - used


def peer_rates(listing, threads, options):
    """By way, where WebDataset is installed. Each is launched once, since a stopped one would lose its connections."""
    rates = {}
    for way in options.ways:
        if python := python_for(peer := PEERS[way], options.peers):
            with Contestant(peer, "train", listing, BATCH, threads, listing, python) as contestant:
                contestant.wait_until_ready()
                os.sync()
                for _ in range(options.rounds):
                    contestant.run(options.seconds)
            rates[way] = contestant.medians()[0]
    return rates


def compare_speeds(local, url, listing, storage, threads, options):
    rounds, downloads = [], []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            remote = {"storage_options": storage, "cache_dir": cache}
            rates = {"local": epoch(local, threads), "first epoch": epoch(url, threads, **remote)}
            rounds.append(rates | {"cached": epoch(url, threads, **remote)})
        downloads.append(download_seconds(url, storage))
    medians = {way: [statistics.median(each[way][n] for each in rounds) for n in range(2)] for way in rounds[0]}
    peers = peer_rates(listing, threads, options)
    print(f"\n{threads} worker(s)   images/s  of local  a CPU second  WebDataset   ratio")
    for way, (rate, for_cpu) in medians.items():
        beside = f"{peers[way]:12,.0f}{rate / peers[way]:7.2f}x" if way in peers else ""
        print(f"  {way:12}{rate:8,.0f}{rate / medians['local'][0]:10.0%}{for_cpu:14,.0f}{beside}", flush=True)
    loading, downloading = options.records / medians["local"][1], statistics.median(downloads)
    bound = f"a first epoch that has no core to spare runs at {loading / (loading + downloading):.0%} or less"
    print(f"  A local epoch takes {loading:.2f} s of CPU and a bare download {downloading:.2f} s, so {bound}")
    return {way: (medians[way][0], {PEERS[way]: rate}) for way, rate in peers.items()}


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
    parser = new_parser(__doc__, seconds=2, rounds=3)
    parser.add_argument("--records", type=int, default=sized(8192, 576))
    parser.add_argument("--shards", type=int, default=sized(18, 5), help="best not a multiple of the ranks")
    parser.add_argument("--ways", nargs="*", choices=PEERS, default=list(PEERS), help="those to time WebDataset for")
    parser.add_argument("--brief", action="store_true", help="only the speeds on all cores")
    parser.add_argument("--apart", action="store_true", help="only the speeds with the server on cores of its own")
    results.add_options(parser)
    options = parse(parser)
    if not find_weed():
        sys.exit("This needs SeaweedFS: run make seaweedfs")

    with tempfile.TemporaryDirectory() as scratch:
        local, tars, served, listing = (Path(scratch, name) for name in ("shards", "tars", "served", "listing"))
        served.mkdir()
        listing.mkdir()
        os.environ["FEEDLINE_CACHE_DIR"] = f"{scratch}/indexes"
        images = inputs.made("photographs", options.images, Path(scratch))
        photos = fl.open(workloads.labelled(images)).repeat().take(options.records)
        fl.convert(photos, local, shards=options.shards)
        if options.ways:
            fl.convert(photos, tars, shards=options.shards, format="webdataset")
        size = sum(path.stat().st_size for path in local.iterdir())
        print(f"{options.records:,} images, {size / 1e6:,.0f} MB in {options.shards} shards")
        with seaweedfs(served) as server, delaying_proxy(server.endpoint) as endpoint:
            url, tar_folder, far = server.upload(local), server.key(server.upload(tars)), S3(endpoint)
            keys = [f"{tar_folder}/{path.name}" for path in sorted(tars.glob("*.tar"))]
            (listing / "urls.txt").write_text("\n".join(obstore.sign(far.client, "GET", keys, timedelta(hours=1))))
            for location, storage in ((local, {}), (url, {"storage_options": far.options})):  # to load the kernels
                with tempfile.TemporaryDirectory() as cache:
                    workloads.train_on(fl.open(location, cache_dir=cache, **storage)).loader().peek()
            os.sync()
            if not options.apart:
                for way, rates in compare_speeds(local, url, listing, far.options, options.threads, options).items():
                    results.save(options, f"train from S3, {way}", *rates)
                if options.brief:
                    return
                with Proxy(server.endpoint).running() as counting:
                    count_bytes(url, S3(counting.url).options, counting, size)
                os.sync()
            cores, half = sorted(os.sched_getaffinity(0)), max(options.threads // 2, 1)
            pin(psutil.Process(), cores[:half])
            for child in psutil.Process().children():
                pin(child, cores[half:] or cores)
            compare_speeds(local, url, listing, far.options, half, options)


if __name__ == "__main__":
    main()
