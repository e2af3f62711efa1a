import os
import shutil
import socket

import av
import numpy as np
import pytest
from films import OPEN_GOP, UNEVEN, VIDEOS, X264, all_frames, remux, scenes, write_video
from helpers import encode, pillow_rgb, printed_by, values_of
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline import vision as V
from feedline.core.video import decoder
from feedline.formats.video import files


def check_clips(path, frames, length, step, stride, batch=1):
    dataset = fl.open(path, sequence_length=length, step=step, stride=stride).with_index()
    firsts = range(0, len(frames) - (length - 1) * stride, step)
    assert len(dataset) == len(firsts)
    for rows in dataset.shuffle().batch(batch).loader(workers=0):
        for index, clip in zip(rows["index"], rows["video"], strict=True):
            assert np.array_equal(clip, frames[firsts[index] :: stride][:length]), firsts[index]


def check_every_frame(path):
    frames = all_frames(path)
    assert len(np.unique(frames, axis=0)) == len(frames) > 20
    singly = fl.open(path, sequence_length=1)
    assert len(singly) == len(frames)
    assert [n for n, frame in enumerate(frames) if not np.array_equal(singly[n]["video"][0], frame)] == []
    check_clips(path, frames, 4, 3, 5, batch=2)


@pytest.mark.parametrize("name", VIDEOS)
def test_frames_are_those_of_a_sequential_decode(tmp_path, name, monkeypatch):
    outcomes, fill = [], decoder._fill
    monkeypatch.setattr(decoder, "_fill", lambda *arguments: outcomes.append(fill(*arguments)) or outcomes[-1])
    check_every_frame(write_video(tmp_path / name, **VIDEOS[name]))
    assert all(outcomes)  # the first keyframe tried was the right one


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("first_packet", [3, 9])  # amid a group, and at a keyframe that has frames before it
def test_a_video_that_was_cut_without_encoding(tmp_path, suffix, first_packet):
    whole = write_video(tmp_path / "whole.mp4", 48, options=OPEN_GOP)
    check_every_frame(remux(whole, tmp_path / f"cut.{suffix}", first_packet))


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    path = write_video(tmp_path_factory.mktemp("film") / "film.mp4", 60, options=OPEN_GOP)
    return path, all_frames(path)


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 70), st.integers(1, 19), st.integers(1, 6))
def test_any_length_step_and_stride(film, length, step, stride, batch):
    check_clips(*film, length, step, stride, batch)


def test_only_what_a_clip_needs_is_decoded(tmp_path, monkeypatch):
    clips = fl.open(write_video(tmp_path / "a.mp4", 60), sequence_length=2, step=1, stride=36)
    decoded, frames_of = [], decoder._frames
    monkeypatch.setattr(decoder, "_frames", lambda *a: (decoded.append(f.pts) or f for f in frames_of(*a)))
    clips[8]
    # Each of the two is its group's second P-frame: two groups are passed over, and so are the plain B-frames.
    assert sorted(decoded) == [0, 1, 2, 5, 36, 37, 38, 41]


def test_class_folders_shards_and_sizes(tmp_path):
    names = {"run/a.MP4": 9, "run/b.mkv": 3, "walk/deep/c.avi": 13}
    frames = [all_frames(write_video(tmp_path / name, count, seed=count)) for name, count in names.items()]
    dataset = fl.open(tmp_path, sequence_length=4, origins=True, on_short="skip")
    assert dataset.classes == ["run", "walk"]
    assert dataset.schema["video"] == fl.Field("uint8", (4, 48, 64, 3))
    expected = [(0, 0, 0), (0, 0, 4), (1, 2, 0), (1, 2, 4), (1, 2, 8)]
    for mode in ("global", "stick", "rotate"):
        seen = []
        for rank in range(2):
            for batch in dataset.shuffle(locality=1).shard(rank, 2, mode).batch(2, last="fill"):
                rows = zip(*(batch[name][batch["valid"]] for name in dataset.schema), strict=True)
                for clip, label, video, first in rows:
                    assert np.array_equal(clip, frames[video][first : first + 4])
                    seen.append((label, video, first))
        assert sorted(seen) == expected

    small = all_frames(write_video(tmp_path / "walk/deep/small.mp4", 4, size=(16, 32)))
    mixed = fl.open(tmp_path, sequence_length=4, on_short="skip")
    assert mixed.schema["video"] == fl.Field("uint8", (None, None, None, 3))
    for each in (mixed, fl.convert(mixed, tmp_path / ".shards")):
        (batch,) = each.batch(6)
        assert np.array_equal(batch["video"][5], small)
        assert np.array_equal(batch["video"][1], frames[0][4:8])


