"""Reads the FlatBuffers in which Arrow keeps its headers and footers."""

import struct
from typing import Any

import numpy as np

from feedline.core.ragged import Array


class FlatTable:
    """One table in a FlatBuffer. Its fields are numbered in the order of their declaration."""

    def __init__(self, data: Any, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + self._unpack("I", pointer)

    def number(self, field: int, code: str) -> int:
        return self._unpack(code, at) if (at := self._place(field)) else 0

    def table(self, field: int) -> "FlatTable":
        if not (at := self._place(field)):
            raise ValueError("a message is incomplete")
        return FlatTable(self._data, at)

    def has(self, field: int) -> bool:
        return bool(self._place(field))

    def structs(self, field: int, words: int) -> Array:
        """A vector of structs, as rows of 64-bit words."""
        if not (at := self._place(field)):
            return np.zeros((0, words), np.int64)
        at += self._unpack("I", at)
        return np.frombuffer(self._data, "<i8", self._unpack("I", at) * words, at + 4).reshape(-1, words)

    def _place(self, field: int) -> int:
        places, slot = self._at - self._unpack("i", self._at), 4 + 2 * field
        offset = self._unpack("H", places + slot) if slot < self._unpack("H", places) else 0
        return offset and self._at + offset

    def _unpack(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self._data) - struct.calcsize(code):
            raise ValueError("a message is incomplete")
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])
