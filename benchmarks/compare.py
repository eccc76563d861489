"""Times tensorsession beside its peers, in turns within one run. Prints tables, and writes JSON and a plot."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import platform
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import cases
import report
from isolation import enter_own_network
from peers.base import Client, Peer
from workers import workers

Clients: TypeAlias = dict[Peer, Client]
Measured: TypeAlias = Iterator[tuple[str, dict[str, Any]]]
_TURN_SECONDS = 0.04
_PARTS = "hand-overs", "flows", "runs", "transfers"


def summary(turns: list[list[float]]) -> dict[str, Any]:
    median, p99 = np.percentile(times := np.concatenate(turns), [50, 99])
    return {"median": median, "p99": p99, "samples": len(times), "turns": [*map(statistics.median, turns)]}


def in_turns(turns: dict[Peer, Callable[[int], list[float]]], seconds: float, rounds: int) -> dict[str, Any]:
    """A turn takes a count, and gives the seconds for each. Two first turns warm up, and find the count."""
    counts, times = dict.fromkeys(turns, 1), defaultdict(list)
    for number in range(2 + rounds):
        for peer, turn in turns.items():
            taken = turn(counts[peer])
            if number < 2:
                counts[peer] = max(1, round(seconds / statistics.median(taken)))
            else:
                times[peer.name].append(taken)
    return {name: summary(own) for name, own in times.items()}


def hand_overs(clients: Clients, rounds: int) -> Measured:
    with workers(1, clients) as (echo,):
        for case in cases.HAND_OVERS:
            left_out = ("pipelined", "asyncio", "TensorFlow") if case == cases.BATCH else ("pipelined",)
            playing = [peer for peer in clients if not peer.name.endswith(left_out)]
            turns = {peer: functools.partial(cases.hand_over, case, peer, clients[peer], echo) for peer in playing}
            yield case, in_turns(turns, _TURN_SECONDS, rounds // 4 if case == cases.LARGE else rounds)


def flows(clients: Clients, rounds: int) -> Measured:
    for case in (cases.CROWD, cases.BATCHED, cases.SINGLES_IN):
        names = report.LOCAL, report.TCP, report.REDIS, report.QUEUE, report.PIPELINED * (case is cases.BATCHED)
        playing = [peer for peer in clients if peer.name in names]
        with workers(case.producers + case.consumers, playing) as crew:
            turns = {peer: lambda count, of=(case, peer, crew): [cases.flow(*of, count)] for peer in playing}
            yield case.name, in_turns(turns, 0.5, rounds // 4)


def runs(clients: Clients, rounds: int) -> Measured:
    for case in cases.RUNS:
        calls = {peer: cases.run_of(case, client) for peer, client in clients.items() if peer.name in report.SYSTEMS}
        turns = {peer: lambda _, once=once: cases.sample(once, _TURN_SECONDS) for peer, once in calls.items() if once}
        yield case, in_turns(turns, _TURN_SECONDS, rounds)


def transfers(clients: Clients, rounds: int) -> Measured:
    ours = [peer for peer in clients if peer.name in (report.LOCAL, report.TCP, report.GRPC)]
    times: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    with workers(1, ours) as (worker,):
        for peer in ours:
            cases.transfer(peer, worker, None)  # a virtual machine's pages are slow when they are new
        for peer in ours * max(1, rounds // 10):
            once = cases.run_of(cases.SMALL_RUN, clients[peer])
            assert once is not None
            times[report.IDLE][peer.name].append([cases.spaced(once) for _ in range(300)])
            times[report.ALONE][peer.name].append([cases.transfer(peer, worker, None)[0]])
            seconds, calls = cases.transfer(peer, worker, once)
            times[report.SHARED][peer.name].append([seconds])
            times[report.BESIDE][peer.name].append(calls)
    for case, by_peer in times.items():
        yield case, {name: summary(own) for name, own in by_peer.items()}


def starters(folder: str) -> dict[str, Callable[[], Peer]]:
    from peers.flight import Flight
    from peers.ours import NAMES, Ours
    from peers.python_queue import PythonQueue
    from peers.ray_actor import Ray
    from peers.redis_server import Redis
    from peers.tensorflow_server import TensorFlowServer

    made: dict[str, Callable[[], Peer]] = {f"ours, {NAMES[each]}": functools.partial(Ours, each) for each in NAMES}
    for each in ("local", "tcp"):
        for variant, flags in {"asyncio": (), "--state-dir": ("--state-dir", f"{folder}/{each}")}.items():
            made[f"ours, {NAMES[each]}, {variant}"] = functools.partial(Ours, each, *flags, variant=variant)
    made |= {report.REDIS: Redis, "Redis, Unix": lambda: Redis("Unix"), report.PIPELINED: lambda: Redis("pipelined")}
    return made | {each.name: each for each in (PythonQueue, TensorFlowServer, Flight, Ray)}


def measure(rounds: int, parts: list[str], without: list[str]) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        clients: Clients = {}
        for name, start in starters(stack.enter_context(tempfile.TemporaryDirectory())).items():
            if not any(word in name for word in without):
                stack.callback((peer := start()).stop)
                clients[peer] = peer.connect(*peer.address)
                stack.callback(clients[peer].close)
        measures = dict(zip(_PARTS, (hand_overs, flows, runs, transfers), strict=True))
        return {case: result for part in parts for case, result in measures[part](clients, rounds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="turns for each system in a quick case; at least 4")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--without", nargs="+", default=[], help="leaves out the systems whose names have these words")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="a folder for the JSON and plot")
    arguments = parser.parse_args()
    enter_own_network()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    results = measure(arguments.rounds, arguments.only, arguments.without)
    packages = ("tensorsession", "grpcio", "numpy", "tensorflow-cpu", "redis", "pyarrow", "ray")
    setting = {
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **{each: version(each) for each in packages},
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.json").write_text(json.dumps({"setting": setting, "results": results}, indent=1))
    if cases.SMALL in results:
        report.plot(results, arguments.output / "performance.png")
    print(setting, report.tables(results), sep="\n\n")


if __name__ == "__main__":
    main()
