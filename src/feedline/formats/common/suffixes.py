"""The suffixes of files that may be compressed."""

#: Text files with these are refused, and not passed over, which would lose their records.
UNSUPPORTED = (".7z", ".br", ".deflate", ".lzo", ".rar", ".snappy")
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip", *UNSUPPORTED)


def suffix_of(name: str) -> str:
    """In lower case, and without any compression's: "a.CSV.gz" has ".csv"."""
    stem, dot, last = name.lower().rpartition(".")
    return suffix_of(stem) if dot + last in COMPRESSED else dot and dot + last
