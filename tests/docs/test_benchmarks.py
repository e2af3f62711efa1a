"""Runs each benchmark for a moment, without its peers. What is checked is the form of the output, never a time."""

import csv
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import encode, picture
from PIL import Image
from servers import find_weed

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")]

ROOT = next(folder for folder in Path(__file__).resolve().parents if (folder / "benchmarks").is_dir())
PAGE_FILES = ("performance.csv", "performance.md", "performance.svg")
NUMBER = r"[-+]?\d[\d,.]*"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """As a reader's folder may be: with spaces, several suffixes, and files that some peers cannot read."""
    (folder := tmp_path_factory.mktemp("my photographs") / "a class").mkdir()
    for number, suffix in enumerate(("jpg", "JPEG", "jpeg", "JPG")):
        (folder / f"photo {number}.{suffix}").write_bytes(encode(picture(48 + number, 64, number)))
    (folder / "misnamed.jpg").write_bytes(encode(picture(48, 64), "PNG"))
    (folder / "cmyk.jpg").write_bytes(encode(Image.new("CMYK", (64, 48))))
    (folder / "empty.jpg").touch()
    return folder.parent


@pytest.fixture
def docs(tmp_path):
    for name in PAGE_FILES:
        shutil.copy(ROOT / "docs" / name, tmp_path)
    return tmp_path


