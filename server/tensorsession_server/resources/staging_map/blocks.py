"""Items that a staging map holds as the rows of a column chunk."""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.stacks import Stack
from tensorsession_server.memory.chunks import Chunk, ColumnChunk, Rows
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources.staging_map.items import Item

READY, CLAIMED, GONE = range(3)
_BLOCK_OVERHEAD = 1500
# A key and a state. A key that is out of order has an entry in a dict besides.
_ROW_OVERHEAD, _SCATTERED_OVERHEAD = 9, 80


def repeated(number: int, count: int) -> Array:
    """It takes no memory."""
    return np.ndarray(count, np.int64, np.int64(number), strides=(0,))


class Block:
    """A chunk, and each row's key and state. Its ranks rise. Only a row that is `GONE` never changes again."""

    __slots__ = (
        "chunk",
        "count",
        "keys",
        "live",
        "marks",
        "notes",
        "overhead",
        "queued",
        "ranks",
        "saved",
        "sorter",
        "states",
        "versions",
    )

    def __init__(self, chunk: Chunk, keys: Array | None) -> None:
        self.chunk = chunk
        self.count = self.live = chunk.count
        self.saved: Any = None  # for the journal
        self.keys: Array = keys  # type: ignore[assignment]  # None only until the map admits it
        self.ranks = self.versions = self.keys
        # What sorts the keys, unless they rise.
        self.sorter = None if keys is None or (keys[1:] > keys[:-1]).all() else np.argsort(keys, kind="stable")
        self.states = bytearray(self.count)
        self.marks = np.frombuffer(self.states, np.uint8)
        self.notes: Array | None = None  # see notes.py
        self.queued: int | None = None  # the rank at which the map's order has it
        self.overhead = (
            _BLOCK_OVERHEAD
            + chunk.overhead
            + self.count * (_ROW_OVERHEAD + _SCATTERED_OVERHEAD * (self.sorter is not None))
        )

    @property
    def nbytes(self) -> int:
        """Of the rows that have not gone."""
        return self.chunk.live_bytes

    def label(self, ranks: Array, versions: Array) -> None:
        """A batch's ranks are often its keys, and it has one version. Then they take no memory."""
        self.ranks, self.versions = ranks, versions
        self._grow(ranks.nbytes * (ranks is not self.keys) + versions.nbytes * any(versions.strides))

    def annotate(self, notes: Array | None) -> None:
        self._grow(sum([0 if each is None else sign * each.nbytes for sign, each in ((1, notes), (-1, self.notes))]))
        self.notes = notes

    def _grow(self, size: int) -> None:
        self.overhead += size
        if size and self.chunk.account is not None:
            self.chunk.account.charge(size, force=True)

    def whole(self) -> Span:
        """Even the rows that have gone."""
        return Span(self, slice(0, self.count), self.count)

    def twin(self) -> Block:
        """One to read from on a thread, which no map holds."""
        twin = copy.copy(self)
        twin.chunk = self.chunk.twin()
        return twin

    def hold(self, account: Account, *, force: bool = False) -> None:
        self.chunk.hold(account, self.overhead, force=force)

    def release(self, account: Account) -> None:
        self.chunk.release(self.overhead)

    def row_of(self, key: int) -> int | None:
        place = int(self.keys.searchsorted(key, sorter=self.sorter))
        if place == self.count:
            return None
        row = place if self.sorter is None else int(self.sorter[place])
        return row if self.states[row] != GONE and self.keys[row] == key else None

    def live_among(self, keys: Array) -> Array:
        places = self.keys.searchsorted(keys, sorter=self.sorter).clip(max=self.count - 1)
        rows = places if self.sorter is None else self.sorter[places]
        return np.compress((self.keys[rows] == keys) & (self.marks[rows] != GONE), keys)

    def rows_in(self, state: int) -> Array:
        return np.flatnonzero(self.marks == state)

    def first_ready(self, most: int, before_rank: int | None) -> Span:
        start, stop = self.states.find(READY), self.count
        if before_rank is not None and most > 1 and before_rank < self.ranks[-1]:
            stop = int(self.ranks.searchsorted(before_rank))
        end = min(stop, start + most)
        if self.states.count(READY, start, end) == end - start:
            return Span(self, slice(start, end), end - start)
        rows = np.flatnonzero(self.marks[start:stop] == READY)[:most] + start
        return Span(self, rows, len(rows))


