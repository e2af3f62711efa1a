"""Subjects for text files, token files and tables. Whatever is delivered must be what a plain reader finds."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct
import zipfile
from dataclasses import replace
from functools import partial
from itertools import pairwise

import cramjam
import numpy as np
import pyarrow as pa
from mutations import mutate_json, mutate_text
from pyarrow import feather, parquet
from subjects import COLUMNS, MAX_ROWS, file_subject, only_whole_records, rows_in, subject

import feedline as fl

RECORDS = [
    {"id": 5, "score": 0.5, "text": 'é "]\\', "tokens": [1, 70000], "meta": {"lang": "en", "tags": ["a"]}},
    {"id": -300, "score": 2, "text": "", "tokens": [], "meta": {"lang": "fr", "tags": []}},
    {"id": 2**40, "score": -1e3, "text": "b", "tokens": [3], "meta": {"lang": "", "tags": ["b", "c"]}},
]
JSON_LINES = b"".join(json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in RECORDS)
CSV = 'id,score,text,ok\r\n5,0.5,"é,""\n",true\r\n-300,2,b,false\r\n1099511627776,-1e3,,true\r\n'.encode()


def exact(value):
    """As Python values that are equal only if they are the same, with NaN equal to itself."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items() if item is not None}  # a missing key is a null
    if isinstance(value, list | tuple):
        return list(map(exact, value))
    return repr(value) if isinstance(value, bool) or value != value else value


def records_in(dataset):
    batch = next(iter(dataset.batch(MAX_ROWS).loader(workers=0)), {})
    return [exact(dict(zip(batch, row, strict=True))) for row in zip(*batch.values(), strict=True)]


def as_json_reads(path, dataset):
    found = records_in(dataset)
    text = path.read_bytes().replace(b"\n\xef\xbb\xbf", b"\n").removeprefix(b"\xef\xbb\xbf")
    texts = [text] if path.suffix == ".json" else filter(bytes.strip, text.split(b"\n"))
    parsed = [json.loads(text) for text in texts]
    assert found == exact(parsed[0] if isinstance(parsed[0], list) else parsed), "the records are not json's"
    return found


def as_lines(array):
    records = json.loads(array)
    return b"\n".join(json.dumps(record).encode() for record in (records if isinstance(records, list) else [records]))


@subject("jsonl", 3, format="jsonl", text=JSON_LINES, mutate=mutate_text)
@subject("jsonl, valid", 3, format="jsonl", text=json.dumps(RECORDS).encode(), mutate=mutate_json, seal=as_lines)
@subject("json", 3, format="json", text=json.dumps(RECORDS, indent=0).encode(), mutate=mutate_text)
def json_file(folder, format, text, **options):
    path = folder / f"data.{format}"
    return file_subject(path, format, text, rows=partial(as_json_reads, path), **options)


@subject("jsonl, to shards", 1, text=json.dumps(RECORDS).encode(), mutate=mutate_json, seal=as_lines)
@subject("jsonl text, to shards", 1, text=JSON_LINES, mutate=mutate_text)
def json_to_shards(folder, text, **options):
    """Our kernel parses all the keys here."""

    def rows(dataset):
        return as_json_reads(path, fl.convert(dataset, folder / "out", overwrite=True, workers=0, progress=False))

    path = folder / "data.jsonl"
    return file_subject(path, "jsonl", text, rows=rows, **options)


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("a.jsonl"), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


@subject(
    "jsonl, gzip", 0.5, name="data.jsonl.gz", content=gzip.compress(JSON_LINES, mtime=0), allows=only_whole_records
)
@subject("jsonl, zstd", 0.5, name="a.jsonl.zst", content=bytes(cramjam.zstd.compress(JSON_LINES)))
@subject("jsonl, bzip2", 0.3, name="a.jsonl.bz2", content=bz2.compress(JSON_LINES))
@subject("jsonl, xz", 0.3, name="a.jsonl.xz", content=lzma.compress(JSON_LINES))
@subject("jsonl, zip", 0.5, name="a.jsonl.zip", content=zipped(JSON_LINES))
def compressed_text(folder, name, content, allows=None):
    return file_subject(folder / name, "jsonl", content, allows=allows)


def is_cell(value, cell):
    if value is None or isinstance(value, str):
        return (value or "").lower() in (cell.lower(), cell.strip().lower()) or cell.strip() in ("null", "NA")
    return value == type(value)(cell)


