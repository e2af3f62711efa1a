"""Tables that leave their replaced files in place. Delta's own library writes them, and says what they hold."""

import json

import pyarrow as pa
import pytest
from helpers import values_of
from pyarrow import parquet

import feedline as fl

deltalake = pytest.importorskip("deltalake")
PLACES = ["a", "b c", "50%", "é/1"]


def rows(start, stop):
    return pa.table({"id": range(start, stop), "place": [PLACES[row % 4] for row in range(start, stop)]})


def check(folder):
    query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(folder))
    expected = pa.table(query.execute("select id, place from t order by id").read_all()).to_pylist()
    assert sorted(fl.open(folder, columns=["id", "place"]), key=lambda row: row["id"]) == expected


@pytest.mark.parametrize("partitions", [None, ["place"]])
def test_a_delta_table_has_its_current_rows_after_each_change(tmp_path, partitions):
    def table():
        return deltalake.DeltaTable(tmp_path)

    for change in (
        lambda: deltalake.write_deltalake(tmp_path, rows(0, 8), partition_by=partitions),
        lambda: deltalake.write_deltalake(tmp_path, rows(8, 16), mode="append"),
        lambda: table().delete("id < 3"),
        lambda: table().update({"id": "id + 100"}, predicate="id = 9"),
        lambda: table().optimize.compact(),
        lambda: table().create_checkpoint(),
        lambda: deltalake.write_deltalake(tmp_path, rows(20, 28), mode="overwrite"),
        lambda: table().restore(2),
        lambda: table().vacuum(0, dry_run=False, enforce_retention_duration=False),
        lambda: table().create_checkpoint(),
        lambda: [path.unlink() for path in sorted(tmp_path.glob("_delta_log/*.json"))[:-1]],
    ):
        change()
        check(tmp_path)


@pytest.mark.parametrize(("before", "after"), [([], ["place"]), (["place"], [])])
def test_a_delta_table_may_have_been_partitioned_anew(tmp_path, before, after):
    deltalake.write_deltalake(tmp_path, rows(0, 8), partition_by=before)
    deltalake.write_deltalake(tmp_path, rows(8, 13), mode="overwrite", partition_by=after, schema_mode="overwrite")
    check(tmp_path)


def test_a_partition_and_a_change_feed_of_a_delta_table(tmp_path):
    feed = {"delta.enableChangeDataFeed": "true"}
    deltalake.write_deltalake(tmp_path, rows(0, 12), partition_by=["place"], configuration=feed)
    deltalake.DeltaTable(tmp_path).delete("id = 4")
    check(tmp_path)
    assert values_of(fl.open(tmp_path / "place=a")) == [0, 8]


def test_a_delta_table_that_lacks_a_file_or_a_version_is_refused(tmp_path):
    for start in range(3):
        deltalake.write_deltalake(tmp_path, rows(start, start + 1), mode="append")
    next(tmp_path.glob("*.parquet")).unlink()
    with pytest.raises(fl.DataError, match="is missing"):
        fl.open(tmp_path)
    (tmp_path / f"_delta_log/{1:020}.json").unlink()
    with pytest.raises(fl.DataError, match="lacks version 1"):
        fl.open(tmp_path)


@pytest.mark.parametrize(
    ("action", "complaint"),
    [
        ({"add": {"path": "a.parquet", "deletionVector": {"cardinality": 1}}}, "deletion vectors"),
        ({"add": {"path": "../a.parquet"}}, "outside"),
        ({"add": {"path": "s3://bucket/a.parquet"}}, "outside"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "column mapping"),
        ({"protocol": {"readerFeatures": ["later"]}}, "later"),
        ({"add": 3}, "damaged"),
    ],
)
def test_what_would_change_a_delta_tables_rows_is_refused(tmp_path, action, complaint):
    deltalake.write_deltalake(tmp_path, rows(0, 2))
    (tmp_path / f"_delta_log/{1:020}.json").write_text(json.dumps(action))
    with pytest.raises((fl.UsageError, fl.DataError), match=complaint):
        fl.open(tmp_path)


@pytest.mark.parametrize(
    ("mark", "data", "kind"),
    [("metadata/v1.metadata.json", "data/a.parquet", "Iceberg"), (".hoodie/hoodie.properties", "a.parquet", "Hudi")],
)
def test_other_tables_with_logs_are_refused(tmp_path, mark, data, kind):
    for name in (mark, data):
        (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / mark).write_text("{}")
    parquet.write_table(rows(0, 2), tmp_path / data)
    with pytest.raises(fl.UsageError, match=kind):
        fl.open(tmp_path)
    assert values_of(fl.open(f"{tmp_path}/**/*.parquet")) == [0, 1]
