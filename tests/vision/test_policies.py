"""AutoAugment, and timm's policies and erasing, against torchvision, timm and Pillow."""

import random
from collections import Counter

import numpy as np
import pytest
from helpers import gap, noise, picture
from PIL import Image, ImageFilter

import feedline as fl
from feedline import vision as V
from feedline.vision.images import DecodedImages
from feedline.vision.kernels.colour import Edit
from feedline.vision.ops.policy_tables import subpolicies_of
from feedline.vision.ops.timm_policies import Step, TimmPolicy
from feedline.vision.program import Program

PHOTO = picture(33, 45) // 2 + noise(33, 45) // 4
FILL = (124, 116, 104)
NO_MAGNITUDE = ("Equalize", "AutoContrast", "Invert")


@pytest.fixture
def timm():
    random.seed(0)
    np.random.seed(0)
    return pytest.importorskip("timm.data.auto_augment")


def drawn(ops, pixels, count):
    (batch,) = fl.from_arrays({"image": np.stack([pixels] * count)}).map(ops).batch(count).loader(seed=0)
    return batch["image"]


def is_like(ours, theirs):
    """A warp may differ at the few pixels whose centres fall on a boundary."""
    return (abs(ours.astype(int) - theirs) > 1).mean() < 0.01


def assert_alike_in_distribution(ours, theirs):
    """By the largest gap between the two cumulative distributions, for each of several measures of an image."""

    def measures(images):
        images, corners = np.asarray(images, float), (slice(None), [0, 0, -1, -1], [0, -1, 0, -1])
        changes, roughness = abs(images - PHOTO).mean(axis=(1, 2, 3)), abs(np.diff(images, axis=1)).mean(axis=(1, 2, 3))
        return [changes, roughness, images.mean(axis=(1, 2, 3)), *images[corners].mean(axis=2).T]

    for own, other in zip(measures(ours), measures(theirs), strict=True):
        for first, second in ((own, other), (other, own)):
            points = np.quantile(first, np.linspace(0, 1, 40))[:, None]
            assert ((first <= points).mean(axis=1) - (second <= points + 1).mean(axis=1)).max() < 0.06


@pytest.mark.parametrize("interpolation", [Image.BILINEAR, Image.BICUBIC])
def test_each_of_timms_changes_gives_its_pixels(timm, interpolation):
    options = {"translate_const": 11, "img_mean": FILL, "interpolation": interpolation, "magnitude_max": 15}
    for name in set(timm.NAME_TO_OP) - {"GaussianBlurRand"}:
        for magnitude in (0, 3.3, 9, 10, 14):
            op = timm.AugmentOp(name, 1, magnitude, options)
            theirs = {np.asarray(op(Image.fromarray(PHOTO))).tobytes() for _ in range(16)}
            theirs = [np.frombuffer(data, np.uint8).reshape(PHOTO.shape) for data in theirs]
            ours = TimmPolicy([[Step(name, 1, magnitude)]], 1, None, 0, 15, 0.45, 11, interpolation, FILL)
            matches = np.array([[is_like(own, other) for other in theirs] for own in drawn(ours, PHOTO, 16)])
            assert matches.any(axis=0).all(), (name, magnitude)
            assert matches.any(axis=1).all(), (name, magnitude)


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 9, 1), (40, 31, 3)])
@pytest.mark.parametrize("magnitude", [0, 2.5, 7, 10])
def test_the_blur_is_pillows(shape, magnitude):
    pixels = noise(*shape)
    image = Image.fromarray(pixels.squeeze(2) if shape[2] == 1 else pixels)
    expected = np.asarray(image.filter(ImageFilter.GaussianBlur(0.1 + 0.19 * magnitude))).reshape(shape)
    blur = V.Compose([V.ToHWC(old_layout="HWC"), TimmPolicy([[Step("GaussianBlur", 1, magnitude)]])])
    assert gap(blur(pixels), expected) <= 1


@pytest.mark.parametrize(
    "config", ["rand", "rand-m7-n3-p0.3-inc1", "rand-t3a", "rand-t3aw", "rand-tweights-mmax15-mstd101"]
)
def test_a_config_for_randaugment_means_what_it_does_to_timm(timm, config):
    ours, theirs = V.TimmAugment(config), timm.rand_augment_transform(config)

    def shares(steps, weights):
        return dict(zip(steps, [0] * len(steps) if weights is None else weights / weights.sum(), strict=True))

    expected = shares([(op.name, op.prob, op.magnitude) for op in theirs.ops], theirs.choice_weights)
    assert shares([step for (step,) in ours.subpolicies], ours.weights) == pytest.approx(expected)
    assert (ours.layers, ours.magnitude_std) == (theirs.num_layers, theirs.ops[0].magnitude_std)
    assert ours.magnitude_max == (theirs.ops[0].magnitude_max or 10)


