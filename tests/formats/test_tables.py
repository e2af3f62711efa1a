"""NumPy, Parquet and Arrow files, and Hugging Face's folders."""

import io
import json
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest
from helpers import values_of
from pyarrow import feather, parquet
from samples import write_stream

import feedline as fl

COUNT = 9
TABLE = pa.table(
    {
        "id": pa.array(range(COUNT), pa.int16()),
        "flag": [n % 2 == 0 for n in range(COUNT)],
        "text": pa.array(["é" * (n % 3) for n in range(COUNT)]).dictionary_encode(),
        "bytes": [bytes(n) for n in range(COUNT)],
        "tokens": [list(range(n % 4)) for n in range(COUNT)],
        "boxes": pa.array([[[n] * 4] * (n % 3) for n in range(COUNT)], pa.list_(pa.list_(pa.float32(), 4))),
        "nested": [[[n] * k for k in range(n % 3)] for n in range(COUNT)],
        "words": [["a"] * (n % 2) for n in range(COUNT)],
        "maybe": [None if n == 7 else n for n in range(COUNT)],
        "struct": [{"a": n} for n in range(COUNT)],
    }
)


@pytest.mark.parametrize("write", [write_stream, feather.write_feather, parquet.write_table])
def test_arrows_types(tmp_path, write):
    write(TABLE[:4], tmp_path / "part-2")
    write(TABLE[4:], tmp_path / "part-10")
    dataset = fl.open(tmp_path)
    assert [str(field) for field in dataset.schema.values()] == [
        *("int16", "bool", "text", "bytes", "int64[?]", "float32[?, 4]", "int64[?, ?]", "text[?]", "object", "object")
    ]
    for batch in dataset.shuffle().batch(5):
        found = {name: column if isinstance(column, list) else column.tolist() for name, column in batch.items()}
        assert found == TABLE.take(batch["id"]).to_pydict()
    assert values_of(dataset.batch(9)) == list(range(COUNT))


def test_a_hugging_face_folder(tmp_path):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    images = [{"bytes": b"in", "path": "x.jpg"}, {"bytes": None, "path": "out.bin"}, {"bytes": None, "path": "../up"}]
    table = pa.table(
        {"image": images, "label": [1, 0, 0]}, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    for split in ("train", "validation"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "dataset_info.json").write_text("{}")
        (tmp_path / split / "out.bin").write_bytes(b"out")
        write_stream(table, tmp_path / split / "data-00000-of-00001.arrow")
        write_stream(table, tmp_path / split / "cache-0a1b.arrow")
    dataset = fl.open(tmp_path, split="valid")
    assert (len(dataset), dataset.classes) == (3, ["cat", "dog"])
    assert list(dataset.take(2)) == [{"image": b"in", "label": 1}, {"image": b"out", "label": 0}]
    with pytest.raises(fl.DataError, match="outside"):
        dataset[2]
    with pytest.raises(fl.UsageError, match="split='train'"):
        fl.open(tmp_path)


def test_bad_arrow_offsets_are_found_before_they_are_used(tmp_path):
    feather.write_feather(pa.table({"x": [[1], [2] * 70, [3]]}), path := tmp_path / "data", compression="uncompressed")
    path.write_bytes(
        path.read_bytes().replace(np.int32([0, 1, 71, 72]).tobytes(), np.int32([0, 1, 9999, 72]).tobytes())
    )
    dataset = fl.open(path)
    assert dataset[0]["x"].tolist() == [1]
    with pytest.raises(fl.DataError, match=r"data, row 1 .*damaged"):
        list(dataset.batch(3))


def test_npy_files_are_columns_or_parts_of_one(tmp_path):
    for name, values in {"x_train-2": [[1, 2]], "x_train-10": [[3, 4]], "y_train": [5, 6], "y_test": [7]}.items():
        np.save(tmp_path / name, np.array(values, ">i4"))
    assert [(s["x"].tolist(), s["y"]) for s in fl.open(tmp_path, split="train")] == [([1, 2], 5), ([3, 4], 6)]
    assert list(fl.open(tmp_path / "y_test.npy")) == [{"y": 7}]
    with pytest.raises(fl.DataError, match="as many rows"):
        fl.open([tmp_path / "x_train-2.npy", tmp_path / "y_train.npy"])


def test_npz_with_splits_text_and_fields(tmp_path):
    records = np.array([(1, 2.5)], [("a", "i2"), ("b", "f4")])
    np.savez_compressed(path := tmp_path / "all.npz", x_train=np.ones((3, 2)), x_test=["a"], y_test=records)
    assert len(fl.open(path, split="train")) == 3
    assert list(fl.open(path, split="test")) == [{"x": "a", "a": 1, "b": 2.5}]


def test_arrays_of_objects_and_of_impossible_sizes_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([None]))
    np.savez(tmp_path / "objects.npz", x=np.array([None]))
    np.save(huge := tmp_path / "huge.npy", np.zeros(7))
    huge.write_bytes(huge.read_bytes().replace(b"(7,), }" + b" " * 12, b"(7000000000000,), }"))
    for path in tmp_path.iterdir():
        with pytest.raises(fl.DataError, match=path.name):
            fl.open(path)


