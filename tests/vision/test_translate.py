"""torchvision's and timm's transforms as ops, and within `map`. The reference is always the transform itself."""

import random
import sys

import numpy as np
import pytest
from helpers import encode, gap, picture, pillow_rgb
from PIL import Image

import feedline as fl
from feedline import vision as V

torch = pytest.importorskip("torch")
v1 = pytest.importorskip("torchvision.transforms")
timm_data = pytest.importorskip("timm.data")

from torchvision import tv_tensors  # noqa: E402
from torchvision.models import ResNet18_Weights  # noqa: E402
from torchvision.transforms import v2  # noqa: E402

from feedline.vision.translate.recognise import NotNative  # noqa: E402
from feedline.vision.translate.table import Form, translated  # noqa: E402

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PICTURES = [picture(*size, seed=seed) for seed, size in enumerate([(45, 61), (120, 38), (21, 26)])]
BICUBIC, BILINEAR, NEAREST = (v1.InterpolationMode(name) for name in ("bicubic", "bilinear", "nearest"))
#: One level, in pixels from 0 to 1 and in normalised ones.
UNIT, NORMALISED = 1.001 / 255, 1.001 / 255 / min(STD)


def floats():
    return [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def as_array(value):
    return (
        np.asarray(value).reshape(value.height, value.width, -1)
        if isinstance(value, Image.Image)
        else np.asarray(value)
    )


def natively(transform, images):
    ops, _ = translated(transform, Form())
    return mapped(ops, images)


def mapped(steps, images, seed=0, workers=0, **options):
    rows = fl.from_items([{"image": image} for image in images]).map(steps, **options)
    return [row["image"] for row in rows.loader(workers=workers, seed=seed)]


def fixed(T):
    """Transforms with one outcome, which both versions have."""
    return [
        T.Resize(24),
        T.Resize(30, BICUBIC),
        T.Resize((50, 20), NEAREST),
        T.Resize(30, v1.InterpolationMode.LANCZOS),
        T.Resize([30], max_size=40),
        T.Resize(16, antialias=False),
        T.CenterCrop((30, 41)),
        T.Pad((1, 2, 3, 4), fill=9),
        T.Pad(3, fill=100.7),
        T.Pad((2, 5), padding_mode="reflect"),
        T.Pad(-3),
        T.Compose([T.Compose([T.CenterCrop(20)]), T.RandomCrop((26, 24), padding=(1, 2, 3, 4), fill=7)]),
        T.RandomHorizontalFlip(1),
        T.RandomVerticalFlip(1),
        T.RandomRotation((20, 20), BILINEAR, expand=True, fill=50),
        T.RandomAffine((10, 10), scale=(1.2, 1.2), shear=(5, 5, 9, 9), interpolation=BILINEAR, center=(9, 4)),
        T.ColorJitter(contrast=(1.3, 1.3)),
        T.Grayscale(),
        T.Grayscale(3),
        T.RandomGrayscale(1),
        T.RandomInvert(1),
        T.RandomSolarize(100, 1),
        T.RandomPosterize(3, 1),
        T.RandomAdjustSharpness(2, 1),
        T.RandomAutocontrast(1),
        T.RandomEqualize(1),
        T.GaussianBlur((3, 7), 1.5),
        T.RandomApply(torch.nn.ModuleList([T.CenterCrop(9)]), 1),
        T.RandomChoice([T.CenterCrop(9), T.CenterCrop(5)], [0, 1]),
        torch.nn.Sequential(T.Resize(24), T.CenterCrop(20)),
    ]


@pytest.mark.filterwarnings("ignore:Anti-alias")
@pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("given", ["PIL", "uint8", "float"])
def test_fixed_transforms_are_within_a_level(T, given):
    before = {"PIL": [], "uint8": [T.PILToTensor()], "float": [T.PILToTensor(), T.ConvertImageDtype(torch.float32)]}
    refused = []
    for transform in fixed(T):
        whole = T.Compose([*before[given], transform])
        try:
            results = natively(whole, PICTURES)
        except NotNative:
            refused.append(type(transform).__name__)
            continue
        for result, image in zip(results, PICTURES, strict=True):
            expected = as_array(whole(Image.fromarray(image)))
            assert result.dtype == expected.dtype, transform
            assert gap(result, expected) <= (UNIT if given == "float" else 1), transform
    allowed = {"Resize", "RandomRotation", "RandomAffine"} if given != "PIL" else set()
    assert set(refused) <= allowed | (
        {"RandomSolarize", "RandomPosterize", "RandomEqualize"} if given == "float" else set()
    )


def test_warps_of_tensors_differ_only_where_a_centre_falls_on_a_boundary():
    for T in (v1, v2):
        for warp in (
            T.RandomRotation((20, 20), fill=9),
            T.RandomAffine((10, 10), scale=(1.2, 1.2), shear=(5, 5, 9, 9)),
        ):
            whole = T.Compose([T.PILToTensor(), warp])
            (result,) = natively(whole, PICTURES[:1])
            assert (result != whole(Image.fromarray(PICTURES[0])).numpy()).mean() < 0.005


def evaluation_recipes():
    yield v1.Compose([v1.Resize(32), v1.CenterCrop(28), v1.ToTensor(), v1.Normalize(MEAN, STD)])
    yield v1.Compose([v1.Grayscale(), v1.ToTensor(), v1.Normalize(0.5, 0.25), v1.Resize(20, BICUBIC)])
    yield v2.Compose([v2.ToImage(), v2.Resize(32), v2.RGB(), *floats(), v2.Normalize(MEAN, STD), v2.ToPureTensor()])
    yield v2.Compose([v2.Grayscale(), v2.RGB(), v2.PILToTensor(), v2.ToPILImage(), *floats()])
    yield v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize(MEAN, STD)])
    yield ResNet18_Weights.DEFAULT.transforms(crop_size=28, resize_size=32)
    for options in ({}, {"crop_mode": "squash"}, {"crop_mode": "border"}, {"crop_border_pixels": 2}):
        yield timm_data.create_transform(28, interpolation="bicubic", **options)
    yield timm_data.create_transform((3, 24, 32), use_prefetcher=True)
    yield timm_data.create_transform(28, is_training=True, no_aug=True)


