"""What the page shows, read on the event loop into values that another thread can draw."""

from __future__ import annotations

import heapq
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorsession._protocol import messages as m
from tensorsession._protocol.placement import DEFAULT_CONTAINER
from tensorsession_server.monitoring import listing, names, readings
from tensorsession_server.monitoring.history import History, Reading, reading_of
from tensorsession_server.monitoring.users import Blocked, Users
from tensorsession_server.resources.registry import Resource
from tensorsession_server.resources.replay_buffer.buffer import ReplayBuffer
from tensorsession_server.resources.replay_buffer.names import describe_buffer
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.wants import why_no_room
from tensorsession_server.sessions import census
from tensorsession_server.sessions.census import Place
from tensorsession_server.sessions.session import Session
from tensorsession_server.sessions.tenant import Tenant

ROWS = 50
# The parts of a query that say which map or replay buffer is meant.
ADDRESS_KEYS = "name", "container", "session", "kind"
STALLED_SECONDS = 10
# Where items flow, some call is nearly always waiting. A shorter wait than this does not move a row up.
_BLOCKED_SECONDS = 1
_BUSY_SECONDS = 30
_COLOURS = 6
_MOST_FIELDS = 200


@dataclass(frozen=True)
class Flow:
    """A map or a replay buffer, with its history."""

    name: str
    address: dict[str, str]  # the query of its own page
    stats: m.MapStats | m.ReplayStats
    capacity: int | None
    states: list[str]
    blocked_seconds: float
    times: list[float]
    readings: list[Reading]

    def series(self, field: str) -> list[int]:
        return [getattr(reading, field) for reading in self.readings]

    def rate(self, field: str) -> float:
        return readings.rate(self.times, self.series(field))


class User(NamedTuple):
    session: str
    client: m.ClientInfo | None
    calls: int
    idle_seconds: float | None  # since its last call that succeeded
    taken: int
    blocked_seconds: float | None


class Layer(NamedTuple):
    name: str
    sizes: list[int]


class Rows(NamedTuple):
    shown: Sequence[Any]
    total: int


