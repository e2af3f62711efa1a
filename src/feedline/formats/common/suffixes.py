"""The suffixes and stems of files that may be compressed."""

import re

#: Text files with these are refused, and not passed over, which would lose their records.
UNSUPPORTED = (".7z", ".br", ".deflate", ".lzo", ".rar", ".snappy")
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip", *UNSUPPORTED)
#: Those of files that hold nothing but rows. Our own shards end in ".arrow".
TABLES = (".csv", ".feather", ".jsonl", ".ndjson", ".parquet", ".tsv")


def suffix_of(name: str) -> str:
    """In lower case, and without any compression's: "a.CSV.gz" has ".csv"."""
    stem, dot, last = name.lower().rpartition(".")
    return suffix_of(stem) if dot + last in COMPRESSED else dot and dot + last


def plain_stem(name: str) -> str:
    """In lower case, and without any compression's suffix: "a.CSV.gz" has "a"."""
    suffix = suffix_of(name)
    return name.lower().rpartition(suffix)[0] if suffix else name.lower()


def without_numbers(name: str) -> str:
    """The same for all the files of a numbered set."""
    return re.sub("[0-9]+", "0", name)
