"""Decoding a crop, with an index or without, equals the crop of Pillow's full decode."""

from contextlib import suppress

import numpy as np
import pytest
from crops import decode_crop, random_box
from helpers import encode, gap, picture, pillow_rgb
from hypothesis import given, settings
from hypothesis import strategies as st
from jpegs import jpegs
from PIL import Image

import feedline as fl
from feedline import vision as V
from feedline.core.columns import Blobs
from feedline.core.errors import RowError
from feedline.core.ragged import Ragged
from feedline.vision.encoded import EncodedImages
from feedline.vision.jpeg import index as crop_index
from feedline.vision.jpeg.index import build_crop_indexes
from feedline.vision.jpeg.sequential import BY_INDEX, IN_SEQUENCE, NOT_DECODED
from feedline.vision.jpeg.tables import JOINED_FROM_BYTES

PROGRESSIVE = b"\xff\xc2"


def indexed(data, budget=crop_index.SIZE_BUDGET):
    files = Blobs.from_rows([data]).data
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crop_index, "SIZE_BUDGET", budget)
        return Blobs(files, build_crop_indexes(files))


def long_enough_to_pair(data):
    """With a comment, so that the decoder takes two symbols at a time as it does in photographs."""
    return data[:2] + b"\xff\xfe" + (JOINED_FROM_BYTES + 2).to_bytes(2) + bytes(JOINED_FROM_BYTES) + data[2:]


