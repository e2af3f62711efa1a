import math
import os
import random

import numpy as np
import pytest
from helpers import apply, encode, gap, noise, picture, pillow_rgb, printed_by
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from feedline import vision as V
from feedline.vision.geometry import LENGTH, SOURCE, START
from feedline.vision.images import DecodedImages
from feedline.vision.program import Program

HWC = V.ToHWC(old_layout="HWC")
SIDES = st.integers(1, 70)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TRAIN = [V.Decode(), V.RandomResizedCrop(48), V.RandomHorizontalFlip(), V.ToTensor(), V.Normalize(MEAN, STD)]


@settings(max_examples=400)
@given(st.integers(1, 200), st.integers(1, 200), SIDES, SIDES, st.sampled_from(["BILINEAR", "BICUBIC", "NEAREST"]))
def test_resize_is_within_a_level_of_pillow(height, width, new_height, new_width, name):
    pixels, resampling = noise(height, width), Image.Resampling[name]
    expected = Image.fromarray(pixels).resize((new_width, new_height), resampling)
    assert gap(apply([HWC, V.Resize((new_height, new_width), resampling)], pixels), expected) <= (name != "NEAREST")


@settings(max_examples=200)
@given(st.integers(1, 200), st.integers(1, 200), st.integers(1, 300), st.booleans(), st.sampled_from([1, 3]))
def test_the_first_axis_of_a_bicubic_resize_is_exactly_pillows(height, width, side, is_vertical, channels):
    pixels = noise(height, width) if channels == 3 else noise(height, width)[..., 0]
    size = (min(side, height), width) if is_vertical else (height, min(side, width))
    expected = Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BICUBIC)
    assert gap(V.Compose([HWC, V.Resize(size, "bicubic")])(pixels), expected) == 0


@pytest.mark.parametrize("size", [256, 333])
def test_bicubic_is_within_a_level_of_pillow_on_photographs(shared, size):
    for path in sorted((shared / "images").glob("*/*"))[::3]:
        found = V.Compose([V.Decode(orient=False), V.Resize(size, "bicubic")])(path.read_bytes())
        expected = Image.fromarray(pillow_rgb(path.read_bytes())).resize(found.shape[1::-1], Image.Resampling.BICUBIC)
        assert gap(found, expected) <= 1, path.name


def test_float16_needs_no_instruction_for_it():
    code = """
        import numpy as np
        from feedline import vision as V
        pixels = np.arange(240, dtype=np.uint8).reshape(4, 20, 3)
        halves = V.Compose([V.Rescale(0.3), V.ToDtype("float16")])(pixels)
        print(halves.dtype, np.array_equal(halves, (pixels * np.float32(0.3)).astype(np.float16)))
    """
    assert printed_by(code, env=os.environ | {"NUMBA_CPU_NAME": "generic"}) == "float16 True"


@pytest.mark.parametrize("antialias", [True, False])
def test_float_resize_matches_torch(antialias):
    torch = pytest.importorskip("torch")
    pixels = noise(50, 31).transpose(2, 0, 1).astype(np.float32) / 255
    expected = torch.nn.functional.interpolate(
        torch.tensor(pixels)[None], (17, 44), mode="bilinear", antialias=antialias
    )
    assert gap(apply(V.Resize((17, 44), antialias=antialias), pixels), expected[0].numpy()) < 1e-5


@settings(max_examples=200)
@given(st.integers(1, 200), st.integers(1, 200), SIDES, SIDES, st.sampled_from(["linear", "cubic"]))
def test_resize_without_antialiasing_is_within_a_level_of_opencv(height, width, new_height, new_width, name):
    cv2, pixels = pytest.importorskip("cv2"), noise(height, width)
    expected = cv2.resize(pixels, (new_width, new_height), interpolation=getattr(cv2, f"INTER_{name.upper()}"))
    resize = V.Resize((new_height, new_width), f"bi{name}", antialias=False)
    assert gap(V.Compose([HWC, resize])(pixels), expected) <= 1


