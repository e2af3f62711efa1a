"""The user's Python may be impure, stateful, unsafe on threads, and may itself use datasets."""

import itertools
import os
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from helpers import batches_of, number_stream, numbers, printed_by, values_of

import feedline as fl
from feedline.core import user_lock


class Shared:
    """Like an open file or a tokenizer, it gives a wrong answer if another call comes between its two steps."""

    def __init__(self, length=300):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.position = index
        time.sleep(1e-5)
        return self.position


@pytest.mark.parametrize(
    "use",
    [
        lambda s: fl.from_items(s, columns="id"),
        lambda s: fl.from_items(s, columns="id").cache(),
        lambda s: fl.from_items(s, columns="id").map(s.__getitem__, on="id").map(lambda i: s[i], on="id"),
        lambda s: numbers(300).filter(lambda i: s[i] == i, on="id"),
        lambda s: fl.from_generator(lambda: (s[i] for i in range(300)), columns="id").map(lambda i: s[i], on="id"),
        lambda s: fl.concat(
            [fl.from_items(s, columns="id").take(100), numbers(300).skip(100).map(lambda i: s[i], on="id")]
        ),
    ],
)
def test_one_thread_at_a_time_runs_all_of_the_users_functions(use, monkeypatch):
    monkeypatch.setattr("feedline.engine.workers.choice.default_workers", lambda: 4)
    shared = Shared()
    batches = use(shared).batch(16).map(lambda ids: np.array([shared[i] for i in ids]), on="id")
    loaders = [batches.loader(workers=4) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(values_of, loaders)) == [list(range(300))] * 2


def test_a_conversion_calls_one_thread_at_a_time(tmp_path):
    assert values_of(fl.convert(fl.from_items(Shared(), columns="id"), tmp_path, workers=4)) == list(range(300))


@pytest.mark.parametrize("kind", ["map", "filter", "items"])
def test_thread_safe_functions_run_side_by_side(kind, monkeypatch):
    monkeypatch.setattr("feedline.engine.workers.choice.default_workers", lambda: 2)
    inside, met = set(), threading.Event()

    def meet(i):
        inside.add(threading.get_ident())
        if len(inside) > 1:
            met.set()
        met.wait(10)
        return i

    class Items(Shared):
        __getitem__ = staticmethod(meet)

    dataset = {
        "map": lambda: numbers(8).map(meet, on="id", thread_safe=True),
        "filter": lambda: numbers(8).filter(lambda i: meet(i) >= 0, on="id", thread_safe=True),
        "items": lambda: fl.from_items(Items(8), columns="id", thread_safe=True),
    }[kind]()
    started = time.monotonic()
    assert values_of(dataset.batch(8), workers=2) == list(range(8))
    assert met.is_set()
    assert time.monotonic() - started < 10  # so no call gave up waiting


def doubled(count):
    return numbers(count).map(lambda i: 2 * i, on="id")


def test_datasets_within_the_users_code_do_not_deadlock(monkeypatch):
    monkeypatch.setattr(user_lock, "IDLE_SECONDS", 1000.0)  # none of these needs a stall to go on
    monkeypatch.setattr(user_lock, "STALL_SECONDS", 1000.0)
    inner, expected = doubled(20), list(range(0, 40, 2))
    begun = iter(inner.repeat().loader(workers=2))
    next(begun)

    def total(i):
        return sum(values_of(doubled(3).map(lambda j: j + sum(values_of(doubled(2), workers=2)), on="id"), workers=2))

    assert values_of(numbers(20).map(lambda i: inner[i]["id"], on="id").batch(4), workers=3) == expected
    assert values_of(fl.from_items(inner).batch(4), workers=3) == expected
    assert values_of(fl.from_generator(lambda: inner.loader(workers=2)).map(dict).batch(4), workers=3) == expected
    assert values_of(numbers(6).map(total, on="id"), workers=3) == [12] * 6
    assert values_of(numbers(6).map(lambda i: len(inner.filter(bool, on="id")), on="id"), workers=3) == [19] * 6
    assert set(values_of(numbers(200).map(lambda i: next(begun)["id"], on="id"), workers=3)) == set(expected)
    begun.close()


