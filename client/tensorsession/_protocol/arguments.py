"""Checks of arguments, so that a slip gets a message that names it, and not one of protobuf's."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any

from tensorsession._protocol.text import parse_bytes
from tensorsession.errors import InvalidArgument

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1
_LONGEST_WAIT = 100 * 365 * 86400


def integer(value: Any, name: str, least: int = -INT64_MAX - 1, most: int = INT64_MAX) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name} must be an integer, not {type(value).__name__}") from None
    if not least <= number <= most:
        raise InvalidArgument(f"{name} must be from {least} to {most}, not {number}")
    return number


def int32s(values: Iterable[int], name: str) -> list[int]:
    return [integer(value, name, -INT32_MAX - 1, INT32_MAX) for value in values]


def byte_count(value: Any, name: str) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return integer(parse_bytes(value) if isinstance(value, str) else value, name, 0)


def duration(value: Any, name: str = "timeout") -> float | None:
    """Seconds, or None for no end."""
    if value is None:
        return None
    if (type(value) not in (float, int) and not isinstance(value, numbers.Real)) or math.isnan(value) or value < 0:
        raise InvalidArgument(f"{name} must be a number of seconds, 0 or more, or None; not {value!r}")
    return float(value) if value < _LONGEST_WAIT else None


def text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be a string, not {type(value).__name__}")
    if not value.isascii() and value.encode(errors="replace").decode() != value:
        raise InvalidArgument(f"{name} is not valid Unicode: {value!r}")
    return value
