"""The results as Markdown tables and a plot, and what they say of each target."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

Results: TypeAlias = dict[str, dict[str, dict[str, Any]]]

THROUGHPUT = "1 KiB items, batched, 4 producers"
BESIDE_OTHER = "small run beside another client's 1 GiB"
BESIDE_OWN = "small run beside its own 1 GiB"
TCP, LANE, TENSORFLOW, REDIS, BEST = "ours, TCP", "ours, lane", "TensorFlow", "Redis, TCP", "the best peer"

# The case, our transport, the peer, and how many times as fast we mean to be.
TARGETS = [
    ("small run", TCP, TENSORFLOW, 1.3),
    ("small run", LANE, TENSORFLOW, 5),
    *((case, TCP, TENSORFLOW, 1) for case in ("400-node chain", "1,000-step loop")),
    *((case, LANE, TENSORFLOW, 2) for case in ("400-node chain", "1,000-step loop")),
    ("stage + unstage, 1 KiB", TCP, TENSORFLOW, 1.5),
    ("stage + unstage, 1 KiB", TCP, "Flight", 1),
    ("stage + unstage, 1 KiB", LANE, TENSORFLOW, 8),
    ("stage + unstage, 1 KiB", LANE, REDIS, 1),
    (THROUGHPUT, TCP, TENSORFLOW, 20),
    (THROUGHPUT, LANE, REDIS, 0.5),
    ("stage + unstage, 1 MiB", TCP, TENSORFLOW, 1),
    ("stage + unstage, 1 MiB", TCP, "Ray", 1),
    ("stage + unstage, 1 MiB", LANE, BEST, 1.5),
    ("stage + unstage, 64 MiB", TCP, TENSORFLOW, 3),
    ("stage + unstage, 64 MiB", TCP, REDIS, 1),
    ("stage + unstage, 64 MiB", LANE, BEST, 1.3),
]
MAX_SLOWDOWN_BESIDE_TRANSFER = 10


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f}" if seconds >= 0.1 else f"{seconds * 1000:.3g}"


def _time(case: str, result: dict[str, Any]) -> str:
    if case == THROUGHPUT:
        return f"{1 / result['median']:,.0f} a second"
    return f"{milliseconds(result['median'])} ({milliseconds(result['p99'])})"


def _verdicts(results: Results) -> Iterable[list[str]]:
    for case, ours, peer, wanted in TARGETS:
        peers = {name: result["median"] for name, result in results[case].items() if name not in (TCP, LANE)}
        rival = min(peers, key=peers.__getitem__) if peer == BEST else peer
        ratio = peers[rival] / results[case][ours]["median"]
        verdict = "met" if ratio >= wanted else "**missed**"
        yield [case, ours, f"{wanted:g} times {peer}", f"{ratio:.2f}" + f" ({rival})" * (peer == BEST), verdict]
    for case in (BESIDE_OTHER, BESIDE_OWN):
        for ours in (TCP, LANE):
            ratio = results[case][ours]["p99"] / results["small run"][TCP]["median"]
            verdict = "met" if ratio < MAX_SLOWDOWN_BESIDE_TRANSFER else "**missed**"
            yield [case, ours, f"p99 under {MAX_SLOWDOWN_BESIDE_TRANSFER} idle TCP calls", f"{ratio:.1f}", verdict]


def tables(results: Results) -> str:
    systems = list(results[THROUGHPUT])
    times = [[case, *(_time(case, by[name]) if name in by else "" for name in systems)] for case, by in results.items()]
    peaks = [
        [case, *(f"{by[name]['peak_memory'] / 2**20:,.0f}" if name in by else "" for name in systems)]
        for case, by in results.items()
    ]
    parts = [
        table(["Median (p99), ms", *systems], times),
        table(["The server's peak memory, MiB", *systems], peaks),
        table(["Case", "Transport", "Target", "Measured", ""], _verdicts(results)),
    ]
    return "\n\n".join(parts)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [case for case in results if case.startswith("stage") or case == THROUGHPUT]
    figure = Figure((13, 3.2), layout="constrained")
    for axes, case in zip(figure.subplots(1, len(shown)), shown, strict=True):
        ranked = sorted(results[case].items(), key=lambda pair: -pair[1]["median"])
        values = [1 / each["median"] if case == THROUGHPUT else each["median"] * 1000 for _, each in ranked]
        colours = ["#1f6feb" if name in (TCP, LANE) else "#b6bdc6" for name, _ in ranked]
        bars = axes.barh([name for name, _ in ranked], values, color=colours)
        axes.bar_label(bars, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values], padding=3)
        axes.set_title(case, fontsize=10, loc="right")
        axes.set(xticks=[], xlim=(0, max(values) * 1.3))
        axes.set_xlabel("items a second" if case == THROUGHPUT else "median ms")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)
