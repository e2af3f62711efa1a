"""Images such as (3, 9, 4), whose shape fits channels at either end, against NumPy's own flips."""

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline import vision as V

FLIP = V.RandomHorizontalFlip(p=1)
SIDES = pytest.mark.parametrize("side", [1, 3, 4])


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def mapped(images, ops):
    return [row["image"] for row in fl.from_items([{"image": image} for image in images]).map(ops, on="image")]


def same(image):
    return image.copy()


@SIDES
def test_a_tensor_has_its_channels_first(side):
    import torch
    from torchvision import tv_tensors

    pixels = noise(3, 9, side)
    for image in (torch.from_numpy(pixels), tv_tensors.Image(pixels)):
        assert np.array_equal(FLIP(image), pixels[..., ::-1])
        assert np.array_equal(V.ToHWC()(image), pixels.transpose(1, 2, 0))
        assert np.array_equal(V.Decode()(V.Encode("PNG")(image)), pixels.transpose(1, 2, 0))


def test_tensors_beside_others_that_have_their_channels_last():
    import torch

    from feedline.core.op import allocator

    images = [noise(3, 9, 3), noise(8, 9, 3)]
    flipped = FLIP.apply(list(map(torch.from_numpy, images)), [np.zeros(2, np.uint64)], allocator(2))
    assert np.array_equal(flipped[0], images[0][:, ::-1])


@SIDES
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA"])
def test_pil_and_decoded_images_have_their_channels_last(side, mode):
    pixels = noise(side, 9, len(mode))
    image = Image.fromarray(pixels)
    assert np.array_equal(FLIP(image), pixels[:, ::-1])
    decoded = V.Decode("UNCHANGED")(image)
    assert np.array_equal(V.Compose([V.Decode("UNCHANGED"), FLIP])(image), decoded[:, ::-1])


@SIDES
@pytest.mark.parametrize("run", [lambda image, ops: V.Compose(ops)(image), lambda image, ops: mapped([image], ops)[0]])
def test_the_layout_outlasts_a_function(side, run):
    pixels = noise(12, 12, 3)
    file = V.Encode("PNG")(pixels)
    assert np.array_equal(run(file, [V.Decode(), lambda image: image[:side], FLIP]), pixels[:side, ::-1])
    narrow = pixels.transpose(2, 0, 1)[..., :side]
    assert np.array_equal(run(pixels, [V.ToCHW(), lambda image: image[..., :side], FLIP]), narrow[..., ::-1])
    assert np.array_equal(run(narrow, [V.ToCHW(old_layout="CHW"), same, FLIP]), narrow[..., ::-1])
    if side != 3:
        assert np.array_equal(run(pixels, [V.ToCHW(), lambda image: image[..., :side], same, FLIP]), narrow[..., ::-1])
    turned = run(file, [V.Decode(), lambda image: image[:, :3].transpose(2, 0, 1), FLIP])
    assert np.array_equal(turned, pixels.transpose(2, 0, 1)[..., 2::-1])


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("planar", [False, True])
def test_the_layout_outlasts_batching(planar, processes):
    images = noise(8, 12, 12, 3)
    crops = fl.from_items([{"image": image} for image in images]).map([V.CenterCrop(4), *[V.ToCHW()] * planar])
    wanted = images[:, 4:8, 7:3:-1]
    with crops.batch(2).map(FLIP).loader(workers=2, processes=processes) as loader:
        found = np.concatenate([batch["image"] for batch in loader])
    assert np.array_equal(found, wanted.transpose(0, 3, 1, 2) if planar else wanted)


@pytest.mark.parametrize(("shapes", "axis"), [([(3, 9, 8), (3, 9, 4)], 2), ([(8, 9, 3), (3, 9, 3)], 1)])
def test_the_other_records_decide(shapes, axis):
    images = [noise(*shape) for shape in shapes]
    for found, image in zip(mapped(images, FLIP), images, strict=True):
        assert np.array_equal(found, np.flip(image, axis))


@SIDES
def test_torchvisions_transforms_after_to_tensor(side):
    from torchvision import transforms as T

    image = Image.fromarray(noise(9, side, 3))
    steps = [T.ToTensor(), T.Lambda(lambda tensor: tensor * 2), T.Pad((1, 2))]
    found = mapped([image], [*steps, FLIP])[0]
    assert np.allclose(found, T.Compose(steps)(image).flip(-1))
    assert np.allclose(mapped([image], [*steps[:2], FLIP])[0], T.Compose(steps[:2])(image).flip(-1))


def test_an_array_that_nothing_explains_is_refused_with_the_line_to_type():
    pixels = noise(3, 9, 4)
    with pytest.raises(fl.UsageError, match=r'ToHWC\(old_layout="HWC"\).*ToCHW\(old_layout="CHW"\)'):
        FLIP(pixels)
    assert np.array_equal(V.Rescale(2)(pixels), pixels * 2.0)
    assert np.array_equal(V.Compose([V.ToHWC(old_layout="HWC"), FLIP])(pixels), pixels[:, ::-1])
    assert np.array_equal(mapped([pixels], [V.ToCHW(old_layout="CHW"), FLIP])[0], pixels[..., ::-1])


