"""Opens files that are named one by one: in a text file, in `metadata.jsonl`, or in a Python list."""

import io
import os
import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from feedline.core.errors import DataError, UsageError
from feedline.core.ragged import Array, Ragged, offsets_of
from feedline.core.source import Source
from feedline.formats.common.listing import VirtualPath
from feedline.formats.common.target import HEAD_BYTES, PathLike, Target, absolute, path_in
from feedline.formats.files.archived_folders import unwrapped
from feedline.formats.files.archives import ArchivePath
from feedline.formats.files.classes import classes_of
from feedline.formats.files.ids import Ids
from feedline.formats.files.kinds import AUDIO, VIDEO, Kind, kind_of
from feedline.formats.files.label_sets import LabelSets, separator_in
from feedline.formats.files.labels import LABEL, MISSING, NUMBER, Labelling, LabelTexts
from feedline.formats.files.list_parser import FILE_NAME, WHOLE_FILE, ListFile, parse_range
from feedline.formats.files.loose_files import within
from feedline.formats.files.source import Files, UrlFiles
from feedline.formats.files.table_list import AUDIO_FILEPATH, UNNAMED, TableList
from feedline.formats.text import delimited, jsonl
from feedline.storage.remote.path import RemotePath

Rows: TypeAlias = ListFile | TableList
#: Relative paths without any of these are already as `within` would leave them.
_UNUSUAL_IN_A_PATH = ("\\", "\0", "//", "./")
_FILE_NAME_IN_JSON = re.compile(rf'"{FILE_NAME}"\s*:\s*"([^"]*)"')
_AUDIO_FILEPATH_IN_JSON = re.compile(rf'"{AUDIO_FILEPATH}"\s*:\s*"([^"]*)"')


@dataclass(frozen=True)
class ListOptions:
    """How to read a list that is a file."""

    labelling: Labelling
    encoding: str
    names: Sequence[str] | None = None
    nulls: Mapping[str, Any] | None = None
    quoting: bool | None = None
    #: Whether the files may be named by ids, and the suffix that those lack, if it is given.
    takes_ids: bool = False
    suffix: str | None = None
    path_column: str | None = None


@dataclass
class Listed:
    files: Files
    #: Each file's start and end, if the list gives any.
    ranges: Array | None = None
    #: The header's names for those two.
    range_headings: str = ""


def is_list_of(kind: Kind, target: Target, path_heading: str | None = None) -> bool:
    """Whether most of its first rows name such files, under `path_heading` if that is given. So does a lone file."""
    if target.entries:
        return kind.names(str(path_in(target.entries[0])))
    if target.is_folder or kind_of(target.path.name):
        return not target.is_folder and kind.names(target.path.name)
    start = target.head(target.path)
    # UTF-16 counts here, so that `open` can say what is wrong with it.
    if b"\0" in start and not start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return False
    text = start.replace(b"\0", b"").decode("latin-1").lstrip("\xef\xbb\xbf\xff\xfe")
    if kind is AUDIO and path_heading is None and is_manifest(target):
        return True
    if _is_json(target):
        first = _FILE_NAME_IN_JSON.search(text)
        return target.path.name.endswith("metadata.jsonl") and first is not None and kind.names(first[1])
    if not kind.path_end.search(text) or re.match(r'\s*\[\s*[{"]', text):
        return False
    lines = io.StringIO(text, newline=None).readlines()
    are_files = []
    with suppress(DataError):  # the head may end within a quoted cell
        whole = lines[:-1] if len(start) == HEAD_BYTES and len(lines) > 2 else lines
        table = ListFile(kind, target.path, io.StringIO("".join(whole)))
        if path_heading is not None and table.headings[table.path_at : table.path_at + 1] != [path_heading]:
            return False
        are_files += [False] * table.doubtful_titles
        are_files.extend(map(kind.names, table.column(table.path_at)))
    # Half are enough if the first is one, as in a list with a row of totals.
    return bool(are_files) and 2 * sum(are_files) + are_files[0] > len(are_files)


