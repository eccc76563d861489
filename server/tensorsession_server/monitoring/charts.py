"""Charts as inline SVG. Colours are the stylesheet's classes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorsession._protocol.text import format_bytes
from tensorsession_server.monitoring.markup import Markup, tag
from tensorsession_server.monitoring.readings import Sample, format_age

_COLOURS = 6
_WIDTH, _HEIGHT = 600, 100


def _points(times: Sequence[float], values: Sequence[float], top: float) -> list[str]:
    span = times[-1] - times[0]
    if not span:  # a lone reading is a level line
        times, values, span = (0, 1), (values[-1],) * 2, 1
    return [
        f"{(time - times[0]) / span * _WIDTH:.1f},{(1 - value / top) * _HEIGHT:.1f}"
        for time, value in zip(times, values, strict=True)
    ]


def _svg(kind: str, description: str, *shapes: Markup) -> Markup:
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return tag(f"svg.{kind}", *shapes, viewBox=box, preserveAspectRatio="none", role="img", aria_label=description)


def sparkline(description: str, times: Sequence[float], series: Sequence[Sequence[float]], top: float = 0) -> Markup:
    top = max(top, *(max(values) for values in series)) or 1
    lines = [
        tag(f"polyline.c{colour}", points=" ".join(_points(times, values, top))) for colour, values in enumerate(series)
    ]
    return _svg("spark", description, *lines)


def gauge(share: float) -> Markup:
    return tag(f"progress{'.full' * (share >= 0.9)}", value=f"{min(share, 1):.3f}")


def memory_chart(
    title: str, samples: Sequence[Sample], read: Callable[[Sample], dict[str, int]], names: dict[str, str]
) -> Markup:
    """Stacked areas: one for each of those in `names` that have held the most, and one for the rest."""
    times, readings = [sample.time for sample in samples], [read(sample) for sample in samples]
    peaks = {key: max(reading.get(key, 0) for reading in readings) for key in names}
    leaders = sorted(sorted((key for key in names if peaks[key]), key=lambda key: -peaks[key])[:_COLOURS])
    layers = [(f"c{n}", names[key], [each.get(key, 0) for each in readings]) for n, key in enumerate(leaders)]
    rest = [sum(size for key, size in reading.items() if key not in leaders) for reading in readings]
    if any(rest):
        layers.append(("rest", "others", rest))
    top = max(1024, 1 << max(sum(reading.values()) for reading in readings).bit_length())
    floor, areas = [0] * len(samples), []
    for colour, _, values in layers:
        ceiling = [below + value for below, value in zip(floor, values, strict=True)]
        outline = _points(times, ceiling, top) + _points(times, floor, top)[::-1]
        areas.append(tag(f"polygon.{colour}", points=" ".join(outline)))
        floor = ceiling
    legend = [tag(f"li.{colour}", name, " ", tag("b", format_bytes(values[-1]))) for colour, name, values in layers]
    return tag(
        "section.card",
        tag("h2", title),
        tag(
            "div.plot",
            tag("div.y", *(tag("span", label) for label in (format_bytes(top), format_bytes(top // 2), "0"))),
            _svg("areas", title, *areas),
            tag("div.x", tag("span", f"{format_age(times[-1] - times[0])} ago"), tag("span", "now")),
        ),
        tag("ul.legend", *legend) if legend else tag("p.quiet", "Nothing is held."),
    )
