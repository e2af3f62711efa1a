"""Finds text files, and expands those that are compressed or not in UTF-8."""

import codecs
import glob
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from feedline.core.errors import DataError, UsageError
from feedline.formats.common.named_files import narrowed
from feedline.formats.common.target import HEAD_BYTES, Target, may_hold_records
from feedline.storage import compression
from feedline.storage.cache.indexes import Building

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
NOT_UTF8 = 'save the file as UTF-8, or give its encoding, as in encoding="cp1252" or encoding="utf-16"'
_GZIP_MAGIC, _ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
#: The last three bytes of the magic of zstd's skippable frames, with one of which pzstd starts a file.
_SKIPPABLE_MAGIC = b"\x2a\x4d\x18"


def suffix_of(name: str) -> str:
    """In lower case, and without any compression's: "a.CSV.gz" has ".csv"."""
    stem, dot, last = name.lower().rpartition(".")
    return suffix_of(stem) if dot + last in _COMPRESSED_SUFFIXES else dot and dot + last


def with_suffixes(target: Target, *suffixes: str) -> Target:
    return narrowed(target, lambda name: suffix_of(name) in suffixes)


def files_to_read(target: Target, matching: list[Path]) -> list[Path]:
    """In a folder, the `matching` ones. A file that the user named is read whatever its name."""
    if target.is_folder:
        return target.checked(matching or target.files)
    every = narrowed(target, lambda name: True)
    incidental = target.unnamed(every.files)
    if glob.has_magic(target.path.name):  # which may match a README too
        incidental += [path for path in every.files if not may_hold_records(path.name)]
    unwanted = set(incidental).difference(matching) if matching else set()
    return target.checked([path for path in every.files if path not in unwanted])


def text_start(target: Target, path: Path) -> bytes:
    """The first bytes of a file, once expanded, without a byte-order mark or leading white space."""
    head = target.head(path)
    if _is_compressed(head):
        with path.open("rb") as file, suppress(zlib.error):  # indexing will report damage
            pieces, head = _pieces(file, head, HEAD_BYTES), b""
            while len(head) < HEAD_BYTES and (piece := next(pieces, None)) is not None:
                head += piece
    return head[:HEAD_BYTES].removeprefix(codecs.BOM_UTF8).lstrip()


def checked_encoding(encoding: str) -> str:
    """The encoding's standard name."""
    try:
        "".encode(encoding)
    except (LookupError, TypeError):
        raise UsageError(f"unknown encoding {encoding!r}: give one of Python's, such as 'cp1252'") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def expand_to_utf8(
    building: Building, encoding: str, rewrite: Callable[[bytes], Iterator[bytes]] | None = None
) -> None:
    """Makes `building.data` plain UTF-8, by way of a copy in the cache unless it already is.

    With `rewrite`, the copy holds what that makes of the whole text.
    """
    with building.original.open("rb") as file:
        magic = file.read(len(_ZSTD_MAGIC))
        if not (rewrite or _is_compressed(magic)) and (encoding == "utf-8" or not magic):
            return
        file.seek(0)
        pieces = _pieces(file, magic, compression.PIECE)
        try:
            text = pieces if encoding == "utf-8" else map(str.encode, codecs.iterdecode(pieces, encoding))
            building.expand(rewrite(b"".join(text)) if rewrite else text)
        except zlib.error as error:
            raise building.damage(file.tell(), f"the compressed data is damaged at or before here: {error}") from None
        except UnicodeError as error:
            raise DataError(f"{building.original} is not {encoding} text: {error}") from None


def _pieces(file: IO[bytes], head: bytes, size: int) -> Iterator[bytes]:
    """The content of a file that starts with `head`, expanded if it is compressed."""
    if _is_zstd(head):
        return _zstd_pieces(file, size)
    pieces = iter(partial(file.read, size), b"")
    return compression.inflate(pieces) if head.startswith(_GZIP_MAGIC) else pieces


def _is_compressed(head: bytes) -> bool:
    return head.startswith(_GZIP_MAGIC) or _is_zstd(head)


def _is_zstd(head: bytes) -> bool:
    return head.startswith(_ZSTD_MAGIC) or (head[1:4] == _SKIPPABLE_MAGIC and head[0] >> 4 == 5)


def _zstd_pieces(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Raises zlib.error for damaged data, as `compression.inflate` does."""
    import pyarrow as pa  # cramjam cannot expand a piece at a time

    failures: list[OSError] = []
    stream = pa.CompressedInputStream(pa.PythonFile(_Unclosed(file.read, failures), mode="r"), "zstd")
    try:
        yield from iter(partial(stream.read, size), b"")
    except OSError as error:
        raise failures[0] if failures else zlib.error(error) from None


class _Unclosed:
    """A file that Arrow cannot close. It notes the file's own errors, since Arrow reports damage as OSError too."""

    closed = False

    def __init__(self, read: Callable[[int], bytes], failures: list[OSError]) -> None:
        self._read, self._failures = read, failures

    def read(self, size: int) -> bytes:
        try:
            return self._read(size)
        except OSError as error:
            self._failures.append(error)
            raise

    def close(self) -> None:
        pass
