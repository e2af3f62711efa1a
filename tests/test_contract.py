"""What every format must do. A new format is one more row in FORMATS."""

import itertools
import pickle

import numpy as np
import pyarrow as pa
import pytest
import writers
from films import write_video
from helpers import encode, picture
from pyarrow import feather, parquet

import feedline as fl
from feedline import formats, vision

COUNT = 23
IMAGES = [encode(picture(8, 12, seed)) for seed in range(COUNT)]
COLUMNS = {"image": IMAGES, "label": list(range(COUNT))}
COMMON_NAMES = {"image_id": "label", "audio": "image", "video": "image"}


def converted(format):
    return lambda folder: fl.convert(COLUMNS, folder, format=format, shards=3)


def image_folder(folder, name="photo.jpg", contents=IMAGES):
    for label, content in enumerate(contents):
        (folder / f"{label:02}").mkdir()
        (folder / f"{label:02}/{name}").write_bytes(content)


def image_list(folder, name="photo.jpg", contents=IMAGES):
    image_folder(folder, name, contents)
    (folder / "list.txt").write_text("".join(f"{label:02}/{name} {label}\n" for label in range(COUNT)))


def films(folder):
    return [write_video(folder.parent / "film.mp4", 16, size=(16, 16)).read_bytes()] * COUNT


def coco(folder):
    image_folder(folder)
    images = [{"id": n, "file_name": f"{n:02}/photo.jpg", "height": 8, "width": 12} for n in range(COUNT)]
    writers.write_coco(folder, images, [], [])


FORMATS = {
    **{name: converted(name) for name in ("feedline", "tfrecord", "mxnet", "paddle", "mindrecord", "webdataset")},
    "image_folder": image_folder,
    "image_list": image_list,
    "video_folder": lambda folder: image_folder(folder, "film.mp4", films(folder)),
    "video_list": lambda folder: image_list(folder, "film.mp4", films(folder)),
    "audio_folder": lambda folder: image_folder(folder, "sound.wav"),
    "audio_list": lambda folder: image_list(folder, "sound.wav"),
    "caffe": lambda folder: writers.write_lmdb(folder, map(writers.datum, IMAGES, range(COUNT))),
    "caffe2": lambda folder: writers.write_lmdb(folder, map(writers.tensor_protos, IMAGES, range(COUNT))),
    "coco": coco,
    "cifar": lambda folder: writers.write_cifar(folder, COLUMNS["label"]),
    "flowers102": lambda folder: writers.write_flowers(folder, IMAGES),
    "numpy": lambda folder: np.savez(folder / "data.npz", image=np.zeros((COUNT, 2, 2)), label=np.arange(COUNT)),
    "parquet": lambda folder: parquet.write_table(pa.table(COLUMNS), folder / "data", row_group_size=5),
    "arrow": lambda folder: feather.write_feather(pa.table(COLUMNS), folder / "data", chunksize=5),
}


@pytest.fixture(params=FORMATS)
def made(request, tmp_path):
    """The format, its folder, and a function that opens it with the columns `image` and `label`."""
    format = request.param
    (folder := tmp_path / "data").mkdir()
    FORMATS[format](folder)
    path = folder / "list.txt" if format.endswith("_list") else folder
    options = {"split": "train"} if format in ("cifar", "flowers102") else {}
    assert formats.open_source(path, None, options)[0] == format

    def open_dataset():
        dataset = fl.open(path, **options)
        renamed = {old: new for old, new in COMMON_NAMES.items() if old in dataset.schema}
        return (dataset.rename(**renamed) if renamed else dataset).select("image", "label")

    return format, folder, open_dataset


def test_every_format_has_a_row():
    assert set(FORMATS) == set(formats.FORMATS)


def test_random_access_exact_epochs_and_resume(made):
    format, folder, open_dataset = made
    before, dataset = sorted(folder.rglob("*")), open_dataset()
    assert len(dataset) == COUNT
    assert pickle.loads(pickle.dumps(dataset))[-1]["label"] == COUNT - 1
    loaders = [dataset.shuffle(locality=2).shard(rank, 2).batch(4, last="fill").loader() for rank in range(2)]
    batches = [next(iter(loader)) for loader in loaders]
    for rank in range(3):
        resumed = open_dataset().shuffle(locality=2).shard(rank, 3).batch(2, last="fill").loader()
        resumed.load_state_dict(loaders[0].state_dict())
        batches += resumed
    pairs = [pair for b in batches for pair in itertools.compress(zip(b["label"], b["image"], strict=True), b["valid"])]
    assert sorted(label for label, _ in pairs) == list(range(COUNT))
    is_decoded = format in ("cifar", "numpy", "video_folder", "video_list")
    assert is_decoded or all(image == IMAGES[label] for label, image in pairs)
    assert [list(batch) for batch in dataset.select("label").batch(COUNT)] == [["label"]]
    assert sorted(folder.rglob("*")) == before


def test_a_truncated_file_is_named(made):
    _, folder, open_dataset = made
    path = max(
        (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".db"), key=lambda p: p.stat().st_size
    )
    list(open_dataset())
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size * 3 // 7)
    with pytest.raises(fl.DataError, match=path.name):
        list(open_dataset().map(vision.Decode(), on="image"))