class View:
    """A tenant at one moment."""

    def __init__(self, tenant: Tenant, history: History, users: Users, most_rows: int = ROWS) -> None:
        self._tenant, self._history, self._users, self._most = tenant, history, users, most_rows
        self._totals = history.totals(tenant)
        self._times = [*(each.time for each in self._totals), time.monotonic()]
        self._places = list(census.places(tenant))
        self._now = {place.resource: reading_of(place.resource) for place in self._places}
        self._takers = listing.takers_of(tenant)
        self._blocked = {each.resource: found for each in self._places if (found := users.blocked_on(each.resource))}

    def overview(self, text: str) -> dict[str, Any]:
        """The totals and the charts are of everything, and the tables of what matches `text`."""
        tenant, now = self._tenant, time.time()
        places = [place for place in self._places if listing.place_matches(text, place)] if text else self._places
        others = [place for place in places if place.resource.noun not in (StagingMap.noun, ReplayBuffer.noun)]
        sessions = [session for session in tenant.sessions.values() if listing.session_matches(text, session)]
        models = [model for model in tenant.models if text.casefold() in model.label.casefold()]
        maps = [place.resource for place in self._places if place.resource.noun == StagingMap.noun]
        blocked = [each for found in self._blocked.values() for each in found]
        waiting = {each.session_id for each in blocked}
        first = heapq.nlargest(self._most, sessions, key=lambda each: (each.id in waiting, each.account.held))
        shared = {place.resource: place for place in self._places if not place.owner}
        return {
            "used_bytes": tenant.account.used,
            "memory_limit": tenant.account.tightest_limit,
            "session_count": len(tenant.sessions),
            "handle_count": sum(len(session.handles) for session in tenant.sessions.values()),
            "map_count": len(maps),
            "item_count": sum(self._now[staging].size for staging in maps),
            "blocked_count": len(blocked),
            "longest_wait": max((each.seconds for each in blocked), default=0),
            "waits": self._waits(places, {session.id for session in sessions} if text else set()),
            "maps": self._flows([place for place in places if place.resource.noun == StagingMap.noun]),
            "buffers": self._flows([place for place in places if place.resource.noun == ReplayBuffer.noun]),
            "resources": Rows(listing.listed_resources(others, self._most), len(others)),
            "sessions": Rows([listing.listed_session(session, now) for session in first], len(sessions)),
            "models": Rows(list(listing.listed_models(tenant, models, self._most, now)), len(models)),
            "memory": self._memory_by_kind(),
            "times": self._times,
            "shared_layers": self._layers(
                {each: self._now[each].held_bytes for each in shared},
                lambda each: _title(shared[each]),
                [each.shared_bytes for each in self._totals],
            ),
            "session_layers": self._layers(
                {each: each.account.held for each in tenant.sessions.values()},
                _session_title,
                [each.session_bytes for each in self._totals],
            ),
        }

    def detail(self, address: dict[str, str]) -> dict[str, Any]:
        """Of one map or replay buffer. `flow` is None if there is none at that address."""
        for place in self._places:
            if place.name == address.get("name", "") and _link(place) == address:
                return {
                    "flow": self._flow(place, _MOST_FIELDS),
                    "noun": place.resource.noun,
                    "waits": self._waits([place], set()),
                    "producers": self._users_of(place.resource, producing=True),
                    "consumers": self._users_of(place.resource, producing=False),
                }
        return {"flow": None}

    def _waits(self, places: list[Place], session_ids: set[str]) -> Rows:
        """Each resource's longest wait is chosen before any one's second, so that a crowd on one hides no other."""
        wanted, found = {place.resource for place in places}, []
        for place in (place for place in self._places if place.resource in self._blocked):
            matching = [
                each
                for each in self._blocked.get(place.resource, ())
                if place.resource in wanted or each.session_id in session_ids
            ]
            found += [(turn, each, place) for turn, each in enumerate(sorted(matching, key=_urgency))]
        chosen = heapq.nsmallest(self._most, found, key=lambda entry: (entry[0], _urgency(entry[1])))
        chosen.sort(key=lambda entry: _urgency(entry[1]))
        return Rows([(self._wait(place, each), _link(place)) for _, each, place in chosen], len(found))

    def _wait(self, place: Place, blocked: Blocked) -> m.ListedWait:
        resource, causes = place.resource, []
        if blocked.timeouts:
            causes.append(f"it keeps trying, and has timed out {blocked.timeouts:,} time{'s' * (blocked.timeouts > 1)}")
        if blocked.wait is not None:
            causes.append(resource.cause_of(blocked.wait))
        elif blocked.producing and isinstance(resource, StagingMap):
            causes.append(why_no_room(resource))
        return m.ListedWait(
            session=blocked.session_id[-8:],
            producer=blocked.producing,
            kind=resource.noun,
            container=place.container,
            name=place.name,
            key=blocked.wait and blocked.wait.key,
            age_seconds=blocked.seconds,
            cause="; ".join(causes) + listing.who_holds(self._tenant, self._takers[resource]),
            client=listing.client_of(self._tenant, blocked.session_id),
        )

    def _flows(self, places: list[Place]) -> Rows:
        """Blocked producers come first, then blocked consumers. A fifth of the rows are kept for the busiest."""
        total, moved = len(places), {place: found for place in places if any(found := self._moved(place.resource))}
        largest = heapq.nlargest(self._most, places, key=lambda place: self._now[place.resource].held_bytes)
        places = list(dict.fromkeys([*moved, *largest, *(each for each in places if each.resource in self._blocked)]))

        def standing(place: Place) -> tuple[bool, bool, bool]:
            blocked = self._blocked.get(place.resource, ())
            flowing = bool(blocked) and self._now[place.resource].removed > 0
            sides = {each.producing for each in blocked if each.seconds >= _BLOCKED_SECONDS or not flowing}
            return True in sides, False in sides, place in moved

        def weight(place: Place) -> tuple[object, ...]:
            return (
                standing(place),
                place.resource in self._blocked,
                moved.get(place, ()),
                self._now[place.resource].held_bytes,
            )

        busiest = heapq.nlargest(self._most // 5, moved, key=moved.__getitem__)
        chosen = list(dict.fromkeys([*busiest, *heapq.nlargest(self._most, places, key=weight)]))[: self._most]
        chosen.sort(key=_title)
        chosen.sort(key=standing, reverse=True)
        return Rows([self._flow(place) for place in chosen], total)

    def _moved(self, resource: Resource) -> tuple[int, ...]:
        """The items that have come and gone: lately, and in all of the history."""
        now, track, first = self._now[resource], self._history.track(resource), self._times[0]
        if (oldest := track.at(first)) == now:
            return ()
        return tuple(
            now.added + now.removed - before.added - before.removed
            for before in (track.at(max(first, self._times[-1] - _BUSY_SECONDS)), oldest)
        )

    def _flow(self, place: Place, most_fields: int = 0) -> Flow:
        resource, blocked = place.resource, self._blocked.get(place.resource, [])
        stats: m.MapStats | m.ReplayStats
        producers, consumers = sum(each.producing for each in blocked), sum(not each.producing for each in blocked)
        if isinstance(resource, StagingMap):
            listed = listing.listed_map(resource, place, time.time(), most_fields)
            stats = listed.stats
            stats.waiting_producers, stats.waiting_consumers = producers, consumers
            capacity, states = stats.capacity, readings.map_states(listed)
        else:
            assert isinstance(resource, ReplayBuffer)
            stats = describe_buffer(resource, place.container, place.name, most_fields)
            stats.waiting_inserters, stats.waiting_samplers = producers, consumers
            capacity, states = stats.buffer.capacity, readings.buffer_states(stats)
        longest = max((each.seconds for each in blocked), default=0)
        return Flow(_title(place), _address(place), stats, capacity, states, longest, self._times, self._past(resource))

    def _past(self, holder: Resource | Session) -> list[Reading]:
        return [*map(self._history.track(holder).at, self._times[:-1]), reading_of(holder)]

    def _users_of(self, resource: Resource, *, producing: bool) -> Rows:
        uses = {session_id: use for (session_id, side), use in self._users.of(resource).items() if side == producing}
        blocked = sorted(self._blocked.get(resource, ()), key=lambda each: each.seconds)
        waited = {each.session_id: each.seconds for each in blocked if each.producing == producing}
        taken, now, users = Counter[str]() if producing else self._takers[resource], time.perf_counter(), []
        for session_id in {*uses, *waited, *taken}:
            use, client = uses.get(session_id), listing.client_of(self._tenant, session_id)
            idle = None if use is None or use.last_success is None else now - use.last_success
            calls = use.calls if use else 0
            users.append(User(session_id[-8:], client, calls, idle, taken[session_id], waited.get(session_id)))
        first = heapq.nlargest(self._most, users, key=lambda user: (user.taken, user.blocked_seconds or 0, user.calls))
        return Rows(sorted(first, key=lambda user: (names.client_name(user.client), user.session)), len(users))

    def _memory_by_kind(self) -> list[tuple[str, int]]:
        tenant, sizes = self._tenant, Counter[str]()
        for place in self._places:
            if not place.owner:
                sizes[f"Shared {place.resource.noun}s"] += self._now[place.resource].held_bytes
        sizes["Sessions' own tensors"] = sum(session.account.held for session in tenant.sessions.values())
        sizes["Models"] = sum(model.nbytes for model in tenant.models)
        sizes["Replies kept for retries"] = tenant.replies.nbytes
        sizes["Graphs, calls and bookkeeping"] = tenant.account.used - sizes.total()
        return (+sizes).most_common()

    def _layers(self, sizes: dict[Any, int], title: Callable[[Any], str], totals: list[int]) -> list[Layer]:
        """One for each of those that have held the most, and a last one for the rest."""
        peaks = {holder: max(size, self._history.track(holder).peak_bytes) for holder, size in sizes.items()}
        leaders = heapq.nlargest(_COLOURS, filter(peaks.__getitem__, peaks), key=peaks.__getitem__)
        layers = sorted(Layer(title(each), [past.held_bytes for past in self._past(each)]) for each in leaders)
        rest = [
            max(0, total - sum(layer.sizes[index] for layer in layers))
            for index, total in enumerate([*totals, sum(sizes.values())])
        ]
        return [*layers, Layer("", rest)] if any(rest) else layers


def _urgency(blocked: Blocked) -> tuple[bool, float]:
    """An idle consumer may be in order, but a producer that cannot go on seldom is."""
    return not blocked.producing, -blocked.seconds


def _title(place: Place) -> str:
    name = names.place_name(place.container, place.name)
    return f"{name} of {place.owner}" if place.owner else name


def _session_title(session: Session) -> str:
    return names.printable(session.client.name) if session.client and session.client.name else session.label


def _address(place: Place) -> dict[str, str]:
    container = "" if place.container == DEFAULT_CONTAINER else place.container
    kind = "" if place.resource.kind == StagingMap.kind else place.resource.kind
    return {
        key: value for key, value in zip(ADDRESS_KEYS, (place.name, container, place.owner, kind), strict=True) if value
    }


def _link(place: Place) -> dict[str, str] | None:
    return _address(place) if isinstance(place.resource, StagingMap | ReplayBuffer) else None
