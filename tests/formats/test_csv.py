import bz2
import csv
import gzip
import io
import lzma
import pickle
import zipfile
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from remote_data import cache, web  # noqa: F401

import feedline as fl

CLEAN = b'id,n,x,note,ok\n007,9007199254740993,1.5,"a, ""b""\nc",true\n008,-2,2,NA,False\n'
RECORDS = [
    {"id": "007", "n": 2**53 + 1, "x": 1.5, "note": 'a, "b"\nc', "ok": True},
    {"id": "008", "n": -2, "x": 2.0, "note": "NA", "ok": False},
]


def opened(folder, content, name="a.csv", **options):
    (folder / name).write_bytes(content)
    return fl.open(folder / name, **options)


def rows(dataset, size=4, **options):
    found = []
    for batch in dataset.batch(size).loader(**options):
        columns = [column if isinstance(column, list) else column.tolist() for column in batch.values()]
        found += [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    return found


def rewritten(table=None, **options):
    csv.writer(text := io.StringIO(), **options).writerows(table or csv.reader(io.StringIO(CLEAN.decode())))
    return text.getvalue().encode()


FORMS = {
    "a.csv": (CLEAN, {}),
    "excel.csv": (b"\xef\xbb\xbfsep=;\r\n" + rewritten(delimiter=";"), {}),
    "stated.csv": (b"sep=,\n" + CLEAN, {}),
    "windows.csv": (b"\xef\xbb\xbf" + rewritten(), {}),
    "mac.csv": (rewritten(lineterminator="\r", quoting=csv.QUOTE_ALL), {}),
    "gaps.csv": (b"\n" + rewritten(lineterminator="\n \n\n").rstrip(), {}),
    "semicolons.csv": (rewritten(delimiter=";"), {}),
    "empty rows.csv": (b",,,,\r\n" + rewritten().replace(b"\r\n", b"\r\n,,,,\r\n , ,,,\r\n"), {}),
    "empty rows.tsv": (rewritten(delimiter="\t") + b"\t\t\t\t\r\n\t\t\t\t", {}),
    "european.csv": (rewritten(delimiter=";").replace(b"1.5", b"1,5"), {"decimal": ","}),
    "quoted commas.csv": (CLEAN.replace(b"1.5", b'"1,5"'), {"decimal": ","}),
    "trailing.csv": (rewritten().replace(b"\r\n", b",\n"), {}),
    "a.tsv.gz": (gzip.compress(rewritten(delimiter="\t")), {}),
    "title.csv": (b"Report\n\n" + CLEAN, {"skip_lines": 1}),
    "wide.csv": (CLEAN.decode().encode("utf-16"), {"encoding": "utf-16"}),
    "day_0": (CLEAN.partition(b"\n")[2], {"format": "csv", "names": list(RECORDS[0])}),
    "named.csv": (CLEAN, {"names": list(RECORDS[0])}),
    "renamed.csv": (CLEAN.replace(b"id,n", b"a,b"), {"names": list(RECORDS[0]), "header": True}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_records(tmp_path, name):
    dataset = opened(tmp_path, FORMS[name][0], name, **FORMS[name][1])
    assert rows(dataset) == rows(pickle.loads(pickle.dumps(dataset)), size=1) == RECORDS
    assert list(map(str, dataset.schema.values())) == ["text", "int64", "float64", "text", "bool"]


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        (["0", " -5 ", str(-(2**63)), str(2**63 - 1)], "int64", [0, -5, -(2**63), 2**63 - 1]),
        (["1", str(2**64 - 1)], "uint64", [1, 2**64 - 1]),
        (["1", ".5", "2.", "-1E-3", "-inf", "Infinity"], "float64", [1, 0.5, 2, -0.001, -float("inf"), float("inf")]),
        ([str(2**53), " 0.5 "], "float64", [2**53, 0.5]),
        (["1", "", "NA", " "], "object", [1, None, None, None]),
        (["a", "", "NA"], "object", ["a", None, "NA"]),
        (["", ""], "object", [None, None]),
        *(
            (["1", odd], "text", ["1", odd])
            for odd in ("01", "+1", str(2**64), str(-(2**63) - 1), "1e", "-", ".", "0x1f", "true", "1e9999")
        ),
        *(([other, str(big)], "text", [other, str(big)]) for other, big in (("0.5", 2**53 + 1), ("-1", 2**63))),
    ],
)
def test_a_column_takes_the_type_that_changes_none_of_its_values(tmp_path, cells, dtype, values):
    dataset = opened(tmp_path, rewritten([["x", "y"], *([cell, "y"] for cell in cells)]), columns=["x"])
    assert (dataset.schema["x"].dtype, [row["x"] for row in rows(dataset, size=1)]) == (dtype, values)


def test_the_last_row_of_the_last_file_counts_towards_the_types(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.formats.text.records.RECORDS_AT_ONCE", 7)
    (tmp_path / "1.csv").write_text("a,b,c\n" + "1,2,3\n" * 30)
    (tmp_path / "2.csv").write_text("a,b,c\n" + "1,2,3\n" * 30 + "0.5,,x")
    found = rows(fl.open(tmp_path))
    assert found == [{"a": 1, "b": 2, "c": "3"}] * 60 + [{"a": 0.5, "b": None, "c": "x"}]


def test_stand_ins_and_declared_types(tmp_path):
    options = {"nulls": {"a": 0, "b": "?", "c": 0.5}, "types": {"a": "float32", "d": "text"}}
    dataset = opened(tmp_path, b"a,b,c,d\n1,x,,1.10\n,,,2\n", **options)
    assert list(map(str, dataset.schema.values())) == ["float32", "text", "float64", "text"]
    assert [list(row.values()) for row in rows(dataset)] == [[1, "x", 0.5, "1.10"], [0, "?", 0.5, "2"]]
    with pytest.raises(fl.DataError, match=r"line 3 .*not of its type"):
        rows(opened(tmp_path, b"a,b\n1,x\n300,y\n", types={"a": "uint8"}))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.text('x,;"\n\r\t é', max_size=5), min_size=2, max_size=2), min_size=1, max_size=4))