@pytest.mark.parametrize("recipe", list(evaluation_recipes()))
def test_recipes_for_evaluation(recipe):
    files = [encode(image, "PNG") for image in PICTURES]
    for results in (natively(recipe, PICTURES), mapped(recipe, files), mapped([V.Decode(), recipe], files)):
        for result, image in zip(results, PICTURES, strict=True):
            expected = recipe(Image.fromarray(image)).numpy()
            assert result.dtype == expected.dtype
            assert gap(result, expected) <= (1 if result.dtype == np.uint8 else NORMALISED)


def training_recipes():
    for T in (v1, v2):
        tail = [T.PILToTensor(), T.ConvertImageDtype(torch.float32)]
        yield T.Compose([T.RandomResizedCrop(16, (0.2, 0.6), (0.5, 1)), T.RandomHorizontalFlip(0.2), *tail])
        yield T.Compose(
            [T.RandomCrop((60, 30), (0, 3, 9, 1), True, fill=200), *tail, T.RandomErasing(0.7, value="random")]
        )
        yield T.Compose([T.RandomApply([T.ColorJitter(0.6, 0.4, 0.4, 0.1)], 0.7), T.RandAugment(3, 20), *tail])
        yield T.Compose([T.AutoAugment(v1.AutoAugmentPolicy.CIFAR10, BILINEAR, 99), *tail])
    yield v2.Compose(
        [v2.RandomShortestSize([20, 30]), v2.RandomZoomOut(9), v2.CenterCrop(32), v2.TrivialAugmentWide(), *floats()]
    )
    for options in (
        {"interpolation": "random"},
        {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.5, "re_mode": "pixel", "re_count": 2},
        {"auto_augment": "original-mstd0.5", "re_prob": 0.5, "re_mode": "rand", "interpolation": "bicubic"},
        {"auto_augment": "3a", "train_crop_mode": "rkrc", "scale": (0.5, 3)},
        {"train_crop_mode": "rkrr", "scale": (0.5, 3), "color_jitter_prob": 0.5, "grayscale_prob": 0.3, "vflip": 0.5},
    ):
        yield timm_data.create_transform(24, is_training=True, **options)


@pytest.mark.parametrize("recipe", list(training_recipes()))
def test_recipes_for_training_have_the_same_distributions(recipe):
    def statistics(images):
        pixels = np.stack(images)
        rows = pixels.shape[2] // 3
        corner, change = pixels[:, 0, :rows, :rows], np.abs(np.diff(pixels, axis=3))
        return np.stack([pixels.mean((1, 2, 3)), pixels.std((1, 2, 3)), corner.mean((1, 2)), change.mean((1, 2, 3))])

    count, image = 300, Image.fromarray(PICTURES[0])
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    theirs = statistics([recipe(image).numpy() for _ in range(count)])
    ours = statistics(natively(recipe, [PICTURES[0]] * count))
    for one, other in zip(ours, theirs, strict=True):
        # Kolmogorov and Smirnov's distance, which ignores differences of a level.
        edges = np.sort(np.append(one, other))
        below = [[np.sort(sample).searchsorted(edges + slack) for slack in (-UNIT, UNIT)] for sample in (one, other)]
        assert max((below[0][0] - below[1][1]).max(), (below[1][0] - below[0][1]).max()) / count < 0.16


