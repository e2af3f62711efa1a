"""Finds text files, and expands those that are compressed or not in UTF-8."""

import codecs
import glob
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from feedline.core.errors import DataError, UsageError
from feedline.formats.common.named_files import narrowed
from feedline.formats.common.suffixes import COMPRESSED, UNSUPPORTED, suffix_of
from feedline.formats.common.target import HEAD_BYTES, Target, may_hold_records
from feedline.formats.text.compressed import MAGIC_BYTES, codec_of, expanded
from feedline.storage import compression
from feedline.storage.cache.indexes import Building

NOT_UTF8 = 'save the file as UTF-8, or give its encoding, as in encoding="cp1252" or encoding="utf-16"'


def with_suffixes(target: Target, *suffixes: str) -> Target:
    return narrowed(target, lambda name: suffix_of(name) in suffixes)


def files_to_read(target: Target, matching: list[Path]) -> list[Path]:
    """In a folder, the `matching` ones. A file that the user named is read whatever its name."""
    if target.is_folder:
        return _readable(target.checked(matching or target.files))
    every = narrowed(target, lambda name: True)
    incidental = target.unnamed(every.files)
    if glob.has_magic(target.path.name):  # which may match a README too
        incidental += [path for path in every.files if not may_hold_records(path.name)]
    unwanted = set(incidental).difference(matching) if matching else set()
    return _readable(target.checked([path for path in every.files if path not in unwanted]))


def _readable(paths: list[Path]) -> list[Path]:
    firsts: dict[str, Path] = {}
    for path in paths:
        suffix = path.suffix.lower()
        if suffix in UNSUPPORTED:
            raise DataError(f"{path} is compressed in a way that Feedline does not read: expand it first")
        plain = str(path)[: -len(suffix)] if suffix in COMPRESSED else str(path)
        if (first := firsts.setdefault(plain, path)) != path:
            raise UsageError(
                f"{first} and {path.name} may hold the same records: choose with a glob, as in '*{suffix}'"
            )
    return paths


def text_start(target: Target, path: Path) -> bytes:
    """The first bytes of a file, once expanded, without a byte-order mark or leading white space."""
    head = target.head(path)
    if (codec := codec_of(head)) and (codec != "zip" or suffix_of(path.name)):  # "a.zip" may hold millions of files
        with path.open("rb") as file, suppress(zlib.error, DataError):  # indexing will report damage
            pieces, head = expanded(file, head, HEAD_BYTES), b""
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
        magic = file.read(MAGIC_BYTES)
        if not (rewrite or codec_of(magic)) and (encoding == "utf-8" or not magic):
            return
        file.seek(0)
        pieces = expanded(file, magic, compression.PIECE)
        try:
            text = pieces if encoding == "utf-8" else map(str.encode, codecs.iterdecode(pieces, encoding))
            building.expand(rewrite(b"".join(text)) if rewrite else text)
        except zlib.error as error:
            raise building.damage(file.tell(), f"the compressed data is damaged at or before here: {error}") from None
        except UnicodeError as error:
            raise DataError(f"{building.original} is not {encoding} text: {error}") from None
