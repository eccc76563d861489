"""A staging map: items by key, with producers that wait for room and consumers that wait for items.

A consumer first claims items, which keep their keys and their room, and then commits them or gives them back. A pop
does both with no wait between, so a consumer that is cancelled at any moment loses nothing.
"""

from __future__ import annotations

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tensorsession._text import format_bytes
from tensorsession.errors import (
    Aborted,
    AlreadyExists,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    OutOfRange,
    ResourceExhausted,
)
from tensorsession_server.state.ledger import Account
from tensorsession_server.state.map_images import ItemImage, MapImage, MapJournal
from tensorsession_server.state.map_items import Item, tensors_of
from tensorsession_server.state.values import size_of
from tensorsession_server.state.waiting import Line, Waiter, WaitingRoom

# Keys that the server chooses stay below this, whatever keys clients use.
_CHOSEN_KEYS_END = 2**62


class Put(NamedTuple):
    """Whole items, or one part of one."""

    items: Sequence[Item]
    nbytes: int
    in_parts: bool
    # A graph op's put of a key that is there succeeds and is dropped. Any other is refused.
    keep_first: bool


class Batch(NamedTuple):
    least: int
    most: int


class StagingMap:
    def __init__(self, label: str, account: Account, room: WaitingRoom) -> None:
        self.label = label
        self.created = time.time()
        self.capacity: int | None = None
        self.memory_limit: int | None = None
        self.ordered: bool | None = None
        self.durable: bool | None = None
        self.journal: MapJournal | None = None
        self.closed = False
        self.deleted = False
        self.nbytes = 0
        self.total_put = 0
        self.total_popped = 0
        self.ready: dict[int, Item] = {}
        self.incomplete: dict[int, Item] = {}
        self.claimed: dict[int, Item] = {}
        self._account = account
        self._room = room
        self._by_rank: dict[int, Item] = {}
        self._ranks: list[int] = []  # a heap, in which the ranks of items popped by key linger
        self._next_key = 0
        self._producers: Line[Put, None] = Line(room, self._settle)
        # Parts have a line of their own: a whole put may be waiting for the room that only the last part can free.
        self._part_producers: Line[Put, None] = Line(room, self._settle)
        self._consumers: Line[Batch, list[Item]] = Line(room, self._settle)
        self._key_consumers: dict[int, Line[bool, list[Item]]] = {}  # True claims the item, False peeks
        self._keys_to_serve: deque[int] = deque()

    def waiting_producers(self) -> Iterator[Waiter[Put, None]]:
        yield from self._producers
        yield from self._part_producers

    def waiting_consumers(self) -> Iterator[tuple[int | None, Waiter[Any, list[Item]]]]:
        """Each, after the key that it waits for."""
        yield from ((None, waiter) for waiter in self._consumers)
        for key, line in list(self._key_consumers.items()):
            yield from ((key, waiter) for waiter in line)

    def count_waiters(self) -> tuple[int, int]:
        """Producers, then consumers."""
        consumers = len(self._consumers) + sum(map(len, self._key_consumers.values()))
        return len(self._producers) + len(self._part_producers), consumers

    def state_settings(
        self, capacity: int | None, memory_limit: int | None, ordered: bool | None, durable: bool | None = None
    ) -> None:
        """Fixes the settings that were unset. None states nothing."""
        stated = {"capacity": capacity, "memory_limit": memory_limit, "ordered": ordered, "durable": durable}
        new = {name: value for name, value in stated.items() if value is not None and value != getattr(self, name)}
        if not new:
            return
        for name, value in new.items():
            if getattr(self, name) is not None:
                raise FailedPrecondition(
                    f"{self.label} has {name}={getattr(self, name)}, but this call states {name}={value}; state the "
                    "same or nothing, or delete the map first",
                    "MAP_SETTINGS_DIFFER",
                )
        if self.journal is not None:
            self.journal.before_change(self.all_keys() if new.get("ordered") else ())
        for name, value in new.items():
            setattr(self, name, value)
        if new.get("ordered"):
            for item in (*self.ready.values(), *self.claimed.values()):
                item.rank = item.key
            self._by_rank = dict(self.ready)
            self._ranks = sorted(self._by_rank)
        self._settle()

    async def put(self, items: Sequence[Item], timeout: float | None, *, keep_first: bool = False) -> None:
        """Admits all of the items or none, and gives a key to each that has none."""
        put = Put(items, sum([item.nbytes for item in items]), not items[0].whole, keep_first)
        line = self._part_producers if put.in_parts else self._producers
        self._check(put)
        tensors = tensors_of(items)
        self._account.hold_all(tensors)
        if not line and self._has_room(put):
            self._admit(put)
            self._settle()
            return
        try:
            waiter = line.park(put)
            self._settle()
            await waiter.outcome(timeout, self._timed_out(timeout, "had no room"))
        except BaseException:
            self._account.release_all(tensors)
            raise

    def put_now(self, item: Item) -> bool:
        """Admits a whole item, unless it would have to wait."""
        put = Put((item,), item.nbytes, False, False)
        self._check(put)
        if self._producers or not self._has_room(put):
            return False
        self._account.hold_all(item.fields.values())
        self._admit(put)
        self._settle()
        return True

    def claim_now(self, key: int | None) -> Item | None:
        """The item with this key, or with None the first, unless it would have to wait."""
        if key is None:
            return self._claim_first(1)[0] if self.ready and not self._consumers else None
        return self._claim(self.ready[key]) if key in self.ready else None

    async def peek(self, key: int, timeout: float | None) -> Item:
        return self.ready.get(key) or (await self._wait_for_key(key, False, timeout))[0]

    async def claim_key(self, key: int, timeout: float | None) -> Item:
        item = self.ready.get(key)
        return self._claim(item) if item else (await self._wait_for_key(key, True, timeout))[0]

    async def claim(self, least: int, most: int, timeout: float | None) -> list[Item]:
        """The first `most` items in the map's order, once there are `least`."""
        if not self._consumers and len(self.ready) >= least:
            return self._claim_first(most)
        self._check_count(least)
        waiter = self._consumers.park(Batch(least, most))
        self._settle()
        wanted = "no item" if least == 1 else f"fewer than {least} items"
        return await waiter.outcome(timeout, self._timed_out(timeout, f"had {wanted} to give"), self.give_back)

    def commit(self, items: Sequence[Item]) -> None:
        if self.journal is not None:
            self.journal.before_commit(items)
        for item in items:
            if self._unclaim(item):
                self._drop(item)
                self.total_popped += 1
        self._settle()

    def commit_fields(self, item: Item, positions: Sequence[int]) -> None:
        """Removes some fields of a claimed item, and gives the rest back."""
        if len(positions) == len(item.fields):
            self.commit([item])
        elif self.claimed.get(item.key) is item:
            if self.journal is not None:
                self.journal.before_change([item.key])
            removed = [item.fields[position] for position in positions]
            item.fields = {position: tensor for position, tensor in item.fields.items() if position not in positions}
            size = sum(map(size_of, removed))
            item.nbytes -= size
            self.nbytes -= size
            self._account.release_all(removed)
            self.give_back([item])

    def give_back(self, items: Iterable[Item]) -> None:
        for item in items:
            if self._unclaim(item):
                self._offer(item)
        self._settle()

    def close(self) -> None:
        if self.journal is not None:
            self.journal.before_change(())
        self.closed = True
        for waiter in self.waiting_producers():
            waiter.fail(self._closed_to_puts())
        self.settle()

    def clear(self) -> tuple[int, int]:
        """Drops every item and reopens the map. Returns the items and bytes dropped."""
        if self.journal is not None:
            self.journal.before_change(self.all_keys())
        dropped = self._drop_all()
        self.closed = False
        self._settle()
        return dropped

    def destroy(self) -> None:
        if self.journal is not None:
            self.journal.before_destroy()
        self.deleted = True
        self._drop_all()
        waiters: list[Waiter[Any, Any]] = [waiter for _, waiter in self.waiting_consumers()]
        waiters += self.waiting_producers()
        for waiter in waiters:
            waiter.fail(Aborted(f"{self.label} was deleted while this call waited", "MAP_DELETED"))
        self._key_consumers.clear()

    def all_keys(self) -> list[int]:
        return list({**self.ready, **self.claimed, **self.incomplete})

    def image(self) -> MapImage:
        settings = self.capacity, self.memory_limit, self.ordered, self.durable
        return MapImage(self.created, *settings, self.closed, self.total_put, self.total_popped, self._next_key)

    def images_at(self, key: int) -> list[ItemImage]:
        """Of the item with this key, and of the parts that a graph has put under it since."""
        item, part = self.ready.get(key) or self.claimed.get(key), self.incomplete.get(key)
        return [ItemImage(key, each.rank, each is item, each.layout, each.fields) for each in (item, part) if each]

    def restore(self, image: MapImage, stale_keys: Iterable[int], images: Iterable[ItemImage]) -> None:
        """Goes back to an earlier state, without telling the journal. Waiters stay as they are until `settle`."""
        self.created, self.capacity, self.memory_limit, self.ordered, self.durable = image[:5]
        self.closed, self.total_put, self.total_popped, self._next_key = image[5:]
        for key in stale_keys:
            if key in self.ready:
                self._claim(self.ready[key])
            for stale in filter(None, (self.claimed.pop(key, None), self.incomplete.pop(key, None))):
                self._drop(stale)
        for key, rank, complete, layout, fields in images:
            item = Item(key, layout, fields)
            self._account.hold_all(fields.values())
            self.nbytes += item.nbytes
            item.rank = rank
            if complete:
                self._offer(item)
            else:
                self.incomplete[key] = item

    def settle(self) -> None:
        self._keys_to_serve.extend(self._key_consumers)
        self._settle()

    def _settle(self) -> None:
        """Serves every waiter that can be served. Each one served may make way for another."""
        if not self._room.count and not self._keys_to_serve:
            return
        if self.journal is not None and self._room.count:
            self.journal.before_serving()
        while True:
            if self._keys_to_serve:
                self._serve_key(self._keys_to_serve.popleft())
            elif not (
                (self._consumers and self._serve_consumer())
                or (self._part_producers and self._serve_producer(self._part_producers.first))
                or (self._producers and self._serve_producer(self._producers.first))
                or (self._consumers and self._fail_starved_consumer())
            ):
                return

    def _serve_key(self, key: int) -> None:
        line = self._key_consumers.get(key)
        while line:
            waiter, item = line.first, self.ready.get(key)
            if item is not None:
                waiter.serve([self._claim(item) if waiter.want else item])
            elif self.closed and key not in self.claimed:
                waiter.fail(OutOfRange(f"{self.label} is closed, and has no item {key}", "MAP_CLOSED"))
            else:
                return
        self._key_consumers.pop(key, None)

    def _serve_consumer(self) -> bool:
        waiter = self._consumers.first
        if len(self.ready) >= (1 if self.closed else waiter.want.least):
            waiter.serve(self._claim_first(waiter.want.most))
        elif self.closed and not self.claimed:  # a claimed item may yet come back
            waiter.fail(OutOfRange(f"{self.label} is closed and empty", "MAP_CLOSED"))
        else:
            return False
        return True

    def _serve_producer(self, waiter: Waiter[Put, None]) -> bool:
        try:
            self._check_size(waiter.want)  # the limits may have been stated since it came
            if not self._has_room(waiter.want):
                return False
            self._check(waiter.want)
        except Error as error:
            waiter.fail(error)
        else:
            self._admit(waiter.want)
            waiter.serve(None)
        return True

    def _fail_starved_consumer(self) -> bool:
        """Fails a consumer that wants more items than will ever be in the map together."""
        waiter = self._consumers.first
        try:
            self._check_count(waiter.want.least)
        except InvalidArgument as error:
            waiter.fail(error)
            return True
        if not self._producers or self.claimed or self.incomplete:
            return False
        waiter.fail(
            ResourceExhausted(
                f"{self.label} cannot gather {waiter.want.least} items: it holds {len(self.ready)} "
                f"({format_bytes(self.nbytes)}), and the next put does not fit its capacity={self.capacity or 0} and "
                f"memory_limit={self.memory_limit or 0}; ask for fewer, or use a map with higher limits",
                "MAP_LIMIT",
            )
        )
        return True

    async def _wait_for_key(self, key: int, claims: bool, timeout: float | None) -> list[Item]:
        def settle_key() -> None:
            self._keys_to_serve.append(key)
            self._settle()

        line = self._key_consumers.get(key) or Line(self._room, settle_key)
        waiter = line.park(claims)
        self._key_consumers[key] = line
        settle_key()
        undo = self.give_back if claims else None
        return await waiter.outcome(timeout, self._timed_out(timeout, f"had no complete item {key}"), undo)

    def _timed_out(self, timeout: float | None, what: str) -> Callable[[], Error]:
        return lambda: DeadlineExceeded(f"{self.label} {what} within the timeout of {timeout:.3g} s")

    def _closed_to_puts(self) -> Error:
        return FailedPrecondition(f"{self.label} is closed, and takes no puts until it is cleared", "MAP_CLOSED")

    def _check_count(self, count: int) -> None:
        if self.capacity and count > self.capacity:
            raise InvalidArgument(
                f"{count} items can never be in {self.label} at once, as its capacity is {self.capacity}; use smaller "
                "batches, or a map with a higher capacity",
                "MAP_LIMIT",
            )

    def _check_size(self, put: Put) -> None:
        self._check_count(len(put.items))
        if not self.memory_limit:
            return
        key = put.items[0].key
        size = put.nbytes + (self.incomplete[key].nbytes if put.in_parts and key in self.incomplete else 0)
        if size > self.memory_limit:
            what = "the batch" if len(put.items) > 1 else "the item" if key is None else f"item {key}"
            raise ResourceExhausted(
                f"{what} ({format_bytes(size)}) can never fit in {self.label}, whose memory_limit is "
                f"{format_bytes(self.memory_limit)}; stage less at a time, or use a map with a higher limit",
                "MAP_LIMIT",
            )

    def _check(self, put: Put) -> None:
        if self.closed:
            raise self._closed_to_puts()
        if put.in_parts and put.items[0].key in self.incomplete:
            self.incomplete[put.items[0].key].placed(put.items[0])
        self._check_size(put)
        if put.keep_first:
            return
        seen = set()
        for item in put.items:
            key = item.key
            if key is None:
                continue
            if key in self.ready or key in self.claimed or key in seen or (key in self.incomplete and not put.in_parts):
                where = "twice in the batch" if key in seen else f"in {self.label} already"
                raise AlreadyExists(f"key {key} is {where}; pop it first, or use another key", "KEY_EXISTS")
            seen.add(key)

    def _has_room(self, put: Put) -> bool:
        if self.memory_limit and self.nbytes + put.nbytes > self.memory_limit:
            return False
        return (
            not self.capacity or put.in_parts or len(self.ready) + len(self.claimed) + len(put.items) <= self.capacity
        )

    def _admit(self, put: Put) -> None:
        if self.journal is not None:
            self.journal.before_change([item.key for item in put.items])
        self.nbytes += put.nbytes
        for item in put.items:
            if item.key is not None and self._next_key <= item.key < _CHOSEN_KEYS_END:
                self._next_key = item.key + 1
        if put.in_parts:
            self._add_part(put.items[0])
            return
        for item in put.items:
            if item.key is None:
                item.key = self._choose_key()
            self._add_whole(item)
        if self.journal is not None:
            self.journal.after_put(put.items)

    def _choose_key(self) -> int:
        key = self._next_key
        while key in self.ready or key in self.claimed or key in self.incomplete:
            key += 1
        self._next_key = key + 1
        return key

    def _add_part(self, part: Item) -> None:
        item = self.incomplete.setdefault(part.key, part)
        if item is not part:
            item.fields = dict(sorted((item.fields | item.placed(part)).items()))
            item.nbytes += part.nbytes
            if item.whole:
                self._add_whole(self.incomplete.pop(item.key))

    def _add_whole(self, item: Item) -> None:
        if item.key in self.ready or item.key in self.claimed:
            self._drop(item)
            return
        item.rank = item.key if self.ordered else self.total_put
        self.total_put += 1
        self._offer(item)

    def _offer(self, item: Item) -> None:
        self.ready[item.key] = self._by_rank[item.rank] = item
        if len(self._ranks) > 2 * len(self.ready) + 64:
            self._ranks = sorted(self._by_rank)
        else:
            heapq.heappush(self._ranks, item.rank)
        if item.key in self._key_consumers:
            self._keys_to_serve.append(item.key)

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

    def _unclaim(self, item: Item) -> bool:
        """False if a clear has dropped it meanwhile."""
        if self.claimed.get(item.key) is not item:
            return False
        del self.claimed[item.key]
        if self.closed:
            self._keys_to_serve.append(item.key)
        return True

    def _drop(self, item: Item) -> None:
        self.nbytes -= item.nbytes
        self._account.release_all(item.fields.values())

    def _drop_all(self) -> tuple[int, int]:
        items = [*self.ready.values(), *self.incomplete.values(), *self.claimed.values()]
        dropped = len(items), self.nbytes
        self._account.release_all(tensors_of(items))
        self.ready, self.incomplete, self.claimed, self._by_rank, self._ranks = {}, {}, {}, {}, []
        self.nbytes = 0
        return dropped
