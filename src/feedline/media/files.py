"""Opens a few audio files at once: regular FLAC and MP3 with our own decoders, and the rest with `decoding`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from feedline.core.columns import Blobs, Column
from feedline.core.errors import DataError, RowError, each
from feedline.core.ragged import Array, offsets_of
from feedline.media.contents import content_of
from feedline.media.headers import FLAC_MAGIC, ID3_MAGIC, after_tags
from feedline.media.signal import MAX_RATE, Buffer, Signals, Sound, places_by

#: Sounds go through the ops in groups of at most this many, and of this many bytes unless there is only one. Larger
#: groups would leave the CPU's cache, and smaller ones hold the GIL for more of the time.
GROUP_ROWS, GROUP_BYTES = 32, 12 << 20
IF_DECODED = "samples need no decoding, so give their array to the ops that follow"


def groups(sizes: list[int]) -> Iterator[slice]:
    """Runs of the rows that have these sizes in bytes."""
    start = total = 0
    for row, size in enumerate(sizes):
        if row > start and (row - start == GROUP_ROWS or total + size > GROUP_BYTES):
            yield slice(start, row)
            start, total = row, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


def decoded(column: Column, allow_unfinished: bool) -> Iterator[Signals]:
    """The sounds in a column of files, in groups that each have one count of channels."""
    if isinstance(column, Blobs):
        for rows in groups(column.data.lengths.tolist()):
            files = column.data[rows]
            yield from _Files(files.values, files.offsets, rows.start, allow_unfinished).by_channels()
        return
    contents = each(partial(content_of, kind="audio", op="Decode", advice=IF_DECODED), column)
    for rows in groups(sizes := [content.nbytes for content in contents]):
        joined = contents[rows.start] if rows.stop - rows.start == 1 else b"".join(contents[rows])
        yield from _Files(joined, offsets_of(sizes[rows]), rows.start, allow_unfinished).by_channels()


class _Files:
    def __init__(self, joined: Any, offsets: Array, first_row: int, allow_unfinished: bool) -> None:
        from feedline.media.codecs.bits import BEGIN, CHANNELS, END, FACTS, LENGTH, RATE  # only now: it loads Numba

        view = memoryview(joined).toreadonly()  # or the kernels would be compiled for both kinds of array
        self._data, self._first_row, self._allow_unfinished = np.frombuffer(view, np.uint8), first_row, allow_unfinished
        self._offsets, begins, ends = offsets, offsets[:-1].copy(), offsets[1:]
        heads = self._heads(begins)
        if tagged := np.flatnonzero(heads >> 8 == int.from_bytes(ID3_MAGIC)).tolist():
            begins[tagged] += [after_tags(self._file(number)) for number in tagged]
            heads = self._heads(begins)
        #: Each file's channels, rate and length.
        self._forms = np.zeros((len(begins), 3), np.int64)
        self._facts: dict[Any, Array] = {}
        for name, is_own in ("flac", heads == int.from_bytes(FLAC_MAGIC)), ("mp3", heads >> 24 == 0xFF):
            if is_own.any():
                facts = np.zeros((len(begins), FACTS), np.int64)
                facts[:, BEGIN], facts[:, END] = begins * is_own, ends * is_own
                (codec := import_module(f"feedline.media.codecs.{name}")).probe(self._data, facts)
                self._facts[codec] = facts
                self._forms += facts[:, [CHANNELS, RATE, LENGTH]]
        self._others: dict[int, Sound] = {}
        for number, (channels, rate, _) in enumerate(self._forms.tolist()):
            if not channels or not 0 < rate <= MAX_RATE:
                self._forms[number] = self._attempt(number, self._open)

    def _file(self, number: int) -> memoryview:
        return self._data[self._offsets[number] : self._offsets[number + 1]].data

    def _heads(self, begins: Array) -> Array:
        """The four bytes at each place, as a number. Those past a file's end do no harm, since `probe` checks it."""
        if not len(self._data):
            return np.zeros_like(begins)
        return self._data.take(begins[:, None] + np.arange(4), mode="clip").view(">u4")[:, 0]

    def by_channels(self) -> Iterator[Signals]:
        for channels, places in places_by(self._forms[:, 0].tolist()).items():
            rates, lengths = self._forms[places, 1], self._forms[places, 2]
            yield Signals(places + self._first_row, (channels,), lengths, self._filler(places), rates)

    def _filler(self, places: Array) -> Any:
        def fill(starts: Array, stops: Array, out: Buffer) -> None:
            done = starts == stops
            for codec, facts in self._facts.items():
                codec.decode(self._data, facts[places], starts, stops, tuple(out), done)
            for at in np.flatnonzero(~done).tolist():
                samples = out.sound(at, (int(self._forms[places[at], 0]), int(stops[at] - starts[at])))
                self._attempt(int(places[at]), self._write, int(starts[at]), samples)

        return fill

    def _attempt(self, number: int, method: Any, *arguments: Any) -> Any:
        """Call a method for one file. If it fails, the error has the file's row."""
        try:
            return each(lambda _: method(number, *arguments), [None])[0]
        except RowError as failure:
            raise RowError(self._first_row + number, failure.error) from None

    def _open(self, number: int) -> tuple[int, int, int]:
        from feedline.media.decoding import decode  # only now, since it loads PyAV

        self._others[number] = sound = decode(self._file(number), self._allow_unfinished)
        return sound.shape[0], sound.rate, sound.shape[1]

    def _write(self, number: int, start: int, out: Array) -> None:
        # A file whose headers were regular may still have a frame that is not.
        if number not in self._others and self._open(number) != tuple(self._forms[number]):
            raise DataError("the file is damaged: its frames do not match their headers")
        self._others[number].write(start, out)
