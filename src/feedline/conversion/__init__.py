"""`convert`: any dataset to checksummed shards, or to another framework's records."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feedline import opening
from feedline.core.errors import DataError, UsageError, check_choice, check_count
from feedline.core.source import Stream
from feedline.dataset import Dataset
from feedline.engine import rules
from feedline.formats.target import PathLike

WRITTEN_FORMATS = ("feedline", "tfrecord", "mxnet", "paddle", "mindrecord", "webdataset")
MAX_SHARDS = 100_000


def convert(
    source: Any,
    output: PathLike,
    *,
    shards: int | None = None,
    prefix: str = "data",
    shuffle: bool = False,
    seed: int = 0,
    buffer: int = 1000,
    format: str = "feedline",
    workers: int | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Dataset:
    """Write `source` to shards in the folder `output`, and open the result.

    `source` is a Dataset, or anything that `open`, `from_arrays`, `from_items` or `from_generator` takes.
    `buffer` is for shuffling a stream. The progress bar shows on a terminal unless `progress` says otherwise.
    """
    from feedline.conversion.writing import Conversion  # only now, since it loads Arrow and Numba

    check_choice("format", format, WRITTEN_FORMATS)
    if shards is not None and check_count("shards", shards) > MAX_SHARDS:
        raise UsageError(f"shards is over the limit of {MAX_SHARDS:,}")
    if not isinstance(prefix, str) or not prefix or "/" in prefix or "\0" in prefix:
        raise UsageError(f"prefix must be the start of a file's name, not {prefix!r}")
    workers = None if workers is None else check_count("workers", workers, least=0)
    seed = check_count("seed", seed, least=0)
    dataset = _as_dataset(source)
    rules.check_unbatched(dataset.recipe, "convert")
    rules.check_finite(dataset.recipe, "convert")
    if shuffle:
        dataset = dataset.shuffle(buffer if isinstance(dataset.recipe.source, Stream) else None)
    folder = Path(output).expanduser().absolute()
    try:
        written = Conversion(dataset, folder, shards, prefix, seed, workers, overwrite, progress).run(format)
    except OSError as error:
        if hasattr(error, "__notes__"):
            raise  # from the user's own code, and its note names the record
        raise DataError(f"the dataset cannot be written to {folder}: {error}") from error
    return opening.open(folder if format == "feedline" else written, format=format)


def _as_dataset(source: Any) -> Dataset:
    if isinstance(source, Dataset):
        return source
    if isinstance(source, Mapping):
        return opening.from_arrays(source)
    if _is_path(source) or (isinstance(source, list | tuple) and source and _is_path_or_labelled_path(source[0])):
        return opening.open(source)
    return opening.from_items(source) if hasattr(source, "__getitem__") else opening.from_generator(source)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_path_or_labelled_path(entry: Any) -> bool:
    return _is_path(entry) or (isinstance(entry, list | tuple) and len(entry) == 2 and _is_path(entry[0]))