def test_what_pythons_writer_writes_is_read(tmp_path_factory, table):
    dataset = opened(tmp_path_factory.mktemp("any"), rewritten([["a", "b"], *table]), keep_empty_rows=True)
    assert rows(dataset) == [{"a": a or None, "b": b or None} for a, b in table]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [(b"1", "2 cells"), (b"1,a,b", "2 cells"), (b'1,"a', "quote"), (b"1,\xff", "UTF-8"), (b"n,t", "repeats")],
)
def test_a_bad_line_is_named_or_replaced(tmp_path, bad, cause):
    dataset = opened(tmp_path, b'n,t\n1,"a\nb"\n\n' + bad + b'\n1,"a\nb"\n')
    with pytest.raises(fl.DataError, match=rf"a\.csv, line 5 .*{cause}"):
        rows(dataset)
    assert rows(dataset, on_error="replace") == [{"n": 1, "t": "a\nb", "valid": valid} for valid in (True, False, True)]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"Report\n" + CLEAN, {}, "skip_lines=1"),
        (b"Report,,,,\n" + CLEAN, {}, "skip_lines=1"),
        (b"1,a\n2,b\n", {}, r"names=\[...\]"),
        (CLEAN, {"names": list("abcde")}, "header=True"),
        (CLEAN, {"names": ["a"]}, "1 names"),
        (b"a,a\nx,y\n", {}, "2 columns have the heading 'a'"),
        (b"a;b;c,d\n", {}, "delimiter="),
        (CLEAN.decode().encode("utf-16"), {}, "encoding="),
        (b"\n", {}, "is empty"),
    ],
)
def test_an_unclear_file_is_refused_with_what_to_type(tmp_path, content, options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        opened(tmp_path, content, **options)


def test_a_tsv_with_bare_quotes_needs_quoting_off(tmp_path):
    content = b'text\tn\n"Hi"\t1\n"Hi," she said\t2\n'
    with pytest.raises(fl.DataError, match=r"line 3: .*quoting=False"):
        opened(tmp_path, content, "a.tsv")
    assert [row["text"] for row in rows(opened(tmp_path, content, "a.tsv", quoting=False))] == [
        '"Hi"',
        '"Hi," she said',
    ]


@pytest.mark.parametrize(
    "table",
    [
        [["word", "tag"], ["Bob", "B"], ['"', "O"], ["ran", "O"], ['"', "O"], ["Al", "B"]],
        [["tag", "text"], ["a", "so"], ["b", '"Well'], ["c", 'it is 5"']],
        [["text"], ["so"], ['"Well'], ['no"']],
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\n\n"])
def test_bare_quotes_never_join_the_rows_of_a_tsv(tmp_path, table, end):
    content = end.join(map("\t".join, table)).encode()
    with pytest.raises(fl.UsageError, match=f"line {1 + 2 * end.count(chr(10))}: .*quoting=False.*quoting=True"):
        opened(tmp_path, content, "a.tsv")
    for quoting, style in ((False, csv.QUOTE_NONE), (True, csv.QUOTE_MINIMAL)):
        expected = csv.DictReader(io.StringIO(content.decode(), newline=""), delimiter="\t", quoting=style)
        assert rows(opened(tmp_path, content, "a.tsv", quoting=quoting)) == list(expected)


def test_a_tsv_with_quoted_lines_and_tabs_needs_no_option(tmp_path):
    table = [["name", "code"], ["f", "def f():\n\treturn 1"], ["g", "one\ntwo"]]
    found = rows(opened(tmp_path, rewritten(table, delimiter="\t"), "a.tsv"))
    assert [list(row.values()) for row in found] == table[1:]


def test_files_with_other_columns_are_refused(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / "2.csv").write_text("b,a\n1,2\n")
    with pytest.raises(fl.DataError, match=r"2\.csv has the columns 'b', 'a'"):
        fl.open(tmp_path)


def test_a_file_is_read_from_a_server(web, cache):
    (web.folder / "a.csv").write_bytes(CLEAN)
    assert rows(fl.open(f"{web.url}/a.csv")) == RECORDS


def test_empty_rows_are_records_only_if_asked_for(tmp_path):
    content, nulls = b"label,site\n1,a\n,\n,b\n,\n", {"label": 0, "site": ""}
    assert [row["site"] for row in rows(opened(tmp_path, content, nulls=nulls))] == ["a", "b"]
    kept = opened(tmp_path, content, nulls=nulls, keep_empty_rows=True)
    assert [row["site"] for row in rows(kept)] == ["a", "", "b", ""]


def test_commas_among_semicolons_may_be_decimals_or_lists(tmp_path):
    content = b"price;tags;note\n1,5;3,7;a\n-2;4;1,2\n"
    with pytest.raises(fl.UsageError, match=r"'price'.*decimal="):
        opened(tmp_path, content)
    assert rows(opened(tmp_path, content, decimal=",", types={"tags": "text"})) == [
        {"price": 1.5, "tags": "3,7", "note": "a"},
        {"price": -2.0, "tags": "4", "note": "1,2"},
    ]
    assert rows(opened(tmp_path, content, decimal="."))[0] == {"price": "1,5", "tags": "3,7", "note": "a"}
    assert rows(opened(tmp_path, content, columns=["tags", "note"], types={"tags": "text"}))[0]["tags"] == "3,7"


@pytest.mark.parametrize(
    ("content", "options"),
    [(b"day;net, in euros\n1.1.;2,5\n2.1.;4,75\n", {}), (b"1.1.;2,5\n2.1.;4,75\n", {"names": ["day", "net"]})],
)
def test_decimal_commas_are_never_taken_for_delimiters(tmp_path, content, options):
    with pytest.raises(fl.UsageError, match="delimiter="):
        opened(tmp_path, content, **options)
    found = rows(opened(tmp_path, content, decimal=",", **options))
    assert [list(row.values()) for row in found] == [["1.1.", 2.5], ["2.1.", 4.75]]


def test_one_column_may_have_decimal_commas_and_a_heading_a_semicolon(tmp_path):
    assert rows(opened(tmp_path, b"x\n1,5\n2\n", decimal=",")) == [{"x": 1.5}, {"x": 2.0}]
    assert rows(opened(tmp_path, b"a;b,c\n1,2\n", "other.csv")) == [{"a;b": 1, "c": 2}]


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._a.csv", b"junk")
        archive.writestr("a.csv", content)
    return file.getvalue()


CODECS = {"bz2": bz2.compress, "xz": lzma.compress, "zip": zipped, "lz4": partial(pa.compress, asbytes=True)}


@pytest.mark.parametrize("codec", CODECS)
def test_compressed_files_count_among_plain_ones(tmp_path, codec):
    (tmp_path / "b.csv").write_bytes(CLEAN)
    assert rows(opened(tmp_path, CODECS[codec](CLEAN), f"a.csv.{codec}")) == RECORDS
    assert rows(fl.open(tmp_path)) == RECORDS * 2
    with pytest.raises(fl.DataError, match=r"damaged|zip"):
        opened(tmp_path, CODECS[codec](CLEAN)[:-9], f"c.csv.{codec}")


@pytest.mark.parametrize(("name", "cause"), [("a.csv.gz", "the same records"), ("b.csv.7z", "expand it first")])
def test_no_file_is_read_twice_or_passed_over(tmp_path, name, cause):
    (tmp_path / "a.csv").write_bytes(CLEAN)
    (tmp_path / name).write_bytes(gzip.compress(CLEAN))
    with pytest.raises((fl.UsageError, fl.DataError), match=cause):
        fl.open(tmp_path)


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_a_blank_line_can_be_the_null_of_a_lone_column(tmp_path, end):
    content = end.join([b"", b"score", b"1", b"", b"", b"4", b"", b""])
    assert [row["score"] for row in rows(opened(tmp_path, content))] == [1, 4]
    assert [row["score"] for row in rows(opened(tmp_path, content, keep_empty_rows=True))] == [1, None, None, 4, None]


@pytest.mark.parametrize("types", [{}, {"a": "float32"}])
def test_a_stand_in_replaces_the_nan_that_numpy_writes(tmp_path, types):
    np.savetxt(tmp_path / "a.csv", [[1.5, np.nan], [np.nan, 2]], delimiter=",", header="a,b", comments="")
    (batch,) = fl.open(tmp_path / "a.csv", nulls={"a": -1}, types=types).batch(2)
    assert batch["a"].tolist() == pd.read_csv(tmp_path / "a.csv")["a"].fillna(-1).tolist()
    assert batch["a"].dtype == types.get("a", "float64")
    assert np.isnan(batch["b"][0])


def test_a_stand_in_replaces_nan_in_a_list_of_files_too(tmp_path):
    (tmp_path / "a.csv").write_text("path,label,age\na.jpg,0,1.5\nb.jpg,1,nan\nc.jpg,0,\n")
    (batch,) = fl.open(tmp_path / "a.csv", format="image_list", columns=["age"], nulls={"age": -1}).batch(3)
    assert batch["age"].tolist() == [1.5, -1, -1]