def test_code_that_waits_for_another_thread_does_not_hang(monkeypatch):
    monkeypatch.setattr(user_lock, "IDLE_SECONDS", 0.05)
    monkeypatch.setattr(user_lock, "STALL_SECONDS", 0.5)
    inner = doubled(4)
    with ThreadPoolExecutor(1) as pool:
        through_pool = numbers(4).map(lambda i: pool.submit(inner.__getitem__, i).result()["id"], on="id")
        assert values_of(through_pool, workers=2) == [0, 2, 4, 6]

    fed, seen = queue.SimpleQueue(), []
    for number in range(17):  # the first few are read at once, to find the columns
        fed.put(number)
    for sample in fl.from_generator(lambda: iter(fed.get, None), columns="id").map(dict).loader(workers=2):
        seen.append(sample["id"])
        fed.put(len(seen) + 16 if len(seen) < 5 else None)
    assert seen == list(range(21))


def test_stats_name_serial_python_and_both_remedies(capsys):
    def slow(i):
        time.sleep(0.002)
        return i

    for thread_safe in (False, True):
        loader = numbers(100).map(slow, on="id", thread_safe=thread_safe).batch(10).loader(workers=4)
        list(loader)
        assert loader.stats().bottleneck == "map(slow)"
        printed = capsys.readouterr().out
        assert ("thread_safe=True" in printed, "processes=True" in printed) == (not thread_safe, not thread_safe)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda data: data.batch(4),
        lambda data: data.shard(0, 1, size=8).batch(4),
        lambda data: fl.mix([data, data], [1, 1], length=8).batch(4),
        lambda data: fl.concat([data, number_stream(0)]).batch(4),
    ],
)
def test_a_map_with_an_epoch_parameter_is_given_the_epoch(arrange):
    loader = (
        arrange(numbers(8).map(lambda i, epoch: epoch, on="id")).map(lambda i, epoch: i + 10 * epoch, on="id").loader()
    )
    next(iter(loader))  # which must not count as an epoch
    assert [values_of(loader) for _ in range(3)] == [[0] * 8, [11] * 8, [22] * 8]


def test_a_parameter_that_the_user_fills_is_not_given_the_epoch():
    def add(i, epoch):
        return i + epoch

    assert values_of(numbers(2).map(lambda epoch: epoch + 5, on="id").cache()) == [5, 6]
    assert values_of(numbers(2).map(partial(add, epoch=7), on="id").cache()) == [7, 8]


def shuffled_by(epoch):
    return np.random.default_rng(epoch).permutation(40).tolist()


def test_a_generator_that_takes_the_epoch_resumes_exactly():
    first, second = (fl.from_generator(shuffled_by, columns="id").batch(4).loader() for _ in range(2))
    assert values_of(first) == shuffled_by(0)
    list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert [values_of(second), values_of(second)] == [shuffled_by(1)[12:], shuffled_by(2)]
    stream, passes = fl.from_generator(shuffled_by, columns="id"), [i for n in range(4) for i in shuffled_by(n)]
    for repeated in (
        stream.repeat(2),
        stream.batch(8).repeat(2),
        fl.concat([stream]).repeat(2),
        fl.concat([stream.repeat(2)]),
    ):
        loader = repeated.loader()
        assert values_of(loader) + values_of(loader) == passes
    assert values_of(stream.repeat().take(160)) == passes
    windows = fl.from_generator(shuffled_by, columns="id").shard(0, 1, size=30).loader()
    assert values_of(windows) + values_of(windows) == (shuffled_by(0) + shuffled_by(1))[:60]


@pytest.mark.parametrize("changed", [shuffled_by(1), shuffled_by(0)[1:], shuffled_by(0)[:5]])
@pytest.mark.parametrize("arrange", [lambda data: data, lambda data: fl.concat([data.filter(bool)]).shuffle(buffer=3)])
def test_a_generator_that_has_changed_is_noticed(changed, arrange):
    first, second = (
        arrange(fl.from_generator(lambda ids=ids: ids, columns="id")).batch(4).loader()
        for ids in (shuffled_by(0), changed)
    )
    list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    with pytest.raises(fl.UsageError, match="other items before position 12"):
        list(second)