def script(name, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / f"{name}.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"FEEDLINE_BENCHMARK_QUICK": "1"})


@pytest.fixture
def run(images, tmp_path):
    def run(name, *arguments, fails=False):
        result = script(name, "--images", images, "--peers", tmp_path / "peers", "--threads", "2", *arguments)
        assert bool(result.returncode) == fails, result.stderr
        return result.stderr if fails else result.stdout

    return run


def assert_lines(output, *lines):
    """Each is a whole line of the output, with "#" for any number and a space for any gap."""
    for line in lines:
        pattern = " +".join(re.escape(word).replace(r"\#", NUMBER) for word in line.split())
        assert re.search(f"^ *{pattern} *$", output, re.MULTILINE), f"no line like {line!r} in:\n{output}"


def saved(docs):
    with (docs / "performance.csv").open(newline="") as file:
        return {row["row"]: row for row in csv.DictReader(file)}


def test_the_page_shows_the_data_file(docs):
    (docs / "performance.svg").unlink()
    (docs / "performance.md").write_text((docs / "performance.md").read_text().replace("| Fastest peer |", ""))
    assert script("page", "--docs", docs).returncode == 0
    for name in PAGE_FILES:
        assert (docs / name).read_text() == (ROOT / "docs" / name).read_text(), "run benchmarks/page.py"
    for row in saved(docs).values():
        ratio = float(row["samples_per_s"]) / float(row["peer_samples_per_s"])
        assert float(row["ratio"]) == pytest.approx(ratio, rel=0.02)
        assert row["hardware"]


def test_the_headline_replaces_only_the_rows_it_measures(run, docs):
    """The tests' own environment has torch, so it can stand in for that peer's."""
    pytest.importorskip("torch")
    (docs / "peers").mkdir()
    (docs / "peers/torch").symlink_to(sys.prefix)
    before = saved(docs)
    output = run("headline", "slow_map", "--docs", docs, "--hardware", "a toaster")
    assert_lines(output, "feedline, processes # #x # # #", "dataloader_map # 1.00x # # #")
    after = saved(docs)
    assert [name for name in after if after[name] != before[name]] == ["slow_map, processes"]
    row, page = after["slow_map, processes"], (docs / "performance.md").read_text()
    assert (row["hardware"], row["peer"]) == ("a toaster", "dataloader_map")
    assert f"| `slow_map` | memory | {float(row['samples_per_s']):,.0f} | DataLoader |" in page
    assert "a toaster" in page
    assert "slow_map (memory)" in ElementTree.parse(docs / "performance.svg").getroot().itertext()


def test_nothing_is_saved_without_the_peers(run, docs):
    before = saved(docs)
    assert "lacks dali" in run("headline", "train", "--docs", docs, fails=True)
    assert "no row 'trian'" in run("headline", "trian", "--docs", docs, fails=True)
    assert_lines(run("compare", "tokens", "--save", "--docs", docs), "feedline, converted # # # #")
    assert saved(docs) == before


def test_a_folder_without_jpegs_is_refused(run, tmp_path):
    assert "no JPEGs under" in run("compare", "train", "--images", tmp_path, fails=True)


@pytest.mark.parametrize(
    ("contest", "ways"),
    [
        ("train", ["index --crops", "parquet"]),
        ("coco", ["in place"]),
        ("12 megapixels", ["in place"]),
        ("12 megapixels, draft", ["in place"]),
        ("cold cache", ["converted"]),
        ("cifar", ["CIFAR's files"]),
        ("clicks", ["numpy"]),
        ("packed", ["converted", "whole documents", "packed anew"]),
        ("clips", ["in place"]),
        ("audio mp3", ["threads"]),
    ],
)
def test_compare(run, contest, ways):
    assert_lines(run("compare", contest, "--ways", *ways), *(f"feedline, {way} # # # #" for way in ways))


def test_against_release(run):
    output = run("against_release", ROOT)
    assert_lines(output, *(f"{name} # # #% #% to #% #%" for name in ("train", "in-place", "eval", "clicks", "tokens")))
    assert "neither a folder" in run("against_release", "no-such-revision", fails=True)


def test_mixing(run):
    kinds = ("arrays", "shards", "mapped")
    lines = [f"{parts} {kind} {ranks} # #" for kind in kinds for parts in (2, 10) for ranks in ("1", "1,024")]
    assert_lines(run("mixing"), *lines)


def test_sampling(run):
    assert_lines(run("sampling"), "shuffle # # #", "balance # # #", "sample # # #")


def test_packing(run):
    assert_lines(
        run("packing"), *(f"split={s}, {r} rank # s # MB #%" for s in (True, False) for r in ("first", "second"))
    )


def test_indexing(run):
    names = [f"train, {format}" for format in ("tfrecord", "mxnet", "lmdb", "mindrecord", "webdataset")]
    assert_lines(
        run("indexing"),
        *(f"{name} indexed at # GB/s, to # bytes a record" for name in [*names, "clicks, tfrecord"]),
        "# indexed TFRecord files reopen in # s",
        "COCO, # MB: first open # s, pycocotools # s, reopen # s",
    )


def test_ops(run, docs):
    output = run("ops", "Decode", "Posterize", "Solarize", "hue", "ToTensor", "--save", "--docs", docs)
    assert_lines(output, "RandomPosterize # # # #x #", "ColorJitter, hue # # # #x #", "ToTensor # # #x #")
    assert saved(docs)["op Decode"]["images"].startswith("4 JPEGs")


def test_a_quick_run_leaves_the_real_figures_alone(run):
    assert "mean nothing" in run("ops", "Posterize", "--save", fails=True)


def test_compat(run):
    output = run("compat", "imagenet_train", "translation_test", "xmap")
    assert_lines(output, "imagenet_train # #% # #%", "translation_test # #% # #%", "trivial, buffer 16 #")


def test_budgets(run):
    assert_lines(
        run("budgets"),
        "planning 1e+10 records, to the first batch: # ms and # MB",
        "# file names: open in # s; # MB after 1 epoch, # after 20",
        "conversion: # images/s, to #x the JPEGs' size",
        "first batch, in a new process: # s",
        "memory: peak # MB; mean in each epoch [# #]",
    )


def test_planning():
    result = script("planning")
    assert_lines(result.stdout + result.stderr, "on disk # s # s # MB", "over HTTP # s # s # MB")


def test_scaling(run):
    assert_lines(run("scaling", "--batch", "8"), "Batches of 8, images a second by workers: 1: # (1.0x), 2: # (#x)")


def test_delivery(run):
    waits = "wait for a first batch: # ms in the first epoch, # ms in later ones"
    assert_lines(run("delivery"), waits, "train # #x #x", "clicks # #x #x", "tokens # #x #x", "jax #% #%")


@pytest.mark.skipif(not find_weed(), reason="needs SeaweedFS, which `make seaweedfs` installs")
def test_remote(run):
    lines = ["local # 100% #", "first epoch # #% #", "cached # #% #"]
    assert_lines(run("remote"), *lines, "4 ranks fetch #x the dataset in an epoch, in # requests")


def test_gpu(run):
    pytest.importorskip("torchvision")
    assert_lines(run("gpu", "--tiny"), "Feedline, converted # # # #%", "DataLoader # # # #%")


def test_hand_written_parts_are_timed_against_the_plain_way(run):
    assert_lines(run("hand_written"), "clicks # # #", "progressive # # #")


def test_command_line(run):
    assert_lines(run("command_line", "jpegs"), "jpegs # records # records", "convert # s # s", "index --crops # s # s")
