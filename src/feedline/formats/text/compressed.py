"""Expands a compressed text file a piece at a time. Its first bytes tell the codec."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from feedline.core.errors import DataError
from feedline.formats.common.listing import is_wanted
from feedline.storage import compression

MAGIC_BYTES = 10
#: pzstd starts a file with one of zstd's skippable frames.
_MAGICS = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<lz4>\x04\x22\x4d\x18)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)|(?P<zip>PK\x03\x04)"
)


def codec_of(head: bytes) -> str | None:
    return match.lastgroup if (match := _MAGICS.match(head)) else None


def expanded(file: IO[bytes], head: bytes, size: int) -> Iterator[bytes]:
    """The content of a file that starts with `head`. Raises zlib.error for damaged data, whatever the codec."""
    pieces = iter(partial(file.read, size), b"")
    if (codec := codec_of(head)) in (None, "gzip"):
        yield from compression.inflate(pieces) if codec else pieces
        return
    import lzma  # only now, since some builds of Python lack it

    import pyarrow as pa  # cramjam cannot expand a piece at a time

    failures: list[OSError] = []
    try:
        stream: Any
        if codec in ("zip", "xz"):
            stream = _only_member(zipfile.ZipFile(file)) if codec == "zip" else lzma.LZMAFile(file)  # noqa: SIM115
        else:
            stream = pa.CompressedInputStream(pa.PythonFile(_Unclosed(file.read, failures), mode="r"), codec)
        yield from iter(partial(stream.read, size), b"")
    except OSError as error:
        raise failures[0] if failures else error if error.errno else zlib.error(error) from None
    except (EOFError, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError, RuntimeError) as error:
        raise zlib.error(error) from None


def _only_member(archive: zipfile.ZipFile) -> IO[bytes]:
    names = [name for name in archive.namelist() if not name.endswith("/") and all(map(is_wanted, name.split("/")))]
    if len(names) != 1:
        raise DataError(f"{archive.filename} holds {len(names)} files, and not one: unpack it")
    return archive.open(names[0])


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
