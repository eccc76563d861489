"""The items that a session has taken from maps, and not yet committed."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tensorsession.errors import Aborted, InvalidArgument
from tensorsession_server.resources.staging_map.images import MapJournal
from tensorsession_server.resources.staging_map.pipeline.loans import Loan, take_ended

_SILENT = "its consumer died, or lost its connection or its session"
_LATE = "its consumer took longer than give_back_after"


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
            self._lease_timer = asyncio.get_running_loop().call_later(
                self._lease, lambda: give_back(list(self.takes), _SILENT)
            )

    def give_back_all(self) -> None:
        self.ended = True
        self.renew()  # which only stops the timer
        give_back(list(self.takes), _SILENT)


@dataclass(eq=False, slots=True)
class Take:
    owner: dict[str, Take]
    name: str
    staging: Lender
    items: Sequence[Any]  # as the lender has them, unless there is a loan
    count: int
    peer: Peer | None
    loan: Loan | None
    hold: float | None = None
    timer: asyncio.TimerHandle | None = None
    committing: bool = False

    def renew(self, hold: float | None = None) -> None:
        if self.timer is not None:
            self.timer.cancel()
        self.hold = self.hold if hold is None else hold
        if self.hold is not None and not self.committing and self.owner.get(self.name) is self:
            self.timer = asyncio.get_running_loop().call_later(self.hold, give_back, [self], _LATE)

    @contextlib.contextmanager
    def commit_under_way(self) -> Iterator[None]:
        """It does not lapse meanwhile, and has all of its time again if the commit fails."""
        if self.committing:
            raise Aborted("another commit of this take is under way; wait for its outcome", "TAKE_ENDED")
        self.committing = True
        self.renew()
        try:
            yield
        finally:
            self.committing = False
            self.renew()

    def end(self) -> None:
        del self.owner[self.name]
        if self.peer is not None:
            del self.peer.takes[self]
        if self.timer is not None:
            self.timer.cancel()


def give_back(takes: list[Take], error: str | None) -> None:
    """Each map gets its items in one step, so that no waiter sees a later one before an earlier."""
    by_map: dict[Lender, list[Any]] = {}
    for take in takes:
        take.end()
        by_map.setdefault(take.staging, []).extend(take.items)
        if take.loan is not None:
            take.loan.give_back(error)
    for staging, items in by_map.items():
        staging.give_back(items)


class Takes:
    def __init__(self) -> None:
        self._takes: dict[str, Take] = {}

    def __iter__(self) -> Iterator[Take]:
        return iter(self._takes.values())

    def add(
        self,
        name: str,
        staging: Lender,
        items: Sequence[Any],
        count: int,
        peer: Peer | None,
        hold: float | None,
        loan: Loan | None = None,
    ) -> None:
        self.give_back(name)
        take = self._takes[name] = Take(self._takes, name, staging, items, count, peer, loan)
        if hold is not None:
            take.renew(hold)
        if peer is not None:
            peer.takes[take] = None
            if peer.ended:
                self.give_back(name)

    def find(self, name: str) -> Take:
        if name not in self._takes:
            raise take_ended()
        return self._takes[name]

    def map_of(self, name: str) -> Lender | None:
        return self._takes[name].staging if name in self._takes else None

    def maps_of(self, name: str) -> list[Any]:
        return [self._takes[name].staging] if name in self._takes else []

    def commit(self, name: str, count: int | None) -> None:
        """One with no loan."""
        take = self.find(name)
        if count is not None and count > take.count:
            raise InvalidArgument(f"count is {count}, but the take has {take.count} items")
        take.end()
        take.staging.commit(take.items, count)

    def give_back(self, name: str, error: str | None = None) -> None:
        """With no `error`, the items were not worked on."""
        if name in self._takes:
            give_back([self._takes[name]], error)

    def give_back_all(self) -> None:
        give_back(list(self._takes.values()), _SILENT)
