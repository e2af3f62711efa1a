"""Tells the pictures that come with a README or a training run from a dataset of images."""

import re
from itertools import islice
from pathlib import Path

from feedline.formats.common.suffixes import without_numbers
from feedline.formats.files.folders import names_in
from feedline.formats.files.kinds import IMAGE
from feedline.formats.files.metadata import METADATA_FILES

#: Pictures that illustrate a dataset or a run are at most this many, and lie in such folders or have such names.
MAX_ILLUSTRATIONS = 32
_FIGURE_FOLDER = re.compile(r"((assets|docs?|figs|figures?|notebooks|plots?|reports?|resources|static)/)+(images/)?")
_FIGURE = re.compile(r"accuracy|banner|confusion|curve|distribution|logo|loss|overview|pipeline|teaser")


def has_only_illustrations(folder: Path) -> bool:
    """Whether it has images, and they are such as come with a README, which must not hide its records."""
    names = [name.lower() for name in islice(names_in(IMAGE, folder), MAX_ILLUSTRATIONS + 1)]
    if not 0 < len(names) <= MAX_ILLUSTRATIONS or any((folder / name).is_file() for name in METADATA_FILES):
        return False
    loose = [name for name in names if not _FIGURE_FOLDER.fullmatch(name[: name.rfind("/") + 1])]
    if any("/" in name for name in loose) or len(set(map(without_numbers, loose))) < len(loose):
        return False  # they have classes, or are numbered
    return sum(not _FIGURE.search(name) for name in loose) <= 1
