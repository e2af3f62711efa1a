import json

import numpy as np
import pytest
from helpers import encode, gap, noise
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from feedline import vision as V

ALL = ["image", "boxes", "masks", "keypoints"]


def scene(seed):
    """Up to three squares, each painted in the channel that its label names, with a keypoint in its middle."""
    rng = np.random.default_rng(seed)
    (height, width), count = rng.integers(60, 100, 2), seed % 4
    labels, corners = rng.permutation(3)[:count], rng.integers(0, 35, (count, 2))
    boxes = np.hstack([corners, corners + rng.integers(14, 25, (count, 2))])
    image, masks = np.zeros((height, width, 3), np.uint8), np.zeros((count, height, width), np.uint8)
    for label, mask, (left, top, right, bottom) in zip(labels, masks, boxes, strict=True):
        image[top:bottom, left:right, label], mask[top:bottom, left:right] = 255, 1
    keypoints = np.column_stack([(boxes[:, :2] + boxes[:, 2:]) / 2, np.full(count, 2)])[:, None]
    per_object = {"boxes": boxes.astype(np.float32), "masks": masks, "keypoints": keypoints, "labels": labels}
    return {"image": encode(image, "PNG"), "iscrowd": labels == 1, "orig_size": (height, width), **per_object}


SCENES = fl.from_items([scene(seed) for seed in range(1, 13)])
UPRIGHT = [
    V.RandomResizedCrop(64, scale=(0.3, 1)),
    V.RandomIoUCrop(),
    V.RandomCrop(48, pad_if_needed=True),
    V.CenterCrop(40),
    V.Resize((70, 50), "bicubic"),
    V.Letterbox(64),
    V.Pad((1, 2, 3, 4)),
    V.RandomHorizontalFlip(),
    V.RandomVerticalFlip(),
    V.RandomAffine(0, translate=(0.3, 0.3), scale=(0.8, 1.2)),
    V.RandomApply([V.RandomRotation((90, 90), expand=True), V.RandomHorizontalFlip()]),
]


def box_around(mask):
    ys, xs = np.nonzero(mask)
    return xs.min(), ys.min(), xs.max() + 1, ys.max() + 1


@settings(max_examples=100)
@given(st.lists(st.sampled_from(UPRIGHT), min_size=1, max_size=3), st.integers(0, 9))
def test_one_draw_moves_the_image_and_all_its_objects(ops, seed):
    for sample in SCENES.map([V.Decode(), *ops], on=ALL).loader(workers=0, seed=seed):
        assert np.array_equal(sample["iscrowd"], sample["labels"] == 1)
        assert sample["masks"].shape == (len(sample["boxes"]), *sample["image"].shape[:2])
        for box, mask, ((x, y, visible),), label in zip(*(sample[name] for name in [*ALL[1:], "labels"]), strict=True):
            assert (box[2:] > box[:2]).all()
            assert (box[0] <= x <= box[2] and box[1] <= y <= box[3]) if visible else x == y == 0
            if (box[2:] - box[:2]).min() > 6:
                reach = 1 + max(sample["image"].shape) / 24  # a few source pixels, where they are enlarged
                assert gap(box_around(mask), box) <= reach
                assert gap(box_around(sample["image"][..., label] > 127), box) <= reach


def test_objects_move_alike_fused_or_not_and_on_any_workers():
    ops = [V.RandomIoUCrop(), V.RandomHorizontalFlip(), V.Resize((40, 50)), V.RandomAffine(20), V.RandomCrop(30)]
    fused = SCENES.map(V.Decode()).map(ops, on=ALL).map(V.ToTensor()).batch(12).loader(workers=3, seed=0)
    apart = SCENES.map(V.Decode())
    for op in ops:
        apart = apart.map(op, on=ALL).rename(image="x").rename(x="image")
    (one,), (other,) = fused, apart.map(V.ToTensor()).batch(12).loader(workers=0, seed=0)
    assert len(fused.stats(show=False).stages) == 3
    for name in [*ALL[1:], "labels"]:
        assert np.array_equal(one[name].offsets, other[name].offsets)
        assert gap(one[name].values, other[name].values) < 1e-3


SAMPLE = {
    "image": noise(20, 30),
    "boxes": np.array([[0, 0, 4, 4], [8, 4, 14, 9], [25, 12, 30, 20]], np.float32),
    "labels": np.array([7, 8, 9]),
}


