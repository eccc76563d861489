"""A staging map: items by key, with producers that wait for room and consumers that wait for items.

A consumer first claims items, which keep their keys and their room, and then commits them or gives them back. A pop
does both with no wait between, so a consumer that is cancelled at any moment loses nothing.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tensorsession._protocol.text import format_bytes
from tensorsession.errors import (
    Aborted,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    OutOfRange,
    ResourceExhausted,
)
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import size_of
from tensorsession_server.resources.staging_map.contents import MapContents, Removed
from tensorsession_server.resources.staging_map.images import MapJournal
from tensorsession_server.resources.staging_map.items import Item, tensors_of
from tensorsession_server.resources.staging_map.puts import (
    Put,
    check,
    check_count,
    check_keys,
    check_size,
    closed_to_puts,
    has_room,
)
from tensorsession_server.resources.staging_map.versions import CLOCK
from tensorsession_server.resources.waiting import Waiter, WaitersByKey, WaitingRoom, WaitQueue


class Batch(NamedTuple):
    least: int
    most: int


class KeyWant(NamedTuple):
    claims: bool  # or else it peeks
    newer_than: int = 0


class StagingMap(MapContents):
    def __init__(self, label: str, account: Account, room: WaitingRoom) -> None:
        super().__init__(label, account)
        self.journal: MapJournal | None = None
        self.deleted = False
        self.was_opened = False  # by a call, since the server started
        self._room = room
        self._producers: WaitQueue[Put, None] = WaitQueue(room, self._settle)
        # Parts have a queue of their own: a whole put may be waiting for the room that only the last part can free.
        self._part_producers: WaitQueue[Put, None] = WaitQueue(room, self._settle)
        self._replacers: WaitersByKey[Put, None] = WaitersByKey()  # those of the producers that replace
        self._consumers: WaitQueue[Batch, list[Item]] = WaitQueue(room, self._settle)
        self._key_consumers: dict[int, WaitQueue[KeyWant, list[Item]]] = {}
        self._keys_to_serve: deque[int] = deque()

    def waiting_producers(self) -> Iterator[Waiter[Put, None]]:
        yield from self._producers
        yield from self._part_producers

    def waiting_consumers(self) -> Iterator[tuple[int | None, Waiter[Any, list[Item]]]]:
        """Each, after the key that it waits for."""
        yield from ((None, waiter) for waiter in self._consumers)
        for key, queue in list(self._key_consumers.items()):
            yield from ((key, waiter) for waiter in queue)

    def count_waiters(self) -> tuple[int, int]:
        """Producers, then consumers."""
        consumers = len(self._consumers) + sum(map(len, self._key_consumers.values()))
        return len(self._producers) + len(self._part_producers), consumers

    def state_settings(
        self, capacity: int | None, memory_limit: int | None, ordered: bool | None, durable: bool | None = None
    ) -> bool:
        """Fixes the settings that were unset, and returns whether there were any. None states nothing."""
        stated = {"capacity": capacity, "memory_limit": memory_limit, "ordered": ordered, "durable": durable}
        new = {name: value for name, value in stated.items() if value is not None and value != getattr(self, name)}
        if not new:
            return False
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
            self._order_by_key()
        self._settle()
        return True

    async def put(
        self, items: Sequence[Item], timeout: float | None, *, keep_first: bool = False, replace: bool = False
    ) -> None:
        """Admits all of the items or none, and gives a key to each that has none. Only whole items can replace."""
        put = Put(items, sum([item.nbytes for item in items]), not items[0].whole, keep_first, replace)
        queue = self._part_producers if put.in_parts else self._producers
        check(self, put)
        tensors = tensors_of(items)
        self.account.hold_all(tensors)
        if (not queue or self._may_pass(put)) and has_room(self, put):
            self._admit(put)
            self._settle()
            return
        try:
            waiter = queue.park(put)
            with self._replacers.noting(waiter, [item.key for item in items] if replace else ()):
                self._settle()
                await waiter.outcome(timeout, self._timed_out(timeout, "had no room"))
        except BaseException:
            self.account.release_all(tensors)
            raise

    def put_back(self, items: Sequence[Item]) -> None:
        """Undoes a pop: whatever the map's limits, the items go ahead of all others."""
        check_keys(self, Put(items, 0, False, False, False))
        self.account.hold_all(tensors_of(items))
        if self.journal is not None:
            self.journal.before_change([item.key for item in items])
        self.last_version = CLOCK.next()
        self.total_popped = max(0, self.total_popped - len(items))
        first = min([0, *self._ranks[:1], *[item.rank for item in self.claimed.values()]]) - len(items)
        for rank, item in enumerate(items, first):
            item.rank, item.version = item.key if self.ordered else rank, self.last_version
            self.nbytes += item.nbytes
            self._note_key(item.key)
            self.offer(item)
        self._settle()

    async def peek(self, key: int, timeout: float | None, newer_than: int = 0) -> Item:
        if not CLOCK.has_reached(newer_than):  # it is of a clock that was ahead, so to wait could miss newer items
            newer_than = 0
        item = self.ready.get(key)
        if item is not None and item.version > newer_than:
            return item
        return await self._wait_for_key(key, KeyWant(False, newer_than), timeout)

    async def claim_key(self, key: int, timeout: float | None) -> Item:
        item = self.ready.get(key)
        return self._claim(item) if item else await self._wait_for_key(key, KeyWant(True), timeout)

    async def claim(self, least: int, most: int, timeout: float | None) -> list[Item]:
        """The first `most` items in the map's order, once there are `least`."""
        if not self._consumers and len(self.ready) >= least:
            return self._claim_first(most)
        check_count(self, least)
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
            self.account.release_all(removed)
            self.give_back([item])

    def give_back(self, items: Iterable[Item]) -> None:
        for item in items:
            if self._unclaim(item):
                self.offer(item)
        self._settle()

    def close(self) -> None:
        if self.journal is not None:
            self.journal.before_change(())
        self.closed = True
        for waiter in self.waiting_producers():
            waiter.fail(closed_to_puts(self))
        self.settle()

    def clear(self) -> Removed:
        """Removes every item and reopens the map. The caller frees them."""
        if self.journal is not None:
            self.journal.before_change(self.all_keys())
        removed = self._remove_all()
        self.closed = False
        self._settle()
        return removed

    def destroy(self) -> None:
        if self.journal is not None:
            self.journal.before_destroy()
        self.deleted = True
        self._remove_all().free()
        waiters: list[Waiter[Any, Any]] = [waiter for _, waiter in self.waiting_consumers()]
        waiters += self.waiting_producers()
        for waiter in waiters:
            waiter.fail(Aborted(f"{self.label} was deleted while this call waited", "MAP_DELETED"))
        self._key_consumers.clear()

    def offer(self, item: Item) -> None:
        super().offer(item)
        if item.key in self._key_consumers:
            self._keys_to_serve.append(item.key)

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
                or (self._producers and self._serve_replacer())
                or (self._consumers and self._fail_starved_consumer())
            ):
                return

    def _serve_key(self, key: int) -> None:
        """One that waits for a newer version holds up nobody behind it."""
        for waiter in self._key_consumers.get(key, ()):
            item = self.complete_item(key)
            if item is not None and item.version > waiter.want.newer_than:
                if key in self.ready:
                    waiter.serve([self._claim(item) if waiter.want.claims else item])
            elif self.closed:
                waiter.fail(OutOfRange(f"{self.label} is closed, and has no {_wanted(key, waiter.want)}", "MAP_CLOSED"))
        self._forget_if_unwanted(key)

    def _forget_if_unwanted(self, key: int) -> None:
        if not self._key_consumers.get(key):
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
            check_size(self, waiter.want)  # the limits may have been stated since it came
            if not has_room(self, waiter.want):
                return False
            check(self, waiter.want)
        except Error as error:
            waiter.fail(error)
        else:
            self._admit(waiter.want)
            waiter.serve(None)
        return True

    def _serve_replacer(self) -> bool:
        for present in (self.ready, self.claimed):
            for waiter in self._replacers.firsts(present):
                if self._may_pass(waiter.want, waiter) and self._serve_producer(waiter):
                    return True
        return False

    def _may_pass(self, put: Put, waiter: Waiter[Put, None] | None = None) -> bool:
        """A replace that adds no item passes blocked producers, but no earlier replace, which would then undo it."""
        return put.replace and all(
            self.complete_item(item.key) and self._replacers.first(item.key) is waiter for item in put.items
        )

    def _fail_starved_consumer(self) -> bool:
        """Fails a consumer that wants more items than will ever be in the map together."""
        waiter = self._consumers.first
        try:
            check_count(self, waiter.want.least)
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

    async def _wait_for_key(self, key: int, want: KeyWant, timeout: float | None) -> Item:
        queue = self._key_consumers.get(key) or WaitQueue(self._room, lambda: self._forget_if_unwanted(key))
        waiter = queue.park(want)
        self._key_consumers[key] = queue
        if self.closed:
            self._serve_key(key)
        expired = self._timed_out(timeout, f"had no complete {_wanted(key, want)}")
        return (await waiter.outcome(timeout, expired, self.give_back if want.claims else None))[0]

    def _timed_out(self, timeout: float | None, what: str) -> Callable[[], Error]:
        return lambda: DeadlineExceeded(f"{self.label} {what} within the timeout of {timeout:.3g} s")

    def _admit(self, put: Put) -> None:
        if self.journal is not None:
            self.journal.before_change([item.key for item in put.items])
        self.nbytes += put.nbytes
        self.last_version = CLOCK.next()
        for item in put.items:
            if item.key is not None:
                self._note_key(item.key)
        if put.in_parts:
            self._add_part(put.items[0])
            return
        for item in put.items:
            if item.key is None:
                item.key = self._choose_key()
            self._add_whole(item, self.drop_key(item.key) if put.replace else None)
        if self.journal is not None:
            self.journal.after_put(put.items)

    def _unclaim(self, item: Item) -> bool:
        """False if a clear or a replace has dropped it meanwhile."""
        if self.claimed.get(item.key) is not item:
            return False
        del self.claimed[item.key]
        if self.closed:
            self._keys_to_serve.append(item.key)
        return True


def _wanted(key: int, want: KeyWant) -> str:
    return f"item {key}" + (f" newer than version {want.newer_than}" if want.newer_than else "")
