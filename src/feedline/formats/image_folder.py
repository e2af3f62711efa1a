"""A folder of images: flat, or with a subfolder for each class."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from feedline.core.errors import DataError, UsageError, quoted
from feedline.formats.image_files import ImageFiles, is_image_name
from feedline.formats.target import SPLITS, Target, listing


def detect(target: Target) -> bool:
    return target.is_folder and any(_images_in(target.path))


def open(target: Target, labels: bool = True, classes: Sequence[str] | None = None) -> ImageFiles:
    """`labels=False` takes every image at any depth, unlabelled. `classes` fixes the numbering."""
    target.check_no_split()
    if not target.is_folder:
        raise UsageError("an image folder is opened by its own path, not by a list or a glob")
    if not isinstance(labels, bool):
        raise UsageError("a folder's labels are its subfolders: to give your own, open a list of paths")
    folder = target.path
    counts: Counter[str] = Counter()  # by subfolder, in order; "" is the folder itself

    def counted(names: Iterator[str]) -> Iterator[str]:
        for name in names:
            counts[name[: max(name.find("/"), 0)]] += 1
            yield name

    source = ImageFiles(folder, counted(_images_in(folder)))
    filled = [name for name in counts if name]
    if not counts:
        raise DataError(f"{folder} holds no images")
    if not labels or not filled:
        return source
    if counts[""]:
        raise UsageError(
            f"{folder} has {counts['']} image(s) of its own beside folders of them, such as {filled[0]!r}: "
            "move those into a class's folder, or pass labels=False to take all the images unlabelled"
        )
    if classes is None and {name.lower() for name in filled} <= SPLITS.keys():
        raise UsageError(f"{folder} holds the splits {quoted(filled)}: open one, as with split={filled[0]!r}")
    # An empty folder keeps its number, so that a split with no image of some class still agrees with the rest.
    empty = [name for name in listing(folder)[1] if name not in counts and listing(folder / name) == ([], [])]
    source.number_classes(filled + empty, np.repeat(np.arange(len(filled)), list(counts.values())), classes)
    return source


def _images_in(folder: Path, prefix: str = "", above: frozenset[tuple[int, int]] = frozenset()) -> Iterator[str]:
    """Image names at any depth, in sorted order. Links are followed, except back to a folder `above`."""
    status = folder.stat()
    if (identity := (status.st_dev, status.st_ino)) in above:
        return
    files, folders = listing(folder)
    yield from (prefix + name for name in files if is_image_name(name))
    for name in folders:
        yield from _images_in(folder / name, f"{prefix}{name}/", above | {identity})
