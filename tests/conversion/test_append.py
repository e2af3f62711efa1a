"""`append=True` adds whole shards to a dataset, or changes nothing."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from conversions import DIE_AT, Killed, Place, contents, dying_at_request, interrupt, place, put, started_shards  # noqa: F401
from helpers import number_stream, numbers, printed_by, values_of

import feedline as fl


def ids(first, stop):
    return fl.from_arrays({"id": np.arange(first, stop)})


def test_records_follow_those_that_are_there_and_open_datasets_stay_as_they_were(place):
    first = place.convert(numbers(5), shards=2, append=True)
    before = place.contents()
    second = place.convert(ids(5, 12), shards=3, append=True)
    third = place.convert(number_stream(14).skip(12), append=True)
    assert [values_of(dataset) for dataset in (first, second, third)] == [list(range(n)) for n in (5, 12, 14)]
    after = place.contents()
    assert {name for name in before if before[name] != after[name]} == {"manifest.json"}
    tables = [pa.ipc.open_file(after[name]).read_all() for name in sorted(after) if name != "manifest.json"]
    assert (len(tables), pa.concat_tables(tables)["id"].to_pylist()) == (6, list(range(14)))
    assert values_of(place.convert(numbers(2), overwrite=True)) == [0, 1]
    assert len(place.contents()) == 2


def test_values_take_the_stored_form(tmp_path):
    stored = fl.convert({"n": np.array([1], np.int8), "x": fl.Ragged(np.ones(1, np.uint16), [0, 1])}, tmp_path)
    fl.convert({"x": [[2, 3], [4, 5]], "n": [6.0, 7.0]}, tmp_path, append=True)
    rows = numbers(2).batch(1).map(lambda batch: {"n": batch["id"], "x": [[]]}).unbatch()
    result = fl.convert(rows, tmp_path, append=True)
    assert list(result.schema.items()) == list(stored.schema.items())
    (batch,) = result.batch(9)
    assert (batch["n"].tolist(), batch["x"].tolist()) == ([1, 6, 7, 0, 1], [[1], [2, 3], [4, 5], [], []])


def described(classes, **metadata):
    (dataset := numbers(2)).recipe.source.classes, dataset.recipe.source.metadata = classes, metadata
    return dataset


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"other": [1]}, {}, "its columns are 'id', and the source's are 'other'"),
        ({"id": [1], "more": [1]}, {}, "its columns are"),
        ({"id": [1] * 99 + [300]}, {}, "record 99: column 'id' is stored as int8"),
        ({"id": [0.5]}, {}, "cannot hold this float64"),
        ({"id": ["1"]}, {}, "cannot hold this text"),
        ({"id": [[1]]}, {}, "stored as int8"),
        (described(["b", "a"]), {}, "its classes are 'a', 'b'"),
        (described(None, size=(1, 3)), {}, "its metadata 'size'"),
        ({"id": [1]}, {"prefix": "other"}, "pass prefix='data'"),
        ({"id": [1]}, {"format": "tfrecord"}, "only Feedline's shards"),
        ({"id": [1]}, {"exist_ok": True}, "only one"),
        ({"id": [1]}, {"overwrite": True}, "only one"),
        ({"id": [1]}, {"shards": 100_000}, "over 100,000 shards"),
    ],
)
def test_what_does_not_fit_is_refused_and_changes_nothing(tmp_path, source, options, message):
    fl.convert(described(["a", "b"], size=(1, 2)).cast(id="int8"), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(fl.UsageError, match=message):
        fl.convert(source, tmp_path, append=True, **options)
    assert contents(tmp_path) == before
    for fitting in (described(["a", "b"], size=(1, 2)), numbers(1)):
        assert fl.convert(fitting, tmp_path, append=True).classes == ["a", "b"]


def test_no_records_change_nothing(tmp_path):
    fl.convert(numbers(3), tmp_path)
    before = contents(tmp_path)
    for empty in (numbers(3).take(0), number_stream(0)):
        assert len(fl.convert(empty, tmp_path, append=True)) == 3
    assert contents(tmp_path) == before


def test_other_files_are_never_replaced_or_hidden(tmp_path):
    fl.convert(numbers(3), tmp_path / "records", format="tfrecord")
    with pytest.raises(fl.UsageError, match="no manifest"):
        fl.convert(numbers(3), tmp_path / "records", append=True)
    fl.convert(numbers(3), folder := tmp_path / "shards")
    (folder / "data-00001-of-00001.arrow").write_bytes(b"mine")
    with pytest.raises(fl.UsageError, match="move it away"):
        fl.convert(numbers(3), folder, append=True)
    (folder / "manifest.json").write_text((folder / "manifest.json").read_text().replace('"rows": 3', '"rows": 4'))
    with pytest.raises(fl.DataError, match="damaged"):
        fl.convert(numbers(3), folder, append=True)


def test_appends_at_the_same_time_all_land(place):
    place.convert(ids(0, 3))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: place.convert(ids(3 * n, 3 * n + 3), append=True), (1, 2, 3)))
    assert sorted(values_of(fl.open(place.url, **place.options))) == list(range(12))


def test_an_interrupted_append_goes_on(place):
    place.convert(numbers(3))
    interrupt(ids(3, 50), place.url, append=True, **place.options)
    assert len(fl.open(place.url, **place.options)) == 3
    assert started_shards(ids(3, 50), place.url, append=True, **place.options) == [3, 4]
    assert values_of(fl.open(place.url, **place.options)) == list(range(50))


def test_what_an_interrupted_overwrite_left_is_not_taken_for_a_shard(tmp_path):
    fl.convert(numbers(10), tmp_path, shards=5)
    interrupt(ids(50, 60), tmp_path, overwrite=True)
    assert values_of(fl.convert(ids(10, 12), tmp_path, append=True)) == list(range(12))


def test_a_state_resumes_only_on_the_shards_that_it_was_saved_from(tmp_path):
    loader = fl.convert(numbers(20), tmp_path, shards=2).shuffle().batch(4).loader()
    old_shards, batches = sorted(tmp_path.glob("*.arrow")), iter(loader)
    next(batches)
    state, rest = loader.state_dict(), [batch["id"].tolist() for batch in batches]
    with pytest.raises(fl.UsageError, match="other data"):
        fl.convert(numbers(4), tmp_path, append=True).shuffle().batch(4).loader().load_state_dict(state)
    (resumed := fl.open(old_shards).shuffle().batch(4).loader()).load_state_dict(state)
    assert [batch["id"].tolist() for batch in resumed] == rest


def test_shards_from_the_first_release_can_be_appended_to(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/version-1/shards", folder := tmp_path / "shards")
    old = fl.open(folder)
    twice = fl.convert(old, folder, append=True)
    assert repr(list(twice)) == repr(list(old) * 2)


KILLED_AT_EVERY_STEP = """
    def append(ids, folder):
        return [int(sample["id"]) for sample in fl.convert({"id": ids}, folder, shards=2, append=True, workers=0)]
    for step in range(999):
        append([0, 1], folder := f"{sys.argv[1]}/{step}")
        if not (child := os.fork()):
            die_at(step)
            append([2, 3], folder)
            os._exit(0)
        killed = os.waitpid(child, 0)[1]
        print(*(found := [sample["id"] for sample in fl.open(folder).loader(workers=0)]))
        assert append([8, 9], folder) == [*found, 8, 9], step
        assert len(os.listdir(folder)) == len(found) + 3, step
        if not killed:
            break