def test_items_are_copied():
    class Reusing(Shared):
        buffer = np.zeros(2)

        def __getitem__(self, index):
            self.buffer[:] = index
            return {"id": self.buffer, "inner": {"parts": [self.buffer]}}

    def halve(value):
        value /= 2
        return value

    for number, sample in enumerate(list(fl.from_items(Reusing()))):
        assert sample["id"][0] == sample["inner"]["parts"][0][0] == number
    torch = pytest.importorskip("torch")
    for data in (np.full((6, 2), 8.0), torch.full((6, 2), 8.0)):
        loader = fl.from_items(data).map(halve, on="value").batch(6).loader()
        assert [batches_of(loader, "value") for _ in range(2)] == [[[[4, 4]] * 6]] * 2
    assert fl.from_items(data)[0]["value"].untyped_storage().nbytes() == 8


def test_worker_processes_draw_different_numbers():
    own, legacy, plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    draws = [own.random, legacy.rand, plain.random, random.random, np.random.rand]
    dataset = numbers(400).map(lambda i: [draw() for draw in draws], on="id").batch(20)
    with dataset.loader(workers=3, processes=True) as loader:
        assert len(np.unique([values_of(loader), values_of(loader)])) == 2 * 400 * len(draws)


def test_worker_processes_start_each_epoch_from_the_present_state(tmp_path):
    (tmp_path / "settings.py").write_text(
        "import threading, types, numpy\nlevel, lock = 0, threading.Lock()\nclass Config:\n    scale = 0\n"
        "nested = types.SimpleNamespace(inner=types.SimpleNamespace(table=numpy.zeros(2000, int)))\n"
    )
    (tmp_path / "maps.py").write_text(
        "import random, numpy, settings\nrandom.seed(0)\nown = numpy.random.default_rng(0)\n"
        "from settings import nested\n"
        "def level(i): return settings.level + settings.Config.scale + nested.inner.table[5]\n"
        "def noise(i): return [random.random(), own.random()]\n"
    )
    code = """
        import feedline as fl, maps, numpy, settings
        local = {"level": 0}
        dataset = fl.from_arrays({"id": range(200)}).map(maps.noise, on="id", into="noise")
        dataset = dataset.map([maps.level, lambda x: x + local["level"]], on="id")
        with dataset.batch(10).loader(workers=2, processes=True) as loader:
            for epoch in 1, 2:
                settings.level, settings.Config.scale, local["level"] = epoch, 10 * epoch, 100 * epoch
                settings.nested.inner.table[5] = 1000 * epoch
                batches = list(loader)
                print(*numpy.unique([b["id"] for b in batches]), len(numpy.unique([b["noise"] for b in batches])))
    """
    assert printed_by(code, cwd=tmp_path).split() == ["1111", "400", "2222", "400"]


@pytest.mark.parametrize("options", [{"encoding": "utf-8"}, {"mode": "rb"}])
def test_worker_processes_open_a_file_again(tmp_path, options):
    lines = [f"café {number}\n".encode() for number in range(40)]
    (tmp_path / "lines").write_bytes(b"".join(lines))
    starts = [0, *itertools.accumulate(map(len, lines))]
    with open(tmp_path / "lines", **options) as file:
        dataset = numbers(40).map(lambda i: (file.seek(starts[i]), file.readline())[1], on="id")
        with dataset.loader(workers=2, processes=True) as loader:
            assert [row["id"] for row in loader] == [line if "mode" in options else line.decode() for line in lines]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_indexing_draws_anew_in_each_epoch_and_worker(options):
    torch = pytest.importorskip("torch")
    dataset = fl.concat([numbers(8).shuffle(reshuffle=False).map(lambda i, rng: rng.random(), on="id", into="noise")])
    loader = torch.utils.data.DataLoader(dataset, 2, **options)
    epochs = [list(loader) for _ in range(3)]
    assert len({noise for batches in epochs for noise in torch.cat([b["noise"] for b in batches]).tolist()}) == 24
    assert [torch.cat([b["id"] for b in batches]).tolist() for batches in epochs] == [values_of(dataset)] * 3


HASHES = [2**62 + 1, 2**63 + 12345, 2**62 + 3]


@pytest.mark.parametrize("ids", list(itertools.permutations(HASHES)))
def test_64_bit_hashes_stay_exact(ids, tmp_path):
    ids = list(ids)
    for dataset in (
        fl.from_arrays({"id": ids}),
        fl.from_items([{"id": i} for i in ids]),
        numbers(3).map(ids.__getitem__, on="id"),
        fl.from_generator(lambda: ids, columns="id"),
        fl.concat([fl.from_arrays({"id": [i]}) for i in ids]),
        fl.convert([{"id": i} for i in ids], tmp_path),
    ):
        assert values_of(dataset.batch(3)) == ids
    assert batches_of(fl.from_arrays({"id": [ids, ids]}).batch(2)) == [[ids, ids]]
    assert batches_of(numbers(1).map(lambda i: ids, on="id").cast(id="uint64").batch(1)) == [[ids]]


