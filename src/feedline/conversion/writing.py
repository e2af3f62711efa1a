"""Writes any of a conversion's shards. Their bytes depend neither on who writes them nor on how many workers."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedline.conversion.distribute import Rows, Writer, by_chunks, by_rows, round_robin
from feedline.conversion.reading import Reader
from feedline.conversion.receipts import Receipt, withdraw_receipts, write_receipt
from feedline.core.ragged import Array
from feedline.engine.workers.choice import Workers
from feedline.formats.shards.manifest import ShardEntry
from feedline.formats.shards.staging import Staging

Advance = Callable[[int], None]


@dataclass(frozen=True)
class WritePlan:
    """All that it takes to write the shards, here or on another machine."""

    reader: Reader
    #: In rows, or in batches if the reader counts those. None for a stream that does not say.
    length: int | None
    names: Sequence[str]
    #: Starts a numbered file in a folder.
    open_writer: Callable[[Path, int], Writer[ShardEntry | None]]
    #: A writer never goes back in its file, so the file can be uploaded while it grows.
    only_appends: bool
    #: The digest of everything but the rows that decides the shards' bytes.
    settings: str
    staging: Staging

    def span(self, number: int) -> range:
        """The rows or the batches of one shard, if the length is known."""
        return range(*(n * (self.length or 0) // len(self.names) for n in (number, number + 1)))

    def run(
        self, numbers: Sequence[int], earlier: Mapping[int, Receipt], workers: Workers, advance: Advance
    ) -> list[Receipt]:
        """Finish these shards. Those with `earlier` receipts are kept if the same rows still go into them."""
        self.staging.check_claim()
        if self.reader.is_stream:
            # A stream cannot be read shard by shard, so finished shards are checked in the pass that writes the rest.
            with suppress(_Changed):
                return self._write(numbers, earlier, workers, advance)
            withdraw_receipts(self.staging, numbers)
            return self._write(numbers, {}, workers, advance)
        kept = {n: earlier[n] for n in numbers if n in earlier and self._is_unchanged(earlier[n], workers, advance)}
        withdraw_receipts(self.staging, earlier.keys() - kept.keys())
        written = self._write([number for number in numbers if number not in kept], {}, workers, advance)
        return [*kept.values(), *written]

    def _is_unchanged(self, receipt: Receipt, workers: Workers, advance: Advance) -> bool:
        span = self.span(receipt.number)
        with closing(self.reader.chunks([span], workers, only_fingerprints=True)) as chunks, suppress(_Changed):
            by_rows(chunks, lambda _: _Check(receipt), {receipt.number: span})
            advance(len(span))
            return True
        return False

    def _write(
        self, numbers: Sequence[int], earlier: Mapping[int, Receipt], workers: Workers, advance: Advance
    ) -> list[Receipt]:
        spans = {number: self.span(number) for number in numbers}

        def open_writer(number: int) -> Writer[Future[Receipt]]:
            return _Check(earlier[number]) if number in earlier else _ShardFile(self, number, scratch, uploader)

        def counted(chunks: Iterator[Rows]) -> Iterator[Rows]:
            for rows in chunks:
                yield rows
                advance(1 if self.reader.counts_batches else len(rows[0]))

        with self.staging.output.scratch() as scratch:
            wanted = None if self.length is None else list(spans.values())
            with _Uploader() as uploader, closing(self.reader.chunks(wanted, workers)) as chunks:
                if self.length is None:
                    futures = round_robin(counted(chunks), [open_writer(number) for number in numbers])
                else:
                    futures = (by_chunks if self.reader.counts_batches else by_rows)(
                        counted(chunks), open_writer, spans
                    )
            return [future.result() for future in futures]


class _Uploader(ThreadPoolExecutor):
    """Syncs or uploads one shard while the next is written."""

    def __init__(self) -> None:
        super().__init__(1, thread_name_prefix="feedline")
        self._latest: Future[Receipt] | None = None

    def submit_next(self, work: Callable[[], Receipt]) -> Future[Receipt]:
        """Waits for the shard before, so that finished shards do not pile up on the local disk."""
        if self._latest is not None:
            self._latest.result()
        self._latest = self.submit(work)
        return self._latest


class _RowDigest:
    """Counts a shard's rows, and hashes their fingerprints."""

    def __init__(self) -> None:
        self.rows = self.first_row = 0
        self._hasher = hashlib.sha256()

    def count(self, fingerprints: Array) -> None:
        if not self.rows:
            self.first_row = int(fingerprints[0])
        self.rows += len(fingerprints)
        self._hasher.update(fingerprints.tobytes())

    @property
    def digest(self) -> str:
        return self._hasher.hexdigest()


class _Changed(Exception):
    """Other rows would go into a finished shard now."""


class _Check(_RowDigest):
    """Takes the place of the writer of a finished shard, and raises `_Changed` unless the rows are the same."""

    def __init__(self, receipt: Receipt) -> None:
        super().__init__()
        self._receipt = receipt

    def add(self, values: Sequence[Any]) -> None:
        self.count(values[-1])
        if self.first_row != self._receipt.first_row:
            raise _Changed

    def finish(self) -> Future[Receipt]:
        if self.digest != self._receipt.rows:
            raise _Changed
        done: Future[Receipt] = Future()
        done.set_result(self._receipt)
        return done


class _ShardFile(_RowDigest):
    """Writes one shard, and any files that go with it, to a scratch folder, and then moves or uploads them."""

    def __init__(self, plan: WritePlan, number: int, scratch: Path, uploader: _Uploader) -> None:
        super().__init__()
        self._plan, self._number, self._uploader = plan, number, uploader
        self._staging, self._name = plan.staging, plan.names[number]
        self._folder = scratch / str(number)
        self._folder.mkdir()
        self._writer = plan.open_writer(self._folder, number)
        self._transfer = self._staging.output.transfer(
            self._folder / self._name, self._staging.place_of(self._name), plan.length is None and len(plan.names) > 1
        )

    def add(self, values: Sequence[Any]) -> None:
        self.count(values[-1])
        self._writer.add(values[:-1])
        if self._plan.only_appends:
            self._transfer.drain()

    def finish(self) -> Future[Receipt]:
        entry = self._writer.finish()
        return self._uploader.submit_next(lambda: self._store(entry))

    def _store(self, entry: ShardEntry | None) -> Receipt:
        staging, output = self._staging, self._staging.output
        staging.check_claim()
        others = [path for path in self._folder.iterdir() if path.name != self._name]
        files = {path.name: output.transfer(path, staging.place_of(path.name)).finish() for path in others}
        files[self._name] = self._transfer.finish()
        output.sync(staging.within)
        shutil.rmtree(self._folder)
        receipt = Receipt(self._number, self._plan.settings, self.first_row, self.digest, files, entry)
        if self._plan.reader.rerun_stages is not None:
            write_receipt(staging, receipt)
        return receipt
