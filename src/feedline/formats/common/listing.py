"""Lists a folder, whether it is on a disk, in a store or in an archive."""

import os
from pathlib import Path
from typing import TypeAlias

from feedline.formats.files.archives import ArchivePath
from feedline.storage.remote.path import RemotePath

#: The paths that the operating system does not know.
VirtualPath: TypeAlias = RemotePath | ArchivePath
Listing: TypeAlias = tuple[list[str], list[str]]

#: How deep subfolders are searched for records.
MAX_DEPTH = 3
#: What archivers and file managers leave behind, besides names that start with a dot.
JUNK = frozenset({"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "lost+found", "$recycle.bin"})


def listing(folder: Path) -> Listing:
    """The names of a folder's files and of its subfolders, sorted, without hidden files and JUNK."""
    files: list[str] = []
    folders: list[str] = []
    if isinstance(folder, VirtualPath):
        files, folders = folder.listing()
    else:
        with os.scandir(folder) as entries:
            for entry in entries:
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(filter(is_wanted, files)), sorted(filter(is_wanted, folders))


def is_wanted(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in JUNK
