"""Sizes, times and names, as people write and read them."""

from __future__ import annotations

import re
from collections.abc import Collection
from decimal import Decimal

from tensorsession.errors import InvalidArgument

# A status travels as metadata, twice over and percent-encoded, and gRPC loses one of over 8 KB.
_MAX_ERROR_BYTES = 1500
_QUANTITY = re.compile(r"\s*(\d+(?:_\d+)*(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*", re.IGNORECASE | re.ASCII)
_BYTE_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_TIME_UNITS = {"": Decimal(1), "ms": Decimal("0.001")} | {
    name: Decimal(seconds)
    for names, seconds in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hour hours", 3600),
        ("d day days", 86400),
    )
    for name in names.split()
}


def parse_bytes(text: str) -> int:
    """Reads "4GiB" (powers of 1024), "4 gb" (powers of 1000) or a plain count."""
    match = _QUANTITY.fullmatch(text.replace("\xa0", " "))
    if not match or match[2].lower() not in _BYTE_UNITS:
        raise InvalidArgument(f"{quote(text)} is not a size; write it like 512MiB, 1.5 GB or 1000000")
    return int(Decimal(match[1]) * _BYTE_UNITS[match[2].lower()])


def parse_seconds(text: str) -> float:
    match = _QUANTITY.fullmatch(text.replace("\xa0", " "))
    if not match or match[2].lower() not in _TIME_UNITS:
        raise InvalidArgument(f"{quote(text)} is not a time; write it like 90, 500ms, 30s, 5m or 24h")
    return float(Decimal(match[1]) * _TIME_UNITS[match[2].lower()])


def format_bytes(count: int) -> str:
    if count < 1024:
        return "1 byte" if count == 1 else f"{count} bytes"
    if count >= 1024**7:
        return "over 1024 EiB"
    power = (count.bit_length() - 1) // 10
    return f"{count / 1024**power:.4g} {' KMGTPE'[power]}iB"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def quote(text: str | bytes, limit: int = 120) -> str:
    """A client's text for a message or a log: escaped, and cut short, since gRPC drops a long status."""
    if isinstance(text, bytes):
        text = text[: limit + 1].decode(errors="replace")
    return repr(text if len(text) <= limit else text[:limit] + "...")


def quote_all(names: Collection[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(quote(name, 60) for name in list(names)[:most]) + more or "none"


def shortened(message: str) -> str:
    """An error's message, fit to be sent."""
    encoded = message.encode(errors="replace")
    if len(encoded) <= _MAX_ERROR_BYTES:
        return encoded.decode()
    half = _MAX_ERROR_BYTES // 2  # the way out is at the end
    return f"{encoded[:half].decode(errors='ignore')} ... {encoded[-half:].decode(errors='ignore')}"
