"""Columns of numbers with a few gaps, as pandas reads them."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import feedline as fl

WRITERS = {
    "csv": csv.write_csv,
    "jsonl": lambda table, path: table.to_pandas(integer_object_nulls=True).to_json(path, orient="records", lines=True),
    "parquet": parquet.write_table,
}


@pytest.fixture(params=WRITERS)
def ages(request, tmp_path):
    table = pa.table({"id": range(3000), "age": [None if row == 1501 else row % 90 for row in range(3000)]})
    WRITERS[request.param](table, path := tmp_path / f"ages.{request.param}")
    return path, table["age"]


def test_a_function_may_pass_on_a_rare_null(ages):
    path, expected = ages
    (batch,) = fl.open(path).map(lambda row: {"years": row["age"]}).batch(3000)
    assert batch["years"] == expected.to_pylist()


def test_nan_as_a_stand_in_makes_integers_floats(ages):
    path, expected = ages
    (batch,) = fl.open(path, nulls={"age": np.nan}).batch(3000)
    np.testing.assert_array_equal(batch["age"], expected.to_pandas().to_numpy(), strict=True)


def test_casting_nulls_asks_for_a_stand_in(ages):
    with pytest.raises(fl.UsageError, match="nulls="):
        list(fl.open(ages[0]).cast({"age": "float32"}))


def test_a_function_may_pass_on_arrays_that_are_kept_as_objects():
    rows = [[np.arange(2), np.arange(3)], None, [np.arange(4)]]
    (batch,) = fl.from_arrays({"parts": rows}).map(lambda row: {"count": len(row["parts"] or ())}).batch(3)
    assert batch["count"].tolist() == [2, 0, 1]


def test_a_lone_space_among_numbers_is_a_null(tmp_path):
    (tmp_path / "churn.csv").write_text("id,name,charges\n1,Ann,29.85\n2, , \n3,Bo,3\n")
    (batch,) = fl.open(tmp_path / "churn.csv", columns=["name", "charges"]).batch(3)
    assert batch == {"name": ["Ann", " ", "Bo"], "charges": [29.85, None, 3]}
