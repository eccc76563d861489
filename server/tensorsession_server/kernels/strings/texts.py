"""What the string kernels share: moving between tensors and lists, and paying for work that is done in Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import require_rank
from tensorsession_server.kernels.work import LARGE_BYTES, reserve_bytes

STRINGS = frozenset({STRING})
# About what Python spends on a string apart from its bytes. It also sends some thousands of them to the pool.
STRING_OVERHEAD = 96


def require_strings(array: Array, name: str) -> None:
    if array.dtype != STRING:
        raise InvalidArgument(f"{name} must hold strings, not {dtype_name(array.dtype)}")


def texts_of(array: Array, per_byte: int = 1) -> list[bytes]:
    """The elements in order, with room reserved for as many results, of `per_byte` bytes for each of theirs."""
    reserve_bytes(array.size * STRING_OVERHEAD)
    texts: list[bytes] = array.reshape(-1).tolist()
    if per_byte:
        reserve_bytes(per_byte * sum(map(len, texts)))
    return texts


def scalar_text(array: Array, name: str) -> bytes:
    require_strings(array, name)
    require_rank(array, 0, name)
    text: bytes = array.item()
    return text


def strings_of(texts: Iterable[bytes], shape: Sequence[int] = (-1,)) -> Array:
    return np.fromiter(texts, STRING).reshape(shape)


def mapped(function: Callable[[bytes], bytes], array: Array, per_byte: int = 1) -> Array:
    return strings_of(map(function, texts_of(array, per_byte)), array.shape)


class Meter:
    """Reserves for a result whose size is known only as it is made."""

    def __init__(self) -> None:
        self._unreserved = 0

    def add(self, size: int) -> None:
        self._unreserved += size
        if self._unreserved >= LARGE_BYTES:
            reserve_bytes(self._unreserved)
            self._unreserved = 0
