"""A folder of images: flat, or with a subfolder for each class."""

from collections.abc import Sequence
from functools import partial

from feedline.core.source import Source
from feedline.formats.folders import is_folder_of, open_folder
from feedline.formats.kinds import IMAGE
from feedline.formats.target import Target

detect = partial(is_folder_of, IMAGE)


def open(target: Target, labels: bool = True, classes: Sequence[str] | None = None) -> Source:
    return open_folder(IMAGE, target, labels, classes)
