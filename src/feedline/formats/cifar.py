"""CIFAR-10 and CIFAR-100, binary or pickled, unpacked or as downloaded. They are small, so they are loaded whole."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from feedline.core.arrays import Arrays
from feedline.core.errors import DataError
from feedline.core.ragged import Array
from feedline.core.source import Source
from feedline.formats.common import pickles, tar
from feedline.formats.common.listing import listing
from feedline.formats.common.target import Target
from feedline.storage.cache.entries import Cacheable, on_disk

PLANES = (3, 32, 32)
PIXELS = 3 * 32 * 32
#: For each number of classes, each split's files, without ".bin".
BATCHES = {
    10: {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
    100: {"train": ["train"], "test": ["test"]},
}
BATCH_FILES = {
    name + suffix
    for splits in BATCHES.values()
    for names in splits.values()
    for name in names
    for suffix in ("", ".bin")
}
NAMES_OF_100 = ("meta", "fine_label_names.txt")
#: A pickled dict, one of whose first keys is a batch's. The pixels may push the others out of a file's head.
_PICKLED_BATCH = re.compile(rb"(\x80.|\(d).*?((fine|coarse)_labels|batch_label|filenames|data.{,40}numpy)", re.DOTALL)
#: For each column of labels: its key in a pickled batch, and where its names are.
LABELS = {
    10: {"label": ("labels", "batches.meta", "label_names", "batches.meta.txt")},
    100: {
        "coarse_label": ("coarse_labels", "meta", "coarse_label_names", "coarse_label_names.txt"),
        "label": ("fine_labels", "meta", "fine_label_names", "fine_label_names.txt"),
    },
}

Files = dict[str, Callable[[], bytes]]


def _is_archive(path: Path, head: bytes) -> bool:
    return any(
        name.removeprefix("./").startswith(("cifar-10-batches", "cifar-100-")) for name in tar.first_names(head) or ()
    )


def _classes_in(names: Iterable[str]) -> int | None:
    stems = {name.removesuffix(".bin") for name in names}
    return next((count for count, splits in BATCHES.items() if stems & {*splits["train"], *splits["test"]}), None)


def _is_batch(path: Path, target: Target) -> bool:
    """CIFAR-10's names are distinctive. For CIFAR-100's "train" and "test", the content or nearby files decide."""
    if (count := _classes_in([path.name])) != 100:
        return count == 10
    if path.parent.name.startswith("cifar-100") or any(path.with_name(name).is_file() for name in NAMES_OF_100):
        return True
    head, width = target.head(path), len(LABELS[100]) + PIXELS
    if path.suffix != ".bin":
        return bool(_PICKLED_BATCH.match(head))
    return bool(head) and not path.stat().st_size % width and max(head[::width]) < 20 and max(head[1::width]) < 100


def _places(target: Target) -> list[Path]:
    """The folders or archives that hold CIFAR, or the one batch that was named."""
    if target.is_folder:
        nested = [target.path / name for name in target.listing[1] if name.lower().startswith("cifar")]
        found = [
            folder
            for folder in (target.path, *nested)
            if any(name in BATCH_FILES and _is_batch(folder / name, target) for name in listing(folder)[0])
        ]
    else:
        found = [target.path] if not target.entries and _is_batch(target.path, target) else []
    return found or target.matching(_is_archive)


def detect(target: Target) -> bool:
    return bool(_places(target))


def open(target: Target) -> Source:
    found = _places(target) or ([target.path] if target.is_folder else [])
    if len(found) != 1:
        raise DataError(f"{target} holds {len(found)} copies of CIFAR: open the folder or the archive of one")
    is_batch = found[0].name in BATCH_FILES and found[0].is_file()
    files = _files_in(place := found[0].parent if is_batch else found[0], target)
    if is_batch:
        files[found[0].name] = found[0].read_bytes  # a web server lists nothing
    count = _classes_in([found[0].name] if is_batch else files)
    if count is None:
        raise DataError(f"{place} holds none of CIFAR's batches")
    if is_batch:
        target.check_no_split()
    stems = [found[0].stem] if is_batch else BATCHES[count][target.required_split(("train", "test"))]
    batches = [_batch(place, files, name, count) for name in stems]
    source = Arrays({name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]})
    names = {column: _class_names(place, files, *where[1:]) for column, where in LABELS[count].items()}
    source.classes = names["label"]
    source.metadata = {"coarse_classes": names["coarse_label"]} if count == 100 else {}
    return source


def _files_in(place: Path, target: Target) -> Files:
    if not place.is_file():
        return {name: (place / name).read_bytes for name in listing(place)[0]}
    index = tar.index_by_name(place, target.cache)
    return {name: partial(_read_member, index.data, *span) for name, span in index.facts.items()}


def _read_member(archive: Path | Cacheable, start: int, size: int) -> bytes:
    with on_disk(archive) as name, name.open("rb") as file:
        file.seek(start)
        return file.read(size)


def _batch(place: Path, files: Files, name: str, count: int) -> dict[str, Array]:
    columns = LABELS[count]
    if f"{name}.bin" in files:
        content = np.frombuffer(files[f"{name}.bin"](), np.uint8)
        width = len(columns) + PIXELS
        if len(content) % width:
            raise DataError(f"{place / name}.bin, offset {len(content) // width * width}: the file is truncated")
        rows = content.reshape(-1, width)
        pixels = rows[:, len(columns) :]
        labels = dict(zip(columns, rows[:, : len(columns)].T, strict=True))
    elif name in files:
        batch = _unpickled(place / name, files[name](), [key for key, *_ in columns.values()] + ["data"])
        pixels = np.asarray(batch["data"])
        labels = {column: np.asarray(batch[key]) for column, (key, *_) in columns.items()}
    else:
        raise DataError(f"{place / name} is missing")
    is_sound = pixels.dtype == np.uint8 and pixels.shape[1:] == (PIXELS,)
    for values in labels.values():
        is_sound = is_sound and values.shape == pixels.shape[:1] and bool(np.isin(values, np.arange(count)).all())
    if not is_sound:
        raise DataError(f"{place / name}, offset 0: its images or labels are not those of CIFAR-{count}")
    images = np.ascontiguousarray(pixels.reshape(-1, *PLANES).transpose(0, 2, 3, 1))
    return {"image": images} | {column: labels[column].astype(np.int64) for column in sorted(labels, reverse=True)}


def _class_names(place: Path, files: Files, pickled: str, key: str, text: str) -> list[str] | None:
    if text in files:
        return files[text]().decode(errors="replace").split()
    names = _unpickled(place / pickled, files[pickled](), [key])[key] if pickled in files else None
    return (
        [n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names]
        if isinstance(names, list)
        else None
    )


def _unpickled(path: Path, content: bytes, keys: list[str]) -> Any:
    try:
        loaded = pickles.load(content)
        if not isinstance(loaded, dict) or not loaded.keys() >= set(keys):
            raise DataError(f"it is not a dict with the keys {keys}")
    except DataError as error:
        raise DataError(f"{path}, offset 0: {error}") from None
    return loaded