@pytest.mark.parametrize("config", ["original", "originalr", "v0", "v0r", "3a"])
def test_timms_policies_are_its_own(timm, config):
    assert V.TimmAugment(config).subpolicies == [
        [(op.name, op.prob, 0 if op.name in NO_MAGNITUDE else op.magnitude) for op in ops]
        for ops in timm.auto_augment_transform(config).policy
    ]


@pytest.mark.parametrize("config", ["rand-m9-mstd0.5-inc1", "rand-m6-mstd101-tweights-p0.9", "v0-mstd2", "3a"])
def test_timms_policies_have_its_distributions(timm, config):
    make = timm.rand_augment_transform if config.startswith("rand") else timm.auto_augment_transform
    theirs = make(config, {"img_mean": FILL})
    expected = [np.asarray(theirs(Image.fromarray(PHOTO))) for _ in range(2000)]
    assert_alike_in_distribution(drawn(V.TimmAugment(config), PHOTO, 2000), expected)


def test_magnitudes_have_normal_noise_within_their_bounds():
    program = Program(DecodedImages(np.zeros((4000, 1, 1, 1), np.uint8)))
    TimmPolicy([[Step("Color", 1, 9)]], magnitude_std=0.5).plan(program, np.arange(4000, dtype=np.uint64) << 20)
    assert (program.passes[-1].edits == Edit.SATURATION).all()
    magnitudes = (program.passes[-1].amounts - 0.1) / 0.18
    assert np.quantile(magnitudes, [0.159, 0.5, 0.841, 1]) == pytest.approx([8.5, 9, 9.5, 10], abs=0.04)


@pytest.mark.parametrize("policy", ["imagenet", "cifar10", "svhn"])
def test_autoaugment_is_torchvisions(policy):
    torch, transforms = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms")
    torch.manual_seed(0)
    theirs = transforms.AutoAugment(transforms.AutoAugmentPolicy(policy), fill=FILL)
    assert subpolicies_of(policy) == [[(name, p, size or 0) for name, p, size in steps] for steps in theirs.policies]
    expected = [np.asarray(theirs(Image.fromarray(PHOTO))) for _ in range(2000)]
    assert_alike_in_distribution(drawn(V.AutoAugment(theirs.policy, fill=FILL), PHOTO, 2000), expected)


def test_timms_policies_take_grey_and_float_images_and_move_masks():
    assert drawn(V.TimmAugment("rand-inc1"), PHOTO[..., 0], 50).shape == (50, 33, 45)
    op = V.TimmAugment("rand-m5-n1-p1", "nearest")
    floats = drawn([V.Rescale(1 / 255), op], PHOTO, 200) * 255
    assert np.median(abs(floats - drawn([V.RandomVerticalFlip(0), op], PHOTO, 200)), axis=(1, 2, 3)).max() < 2
    moved = TimmPolicy([[Step("Rotate", 1, 9)]], interpolation="nearest")({"image": PHOTO, "mask": PHOTO[..., 0]})
    assert np.array_equal(moved["mask"], moved["image"][..., 0])


@pytest.mark.parametrize("config", ["augmix-m5", "rand-x3", "rand-tnone", "original-m3", "rand-p2", "rand-t3aw-n20"])
def test_a_wrong_config_is_refused(config):
    with pytest.raises(fl.UsageError):
        V.TimmAugment(config)


@pytest.mark.parametrize(("mode", "value"), [("const", 0), ("rand", "random_color"), ("pixel", "random")])
def test_erasing_has_timms_modes_and_counts(timm, mode, value):
    torch, erasing = pytest.importorskip("torch"), pytest.importorskip("timm.data.random_erasing")
    torch.manual_seed(0)
    theirs = erasing.RandomErasing(0.7, mode=mode, max_count=3, device="cpu")(torch.full((1500, 3, 20, 24), 9.0))
    op = V.RandomErasing(0.7, (0.02, 1 / 3), (0.3, 1 / 0.3), value, count=(1, 3))
    ours = drawn(op, np.full((3, 20, 24), 9, np.float32), 1500)

    def measures(images):
        shares, values = (images != 9).mean(axis=(1, 2, 3)), images[images != 9]
        colours = Counter(min(len(np.unique(image[0])), 5) for image in images)
        return [3 * shares.mean(), 3 * shares.std(), values.std() / 2, *(colours[n] / len(images) for n in range(6))]

    assert measures(ours) == pytest.approx(measures(theirs.numpy()), abs=0.05)
