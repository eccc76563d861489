"""The chunks that hold a replay buffer's items. Small and sparse ones are packed together as they gather."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession.errors import DataLoss
from tensorsession_server.memory.chunks import Chunk, ColumnChunk, Shelf, decode_chunk
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources.fields import Damaged
from tensorsession_server.resources.replay_buffer.table import GONE, Table

_PAGE_OVERHEAD = 600
_SMALL_BYTES = 64 * 1024
# A draw reads each spilled page that it touches whole, to check it.
_MOST_BYTES, _MOST_SPILLED_BYTES = 16 * 1024**2, 2 * _SMALL_BYTES
_PACKED_TOGETHER, _MOST_DEAD_BYTES = 32, 4 * 1024**2


class Page:
    """`label` is its first key if the rest follow that, and else its keys."""

    __slots__ = ("chunk", "label", "live", "number", "overhead")

    def __init__(self, chunk: Chunk, label: int | Array) -> None:
        self.chunk = chunk
        self.label = label
        self.live = chunk.count
        self.number = GONE
        self.overhead = _PAGE_OVERHEAD + chunk.overhead + getattr(label, "nbytes", 0)

    @property
    def keys(self) -> Array:
        return np.arange(self.label, self.label + self.chunk.count) if isinstance(self.label, int) else self.label


class Sources(NamedTuple):
    """Where some rows were at one moment: each in a chunk's arrays, or else in its place on disk."""

    chunks: list[Any]
    rows: list[int]
    spilled: bool

    def arrays(self) -> tuple[list[Sequence[Array]], list[int]]:
        """This reads the disk if any is `spilled`, one chunk at a time."""
        if not self.spilled:
            return self.chunks, self.rows
        found, rows, wanted = list(self.chunks), list(self.rows), dict[Any, list[int]]()
        for position, source in enumerate(found):
            if not isinstance(source, list | tuple):
                wanted.setdefault(source, []).append(position)
        for place, positions in wanted.items():
            try:
                lanes = decode_chunk(*place.read()).arrays or ()
            except (OSError, Damaged) as error:
                cause = getattr(error, "strerror", None) or error
                advice = "check the disk, or clear the buffer"
                raise DataLoss(f"spilled items cannot be read back: {cause}; {advice}", "STATE_DAMAGED") from None
            own = [lane[[rows[position] for position in positions]] for lane in lanes]
            for row, position in enumerate(positions):
                found[position], rows[position] = own, row
        return found, rows