def test_a_short_video_gives_one_clip_or_a_warning(tmp_path, caplog):
    paths = [write_video(tmp_path / f"{count}.mp4", count) for count in (4, 9)]
    short, long = map(all_frames, paths)
    entries = [*((path, None, 0, 0) for path in paths), (paths[1], None, 0.09, 0.1)]  # the last is between two frames
    dataset, skipping = (fl.open(entries, sequence_length=4, stride=2, on_short=way) for way in ("repeat", "skip"))
    assert np.array_equal(next(iter(dataset.batch(9)))["video"], [short[[0, 2, 3, 3]], long[:8:2], long[[3] * 4]])
    assert np.array_equal(next(iter(skipping.batch(9)))["video"], [long[:8:2]])
    assert values_of(dataset.with_path(), "path") == [str(paths[number]) for number in (0, 1, 1)]
    with pytest.raises(fl.UsageError, match="other data"):
        dataset.loader().load_state_dict(skipping.loader().state_dict())
    assert not caplog.text
    fl.open(entries, sequence_length=4, stride=2).loader().load_state_dict(skipping.loader().state_dict())
    assert "2 videos, such as" in caplog.text


@pytest.mark.parametrize(
    ("name", "muxer"),
    [("a.ts", None), ("a.flv", {"flvflags": "no_duration_filesize"}), ("a.mp4", VIDEOS["segment-index.mp4"]["muxer"])],
)
def test_a_stream_that_was_cut_between_frames_is_refused(tmp_path, name, muxer):
    content = (path := write_video(tmp_path / name, muxer=muxer)).read_bytes()
    assert len(fl.open(path, sequence_length=1)) == 40
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux()]
    # After a P-frame, one or two of the B-frames that are shown before it.
    cuts = [content.rindex(b"moof") + shift for shift in (-4, 20)] if name == "a.mp4" else starts[26:29]
    for cut in cuts + [starts[24] + 100] * (name == "a.ts"):
        path.write_bytes(content[:cut])
        with pytest.raises(fl.DataError, match=f"{name}.*(truncated|damaged)"):
            fl.open(path, sequence_length=1)


def test_workers_and_tables_that_are_not_kept_in_memory(film, monkeypatch):
    monkeypatch.setattr(files, "KEPT_BYTES", 0)
    dataset = fl.open(film[0], sequence_length=5).map(np.asarray, on="video").batch(3)
    for options in ({"workers": 3}, {"workers": 1, "processes": True}):
        with dataset.loader(**options) as loader:
            assert np.array_equal(np.concatenate([batch["video"] for batch in loader]).reshape(film[1].shape), film[1])


def test_image_ops_draw_once_for_a_clip(film):
    ops = [V.RandomResizedCrop(16), V.RandomHorizontalFlip(), V.ColorJitter(0.4), V.ToTensor()]
    clips = fl.open(film[0], sequence_length=4)
    (batch,) = clips.map(ops, on="video").batch(15).loader(seed=0)
    assert batch["video"].shape == (15, 4, 3, 16, 16)
    for place in range(4):
        (frames,) = fl.from_arrays({"image": film[1][place::4]}).map(ops).batch(15).loader(seed=0)
        assert np.array_equal(batch["video"][:, place], frames["image"])


