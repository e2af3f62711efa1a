"""Reads many small files into one array in a kernel. Python would release and retake the GIL seven times a file."""

import threading

import numpy as np

from feedline.core import memory
from feedline.core.jit import kernel
from feedline.core.ragged import Array, Ragged
from feedline.storage.local import syscalls

#: The first guess at a file's size. Pages that are never written cost nothing.
USUAL_BYTES = 192 << 10
#: A thread whose last files were larger guesses up to this for them all, since outgrowing a guess costs a copy.
MAX_GUESS_BYTES = 256 << 20
_FAILED = -1
_last = threading.local()


def read_whole_files(folder: bytes, names: Ragged, most_bytes: int, opened: int) -> Ragged | None:
    """The contents of the files `names` in `folder`.

    Returns None if any is missing, empty, larger than `most_bytes`, newer than `opened` or not a regular file. The
    caller must then find out which.
    """
    offsets, prefix = np.zeros(len(names) + 1, np.int64), np.frombuffer(folder, np.uint8)
    guess = max(min(len(names) * getattr(_last, "mean_bytes", 0) * 5 // 4, MAX_GUESS_BYTES), len(names) * USUAL_BYTES)
    out, done = memory.empty((guess,), np.uint8), 0
    while True:
        done, wanted = _read(prefix, names.values, names.offsets, done, most_bytes, opened, out, offsets)
        if wanted == _FAILED:
            return None
        if done == len(names):
            _last.mean_bytes = int(offsets[-1]) // max(done, 1)
            # Copy if most of the buffer is unused, so that a batch that is kept does not keep all of it alive.
            return Ragged(out[: offsets[-1]] if 4 * offsets[-1] > len(out) else out[: offsets[-1]].copy(), offsets)
        filled, out = out[: offsets[done]], memory.empty((2 * (offsets[done] + wanted),), np.uint8)
        out[: len(filled)] = filled


@kernel
def _read(
    folder: Array,
    names: Array,
    name_offsets: Array,
    first: int,
    most_bytes: int,
    opened: int,
    out: Array,
    offsets: Array,
) -> tuple[int, int]:
    """Read from file `first` on. Returns how many are done, and the next one's size if `out` is full, or _FAILED."""
    status, no_path = np.empty(syscalls.STATX_WORDS, np.int64), np.zeros(1, np.uint8)
    for number in range(first, len(offsets) - 1):
        name = names[name_offsets[number] : name_offsets[number + 1]]
        descriptor = syscalls.open_to_read(np.concatenate((folder, name, no_path))) if name.all() else -1
        if descriptor < 0:
            return number, _FAILED
        size, at = syscalls.size_of(descriptor), offsets[number]
        fits = 0 < size <= min(most_bytes, len(out) - at)
        is_read = fits and syscalls.read(descriptor, 0, out[at : at + size])
        is_read = is_read and not syscalls.may_be_newer(descriptor, opened, no_path, status)
        syscalls.close(descriptor)
        if not is_read:
            return number, size if not fits and 0 < size <= most_bytes else _FAILED
        offsets[number + 1] = at + size
    return len(offsets) - 1, 0
