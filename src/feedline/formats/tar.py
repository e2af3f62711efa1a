"""Walks a tar file's headers. The standard library's reader is slow for each, and stops silently at a damaged one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.storage import compression
from feedline.storage.indexes import Building, Index

BLOCK = 512
_NAME, _SIZE, _CHECKSUM, _MAGIC, _PREFIX = (
    slice(start, stop) for start, stop in ((0, 100), (124, 136), (148, 156), (257, 263), (345, 500))
)
_KIND = 156
_REGULAR = b"0\x007"
_LONG_NAME = ord("L")
_PAX = ord("x")
_GLOBAL_PAX = ord("g")
_WITHOUT_DATA = b"123456"
_BASE_256 = 0x80
_EMPTY_BLOCK = bytes(BLOCK)


class TarError(ValueError):
    def __init__(self, offset: int, cause: str) -> None:
        super().__init__(cause)
        self.offset = offset


class Member(NamedTuple):
    name: str
    header: int  # where its first header starts
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + -(-self.size // BLOCK) * BLOCK


def is_tar(head: bytes) -> bool:
    return head[_MAGIC].startswith(b"ustar")


def first_names(head: bytes) -> list[str] | None:
    """The names of the first members, or None if `head` is not the start of a tar, plain or gzipped."""
    head = head if is_tar(head) else compression.inflated_start(head)
    if not is_tar(head):
        return None
    return [head[_NAME].partition(b"\0")[0].decode(errors="replace"), *_names_until_cut(head)]


def _names_until_cut(head: bytes) -> Iterator[str]:
    try:
        yield from (member.name for member in members(head))
    except TarError:
        return


def members(data: Any, at: int = 0, stop: int | None = None, notes: dict[str, str] | None = None) -> Iterator[Member]:
    """The regular files from `at` to `stop`, or to the archive's end. `notes` gets the global pax headers."""
    first, extended = at, dict[str, str]()
    while at != stop:
        header = bytes(data[at : at + BLOCK])
        if header == _EMPTY_BLOCK and stop is None:
            _check_end(data, at)
            return
        if len(header) < BLOCK:
            raise TarError(at, "the tar file is truncated")
        try:
            field, kind = header[_SIZE], header[_KIND]
            size = int.from_bytes(field[1:]) if field[0] == _BASE_256 else _octal(field)
            size = 0 if kind in _WITHOUT_DATA else int(extended.get("size", size)) if kind in _REGULAR else size
            if stop is None and _octal(header[_CHECKSUM]) != sum(header) - sum(header[_CHECKSUM]) + 8 * ord(" "):
                raise ValueError("its checksum is wrong")
            if not 0 <= size <= len(data) - at - BLOCK:
                raise ValueError("its data would run past the end, so the file may be truncated")
            member = Member("", first, at + BLOCK, size)
            if kind == _LONG_NAME:
                extended["path"] = _string(data[member.start : member.start + size])
            elif kind in (_PAX, _GLOBAL_PAX):
                (extended if kind == _PAX else {} if notes is None else notes).update(_pax(data, member))
        except ValueError as error:
            raise TarError(at, f"a tar header is damaged: {error}") from None
        at = member.end
        if kind in _REGULAR:
            prefix = _string(header[_PREFIX]) if header[_MAGIC] == b"ustar\0" else ""
            name = extended.get("path") or (f"{prefix}/" if prefix else "") + _string(header[_NAME])
            yield Member(name, first, member.start, size)
        if kind not in (_LONG_NAME, _PAX):
            first, extended = at, {}


def _check_end(data: Any, at: int) -> None:
    if (rest := np.frombuffer(data, np.uint8)[at:]).any():
        raise TarError(at + int((rest != 0).argmax()), "there is data after the end of the tar file")


def _octal(field: bytes) -> int:
    return int(field.strip(b"\0 ") or b"0", 8)


def _string(field: Any) -> str:
    return bytes(field).partition(b"\0")[0].decode(errors="replace")


def _pax(data: Any, member: Member) -> Iterator[tuple[str, str]]:
    """Records of the form "<length> <key>=<value>\\n"."""
    body, at = bytes(data[member.start : member.start + member.size]), 0
    while at < len(body) and body[at]:
        space = body.index(b" ", at)
        end = at + int(body[at:space])
        if end <= space:
            raise ValueError("a pax record is too short")
        key, _, value = body[space + 1 : end - 1].decode(errors="replace").partition("=")
        yield key, value
        at = end


def walk(building: Building, notes: dict[str, str] | None = None) -> Iterator[tuple[Member, memoryview]]:
    """Every member of a file that is being indexed, with the archive's bytes."""
    from feedline.formats.records import bytes_of

    if compression.inflated_start(bytes(bytes_of(building)[:4096])) and not is_tar(bytes(bytes_of(building)[:BLOCK])):
        compression.expand(building)
    data = bytes_of(building).data
    try:
        yield from ((member, data) for member in members(data, notes=notes))
    except TarError as error:
        raise building.damage(error.offset, str(error)) from None


def index_by_name(building: Building) -> Index:
    """Where each member lies, by the last part of its name. Nothing is ever unpacked to that name."""
    found = {member.name.rpartition("/")[2]: (member.start, member.size) for member, _ in walk(building)}
    return Index(facts=found)
