"""The items that one kind of take could have now. The map tells a view of each change, so no take scans the map."""

from __future__ import annotations

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from heapq import heappop, heappush, nsmallest
from typing import Any, Generic, TypeVar

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import LAYOUTS
from tensorsession_server.memory.chunks import ColumnChunk, MixedChunk
from tensorsession_server.resources.staging_map.blocks import GONE, READY, Block, Span
from tensorsession_server.resources.staging_map.contents import MapContents
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.notes import OUT
from tensorsession_server.resources.staging_map.pipeline.selection import Selection, columns_of, needed_by, readable
from tensorsession_server.resources.staging_map.store import Part, count_of

K = TypeVar("K", bound=Hashable)

# A view's mark for an item. A suspect has failed so often that it is handed out alone.
ABSENT, FRESH, SUSPECT = range(3)
# What Python spends on each entry of a view, and on each item that it has sorted into a group.
_ENTRY_BYTES, _MEMBER_BYTES = 400, 300


class Order(Generic[K]):
    """Things by their ranks, which may change."""

    def __init__(self) -> None:
        self._tickets: dict[K, tuple[Any, int]] = {}
        self._things: dict[tuple[Any, int], K] = {}
        self._heap: list[tuple[Any, int]] = []  # in which old tickets linger
        self._serials = itertools.count()

    def place(self, thing: K, rank: Any) -> None:
        """With None, it leaves."""
        if (old := self._tickets.get(thing)) is not None:
            if old[0] == rank:
                return
            del self._tickets[thing], self._things[old]
        if rank is not None:
            if len(self._heap) > 2 * len(self._things) + 64:
                self._heap = sorted(self._things)
            ticket = self._tickets[thing] = rank, next(self._serials)
            self._things[ticket] = thing
            heappush(self._heap, ticket)

    def first(self) -> tuple[K, Any] | None:
        """With its rank."""
        heap = self._heap
        while heap and heap[0] not in self._things:
            heappop(heap)
        return (self._things[heap[0]], heap[0][0]) if heap else None


class _Rows:
    """A view's marks for a block. `suited` says which rows have the fields."""

    __slots__ = ("marks", "states", "suited")

    def __init__(self, count: int, suited: bool | Array) -> None:
        self.suited = suited
        self.states = bytearray(0 if suited is False else count)
        self.marks = np.frombuffer(self.states, np.uint8)


