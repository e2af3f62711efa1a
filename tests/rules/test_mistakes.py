import numpy as np
import pytest
from helpers import number_stream, numbers, picture, printed_by

import feedline as fl
from feedline import vision as V
from feedline.core import cpus
from feedline.engine import launcher

DATA, STREAM = numbers(8), number_stream(8)
RANDOM = DATA.map(lambda i, rng: i, on="id")
IMAGES = fl.from_arrays({"image": np.stack([picture(8, 8)] * 2)})
DETECTION = fl.from_arrays({"image": np.stack([picture(8, 8)] * 2), "boxes": np.zeros((2, 1, 4))})
UNIT_STATISTICS = V.Normalize([0.5] * 3, [0.2] * 3)

MISTAKES = [
    (lambda: DATA.shard(0, 2).shard(0, 2), "shard once"),
    (lambda: DATA.batch(2).shard(0, 2), "shard first"),
    (lambda: DATA.shard(2, 2), "below world"),
    (lambda: DATA.shard(world=2), "rank"),
    (lambda: DATA.shuffle().take(4).split([0.5, 0.5]), "share records"),
    (lambda: DATA.shuffle().skip(2), "split"),
    (lambda: DATA.shuffle().filter(bool), "split"),
    (lambda: DATA.shuffle().cache(), "split"),
    (lambda: DATA.shuffle()[0], "split"),
    (lambda: STREAM.shuffle(buffer=2).skip(2), "split"),
    (lambda: fl.concat([DATA.shuffle(), DATA]).skip(2), "split"),
    (lambda: fl.mix([DATA, DATA], [1, 2]).skip(2), "share records"),
    (lambda: fl.mix([DATA, STREAM], [1, 2]).skip(2), "share records"),
    (lambda: fl.mix([DATA, DATA], [1, 2]).cache().split([0.5, 0.5]), "share records"),
    (lambda: fl.mix([DATA, STREAM], [1, 2]).cache().split([0.5, 0.5]), "share records"),
    (lambda: fl.concat([DATA.repeat(2)]).cache().split([0.5, 0.5]), "share records"),
    (lambda: fl.concat([DATA, DATA.map(dict)]).split([0.5, 0.5]), "share records"),
    (lambda: DATA.repeat(2).skip(3), "share records"),
    (lambda: fl.mix([DATA, DATA], [1, 2]).with_index().cache(), "before you mix"),
    (lambda: fl.mix([DATA, DATA], [1, 2], length=5)[0], "iterate a loader"),
    (lambda: fl.mix([DATA, DATA], [1, 1e-20]), "length="),
    (lambda: fl.mix([DATA, DATA.take(0)], [1, 1]), "empty dataset"),
    (lambda: DATA.map(lambda i, epoch: i, on="id").cache(), "put cache before it"),
    (lambda: DATA.map(lambda i, epoch: i, on="id")[0], "no epoch"),
    (lambda: DATA.filter(lambda sample, epoch: True), "no rng or epoch"),
    (lambda: DATA.repeat(2).split([0.5, 0.5]), "share records"),
    (lambda: fl.mix([DATA, DATA], [1, 2]).split([0.5, 0.5]), "share records"),
    (lambda: DATA.split([0.5, 0.4]), "add up to 1"),
    (lambda: RANDOM.cache(), "put cache before it"),
    (lambda: RANDOM.filter(bool), "put filter before it"),
    (lambda: fl.concat([RANDOM, DATA]).cache(), "put cache before it"),
    (lambda: IMAGES.map(V.RandomHorizontalFlip()).cache(), "put cache before it"),
    (lambda: DATA.shard(0, 2).filter(bool), "filter first"),
    (lambda: DETECTION.map(V.CenterCrop(4), on="image"), "'boxes' would no longer match"),
    (lambda: DETECTION.map(dict).map(V.Resize(4), on="image"), "'boxes' would no longer match"),
    (lambda: IMAGES.map(UNIT_STATISTICS), r"ToTensor\(\)"),
    (lambda: IMAGES.cast(image="float32").map([V.ToTensor(), UNIT_STATISTICS]), "0..255"),
    (lambda: IMAGES.map([V.ToTensor(), V.Normalize([120] * 3, [60] * 3)]), "divide mean and std"),
    (lambda: IMAGES.map([V.ToTensor(), V.Normalize([0.5] * 2, [0.2] * 2)]), "2 channels"),
    (lambda: IMAGES.map(V.Decode()), "file's bytes"),
    (lambda: IMAGES.map(V.Decode), r"Decode\(\)"),
    (lambda: fl.from_arrays({"image": [b"x"]}).map(V.Resize(4)), r"put Decode\(\) before"),
    (lambda: DATA.select("ID"), "unknown column 'ID': choose from 'id'"),
    (lambda: DATA.rename(x="y"), "unknown column 'x'"),
    (lambda: DATA.cast(x="int8"), "unknown column 'x'"),
    (lambda: DATA.map(abs, on="x"), "unknown column 'x'"),
    (lambda: DATA.filter(bool, on="x"), "unknown column 'x'"),
    (lambda: DATA.batch(2, pad={"x": 0}), "unknown column 'x'"),
    (lambda: DATA.batch(2, last="fill", fill={"x": 0}), "unknown column 'x'"),
    (lambda: DATA.map(dict).map(abs, on="x"), "unknown column 'x'"),
    (lambda: DATA.map(dict).select("x"), "unknown column 'x'"),
    (lambda: STREAM.select("x"), "no column 'x'"),
    (lambda: DATA.with_index().rename(index="id"), "two columns"),
    (lambda: DATA.rename(id="valid").batch(2, last="fill"), "rename it first"),
    (lambda: DATA.map(lambda i: (i, i), on="id"), "into="),
    (lambda: DATA.map(lambda sample: 1), "must return a dict"),
    (lambda: DATA.batch(2, last="pad"), "unknown last 'pad'"),
    (lambda: DATA.batch(2, fill="last"), 'last="fill"'),
    (lambda: DATA.batch(0), "at least 1"),
    (lambda: DATA.batch(2).batch(2), "batches already"),
    (lambda: DATA.batch(2, pad={"id": 0}), "only arrays"),
    (lambda: DATA.shard(0, 1, mode="sticky"), "unknown mode"),
    (lambda: DATA.loader(on_error="skip"), "unknown on_error"),
    (lambda: DATA.loader(output="tf"), "unknown output"),
    (lambda: DATA.loader(device="cuda"), 'output="torch"'),
    (lambda: STREAM.shuffle(), "buffer"),
    (lambda: STREAM[0], "cache"),
    (lambda: fl.from_generator(iter([])), "the function itself"),
    (lambda: fl.from_items([(1, 2)]), "columns="),
    (lambda: fl.from_items([{"a": 1}, {"b": 1}]), "no column"),
    (lambda: fl.from_arrays({"a": [1], "b": [1, 2]}), "'b' has 2"),
    (lambda: fl.concat([DATA, DATA.rename(id="x")]), "until they match"),
    (lambda: fl.concat([DATA, fl.from_arrays({"id": ["a"]})]), "until they match"),
    (lambda: fl.zip([DATA, DATA]), "rename one"),
]


