"""The cache: its limit, and sharing it among processes that may die."""

import gzip
import os
import subprocess
import sys
import tarfile
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import printed_by
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet
from remote_data import blob, bytes_in, cache, labels, wait_until, web, write  # noqa: F401

import feedline as fl
from feedline.engine.autotune import ITEM_SECONDS
from feedline.storage.cache import entries, expansion, pages
from feedline.storage.cache.disk import Cache

RANK = """
import sys; sys.path.insert(0, sys.argv[1])
import feedline as fl
from remote_data import labels
url, rank, limit, epochs = sys.argv[2], *map(int, sys.argv[3:])
loader = fl.open(url, cache_limit=limit).shuffle(locality=0).shard(rank, 3).batch(8).loader(workers=2)
for _ in range(epochs):
    print(*labels(loader), flush=True)
"""


def start_rank(url, rank, limit, epochs=1):
    command = [sys.executable, "-c", RANK, Path(__file__).parents[1] / "support", url, *map(str, (rank, limit, epochs))]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def cached_bytes(folder):
    total = 0
    for path in [*folder.glob("*.fetched"), *folder.glob("*.data"), *folder.glob("*.growing")]:
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def evicted_but_open(folder):
    """What this process keeps on the disk that the folder does not show."""
    total = 0
    for link in Path("/dev/fd").iterdir():
        with suppress(OSError):
            if os.readlink(link).startswith(str(folder)) and not (status := link.stat()).st_nlink:
                total += 512 * status.st_blocks
    return total


@pytest.mark.parametrize("limit", [0, 300_000, 2_000_000])
@pytest.mark.parametrize("locality", [0, 1, None])
@pytest.mark.slow
def test_the_limit_holds_and_changes_no_batch(web, tmp_path, cache, limit, locality):
    local = write(tmp_path / "data", 400, 16)
    cache.mkdir()
    (cache / "mine.data").write_bytes(b"")
    batches = []
    for batch in fl.open(f"{web.url}/data", cache_limit=limit).shuffle(locality=locality).batch(8).loader(0, seed=0):
        batches.append(batch)
        assert cached_bytes(cache) <= limit
        assert evicted_but_open(cache) <= 2 * limit + 1_000_000
    assert labels(batches) == labels(
        local.shuffle(locality=8 if locality is None else locality).batch(8).loader(seed=0)
    )
    assert (cache / "mine.data").exists()


@pytest.mark.slow
def test_a_cache_that_holds_the_files_in_play_fetches_each_once(web, tmp_path):
    write(tmp_path / "data", 800, 32)
    batches = fl.open(f"{web.url}/data", cache_limit="4MB").shuffle(locality=2).batch(16)
    # Quick steps would be made many at a time, which puts more files in play.
    slow = batches.map(lambda batch: time.sleep(ITEM_SECONDS) or batch)
    assert len(labels(slow.loader(workers=0))) == 800
    assert web.sent(".arrow") < 1.05 * bytes_in(tmp_path / "data", "*.arrow")


def test_what_was_used_last_is_evicted_last(web, tmp_path):
    write(tmp_path / "data", 100, 4)
    for row in (0, 25, 50, 0, 75):
        assert fl.open(f"{web.url}/data", cache_limit=1_700_000)[row]["image"] == blob(row)
    for row, is_fetched in ((0, False), (25, True)):
        web.requests.clear()
        fl.open(f"{web.url}/data", cache_limit=1_700_000)[row]
        assert bool(web.sent(".arrow")) == is_fetched


@pytest.mark.slow
def test_ranks_share_what_each_fetches(web, tmp_path):
    write(tmp_path / "data", 3000, 6, 20_000)
    ranks = [start_rank(f"{web.url}/data", rank, 10**9) for rank in range(3)]
    assert sorted(int(word) for rank in ranks for word in rank.communicate()[0].split()) == list(range(3000))
    assert web.sent(".arrow") < 1.1 * bytes_in(tmp_path / "data", "*.arrow")


@pytest.mark.slow
def test_ranks_outlive_each_others_evictions_and_deaths(web, tmp_path, cache):
    write(tmp_path / "data", 240, 8)
    url, limit = f"{web.url}/data", 2_000_000
    doomed = [start_rank(url, rank, limit, 10**6) for rank in range(2)]
    try:
        assert all(rank.stdout.readline() for rank in doomed)
        ranks, asked = [start_rank(url, rank, limit) for rank in range(3)], len(web.requests)
        wait_until(lambda: len(web.requests) > asked + 300)
    finally:
        for rank in doomed:
            rank.kill()
            rank.communicate()
    assert sorted(int(word) for rank in ranks for word in rank.communicate()[0].split()) == list(range(240))
    assert cached_bytes(cache) <= limit


