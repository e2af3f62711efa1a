"""Pillow's other filters and its constants, a filter for each image, random sizes, and crops that follow a resize."""

from importlib.metadata import version

import numpy as np
import pytest
from helpers import encode, gap, noise, picture
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from feedline import vision as V
from feedline.vision.images import DecodedImages
from feedline.vision.program import Program

SIDES = st.integers(1, 70)
FILTERS = ["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
PHOTO = picture(61, 83)


def drawn(ops, pixels, count, size=None):
    batches = fl.from_arrays({"image": np.stack([pixels] * count)}).map(ops).batch(size or count).loader(seed=0)
    return [image for batch in batches for image in batch["image"]]


@pytest.mark.skipif(int(version("pillow").split(".")[0]) < 13, reason="Pillow 13's order of the two axes is followed")
@settings(max_examples=300)
@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from([Image.LANCZOS, Image.BOX, Image.HAMMING, Image.BICUBIC]))
def test_pillows_constants_give_its_pixels(height, width, new_height, new_width, constant):
    pixels = noise(height, width)
    expected = np.asarray(Image.fromarray(pixels).resize((new_width, new_height), constant))
    resize = V.Compose([V.ToHWC(old_layout="HWC"), V.Resize((new_height, new_width), constant)])
    assert gap(resize(pixels), expected) <= 1


def test_torchvisions_modes_are_taken():
    transforms = pytest.importorskip("torchvision.transforms")
    for mode in transforms.InterpolationMode:
        assert np.array_equal(V.Resize(20, mode)(PHOTO), V.Resize(20, mode.value)(PHOTO))


@pytest.mark.parametrize(
    "make",
    [
        lambda: V.Resize(8, 6),
        lambda: V.Resize(8, True),
        lambda: V.Resize(8, []),
        lambda: V.Resize(8, "lanczos", antialias=False),
        lambda: V.RandomRotation(5, Image.LANCZOS),
        lambda: V.RandAugment(interpolation=["nearest", "box"]),
    ],
)
def test_an_interpolation_that_cannot_be_done_is_refused(make):
    with pytest.raises(fl.UsageError, match="interpolation"):
        make()


@pytest.mark.parametrize("options", ["random", FILTERS])
@pytest.mark.parametrize(
    "make", [lambda way: V.RandomResizedCrop(24, interpolation=way), lambda way: [V.Resize(40, way), V.CenterCrop(30)]]
)
def test_each_image_draws_a_filter_and_gets_that_filters_pixels(options, make):
    names, pixels = ["bilinear", "bicubic"] if options == "random" else options, noise(61, 83)
    mixed = np.stack(drawn(make(options), pixels, 240))
    matches = np.array([(np.stack(drawn(make(name), pixels, 240)) == mixed).all(axis=(1, 2, 3)) for name in names])
    assert matches.any(axis=0).all()
    assert (abs(matches.mean(axis=1) - 1 / len(names)) < 0.1).all()
    assert np.array_equal(drawn(make(options), pixels, 20, size=1), mixed[:20])


def test_a_warp_draws_its_filter_for_each_image():
    mixed = np.stack(drawn(V.RandomRotation(30, FILTERS[:3]), PHOTO, 60))
    matches = [(drawn(V.RandomRotation(30, name), PHOTO, 60) == mixed).all(axis=(1, 2, 3)) for name in FILTERS[:3]]
    assert np.any(matches, axis=0).all()
    assert np.any(matches, axis=1).all()


@settings(max_examples=150)
@given(SIDES, SIDES, SIDES, st.sampled_from(FILTERS), st.integers(0, 50), st.sampled_from([0, 9]), st.integers(0, 99))
def test_a_crop_after_a_resize_gives_that_part_of_the_whole_resize(height, width, side, way, padding, fill, seed):
    sample = {"image": noise(37, 41), "mask": noise(37, 41, 1)[..., 0]}
    first = [V.Resize((height, width), way), V.RandomHorizontalFlip()]
    last = [V.RandomCrop(side, padding, True, {"image": fill, "mask": 255}), V.RandomVerticalFlip()]
    # Both have an op that does nothing in the same place, so that they make the same draws.
    fused = V.Compose([*first, V.RandomHorizontalFlip(0), *last])(sample, rng=seed)
    apart = V.Compose([*first, lambda same: same, *last])(sample, rng=seed)
    assert gap(fused["image"], apart["image"]) <= (way == "box")  # whose many ties may round either way
    assert np.array_equal(fused["mask"], apart["mask"])


def test_only_the_part_of_a_resize_that_a_padded_crop_keeps_is_made():
    program = Program(DecodedImages([PHOTO]))
    for op in (V.Resize(600, "bicubic"), V.RandomCrop(20, pad_if_needed=True, fill=9)):
        op.plan(program, np.zeros(1, np.uint64))
    assert max(pixel_pass.sizes.max() for pixel_pass in program.finish()) <= 20


def test_files_are_cropped_as_their_pixels_are():
    ops = [V.ScaleJitter(64, (0.5, 2), "random"), V.RandomCrop(48, pad_if_needed=True, fill=7)]
    data = encode(PHOTO)
    for seed in range(10):
        apart = V.Compose([V.Decode(), lambda same: same, *ops])(data, rng=seed)
        assert np.array_equal(V.Compose([V.Decode(), V.RandomVerticalFlip(0), *ops])(data, rng=seed), apart)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ScaleJitter", ((40, 20), (0.5, 2))),
        ("ScaleJitter", ((64, 64), (1, 1))),
        ("RandomShortestSize", ([10, 20, 33, 50], 60)),
        ("RandomShortestSize", (17,)),
        ("RandomResize", (10, 14)),
        ("RandomZoomOut", (0, (1, 2), 0.7)),
    ],
)
def test_random_sizes_are_torchvisions(name, arguments):
    torch, v2 = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2")
    torch.manual_seed(0)
    pixels, theirs = np.full((21, 31, 3), 255, np.uint8), getattr(v2, name)(*arguments)

    def described(images):
        return np.array([(*image.shape[:2], *np.argwhere(image[..., 0])[0]) for image in images])

    expected = described(np.asarray(theirs(Image.fromarray(pixels))) for _ in range(600))
    ours = described(drawn(getattr(V, name)(*arguments), pixels, 600))
    assert (abs(ours.mean(axis=0) - expected.mean(axis=0)) <= 0.2 * expected.std(axis=0)).all()
    assert np.allclose(ours.std(axis=0), expected.std(axis=0), rtol=0.2)
    assert np.array_equal(ours.min(axis=0), expected.min(axis=0))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_negative_padding_crops_before_the_other_sides_are_padded(mode):
    expected = np.pad(PHOTO[:-55, 3:], [(9, 0), (0, 2), (0, 0)], mode)
    assert np.array_equal(V.Pad((-3, 9, 2, -55), padding_mode=mode)(PHOTO), expected)
    assert np.array_equal(V.RandomCrop(expected.shape[:2], (-3, 9, 2, -55), padding_mode=mode)(PHOTO), expected)


def test_negative_padding_moves_boxes_and_must_leave_something():
    assert V.Pad(-5)({"image": PHOTO, "boxes": [[0, 10, 20, 30]]})["boxes"].tolist() == [[0, 5, 15, 25]]
    with pytest.raises(fl.DataError, match=r"record 0.*nothing of a 83x61 image"):
        drawn(V.Pad(-31), PHOTO, 1)
