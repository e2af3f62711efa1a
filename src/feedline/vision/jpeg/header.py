"""Reads a JPEG's marker segments, up to its first scan. Nothing in them is trusted."""

from typing import Any

import numpy as np

from feedline.core.jit import helper, inlined, kernel
from feedline.core.ragged import Array, Ragged

MARKER = 0xFF
SOF0, SOF1, SOF2, SOF15 = 0xC0, 0xC1, 0xC2, 0xCF
DHT, JPG, DAC = 0xC4, 0xC8, 0xCC  # these three lie among the SOF markers
RST0 = 0xD0
RST7 = 0xD7
RESTART_MARKERS = RST7 - RST0 + 1
SOI = 0xD8
EOI = 0xD9
SOS = 0xDA
DQT = 0xDB
DRI = 0xDD
APP0, APP1, APP14 = 0xE0, 0xE1, 0xEE
TEM = 0x01

BLOCK_SIDE = 8
BLOCK_SIZE = 64
MAX_COMPONENTS = 3
MAX_HALVINGS = 3
MAX_CODE_BITS = 16
MAX_SYMBOLS = 256
TABLE_SLOTS = 4  # for DC tables, and as many again for AC tables
SEGMENT_PREAMBLE = 4  # the marker and the length
#: libjpeg upsamples chroma in another way in images narrower than this.
MIN_SUBSAMPLED_WIDTH = 5
ADOBE_TRANSFORM_AT, ADOBE_YCBCR = 11, 1
_EXIF, _XMP, _RGB = int.from_bytes(b"Exif"), int.from_bytes(b"http"), tuple(b"RGB")
_BYTES = np.arange(256)
_HAS_NO_SEGMENT = np.isin(_BYTES, [0, MARKER, TEM, *range(RST0, RST7 + 1)])
_IS_FRAME = np.isin(_BYTES, range(SOF0, SOF15 + 1)) & ~np.isin(_BYTES, [DHT, JPG, DAC])
_IS_USUAL_SAMPLING = np.isin(_BYTES, [0x11, 0x21, 0x12, 0x22, 0x41])

# Positions are byte offsets into the file; 0 means absent.
HEADER = np.dtype(
    [
        ("height", np.int64),
        ("width", np.int64),
        ("components", np.int64),
        ("frame", np.int64),  # the SOF segment
        ("scan_header", np.int64),  # the SOS segment
        ("scan", np.int64),  # the entropy-coded data; 0 unless the file is a JPEG
        ("exif", np.int64),
        ("xmp", np.int64),
        ("jfif", np.int64),
        ("adobe", np.int64),
        # Whether one of our own decoders can read it. The fields after these hold only then.
        ("is_sequential", np.int64),
        ("is_progressive", np.int64),
        ("is_ycbcr", np.int64),
        ("restart_interval", np.int64),
        ("mcu_height", np.int64),
        ("mcu_width", np.int64),
        ("tables", np.int64, 2 * TABLE_SLOTS),  # each Huffman table's counts
        ("dc_slot", np.int64, MAX_COMPONENTS),
        ("ac_slot", np.int64, MAX_COMPONENTS),
        ("quanta", np.int64, TABLE_SLOTS),  # each quantisation table's values
        ("quanta_slot", np.int64, MAX_COMPONENTS),
        ("halvings", np.int64),  # not the file's own: how often to halve its sides in decoding, up to MAX_HALVINGS
    ]
)


def read_headers(files: Ragged) -> Array:
    headers = np.zeros(len(files), HEADER)
    _read_headers(files.values, files.offsets, headers)
    return headers


@kernel
def _read_headers(data: Array, offsets: Array, headers: Array) -> None:
    for row in range(len(headers)):
        _read_header(data[offsets[row] : offsets[row + 1]], headers[row])


@inlined
def read_u8(data: Array, at: int) -> Any:
    return np.int64(data[at])


@inlined
def read_u16(data: Array, at: int) -> Any:
    return read_u8(data, at) << 8 | read_u8(data, at + 1)


@inlined
def segment_end(data: Array, segment: int) -> Any:
    return segment + 2 + read_u16(data, segment + 2)