@subject("csv", 6)
def csv_file(folder):
    def rows(dataset):
        found, names = records_in(dataset), list(dataset.schema)
        lines = io.StringIO(text := path.read_bytes().decode(errors="replace"), newline="")
        header, *table = (row for row in csv.reader(lines) if "".join(row).strip())
        # The csv module knows nothing of byte-order marks, and is not told of another delimiter.
        if len(header) == len(names) > 1 and "\ufeff" not in text:
            assert len(found) == len(table), f"the rows of {text!r} are not csv's"
            for record, row in zip(found, table, strict=True):
                assert all(map(is_cell, map(record.get, names), row)), "the cells are not csv's"
        return found

    path = folder / "data.csv"
    return file_subject(path, "csv", CSV, mutate=mutate_text, rows=rows)


@subject("csv, with options", 2)
def csv_with_options(folder):
    options = {"names": [*"abc"], "types": {"a": "int8", "b": "float32"}, "nulls": {"a": 0}, "quoting": False}
    return file_subject(folder / "data.tsv", "csv", b'1\t0.5\t"x\n\t2\ty\n-3\t1e3\t\n', mutate=mutate_text, **options)


@subject("megatron", 4)
def megatron(folder):
    def rows(dataset):
        found, index = records_in(dataset), path.read_bytes()
        code, count, entries = struct.unpack_from("<BQQ", index, 17)
        sizes, starts, firsts = struct.unpack_from(f"{4 * count}s{8 * count}s{8 * entries}s", index, 34)
        if code == 8 and entries > 1:
            spans = zip(np.frombuffer(starts, "<i8") // 2, np.frombuffer(sizes, "<i4"), strict=True)
            sequences = [tokens[start : start + size].tolist() for start, size in spans]
            documents = [sequences[first:stop] for first, stop in pairwise(np.frombuffer(firsts, "<i8"))]
            assert found == [{"tokens": [t for part in parts for t in part]} for parts in documents], "other tokens"
        return found

    path, tokens = folder / "data.idx", np.arange(1, 10, dtype="<u2")
    tokens.tofile(folder / "data.bin")
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ5i5q4q", 1, 8, 5, 4, 3, 1, 2, 0, 3, 0, 6, 8, 12, 12, 0, 1, 4, 5)
    return file_subject(
        path, "megatron", index, rows=lambda dataset: (rows_in(dataset.pack("tokens", 4)), rows(dataset))
    )


@subject("flat tokens", 0.5)
def flat_tokens(folder):
    content = struct.pack("<3i1012x9H", 20240520, 1, 9, *range(1, 10))
    return file_subject(folder / "data.bin", "tokens", content, dtype="uint16", sequence_length=4)


PLAIN_TABLE = pa.table({name: COLUMNS[name] for name in ("id", "image", "tokens", "text")})
NESTED_TABLE = pa.table(
    {
        "number": [1, None, 3],
        "meta": [{"lang": "en", "tags": ["a"]}, None, {"lang": "", "tags": []}],
        "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
        "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "moment": pa.array([0, 1, 10**9], pa.timestamp("ms")),
        "flag": [True, False, True],
    }
)


def write_stream(table, path, rows=2):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, rows)


write_parquet = partial(parquet.write_table, row_group_size=2, store_schema=False, compression="none")
write_arrow = partial(feather.write_feather, compression="uncompressed", chunksize=2)
write_zstd = partial(write_arrow, compression="zstd")


@subject("parquet", 2, format="parquet", table=PLAIN_TABLE, write=parquet.write_table)
@subject("parquet, nested", 3, format="parquet", table=NESTED_TABLE, write=write_parquet)
@subject("arrow", 2, format="arrow", table=PLAIN_TABLE, write=write_arrow)
@subject("arrow, nested", 2, format="arrow", table=NESTED_TABLE, write=write_arrow)
@subject("arrow, zstd", 1, format="arrow", table=PLAIN_TABLE, write=write_zstd, reserves=True)
@subject("arrow, stream", 2, format="arrow", table=PLAIN_TABLE, write=write_stream)
@subject("arrow, nested stream", 2, format="arrow", table=NESTED_TABLE, write=write_stream)
def table_file(folder, format, table, write, reserves=False):
    def rows(dataset):
        next(iter(dataset.shuffle().batch(2).loader(workers=0, seed=0)), None)
        return rows_in(dataset)

    write(table, folder / "data")
    return replace(file_subject(folder / "data", format, rows=rows), reserves=reserves)
