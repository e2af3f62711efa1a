"""What all subjects share, and those for images and record formats. Each has a tiny input that is made here.

Where a checksum would stop nearly all damage at the door, a second subject damages what is inside and seals it again.
"""

import gzip
import io
import json
import os
import pickle
import re
import shutil
import struct
import tarfile
import zlib
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import cramjam
import numpy as np
import simplejpeg
import writers
from harness import Subject
from helpers import encode, number_stream, numbers, picture, pillow_rgb
from mutations import mutate_bytes, mutate_json, mutate_text
from object_columns import bfloat16_columns, object_columns
from PIL import Image
from pycocotools import mask as coco_masks

import feedline as fl
from feedline import vision
from feedline.core.columns import Blobs
from feedline.core.errors import RowError
from feedline.core.ragged import Ragged
from feedline.core.random import digest
from feedline.formats.mxnet import layout as mxnet
from feedline.formats.mxnet.writer import framed as mxnet_record
from feedline.formats.paddle import chunks
from feedline.formats.paddle import layout as paddle
from feedline.formats.paddle.reader import DESCRIPTOR
from feedline.formats.tfrecord.writer import framed as tf_record
from feedline.storage.crc32c import masked_crc_of
from feedline.vision.encoded import EncodedImages
from feedline.vision.jpeg import index as crop_index
from feedline.vision.jpeg.tables import JOINED_FROM_BYTES

#: By name: the function that makes the Subject in a folder, and its share of the inputs.
SUBJECTS = {}
MAX_ROWS, MAX_LISTED = 64, 100  # that are compared one by one
#: Larger images are walked but not decoded, which would take all the time.
MAX_DECODED_PIXELS = 1 << 16
PNG = encode(picture(2, 3), "PNG")
COLUMNS = {
    "id": [5, -300, 2**40],
    "score": np.float32([0.5, 2, -1]),
    "image": [b"abc", b"", b"\xff\xd8de"],
    "tokens": [[1, 70000], [], [-2, 3, 4]],
    "grid": np.arange(12, dtype=np.float32).reshape(3, 2, 2),
    "text": ["é", "b", ""],
}
NESTED = {"steps": [[[1], [2, 3]], [], [[]]], "words": [["a", "bc"], [], ["d"]]}
OBJECT_COLUMNS = object_columns(4) | bfloat16_columns(4)


def subject(name, share, /, **options):
    def register(make):
        SUBJECTS[name] = partial(make, **options), share
        return make

    return register


def plain(value):
    """Comparable, even with NaNs in it, and the same for a lone value as for a list of one."""
    if isinstance(value, np.ndarray) and value.size > MAX_LISTED:
        return digest(value.shape, value.tobytes())
    if isinstance(value, list | Ragged) or getattr(value, "ndim", 0):
        items = [plain(item) for item in islice(value, MAX_LISTED)]
        return items[0] if len(items) == 1 else items
    return repr(value)


def rows_in(dataset):
    batch = next(iter(dataset.batch(MAX_ROWS).loader(workers=0)), {})
    return [list(zip(batch, map(plain, row), strict=True)) for row in zip(*batch.values(), strict=True)]


def only_the_same(right, found):
    return False


def only_whole_records(right, found):
    """A file that is cut between two records is a sound file."""
    return all(row in right for row in found)


def file_subject(
    path, format, original=None, seal=bytes, mutate=mutate_bytes, allows=None, opened=None, rows=rows_in, **options
):
    """`seal` turns the `original`, damaged, into the file at `path`. `rows` reads the dataset."""
    original, cache = original or path.read_bytes(), Path(os.environ["FEEDLINE_CACHE_DIR"])

    def read(content, rng):
        path.unlink(missing_ok=True)  # rather than rewritten under the last input's mapping
        path.write_bytes(seal(content))
        shutil.rmtree(cache, ignore_errors=True)
        named = format if rng.random() < 0.9 else None  # detection is slower, so it gets fewer turns
        return rows(fl.open(opened or path, format=named, cache_dir=cache, progress=False, **options))

    return Subject(original, partial(mutate, original), read, *([allows] if allows else []))