def test_a_decoder_carries_nothing_from_one_video_to_the_next(tmp_path):
    kinds = [{}, {}, {"options": OPEN_GOP}, {"options": {"crf": "40"}}, {"colorspace": 1}, VIDEOS["hevc.mp4"]]
    paths = [write_video(tmp_path / f"{seed}.mp4", 30, seed=seed, **kind) for seed, kind in enumerate(kinds)]
    paths.append(write_video(tmp_path / "in-band.mp4", 30, options={"x264-params": f"{X264}:repeat-headers=1"}))
    frames = list(map(all_frames, paths))
    for clip in fl.open(paths, sequence_length=2, origins=True).shuffle().loader(workers=0):
        assert np.array_equal(clip["video"], frames[clip["video_index"]][clip["first_frame"] :][:2])


def test_a_split_keeps_each_video_in_one_part(tmp_path):
    paths = [write_video(tmp_path / f"{seed}.mp4", 32, seed=seed) for seed in range(4)]
    clips = fl.open(paths, sequence_length=8, origins=True)
    overlapping = fl.open(paths[0], sequence_length=8, step=1)
    for leaking in (clips, clips.cache(), fl.concat([clips]), overlapping, fl.open(paths)):
        with pytest.raises(fl.UsageError, match="clips of one video in several parts"):
            len(leaking.split([0.5, 0.5])[0])
    parts = [values_of(part, "video_index") for part in clips.split([0.5, 0.5], group="video_index")]
    assert sorted(sorted(part).count(video) for part in parts for video in range(4)) == [0] * 4 + [4] * 4


def test_clips_are_split_as_any_records_where_that_is_asked_for_or_harmless(tmp_path):
    paths = [write_video(tmp_path / f"{seed}.mp4", 32, seed=seed) for seed in range(4)]
    for clips, group in [
        (fl.open(paths, sequence_length=8), False),
        (fl.open(paths, sequence_length=20), None),
        (fl.open(paths[0], sequence_length=8), None),
    ]:
        plain = fl.from_arrays({"id": range(len(clips))}).split([0.5, 0.5])[0]
        assert values_of(clips.with_index("id").split([0.5, 0.5], group=group)[0]) == values_of(plain)


def test_remote_videos(tmp_path, s3):
    frames = [all_frames(write_video(tmp_path / name, 16)) for name in ("a/1.mp4", "b/2.ts")]
    (batch,) = fl.open(s3.upload(tmp_path), storage_options=s3.options).batch(2)
    assert batch["label"].tolist() == [0, 1]
    assert np.array_equal(batch["video"], frames)


def test_a_state_is_for_one_way_of_cutting(film):
    state = fl.open(film[0], sequence_length=5).loader().state_dict()
    with pytest.raises(fl.FeedlineError, match="other data"):
        fl.open(film[0], sequence_length=4, step=5).loader().load_state_dict(state)