class Mirror(v1.CenterCrop):
    def forward(self, image):
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def changed(transform, **attributes):
    vars(transform).update(attributes)
    return transform


def test_what_is_not_exactly_known_is_not_translated(monkeypatch):
    hooked = v2.CenterCrop(4)
    hooked.register_forward_hook(lambda module, inputs, output: output)
    monkeypatch.setattr(v1.RandomInvert, "forward", lambda self, image: image)
    for transform, cause in [
        (Mirror(4), "subclass of CenterCrop"),
        (hooked, "hook"),
        (v1.RandomInvert(), "replaced"),
        (changed(v1.RandomCrop(4), get_params=lambda *_: (0, 0, 4, 4)), "replaced"),
        (changed(v2.RandomResizedCrop(4), ratio=(1, 1)), "ratio"),
        (changed(v1.Resize(4), size="large"), "settings"),
        (v1.Lambda(abs), "Lambda"),
        (v2.ToDtype(torch.float32), "PIL"),
        (v2.Compose([v2.ToImage(), v2.Resize(4, NEAREST)]), "nearest"),
        (v2.Compose([v2.ToImage(), v2.RandomErasing(value="random")]), "noise"),
        (v2.Compose([*floats(), v2.Normalize(MEAN, STD), v2.ColorJitter(0.5)]), "scale"),
        (v2.RandomApply([v2.Grayscale()]), "channels"),
        (timm_data.create_transform(24, is_training=True, auto_augment="augmix-m3"), "AugMix"),
    ]:
        with pytest.raises(NotNative, match=cause):
            translated(transform, Form())


# Within `map`


def plan_of(dataset):
    return [stage.name for stage in dataset._pipeline.plan.stages]


def test_transforms_fuse_with_ops_on_either_side():
    files = fl.from_items([{"image": encode(PICTURES[0])}])
    chain = files.map(V.Decode()).map(v1.Compose([v1.CenterCrop(20), v1.Grayscale()])).map(V.ToTensor())
    assert plan_of(chain) == ["Decode+CenterCrop+Grayscale+ToTensor"]
    assert chain[0]["image"].shape == (1, 20, 20)


