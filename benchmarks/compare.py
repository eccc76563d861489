"""Times tensorsession beside its peers, in turns within one run. Prints tables, and writes JSON and a plot."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import cases
import report
from isolation import enter_own_network
from peers.base import Client, Peer

TURN_SECONDS = 0.2


def summary(times: list[float], peak: int | None = None) -> dict[str, Any]:
    median, p99 = np.percentile(times, [50, 99])
    return {"median": float(median), "p99": float(p99), "samples": len(times), "peak_memory": peak}


def time_case(case: cases.Case, clients: dict[Peer, Client], rounds: int) -> dict[str, Any]:
    calls = {peer: once for peer, client in clients.items() if (once := case.prepare(client))}
    times: dict[Peer, list[float]] = {peer: [] for peer in calls}
    for peer, once in calls.items():
        peer.reset_peak_memory()
        cases.sample(once, TURN_SECONDS)  # to warm up
    for _ in range(rounds):
        for peer, once in calls.items():
            times[peer] += cases.sample(once, TURN_SECONDS)
    return {peer.name: summary(times[peer], peer.peak_memory()) for peer in calls}


def time_throughput(clients: dict[Peer, Client], rounds: int) -> dict[str, Any]:
    """As seconds an item, so that less is better here too."""
    times: dict[Peer, list[float]] = {peer: [] for peer in clients}
    with cases.throughput() as measure:
        batches = {}
        for peer, client in clients.items():
            peer.reset_peak_memory()
            batches[peer] = max(1, round(measure(peer, client, 1) / (cases.PRODUCERS * cases.BATCH)))  # for a second
        for _ in range(rounds):
            for peer, client in clients.items():
                times[peer].append(1 / measure(peer, client, batches[peer]))
    return {peer.name: summary(times[peer], peer.peak_memory()) for peer in clients}


def time_beside_transfers(clients: dict[Peer, Client]) -> dict[str, Any]:
    results: dict[str, Any] = {report.BESIDE_OTHER: {}, report.BESIDE_OWN: {}}
    for peer, client in clients.items():
        once = cases.CASES[0].prepare(client)
        assert once is not None
        peer.reset_peak_memory()
        times = cases.beside_another_client(peer, once, 1)
        results[report.BESIDE_OTHER][peer.name] = summary(times, peer.peak_memory())
        results[report.BESIDE_OWN][peer.name] = summary(cases.beside_own_transfer(client, once, 1), peer.peak_memory())
    return results


def measure(rounds: int) -> dict[str, Any]:
    from peers.flight import Flight
    from peers.ours import Ours
    from peers.ray_actor import Ray
    from peers.redis_server import Redis
    from peers.tensorflow_server import TensorFlowServer

    starters = [lambda: Ours("stream"), lambda: Ours("local"), TensorFlowServer]
    starters += [lambda: Redis(unix=False), lambda: Redis(unix=True), Flight, Ray]
    with contextlib.ExitStack() as stack:
        clients: dict[Peer, Any] = {}
        for start in starters:
            peer = start()
            stack.callback(peer.stop)
            clients[peer] = peer.connect(*peer.address)
            stack.callback(clients[peer].close)
        ours = {peer: client for peer, client in clients.items() if isinstance(peer, Ours)}
        results = {case.name: time_case(case, clients, rounds) for case in cases.CASES}
        results[report.THROUGHPUT] = time_throughput(clients, max(1, rounds // 3))
        return results | time_beside_transfers(ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="turns for each system in each case")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="a folder for the JSON and plot")
    arguments = parser.parse_args()
    enter_own_network()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    results = measure(arguments.rounds)
    packages = ("tensorsession", "grpcio", "numpy", "tensorflow-cpu", "redis", "pyarrow", "ray")
    setting = {"cores": os.cpu_count(), "python": platform.python_version()} | {
        each: version(each) for each in packages
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.json").write_text(json.dumps({"setting": setting, "results": results}, indent=1))
    report.plot(results, arguments.output / "performance.png")
    print(setting, report.tables(results), sep="\n\n")


if __name__ == "__main__":
    main()
