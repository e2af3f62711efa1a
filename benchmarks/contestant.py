"""Runs Feedline or one peer on one workload, for as long as `compare.py` asks. A peer needs its own Python."""

import argparse
import importlib
import os
import sys
from pathlib import Path

import recipe_peers
import row_peers
from inputs import image_paths
from reference import SHARED, add_common_options, forever, serve

SHARED_WORKLOADS = ("train", "eval", "cifar", "clicks")


def feedline_batches(options):
    from workloads import WORKLOADS

    os.environ["FEEDLINE_CACHE_DIR"] = f"{options.scratch}/.cache"
    dataset = WORKLOADS[options.workload](options, options.scratch / "data")
    return forever(dataset.loader(workers=options.threads, processes=options.workload.endswith("processes")))


def peer_batches(options):
    if options.workload in recipe_peers.RECIPES:
        return recipe_peers.PEERS[options.name](options.workload, options, options.scratch)
    if options.workload not in SHARED_WORKLOADS:
        return row_peers.PEERS[options.name](options.workload, options.threads, options.scratch)
    sys.path.append(str(SHARED / "bench"))
    shared = importlib.import_module("peers")
    shared.BATCH[options.workload] = options.batch
    shared.jpeg_paths = lambda _: list(map(str, image_paths(options.images)))
    return getattr(shared, options.name)(options, options.scratch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="feedline, or a peer")
    parser.add_argument("workload")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--scratch", type=Path, required=True, help="an empty folder")
    add_common_options(parser)
    options = parser.parse_args()
    serve(iter(feedline_batches(options) if options.name == "feedline" else peer_batches(options)), options.batch)


if __name__ == "__main__":
    main()
