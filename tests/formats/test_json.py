import gzip
import json
import math
import pickle

import cramjam
import numpy as np
import pytest
from helpers import encode, picture
from hypothesis import given, settings
from hypothesis import strategies as st
from remote_data import cache, web  # noqa: F401

import feedline as fl
from feedline.formats.text import json_index

RECORDS = [
    {"id": f"{n:03}", "big": 2**60 + n, "score": n / 2, "text": f'é "{n}",\n]}}\\', "ids": list(range(n % 3))}
    | {"meta": {"lang": "en", "n": n}, "chat": [{"role": "user"}], "tags": ["a"], "maybe": n if n % 2 else None}
    for n in range(10)
]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else lines(content))
    return path


def rows(dataset, size=4, **options):
    found = []
    for batch in dataset.batch(size).loader(**options):
        columns = [column if isinstance(column, list) else column.tolist() for column in batch.values()]
        found += [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    return found


def zstd(data):
    return bytes(cramjam.zstd.compress(data))


CLEAN = lines(RECORDS)
FORMS = {
    "a.jsonl": CLEAN,
    "lines.json": CLEAN,
    "no-suffix": CLEAN,
    "windows.jsonl": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
    "gaps.ndjson": b"\n \n" + CLEAN.replace(b"\n", b"\n\n\t\n").rstrip(),
    "a.json.gz": gzip.compress(CLEAN[:99]) + gzip.compress(CLEAN[99:]),
    "a.jsonl.zst": b"\x50\x2a\x4d\x18\1\0\0\0x" + zstd(CLEAN[:99]) + zstd(CLEAN[99:]),
    "lines.json.zst": zstd(CLEAN),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.json.zst": zstd(b"\xef\xbb\xbf" + json.dumps(RECORDS, indent=2).encode() + b"\n"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_records(tmp_path, name):
    dataset = fl.open(written(tmp_path / name, FORMS[name]))
    assert rows(dataset) == rows(pickle.loads(pickle.dumps(dataset)), size=1) == RECORDS
    kinds = ["text", "int64", "float64", "text", "int64[?]", "object", "object", "text[?]", "object"]
    assert list(map(str, dataset.schema.values())) == kinds


LEAVES = st.none() | st.booleans() | st.integers(-(2**65), 2**65) | st.floats(allow_nan=False) | st.text(max_size=4)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("k"), inner))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.dictionaries(st.sampled_from(["a", "b.c", 'q"']), VALUES, min_size=1), min_size=1, max_size=3))
def test_any_values_come_through_unchanged(tmp_path_factory, records):
    folder, keys = tmp_path_factory.mktemp("any"), {key for record in records for key in record}
    expected = [{key: record.get(key) for key in keys} for record in records]
    assert rows(fl.open(written(folder / "a.jsonl", records))) == expected
    assert rows(fl.open(written(folder / "b.json", json.dumps(records, indent=1).encode()))) == expected


CHATS = [{"id": n, "chat": [{"role": "é", "n": n, "p": 0.5, "ok": True}] * (n % 3), "tag": "a"} for n in range(60)]
TURN = CHATS[1]["chat"][0]


@pytest.mark.parametrize(
    "odd",
    [
        TURN,
        {"role": "user"},
        *(TURN | change for change in ({"role": None}, {"new": 1}, {"n": 1.5}, {"p": 2}, {"p": math.inf})),
        *(TURN | change for change in ({"n": "1"}, {"n": True}, {"role": 1}, {"ok": 1}, {"p": 2**53 + 1})),
    ],
)
def test_converting_stores_the_same_values_or_refuses(tmp_path, odd):
    records = [*CHATS[:-1], CHATS[-1] | {"chat": [odd]}]
    dataset = fl.open(written(tmp_path / "a.jsonl", records))

    def stored(source, name):
        try:
            return repr(rows(fl.convert(source, tmp_path / name)))
        except fl.UsageError as error:
            return str(error)

    # A map makes the values pass through Python.
    assert stored(dataset, "direct") == stored(dataset.map(str, on="tag"), "mapped")
    if odd is TURN:
        assert rows(fl.open(tmp_path / "direct")) == records
        assert rows(fl.convert(dataset.filter(lambda row: row["chat"] == []), tmp_path / "some")) == records[::3]