def late(value, usual):
    """A record that the types are not inferred from holds `value`."""
    return fl.from_generator(lambda: [usual] * 20 + [value], columns="id")


@pytest.mark.parametrize(
    "dataset",
    [
        lambda: fl.from_arrays({"id": [-1, 2**63 + 1]}),
        lambda: fl.from_arrays({"id": [0.5, 2**62 + 1]}),
        lambda: fl.concat([fl.from_arrays({"id": [-1]}), fl.from_arrays({"id": [2**63 + 1]})]),
        lambda: fl.concat([fl.from_arrays({"id": [0.5]}), fl.from_arrays({"id": [2**62 + 1]})]),
        lambda: fl.from_arrays({"id": np.ma.masked_equal([20.0, -9999.0], -9999.0)}),
        lambda: fl.from_arrays({"id": pytest.importorskip("pyarrow").array([2**62 + 1, None])}),
        lambda: numbers(2).map(lambda i: np.ma.masked_equal([1, 2], 2), on="id"),
        lambda: late(2**24 + 1, np.float32(1)),
        lambda: late(0.1, np.float32(1)),
        lambda: late(0.5, 1),
        lambda: late(float("nan"), 1),
        lambda: late(2**63, 1),
    ],
)
@pytest.mark.parametrize("converts", [False, True])
def test_a_value_that_would_change_is_refused(dataset, converts, tmp_path):
    with pytest.raises(fl.UsageError):
        fl.convert(dataset(), tmp_path) if converts else list(dataset().batch(2))


@pytest.mark.parametrize("workers", [0, 1, 8])
def test_the_schema_decides_a_batchs_type(workers):
    dataset = numbers(2048).map(lambda i: 0.5 if i % 97 == 0 else 1, on="id")
    assert dataset.schema == {"id": fl.Field("float64")}
    assert {batch["id"].dtype.name for batch in dataset.batch(8).loader(workers)} == {"float64"}
    padded = numbers(2048).map(lambda i: [0.5] if i % 97 == 0 else [1, 2], on="id").batch(8, pad={"id": 0})
    assert {batch["id"].dtype.name for batch in padded.loader(workers)} == {"float64"}


class Labelled:
    def __init__(self, classes):
        self.classes = classes

    def __len__(self):
        return len(self.classes)

    def __getitem__(self, index):
        return {"name": self.classes[index], "label": index}


@pytest.mark.parametrize("combine", [fl.concat, lambda parts: fl.mix(parts, [1, 1])])
@pytest.mark.parametrize(
    "step",
    [
        lambda data: data,
        lambda data: data.cast(label="int32"),
        lambda data: data.rename(label="target"),
        lambda data: data.map(lambda sample: {"y": sample["label"]}),
        lambda data: data.map(lambda label: np.eye(len(data))[label], on="label"),
        lambda data: data.map(lambda label: label + 1, on="label"),
        lambda data: fl.concat([data.rename(label="target")]).cache().shuffle(),
        lambda data: fl.zip([numbers(len(data)), data.cast(label="int8")]).map(dict),
        lambda data: fl.concat([data, fl.from_generator(list)]),
    ],
)
def test_differing_classes_are_refused_whatever_lies_between(step, combine):
    pets, wild = fl.from_items(Labelled(["cat", "dog"])), fl.from_items(Labelled(["dog", "fox", "owl"]))
    with pytest.raises(fl.UsageError, match="number their classes differently"):
        combine([step(pets), step(wild)])
    assert combine([step(pets), step(pets)]).classes == ["cat", "dog"]


def test_labels_that_are_renumbered_or_dropped_may_be_combined():
    pets, wild = fl.from_items(Labelled(["cat", "dog"])), fl.from_items(Labelled(["dog", "fox"]))
    both = fl.concat([pets, wild.map(lambda label: label + 1, on="label")])
    assert (values_of(both, "label"), both.classes) == ([0, 1, 1, 2], None)
    assert values_of(fl.concat([data.map(lambda _: 0, on="label") for data in (pets, wild)]), "label") == [0] * 4
    assert len(fl.concat([pets.select("name"), wild.select("name")])) == 4


