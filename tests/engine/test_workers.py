import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
from helpers import batches_of, number_stream, numbers, printed_by, real_ids, run_python, values_of

import feedline as fl
from feedline.core import memory
from feedline.engine import autotune
from feedline.engine.batch_maker import WorkResult

WAYS = pytest.mark.parametrize(
    "way", [{"workers": 0}, {"workers": 3}, {"workers": 2, "processes": True}], ids=["inline", "threads", "processes"]
)


def failing_at(*bad):
    def check(i):
        if i in bad:
            raise KeyError(f"bad {i}")
        return i

    return check


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@WAYS
def test_output_is_in_order_on_every_pass(way):
    def dawdle(i, rng):
        time.sleep(rng.random() / 200)
        return i * i

    with numbers(10).map(dawdle, on="id").loader(**way) as loader:
        assert [values_of(loader) for _ in range(3)] == [[i * i for i in range(10)]] * 3


@WAYS
@pytest.mark.parametrize("bad", [2, 700])
def test_everything_before_an_error_arrives_and_then_the_error(way, bad):
    seen = []
    with numbers(1000).map(failing_at(bad), on="id").loader(**way) as loader, pytest.raises(KeyError) as caught:
        seen.extend(sample["id"] for sample in loader)
    assert seen == list(range(bad))
    report = "".join(traceback.format_exception(caught.value))
    assert 'raise KeyError(f"bad {i}")' in report
    assert f"while loading record {bad}" in report


@WAYS
@pytest.mark.parametrize("size", [None, 1, 2])
def test_a_generator_that_raises_delivers_what_came_before(way, size):
    def generate():
        yield from ({"id": 0}, {"id": 1})
        raise OSError("the third")

    stream, seen = fl.from_generator(generate), []
    with (stream.batch(size) if size else stream).loader(**way) as loader, pytest.raises(OSError, match="third"):
        seen.extend(i for batch in loader for i in np.ravel(batch["id"]))
    assert seen == [0, 1]


@WAYS
def test_errors_keep_their_type_however_they_are_built(way):
    class PickyError(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code}: {reason}")

    def fail(batch):
        raise PickyError(7, "no")

    with numbers(4).batch(2).map(fail).loader(**way) as loader, pytest.raises(PickyError, match="7: no") as caught:
        list(loader)
    assert "starts with record 0" in caught.value.__notes__[0]


def test_stop_iteration_in_a_map_never_ends_an_epoch_silently():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(numbers(4).map(lambda i: next(iter(())), on="id"))


def test_the_process_exits_after_an_error_or_an_abandoned_epoch():
    code = """
        import time, feedline as fl
        stuck = iter(fl.from_items(range(9)).map(lambda i: i and time.sleep(999), on="value").loader(workers=2))
        next(stuck)
        list(fl.from_items(range(9)).map(lambda i: 1 // (i - 2), on="value").loader(workers=2, processes=True))
    """
    result = run_python(code)
    assert result.returncode == 1
    assert "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(
    ("die", "message"), [(lambda: os._exit(3), "exited with code 3"), (lambda: os.kill(os.getpid(), 9), "signal 9")]
)
def test_a_dead_worker_is_an_error_and_the_next_epoch_has_new_ones(tmp_path, die, message):
    def work(i):
        return die() if i == 5 and not (tmp_path / "mended").exists() else i

    with numbers(8).map(work, on="id").loader(workers=2, processes=True, on_error="replace") as loader:
        with pytest.raises(fl.WorkerError, match=message):
            list(loader)
        (tmp_path / "mended").touch()
        assert values_of(loader) == list(range(8))


def test_processes_run_sources_and_maps_and_end_with_the_loader(tmp_path):
    class Records:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {"id": os.getpid()}

    both = fl.concat([fl.from_items(Records()), fl.convert(numbers(8), tmp_path).map(lambda _: os.getpid(), on="id")])
    loader = both.batch(2).loader(workers=2, processes=True)
    workers = set(values_of(loader))
    assert set(values_of(loader)) <= {child.pid for child in psutil.Process().children()}
    assert os.getpid() not in workers
    del loader
    gc.collect()
    assert not any(map(psutil.pid_exists, workers))


def test_what_cannot_be_sent_to_a_process_is_a_clear_error():
    lock = threading.Lock()
    with pytest.raises(fl.WorkerError, match=r"lock.*use threads"):
        list(numbers(2).map(lambda i: lock.locked(), on="id").loader(workers=1, processes=True))


STUCK = """
    import signal, sys, time, feedline as fl
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job starts without
    def work(i):
        if i:
            print("working", flush=True)
            time.sleep(999)
    for sample in fl.from_items(range(9)).map(work, on="value").loader(workers=2, processes=sys.argv[1] == "True"):
        pass
"""


