"""Masks, class maps and boxes stay on their image, or the pipeline is refused."""

import ast
import io
import re

import numpy as np
import pytest
from helpers import encode, noise, picture
from PIL import Image, ImageOps

import feedline as fl
from feedline import vision as V

PHOTO = noise(20, 30)
CLASSES = PHOTO[..., 0] % 3 * 7
PALETTE = Image.fromarray(CLASSES).convert("P")
PALETTE.putpalette(noise(16, 16).tobytes())
FORMS = {"array": CLASSES, "wide": CLASSES.astype(np.int64), "file": encode(PALETTE, "PNG")}
FLIP = V.RandomHorizontalFlip(1)


def rows(**columns):
    return fl.from_items([{"image": encode(PHOTO, "PNG"), **columns}] * 2)


def advised(dataset):
    """The `on=` that its refusal gives."""
    with pytest.raises(fl.UsageError) as refusal:
        list(dataset)
    return ast.literal_eval(re.search(r"on=([\[{].*?[\]}])", str(refusal.value))[1])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["mask", "label", "labels", "annotation", "seg_map", "target"])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_class_map_is_refused_with_an_on_that_works(name, form, is_named):
    data, ops = rows(**{name: FORMS[form]}), [V.Decode(), V.Resize((33, 41)), FLIP]
    on = ["image", name] if is_named else None
    if is_named and name != "mask" and form != "file":
        data, ops = data.map(V.Decode()).map(np.copy, on="image"), ops[1:]
    if not (is_named and name == "mask"):
        on = advised(data.map(ops, on=on))
    expected = np.asarray(PALETTE.resize((41, 33), Image.Resampling.NEAREST))[:, ::-1]
    assert np.array_equal(data.map(ops, on=on)[0][name], expected)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: rows(mask=CLASSES[::2, ::2]).map([V.Decode(), FLIP]),
        lambda: rows(x=CLASSES).map(V.Decode()).rename(x="mask").map(FLIP),
        lambda: rows(x=CLASSES).map(V.Decode()).map(np.copy, on="x", into="mask").map(FLIP),
        lambda: rows(mask=CLASSES).map(lambda sample: sample).map([V.Decode(), FLIP]),
        lambda: rows(mask=CLASSES, boxes=[[1, 1, 5, 5]]).map([V.Decode(), FLIP], on=["image", "boxes"]),
        lambda: rows(mask=CLASSES, depth=CLASSES / 2).map([V.Decode(), FLIP], on=["image", "mask", "depth"]),
        lambda: rows(mask=CLASSES).map(V.Decode()).batch(2).map(FLIP),
        lambda: rows(mask=CLASSES).map(V.Resize(9), on="mask"),
        lambda: rows(label=FORMS["file"]).map(V.Decode(), on="label"),
        lambda: rows(label=FORMS["file"]).map(V.Decode("GRAY"), on=["image", "label"]),
        lambda: rows(label=CLASSES).map(V.Decode()).map([FLIP, V.ToTensor()], on=["image", "label"]),
        lambda: [FLIP({"image": PHOTO, "label": CLASSES})],
    ],
)
def test_other_ways_to_spoil_a_mask_are_refused(mistake):
    with pytest.raises(fl.UsageError, match="give map on="):
        list(mistake())


def test_mixing_leaves_no_mask_behind():
    batches = rows(mask=CLASSES, label=1).map(V.Decode()).batch(2)
    with pytest.raises(fl.UsageError, match="'mask' would no longer match"):
        list(batches.map(V.CutMix(1.0, 2)))


@pytest.mark.parametrize(
    "sound",
    [
        lambda: rows(mask=np.ones(77, bool), label=np.ones((3, 5)), annotation=b"{}").map([V.Decode(), FLIP]),
        lambda: rows(mask=CLASSES).map([V.Decode(), FLIP]).select("image"),
        lambda: rows(mask=CLASSES).map(V.Decode()).rename(mask="patches").map(FLIP),
        lambda: rows(mask=CLASSES).map(V.Decode()).map(np.max, on="mask", into="n").select("image", "n").map(FLIP),
        lambda: rows(label=CLASSES).map(V.Decode()).map(FLIP, on=["image", "label"]),
        lambda: rows(target=encode(PHOTO)).map([V.Decode(), V.Resize((20, 30)), FLIP], on=["image", "target"]),
    ],
)
def test_what_only_looks_like_a_mistake_is_not_refused(sound):
    assert np.array_equal(sound()[0]["image"], PHOTO[:, ::-1])