@settings(max_examples=700)
@given(jpegs() | jpegs().map(long_enough_to_pair), st.sampled_from([0.6, 20.0]), st.integers(0, 9999))
def test_any_crop_of_any_usual_jpeg(data, budget, seed):
    blobs, whole, rng = indexed(data, budget), pillow_rgb(data), np.random.default_rng(seed)
    height, width, _ = whole.shape
    assert len(blobs.crop_index[0]) or budget * len(data) < 16 * -(-height // 8) or width < 5 or PROGRESSIVE in data
    corners = [(0, 0, 1, 1), (height - 1, width - 1, height, width), (0, 0, height, width)]
    for top, left, bottom, right in corners + [random_box(rng, height, width) for _ in range(6)]:
        for given_blobs in (blobs, Blobs(blobs.data)):
            crop, way = decode_crop(given_blobs, top, left, bottom, right)
            assert np.array_equal(crop, whole[top:bottom, left:right])
            assert way == (BY_INDEX if given_blobs.crop_index_or_blanks().lengths[0] else IN_SEQUENCE) or width < 5


SPOILT_INDEXES = {"whole": lambda i: i, "none": lambda i: i[:0], "half": lambda i: i * (np.arange(len(i)) < len(i) / 2)}


@settings(max_examples=150)
@given(
    st.lists(st.tuples(jpegs() | jpegs().map(long_enough_to_pair), st.sampled_from(list(SPOILT_INDEXES))), min_size=1),
    st.integers(0, 9999),
)
def test_images_that_are_read_side_by_side_leave_each_other_alone(files, seed):
    rng = np.random.default_rng(seed)
    files = [files[at] for at in rng.integers(len(files), size=7)]  # with repeats, which share their tables
    indexes = [SPOILT_INDEXES[kind](indexed(data, 20).crop_index[0]) for data, kind in files]
    blobs = Blobs(Blobs.from_rows([data for data, _ in files]).data, Ragged.from_rows(indexes))
    images, rows = EncodedImages(blobs, "RGB", orient=True), slice(0, len(files))
    boxes = np.array([random_box(rng, *size) for size in images.sizes])
    layout = images.cover(boxes)
    pixels = images.load(rows, np.empty(layout.items(rows), np.uint8))
    for row, ((data, _), (top, left, bottom, right)) in enumerate(zip(files, boxes, strict=True)):
        assert np.array_equal(layout.view(pixels, rows, row), pillow_rgb(data)[top:bottom, left:right])
        assert images.ways[row] != NOT_DECODED or images.sizes[row, 1] < 5

    resize = V.Resize((20, 24), "bilinear")
    batch = next(iter(fl.from_arrays({"image": blobs}).map([V.Decode(), resize, V.ToTensor()]).batch(len(files))))
    for found, (data, _) in zip(batch["image"], files, strict=True):
        assert np.array_equal(found, V.Compose([V.ToHWC("HWC"), resize, V.ToTensor()])(pillow_rgb(data)))


@pytest.mark.slow
def test_crops_of_real_photographs(shared):
    rng, stored, added, ways = np.random.default_rng(0), 0, 0, []
    for path in sorted((shared / "images").rglob("*.JPEG")):
        blobs, whole = indexed(data := path.read_bytes()), pillow_rgb(data)
        stored, added = stored + len(data), added + len(blobs.crop_index[0])
        for _ in range(3):
            top, left, bottom, right = random_box(rng, *whole.shape[:2])
            crop, way = decode_crop(blobs, top, left, bottom, right)
            assert np.array_equal(crop, whole[top:bottom, left:right]), path
            ways.append(way)
        assert np.array_equal(decode_crop(Blobs(blobs.data), 0, 0, *whole.shape[:2])[0], whole), path
        data = encode(whole, quality=80 + len(ways) % 21, subsampling=len(ways) % 2 * 2, progressive=True)
        crop, way = decode_crop(Blobs.from_rows([data]), top, left, bottom, right)
        assert way == IN_SEQUENCE
        assert np.array_equal(crop, pillow_rgb(data)[top:bottom, left:right]), path
    assert added <= 0.075 * stored
    assert ways.count(BY_INDEX) > 0.95 * len(ways)
    assert NOT_DECODED not in ways


@pytest.mark.parametrize(
    "data",
    [
        encode(picture(60, 70), progressive=True, restart_marker_rows=1),
        b"\xff\xda".join(encode(picture(60, 70), progressive=True).split(b"\xff\xda")[:7]) + b"\xff\xd9",
        encode(picture(60, 70), restart_marker_blocks=3),
        encode(Image.fromarray(picture(60, 70)).convert("CMYK")),
        encode(picture(60, 70), "PNG"),
        encode(picture(60, 70))[:-2] + b"\xff\xfe\0\2\xff\xd9",
        encode(picture(60, 70), restart_marker_rows=1).replace(b"\xff\xd0", b"\0\xff\xd0"),
    ],
    ids=[
        "progressive with restarts",
        "progressive and unfinished",
        "restarts within rows",
        "CMYK",
        "PNG",
        "a comment last",
        "junk",
    ],
)
def test_what_cannot_be_cut_is_decoded_whole(data):
    blobs = indexed(data, 20)
    assert len(blobs.crop_index[0]) == 0
    assert np.array_equal(decode_crop(blobs, 9, 20, 30, 41)[0], pillow_rgb(data)[9:30, 20:41])


@pytest.mark.parametrize(
    "spoil", [lambda i: i[:-8], lambda i: i[::-1], lambda i: i * 0, lambda i: i | 255, lambda i: np.tile(i, 50)]
)
def test_an_index_that_does_not_fit_is_not_used(spoil):
    blobs = indexed(data := encode(picture(64, 64)), 20)
    crop, way = decode_crop(Blobs(blobs.data, Ragged.from_rows([spoil(blobs.crop_index[0])])), 9, 20, 50, 41)
    assert way == IN_SEQUENCE
    assert np.array_equal(crop, pillow_rgb(data)[9:50, 20:41])


@pytest.mark.parametrize("interval", [1, 3, 7, 1001])
def test_restarts_within_rows_need_no_library(interval):
    crop, way = decode_crop(
        indexed(data := encode(picture(60, 70), restart_marker_blocks=interval), 20), 20, 20, 50, 61
    )
    assert way == IN_SEQUENCE
    assert np.array_equal(crop, pillow_rgb(data)[20:50, 20:61])


def test_damage_below_the_crop_is_an_error_too():
    data = encode(picture(200, 70))
    with pytest.raises(RowError, match="damaged"):
        decode_crop(Blobs.from_rows([data[:-300] + b"\xff\xd9"]), 0, 0, 8, 8)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning", "ignore::UserWarning")
@pytest.mark.parametrize("target", ["header", "scan", "index"])
def test_mutated_input_never_takes_a_kernel_out_of_bounds(target):
    """Kernels are bounds-checked under test, so a stray access would raise IndexError."""
    rng, refused = np.random.default_rng(0), 0
    originals = [
        encode(picture(40, 56), subsampling=s, optimize=o, restart_marker_rows=s % 2) for s in (0, 1, 2) for o in (0, 1)
    ]
    originals += [encode(picture(40, 56), subsampling=s, progressive=True) for s in (0, 2) if target != "index"]
    originals += map(long_enough_to_pair, originals[:6])
    for round_number in range(1500):
        original = indexed(data := originals[round_number % len(originals)], 20)
        scan = data.index(b"\xff\xda") + 14
        victim = original.crop_index.values if target == "index" else original.data.values
        low, high = {"header": (max(scan - 700, 0), scan), "scan": (scan, len(data)), "index": (0, len(victim))}[target]
        victim[rng.integers(low, high, 2)] = rng.choice([0, 255, *rng.integers(0, 256, 4)], 2)
        for blobs in (original, indexed(original.data.values.tobytes(), 20)):
            try:
                height, width = EncodedImages(blobs, "RGB", orient=True).sizes[0]
                if height * width < 1 << 20:
                    top, left, bottom, right = box = random_box(rng, height, width)
                    crop, _ = decode_crop(blobs, *box)
                    assert crop.shape == (bottom - top, right - left, 3)
                    assert target != "index" or np.array_equal(crop, pillow_rgb(data)[top:bottom, left:right])
            except (fl.DataError, RowError):
                refused += 1
    assert refused > 10 or target == "index"


@pytest.mark.parametrize("budget", [0, 20])
def test_a_damaged_image_leaves_the_one_beside_it_whole(budget):
    rng, good = np.random.default_rng(0), long_enough_to_pair(encode(picture(90, 130), quality=95))
    index, box = indexed(good, budget).crop_index[0], [20, 30, 70, 99]
    for _ in range(200):
        bad = bytearray(good)
        bad[rng.integers(good.index(b"\xff\xda") + 14, len(good) - 2)] = rng.integers(256)
        files = [good, bytes(bad), good, bytes(bad), good]
        images = EncodedImages(Blobs(Blobs.from_rows(files).data, Ragged.from_rows([index] * 5)), "RGB", orient=True)
        layout, rows = images.cover(np.array([box] * 5)), slice(0, 5)
        with suppress(RowError):
            images.load(rows, pixels := np.empty(layout.items(rows), np.uint8))
        for row in (0, 2, 4):
            assert np.array_equal(layout.view(pixels, rows, row), pillow_rgb(good)[20:70, 30:99])


def test_an_image_never_writes_into_its_neighbours():
    files = [encode(picture(9 + n, 30 - n), progressive=n % 2 == 0) for n in range(12)]
    (batch,) = fl.from_arrays({"image": files}).map(V.Decode()).batch(12).loader(workers=0)
    assert [gap(pixels, pillow_rgb(data)) for pixels, data in zip(batch["image"], files, strict=True)] == [0] * 12
