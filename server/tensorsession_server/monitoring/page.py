"""The status page. It has no script: it is drawn here, and the browser asks for it again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise

from tensorsession import __version__
from tensorsession._protocol import messages as m
from tensorsession._protocol.text import format_bytes
from tensorsession_server.monitoring import readings
from tensorsession_server.monitoring.charts import gauge, memory_chart, sparkline
from tensorsession_server.monitoring.markup import Markup, tag
from tensorsession_server.monitoring.readings import Sample, format_age, format_rate, map_key, map_name

CONTENT_TYPE = "text/html; charset=utf-8"
MAX_ROWS = 50
_REFRESH_SECONDS = 2
_STALLED_SECONDS = 10
_SAMPLES_IN_RATE = 3


def render(listing: m.Listing, history: Sequence[Sample], *, live: bool) -> str:
    samples = [*history, readings.sample_of(listing)]
    tenant = readings.printable(listing.tenant)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="refresh", content=_REFRESH_SECONDS) if live else None,
        tag("title", f"tensorsession: {tenant}"),
        tag("link", rel="stylesheet", href="status.css"),
    )
    header = tag(
        "header",
        tag("h1", "tensorsession"),
        tag("span.quiet", f"{__version__} · tenant ", tag("b", tenant)),
        tag("a", "Pause", href="?paused") if live else tag("a", "Resume", href="?"),
    )
    charts = tag(
        "div.pair",
        memory_chart(
            "Memory by map",
            samples,
            lambda sample: {key: reading.held_bytes for key, reading in sample.maps.items()},
            {map_key(listed): map_name(listed) for listed in listing.maps}
            | {
                readings.buffer_key(each): readings.place_name(each.buffer.container, each.buffer.name)
                for each in listing.replay_buffers
            },
        ),
        memory_chart(
            "Memory by session",
            samples,
            lambda sample: sample.sessions,
            {session.label: session.label for session in listing.sessions},
        ),
    )
    buffers = _buffers(listing, samples) if listing.replay_buffers else None
    models = _models(listing) if listing.models else None
    main = tag(
        "main", _figures(listing), _waits(listing), _maps(listing, samples), buffers, charts, _sessions(listing), models
    )
    return "<!doctype html>" + tag("html", head, tag("body", header, main), lang="en")


def _figures(listing: m.Listing) -> Markup:
    def figure(label: str, value: object, *notes: object, kind: str = "") -> Markup:
        return tag(f"div.card{kind}", tag("h2", label), tag("p.figure", value, tag("small", *notes)))

    longest = listing.waits[0].age_seconds if listing.waits else 0
    limit = f"of {format_bytes(listing.memory_limit)}", gauge(listing.used_bytes / listing.memory_limit)
    return tag(
        "section.figures",
        figure("Memory", format_bytes(listing.used_bytes), *limit),
        figure("Sessions", f"{listing.session_count:,}", f"with {listing.handle_count:,} handles"),
        figure("Maps", f"{listing.map_count:,}", f"with {sum(map(readings.depth, listing.maps)):,} items"),
        figure(
            "Blocked",
            f"{listing.wait_count:,}",
            f"for up to {format_age(longest)}" if listing.waits else "",
            kind=".stalled" * (longest >= _STALLED_SECONDS),
        ),
    )


def _table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]], total: int, empty: str) -> Markup:
    """A heading that starts with "#" is that of a column of numbers."""
    kinds = [".number" * heading.startswith("#") for heading in headings]
    top = tag("tr", *(tag(f"th{kind}", heading.lstrip("#")) for kind, heading in zip(kinds, headings, strict=True)))
    body = [tag("tr", *(tag(f"td{kind}", cell) for kind, cell in zip(kinds, row, strict=True))) for row in rows]
    return tag(
        "section.card",
        tag("h2", title),
        tag("table", tag("thead", top), tag("tbody", *body)) if body else tag("p.quiet", empty),
        tag("p.quiet", f"and {total - len(body):,} more") if total > len(body) else None,
        id=title.lower().replace(" ", "-"),
    )


def _waits(listing: m.Listing) -> Markup:
    rows = [
        (
            tag("code", wait.session) if wait.session else tag("span.quiet", "none"),
            tag("span", f"{readings.waiting_for(wait)} in {wait.kind} ", _name(wait.container, wait.name)),
            tag(f"span.pill{'.stalled' * (wait.age_seconds >= _STALLED_SECONDS)}", format_age(wait.age_seconds)),
            wait.cause,
        )
        for wait in listing.waits
    ]
    headings = "Session", "Waits for", "#Since", "Because"
    return _table("Who is blocked", headings, rows, listing.wait_count, "No call is blocked.")


def _name(container: str, name: str) -> Markup:
    return tag("bdi", readings.place_name(container, name))


def _maps(listing: m.Listing, samples: Sequence[Sample]) -> Markup:
    headings = "Name", "#Depth", "Depth over time", "#Puts/s", "#Pops/s", "Puts and pops", "#Memory", "State"
    rows = [_map_row(listed, samples) for listed in sorted(listing.maps, key=map_name)]
    return _table("Maps", headings, rows, listing.map_count, "There is no staging map.")


def _map_row(listed: m.ListedMap, samples: Sequence[Sample]) -> Sequence[object]:
    stats, key = listed.stats, map_key(listed)
    times = [sample.time for sample in samples]
    depths = [sample.maps[key].depth if key in sample.maps else 0 for sample in samples]
    # The last sample may be only a moment after the one before, which is too short for a rate.
    flows = [readings.rates(*pair, key) or (0.0, 0.0) for pair in pairwise(samples[:-1])] or [(0.0, 0.0)]
    puts, pops = _recent_rates(samples, key)
    return (
        tag("bdi", map_name(listed)),
        tag("span", f"{depths[-1]:,}", tag("span.quiet", f" / {stats.capacity:,}") if stats.capacity else None),
        sparkline("depth over time", times, [depths], stats.capacity or 0),
        tag("span.c0", format_rate(puts)),
        tag("span.c1", format_rate(pops)),
        sparkline("puts and pops a second", times[1:-1] or times[:1], list(zip(*flows, strict=True))),
        format_bytes(stats.held_bytes),
        tag("span", *(tag("span.pill", state) for state in readings.map_states(listed))),
    )


def _buffers(listing: m.Listing, samples: Sequence[Sample]) -> Markup:
    rows = [
        (
            _name(ref.container, ref.name),
            tag("span", f"{stats.size:,}", tag("span.quiet", f" / {ref.capacity:,}") if ref.capacity else None),
            *map(format_rate, _recent_rates(samples, readings.buffer_key(stats))),
            format_bytes(stats.held_bytes),
            tag("span", *(tag("span.pill", state) for state in readings.buffer_states(stats))),
        )
        for stats in listing.replay_buffers
        for ref in [stats.buffer]
    ]
    headings = "Name", "#Items", "#Added/s", "#Sampled/s", "#Memory", "State"
    return _table("Replay buffers", headings, rows, listing.replay_buffer_count, "")


def _recent_rates(samples: Sequence[Sample], key: str) -> tuple[float, float]:
    recent = (readings.rates(earlier, samples[-1], key) for earlier in samples[-1 - _SAMPLES_IN_RATE : -1])
    return next(filter(None, recent), (0.0, 0.0))


def _sessions(listing: m.Listing) -> Markup:
    headings = "Session", "#Memory", "#Handles", "#TensorArrays", "#Graph nodes", "#Calls", "#Taken items", "#Age"
    rows = [
        (
            tag("code", each.label),
            format_bytes(each.held_bytes),
            *(f"{n:,}" for n in (each.handles, each.tensor_arrays, each.graph_nodes, each.calls, each.taken_items)),
            format_age(each.age_seconds),
        )
        for each in listing.sessions
    ]
    return _table("Sessions", headings, rows, listing.session_count, "There is no session.")


def _models(listing: m.Listing) -> Markup:
    rows = [
        (
            tag("code", each.label),
            tag("bdi", readings.printable(each.name)) if each.name else tag("span.quiet", "sent by a client"),
            format_bytes(each.held_bytes),
            *(f"{n:,}" for n in (each.sessions, each.calls)),
            format_age(each.age_seconds),
        )
        for each in listing.models
    ]
    return _table("Models", ("Model", "Name", "#Memory", "#Sessions", "#Calls", "#Age"), rows, listing.model_count, "")