def doubled_in_place(values):
    for row in values if isinstance(values, fl.Ragged) else [values]:
        row *= 2
    return values


@pytest.mark.parametrize("rows", [np.ones((2, 3)), [np.ones(2), np.ones(3)]], ids=["array", "ragged"])
@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("first", [doubled_in_place, lambda values: values], ids=["changes it", "returns it"])
def test_into_leaves_the_input_as_it_was(rows, is_batched, first):
    data = fl.from_arrays({"x": rows})
    data = (data.batch(2) if is_batched else data).map(first, on="x", into="y").map(doubled_in_place, on="y")
    (batch,) = data if is_batched else data.batch(2)
    assert set(np.concatenate(list(batch["x"]))) == {1}
    assert set(np.concatenate(list(batch["y"]))) == {4 if first is doubled_in_place else 2}


def test_views_of_one_column_may_pass_through_a_function():
    from feedline import vision as V

    images = fl.from_arrays({"image": np.arange(4 * 32 * 32, dtype=np.float32).reshape(4, 32, 32)})
    (batch,) = images.map([V.RandomCrop(2), doubled_in_place], on="image", into=["a", "b"]).batch(4)
    for view in (batch["a"], batch["b"]):
        assert (view - view[:, :1, :1] == [[0, 2], [64, 66]]).all()
    assert (batch["a"] != batch["b"]).any()
    assert batch["image"].max() == 4 * 32 * 32 - 1


def test_worker_processes_agree_on_a_hash():
    def hashed(_):
        time.sleep(0.02)  # so that both workers get some
        return os.getpid(), hash("cat")

    with numbers(40).map(hashed, on="id", into=["pid", "hash"]).loader(2, processes=True) as loader:
        pids, hashes = zip(*((int(row["pid"]), int(row["hash"])) for row in loader), strict=True)
    assert (len(set(pids)), len(set(hashes))) == (2, 1)


@pytest.mark.parametrize("source", [numbers, number_stream])
def test_a_conversion_on_processes_stores_one_hash(tmp_path, source):
    hashed = source(40).batch(4).map(lambda ids: np.full(len(ids), hash("cat")), on="id").unbatch()
    (batch,) = fl.convert(hashed, tmp_path, processes=True, workers=2).batch(99)
    assert (len(batch["id"]), len(set(batch["id"]))) == (40, 1)


def extended(ids):
    ids += [2]
    return ids


@pytest.mark.parametrize("join", [lambda ids: ids + [2], lambda ids: [1] + ids[:5], extended])  # noqa: RUF005
@pytest.mark.parametrize("rows", [[[97, 98], [99]], [[97, 98], [99, 100]]])
def test_joining_a_list_to_a_row_never_adds_to_its_tokens(join, rows):
    stored = fl.from_arrays({"ids": rows})
    for joined in (stored.map(join, on="ids"), stored.map(lambda row: row).map(lambda row: {"ids": join(row["ids"])})):
        with pytest.raises(fl.UsageError, match="tolist"):
            list(joined)
    as_lists = stored.map(lambda ids: join(ids.tolist()), on="ids")
    assert [list(row["ids"]) for row in as_lists] == [join(list(row)) for row in rows]


def test_rows_of_integers_come_out_of_a_function_as_plain_arrays():
    def used(ids):
        return ids, ids[1:], ids + 1, ids + [1, 2], np.concatenate([ids, ids]), ids.sum(), ids.max(), repr(ids)  # noqa: RUF005

    (row,) = fl.from_arrays({"ids": [[3, 4]]}).map(used, on="ids", into=list("abcdefgh"))
    for name, expected in zip("abcdefgh", used(np.array([3, 4])), strict=True):
        assert type(row[name]) is type(expected)
        assert np.array_equal(row[name], expected)


@pytest.mark.parametrize(
    ("rows", "join"),
    [
        ([[5, 6]], lambda ids: ids + [0] * (4 - len(ids))),
        ([[5]], lambda ids: ids + [1, 2]),  # noqa: RUF005
        ([[5, 6, 7]], lambda ids: ids[:1] + ids[1:]),
        ([list(range(99))], lambda ids: ids[:32] + ids[-32:]),
        ([[0.5, 1.5]], lambda scores: scores[1:] + [2.0]),  # noqa: RUF005
        ([[False, True]], lambda mask: mask + [True]),  # noqa: RUF005
        ([[[5, 6], [7]], [[8]]], lambda turns: [turn + [2] for turn in turns]),  # noqa: RUF005
    ],
)
def test_a_join_that_numpy_would_broadcast_is_refused(rows, join):
    with pytest.raises(fl.UsageError, match="tolist"):
        list(fl.from_arrays({"ids": rows}).map(join, on="ids"))


