"""A listing as lines of text, or as JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import FROM_WIRE, dtype_name
from tensorsession._protocol.text import format_bytes
from tensorsession_server.monitoring import readings
from tensorsession_server.monitoring.names import client_name, place_name, place_path, printable, shell_word
from tensorsession_server.monitoring.readings import Sample, format_age

_FIELDS_SHOWN = 8
_WIDEST_COLUMN = 60  # a longer cell pushes only its own row aside


class _Table(NamedTuple):
    """A heading that starts with "#" is that of a column of numbers."""

    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    total: int

    def lines(self, most: int | None) -> list[str]:
        shown = self.rows[:most]
        cells = [[heading.lstrip("#") for heading in self.headings], *([*map(str, row)] for row in shown)]
        columns = [
            [cell.rjust(width) if heading.startswith("#") else cell.ljust(width) for cell in column]
            for heading, column in zip(self.headings, zip(*cells, strict=True), strict=True)
            for width in [min(_WIDEST_COLUMN, max(map(len, column)))]
        ]
        more = [f"and {self.total - len(shown):,} more"] if self.total > len(shown) else []
        return ["", *("  ".join(row).rstrip() for row in zip(*columns, strict=True)), *more]


def shard_lines(shards: Sequence[dict[str, Any]]) -> list[str]:
    rows = [
        (
            each["shard"],
            each["state"],
            each["address"] or "-",
            (each["node"] or "-")[:8],
            each["pid"] or "-",
            note or "",
        )
        for each in shards
        for note in [each["error"] or ("restarted" if each["restarted"] else each["status_page"])]
    ]
    return _Table(("#SHARD", "STATE", "ADDRESS", "NODE", "#PID", ""), rows, len(rows)).lines(None)[1:]


def as_json(value: Any) -> Any:
    """Unlike protobuf's JSON, it has every field, null for one that is absent, and numbers as numbers."""
    if isinstance(value, m.MapField):
        return {"name": value.name, "dtype": dtype_name(FROM_WIRE[value.dtype]), "shape": as_json(value.shape)}
    if isinstance(value, m.ReplayRef):
        return {name: getattr(value, name) for name in value.__struct_fields__ if name not in ("route", "resizes")}
    if isinstance(value, m.Message):
        return {name: as_json(getattr(value, name)) for name in value.__struct_fields__}
    return [as_json(each) for each in value] if isinstance(value, list | tuple) else value


def lines(listing: m.Listing, samples: Sequence[Sample] | None = None, height: int | None = None) -> list[str]:
    """With `samples`, maps have rates in place of totals. With `height`, tables share that many lines."""
    summary = (
        f"Tenant {printable(listing.tenant)}: {format_bytes(listing.held_bytes)} of tensors, "
        f"{format_bytes(listing.used_bytes)} used of {format_bytes(listing.memory_limit)}"
    )
    if listing.missing_shards:
        summary += f", without shard {', '.join(map(str, listing.missing_shards))}, which did not answer"
    every = _maps(listing, samples), _groups(listing), _buffers(listing, samples), _waits(listing), _sessions(listing)
    tables = [
        table
        for table in (*every, _handles(listing), _tensor_arrays(listing), _resources(listing), _models(listing))
        if table.rows
    ]
    most = height
    while height and most and most > 1 and sum(min(len(table.rows), most) + 3 for table in tables) >= height:
        most -= 1
    return [summary, *(line for table in tables for line in table.lines(most))]


def _size_and_age(entry: Any) -> tuple[str, str]:
    return format_bytes(entry.held_bytes), format_age(entry.age_seconds)


def _names_to_paste(listing: m.Listing) -> dict[tuple[str, str], str]:
    """Containers and names may both have slashes, so two places can have one path. Those get the flag instead."""
    places = {(each.stats.container, each.stats.shared_name) for each in listing.maps if not each.session}
    places |= {(each.buffer.container, each.buffer.name) for each in listing.replay_buffers}
    paths = Counter(place_path(*place) for place in places)
    return {
        (container, name): f"{shell_word(name)} --container {shell_word(container)}"
        if paths[path := place_path(container, name)] > 1 and path != name
        else place_name(container, name)
        for container, name in places
    }


def _maps(listing: m.Listing, samples: Sequence[Sample] | None) -> _Table:
    rows, names = [], _names_to_paste(listing)
    for listed in listing.maps:
        stats = listed.stats
        flow = _flow(samples, readings.map_key(listed)) or (stats.total_put, stats.total_popped)
        items = f"{readings.depth(listed)}/{stats.capacity}" if stats.capacity else readings.depth(listed)
        size, age = format_bytes(stats.held_bytes), format_age(listed.age_seconds)
        place = stats.container, stats.shared_name
        name = f"{place_name(*place)} of {listed.session}" if listed.session else names[place]
        rows.append((name, items, *flow, size, age, ", ".join(readings.map_states(listed)), _fields(stats)))
    flow_headings = ("#PUTS", "#POPS") if samples is None else ("#PUTS/S", "#POPS/S")
    return _Table(("MAP", "#ITEMS", *flow_headings, "#SIZE", "#AGE", "STATE", "FIELDS"), rows, listing.map_count)