def test_objects_that_leave_go_from_every_column_under_any_names():
    rows = [{"img": SAMPLE["image"], "bbox": SAMPLE["boxes"], "cls": SAMPLE["labels"], "tag": list("abc"), "id": 5}]
    roles = {"image": "img", "boxes": "bbox", "labels": "cls", "tag": "tag"}
    (sample,) = fl.from_items(rows).map(V.CenterCrop(10), on=roles)
    assert [sample["bbox"].tolist(), sample["cls"].tolist(), sample["tag"]] == [[[0, 0, 4, 4]], [8], ["b"]]
    only_labels = fl.from_items([SAMPLE]).map(V.CenterCrop(10), on=["image", "boxes"]).select("labels")
    assert only_labels[0]["labels"].tolist() == V.CenterCrop(10)(SAMPLE)["labels"].tolist() == [8]


def test_a_turned_box_is_the_box_around_its_corners():
    turned = V.RandomRotation((45, 45))({"image": noise(40, 40), "boxes": [[15, 15, 25, 25]]})
    assert gap(turned["boxes"], [20 + np.array([-1, -1, 1, 1]) * 50**0.5]) < 1e-4


def test_without_boxes_an_object_goes_when_its_mask_does():
    masks = np.zeros((3, 20, 30), bool)
    masks[0, 0, 0] = masks[1, 10, 15] = True
    cropped = V.CenterCrop(10)({"image": SAMPLE["image"], "masks": masks, "labels": SAMPLE["labels"]})
    assert (cropped["labels"].tolist(), cropped["masks"].sum(axis=(1, 2)).tolist()) == ([8, 9], [1, 0])


def test_a_flip_swaps_left_and_right():
    person = np.column_stack([np.arange(17), np.ones(17), np.full(17, 2)])
    person[2] = 0
    flipped = V.RandomHorizontalFlip(1)({"image": SAMPLE["image"], "keypoints": person[None]})["keypoints"][0]
    assert flipped[:5].tolist() == [[30, 1, 2], [0, 0, 0], [29, 1, 2], [26, 1, 2], [27, 1, 2]]
    eyes = {"image": SAMPLE["image"], "keypoints": [[3, 4], [5, 6]]}
    assert V.RandomVerticalFlip(1, [(0, 1)])(eyes)["keypoints"].tolist() == [[5, 14], [3, 16]]
    assert V.RandomHorizontalFlip(1, [])(eyes)["keypoints"].tolist() == [[27, 4], [25, 6]]
    with pytest.raises(fl.UsageError, match="keypoint_pairs"):
        V.RandomHorizontalFlip()(eyes)


def test_a_palette_mask_keeps_its_indices_and_its_own_fill():
    indices = noise(20, 30, 1)[..., 0] % 5 * 4
    palette = Image.fromarray(indices).convert("P")
    palette.putpalette(noise(16, 16).tobytes())
    rows = fl.from_arrays({"image": [encode(SAMPLE["image"], "PNG")] * 2, "mask": [encode(palette, "PNG")] * 2})
    ops = [V.Decode(), V.Resize((33, 41)), V.RandomInvert(1), V.Pad(1, {"image": 3, "mask": 255}), V.ToTensor()]
    (batch,) = rows.map(ops, on=["image", "mask"]).batch(2)
    expected = Image.fromarray(indices).resize((41, 33), Image.Resampling.NEAREST)
    assert np.array_equal(batch["mask"][1], np.pad(expected, 1, constant_values=255))
    assert batch["image"][1, 0, 0, 0] * 255 == pytest.approx(3)


@pytest.mark.parametrize("overlap", [0.0, 0.3, 0.7])
def test_the_iou_crop_keeps_its_promise(overlap):
    ramp = np.stack([*np.indices((100, 120))[::-1], np.zeros((100, 120))], axis=-1).astype(np.uint8)
    boxes = np.array([[20, 20, 90, 80], [100, 2, 118, 20]], np.float32)
    rows = fl.from_items([{"image": ramp, "boxes": boxes, "labels": [0, 1]}] * 200)
    for sample in rows.map(V.RandomIoUCrop(sampler_options=[overlap]), on=["image", "boxes"]):
        low, high = sample["image"][0, 0, :2].astype(float), sample["image"][-1, -1, :2] + 1.0
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        (inside,) = np.nonzero(((low < centres) & (centres < high)).all(axis=1))
        shared = (np.minimum(boxes[inside, 2:], high) - np.maximum(boxes[inside, :2], low)).prod(axis=1)
        union = (boxes[inside, 2:] - boxes[inside, :2]).prod(axis=1) + (high - low).prod() - shared
        assert (shared / union).max() >= overlap
        assert 0.5 <= (high - low)[0] / (high - low)[1] <= 2
        assert sample["labels"].tolist() == inside.tolist()