def test_a_mask_can_be_mapped_alone():
    ops = [V.Decode("UNCHANGED"), V.Resize((20, 30), "nearest"), V.ToDtype("float32")]
    assert np.array_equal(rows(mask=FORMS["file"]).map(ops, on="mask")[0]["mask"][..., 0], CLASSES)


PADDING = {
    "Pad": lambda fill: V.Pad(4, fill),
    "RandomCrop": lambda fill: V.RandomCrop((28, 38), padding=4, fill=fill),
    "Letterbox": lambda fill: V.Letterbox(30, fill),
    "RandomRotation": lambda fill: V.RandomRotation((30, 30), fill=fill),
    "RandomAffine": lambda fill: V.RandomAffine(0, scale=(0.5, 0.5), fill=fill),
}


@pytest.mark.parametrize("name", PADDING)
def test_one_number_fills_masks_too(name):
    def corners(fill):
        padded = PADDING[name](fill)({"image": PHOTO, "mask": CLASSES, "masks": np.ones((1, 20, 30), np.uint8)})
        return [int(padded[role].flat[0]) for role in ("image", "mask", "masks")]

    assert corners(255) == [255, 255, 0 if name == "Letterbox" else 255]
    assert corners((9, 8, 7)) == [9, 0, 0]
    assert corners({"image": 1, "mask": 2, "masks": 3}) == [1, 2, 3]
    with pytest.raises(fl.UsageError, match="uint8 mask cannot hold the fill -1"):
        PADDING[name](-1)({"image": PHOTO / 255, "mask": CLASSES})


def test_padding_keeps_no_object_alive():
    masks = np.zeros((2, 20, 30), np.uint8)
    masks[0, 0, 0] = masks[1, 10, 15] = 1
    moved = V.Compose([V.CenterCrop(10), V.Pad(1, 255)])({"image": PHOTO, "masks": masks, "labels": [4, 5]})
    assert list(moved["labels"]) == [5]


def scene(orientation, format="JPEG", width=48):
    """A tagged file of a white box, and its annotations on the stored and on the upright pixels."""
    pixels, exif = np.zeros((32, width), np.uint8), Image.Exif()
    pixels[8:16, 0:24], exif[0x0112] = 255, orientation
    file = encode(pixels, format, exif=exif, quality=100)

    def annotations(image):
        mask = (np.asarray(image.convert("L")) > 127).astype(np.uint8)
        box = np.float32([Image.fromarray(mask).getbbox()])
        points = np.float32([[[*(box[0, :2] + box[0, 2:]) / 2, 2], [0, 0, 0]]])
        return {"mask": mask, "masks": mask[None], "boxes": box, "keypoints": points}

    return (
        file,
        annotations(Image.fromarray(pixels)),
        annotations(ImageOps.exif_transpose(Image.open(io.BytesIO(file)))),
    )


def check_decoded(ops, file, given, expected):
    for make in (fl.from_items, lambda items: fl.from_items(items).cache()):
        (sample, _) = make([{"image": file, **given}] * 2).map(ops, on=["image", *given])
        assert np.array_equal(sample["image"][..., 0] > 127, expected["mask"])
        for name in given:
            assert np.array_equal(sample[name], expected[name]), name


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_sizes_tell_whether_annotations_turn_with_the_image(orientation, format):
    file, stored, upright = scene(orientation, format)
    for ops in (V.Decode(), [V.Decode(), V.Pad(0)]):
        for given in (stored, upright, {"mask": encode(stored["mask"], "PNG")}):
            check_decoded(ops, file, given, upright)
    assert advised(fl.from_items([{"image": file, "mask": stored["mask"]}]).map(V.Decode())) == ["image", "mask"]
    with pytest.raises(fl.DataError, match="whether 'boxes' must turn"):
        V.Decode()({"image": file, "boxes": [[30, 2, 47, 9]]})


