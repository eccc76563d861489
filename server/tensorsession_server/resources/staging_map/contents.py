"""What a staging map has: its settings, and its items, whole or in parts. It gives each its key, rank and version."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession_server.memory import tuning
from tensorsession_server.memory.chunks import Shelf
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources.staging_map.blocks import READY, Block, repeated
from tensorsession_server.resources.staging_map.items import ITEM_OVERHEAD, Item
from tensorsession_server.resources.staging_map.notes import DONE
from tensorsession_server.resources.staging_map.store import Part, Store

# Keys that the server chooses stay below this, whatever keys clients use.
CHOSEN_KEYS_END = 2**62


class Removed:
    """Items that have left their map, and are on the ledger until they are freed."""

    def __init__(self, store: Store) -> None:
        self.count = store.size + store.taken
        self.nbytes = store.nbytes
        self._store = store

    async def free(self) -> None:
        """Lets other calls run meanwhile, if there are many. It is too late to cancel: the items have gone."""
        while self._store.free_some():
            tuning.trim()
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0)


class MapContents:
    """A key is in `store` or in `incomplete`, unless a graph has put parts under one that is in the store."""

    def __init__(self, label: str, account: Account) -> None:
        self.label = label
        self.account = account
        self.created = time.time()
        self.capacity: int | None = None
        self.memory_limit: int | None = None
        self.ordered: bool | None = None
        self.durable: bool | None = None
        self.spill: bool | None = None
        self.consumer_groups: tuple[str, ...] = ()
        self.max_attempts: int | None = None
        self.dead_letter: str | None = None
        self.expire_after: float | None = None
        self.closed = False
        self.total_put = 0
        self.total_popped = 0
        self.total_expired = 0
        self.total_dropped = 0
        self.total_dead_lettered = 0
        self.next_key = 0
        self.last_version = 0
        self.store = Store(account)
        self.incomplete: dict[int, Item] = {}
        self.incomplete_bytes = 0

    @property
    def nbytes(self) -> int:
        return self.store.nbytes + self.incomplete_bytes

    def entries(self) -> list[Item | Block]:
        return [*self.store.blocks, *self.store.singles.values(), *self.incomplete.values()]

    def has(self, entry: Item | Block) -> bool:
        if isinstance(entry, Block):
            return entry in self.store.blocks
        return (self.store.singles if entry.complete else self.incomplete).get(entry.key) is entry

    def locate(self, keys: Array) -> Iterator[tuple[int, Part]]:
        """The items that these keys have, complete or not, each run of them after the place of its first key."""
        place = 0
        while place < len(keys):
            found = self.store.find_run(keys[place:]) or self.incomplete.get(int(keys[place]))
            if found is not None:
                yield place, found
            place += found.count if found else 1

    def has_place_for(self, entry: Item | Block) -> bool:
        if isinstance(entry, Item):
            taken = self.store.find(entry.key) or self.store.has_rank(entry.rank)
            return not taken if entry.complete else entry.key not in self.incomplete
        live = entry.rows_in(READY)
        return bool(len(live)) and not self.store.has_rank(int(entry.ranks[live[0]]))

    def discard(self, entry: Item | Block) -> bool:
        """If it is there. True if some of it was claimed."""
        if not self.has(entry):
            return False
        if isinstance(entry, Block) or entry.complete:
            return self.store.discard(entry)
        self._drop_parts(entry.key)
        return False

    def drop(self, part: Part) -> None:
        """Whether it is complete, taken or in parts."""
        if isinstance(part, Item) and not part.complete:
            self._drop_parts(part.key)
        else:
            self.store.drop(part)

    def apply_settings(self) -> None:
        """Once they have been stated or restored."""
        if self.spill and self.store.shelf is None and (spiller := self.account.root.spiller) is not None:
            shelf = Shelf(spiller)
            shelf.logged = bool(self.durable)
            self.store.start_spilling(shelf)
        elif self.store.shelf is not None:
            self.store.shelf.logged = bool(self.durable)

    def drop_key(self, key: int) -> Part | None:
        """Drops all that the key has, taken or not. Returns the complete item, if there was one."""
        if (found := self.store.find(key)) is not None:
            self.store.remove(found if found.claimed else self.store.claim(found))
        if key in self.incomplete:
            self._drop_parts(key)
        return found

    def _drop_parts(self, key: int) -> None:
        parts = self.incomplete.pop(key)
        self.incomplete_bytes -= parts.nbytes
        parts.release(self.account)
        if self.store.on_change is not None:
            self.store.on_change(parts)
        if self.store.on_rows is not None:
            self.store.on_rows(parts)

    def note_key(self, key: int) -> None:
        if self.next_key <= key < CHOSEN_KEYS_END:
            self.next_key = key + 1

    def note_keys(self, keys: Array | Sequence[int]) -> None:
        if type(keys) is np.ndarray:
            self.note_key(int(keys.max(initial=-1, where=keys < CHOSEN_KEYS_END)))
        elif len(keys):
            self.note_key(max(filter(CHOSEN_KEYS_END.__gt__, keys), default=-1))

    def _choose_key(self) -> int:
        while True:
            key = self._next_key()
            if key < CHOSEN_KEYS_END or not (self.store.find(key) or key in self.incomplete):
                return key

    def _next_key(self) -> int:
        self.next_key += 1
        return self.next_key - 1

    def _next_keys(self, count: int) -> Array:
        self.next_key += count
        return np.arange(self.next_key - count, self.next_key, dtype=np.int64)

    def _add_part(self, part: Item) -> None:
        item = self.incomplete.setdefault(part.key, part)
        if item is part:
            item.complete, item.rank = False, item.key if self.ordered else self.total_put
        else:
            item.layout, item.fields = item.joined(part)
            item.nbytes += part.nbytes
            item.overhead += part.overhead - ITEM_OVERHEAD
        self.note_growth(item, part.nbytes)

    def note_growth(self, item: Item, size: int) -> None:
        """An incomplete item has got that many bytes of fields, which may be its last."""
        self.incomplete_bytes += size
        item.version = self.last_version
        if self.store.on_change is not None:
            self.store.on_change(item)
        if item.whole:
            self.incomplete_bytes -= self.incomplete.pop(item.key).nbytes
        if self.store.on_rows is not None:
            self.store.on_rows(item)
        if item.whole:
            item.complete = True
            if item.notes and all(note & DONE for note in item.notes):  # each group has had what it wanted
                self.total_put, self.total_popped = self.total_put + 1, self.total_popped + 1
                item.release(self.account)
            else:
                self._add_unless_there(item)

    def _add_unless_there(self, item: Item) -> None:
        if self.store.find(item.key) is None:
            self._add(item)
        else:
            item.release(self.account)

    def _add(self, item: Item, in_place_of: Part | None = None) -> None:
        item.rank = in_place_of.rank if in_place_of else item.key if self.ordered else self.total_put
        item.version = self.last_version
        self.total_put += 1
        self.store.add(item)

    def _add_block(self, block: Block) -> None:
        count, chosen = block.count, block.keys is None
        if block.keys is None and self.next_key < CHOSEN_KEYS_END // 2:
            block.keys = self._next_keys(count)
        elif block.keys is None:
            block.keys = np.array([self._choose_key() for _ in range(count)], np.int64)
        in_step = self.ordered or (chosen and block.keys[0] == self.total_put == block.keys[-1] - count + 1)
        ranks = block.keys if in_step else np.arange(self.total_put, self.total_put + count, dtype=np.int64)
        block.label(ranks, repeated(self.last_version, count))
        self.total_put += count
        self.store.add_block(block)

    def _remove_all(self) -> Removed:
        removed = Removed(self.store)
        removed.count += len(self.incomplete)
        removed.nbytes += self.incomplete_bytes
        for key, parts in self.incomplete.items():  # under keys that no item has, as they are only to be freed
            self.store.singles[key + 2**64] = parts
        self.store, self.incomplete, self.incomplete_bytes = Store(self.account, self.store), {}, 0
        return removed