@pytest.mark.parametrize(
    ("row", "total"),
    [
        (np.arange(99), lambda counts: counts[1:] + counts[:-1]),
        (np.linspace(0, 1, 9), lambda signal: signal + signal[:1]),
    ],
)
def test_a_sum_that_is_meant_is_numpys(row, total):
    (result,) = fl.from_arrays({"x": [row.tolist()]}).map(total, on="x")
    assert np.array_equal(result["x"], total(row))


@pytest.mark.parametrize("rows", [[[97, 98], [99]], [[97, 98], [99, 100]]])
def test_the_rows_of_a_batch_are_guarded_too(rows):
    batched = fl.from_arrays({"ids": rows}).batch(2)
    with pytest.raises(fl.UsageError, match="tolist"):
        list(batched.map(lambda batch: {"ids": [row + [2] for row in batch["ids"]]}))  # noqa: RUF005
    (batch,) = batched.map(lambda batch: batch | {"first": batch["ids"][:1], "each": list(batch["ids"])})
    assert {type(row) for column in batch.values() for row in column} == {np.ndarray}


@pytest.mark.parametrize(
    "masked",
    [
        lambda ids: np.where(ids > 1, ids, -100),
        lambda ids: np.pad(ids, 1, constant_values=-100),
        lambda ids: np.full_like(ids, -100),
    ],
)
def test_a_negative_label_never_wraps_around_in_unsigned_tokens(masked):
    stored = fl.from_arrays({"ids": np.array([[1, 2, 3]], np.uint16)})
    for dataset in (stored, stored.batch(1)):
        with pytest.raises(fl.UsageError, match="astype"):
            list(dataset.map(masked, on="ids"))
    assert stored.map(lambda ids: masked(ids.astype(np.int64)), on="ids")[0]["ids"].min() == -100
    assert stored.map(lambda ids: np.where(ids, 1, -1), on="ids")[0]["ids"].tolist() == [1, 1, 1]


def writing_into(kind):
    buffer, listed, record = np.zeros(4, np.int64), [0], {}

    def fill(sample):
        buffer[:] = listed[0] = record["id"] = int(sample["id"])
        return {"array": {"id": buffer}, "end": {"id": buffer[-1 - listed[0] % 3 :]}, "list": {"id": listed}}.get(
            kind, record
        )

    return fill


@pytest.mark.parametrize("kind", ["array", "end", "list", "dict"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_function_may_return_the_same_buffer_each_time(kind, workers):
    batches = numbers(200).map(writing_into(kind)).batch(8).loader(workers=workers)
    assert [np.ravel(row)[0] for batch in batches for row in batch["id"]] == list(range(200))


def test_a_function_of_batches_may_too():
    buffer = np.zeros(4, np.int64)
    batches = list(numbers(200).batch(4).map(lambda ids: np.add(ids, 1, out=buffer), on="id").loader(workers=2))
    assert np.concatenate([batch["id"] for batch in batches]).tolist() == list(range(1, 201))


def test_sums_of_rows_that_are_meant_still_work():
    rows = fl.from_arrays({"box": [[1, 2, 3, 4]], "a": [list(range(20))], "b": [[1] * 20], "x": [[0.5, 1.0]]})
    (row,) = rows.map(lambda r: {"end": r["box"][:2] + r["box"][2:], "sum": r["a"] + r["b"], "x": r["x"] + [1, 1]})
    assert [value.tolist() for value in row.values()] == [[4, 6], list(range(1, 21)), [1.5, 2.0]]


@pytest.mark.parametrize("scaled", [lambda x: x * 2, lambda x: x + x])
def test_arithmetic_never_repeats_a_batchs_column_with_nulls(scaled):
    batched = fl.from_arrays({"x": [1.5, None, 2.5], "id": np.arange(3)}).batch(3)
    with pytest.raises(fl.UsageError, match="nulls="):
        list(batched.map(scaled, on="x"))
