"""NumPy's files. An array's first axis counts records, and its name is the column's."""

import glob
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import IO, Any

import numpy as np

from feedline.core.arrays import Arrays, as_columns
from feedline.core.columns import Columns, concatenate
from feedline.core.errors import DataError, UsageError
from feedline.core.source import Picks, Source
from feedline.formats.common.target import SPLITS, Target
from feedline.storage.cache.entries import on_disk
from feedline.storage.local.versions import REWRITTEN, Versions
from feedline.storage.remote.client import StoreError

MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK\3\4"
#: The most that DEFLATE can expand its input.
MAX_EXPANSION = 1032
#: More files than this, all smaller than this, may each be one record, unless their names say that they are parts.
FEW_FILES, SMALL_BYTES = 10, 16 << 20
_PART_WORDS = re.compile("(part|shard|chunk|batch|split|rank)[0-9]*|[0-9][-_]of[-_][0-9]", re.IGNORECASE)


def _fits(path: Path, head: bytes) -> bool:
    return head.startswith(MAGIC) or (head.startswith(ZIP_MAGIC) and b".npy" in head[:512])


def detect(target: Target) -> bool:
    return bool(target.matching(_fits))


def open(target: Target) -> Source:
    """Files whose names differ only in their numbers are parts of one column, and others are columns of their own."""
    names_splits = len(files := target.matching(_fits)) == 1 and target.head(files[0]).startswith(ZIP_MAGIC)
    parts: dict[str, list[Any]] = {}
    mapped: list[_MappedFile] = []
    files = files if names_splits else target.chosen(_fits)
    if target.is_detected and (target.is_folder or glob.has_magic(str(target.path))):
        _check_are_parts(target, files)
    numbers: dict[str, list[list[int]]] = {}
    for path in files:
        for name, array in _arrays_in(path, target.head(path), target if names_splits else None, mapped).items():
            parts.setdefault(name, []).append(array)
            numbers.setdefault(name, []).append(list(map(int, re.findall("[0-9]+", path.stem))))
    for (name, own), (other, others) in combinations(numbers.items(), 2):
        if len(own) == len(others) > 1 and own != others and len(own[0]) == len(others[0]):
            raise DataError(f"{target}: the files of {name!r} and {other!r} have other numbers, so rows may not match")
    constants = {name: arrays[0].item() for name, arrays in parts.items() if len(files) == 1 and not arrays[0].ndim}
    parts = {name: arrays for name, arrays in parts.items() if name not in constants} or parts
    try:
        columns: Columns = {
            name: concatenate([as_columns({name: array})[name] for array in arrays]) for name, arrays in parts.items()
        }
        columns = as_columns(columns)
    except UsageError as error:
        raise DataError(f"{target}: {error}") from None
    for file in mapped:
        file.check()
    kept = [column for column in columns.values() if isinstance(column, np.ndarray)]
    mapped = [file for file in mapped if any(np.may_share_memory(file.array, column) for column in kept)]
    source = _MappedArrays(columns, mapped) if mapped else Arrays(columns)
    source.metadata = {name: value for name, value in constants.items() if isinstance(value, int | float | str)}
    return source


def _check_are_parts(target: Target, files: list[Path]) -> None:
    is_numbered = any(letter.isdecimal() for letter in files[0].stem)
    if len(files) <= FEW_FILES or not is_numbered or _PART_WORDS.search(files[0].stem):
        return
    if all(path.stat().st_size < SMALL_BYTES for path in files[: FEW_FILES + 1]):
        raise UsageError(
            f"{target.path} has {len(files)} small files, such as {files[0].name!r}. If each is one record, use "
            f"fl.open({{'x': '*{files[0].suffix}'}}, root={str(files[0].parent)!r}), and map "
            "lambda data: np.load(io.BytesIO(data)) over 'x'. If each holds many rows, give format='numpy'"
        )


