import json
import math

import numpy as np
import pytest
from helpers import encode, picture
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as reference
from typer.testing import CliRunner
from writers import write_coco

import feedline as fl
from feedline import vision as V
from feedline.cli import app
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
    if mask.any():
        points = masks.outline(json.dumps(runs).encode())
        assert [*points.min(axis=0), *np.ptp(points, axis=0)] == reference.toBbox(runs).tolist()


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
        ([image(1), {"id": 2}], [], "id 2 has no file_name"),
        ([image(1), image(2)], [annotation(2, 11, bbox=[9, 9, -3, 4])], "record 1.*negative width"),
        ([image(1)], [{"image_id": 1, "category_id": 11}], "no annotation has a bbox"),
        ([image(1)], [{"image_id": 1, "file_name": "a.png", "segments_info": [{"id": 3}]}], "panoptic"),
    ],
)
def test_bad_annotations_say_what_is_wrong(folder, images, annotations, complaint):
    with pytest.raises(fl.DataError, match=rf"annotations\.json.*{complaint}"):
        list(fl.open(write_coco(folder, images, annotations, CATEGORIES)))


def test_the_annotated_size_vouches_for_the_boxes_of_a_turned_image(folder):
    (folder / "a.jpg").write_bytes(tagged(6))
    write_coco(folder, [image(1, height=40, width=20)], [annotation(1, 11, bbox=[1, 2, 3, 4])], CATEGORIES)
    for dataset in (fl.open(folder), fl.convert(folder, folder / ".shards")):
        assert dataset.map(V.Decode(), on=["image", "boxes"])[0]["boxes"].tolist() == [[1, 2, 4, 6]]


