"""Says in words why a call is blocked."""

from __future__ import annotations

from collections import Counter

from tensorsession._protocol.text import format_bytes
from tensorsession_server.resources.staging_map.map import Batch, StagingMap
from tensorsession_server.sessions import census

_TAKERS_NAMED = 3


def cause_of(wait: census.Wait, takers: Counter[str]) -> str:
    """`takers` has how many of the map's items each session has taken, by its label."""
    buffer = wait.place.buffer
    if not isinstance(buffer, StagingMap):
        return f"it holds {_items(len(buffer.elements))}, " + ("and is full" if wait.producing else "which is too few")
    cause = _why_no_room(buffer) if wait.producing else _why_no_item(buffer, wait)
    if buffer.store.taken and takers:
        names = ", ".join(label for label, _ in takers.most_common(_TAKERS_NAMED))
        others = " and others" if len(takers) > _TAKERS_NAMED else ""
        cause += f"; session {names}{others} took {_items(buffer.store.taken)} and has not committed"
    return cause


def _why_no_room(staging: StagingMap) -> str:
    count = staging.store.size + staging.store.taken
    if staging.memory_limit and not (staging.capacity and count >= staging.capacity):
        cause = f"the map has no room, at {format_bytes(staging.nbytes)} of {format_bytes(staging.memory_limit)}"
    else:
        cause = f"the map has no room, at {count} of {_items(staging.capacity or 0)}"
    if staging.incomplete:
        cause += f"; fields are missing from {_items(len(staging.incomplete))}"
    return cause if staging.total_popped or staging.store.taken else f"{cause}; nothing has ever been popped from it"


def _why_no_item(staging: StagingMap, wait: census.Wait) -> str:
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
        jammed = next(staging.waiting_producers(), None) is not None
        return f"there is no item {wait.key}" + (", and it cannot come while other items fill the map" * jammed)
    if staging.store.size >= wait.waiter.want.least:
        if isinstance(wait.waiter.want, Batch) and wait.waiter.want.lingering:
            return f"it lingers for {wait.waiter.want.most} items, and the map has {staging.store.size}"
        return "an earlier consumer is waiting for a larger batch"
    if staging.store.size:
        return f"it wants {wait.waiter.want.least} items, and the map has {staging.store.size}"
    return f"fields are missing from {_items(len(staging.incomplete))}" if staging.incomplete else "the map is empty"


def _items(count: int) -> str:
    return "1 item" if count == 1 else f"{count} items"
