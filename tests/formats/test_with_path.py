"""`with_path`: each record's file, wherever the record has been moved."""

import json
import tarfile
from pathlib import Path

import pytest
from samples import make

import feedline as fl


@pytest.fixture
def folders(tmp_path):
    make(tmp_path, *(f"{part}/{name}/{n}.jpg" for part in "ab" for name in ("cat", "dog") for n in range(4)))
    return fl.open(tmp_path / "a"), fl.open(tmp_path / "b")


CHAINS = {
    "plain": lambda a, b: a.with_path(),
    "subsets": lambda a, b: a.skip(1).split([0.7, 0.3])[0].shuffle().with_path().repeat(2),
    "selected": lambda a, b: a.select("image").map(lambda sample: sample).with_path(),
    "concat": lambda a, b: fl.concat([a.shuffle(), b.skip(3)]).shuffle().with_path(),
    "mix": lambda a, b: fl.mix([a.shuffle(), b], [1, 2]).with_path(),
    "filtered mix": lambda a, b: fl.mix([a, b], [1, 2]).with_path().filter(lambda path: "cat" in path, on="path"),
    "zip": lambda a, b: fl.zip([fl.from_arrays({"n": range(8)}), a.shuffle()]).with_path(),
    "cached": lambda a, b: fl.concat([a.skip(n).cache().with_path() for n in range(8)]),
}


@pytest.mark.parametrize("name", CHAINS)
def test_the_path_is_that_of_the_records_file(folders, name):
    loader = CHAINS[name](*folders).batch(3).loader(seed=1)
    for _ in range(2):
        pairs = [pair for batch in loader for pair in zip(batch["path"], batch["image"], strict=True)]
        assert pairs
        assert all(Path(path).is_absolute() and Path(path).read_bytes() == image for path, image in pairs)


def test_paths_alone_read_no_file_and_filler_has_none(folders, tmp_path):
    (tmp_path / "a/cat/0.jpg").unlink()
    assert folders[0].with_path("file").select("file")[0] == {"file": str(tmp_path / "a/cat/0.jpg")}
    (batch,) = folders[1].take(1).with_path().batch(2, last="fill", fill={"image": b"", "label": 0})
    assert batch["path"] == [str(tmp_path / "b/cat/0.jpg"), ""]


@pytest.mark.slow
def test_paths_reach_worker_processes(folders):
    dataset = folders[0].with_path().map(lambda sample: {"name": Path(sample["path"]).name}).batch(8)
    (batch,) = dataset.loader(workers=1, processes=True)
    assert batch["name"] == [f"{n}.jpg" for n in range(4)] * 2


def test_a_lists_own_column_of_paths_is_completed_and_another_is_kept(tmp_path):
    make(tmp_path, "0.jpg")
    (tmp_path / "a.csv").write_text("path,note\n0.jpg,x\n")
    (tmp_path / "b.csv").write_text("image_name,path\n0.jpg,x\n")
    assert fl.open(tmp_path / "a.csv").with_path()[0]["path"] == str(tmp_path / "0.jpg")
    with pytest.raises(fl.UsageError, match="another name"):
        fl.open(tmp_path / "b.csv").with_path()


def test_coco_and_tars(tmp_path):
    make(tmp_path, "images/0.jpg", "k/0.cls.txt", "k/0.mask.png", "k/0.JPG")
    content = {"images": [{"id": 1, "file_name": "0.jpg", "height": 1, "width": 1}], "categories": []}
    (tmp_path / "a.json").write_text(json.dumps(content | {"annotations": []}))
    assert fl.open(tmp_path / "a.json").with_path()[0]["path"] == str(tmp_path / "images/0.jpg")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ("k/0.cls.txt", "k/0.mask.png", "k/0.JPG"):
            tar.add(tmp_path / name, name)
    assert fl.open(tmp_path / "a.tar").with_path()[0]["path"] == "k/0.JPG"


@pytest.mark.slow
def test_remote_folders(tmp_path, s3):
    url = s3.upload(make(tmp_path, "cat/0.jpg"))
    assert fl.open(url, storage_options=s3.options).with_path()[0]["path"] == f"{url}/cat/0.jpg"


def test_shards_have_paths_only_if_they_were_converted_with_them(folders, tmp_path):
    kept = fl.convert(folders[0].with_path(), tmp_path / "kept")
    assert kept.with_path()[0]["path"] == str(tmp_path / "a/cat/0.jpg")
    for dataset in fl.convert(folders[0], tmp_path / "lost"), fl.from_generator(lambda: [{"x": 1}]):
        with pytest.raises(fl.UsageError, match=r"call with_path\(\) before you convert"):
            dataset.with_path()
