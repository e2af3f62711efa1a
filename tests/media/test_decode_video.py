import os
import socket
import tarfile

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from films import OPEN_GOP, VIDEOS, all_frames, remux, write_video
from helpers import values_of

import feedline as fl
from feedline import media as M
from feedline import vision as V
from feedline.core.video import decoder, in_memory
from feedline.formats.video import files


def spread(frames, count):
    return frames[np.linspace(0, len(frames) - 1, count).round(6).astype(int)]


def numbers_in(frames, clip):
    return [next(n for n, frame in enumerate(frames) if np.array_equal(frame, own)) for own in clip]


def check_samplings(path):
    frames, data = all_frames(path), path.read_bytes()
    for count in (3, 7, len(frames)):
        assert np.array_equal(M.DecodeVideo(count)(data), spread(frames, count))
    assert np.array_equal(M.DecodeVideo(4, "center", 3)(data), frames[(len(frames) - 10) // 2 :: 3][:4])
    for seed in range(3):
        first, *rest = numbers_in(frames, M.DecodeVideo(3, "random", 4)(data, seed))
        assert rest == [first + 4, first + 8]


@pytest.mark.parametrize("name", VIDEOS)
def test_frames_are_those_of_a_sequential_decode(tmp_path, name):
    check_samplings(write_video(tmp_path / name, **VIDEOS[name]))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("first_packet", [3, 9])
def test_a_video_that_was_cut_without_encoding(tmp_path, suffix, first_packet):
    whole = write_video(tmp_path / "whole.mp4", 48, options=OPEN_GOP)
    check_samplings(remux(whole, tmp_path / f"cut.{suffix}", first_packet))


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """A folder of classes, its files and their frames. They differ in size, and none is as long as a default clip."""
    folder = tmp_path_factory.mktemp("videos")
    kinds = {"run/a.mp4": (15, (48, 64)), "run/b.mkv": (3, (32, 48)), "walk/c.avi": (13, (48, 64))}
    paths = [write_video(folder / name, count, size=size, seed=count) for name, (count, size) in kinds.items()]
    return folder, paths, list(map(all_frames, paths))


def test_random_clips_start_anywhere_and_short_videos_repeat_frames(videos):
    _, (long, short, _), frames = videos
    clips = fl.open([long] * 100).map(M.DecodeVideo(3, "random", 5))
    assert {numbers_in(frames[0], sample["video"])[0] for sample in clips.loader(seed=0)} == set(range(5))
    for op, expected in [((5,), [0, 0, 1, 1, 2]), ((3, "center", 2), [0, 2, 2]), ((4, "random"), [0, 1, 2, 2])]:
        assert numbers_in(frames[1], M.DecodeVideo(*op)(short.read_bytes())) == expected


def test_wherever_the_bytes_lie(videos, tmp_path):
    folder, paths, frames = videos
    contents = [path.read_bytes() for path in paths]
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for number, path in enumerate(paths):
            tar.add(path, f"{number}.mp4")
    pq.write_table(pa.table({"video": contents}), tmp_path / "plain.parquet")
    pq.write_table(
        pa.table({"video": [{"bytes": data, "path": "a.mp4"} for data in contents]}), tmp_path / "hf.parquet"
    )
    shards = fl.convert(fl.open(folder), tmp_path / "shards")
    assert [sample["video"] for sample in shards] == contents
    opened = map(fl.open, (folder, paths, tmp_path / "plain.parquet", tmp_path / "hf.parquet"))
    for dataset in (*opened, shards, fl.open(tmp_path / "a.tar").rename(mp4="video")):
        (batch,) = dataset.map(M.DecodeVideo(4)).batch(3)
        assert all(np.array_equal(clip, spread(own, 4)) for clip, own in zip(batch["video"], frames, strict=True))


def test_a_folder_has_a_record_for_each_video_and_is_never_indexed(videos, monkeypatch):
    monkeypatch.delattr(files, "build_index")
    opened, op = fl.open(videos[0]), M.DecodeVideo(2)
    assert (values_of(opened.map(op), "label"), opened.map(op).classes) == ([0, 0, 1], ["run", "walk"])
    assert len(opened.shuffle().shard(0, 1).map(op)) == len(opened.batch(1).map(op)) == 3
    assert values_of(opened.with_index().filter(lambda label: label == 1, on="label").map(op), "index") == [2]
    assert values_of(opened.with_path().map(op), "path") == list(map(str, videos[1]))
    parts = [values_of(part.map(op), "index") for part in opened.with_index().split([1 / 3, 2 / 3])]
    assert sorted(parts[0] + parts[1]) == [0, 1, 2]


@pytest.mark.slow
def test_processes_and_a_resumed_loader_give_the_same_clips(videos):
    dataset = fl.open(videos[1] * 3).shuffle().map([M.DecodeVideo(2, "random"), V.RandomCrop(16), np.flip]).batch(2)
    loader = dataset.loader(workers=0, seed=3)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), [batch["video"].tolist() for batch in batches]
    with dataset.loader(workers=1, processes=True) as resumed:
        resumed.load_state_dict(state)
        assert [batch["video"].tolist() for batch in resumed] == rest


def test_without_the_op_a_folder_is_still_clips(tmp_path):
    frames = all_frames(write_video(tmp_path / "a.mp4", 33))
    assert np.array_equal(next(iter(fl.open(tmp_path).batch(3)))["video"], [frames[:16], frames[16:32]])


@pytest.mark.parametrize(
    "ops",
    [
        [V.RandomCrop(24), V.RandomHorizontalFlip(), V.ToTensor(), V.Normalize([0.5] * 3, [0.2] * 3)],
        [V.RandomResizedCrop(16), V.ColorJitter(0.4)],
        [V.Resize(16), V.ToTensor()],
        [V.RandomVerticalFlip()],
    ],
)
def test_image_ops_fuse_and_draw_once_for_a_clip(videos, ops):
    dataset, decode = fl.open(videos[1] * 2), M.DecodeVideo(3, "random", 2)
    fused = dataset.map([decode, *ops])
    assert len(fused._pipeline.plan.stages) == 1
    with fused.batch(6).loader(seed=1, workers=2) as loader:
        (batch,) = loader
    (clips,) = dataset.map(decode).batch(6).loader(seed=1)
    for place in range(3):
        frames = fl.from_items([{"image": clip[place]} for clip in clips["video"]])
        for clip, sample in zip(batch["video"], frames.map([np.asarray, *ops]).loader(seed=1), strict=True):
            assert np.array_equal(clip[place], sample["image"])


def test_fusing_keeps_the_checks_of_image_ops(videos):
    one, other = (path.read_bytes() for path in videos[1][:2])
    ops = [M.DecodeVideo(2), V.RandomCrop(16)]
    with pytest.raises(fl.DataError, match="one draw would crop other parts"):
        list(fl.from_arrays({"rgb": [one], "depth": [other]}).map(ops, on=["rgb", "depth"]))
    with pytest.raises(fl.UsageError, match="no longer match"):
        list(fl.from_arrays({"video": [one], "segmentation": np.zeros((1, 2, 48, 64), np.uint8)}).map(ops))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("turn", [(90,), (180,), (270,), (0, True), (90, True)])
def test_a_phone_s_video_is_upright(tmp_path, name, turn):
    stored, data = all_frames(path := write_video(tmp_path / name, 2, turn=turn)), path.read_bytes()
    upright = np.rot90(stored, turn[0] // 90, (1, 2))[:, :, :: -1 if turn[1:] else 1]
    assert np.array_equal(M.DecodeVideo(2)(data), upright)
    assert np.array_equal(M.DecodeVideo(2, orient=False)(data), stored)
    cropped = fl.open(path).map([M.DecodeVideo(2), V.CenterCrop(20)])[0]["video"]
    assert np.array_equal(cropped, [V.CenterCrop(20)(frame) for frame in upright])


def test_an_mp4_file_is_not_demuxed_and_only_what_a_clip_needs_is_decoded(tmp_path, monkeypatch):
    data, decoded, frames_of = write_video(tmp_path / "a.mp4", 60, has_sound=True).read_bytes(), [], decoder._frames
    monkeypatch.delattr(in_memory, "demux")
    monkeypatch.setattr(decoder, "_frames", lambda *a: (decoded.append(f.pts) or f for f in frames_of(*a)))
    M.DecodeVideo(2, "center", 42)(data)
    assert sorted(decoded) == [0, 1, 2, 5, 48, 49, 50]  # for frames 8 and 50


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.mkv", "a.avi", "a.flv", "a.ts"])
def test_a_damaged_file_is_named(tmp_path, name):
    write_video(tmp_path / "0.mp4", 4)
    path = write_video(tmp_path / name, muxer={"movflags": "faststart"} if name == "fast.mp4" else None)
    content = path.read_bytes()
    third = len(content) // 3
    with av.open(str(path)) as container:
        between_packets = [packet.pos for packet in container.demux()][26]
    cuts = [b"", b"not a video" * 99, content[:40], content[:-third], content[:between_packets]]
    ops = [M.DecodeVideo(8), V.CenterCrop(8)]
    for damaged in [content[:third] + bytes(third) + content[2 * third :], *cuts]:
        path.write_bytes(damaged)
        with pytest.raises(fl.DataError, match=rf"{name} \(record 1\)"):
            list(fl.open(tmp_path).map(ops).batch(2).loader(workers=0))
    (batch,) = fl.open(tmp_path).map(ops).batch(2).loader(on_error="replace")
    assert batch["valid"].tolist() == [True, False]
    assert len(fl.open(tmp_path, on_damaged="skip").map(ops)) == 1


def test_bytes_never_lead_to_a_file_or_a_url(tmp_path):
    other = os.fspath(write_video(tmp_path / "other.ts"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        for text in (f"ffconcat version 1.0\nfile {other}\n", playlist.format(other), playlist.format(url), other):
            with pytest.raises(fl.DataError, match="no video"):
                M.DecodeVideo(2)(text.encode())
        for value in (other, url, [{"bytes": None, "path": other}]):
            with pytest.raises(fl.UsageError, match="read_files"):
                list(fl.from_items([{"video": np.ravel(value).tolist()[0]}]).map(M.DecodeVideo(2)))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_what_is_unclear_is_refused(videos):
    folder, paths, _ = videos
    for program, complaint in [
        (lambda: M.DecodeVideo(16, stride=4), '16, "random", stride=4'),
        (lambda: M.DecodeVideo(16, "middle"), "center"),
        (lambda: M.DecodeVideo(0), "frames must be"),
        (lambda: fl.open(folder, sequence_length=2).map(M.DecodeVideo(2))[0], "decode=False"),
        (lambda: fl.open(folder).balance("label").map(M.DecodeVideo(2)), "decode=False"),
        (lambda: fl.open(folder).skip(1).map(M.DecodeVideo(2)), "decode=False"),
        (lambda: fl.open(folder).shuffle(reshuffle=False).skip(1).map(M.DecodeVideo(2)), "decode=False"),
        (lambda: fl.open(folder, decode=False).map(V.Resize(8))[0], "for videos DecodeVideo"),
        (lambda: fl.open(folder).batch_by("label", 2).map(M.DecodeVideo(2)), "decode=False"),
        (lambda: fl.open(folder).split([0.5, 0.5], group="label")[0].map(M.DecodeVideo(2)), "decode=False"),
        (lambda: fl.open(folder, stride=2, decode=False), "to DecodeVideo"),
        (lambda: fl.open([(paths[0], 1, 0.1, 0.3)], decode=False), "starts and ends"),
    ]:
        with pytest.raises(fl.UsageError, match=complaint):
            program()
