"""Turns a data frame that pandas wrote as one object of objects into JSON Lines, which have random access."""

import json
from collections.abc import Iterator
from pathlib import Path

from feedline.core.errors import DataError

ORIENTS = ("columns", "index")
#: The frame's index has the name that it gets in a CSV file from pandas.
INDEX = "Unnamed: 0"
#: For the errors of files that may be such frames. Only the user knows whether the outer keys are columns or rows.
ADVICE = 'If pandas\' to_json() wrote it, give orient="columns", or the orient="index" that it was written with'


def frame_as_lines(path: Path, orient: str, text: bytes) -> Iterator[bytes]:
    try:
        outer = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(outer, dict) or not all(isinstance(inner, dict) for inner in outer.values()):
        raise DataError(
            f"{path} is not an object of objects, as pandas writes for orient={orient!r}: leave out orient="
        )
    rows = outer
    if orient == "columns":
        rows = {}
        for name, values in outer.items():
            for label, value in values.items():
                rows.setdefault(label, {})[name] = value
    # A frame that was read from such a CSV file has a column of that name already.
    taken, index = {name for row in rows.values() for name in row}, INDEX
    while index in taken:
        index += ".1"
    for label, row in rows.items():
        yield json.dumps({index: label} | row).encode() + b"\n"
