"""Images named one by one, in a Python list or a text file."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from feedline.core.source import Source
from feedline.formats.kinds import IMAGE
from feedline.formats.lists import is_list_of, open_list
from feedline.formats.target import PathLike, Target

detect = partial(is_list_of, IMAGE)


def open(
    target: Target,
    root: PathLike | None = None,
    labels: Sequence[Any] | None = None,
    classes: Sequence[str] | None = None,
    encoding: str = "utf-8-sig",
) -> Source:
    return open_list(IMAGE, target, root, labels, classes, encoding).files
