"""The masked CRC-32C of TFRecord and Snappy, for kernels: a library call for each record would hold the GIL."""

from typing import Any

import numpy as np

from feedline.core.jit import helper, kernel, load_word
from feedline.core.ragged import Array

POLYNOMIAL = 0x82F63B78
MASK_DELTA = 0xA282EAD8
_ALL_ONES = 0xFFFFFFFF


def _tables() -> Array:
    """Row k is the CRC of each byte followed by k zero bytes, so that eight bytes go at a time."""
    crcs, rows = np.arange(256, dtype=np.uint32), []
    for _ in range(8):
        for _ in range(8):
            crcs = crcs >> 1 ^ (crcs & 1) * np.uint32(POLYNOMIAL)
        rows.append(crcs)
    return np.array(rows)


_TABLES = _tables()


@helper
def masked_crc(data: Array, at: int, stop: int) -> Any:
    crc = np.uint64(_ALL_ONES)
    while at + 8 <= stop:
        word, crc = load_word(data, at) ^ crc, np.uint64(0)
        for byte in range(8):
            crc ^= np.uint64(_TABLES[7 - byte, word >> np.uint64(8 * byte) & np.uint64(0xFF)])
        at += 8
    for byte in range(at, stop):
        crc = crc >> np.uint64(8) ^ np.uint64(_TABLES[0, (crc ^ np.uint64(data[byte])) & np.uint64(0xFF)])
    plain = np.int64(crc) ^ _ALL_ONES
    return ((plain >> 15 | plain << 17) + MASK_DELTA) & _ALL_ONES


def masked_crc_of(data: Any) -> int:
    return int(_whole(np.frombuffer(bytearray(data), np.uint8)))


@kernel
def _whole(data: Array) -> Any:
    return masked_crc(data, 0, len(data))