def test_an_iou_crop_that_cannot_succeed_leaves_the_image_whole():
    assert np.array_equal(V.RandomIoUCrop(sampler_options=[0.99])(SAMPLE)["image"], SAMPLE["image"])


def test_batches_are_ragged_or_padded():
    moved = SCENES.map([V.Decode(), V.RandomResizedCrop(32)], on=ALL)
    (ragged,) = moved.batch(12).loader(seed=0)
    (padded,) = moved.batch(12, pad={"boxes": 0, "labels": -1, "masks": 0}).loader(seed=0)
    assert padded["masks"].shape == (12, padded["labels"].shape[1], 32, 32)
    assert np.array_equal(padded["boxes_length"], ragged["boxes"].lengths)
    assert np.array_equal(padded["boxes"][padded["labels"] >= 0], ragged["boxes"].values)


DECODED = SCENES.select("image", "boxes", "labels").map(V.Decode())
TWO = ["image", "boxes"]


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: SCENES.map([V.Decode(), V.Resize(9)], on=TWO), "on=.'image', 'boxes', 'masks', 'keypoints'."),
        (lambda: DECODED.map(V.RandAugment()), "'boxes' would no longer match"),
        (lambda: DECODED.map(V.Resize(9), on=TWO, into=["a", "b"]), "'labels' would no longer match"),
        (lambda: DECODED.map(V.Resize(9), on={"image": "image", "bbox": "boxes"}), "unknown role 'bbox'"),
        (lambda: DECODED.rename(labels="cls").map(V.CenterCrop(9), on=TWO).batch(12).loader(0), "'cls' has an item"),
        (lambda: DECODED.batch(4, pad={"boxes": 0}).map(V.Resize(9), on=TWO), "map before batch"),
        (lambda: DECODED.select("image").map(V.RandomIoUCrop()), "needs the boxes"),
        (lambda: V.Resize(9)(SAMPLE | {"labels": [1]}), "1 items for 3 objects"),
        (lambda: V.Resize(9)(SAMPLE | {"boxes": [1, 2, 3, 4]}), r"\(objects, 4\)"),
        (lambda: V.Resize(9)(SAMPLE | {"masks": np.zeros((3, 5, 6))}), "a mask is 6x5, and its image 30x20"),
    ],
)
def test_mistakes_raise_with_their_fix(mistake, fix):
    with pytest.raises(fl.FeedlineError, match=fix):
        list(mistake())


def test_a_coco_files_own_names_say_which_keypoints_swap(tmp_path):
    (tmp_path / "a.png").write_bytes(encode(SAMPLE["image"], "PNG"))
    annotations = {
        "images": [{"id": 1, "file_name": "a.png", "height": 20, "width": 30}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "keypoints": [1, 1, 2, 2, 2, 2, 3, 3, 1]}
        ],
        "categories": [{"id": 1, "name": "cat", "keypoints": ["Right_ear", "tail", "Left_ear"]}],
    }
    (tmp_path / "cats.json").write_text(json.dumps(annotations))
    cats = fl.open(tmp_path / "cats.json")
    for dataset in (cats, fl.concat([cats, cats.take(1)]), fl.convert(cats, tmp_path / "shards")):
        flipped = dataset.map([V.Decode(), V.RandomHorizontalFlip(1)], on=["image", "boxes", "keypoints"])
        assert flipped[0]["keypoints"].tolist() == [[[27, 3, 1], [28, 2, 2], [29, 1, 2]]]


@pytest.mark.parametrize("between", [[], [lambda image, boxes: (image, boxes)]])
def test_a_list_of_ops_may_make_a_second_view_with_its_own_boxes(between):
    image, boxes = noise(20, 30), [[1.0, 2.0, 10.0, 12.0]]
    dataset = fl.from_arrays({"image": image[None], "boxes": np.array([boxes], np.float32)})
    ops = [V.Pad(2), *between, V.RandomHorizontalFlip(1)]
    (row,) = dataset.map(ops, on=["image", "boxes"], into=["view", "moved"])
    assert (row["boxes"].tolist(), row["moved"].tolist()) == (boxes, [[22, 4, 31, 14]])
    assert np.array_equal(row["image"], image)
    assert np.array_equal(row["view"][2:-2, 2:-2], image[:, ::-1])
    with pytest.raises(fl.UsageError, match="'labels' would no longer match"):
        SCENES.select("image", "boxes", "labels").map(
            [V.Decode(), V.RandomIoUCrop()], on=["image", "boxes"], into=["view", "moved"]
        )
