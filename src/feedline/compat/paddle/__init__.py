"""Paddle's readers. A reader is a function of no arguments that starts a pass over some items."""

import sys

from feedline.compat.paddle import common, flowers
from feedline.compat.paddle.common import cluster_files_reader, convert, recordio, split
from feedline.compat.paddle.decorator import (
    ComposeNotAligned,
    batch,
    buffered,
    cache,
    chain,
    compose,
    double_buffer,
    firstn,
    map_readers,
    shuffle,
    xmap_readers,
)
from feedline.compat.paddle.forking import multiprocess_reader
from feedline.compat.paddle.preprocessor import Preprocessor
from feedline.compat.spellings import add_import_paths

__all__ = [
    "ComposeNotAligned",
    "Preprocessor",
    "batch",
    "buffered",
    "cache",
    "chain",
    "cluster_files_reader",
    "common",
    "compose",
    "convert",
    "double_buffer",
    "firstn",
    "flowers",
    "map_readers",
    "multiprocess_reader",
    "recordio",
    "shuffle",
    "split",
    "xmap_readers",
]

_PACKAGES = ("reader", "reader.creator", "dataset", "fluid", "fluid.layers", "fluid.layers.io")
add_import_paths(
    __name__,
    dict.fromkeys(_PACKAGES, sys.modules[__name__])
    | {"reader.decorator": sys.modules[f"{__name__}.decorator"], "dataset.common": common, "dataset.flowers": flowers},
)
