"""`unbatch` against a plain model: the rows that the function returns for each batch, end to end."""

import os
from collections import UserDict

import numpy as np
import pytest
from conversions import contents
from helpers import number_stream, numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from ray_cluster import local_ray  # noqa: F401

import feedline as fl


def spread(batch):
    """Record n gives n % 3 rows, whose lists have n % 4 tokens."""
    ids = [int(n) for n in batch["id"] for _ in range(n % 3)]
    return {"id": ids, "tokens": [[n] * (n % 4) for n in ids], "text": [f"é{n}" for n in ids]}


def expected(count):
    return spread({"id": range(count)})


def columns_of(dataset, **options):
    samples = list(dataset.loader(**options))
    return {name: [np.asarray(sample[name]).tolist() for sample in samples] for name in samples[0]}


@settings(max_examples=25)
@given(st.integers(2, 60), st.integers(1, 9), st.integers(1, 7), st.sampled_from([0, 2]), st.booleans())
def test_rows_keep_their_order(tmp_path_factory, count, size, shards, workers, is_stream):
    rows = (number_stream if is_stream else numbers)(count).batch(size).map(spread).unbatch()
    assert columns_of(rows, workers=workers) == columns_of(rows.cache(workers=workers)) == expected(count)
    stored = fl.convert(rows, folder := tmp_path_factory.mktemp("rows"), shards=shards, workers=workers)
    assert columns_of(stored) == expected(count)
    assert len(os.listdir(folder)) == shards + 1
    assert stored.schema["tokens"] == fl.Field("int64", (None,))


@pytest.mark.parametrize(
    "then",
    [
        lambda rows: rows.select("text", "id").rename(text="words"),
        lambda rows: rows.cast(tokens="uint16").map(lambda n: -n, on="id"),
        lambda rows: rows.with_index(),
        lambda rows: rows.map(lambda n, rng: rng.integers(99), on="id"),
        lambda rows: rows.filter(lambda n: n > 9, on="id"),
        lambda rows: rows.skip(3).take(20),
        lambda rows: rows.batch(5).map(lambda batch: {"id": batch["id"][::-1]}).unbatch(),
    ],
)
def test_later_steps_store_what_they_iterate(tmp_path, then):
    rows = then(numbers(40).batch(6).map(spread).unbatch())
    assert columns_of(fl.convert(rows, tmp_path, shards=3)) == columns_of(rows, seed=0)


@pytest.mark.parametrize("source", [numbers, number_stream])
@pytest.mark.parametrize("use", [list, lambda rows: list(rows.batch(4)), lambda rows: len(rows.cache()), None])
def test_the_function_runs_once_for_each_batch(tmp_path, source, use):
    calls = []
    rows = source(50).batch(10).map(lambda batch: calls.append(batch["id"][0]) or spread(batch)).unbatch()
    assert list(rows.schema) == ["id", "tokens", "text"]
    use(rows) if use else fl.convert(rows, tmp_path, shards=2)
    assert sorted(calls) == [0, 10, 20, 30, 40]


def test_the_bytes_depend_on_neither_workers_nor_processes(tmp_path):
    rows = numbers(90).shuffle().batch(7).map(lambda batch: spread(batch)).unbatch()
    for name, options in {"a": {"workers": 0}, "b": {"workers": 3}, "c": {"workers": 1, "processes": True}}.items():
        fl.convert(rows, tmp_path / name, shards=4, seed=5, **options)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "c")
    assert columns_of(fl.open(tmp_path / "a")) == columns_of(rows, seed=5) != columns_of(rows, seed=0)


@pytest.mark.slow
def test_processes_run_the_maps(tmp_path):
    def processes(dataset, **options):
        return set(columns_of(dataset, **options)["id"][2:]) - {os.getpid()}  # the first batch is probed here

    rows = numbers(8).batch(2).map(lambda ids: [os.getpid()] * 2, on="id").unbatch()
    plain, options = numbers(8).map(lambda _: os.getpid(), on="id"), {"workers": 1, "processes": True}
    assert processes(rows, **options)
    for number, dataset in enumerate((rows, plain)):
        assert processes(dataset.cache(**options))
        assert processes(fl.convert(dataset, tmp_path / str(number), shards=2, **options))
    assert processes(fl.convert(plain, tmp_path / "versioned", shards=2, maps_version="1", **options))


@pytest.mark.usefixtures("local_ray")
def test_ray_writes_the_same_bytes(tmp_path):
    def padded(batch):
        ids = batch["id"].repeat(2)
        return {"id": ids, "wide": np.ones((len(ids), 2 + (ids.max() > 70)), np.int8)}

    rows = numbers(90).batch(7).map(padded).unbatch()
    fl.convert(rows, tmp_path / "here", shards=4)
    fl.convert(rows, tmp_path / "ray", shards=4, engine="ray")
    assert contents(tmp_path / "ray") == contents(tmp_path / "here")
    assert columns_of(rows.cache(engine="ray")) == columns_of(fl.open(tmp_path / "here"))


