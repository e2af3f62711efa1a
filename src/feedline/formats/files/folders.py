"""A folder of files of one kind: flat, or with a subfolder for each class."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from feedline.core.errors import DataError, UsageError
from feedline.core.ragged import offsets_of
from feedline.formats.common.listing import listing
from feedline.formats.common.target import Target
from feedline.formats.files.classes import class_folders, classes_of, is_empty
from feedline.formats.files.kinds import CAPTION, IMAGE, Kind, kind_of
from feedline.formats.files.layouts import (
    check_are_classes,
    check_no_dataset_within,
    check_no_masks_among,
    inputs_among,
)
from feedline.formats.files.loose_files import FILES_TRIED
from feedline.formats.files.source import Files

#: With more images than this for each sound or video, a folder counts as one of images.
MAX_COVERS_FOR_A_FILE = 4


@dataclass
class Others:
    """What lies in a folder besides the files that are looked for."""

    counts: Counter[Kind | None] = field(default_factory=Counter)
    texts: list[str] = field(default_factory=list)

    def add(self, name: str) -> None:
        if CAPTION.names(name):
            self.texts.append(name)
        else:
            self.counts[kind_of(name)] += 1


def open_folder(
    kind: Kind,
    target: Target,
    labels: bool,
    classes: Sequence[str] | None,
    found: Iterable[str] | None = None,
    find: Callable[[Path], Iterator[str]] | None = None,
    is_annotated: bool = False,
    others: Others | None = None,
) -> Files:
    """`labels=False` takes every file at any depth, unlabelled. `classes` fixes the numbering.

    Folders of frames pass `found`, the names of this folder's videos, and `find`, which lists any folder's.
    A folder that `is_annotated` by a metadata file need not be one of classes, and then has no labels.
    `others` is told of the rest of its files.
    """
    target.check_no_split()
    if not target.is_folder:
        raise UsageError(f"a folder of {kind.column} files is opened by its own path, not by a list or a glob")
    if not isinstance(labels, bool):
        raise UsageError("a folder's labels are its subfolders: to give your own, open a list of paths")
    folder, find = target.path, find or partial(names_in, kind)
    counts: Counter[str] = Counter()  # by subfolder, in order; "" is the folder itself

    def counted(names: Iterable[str]) -> Iterator[str]:
        for name in names:
            counts[name[: max(name.find("/"), 0)]] += 1
            yield name

    others = others or Others()
    source = Files(folder, counted(names_in(kind, folder, others) if found is None else found), kind)
    if target.is_detected and kind is IMAGE:
        _check_not_covers(folder, counts.total(), others.counts)
    filled = [name for name in counts if name]
    if not counts:
        raise DataError(f"{folder} holds no {kind.column} files")
    if not labels or (is_annotated and classes is None and (counts[""] or inputs_among(filled) is not None)):
        return source
    if filled and classes is None:
        check_are_classes(folder, filled, find)
    if kind is IMAGE and classes is None and not is_annotated:
        check_no_masks_among(folder, list(map(source.name, range(min(source.length, FILES_TRIED)))))
    if not filled:
        return source
    if counts[""]:
        raise UsageError(
            f"{folder} has {counts['']} {kind.column} file(s) of its own beside folders of them, "
            f"such as {filled[0]!r}: move those into a class's folder, or pass labels=False to take them all unlabelled"
        )
    if classes is None:
        empty = [name for name in listing(folder)[1] if name not in counts and is_empty(folder / name)]
        classes = classes_of(target, {*filled, *empty}, partial(class_folders, find))
        if not is_annotated:
            firsts = offsets_of(list(counts.values()))[:-1]
            check_no_dataset_within(folder, list(map(source.name, firsts)), classes)
    source.number_classes(filled, np.repeat(np.arange(len(filled)), list(counts.values())), classes)
    return source


def _check_not_covers(folder: Path, images: int, others: Counter[Kind | None]) -> None:
    """Refuse to guess if the images may be cover art or thumbnails. A stray video among many photographs is fine."""
    for other, count in others.items():
        if other and images <= MAX_COVERS_FOR_A_FILE * count:
            raise UsageError(
                f"{folder} holds {images} image file(s) and {count} {other.column} file(s): "
                f"choose with format='{other.column}_folder' or format='image_folder'"
            )


def names_in(
    kind: Kind,
    folder: Path,
    others: Others | None = None,
    prefix: str = "",
    above: frozenset[tuple[int, int]] = frozenset(),
) -> Iterator[str]:
    """Its files' names at any depth, in sorted order. Links are followed, unless they lead to a folder `above`.

    `others` is told of the rest of its files.
    """
    status = folder.stat()
    if (identity := (status.st_dev, status.st_ino)) in above:
        return
    files, folders = listing(folder)
    for name in files:
        if kind.names(name):
            yield prefix + name
        elif others is not None:
            others.add(prefix + name)
    for name in folders:
        yield from names_in(kind, folder / name, others, f"{prefix}{name}/", above | {identity})
