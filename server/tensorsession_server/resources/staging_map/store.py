"""The complete items of a staging map, by key and in their order. Nothing here waits, refuses or tells anyone."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from itertools import groupby, islice
from operator import attrgetter
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.tensors import MAX_RANK
from tensorsession_server.memory.chunks import Chunk, ColumnChunk, Shelf
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources.staging_map.blocks import CLAIMED, GONE, READY, Block, KeyIndex, Span
from tensorsession_server.resources.staging_map.chunking import LEAST_RUN, MOST_CHUNKED_BYTES, chunk_of, is_small
from tensorsession_server.resources.staging_map.items import Item

# One item, or several that lie together.
Part: TypeAlias = Item | Span

# Once this many single items are waiting, the small ones become chunks: columns for each long run that is alike.
_SEALED_ITEMS = 256
# Long enough for a consumer that is working through a chunk to finish it.
_COMPACTION_SECONDS = 0.25
_BYTES_PER_TURN = 16 * 1024**2
_MOST_READ_AHEAD = 256
_FEW_KEYS = 64
# To narrow a range of keys takes about as long for so many rows as to note one key that lies within it.
_NARROWED_ROWS = 256
_ITEMS_PER_TURN, _BLOCK_COST = 6000, 20


class Store:
    """What is added has been put on the ledger. A claimed item keeps its key, its rank and its room."""

    def __init__(self, account: Account, like: Store | None = None) -> None:
        self.size = 0  # of items that are ready
        self.taken = 0
        self.nbytes = 0
        self.ordered: bool = like.ordered if like else False  # then a rank is a key
        self.shelf: Shelf | None = like.shelf if like else None  # if it spills
        # If it is durable: what is told of each change, and what says whether the disk has room for a copy.
        self.on_change: Callable[[Item | Block], None] | None = like.on_change if like else None
        self.may_copy: Callable[[int], bool] = like.may_copy if like else lambda _: True
        # If it has views: what is told once items have come or gone, or been claimed or given back.
        self.on_rows: Callable[[Part], None] | None = like.on_rows if like else None
        self.singles: dict[int, Item] = {}
        self.blocks: dict[Block, None] = {}
        self._account = account
        self._index = KeyIndex()
        # Each single that is ready, and each block at the rank of its first row that is.
        self._by_rank: dict[int, Item | Block] = {}
        self._ranks: list[int] = []  # a heap, in which ranks that have left `_by_rank` linger
        self._unsealed = 0
        self._until_read_ahead = 0
        self._sparse: dict[Block, None] = {}
        self._compaction: asyncio.TimerHandle | None = None

    def find(self, key: int) -> Part | None:
        return self.singles.get(key) or (self._index.find(key) if self.blocks else None)

    def find_ready(self, key: int) -> Part | None:
        found = self.find(key)
        return None if found is None or found.claimed else found

    def find_run(self, keys: Array) -> Part | None:
        """The first key's item, and those of the keys after it for as long as they lie right behind it."""
        found = self.find(int(keys[0]))
        if isinstance(found, Span) and len(keys) > 1:
            block, start = found.block, found.first
            stop = min(block.count, start + len(keys))
            if stop > start + 1 and block.keys[start + 1] == keys[1]:
                there = (block.keys[start:stop] == keys[: stop - start]) & (block.marks[start:stop] != GONE)
                count = len(there) if there.all() else int(there.argmin())
                return Span(block, slice(start, start + count), count)
        return found

    def any_of(self, keys: Array) -> int | None:
        """One of these sorted keys that it has."""
        if len(keys) < _FEW_KEYS:
            return next(filter(self.find, keys.tolist()), None)
        if (there := any_among(keys, self.singles)) is not None:
            return there
        return self._index.any_of(keys)

    def all_keys(self) -> list[int]:
        in_blocks = (block.keys[block.marks != GONE].tolist() for block in self.blocks)
        return [*self.singles, *(key for keys in in_blocks for key in keys)]

    def ready_keys(self) -> Iterator[tuple[Array, Array]]:
        """With their ranks, in pieces. The state is read now, so the pieces may be made on another thread."""
        singles = [item for item in self.singles.values() if not item.claimed]
        keys, ranks = list(map(attrgetter("key"), singles)), list(map(attrgetter("rank"), singles))
        blocks = [(block.keys, block.ranks, bytes(block.states)) for block in self.blocks]

        def pieces() -> Iterator[tuple[Array, Array]]:
            yield np.array(keys, np.int64), np.array(ranks, np.int64)
            for block_keys, block_ranks, states in blocks:
                ready = np.frombuffer(states, np.uint8) == READY
                yield block_keys[ready], block_ranks[ready]

        return pieces()

    def first_rank(self) -> int:
        """No item's is lower, nor is 0."""
        claimed = [item.rank for item in self.singles.values() if item.claimed] if self.taken else []
        claimed += [int(block.ranks[0]) for block in self.blocks if self.taken and CLAIMED in block.states]
        return min([0, *self._ranks[:1], *claimed])

    def add(self, item: Item) -> None:
        if self.shelf is not None and self._shelve(item):
            return
        if self.on_change is not None:
            self.on_change(item)
        self.singles[item.key] = self._by_rank[item.rank] = item
        heappush(self._ranks, item.rank)
        self.size += 1
        self.nbytes += item.nbytes
        if self.on_rows is not None:
            self.on_rows(item)
        if len(self.singles) >= _SEALED_ITEMS:
            self._unsealed += 1
            if self._unsealed >= _SEALED_ITEMS:
                self._seal()

    def add_block(self, block: Block) -> None:
        self.blocks[block] = None
        self._index.add(block)
        self.size += block.live
        self.nbytes += block.nbytes
        if self.on_change is not None:
            self.on_change(block)
        if self.on_rows is not None:
            self.on_rows(block.whole())
        if self.shelf is not None:
            block.chunk.shelve(self.shelf)
        self._queue(block)

    def claim(self, part: Part) -> Part:
        if isinstance(part, Item):
            part.claimed = True
            del self._by_rank[part.rank]
        else:
            part.block.marks[part.rows] = CLAIMED
            self._queue(part.block)
        self.size -= part.count
        self.taken += part.count
        if len(self._ranks) > 2 * len(self._by_rank) + 64:
            self._ranks = sorted(self._by_rank)
        if self.on_rows is not None:
            self.on_rows(part)
        return part

    def claim_first(self, most: int) -> list[Part]:
        parts: list[Part] = []
        if most > self.size:
            most = self.size
        self.size -= most
        self.taken += most
        while most:
            entry = self._by_rank.pop(heappop(self._ranks), None)
            if type(entry) is Item:
                entry.claimed = True
                parts.append(entry)
                most -= 1
            elif isinstance(entry, Block):
                while self._ranks and self._ranks[0] not in self._by_rank:
                    heappop(self._ranks)
                span = entry.first_ready(most, self._ranks[0] if self._ranks else None)
                entry.marks[span.rows], entry.queued = CLAIMED, None
                self._queue(entry)
                parts.append(span)
                most -= span.count
                if self.shelf is not None:
                    self._read_ahead(self.shelf, span)
        if self.on_rows is not None:
            for part in parts:
                self.on_rows(part)
        return parts

    def still_claimed(self, part: Part) -> Part | None:
        """None if a clear or a replace has dropped it meanwhile."""
        if type(part) is Item:
            return part if part.claimed and self.singles.get(part.key) is part else None
        assert isinstance(part, Span)
        return part.still_claimed() if part.block in self.blocks else None

    def give_back(self, part: Part) -> None:
        self.size += part.count
        self.taken -= part.count
        if isinstance(part, Item):
            part.claimed, self._by_rank[part.rank] = False, part
            heappush(self._ranks, part.rank)
        else:
            part.block.marks[part.rows] = READY
            self._queue(part.block)
            self._note_gaps(part.block)
        if self.on_rows is not None:
            self.on_rows(part)

    def remove(self, part: Part) -> None:
        """One that is claimed."""
        self.taken -= part.count
        if self.on_change is not None:
            self.on_change(part if isinstance(part, Item) else part.block)
        if type(part) is Item:
            del self.singles[part.key]
            self.nbytes -= part.nbytes
            part.release(self._account)
            return  # no view has a claimed item
        assert isinstance(part, Span)
        block, nbytes = part.block, part.nbytes
        block.marks[part.rows] = GONE
        block.live -= part.count
        block.chunk.drop(nbytes)
        self.nbytes -= nbytes
        self._index.remove(part)
        if block.live:
            self._note_gaps(block)
        else:
            del self.blocks[block]
            self._sparse.pop(block, None)
            block.release(self._account)
            if self.on_rows is not None:
                self.on_rows(part)

    def drop(self, part: Part) -> None:
        """Whether it is claimed or not."""
        if isinstance(part, Item):
            self.remove(part if part.claimed else self.claim(part))
            return
        for ready in part.only(part.block.marks[part.rows] == READY):
            self.claim(ready)
        self.remove(part)

    def rewrite(self, old: Block, rows: Array, chunk: Chunk) -> None:
        """Rows that are ready become a block of this chunk, with all that is known of them. Their ranks rise."""
        block = Block(chunk, old.keys[rows])
        versions = old.versions[rows] if any(old.versions.strides) else old.versions[: len(rows)]
        block.label(block.keys if old.ranks is old.keys else old.ranks[rows], versions)
        block.annotate(None if old.notes is None else old.notes[rows])
        block.hold(self._account, force=True)
        self.remove(self.claim(Span(old, rows, len(rows))))
        if old.count <= _NARROWED_ROWS * len(rows):
            self._index.narrow(old)
        self.add_block(block)

    def unpacked(self, part: Part) -> Item:
        """Makes a claimed item one that has each of its tensors by itself."""
        if isinstance(part, Item) and part.fields is not None:
            return part
        old = part.item()
        item = Item.of(old.key, old.layout, {position: each.copy() for position, each in old.tensors().items()})
        item.rank, item.version, item.notes, item.claimed = old.rank, old.version, old.notes, True
        self.remove(part)
        item.hold(self._account, force=True)
        self.singles[item.key] = item
        if self.on_change is not None:
            self.on_change(item)
        self.taken += 1
        self.nbytes += item.nbytes
        return item

    def discard(self, entry: Item | Block) -> bool:
        """Removes whatever is left of it. True if some of that was claimed."""
        if isinstance(entry, Item):
            claimed = entry.claimed
            self.remove(entry if claimed else self.claim(entry))
            return claimed
        claimed, ready = CLAIMED in entry.states, entry.rows_in(READY)
        self.claim(Span(entry, ready, len(ready)))
        self.remove(Span(entry, entry.rows_in(CLAIMED), entry.live))
        return claimed

    def has_rank(self, rank: int) -> bool:
        return rank in self._by_rank

    def start_spilling(self, shelf: Shelf) -> None:
        self.shelf = shelf
        for block in self.blocks:
            block.chunk.shelve(shelf)
        for item in [item for item in self.singles.values() if not item.claimed and item.nbytes > MOST_CHUNKED_BYTES]:
            item.hold(self._account, force=True)
            self.remove(self.claim(item))
            item.claimed = False
            self.add(item)

    def order_by_key(self) -> None:
        self.ordered = True
        for item in self.singles.values():
            item.rank = item.key
        self._by_rank = {key: item for key, item in self.singles.items() if not item.claimed}
        self._ranks = sorted(self._by_rank)
        for block in self.blocks:
            block.ranks, block.queued = block.keys, None
        for block in list(self.blocks):
            self._queue(block)

    def free_some(self) -> bool:
        """Takes a store that has left its map off the ledger, a turn's worth at a time. False once all of it is."""
        self._sparse.clear()
        self._account.root.relievers.pop(self._relieve, None)
        work = size = 0
        while (self.singles or self.blocks) and work < _ITEMS_PER_TURN and size < 16 * _BYTES_PER_TURN:
            entry = self.singles.popitem()[1] if self.singles else self.blocks.popitem()[0]
            entry.release(self._account)
            self._by_rank.pop(entry.rank if isinstance(entry, Item) else entry.queued, None)  # type: ignore[arg-type]
            work, size = work + (1 if isinstance(entry, Item) else _BLOCK_COST), size + entry.nbytes
        del self._ranks[-20 * _ITEMS_PER_TURN :]
        return self._index.free_some(_ITEMS_PER_TURN) or bool(self.singles or self.blocks or self._ranks)

    def _queue(self, block: Block) -> None:
        """Keeps the order in step with a change to the block's rows."""
        first = block.states.find(READY)
        if first >= 0 and self.ordered and block.sorter is not None:
            self._move(block, block.rows_in(READY))
            return
        rank = None if first < 0 else int(block.ranks[first])
        if rank != block.queued:
            if block.queued is not None:
                del self._by_rank[block.queued]
            if rank is not None:
                self._by_rank[rank] = block
                heappush(self._ranks, rank)
            block.queued = rank

    def _move(self, old: Block, rows: Array) -> None:
        """Copies rows that are ready into a chunk of their own, in their order."""
        rows = rows[np.argsort(old.ranks[rows])]
        self.rewrite(old, rows, old.chunk.in_memory().gather(rows))

    def _seal(self) -> None:
        self._unsealed = 0
        recent = list(filter(self._can_seal, islice(reversed(self.singles.values()), _SEALED_ITEMS)))[::-1]
        if len(recent) < LEAST_RUN or not self.may_copy(sum(map(attrgetter("nbytes"), recent))):
            return
        unlike: list[Item] = []
        for (_, row_type), group in groupby(recent, attrgetter("layout.encoded", "row_type")):
            run = sorted(group, key=attrgetter("rank"))
            if row_type is None or len(run) < LEAST_RUN:
                unlike += run
            else:
                self._replace(run, chunk_of(run, alike=True))
        if unlike:
            unlike.sort(key=attrgetter("rank"))
            self._replace(unlike, chunk_of(unlike, alike=False))
        if len(self._ranks) > 2 * len(self._by_rank) + 64:
            self._ranks = sorted(self._by_rank)

    def _can_seal(self, item: Item) -> bool:
        return not item.claimed and is_small(item, self._account.has_one_name)

    def _replace(self, items: list[Item], chunk: Chunk) -> None:
        for item in items:
            del self.singles[item.key], self._by_rank[item.rank]
            item.release(self._account)
            if self.on_change is not None:
                self.on_change(item)
            if self.on_rows is not None:
                self.on_rows(item)
        self.size -= len(items)
        self.nbytes -= chunk.nbytes
        self._add_chunk(items, chunk)

    def _add_chunk(self, items: list[Item], chunk: Chunk) -> None:
        block = Block(chunk, _column(items, "key"))
        ranks = _column(items, "rank")
        block.label(block.keys if (ranks == block.keys).all() else ranks, _column(items, "version"))
        if width := max([len(item.notes) for item in items]):
            block.annotate(np.array([item.notes or (0,) * width for item in items], np.uint16))
        block.hold(self._account, force=True)
        self.add_block(block)

    def _shelve(self, item: Item) -> bool:
        """Only chunks spill, so a large item becomes a chunk of one row."""
        if item.nbytes <= MOST_CHUNKED_BYTES or not item.whole or not self.may_copy(0):
            return False
        tensors = item.tensors().values()
        if any(tensor.ndim >= MAX_RANK for tensor in tensors):
            return False
        self._add_chunk([item], ColumnChunk(item.layout, [tensor[np.newaxis] for tensor in tensors]))
        item.release(self._account)
        return True

    def _read_ahead(self, shelf: Shelf, claimed: Span) -> None:
        """Has the chunks that come next in the order brought to memory, or kept there."""
        self._until_read_ahead -= claimed.nbytes
        if self._until_read_ahead > 0 and claimed.block.chunk.arrays is not None:
            return
        left = shelf.spiller.window_bytes(self._account)
        self._until_read_ahead, chunks = left // 4, [claimed.block.chunk]
        frontier = [(rank, 0) for rank in self._ranks[:1]]  # a walk of the heap, least first
        for _ in range(_MOST_READ_AHEAD):
            if left <= 0 or not frontier:
                break
            rank, place = heappop(frontier)
            for child in range(2 * place + 1, min(2 * place + 3, len(self._ranks))):
                heappush(frontier, (self._ranks[child], child))
            if isinstance(entry := self._by_rank.get(rank), Block):
                chunks.append(entry.chunk)
                left -= entry.chunk.nbytes
        shelf.spiller.read_ahead(chunks, self._account)

    def _note_gaps(self, block: Block) -> None:
        """So that one row cannot keep a whole chunk."""
        if 8 * block.live <= 7 * block.count and block in self.blocks:
            self._sparse[block] = None
            self._account.root.relievers[self._relieve] = None
            if self._compaction is None:
                self._compaction = asyncio.get_running_loop().call_later(_COMPACTION_SECONDS, self._compact)

    def _compact(self) -> None:
        self._compaction, budget = None, _BYTES_PER_TURN
        for block in list(self._sparse):
            if 2 * block.live <= block.count:
                budget -= self._compact_some(block)
                if budget < 0:
                    self._compaction = asyncio.get_running_loop().call_later(0, self._compact)
                    return
        if not self._sparse:
            self._account.root.relievers.pop(self._relieve, None)

    def _relieve(self, short: Account) -> bool:
        """When memory is short, every gap counts."""
        if not (self._sparse and self._account.is_under(short)):
            return False
        block = next(iter(self._sparse))
        while block in self._sparse:
            self._compact_some(block)
        return True

    def _compact_some(self, block: Block) -> int:
        """Returns what that cost, as bytes."""
        rows = block.rows_in(READY)[: max(1, _BYTES_PER_TURN * block.count // (block.chunk.nbytes + block.overhead))]
        cost = block.chunk.size_of(rows, len(rows)) + _BYTES_PER_TURN // 64
        if len(rows) and block.chunk.arrays is not None and self.may_copy(cost):
            self._move(block, rows)
            if READY in block.states:
                return _BYTES_PER_TURN + 1
        self._sparse.pop(block, None)  # until its claimed rows come back
        return cost


def _column(items: Sequence[Item], name: str) -> Array:
    return np.fromiter(map(attrgetter(name), items), np.int64, len(items))


def any_among(keys: Array, table: Mapping[int, object]) -> int | None:
    """One of these sorted keys that the table has."""
    if len(keys) < len(table):
        return next(filter(table.__contains__, keys.tolist()), None)
    theirs = np.fromiter(table, np.int64, len(table))
    found = theirs[keys[keys.searchsorted(theirs).clip(max=len(keys) - 1)] == theirs]
    return int(found[0]) if len(found) else None


def count_of(parts: Sequence[Part]) -> int:
    return sum([part.count for part in parts])


def keys_of(parts: Sequence[Part | Block]) -> list[int]:
    """Those that they have so far."""
    keys: list[int] = []
    for part in parts:
        if isinstance(part, Item):
            keys += () if part.key is None else (part.key,)
        elif part.keys is not None:
            keys += part.keys.tolist()
    return keys


def key_array(parts: Sequence[Part | Block]) -> Array:
    """`keys_of`, with no Python object for each row of a block."""
    pieces = [np.empty(0, np.int64)]
    for single, run in groupby(parts, lambda part: type(part) is Item):
        if single:
            pieces.append(np.array(keys_of(list(run)), np.int64))
        else:
            pieces += [part.keys for part in run if part.keys is not None]  # type: ignore[union-attr]
    return np.concatenate(pieces)


def split(parts: Sequence[Part], count: int) -> tuple[list[Part], list[Part]]:
    """The first `count` items, and the rest."""
    for position, part in enumerate(parts):
        if count < part.count:
            if not count or isinstance(part, Item):
                return list(parts[:position]), list(parts[position:])
            first, rest = part.split(count)
            return [*parts[:position], first], [rest, *parts[position + 1 :]]
        count -= part.count
    return list(parts), []
