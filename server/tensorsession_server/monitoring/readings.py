"""A listing as people read it: names, ages and rates. The command line and the status page share it."""

from __future__ import annotations

import sys
import time
from typing import NamedTuple

from tensorsession._protocol import messages as m
from tensorsession_server.resources.containers import DEFAULT_CONTAINER

_MAX_NAME_LENGTH = 80


class MapReading(NamedTuple):
    held_bytes: int
    depth: int
    total_put: int
    total_popped: int


class Sample(NamedTuple):
    """Sessions' bytes by label, and maps and replay buffers by `map_key` and `buffer_key`."""

    time: float
    sessions: dict[str, int]
    maps: dict[str, MapReading]


def sample_of(listing: m.Listing) -> Sample:
    sessions = {sys.intern(session.label): session.held_bytes for session in listing.sessions}
    maps = {
        map_key(each): MapReading(each.stats.held_bytes, depth(each), each.stats.total_put, each.stats.total_popped)
        for each in listing.maps
    }
    for stats in listing.replay_buffers:
        maps[buffer_key(stats)] = MapReading(stats.held_bytes, stats.size, stats.total_added, stats.total_sampled)
    return Sample(time.monotonic(), sessions, maps)


def map_key(listed: m.ListedMap) -> str:
    stats = listed.stats
    return sys.intern(f"{listed.session} {stats.ordered} {stats.container} {stats.shared_name}")


def buffer_key(stats: m.ReplayStats) -> str:
    return sys.intern(f"replay {stats.buffer.container} {stats.buffer.name}")


def depth(listed: m.ListedMap) -> int:
    """The items that count toward the capacity."""
    return listed.stats.size + listed.stats.taken


def rates(earlier: Sample, later: Sample, key: str) -> tuple[float, float] | None:
    """Puts and pops a second, if both samples have the same map."""
    before, after, seconds = earlier.maps.get(key), later.maps.get(key), later.time - earlier.time
    if before is None or after is None or seconds <= 0:
        return None
    puts, pops = after.total_put - before.total_put, after.total_popped - before.total_popped
    return None if min(puts, pops) < 0 else (puts / seconds, pops / seconds)


def printable(text: str) -> str:
    """A client's text with nothing in it that a terminal would obey, or that would reorder a line."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return shown if len(shown) <= _MAX_NAME_LENGTH else shown[: _MAX_NAME_LENGTH - 3] + "..."


def place_name(container: str, name: str) -> str:
    return printable(name if container in ("", DEFAULT_CONTAINER) else f"{container}/{name}") or "(private)"


def map_name(listed: m.ListedMap) -> str:
    name = place_name(listed.stats.container, listed.stats.shared_name)
    return f"{name} of {listed.session}" if listed.session else name


def map_states(listed: m.ListedMap) -> list[str]:
    stats = listed.stats
    states = {
        "closed": stats.closed,
        "full": stats.waiting_producers,
        "starved": stats.waiting_consumers,
        f"{stats.taken} taken": stats.taken,
        f"{stats.incomplete_size} incomplete": stats.incomplete_size,
        "durable": stats.durable,
        "partitioned": stats.partitioned,
    }
    return [state for state, holds in states.items() if holds]


def buffer_states(stats: m.ReplayStats) -> list[str]:
    states = {
        stats.buffer.sampler or "uniform": True,
        "closed": stats.closed,
        "inserters wait": stats.waiting_inserters,
        "samplers wait": stats.waiting_samplers,
        "durable": stats.buffer.durable,
        "partitioned": stats.buffer.partitioned,
    }
    return [state for state, holds in states.items() if holds]


def waiting_for(wait: m.ListedWait) -> str:
    if wait.kind == "replay buffer":
        return "its turn to add" if wait.producer else "a sample"
    return "room" if wait.producer else f"item {wait.key}" if wait.key is not None else "an item"


def format_age(seconds: float) -> str:
    whole = int(seconds)
    for unit, size, part, part_size in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        if whole >= size:
            return f"{whole // size}{unit} {whole % size // part_size}{part}"
    return f"{whole}s" if whole >= 10 else f"{seconds:.1f}s"


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 or not rate else f"{rate:.1f}"
