"""Indexes a CSV file. Its first row is kept apart, so that one index serves whether or not that is a header."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from feedline.core.errors import DataError, UsageError, check_choice, check_count
from feedline.core.ragged import Array
from feedline.formats.common.records import bytes_of
from feedline.formats.common.suffixes import suffix_of
from feedline.formats.text import csv_scan
from feedline.formats.text.files import NOT_UTF8, checked_encoding, expand_to_utf8
from feedline.formats.text.kinds import TEXT
from feedline.formats.text.records import FAULT, LINE, LINE_NUMBER, SIZE, START, scan_records
from feedline.storage.cache.indexes import Building, Index, IndexCache

MAX_COLUMNS = 1 << 16
STRAY_QUOTE = "a quoted cell does not end with its quote. If quotes are ordinary characters here, give quoting=False"
_DELIMITERS = ",\t;|"
#: A first line such as `sep=;` tells Excel the delimiter.
_EXCEL_SEPARATOR = re.compile(rb'(?:\xef\xbb\xbf)?"?sep=([,;|\t])"?[\r\n]', re.IGNORECASE)
_FIRST_LINE_BYTES, _COMPARED_LINES = 1 << 16, 20


class Dialect(NamedTuple):
    #: Empty if each file's name and first line are to decide.
    delimiter: str
    #: None if the user has not said. Quotes then count, unless a TSV file reads as well without them.
    quoting: bool | None
    skip_lines: int
    encoding: str
    #: If so, a comma or a tab in the first line does not show which the delimiter is.
    has_one_column: bool
    #: None if the user has not said. It is then a point, but a column of decimal commas among semicolons is noted.
    decimal: str | None
    keeps_empty_rows: bool

    @staticmethod
    def checked(
        delimiter: Any,
        quoting: bool | None,
        skip_lines: int,
        encoding: str,
        names: Any,
        decimal: str | None,
        keep_empty_rows: bool,
    ) -> "Dialect":
        if decimal is not None:
            check_choice("decimal", decimal, (".", ","))
        if delimiter is not None and not (isinstance(delimiter, str) and re.fullmatch(r"[\1-\t -!#-~]", delimiter)):
            raise UsageError(f"delimiter must be one ASCII character, such as ';', not {delimiter!r}")
        are_names = isinstance(names, list | tuple) and all(isinstance(name, str) and name for name in names)
        if names is not None and not (are_names and 0 < len(set(names)) == len(names)):
            raise UsageError(f"names must be a list with a different name for each column, not {names!r:.200}")
        skip_lines, is_single = check_count("skip_lines", skip_lines, 0), len(names or ()) == 1
        quoting = None if quoting is None else bool(quoting)
        return Dialect(
            delimiter or "", quoting, skip_lines, checked_encoding(encoding), is_single, decimal, bool(keep_empty_rows)
        )


def csv_indexes(cache: IndexCache, paths: Sequence[Path], dialect: Dialect) -> list[Index]:
    kind = " ".join(["csv", dialect.delimiter.encode().hex(), *map(str, dialect[1:])])
    return cache.get(kind, paths, partial(_index, dialect))


def parse(text: Any, delimiter: str, quoting: bool, width: int, options: Any) -> Any:
    """A table of rows that each have `width` cells. Its columns are named by their numbers."""
    names, size = _numbers(width), min(len(text) + 1, 2**31 - 1)
    reading = csv.ReadOptions(use_threads=False, block_size=size, column_names=names)
    parsing = csv.ParseOptions(
        delimiter=delimiter, quote_char=quoting and '"', newlines_in_values=True, ignore_empty_lines=False
    )
    return csv.read_csv(pa.BufferReader(pa.py_buffer(text)), reading, parsing, options)


def _numbers(count: int) -> list[str]:
    return list(map(str, range(count)))


def _delimiter(path: Path, start: bytes, dialect: Dialect) -> str:
    """A tab in a ".tsv". Otherwise it is whichever the first line has outside quotes, or else the usual one."""
    suffix, usual = suffix_of(path.name), ";" if dialect.decimal == "," else ","
    if suffix == ".tsv" or dialect.has_one_column:
        return usual if suffix == ".csv" else "\t"
    text = re.sub(rb'"[^"]*"', b"-", start).lstrip(b"\xef\xbb\xbf \r\n")
    first, *others = list(filter(bytes.strip, text.splitlines()[:_COMPARED_LINES])) or [b""]
    counts = {mark: count for mark in _DELIMITERS if (count := first.count(mark.encode()))}
    if len(counts) > 1 and dialect.decimal == ",":
        counts.pop(",", None)
    if len(counts) < 2:
        return next(iter(counts), usual)
    # A heading may have another mark in it, but then the rows do not all have as many. The last line may be cut off.
    rivals = [
        mark for mark in counts if all(line.count(mark.encode()) == counts[mark] for line in others[:-1] or others)
    ]
    if suffix == ".csv" and max(counts, key=counts.__getitem__) == "," and set(rivals) <= {","}:
        return ","
    one, other, *_ = counts
    raise UsageError(f"the first line of {path} has both {one!r} and {other!r}: give its delimiter=")


def _index(dialect: Dialect, building: Building) -> Index:
    expand_to_utf8(building, dialect.encoding)
    data, path = bytes_of(building), building.original
    at = csv_scan.skip_lines(data, dialect.skip_lines) if dialect.skip_lines else 0
    start = bytes(data[at : at + _FIRST_LINE_BYTES])
    if b"\0" in start[:8]:
        raise DataError(f"{path} is not UTF-8 text: {NOT_UTF8}")
    if stated := _EXCEL_SEPARATOR.match(start):
        dialect = dialect._replace(delimiter=dialect.delimiter or stated[1].decode(), skip_lines=dialect.skip_lines + 1)
        at = csv_scan.skip_lines(data, dialect.skip_lines)
    delimiter = dialect.delimiter or _delimiter(path, start, dialect)
    quoting = dialect.quoting is not False
    syntax = csv_scan.Syntax(ord(delimiter), quoting, ord(dialect.decimal or "."), not dialect.keeps_empty_rows)
    find = partial(csv_scan.find_rows, data, syntax)

    def scan_first(width: int) -> tuple[Array, Array, Array]:
        kinds, state = np.zeros(width, np.int64), np.array([at, dialect.skip_lines + 1, 0, 0, 0])
        table = np.zeros((4, 1), np.int64)
        find(kinds, state, table)
        return kinds, state, table[:, 0]

    width = int(scan_first(0)[1][csv_scan.CELLS])
    first_kinds, state, first = scan_first(min(width, MAX_COLUMNS))
    if first[FAULT]:
        cause = STRAY_QUOTE if first[FAULT] == csv_scan.STRAY_QUOTE else f"it has more than {MAX_COLUMNS:,} cells"
        raise DataError(f"{path}, line {first[LINE]}: {cause}")
    kinds, after_first = np.zeros(width, np.int64), state.copy()
    index = scan_records(building, partial(find, kinds, state), has_faults=True)
    if not width:
        return index
    as_text = csv.ConvertOptions(column_types=dict.fromkeys(_numbers(width), pa.string()))
    try:
        cells = parse(
            bytes(data[first[START] :][: first[SIZE]]).rstrip(b"\r\n") + b"\n", delimiter, quoting, width, as_text
        )
    except pa.ArrowInvalid:
        raise DataError(f"{path}, line {first[LINE]}: it is not UTF-8: {NOT_UTF8}") from None
    own = dict(zip(("starts", "sizes", "lines", "faults"), first.tolist(), strict=True))
    index.arrays = {name: np.insert(array, 0, own[name]) for name, array in index.arrays.items()}
    has_spare_lines = state[LINE_NUMBER] - first[LINE] > len(index.arrays["starts"])
    if delimiter == "\t" and dialect.quoting is None and has_spare_lines:
        _check_quotes_join_no_rows(building, index, syntax, width)
    index.facts = {"delimiter": delimiter, "first": [column[0].as_py() for column in cells.columns]}
    index.facts |= {"first_kinds": first_kinds.tolist(), "kinds": kinds.tolist()}
    if delimiter == ";" and dialect.decimal is None and (is_text := kinds & TEXT > 0).any():
        with_commas = np.zeros(width, np.int64)
        scan_records(
            building, partial(csv_scan.find_rows, data, syntax._replace(point=ord(",")), with_commas, after_first)
        )
        index.facts["decimal_commas"] = np.flatnonzero(is_text & (with_commas & TEXT == 0)).tolist()
    return index


def _check_quotes_join_no_rows(building: Building, index: Index, syntax: csv_scan.Syntax, width: int) -> None:
    """Writers of TSV seldom quote. If this one did not, two bare quotes would make one cell of the rows between them.

    The lines of a cell that really is quoted lack the tabs of a row, so reading without quotes would find more faults.
    """
    starts, lines, faults = (index.arrays[name] for name in ("starts", "lines", "faults"))
    if (faults == csv_scan.STRAY_QUOTE).any():
        return  # the file is refused for that
    kinds, state = np.zeros(width, np.int64), np.array([starts[0], lines[0], 0, 0, 0])
    find = partial(csv_scan.find_rows, bytes_of(building), syntax._replace(quoting=False), kinds, state)
    plain = scan_records(building, find, has_faults=True).arrays
    quoted_misfits, plain_misfits = ((each == csv_scan.WRONG_WIDTH).sum() for each in (faults, plain["faults"]))
    if len(plain["starts"]) > len(starts) and plain_misfits <= quoted_misfits:
        row = starts.searchsorted(np.setdiff1d(plain["starts"], starts)[0]) - 1
        raise UsageError(
            f"{building.original}, line {lines[row]}: a quote starts a cell that goes on over lines which look like "
            "rows. If quotes are ordinary characters here, give quoting=False. If that is one cell, give quoting=True"
        )
