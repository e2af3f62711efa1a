"""Python's strings from Arrow's, compared with pyarrow's own."""

import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import csv, parquet

import feedline as fl
from feedline.core.strings import look_up, to_strings

#: Few letters and long common starts, so that values repeat, and differ only in their last bytes.
TEXTS = st.builds(lambda count, end: "a" * count + end, st.integers(0, 70), st.text("a\0é😀", max_size=3))


@given(st.lists(st.none() | TEXTS, max_size=200), st.integers(0, 20))
def test_any_slice_gives_pyarrows_values(values, start):
    array = pa.array(values * 2, pa.large_string())[start:]
    assert to_strings(array) == array.to_pylist()
    assert to_strings(array, empty=7) == [7 if value == "" else value for value in array.to_pylist()]


def test_more_values_than_the_table_holds_stay_apart():
    values = [f"{number:x}" for number in np.random.default_rng(0).integers(30_000, size=100_000)]
    assert to_strings(pa.array(values, pa.large_string())) == values


def test_each_row_owns_one_reference():
    empty, word = object(), "".join(["wo", "rd"])
    before = sys.getrefcount(empty), sys.getrefcount(word)
    rows = to_strings(pa.array(["cat", ""] * 50 + ["the last of all"], pa.large_string()), empty)
    found = look_up(np.array([1, 0, 1], np.uint16), np.array([0, id(word)]), [empty])
    assert found == [word, empty, word]
    assert (sys.getrefcount(empty), sys.getrefcount(word)) == (before[0] + 51, before[1] + 2)
    shared = rows[0]
    references = sys.getrefcount(shared)
    del rows, found
    assert (sys.getrefcount(empty), sys.getrefcount(word), sys.getrefcount(shared)) == (*before, references - 50)


@pytest.mark.parametrize(("offsets", "text"), [([0, 2, 4], b"ab\xff\xfe"), ([0, 9, 4], b"abcd"), ([0, -1, 4], b"abcd")])
def test_damaged_text_is_an_error(offsets, text):
    array = pa.Array.from_buffers(pa.large_string(), 2, [None, pa.py_buffer(np.array(offsets)), pa.py_buffer(text)])
    with pytest.raises(ValueError, match="damaged"):
        to_strings(array)


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv"])
def test_a_shuffled_table_of_many_alike_columns_keeps_its_cells(tmp_path, name):
    rng, count = np.random.default_rng(0), 3001
    columns = {"id": np.arange(count)}
    for number in range(20):
        columns[f"n{number}"] = pa.array(rng.integers(99, size=count), mask=rng.random(count) < number % 3 / 4)
    for number, distinct in enumerate([3, 2000, 10**6, 500]):
        words = [f"w{value}" for value in rng.integers(distinct, size=count)]
        columns[f"t{number}"] = pa.array(words, mask=rng.random(count) < number / 8)
    table, path = pa.table(columns), tmp_path / name
    parquet.write_table(table, path, row_group_size=1000) if path.suffix == ".parquet" else csv.write_csv(table, path)
    opened = fl.open(path)
    for dataset in (opened, fl.convert(opened, tmp_path / "shards")):
        batches = list(dataset.shuffle().batch(701).loader(2, seed=0))
        assert sorted(np.concatenate([batch["id"] for batch in batches])) == list(range(count))
        for batch in batches:
            assert {name: list(cells) for name, cells in batch.items()} == table.take(batch["id"]).to_pydict()
