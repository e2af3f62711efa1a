"""Tables, frames and arrays on disk as the columns of `from_arrays` and `convert`."""

import datetime as dt
import pickle

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from feedline.core import lazy_columns
from feedline.core.source import Picks

COLUMNS = {
    "id": list(range(6)),
    "text": list("abcdef"),
    "tokens": [[n] * n for n in range(6)],
    "meta": [None if n == 2 else {"n": n} for n in range(6)],
    "when": [dt.datetime(2020, 1, 1 + n) for n in range(6)],
}
ORDER = [5, 0, 3, 3, 1]


@pytest.fixture(params=[0, 1 << 20], ids=["lazy", "loaded"])
def any_size(request, monkeypatch):
    monkeypatch.setattr(lazy_columns, "LOADED_BYTES", request.param)


def rows_at(dataset, order):
    found = dataset.recipe.source.read(Picks.of(order), None)
    return {name: column if isinstance(column, list) else column.tolist() for name, column in found.items()}


def expected_at(order):
    return {name: [values[index] for index in order] for name, values in COLUMNS.items()}


MAKERS = {
    "arrow": lambda: pa.Table.from_batches(pa.table(COLUMNS).to_batches(max_chunksize=2)),
    "record batch": lambda: pa.record_batch(COLUMNS),
    "pandas": lambda: pytest.importorskip("pandas").DataFrame(COLUMNS).set_index("id"),
    "polars": lambda: pytest.importorskip("polars").DataFrame(COLUMNS),
    "hugging face": lambda: pytest.importorskip("datasets").Dataset.from_dict(COLUMNS),
}


@pytest.mark.parametrize("library", MAKERS)
def test_a_table_is_its_columns(tmp_path, any_size, library):
    table = MAKERS[library]()
    for dataset in (fl.from_arrays(table), fl.convert(table, tmp_path)):
        assert [str(field) for field in dataset.schema.values()] == ["int64", "text", "int64[?]", "object", "object"]
        assert rows_at(dataset, ORDER) == expected_at(ORDER)
        assert dataset.recipe.source.row_lengths("tokens").tolist() == list(range(6))
        assert dataset.pack("tokens", 5)[2]["tokens"].tolist() == [5] * 5
        assert sorted(sample["id"] for sample in dataset.shuffle()) == COLUMNS["id"]


def test_tables_that_differ_within_a_struct_have_different_fingerprints():
    first, second = (fl.from_arrays(pa.table({"x": [{"a": n}]})).recipe.source.fingerprint() for n in range(2))
    assert first != second


def test_pandas_keeps_nan_and_its_own_nulls_apart():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": [0.5, np.nan], "n": pandas.array([2**60 + 1, None], "Int64"), "s": ["a", None]})
    dataset = fl.from_arrays(frame)
    assert dataset.schema["x"] == fl.Field("float64")
    assert np.isnan(dataset[1]["x"])
    assert rows_at(dataset, [0, 1]) | {"x": 0} == {"x": 0, "n": [2**60 + 1, None], "s": ["a", None]}
    with pytest.raises(fl.UsageError, match=r"rename\(columns=str\)"):
        fl.from_arrays(pandas.DataFrame(np.eye(2)))


def test_hugging_face_selections_and_transforms_are_kept(tmp_path, any_size):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict(COLUMNS)
    assert rows_at(fl.from_arrays(table.select(ORDER)), range(5)) == expected_at(ORDER)
    assert list(fl.from_arrays(table.with_format("numpy", columns=["id"])).schema) == ["id"]
    doubled = table.with_transform(lambda batch: {"id": [2 * n for n in batch["id"]]})
    assert fl.convert(doubled, tmp_path)[5] == {"id": 10}
    with pytest.raises(fl.UsageError, match="from_items"):
        fl.from_arrays(doubled)
    images = datasets.Dataset.from_dict({"image": [{"bytes": b"jpeg", "path": None}]})
    assert fl.from_arrays(images.cast_column("image", datasets.Image()))[0] == {"image": b"jpeg"}


@pytest.mark.parametrize("chunks", [None, (7, 100)])
@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_an_array_on_disk_is_read_only_where_it_is_needed(tmp_path, monkeypatch, library, chunks):
    module, values = pytest.importorskip(library), np.arange(400_000, dtype=">i4").reshape(400, 1000)
    monkeypatch.setattr(lazy_columns, "LOADED_BYTES", 1000)
    if library == "h5py":
        array = module.File(tmp_path / "x.h5", "w").create_dataset("x", data=values, chunks=chunks)
    else:
        array = module.array(values, store=str(tmp_path / "x.zarr"), chunks=chunks or (16, 1000))
    read, get = [], type(array).__getitem__
    monkeypatch.setattr(type(array), "__getitem__", lambda *a: (rows := get(*a), read.append(len(rows)))[0])
    dataset, order = fl.from_arrays({"x": array}), [399, 2, 0, 2, 200]
    assert rows_at(dataset, order)["x"] == values[order].tolist()
    assert sum(read) == 5
    if library == "h5py":
        array.file.close()
    source = pickle.loads(pickle.dumps(dataset.recipe.source))
    assert source.fingerprint() == fl.from_arrays({"x": values}).recipe.source.fingerprint()
    batches = dataset.shuffle().batch(64).loader(workers=3)
    assert np.array_equal(np.sort(np.concatenate([batch["x"] for batch in batches]), axis=0), values)


def test_lists_that_pandas_read_from_a_file_are_lists_again(tmp_path):
    pytest.importorskip("pandas")
    records = [
        {"words": ["a", "b"][:n], "answers": {"text": ["x"] * n}, "turns": [{"said": ["hi"]}] * n} for n in range(3)
    ]
    frame = pa.Table.from_pylist(records).to_pandas()
    assert [type(row["words"]) for row in fl.from_arrays(frame)] == [list] * 3
    assert list(fl.from_arrays(frame)) == list(fl.convert(frame, tmp_path / "out")) == records


def test_from_items_never_reads_pandas_by_label():
    frame = pytest.importorskip("pandas").DataFrame({"text": list("cab")})
    assert [row["value"] for row in fl.from_items(frame["text"])] == list("cab")
    with pytest.raises(fl.UsageError, match="tolist"):
        fl.from_items(frame["text"].sort_values())
    with pytest.raises(fl.UsageError, match="from_arrays"):
        fl.from_items(frame)