def converted(folder, format, columns=COLUMNS):
    """The first file of records."""
    fl.convert(columns, folder, format=format, workers=0)
    return min(path for path in folder.glob("data*") if path.suffix != ".idx")


# Images


def jpegs():
    pixels, exif = picture(26, 37), Image.Exif()
    exif[0x0112] = 6
    return [
        *(encode(pixels, quality=30, subsampling=sampling, optimize=True) for sampling in (0, 1, 2)),
        encode(pixels, quality=90),
        encode(pixels[..., 0], quality=50, optimize=True, exif=exif),
        encode(pixels, quality=20, optimize=True, restart_marker_rows=1),
        encode(pixels, quality=20, optimize=True, keep_rgb=True, xmp=b'tiff:Orientation="3"'),
        encode(pixels, quality=20, progressive=True),
        simplejpeg.encode_jpeg(pixels, 20, colorsubsampling="411"),
        *(encode(picture(104, 112), quality=99, optimize=optimize) for optimize in (False, True)),  # symbols are paired
    ]


def index_of(content):
    return crop_index.build_crop_indexes(Blobs.from_rows([content]).data)


def large_jpegs():
    """All are large enough for the tables that pair symbols, whose entries depend on the quality."""
    noise = np.random.default_rng(0).integers(0, 256, (120, 150, 3), np.uint8)
    files = [
        *(encode(noise, quality=95, subsampling=sampling, optimize=sampling == 1) for sampling in (0, 1, 2)),
        encode(noise[..., 0], quality=100, optimize=True),
        encode(noise // 128 * 255, quality=100, restart_marker_rows=2),
        encode(noise, quality=95, restart_marker_blocks=3),
        encode(np.tile(noise, (2, 2, 1))[:, :270] // 4, quality=80, optimize=True),
    ]
    assert min(map(len, files)) >= JOINED_FROM_BYTES
    return files


def crop_of(blobs, place, halvings=0):
    """The pixels between two corners that are given as fractions of the image. `halvings` make it a draft."""
    try:
        images = EncodedImages(blobs, "RGB", orient=True)
        if images.sizes.prod() > MAX_DECODED_PIXELS:
            return None
        images = images.reduced(np.array([halvings]))[0] if halvings else images
        corners = np.sort((np.reshape(place, (2, 2)) * images.sizes).astype(np.int64), axis=0)
        top, left, bottom, right = (corners + np.array([[0], [1]])).ravel().tolist()
        layout, rows = images.cover(np.array([[top, left, bottom, right]])), slice(0, 1)
        return layout.view(images.load(rows, np.empty(layout.items(rows), np.uint8)), rows, 0).tobytes()
    except RowError as failure:
        raise failure.error from None


def a_jpeg(files, rng):
    """Half of the damage goes to the headers."""
    file = rng.choice(files)
    return mutate_bytes(file, rng, rng.choice((range(file.index(b"\xff\xda") + 14), None)))


def some_halvings(rng):
    return rng.choice((0, 0, 0, 1, 2, 3))


@subject("jpeg walk", 40, make=jpegs)
@subject("jpeg walk, large", 15, make=large_jpegs)
def jpeg_walk(folder, make):
    crop_index.SIZE_BUDGET, files = 0.6, make()  # or such small files would get no index

    def read(content, rng):
        blobs, place = Blobs.from_rows([content]), [rng.random() for _ in range(4)]
        indexed, halvings = Blobs(blobs.data, index_of(content)), some_halvings(rng)
        crop = crop_of(indexed, place, halvings)
        if indexed.crop_index.values.size:
            assert crop_of(blobs, place, halvings) in (crop, None), "the crop depends on the index"
        return crop

    return Subject(files[0], partial(a_jpeg, files), read)


@subject("jpeg crop index", 30, make=jpegs)
@subject("jpeg crop index, large", 10, make=large_jpegs)
def jpeg_crop_index(folder, make):
    """With an index that is damaged, or that was made before the file was."""
    crop_index.SIZE_BUDGET, files = 0.6, make()
    pairs = [(file, index_of(file).values.tobytes() or bytes(range(64))) for file in files]

    def damage(rng):
        file, index = rng.choice(pairs)
        return (a_jpeg([file], rng), index) if rng.random() < 0.5 else (file, mutate_bytes(index, rng))

    def read(pair, rng):
        blobs = Blobs(*(Blobs.from_rows([part]).data for part in pair))
        return crop_of(blobs, [rng.random() for _ in range(4)], some_halvings(rng))

    return Subject(pairs[0], damage, read)


@subject("jpeg, progressive", 25)
def progressive_jpeg(folder):
    pixels, options = picture(26, 37), {"progressive": True, "quality": 40}
    files = [encode(pixels, subsampling=sampling, **options) for sampling in (0, 1, 2)]
    files += [encode(pixels[..., 0], **options), encode(pixels, restart_marker_blocks=2, **options)]

    def damage(rng):
        """Half of it goes to the starts of segments, which lie all through the file."""
        file = rng.choice(files)
        return mutate_bytes(file, rng, rng.choice((starts[file], None)))

    def read(content, rng):
        return crop_of(Blobs.from_rows([content]), [rng.random() for _ in range(4)], some_halvings(rng))

    starts = {f: [m.start() + n for m in re.finditer(rb"\xff[^\0]", f) for n in range(1, 14)] for f in files}
    return Subject(files[0], damage, read)


@subject("png", 2, is_sealed=False)
@subject("png, sealed", 5, is_sealed=True)
def png(folder, is_sealed):
    def chunk(kind, body):
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    def sealed(inside):
        chunks = (b"IHDR", inside[:13]), (b"IDAT", zlib.compress(inside[13:])), (b"IEND", b"")
        return PNG[:8] + b"".join(chunk(*pair) for pair in chunks)

    def damage(rng):
        inside = rng.choice(insides)
        return sealed(mutate_bytes(inside, rng)) if is_sealed else mutate_bytes(sealed(inside), rng)

    def read(content, rng):
        blobs = Blobs.from_rows([content])
        crop_of(blobs, [rng.random() for _ in range(4)])
        whole = crop_of(blobs, [0, 0, 0.999_999, 0.999_999])
        if whole is not None and content[24] == 8:  # Pillow clips deeper samples
            assert whole == pillow_rgb(content).tobytes(), "the pixels are not Pillow's"
        return whole

    insides = [  # the header, and a row with each filter, for each colour type
        struct.pack(">IIBB3x", 3, 5, 8, kind) + b"".join(bytes([n]) + PNG[-3 * samples :] for n in range(5))
        for kind, samples in ((0, 1), (2, 3), (4, 2), (6, 4))
    ]
    return Subject(sealed(insides[0]), damage, read)


@subject("image ops", 4)
def image_ops(folder):
    files = jpegs()
    chains = [
        [vision.RandomResizedCrop(9), vision.RandomHorizontalFlip(), vision.ToTensor()],
        [vision.RandomRotation(40), vision.GaussianBlur(3), vision.ColorJitter(0.5, 0.5, 0.5, 0.2)],
        [vision.RandAugment(), vision.CenterCrop(30)],
    ]

    def read(content, rng):
        if crop_of(Blobs.from_rows([content]), [0] * 4) is None:
            return None
        dataset = fl.from_arrays({"image": [content]}).map(
            [vision.Decode(draft=rng.random() < 0.3), *rng.choice(chains)]
        )
        return dataset.loader(workers=0, seed=rng.randrange(99)).peek()["image"].tobytes()

    return Subject(files[0], partial(a_jpeg, files), read)


# Our own stored formats


@subject("shard", 6, columns=COLUMNS | NESTED)
@subject("shard of objects", 3, columns=OBJECT_COLUMNS)
def shard(folder, columns):
    path = converted(folder, "feedline", columns)
    return file_subject(path, "feedline", allows=only_the_same, opened=folder)


@subject("manifest", 3)
def manifest(folder):
    converted(folder, "feedline")
    return file_subject(folder / "manifest.json", "feedline", mutate=mutate_text, allows=only_the_same, opened=folder)


@subject("manifest, sealed", 6, columns=COLUMNS | NESTED)
@subject("manifest of objects, sealed", 4, columns=OBJECT_COLUMNS)
def sealed_manifest(folder, columns):
    def seal(text):
        content = json.loads(text)
        return json.dumps(content | {"checksum": digest(text)} if isinstance(content, dict) else content).encode()

    converted(folder, "feedline", columns)
    content = json.loads((folder / "manifest.json").read_text())
    del content["checksum"]
    return file_subject(folder / "manifest.json", "feedline", json.dumps(content).encode(), seal, mutate_json)


@subject("cached index", 3)
def cached_index(folder):
    path, cache = converted(folder / "data", "tfrecord"), folder / "cache"
    fl.open(path, cache_dir=cache)
    (index,) = cache.glob("*.index")

    def read(content, rng):
        index.write_bytes(content)
        return rows_in(fl.open(path, format="tfrecord", cache_dir=cache, progress=False))

    return Subject(original := index.read_bytes(), partial(mutate_bytes, original), read, only_the_same)


@subject("loader state", 10)
def loader_state(folder):
    sequences = fl.from_arrays({"id": [[0] * (n % 5) for n in range(23)]})
    datasets = [
        numbers(23).shuffle().shard(1, 2).batch(3),
        numbers(23).shuffle(locality=2).shard(0, 3, "rotate").batch(2, last="fill"),
        numbers(23).shuffle().shard(1, 2, size=7).batch(2, last="drop").repeat(2),
        numbers(23).shuffle().shard(0, 2, "stick", size=7).batch(2),
        numbers(23).shuffle().repeat().batch(4),
        numbers(23).batch(4).shuffle().repeat(),
        sequences.shuffle().shard(0, 2).batch_by_length("id", size=3),
        number_stream(9).shuffle(4).shard(0, 2).batch(2, last="fill"),
    ]
    pairs = []
    for dataset in datasets:
        next(iter(loader := dataset.loader(workers=0)))
        pairs.append((dataset, json.dumps(loader.state_dict()).encode()))

    def damage(rng):
        dataset, state = rng.choice(pairs)
        return dataset, mutate_json(state, rng)

    def read(pair, rng):
        loader = pair[0].loader(workers=0)
        loader.load_state_dict(json.loads(pair[1]))
        steps = [plain(batch["id"]) for batch in islice(loader, 3)]
        json.dumps(loader.state_dict())
        return steps

    return Subject(pairs[0], damage, read)


# Records


@subject("tfrecord", 2)
def tfrecord(folder):
    return file_subject(converted(folder, "tfrecord"), "tfrecord", allows=only_whole_records)


@subject("tfrecord, gzip", 1)
def gzipped_tfrecord(folder):
    path = converted(folder, "tfrecord")
    return file_subject(path, "tfrecord", gzip.compress(path.read_bytes(), mtime=0), allows=only_whole_records)


@subject("tfrecord, sealed", 8)
def sealed_tfrecord(folder):
    path = converted(folder, "tfrecord", {name: (COLUMNS | NESTED)[name] for name in ("score", "tokens", *NESTED)})
    first = fl.open(path, raw=True, cache_dir=folder / ".cache")[0]["data"]
    return file_subject(path, "tfrecord", first, lambda payload: tf_record(first) + tf_record(payload))


@subject("mxnet", 2, labels=[[1], [2], [3]])
@subject("mxnet, boxes", 2, labels=[[2, 5, 1, 0.1, 0.2, 0.7, 0.8], [2, 5], [2, 5, *[0, 0, 0, 1, 1] * 2]])
def mxnet_records(folder, labels):
    images = [PNG, PNG + bytes(-len(PNG) % 4) + mxnet.MAGIC, PNG]
    pairs = zip(labels, images, strict=True)
    records = [mxnet.HEADER.pack(len(own), 0, 1, 0) + np.float32(own).tobytes() + image for own, image in pairs]
    return file_subject(folder / "data.rec", "mxnet", b"".join(map(mxnet_record, records)))


@subject("mxnet .idx", 0.5)
def mxnet_idx(folder):
    path = converted(folder, "mxnet", {"image": [b"abc"] * 3, "label": [1, 2, 3]})
    return file_subject(path.with_suffix(".idx"), "mxnet", mutate=mutate_text, allows=only_the_same, opened=path)


def paddle_chunk(body, compressor=paddle.PLAIN, count=2):
    return paddle.CHUNK.pack(paddle.MAGIC, zlib.crc32(body), compressor, len(body), count) + body


def paddle_records(*records):
    return b"".join(chunks.LENGTH.pack(len(record)) + record for record in records)


@subject("paddle", 1)
def paddle_file(folder):
    return file_subject(converted(folder, "paddle"), "paddle", allows=only_whole_records)


@subject("paddle column names", 0.5)
def paddle_names(folder):
    path = converted(folder, "paddle")
    return file_subject(folder / paddle.NAMES_FILE, "paddle", mutate=mutate_json, opened=path)


@subject("paddle, Snappy, sealed", 2)
def paddle_snappy(folder):
    def seal(body):
        return paddle.CHUNK.pack(paddle.MAGIC, 2, zlib.crc32(body), paddle.SNAPPY, len(body)) + body

    block = bytes(cramjam.snappy.compress_raw(records := paddle_records(b"abc" * 9, b"de")))
    body = chunks.FLUID_SNAPPY + chunks.FLUID_BLOCK.pack(1, len(block), masked_crc_of(records)) + block
    return file_subject(folder / "data", "paddle", body, seal)


TENSOR = DESCRIPTOR(type=2, dims=[3, 1]).SerializeToString()
TENSORS = struct.pack("<IIQ4QII", 1, 0, 1, 24, 0, 1, 3, 0, len(TENSOR)) + TENSOR + np.int32([4, 5, 6]).tobytes()
PICKLE = pickle.dumps((np.arange(2, dtype=np.int16), [1, 2.5], "a", b"b", np.float32(1)), 3)


@subject("paddle, tensors, sealed", 3, record=TENSORS)
@subject("paddle, pickles, sealed", 4, record=PICKLE)
def paddle_samples(folder, record):
    def seal(damaged):
        pair = (record, damaged) if zlib.crc32(damaged) % 2 else (damaged, record)  # the first decides the columns
        return paddle_chunk(paddle_records(*pair))

    return file_subject(folder / "data", "paddle", record, seal)


MINDRECORD_HEADER = 2048


def small_mindrecord(folder):
    with mock.patch.multiple("feedline.formats.mindrecord.writer", HEADER_BYTES=MINDRECORD_HEADER, PAGE_BYTES=160):
        return converted(folder, "mindrecord")


@subject("mindrecord, pages", 5)
def mindrecord_pages(folder):
    content = (path := small_mindrecord(folder)).read_bytes()
    return file_subject(path, "mindrecord", content[MINDRECORD_HEADER:], content[:MINDRECORD_HEADER].__add__)


@subject("mindrecord, header", 4)
def mindrecord_header(folder):
    def seal(text):
        return (len(text).to_bytes(8, "little") + text).ljust(MINDRECORD_HEADER, b"\0") + content[MINDRECORD_HEADER:]

    content = (path := small_mindrecord(folder)).read_bytes()
    return file_subject(path, "mindrecord", content[8:MINDRECORD_HEADER].rstrip(b"\0"), seal, mutate_json)


@subject("lmdb", 3)
def lmdb_tree(folder):
    values = [writers.datum(bytes(size), size) for size in (3, 5000, *[1500] * 4)]  # a branch, and an overflow page
    return file_subject(writers.write_lmdb(folder / "db", values, subdir=False), "caffe")


def message(name, **fields):
    return writers.MESSAGES[name](**fields).SerializeToString()


RAW_DATUM = {"channels": 3, "height": 1, "width": 2, "data": b"abcdef", "label": 3}
OBJECTS = [{"label": 2, "annotation": [{"box": {"xmin": 0.1, "ymin": 0.2, "xmax": 0.7, "ymax": 0.9}}]}]
CAFFE2_TENSORS = [
    {"dims": [1, 2, 3], "data_type": 3, "byte_data": b"abcdef"},
    {"data_type": 2, "int32_data": [7]},
    {"dims": [2], "data_type": 1, "float_data": [1, 2], "name": b"w"},
]


@subject("caffe", 1.5, format="caffe", value=message("Datum", **RAW_DATUM))
@subject("caffe, boxes", 1.5, format="caffe", value=message("AnnotatedDatum", datum=RAW_DATUM, group=OBJECTS))
@subject("caffe2", 2, format="caffe2", value=message("TensorProtos", protos=CAFFE2_TENSORS))
def caffe_message(folder, format, value):
    def seal(damaged):
        at = (content.index, content.rindex)[zlib.crc32(damaged) % 2](value)
        return content[:at] + (damaged + value[len(damaged) :])[: len(value)] + content[at + len(value) :]

    content = (path := writers.write_lmdb(folder / "db", [value] * 2, subdir=False)).read_bytes()
    return file_subject(path, format, value, seal)


def with_tar_checksums(content):
    sealed = bytearray(content)
    for at in range(0, len(content) - 511, 512):
        if content[at + 257 : at + 262] == b"ustar":
            sealed[at + 148 : at + 156] = b" " * 8
            sealed[at + 148 : at + 155] = b"%06o\0" % sum(sealed[at : at + 512])
    return bytes(sealed)


@subject("webdataset, GNU, sealed", 1.5, format=tarfile.GNU_FORMAT)
@subject("webdataset, pax, sealed", 1.5, format=tarfile.PAX_FORMAT)
def webdataset_tar(folder, format):
    members = [(f"{key}.{field}", b"12") for key in ("a", "é" * 55) for field in ("jpg", "cls")]
    path = writers.write_tar(folder / "data.tar", members, format=format)
    return file_subject(path, "webdataset", seal=with_tar_checksums)


@subject("webdataset, converted", 2)
def webdataset_converted(folder):
    columns = {name: COLUMNS[name][:2] for name in ("id", "tokens", "text")}
    return file_subject(converted(folder, "webdataset", columns), "webdataset", seal=with_tar_checksums)


@subject("webdataset, columns", 1.5)
def webdataset_columns(folder):
    def seal(note):
        return tarfile.TarInfo.create_pax_global_header({key: note.decode()}) + members

    path = converted(folder, "webdataset", {name: COLUMNS[name][:2] for name in ("id", "tokens", "text", "image")})
    with tarfile.open(path) as archive:
        ((key, note),), members = archive.pax_headers.items(), path.read_bytes()[1024:]
    return file_subject(path, "webdataset", note.encode(), seal, mutate_json)


# Lists, annotations, arrays and tables


@subject("label list", 3, text=b"a.jpg 1\nb c.jpg 2\n\na.jpg 30\n")
@subject("label list, CSV", 3, text=b'Title\r\nid;path;label\r\n1;"a.jpg";cat\r\n2;b c.jpg;"dog"\r\n')
def label_list(folder, text):
    for name in ("a.jpg", "b c.jpg"):
        (folder / name).write_bytes(name.encode())
    return file_subject(folder / "list.txt", "image_list", text, mutate=mutate_text)


@subject("coco", 5, mutate=mutate_json)
@subject("coco, text", 2, mutate=mutate_text)
def coco(folder, mutate):
    (folder / "a.jpg").write_bytes(encode(picture(4, 6)))
    compressed = coco_masks.encode(np.asfortranarray(np.eye(4, 6, dtype=np.uint8)))["counts"].decode()
    shapes = [[[0, 0, 5, 0, 5, 3]], {"size": [4, 6], "counts": [3, 4, 17]}, {"size": [4, 6], "counts": compressed}]
    common = {"image_id": 1, "category_id": 7, "bbox": [1, 1, 2, 2], "iscrowd": 0, "keypoints": [1, 2, 2]}
    images = [{"id": number, "file_name": "a.jpg", "height": 4, "width": 6} for number in (1, 2)]
    annotations = [common | {"segmentation": shape} for shape in shapes]
    path = writers.write_coco(folder, images, annotations, [{"id": 7, "name": "cat"}])
    return file_subject(path, "coco", mutate=mutate)


@subject("cifar", 1)
def cifar(folder):
    writers.write_cifar(folder, [3])
    return file_subject(folder / "train", "cifar", opened=folder, split="train")


@subject("npy", 1, save=np.save, mutate=mutate_text)
@subject("npz", 1, save=np.savez_compressed, mutate=mutate_bytes)
def numpy_file(folder, save, mutate):
    save(buffer := io.BytesIO(), COLUMNS["grid"])
    return file_subject(folder / "data", "numpy", buffer.getvalue(), mutate=mutate)