def is_manifest(target: Target) -> bool:
    """Whether it is NeMo's JSON Lines. One for tarred sounds is not, since it names no loose files."""
    line = target.head(target.path).decode("utf-8-sig", errors="replace").lstrip().partition("\n")[0]
    first = _AUDIO_FILEPATH_IN_JSON.search(line)
    has_sound = first is not None and kind_of(first[1]) in (AUDIO, VIDEO)
    return line.startswith("{") and has_sound and '"shard_id"' not in line


def open_list_file(kind: Kind, target: Target, root: PathLike | None, options: ListOptions) -> Listed:
    """Its paths are relative to `root`, or else to its own folder, and must stay within that."""
    folder = absolute(target.path.parent if root is None else root)
    ids = Ids(kind, unwrapped(folder), options.suffix) if options.takes_ids else None
    with _rows_of(kind, target, options, ids) as table:
        label_at = table.label_column(options.labelling)
        listed, labels = _read_rows(kind, folder, table, label_at, options)
    listed.files.folder = unwrapped(folder, map(listed.files.name, range(min(listed.files.length, 1))))
    if label_at is not None:
        heading = "".join(table.headings[label_at : label_at + 1])
        _label(listed.files, labels, heading, target, options, partial(_classes_in, kind, target, options))
    return listed


def _label(
    files: Files,
    labels: LabelTexts,
    heading: str,
    target: Target,
    options: ListOptions,
    classes_in: Callable[[Path, set[str]], set[str]],
) -> None:
    """The lists of the other splits have a say in the classes, and in whether a cell holds several."""
    classes, separator = options.labelling.classes, options.labelling.separator
    every = own = [text for text in labels.texts if text.lower() not in MISSING]
    if classes is None and (separator or not all(map(NUMBER.fullmatch, own))):
        every = classes_of(target, set(own), classes_in)
    if separator is None and not set(own) <= set(classes or ()):
        separator = separator_in(set(every), heading)
    if isinstance(separator, str):
        texts = ["" if text.lower() in MISSING else text for text in labels.texts]
        files.label_sets = LabelSets.of(texts, every, separator, classes)
        files.labels, files.classes = labels.which, files.label_sets.classes
        return
    files.labels, files.classes = labels.numbered(classes, target.path)
    if classes is None and files.classes:
        files.number_classes(files.classes, files.labels, every)


def open_python_list(
    kind: Kind, items: Sequence[Any], root: PathLike | None, labels: Sequence[Any] | None, labelling: Labelling
) -> Listed:
    """`items` are paths, or tuples that start with one. They are the user's own, so they may lie anywhere."""
    if labels is not None and not _is_one_for_each(labels, len(items)):
        raise UsageError(
            f"labels= needs one label for each of the {len(items)} paths. For a row of values each, use "
            'fl.zip([fl.open(paths), fl.from_arrays({"label": rows})])'
        )
    items = items if labels is None else list(zip(items, labels, strict=True))
    given, texts, ranges = zip(*(_parts_of(kind, item) for item in items), strict=True)
    if isinstance(root, ArchivePath):
        root = unwrapped(root, given[:1])
    start = f"/{root.key}" if isinstance(root, VirtualPath) else root or ""
    paths = [os.path.abspath(os.path.join(start, path)) for path in given]
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    skipped = len(os.path.join(common, ""))
    names = (path[skipped:] for path in paths)
    urls = [path for item in items if isinstance(path := path_in(item), RemotePath)]
    some = urls[0] if urls else root
    folder = some.at(common) if isinstance(some, RemotePath) else Path(common)
    if isinstance(some, ArchivePath):
        folder = some.archive.root / common
    files = UrlFiles(folder, names, kind, urls) if urls else Files(folder, names, kind)
    if labelling.is_wanted and any(text is not None for text in texts):
        if None in texts:
            raise UsageError(f"entry {texts.index(None)} of the list has no label, though others have")
        collected = LabelTexts()
        collected.add(texts)
        files.labels, files.classes = collected.numbered(labelling.classes, folder)
    return Listed(files, np.array(ranges) if kind.has_ranges else None)


