import colorsys
import io
import itertools
import math
import pickle

import numpy as np
import pytest
from helpers import encode, gap, noise, picture
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

import feedline as fl
from feedline import vision as V

SIDES = st.integers(5, 70)
CHANNELS = st.sampled_from([1, 3])
FILTERS = ["nearest", "bilinear", "bicubic"]
PHOTO = picture(61, 83)
PILLOWS_BLEND = Image.blend


def pillow(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def like(pixels, image):
    return np.asarray(image).reshape(image.height, image.width, pixels.shape[2])


def drawn(ops, pixels, count):
    """What `ops` make of one image, with `count` different draws."""
    (batch,) = fl.from_arrays({"image": np.stack([pixels] * count)}).map(ops).batch(count)
    return batch["image"]


@settings(max_examples=200)
@given(
    SIDES,
    SIDES,
    st.sampled_from([1, 3, 4]),
    st.lists(st.integers(0, 40), min_size=4, max_size=4),
    st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
    st.sampled_from(["uint8", "int32", "float32"]),
    st.booleans(),
)
def test_padding_matches_numpy(height, width, channels, padding, mode, dtype, flips):
    pixels, (left, top, right, bottom) = noise(height, width, channels).astype(dtype), padding
    options = {"constant_values": 7} if mode == "constant" else {}
    expected = np.pad(pixels, [(top, bottom), (left, right), (0, 0)], mode, **options)
    ops = V.Compose([V.Pad(padding, 7, mode), V.RandomHorizontalFlip(flips), V.RandomVerticalFlip(flips)])
    expected = expected[::-1, ::-1] if flips else expected
    assert np.array_equal(ops(pixels), expected)
    assert np.array_equal(V.Compose([ops, V.ToCHW()])(pixels), expected.transpose(2, 0, 1))


@pytest.mark.parametrize("options", [{"padding": 2}, {"padding": 2, "padding_mode": "reflect"}])
def test_a_random_crop_lands_evenly_on_every_place(options):
    pixels = noise(20, 21)
    padded = np.pad(pixels, [(2, 2), (2, 2), (0, 0)], options.get("padding_mode", "constant"))
    places = {padded[y : y + 20, x : x + 20].tobytes(): 0 for y in range(5) for x in range(6)}
    for crop in drawn(V.RandomCrop(20, **options), pixels, 3000):
        places[crop.tobytes()] += 1
    assert 60 < min(places.values()) <= max(places.values()) < 140


def test_a_small_image_is_cropped_only_if_it_may_be_padded():
    crops = drawn(V.RandomCrop(4, pad_if_needed=True, fill=9), np.ones((2, 4, 1), np.uint8), 50)
    assert {tuple(crop[:, 0, 0]) for crop in crops} == {(1, 1, 9, 9), (9, 1, 1, 9), (9, 9, 1, 1)}
    with pytest.raises(fl.DataError, match=r"record 0.*4x2 image.*pad_if_needed"):
        drawn(V.RandomCrop(4), np.ones((2, 4, 1), np.uint8), 1)


def test_letterbox_and_thumbnail():
    expected = Image.new("RGB", (48, 64), (114, 1, 2))
    expected.paste(pillow(PHOTO).resize((48, 35), Image.Resampling.BILINEAR), (0, 14))
    assert gap(V.Letterbox((64, 48), fill=(114, 1, 2))(PHOTO), expected) <= 1
    assert V.Thumbnail(40)(PHOTO).shape == (29, 40, 3)
    assert np.array_equal(V.Thumbnail(400)(PHOTO), PHOTO)


def assert_warps_alike(found, expected):
    """A pixel whose centre falls on a boundary may go either way."""
    assert found.shape == expected.shape
    assert (np.abs(found.astype(int) - expected) <= 1).mean() > 0.98


@settings(max_examples=150)
@given(
    st.integers(20, 70), st.integers(20, 70), CHANNELS, st.integers(-25, 25), st.sampled_from(FILTERS), st.booleans()
)
def test_rotation_matches_pillow(height, width, channels, turn, name, expand):
    pixels, degrees = noise(height, width, channels), turn * 7.1
    expected = pillow(pixels).rotate(degrees, Image.Resampling[name.upper()], expand, fillcolor=(9,) * channels)
    assert_warps_alike(V.RandomRotation((degrees, degrees), name, expand, fill=9)(pixels), like(pixels, expected))


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32", "float16"])
def test_right_angles_are_exact(dtype):
    assert np.array_equal(V.RandomRotation((90, 90), expand=True)(PHOTO.astype(dtype)), np.rot90(PHOTO))


@pytest.mark.parametrize("name", FILTERS)
def test_affine_shears_then_turns_and_zooms_about_the_centre(name):
    angle, shear, centre = math.radians(20), math.tan(math.radians(10)), np.array([30, 20])
    forward = 1.3 * np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    inverse = np.linalg.inv(forward @ [[1, 0], [shear, 1]] @ [[1, -shear], [0, 1]])
    matrix = np.column_stack([inverse, centre - inverse @ centre]).ravel().tolist()
    expected = pillow(PHOTO).transform((83, 61), Image.Transform.AFFINE, matrix, Image.Resampling[name.upper()])
    op = V.RandomAffine((20, 20), scale=(1.3, 1.3), shear=(10, 10, -10, -10), interpolation=name, center=(30, 20))
    assert_warps_alike(op(PHOTO), np.asarray(expected))


def test_affine_shifts_by_whole_pixels_within_its_share():
    dot = np.zeros((20, 40, 1), np.uint8)
    dot[10, 20] = 1
    _, ys, xs, _ = np.nonzero(drawn(V.RandomAffine(0, translate=(0.1, 0.05)), dot, 400))
    assert (set(xs - 20), set(ys - 10)) == (set(range(-4, 5)), {-1, 0, 1})


EDITS = {
    "brightness": (lambda f: V.ColorJitter(brightness=(f, f)), lambda i, f: ImageEnhance.Brightness(i).enhance(f)),
    "contrast": (lambda f: V.ColorJitter(contrast=(f, f)), lambda i, f: ImageEnhance.Contrast(i).enhance(f)),
    "saturation": (lambda f: V.ColorJitter(saturation=(f, f)), lambda i, f: ImageEnhance.Color(i).enhance(f)),
    "sharpness": (lambda f: V.RandomAdjustSharpness(f, 1), lambda i, f: ImageEnhance.Sharpness(i).enhance(f)),
    "solarize": (lambda f: V.RandomSolarize(int(f * 100), 1), lambda i, f: ImageOps.solarize(i, int(f * 100))),
    "posterize": (lambda f: V.RandomPosterize(int(f * 4), 1), lambda i, f: ImageOps.posterize(i, int(f * 4))),
    "invert": (lambda _: V.RandomInvert(1), lambda i, _: ImageOps.invert(i)),
    "autocontrast": (lambda _: V.RandomAutocontrast(1), lambda i, _: ImageOps.autocontrast(i)),
    "equalize": (lambda _: V.RandomEqualize(1), lambda i, _: ImageOps.equalize(i)),
    "grey": (lambda _: V.RandomGrayscale(1), lambda i, _: i.convert("L").convert(i.mode)),
}


@pytest.fixture(scope="module")
def blend_rounds_down():
    """Pillow rounds a blend down before 13.1, as torchvision does on tensors, and to the nearest level from then on."""

    def blend(first, second, factor):
        base, value = np.asarray(first, np.float32), np.asarray(second, np.float32)
        return Image.fromarray((base + np.float32(factor) * (value - base)).clip(0, 255).astype(np.uint8))

    with pytest.MonkeyPatch.context() as patch:
        if Image.blend(Image.new("L", (1, 1), 0), Image.new("L", (1, 1), 1), 0.9).getpixel((0, 0)):
            patch.setattr(Image, "blend", blend)
        yield


@pytest.mark.usefixtures("blend_rounds_down")
@pytest.mark.parametrize("name", EDITS)
@settings(max_examples=40)
@given(height=SIDES, width=SIDES, channels=CHANNELS, factor=st.floats(0.25, 2))
def test_colour_ops_equal_pillows(name, height, width, channels, factor):
    (op, reference), pixels = EDITS[name], noise(height, width, channels) // 2 + 30
    assert gap(op(factor)(pixels), like(pixels, reference(pillow(pixels), factor))) <= (name == "autocontrast")


@pytest.mark.parametrize("factor", [0.3, 0.5, 1.7])
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "sharpness"])
def test_blends_are_within_a_level_of_any_pillows(name, factor, monkeypatch):
    monkeypatch.setattr(Image, "blend", PILLOWS_BLEND)
    op, reference = EDITS[name]
    assert gap(op(factor)(PHOTO), like(PHOTO, reference(pillow(PHOTO), factor))) <= 1


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize("name", sorted(EDITS.keys() - {"solarize"}))
def test_colour_ops_take_floats_in_either_layout(name, dtype):
    op, floats = EDITS[name][0](1.4), (PHOTO / 255).astype(dtype)
    assert op(floats).dtype == dtype
    assert np.quantile(np.abs(op(floats).astype(float) * 255 - op(PHOTO)), 0.9) < 1.6
    assert np.array_equal(op(floats.transpose(2, 0, 1)), op(floats).transpose(2, 0, 1))