class View(ABC):
    """For the consumer group of this index, or with None for a map that has none."""

    def __init__(self, contents: MapContents, group: int | None, selection: Selection) -> None:
        self.selection = selection
        self.matching = 0  # items that have the fields, and that the group has neither committed nor taken
        self._contents = contents
        self._group = group
        # An item's last two attempts are its own, so that it is not condemned for what another in its batch did.
        self._suspect_at = max(1, contents.max_attempts - 2) if contents.max_attempts else OUT
        self._items: dict[Item, int] = {}
        self._blocks: dict[Block, _Rows] = {}
        self._unseen = contents.entries()[::-1]
        self._charged = 0

    @property
    @abstractmethod
    def size(self) -> int:
        """How many items could be handed out."""

    @property
    @abstractmethod
    def has_suspect(self) -> bool: ...

    @abstractmethod
    def hand_out(self, most: int, lend: Callable[[Part], object]) -> list[Part]:
        """The first suspect, or else the first so many. `lend` takes each out of the view."""

    @abstractmethod
    def _changed(self, part: Part, old: Any, new: Any) -> None:
        """With the mark of an item, or the marks of a span."""

    def build(self, seconds: float) -> bool:
        """Looks at more of what the map had before the view was made. True once it has seen all."""
        deadline = time.monotonic() + seconds
        while self._unseen and time.monotonic() < deadline:
            entry = self._unseen.pop()
            self.update(entry.whole() if isinstance(entry, Block) else entry)
        return not self._unseen

    def close(self) -> None:
        self._unseen = []
        self._charge(-self._charged)

    def update(self, part: Part) -> None:
        if isinstance(part, Item):
            self._update_item(part)
        else:
            self._update_span(part)

    def _update_item(self, item: Item) -> None:
        old, new = self._items.get(item, ABSENT), ABSENT
        note = item.notes[self._group or 0] if item.notes else 0
        if note < OUT and not item.claimed and self._contents.has(item) and self._suits(item):
            new = SUSPECT if note >= self._suspect_at else FRESH
        if new != old:
            if new:
                self._items[item] = new
            else:
                del self._items[item]
            self.matching += (growth := bool(new) - bool(old))
            self._charge(growth * _ENTRY_BYTES)
            self._changed(item, old, new)

    def _update_span(self, span: Span) -> None:
        block = span.block
        if (rows := self._blocks.get(block)) is None:
            if block not in self._contents.store.blocks:
                return
            rows, span = self._blocks.setdefault(block, _Rows(block.count, self._suited(block))), block.whole()
            self._charge(_ENTRY_BYTES + 2 * len(rows.states))
        if rows.suited is not False:
            ready = block.marks[span.rows] == READY
            if rows.suited is not True:
                ready &= rows.suited[span.rows]
            new = ready.view(np.uint8)
            if block.notes is not None:
                notes = block.notes[span.rows, self._group or 0]
                ready &= notes < OUT
                if self._suspect_at < OUT:
                    new = new + (ready & (notes >= self._suspect_at))
            old = rows.marks[span.rows]
            if new.tobytes() != old.tobytes():
                old, rows.marks[span.rows] = old.copy(), new
                self.matching += int(np.count_nonzero(new)) - int(np.count_nonzero(old))
                self._changed(span, old, new)
        if not block.live:
            self._charge(-_ENTRY_BYTES - 2 * len(self._blocks.pop(block).states))

    def _suits(self, item: Item) -> bool:
        if not (item.complete or (self.selection.fields and self._group is not None)):
            return False
        needed = needed_by(item.layout, self.selection)
        return needed is not None and (item.fields is None or needed <= item.fields.keys())

    def _suited(self, block: Block) -> bool | Array:
        chunk = block.chunk
        if isinstance(chunk, ColumnChunk):
            return needed_by(chunk.layout, self.selection) is not None
        assert isinstance(chunk, MixedChunk)
        verdicts = {needed_by(LAYOUTS[encoded], self.selection) is not None for encoded in chunk.layouts}
        if len(verdicts) == 1:
            return verdicts.pop()
        suited = block.marks != GONE
        for live in block.whole().only(suited):
            suited[live.rows] = [self._suits(item) for item in readable(live).items()]
        return suited  # type: ignore[no-any-return]

    def _charge(self, size: int) -> None:
        self._charged += size
        self._contents.account.charge(size, force=True)


class InOrder(View):
    """Hands out items in the map's order."""

    def __init__(self, contents: MapContents, group: int | None, selection: Selection) -> None:
        super().__init__(contents, group, selection)
        marks = (FRESH, SUSPECT) if contents.max_attempts else (FRESH,)
        self._orders: dict[int, Order[Item | Block]] = {mark: Order() for mark in marks}

    @property
    def size(self) -> int:
        return self.matching

    @property
    def has_suspect(self) -> bool:
        return SUSPECT in self._orders and self._orders[SUSPECT].first() is not None

    def oldest_version(self) -> int | None:
        """Of the items that are next. Those are the oldest, unless the map is ordered by key."""
        versions = [
            entry.version if isinstance(entry, Item) else int(entry.versions[self._blocks[entry].states.find(mark)])
            for mark, order in self._orders.items()
            for entry, _ in filter(None, [order.first()])
        ]
        return min(versions, default=None)

    def hand_out(self, most: int, lend: Callable[[Part], object]) -> list[Part]:
        mark, most = (SUSPECT, 1) if self.has_suspect else (FRESH, most)
        order, parts = self._orders[mark], []
        while most and (first := order.first()) is not None:
            part = first[0] if isinstance(first[0], Item) else self._first_rows(order, first[0], mark, most)
            lend(part)
            parts.append(part)
            most -= part.count
        return parts

    def _first_rows(self, order: Order[Item | Block], block: Block, mark: int, most: int) -> Span:
        rows, stop = self._blocks[block], block.count
        start = rows.states.find(mark)
        order.place(block, None)
        if (following := order.first()) is not None and following[1] < block.ranks[-1]:
            stop = max(start + 1, int(block.ranks.searchsorted(following[1])))
        end = min(stop, start + most)
        if rows.states.count(mark, start, end) == end - start:
            return Span(block, slice(start, end), end - start)
        numbers = np.flatnonzero(rows.marks[start : min(stop, start + 64 * most)] == mark)[:most] + start
        return Span(block, numbers, len(numbers))

    def _changed(self, part: Part, old: Any, new: Any) -> None:
        for mark, order in self._orders.items():
            if isinstance(part, Item):
                order.place(part, part.rank if mark == new else None)
            else:
                first = self._blocks[part.block].states.find(mark)
                order.place(part.block, None if first < 0 else int(part.block.ranks[first]))


