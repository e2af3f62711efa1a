"""CSV and TSV."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from feedline.core.source import Source
from feedline.formats.common.target import Target
from feedline.formats.text.files import files_to_read, with_suffixes

SUFFIXES = (".csv", ".tsv")


def detect(target: Target) -> bool:
    return bool(with_suffixes(target, *SUFFIXES).files)


def open(
    target: Target,
    columns: Sequence[str] | None = None,
    nulls: Mapping[str, Any] | None = None,
    names: Sequence[str] | None = None,
    header: bool | None = None,
    types: Mapping[str, Any] | None = None,
    delimiter: str | None = None,
    quoting: bool | None = None,
    skip_lines: int = 0,
    encoding: str = "utf-8",
    decimal: str | None = None,
    keep_empty_rows: bool = False,
) -> Source:
    """Every cell is looked at when a file is indexed, so each column's type fits all of its values.

    `names` are the columns of files with no header. `header` says whether the first row is one, where that is unclear.
    `types` sets some columns' types, as in `{"zip": "text", "price": "float32"}`. `quoting=False` takes quotes as
    ordinary characters, and `skip_lines` passes over that many lines at the top of each file. `decimal=","` reads
    `1,5` as a number. `keep_empty_rows` makes a row of nothing but delimiters a record of nulls.
    """
    from feedline.formats.text.csv_index import Dialect, csv_indexes
    from feedline.formats.text.csv_records import CsvRecords
    from feedline.formats.text.records import with_partitions

    paths = files_to_read(target, with_suffixes(target, *SUFFIXES).files)
    dialect = Dialect.checked(delimiter, quoting, skip_lines, encoding, names, decimal, keep_empty_rows)
    indexes = csv_indexes(target.cache, paths, dialect)
    records = partial(CsvRecords, paths, indexes, names=names, header=header, types=types or {}, dialect=dialect)
    return with_partitions(target, paths, columns, nulls, records)
