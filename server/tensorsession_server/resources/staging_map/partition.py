"""One shard's part of a partitioned map."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.placement import Placement
from tensorsession.errors import DeadlineExceeded
from tensorsession.v1 import cluster_pb2 as pb
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources.containers import Containers
from tensorsession_server.resources.registry import Wait
from tensorsession_server.resources.staging_map.blocks import Block
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.puts import Put, check_count
from tensorsession_server.resources.staging_map.store import Part
from tensorsession_server.resources.waiting import WaitingRoom, WaitQueue

if TYPE_CHECKING:
    from tensorsession_server.resources.shard import Shard

_KEYS_AHEAD = 256
_AMPLE = 8  # times the size of a put
# A watcher that was woken for an item has this long to claim it, before the next is woken.
_TURN_SECONDS = 0.02


class Watch(NamedTuple):
    least: int
    phase: int


class Partition(StagingMap, kind="partition", noun="map"):
    """A consumer of any key does not wait here, where it would miss the other shards' items. It watches them all."""

    def __init__(self, label: str, account: Account, room: WaitingRoom) -> None:
        super().__init__(label, account, room)
        self._shard: Shard | None = None
        self._keys_ahead: list[int] = []  # its next keys by `_keys_placed_by`, the least last
        self._keys_placed_by: Placement | None = None
        self._watchers: WaitQueue[Watch, Any] = WaitQueue(room, lambda: None)
        self._wakes_due = 0
        self._next_turn: asyncio.TimerHandle | None = None

    @classmethod
    def named(cls, containers: Containers, container: str, name: str) -> Partition:
        partition = super().named(containers, container, name)
        partition._shard = containers.shard
        return partition

    @property
    def phase(self) -> pb.PartitionPhase:
        if self.closed:
            return pb.PARTITION_PHASE_CLOSED if self.store.size or self.store.taken else pb.PARTITION_PHASE_DRAINED
        jammed = self._producers and not (self.store.taken or self.incomplete)
        return pb.PARTITION_PHASE_JAMMED if jammed else pb.PARTITION_PHASE_UNSPECIFIED

    @property
    def watched(self) -> bool:
        return bool(self._watchers)

    def awaits(self, put: Put) -> bool:
        """Whether a watcher will come for it at once, and there is ample room for the next put if none does."""
        if not self._watchers or self.store.size or self._watchers.first.want.least > put.count:
            return False
        roomy = not self.capacity or self.store.taken + _AMPLE * put.count <= self.capacity
        return roomy and (not self.memory_limit or self.nbytes + _AMPLE * put.nbytes <= self.memory_limit)

    def pass_turn(self) -> None:
        """Wakes a watcher in place of one that did not come."""
        self._wakes_due += 1
        self._settle()

    async def watch(self, least: int, phase: int, timeout: float | None) -> None:
        """Returns when there are `least` items, in another phase, or after the timeout."""
        if self.store.size < least and self.phase == phase:
            with contextlib.suppress(DeadlineExceeded):
                await self._watchers.park(Watch(least, phase)).outcome(timeout, DeadlineExceeded)

    async def claim(self, least: int, most: int, timeout: float | None, linger: float | None = None) -> list[Part]:
        check_count(self, least)
        if self.store.size < least:
            raise DeadlineExceeded(f"this partition of {self.label} has fewer than {least} items")
        return await self._claim_now(most)

    def announce(self, entries: Sequence[Part | Block]) -> None:
        super().announce(entries)
        if self._watchers:
            self._wakes_due += sum([entry.count for entry in entries])

    def waits(self) -> Iterator[Wait]:
        yield from super().waits()
        yield from (Wait(waiter, False) for waiter in self._watchers.waiters())

    def count_waiters(self) -> tuple[int, int]:
        """A watcher waits on every shard, and is counted on one."""
        producers, consumers = super().count_waiters()
        return producers, consumers + (0 if self._shard and self._shard.index else len(self._watchers))

    def _next_key(self) -> int:
        assert self._shard is not None
        ahead, placement = self._keys_ahead, self._shard.placement
        if not ahead or ahead[-1] < self.next_key or placement is not self._keys_placed_by:
            ahead[:] = placement.first_keys(self.next_key, self._shard.index, _KEYS_AHEAD)[::-1].tolist()
            self._keys_placed_by = placement
        self.next_key = ahead[-1] + 1
        return ahead.pop()

    def _next_keys(self, count: int) -> Array:
        assert self._shard is not None
        keys = self._shard.placement.first_keys(self.next_key, self._shard.index, count)
        self.next_key = int(keys[-1]) + 1
        return keys

    def _settle(self) -> None:
        """Wakes one watcher for each new item, and not all, of which all but one would come in vain."""
        super()._settle()
        if not self._watchers:
            self._wakes_due = 0
            return
        due, self._wakes_due, phase = self._wakes_due, 0, self.phase
        for waiter in self._watchers.waiters():
            if waiter.want.phase != phase:
                waiter.serve(None)
            elif self.store.size >= waiter.want.least:
                if due:
                    due -= 1
                    waiter.serve(None)
                elif self._next_turn is None:
                    self._next_turn = asyncio.get_running_loop().call_later(_TURN_SECONDS, self._take_turn)

    def _take_turn(self) -> None:
        self._next_turn = None
        self.pass_turn()
