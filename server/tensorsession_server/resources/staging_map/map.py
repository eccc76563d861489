"""A staging map: items by key, with producers that wait for room and consumers that wait for items.

A consumer first claims items, which keep their keys and their room, and then commits them or gives them back. A pop
does both with no wait between, so a consumer that is cancelled at any moment loses nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from tensorsession._protocol.text import format_bytes, quote
from tensorsession.errors import (
    Aborted,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    OutOfRange,
    ResourceExhausted,
)
from tensorsession_server import jobs
from tensorsession_server.memory.chunks import Spiller
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import size_of
from tensorsession_server.resources import fields
from tensorsession_server.resources.containers import DEFAULT_CONTAINER, Containers
from tensorsession_server.resources.registry import Document, Resource, Source, Usage, Wait
from tensorsession_server.resources.staging_map.blocks import Block, Span
from tensorsession_server.resources.staging_map.contents import MapContents, Removed
from tensorsession_server.resources.staging_map.images import (
    BlockImage,
    ItemImage,
    MapImage,
    MapJournal,
    image_of,
    images_of,
    put_in,
)
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.pipeline.consumers import Pipeline, group_needed
from tensorsession_server.resources.staging_map.puts import (
    Put,
    check,
    check_count,
    check_keys,
    check_size,
    closed_to_puts,
    has_room,
)
from tensorsession_server.resources.staging_map.store import Part, keys_of, split
from tensorsession_server.resources.staging_map.versions import CLOCK
from tensorsession_server.resources.staging_map.wants import Batch, KeyWant, why_no_item, why_no_room
from tensorsession_server.resources.waiting import Waiter, WaitersByKey, WaitingRoom, WaitQueue

M = TypeVar("M", bound="StagingMap")

# Those that are looked up before other calls have a turn.
KEYS_PER_TURN = 2000


class Outputs(Protocol):
    def fits(self, staging: StagingMap) -> bool: ...


def label_of(container: str, name: str) -> str:
    return f"map {quote(name)}" + ("" if container in ("", DEFAULT_CONTAINER) else f" of container {quote(container)}")


class StagingMap(MapContents, Resource, kind="map"):
    def __init__(self, label: str, account: Account, room: WaitingRoom) -> None:
        super().__init__(label, account)
        self.journal: MapJournal | None = None
        self.deleted = False
        self.was_opened = False  # by a call, since the server started
        # Its containers and the name of its own, if it is shared.
        self.home: tuple[Containers, str] | None = None
        self.room = room
        # Commits that wait to put their outputs here. They go before producers, since they let a pipeline drain.
        self.commits: WaitQueue[Outputs, None] = WaitQueue(room, self._settle)
        self.reserved = 0  # by those commits, until they have run
        self.blocked_commits: dict[Any, None] = {}  # those that wait somewhere with items of this map
        self._pipeline: Pipeline | None = None
        self._producers: WaitQueue[Put, None] = WaitQueue(room, self._settle)
        # Parts have a queue of their own: a whole put may be waiting for the room that only the last part can free.
        self._part_producers: WaitQueue[Put, None] = WaitQueue(room, self._settle)
        self._replacers: WaitersByKey[Put, None] = WaitersByKey()  # those of the producers that replace
        self._consumers: WaitQueue[Batch, list[Part]] = WaitQueue(room, self._settle)
        self._key_consumers: dict[int, WaitQueue[KeyWant, list[Part]]] = {}
        self._keys_to_serve: deque[int] = deque()
        self._last_layout: object = None
        self._last_type: object = None

    @classmethod
    def named(cls: type[M], containers: Containers, container: str, name: str) -> M:
        staging = cls(label_of(container, name), containers.account, containers.waiting_room)
        staging.home = containers, container or DEFAULT_CONTAINER
        return staging

    @property
    def pipeline(self) -> Pipeline:
        if self._pipeline is None:
            self._pipeline = Pipeline(self)
        return self._pipeline

    @property
    def is_blocked(self) -> bool:
        """Whether something waits for room that it does not have."""
        return bool(self.commits or (self._producers and not self.reserved))

    @classmethod
    def restore(cls: type[M], document: Document, source: Source) -> M:
        staging = cls.named(source.containers, source.container, source.name)
        staging.fill(document, source)
        return staging

    def fill(self, document: Document, source: Source) -> None:
        image = MapImage.read(document["map"])
        fields.require(not image.durable, "a durable map outside the journal")
        image.apply(self)
        for entry in document["entries"]:
            if type(entry) is dict:
                chunk, notes = source.chunk(entry["chunk"]), entry.get("notes")
                put_in(self, BlockImage.read(chunk, entry["labels"], entry["gaps"], source.tensor, notes).entry())
            else:
                put_in(self, ItemImage.read(entry, source.tensor).entry())

    def capture(self) -> Document | None:
        return None if self.journal is not None else {"map": image_of(self), "entries": images_of(self)}

    def keep_in(self, journal: MapJournal, may_copy: Callable[[int], bool]) -> None:
        self.journal, self.store.on_change, self.store.may_copy = journal, journal.on_change, may_copy

    def usage(self) -> Usage:
        return Usage(self.store.size + self.store.taken, self.nbytes)

    def waits(self) -> Iterator[Wait]:
        yield from (Wait(waiter, True) for waiter in self._producers.waiters() + self._part_producers.waiters())
        yield from (Wait(waiter, True) for waiter in self.commits.waiters())
        yield from (Wait(waiter, False) for waiter in self._consumers.waiters())
        yield from (Wait(waiter, False) for waiter in (self._pipeline.waiters() if self._pipeline else ()))
        for key, queue in list(self._key_consumers.items()):
            yield from (Wait(waiter, False, key) for waiter in queue.waiters())

    def cause_of(self, wait: Wait) -> str:
        jammed = bool(self._producers or self._part_producers)
        return why_no_room(self) if wait.producing else why_no_item(self, wait, jammed=jammed)

    def count_waiters(self) -> tuple[int, int]:
        """Producers, then consumers."""
        consumers = len(self._consumers) + sum(map(len, self._key_consumers.values()))
        consumers += len(self._pipeline.waiters()) if self._pipeline else 0
        return len(self._producers) + len(self._part_producers) + len(self.commits), consumers

    def state_settings(
        self,
        capacity: int | None,
        memory_limit: int | None,
        ordered: bool | None,
        durable: bool | None = None,
        spill: bool | None = None,
        **others: Any,
    ) -> bool:
        """Fixes the settings that were unset, and returns whether there were any. None states nothing."""
        stated = {
            "capacity": capacity,
            "memory_limit": memory_limit,
            "ordered": ordered,
            "durable": durable,
            "spill": spill,
            **others,
        }
        new = {name: value for name, value in stated.items() if value is not None and value != getattr(self, name)}
        if not new:
            return False
        for name, value in new.items():
            if getattr(self, name) not in (None, ()):
                raise FailedPrecondition(
                    f"{self.label} has {name}={getattr(self, name)}, but this call states {name}={value}; state the "
                    "same or nothing, or delete the map first",
                    "MAP_SETTINGS_DIFFER",
                )
        if self.journal is not None:
            all_change = new.get("ordered") or "consumer_groups" in new
            (self.journal.before_all_change if all_change else self.journal.before_change)()
        for name, value in new.items():
            setattr(self, name, value)
        if new.get("ordered"):
            self.store.order_by_key()
        if "consumer_groups" in new:
            self._begin_groups()
        self.apply_settings()
        self._settle()
        return True

    def apply_settings(self) -> None:
        super().apply_settings()
        if self._pipeline or self.consumer_groups or self.max_attempts or self.expire_after:
            self.pipeline.configure()

    def _begin_groups(self) -> None:
        for entry in self.entries():
            if isinstance(entry, Block):
                entry.annotate(None)
            else:
                entry.notes = ()
        for waiter, producing, _ in list(self.waits()):
            if not producing and (isinstance(waiter.want, Batch) or waiter.want.claims):
                waiter.fail(group_needed(self))

    def put(self, put: Put, timeout: float | None) -> Coroutine[Any, Any, None] | None:
        """Admits all of the items or none, and gives a key to each that has none. What it returns is to be awaited."""
        queue = self._part_producers if put.in_parts else self._producers
        check(self, put)
        if self.journal is not None:
            self.journal.require_room(put.stored_bytes)
        self.hold(put.entries)
        is_first = not queue and (put.in_parts or not self.reserved)
        if (is_first or self._may_pass(put)) and has_room(self, put):
            self.admit(put)
            self._settle()
            shelf = self.store.shelf
            return (
                _catch_up(shelf.spiller)
                if shelf and not shelf.logged and shelf.spiller.is_behind(self.account)
                else None
            )
        return self._wait_for_room(queue, put, timeout)

    def put_back(self, items: Sequence[Item]) -> None:
        """Undoes a pop: whatever the map's limits, the items go ahead of all others."""
        keys = keys_of(items)
        check_keys(self, Put(items, len(items), 0, keys))
        self.hold(items)
        if self.journal is not None:
            self.journal.before_change()
        self.last_version = CLOCK.next()
        self.total_popped = max(0, self.total_popped - len(items))
        for rank, item in enumerate(items, self.store.first_rank() - len(items)):
            item.rank, item.version = item.key if self.ordered else rank, self.last_version
            self.note_key(item.key)
            self.store.add(item)
        self.announce(items)
        self._settle()

    async def peek(self, key: int, timeout: float | None, newer_than: int = 0) -> Item:
        if not CLOCK.has_reached(newer_than):  # it is of a clock that was ahead, so to wait could miss newer items
            newer_than = 0
        found = self.store.find_ready(key)
        if found is None or found.version <= newer_than:
            found = await self._wait_for_key(key, KeyWant(False, newer_than), timeout)
        return (found if self.store.shelf is None else (await self.loaded([found], claimed=False))[0]).item()

    async def peek_many(self, keys: Sequence[int], timeout: float | None) -> list[Part]:
        """Returns in a moment at which all of them are there."""
        started = time.monotonic()
        while True:
            waited, found, version = False, list[Part](), self.last_version
            for number, key in enumerate(keys, 1):
                if not number % KEYS_PER_TURN and self.store.shelf is None:
                    await asyncio.sleep(0)
                if (part := self.store.find_ready(key)) is not None:
                    if not (found and type(found[-1]) is Span and type(part) is Span and found[-1].extend(part)):
                        found.append(part)
                    waited |= version != self.last_version and part.version > version  # it came meanwhile
                else:
                    waited, left = True, timeout and max(0.0, started + timeout - time.monotonic())
                    await self._wait_for_key(key, KeyWant(False), left, timeout)
            if not waited:
                return await self.loaded(found, claimed=False)

    async def claim_key(self, key: int, timeout: float | None) -> Part:
        if self.consumer_groups:
            raise group_needed(self)
        found = self.store.find_ready(key)
        found = self.store.claim(found) if found else await self._wait_for_key(key, KeyWant(True), timeout)
        return found if self.store.shelf is None else (await self.loaded([found]))[0]

    async def claim(self, least: int, most: int, timeout: float | None, linger: float | None = None) -> list[Part]:
        """The first `most` items in the map's order, once there are `least`, and it has lingered for more."""
        if self.consumer_groups:
            raise group_needed(self)
        if not self._consumers and self.store.size >= (most if linger else least):
            return await self._claim_now(most)
        if least > 1:
            check_count(self, least)
        want = Batch(least, most, 0 if timeout == 0 else linger or 0)
        waiter = self._consumers.park(want)
        if self.store.size or self.closed or self._producers or self.commits:
            self._settle()
        parts = await want.outcome(
            waiter, timeout, lambda: self._timed_out(timeout, _lack(least)), self._settle, self.give_back
        )
        return parts if self.store.shelf is None else await self.loaded(parts)

    def commit(self, parts: Sequence[Part], count: int | None = None) -> None:
        """With a `count`, it gives back the items after the first so many."""
        if count is not None:
            parts, rest = split(parts, count)
            self.give_back(rest)
        if self.journal is not None:
            self.journal.before_commit(parts)
        self.remove(parts)
        if self.room.count:
            self._settle()

    def remove(self, parts: Sequence[Part]) -> None:
        """Claimed items, which count as popped. The caller settles the map."""
        store = self.store
        for part in parts:
            if (claimed := store.still_claimed(part)) is not None:
                self.total_popped += claimed.count
                if self.closed:
                    self._announce_keys([claimed])
                store.remove(claimed)

    def commit_fields(self, item: Item, positions: Sequence[int]) -> None:
        """Removes some fields of a claimed item that is not packed, and gives the rest back."""
        tensors = item.tensors()
        if len(positions) == len(tensors):
            self.commit([item])
        elif self.store.still_claimed(item):
            if self.journal is not None:
                self.journal.on_change(item)
            removed = [tensors[position] for position in positions]
            item.fields = {position: tensor for position, tensor in tensors.items() if position not in positions}
            size = sum(map(size_of, removed))
            item.nbytes -= size
            self.store.nbytes -= size
            self.account.release_all(removed)
            self.give_back([item])

    def give_back(self, parts: Iterable[Part]) -> None:
        self.unclaim(parts)
        self._settle()

    def unclaim(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if (claimed := self.store.still_claimed(part)) is not None:
                self.announce([claimed])
                self.store.give_back(claimed)

    def close(self) -> None:
        if self.journal is not None:
            self.journal.before_change()
        self.closed = True
        for waiter in [wait.waiter for wait in self.waits() if wait.producing]:
            waiter.fail(closed_to_puts(self))
        self.settle()

    def clear(self) -> Removed:
        """Removes every item and reopens the map. The caller frees them."""
        if self.journal is not None:
            self.journal.before_all_change()
        removed = self._remove_all()
        self.closed = False
        self._settle()
        return removed

    def destroy(self) -> None:
        if self.journal is not None:
            self.journal.before_destroy()
        self.deleted = True
        jobs.start(self._remove_all().free())
        for waiter, _, _ in list(self.waits()):
            waiter.fail(Aborted(f"{self.label} was deleted while this call waited", "MAP_DELETED"))
        self._key_consumers.clear()

    def _remove_all(self) -> Removed:
        removed = super()._remove_all()
        if self._pipeline is not None:
            self._pipeline.clear()
        return removed

    def settle(self) -> None:
        self._keys_to_serve.extend(self._key_consumers)
        self._settle()

    def _settle(self) -> None:
        """Serves every waiter that can be served. Each one served may make way for another."""
        if self.journal is not None and self.room.count:
            self.journal.before_serving()
        pipeline = self._pipeline
        while True:
            if self._keys_to_serve:
                self._serve_key(self._keys_to_serve.popleft())
            elif not (
                (self._consumers and self._serve_consumer())
                or (pipeline and pipeline.serve())
                or (self.commits and self._serve_commit())
                or (self._part_producers and self._serve_producer(self._part_producers.first))
                or (self._producers and not self.reserved and self._serve_producer(self._producers.first))
                or (self._producers and self._serve_replacer())
                or (self._consumers and self._fail_starved_consumer())
                or (pipeline and pipeline.fail_starved())
            ):
                return

    def _serve_key(self, key: int) -> None:
        """One that waits for a newer version holds up nobody behind it."""
        for waiter in list(self._key_consumers.get(key, ())):
            found = self.store.find(key)
            if found is not None and found.version > waiter.want.newer_than:
                if not found.claimed:
                    waiter.serve([self.store.claim(found) if waiter.want.claims else found])
            elif self.closed:
                waiter.fail(OutOfRange(f"{self.label} is closed, and has no {_wanted(key, waiter.want)}", "MAP_CLOSED"))
        self._forget_if_unwanted(key)

    def _forget_if_unwanted(self, key: int) -> None:
        if not self._key_consumers.get(key):
            self._key_consumers.pop(key, None)

    def _serve_consumer(self) -> bool:
        waiter = self._consumers.first
        want, size = waiter.want, self.store.size
        if size >= (1 if self.closed else want.least):
            if want.linger and size < want.most and self.may_grow():
                want.start_lingering(self._settle)
                return False
            waiter.serve(self.store.claim_first(want.most))
        elif self.closed and not self.store.taken:  # a claimed item may yet come back
            waiter.fail(OutOfRange(f"{self.label} is closed and empty", "MAP_CLOSED"))
        else:
            return False
        return True

    def may_grow(self) -> bool:
        full = self.commits or (self.capacity and self.store.size + self.store.taken >= self.capacity)
        return not (self.closed or full or (self._producers and not has_room(self, self._producers.first.want)))

    def _serve_commit(self) -> bool:
        """Any that fits: an earlier one may be waiting for what a later one will free."""
        for waiter in self.commits:
            if waiter.want.fits(self):
                waiter.serve(None)
                return True
        return False

    def _serve_producer(self, waiter: Waiter[Put, None]) -> bool:
        try:
            check_size(self, waiter.want)  # the limits may have been stated since it came
            if not has_room(self, waiter.want):
                return False
            check(self, waiter.want)
            if self.journal is not None:
                self.journal.require_room(waiter.want.stored_bytes)
        except Error as error:
            waiter.fail(error)
        else:
            self.admit(waiter.want)
            waiter.serve(None)
        return True

    def _serve_replacer(self) -> bool:
        store = self.store
        few = store.all_keys() if store.size + store.taken < len(self._replacers) else None
        passing = (waiter for waiter in self._replacers.firsts(store.find, few) if self._may_pass(waiter.want, waiter))
        return any(map(self._serve_producer, passing))

    def _may_pass(self, put: Put, waiter: Waiter[Put, None] | None = None) -> bool:
        """A replace that adds no item passes blocked producers, but no earlier replace, which would then undo it."""
        return put.replace and all(self.store.find(key) and self._replacers.first(key) is waiter for key in put.keys)

    def _fail_starved_consumer(self) -> bool:
        """Fails a consumer that wants more items than will ever be in the map together."""
        waiter = self._consumers.first
        try:
            check_count(self, waiter.want.least)
        except InvalidArgument as error:
            waiter.fail(error)
            return True
        if not self.is_blocked or self.store.taken or self.incomplete:
            return False
        waiter.fail(
            ResourceExhausted(
                f"{self.label} cannot gather {waiter.want.least} items: it holds {self.store.size} "
                f"({format_bytes(self.nbytes)}), and the next put does not fit its capacity={self.capacity or 0} and "
                f"memory_limit={self.memory_limit or 0}; ask for fewer, or use a map with higher limits",
                "MAP_LIMIT",
            )
        )
        return True

    async def _wait_for_key(self, key: int, want: KeyWant, timeout: float | None, stated: float | None = None) -> Part:
        queue = self._key_consumers.get(key) or WaitQueue(self.room, lambda: self._forget_if_unwanted(key))
        waiter = queue.park(want)
        self._key_consumers[key] = queue
        if self.closed:
            self._serve_key(key)
        expired = functools.partial(self._timed_out, stated or timeout, f"had no complete {_wanted(key, want)}")
        return (await waiter.outcome(timeout, expired, self.give_back if want.claims else None))[0]

    def _timed_out(self, timeout: float | None, what: str) -> Error:
        return DeadlineExceeded(f"{self.label} {what} within the timeout of {timeout:.3g} s")

    async def _claim_now(self, most: int) -> list[Part]:
        parts = self.store.claim_first(most)
        return parts if self.store.shelf is None else await self.loaded(parts)

    async def loaded(self, parts: list[Part], *, claimed: bool = True) -> list[Part]:
        """Brings back those that have spilled."""
        chunks = list(dict.fromkeys(part.block.chunk for part in parts if isinstance(part, Span)))
        if self.store.shelf is not None and any(chunk.arrays is None for chunk in chunks):
            try:
                await self.store.shelf.spiller.load(chunks, self.account)
            except BaseException:
                self.give_back(parts if claimed else ())
                raise
        return parts

    def hold(self, entries: Sequence[Item | Block]) -> None:
        for position, entry in enumerate(entries):
            if type(entry) is Item and (entry.layout is not self._last_layout or entry.row_type is not self._last_type):
                # It may be the only item that has them.
                self._last_layout, self._last_type = entry.layout, entry.row_type
                entry.overhead += 8 * len(entry.layout.encoded) + 200 * len(entry.layout.names)
            try:
                entry.hold(self.account)
            except ResourceExhausted:
                self.release(entries[:position])
                raise

    def release(self, entries: Sequence[Item | Block]) -> None:
        for entry in entries:
            entry.release(self.account)

    async def _wait_for_room(self, queue: WaitQueue[Put, None], put: Put, timeout: float | None) -> None:
        try:
            waiter = queue.park(put)
            with self._replacers.noting(waiter, put.keys if put.replace else ()):
                self._settle()
                await waiter.outcome(timeout, lambda: self._timed_out(timeout, "had no room"))
        except BaseException:
            self.release(put.entries)
            raise

    def admit(self, put: Put) -> None:
        """Whatever its limits. The items are held already, and the caller settles the map."""
        if self.journal is not None:
            self.journal.before_change()
        self.last_version = CLOCK.next()
        self.note_keys(put.keys)
        for entry in put.entries:
            if type(entry) is Block:
                self._add_block(entry)
            elif put.in_parts:
                self._add_part(entry)
            elif put.keep_first:
                self._add_unless_there(entry)
            else:
                if entry.key is None:
                    entry.key = self._choose_key()
                self._add(entry, self.drop_key(entry.key) if put.replace else None)
        self.announce(put.entries)

    def announce(self, entries: Sequence[Part | Block]) -> None:
        """These items may have become ready."""
        if self._key_consumers:
            self._announce_keys(entries)

    def _announce_keys(self, entries: Sequence[Part | Block]) -> None:
        self._keys_to_serve.extend(filter(self._key_consumers.__contains__, keys_of(entries)))


async def _catch_up(spiller: Spiller) -> None:
    """Slows a producer to the disk's speed. Its items are in, so it is too late to cancel."""
    with contextlib.suppress(asyncio.CancelledError):
        await spiller.catch_up()


def _lack(least: int) -> str:
    return "had no item to give" if least == 1 else f"had fewer than {least} items to give"


def _wanted(key: int, want: KeyWant) -> str:
    return f"item {key}" + (f" newer than version {want.newer_than}" if want.newer_than else "")
