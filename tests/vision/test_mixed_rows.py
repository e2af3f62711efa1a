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


@pytest.mark.parametrize("shapes", permutations([(20, 30, 3), (24, 32, 1), (22, 28, 4)]))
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