def test_a_cast_that_cannot_work_and_a_field_that_was_not_opened_say_what_to_do(tmp_path):
    parquet.write_table(
        pa.table({"at": pa.array([1], pa.timestamp("ms")), "meta": [{"lang": "en"}]}), tmp_path / "a.parquet"
    )
    with pytest.raises(fl.UsageError, match="map"):
        fl.open(tmp_path).cast(at="int64").select("at").batch(1).loader().peek()
    with pytest.raises(fl.UsageError, match="columns="):
        fl.open(tmp_path).select("meta.lang")


@pytest.mark.parametrize("write", [feather.write_feather, parquet.write_table])
@pytest.mark.parametrize("left_out", [[], ["bytes"]])
@pytest.mark.parametrize("nulls", [{}, {"note": "none", "score": 0.5}])
def test_converting_writes_the_same_bytes_with_and_without_python(tmp_path, write, left_out, nulls):
    is_valid = pa.array([n % 3 > 0 for n in range(COUNT)]).buffers()[1]
    hidden = {"note": pa.array(["secret"] * COUNT), "score": pa.array([1.5] * COUNT), "ok": pa.array([True] * COUNT)}
    table = TABLE.drop_columns(left_out).append_column("chat", [[[{"role": "é", "n": n}] * n for n in range(COUNT)]])
    for name, array in hidden.items():  # Arrow lets any value lie under a null
        table = table.append_column(name, pa.Array.from_buffers(array.type, COUNT, [is_valid, *array.buffers()[1:]]))
    write(table, tmp_path / "table")
    dataset = fl.open(tmp_path / "table", nulls=nulls).shuffle()
    direct = fl.convert(dataset, tmp_path / "direct", shards=2)
    fl.convert(dataset.map(lambda same: same, on="flag").cast(direct.schema), tmp_path / "mapped", shards=2)
    for shard in (tmp_path / "direct").glob("*.arrow"):
        assert shard.read_bytes() == (tmp_path / "mapped" / shard.name).read_bytes()
    for row in direct:
        expected = table.slice(int(row["id"]), 1).to_pylist()[0]
        for name in ("text", "chat", "maybe", "struct", *hidden):
            assert row[name] == (nulls.get(name) if expected[name] is None else expected[name])


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_a_named_pandas_index_is_a_column_however_it_is_stored(tmp_path, suffix):
    pd = pytest.importorskip("pandas")
    indexes = [pd.RangeIndex(100, 110, 2), pd.Index([7, 3, 9, 1, 4]), pd.RangeIndex(5, 0, -1)]
    for number, index in enumerate(indexes):
        table = pa.Table.from_pandas(pd.DataFrame({"x": range(5)}, index=index.rename("user")))
        if suffix == ".parquet":
            parquet.write_table(table, tmp_path / f"{number}{suffix}", row_group_size=2)
        else:
            feather.write_feather(table, tmp_path / f"{number}{suffix}", "uncompressed", chunksize=2)
    expected = [value for index in indexes for value in index]
    assert values_of(fl.open(tmp_path).batch(4), "user") == expected
    assert values_of(fl.open(tmp_path / f"0{suffix}", columns=["user"]).batch(4), "user") == expected[:5]
    parquet.write_table(table.slice(1), tmp_path / "sliced.pq")
    assert list(fl.open(tmp_path / "sliced.pq").schema) == ["x"]


