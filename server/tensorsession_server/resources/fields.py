"""Readers for stored JSON. Each returns its value if that has the right type, and otherwise raises."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from tensorsession._protocol.dtypes import FROM_WIRE, DType, dtype_name
from tensorsession._protocol.tensors import MAX_RANK

Reader: TypeAlias = Callable[[Any], Any]

_DTYPES = {dtype_name(each): each for each in FROM_WIRE.values()}


class Damaged(ValueError):
    """What was stored is not as it was written."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise Damaged(f"a record has {what}")


def between(least: int, end: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        require(type(value) is int and least <= value < end, "a number out of range")
        return value  # type: ignore[no-any-return]

    return read


integer = between(-(2**63), 2**63)
count = between(0, 2**64)
length = between(0, 2**63)


def seconds(value: Any) -> float:
    require(type(value) in (int, float) and 0 <= value < math.inf, "a time that is none")
    return float(value)


def flag(value: Any) -> bool:
    require(type(value) is bool, "a flag that is none")
    return bool(value)


def text(value: Any) -> str:
    return str.encode(value).decode()


def dtype(value: Any) -> DType:
    return _DTYPES[value]


def maybe(reader: Reader) -> Reader:
    return lambda value: None if value is None else reader(value)


def many(reader: Reader, most: float = math.inf) -> Callable[[Any], tuple[Any, ...]]:
    def read(values: Any) -> tuple[Any, ...]:
        require(type(values) is list and len(values) <= most, "a list that is none, or is too long")
        return tuple(map(reader, values))

    return read


def row(*readers: Reader) -> Callable[[Any], tuple[Any, ...]]:
    return lambda values: tuple([reader(value) for reader, value in zip(readers, values, strict=True)])


shape = many(length, MAX_RANK)
partial_shape = maybe(many(maybe(integer)))
