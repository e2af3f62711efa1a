"""The folders that a conversion writes to: on a disk, or in an object store. Names are relative to the folder."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from feedline.core.errors import UsageError
from feedline.storage.remote import client
from feedline.storage.write.atomic import sync
from feedline.storage.write.scratch import scratch_folder

Result = TypeVar("Result")

MAX_PARTS = 10_000
#: Files that fill side by side use small parts, since each holds its own.
PART_BYTES, SMALL_PART_BYTES, PARTS_AT_ONCE = 32 << 20, 8 << 20, 4
#: Larger objects are downloaded and uploaded again. So are all on Azure, which may reply before its copy is done.
MAX_COPIED_BYTES = 2 << 30
COPYING_SCHEMES = ("s3", "gs")
REQUESTS_AT_ONCE = 16
MAKING_TRIES = 8


class Output(ABC):
    """A folder in which each file appears whole or not at all. A draft is a local file that is still being written."""

    is_remote: bool

    @abstractmethod
    def made(self) -> AbstractContextManager[None]:
        """Make the folder if need be, and remove a new one again if it is still empty after the block."""

    @abstractmethod
    def sizes(self, within: str = "") -> dict[str, int]:
        """The size of each file directly in a subfolder, which need not exist."""

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def head(self, name: str, size: int) -> bytes:
        """The first bytes of a file that has at least so many."""

    @abstractmethod
    def create(self, name: str) -> bool:
        """Make an empty file. Of all who try at once, only one succeeds, and none if it is there."""

    @abstractmethod
    def write(self, name: str, content: bytes, durably: bool = True) -> None: ...

    @abstractmethod
    def scratch(self) -> AbstractContextManager[Path]:
        """An empty local folder for drafts, which is removed after the block."""

    @abstractmethod
    def transfer(self, draft: Path, name: str, one_of_many: bool = False) -> Transfer: ...

    @abstractmethod
    def copy(self, source: str, name: str) -> None:
        """Copy a file within the folder. No file may be called `name` yet."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Delete files, ignoring any that are missing."""

    @abstractmethod
    def delete_tree(self, within: str) -> None: ...

    @abstractmethod
    def sync(self, within: str = "") -> None:
        """Wait until the changes to a subfolder's names would outlast a power cut."""

    def prune(self, within: str) -> None:  # noqa: B027 (a store has no folders)
        """Remove a subfolder, and those above it, as far as they are empty."""

    def each(self, action: Callable[[str], Result], names: Sequence[str]) -> list[Result]:
        return [action(name) for name in names]


class Transfer(ABC):
    """Moves or uploads a draft to its place in the output."""

    @abstractmethod
    def drain(self) -> None:
        """Upload what the draft holds so far, to free the local disk. Its writer must only ever append."""

    @abstractmethod
    def finish(self) -> int:
        """Make the whole file appear in the output, and return its size."""


def output_at(location: str | os.PathLike[str], options: Mapping[str, Any] | None, scratch: str) -> Output:
    """`scratch` is the subfolder for drafts on a disk, from which they move without being copied."""
    if not client.is_url(location):
        if os.fspath(location).startswith(tuple(f"{scheme}:/" for scheme in client.SCHEMES)):
            raise UsageError("the output looks like a URL that has lost a slash: pass it as text, not as a Path")
        return LocalFolder(Path(location).expanduser().absolute(), scratch)
    store, key = client.locate(os.fspath(location), options)
    if store.is_web:
        raise UsageError(f"{store.url(key)} is on a web server: convert to a folder, or to s3://, gs:// or az://")
    return RemoteFolder(store, key)


