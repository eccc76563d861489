"""Durable puts a second, beside Redis with `appendfsync always`. docs/durability.md has the method and the figures."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import redis

import tensorsession as ts
from peers.base import Array, Peer, free_port
from peers.redis_server import redis_program

OURS_TCP, OURS_LOCAL, REDIS = "ours, TCP", "ours, same host", "Redis"
# The bytes of an item, the items in a call, and the client processes.
CASES = {
    "1 KiB, one at a time": (1024, 1, 1),
    "1 KiB, one at a time, 8 clients": (1024, 1, 8),
    "1 KiB, 100 in a call": (1024, 100, 1),
    "1 MiB, one at a time": (1024**2, 1, 1),
}


def connect(system: str, port: int) -> tuple[Callable[[list[Array]], object], Callable[[], int]]:
    """A function that puts items, and one that empties the store and says how many it had."""
    if system == REDIS:
        client: Any = redis.Redis("127.0.0.1", port)
        return (
            lambda items: client.rpush("benchmark", *[item.data.cast("B") for item in items]),
            lambda: client.pipeline().llen("benchmark").delete("benchmark").execute()[0],
        )
    session = ts.connect(f"127.0.0.1:{port}", transport="tcp" if system == OURS_TCP else "local")
    staging = session.staging_map(shared_name="benchmark", durable=True)

    def put(items: list[Array]) -> object:
        return staging.put_many([(None, item) for item in items]) if len(items) > 1 else staging.put(None, items[0])

    return put, lambda: staging.clear().dropped_items


def put_for(system: str, port: int, size: int, batch: int, seconds: float, start: Any, results: Any) -> None:
    put, _ = connect(system, port)
    items = list(np.random.default_rng(0).random((batch, size // 4), np.float32))
    put(items)
    start.wait()
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        put(items)
        count += batch
    results.put((count + batch, count / elapsed))


def measure(system: str, port: int, case: tuple[int, int, int], seconds: float) -> float:
    size, batch, clients = case
    context = multiprocessing.get_context("spawn")
    start, results = context.Barrier(clients), context.Queue()
    arguments = system, port, size, batch, seconds, start, results
    workers = [context.Process(target=put_for, args=arguments) for _ in range(clients)]
    for worker in workers:
        worker.start()
    counts, rates = zip(*[results.get(timeout=seconds + 120) for _ in workers], strict=True)
    for worker in workers:
        worker.join()
    assert connect(system, port)[1]() == sum(counts), f"{system} does not have what was put"
    return float(sum(rates))


def syncs_a_second(folder: str) -> float:
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        began = time.perf_counter()
        for _ in range(300):
            file.write(bytes(1024))
            os.fsync(file.fileno())
        return 300 / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default=".", help="a folder on the disk to measure")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.dir) as folder, contextlib.ExitStack() as servers:
        ours, theirs = free_port(), free_port()
        serve = [sys.executable, "-m", "tensorsession_server", "serve", "--state-dir", str(Path(folder, "state"))]
        always = ["--appendonly", "yes", "--appendfsync", "always", "--save", "", "--dir", folder]
        for command, port in (
            ([*serve, "--listen", f"127.0.0.1:{ours}"], ours),
            ([redis_program(), "--bind", "127.0.0.1", "--port", str(theirs), *always], theirs),
        ):
            peer = Peer()
            peer.name = command[0]
            servers.callback(peer.stop)
            peer.launch(command, port)
        ports = {OURS_TCP: ours, OURS_LOCAL: ours, REDIS: theirs}
        print(f"The disk appends 1 KiB and syncs it {syncs_a_second(folder):,.0f} times a second.\n")
        print(f"| Puts a second | {' | '.join(ports)} |\n|---{'|--:' * len(ports)}|")
        for name, case in CASES.items():
            rounds = [[measure(*each, case, options.seconds) for each in ports.items()] for _ in range(options.rounds)]
            medians = [f"{statistics.median(rates):,.0f}" for rates in zip(*rounds, strict=True)]
            print(f"| {name} | {' | '.join(medians)} |", flush=True)


if __name__ == "__main__":
    main()
