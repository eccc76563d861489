"""Column chunks: the tensors of many items, as one array for each field. A chunk never changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import Layout
from tensorsession._protocol.payloads import PAYLOAD_BYTES

# A run of rows, or their numbers in rising order.
Rows: TypeAlias = slice | Array


class Chunk:
    __slots__ = ("_row_bytes", "_string_bytes", "columns", "count", "layout", "nbytes")

    def __init__(self, layout: Layout, columns: Sequence[Array]) -> None:
        self.layout = layout
        self.columns = columns
        self.count = count = len(columns[0])
        self._row_bytes = 0
        self._string_bytes: Array | None = None  # of each row
        for column in columns:
            if column.dtype.hasobject:
                lengths = np.fromiter(map(len, column.flat), np.int64, column.size)
                sizes = lengths.reshape(count, column.size // count).sum(1)
                self._string_bytes = sizes if self._string_bytes is None else self._string_bytes + sizes
            else:
                self._row_bytes += column.nbytes // count
        self.nbytes = self.size_of(slice(None), count)

    def size_of(self, rows: Rows, count: int) -> int:
        return count * self._row_bytes + (0 if self._string_bytes is None else int(self._string_bytes[rows].sum()))

    def read(self, rows: Rows) -> list[Array]:
        """A large run is a view. A small one is a copy, so that it does not keep the chunk."""
        return [_detached(column[rows]) for column in self.columns]

    def row(self, number: int) -> list[Array]:
        return [_detached(column[number, ...]) for column in self.columns]

    def gather(self, rows: Array) -> Chunk:
        return Chunk(self.layout, [column[rows] for column in self.columns])


def _detached(view: Array) -> Array:
    return view.copy() if view.nbytes < PAYLOAD_BYTES else view
