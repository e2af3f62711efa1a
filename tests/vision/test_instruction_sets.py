"""Some kernels have a form for each width of vector. Each form that this machine can run gives the same results."""

import os

import numpy as np
import pytest
from helpers import encode, gap, picture, pillow_rgb, printed_by
from PIL import Image
from sounds import encoded, libsndfile, sound

from feedline.core.instruction_sets import LEVELS, levels_within
from feedline.core.kernel_cache import own_target

LOWER = {"generic": {"NUMBA_CPU_NAME": "generic"}}
LOWER |= {name: LEVELS[name].variables for name in levels_within(own_target())[:-1]}
PROGRAM = """
    import sys
    from pathlib import Path
    import numpy as np
    from feedline import media as M, vision as V
    folder = Path(sys.argv[1])
    pixels = V.Decode()((folder / "a.jpg").read_bytes())
    samples = M.Decode()((folder / "a.mp3").read_bytes())
    np.savez(folder / "results.npz", pixels=pixels, resized=V.Resize((50, 70))(pixels), samples=samples)
"""


@pytest.mark.slow
@pytest.mark.parametrize("level", LOWER)
def test_narrower_vectors_give_the_references_results(tmp_path, level):
    (tmp_path / "a.jpg").write_bytes(jpeg := encode(picture(90, 301)))
    (tmp_path / "a.mp3").write_bytes(mp3 := encoded(sound(), format="MP3"))
    printed_by(PROGRAM, tmp_path, env=os.environ | LOWER[level] | {"FEEDLINE_COMPILE_IN_BACKGROUND": "0"})
    results, pixels = np.load(tmp_path / "results.npz"), pillow_rgb(jpeg)
    assert np.array_equal(results["pixels"], pixels)
    assert gap(results["resized"], Image.fromarray(pixels).resize((70, 50), Image.Resampling.BILINEAR)) <= 1
    np.testing.assert_allclose(results["samples"], libsndfile(mp3), atol=1e-4)