@pytest.mark.parametrize("turn", [-0.5, -0.1, 0.03, 0.4])
def test_hue_matches_colorsys(turn):
    pixels = noise(16, 33)
    pixels[0, :3] = [[0] * 3, [255] * 3, [255, 255, 0]]
    hsv = (colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(-1, 3) / 255)
    expected = np.reshape([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv], pixels.shape)
    assert gap(V.ColorJitter(hue=(turn, turn))(pixels), expected * 255) < 0.501
    assert gap(V.ColorJitter(hue=(turn, turn))(pixels / 255), expected) < 1e-5


@pytest.mark.usefixtures("blend_rounds_down")
def test_jitter_takes_its_changes_in_every_order():
    factors = {"brightness": 1.7, "contrast": 0.5, "saturation": 1.9}
    expected = set()
    for order in itertools.permutations(factors):
        image = pillow(PHOTO)
        for name in order:
            image = EDITS[name][1](image, factors[name])
        expected.add(image.tobytes())
    jitter = V.ColorJitter(**{name: (factor, factor) for name, factor in factors.items()})
    assert {image.tobytes() for image in drawn(jitter, PHOTO, 80)} == expected
    levels = drawn(V.ColorJitter(0.4), np.full((1, 1, 3), 100, np.uint8), 2000)
    assert (levels.min(), levels.max()) == (60, 139)


