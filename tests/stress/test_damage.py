"""A short run of the fuzzer, and a test of each kind of fault that its long runs have found in a format."""

import json

import numpy as np
import pytest
from helpers import numbers
from stress_runs import totals_of

import feedline as fl
from feedline.core.random import digest


@pytest.mark.timeout(600)  # alone and with an empty cache, it compiles nearly every kernel
def test_mutated_files():
    totals = totals_of("fuzz.py", "--inputs=5000")
    assert totals["same"] + totals["changed"] + totals["refused"] == totals["tried"] >= 5000


def test_limits_and_names_outside_the_folder():
    totals = totals_of("limits.py")
    assert totals["changed"] + totals["refused"] == totals["tried"] >= 69


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda manifest: manifest["schema"]["id"].update(dtype="U3"), "not a type"),
        (lambda manifest: manifest["schema"]["id"].update(shape=[2**31]), "impossible shape"),
        (lambda manifest: manifest["schema"]["id"].update(shape=[1] * 70), "impossible shape"),
        (lambda manifest: manifest["shards"][0].update(digest=0.5), "not text"),
        (lambda manifest: manifest["shards"][0].update(rows=2**47, bytes=2**47), "blocks"),
        (lambda manifest: manifest.update(classes=7), "not a list"),
        (lambda manifest: manifest["schema"].update({"\ud800": manifest["schema"]["id"]}), "surrogates"),
        (lambda manifest: manifest["shards"][0].update(file="../data-00000-of-00000.arrow"), "its own folder"),
        (lambda manifest: manifest["shards"][0].update(rows=10**15), "impossible"),
        (lambda manifest: manifest.update(version=3), "upgrade Feedline"),
    ],
)
def test_a_manifest_that_no_conversion_could_write(tmp_path, change, complaint):
    fl.convert(numbers(4), tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["checksum"]
    change(manifest)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"checksum": digest(json.dumps(manifest).encode())}))
    with pytest.raises(fl.DataError, match=complaint):
        fl.open(tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [(b'"int64"', b'"i4,i4"', "list of columns is damaged"), (b"(2,), }", b"(2,), (", "header is damaged")],
)
def test_webdataset_with_a_damaged_description(tmp_path, right, wrong, complaint):
    fl.convert({"pair": np.ones((1, 2), np.int64)}, tmp_path, format="webdataset")
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(right, wrong))
    with pytest.raises(fl.DataError, match=complaint):
        list(fl.open(path, cache_dir=tmp_path / "cache"))


def test_an_idx_with_a_number_of_any_length(tmp_path):
    fl.convert({"image": [b"a"], "label": [1]}, tmp_path, format="mxnet")
    next(tmp_path.glob("*.idx")).write_text("0\t" + "9" * 5000)
    assert list(fl.open(tmp_path, cache_dir=tmp_path / ".cache")) == [{"image": b"a", "label": 1}]


def test_a_json_key_that_is_no_unicode(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"id": 1, "\ud800": 2}))
    with pytest.raises(fl.DataError, match="lone surrogate"):
        fl.open(path)


def test_a_listed_path_that_is_no_unicode(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"audio_filepath": f"{s}.wav"}) for s in "a\ud800"))
    with pytest.raises(fl.DataError, match=r"line 2.*is no file's name"):
        fl.open(path)