@pytest.mark.parametrize(("orientation", "width"), [(2, 48), (3, 48), (4, 48), (6, 32)])
def test_a_turn_that_no_size_tells_of_is_refused(orientation, width):
    file, stored, upright = scene(orientation, width=width)
    for name, value in stored.items():
        with pytest.raises(fl.DataError, match=rf'record 0.*{name}.*orient=False.*orient="image"'):
            list(fl.from_items([{"image": file, name: value}]).map(V.Decode(), on=["image", name]))
    with pytest.raises(fl.DataError, match="orient=False"):
        list(fl.from_items([{"image": file, "mask": stored["mask"]}]).map(V.Decode()))
    check_decoded(V.Decode(orient=False), file, stored, stored)
    check_decoded(V.Decode(orient="image"), file, upright, upright)
    exif = Image.open(io.BytesIO(file)).getexif()
    tagged = {"mask": encode(stored["mask"], "PNG", exif=exif)}
    check_decoded(V.Decode(), file, tagged, upright)
    check_decoded(V.Decode(orient=False), file, tagged, stored)


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ([[2, 2, 9, 9], [20, 10, 5, 5]], "ends before it starts"),
        ([[0.5, 0.5, 0.2, 0.2]], "ends before it starts"),
        ([[0.1, 0.2, 0.7, 1.0], [0, 0, 1, 1]], "normalised"),
        ([[2, 2, np.nan, 9]], "not finite"),
        ([[100, 200, 700, 900]], "outside"),
    ],
)
@pytest.mark.parametrize("op", [FLIP, V.Resize(9), V.Letterbox(64), V.RandomRotation(9)])
def test_boxes_in_another_convention_name_their_record(boxes, cause, op):
    items = [{"image": PHOTO, "boxes": np.float32(own)} for own in ([[1, 1, 5, 5]], np.empty((0, 4)), boxes)]
    with pytest.raises(fl.DataError, match=rf"record 2.*{cause}"):
        list(fl.from_items(items).map(op, on=["image", "boxes"]).batch(3))


@pytest.mark.parametrize("boxes", [[[0, 0, 0.5, 0.7]], [[0, 0, 0, 0]], [[0.2, 0.2, 0.8, 0.8], [3, 3, 40, 40]]])
def test_small_boxes_are_not_taken_for_normalised_ones(boxes):
    assert len(FLIP({"image": PHOTO, "boxes": boxes})["boxes"]) == len(boxes)


def test_areas_follow_their_objects():
    masks = np.zeros((3, 20, 30), bool)
    masks[0, :4, :4] = masks[1, 8:12, 8:12] = masks[2, 6:8, 12:15] = True
    boxes = [[0, 0, 4, 4], [8, 8, 12, 12], [12, 6, 15, 8]]
    ops = V.Compose([V.CenterCrop(10), V.Resize((20, 30))])
    for places in ({"boxes": boxes, "masks": masks}, {"masks": masks}):
        moved = ops({"image": PHOTO, "area": [16, 16, 6], **places})
        assert moved["area"].tolist() == moved["masks"].sum(axis=(1, 2)).tolist() == [48, 36]
    assert ops({"image": PHOTO, "mask": CLASSES, "area": 7})["area"] == 7


def test_17_keypoints_are_cocos_only_with_its_flags():
    figure = {"image": PHOTO, "keypoints": np.column_stack([np.arange(17), np.ones(17)])}
    with pytest.raises(fl.UsageError, match='"coco"'):
        FLIP(figure)
    assert V.RandomHorizontalFlip(1, "coco")(figure)["keypoints"][:3, 0].tolist() == [30, 28, 29]


@pytest.mark.parametrize("stored", [np.copy, encode])
def test_a_random_crop_needs_paired_images_of_one_size(stored):
    pairs = fl.from_items([{"low": stored(PHOTO), "high": stored(noise(40, 60))}])
    start, on = [V.Decode()] if stored is encode else [], ["low", "high"]
    with pytest.raises(fl.DataError, match="'low' is 30x20 and 'high' is 60x40"):
        list(pairs.map([*start, FLIP, V.RandomCrop(8)], on=on))
    assert pairs.map([*start, V.Resize(10), V.RandomCrop(8)], on=on)[0]["high"].shape == (8, 8, 3)


def test_colour_ops_refuse_normalised_pixels_from_elsewhere():
    with pytest.raises(fl.UsageError, match="before Normalize"):
        V.ColorJitter(0.4)((PHOTO / 255 - 0.45) / 0.22)


def test_boxes_that_fit_an_image_both_ways_up_are_never_guessed():
    file = scene(6)[0]
    with pytest.raises(fl.DataError, match="whether 'boxes' must turn"):
        V.Decode()({"image": file, "boxes": [[0, 8, 24, 16]]})
    for decode, box in ((V.Decode(), [2, 30, 9, 47]), (V.Decode(orient="image"), [0, 8, 24, 16])):
        assert np.array_equal(decode({"image": file, "boxes": [box]})["boxes"], [box])


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_depth_map_is_not_left_as_stored_beside_a_turned_photograph(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = picture(24, 32)
    pairs = fl.from_arrays({"image": [encode(pixels, exif=exif)], "depth": [encode(pixels, "PNG")]})
    with pytest.raises((fl.UsageError, fl.DataError), match="orient=False"):
        pairs.map([V.Decode(), V.Resize((8, 8))], on=["image", "depth"])[0]
    assert pairs.map(V.Decode(orient=False), on=["image", "depth"])[0]["image"].shape == pixels.shape
