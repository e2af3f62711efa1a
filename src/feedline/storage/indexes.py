"""What has been learnt about data files, kept in the user's cache folder and never beside the data."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from feedline.core.errors import DataError
from feedline.core.progress import progress_bar
from feedline.core.ragged import Array
from feedline.core.random import digest
from feedline.storage.publish import locked

#: Raise this when any format's index changes. Older ones are then built again.
VERSION = 1
SAMPLED_BYTES = 4096
MAX_THREADS = 8


@dataclass
class Index:
    arrays: dict[str, Array] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # as JSON keeps them
    #: The file that offsets refer to: the original, or its expanded copy. The cache fills in these three.
    data: Path = Path()
    size: int = 0
    digest: str = ""


@dataclass
class Building:
    """One file that is being indexed. `data` starts as the original."""

    original: Path
    data: Path
    copy: Path

    def expand(self, chunks: Iterable[Any]) -> None:
        """Compressed data has no random access, so write it out in the cache and index that."""
        with self.copy.open("wb") as out:
            out.writelines(chunks)
        self.data = self.copy

    def damage(self, offset: int, cause: str) -> DataError:
        return DataError(
            f"{self.original}, offset {offset}{'' if self.data == self.original else ' once expanded'}: {cause}"
        )


Builder = Callable[[Building], Index]


class IndexCache:
    def __init__(self, folder: str | os.PathLike[str] | None = None, progress: bool | None = None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "feedline")
        self.folder = Path(folder or os.environ.get("FEEDLINE_CACHE_DIR") or default).absolute()
        self._progress = progress

    def get(self, kind: str, paths: Sequence[Path], build: Builder) -> list[Index]:
        """The index of each file, built now if there is none or the file has changed."""
        entries = [_Entry(self.folder, kind, path) for path in paths]
        indexes = [entry.load() for entry in entries]
        if missing := [number for number, index in enumerate(indexes) if index is None]:
            pool = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1))
            try:
                with progress_bar("Indexing", len(missing), self._progress) as advance:
                    built = pool.map(partial(_Entry.build, build=build), [entries[number] for number in missing])
                    for number, index in zip(missing, built, strict=True):
                        indexes[number] = index
                        advance(1)
            finally:
                pool.shutdown(cancel_futures=True)
        return [index for index in indexes if index is not None]


class _Entry:
    """A line of JSON, the arrays' bytes, and a CRC of both."""

    def __init__(self, folder: Path, kind: str, path: Path) -> None:
        self._path, self._stamp = path, self._stamp_of(path)
        self._file = folder / f"{digest(kind, os.path.realpath(path))}.index"
        # Named by the stamp, so that a process that still reads an older copy never meets other bytes.
        self._copy = self._file.with_suffix(f".{digest(self._stamp)}.data")

    def load(self) -> Index | None:
        try:
            content = self._file.read_bytes()
            if zlib.crc32(memoryview(content)[:-4]).to_bytes(4) != content[-4:]:
                return None
            at = content.index(b"\n") + 1
            header, arrays = json.loads(content[:at]), {}
            data = self._copy if header["is_expanded"] else self._path
            if header["stamp"] != self._stamp or (header["is_expanded"] and data.stat().st_size != header["size"]):
                return None
        except (OSError, ValueError):
            return None
        for name, (dtype, shape, count) in header["arrays"].items():
            arrays[name] = np.frombuffer(content, dtype, count, at).reshape(shape).copy()
            at += arrays[name].nbytes
        return Index(arrays, header["facts"], data, header["size"], header["digest"])

    def build(self, build: Builder) -> Index:
        with ExitStack() as cleanup:
            with suppress(OSError):  # with no cache to write to, the index lasts as long as the process
                self._file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                cleanup.enter_context(locked(self._file.with_suffix(".lock")))
            if index := self.load():  # another rank built it while this one waited
                return index
            drafts = [self._file.with_suffix(f".{os.urandom(8).hex()}.draft") for _ in range(2)]
            cleanup.callback(_remove, drafts)
            building = Building(self._path, self._path, drafts[0])
            index = build(building)
            if self._stamp_of(self._path) != self._stamp:
                raise DataError(f"{self._path} changed while it was being indexed: is it still being written?")
            is_expanded = building.data != self._path
            if is_expanded:
                _remove(self._file.parent.glob(f"{self._file.stem}.*.data"))
            index.data = building.data.replace(self._copy) if is_expanded else self._path
            index.size, index.digest = index.data.stat().st_size, self._digest()
            with suppress(OSError):
                drafts[1].write_bytes(self._serialised(index, is_expanded))
                drafts[1].replace(self._file)
            return index

    def _serialised(self, index: Index, is_expanded: bool) -> bytes:
        layout = {name: (array.dtype.str, array.shape, array.size) for name, array in index.arrays.items()}
        header = {"stamp": self._stamp, "is_expanded": is_expanded, "size": index.size, "digest": index.digest}
        line = json.dumps(header | {"arrays": layout, "facts": index.facts}).encode()
        content = b"".join([line, b"\n", *(array.tobytes() for array in index.arrays.values())])
        return content + zlib.crc32(content).to_bytes(4)

    def _digest(self) -> str:
        """Of the file alone, so that saved states outlive changes to the index."""
        size = self._stamp[1]
        with self._path.open("rb") as file:
            starts = (0, size // 2, max(size - SAMPLED_BYTES, 0))
            return digest(size, *(os.pread(file.fileno(), SAMPLED_BYTES, start) for start in starts))

    @staticmethod
    def _stamp_of(path: Path) -> list[int]:
        # The change time too, since copying tools set the modification time back.
        status = path.stat()
        return [VERSION, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        with suppress(OSError):
            path.unlink()