def test_no_v2_transform_is_skipped_among_ops():
    image, crop = PICTURES[0], V.CenterCrop(16)(PICTURES[0])
    unit = crop.astype(np.float32) / 255
    for steps, expected in [
        ([v2.RandomHorizontalFlip(1)], crop[:, ::-1]),
        ([V.ToTensor(), v2.Normalize([0.5] * 3, [0.25] * 3)], (unit.transpose(2, 0, 1) - 0.5) * 4),
        ([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)], (unit - 0.5) * 4),
        ([v2.ToDtype(torch.float64, scale=True), v2.RandomVerticalFlip(1), V.ToCHW()], unit[::-1].transpose(2, 0, 1)),
        ([v2.Lambda(lambda pil: pil.rotate(180)), V.RandomInvert(1)], 255 - crop[::-1, ::-1]),
        (
            [Mirror(1), v1.ToPILImage(), v1.ToTensor(), v1.Lambda(lambda x: x.flip(0))],
            unit[:, ::-1, ::-1].transpose(2, 0, 1),
        ),
        ([v1.ToPILImage(), v1.ToTensor(), lambda tensor: tensor.movedim(-3, -1).numpy()], unit),
        ([v2.ToImage(), v2.Lambda(lambda x: x // 2, tv_tensors.Image)], crop.transpose(2, 0, 1) // 2),
    ]:
        for on in (None, "image"):
            assert gap(mapped([V.CenterCrop(16), *steps], [image], on=on)[0], expected) < 1e-5, steps
        (batch,) = fl.from_arrays({"image": np.stack([crop] * 2)}).batch(2).map(steps)
        assert isinstance(batch["image"], np.ndarray)
        assert gap(batch["image"], [expected] * 2) < 1e-5, steps


def test_files_are_not_turned_and_pil_images_keep_their_modes():
    exif = Image.Exif()
    exif[0x112] = 6
    file = encode(PICTURES[0], exif=exif)
    assert gap(mapped(v2.Identity(), [file])[0], pillow_rgb(file)) == 0
    images = [Image.fromarray(PICTURES[0]).convert(mode) for mode in ("RGB", "L", "P", "RGBA", "RGB")]
    recipe = v1.Compose([v1.Resize((10, 10)), v1.PILToTensor()])
    for result, image in zip(mapped(recipe, images), images, strict=True):
        assert gap(result, recipe(image)) <= 1


def test_bfloat16_is_left_to_the_loader():
    with pytest.raises(fl.UsageError, match='dtype="bfloat16"'):
        mapped([v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True)], PICTURES)


def test_several_crops_are_stacked():
    (batch,) = fl.from_arrays({"image": np.stack([PICTURES[0]] * 2)}).map(v1.FiveCrop(8)).batch(2)
    assert gap(batch["image"][1], list(map(np.asarray, v1.FiveCrop(8)(Image.fromarray(PICTURES[0]))))) == 0


def called_random_transforms():
    augmix = timm_data.auto_augment.augment_and_mix_transform("augmix-m5", {"translate_const": 5})
    return [v2.RandomPerspective(p=1), v2.Compose([*floats(), v2.GaussianNoise()]), augmix]


@pytest.mark.parametrize("transform", called_random_transforms())
def test_called_transforms_follow_the_seed_and_leave_the_global_generators(transform):
    images = [PICTURES[2]] * 8
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tobytes()
    first = np.stack(mapped(transform, images))
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (random.getstate(), np.random.get_state()[1].tobytes())
    assert len({image.tobytes() for image in first}) == len(images)
    assert gap(first, mapped(transform, images, workers=3)) == 0
    assert gap(first, mapped(transform, images, seed=1)) > 0


@pytest.mark.slow
def test_processes_draw_as_threads_do():
    rows = fl.from_arrays({"image": np.stack([PICTURES[2]] * 8)}).map(v2.RandomPerspective(p=1)).batch(2)
    with rows.loader(workers=1, seed=0, processes=True) as loader:
        assert gap([batch["image"] for batch in loader], [batch["image"] for batch in rows.loader(seed=0)]) == 0


def test_only_fixed_transforms_can_be_cached():
    rows = fl.from_items([{"image": PICTURES[0]}])
    assert rows.map(v1.Compose([v1.Resize((8, 8)), v1.ToTensor()])).cache()[0]["image"].shape == (3, 8, 8)
    with pytest.raises(fl.UsageError, match="random"):
        rows.map(v1.RandomPerspective()).cache()


def test_masks_and_boxes_move_as_in_torchvision_or_are_refused():
    mask = (PICTURES[0][..., 0] // 64).astype(np.uint8)
    boxes = np.float32([[0, 0, 5, 5], [20, 12, 40, 30]])
    sample = {"image": encode(PICTURES[0], "PNG"), "mask": encode(mask, "PNG"), "boxes": boxes, "labels": [3, 4]}
    rows = fl.from_items([sample | {"iscrowd": [0, 1]}])
    recipe = v2.Compose(
        [v2.CenterCrop(30), v2.Resize(17), v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes(), *floats()]
    )
    theirs = recipe(
        {
            "image": Image.fromarray(PICTURES[0]),
            "mask": tv_tensors.Mask(mask),
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=mask.shape),
            "labels": torch.tensor([3, 4]),
        }
    )
    ours = rows.map(recipe, on=["image", "mask", "boxes"])[0]
    assert [gap(ours[name], theirs[name]) for name in theirs] == [0] * 4
    assert list(ours["iscrowd"]) == [1]
    recoloured = rows.map([V.Decode(), V.CenterCrop(30), v1.RandomInvert(1)], on=["image", "mask", "boxes"])[0]
    assert gap(recoloured["mask"], V.CenterCrop(30)(mask)) == 0
    with pytest.raises(fl.UsageError, match="no longer match"):
        rows.map(recipe)
    with pytest.raises(fl.UsageError, match="cannot move masks"):
        rows.map(v1.CenterCrop(8), on=["image", "mask", "boxes"])[0]
    with pytest.raises(fl.UsageError, match="blend"):
        fl.from_items([{"mask": mask}]).map(v2.Resize(8), on="mask")[0]


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize("format", ["XYXY", "XYWH"])
def test_boxes_keep_their_format_from_one_transform_to_the_next(format, is_file):
    boxes = tv_tensors.BoundingBoxes([[2.0, 3, 9, 8], [20, 12, 30, 30]], format=format, canvas_size=(45, 61))
    image = Image.fromarray(PICTURES[0])
    rows = fl.from_items([{"image": encode(PICTURES[0], "PNG") if is_file else image, "boxes": boxes}])
    convert, flip = v2.ConvertBoundingBoxFormat("CXCYWH"), v2.RandomHorizontalFlip(1)
    for recipe in (v2.Compose([convert, flip, v2.Pad(3)]), v2.Compose([v2.RandomInvert(1), v2.Pad(3), flip, convert])):
        assert gap(rows.map(recipe, on=["image", "boxes"])[0]["boxes"], recipe(image, boxes)[1]) == 0
    for later in (flip, V.RandomHorizontalFlip()):
        with pytest.raises(fl.UsageError, match="converted to cxcywh"):
            rows.map(convert, on=["image", "boxes"]).map(later, on=["image", "boxes"])


def test_a_target_in_a_dict_is_not_left_behind():
    rows = fl.from_items([{"image": PICTURES[0], "target": {"boxes": [[0, 0, 5, 5]]}}])
    for on in (None, ["image", "target"]):
        with pytest.raises(fl.UsageError, match="'target' would no longer match"):
            rows.map(v2.RandomHorizontalFlip(), on=on)[0]


def test_paired_images_share_their_draws_whatever_their_types():
    images = np.stack([PICTURES[0]] * 8)
    pairs = fl.from_arrays({"image": images, "depth": images[..., 0].astype(np.int32)})
    (batch,) = pairs.map([v2.RandomCrop(9), v2.RandomHorizontalFlip()], on=["image", "depth"]).batch(8)
    assert gap(batch["image"][..., 0], batch["depth"]) == 0
    assert len(np.unique(batch["image"], axis=0)) == 8


def test_mixup_and_cutmix_mix_batches():
    rows = fl.from_arrays(
        {"image": np.eye(4, dtype=np.float32)[:, :, None, None].repeat(8, 2).repeat(8, 3), "label": np.arange(4)}
    )
    for mixer in (v2.MixUp(num_classes=4), v2.RandomChoice([v2.CutMix(num_classes=4), v2.MixUp(num_classes=4)])):
        (batch,) = rows.batch(4).map(mixer)
        assert gap(batch["image"].mean((2, 3)), batch["label"]) < 1e-6
        with pytest.raises(fl.UsageError, match="after batch"):
            rows.map(mixer)
    with pytest.raises(fl.UsageError, match="labels_getter"):
        rows.batch(4).map(v2.MixUp(labels_getter=lambda batch: batch[1]))


def test_a_transform_is_refused_where_it_would_be_given_an_array():
    with pytest.raises(fl.UsageError, match="no NumPy arrays"):
        V.RandomApply([v2.ColorJitter(0.5)])
    with pytest.raises(fl.UsageError, match="no NumPy arrays"):
        V.Compose([v2.RandomInvert(1)])(PICTURES[0])
    with pytest.raises(fl.UsageError, match="such as Decode"):
        mapped(v1.ToTensor, PICTURES, on="image")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_function_may_not_give_a_transform_what_it_would_ignore(workers):
    recipe = v2.Compose([v2.RandomVerticalFlip(1), v2.ToImage()])
    for function, image, on in [
        (lambda image: recipe(image), PICTURES[0], "image"),
        (lambda sample: recipe(sample), PICTURES[0], None),
        (lambda image: recipe(image), encode(PICTURES[0]), "image"),
        (lambda image: v1.CenterCrop(3)(image), PICTURES[0], "image"),
    ]:
        with pytest.raises(fl.UsageError, match=r"Lambda\(function\)"):
            mapped(function, [image], workers=workers, on=on)
    for function in (
        v1.Lambda(lambda image: recipe(image)),
        lambda image: recipe(Image.fromarray(image), image)[0],
        lambda image: recipe(v2.ToImage()(image)),
    ):
        (result,) = mapped(function, PICTURES[:1], workers=workers, on="image")
        assert gap(result, PICTURES[0][::-1].transpose(2, 0, 1)) == 0
    assert sys.getprofile() is None


def test_pairs_of_two_sizes_are_refused_after_a_transform_that_is_called():
    pairs = fl.from_arrays({"low": [encode(picture(16, 16))], "high": [encode(picture(64, 64))]})
    with pytest.raises(fl.DataError, match="one draw would crop other parts"):
        pairs.map([V.Decode(), v2.RandomHorizontalFlip(), v2.RandomCrop(8)], on=["low", "high"])[0]