@pytest.mark.parametrize("odd", ['""', '"é\\n\\u00e9\\ud83d\\ude00\\u0000"', '"2020-01-01"', "null", "7", '"\\ud800"'])
def test_converting_stores_the_same_text_or_refuses(tmp_path, odd, monkeypatch):
    monkeypatch.setattr("feedline.formats.text.json_index.SAMPLED_BYTES", 0)  # so the sample misses the odd record
    lines = [f'{{"text": {odd if n == 1001 else json.dumps("ab" * (n % 4))}, "n": {n}}}' for n in range(9000)]
    dataset = fl.open(written(tmp_path / "a.jsonl", "\n".join(lines).encode()))
    assert dataset.schema["text"] == fl.Field("text")
    if odd in ("null", "7", '"\\ud800"'):
        with pytest.raises(fl.FeedlineError, match="line 1002"):
            fl.convert(dataset, tmp_path / "shards")
    else:
        assert rows(fl.convert(dataset, tmp_path / "shards", shards=3)) == list(map(json.loads, lines))


def test_columns_fields_and_stand_ins(tmp_path):
    path = written(tmp_path / "a.jsonl", [*RECORDS[:2], {"meta": None}])
    dataset = fl.open(path, columns=["meta.lang", "meta.n", "maybe"], nulls={"maybe": -1, "meta.n": 7})
    assert list(map(str, dataset.schema.values())) == ["object", "int64", "int64"]
    assert [list(row.values()) for row in rows(dataset)] == [["en", 0, -1], ["en", 1, 1], [None, 7, -1]]
    with pytest.raises(fl.UsageError, match=r"unknown column 'meta\.nope'"):
        fl.open(path, columns=["meta.nope"])
    with pytest.raises(fl.UsageError, match="give a value of that type"):
        fl.open(path, nulls={"maybe": "x"})


def test_a_stand_in_gives_a_column_of_nulls_its_type(tmp_path):
    path = written(tmp_path / "a.jsonl", [{"x": None, "y": None}])
    assert rows(fl.open(path, nulls={"x": 0.5, "y": ""})) == [{"x": 0.5, "y": ""}]


def test_the_words_that_python_writes_for_floats_are_read(tmp_path):
    found = rows(fl.open(written(tmp_path / "a.jsonl", [{"x": 1.5}, {"x": math.nan}, {"x": -math.inf}])))
    np.testing.assert_equal([row["x"] for row in found], [1.5, math.nan, -math.inf])


@pytest.mark.parametrize("late", [{"x": 1, "y": 2}, {"x": None}, {}, {"x": 0.5}, {"x": "1"}, {"x": True}, {"x": 2**63}])
def test_what_the_sample_missed_is_refused_and_a_full_scan_reads_it(tmp_path, monkeypatch, late):
    monkeypatch.setattr(json_index, "SAMPLED_BYTES", 1)
    monkeypatch.setattr(json_index, "SAMPLED_RECORDS", 1)
    records = [{"x": n} for n in range(100)]
    records[at := min(set(range(100)) - set(json_index._sample(100, 1000).tolist()))] = late
    path = written(tmp_path / "a.jsonl", records)
    with pytest.raises(fl.UsageError, match=rf"a\.jsonl, line {at + 1} .*full_scan=True"):
        rows(fl.open(path), on_error="replace")
    assert rows(fl.open(path, full_scan=True))[at] == {"x": None} | late
    if "y" in late:
        assert rows(fl.open(path, columns=["y"]))[at] == {"y": 2}
        assert rows(fl.open(path, columns=["x"]))[at] == {"x": 1}


