"""Images named one by one: in a Python list, or in a text file with a path and a label on each line."""

import csv
import os
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from feedline.core.errors import DataError, UsageError, quoted
from feedline.formats.image_files import SUFFIXES, ImageFiles, is_image_name, within
from feedline.formats.target import Target

SEPARATORS = "\t;,|"
LABEL_HEADINGS = frozenset({"label", "labels", "class", "target", "category"})
MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null"})
_PATH_END = re.compile(rf"(?:{'|'.join(map(re.escape, SUFFIXES))})(?=[\"'\s{SEPARATORS}]|$)", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?", re.IGNORECASE)
_SEVERAL_NUMBERS = re.compile(r"[-+0-9.]+(?:[ ,]+[-+0-9.]+)+")

Entry = tuple[str, str | None]  # a path, and its label as text


def detect(target: Target) -> bool:
    if target.entries:
        first = target.entries[0]
        return is_image_name(str(first[0] if isinstance(first, list | tuple) else first))
    if target.is_folder or is_image_name(target.path.name):
        return not target.is_folder
    start = target.head(target.path)
    # UTF-16 counts here, so that `open` can say what is wrong with it.
    is_text = b"\0" not in start or start.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = start.replace(b"\0", b"").decode("latin-1")
    return is_text and not text.lstrip("\xef\xbb\xbf \r\n").startswith("{") and bool(_PATH_END.search(text))


def open(
    target: Target,
    root: str | os.PathLike[str] | None = None,
    labels: Sequence[Any] | None = None,
    classes: Sequence[str] | None = None,
    encoding: str = "utf-8-sig",
) -> ImageFiles:
    """Paths are relative to `root`. For a file that is its own folder by default, and they must stay within it."""
    target.check_no_split()
    if not target.entries and not is_image_name((file := target.path).name):
        if labels is not None:
            raise UsageError("labels= is for a Python list of paths: a file has its own")
        folder = Path(os.path.abspath(file.parent if root is None else root))
        try:
            with file.open(encoding=encoding) as lines:
                return _gather(folder, _entries_in_text(file, lines, folder), classes)
        except UnicodeError as error:
            raise DataError(f"{file} is not {encoding} text: save it as UTF-8, or give encoding= ({error})") from None
    items = target.entries or [target.path]
    if labels is not None and (np.ndim(labels) != 1 or len(labels) != len(items)):
        raise UsageError(f"labels= needs one label for each of the {len(items)} paths")
    pairs = items if labels is None else zip(items, labels, strict=True)
    entries = [(os.fspath(p[0]), str(p[1])) if isinstance(p, list | tuple) else (os.fspath(p), None) for p in pairs]
    paths = [os.path.abspath(os.path.join(root or "", path)) for path, _ in entries]
    folder = Path(os.path.commonpath([os.path.dirname(path) for path in paths]))
    skipped = len(os.path.join(folder, ""))
    return _gather(folder, ((path[skipped:], label) for path, (_, label) in zip(paths, entries, strict=True)), classes)


def _gather(folder: Path, entries: Iterable[Entry], classes: Sequence[str] | None) -> ImageFiles:
    numbers: dict[str | None, int] = {}
    which = array("q")

    def paths() -> Iterator[str]:
        for path, label in entries:
            which.append(numbers.setdefault(label, len(numbers)))
            yield path

    source = ImageFiles(folder, paths())
    names = [name for name in numbers if name is not None]
    if not names:
        return source
    if None in numbers:
        raise UsageError(f"entry {which.index(numbers[None])} of the list has no label, though others have")
    values = [_number(name) for name in names]
    is_number = np.array([value is not None for value in values])[which]
    if (classes is not None and set(names) <= set(classes)) or is_number.mean() < 0.5:
        source.number_classes(names, np.asarray(which), classes)
    elif not is_number.all():
        raise DataError(
            f"{folder}: the label {names[values.index(None)]!r} is a name, and most are numbers: "
            "correct it, or list them all in classes="
        )
    else:
        are_whole = all(value == int(value) and abs(value) < 1 << 63 for value in filter(None, values))
        source.labels = np.array(list(map(int if are_whole else float, values)))[which]  # type: ignore[arg-type]
        source.classes = None if classes is None else list(classes)
    return source


def _number(label: str) -> Decimal | None:
    return Decimal(label) if _NUMBER.fullmatch(label) else None


def _entries_in_text(file: Path, lines: Iterable[str], folder: Path) -> Iterator[Entry]:
    filled = ((number, line.strip(" \n\xa0")) for number, line in enumerate(lines, 1) if _has_content(line))
    heading = ""
    for first in filled:
        if _PATH_END.search(first[1]):
            break
        heading = first[1]  # the last line above the data, whatever titles come before it
    else:
        raise DataError(f"{file} names no image files")

    separator = _separator_of(first[1])
    cells = _cells(first[1], separator)
    path_at = next((at for at, cell in enumerate(cells) if is_image_name(cell)), 0)
    headings = _cells(heading, separator)
    label_at = _label_column(file, cells, path_at, headings)
    width = max(len(cells), len(headings))
    for number, line in chain([first], filled):
        if line == heading:
            continue  # files that were joined repeat it
        row = _cells(line, separator)
        path = row[path_at] if path_at < len(row) else ""
        label = None if label_at is None else row[label_at] if label_at < len(row) else ""
        if not is_image_name(path) or len(row) > width:
            raise DataError(f"{file}, line {number}: {line!r} is not laid out like line {first[0]}, {first[1]!r}")
        if label is not None and label.lower() in MISSING:
            raise DataError(f"{file}, line {number}: {path!r} has no label")
        if label is not None and _SEVERAL_NUMBERS.fullmatch(label):
            raise DataError(f"{file}, line {number}: the label {label!r} is several numbers, or has a decimal comma")
        yield within(folder, os.fsdecode(path.encode()), f"{file}, line {number}"), label


def _has_content(line: str) -> bool:
    return bool(line.strip(f'{SEPARATORS} "\n\xa0\x1a'))


def _separator_of(line: str) -> str | None:
    """The separator beside the first path in `line`, or None for spaces."""
    match = _PATH_END.search(line)
    assert match is not None
    after = line[match.end() :].lstrip("\"' ")
    beside = after[:1] or next((mark for mark in SEPARATORS if mark in line), "")
    return beside if beside and beside in SEPARATORS else None


def _cells(line: str, separator: str | None) -> list[str]:
    if separator is None:  # paths may hold spaces, so split only where the last one ends
        end = max((match.end() for match in _PATH_END.finditer(line)), default=len(line))
        cells = [line[:end].lstrip("\"'"), line[end:].strip("\"' \t")]
    elif '"' in line:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator)
    cells = [cell.strip() for cell in cells]
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]


def _label_column(file: Path, cells: list[str], path_at: int, headings: list[str]) -> int | None:
    named = [at for at, heading in enumerate(headings) if heading.lower() in LABEL_HEADINGS and at != path_at]
    others = [at for at, cell in enumerate(cells) if cell and at != path_at]
    if len(named) == 1 or len(others) < 2:
        return next(iter(named if len(named) == 1 else others), None)
    raise DataError(f"{file} has the columns {quoted(headings or cells)}: head the one with the labels 'label'")