@pytest.mark.parametrize(
    ("rows", "field"),
    [
        ([[1, 2], [3, 4], [5], [6, 7, 8]], fl.Field("int64", (None,))),
        ([[], [], [], [], [0.5], []], fl.Field("float64", (None,))),
        ([[1, 2.5], [3, 4], [5], [6]], fl.Field("float64", (None,))),
        ([[True], [False], [], [True, True]], fl.Field("bool", (None,))),
        ([np.ones(n, np.uint16) for n in (2, 2, 3, 0)], fl.Field("uint16", (None,))),
        ([[[1], [2]], [[3], [4]], [[5, 6], []], []], fl.Field("int64", (None, None), nested=True)),
        ([[(0, 1)], [(2, 3)], [], [(4, 5), (6, 7)]], fl.Field("int64", (None, 2))),
    ],
)
def test_a_columns_form_does_not_depend_on_the_first_batch(tmp_path, rows, field):
    dataset = numbers(len(rows)).batch(2).map(lambda batch: {"x": [rows[n] for n in batch["id"]]}).unbatch()
    plain = [[list(item) if type(item) is tuple else item for item in row] for row in rows]
    for each in (dataset, dataset.cache(), fl.convert(dataset, tmp_path)):
        assert each.schema == {"x": field}
        assert [row for batch in each.batch(3) for row in batch["x"].tolist()] == plain


def test_a_late_batch_widens_the_stored_schema(tmp_path):
    def late(batch):
        is_last = batch["id"][0] == 38
        return {"x": [0.5 if is_last else 1], "y": np.ones((1, 2 + is_last), np.int8), "z": [[b"a"] * int(is_last)]}

    rows = numbers(40).batch(2).map(late).unbatch()
    for each in (fl.convert(rows, tmp_path, shards=2), rows.cache()):
        assert list(map(str, each.schema.values())) == ["float64", "int8[?]", "bytes[?]"]
        assert columns_of(each) == {"x": [1] * 19 + [0.5], "y": [[1, 1]] * 19 + [[1, 1, 1]], "z": [[]] * 19 + [[b"a"]]}


def test_mappings_raggeds_and_arrays_that_are_filled_again():
    buffer = np.zeros((2, 3), np.float32)

    def encode(batch):
        buffer[:] = batch["id"][:, None]
        return UserDict(x=buffer, y=fl.Ragged(buffer[0], [0, 1, 3]))  # as Hugging Face's BatchEncoding is

    rows = numbers(20).batch(2).map(encode).unbatch()
    assert rows.schema == {"x": fl.Field("float32", (3,)), "y": fl.Field("float32", (None,))}
    assert columns_of(rows.cache(workers=3)) == {
        "x": [[n] * 3 for n in range(20)],
        "y": [[n - n % 2] * (1 + n % 2) for n in range(20)],
    }


def test_filler_never_becomes_a_row():
    filled = numbers(10).batch(4, last="fill")
    assert columns_of(filled.unbatch()) == {"id": list(range(10))}
    assert columns_of(filled.map(spread).unbatch()) == expected(10)
    assert columns_of(filled.map(lambda ids, valid: ids[valid], on=["id", "valid"], into="id").unbatch()) == {
        "id": list(range(10))
    }


def test_padding_is_cut_off_or_refused():
    tokens = [[1, 0], [2], [], [3, 4, 5]]
    padded = fl.from_arrays({"x": tokens}).batch(2, pad={"x": 9})
    for same in (padded, padded.select("x"), padded.map(lambda x: x.tolist(), on="x"), padded.map(np.abs, on="x")):
        assert columns_of(same.unbatch()) == {"x": tokens}
    assert columns_of(padded.rename(x="y").unbatch()) == {"y": tokens}
    assert columns_of(padded.map(lambda batch: {"n": batch["x_length"] * 2}).unbatch()) == {"n": [4, 2, 0, 6]}
    for unclear in (
        padded.map(np.abs, on="x", into="y"),
        padded.map(np.abs, on="x").select("x"),
        padded.map(lambda x: np.hstack([x, x]), on="x"),
    ):
        with pytest.raises(fl.UsageError, match="padding of 'x'"):
            list(unclear.unbatch())


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda batch: batch | {"x": [1]}, fl.UsageError, "'id' has 2, 'x' has 1"),
        (lambda batch: {"x": "ab"}, fl.UsageError, "'x' must be an array or a list"),
        (lambda batch: {f"x{batch['id'][0]}": [1]}, fl.DataError, "'x2' for one batch, and 'x0' for others"),
        (lambda batch: {"x": [1 // (4 - int(batch["id"][0]))]}, ZeroDivisionError, "starts with record 4"),
        (lambda batch: {"x": []}, fl.UsageError, "no records"),
    ],
)
def test_what_cannot_be_rows_is_refused(tmp_path, function, error, message):
    with pytest.raises(error, match=message):
        fl.convert(numbers(6).batch(2).map(function).unbatch(), tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda ds: ds.unbatch(), "put it after batch"),
        (lambda ds: ds.shard(0, 2).batch(2).unbatch(), "shard its result"),
        (lambda ds: ds.repeat().batch(2).unbatch(), "never ends"),
        (lambda ds: ds.shuffle().batch(2).unbatch().take(2).skip(1), "after shuffle"),
        (lambda ds: ds.batch(2).map(lambda batch, rng: batch).unbatch().cache(), "after a random op"),
    ],
)
def test_steps_that_would_spoil_a_run_are_refused(step, message):
    with pytest.raises(fl.UsageError, match=message):
        step(numbers(6))