class Pages:
    """`on_change` is told of each page that comes or goes, and `may_copy` says whether the log has room for bytes."""

    def __init__(self, account: Account, table: Table) -> None:
        self.nbytes = 0
        self.shelf: Shelf | None = None
        self.on_change: Callable[[Page], None] = lambda _: None
        self.may_copy: Callable[[int], bool] = lambda _: True
        self._account = account
        self._table = table
        self._pages: list[Any] = []
        self._free_numbers: list[int] = []
        # Those to be packed together: as they came, or with many rows gone; and those still small after that.
        self._loose: tuple[dict[Page, None], dict[Page, None]] = {}, {}
        self._dead_bytes = 0

    def __iter__(self) -> Iterator[Page]:
        return filter(None, self._pages)

    @property
    def most_bytes(self) -> int:
        return _MOST_BYTES if self.shelf is None else _MOST_SPILLED_BYTES

    def start_spilling(self, shelf: Shelf) -> None:
        self.shelf = shelf
        for page in self:
            page.chunk.shelve(shelf)

    def add(self, page: Page, slots: Array, rows: Array | None = None, *, packed: bool = False) -> None:
        """It is on the ledger. With `rows`, its others have gone."""
        if not self._free_numbers:
            self._free_numbers.append(len(self._pages))
            self._pages.append(None)
        chunk, page.number, page.live = page.chunk, self._free_numbers.pop(), len(slots)
        self._pages[page.number] = page
        self._table.pages[slots], self._table.rows[slots] = page.number, np.arange(page.live) if rows is None else rows
        self.nbytes += chunk.live_bytes
        if self.shelf is not None:
            chunk.shelve(self.shelf)
        if chunk.nbytes + 16 * chunk.count < _SMALL_BYTES:
            self._loose[packed][page] = None
        self.on_change(page)

    def remove(self, slots: Array, *, in_order: bool) -> None:
        """Call it before the table forgets them. `in_order` says that the rest of each page will soon follow."""
        numbers, rows = self._table.pages[slots], self._table.rows[slots]
        if not in_order:
            order = np.argsort(numbers, kind="stable")
            numbers, rows = numbers[order], rows[order]
        start = 0
        for end in [*(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]:
            page: Page = self._pages[numbers[start]]
            chunk, size = page.chunk, page.chunk.size_of(rows[start:end], end - start)
            chunk.drop(size)
            self.nbytes -= size
            page.live -= end - start
            if not page.live:
                self._release(page)
            elif not in_order and 2 * page.live <= chunk.count and page not in self._loose[0]:
                self._loose[1].pop(page, None)
                self._loose[0][page] = None
                self._dead_bytes += chunk.nbytes - chunk.live_bytes
            start = end

    def tidy(self) -> None:
        for tier, loose in enumerate(self._loose):
            if len(loose) >= _PACKED_TOGETHER or (not tier and self._dead_bytes > _MOST_DEAD_BYTES):
                pages, self._dead_bytes = [page for page in loose if page.chunk.arrays is not None], 0
                loose.clear()
                if self.may_copy(sum([page.chunk.live_bytes for page in pages])):
                    self._pack(pages, last=bool(tier))

    def sources(self, slots: Array) -> Sources:
        pages, rows = self._pages, self._table.rows[slots].tolist()
        numbers = self._table.pages[slots].tolist()
        if self.shelf is None or not self.shelf.spilled_bytes:
            return Sources([pages[number].chunk.arrays for number in numbers], rows, False)
        chunks = [pages[number].chunk for number in numbers]
        return Sources([chunk.arrays or chunk.place for chunk in chunks], rows, True)

    def release_all(self) -> None:
        for page in list(self):
            self._release(page)

    def _pack(self, pages: list[Page], *, last: bool) -> None:
        def kind(page: Page) -> list[Any]:  # which differs if compression was stated after some had come
            assert isinstance(page.chunk, ColumnChunk)
            return page.chunk.specs

        for _, alike in groupby(pages, kind):
            group, size = [], 0
            for page in alike:
                group.append(page)
                if (size := size + page.chunk.live_bytes) >= self.most_bytes // 2:
                    self._join(group, last)
                    group, size = [], 0
            if group:
                self._join(group, last)

    def _join(self, pages: list[Page], last: bool) -> None:
        chunks: list[Any] = [page.chunk for page in pages]
        keys = np.concatenate([page.keys for page in pages])
        lanes = [np.concatenate(parts) for parts in zip(*[chunk.arrays for chunk in chunks], strict=True)]
        slots, there = self._table.find(keys)
        if not there.all():
            keys, slots, lanes = keys[there], slots[there], [lane[there] for lane in lanes]
        in_step = bool((np.diff(keys) == 1).all())
        joined = Page(ColumnChunk(chunks[0].layout, lanes), int(keys[0]) if in_step else keys)
        for page in pages:
            self._release(page)
        joined.chunk.hold(self._account, joined.overhead, force=True)
        self.add(joined, slots, packed=True)
        if last:
            self._loose[1].pop(joined, None)

    def _release(self, page: Page) -> None:
        self.nbytes -= page.chunk.live_bytes
        page.chunk.release(page.overhead)
        self._pages[page.number] = None
        self._free_numbers.append(page.number)
        page.number = GONE
        for loose in self._loose:
            loose.pop(page, None)
        self.on_change(page)
