import re
from pathlib import Path

import pytest
from helpers import encode, picture

import feedline as fl
from feedline import vision as V

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := Path("imagenet/train/cat")).mkdir(parents=True)
    for number in range(256):
        (folder / f"{number}.jpg").write_bytes(encode(picture(16, 16)))
    shapes = []
    exec(
        EXAMPLES[name].replace("range(90)", "range(1)"), {"fl": fl, "V": V, "step": lambda x, y: shapes.append(x.shape)}
    )
    assert "assert" in EXAMPLES[name] or shapes == [(256, 3, 224, 224)]
