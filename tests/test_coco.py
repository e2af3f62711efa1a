import json

import numpy as np
import pytest
from helpers import encode, picture
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as reference
from writers import write_coco

import feedline as fl
from feedline import vision as V
from feedline.formats.coco import masks

CATEGORIES = [{"id": 24, "name": "zebra"}, {"id": 11, "name": "cat"}, {"id": 20, "name": "unused"}]


def image(id, name="a.jpg", height=20, width=40):
    return {"id": id, "file_name": name, "height": height, "width": width}


def annotation(image_id, category_id, bbox=(1, 2, 3, 4), **more):
    return {"image_id": image_id, "category_id": category_id, "bbox": bbox, **more}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode(picture(20, 40)))
    return tmp_path


@pytest.mark.parametrize("spell", [int, str])
def test_objects_stay_aligned(folder, spell):
    annotations = [
        annotation(spell(5), spell(11), segmentation=[[0, 0, 10, 0, 10, 5, 0, 5], [1, 1, 2, 2]]),
        annotation(5, 24, bbox=[368, 413, 0, 4], segmentation=[[0, 0, 9, 9, 0, 9]]),
        annotation(spell(5), spell(24), iscrowd=1, segmentation={"size": [20, 40], "counts": [20, 3, 777]}),
        annotation(5, 24, segmentation=[]),
    ]
    write_coco(
        folder, [image(spell(9)), image(spell(5))], annotations, [c | {"id": spell(c["id"])} for c in CATEGORIES]
    )
    empty, busy = dataset = fl.open(folder)
    assert (dataset.classes, dataset.metadata) == (
        ["zebra", "cat", "unused"],
        {"category_ids": list(map(spell, (24, 11, 20)))},
    )
    assert (empty["image_id"], empty["boxes"].shape, empty["masks"].shape) == (spell(9), (0, 4), (0, 20, 40))
    assert (busy["labels"].tolist(), busy["iscrowd"].tolist()) == ([1, 0, 0], [False, True, False])
    assert busy["boxes"].tolist() == [[1, 2, 4, 6]] * 3
    assert busy["masks"].sum(axis=(1, 2)).tolist() == [50, 3, 0]
    assert busy["masks"][1, :3, 1].all()


@given(arrays(np.uint8, st.tuples(st.integers(1, 60), st.integers(1, 60)), elements=st.integers(0, 1)))
def test_compressed_runs_agree_with_pycocotools(mask):
    runs = {"size": mask.shape, "counts": reference.encode(np.asfortranarray(mask))["counts"].decode()}
    masks.draw(json.dumps(runs).encode(), found := np.empty_like(mask))
    assert np.array_equal(found, mask)


def test_the_official_layout(tmp_path):
    for split in ("train2017", "val2017"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "a.jpg").write_text(split)
        for kind in ("instances", "captions"):
            path = write_coco(tmp_path, [image(1)], [], CATEGORIES, f"annotations/{kind}_{split}.json")
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert fl.open(tmp_path, split="valid")[0]["image"] == fl.open(path)[0]["image"] == b"val2017"
    assert fl.open(path, root=tmp_path / "train2017")[0]["image"] == b"train2017"
    with pytest.raises(fl.UsageError, match="split='train'"):
        fl.open(tmp_path)


def test_the_annotations_size_decides_the_orientation(folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    (folder / "a.jpg").write_bytes(encode(picture(20, 40), exif=exif))
    write_coco(folder, [image(1), image(2, height=40, width=20)], [], CATEGORIES)
    for dataset in (fl.open(folder), fl.convert(folder, folder / ".shards")):
        assert [sample["image"].shape for sample in dataset.map(V.Decode())] == [(20, 40, 3), (40, 20, 3)]


@pytest.mark.parametrize(
    ("images", "annotations", "complaint"),
    [
        ([image(1), image(1)], [], "one image id"),
        ([image(1)], [annotation(2, 11)], "image id 2"),
        ([image(1)], [annotation(1, 12)], "category id 12"),
        ([image(1)], [annotation(1, 11, bbox=[1, 2])], r"annotations\[0\]\.bbox"),
        ([image(1)], [annotation(1, 11, segmentation={"size": [20, 40], "counts": [10**12]})], "do not add up"),
        ([image(1)], [annotation(1, 11, segmentation=[[0, 0, 1e9, 0, 0, 1e9]])], "far outside"),
        ([image(1), image(2, "../a.jpg")], [], "outside"),
        ([image(1), image(2, "/etc/passwd")], [], "outside"),
        ([image(1, "gone.jpg")], [], "root="),
    ],
)
def test_bad_annotations_say_what_is_wrong(folder, images, annotations, complaint):
    with pytest.raises(fl.DataError, match=rf"annotations\.json.*{complaint}"):
        list(fl.open(write_coco(folder, images, annotations, CATEGORIES)))
