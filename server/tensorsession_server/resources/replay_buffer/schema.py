"""The fields that every item of a replay buffer has, and how they lie in its chunks.

A draw takes a few rows from each of many chunks, so it pays for each column of each row. Hence a chunk's columns are
lanes: the small fields share one, of bytes, and each large or string field has its own.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array, DType, dtype_name
from tensorsession._protocol.layouts import Layout, unnamed
from tensorsession._protocol.stacks import matching_order
from tensorsession._protocol.text import quote
from tensorsession.errors import FailedPrecondition, InvalidArgument
from tensorsession_server.memory.chunks import ColumnChunk

_OWN_LANE_BYTES = 1024


def lz4() -> Any:
    try:
        return importlib.import_module("lz4.block")
    except ImportError:
        raise FailedPrecondition("compression needs lz4 on the server: pip install 'tensorsession[lz4]'") from None


class Schema:
    def __init__(self, layout: Layout, specs: Sequence[tuple[DType, tuple[int, ...]]]) -> None:
        self.layout = layout
        self.specs = list(specs)
        self._widths = [math.prod(shape) * dtype.itemsize for dtype, shape in specs]
        self.row_bytes = sum(self._widths)
        self.has_strings = any(dtype == STRING for dtype, _ in specs)
        apart = [
            dtype == STRING or width >= _OWN_LANE_BYTES for (dtype, _), width in zip(specs, self._widths, strict=True)
        ]
        small = [position for position, own in enumerate(apart) if not own]
        self._lanes = [small] * bool(small) + [[position] for position, own in enumerate(apart) if own]

    @classmethod
    def of(cls, layout: Layout, columns: Sequence[Array]) -> Schema:
        return cls(layout, [(column.dtype, column.shape[1:]) for column in columns])

    def matched(self, label: str, layout: Layout, columns: Sequence[Array]) -> Sequence[Array]:
        """The columns in its own order, or an error that names the field."""
        if layout.encoded != self.layout.encoded:
            order = matching_order(self.layout, layout)
            if order is None:
                raise _mismatch(label, _difference(self.layout, layout))
            columns = [columns[position] for position in order]
        for position, (column, (dtype, shape)) in enumerate(zip(columns, self.specs, strict=True)):
            if column.dtype != dtype or column.shape[1:] != shape:
                given, held = f"{dtype_name(column.dtype)} {column.shape[1:]}", f"{dtype_name(dtype)} {shape}"
                raise _mismatch(label, f"{self.layout.label(position)} is {given} here, but {held} there")
        return columns

    def require_same(self, label: str, other: Schema) -> None:
        """For items that were matched before the buffer was cleared, or had any."""
        if (other.layout.names, other.specs) != (self.layout.names, self.specs) or not matching_order(
            self.layout, other.layout
        ):
            raise _mismatch(label, "other items, with other fields, came first while this call waited")

    def chunk(self, columns: Sequence[Array], *, compress: bool, share: bool) -> ColumnChunk:
        """With `share`, a column that fills its buffer is not copied."""
        count, lanes = len(columns[0]), []
        for fields in self._lanes:
            if columns[fields[0]].dtype == STRING:
                lanes.append(columns[fields[0]].copy())
                continue
            flat = [np.ascontiguousarray(columns[each]).reshape(-1).view(np.uint8) for each in fields]
            tables = [table.reshape(count, self._widths[each]) for table, each in zip(flat, fields, strict=True)]
            if compress and self._widths[fields[0]] >= _OWN_LANE_BYTES:
                lanes.append(np.fromiter(map(lz4().compress, tables[0]), object, count))
            elif share and len(tables) == 1 and self._fills_buffer(columns, fields[0]):
                lanes.append(tables[0])
            else:
                lanes.append(np.concatenate(tables, 1))
        return ColumnChunk(unnamed(len(lanes)), lanes)

    def fits(self, chunk: ColumnChunk) -> bool:
        """For one that was stored."""
        wanted = [
            [self.specs[fields[0]]]
            if self.specs[fields[0]][0] == STRING
            else [(np.dtype(np.uint8), (sum([self._widths[each] for each in fields]),)), (STRING, ())]
            for fields in self._lanes
        ]
        return len(wanted) == len(chunk.specs) and all(map(list.__contains__, wanted, chunk.specs))

    def columns(self, sources: Sequence[Sequence[Array]], rows: Sequence[int], front: tuple[int, ...]) -> list[Array]:
        """Each row comes from the lanes in its place in `sources`. The columns have `front` as their first axes."""
        columns: dict[int, Array] = {}
        for lane, fields in enumerate(self._lanes):
            picked = [lanes[lane][row] for lanes, row in zip(sources, rows, strict=True)]
            dtype, shape = self.specs[fields[0]]
            if dtype == STRING:
                strings = np.stack(picked) if shape else np.fromiter(picked, object, len(picked))
                columns[fields[0]] = strings.reshape(*front, *shape)
                continue
            if self._widths[fields[0]] >= _OWN_LANE_BYTES and bytes in map(type, picked):
                decompress = lz4().decompress
                picked = [decompress(each) if type(each) is bytes else each for each in picked]
            joined, start = bytearray().join(picked), 0
            table = np.ndarray((len(rows), sum([self._widths[each] for each in fields])), np.uint8, joined)
            for position in fields:
                (dtype, shape), end = self.specs[position], start + self._widths[position]
                columns[position] = np.ndarray((*front, *shape), dtype, np.ascontiguousarray(table[:, start:end]))
                start = end
        return [columns[position] for position in range(len(columns))]

    def _fills_buffer(self, columns: Sequence[Array], position: int) -> bool:
        """With the other fields that are not copied."""
        base = columns[position].base
        if type(base) is not np.ndarray:
            return True
        alone = [columns[fields[0]] for fields in self._lanes if len(fields) == 1]
        return sum([column.nbytes for column in alone if column.base is base]) >= 0.98 * base.nbytes


def _difference(held: Layout, given: Layout) -> str:
    for one, other, fault in ((given, held, "it has field {}, which they lack"), (held, given, "it lacks field {}")):
        if odd := sorted(filter(None, set(one.names) - set(other.names))):
            return fault.format(quote(odd[0]))
    if len(held.names) != len(given.names):
        return f"it has {len(given.names)} fields, and they have {len(held.names)}"
    return "it nests in another way"


def _mismatch(label: str, fault: str) -> InvalidArgument:
    return InvalidArgument(
        f"the item does not match those of {label}: {fault}; give every item the same fields, dtypes and shapes, or "
        "clear the buffer",
        "REPLAY_MISMATCH",
    )