def test_epochs_ranks_and_resuming():
    rows = numbers(30).shuffle().batch(4).map(spread).unbatch()
    loader = rows.batch(3).loader(seed=1)
    first, second = ([n for batch in loader for n in batch["id"].tolist()] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == expected(30)["id"]
    assert [columns_of(rows.shard(rank, 2), seed=1)["id"] for rank in range(2)] == [first[::2], first[1::2]]
    stopped, resumed = rows.batch(3).loader(seed=1), rows.batch(3).loader()
    next(batches := iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    batches.close()
    assert [n for batch in resumed for n in batch["id"].tolist()] == first[3:]


def test_classes_and_metadata_carry_through(tmp_path):
    (source := numbers(4)).recipe.source.classes, source.recipe.source.metadata = ["a", "b"], {"rate": 8}
    stored = fl.convert(source.batch(2).map(spread).unbatch(), tmp_path)
    assert (stored.classes, stored.metadata) == (["a", "b"], {"rate": 8})


def test_a_dataset_that_is_there_runs_no_map(tmp_path):
    fl.convert(numbers(9).batch(2).map(spread).unbatch(), tmp_path, exist_ok=True)
    again = fl.convert(numbers(9).batch(2).map(lambda batch: 1 / 0).unbatch(), tmp_path, exist_ok=True)
    assert columns_of(again) == expected(9)


@pytest.mark.parametrize(
    "values",
    [
        [1, 2, 3, 4, None, 6],
        ["a", "b", "c", "d", "e", None],
        [None, None, None, None, [1], [2, 3]],
        [[], [], [{"role": "user"}], [], [{"role": "tool", "id": 7}], []],
        [{"a": 1}] * 5 + [{"a": 2, "b": "late"}],
    ],
)
@pytest.mark.parametrize("is_passed_on", [False, True])
def test_nulls_and_structs_may_come_in_any_batch(tmp_path, values, is_passed_on):
    if is_passed_on:
        batches = fl.from_arrays({"x": values}).batch(2).map(lambda batch: {"x": batch["x"][:]})
    else:
        batches = numbers(6).batch(2).map(lambda batch: {"x": [values[n] for n in batch["id"]]})
    for each in (fl.convert(batches.unbatch(), tmp_path, shards=2), batches.unbatch().cache()):
        (batch,) = each.batch(6)
        assert repr(batch["x"]) == repr(values)


@pytest.mark.parametrize("mapping", [dict, UserDict])
def test_the_keys_of_a_tokenizers_result_are_never_taken_for_rows(mapping):
    rows = numbers(2).batch(2).map(lambda ids: mapping(input_ids=[[1], [2]], mask=[[1], [1]]), on="id").unbatch()
    with pytest.raises(fl.UsageError, match="make each key a column"):
        list(rows)


def through_padding(function, side, rows=([1, 2, 3], [1, 5])):
    batches = fl.from_arrays({"ids": list(rows)}).batch(2, pad={"ids": fl.Padding(0, side)})
    return [row["ids"].tolist() for row in batches.map(function, on="ids").unbatch()]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_map_that_moves_the_padding_is_refused(side):
    towards_padding = 1 if side == "right" else -1
    for move in (np.fliplr, lambda ids: np.roll(ids, towards_padding, 1)):
        with pytest.raises(fl.UsageError, match="other values into the padding of 'ids'"):
            through_padding(move, side)
    with pytest.raises(fl.UsageError, match="other values into the padding of 'ids'"):
        through_padding(lambda ids: np.fliplr(ids) * 2, side, [[1, 2, 3, 4], [1, 5]])


@pytest.mark.parametrize("side", ["left", "right"])
def test_arithmetic_may_change_the_padding(side):
    assert through_padding(lambda ids: ids - 1, side) == [[0, 1, 2], [0, 4]]
    assert through_padding(lambda ids: np.add(ids, 1, out=ids), side) == [[2, 3, 4], [2, 6]]
    assert through_padding(lambda ids: ids.cumsum(1), side) == [[1, 3, 6], [1, 6]]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_map_of_batches_may_return_a_frame(library):
    frame = pytest.importorskip(library).DataFrame
    table = fl.from_arrays({"id": np.arange(7), "text": list("abcdefg")})
    kept = table.batch(2).map(lambda batch: frame(batch)[1:]).unbatch()
    assert [(row["id"], row["text"]) for row in kept] == [(1, "b"), (3, "d"), (5, "f")]
