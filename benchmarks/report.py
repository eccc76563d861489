"""The results as Markdown tables and a plot, and what they say of each target."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from cases import BATCH, BATCHED, CROWD, FIELDS, LARGE, MEDIUM, SINGLES_IN, SMALL, SMALL_RUN, VARYING

Results: TypeAlias = dict[str, dict[str, dict[str, Any]]]

LOCAL, TCP, GRPC = "ours, same host", "ours, TCP", "ours, gRPC"
REDIS, QUEUE, TENSORFLOW, RAY = "Redis", "mp.Queue", "TensorFlow", "Ray"
PIPELINED = "Redis, pipelined"
SYSTEMS = LOCAL, TCP, GRPC, REDIS, "Redis, Unix", QUEUE, TENSORFLOW, "Flight", RAY
IDLE, BESIDE = "small run, each millisecond", "the same beside 1 GiB"
ALONE, SHARED = "1 GiB put and popped", "the same beside small runs"
_FLOWS = CROWD.name, BATCHED.name, SINGLES_IN.name
_SIZES = SMALL, FIELDS, MEDIUM, LARGE

# The case, the peer, and how many times as fast we mean to be on one host and over TCP.
_AGAINST_PEERS = [
    (SMALL, REDIS, 1.25, 1),
    (FIELDS, REDIS, 1.25, 1),
    (MEDIUM, REDIS, 2, 1.5),
    (LARGE, REDIS, 8, 1.8),
    (LARGE, RAY, 1, None),
    (BATCH, REDIS, 3, 2.5),
    (CROWD.name, REDIS, 1, 0.8),
    (BATCHED.name, PIPELINED, 4, 4),
    (SMALL_RUN, TENSORFLOW, 8, 4),
]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f}" if seconds >= 0.1 else f"{seconds * 1000:.3g}"


def verdict(ratio: float, wanted: float, *, at_most: bool = False) -> str:
    met = ratio <= wanted if at_most else ratio >= wanted
    return f"{ratio:{'d' if isinstance(ratio, int) else '.2f'}} of {'at most ' * at_most}{wanted:g}" + (
        "" if met else ", **missed**"
    )


def _verdicts(results: Results) -> Iterator[list[str]]:
    def median(case: str, system: str) -> float:
        return results[case][system]["median"]

    def speed(case: str, ours: str, other: str) -> float:
        """Over the other's, turn by turn, since the machine's own speed drifts."""
        pairs = zip(results[case][other]["turns"], results[case][ours]["turns"], strict=True)
        return float(statistics.median(theirs / mine for theirs, mine in pairs))

    def row(title: str, ratio: Callable[[str], float], *wanted: float | None, at_most: bool = False) -> Iterator[Any]:
        with contextlib.suppress(KeyError):  # it was left out of this run
            goals = zip((LOCAL, TCP), wanted, strict=True)
            yield [title, *(verdict(ratio(ours), goal, at_most=at_most) if goal else "" for ours, goal in goals)]

    for case, peer, *wanted in _AGAINST_PEERS:
        yield from row(f"{case}, against {peer}", lambda ours, c=case, p=peer: speed(c, ours, p), *wanted)
    for variant in ("asyncio", "--state-dir"):
        for case in _SIZES:
            yield from row(
                f"{case} with {variant}, against plain",
                lambda ours, c=case, v=variant: speed(c, f"{ours}, {v}", ours),
                0.8,
                0.8,
            )
    for case in (VARYING, SINGLES_IN.name):
        wanted = [0.8 if case == VARYING else 1] * 2
        yield from row(f"{case}, against {SMALL}", lambda ours, c=case: median(SMALL, ours) / median(c, ours), *wanted)
    yield from row(
        "1 GiB beside small runs, against alone", lambda ours: median(ALONE, ours) / median(SHARED, ours), 0.8, 0.8
    )
    title = "p99 of small runs beside 1 GiB, over their idle median"
    yield from row(title, lambda ours: results[BESIDE][ours]["p99"] / median(IDLE, ours), 10, 10, at_most=True)
    title = "By gRPC, against TensorFlow, at the worst size"
    yield from row(title, lambda _: min(speed(case, GRPC, TENSORFLOW) for case in _SIZES), None, 1)


def _time(case: str, result: dict[str, Any]) -> str:
    if case in _FLOWS:
        return f"{1 / result['median']:,.0f}/s"
    return milliseconds(result["median"]) + (f" ({milliseconds(result['p99'])})" if result["samples"] >= 100 else "")


def tables(results: Results) -> str:
    systems = [name for name in SYSTEMS if any(name in by for by in results.values())]
    times = [[case, *(_time(case, by[name]) if name in by else "" for name in systems)] for case, by in results.items()]
    if PIPELINED in results.get(BATCHED.name, ()):
        rate = _time(BATCHED.name, results[BATCHED.name][PIPELINED])
        times.append([f"{BATCHED.name}, by a pipeline", *(rate * (name == REDIS) for name in systems)])
    verdicts = table(["Ratio of speeds, of its target", "Same host", "TCP"], _verdicts(results))
    return f"{table(['Median (p99), ms', *systems], times)}\n\n{verdicts}"


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = SMALL, MEDIUM, LARGE, BATCH
    figure = Figure((13, 3.2), layout="constrained")
    for axes, case in zip(figure.subplots(1, len(shown)), shown, strict=True):
        ranked = sorted([(each["median"] * 1000, name) for name, each in results[case].items() if name in SYSTEMS])
        values, names = zip(*reversed(ranked), strict=True)
        bars = axes.barh(names, values, color=["#1f6feb" if name.startswith("ours") else "#b6bdc6" for name in names])
        axes.bar_label(bars, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values], padding=3)
        axes.set_title(case, fontsize=10, loc="right")
        axes.set(xticks=[], xlim=(0, max(values) * 1.3), xlabel="median ms to a waiting process")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)