@pytest.mark.parametrize("shape", [(1, 1, 3), (4, 4, 3), (4, 6, 3)])
def test_a_tiny_rgb_array_has_its_channels_last(shape):
    pixels = noise(*shape)
    assert np.array_equal(V.ToCHW()(pixels), pixels.transpose(2, 0, 1))
    assert np.array_equal(mapped([pixels], FLIP)[0], pixels[:, ::-1])


LAST, FIRST = V.ToHWC(old_layout="HWC"), V.ToCHW(old_layout="CHW")
RUNS = pytest.mark.parametrize(
    "run", [lambda image, ops: V.Compose(ops)(image), lambda image, ops: mapped([image], ops)[0]]
)


def to_first(image):
    return np.moveaxis(image, -1, -3).copy()


def to_last(image):
    return np.moveaxis(image, -3, -1).copy()


@RUNS
@pytest.mark.parametrize("shape", [(9, 4, 3), (9, 3, 3), (9, 3, 1), (3, 9, 4), (9, 3, 2), (9, 3, 5), (2, 9, 13)])
def test_a_function_may_keep_or_change_the_layout(run, shape):
    last = noise(*shape)
    first = to_first(last)
    assert np.array_equal(run(last, [LAST, to_first, FLIP]), first[..., ::-1])
    assert np.array_equal(run(first, [FIRST, to_last, FLIP]), last[:, ::-1])
    assert np.array_equal(run(last, [LAST, same, FLIP]), last[:, ::-1])
    assert np.array_equal(run(first, [FIRST, same, FLIP]), first[..., ::-1])


def test_the_layout_is_followed_through_dicts_new_names_and_batches():
    images = noise(2, 9, 3, 5)
    data = fl.from_arrays({"image": images}).map(LAST)
    for batches in [
        data.map(lambda row: {"image": to_first(row["image"])}).map(FLIP).batch(2),
        data.map(to_first, on="image", into="x").select("x").rename({"x": "image"}).map(FLIP).batch(2),
        data.batch(2).map(to_first, on="image").map(FLIP),
        data.map(V.ToCHW()).batch(2).map(FLIP),
    ]:
        (batch,) = batches
        assert np.array_equal(batch["image"], to_first(images)[..., ::-1])


@RUNS
@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((3, 3, 3), to_first),
        ((9, 9, 3), lambda image: to_first(image[:, :3])),
        ((9, 9, 5), lambda image: to_first(image[:, :3])),
        ((9, 9, 8), lambda image: image[:4].copy()),
    ],
)
def test_a_function_whose_result_fits_both_layouts_is_refused(run, shape, function):
    pixels = noise(*shape)
    with pytest.raises(fl.UsageError, match="first or last"):
        run(pixels, [LAST, function, FLIP])
    assert np.array_equal(run(pixels, [LAST, function, FIRST, FLIP]), function(pixels)[..., ::-1])


def test_a_thin_crop_follows_the_functions_other_results():
    images = [noise(12, 9, 3), noise(4, 9, 3)]
    for found, image in zip(mapped(images, [LAST, lambda image: image[1:].copy(), FLIP]), images, strict=True):
        assert np.array_equal(found, image[1:, ::-1])


@pytest.mark.parametrize(
    "shapes", [[(5, 9, 20), (5, 9, 3)], [(2, 9, 3), (2, 9, 20)], [(13, 64, 8)], [(200, 11, 11)], [(11, 11, 200)]]
)
def test_bands_that_do_not_stand_out_are_refused(shapes):
    images = [noise(*shape) for shape in shapes]
    with pytest.raises(fl.UsageError, match="first or last"):
        mapped(images, FLIP)
    for found, image in zip(mapped(images, [FIRST, FLIP]), images, strict=True):
        assert np.array_equal(found, image[..., ::-1])


@pytest.mark.parametrize("shape", [(64, 48, 13), (16, 16, 13), (8, 30, 2)])
def test_bands_that_stand_out_need_no_word(shape):
    pixels = noise(*shape)
    assert np.array_equal(FLIP(pixels), pixels[:, ::-1])
    assert np.array_equal(FLIP(to_first(pixels)), to_first(pixels)[..., ::-1])


def normalised_clip(frames, *between):
    ops = [V.ToTensor(), *between, V.Normalize([0.1, 0.5, 0.9], [1, 1, 1])]
    return fl.from_items([{"image": noise(frames, 8, 9, 3)}]).map(ops)[0]["image"]


@pytest.mark.parametrize("frames", [1, 2, 3, 4])
@pytest.mark.parametrize("then", [[], [same], [V.Rescale(1)]])
def test_a_clip_with_its_channels_before_its_frames_is_refused(frames, then):
    with pytest.raises(fl.UsageError):
        normalised_clip(frames, lambda clip: clip.swapaxes(0, 1), *then)


@pytest.mark.parametrize("between", [[lambda clip: clip[::-1]], [np.flipud, same, V.ToCHW(old_layout="CHW")]])
def test_three_frames_may_go_through_a_function(between):
    expected = noise(3, 8, 9, 3)[::-1] / 255 - [0.1, 0.5, 0.9]
    np.testing.assert_allclose(normalised_clip(3, *between), expected.transpose(0, 3, 1, 2), atol=1e-6)
