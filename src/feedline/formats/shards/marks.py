"""Notices a shard that is rewritten while it is open, with no system call.

Checksums cannot tell, because the new file's values match the new file's checksums. But each block starts with a header
that holds the digest of its checksums, which is called its mark here. A program that copies another file over the shard
changes a block's mark before its values, so rows are sound if the mark is unchanged after they have been read.
"""

from typing import Any

import numpy as np

from feedline.core.errors import DataError, RowError
from feedline.core.jit import brief_kernel, copy_from_address, inlined, load_word
from feedline.core.ragged import Array
from feedline.formats.shards.places import Places
from feedline.storage.local.files import LocalFiles
from feedline.storage.local.versions import REWRITTEN

MARK_BYTES = 16
#: What is kept of a mark: its position in the file, its address (0 if the file is not mapped), and its 16 bytes.
START, ADDRESS, WORDS = range(3)


class Marks:
    def __init__(self, files: LocalFiles, blocks: int) -> None:
        self._files, self._are_mapped = files, files.keeps_mappings
        self._marks = np.zeros((blocks, 4), np.int64)

    def note(self, block: int, file: Any, header: range, digest: bytes) -> None:
        """Remember a block's mark. `header` is where the block's header lies in `file`."""
        at = file[header.start : header.stop].to_pybytes().find(digest) if header.start >= 0 else -1
        if at < 0 or len(digest) != MARK_BYTES:
            raise DataError("the shard is damaged: a block has lost its digest")
        start = header.start + at
        self._marks[block] = start, file.address + start if self._are_mapped else 0, *np.frombuffer(digest, np.int64)

    def check(self, places: Places) -> None:
        """Raises RowError if a row's block has changed. Call it after reading the rows."""
        if self._are_mapped:
            row = _first_changed(self._marks, places.blocks)
        else:
            marks, offsets = self._marks[places.blocks], np.arange(len(places.blocks) + 1)
            found = self._files.gather(places.shards, marks[:, START].copy(), offsets, MARK_BYTES).view(np.int64)
            row = int(np.append((found.reshape(-1, 2) != marks[:, WORDS:]).any(axis=1), True).argmax())
        if row < len(places.blocks):
            raise RowError(row, DataError(REWRITTEN))


@inlined
def _has_changed(marks: Array, block: int, found: Array) -> Any:
    if not marks[block, ADDRESS]:
        return False
    copy_from_address(marks[block, ADDRESS], found, 0, MARK_BYTES)
    first, second = np.int64(load_word(found, 0)), np.int64(load_word(found, 8))
    return first != marks[block, WORDS] or second != marks[block, WORDS + 1]


@brief_kernel
def _first_changed(marks: Array, blocks: Array) -> int:
    """The first row whose block has changed, or the number of rows."""
    found = np.empty(MARK_BYTES, np.uint8)
    if len(marks) < len(blocks):  # so it is quicker to look at every block
        changed = 0
        for block in range(len(marks)):
            changed += _has_changed(marks, block, found)
        if not changed:
            return len(blocks)
    for row in range(len(blocks)):
        if _has_changed(marks, blocks[row], found):
            return row
    return len(blocks)