@pytest.mark.parametrize("bad", [b'{"x": "cut', b'{"x": "a"}{"x": "b"}', b"[1]", b'{"x": "\xff"}', b"[" * 9999])
def test_a_bad_line_is_named_or_replaced(tmp_path, bad):
    dataset = fl.open(written(tmp_path / "a.jsonl", b'{"x": "a"}\n\n' + bad + b'\n{"x": "a"}\n'))
    with pytest.raises(fl.DataError, match=r"a\.jsonl, line 3 "):
        rows(dataset)
    assert rows(dataset, on_error="replace") == [{"x": "a", "valid": valid} for valid in (True, False, True)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"x": 1},\n{"x": 2}', "line 2: the array never ends"),
        ("a.json", b'[{"x": 1}\n{"x": 2}]', "line 2: the array is truncated, or is not valid"),
        ("a.json", b'{\n "data": [{"x": 1}]}', "must be one array of objects"),
        ("a.json", json.dumps({"data": [{"x": 1}] * 3000}).encode(), "holds one JSON object"),
        ("a.jsonl", b"", "holds no records"),
        ("a.jsonl", CLEAN.decode().encode("utf-16"), "not UTF-8"),
        ("a.jsonl.zst", zstd(CLEAN)[:-9], "compressed data is damaged"),
        ("a.jsonl.gz", gzip.compress(CLEAN)[:-9], "compressed data is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(fl.DataError, match=message):
        fl.open(written(tmp_path / name, content))


def test_folders_globs_and_splits(tmp_path):
    written(tmp_path / "train-10.jsonl.gz", gzip.compress(lines([{"x": 0.5, "y": "a"}])))
    written(tmp_path / "train-2.jsonl", [{"x": 1}])
    written(tmp_path / "train-3.jsonl", b"")
    written(tmp_path / "test.jsonl", [{"x": 3}])
    written(tmp_path / "info.json", b'{"rows": 3}')
    written(tmp_path / "train.md", b"Notes")
    expected = [{"x": 1, "y": None}, {"x": 0.5, "y": "a"}]
    assert rows(fl.open(tmp_path, split="train")) == rows(fl.open(tmp_path / "train*")) == expected
    with pytest.raises(fl.UsageError, match="holds the splits"):
        fl.open(tmp_path)


def test_stray_tables_do_not_hide_images(tmp_path):
    (tmp_path / "cat").mkdir()
    written(tmp_path / "cat/1.jpg", encode(picture(8, 8)))
    for name, content in {
        "a.jsonl": CLEAN,
        "b.json": FORMS["array.json"],
        "c.csv": b"a,b\n1,2\n",
        "d.bin": b"1",
    }.items():
        written(tmp_path / name, content)
    assert list(fl.open(tmp_path).schema) == ["image", "label"]


def test_an_expanded_copy_keeps_to_the_cache_limit(tmp_path):
    path = written(tmp_path / "a.jsonl.zst", zstd(lines([{"x": "a" * 1000}]) * 4000))
    with pytest.raises(fl.DataError, match="cache_limit"):
        fl.open(path, cache_dir=tmp_path / "cache", cache_limit=2_000_000)


@pytest.mark.parametrize("name", ["a.jsonl", "lines.json.zst", "array.json"])
def test_files_are_read_from_a_server(web, cache, name):
    written(web.folder / name, FORMS[name])
    assert rows(fl.open(f"{web.url}/{name}")) == rows(fl.open([f"{web.url}/{name}"])) == RECORDS


def test_the_dots_in_a_files_own_keys_lead_into_no_object(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a.b": 1}\n{"a": {"b": 2}}\n')
    assert list(fl.open(tmp_path / "a.jsonl")) == [{"a.b": 1, "a": None}, {"a.b": None, "a": {"b": 2}}]


@pytest.mark.parametrize("damaged", [b'"b\xff": 2', b'"c": "\xff"', b'"c": 1e999'])
def test_damage_under_a_key_that_no_other_record_has_is_not_passed_over(tmp_path, damaged):
    (tmp_path / "a.jsonl").write_bytes(b'{"a": 1, "b": null}\n{"a": 2, ' + damaged + b"}\n")
    dataset = fl.open(tmp_path / "a.jsonl")
    assert dataset[0] == {"a": 1, "b": None}
    with pytest.raises(fl.DataError, match="line 2"):
        dataset[1]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
@pytest.mark.parametrize("copies", [1, 300])
def test_field_names_the_array_in_an_object(tmp_path, name, indent, copies):
    records = RECORDS * copies
    whole = {"note": '"data": [', "meta": {"data": [{"x": 1}]}, "data": records, "tést": records[::-1], "v": math.nan}
    content = json.dumps(whole, indent=indent).encode()
    path = written(tmp_path / name, gzip.compress(content) if name.endswith("gz") else b"\xef\xbb\xbf" + content)
    with pytest.raises(fl.DataError, match='field="data"'):
        fl.open(path)
    train, test = (fl.open(path, field=field) for field in ("data", "tést"))
    assert (rows(train, 500), rows(test, 500)) == (records, records[::-1])
    assert len(fl.open(tmp_path, format="json", field="data")) == len(records)
    with pytest.raises(fl.UsageError):
        test.batch(2).loader().load_state_dict(train.batch(2).loader().state_dict())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"rows": [{"x": 1}], "data": 5}', r"no array under field='data'.*\['rows'\]"),
        (b'[{"x": 1}]', "leave out field="),
        (b'{"data": [{"x": 1}]', "truncated"),
        (b'{"data": [{"x": 1}]}\n{"data": [{"x": 2}]}\n', "more after the object"),
        (b'{"data": [{"x": 1}], "data": [{"x": 2}]}', "2 times"),
        (b'\n{"a": [\n],\n"data":\n[{"x": 1},\n{"x": }]}', "line 6"),
    ],
)
def test_a_field_that_cannot_be_read_is_named(tmp_path, content, message):
    with pytest.raises(fl.FeedlineError, match=message):
        rows(fl.open(written(tmp_path / "a.json", content), field="data"))


