"""Detects truncated Ogg, MP3, raw AAC and FLAC files that state no length, which FFmpeg takes for complete ones."""

import struct
import zlib
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.core.errors import DataError
from feedline.media.codecs.bits import crc16
from feedline.media.codecs.mp3_tables import BIT_RATES
from feedline.media.headers import ID3V1_BYTES, ID3V1_MAGIC, after_tags

#: A page's magic, flags, position in samples, stream, number, and count of segments.
OGG_PAGE = struct.Struct("<4sxBqII4xB")
OGG_MAGIC, OGG_LAST_PAGE, OGG_CHECKSUM_AT = b"OggS", 4, 22
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
MP3_HEADER_BYTES, AAC_HEADER_BYTES = 4, 7


def ogg_is_finished(data: bytes) -> bool:
    """Whether every stream has its last page. FFmpeg passes over a damaged or missing page, which is an error here."""
    reversed_bits = memoryview(data.translate(_BITS_REVERSED))
    unfinished: dict[int, int | None] = {}  # by stream, the number that its next page must have
    at = data.find(OGG_MAGIC)
    while at + OGG_PAGE.size <= len(data):
        magic, flags, position, stream, number, segments = OGG_PAGE.unpack_from(data, at)
        if magic != OGG_MAGIC and not unfinished and data.find(OGG_MAGIC, at) < 0:
            break  # a tag
        body = at + OGG_PAGE.size + segments
        end = body + sum(data[at + OGG_PAGE.size : body])
        if magic == OGG_MAGIC and end > len(data):
            return False
        if magic != OGG_MAGIC or not _is_intact(reversed_bits[at:end]) or unfinished.get(stream) not in (None, number):
            raise DataError(f"the file is damaged at offset {at}")
        # In a recorded broadcast, page numbers jump from the headers to wherever the recording began.
        unfinished[stream] = number + 1 if position else None
        if flags & OGG_LAST_PAGE:
            del unfinished[stream]
        at = end
    return not unfinished


def _is_intact(page: memoryview) -> bool:
    """Ogg's checksum is zlib's with every bit in the other order, and with neither end inverted."""
    checksum, after = 0xFFFF_FFFF, OGG_CHECKSUM_AT + 4
    for part in (page[:OGG_CHECKSUM_AT], bytes(4), page[after:]):
        checksum = zlib.crc32(part, checksum)
    return checksum ^ 0xFFFF_FFFF == int.from_bytes(page[OGG_CHECKSUM_AT:after])


def check_aac(data: memoryview) -> None:
    """Only tags may lie between the frames, and after them. FFmpeg passes over anything else that does."""
    at = 0
    while (at := at + after_tags(data[at:])) < len(data):
        if len(data) - at == ID3V1_BYTES and data[at : at + len(ID3V1_MAGIC)] == ID3V1_MAGIC:
            return
        header = int.from_bytes(data[at : at + AAC_HEADER_BYTES])
        size = header >> 13 & 0x1FFF
        if header >> 44 != 0xFFF or not AAC_HEADER_BYTES <= size <= len(data) - at:
            raise DataError(f"the file is truncated or damaged at offset {at}")
        at += size


def check_flac(data: memoryview, packets: list[Any], samples: int) -> None:
    """FFmpeg passes over a frame that is lost or has a damaged header, so the rest must follow on and end the file."""
    for before, packet in pairwise(packets):
        # The packets' times are FFmpeg's own count. Frames of varying size are numbered by their first sample.
        step = before.duration if memoryview(before)[1] & 1 else 1
        if _flac_frame_number(packet) - _flac_frame_number(before) != step:
            raise DataError(f"the file is damaged: a frame is lost before offset {packet.pos}")
    last = bytes(data[packets[-1].pos :])
    last = last[:-ID3V1_BYTES] if last[-ID3V1_BYTES:].startswith(ID3V1_MAGIC) else last
    checksum = crc16(np.frombuffer(last, np.uint8), 0, len(last), 0)
    # Zeros after a frame leave its checksum right.
    if checksum or last.endswith(bytes(4)) or samples != sum(packet.duration or 0 for packet in packets):
        raise DataError(f"the file is truncated or damaged after offset {packets[-1].pos}")


def _flac_frame_number(packet: Any) -> int:
    """It follows four bytes of the header, coded as in UTF-8 but with up to seven bytes."""
    coded = bytes(memoryview(packet)[4:11]) or b"\0"
    size = 8 - (coded[0] ^ 0xFF).bit_length()
    number = coded[0] & 0x7F >> size
    for byte in coded[1:size]:
        number = number << 6 | byte & 0x3F
    return number


def mp3_is_finished(last_packet: bytes, sample_rate: int) -> bool:
    """False if the last packet is a frame that is shorter than its header says."""
    if len(last_packet) < MP3_HEADER_BYTES:
        return last_packet[0] != 0xFF
    first, second, third = last_packet[:3]
    if first != 0xFF or second & 0b1110_0110 != 0b1110_0010:
        return True
    rates, samples = (BIT_RATES[0], 1152) if second & 0b1000 else (BIT_RATES[1], 576)
    return len(last_packet) >= samples // 8 * 1000 * int(rates[third >> 4]) // sample_rate + (third >> 1 & 1)