def _is_one_for_each(labels: object, count: int) -> bool:
    cells = np.array(labels, object)
    return cells.shape == (count,) and not any(isinstance(cell, list | tuple | set | np.ndarray) for cell in cells)


def _is_json(target: Target) -> bool:
    return target.head(target.path).lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{")


def _has_no_paths(kind: Kind, target: Target) -> bool:
    return not kind.path_end.search(target.head(target.path).replace(b"\0", b"").decode("latin-1"))


def _table(target: Target, options: ListOptions) -> Source:
    if isinstance(target.path, ArchivePath):
        raise UsageError(
            f"{target} cannot be read within an archive: unpack it, or open the folder with metadata=False"
        )
    target, nulls, encoding = replace(target, is_detected=False), options.nulls, options.encoding
    if _is_json(target):
        # Every line is read for its path anyway, so no rare column need be missed.
        return jsonl.open(target, nulls=nulls, full_scan=True, encoding=encoding)
    try:
        return delimited.open(
            target, nulls=nulls, names=options.names, quoting=options.quoting, encoding=encoding, decimal="."
        )
    except (DataError, UsageError) as error:
        if not re.search("skip_lines=|delimiter=|header=", str(error)):
            raise
        raise type(error)(f"{error}. For those options, leave out root= and suffix=, and call read_files") from None


@contextmanager
def _rows_of(
    kind: Kind, target: Target, options: ListOptions, ids: Ids | None = None, needs_paths: bool = True
) -> Iterator[Rows]:
    if _is_json(target) or options.path_column or (options.takes_ids and _has_no_paths(kind, target)):
        table = TableList(kind, target.path, _table(target, options))
        if needs_paths:
            table.find_paths(options.path_column, ids, options.labelling)
        yield table
        return
    try:
        with target.path.open(encoding=options.encoding) as lines:
            yield ListFile(kind, target.path, lines, options.names, options.quoting)
    except UnicodeError as error:
        advice = f"save it as UTF-8, or give encoding= ({error})"
        raise DataError(f"{target.path} is not {options.encoding} text: {advice}") from None


def _read_rows(
    kind: Kind, folder: Path, table: Rows, label_at: int | None, options: ListOptions
) -> tuple[Listed, LabelTexts]:
    range_at = table.range_columns()
    range_headings = " ".join(table.headings[at] for at in range_at if at < len(table.headings))
    others = _other_columns(kind, table, label_at, range_at)
    cells = None
    if others and isinstance(table, ListFile):
        from feedline.formats.files.cell_table import Cells  # only now, so that paths and labels open without Arrow

        cells = Cells(others, table.may_be_quoted)
    names, lengths, labels, bounds = bytearray(), array("q"), LabelTexts(), array("d")
    for numbers, columns in table.chunks([table.path_at, *range_at, *([] if label_at is None else [label_at])]):
        paths = columns[table.path_at]
        data, sizes = _packed_paths(folder, paths, table, numbers)
        names += data
        lengths.frombytes(sizes.tobytes())
        if label_at is not None:
            labels.add(columns[label_at], partial(_describe_row, table, numbers, paths))
        for number, start, end in zip(numbers, *(columns[at] for at in range_at), strict=True) if range_at else ():
            if start and not end and not range_headings:
                raise DataError(f"{table.where(number)} has a start and no end: give both, with 0 for the file's end")
            bounds.extend(parse_range(start, end, table.where(number)) if start or end else WHOLE_FILE)
        if cells is not None:
            cells.add(columns)

    files = Files(folder, Ragged(np.frombuffer(names, np.uint8), offsets_of(lengths)), kind)
    files.path_column = next((name for name, at in others.items() if at == table.path_at), None)
    if isinstance(table, TableList) and others:
        files.annotate(table.source, {name: table.headings[at] for name, at in others.items()})
    elif cells is not None:
        files.annotate(cells.table(options.nulls))
    elif options.nulls and isinstance(table, ListFile):
        raise UsageError(f"nulls= is for a list's other columns, and {table.file} has only paths and labels")
    return Listed(files, np.reshape(bounds, (-1, 2)) if bounds else None, range_headings), labels


def _packed_paths(folder: Path, paths: Sequence[str], table: Rows, numbers: Sequence[int]) -> tuple[bytes, Array]:
    """A chunk's paths from `folder`, joined, and the length of each."""
    at_once = getattr(paths, "packed_paths", None)  # as the columns of `plain_rows` have
    if at_once and (packed := at_once(str(folder), _UNUSUAL_IN_A_PATH)):
        return packed  # type: ignore[no-any-return]
    if "" in (paths := list(paths)):
        raise DataError(f"{table.where(numbers[paths.index('')])} names no file")
    joined = "\n" + "\n".join(paths)
    if any(mark in joined for mark in (*_UNUSUAL_IN_A_PATH, "\n/")):
        for row, path in enumerate(paths):
            try:
                paths[row] = within(folder, path)
            except DataError as error:
                raise DataError(f"{table.where(numbers[row])}: {error}") from None
    try:
        encoded = list(map(os.fsencode, paths))
    except UnicodeEncodeError as error:
        raise DataError(
            f"{_describe_row(table, numbers, paths, paths.index(error.object))} is no file's name"
        ) from None
    return b"".join(encoded), np.fromiter(map(len, encoded), np.int64, len(encoded))


def _describe_row(table: Rows, numbers: Sequence[int], paths: Sequence[str], row: int) -> str:
    return f"{table.where(numbers[row])}: {paths[row]!r}"


def _other_columns(kind: Kind, table: Rows, label_at: int | None, range_at: Sequence[int]) -> dict[str, int]:
    """The columns that are kept as they are, by name. The paths are among them only if there are others."""
    kept = {at: name for at, name in enumerate(table.headings) if name and at != label_at and at not in range_at}
    if isinstance(table, TableList):  # the format has given a name to a column with none
        kept = {at: name for at, name in kept.items() if not UNNAMED.fullmatch(name)}
    if kept.get(table.path_at) == kind.column or kept.keys() == {table.path_at}:
        del kept[table.path_at]
    taken = {kind.column, *([] if label_at is None else [LABEL])}
    columns: dict[str, int] = {}
    for at, heading in kept.items():
        name, copies = heading, 1
        while name in taken or name in columns or (copies > 1 and name in kept.values()):
            copies += 1
            name = f"{heading}_{copies}"
        columns[name] = at
    return columns


def _classes_in(kind: Kind, beside: Target, options: ListOptions, file: Path, known: set[str]) -> set[str]:
    """The class names in another split's list. One that has only numbers, as placeholders often are, has none."""
    target = replace(beside, path=file)
    has_ids = options.takes_ids and _has_no_paths(kind, beside) and file.suffix == beside.path.suffix
    if not (has_ids or _is_json(target) or is_list_of(kind, target)):
        return set()
    with _rows_of(kind, target, replace(options, nulls=None), needs_paths=False) as table:
        # A test split often lacks the column.
        is_lacking = options.labelling.column not in (None, *table.headings)
        label_at = None if is_lacking else table.label_column(options.labelling)
        texts = set() if label_at is None else table.distinct(label_at)
    names = {text for text in texts if text.lower() not in MISSING}
    return names if names & known or not all(map(NUMBER.fullmatch, names)) else set()


def _parts_of(kind: Kind, item: Any) -> tuple[str, str | None, tuple[float, float]]:
    """The path, the label and the range of an item of a Python list."""
    path = f"/{place.key}" if isinstance(place := path_in(item), RemotePath) else os.fspath(place)
    if not isinstance(item, list | tuple):
        return path, None, WHOLE_FILE
    if not kind.has_ranges or len(item) == 2:
        return path, str(item[1]), WHOLE_FILE
    if len(item) != 4:
        raise UsageError(f"{item!r} is not a path, (path, label) or (path, label, start, end)")
    label, start, end = ("" if cell is None else str(cell) for cell in item[1:])
    return path, label or None, parse_range(start, end, repr(item))
