"""The commands on text, tables and tokens, with the options that open them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import feedline as fl
from feedline.cli import app

RECORDS = [
    {"text": "one", "meta": {"lang": "en"}, "score": 0.5, "label": 1},
    {"text": "zwei", "meta": {"lang": "de"}, "score": None, "label": 1},
]


def feedline(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    (tmp_path / "a.tsv").write_text("1\t\tOslo\n0\t30\t\n")
    pq.write_table(pa.Table.from_pylist(RECORDS), "a.parquet")
    np.arange(8, dtype=np.uint16).tofile("a.bin")


@pytest.mark.parametrize(
    ("source", "schema"),
    [
        (["a.jsonl"], {"text": "text", "meta": "object", "score": "object", "label": "int64"}),
        (["a.parquet"], {"text": "text", "meta": "object", "score": "object", "label": "int64"}),
        (
            ["a.parquet", "--columns", "lang=meta.lang,score", "--nulls", "score=0"],
            {"lang": "text", "score": "float64"},
        ),
        (["a.tsv", "--names", "a,b,c", "--nulls", "a,b=0", "--columns", "a,b"], {"a": "int64", "b": "int64"}),
        (["a.bin", "--dtype", "uint16", "--sequence-length", 4], {"tokens": "uint16[4]"}),
    ],
)
def test_info_verify_and_bench(source, schema):
    facts = json.loads(feedline("info", *source, "--json"))
    assert (facts["count"], facts["schema"]) == (2, schema)
    assert "All 2 records are sound" in feedline("verify", *source)
    assert "Bottleneck" in feedline("bench", *source, "--seconds", 0, "--batch", 2)


def test_convert_and_append():
    options = ["--names", "clicked,age,city", "--nulls", "age=-1", "--nulls", "city=none", "--append"]
    assert "holds 2 records" in feedline("convert", "a.tsv", "out", *options)
    assert "holds 4 records" in feedline("convert", "a.tsv", "out", *options, "--option", "header=false")
    rows = [{"clicked": 1, "age": -1, "city": "Oslo"}, {"clicked": 0, "age": 30, "city": "none"}]
    assert list(fl.open("out")) == rows * 2


@pytest.mark.parametrize("off", ["false", "False"])
def test_an_option_may_be_spelled_as_in_python(tmp_path, off):
    (tmp_path / "b.tsv").write_text('"Hi"\t1\n"Ho"\t\n')
    options = [f"header={off}", f"quoting={off}", "types={'n': 'text'}"]
    given = [word for option in options for word in ("--option", option)]
    feedline("convert", tmp_path / "b.tsv", "out", "--names", "text,n", "--nulls", "n=None", *given)
    assert list(fl.open("out")) == [{"text": '"Hi"', "n": "1"}, {"text": '"Ho"', "n": "None"}]


@pytest.mark.parametrize("name", ["header", "quoting"])
def test_text_is_never_taken_for_true(name):
    with pytest.raises(fl.UsageError, match=f"{name} must be True or False"):
        fl.open("a.tsv", names=["clicked", "age", "city"], **{name: "no"})


def test_label_names_a_lists_column(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jpg").write_bytes(b"\xff\xd8\xff")
    (tmp_path / "list.csv").write_text("file,caption,kind\na.jpg,one,cat\nb.jpg,two,dog\n")
    facts = json.loads(feedline("info", "list.csv", "--label", "kind", "--json"))
    assert facts["class_balance"] == {"cat": 1, "dog": 1}


def test_tokens_are_not_counted_as_classes():
    fl.convert({"input_ids": [[1, 2], [3]], "labels": [[-100, 2], [3]]}, "out")
    assert json.loads(feedline("info", "out", "--json"))["class_balance"] is None


def test_an_option_needs_a_value():
    with pytest.raises(fl.UsageError, match="--nulls takes NAME=VALUE"):
        feedline("info", "a.jsonl", "--nulls", "score")
