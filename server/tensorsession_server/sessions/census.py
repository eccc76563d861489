"""Walks what a tenant holds, and what waits on it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorsession_server.resources.queue import Queue
from tensorsession_server.resources.staging_area import StagingArea
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.waiting import Waiter
from tensorsession_server.sessions.tenant import Tenant


class Place(NamedTuple):
    """Something that a call can block on. `owner` is the label of the session that alone can reach it, if one does."""

    buffer: StagingMap | Queue | StagingArea
    container: str
    name: str
    owner: str


class Wait(NamedTuple):
    place: Place
    waiter: Waiter[Any, Any]
    producing: bool
    key: int | None = None


def places(tenant: Tenant) -> Iterator[Place]:
    kinds = StagingMap, Queue, StagingArea
    for container, name, shared in tenant.containers:
        if isinstance(shared, kinds):
            yield Place(shared, container, name, "")
    for session in list(tenant.sessions.values()):
        own: list[tuple[str, str, object]] = [("", "", session.private_map)]
        own += [("", name, found) for name, found in session.state.private.items()]
        if session.state.containers is not tenant.containers:
            own += session.state.containers
        for container, name, found in own:
            if isinstance(found, kinds):
                yield Place(found, container, name, session.label)


def waits(place: Place) -> Iterator[Wait]:
    yield from (Wait(place, waiter, True) for waiter in place.buffer.waiting_producers())
    yield from (Wait(place, waiter, False, key) for key, waiter in place.buffer.waiting_consumers())
