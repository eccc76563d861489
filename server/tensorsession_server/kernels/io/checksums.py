"""CRC-32C, as TensorFlow's files hold it."""

from __future__ import annotations

from typing import Any

import google_crc32c


def extended(crc: int, data: Any) -> int:
    """`data` is bytes or a flat array of uint8. A new checksum starts from 0."""
    return int(google_crc32c.extend(crc, data))


def masked(crc: int) -> int:
    """The form that is stored, so that data which holds checksums can itself be checked."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def checksum(data: bytes) -> bytes:
    """The four bytes that follow `data` in a file."""
    return masked(extended(0, data)).to_bytes(4, "little")