@pytest.mark.parametrize(("mistake", "fix"), MISTAKES, ids=[fix for _, fix in MISTAKES])
def test_mistakes_raise_with_their_fix(mistake, fix):
    with pytest.raises(fl.FeedlineError, match=fix):
        list(mistake())


def test_boxes_that_are_not_selected_do_not_stand_in_the_way():
    assert DETECTION.select("image").map(V.CenterCrop(4))[0]["image"].shape == (4, 4, 3)
    assert DETECTION.map(V.ToTensor())[0]["boxes"].shape == (1, 4)


@pytest.mark.parametrize(("rank", "world"), launcher.RANK_VARIABLES)
def test_the_launcher_gives_the_rank_as_late_as_possible(monkeypatch, rank, world):
    loader = DATA.shard().batch(2).loader()
    loader.set_epoch(1)
    monkeypatch.setenv(rank, "1")
    monkeypatch.setenv(world, "4")
    assert [batch["id"].tolist() for batch in loader] == [[1, 5]]
    assert len(list(DATA.shard(0, 1))) == len(DATA.filter(bool).cache()) == 8
    with pytest.raises(fl.UsageError, match=r"add \.shard\(\)"):
        list(DATA)
    monkeypatch.setenv(rank, "4")
    with pytest.raises(fl.UsageError, match=f"{rank}=4"):
        list(DATA.shard())


def test_a_slurm_batch_script_is_not_a_rank(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert len(list(DATA.shard())) == 8


@pytest.mark.slow
def test_torch_distributed_comes_before_the_environment():
    pytest.importorskip("torch")
    code = """
        import os, numpy, torch.distributed, feedline as fl
        from torch.testing._internal.distributed.fake_pg import FakeStore
        os.environ.update(RANK="0", WORLD_SIZE="2")
        loader = fl.from_arrays({"id": numpy.arange(6)}).shard().batch(2).loader()
        torch.distributed.init_process_group("fake", rank=2, world_size=3, store=FakeStore())
        print(*loader.peek()["id"])
    """
    assert printed_by(code) == "2 5"


@pytest.mark.parametrize(
    ("files", "allowed", "variables", "expected"),
    [
        ({}, 64, {}, 64),
        ({}, 6, {}, 6),
        ({"cpu.max": "200000 100000"}, 64, {}, 2),
        ({"cpu.max": "max 100000", "job/cpu.max": "350000 100000"}, 64, {}, 4),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 64, {}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, {"LOCAL_WORLD_SIZE": "8"}, 8),
        ({"cpu.max": "200000 100000"}, 64, {"LOCAL_WORLD_SIZE": "8"}, 1),
        ({}, 64, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 16),
        ({}, 8, {"LOCAL_WORLD_SIZE": "8"}, 8),
        ({}, 32, {"LOCAL_WORLD_SIZE": "8"}, 8),
        ({}, 64, {"LOCAL_SIZE": "4"}, 16),
        ({}, 64, {"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "4"}, 16),
        ({}, 64, {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "MPI_LOCALNRANKS": "4"}, 16),
        ({}, 8, {"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 8),
    ],
)
def test_default_workers_follow_affinity_and_quota(monkeypatch, tmp_path, files, allowed, variables, expected):
    for name, text in (files | {"own": "0::/job/step\n"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpus, "CGROUPS", tmp_path)
    monkeypatch.setattr(cpus, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr(launcher, "_cpus_of_parent", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(allowed), raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert DATA.loader().workers == expected


def test_ranks_share_only_the_cpus_that_their_launcher_has(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 112)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(launcher, "_cpus_of_parent", lambda: 16)
    monkeypatch.setattr(launcher, "_cpu_quota", lambda: float("inf"))
    loader = DATA.loader()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert loader.workers == 2


@pytest.mark.parametrize(
    ("inner", "expected"),
    [
        ({"PMI_RANK": "5", "PMI_SIZE": "8"}, (5, 8)),
        ({"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8"}, (5, 8)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "RANK": "5", "WORLD_SIZE": "8"}, (5, 8)),
        ({"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "sweep"}, (0, 1)),
        ({"RANK": "0", "WORLD_SIZE": "1"}, (1, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(monkeypatch, inner, expected):
    for name, value in ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"} | inner).items():
        monkeypatch.setenv(name, value)
    assert launcher.launched_as() == expected