def test_a_shrunk_checkerboard_is_grey():
    board = (np.indices((64, 64)).sum(axis=0) % 2 * 255).astype(np.uint8)
    assert gap(apply(V.Resize(16), board), np.full((16, 16), 127.5)) <= 1.5


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [
        ((375, 500), {"size": 256}, (256, 341)),
        ((500, 333), {"size": [256]}, (384, 256)),
        ((50, 50), {"size": 20}, (20, 20)),
        ((100, 300), {"size": 50, "max_size": 100}, (33, 100)),
        ((100, 300), {"size": None, "max_size": 600}, (200, 600)),
    ],
)
def test_resize_chooses_torchvisions_size(size, options, expected):
    assert apply(V.Resize(**options), noise(*size)).shape == (*expected, 3)


@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from(["uint8", "int64", "float64", "bool"]))
def test_centre_crop_and_flip_move_values_exactly(height, width, crop_height, crop_width, dtype):
    pixels = (noise(height, width).astype(np.int64) * (2**50 + 1)).astype(dtype)
    missing = np.maximum([crop_height - height, crop_width - width, 0], 0)
    padded = np.pad(pixels, [(gap // 2, (gap + 1) // 2) for gap in missing])
    top, left = round((padded.shape[0] - crop_height) / 2), round((padded.shape[1] - crop_width) / 2)
    expected = padded[top : top + crop_height, left : left + crop_width][:, ::-1].transpose(2, 0, 1)
    found = apply([HWC, V.CenterCrop((crop_height, crop_width)), V.RandomHorizontalFlip(1), V.ToCHW()], pixels)
    assert found.dtype == dtype
    assert np.array_equal(found, expected)


def test_value_ops():
    pixels = noise(9, 20)
    tensor = apply(V.ToTensor(), pixels)
    assert tensor.dtype == np.float32
    assert gap(tensor, pixels.transpose(2, 0, 1) / 255) < 1e-6
    assert gap(apply(V.ToTensor(), tensor), tensor) == 0
    expected = (pixels / 255 - MEAN) / STD
    assert gap(apply([V.Rescale(1 / 255), V.Normalize(MEAN, STD)], pixels), expected) < 1e-5
    assert gap(apply(V.Normalize(np.multiply(MEAN, 255), np.multiply(STD, 255)), pixels), expected) < 1e-5
    assert gap(apply(V.Normalize(MEAN, STD), tensor), expected.transpose(2, 0, 1)) < 1e-5
    assert gap(apply(V.Rescale(2, -1), pixels[..., 0]), pixels[..., 0] * 2.0 - 1) == 0
    assert apply(V.ToTensor(), pixels[..., 0]).shape == (1, 9, 20)


def crops_of(op, height, width, count):
    program = Program(DecodedImages(np.broadcast_to(np.uint8(0), (count, height, width, 3))))
    op.plan(program, fl.core.random.derive(0, np.arange(count)))
    return program.passes[0].geometry.windows[:, :, SOURCE][:, :, [START, LENGTH]].reshape(count, 4)


def documented_crop(height, width, draws):
    """RandomResizedCrop as torchvision describes it: ten attempts, and then the middle."""
    for _ in range(10):
        area, ratio = height * width * draws.uniform(0.08, 1), math.exp(draws.uniform(math.log(3 / 4), math.log(4 / 3)))
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return draws.randint(0, height - h), h, draws.randint(0, width - w), w
    h, w = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
    return (height - h) // 2, h, (width - w) // 2, w


@pytest.mark.parametrize(("height", "width"), [(375, 500), (500, 120), (20, 400), (3, 3)])
def test_random_crops_have_torchvisions_distribution(height, width):
    count, draws = 20_000, random.Random(0)
    found = crops_of(V.RandomResizedCrop(8), height, width, count)
    expected = np.array([documented_crop(height, width, draws) for _ in range(count)])
    for ours, theirs in zip(found.T, expected.T, strict=True):
        shares = [np.bincount(values, minlength=501).cumsum() / count for values in (ours, theirs)]
        assert gap(*shares) < 0.02  # Kolmogorov-Smirnov, at a level of 0.001


def test_flips_happen_as_often_as_asked():
    ramps = fl.from_arrays({"image": np.tile(np.arange(2, dtype=np.uint8), (4000, 1, 1))})
    (batch,) = ramps.map(V.RandomHorizontalFlip(0.3)).batch(4000)
    assert batch["image"][:, 0, 0].mean() == pytest.approx(0.3, abs=0.025)


def test_a_crop_clamps_its_taps_only_if_it_comes_before_the_resize():
    pixels = noise(60, 60)
    image, bilinear = Image.fromarray(pixels), Image.Resampling.BILINEAR
    assert (
        gap(apply([V.CenterCrop(30), V.Resize(10)], pixels), image.crop((15, 15, 45, 45)).resize((10, 10), bilinear))
        <= 1
    )
    assert (
        gap(apply([V.Resize(20), V.CenterCrop(10)], pixels), image.resize((20, 20), bilinear).crop((5, 5, 15, 15))) <= 1
    )


MODES = st.sampled_from(["constant", "edge", "reflect", "symmetric"])
OPS = st.one_of(
    st.builds(V.Resize, st.tuples(st.integers(5, 50), st.integers(5, 50)), st.sampled_from(["bilinear", "nearest"])),
    st.builds(V.Resize, st.integers(5, 40)),
    st.builds(V.CenterCrop, st.tuples(st.integers(5, 80), st.integers(5, 80))),
    st.builds(
        V.RandomResizedCrop,
        st.integers(5, 40),
        st.just((0.3, 1.0)),
        st.just((0.75, 1.3)),
        st.sampled_from(["bilinear", "bicubic"]),
    ),
    st.builds(V.RandomHorizontalFlip),
    st.builds(V.Rescale, st.just(0.5), st.sampled_from([0, 3])),
    st.builds(V.ToCHW),
    st.builds(V.RandomVerticalFlip),
    st.builds(V.Pad, st.integers(0, 9), st.sampled_from([0, 1]), MODES),
    st.builds(
        V.RandomCrop, st.integers(5, 70), st.sampled_from([None, 3]), st.just(True), st.sampled_from([0, 1]), MODES
    ),
    st.builds(V.Letterbox, st.integers(20, 50), st.sampled_from([0, 1])),
    st.builds(V.RandomAffine, st.just(30), interpolation=st.sampled_from(["nearest", "bilinear"])),
    st.builds(V.GaussianBlur, st.just(5)),
    st.builds(V.RandomErasing, value=st.sampled_from([0, "random"])),
    st.builds(V.RandomApply, st.sampled_from([[V.CenterCrop(70), V.Resize(31)], [V.Pad(3, padding_mode="edge")]])),
    st.builds(V.ToTensor),
)


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    files = [encode(picture(60 + 7 * n, 130 - 9 * n, n), quality=97, subsampling=n % 3) for n in range(6)]
    return fl.convert({"image": files, "label": range(6)}, tmp_path_factory.mktemp("photographs"))


@settings(max_examples=300)
@given(ops=st.lists(OPS, min_size=1, max_size=6))
@pytest.mark.slow
def test_fused_ops_equal_the_same_ops_one_by_one(photographs, ops):
    fused = apart = photographs.map(V.Decode())
    for op in ops:
        fused, apart = fused.map(op), apart.rename(image="apart").rename(apart="image").map(op)
    loaders = [dataset.loader(workers=0, seed=0) for dataset in (fused, apart)]
    for one, other in zip(*loaders, strict=True):
        assert one["image"].dtype == other["image"].dtype
        # A flip reverses the order of a resize's sums, which can tip an exact half the other way.
        may_tip = any(isinstance(op, V.RandomHorizontalFlip | V.RandomVerticalFlip) for op in ops)
        assert gap(one["image"], other["image"]) <= may_tip + 1e-3
        assert np.isclose(one["image"], other["image"], atol=1e-3).mean() > 0.9
    assert [len(loader.stats(show=False).stages) for loader in loaders] == [3, 4 + len({op.name for op in ops})]


def test_the_opening_example_gives_the_same_bytes_on_any_workers_and_from_any_source(photographs):
    def epochs(source, **options):
        loader = (
            source.repeat(7).shuffle().shard().map(TRAIN, on="image").batch(16, last="drop").loader(seed=1, **options)
        )
        return [batch["image"].tobytes() for _ in range(2) for batch in loader]

    expected = epochs(photographs, workers=0)
    assert len(set(expected)) == 4
    assert epochs(photographs, workers=1) == epochs(photographs, workers=8) == expected
    assert epochs(fl.from_items(list(photographs)), workers=2) == expected
    assert photographs.map(TRAIN).schema["image"] == fl.Field("float32", (3, 48, 48))


def test_evaluation_matches_pillow_on_real_photographs(shared, tmp_path):
    files = fl.convert(fl.open(shared / "images").take(60), tmp_path)
    resized = files.map([V.Decode(), V.Resize(256), V.CenterCrop(224), V.ToTensor(), V.Normalize(MEAN, STD)])
    for stored, sample in zip(files, resized, strict=True):
        image = Image.fromarray(pillow_rgb(stored["image"]))
        width, height = (int(256 * side / min(image.size)) for side in image.size)
        left, top = round((width - 224) / 2), round((height - 224) / 2)
        expected = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
        assert gap((sample["image"].transpose(1, 2, 0) * STD + MEAN) * 255, expected) < 1.001


def test_ops_fuse_across_maps_and_past_other_columns(photographs):
    loader = photographs.map(TRAIN[:2]).cast(label="int8").map(abs, on="label").map(TRAIN[2:]).batch(6).loader(seed=0)
    (batch,) = loader
    assert "Decode+RandomResizedCrop+RandomHorizontalFlip+ToTensor+Normalize" in loader.stats(show=False).stages
    assert np.array_equal(
        batch["image"],
        photographs.map(TRAIN[:2]).map(abs, on="label").map(TRAIN[2:]).batch(6).loader(seed=0).peek()["image"],
    )


def test_two_views_have_draws_of_their_own_and_paired_columns_share_theirs(photographs):
    crop = [V.Decode(), V.RandomResizedCrop(16)]
    (views,) = photographs.map(crop, on="image", into=["image", "other"]).batch(6).loader(seed=0)
    (twice,) = photographs.map(crop, into="a").map(crop, into="b").batch(6).loader(seed=0)
    (paired,) = photographs.map(bytes, on="image", into="copy").map(crop, on=["image", "copy"]).batch(6)
    assert np.array_equal(views["image"], twice["a"])
    assert np.array_equal(views["other"], twice["b"])
    assert not any(map(np.array_equal, twice["a"], twice["b"]))
    assert np.array_equal(paired["image"], paired["copy"])


def test_ops_run_after_batch_and_around_functions(photographs):
    before, after = photographs.map(TRAIN).batch(4).loader(seed=0), photographs.batch(4).map(TRAIN).loader(seed=0)
    assert all(np.array_equal(a["image"], b["image"]) for a, b in zip(before, after, strict=True))
    inverted = photographs.map([V.Decode(), lambda image: 255 - image, V.CenterCrop(8)])
    assert np.array_equal(inverted[2]["image"], 255 - photographs.map([V.Decode(), V.CenterCrop(8)])[2]["image"])
    (batch,) = photographs.map([V.Decode(), V.Resize(20)]).batch(6)
    assert [image.shape for image in batch["image"]][:2] == [(20, 43, 3), (20, 36, 3)]


def test_large_aligned_batches_are_streamed_to_memory_intact():
    images = np.stack([picture(200, 210, seed) for seed in range(3)])
    (batch,) = fl.from_arrays({"image": images}).map([V.CenterCrop((170, 160)), V.Rescale(1), V.ToCHW()]).batch(3)
    assert np.array_equal(batch["image"], images[:, 15:185, 25:185].transpose(0, 3, 1, 2))
