"""A small item's tensors as one row of bytes, which a server holds and passes on without looking into it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import numpy as np

from tensorsession._protocol.dtypes import FROM_WIRE, TO_WIRE, Array, DType
from tensorsession._protocol.layouts import Interned
from tensorsession._protocol.payloads import PAYLOAD_BYTES
from tensorsession.errors import InvalidArgument

_MAX_RANK = 63  # a batch has one more axis
_Size = Annotated[int, msgspec.Meta(ge=0, lt=PAYLOAD_BYTES)]
_decode = msgspec.msgpack.Decoder(list[tuple[int, tuple[_Size, ...]]]).decode
_spec = attrgetter("dtype", "shape")


class RowType:
    """The dtype and shape of each field, and where it lies in the row. From `ROW_TYPES` or `pack`."""

    __slots__ = ("bools", "count", "encoded", "fields", "nbytes", "rank")

    def __init__(self, encoded: bytes) -> None:
        self.encoded = encoded
        self.fields: list[tuple[tuple[int, ...], DType, slice]] = []
        self.nbytes = 0
        try:
            for number, shape in _decode(encoded):
                dtype, start = FROM_WIRE[number], self.nbytes
                if not _is_packable(dtype, shape):
                    raise KeyError(number)
                self.nbytes += math.prod(shape) * dtype.itemsize
                self.fields.append((shape, dtype, slice(start, self.nbytes)))
        except (msgspec.DecodeError, KeyError):
            raise InvalidArgument("this does not describe a row of small tensors") from None
        self.count = len(self.fields)
        self.rank = max([len(shape) for shape, _, _ in self.fields], default=0)
        self.bools = [place for _, dtype, place in self.fields if dtype.kind == "b"]

    def tensors(self, row: bytearray) -> list[Array]:
        """Each has memory of its own."""
        return [np.ndarray(shape, dtype, row[place]) for shape, dtype, place in self.fields]

    def columns(self, rows: Sequence[bytearray]) -> list[Array]:
        table = np.frombuffer(bytearray().join(rows), np.uint8).reshape(len(rows), self.nbytes)
        return [
            np.ndarray((len(rows), *shape), dtype, np.ascontiguousarray(table[:, place]))
            for shape, dtype, place in self.fields
        ]


def _is_packable(dtype: DType, shape: tuple[int, ...]) -> bool:
    return not dtype.hasobject and len(shape) <= _MAX_RANK and math.prod(filter(None, shape)) < PAYLOAD_BYTES


def _row_type_of(specs: tuple[Any, ...]) -> RowType | None:
    if not all(dtype is not None and _is_packable(dtype, shape) for dtype, shape in specs):
        return None
    row_type = ROW_TYPES[msgspec.msgpack.encode([(TO_WIRE[dtype], shape) for dtype, shape in specs])]
    return row_type if row_type.nbytes < PAYLOAD_BYTES else None


ROW_TYPES: Interned[bytes, RowType] = Interned(RowType, lambda made: len(made.encoded) > 512, 4096)
_BY_SPECS: Interned[tuple[Any, ...], RowType | None] = Interned(
    _row_type_of, lambda made: made is None or len(made.encoded) > 512, 4096
)


def pack(tensors: Sequence[Any]) -> tuple[RowType, bytearray] | None:
    """None unless they are small, and have no strings and no references."""
    row_type = _BY_SPECS[tuple(map(_spec, tensors))]
    return None if row_type is None else (row_type, bytearray().join(map(np.ndarray.tobytes, tensors)))
