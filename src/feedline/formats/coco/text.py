"""Parses an annotation file. It may hold NaN and Infinity, which are not JSON, but which Python's `json` writes."""

import codecs
import re
from collections.abc import Sequence
from typing import Generic, TypeVar

import msgspec
import numpy as np

from feedline.core.ragged import Array

Content = TypeVar("Content")
_UP_TO_NON_FINITE = re.compile(rb'(?:[^"NI-]++|"(?:[^"\\]++|\\.)*+"|-(?!I))*+(NaN|-?Infinity)')
#: Exporters write [], [[]], {}, "" or null for none, perhaps with indentation. Longer texts are not looked at.
_NO_SEGMENTATION, _MAX_EMPTY = re.compile(rb'[][{}"\s]*|null'), 128


class Parsed(Generic[Content]):
    """A file's parsed `content`, with null in place of each number that is not finite."""

    def __init__(self, text: bytes, kind: type[Content]) -> None:
        self._text = text
        #: The places in the text at which it has grown by a byte, since "null" is longer than "NaN".
        self._grown: list[int] = []
        try:
            self.content = self._decoded(kind)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            self._write_nulls()
            self.content = self._decoded(kind)

    def places(self, parts: Sequence[msgspec.Raw]) -> Array:
        """The start and size in the file of each part of `content`, or zeros if it is empty."""
        from pyarrow import py_buffer

        base = py_buffer(self._text).address
        starts = np.array([py_buffer(part).address - base for part in parts], np.int64)
        sizes = np.array([0 if is_empty(part) else len(part) for part in parts], np.int64)
        starts, stops = (at - np.searchsorted(self._grown, at) for at in (starts, starts + sizes))
        return np.column_stack([starts * (sizes > 0), stops - starts])

    def _decoded(self, kind: type[Content]) -> Content:
        body = memoryview(self._text)[len(codecs.BOM_UTF8) if self._text.startswith(codecs.BOM_UTF8) else 0 :]
        return msgspec.json.decode(body, type=kind, strict=False)

    def _write_nulls(self) -> None:
        parts: list[bytes | memoryview] = []
        view, at = memoryview(self._text), 0
        while match := _UP_TO_NON_FINITE.match(self._text, at):
            parts += view[at : match.start(1)], b"null".ljust(len(match[1]))
            if match[1] == b"NaN":
                self._grown.append(match.start(1) + len(self._grown))
            at = match.end()
        self._text = b"".join([*parts, view[at:]])


def is_empty(part: msgspec.Raw) -> bool:
    return len(part) <= _MAX_EMPTY and _NO_SEGMENTATION.fullmatch(memoryview(part)) is not None