@pytest.mark.parametrize(("processes", "sign"), [(False, signal.SIGINT), (True, signal.SIGINT), (True, signal.SIGKILL)])
def test_an_interrupted_run_ends_and_leaves_nothing_behind(processes, sign):
    shared_memory = set(os.listdir("/dev/shm")) if os.path.isdir("/dev/shm") else None
    command = [sys.executable, "-c", textwrap.dedent(STUCK), str(processes)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        run.stdout.readline()
        workers = psutil.Process(run.pid).children()
        run.send_signal(sign)
        assert run.wait(timeout=30) == -sign
    assert len(workers) == (2 if processes else 0)
    assert eventually(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers))
    assert shared_memory is None or set(os.listdir("/dev/shm")) <= shared_memory


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.slow
def test_abandoned_iterators_leave_no_threads_or_descriptors(processes):
    def usage():
        return threading.active_count(), psutil.Process().num_fds(), len(gc.get_objects()) // 2000

    with numbers(100).map(abs, on="id").batch(4).loader(workers=2, processes=processes) as loader:
        list(loader)
        gc.collect()
        before = usage()
        for _ in range(1000):
            next(iter(loader))
        gc.collect()
        assert eventually(lambda: (np.subtract(usage(), before) <= [0, 0, 1]).all())


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.slow
def test_a_forked_child_can_go_on_reading(tmp_path, processes):
    code = """
        import os, sys, numpy, feedline as fl
        dataset = fl.convert({"id": numpy.arange(400)}, sys.argv[1]).map(abs, on="id").batch(4)
        loader = dataset.loader(workers=2, processes=sys.argv[2] == "True")
        running = iter(loader)
        next(running)
        child = os.fork()
        if child:
            os.waitpid(child, 0)
        print([sum(len(batch["id"]) for batch in batches) for batches in (running, loader)], flush=True)
    """
    assert printed_by(code, tmp_path, processes).splitlines() == ["[396, 400]"] * 2


def test_work_goes_on_while_the_consumer_computes_but_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(autotune, "BYTES_IN_FLIGHT", 40 << 20)
    made = set()
    large = numbers(1000).map(lambda i: made.add(i) or np.zeros(10 << 20, np.uint8), on="id")
    running = iter(large.loader(workers=16))
    for _ in range(10):
        next(running)
        time.sleep(0.1)
    assert eventually(lambda: len(made) > 11)
    time.sleep(0.2)
    assert len(made) <= 10 + 4 + 1  # and the rest of the work item that the consumer has taken


@pytest.mark.parametrize(("consumer_seconds", "steps", "jobs"), [(0, 3, 20), (1, 1, 7)])
def test_many_workers_get_long_jobs_only_if_the_consumer_keeps_them_busy(consumer_seconds, steps, jobs):
    tuner = autotune.Autotuner(16)
    for _ in range(10):
        tuner.observe(WorkResult(None, [{}], seconds={"decode": 0.04}, nbytes=38_000_000))
        tuner.observe_consumer(consumer_seconds)
    assert (tuner.steps_per_item(), tuner.items_in_flight()) == (steps, jobs)


@pytest.mark.parametrize(("workers", "steps"), [(2, 1), (8, 2), (16, 3), (64, 3)])
def test_more_workers_plan_several_image_batches_at_once_and_do_not_split_them(workers, steps):
    tuner = autotune.Autotuner(workers)
    for _ in range(10):
        tuner.observe(WorkResult(None, [{}], seconds={"decode": 0.02}, nbytes=38_000_000))
    assert tuner.steps_per_item() == steps
    assert tuner.items_in_flight() > workers


def test_delivered_memory_is_reused_only_when_nothing_refers_to_it():
    first = memory.empty((1 << 20,), np.uint8)
    first[:], address = 1, first.ctypes.data
    view = memoryview(first[5:].reshape(-1, 1).T[0])
    del first
    memory.empty((1 << 20,), np.uint8)[:] = 2
    assert bytes(view[:3]) == b"\1\1\1"
    del view
    assert memory.empty((1 << 20,), np.uint8).ctypes.data == address


def test_closing_stops_an_epoch_and_a_later_one_still_runs():
    before, loader = threading.active_count(), numbers(100).batch(2).loader(workers=4)
    running = iter(loader)
    next(running)
    loader.close()
    assert eventually(lambda: threading.active_count() <= before)
    with pytest.raises(fl.UsageError, match="closed"):
        next(running)
    assert len(batches_of(loader)) == 50


@WAYS
@pytest.mark.parametrize("source", [numbers, number_stream])
def test_bad_records_are_replaced_marked_and_counted(way, source):
    bad, batches = (3, 4, 17), []
    for rank in range(2):
        dataset = source(21).map(failing_at(*bad), on="id").shuffle(buffer=5).shard(rank, 2).batch(4, last="fill")
        with dataset.loader(seed=0, on_error="replace", **way) as loader:
            own = list(iter(loader))
            assert [batch["id"].tolist() for batch in own] == batches_of(dataset, on_error="replace")
            batches += own
    assert [len(batch["id"]) for batch in batches] == [4] * 6
    assert sorted(real_ids(batches)) == sorted(set(range(21)) - set(bad))


def test_replacements_are_capped_in_each_epoch():
    dataset = numbers(20).map(failing_at(1, 8, 15), on="id").batch(4)
    loader = dataset.loader(on_error="replace", max_errors=3)
    assert [sum(values_of(loader, "valid")) for _ in range(3)] == [17] * 3
    assert loader.stats(show=False).errors == 9
    with pytest.raises(fl.DataError, match=r"max_errors=2.*record 15.*bad 15"):
        list(dataset.loader(on_error="replace", max_errors=2))
    with pytest.raises(KeyError, match="bad 0") as caught:
        list(numbers(4).map(failing_at(0, 1, 2, 3), on="id").batch(2).loader(on_error="replace"))
    assert 'raise KeyError(f"bad {i}")' in "".join(traceback.format_exception(caught.value))


def test_stats_name_the_bottleneck(capsys):
    def slow(i):
        time.sleep(0.02)
        return i

    loader = numbers(10).map(abs, on="id").map(slow, on="id").batch(2).loader(workers=0)
    list(loader)
    stats = loader.stats()
    assert (stats.samples, stats.steps, list(stats.stages)) == (10, 5, ["read", "map(abs)", "map(slow)", "batch"])
    assert "Bottleneck: map(slow)" in capsys.readouterr().out
    stats.waited, stats.busy = 0.01, 1.0
    assert stats.bottleneck == "consumer"
