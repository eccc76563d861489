"""Watches on the partitions of a map, which stand from one wait to the next.

To watch every shard for each wait would make each item cost every shard. So a consumer leaves its watches standing when
one fires, and its next wait renews only that one. They end a moment after the last wait.
"""

from __future__ import annotations

import asyncio
import functools
import os
from typing import TypeAlias

from msgspec.structs import replace

from tensorsession._protocol import messages as m
from tensorsession._protocol.placement import Placement
from tensorsession._routing.shards import Shards
from tensorsession._transport.call import Call
from tensorsession._transport.drivers import OnLoop, perform
from tensorsession.errors import Error
from tensorsession.v1.staging_map_pb2 import MAP_ROUTE_PARTITION

# The size at which a watch fires, and the phase in which it does not.
Want: TypeAlias = tuple[int, int]
Outcomes: TypeAlias = dict[int, m.PartitionState | Error]

_STANDING_SECONDS = 0.25


class Watches:
    """Those of one client on one map. Consumers that wait at the same time have a `_Watcher` each."""

    def __init__(self, shards: Shards, ref: m.MapRef, placement: Placement) -> None:
        self.shards = shards
        self.ref = replace(ref, route=MAP_ROUTE_PARTITION, resizes=placement.resizes)
        # The items that watches have told of, less those that this client has claimed since.
        self.sizes: dict[int, int] = {}
        self.idle: dict[_Watcher, None] = {}
        self._placement = placement
        self._process = os.getpid()

    def suits(self, placement: Placement) -> bool:
        return placement is self._placement and self._process == os.getpid()

    def shard_with(self, least: int) -> int | None:
        return next((shard for shard, size in self.sizes.copy().items() if size >= least), None)

    def note_claim(self, shard: int, count: int | None) -> None:
        """With no `count`, it had too few. One that has more goes last, so that the shards take turns."""
        if (size := self.sizes.pop(shard, 0)) and count is not None and size > count:
            self.sizes[shard] = size - count

    def wait(self, wants: list[Want], timeout: float | None) -> OnLoop:
        """For the `Outcomes` of the first watches to end. `wants` has each shard's."""
        return OnLoop(functools.partial(self._wait, wants, timeout))

    async def _wait(self, wants: list[Want], timeout: float | None) -> Outcomes:
        loop = asyncio.get_running_loop()
        watcher = next((each for each in self.idle.copy() if each.loop is loop), None) or _Watcher(self, loop)
        self.idle.pop(watcher, None)
        try:
            outcomes = await watcher.wait(wants, timeout)
        except BaseException:
            watcher.end()
            raise
        watcher.stand_by() if outcomes else watcher.end()
        return outcomes


class _Watcher:
    """At most one watch on each shard. It belongs to its loop."""

    def __init__(self, watches: Watches, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._watches = watches
        self._standing: dict[int, tuple[Want, asyncio.Task[None]]] = {}
        self._outcomes: Outcomes = {}
        self._woken: asyncio.Event | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self, wants: list[Want], timeout: float | None) -> Outcomes:
        if self._timer is not None:
            self._timer.cancel()
        woken = self._woken = asyncio.Event()
        self._timer = None if timeout is None else self.loop.call_later(timeout, woken.set)
        self._outcomes = {}
        for shard, want in enumerate(wants):
            if (standing := self._standing.get(shard)) is None or standing[0] != want:
                if standing is not None:
                    standing[1].cancel()
                self._standing[shard] = want, self.loop.create_task(self._watch(shard, want))
        await woken.wait()
        if self._timer is not None:
            self._timer.cancel()
        self._woken = None
        return self._outcomes

    def stand_by(self) -> None:
        self._watches.idle[self] = None
        self._timer = self.loop.call_later(_STANDING_SECONDS, self.end)

    def end(self) -> None:
        self._watches.idle.pop(self, None)
        if self._timer is not None:
            self._timer.cancel()
        while self._standing:
            self._standing.popitem()[1][1].cancel()

    async def _watch(self, shard: int, want: Want) -> None:
        watches = self._watches
        await perform(call := Call(watches.shards.endpoint(shard), m.MapWatch(watches.ref, *want)))
        del self._standing[shard]
        state = call.outcome
        if not isinstance(state, Error):
            watches.sizes[shard] = state.size
        if self._woken is not None:
            self._outcomes[shard] = state
            self._woken.set()
        elif not isinstance(state, Error) and state.size and state.watched:
            watches.shards.tell(shard, m.MapWatch(watches.ref, pass_turn=True))
