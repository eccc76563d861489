"""What a map's consumers wait for, and in words why a call is blocked."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from tensorsession._protocol.text import format_bytes, format_count, quote
from tensorsession.errors import Error
from tensorsession_server.resources.registry import Wait
from tensorsession_server.resources.staging_map.contents import MapContents
from tensorsession_server.resources.staging_map.store import Part
from tensorsession_server.resources.waiting import Waiter


class Batch(Struct):
    least: int
    most: int
    # How long it waits for `most`, once there are `least` and it is the first in line.
    linger: float = 0
    lingering: bool = False
    timers: list[asyncio.TimerHandle] = []
    # Why it is blocked, if the map's size does not say.
    cause: Callable[[], str] | None = None

    def start_lingering(self, settle: Callable[[], None]) -> None:
        if not self.lingering:
            self.lingering = True
            self.linger_at_most(self.linger, settle)

    def linger_at_most(self, seconds: float, settle: Callable[[], None]) -> None:
        def stop() -> None:
            self.linger = 0
            settle()

        self.timers.append(asyncio.get_running_loop().call_later(seconds, stop))

    async def outcome(
        self,
        waiter: Waiter[Batch, list[Part]],
        timeout: float | None,
        expired: Callable[[], Error],
        settle: Callable[[], None],
        give_back: Callable[[list[Part]], None],
    ) -> list[Part]:
        if self.linger and timeout:  # set before the timeout's own timer, and so due before it
            self.linger_at_most(timeout, settle)
        try:
            return await waiter.outcome(timeout, expired, give_back)
        finally:
            for timer in self.timers:
                timer.cancel()


class KeyWant(NamedTuple):
    claims: bool  # or else it peeks
    newer_than: int = 0


def why_no_room(staging: MapContents) -> str:
    count = staging.store.size + staging.store.taken
    if staging.memory_limit and not (staging.capacity and count >= staging.capacity):
        cause = f"the map has no room, at {format_bytes(staging.nbytes)} of {format_bytes(staging.memory_limit)}"
    else:
        cause = f"the map has no room, at {count} of {_items(staging.capacity or 0)}"
    if staging.consumer_groups:
        return f"{cause}; an item stays until each of {', '.join(map(quote, staging.consumer_groups))} has committed it"
    if staging.incomplete:
        cause += f"; fields are missing from {_items(len(staging.incomplete))}"
    return cause if staging.total_popped or staging.store.taken else f"{cause}; nothing has ever been popped from it"


def why_no_item(staging: MapContents, wait: Wait, *, jammed: bool) -> str:
    if isinstance(wait.waiter.want, Batch) and wait.waiter.want.cause is not None:
        return wait.waiter.want.cause()
    found = None if wait.key is None else staging.store.find(wait.key)
    if found and not found.claimed:
        return f"it waits for a newer version of item {wait.key}"
    if wait.key in staging.incomplete:
        return f"item {wait.key} lacks some of its fields"
    if found:
        return f"item {wait.key} is taken"
    if not (staging.total_put or staging.incomplete):
        return "nothing has ever been put in this map; check its name, and that a producer is running"
    if wait.key is not None:
        return f"there is no item {wait.key}" + (", and it cannot come while other items fill the map" * jammed)
    if staging.store.size >= wait.waiter.want.least:
        if isinstance(wait.waiter.want, Batch) and wait.waiter.want.lingering:
            return f"it lingers for {wait.waiter.want.most} items, and the map has {staging.store.size}"
        return "an earlier consumer is waiting for a larger batch"
    if staging.store.size:
        return f"it wants {wait.waiter.want.least} items, and the map has {staging.store.size}"
    return f"fields are missing from {_items(len(staging.incomplete))}" if staging.incomplete else "the map is empty"


def _items(count: int) -> str:
    return format_count(count, "item")
