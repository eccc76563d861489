"""Chunks: the tensors of many items, in a few arrays that never change. Maps, the log and spill all use them."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import msgspec
import numpy as np

from tensorsession._protocol.dtypes import FROM_WIRE, TO_WIRE, Array
from tensorsession._protocol.layouts import LAYOUTS, Layout
from tensorsession._protocol.payloads import PAYLOAD_BYTES
from tensorsession._protocol.rows import ROW_TYPES, RowType
from tensorsession._protocol.strings import content_of
from tensorsession._protocol.tensors import from_content
from tensorsession_server.memory.identity import new_token
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import string_lengths

C = TypeVar("C", bound="Chunk")
# A run of rows, or their numbers.
Rows: TypeAlias = slice | Array
# An item's layout, and its packed row or else its tensors.
Row: TypeAlias = tuple[Layout, RowType | None, Any]


class Spiller(Protocol):
    def offer(self, chunk: Chunk) -> None:
        """It is in memory, and may leave."""

    def forget(self, chunk: Chunk, account: Account) -> None: ...

    def read_ahead(self, chunks: Sequence[Chunk], account: Account) -> None: ...

    def window_bytes(self, account: Account) -> int:
        """How far it is worth reading ahead."""

    async def load(self, chunks: Sequence[Chunk], account: Account) -> None:
        """They are in memory from when this returns until the caller next waits."""

    def is_behind(self, account: Account) -> bool:
        """Whether a producer should wait for `catch_up`."""

    async def catch_up(self) -> None: ...


class Shelf:
    """What the chunks of one resource that spills have in common."""

    def __init__(self, spiller: Spiller) -> None:
        self.spiller = spiller
        self.spilled_bytes = 0
        # Whether each chunk gets a place in the log, and so needs no other.
        self.logged = False


class Chunk(ABC):
    """It is on the ledger from `hold` to `release`, less the rows that are dropped and whenever it is evicted."""

    __slots__ = (
        "_row_bytes",
        "_sizes",
        "account",
        "arrays",
        "count",
        "extra_bytes",
        "live_bytes",
        "nbytes",
        "place",
        "readers",
        "shelf",
        "token",
    )

    def __init__(self, arrays: Sequence[Array], count: int, row_bytes: int, sizes: Array | None) -> None:
        """A row's tensors have `row_bytes`, and its entry in `sizes` more."""
        self.arrays: Sequence[Array] | None = arrays
        self.count = count
        self._row_bytes, self._sizes = row_bytes, sizes
        self.nbytes = self.live_bytes = self.size_of(slice(None), count)
        self.extra_bytes = 0  # of its arrays, besides the tensors
        self.account: Account | None = None
        self.shelf: Shelf | None = None
        self.place: Any = None  # where a file has it
        self.readers = 0
        self.token = 0

    @abstractmethod
    def row(self, number: int) -> Row: ...

    @abstractmethod
    def gather(self, rows: Array) -> Chunk: ...

    @abstractmethod
    def encode(self, arrays: Sequence[Array]) -> tuple[dict[str, Any], Sequence[Array]]:
        """For `decode_chunk`. Safe from any thread."""

    @property
    def overhead(self) -> int:
        """What stays in memory when it is evicted."""
        return 0 if self._sizes is None else self._sizes.nbytes

    @property
    def largest_row(self) -> int:
        return self._row_bytes + (0 if self._sizes is None else int(self._sizes.max()))

    def size_of(self, rows: Rows, count: int) -> int:
        return count * self._row_bytes + (0 if self._sizes is None else int(self._sizes[rows].sum()))

    def identity(self) -> int:
        """The same for as long as it is stored anywhere."""
        self.token = self.token or new_token()
        return self.token

    def twin(self: C) -> C:
        """One with the same arrays and all of its rows, which is not on the ledger."""
        twin = copy.copy(self)
        twin.account, twin.shelf, twin.live_bytes, twin.readers = None, None, self.nbytes, 0
        return twin

    def in_memory(self: C) -> C:
        """Itself, or if it has spilled a copy, for which it waits for the disk. `Spiller.load` does not wait."""
        return self if self.arrays is not None else cast(C, decode_chunk(*self.place.read()))

    def hold(self, account: Account, overhead: int, *, force: bool = False) -> None:
        account.hold_all(self.arrays or (), overhead, force=force)
        self.account = account
        if self.arrays is not None and self._unheld_bytes:
            account.discount(self._unheld_bytes)

    def drop(self, nbytes: int) -> None:
        self.live_bytes -= nbytes
        if self.arrays is not None and self.account is not None:
            self.account.discount(nbytes)
        elif self.shelf is not None:
            self.shelf.spilled_bytes -= nbytes

    def release(self, overhead: int) -> None:
        account, self.account = self.account, None
        assert account is not None
        if self.arrays is not None:
            account.discount(-self._unheld_bytes)
        account.release_all(self.arrays or (), overhead)
        if self.shelf is not None:
            self.shelf.spilled_bytes -= self.live_bytes * (self.arrays is None)
            self.shelf.spiller.forget(self, account)

    def shelve(self, shelf: Shelf) -> None:
        self.shelf = shelf
        if self.arrays is None:
            shelf.spilled_bytes += self.live_bytes
        else:
            shelf.spiller.offer(self)

    def evict(self) -> None:
        """It has a place."""
        assert self.account is not None and self.shelf is not None and self.arrays is not None
        self.account.discount(-self._unheld_bytes)
        self.account.release_all(self.arrays, evicted=True)
        self.shelf.spilled_bytes += self.live_bytes
        self.arrays = None

    def fill(self, loaded: Chunk) -> None:
        """Undoes `evict`."""
        self.arrays = loaded.arrays
        if self.account is not None and self.shelf is not None:
            self.hold(self.account, 0, force=True)
            self.shelf.spilled_bytes -= self.live_bytes

    @property
    def _unheld_bytes(self) -> int:
        return self.nbytes + self.extra_bytes - self.live_bytes


