"""Times video clips and audio features against PyTorch's DataLoader doing the same work, turn about.

It needs torch, av and soundfile. With torchaudio installed, the audio peer uses it, and otherwise torch.stft and SciPy.
"""

import argparse
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from reference import add_common_options, forever, rate_of, record

#: Kinetics as it is usually kept: ten seconds at 340 x 256, with x264's defaults. Or a keyframe every second.
VIDEOS, FRAMES, WIDTH, HEIGHT, FPS = 8, 300, 340, 256, 30
KEYFRAME_INTERVALS = {"clips": 250, "clips_short_groups": 30}
CLIP, CLIPS_IN_A_BATCH = 16, 8
#: Each file is listed this often, so that a batch seldom has two clips of one entry, as in a real dataset.
LISTINGS = 200
SOUNDS, SOUND_SECONDS, FILE_RATE, RATE, CROP_SECONDS, SOUNDS_IN_A_BATCH = 16, 10, 44100, 16000, 4, 32
MEL = {"n_fft": 400, "hop_length": 160, "n_mels": 64}
SUFFIXES = {"audio_wav": "wav", "audio_flac": "flac", "audio_mp3": "mp3"}
#: The peer's settings. "threaded" gives each decoder FFmpeg's own threads.
VIDEO_PEERS, AUDIO_PEERS = ["dataloader", "dataloader_threaded"], ["dataloader"]


def write_video(path, photos, interval):
    """A shaky zoom and pan over a photograph, with a smaller one moving across it."""
    import av
    from PIL import Image

    back, front = (Image.open(photo).convert("RGB") for photo in photos)
    back, front = back.resize((2 * WIDTH, 2 * HEIGHT)), front.resize((WIDTH // 3, HEIGHT // 3))
    rng = np.random.default_rng(0)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {"g": str(interval)}, width=WIDTH, height=HEIGHT)
        for turn in np.linspace(0, 2 * np.pi, FRAMES):
            zoom = 1.2 + 0.2 * np.sin(turn)
            left, top = 70 + 60 * np.array([np.sin(2 * turn), np.cos(turn)]) + rng.normal(0, 0.5, 2)
            image = back.resize((WIDTH, HEIGHT), box=(left, top, left + zoom * WIDTH, top + zoom * HEIGHT))
            image.paste(front, (int(110 + 100 * np.cos(3 * turn)), int(85 + 70 * np.sin(2 * turn))))
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())


def write_sound(path, seed):
    import soundfile

    rng = np.random.default_rng(seed)
    seconds = np.arange(SOUND_SECONDS * FILE_RATE)[:, None] / FILE_RATE
    tones = sum(np.sin(2 * np.pi * rng.uniform(80, 4000, 2) * seconds) for _ in range(6))
    soundfile.write(path, 0.1 * tones + rng.normal(0, 0.01, tones.shape), FILE_RATE)


def files_for(workload, options):
    (folder := options.data / workload).mkdir(parents=True, exist_ok=True)
    is_audio = workload in SUFFIXES
    paths = [folder / f"{n}.{SUFFIXES.get(workload, 'mp4')}" for n in range(SOUNDS if is_audio else VIDEOS)]
    for number, path in enumerate(paths):
        if path.exists():
            continue
        draft = path.with_stem("draft")
        if is_audio:
            write_sound(draft, number)
        else:
            write_video(draft, sorted(options.images.rglob("*.JPEG"))[2 * number :][:2], KEYFRAME_INTERVALS[workload])
        draft.rename(path)
    return paths * LISTINGS


def feedline_loader(name, workload, paths, threads):
    import feedline as fl
    from feedline import media as M

    if workload in SUFFIXES:
        waveform = [M.Decode(), M.Downmix(), M.Resample(FILE_RATE, RATE), M.RandomCrop(CROP_SECONDS * RATE)]
        dataset = fl.open(paths).shuffle().map([*waveform, M.MelSpectrogram(RATE, **MEL), M.AmplitudeToDB()])
        batches = dataset.batch(SOUNDS_IN_A_BATCH, last="drop")
        return batches.loader(workers=threads, output="torch", processes=name.endswith("processes"))
    clips = fl.open(paths, sequence_length=CLIP, step=1).shuffle()
    return clips.batch(CLIPS_IN_A_BATCH, last="drop").loader(workers=threads, output="torch")


