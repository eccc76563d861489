"""The geometry of the page's charts, in a box of 600 by 100."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

_WIDTH, _HEIGHT = 600, 100


def line(times: Sequence[float], values: Sequence[float], top: float) -> str:
    return " ".join(_points(times, values, top))


def areas(times: Sequence[float], layers: Sequence[Sequence[int]], top: float) -> Iterator[str]:
    """The outline of each layer, stacked on those before it."""
    floor = [0] * len(times)
    for values in layers:
        ceiling = [below + value for below, value in zip(floor, values, strict=True)]
        yield " ".join(_points(times, ceiling, top) + _points(times, floor, top)[::-1])
        floor = ceiling


def stacked_top(layers: Sequence[Sequence[int]]) -> int:
    """A power of two, so that its half is a round size too."""
    return max(1024, 1 << max(map(sum, zip(*layers, strict=True)), default=0).bit_length())


def slopes(times: Sequence[float], totals: Sequence[int]) -> list[float]:
    """How fast a total grew up to each time. The last interval may be very short, so it joins the one before."""
    points = list(zip(times, totals, strict=True))
    pairs = [*pairwise(points[:-1]), (points[max(0, len(points) - 3)], points[-1])]
    found = [max(0, after - before) / (end - start) if end > start else 0.0 for (start, before), (end, after) in pairs]
    return [found[0], *found][: len(times)]


def _points(times: Sequence[float], values: Sequence[float], top: float) -> list[str]:
    span = times[-1] - times[0]
    if not span:  # a lone reading is a level line
        times, values, span = (0, 1), (values[-1],) * 2, 1
    return [
        f"{(time - times[0]) / span * _WIDTH:.1f},{(1 - value / (top or 1)) * _HEIGHT:.1f}"
        for time, value in zip(times, values, strict=True)
    ]
