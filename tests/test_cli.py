import subprocess
import sys
from pathlib import Path

import numpy as np
from helpers import encode, picture
from PIL import Image

import feedline as fl


def feedline(*arguments, cwd=None):
    command = [Path(sys.executable).with_name("feedline"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=150)


def test_convert(tmp_path):
    (tmp_path / "in/cat").mkdir(parents=True)
    (tmp_path / "in/cat/1.jpg").write_bytes(encode(picture(40, 40)))
    arguments = ["convert", tmp_path / "in", tmp_path / "out", "--shards", 2]
    done = feedline(*arguments)
    assert (done.returncode, "1/1" in done.stderr, "Wrote 1 records" in done.stdout) == (0, True, True)
    assert fl.open(tmp_path / "out").classes == ["cat"]
    refused = feedline(*arguments)
    assert (refused.returncode, "--overwrite" in refused.stderr, "Traceback" in refused.stderr) == (1, True, False)
    assert feedline(*arguments, "--overwrite").returncode == 0


def test_a_files_name_is_printed_as_text(tmp_path):
    assert "\\x1b[2J[red]" in feedline("convert", tmp_path / "\x1b[2J[red]", tmp_path / "out").stderr


def test_demo(tmp_path):
    done = feedline("demo", "--seconds", 0, cwd=tmp_path)
    assert "images/s" in done.stdout, done.stderr
    assert np.asarray(Image.open(tmp_path / "feedline-demo.png")).std() > 30
    (tmp_path / "mine").mkdir()
    for number in range(3):
        (tmp_path / f"mine/{number}.png").write_bytes(encode(picture(30, 50), "PNG"))
    assert "Using 2 of the 3" in feedline("demo", tmp_path / "mine", "--seconds", 0, "--images", 2, cwd=tmp_path).stdout
