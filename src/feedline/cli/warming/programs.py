"""Small programs that between them call every kernel, with the types that users' programs do.

To cover a new kernel, add a line or a program that reaches it. Each runs in an empty folder. Put long ones first.
"""

import json
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import feather, parquet

import feedline as fl
from feedline import media as M
from feedline import vision as V
from feedline.conversion import WRITTEN_FORMATS
from feedline.core.columns import Blobs
from feedline.core.op import allocator
from feedline.formats.tfrecord import example
from feedline.storage.cache import cached_files
from feedline.vision.device.deferred import DeferringOps
from feedline.vision.device.packed import Packed
from feedline.vision.jpeg.index import build_crop_indexes

Program = Callable[[], None]

#: By name, each program and the optional packages that it needs.
PROGRAMS: dict[str, tuple[Program, tuple[str, ...]]] = {}
ROWS = 8
_CROP = [V.Decode(), V.RandomResizedCrop(32), V.RandomHorizontalFlip()]
_FINISH = [V.ToTensor(), V.Normalize((0.5, 0.5, 0.5), (0.25, 0.25, 0.25))]


def _program(*needs: str) -> Callable[[Program], Program]:
    return lambda program: PROGRAMS.setdefault(program.__name__, (program, needs))[0]


def _run(dataset: fl.Dataset, **options: Any) -> None:
    """In batches, and then one record alone."""
    for _ in dataset.shuffle().batch(ROWS, **options).loader(0, seed=0):
        pass
    dataset[0]