@pytest.mark.parametrize("turn", [(90,), (180,), (270,), (0, True), (90, True)])
def test_a_phone_s_video_is_upright(tmp_path, turn):
    stored = all_frames(path := write_video(tmp_path / "a.mp4", 2, turn=turn))
    upright = np.rot90(stored, turn[0] // 90, (1, 2))[:, :, :: -1 if turn[1:] else 1]
    assert np.array_equal(fl.open(path, sequence_length=2)[0]["video"], upright)
    assert np.array_equal(fl.open(path, sequence_length=2, orient=False)[0]["video"], stored)


LISTS = {
    "spaces": "my film.mp4 3 0.4 0.8\nmy film.mp4 7 2 0\n",
    "a spaced header": "path label start end\nmy film.mp4 3 0.4 0.8\nmy film.mp4 7 2 99\n",
    "a title": "The frames that we train on\nmy film.mp4 3 .4 .8\nmy film.mp4 7 2 0\n",
    "commas and an open end": "path,label,start,end\r\nmy film.mp4,3,0.4,0.8\r\nmy film.mp4,7,2,\r\n",
    "another order": "label;time_end;split;File;time_start\n3;0.8;a;my film.mp4;0.4\n7;3;a;my film.mp4;2\n",
    "frames": "path\tlabel\tStart frame\tEnd frame\nmy film.mp4\t3\t10\t20\nmy film.mp4\t7\t50\t60\n",
}


@pytest.mark.parametrize("name", LISTS)
def test_lists_with_starts_and_ends(tmp_path, film, name):
    shutil.copy(film[0], tmp_path / "my film.mp4")
    (tmp_path / "list.txt").write_bytes(LISTS[name].encode())
    (batch,) = fl.open(tmp_path / "list.txt", sequence_length=5).batch(9)
    assert batch["label"].tolist() == [3, 3, 7, 7]
    assert np.array_equal(np.concatenate(batch["video"]), film[1][np.r_[10:20, 50:60]])


def test_each_clip_has_the_other_columns_of_its_row(tmp_path, film):
    shutil.copy(film[0], tmp_path / "a.mp4")
    (tmp_path / "metadata.csv").write_text("file_name,caption,start,end\na.mp4,a dive,0.4,0.8\na.mp4,a splash,2,2.2\n")
    for path in (tmp_path, tmp_path / "metadata.csv"):
        (batch,) = fl.open(path, sequence_length=5).batch(9)
        assert (list(batch), batch["caption"]) == (["video", "file_name", "caption"], ["a dive", "a dive", "a splash"])
        assert np.array_equal(np.concatenate(batch["video"]), film[1][np.r_[10:20, 50:55]])


def test_seconds_count_from_the_first_frame_at_any_rate(tmp_path):
    path = write_video(tmp_path / "a.mkv", ticks=UNEVEN + 250)
    seconds = (UNEVEN - UNEVEN[0]) / 25
    for entry, unit in [((path, "a", seconds[7], seconds[19]), None), ((path, None, 7, 19), "frames")]:
        dataset = fl.open([entry], sequence_length=1, origins=True, unit=unit)
        assert values_of(dataset, "first_frame") == list(range(7, 19))


@pytest.mark.parametrize(
    ("content", "options", "complaint"),
    [
        ("a.mp4 1 2", {}, "a label, a start and an end"),
        ("a.mp4,1\na.mp4,1,2", {}, "line 2.*no end"),
        ("a.mp4;1;0,5;2", {}, "line 1: '0,5'"),
        ("a.mp4 1 0:01 0:02", {}, "line 1: '0:01'"),
        ("a.mp4 1 2 1", {}, "before the end"),
        ("a.mp4 1 10 20", {}, r"a\.mp4 has 60 frames.*unit="),
        ("a.mp4 1 0.5 20", {"unit": "frames"}, "whole frames"),
        ("a.mp4,1,1,2,3", {}, "head the one"),
        ("../a.mp4 1", {}, "outside"),
        ("b.mp4 1", {}, r"b\.mp4.*missing"),
        ("a.mp4 1", {"sequence_length": 61}, "spans 61 frames"),
        ("a.mp4 1", {"stride": 0}, "stride must be"),
    ],
)
def test_a_list_that_is_unclear_is_refused(tmp_path, film, content, options, complaint):
    shutil.copy(film[0], tmp_path / "a.mp4")
    (tmp_path / "list.csv").write_text(content)
    with pytest.raises(fl.FeedlineError, match=complaint):
        len(fl.open(tmp_path / "list.csv", **options))


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.mkv", "a.avi", "a.flv"])
def test_a_damaged_file_is_named(tmp_path, film, name):
    shutil.copy(film[0], tmp_path / "sound.mp4")
    path = write_video(tmp_path / name, muxer={"movflags": "faststart"} if name == "fast.mp4" else None)
    content = path.read_bytes()
    third = len(content) // 3
    with av.open(str(path)) as container:
        between_packets = [packet.pos for packet in container.demux()][24]
    cuts = [b"", b"not a video" * 99, content[:40], content[:-third], content[:between_packets]]
    for damaged in [*cuts, content[:third] + bytes(third) + content[2 * third :]]:
        path.write_bytes(damaged)
        with pytest.raises(fl.DataError, match=name):
            list(fl.open(tmp_path, sequence_length=4))
    path.write_bytes(content[:-third])
    assert len(fl.open(tmp_path, sequence_length=4, on_damaged="skip")) == 15


@pytest.mark.parametrize(("number", "offset"), [(12, 300), (13, 5)])  # a keyframe's body, and a P-frame's header
def test_damage_within_frames_spoils_only_the_clips_that_need_them(tmp_path, number, offset):
    frames = all_frames(path := write_video(tmp_path / "a.mp4", 36))
    with av.open(str(path)) as container, path.open("r+b") as file:
        packet = list(container.demux())[number]
        file.seek(packet.pos + offset)
        file.write(b"\xff" * (packet.size - offset))
    dataset = fl.open(path, sequence_length=12)
    with pytest.raises(fl.DataError, match=r"a\.mp4, frames 12 to 23 \(record 1\).*damaged"):
        list(dataset.batch(3))
    (batch,) = dataset.batch(3).loader(on_error="replace")
    assert batch["valid"].tolist() == [True, False, True]
    assert np.array_equal(batch["video"][2], frames[24:])
    os.truncate(path, 100)
    with pytest.raises(fl.DataError, match="truncated or replaced"):
        dataset[0]


def test_a_file_never_leads_to_another_or_to_a_url(tmp_path):
    write_video(tmp_path / "other.ts")
    with socket.create_server(("127.0.0.1", 0)) as server:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        for text in ("ffconcat version 1.0\nfile other.ts\n", playlist.format("other.ts"), playlist.format(url)):
            (tmp_path / "a.mp4").write_text(text)
            with pytest.raises(fl.DataError, match=r"a\.mp4.*no video"):
                fl.open(tmp_path / "a.mp4")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    os.mkfifo(tmp_path / "pipe.mp4")
    with pytest.raises(fl.DataError, match="not a regular file"):
        fl.open(tmp_path / "pipe.mp4")


def test_folders_of_frames(tmp_path):
    encoded = [encode(pixels) for pixels in scenes(12)]
    for folder in ("run/1", "run/2", "walk/1"):
        (tmp_path / folder).mkdir(parents=True)
        for number, image in enumerate(encoded):
            (tmp_path / folder / f"frame{number}.jpg").write_bytes(image)
    frames = np.array([pillow_rgb(image) for image in encoded])
    check_clips(tmp_path / "run/1", frames, 3, 2, 4, batch=2)
    dataset = fl.open(tmp_path, sequence_length=6)
    assert (dataset.classes, values_of(dataset.select("label"), "label")) == (["run", "walk"], [0, 0, 0, 0, 1, 1])
    assert list(fl.open(tmp_path / "run", sequence_length=6).schema) == ["video"]
    for content in (encoded[0][:-300], encode(scenes(1, (8, 8))[0])):
        (tmp_path / "walk/1/frame7.jpg").write_bytes(content)
        with pytest.raises(fl.DataError, match=r"walk/1/frame7\.jpg"):
            dataset[5]


def test_without_pyav_the_error_gives_the_command(film):
    code = """
        import sys
        sys.modules["av"] = None
        import feedline as fl
        try:
            fl.open(sys.argv[1])
        except fl.UsageError as error:
            print(error)
    """
    assert 'needs av: run pip install ".[all]"' in printed_by(code, film[0])