def test_grayscale_changes_the_channel_count():
    luma = np.asarray(pillow(PHOTO).convert("L"))[..., None]
    assert np.array_equal(V.Grayscale()(PHOTO), luma)
    assert np.array_equal(V.Grayscale(3)(PHOTO), luma.repeat(3, axis=2))
    assert np.array_equal(V.Grayscale(3)(luma[..., 0]), luma.repeat(3, axis=2))


@settings(max_examples=100)
@given(st.integers(1, 70), st.integers(1, 70), CHANNELS, st.sampled_from([(3, 3), (23, 23), (9, 1)]), st.floats(0.1, 4))
def test_blur_matches_scipy(height, width, channels, kernel, sigma):
    from scipy.ndimage import gaussian_filter

    pixels, radius = noise(height, width, channels), (kernel[1] // 2, kernel[0] // 2)
    expected = gaussian_filter(pixels.astype(float), sigma, mode="mirror", radius=radius, axes=(0, 1))
    blur = V.Compose([V.ToHWC(old_layout="HWC"), V.GaussianBlur(kernel, sigma)])
    assert gap(blur(pixels), expected) < 0.501
    assert gap(blur(pixels.astype(np.float32)), expected) < 1e-3


def test_erasing_fills_one_box_of_the_right_share_after_normalising():
    ops = [V.ToTensor(), V.Normalize([0.5] * 3, [0.5] * 3), V.RandomErasing(0.7, value=(5, 6, 7))]
    images = drawn(ops, PHOTO, 1000)
    erased = images[:, 0] == 5
    shares = erased.mean(axis=(1, 2))
    assert np.array_equal(erased, images[:, 2] == 7)
    assert np.array_equal(erased, erased.any(axis=1)[:, None] & erased.any(axis=2)[..., None])
    assert (shares > 0).mean() == pytest.approx(0.7, abs=0.04)
    assert (shares[shares > 0].min(), shares.max()) == pytest.approx((0.02, 0.33), abs=0.01)
    speckled = drawn(V.RandomErasing(1, value="random"), np.zeros((40, 40, 3), np.float32), 20)
    assert speckled[speckled != 0].std() == pytest.approx(1, abs=0.05)


def policy_changes(image, shear, shifts, degrees, factor, bits, threshold):
    """Every change that a policy may make at one magnitude, by Pillow."""

    def warped(*matrix):
        return image.transform(image.size, Image.Transform.AFFINE, matrix)

    changes = [image, ImageOps.posterize(image, bits), ImageOps.solarize(image, threshold)]
    changes += [ImageOps.autocontrast(image), ImageOps.equalize(image)]
    for sign in (1, -1):
        changes += [warped(1, sign * shear, 0, 0, 1, 0), warped(1, 0, 0, sign * shear, 1, 0)]
        changes += [warped(1, 0, sign * shifts[0], 0, 1, 0), warped(1, 0, 0, 0, 1, sign * shifts[1])]
        changes.append(image.rotate(sign * degrees))
        kinds = (ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness)
        changes += [kind(image).enhance(1 + sign * factor) for kind in kinds]
    return np.stack(changes)


@pytest.mark.usefixtures("blend_rounds_down")
@pytest.mark.parametrize(
    ("policy", "magnitudes"),
    [
        (V.RandAugment(1), [(0.09, (8, 5), 9, 0.27, 7, 178.5)]),
        (V.TrivialAugmentWide(2), [(0.99, (32, 32), 135, 0.99, 2, 0), (0, (0, 0), 0, 0, 8, 255)]),
    ],
)
def test_policies_make_torchvisions_changes(policy, magnitudes):
    pixels = noise(41, 59) // 2 + 70
    changes = np.unique(np.concatenate([policy_changes(pillow(pixels), *at) for at in magnitudes]), axis=0)
    likeness = np.array([(changes == image).mean(axis=(1, 2, 3)) for image in drawn(policy, pixels, 500)])
    assert likeness.max(axis=1).min() > 0.95
    assert len(set(likeness.argmax(axis=1))) == len(changes)


def test_apply_and_choice_follow_their_chances_and_fix_the_size_where_they_can():
    black = np.zeros((8, 8, 3), np.uint8)
    assert drawn(V.RandomApply([V.RandomInvert(1)], 0.2), black, 3000).mean() == pytest.approx(51, abs=6)
    options = [V.Pad(1, 10), [V.Resize(8), V.Pad(1, 20)], V.RandomApply([V.RandomInvert(1)], 1)]
    corners = [image[0, 0, 0] for image in drawn(V.RandomChoice(options, [1, 2, 7]), black, 3000)]
    assert [corners.count(level) / 3000 for level in (10, 20, 255)] == pytest.approx([0.1, 0.2, 0.7], abs=0.03)
    assert drawn(V.RandomChoice(options[:2]), black, 3).shape == (3, 10, 10, 3)
    assert isinstance(drawn(V.RandomApply([V.Pad(1)], 1), black, 3), fl.Ragged)


@pytest.mark.parametrize("resizes", [True, False])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@pytest.mark.parametrize("layout", [V.ToCHW(), V.ToHWC()])
def test_every_type_in_either_layout(resizes, dtype, layout):
    geometry = V.Resize((33, 47)) if resizes else V.CenterCrop((70, 47))
    expected = geometry(PHOTO) / (1 if dtype == "uint8" else 255)
    found = V.Compose([geometry, V.ToDtype(dtype, scale=True), layout])(PHOTO)
    assert found.dtype == dtype
    assert gap(found, expected.transpose(2, 0, 1) if isinstance(layout, V.ToCHW) else expected) < 3e-4
    assert np.array_equal(V.Compose([V.ToDtype(np.uint8, scale=True), V.ToHWC()])(found), geometry(PHOTO))


def test_half_floats_stay_half_through_normalize():
    found = V.Compose([V.ToDtype(np.float16, scale=True), V.Normalize([0.5], [0.25])])(PHOTO)
    assert np.array_equal(found, (PHOTO / 255 * 4 - 2).astype(np.float16))


def test_ops_called_alone_take_a_seed_and_leave_their_input_alone():
    ops, pixels = V.Compose([V.RandomInvert(1), V.RandomErasing(1), V.RandomResizedCrop(9), abs]), PHOTO.copy()
    assert np.array_equal(ops(pixels, rng=1), pickle.loads(pickle.dumps(ops))(pillow(pixels), rng=1))
    assert not np.array_equal(ops(pixels, rng=1), ops(pixels, rng=2))
    assert np.array_equal(pixels, PHOTO)
    with pytest.raises(fl.DataError, match="not an image"):
        V.Decode()(b"text")


def test_encode_writes_what_pillow_reads():
    assert np.array_equal(Image.open(io.BytesIO(V.Encode("png")(V.ToCHW()(PHOTO)))), PHOTO)
    theirs = Image.open(io.BytesIO(encode(PHOTO, quality=80, subsampling=2)))
    ours = Image.open(io.BytesIO(V.Encode(quality=80)(PHOTO)))
    assert (ours.quantization, ours.layer) == (theirs.quantization, theirs.layer)
    assert np.abs(np.asarray(ours, int) - PHOTO).mean() < 1.02 * np.abs(np.asarray(theirs, int) - PHOTO).mean()
    assert Image.open(io.BytesIO(V.Encode()(PHOTO[..., 0]))).mode == "L"


@pytest.mark.parametrize("form", ["array", "list", "ragged"])
def test_a_clip_gets_one_draw(form):
    ops = [V.RandomResizedCrop(16), V.RandAugment(), V.ColorJitter(0.5), V.ToTensor(), V.RandomErasing()]
    clips = np.stack([[picture(30, 40, 3 * clip + frame) for frame in range(3)] for clip in range(5)])
    column = {"array": clips, "list": list(clips), "ragged": fl.Ragged.from_rows(clips, 3)}[form]
    videos = fl.from_arrays({"video": column})
    videos = videos.map(np.array, on="video") if form == "list" else videos
    (batch,) = videos.map(ops, on="video").batch(5).loader(seed=0)
    assert batch["video"].shape == (5, 3, 3, 16, 16)
    for frame in range(3):
        images = fl.from_arrays({"image": clips[:, frame]}).map([np.array] * (form == "list") + ops)
        (frames,) = images.batch(5).loader(seed=0)
        assert np.array_equal(batch["video"][:, frame], frames["image"])


def test_an_albumentations_pipeline_fits_between_ops(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    albumentations = pytest.importorskip("albumentations")
    theirs = albumentations.Compose([albumentations.Transpose(p=1), albumentations.InvertImg(p=1)])
    ops = [V.Decode(), V.CenterCrop((20, 30)), lambda image: theirs(image=image)["image"], V.Pad(1), V.ToCHW()]
    (batch,) = fl.from_arrays({"image": [encode(PHOTO, "PNG")] * 2}).map(ops).batch(2)
    assert np.array_equal(batch["image"][1, :, 1:-1, 1:-1], 255 - PHOTO[20:40, 26:56].transpose(2, 1, 0))


MIXED = fl.from_arrays(
    {"image": np.arange(0, 240, 30, np.uint8)[:, None, None, None] * np.ones((9, 11, 3), np.uint8), "label": range(8)}
)


@pytest.mark.parametrize("before", [[], [V.ToTensor(), V.Rescale(255)]])
@pytest.mark.parametrize(
    "mixer",
    [
        V.MixUp(num_classes=8),
        V.CutMix(num_classes=8),
        V.RandomApply([V.RandomChoice([V.CutMix(num_classes=8), V.MixUp(alpha=0.2, num_classes=8)])], 0.8),
    ],
)
def test_mixed_labels_say_what_each_image_is_made_of(before, mixer):
    kept = []
    for batch in MIXED.repeat(200).map([V.ToHWC(), *before]).batch(4).map(mixer):
        assert gap(batch["image"].mean(axis=(1, 2, 3)), batch["label"] @ np.arange(0, 240, 30)) < 0.51
        assert gap(batch["label"].sum(axis=1), np.ones(4)) < 1e-6
        kept.append(batch["label"][1, [1, 5]].sum())
    assert np.ptp(kept) > 0.7
    if isinstance(mixer, V.MixUp):
        assert np.mean(kept) == pytest.approx(0.5, abs=0.05)


def test_mixing_takes_other_names_and_runs_alone():
    renamed = MIXED.rename(image="x", label="y").batch(8).map(V.CutMix(num_classes=8), on=["x", "y"])
    (batch,) = MIXED.batch(8).map(V.CutMix(num_classes=8)).loader(seed=0)
    assert np.array_equal(renamed.loader(seed=0).peek()["y"], batch["label"])
    assert gap(V.MixUp()(batch)["label"].sum(axis=0), np.ones(8)) < 1e-6


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: MIXED.map(V.MixUp(num_classes=8)), "after batch"),
        (lambda: MIXED.batch(8).map(V.MixUp()), "num_classes"),
        (lambda: MIXED.batch(8).map(V.CutMix(num_classes=7)), "reach from 0 to 7"),
        (lambda: MIXED.map([V.ToTensor(), V.Normalize([0.5], [0.5]), V.ColorJitter(0.1)]), "before Normalize"),
        (lambda: MIXED.map([V.Rescale(1), V.ColorJitter(0.1)]), "from 0 to 1"),
        (lambda: MIXED.map([V.ToTensor(), V.RandomSolarize(128)]), "divide it by 255"),
        (lambda: MIXED.map(V.RandomApply([V.ToTensor()])), "every image"),
        (lambda: MIXED.map(V.RandomApply([V.Grayscale()])), "every image"),
        (lambda: MIXED.map(V.Pad(1, fill=-1)), "cannot hold"),
        (lambda: MIXED.map(V.Pad(1, fill=(1, 2))), "2 values"),
        (lambda: MIXED.map([V.ToTensor(), V.Encode()]), "uint8"),
        (lambda: V.RandomApply([V.Decode()]), "on decoded images"),
        (lambda: V.ColorJitter(hue=0.6), "hue"),
        (lambda: V.GaussianBlur(4), "odd"),
        (lambda: V.RandAugment(magnitude=31), "below"),
        (lambda: V.RandomAffine(0, shear=90), "shear"),
        (lambda: V.Pad((1, 2, 3)), "1, 2 or 4"),
        (lambda: V.ToDtype("int8"), "float16"),
    ],
)
def test_mistakes_raise_with_their_fix(mistake, fix):
    with pytest.raises(fl.UsageError, match=fix):
        list(mistake())


@pytest.mark.parametrize("mixer", [V.MixUp, V.CutMix])
def test_a_teachers_outputs_are_mixed_as_the_labels_are(mixer):
    columns = {"image": np.zeros((4, 16, 16, 3), np.uint8), "label": np.arange(4), "teacher": np.eye(4, dtype="f4") * 3}
    (batch,) = fl.from_arrays(columns).batch(4).map(mixer(num_classes=4), on=list(columns)).loader(seed=1)
    assert batch["label"].max() < 1
    assert np.allclose(batch["teacher"], batch["label"] * 3)