class InGroups(View):
    """Hands out whole groups of the items that share a value, in the order of each group's first item."""

    def __init__(self, contents: MapContents, group: int | None, selection: Selection) -> None:
        super().__init__(contents, group, selection)
        # By value and then by key: whether each item is fresh, and its rank. So suspects sort first.
        self.members: dict[Hashable, dict[int, tuple[bool, int]]] = {}
        self._values: dict[int, Hashable] = {}
        self._complete: Order[Hashable] = Order()
        self._size = 0

    @property
    def size(self) -> int:
        return self._size

    @property
    def has_suspect(self) -> bool:
        return (first := self._complete.first()) is not None and not first[1][0]

    def hand_out(self, most: int, lend: Callable[[Part], object]) -> list[Part]:
        size, parts = self.selection.group_size, list[Part]()
        keys: list[int] = []
        for _ in range(1 if self.has_suspect else min(most, self._size) // size):
            first = self._complete.first()
            assert first is not None
            members = self.members[first[0]]
            keys += (chosen := nsmallest(size, members, members.__getitem__))
            self._leave(chosen)
        for _, part in list(self._contents.locate(np.array(keys, np.int64))):
            lend(part)
            parts.append(part)
        assert count_of(parts) == len(keys)
        return parts

    def _changed(self, part: Part, old: Any, new: Any) -> None:
        if isinstance(part, Item):
            self._leave([part.key] if old else [])
            if new:
                self._enter(part, [part.key], [part.rank], [new])
            return
        self._leave(part.keys[(old != new) & (old != ABSENT)].tolist())
        for span in part.only(entering := (old != new) & (new != ABSENT)):
            self._enter(span, span.keys.tolist(), span.block.ranks[span.rows].tolist(), new[entering].tolist())

    def _enter(self, part: Part, keys: list[int], ranks: list[int], marks: list[int]) -> None:
        self._leave(keys)  # a graph may have put parts under the key of a complete item
        values = [value for column in columns_of(part, self.selection.group_by) for value in _hashable(column)]
        size, firsts = self.selection.group_size, {}
        for key, rank, mark, value in zip(keys, ranks, marks, values, strict=True):
            members = self.members.setdefault(value, {})
            members[key] = mark == FRESH, rank
            if len(members) >= size:
                self._size += size * (not len(members) % size)
                firsts[value] = members
        self._values.update(zip(keys, values, strict=True))
        self._charge(_MEMBER_BYTES * len(keys))
        self._place(firsts)

    def _leave(self, keys: list[int]) -> None:
        size, firsts, before = self.selection.group_size, {}, len(self._values)
        for key in filter(self._values.__contains__, keys):
            members = self.members[value := self._values.pop(key)]
            if len(members) >= size:
                self._size -= size * (not len(members) % size)
                firsts[value] = members
            del members[key]
            if not members:
                del self.members[value]
        self._charge(_MEMBER_BYTES * (len(self._values) - before))
        self._place(firsts)

    def _place(self, groups: dict[Hashable, dict[int, tuple[bool, int]]]) -> None:
        size = self.selection.group_size
        for value, members in groups.items():
            self._complete.place(value, min(members.values()) if len(members) >= size else None)


def _hashable(column: Array | None) -> list[Hashable]:
    assert column is not None
    if column.ndim > 1:
        return list(map(tuple, column.reshape(len(column), column[0].size).tolist()))
    return column.tolist()  # type: ignore[no-any-return]