def _noise(*shape: int) -> Any:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def _photos(suffix: str = "jpg", **options: Any) -> fl.Dataset:
    for number in range(ROWS):
        (folder := Path(suffix, str(number % 2))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(_noise(48 + number, 64, 3)).save(folder / f"{number}.{suffix}", **options)
    return fl.open(suffix)


def _tokens(dtype: str, count: int = ROWS) -> list[Any]:
    return [np.arange(1 + number % 13, dtype=dtype) for number in range(count)]


def _megatron(documents: list[Any]) -> fl.Dataset:
    lengths, version, uint16 = np.array(list(map(len, documents)), np.int32), 1, 8
    header = struct.pack("<9sQBQQ", b"MMIDIDX", version, uint16, len(lengths), len(lengths) + 1)
    tables = (lengths, 2 * (lengths.cumsum() - lengths), np.arange(len(lengths) + 1))
    Path("corpus.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    np.concatenate(documents).tofile("corpus.bin")
    return fl.open("corpus.idx")


@_program()
def jpegs() -> None:
    for photos in (files := _photos(), fl.convert(files, "shards")):
        _run(photos.map([*_CROP, *_FINISH]))
        _run(photos.map([V.Decode(), V.Resize(40), V.CenterCrop(32), *_FINISH]))
    _run(fl.from_items(list(photos)).map([*_CROP, *_FINISH]))


@_program("av")
def sounds() -> None:
    import av

    for suffix, codec in {"flac": "flac", "mp3": "libmp3lame", "wav": "pcm_s16le"}.items():
        if codec not in av.codecs_available:
            continue
        with av.open(path := f"sound.{suffix}", "w") as file:
            stream: Any = file.add_stream(codec, 44100, layout="stereo")
            frame = av.AudioFrame.from_ndarray(_noise(2, 22050) / np.float32(512), "fltp", "stereo")
            frame.sample_rate, frame.pts = 44100, 0
            file.mux(stream.encode(frame) + stream.encode())
        mono = [M.Decode(16000), M.Downmix()]
        for ops in (
            [M.CropOrPad(9000)],
            [
                M.SpeedPerturbation(16000, [0.9, 1.1]),
                M.RandomCrop(4000),
                M.MelSpectrogram(n_mels=32),
                M.AmplitudeToDB(),
            ],
            [M.CropOrPad(4000), M.Spectrogram(), M.TimeMasking(4)],
            [M.WhisperLogMel()],
        ):
            _run(fl.open([path] * 2).map([*mono, *ops]))
        _run(fl.open([path] * 2).map(mono), pad={"audio": 0})


@_program()
def colours() -> None:
    photos = fl.from_arrays({"image": _noise(ROWS, 48, 64, 3), "label": np.arange(ROWS)})
    for ops in (
        [V.ColorJitter(0.4, 0.4, 0.4, 0.1), V.RandomGrayscale(0.2), V.GaussianBlur(5)],
        [V.RandomRotation(30), V.RandAugment()],
        [V.Grayscale(3)],
    ):
        _run(photos.map([V.RandomResizedCrop(32), *ops, *_FINISH]))
    for scaling in (_FINISH, []):
        list(photos.map([V.CenterCrop(32), *scaling]).batch(ROWS).map(V.MixUp(num_classes=ROWS)).loader(0))


@_program()
def other_images() -> None:
    for photos in (_photos(progressive=True), _photos("png")):
        _run(photos.map([V.Decode(), V.CenterCrop(32)]))
    _run(photos.map([V.Decode("GRAY"), V.CenterCrop(32)]))
    Image.fromarray(_noise(48, 64) % 4).save("mask.png")
    pair = {"image": photos[0]["image"], "mask": Path("mask.png").read_bytes()}
    _run(fl.from_items([pair]).map([V.Decode(), V.RandomResizedCrop(32)], on=["image", "mask"]))


@_program()
def geometry() -> None:
    pixels = _noise(ROWS, 48, 64, 3)
    np.save("image.npy", pixels)
    for photos in (fl.from_arrays({"image": pixels}), fl.from_arrays({"image": np.load("image.npy", mmap_mode="r")})):
        for op in (V.RandomCrop(32, padding=4), V.RandomResizedCrop(32)):
            for scaling in ([], _FINISH, [*_FINISH, V.ToDtype("float16")]):
                _run(photos.map([op, *scaling]))
    samples = [{"image": image, "mask": image[..., 0] % 4} for image in pixels]
    _run(fl.from_items(samples).map([V.RandomResizedCrop(32), V.RandomRotation(30)], on=["image", "mask"]))
    _run(photos.map([V.RandomResizedCrop(32, interpolation="bicubic"), *_FINISH]))
    for op in (V.RandomCrop(32), V.RandomResizedCrop(32)):
        _run(fl.from_arrays({"image": pixels.astype(np.float32)}).map([op, V.ToCHW()]))


@_program()
def record_files() -> None:
    rows = [{"image": bytes(n + 1), "label": n, "tokens": row, "x": 0.5} for n, row in enumerate(_tokens("int64"))]
    for format in WRITTEN_FORMATS:
        records = fl.from_items(rows)
        records = records.select("image", "label") if format in ("mxnet", "webdataset") else records
        _run(fl.convert(records, format, format=format), pad={"tokens": 0} if "tokens" in records.schema else None)


@_program()
def language_models() -> None:
    corpora = [fl.from_arrays({"tokens": _tokens(dtype, 2000)}) for dtype in ("uint16", "int32", "uint32", "int64")]
    for documents in (*corpora, fl.convert(corpora[0], "shards"), _megatron(_tokens("uint16", 2000))):
        _run(documents.take(ROWS), pad={"tokens": 0})
        parts = [documents.shuffle().pack("tokens", 2048, split=split) for split in (True, False)]
        mixed = fl.mix(parts, [0.5, 0.5], length=4 * ROWS).cast(tokens="int64").batch(ROWS).loader(0, seed=0)
        next(iter(mixed))
        mixed.load_state_dict(mixed.state_dict())
        list(mixed)
    _run(fl.from_arrays({"tokens": [*_tokens("int32"), np.zeros(1 << 16, np.int32)]}).pack("tokens", 2048))
    np.arange(ROWS * 2048, dtype="uint16").tofile("tokens.bin")
    _run(fl.open("tokens.bin", dtype="uint16", sequence_length=2048).cast(tokens="int64"))


@_program()
def tables() -> None:
    rows = [{"text": "a" * (n + 1), "label": n, "flag": n > 2, "tokens": [n] * (n + 1)} for n in range(ROWS)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("rows.json").write_text(json.dumps(rows))
    Path("rows.csv").write_text("title\ncount,label\n" + "2,1\n" * ROWS)
    parquet.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    feather.write_feather(pa.Table.from_pylist(rows), "rows.arrow", compression="uncompressed")
    for suffix in ("jsonl", "json", "parquet", "arrow"):
        _run(fl.open(f"rows.{suffix}"), pad={"tokens": 0})
    _run(fl.open("rows.csv", skip_lines=1))
    parquet.write_table(pa.table({"text": ["a"] * 1000}), "words.parquet")
    _run(fl.open("words.parquet"))
    _photos()
    Path("files.csv").write_text("path,label,age\n0/0.jpg,1,3\n")
    _run(fl.open("files.csv", root="jpg"))


@_program("av")
def videos() -> None:
    import av

    if "libx264" not in av.codecs_available:
        return
    with av.open("film.mp4", "w") as film:
        stream = film.add_stream("libx264", rate=25, width=64, height=48)
        for frame in _noise(ROWS, 48, 64, 3):
            film.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        film.mux(stream.encode())
    ops = [V.RandomResizedCrop(32), *_FINISH]
    _run(fl.open("film.mp4", sequence_length=2).map(ops, on="video"))
    _run(fl.from_items([{"video": Path("film.mp4").read_bytes()}]).map([M.DecodeVideo(2), *ops]))


@_program()
def packing_for_a_gpu() -> None:
    """The host's part of `decode_on="device"`."""
    files = Blobs.from_rows([_photos()[0]["image"]]).data
    for ops in ([*_CROP, *_FINISH], _CROP):
        chain, keys = DeferringOps(tuple(ops)), [np.zeros(1, np.uint64)] * len(ops)
        deferred: Any = chain.apply(Blobs(files, build_crop_indexes(files)), keys, allocator(1))
        Packed(deferred[0])


@_program()
def without_records() -> None:
    """Kernels for what cannot be made here: files on a server, and TensorFlow's SequenceExamples."""
    numbers, flags = np.zeros(0, np.int64), np.zeros(0, np.uint8)
    cached_files._first_outside(numbers, numbers, numbers, numbers)
    for present in (flags, flags.view(bool)):
        cached_files._absent_pages(present, 0, numbers, numbers, numbers)
    example.count_steps(flags, numbers.reshape(0, 2), numbers)