@pytest.mark.parametrize("year", [1, 2400, 9999])
def test_an_int96_time_never_wraps_around(tmp_path, year):
    times = {"near": datetime(1960, 1, 2, 3, 4, 5, 6), "far": datetime(year, 12, 31)}
    table = pa.table({name: [time] for name, time in times.items()} | {"inner": [{"at": times["far"], "n": 1}]})
    parquet.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert fl.open(tmp_path, columns=["near", "inner.n"])[0] == {"near": np.datetime64(times["near"]), "inner.n": 1}
    for name in ("far", "inner", "inner.at"):
        with pytest.raises(fl.UsageError, match="outside the years"):
            fl.open(tmp_path, columns=[name])[0]


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_the_keys_of_partitions_are_typed_columns_in_every_table_format(tmp_path, suffix):
    keys = [(True, 2**62, "007"), (False, -5, None)]
    for number, (flag, user, code) in enumerate(keys):
        folder = tmp_path / "in" / f"flag={flag}/user={user}/code={code or '__HIVE_DEFAULT_PARTITION__'}"
        folder.mkdir(parents=True)
        parquet.write_table(pa.table({"id": [number], "t": ["a"]}), path := folder / f"part.{suffix}")
        if suffix != "parquet":
            path.write_text(f"id,t\n{number},a\n" if suffix == "csv" else f'{{"id": {number}, "t": "a"}}\n')
    expected = [{"id": n, "t": "a", "flag": f, "user": u, "code": c} for n, (f, u, c) in enumerate(keys)][::-1]
    assert list(fl.open(tmp_path / "in")) == expected
    assert list(fl.convert(fl.open(tmp_path / "in"), tmp_path / "out")) == expected
    (batch,) = fl.open(tmp_path / "in", columns=["code", "flag"], nulls={"code": ""}).batch(2)
    assert (list(batch), batch["code"], batch["flag"].tolist()) == (["code", "flag"], ["", "007"], [False, True])


def test_a_folder_of_an_array_for_each_record_is_not_taken_for_parts(tmp_path):
    for number in range(12):
        np.save(tmp_path / f"{number}.npy", np.full(3, number))
    for place in (tmp_path, tmp_path / "*.npy"):
        with pytest.raises(fl.UsageError, match="If each is one record"):
            fl.open(place)
    assert len(fl.open(tmp_path, format="numpy")) == 36
    records = fl.open({"x": "*.npy"}, root=tmp_path).map(lambda data: np.load(io.BytesIO(data)), on="x")
    assert sorted(row["x"].tolist() for row in records) == [[number] * 3 for number in range(12)]


def test_columns_whose_parts_have_other_numbers_are_refused(tmp_path):
    for name in ("x_0", "x_1", "y_0", "y_2"):
        np.save(tmp_path / name, np.zeros(3))
    with pytest.raises(fl.DataError, match="other numbers"):
        fl.open(tmp_path)


def test_a_number_straight_after_a_word_for_parts_makes_no_column(tmp_path):
    for number in range(12):
        np.save(tmp_path / f"logits_part{number}", [number, number])
    assert values_of(fl.open(tmp_path).batch(5), "logits_part") == [number // 2 for number in range(24)]


def test_single_values_in_an_archive_are_metadata(tmp_path):
    np.savez(tmp_path / "a.npz", logits=np.zeros((5, 2)), temperature=4.0)
    dataset = fl.open(tmp_path / "a.npz")
    assert (list(dataset.schema), len(dataset), dataset.metadata) == (["logits"], 5, {"temperature": 4.0})


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl", "npy"])
@pytest.mark.parametrize(("top", "below"), [(".", "more"), (".", "day=1/hour=2"), ("a", "b/c/d/e")])
def test_files_further_down_are_never_left_out(tmp_path, suffix, top, below):
    for folder in (top, below, "_temporary"):
        (path := tmp_path / folder / f"id.{suffix}").parent.mkdir(parents=True, exist_ok=True)
        if suffix == "npy":
            np.save(path, [1])
        elif suffix == "parquet":
            parquet.write_table(pa.table({"id": [1]}), path)
        else:
            path.write_text("id\n1\n" if suffix == "csv" else '{"id": 1}\n')
    with pytest.raises(fl.UsageError, match=f"further down, as in .*/{below}"):
        fl.open(tmp_path)
    assert len(fl.open(tmp_path / top / f"*.{suffix}")) == 1
    assert len(fl.open(tmp_path / f"**/*.{suffix}")) == 3


def test_partitions_of_text_may_be_of_any_usual_depth(tmp_path):
    for folder in ("src=web", "src=chat/year=1/month=2/day=3"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "a.jsonl").write_text('{"id": 1}\n')
    assert [(row["src"], row["day"]) for row in fl.open(tmp_path)] == [("chat", 3), ("web", None)]
