"""The items that a session has taken from maps, and not yet committed."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tensorsession.errors import Aborted, InvalidArgument
from tensorsession_server.resources.staging_map.images import MapJournal


class Lender(Protocol):
    """A staging map, or what stands in for one on another shard."""

    journal: MapJournal | None

    def commit(self, items: Sequence[Any], count: int | None = None, /) -> None:
        """With a `count`, it gives back the items after the first so many."""

    def give_back(self, items: Sequence[Any], /) -> None: ...


class Peer:
    """A client's group of connections, for what must go when the last of them does."""

    def __init__(self) -> None:
        self.name = ""
        self.connections = 1
        self.ended = False
        self.takes: dict[Take, None] = {}
        self._lease: float | None = None
        self._lease_timer: asyncio.TimerHandle | None = None

    def renew(self, lease: float | None = None) -> None:
        """A client whose session is on another shard keeps its takes by a lease on its connection."""
        if self._lease_timer is not None:
            self._lease_timer.cancel()
        self._lease = lease or self._lease
        if self._lease and not self.ended:
            self._lease_timer = asyncio.get_running_loop().call_later(self._lease, lambda: give_back(list(self.takes)))

    def give_back_all(self) -> None:
        self.ended = True
        self.renew()  # which only stops the timer
        give_back(list(self.takes))


@dataclass(eq=False, slots=True)
class Take:
    owner: dict[str, Take]
    name: str
    staging: Lender
    items: Sequence[Any]  # as the lender has them
    count: int
    peer: Peer | None
    timer: asyncio.TimerHandle | None = None

    def end(self) -> None:
        del self.owner[self.name]
        if self.peer is not None:
            del self.peer.takes[self]
        if self.timer is not None:
            self.timer.cancel()


def give_back(takes: list[Take]) -> None:
    """Each map gets its items in one step, so that no waiter sees a later one before an earlier."""
    by_map: dict[Lender, list[Any]] = {}
    for take in takes:
        take.end()
        by_map.setdefault(take.staging, []).extend(take.items)
    for staging, items in by_map.items():
        staging.give_back(items)


class Takes:
    def __init__(self) -> None:
        self._takes: dict[str, Take] = {}

    def __iter__(self) -> Iterator[Take]:
        return iter(self._takes.values())

    def add(
        self, name: str, staging: Lender, items: Sequence[Any], count: int, peer: Peer | None, hold: float | None
    ) -> None:
        self.give_back(name)
        take = self._takes[name] = Take(self._takes, name, staging, items, count, peer)
        if hold is not None:
            take.timer = asyncio.get_running_loop().call_later(hold, self.give_back, name)
        if peer is not None:
            peer.takes[take] = None
            if peer.ended:
                peer.give_back_all()

    def map_of(self, name: str) -> Lender | None:
        return self._takes[name].staging if name in self._takes else None

    def maps_of(self, name: str) -> list[Any]:
        return [self._takes[name].staging] if name in self._takes else []

    def commit(self, name: str, count: int | None) -> None:
        take = self._takes.get(name)
        if take is None:
            raise Aborted(
                "the taken items went back to the map before this commit, because give_back_after passed or the "
                "connection broke; another consumer may have them now",
                "TAKE_ENDED",
            )
        if count is not None and count > take.count:
            raise InvalidArgument(f"count is {count}, but the take has {take.count} items")
        take.end()
        take.staging.commit(take.items, count)

    def give_back(self, name: str) -> None:
        if name in self._takes:
            give_back([self._takes[name]])

    def give_back_all(self) -> None:
        give_back(list(self._takes.values()))