@pytest.mark.parametrize("name", ["frame.json", "frame.json.gz"])
@pytest.mark.parametrize("orient", ["columns", "index"])
@pytest.mark.parametrize("count", [3, 5000])
def test_a_frame_from_pandas(tmp_path, name, orient, count):
    pandas = pytest.importorskip("pandas")
    columns = {"n": range(count), "x": np.arange(count) / 4, "text": [f"é\n{n}" for n in range(count)]}
    frame = pandas.DataFrame(columns).sample(frac=1, random_state=0)
    frame.to_json(path := tmp_path / name, **{} if orient == "columns" else {"orient": orient})
    with pytest.raises(fl.DataError, match='orient="columns"'):
        fl.open(path)
    (batch,) = fl.open(path, orient=orient).batch(count)
    assert batch.pop("Unnamed: 0") == list(map(str, frame.index))
    assert {name: list(values) for name, values in batch.items()} == frame.to_dict("list")


def test_a_frame_keeps_its_nulls_and_a_column_named_as_the_index(tmp_path):
    (path := tmp_path / "frame.json").write_text('{"Unnamed: 0": {"a": 7, "b": 8}, "x": {"a": null, "b": 1}}')
    assert list(fl.open(path, orient="columns", nulls={"x": 0})) == [
        {"Unnamed: 0.1": "a", "Unnamed: 0": 7, "x": 0},
        {"Unnamed: 0.1": "b", "Unnamed: 0": 8, "x": 1},
    ]
    with pytest.raises(fl.UsageError):
        fl.open(path, orient="index").loader().load_state_dict(fl.open(path, orient="columns").loader().state_dict())


@pytest.mark.parametrize(("text", "complaint"), [('[{"a": 1}]', "leave out orient="), ('{"a": {"0": 1', "not valid")])
def test_orient_is_refused_for_other_json(tmp_path, text, complaint):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(fl.DataError, match=complaint):
        fl.open(path, orient="columns")


def test_more_records_in_a_json_file_beside_jsonl_are_not_passed_over(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1}\n{"id": 2}\n')
    (tmp_path / "log.json").write_text('{"step": 1}\n{"step": 2}\n')
    assert len(fl.open(tmp_path)) == 2
    (tmp_path / "b.json").write_text('{"id": 3}\n{"id": 4}\n')
    with pytest.raises(fl.UsageError, match="records in both"):
        fl.open(tmp_path)


def test_half_an_emoji_is_read_as_python_reads_it(tmp_path):
    records = [{"text": "cut \ud83d", "ids": [1, 2]}]
    assert rows(fl.open(written(tmp_path / "a.jsonl", json.dumps(records[0]).encode()))) == records
