"""Where datasets come from: files, arrays, sequences, generators and users' own sources."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from feedline.core.arrays import Arrays, as_columns
from feedline.core.columns import from_samples
from feedline.core.errors import RowError, UsageError, check_count, each_row
from feedline.core.source import Picks
from feedline.core.user_source import as_source
from feedline.dataset import ColumnNames, Dataset, as_names
from feedline.formats import open_source, takes_columns
from feedline.formats.common.target import Location, PathLike
from feedline.plan.pipeline import Pipeline
from feedline.plan.recipe import Recipe
from feedline.sources.items import Generated, Items, as_sample, check_indexed_by_position


def open(
    path: Location | Mapping[str, PathLike],
    *,
    format: str | None = None,
    columns: ColumnNames | None = None,
    **options: Any,
) -> Dataset:
    """Open files in place, with random access.

    Args:
        path: A file, a folder, a glob, a URL, or a list of files or URLs. Or a folder or a pattern for each column,
            whose files are paired by name.
        format: The format's name. By default it is detected from the content.
        columns: The columns to keep, in this order.
        **options: The format's own, and for any format `split`, `storage_options`, `cache_dir`, `cache_limit`,
            `store_index` and `progress`.

    Example:
        fl.open("imagenet", split="train", columns=["image", "label"])
        fl.open({"image": "images", "mask": "masks"})
    """
    names = None if columns is None else as_names(columns)
    format, source = open_source(path, format, options, names)
    dataset = Dataset(Recipe(source))
    return dataset if names is None or takes_columns(format) else dataset.select(names)


def from_arrays(arrays: Any) -> Dataset:
    """A dataset of columns that you hold. Arrays are not copied, and large h5py and Zarr arrays stay on disk.

    Args:
        arrays: Columns of equal length, by name: arrays, `Ragged`s, or lists of any values.
            Or a table: an Arrow table, a pandas or polars frame, or a Hugging Face dataset.

    Example:
        fl.from_arrays({"x": np.zeros((100, 3)), "label": np.arange(100)})
    """
    return Dataset(Recipe(Arrays(as_columns(arrays))))


def from_items(sequence: Sequence[Any], *, columns: ColumnNames | None = None, thread_safe: bool = False) -> Dataset:
    """A dataset of anything with `len` and `[i]`, such as a list or a PyTorch dataset.

    Args:
        sequence: Its items are dicts, tuples, or single values, which become the column `value`.
        columns: The names of a tuple's parts, or the keys to keep of a dict.
        thread_safe: Lets several threads call `[i]` at once. By default they take turns.

    Example:
        fl.from_items([(0.5, "cat"), (0.25, "dog")], columns=["score", "name"])
    """
    if not (hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")):
        raise UsageError(f"from_items needs len and [i], which {type(sequence).__name__} lacks: use from_generator")
    check_indexed_by_position(sequence)
    names = None if columns is None else as_names(columns)
    lazy = Recipe(Items(sequence, names, thread_safe))
    if type(sequence) not in (list, tuple) or not sequence:
        return Dataset(lazy)
    # A list is in memory already, so its schema can come from all of it.
    try:
        return Dataset(
            Recipe(Arrays(from_samples(each_row(len(sequence), lambda row: as_sample(sequence[row], names)))))
        )
    except RowError as failure:
        raise Pipeline(lazy).blame(failure, Picks.of(range(len(sequence)))) from None


def from_generator(
    callable: Callable[..., Iterable[Any]],
    *,
    columns: ColumnNames | None = None,
    length: int | None = None,
    thread_safe: bool = False,
) -> Dataset:
    """A stream: a dataset whose items come only in order. Items are as for `from_items`.

    Args:
        callable: Starts the stream anew for each pass, and must give the same items on every rank. If it has an
            `epoch` parameter, it is given the epoch.
        columns: The names of a tuple's parts, or the keys to keep of a dict.
        length: The number of items, if you know it. It is checked.
        thread_safe: Lets the generator run while your maps do. By default they take turns.

    Example:
        fl.from_generator(lambda: ({"x": x} for x in range(100)), length=100)
    """
    if not hasattr(callable, "__call__"):  # noqa: B004 (the parameter's name is part of the API)
        raise UsageError("from_generator takes the function itself, not its result, so that each epoch can call it")
    names = None if columns is None else as_names(columns)
    length = None if length is None else check_count("length", length, 0)
    return Dataset(Recipe(Generated(callable, names, length, thread_safe)))


def from_source(source: Any) -> Dataset:
    """A dataset of a source that you wrote, which reads many records in one call.

    Args:
        source: An object with `length`, `schema`, `read` and `fingerprint`, as `feedline.extend.Source` describes.
            One thread at a time calls it, unless its `thread_safe` is true.

    Example:
        fl.from_source(MyTable("clicks.db")).shuffle().batch(256)
    """
    return Dataset(Recipe(as_source(source)))
