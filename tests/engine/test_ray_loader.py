import ipaddress
import os
import sys
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
from helpers import batches_of, encode, number_stream, numbers, picture, printed_by, real_ids, values_of
from ray_cluster import CPUS, local_ray  # noqa: F401

import feedline as fl
from feedline import vision as V

pytestmark = pytest.mark.usefixtures("local_ray")


def plain(value):
    return value if isinstance(value, list) else value.tolist()


def test_batches_are_the_same_as_local_ones_and_belong_to_the_caller(tmp_path):
    records = {
        "image": [encode(picture(40, 50 + n, n)) for n in range(21)],
        "tokens": [np.arange(n) for n in range(21)],
        "name": [str(n) for n in range(21)],
    }
    ops = [V.Decode(), V.RandomResizedCrop(16), V.RandomHorizontalFlip(), V.ToTensor()]
    dataset = fl.convert(records, tmp_path, shards=2).shuffle().shard(1, 2).map(ops).batch(4, last="fill")
    remote, local = dataset.loader(engine="ray", seed=3), dataset.loader(workers=0, seed=3)
    assert remote.workers == CPUS
    for _ in range(2):
        for found, wanted in zip(remote, local, strict=True):
            assert {name: plain(v) for name, v in found.items()} == {name: plain(v) for name, v in wanted.items()}
            assert found["image"].flags.writeable
            assert found["tokens"].values.flags.writeable
            assert remote.state_dict() == local.state_dict()


def test_reading_and_maps_run_on_the_cluster():
    class Records:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {"id": os.getpid()}

    read = fl.from_items(Records()).batch(2)
    mapped = number_stream(8).map(lambda _: os.getpid(), on="id").batch(2)
    by_batch = numbers(8).batch(2).map(lambda ids: np.add(ids * 0, os.getpid(), out=ids), on="id")
    for dataset in (read, mapped, by_batch):
        workers = values_of(dataset.loader(engine="ray"))
        assert len(workers) == 8
        assert os.getpid() not in workers


def test_errors_keep_their_type_and_bad_records_can_be_replaced():
    def check(i):
        if i == 5:
            raise KeyError(f"bad {i}")
        return i

    dataset, seen = numbers(12).map(check, on="id").batch(2), []
    with pytest.raises(KeyError) as caught:
        seen.extend(batch["id"].tolist() for batch in dataset.loader(engine="ray"))
    assert seen == [[0, 1], [2, 3]]
    assert 'raise KeyError(f"bad {i}")' in "".join(traceback.format_exception(caught.value))
    assert "record 5" in caught.value.__notes__[0]
    assert real_ids(dataset.loader(engine="ray", on_error="replace")) == [*range(5), *range(6, 12)]


def test_what_cannot_be_sent_is_a_clear_error():
    lock = threading.Lock()
    with pytest.raises(fl.WorkerError, match=r'engine="ray".*lock'):
        list(numbers(2).map(lambda i: lock.locked(), on="id").loader(engine="ray"))


@pytest.mark.parametrize("sign", [9, 15])
def test_an_epoch_survives_a_killed_worker(tmp_path, sign):
    def work(i, rng):
        if i == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), sign)
            time.sleep(5)
        return i + rng.random()

    dataset = numbers(12).shuffle().map(work, on="id").batch(3)
    found = batches_of(dataset.loader(engine="ray", seed=0))
    assert (tmp_path / "died").exists()
    assert found == batches_of(dataset)


def test_a_record_that_kills_every_worker_is_an_error_and_a_later_epoch_runs(tmp_path):
    def work(i):
        return i if (tmp_path / "mended").exists() else os._exit(1)

    loader = numbers(1).map(work, on="id").loader(engine="ray", on_error="replace")
    with pytest.raises(fl.WorkerError, match="Ray worker died"):
        list(loader)
    (tmp_path / "mended").touch()
    assert values_of(loader) == [0]


def test_closing_frees_the_cluster_and_the_threads():
    loader = numbers(9).map(lambda i: i and time.sleep(999), on="id").loader(engine="ray", workers=1)
    running = iter(loader)
    next(running)
    loader.close()
    assert values_of(numbers(4).map(abs, on="id").loader(engine="ray")) == [0, 1, 2, 3]
    for thread in threading.enumerate():
        if thread.name == "feedline":
            thread.join(30)
            assert not thread.is_alive()


def test_the_local_ray_uses_only_loopback_and_has_no_dashboard():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    addresses = set()
    for process in processes:
        try:
            assert not any(part.endswith("dashboard.py") for part in process.cmdline())
            addresses |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
        except psutil.NoSuchProcess:
            continue
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)


def test_a_loader_never_starts_ray_outlives_a_shutdown_and_lets_the_process_exit(monkeypatch):
    code = """
        import time, pytest, ray, feedline as fl
        from ray_cluster import start_local
        slow = fl.from_items(range(400)).map(lambda i: time.sleep(0.05) or i, on="value")
        with pytest.raises(fl.UsageError, match=r"ray.init\\(\\)"):
            slow.loader(engine="ray")
        start_local(2)
        loader = slow.loader(2, engine="ray")
        print(next(iter(loader))["value"], ray.nodes()[0]["NodeManagerAddress"])
        ray.shutdown()
        with pytest.raises(fl.UsageError, match="running Ray"):
            next(iter(loader))
        assert not ray.is_initialized()
        start_local(2)
        running = iter(loader)
        print(next(running)["value"], ray.nodes()[0]["NodeManagerAddress"])
    """
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")
    assert printed_by(code).splitlines() == ["0 127.0.0.1"] * 2


def test_tasks_agree_with_worker_processes_on_a_hash():
    hashed = numbers(8).map(lambda _: hash("cat"), on="id")
    with hashed.loader(engine="ray") as remote, hashed.loader(1, processes=True) as local:
        assert len({int(row["id"]) for loader in (remote, local) for row in loader}) == 1