def write_compressed(folder):
    write(folder, 80, 8, format="tfrecord")
    for path in sorted(folder.glob("*.tfrecord*"))[1:]:  # the first stays plain
        path.write_bytes(gzip.compress(path.read_bytes(), 1))


@pytest.mark.parametrize("is_remote", [False, True])
def test_expanded_copies_are_evicted_and_made_again(web, tmp_path, cache, is_remote):
    write_compressed(tmp_path / "data")
    files = [f"{web.url if is_remote else tmp_path}/data/{path.name}" for path in sorted((tmp_path / "data").iterdir())]
    dataset = fl.open(files, cache_limit="0.7 MB")
    assert 0 < cached_bytes(cache) <= 700_000
    assert sorted(labels(dataset.shuffle(locality=1).batch(5))) == list(range(80))
    assert cached_bytes(cache) <= 700_000
    for path in cache.glob("*.data"):
        path.unlink()
    assert labels(fl.open(files, cache_limit=0).batch(16)) == list(range(80))


def write_gzipped(folder, format, files, rows):
    """Each file expands to a little over `rows` times 100 kB."""
    write(folder, files * rows, files, 100_000, format=format)
    for path in folder.iterdir():
        path.unlink() if path.suffix == ".idx" else path.write_bytes(gzip.compress(path.read_bytes(), 0))


@pytest.fixture
def peaks(cache, monkeypatch):
    """What the folder holds after each write to a copy."""
    seen, write = [], expansion.Draft.write

    def watched(draft, data):
        count = write(draft, data)
        with Cache(cache)._ledger():
            seen.append(cached_bytes(cache))
        return count

    monkeypatch.setattr(expansion.Draft, "write", watched)
    return seen


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("format", ["tfrecord", "webdataset"])
def test_a_copy_that_outgrows_the_limit_is_refused_there(web, tmp_path, cache, peaks, format, is_remote):
    write_gzipped(tmp_path / "data", format, 1, 60)
    (path,) = (tmp_path / "data").iterdir()
    location = f"{web.url}/data/{path.name}" if is_remote else path
    with pytest.raises(fl.DataError, match=rf"{path.name} is read from an expanded copy.*cache_limit="):
        fl.open(location, cache_limit="3MB")
    assert 0 < max(peaks) <= 3_000_000
    assert cached_bytes(cache) == 0
    assert len(fl.open(location, cache_limit="20MB")) == 60
    for copy in cache.glob("*.data"):
        copy.unlink()
    with pytest.raises(fl.DataError, match="expanded copy"):  # and no record is blamed
        list(fl.open(location, cache_limit="3MB").batch(4).loader(on_error="replace"))


def test_copies_made_side_by_side_share_the_limit(tmp_path, cache, peaks, monkeypatch):
    monkeypatch.setattr("feedline.core.cpus.usable", lambda: 8)
    write_gzipped(tmp_path / "data", "tfrecord", 8, 30)
    cache.mkdir(exist_ok=True)
    (left := cache / f"{'0' * 16}.{'0' * 16}.growing").write_bytes(bytes(3_000_000))  # as by a killed process
    assert labels(fl.open(tmp_path / "data", cache_limit="4MB").batch(30), 100_000) == list(range(240))
    assert max(peaks) <= 4_000_000
    assert not left.exists()


def test_a_full_shuffle_of_copies_keeps_to_the_limit(tmp_path, cache, caplog, monkeypatch):
    monkeypatch.setattr("feedline.storage.cache.cached_files.CROWDED_READS", 2)  # batches may be read several at once
    write_gzipped(tmp_path / "data", "tfrecord", 12, 5)
    local, batches = write(tmp_path / "plain", 60, 12, 100_000), []
    for batch in fl.open(tmp_path / "data", cache_limit="1.2MB").shuffle().batch(6).loader(workers=0, seed=1):
        batches.append(batch)
        assert cached_bytes(cache) <= 1_200_000
        assert evicted_but_open(cache) <= 1_200_000 + 2 * 520_000
    assert labels(batches, 100_000) == labels(local.shuffle().batch(6).loader(seed=1), 100_000)
    assert "cache_limit=" in caplog.text


@pytest.mark.slow
def test_500_remote_shards_under_a_limit_of_64_descriptors(web, tmp_path):
    write(tmp_path / "data", 1000, 500, 10)
    code = """
        import resource, sys, feedline as fl
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        kept = list(fl.open(sys.argv[1]).shuffle(locality=0).batch(200).loader(workers=2))
        print(sum(int(batch["label"].sum()) for batch in kept))
    """
    assert printed_by(code, f"{web.url}/data") == str(sum(range(1000)))