"""


@pytest.mark.slow
def test_an_append_that_is_killed_at_any_step_adds_everything_or_nothing(tmp_path):
    outcomes = printed_by(DIE_AT + KILLED_AT_EVERY_STEP, tmp_path).splitlines()
    assert 6 < len(outcomes) < 999
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {"0 1", "0 1 2 3"}


@pytest.mark.slow
def test_an_append_that_dies_at_any_request_adds_everything_or_nothing(s3, monkeypatch):
    monkeypatch.setattr("feedline.storage.write.leases.EXPIRY_SECONDS", 0.02)
    found = []
    for step in range(99):
        (place := Place(s3)).convert(numbers(2))
        with dying_at_request(step):
            try:
                place.convert(ids(2, 4), shards=2, append=True)
                break
            except Killed:
                found.append(place.ids())
        assert values_of(place.convert(ids(9, 10), append=True)) == [*found[-1], 9]
        assert len(place.contents()) == len(found[-1]) + 1
    assert found == sorted(found)
    assert set(map(tuple, found)) == {(0, 1), (0, 1, 2, 3)}


def test_an_empty_append_tidies_up_after_one_that_died_once_it_had_published(tmp_path, monkeypatch):
    fl.convert(numbers(2), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("feedline.formats.shards.staging.clear_staging", lambda output: None)
        fl.convert(ids(2, 4), tmp_path, append=True)
    assert len(fl.convert(numbers(2).take(0), tmp_path, append=True)) == 4
    assert all(path.is_file() for path in tmp_path.iterdir())


def test_each_append_has_draws_of_its_own(tmp_path):
    drawn = fl.from_arrays({"id": np.arange(50)}).map(lambda _, rng: int(rng.integers(2**62)), on="id")
    for folder in ("a", "b"):
        fl.convert(drawn, tmp_path / folder)
        for _ in range(2):
            fl.convert(drawn, tmp_path / folder, append=True)
    first, second = ([row["id"] for row in fl.open(tmp_path / folder)] for folder in "ab")
    assert len(set(first)) == 150
    assert first == second
