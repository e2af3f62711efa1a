"""Rows of one chunk that differ in type or channels, against NumPy on each row alone."""

import io
from itertools import permutations

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline import vision as V


def png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def noise(shape, most=255, dtype=np.uint8):
    return np.random.default_rng(sum(shape)).integers(0, most, shape).astype(dtype)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("order", [1, -1])
def test_masks_of_8_and_16_bits_keep_their_values(workers, order):
    masks = [noise((12, 12)), noise((12, 12), 65535, np.uint16)][::order] * 3
    pairs = fl.from_arrays({"image": [png(noise((12, 12, 3)))] * 6, "mask": list(map(png, masks))})
    (batch,) = pairs.map([V.Decode(), V.CenterCrop(8)], on=["image", "mask"]).batch(6).loader(workers)
    assert np.array_equal(batch["mask"], [mask[2:10, 2:10] for mask in masks])


def test_objects_masks_of_several_types_keep_their_values():
    masks = [noise((2, 12, 12), 2, bool), noise((1, 12, 12), 1000, np.int32)]
    rows = fl.from_items([{"image": noise((12, 12, 3)), "masks": own} for own in masks])
    (batch,) = rows.map(V.RandomHorizontalFlip(1), on=["image", "masks"]).batch(2).loader(0)
    assert [own.tolist() for own in batch["masks"]] == [own[..., ::-1].astype(int).tolist() for own in masks]


def test_a_coloured_mask_beside_a_grey_one_is_refused():
    pairs = fl.from_arrays(
        {"image": [png(noise((12, 12, 3)))] * 2, "mask": [png(noise((12, 12))), png(noise((12, 12, 3)))]}
    )
    with pytest.raises(fl.DataError, match="same channels"):
        list(pairs.map([V.Decode(), V.CenterCrop(8)], on=["image", "mask"]).batch(2).loader(0))


@pytest.mark.parametrize("shapes", list(permutations([(20, 30, 3), (24, 32, 1), (22, 28, 4)])))
@pytest.mark.parametrize("is_stored", [False, True])
def test_images_of_several_channel_counts_keep_their_pixels(tmp_path, shapes, is_stored):
    images = list(map(noise, shapes))
    rows, flip = fl.from_items([{"image": image} for image in images]), V.RandomHorizontalFlip(1)
    (batch,) = fl.convert(rows, tmp_path).map(flip).batch(3) if is_stored else rows.batch(3).map(flip)
    assert [image.tolist() for image in batch["image"]] == [image[:, ::-1].tolist() for image in images]


@pytest.mark.parametrize("first", [V.RandomHorizontalFlip(0), lambda image, mask: (image, mask)])
def test_a_mask_keeps_its_role_under_another_name(first):
    mask = noise((12, 12), 3) * 20
    pair = fl.from_items([{"image": noise((12, 12, 3)), "mask": mask}])
    (row,) = pair.map([first, V.Resize(5), V.ToTensor()], on=["image", "mask"], into=["x", "y"])
    assert np.array_equal(row["y"], Image.fromarray(mask).resize((5, 5), Image.Resampling.NEAREST))
    assert np.array_equal(row["mask"], mask)


def test_an_image_op_takes_the_video_where_there_is_no_image():
    clips = noise((2, 5, 12, 12, 3))
    (batch,) = fl.from_arrays({"video": clips}).map(V.CenterCrop(8)).batch(2)
    assert np.array_equal(batch["video"], clips[:, :, 2:10, 2:10])


def two_depths(name):
    return [{name: noise((6, 8))}, {name: noise((6, 8), 60000, np.uint16)}]


JOINS = {
    "batch": lambda rows, _: list(fl.from_items(rows).batch(2)),
    "cache": lambda rows, _: list(fl.from_items(rows).cache().batch(2)),
    "arrays": lambda rows, _: list(fl.from_arrays({name: [row[name] for row in rows] for name in rows[0]})),
    "convert": lambda rows, folder: list(fl.convert(fl.from_items(rows), folder)),
    "concat": lambda rows, _: list(
        fl.concat([fl.from_arrays({name: value[None] for name, value in row.items()}) for row in rows])
    ),
    "unbatch": lambda rows, _: list(
        fl.from_arrays({"id": [0]}).batch(1).map(lambda _: {n: [r[n] for r in rows] for n in rows[0]}).unbatch()
    ),
}


@pytest.mark.parametrize("join", JOINS)
def test_images_of_8_and_16_bits_are_never_given_one_type_with_two_scales(join, tmp_path):
    with pytest.raises(fl.UsageError, match="uint8 pixels here and uint16 ones elsewhere"):
        JOINS[join](two_depths("scan"), tmp_path / "images")
    masks = np.concatenate([row["mask"].ravel() for row in JOINS[join](two_depths("mask"), tmp_path / "masks")])
    assert masks.tolist() == [value for row in two_depths("mask") for value in row["mask"].ravel()]


def test_either_remedy_for_two_depths_works():
    rows = two_depths("image")
    images, expected = fl.from_items(rows), np.stack([row["image"] for row in rows])
    assert (next(iter(images.cast({"image": "uint16"}).batch(2)))["image"] == expected).all()
    (scaled,) = images.map(V.ToDtype("float32", scale=True)).batch(2)
    np.testing.assert_allclose(scaled["image"], expected / [[[255]], [[65535]]], rtol=1e-6)
