"""A listing as people read it: states, ages and rates. The command line and the status page share it."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from msgspec.structs import asdict

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import FROM_WIRE, dtype_name
from tensorsession_server.monitoring.names import printable

# How far back rates and charts look.
HISTORY_SECONDS = 300
_RATE_SECONDS = 10


class MapReading(NamedTuple):
    total_put: int
    total_popped: int


class Sample(NamedTuple):
    """Maps and replay buffers by `map_key` and `buffer_key`."""

    time: float
    maps: dict[str, MapReading]


def sample_of(listing: m.Listing) -> Sample:
    maps = {map_key(each): MapReading(each.stats.total_put, each.stats.total_popped) for each in listing.maps}
    for stats in listing.replay_buffers:
        maps[buffer_key(stats)] = MapReading(stats.total_added, stats.total_sampled)
    return Sample(time.monotonic(), maps)


def map_key(listed: m.ListedMap) -> str:
    stats = listed.stats
    return sys.intern(f"{listed.session} {stats.ordered} {stats.container} {stats.shared_name}")


def buffer_key(stats: m.ReplayStats) -> str:
    return sys.intern(f"replay {stats.buffer.container} {stats.buffer.name}")


def depth(listed: m.ListedMap) -> int:
    """The items that count toward the capacity."""
    return listed.stats.size + listed.stats.taken


def rates(samples: Sequence[Sample], key: str) -> tuple[float, float] | None:
    """Puts and pops a second, if the latest samples have the same map."""
    readings = [(each.time, each.maps[key]) for each in takewhile(lambda each: key in each.maps, reversed(samples))]
    if len(readings) < 2:
        return None
    times, puts, pops = zip(*((when, each.total_put, each.total_popped) for when, each in readings[::-1]), strict=True)
    return rate(times, puts), rate(times, pops)


def rate(times: Sequence[float], totals: Sequence[int]) -> float:
    """How fast a total grows now.

    It is measured from one rise to another, so a consumer that takes a large batch each minute has a steady rate. It
    is 0 once the total has stood still for twice as long as it did between those rises.
    """
    rises = [index for index in range(1, len(totals)) if totals[index] > totals[index - 1]]
    if not rises:
        return 0.0
    last = rises[-1]
    earlier = [index for index in rises if times[last] - times[index] >= _RATE_SECONDS]
    if not earlier and len(rises) <= 2:  # one batch says nothing yet of when the next is due
        first, last = rises[0] - 1, -1
    else:
        measured = rises[max(0, len(earlier) - 1) :]
        first, pause = measured[0], max(times[after] - times[before] for before, after in pairwise(measured))
        if times[-1] - times[last] > max(_RATE_SECONDS, 2 * pause):
            return 0.0
    seconds = times[last] - times[first]
    return max(0, totals[last] - totals[first]) / seconds if seconds else 0.0


def described_field(field: m.MapField) -> tuple[str, str, str]:
    """Its name, dtype and shape."""
    shape = "..." if field.shape is None else ",".join("?" if size is None else str(size) for size in field.shape)
    return printable(field.name), dtype_name(FROM_WIRE[field.dtype]), f"[{shape}]"


def map_states(listed: m.ListedMap) -> list[str]:
    stats = listed.stats
    states = {
        "closed": stats.closed,
        "full": stats.waiting_producers,
        "starved": stats.waiting_consumers,
        f"{stats.taken} taken": stats.taken,
        f"{stats.incomplete_size} incomplete": stats.incomplete_size,
        f"{stats.total_dead_lettered} dead-lettered": stats.total_dead_lettered,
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


def stated_settings(stats: m.MapStats | m.ReplayStats) -> dict[str, object]:
    """Under the names of the arguments that state them."""
    if isinstance(stats, m.MapStats):
        settings = {
            name: getattr(stats, name) for name in m.MapRef.__struct_fields__ if name in stats.__struct_fields__
        }
    else:
        settings = asdict(stats.buffer)
    return {
        name: value
        for name, value in settings.items()
        if value and name not in ("shared_name", "name", "container", "consumer_groups")
    }


def waiting_for(wait: m.ListedWait) -> str:
    if wait.kind == "replay buffer":
        return "its turn to add" if wait.producer else "a sample"
    return "room" if wait.producer else f"item {wait.key}" if wait.key is not None else "an item"


def mean_batch(stats: m.ModelStats) -> str:
    rows = f"{stats.total_rows / stats.total_batches:,.1f}" if stats.total_batches else "-"
    return f"{rows} of {stats.max_batch:,}" if stats.max_batch else rows


def mean_wait(stats: m.ModelStats) -> str:
    return f"{1000 * stats.queue_seconds / stats.total_calls:,.2f} ms" if stats.total_calls else "-"


def format_age(seconds: float) -> str:
    whole = int(seconds)
    for unit, size, part, part_size in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        if whole >= size:
            return f"{whole // size}{unit} {whole % size // part_size}{part}"
    return f"{whole}s" if whole >= 10 else f"{seconds:.1f}s"


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 or not rate else f"{rate:.1f}" if rate >= 0.1 else "<0.1"