class PeerClips:
    """Seeks to the keyframe before the clip, decodes up to its end, and converts only its frames."""

    def __init__(self, paths, is_threaded):
        self.paths, self.is_threaded = paths, is_threaded

    def __len__(self):
        return len(self.paths) * (FRAMES - CLIP + 1)

    def __getitem__(self, index):
        import av

        first, video = divmod(index, len(self.paths))
        clip, count = np.empty((CLIP, HEIGHT, WIDTH, 3), np.uint8), 0
        with av.open(str(self.paths[video])) as container:
            stream = container.streams.video[0]
            stream.thread_type, stream.thread_count = ("AUTO", 0) if self.is_threaded else ("SLICE", 1)
            start = int(first / stream.time_base / FPS)
            container.seek(start, stream=stream)
            for frame in container.decode(stream):
                if frame.pts >= start:
                    clip[count] = frame.to_ndarray(format="rgb24", threads=1)
                    if (count := count + 1) == CLIP:
                        return clip
        raise AssertionError("the clip is incomplete")


class PeerSounds:
    """Reads only the crop from the file, so that it too resamples no more than it keeps."""

    def __init__(self, paths):
        import torch

        self.paths = paths
        if importlib.util.find_spec("torchaudio"):
            from torchaudio import transforms as T

            self.features = torch.nn.Sequential(
                T.Resample(FILE_RATE, RATE), T.MelSpectrogram(RATE, **MEL), T.AmplitudeToDB()
            )
        else:
            from feedline.media import MelSpectrogram

            self.filters = torch.from_numpy(MelSpectrogram(RATE, **MEL).filters)
            self.window = torch.hann_window(MEL["n_fft"])

    def features(self, samples):
        import torch
        from scipy.signal import resample_poly

        common = math.gcd(RATE, FILE_RATE)
        samples = torch.from_numpy(resample_poly(samples.numpy(), RATE // common, FILE_RATE // common))
        spectra = torch.stft(samples, MEL["n_fft"], MEL["hop_length"], window=self.window, return_complex=True)
        return 10 * (self.filters @ (spectra.real**2 + spectra.imag**2)).clamp(1e-10).log10()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import soundfile
        import torch

        start = int(torch.randint((SOUND_SECONDS - CROP_SECONDS) * FILE_RATE, ()))
        samples, _ = soundfile.read(self.paths[index], CROP_SECONDS * FILE_RATE, start, dtype="float32")
        return self.features(torch.from_numpy((samples[:, 0] + samples[:, 1]) / 2))


def peer_loader(name, workload, paths, threads):
    from torch.utils.data import DataLoader

    dataset = PeerSounds(paths) if workload in SUFFIXES else PeerClips(paths, name.endswith("threaded"))
    return DataLoader(
        dataset, batch_size(workload), shuffle=True, num_workers=threads, persistent_workers=True, drop_last=True
    )


def batch_size(workload):
    return SOUNDS_IN_A_BATCH if workload in SUFFIXES else CLIPS_IN_A_BATCH


def run_one(name, workload, options):
    work = workload, files_for(workload, options), options.threads
    loader = (feedline_loader if name.startswith("feedline") else peer_loader)(name, *work)
    print(json.dumps({"samples_per_s": round(rate_of(forever(loader), batch_size(workload), options.seconds), 1)}))


def rate(command):
    return json.loads(subprocess.check_output(list(map(str, command))).splitlines()[-1])["samples_per_s"]


def main():
    workloads = [*KEYFRAME_INTERVALS, *SUFFIXES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(workloads)}; all by default")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), f"feedline-media-{os.getuid()}"))
    parser.add_argument("--only", help="time this one contestant, in this process")
    add_common_options(parser)
    parser.set_defaults(seconds=3)
    options = parser.parse_args()
    if options.only:
        return run_one(options.only, options.workloads[0], options)
    common = ["--data", options.data, "--seconds", options.seconds, "--threads", options.threads]
    for workload in options.workloads or workloads:
        files_for(workload, options)
        ours, peers = (
            (["feedline", "feedline, processes"], AUDIO_PEERS) if workload in SUFFIXES else (["feedline"], VIDEO_PEERS)
        )
        names = ours + peers
        commands = {name: [sys.executable, __file__, workload, "--only", name, *common] for name in names}
        rounds = [{name: rate(command) for name, command in commands.items()} for _ in range(options.rounds)]
        medians = {name: statistics.median(rates[name] for rates in rounds) for name in names}
        best = medians[peer := max(peers, key=medians.get)]
        for name in ours:
            record(name.replace("feedline", workload.replace("_", " ")), medians[name], peer, best)
        print(f"\n{workload}: samples a second, and the ratio to the fastest peer")
        for name, median in medians.items():
            print(f"  {name:28}{median:12,.1f}{median / best:7.2f}x", flush=True)
    return None


if __name__ == "__main__":
    main()