def tagged(orientation, format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(picture(20, 40), format, exif=exif)


@pytest.mark.parametrize(
    ("content", "size"),
    [
        (encode(picture(20, 40)), (40, 80)),
        (encode(picture(20, 40), progressive=True), (40, 20)),
        (encode(picture(20, 40), "PNG"), (20, 41)),
        (encode(picture(20, 40), "WEBP"), (21, None)),
        (tagged(6), (80, 40)),
        (tagged(6, "PNG"), (20, 40)),
    ],
    ids=range(6),
)
def test_a_size_that_is_not_the_files_names_its_record(folder, content, size):
    (folder / "b.jpg").write_bytes(content)
    write_coco(folder, [image(1), image(2, "b.jpg", *size)], [annotation(2, 11)], CATEGORIES)
    with pytest.raises(fl.DataError, match=r"b\.jpg \(record 1\): the image is \d+x\d+, but it was annotated at"):
        list(fl.open(folder).select("image", "boxes"))
    assert fl.open(folder).select("image")[1]["image"] == content
    result = CliRunner().invoke(app, ["verify", str(folder)])
    assert (result.exit_code, "b.jpg" in result.output, "1 of 2" in result.output) == (1, True, True)


@pytest.mark.parametrize("unknown", [{}, {"height": None, "width": None}, {"height": 0, "width": 0}])
def test_missing_sizes_come_from_the_files(folder, unknown):
    (folder / "b.png").write_bytes(encode(picture(7, 12), "PNG"))
    images = [{"id": 1, "file_name": "a.jpg", **unknown}, {"id": 2, "file_name": "b.png", **unknown}, image(3)]
    write_coco(folder, images, [annotation(2, 11, segmentation=[[0, 0, 10, 0, 10, 5, 0, 5]])], CATEGORIES)
    assert [s["orig_size"].tolist() for s in fl.open(folder).select("orig_size")] == [[20, 40], [7, 12], [20, 40]]
    for dataset in (fl.open(folder), fl.open(folder).select("masks")):
        assert (dataset[1]["masks"].shape, dataset[1]["masks"].sum()) == ((1, 7, 12), 50)
    (folder / "b.png").write_bytes(tagged(6))
    with pytest.raises(fl.DataError, match=r"record 1.*only its height and width can tell"):
        fl.open(folder)[1]


def test_numbers_that_are_not_finite_spoil_nothing_else(folder):
    name = 'NaN, \\" -Infinity'
    annotations = [
        annotation(1, 11, area=area, segmentation=[[0, 0, side, 0, side, 5, 0, 5]], score=-1)
        for side, area in enumerate([math.nan, math.nan, math.inf, -math.inf, 3, math.nan], 1)
    ]
    write_coco(folder, [image(1)], annotations, [{"id": 11, "name": name}])
    assert fl.open(folder).classes == [name]
    assert fl.open(folder)[0]["masks"].sum(axis=(1, 2)).tolist() == [5, 10, 15, 20, 25, 30]


@pytest.mark.parametrize("bbox", [[], None, [math.nan] * 4, [0] * 4])
def test_an_object_without_a_box_has_the_one_around_it(folder, bbox):
    annotations = [
        annotation(1, 24, bbox),
        annotation(1, 11, bbox, segmentation=[[2, 3, 10, 3, 7, 9]]),
        annotation(1, 20, bbox, keypoints=[5, 6, 2, 0, 0, 0, 8, 9, 1, math.nan, math.nan, 0]),
        annotation(1, 24),
    ]
    (sample,) = fl.open(write_coco(folder, [image(1)], annotations, CATEGORIES))
    assert sample["boxes"].tolist() == [[2, 3, 10, 9], [5, 6, 8, 9], [1, 2, 4, 6]]
    assert sample["labels"].tolist() == [1, 2, 0]


@pytest.mark.parametrize("indent", [None, 4])
@pytest.mark.parametrize("none", [[], [[]], {}, "", None], ids=repr)
def test_exporters_spellings_of_a_segmentation(folder, none, indent):
    def opened(*segmentations):
        annotations = [annotation(1, 11, segmentation=each) for each in segmentations]
        path = folder / f"{len(annotations)}.json"
        content = {"images": [image(1)], "annotations": annotations, "categories": CATEGORIES}
        path.write_text(json.dumps(content, indent=indent))
        return fl.open(path)[0]

    assert "masks" not in opened(none)
    assert opened(none)["boxes"].tolist() == [[1, 2, 4, 6]]
    polygon = [-1.5, 3, 30, 3, 7, 19]
    drawn = reference.decode(reference.frPyObjects([polygon], 20, 40))[..., 0]
    assert np.array_equal(opened(none, polygon, [polygon])["masks"], [0 * drawn, drawn, drawn])


def test_lvis_names_its_images_by_their_urls(tmp_path):
    images = []
    for number, split in enumerate(["val2017", "train2017"]):
        (tmp_path / split).mkdir()
        (tmp_path / split / "a.jpg").write_text(split)
        images.append({"id": number, "height": 20, "width": 40, "coco_url": f"http://coco.invalid/{split}/a.jpg"})
    path = write_coco(tmp_path, images, [annotation(1, 11)], CATEGORIES, "lvis_v1_val.json")
    for dataset in (fl.open(path), fl.open(path, root=tmp_path), fl.open(tmp_path, split="valid")):
        assert [(s["image"], s["labels"].tolist()) for s in dataset] == [(b"val2017", []), (b"train2017", [1])]


def test_captions(folder):
    captions = [{"image_id": id, "caption": text} for id, text in [(3, "Un zèbre"), (1, "A cat"), (3, "")]]
    (folder / "captions.json").write_text(json.dumps({"images": list(map(image, (1, 2, 3))), "annotations": captions}))
    for dataset in (fl.open(folder), fl.convert(folder, folder / ".shards")):
        assert (list(dataset.schema), dataset.classes) == (["image", "image_id", "orig_size", "captions"], None)
        (batch,) = dataset.map([V.Decode(), V.Resize((4, 4))]).batch(3)
        assert list(batch["captions"]) == [["A cat"], [], ["Un zèbre", ""]]


@pytest.mark.parametrize("pattern", ["annotations/instances_{}2017.json", "{}/_annotations.coco.json"])
def test_splits_number_their_classes_as_the_training_split_does(folder, pattern):
    write_coco(folder, [image(1)], [], CATEGORIES, pattern.format("train"))
    others = [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}]
    path = write_coco(folder, [image(1)], [annotation(1, 2), annotation(1, 1)], others, pattern.format("val"))
    valid = fl.open(path, root=folder)
    assert (valid.classes, valid.metadata["category_ids"]) == (["zebra", "cat", "unused", "dog"], [24, 2, 20, 1])
    assert valid[0]["labels"].tolist() == [1, 3]


def test_area_is_read_on_request(folder):
    objects = [annotation(2, 11, area=7.5), annotation(1, 11, bbox=[1, 1, 0, 4]), annotation(1, 24, area=9)]
    write_coco(folder, [image(1), image(2)], objects, CATEGORIES)
    plain, with_area = fl.open(folder), fl.open(folder, area=True)
    assert "area" not in plain.schema
    assert [record["area"].tolist() for record in with_area] == [[9], [7.5]]
    doubled = with_area.map([V.Decode(), V.Resize((40, 80))], on=["image", "boxes"])
    assert [record["area"].tolist() for record in doubled] == [[36], [30]]
    next(iter(loader := plain.loader()))
    (resumed := with_area.loader()).load_state_dict(loader.state_dict())
    assert [record["image_id"] for record in resumed] == [2]


def test_a_missing_area_is_refused(folder):
    write_coco(folder, [image(1)], [annotation(1, 11, area=3), annotation(1, 11)], CATEGORIES)
    with pytest.raises(fl.DataError, match=r"annotations\[1\] has no number as its area"):
        fl.open(folder, area=True)
