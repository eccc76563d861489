"""What a staging map has: its settings, and its items in their order. Nothing here waits, refuses or tells anyone."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import time

from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources.staging_map.items import Item, tensors_of

# Keys that the server chooses stay below this, whatever keys clients use.
_CHOSEN_KEYS_END = 2**62
_ITEMS_FREED_PER_TURN = 1000


class Removed:
    """Items that have left their map, and are on the ledger until they are freed."""

    def __init__(self, items: list[Item], nbytes: int, account: Account) -> None:
        self.count = len(items)
        self.nbytes = nbytes
        self._items = items
        self._account = account

    def free(self) -> None:
        self._account.release_all(tensors_of(self._items))
        self._items = []

    async def free_in_turns(self) -> None:
        """Lets other calls run meanwhile. It is too late to cancel: the items have gone."""
        while len(self._items) > _ITEMS_FREED_PER_TURN:
            self._account.release_all(tensors_of(self._items[-_ITEMS_FREED_PER_TURN:]))
            del self._items[-_ITEMS_FREED_PER_TURN:]
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0)
        self.free()


class MapContents:
    """A key is in one of `ready`, `claimed` and `incomplete`, unless a graph has put parts under one that is there."""

    def __init__(self, label: str, account: Account) -> None:
        self.label = label
        self.account = account
        self.created = time.time()
        self.capacity: int | None = None
        self.memory_limit: int | None = None
        self.ordered: bool | None = None
        self.durable: bool | None = None
        self.closed = False
        self.nbytes = 0
        self.total_put = 0
        self.total_popped = 0
        self.next_key = 0
        self.last_version = 0
        self.ready: dict[int, Item] = {}
        self.incomplete: dict[int, Item] = {}
        self.claimed: dict[int, Item] = {}
        self._by_rank: dict[int, Item] = {}
        self._ranks: list[int] = []  # a heap, in which the ranks of items popped by key linger

    def all_keys(self) -> list[int]:
        return list({**self.ready, **self.claimed, **self.incomplete})

    def complete_item(self, key: int) -> Item | None:
        return self.ready.get(key) or self.claimed.get(key)

    def offer(self, item: Item) -> None:
        """Makes an item ready, at its rank."""
        self.ready[item.key] = self._by_rank[item.rank] = item
        if len(self._ranks) > 2 * len(self.ready) + 64:
            self._ranks = sorted(self._by_rank)
        else:
            heapq.heappush(self._ranks, item.rank)

    def drop_key(self, key: int) -> Item | None:
        """Drops all that the key has, taken or not. Returns the complete item, if there was one."""
        if key in self.ready:
            self._claim(self.ready[key])
        item = self.claimed.pop(key, None)
        for each in filter(None, (item, self.incomplete.pop(key, None))):
            self._drop(each)
        return item

    def _order_by_key(self) -> None:
        for item in (*self.ready.values(), *self.claimed.values()):
            item.rank = item.key
        self._by_rank = dict(self.ready)
        self._ranks = sorted(self._by_rank)

    def _note_key(self, key: int) -> None:
        if self.next_key <= key < _CHOSEN_KEYS_END:
            self.next_key = key + 1

    def _choose_key(self) -> int:
        key = self.next_key
        while key in self.ready or key in self.claimed or key in self.incomplete:
            key += 1
        self.next_key = key + 1
        return key

    def _add_part(self, part: Item) -> None:
        item = self.incomplete.setdefault(part.key, part)
        if item is not part:
            item.fields = dict(sorted((item.fields | item.placed(part)).items()))
            item.nbytes += part.nbytes
            if item.whole:
                self._add_whole(self.incomplete.pop(item.key))

    def _add_whole(self, item: Item, in_place_of: Item | None = None) -> None:
        if item.key in self.ready or item.key in self.claimed:
            self._drop(item)
            return
        item.rank = in_place_of.rank if in_place_of else item.key if self.ordered else self.total_put
        item.version = self.last_version
        self.total_put += 1
        self.offer(item)

    def _claim(self, item: Item) -> Item:
        del self.ready[item.key], self._by_rank[item.rank]
        self.claimed[item.key] = item
        return item

    def _claim_first(self, most: int) -> list[Item]:
        items: list[Item] = []
        most = min(most, len(self.ready))
        while len(items) < most:
            item = self._by_rank.get(heapq.heappop(self._ranks))
            if item is not None:
                items.append(self._claim(item))
        return items

    def _drop(self, item: Item) -> None:
        self.nbytes -= item.nbytes
        self.account.release_all(item.fields.values())

    def _remove_all(self) -> Removed:
        items = [*self.ready.values(), *self.incomplete.values(), *self.claimed.values()]
        removed = Removed(items, self.nbytes, self.account)
        self.ready, self.incomplete, self.claimed, self._by_rank, self._ranks = {}, {}, {}, {}, []
        self.nbytes = 0
        return removed