class Span:
    """Some rows of a block. What is said of "the item" is said of the first."""

    __slots__ = ("block", "count", "rows")

    def __init__(self, block: Block, rows: Rows, count: int) -> None:
        self.block = block
        self.rows = rows
        self.count = count

    @property
    def numbers(self) -> Array:
        return np.arange(self.rows.start, self.rows.stop) if isinstance(self.rows, slice) else self.rows

    @property
    def first(self) -> int:
        return int(self.rows.start if isinstance(self.rows, slice) else self.rows[0])

    @property
    def keys(self) -> Array:
        return self.block.keys[self.rows]

    @property
    def nbytes(self) -> int:
        return self.block.chunk.size_of(self.rows, self.count)

    @property
    def claimed(self) -> bool:
        return self.block.states[self.first] == CLAIMED

    @property
    def rank(self) -> int:
        return int(self.block.ranks[self.first])

    @property
    def version(self) -> int:
        return int(self.block.versions[self.first])

    def item(self) -> Item:
        """A copy, which the map does not hold."""
        return self._item(self.first)

    def items(self) -> Iterator[Item]:
        return map(self._item, self.numbers.tolist())

    def stack(self) -> Stack:
        chunk = self.block.chunk
        assert isinstance(chunk, ColumnChunk)
        return Stack(chunk.layout, self.keys, chunk.read(self.rows))

    def extend(self, other: Span) -> bool:
        """Takes in the other's rows, if they come right after its own."""
        mine, theirs = self.rows, other.rows
        if other.block is self.block and type(mine) is slice and type(theirs) is slice and mine.stop == theirs.start:
            self.rows, self.count = slice(mine.start, theirs.stop), self.count + other.count
            return True
        return False

    def split(self, count: int) -> tuple[Span, Span]:
        numbers = self.numbers
        return Span(self.block, numbers[:count], count), Span(self.block, numbers[count:], self.count - count)

    def only(self, wanted: Array) -> list[Span]:
        """The rows for which `wanted` is true, if there are any."""
        count = int(np.count_nonzero(wanted))
        return [self] if count == self.count else [Span(self.block, self.numbers[wanted], count)] if count else []

    def still_claimed(self) -> Span | None:
        """Less the rows that a replace has dropped."""
        rows = self.rows
        if isinstance(rows, slice) and self.block.states.count(CLAIMED, rows.start, rows.stop) == self.count:
            return self
        claimed = self.block.marks[rows] == CLAIMED
        count = np.count_nonzero(claimed)
        return self if count == self.count else Span(self.block, self.numbers[claimed], int(count)) if count else None

    def _item(self, row: int) -> Item:
        block = self.block
        key, (layout, row_type, content) = int(block.keys[row]), block.chunk.row(row)
        item = (
            Item(key, layout, len(content), row_type, content)
            if row_type
            else Item.of(key, layout, dict(enumerate(content)))
        )
        item.rank, item.version = int(block.ranks[row]), int(block.versions[row])
        if block.notes is not None:
            item.notes = tuple(block.notes[row].tolist())
        return item


class KeyIndex:
    """Finds a key's row. A block whose range of keys overlaps no other's, as is usual, costs nothing for each row."""

    def __init__(self) -> None:
        self._scattered: dict[int, Block] = {}
        self._lows: list[int] = []
        self._highs: list[int] = []
        self._blocks: list[Block] = []
        self._low_of: dict[Block, int] = {}

    def find(self, key: int) -> Span | None:
        block = self._scattered.get(key)
        if block is None:
            place = bisect_right(self._lows, key) - 1
            if place < 0 or key > self._highs[place]:
                return None
            block = self._blocks[place]
        row = block.row_of(key)
        return None if row is None else Span(block, slice(row, row + 1), 1)

    def any_of(self, keys: Array) -> int | None:
        """`keys` are sorted."""
        if self._scattered and not self._scattered.keys().isdisjoint(listed := keys.tolist()):
            return int(next(filter(self._scattered.__contains__, listed)))
        for place in range(max(0, bisect_right(self._lows, int(keys[0])) - 1), bisect_right(self._lows, int(keys[-1]))):
            among = keys[keys.searchsorted(self._lows[place]) : keys.searchsorted(self._highs[place], "right")]
            if len(among) and len(there := self._blocks[place].live_among(among)):
                return int(there[0])
        return None

    def add(self, block: Block) -> None:
        keys = block.keys if block.live == block.count else block.keys[block.marks != GONE]
        low, high = map(int, (keys[0], keys[-1]) if block.sorter is None else (keys.min(), keys.max()))
        if self._overlaps(low, high):
            self._scattered.update(zip(keys.tolist(), repeat(block)))
            return
        place = bisect_right(self._lows, low)
        self._lows.insert(place, low)
        self._highs.insert(place, high)
        self._blocks.insert(place, block)
        self._low_of[block] = low

    def remove(self, span: Span) -> None:
        """Its rows have gone."""
        block = span.block
        if block not in self._low_of:
            deque(map(self._scattered.__delitem__, span.keys.tolist()), 0)
        elif not block.live:
            self._remove_range(block)

    def narrow(self, block: Block) -> None:
        """To the keys that it still has."""
        if block in self._low_of:
            self._remove_range(block)
            self.add(block)

    def free_some(self, count: int) -> bool:
        """False once it is empty."""
        for _ in range(min(len(self._scattered), 10 * count)):
            self._scattered.popitem()
        for _ in range(min(len(self._blocks), count // 20)):
            self._remove_range(self._blocks[-1])
        return bool(self._scattered or self._blocks)

    def _overlaps(self, low: int, high: int) -> bool:
        place = bisect_right(self._lows, high) - 1
        return place >= 0 and self._highs[place] >= low

    def _remove_range(self, block: Block) -> None:
        place = bisect_right(self._lows, self._low_of.pop(block)) - 1
        del self._lows[place], self._highs[place], self._blocks[place]
