"""Files that are paired by name: across folders and patterns, and captions beside images."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from samples import make

import feedline as fl
from feedline import vision as V


def rows(dataset):
    return [tuple(v.decode() if isinstance(v, bytes) else v for v in sample.values()) for sample in dataset]


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@settings(max_examples=20)
@given(st.sets(st.sampled_from(["1", "1-2", "1.5", "10", "a b", "x/1", "x/y/1", "é"]), min_size=1))
def test_files_pair_by_name_and_not_by_position(tmp_path_factory, keys):
    root = tmp_path_factory.mktemp("pairs")
    make(root, *(f"{part}/{key}.{end}" for key in keys for part, end in [("i", "jpg"), ("m", "png"), ("t", "txt")]))
    make(root, "i/notes.md", "m/Thumbs.db", "m/._1.png")
    dataset = fl.open({"image": "i", "mask": root / "m", "caption": "t"}, root=root)
    assert [field.dtype for field in dataset.schema.values()] == ["bytes", "bytes", "text"]
    assert sorted(rows(dataset)) == sorted((f"i/{key}.jpg", f"m/{key}.png", f"t/{key}.txt") for key in keys)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("left/*_leftImg8bit.png", "gtFine/*_gtFine_labelIds.png"),
        ("left", "gtFine/*_labelIds.png"),
        ("left/**/*_leftImg8bit.png", "gtFine/**/*_labelIds.*"),
    ],
)
def test_patterns_choose_among_cityscapes_files(tmp_path, image, mask):
    keys = ["train/bonn/bonn_0_19", "train/ulm/ulm_1_19", "val/lindau/lindau_0_19"]
    make(tmp_path, *(f"left/{key}_leftImg8bit.png" for key in keys))
    make(tmp_path, *(f"gtFine/{key}_gtFine_{end}" for key in keys for end in ("labelIds.png", "color.png", "p.json")))
    expected = [(f"left/{key}_leftImg8bit.png", f"gtFine/{key}_gtFine_labelIds.png") for key in keys]
    assert rows(fl.open({"image": image, "mask": mask}, split="train")) == expected[:2]
    assert rows(fl.open({"image": image, "mask": mask}, split="valid")) == expected[2:]


@pytest.mark.parametrize(
    ("places", "files"),
    [
        (["d/*.tif", "d/*_mask.tif"], ["d/p/{}.tif", "d/p/{}_mask.tif"]),
        (["d", "d/*_mask.tif"], ["d/{}.tif", "d/{}_mask.tif"]),
        (["d/img_*.jpg", "d/seg_[0-9].png"], ["d/img_{}.jpg", "d/seg_{}.png"]),
        (["d/*/image.png", "d/*/mask.png"], ["d/{}/image.png", "d/{}/mask.png"]),
        (["d", "d"], ["d/{}.jpg", "d/{}.xml"]),
        (["a[1]", "b"], ["a[1]/{}.jpg", "b/{}_mask.gif"]),
    ],
)
def test_other_namings(tmp_path, places, files):
    expected = [tuple(name.format(n) for name in files) for n in range(3)]
    make(tmp_path, *(name for pair in expected for name in pair))
    assert rows(fl.open(dict(zip(["image", "mask"], places, strict=True)))) == expected


@pytest.mark.parametrize("lone", ["images/1.jpg", "masks/1.png"])
def test_a_file_without_a_partner_is_an_error(tmp_path, lone):
    make(tmp_path, "images/0.jpg", "masks/0.png", "images/2.jpg", "masks/2.png", lone)
    places = {"image": "images", "mask": "masks"}
    with pytest.raises(fl.DataError, match=f"{lone} has no .*unpaired='skip'"):
        fl.open(places)
    assert len(fl.open(places, unpaired="skip")) == 2
    (tmp_path / "ids.txt").write_text("2\r\n\r\n0\r\n")
    assert rows(fl.open(places, ids="ids.txt", columns=["mask"])) == [("masks/2.png",), ("masks/0.png",)]
    with pytest.raises(fl.DataError, match="the id '7' has no"):
        fl.open(places, ids=["0", 7])


def test_what_is_ambiguous_or_wrong_is_refused(tmp_path):
    make(tmp_path, "a/0.jpg", "a/0.png", "b/0.png", "c/1.png", "s/train/0.jpg", "s/val/0.jpg")
    for places, message in [
        ({"image": "a", "mask": "b"}, r"both '0.jpg' and '0.png'"),
        ({"image": "b", "mask": "c"}, "no other file has either"),
        ({"image": "b", "mask": "absent"}, "absent is not a folder"),
        ({"image": "b", "mask": "c/*.jpg"}, "no files for 'mask'"),
        ({"image": "s", "mask": "s"}, "split='train'"),
        ({"x": [1, 2]}, "from_arrays"),
    ]:
        with pytest.raises(fl.FeedlineError, match=message):
            fl.open(places)


def test_a_partner_that_vanishes_is_named(tmp_path):
    dataset = fl.open({"image": "a", "mask": "b"}, root=make(tmp_path, "a/0.jpg", "b/0.png"))
    (tmp_path / "b/0.png").unlink()
    with pytest.raises(fl.DataError, match=r"b/0\.png"):
        dataset[0]
    assert dataset.select("image")[0] == {"image": b"a/0.jpg"}


@pytest.mark.slow
def test_remote_pairs(tmp_path, s3):
    url = s3.upload(make(tmp_path, "images/0.jpg", "masks/0_m.png", "masks/0_other.png"))
    dataset = fl.open({"image": f"{url}/images", "mask": f"{url}/masks/*_m.png"}, storage_options=s3.options)
    assert rows(dataset) == [("images/0.jpg", "masks/0_m.png")]


def test_captions_beside_images(tmp_path):
    make(tmp_path, "0.jpg", "1.png", "2.jpg", "README.txt")
    for name, content in ("0.txt", "\ufeffa café\r\nat night\r\n"), ("1.TXT", ""), ("2.txt", "7"):
        (tmp_path / name).write_bytes(content.encode())
    assert [sample["caption"] for sample in fl.open(tmp_path)] == ["a café\nat night", "", "7"]
    (tmp_path / "2.txt").write_bytes(b"caf\xe9")
    with pytest.raises(fl.DataError, match=r"2\.txt: it is not utf-8.*encoding="):
        fl.open(tmp_path)[2]
    assert fl.open(tmp_path, encoding="latin-1")[2]["caption"] == "café"
    (tmp_path / "2.txt").unlink()
    with pytest.raises(fl.DataError, match=r"2\.jpg has no text file.*captions=False"):
        fl.open(tmp_path)
    assert list(fl.open(tmp_path, captions=False).schema) == ["image"]


def test_class_folders_gain_captions_only_if_every_file_has_one(tmp_path):
    make(tmp_path, "cat/0.jpg", "cat/0.txt", "dog/0.jpg", "dog/0.txt", "dog/1.jpg")
    plain = fl.open(tmp_path)
    assert list(plain.schema) == ["image", "label"]
    with pytest.raises(fl.DataError, match="has no text file"):
        fl.open(tmp_path, captions=True)
    captioned = fl.open(make(tmp_path, "dog/1.txt"))
    assert rows(captioned)[2] == ("dog/1.jpg", 1, "dog/1.txt")
    assert captioned.recipe.source.fingerprint() == plain.recipe.source.fingerprint()
    (tmp_path / "cat/0.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    assert list(fl.open(tmp_path).schema) == ["image", "label"]


@pytest.mark.parametrize("root", ["data", "all.zip", "data/kit/v1"])
@pytest.mark.parametrize("form", ["kit/v1/{split}/{part}", "kit/v1/{part}/{split}"])
def test_pairs_are_found_below_wrappers_and_in_splits(tmp_path, root, form):
    make(tmp_path / "data", *(f"{form.format(split=s, part=p)}/1.png" for s in ("train", "val") for p in "im"))
    shutil.make_archive("all", "zip", "data")
    expected = tuple(f"{form.format(split='val', part=part)}/1.png" for part in "im")
    assert rows(fl.open({"image": "i", "mask": "m"}, root=root, split="valid")) == [expected]


def test_each_column_may_be_an_archive(tmp_path):
    make(tmp_path, "left/train/1_left.png", "gt/train/1_gt_labelIds.png", "gt/train/1_gt_color.png")
    for name in "left", "gt":
        shutil.make_archive(name, "zip", ".", name)
    dataset = fl.open({"image": "left.zip", "mask": "gt.zip/*labelIds.png"}, split="train")
    assert rows(dataset) == [("left/train/1_left.png", "gt/train/1_gt_labelIds.png")]


def test_ids_may_have_a_suffix_and_lie_outside_the_root(tmp_path):
    make(tmp_path / "data", "i/1.jpg", "i/2.jpg", "m/1.png", "m/2.png")
    (tmp_path / "fold.txt").write_text("2.jpg\n")
    assert rows(fl.open({"image": "i", "mask": "m"}, root="data", ids="fold.txt")) == [("i/2.jpg", "m/2.png")]


@pytest.mark.parametrize("name", ["1.caption", "1.jpg.txt"])
def test_other_names_for_captions(tmp_path, name):
    assert fl.open(make(tmp_path, "1.jpg", name))[0]["caption"] == name


def pictures_named(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4)).save(folder / name)


def test_folders_that_sort_differently_are_not_zipped(tmp_path):
    pictures_named(tmp_path, *(f"{name}.png" for n in (1, 10) for name in (f"a/{n}", f"b/{n}_x", f"c/{n}", f"d/{n}7")))
    a, b, c, d = (fl.open(tmp_path / name).rename({"image": name}) for name in "abcd")
    for parts in ([a, b], [a, b.cache()], [a.take(1), b.take(1)], [each.split([0.5, 0.5])[0] for each in (a, b)]):
        with pytest.raises(fl.UsageError, match=r"would pair .*/1\.png with .*/10_x\.png"):
            fl.zip(parts)
    assert len(fl.zip([a.take(1), c.skip(1)])) == 1
    assert len(fl.zip([a, c, d])) == len(fl.zip([a, b.shuffle()])) == 2


def test_a_scale_in_the_names_is_an_ending_too(tmp_path):
    pictures_named(tmp_path, "hr/0001.png", "hr/0002.png", "lr/0001x4.png", "lr/0002x4.png")
    assert len(fl.open({"hr": "hr", "lr": "lr"}, root=tmp_path)) == 2


def test_depth_maps_are_not_taken_for_more_images(tmp_path):
    pictures_named(tmp_path, "1.jpg", "1_depth.png", "2.jpg", "2_depth.png")
    with pytest.raises(fl.UsageError, match="To pair them"):
        fl.open(tmp_path)


def test_a_caption_with_the_whole_name_comes_first(tmp_path):
    pictures_named(tmp_path, "5.jpg", "5.png")
    (tmp_path / "5.txt").write_text("of the jpg")
    (tmp_path / "5.png.txt").write_text("of the png")
    assert [row["caption"] for row in fl.open(tmp_path)] == ["of the jpg", "of the png"]


def test_a_file_missing_on_each_side_does_not_shift_a_zip(tmp_path):
    pictures_named(tmp_path, *(f"a/{name}.png" for name in "abcde"), *(f"b/{name}.jpg.png" for name in "acdef"))
    with pytest.raises(fl.UsageError, match=r"would pair .*/b\.png with .*/c\.jpg\.png"):
        fl.zip([fl.open(tmp_path / name).rename({"image": name}) for name in "ab"])


def test_an_ops_error_names_every_file_of_a_pair(tmp_path):
    pictures_named(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "b/1.png").write_bytes(b"damaged")
    with pytest.raises(fl.DataError, match=r"a/1\.png with .*b/1\.png"):
        fl.open({"a": "a", "b": "b"}, root=tmp_path).map(V.Decode(), on="b")[0]
