"""Feedline feeds training data to any framework: fast, in exact shares for every rank, and resumable."""

from feedline.combining import concat, mix, zip
from feedline.conversion import convert
from feedline.core.errors import DataError, FeedlineError, UsageError, WorkerError
from feedline.core.ragged import Ragged
from feedline.core.schema import Field
from feedline.dataset import Dataset
from feedline.engine.padding import Padding
from feedline.loader import Loader
from feedline.opening import from_arrays, from_generator, from_items, from_source, open

__version__ = "0.3.0"

__all__ = [
    "DataError",
    "Dataset",
    "FeedlineError",
    "Field",
    "Loader",
    "Padding",
    "Ragged",
    "UsageError",
    "WorkerError",
    "concat",
    "convert",
    "from_arrays",
    "from_generator",
    "from_items",
    "from_source",
    "mix",
    "open",
    "zip",
]
