"""Reads just enough of H.264's and HEVC's NAL units to tell where decoding may start, and what it may leave out."""

import re
from collections.abc import Iterator
from typing import NamedTuple

#: By codec, the byte of its configuration record that gives the size of each unit's length.
LENGTH_SIZE_AT = {"h264": 4, "hevc": 21}
# The types of unit. A remark is a delimiter or supplemental information, which no later frame needs.
H264_SLICE, H264_IDR, H264_REMARKS = 1, 5, (6, 9)
HEVC_SLICES, HEVC_UNUSED_SLICES, HEVC_RANDOM_ACCESS, HEVC_REMARKS = range(32), range(0, 16, 2), range(16, 24), (35, 39)
#: The first byte of an H.264 slice that starts at macroblock 0 and has the type 2 or 7.
H264_INTRA_STARTS = frozenset({*range(0b1011_0000, 0b1100_0000), 0b1000_1000})
_START_CODE = re.compile(b"\0\0\1(..)", re.DOTALL)


class Role(NamedTuple):
    #: Some keyframes do not stand alone, but only begin a gradual refresh.
    may_start: bool = True
    layer: int = 0
    #: No frame in its temporal layer refers to it, though one in a higher layer may.
    is_spare: bool = False
    #: It sets nothing that a decoder would remember after a flush.
    is_bare: bool = False


def role_of(codec: str, header: bytes, packet: memoryview) -> Role:
    if codec not in LENGTH_SIZE_AT:
        return Role()
    is_bare = True
    for first, second in _unit_headers(codec, header, packet):
        kind = first & 0x1F if codec == "h264" else first >> 1 & 0x3F
        if codec == "h264" and kind in (H264_SLICE, H264_IDR):
            is_referred_to = first & 0x60
            return Role(kind == H264_IDR or second in H264_INTRA_STARTS, 0, is_bare and not is_referred_to, is_bare)
        if codec == "hevc" and kind in HEVC_SLICES:
            return Role(kind in HEVC_RANDOM_ACCESS, second & 7, is_bare and kind in HEVC_UNUSED_SLICES, is_bare)
        is_bare &= kind in (H264_REMARKS if codec == "h264" else HEVC_REMARKS)
    return Role(may_start=False)


def _unit_headers(codec: str, header: bytes, packet: memoryview) -> Iterator[bytes]:
    """The first two bytes of each. Units follow their lengths if there is a configuration record, else start codes."""
    if not (header.startswith(b"\1") and len(header) > LENGTH_SIZE_AT[codec]):
        yield from (match[1] for match in _START_CODE.finditer(packet))
        return
    at, width = 0, (header[LENGTH_SIZE_AT[codec]] & 3) + 1
    while at + width + 2 <= len(packet):
        yield bytes(packet[at + width : at + width + 2])
        at += width + int.from_bytes(packet[at : at + width])