def test_limits_as_people_write_them(monkeypatch):
    sizes = {"200GB": 200 * 10**9, "1.5 GiB": 3 << 29, "64m": 64 * 10**6, "512": 512, 2e9: 2 * 10**9, 0: 0}
    assert {given: Cache(limit=given).limit for given in sizes} == sizes
    monkeypatch.setenv("FEEDLINE_CACHE_LIMIT", "1TB")
    assert Cache().limit == 10**12
    for wrong in ("lots", "1,5GB", -1, True, float("nan"), [1]):
        with pytest.raises(fl.UsageError, match="cache_limit"):
            fl.open("anything", cache_limit=wrong)


def test_a_cache_that_cannot_be_written_is_named(web, tmp_path):
    write(tmp_path / "data", 4, 1)
    with pytest.raises(fl.DataError, match=r"manifest\.json/cache cannot be used.*cache_dir"):
        fl.open(f"{web.url}/data", cache_dir=tmp_path / "data/manifest.json/cache")


def test_an_entry_cannot_be_found_once_it_has_begun_to_close(monkeypatch):
    def close(descriptor):
        found.append(alive.get("entry"))  # as another thread may, since closing lets go of the GIL
        really_close(descriptor)

    alive, found, really_close = weakref.WeakValueDictionary(), [], os.close
    with monkeypatch.context() as patch:
        patch.setattr(os, "close", close)
        alive["entry"] = entries.Entry(os.open(os.devnull, os.O_RDONLY), 0, None)
    assert found == [None]


@pytest.mark.parametrize("size", [10, 2 * expansion.ALWAYS_ALLOWED_BYTES])
@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.tar.gz", "a.tfrecord.gz"])
def test_an_unwritable_cache_is_blamed_and_not_the_file(tmp_path, name, size):
    path, value = tmp_path / name, bytes(size)
    if name == "a.jsonl.gz":
        path.write_bytes(gzip.compress(b'{"x": "%s"}' % (b"a" * size)))
    elif name == "a.tar.gz":
        (tmp_path / "0.bin").write_bytes(value)
        with tarfile.open(path, "w:gz") as archive:
            archive.add(tmp_path / "0.bin", "0.bin")
    else:
        fl.convert({"x": [value]}, tmp_path / "records", format="tfrecord")
        (records,) = (tmp_path / "records").glob("*.tfrecord*")
        path.write_bytes(gzip.compress(records.read_bytes()))
    assert len(fl.open(path, cache_dir=tmp_path / "writable")) == 1
    with pytest.raises(fl.DataError, match=r"^the cache in .* cannot be used: Not a directory.*cache_dir"):
        fl.open(path, cache_dir=path / "cache")


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_small_table_needs_no_writable_cache(tmp_path, name):
    write_table = parquet.write_table if name == "a.parquet" else feather.write_feather
    write_table(pa.table({"x": range(10)}), tmp_path / name, compression="zstd")
    assert [row["x"] for row in fl.open(tmp_path / name, cache_dir=tmp_path / name / "cache")] == list(range(10))


@given(
    st.lists(st.sampled_from("...wwdp"), min_size=1, max_size=40),
    st.integers(1, 20),
    st.booleans(),
)
def test_requests_cover_the_wanted_pages_and_none_twice(tmp_path_factory, kinds, run, may_widen):
    """A page is wanted, due for prefetch, present or none of those."""
    states, asked, go = np.repeat(kinds, run), [], threading.Event()

    def content(start, stop):
        go.wait()
        asked.append(range(start // pages.PAGE_BYTES, stop // pages.PAGE_BYTES))
        return iter(())

    folder = tmp_path_factory.mktemp("pages")
    entry = pages.PagedEntry(folder / "file", len(states) * pages.PAGE_BYTES, Cache(folder, "1GB"), content)
    entry.present[:], entry.to_prefetch[:] = states == "p", states == "d"
    first, second = (entry.request(states == "w", may_widen=may_widen) for _ in range(2))
    everything = list(entry._requests.values())
    go.set()
    pages.wait(first)
    assert set(first) == set(second)
    assert entry.present[states == "w"].all()
    pages.wait(everything)
    fetched = [page for span in asked for page in span]
    assert len(fetched) == len(set(fetched))
    assert "p" not in states[fetched]
    assert all(len(span) <= pages.REQUEST_PAGES for span in asked)
    reach = pages.REQUEST_PAGES if may_widen else pages.NEIGHBOURHOOD_PAGES
    assert all(np.abs(np.flatnonzero(states == "w") - page).min() < reach for page in fetched)
