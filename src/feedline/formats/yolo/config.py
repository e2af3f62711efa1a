"""What a YOLO dataset says about itself, in `data.yaml` or in a text file of class names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from feedline.core.errors import DataError, UsageError, quoted
from feedline.formats.common.listing import listing
from feedline.formats.files.loose_files import read_text

#: As labelImg, Darknet and Roboflow call them.
NAME_FILES = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")
USUAL_CONFIGS = ("data.yaml", "dataset.yaml", "data.yml")
MAX_CONFIGS = 16
MAX_KEYPOINTS = 65_536
_CLASSES_KEY = re.compile(rb"""(^|\xef\xbb\xbf|[\r{,])\s*["']?(names|nc)["']?\s*:""", re.MULTILINE)


@dataclass
class Config:
    classes: list[str] | None = None
    class_count: int | None = None
    #: The folders or lists of each split's images, as they are written.
    splits: dict[str, list[str]] = field(default_factory=dict)
    #: What they are relative to, as it is written.
    start: str = ""
    #: How many keypoints an object has, and whether each has 2 values or 3.
    keypoints: tuple[int, int] | None = None


def is_config(path: Path) -> bool:
    return path.name.lower().endswith((".yaml", ".yml")) and bool(_CLASSES_KEY.search(path.read_bytes()))


def config_in(folder: Path) -> Path | None:
    names = [name for name in listing(folder)[0] if name.lower().endswith((".yaml", ".yml"))]
    names = [name for name in names[:MAX_CONFIGS] if is_config(folder / name)]
    names = [name for name in USUAL_CONFIGS if name in names][:1] or names
    if len(names) > 1:
        raise UsageError(f"{folder} holds {quoted(names)}: open one of those files")
    return folder / names[0] if names else None


def class_names_in(folders: Iterable[Path], encoding: str) -> list[str] | None:
    for path in (folder / name for folder in folders for name in NAME_FILES):
        if path.is_file():
            return [line.strip() for line in read_text(path, encoding).strip().splitlines()]
    return None


def read_config(path: Path, encoding: str) -> Config:
    import yaml

    try:
        # This loader makes only lists, dicts and text, so it runs no code, and a class called "no" stays a name.
        given = yaml.load(read_text(path, encoding), yaml.BaseLoader)
        classes = _names(given["names"]) if given.get("names") else None
        count = int(given["nc"]) if given.get("nc") else None
        if classes and count not in (None, len(classes)):
            raise ValueError(f"nc is {count}, but there are {len(classes)} names")
        splits = {key: _texts(given[key]) for key in ("train", "val", "valid", "validation", "test") if given.get(key)}
        config = Config(classes, len(classes) if classes else count, splits, _texts(given.get("path", ""))[0])
        if shape := given.get("kpt_shape"):
            points, values = map(int, _texts(shape))
            if not 0 < points <= MAX_KEYPOINTS or values not in (2, 3):
                raise ValueError(f"kpt_shape should be a number of points up to {MAX_KEYPOINTS:,}, and 2 or 3")
            config.keypoints = points, values
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, IndexError, RecursionError) as error:
        raise DataError(f"{path} cannot be read as a YOLO dataset's settings: {error}") from None
    return config


def _names(names: Any) -> list[str]:
    if not isinstance(names, dict):
        return _texts(names)
    by_number = {int(number): name for number, name in names.items()}
    if sorted(by_number) != list(range(len(names))):
        raise ValueError("the names should be numbered from 0, with none left out")
    return _texts([by_number[number] for number in range(len(names))])


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in values):
        raise ValueError("it has a list or a mapping where a name or a path should be")
    return values