class ColumnChunk(Chunk):
    """Items that are alike, with one array for each field."""

    __slots__ = ("layout", "specs")

    def __init__(self, layout: Layout, columns: Sequence[Array]) -> None:
        self.layout = layout
        self.specs = [(column.dtype, column.shape[1:]) for column in columns]
        count, row_bytes, sizes = len(columns[0]), 0, None
        for column in columns:
            if column.dtype.hasobject:
                own = string_lengths(column).reshape(count, column.size // count).sum(1)
                sizes = own if sizes is None else sizes + own
            else:
                row_bytes += column.nbytes // count
        super().__init__(columns, count, row_bytes, sizes)

    def read(self, rows: Rows, positions: Sequence[int] | None = None) -> list[Array]:
        """A large run is a view. A small one is a copy, so that it does not keep the chunk."""
        assert self.arrays is not None
        columns = self.arrays if positions is None else [self.arrays[position] for position in positions]
        return [_detached(column[rows]) for column in columns]

    def row(self, number: int) -> Row:
        assert self.arrays is not None
        return self.layout, None, [_detached(column[number, ...]) for column in self.arrays]

    def gather(self, rows: Array) -> Chunk:
        assert self.arrays is not None
        return ColumnChunk(self.layout, [column[rows] for column in self.arrays])

    def encode(self, arrays: Sequence[Array]) -> tuple[dict[str, Any], Sequence[Array]]:
        columns = [(TO_WIRE[array.dtype], array.shape) for array in arrays]
        return {"kind": "chunk", "layout": self.layout.encoded, "columns": columns}, [*map(content_of, arrays)]


class MixedChunk(Chunk):
    """Small items of any kinds, one after another. Its arrays are their bytes, and where each ends."""

    __slots__ = ("layouts",)

    def __init__(self, layouts: list[bytes], data: Array, ends: Array, sizes: Array) -> None:
        self.layouts = layouts
        super().__init__((data, ends), len(ends), 0, sizes)
        self.extra_bytes = data.nbytes + ends.nbytes - self.nbytes

    @classmethod
    def of(cls, rows: Sequence[Row], sizes: Array) -> MixedChunk:
        layouts: dict[bytes, int] = {}
        encoded = []
        for layout, row_type, content in rows:
            number = layouts.setdefault(layout.encoded, len(layouts))
            if row_type is None:
                content = [(TO_WIRE[each.dtype], each.shape, content_of(each).tobytes()) for each in content]
            encoded.append(_encode((number, row_type and row_type.encoded, content)))
        return cls._joined(list(layouts), encoded, sizes)

    @classmethod
    def _joined(cls, layouts: list[bytes], encoded: Sequence[Any], sizes: Array) -> MixedChunk:
        ends = np.fromiter(map(len, encoded), np.int64, len(encoded)).cumsum()
        return cls(layouts, np.frombuffer(b"".join(encoded), np.uint8), ends, sizes)

    @property
    def overhead(self) -> int:
        return super().overhead + sum(map(len, self.layouts))

    def row(self, number: int) -> Row:
        layout, row_type, content = _decode_row(self._encoded(number))
        if row_type is not None:
            return LAYOUTS[self.layouts[layout]], ROW_TYPES[row_type], bytearray(content)
        tensors = [from_content(FROM_WIRE[dtype], tuple(shape), bytearray(data)) for dtype, shape, data in content]
        return LAYOUTS[self.layouts[layout]], None, tensors

    def gather(self, rows: Array) -> Chunk:
        assert self._sizes is not None
        return self._joined(self.layouts, [*map(self._encoded, rows.tolist())], self._sizes[rows])

    def encode(self, arrays: Sequence[Array]) -> tuple[dict[str, Any], Sequence[Array]]:
        assert self._sizes is not None
        return {"kind": "chunk", "layouts": self.layouts}, (*arrays, self._sizes)

    def _encoded(self, number: int) -> memoryview:
        assert self.arrays is not None
        data, ends = self.arrays
        return data.data[ends[number - 1] if number else 0 : ends[number]]


_encode = msgspec.msgpack.encode
_decode_row = msgspec.msgpack.Decoder(tuple[int, bytes | None, Any]).decode


def decode_chunk(about: dict[str, Any], blobs: Sequence[Array]) -> Chunk:
    if "layouts" in about:
        data, ends, sizes = blobs
        return MixedChunk(list(about["layouts"]), data, ends.view(np.int64), sizes.view(np.int64))
    described = zip(about["columns"], blobs, strict=True)
    columns = [from_content(FROM_WIRE[dtype], tuple(shape), blob) for (dtype, shape), blob in described]
    return ColumnChunk(LAYOUTS[about["layout"]], columns)


def _detached(view: Array) -> Array:
    return view.copy() if view.nbytes < PAYLOAD_BYTES else view