class _MappedFile:
    """A memory-mapped `.npy` file. `check` raises if it has been overwritten in place, as `np.save` does."""

    def __init__(self, path: Path) -> None:
        from feedline.storage.local.mmap_guard import Mapping  # only now, since it loads Arrow and Numba

        with on_disk(path) as name:
            self._path, self._versions = path, Versions([path])
            form, self._mapping = np.load(name, mmap_mode="r", allow_pickle=False), Mapping(name)
        self._versions.check(0, is_first_use=True)
        self.array: Any = np.ndarray(form.shape, form.dtype, self._mapping.buffer, form.offset, form.strides)

    def check(self) -> None:
        try:
            if self._mapping.is_truncated:
                raise DataError(REWRITTEN)
            self._versions.check(0)
        except (DataError, OSError):
            # A file that is removed, or replaced by another, stays whole in its mapping.
            if self._mapping.is_truncated or not self._versions.is_replaced(0):
                raise DataError(f"{self._path}: {REWRITTEN}") from None


class _MappedArrays(Arrays):
    def __init__(self, columns: Columns, files: list[_MappedFile]) -> None:
        self.columns, self._files = columns, files

    def __reduce__(self) -> tuple[Any, ...]:
        with self._checked():
            return Arrays, (self.columns,)

    def read(self, picks: Picks, columns: Sequence[str] | None) -> Columns:
        with self._checked():
            return super().read(picks, columns)

    def fingerprint(self) -> str:
        with self._checked():
            return super().fingerprint()

    @contextmanager
    def _checked(self) -> Iterator[None]:
        from feedline.storage.local.mmap_guard import guard

        guard()
        yield
        for file in self._files:
            file.check()


def load(file: IO[bytes], most_bytes: int | None = None) -> Any:
    """An array from a file that holds at most `most_bytes`. Raises ValueError before allocating more."""
    start = file.tell()
    most_bytes = file.seek(0, 2) - file.seek(start) if most_bytes is None else most_bytes
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        shape, _, dtype = read_header(file)
    except Exception as error:  # NumPy parses it as Python, which raises all kinds
        raise ValueError(f"its header is damaged: {error}") from None
    if math.prod(shape) * dtype.itemsize > most_bytes:
        raise ValueError(f"an array shaped {shape} would not fit in it, so it may be truncated")
    file.seek(start)
    return np.lib.format.read_array(file, allow_pickle=False)


def _arrays_in(path: Path, head: bytes, splitting: Target | None, mapped: list[_MappedFile]) -> dict[str, Any]:
    try:
        if not head.startswith(ZIP_MAGIC):
            mapped.append(_MappedFile(path))
            arrays = {_column_name(path.stem): mapped[-1].array}
        else:
            with on_disk(path), path.open("rb") as file, zipfile.ZipFile(file) as archive:
                members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
                most = MAX_EXPANSION * path.stat().st_size
                names = _of_split(list(members), splitting) if splitting else {name: name for name in members}
                arrays = {
                    new: load(archive.open(members[old]), min(members[old].file_size, most))
                    for new, old in names.items()
                }
    except (UsageError, StoreError):
        raise
    except Exception as error:  # NumPy parses its headers as Python, which raises all kinds
        raise DataError(f"{path}, offset 0: it cannot be read as NumPy's format: {error}") from None
    fields = {field: array[field] for array in arrays.values() for field in array.dtype.names or ()}
    return {name: array for name, array in arrays.items() if not array.dtype.names} | fields


def _column_name(stem: str) -> str:
    """Without a part's number or a split's name: both "x_train" and "x-00003" are "x", and "part3" is "part"."""
    stem = _PART_WORDS.sub(lambda match: match[1] or match[0], stem)
    words = [word for word in re.split("[-_.]", stem) if word.lower() not in SPLITS and not word.isdecimal()]
    return "_".join(words).removesuffix("_of") or "data"


def _of_split(names: list[str], target: Target) -> dict[str, str]:
    """Each column's array, where one archive holds "x_train", "x_test" and so on."""
    splits = {name: next((SPLITS[w] for w in re.split("[-_.]", name.lower()) if w in SPLITS), None) for name in names}
    present = sorted({split for split in splits.values() if split})
    if len(present) < 2:
        target.chosen(_fits)  # checks any split against the file's own name
        return {name: name for name in names}
    split = target.required_split(present)
    return {_column_name(name): name for name in names if splits[name] == split}