@inlined
def mcu_grid(header: Any) -> tuple[int, int]:
    """The rows and columns of minimum coded units."""
    return -(-header.height // header.mcu_height), -(-header.width // header.mcu_width)


@inlined
def halved(pixels: Any, halvings: Any) -> Any:
    """Rounded up, as libjpeg does."""
    return -(-pixels >> halvings)


@inlined
def component_name(data: Array, header: Any, component: int) -> Any:
    return data[header.frame + SEGMENT_PREAMBLE + 6 + 3 * component]


@inlined
def blocks_in_mcu(header: Any, component: int) -> Any:
    return header.mcu_height * header.mcu_width // BLOCK_SIZE if component == 0 else 1


# Numba compiles the functions below before the first batch ever. It takes long over `in` with a tuple and over each
# branch, so they look values up in tables, and join conditions with `&` where no read depends on an earlier one.


@helper
def _read_header(data: Array, header: Any) -> None:
    if len(data) < 2 or read_u16(data, 0) != MARKER << 8 | SOI:
        return
    at, regular = 2, True
    while at + SEGMENT_PREAMBLE <= len(data):
        marker = data[at + 1]
        if (data[at] != MARKER) | _HAS_NO_SEGMENT[marker]:
            at += 1  # decoders pass over stray bytes between segments
            continue
        end = segment_end(data, at)
        is_bad_frame = _IS_FRAME[marker] & ((header.frame != 0) | (end - at - SEGMENT_PREAMBLE < 6))
        if (marker == SOI) | (marker == EOI) | (end > len(data)) | is_bad_frame:
            return
        if marker == SOS:
            _read_scan_header(data, at, end, regular, header)
            return
        regular &= _read_segment(data, at, end, header)
        at = end


@helper
def _read_segment(data: Array, at: int, end: int, header: Any) -> bool:
    """Whether it is regular."""
    marker, body = data[at + 1], at + SEGMENT_PREAMBLE
    if marker == DHT:
        return find_tables(data, body, end, header)
    if marker == DQT:
        return _find_quanta(data, body, end, header)
    if _IS_FRAME[marker]:
        header.frame, header.components = at, data[body + 5]
        header.height, header.width = read_u16(data, body + 1), read_u16(data, body + 3)
    elif marker == APP0:
        header.jfif = at
    elif (marker == APP14) & (end - body > ADOBE_TRANSFORM_AT):
        header.adobe = at
    elif (marker == DRI) & (end - body == 2):
        header.restart_interval = read_u16(data, body)
    elif (marker == APP1) & (end - body >= 4):
        name = read_u16(data, body) << 16 | read_u16(data, body + 2)
        if (name == _EXIF) & (header.exif == 0):
            header.exif = at
        elif (name == _XMP) & (header.xmp == 0):
            header.xmp = at
    return True


@helper
def _read_scan_header(data: Array, at: int, end: int, is_regular: bool, header: Any) -> None:
    if header.height and header.width:
        header.scan_header, header.scan = at, end
        if is_regular and _read_sampling(data, header) and _read_colour_space(data, header):
            if data[header.frame + 1] == SOF2:
                header.is_progressive = not header.restart_interval
            else:
                header.is_sequential = _read_scan(data, header)


@helper
def find_tables(data: Array, at: int, end: int, header: Any) -> bool:
    while at + 1 + MAX_CODE_BITS <= end:
        is_ac, slot = data[at] >> 4, data[at] & 15
        symbols, free_codes = 0, 1
        for bits in range(1, MAX_CODE_BITS + 1):
            symbols += data[at + bits]
            free_codes = 2 * free_codes - data[at + bits]
        if (is_ac > 1) | (slot >= TABLE_SLOTS) | (symbols > MAX_SYMBOLS) | (free_codes < 1):
            return False
        header.tables[np.int64(is_ac * TABLE_SLOTS + slot)] = at + 1
        at += 1 + MAX_CODE_BITS + symbols
    return at == end


@helper
def _find_quanta(data: Array, at: int, end: int, header: Any) -> bool:
    while at < end:
        is_wide, slot = read_u8(data, at) >> 4, read_u8(data, at) & 15
        if (is_wide > 1) | (slot >= TABLE_SLOTS):
            return False
        header.quanta[slot] = at + 1
        at += 1 + BLOCK_SIZE * (1 + is_wide)
    return at == end


@helper
def _read_colour_space(data: Array, header: Any) -> bool:
    """Whether the markers agree on the colour space. If they do not, libjpeg's own rules must decide."""
    if header.components == 1:
        return True
    names = component_name(data, header, 0), component_name(data, header, 1), component_name(data, header, 2)
    header.is_ycbcr = names != _RGB
    if not header.adobe:
        return bool(header.is_ycbcr)
    is_stated = data[header.adobe + SEGMENT_PREAMBLE + ADOBE_TRANSFORM_AT] == ADOBE_YCBCR * header.is_ycbcr
    return bool(is_stated and (header.is_ycbcr or not header.jfif))


@helper
def _read_sampling(data: Array, header: Any) -> bool:
    """Whether this is an 8-bit frame of Huffman codes, grey or with a usual chroma sampling."""
    body, count = header.frame + SEGMENT_PREAMBLE, header.components
    is_usual = (data[header.frame + 1] <= SOF2) & (data[body] == 8) & ((count == 1) | (count == MAX_COMPONENTS))
    if not is_usual or segment_end(data, header.frame) != body + 6 + 3 * count:
        return False
    factors = body + 7  # one nibble across and one down, in each component's three bytes
    for component in range(count):
        slot = header.quanta_slot[component] = data[factors + 1 + 3 * component]
        if slot >= TABLE_SLOTS or not header.quanta[slot]:
            return False
    luma = 0x11 if count == 1 else np.int64(data[factors])  # a lone component is never interleaved
    header.mcu_width = (luma >> 4) * BLOCK_SIDE
    header.mcu_height = (luma & 15) * BLOCK_SIDE
    plain_chroma = count == 1 or (data[factors + 3] == 0x11) & (data[factors + 6] == 0x11)
    is_wide_enough = (header.width >= MIN_SUBSAMPLED_WIDTH) | (header.mcu_width == BLOCK_SIDE)
    return bool(plain_chroma & is_wide_enough & _IS_USUAL_SAMPLING[luma])


@helper
def _read_scan(data: Array, header: Any) -> bool:
    """Whether the scan holds every coefficient of every component, and has its tables."""
    body, count = header.scan_header + SEGMENT_PREAMBLE, header.components
    if header.scan != body + 4 + 2 * count or data[body] != count:
        return False
    for component in range(count):
        identifier = data[body + 1 + 2 * component]
        slots = np.int64(data[body + 2 + 2 * component])
        dc, ac = slots >> 4, TABLE_SLOTS + (slots & 15)
        if (identifier != component_name(data, header, component)) | (dc >= TABLE_SLOTS) | (ac >= 2 * TABLE_SLOTS):
            return False
        if (header.tables[dc] == 0) | (header.tables[ac] == 0):
            return False
        header.dc_slot[component], header.ac_slot[component] = dc, ac
    first = data[header.scan - 3]
    last = data[header.scan - 2]
    approximation = data[header.scan - 1]
    return bool((first == 0) & (last == BLOCK_SIZE - 1) & (approximation == 0))