class LocalFolder(Output):
    is_remote = False

    def __init__(self, path: Path, scratch: str) -> None:
        self.path, self._scratch = path, path / scratch

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def made(self) -> Iterator[None]:
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            yield
        finally:
            with suppress(OSError):  # it is not empty
                if is_new:
                    self.path.rmdir()

    def sizes(self, within: str = "") -> dict[str, int]:
        sizes = {}
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path / within) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # a writer has just removed it
                    if entry.is_file():
                        sizes[entry.name] = entry.stat().st_size
        return sizes

    def read(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes() if (self.path / name).is_file() else None
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):  # as NFS reports a file that another machine has removed
                return None
            raise

    def head(self, name: str, size: int) -> bytes:
        with (self.path / name).open("rb") as file:
            return file.read(size)

    def create(self, name: str) -> bool:
        for _ in range(MAKING_TRIES):
            with suppress(FileNotFoundError, FileExistsError):  # another process is pruning these folders
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                return self._touch(name)
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self._touch(name)

    def _touch(self, name: str) -> bool:
        try:
            (self.path / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def write(self, name: str, content: bytes, durably: bool = True) -> None:
        self._scratch.mkdir(parents=True, exist_ok=True)
        draft, path = self._scratch / os.urandom(8).hex(), self.path / name
        draft.write_bytes(content)
        if durably:
            sync(draft)
        path.parent.mkdir(exist_ok=True)
        draft.replace(path)
        if durably:
            sync(path.parent)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    def transfer(self, draft: Path, name: str, one_of_many: bool = False) -> Transfer:
        return _Move(draft, self.path / name)

    def copy(self, source: str, name: str) -> None:
        try:
            os.link(self.path / source, self.path / name)
        except OSError:  # some file systems have no hard links
            with self.scratch() as scratch:
                shutil.copyfile(self.path / source, scratch / name)
                self.transfer(scratch / name, name).finish()

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def delete_tree(self, within: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path / within)

    def prune(self, within: str) -> None:
        with suppress(OSError):
            for folder in (Path(within), *Path(within).parents[:-1]):
                (self.path / folder).rmdir()

    def sync(self, within: str = "") -> None:
        sync(self.path / within)


class _Move(Transfer):
    def __init__(self, draft: Path, path: Path) -> None:
        self._draft, self._path = draft, path

    def drain(self) -> None:
        pass

    def finish(self) -> int:
        sync(self._draft)
        size = self._draft.stat().st_size
        self._draft.replace(self._path)
        return size


class RemoteFolder(Output):
    """The objects under one prefix."""

    is_remote = True

    def __init__(self, store: client.Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def __str__(self) -> str:
        return self._store.url(self._prefix)

    def made(self) -> AbstractContextManager[None]:
        return nullcontext()

    def sizes(self, within: str = "") -> dict[str, int]:
        with self._store.errors(key := self._key(within), "cannot be listed"):
            listed = self._store.client.list_with_delimiter(key or None)["objects"]
        return {entry["path"].rpartition("/")[2]: entry["size"] for entry in listed}

    def read(self, name: str) -> bytes | None:
        with suppress(client.MissingError), self._store.errors(key := self._key(name)):
            return bytes(self._store.client.get(key).bytes())
        return None

    def head(self, name: str, size: int) -> bytes:
        with self._store.errors(key := self._key(name)):
            return bytes(self._store.client.get_range(key, start=0, end=size)) if size else b""

    def create(self, name: str) -> bool:
        from obstore.exceptions import AlreadyExistsError

        with self._store.errors(key := self._key(name), "cannot be written"), suppress(AlreadyExistsError):
            self._store.client.put(key, b"", mode="create")
            return True
        return False

    def write(self, name: str, content: bytes, durably: bool = True) -> None:
        with self._store.errors(key := self._key(name), "cannot be written"):
            self._store.client.put(key, content)

    def scratch(self) -> AbstractContextManager[Path]:
        return scratch_folder()

    def transfer(self, draft: Path, name: str, one_of_many: bool = False) -> Transfer:
        parts = (SMALL_PART_BYTES, 1) if one_of_many else (PART_BYTES, PARTS_AT_ONCE)
        return _Upload(draft, self._store, self._key(name), *parts)

    def copy(self, source: str, name: str) -> None:
        client, source = self._store.client, self._key(source)
        with self._store.errors(key := self._key(name), "cannot be written"):
            size = client.head(source)["size"]
            if size <= MAX_COPIED_BYTES and self._store.root.startswith(COPYING_SCHEMES):
                client.copy(source, key)
                return
            step = max(SMALL_PART_BYTES, size // MAX_PARTS + 1)
            copy = _open_object(self._store, key, step, 1)
            for start in range(0, size, step):
                copy.write(client.get_range(source, start=start, end=min(start + step, size)))
            copy.close()

    def delete(self, names: Iterable[str]) -> None:
        self.each(self._delete, [self._key(name) for name in names])

    def delete_tree(self, within: str) -> None:
        with self._store.errors(key := self._key(within), "cannot be listed"):
            listed = self._store.client.list(key).collect()
        self.each(self._delete, [entry["path"] for entry in listed])

    def sync(self, within: str = "") -> None:
        pass

    def each(self, action: Callable[[str], Result], names: Sequence[str]) -> list[Result]:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return list(pool.map(action, names))

    def _delete(self, key: str) -> None:
        with suppress(client.MissingError), self._store.errors(key, "cannot be deleted"):
            self._store.client.delete(key)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")


def _open_object(store: client.Store, key: str, part_bytes: int, parts_at_once: int) -> Any:
    """A writer whose object appears when it is closed, and never if the writer is only dropped."""
    import obstore

    return obstore.open_writer(store.client, key, buffer_size=part_bytes, max_concurrency=parts_at_once)


class _Upload(Transfer):
    def __init__(self, draft: Path, store: client.Store, key: str, part_bytes: int, parts_at_once: int) -> None:
        self._draft, self._store, self._key = draft, store, key
        self._part_bytes, self._sent = part_bytes, 0
        self._object = _open_object(store, key, part_bytes, parts_at_once)

    def drain(self) -> None:
        if self._draft.exists() and self._draft.stat().st_size >= self._part_bytes:
            self._draft.write_bytes(self._send_whole_parts())

    def finish(self) -> int:
        rest = self._send_whole_parts()
        with self._store.errors(self._key, "cannot be written"):
            self._object.write(rest)
            self._object.close()
        return self._sent + len(rest)

    def _send_whole_parts(self) -> bytes:
        """Returns what is left over, which the client would otherwise hold in memory."""
        with self._draft.open("rb") as file:
            while len(part := file.read(self._part_bytes)) == self._part_bytes:
                with self._store.errors(self._key, "cannot be written"):
                    self._object.write(part)
                self._sent += len(part)
        return part