def _groups(listing: m.Listing) -> _Table:
    rows = [
        (
            shell_word(group.name),
            place_name(listed.stats.container, listed.stats.shared_name),
            *(group.backlog, format_age(group.oldest_wait), group.taken, group.waiting_consumers),
        )
        for listed in listing.maps
        for group in listed.stats.consumer_groups
    ]
    return _Table(("CONSUMER GROUP", "MAP", "#BACKLOG", "#OLDEST", "#TAKEN", "#WAITING"), rows, len(rows))


def _buffers(listing: m.Listing, samples: Sequence[Sample] | None) -> _Table:
    rows, names = [], _names_to_paste(listing)
    for stats in listing.replay_buffers:
        ref, states = stats.buffer, ", ".join(readings.buffer_states(stats))
        flow = _flow(samples, readings.buffer_key(stats)) or (stats.total_added, stats.total_sampled)
        items = f"{stats.size}/{ref.capacity}" if ref.capacity else stats.size
        name = names[ref.container, ref.name]
        rows.append((name, items, *flow, format_bytes(stats.held_bytes), states, _fields(stats)))
    flow_headings = ("#ADDED", "#SAMPLED") if samples is None else ("#ADDED/S", "#SAMPLED/S")
    return _Table(
        ("REPLAY BUFFER", "#ITEMS", *flow_headings, "#SIZE", "STATE", "FIELDS"), rows, listing.replay_buffer_count
    )


def _flow(samples: Sequence[Sample] | None, key: str) -> Sequence[object]:
    if samples is None:
        return ()
    rates = readings.rates(samples, key)
    return ("-", "-") if rates is None else [*map(readings.format_rate, rates)]


def _fields(stats: m.MapStats | m.ReplayStats) -> str:
    shown = ["{} {}{}".format(*readings.described_field(field)).strip() for field in stats.fields[:_FIELDS_SHOWN]]
    return ", ".join([*shown, *["..."] * (len(stats.fields) > _FIELDS_SHOWN)])


def _waits(listing: m.Listing) -> _Table:
    rows = [
        (
            wait.session or "-",
            client_name(wait.client) or "-",
            f"{readings.waiting_for(wait)} in {wait.kind} {place_name(wait.container, wait.name)}",
            format_age(wait.age_seconds),
            wait.cause,
        )
        for wait in listing.waits
    ]
    return _Table(("BLOCKED", "CLIENT", "WAITS FOR", "#AGE", "BECAUSE"), rows, listing.wait_count)


def _sessions(listing: m.Listing) -> _Table:
    rows = [
        (
            each.label,
            *(each.handles, each.tensor_arrays, each.graph_nodes, each.calls, each.taken_items),
            *_size_and_age(each),
            client_name(each.client),
        )
        for each in listing.sessions
    ]
    headings = "SESSION", "#HANDLES", "#ARRAYS", "#NODES", "#CALLS", "#TAKEN", "#SIZE", "#AGE", "CLIENT"
    return _Table(headings, rows, listing.session_count)


def _handles(listing: m.Listing) -> _Table:
    rows = [(each.label, each.session, each.dtype, tuple(each.shape), *_size_and_age(each)) for each in listing.handles]
    return _Table(("HANDLE", "SESSION", "DTYPE", "SHAPE", "#SIZE", "#AGE"), rows, listing.handle_count)


def _tensor_arrays(listing: m.Listing) -> _Table:
    rows = [(each.label, each.session, each.dtype, each.size, *_size_and_age(each)) for each in listing.tensor_arrays]
    return _Table(("ARRAY", "SESSION", "DTYPE", "#ELEMENTS", "#SIZE", "#AGE"), rows, listing.tensor_array_count)


def _resources(listing: m.Listing) -> _Table:
    rows = [
        (
            place_name(each.container, each.name),
            each.kind,
            each.session or "-",
            each.size,
            format_bytes(each.held_bytes),
        )
        for each in listing.resources
    ]
    return _Table(("RESOURCE", "KIND", "SESSION", "#ELEMENTS", "#SIZE"), rows, listing.resource_count)


def _models(listing: m.Listing) -> _Table:
    def row(each: m.ListedModel) -> tuple[object, ...]:
        stats = each.stats  # which an older server does not give
        batching = (stats.version, readings.mean_batch(stats), readings.mean_wait(stats)) if stats else "---"
        name = printable((stats and stats.shared_name) or each.name) or "-"
        return each.label, name, each.sessions, each.calls, *batching, *_size_and_age(each)

    headings = "MODEL", "NAME", "#SESSIONS", "#CALLS", "#VERSION", "#BATCH", "#WAIT", "#SIZE", "#AGE"
    return _Table(headings, [*map(row, listing.models)], listing.model_count)
