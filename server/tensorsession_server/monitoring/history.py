"""The last few minutes of every resource and session, for the status page's rates and charts."""

from __future__ import annotations

import asyncio
import time
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from tensorsession_server.monitoring.readings import HISTORY_SECONDS
from tensorsession_server.monitoring.users import Users
from tensorsession_server.resources.registry import Resource
from tensorsession_server.resources.replay_buffer.buffer import ReplayBuffer
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.sessions import census
from tensorsession_server.sessions.host import Host
from tensorsession_server.sessions.session import Session
from tensorsession_server.sessions.tenant import Tenant

_INTERVAL_SECONDS = 2
# With very many sessions or maps, samples come less often. That bounds their share of the loop, and their memory.
_SHARE_OF_TIME = 0.005
_READINGS_PER_TURN = 500


class Reading(NamedTuple):
    size: int = 0
    held_bytes: int = 0
    added: int = 0
    removed: int = 0  # or for a replay buffer, drawn


_NOTHING = Reading()


class Totals(NamedTuple):
    time: float
    shared_bytes: int
    session_bytes: int


def reading_of(holder: Resource | Session) -> Reading:
    if isinstance(holder, Session):
        return Reading(held_bytes=holder.account.held)
    if isinstance(holder, StagingMap):
        return Reading(*holder.usage(), holder.total_put, holder.total_popped)
    if isinstance(holder, ReplayBuffer):
        return Reading(*holder.usage(), holder.contents.counts.added, holder.contents.counts.sampled)
    return Reading(*holder.usage())


class Track:
    """Only changes are kept, so something idle costs one reading."""

    __slots__ = ("readings", "times")

    def __init__(self) -> None:
        self.times: list[float] = []
        self.readings: list[Reading] = []

    def add(self, now: float, reading: Reading) -> None:
        if not self.readings or reading != self.readings[-1]:
            self.times.append(now)
            self.readings.append(reading)
        if outdated := max(0, bisect_right(self.times, now - HISTORY_SECONDS) - 1):
            del self.times[:outdated], self.readings[:outdated]

    @property
    def peak_bytes(self) -> int:
        return max([reading.held_bytes for reading in self.readings], default=0)

    def at(self, when: float) -> Reading:
        """Before its first reading, it did not exist."""
        index = bisect_right(self.times, when)
        return self.readings[index - 1] if index else _NOTHING


class History:
    def __init__(self, host: Host, users: Users) -> None:
        self._host = host
        self._users = users
        self._tracks: dict[object, Track] = {}
        self._totals: defaultdict[Tenant, deque[Totals]] = defaultdict(deque)

    def totals(self, tenant: Tenant) -> Sequence[Totals]:
        """One for each sample."""
        return list(self._totals[tenant])

    def track(self, holder: Resource | Session) -> Track:
        return self._tracks.get(holder) or Track()

    async def record(self) -> None:
        while True:
            spent, tracks = 0.0, dict[object, Track]()
            for tenant in list(self._host.tenants.values()):
                spent += await self._sample(tenant, tracks)
            self._tracks = tracks
            self._users.forget_all_but(tracks)
            await asyncio.sleep(max(_INTERVAL_SECONDS, spent / _SHARE_OF_TIME))

    async def _sample(self, tenant: Tenant, tracks: dict[object, Track]) -> float:
        """Returns the processor time that it took."""
        now, started, spent, shared_bytes, session_bytes = time.monotonic(), time.thread_time(), 0.0, 0, 0
        resources = ((place.resource, not place.owner) for place in census.places(tenant))
        sessions: list[tuple[Resource | Session, bool]] = [(session, False) for session in tenant.sessions.values()]
        for number, (holder, is_shared) in enumerate(chain(sessions, resources), 1):
            track, reading = tracks.setdefault(holder, self.track(holder)), reading_of(holder)
            track.add(now, reading)
            shared_bytes += reading.held_bytes * is_shared
            session_bytes += reading.held_bytes * isinstance(holder, Session)
            if not number % _READINGS_PER_TURN:
                spent += time.thread_time() - started
                await asyncio.sleep(0)
                started = time.thread_time()
        totals = self._totals[tenant]
        totals.append(Totals(now, shared_bytes, session_bytes))
        while now - totals[0].time > HISTORY_SECONDS:
            totals.popleft()
        return spent + time.thread_time() - started
