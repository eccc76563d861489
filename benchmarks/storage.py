"""Durable puts and restarts beside Redis with `appendfsync always`, snapshots, and spill beside the disk itself."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import redis

import cases
import tensorsession as ts
from peers.base import THERE, Client, Peer
from peers.ours import Ours
from peers.redis_server import Redis
from probe import MIB, watched
from report import table, verdict
from workers import Worker, workers

Rows = Iterator[list[str]]
MILLION = 10**6
# The case, the client processes, and how many times as fast as Redis we mean to be.
PUTS = {
    "1 KiB, from 1 client": (cases.SMALL, 1, 0.9),
    "1 KiB, from 8 clients": (cases.SMALL, 8, 0.9),
    "Batches of 256 of them": (cases.BATCH, 1, 3),
    "1 MiB": (cases.MEDIUM, 1, 1.5),
}


def durable_redis(folder: str) -> Redis:
    return Redis(options=["--appendonly", "yes", "--appendfsync", "always", "--dir", folder])


def _put_for(client: Client, case: str, seconds: float) -> Callable[[], tuple[int, float]]:
    ((item, _),) = cases.items_of(case)
    put, rows = (client.put_batch, cases.BATCH_ROWS) if case == cases.BATCH else (client.put, 1)

    def work() -> tuple[int, float]:
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds:
            put(THERE, item)
            count += rows
        return count, count / elapsed

    return work


def _rate(peer: Peer, empty: Callable[[], int], crew: list[Worker], case: str) -> float:
    for worker in crew:
        worker.prepare(peer, _put_for, case, 0.25)
    for worker in crew:
        worker.start()
    counts, rates = zip(*[worker.result() for worker in crew], strict=True)
    assert empty() == sum(counts), f"{peer.name} does not have what was put"
    time.sleep(0.1)  # for it to give the space back
    return float(sum(rates))


def puts(folder: str) -> Rows:
    with contextlib.ExitStack() as stack:
        empties: dict[Peer, Callable[[], int]] = {}
        for transport in ("local", "tcp"):
            stack.callback((peer := Ours(transport, "--state-dir", f"{folder}/{transport}")).stop)
            staging = ts.connect(peer.address[0]).staging_map(shared_name=THERE, durable=True)
            empties[peer] = lambda staging=staging: staging.clear().dropped_items
        stack.callback((theirs := durable_redis(folder)).stop)
        store: Any = redis.Redis("127.0.0.1", theirs.address[0])
        empties[theirs] = lambda: store.pipeline().llen(THERE).delete(THERE).execute()[0]
        crew = stack.enter_context(workers(8, empties))
        for name, (case, clients, wanted) in PUTS.items():
            turns = [[_rate(peer, empty, crew[:clients], case) for peer, empty in empties.items()] for _ in range(12)][
                1:
            ]
            rates = " / ".join(f"{statistics.median(own):,.0f}" for own in zip(*turns, strict=True))
            ratios = [verdict(statistics.median(turn[ours] / turn[2] for turn in turns), wanted) for ours in (0, 1)]
            yield [f"Durable puts a second, {name}: same host / TCP / Redis", f"{rates}; {' and '.join(ratios)}"]


def _fill(client: Client, count: int) -> None:
    ((batch, _),) = cases.items_of(cases.BATCH)
    for _ in range(-(-count // cases.BATCH_ROWS)):
        client.put_batch(THERE, batch)


def _restarted(peer: Peer, start: Callable[[], Peer], size: Callable[[Peer], int]) -> tuple[Peer, float]:
    peer.stop()
    began, peer = time.perf_counter(), start()
    while True:
        with contextlib.suppress(redis.BusyLoadingError):
            assert size(peer) >= MILLION
            return peer, time.perf_counter() - began
        time.sleep(0.01)


def _our_size(peer: Peer) -> int:
    return ts.connect(peer.address[0], timeout=60).staging_map(shared_name=THERE).size()


def _redis_size(peer: Peer) -> Any:
    return redis.Redis("127.0.0.1", peer.address[0], retry=None).llen(THERE)


def restart(folder: str) -> Rows:
    starts = (
        functools.partial(Ours, "local", "--state-dir", f"{folder}/restart"),
        functools.partial(durable_redis, folder),
    )
    peers, times = [start() for start in starts], [list[float](), list[float]()]
    try:
        ts.connect(peers[0].address[0]).staging_map(shared_name=THERE, durable=True)
        for peer in peers:
            _fill(peer.connect(*peer.address), MILLION)
        ran_in = peers[0].peak_memory()
        for number in (0, 1) * 3:
            peers[number], took = _restarted(peers[number], starts[number], (_our_size, _redis_size)[number])
            times[number].append(took)
        ours, theirs = map(statistics.median, times)
        yield [
            "Restart with a million durable 1 KiB items",
            f"{ours:.1f} s, Redis {theirs:.1f} s; {verdict(theirs / ours, 1)}",
        ]
        yield ["Its peak memory, over what it ran in", verdict(peers[0].peak_memory() / ran_in, 1.1, at_most=True)]
    finally:
        for peer in peers:
            peer.stop()


def snapshot(folder: str) -> Rows:
    limit, flags = 1536 * MIB, ("--state-dir", f"{folder}/snapshots", "--snapshot-interval", "0")
    with watched(limit, *flags) as (session, client, report):
        _fill(client, MILLION)
        times = []
        for _ in range(2):
            began = time.perf_counter()
            session.snapshot()
            times.append(time.perf_counter() - began)
            _fill(client, 1000)
        yield [
            "A snapshot of a million 1 KiB items, and the next",
            f"{times[0]:.1f} s and {times[1]:.2f} s; {report()}",
        ]


def _drop_cache(folder: str) -> None:
    os.sync()
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError), open(f"{parent}/{name}", "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _disk_speed(folder: str, size: int) -> float:
    with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:
        block = bytearray(os.urandom(MIB))
        for _ in range(size // MIB):
            file.write(block)
        _drop_cache(folder)
        began = time.perf_counter()
        for offset in range(0, size, MIB):
            os.preadv(file.fileno(), [block], offset)
        return size / (time.perf_counter() - began)


def spill(folder: str) -> Rows:
    limit = 256 * MIB
    for durable in (False, True):
        flag = "--state-dir" if durable else "--spill-dir"
        with watched(limit, flag, f"{folder}/spill{durable}") as (session, client, report):
            staging = session.staging_map(shared_name=THERE, spill=True, durable=durable)
            _fill(client, count := 10 * limit // 2**10)
            disk = _disk_speed(folder, 4 * limit)
            began = time.perf_counter()
            for first in range(0, count, 4096):
                batch = staging.pop_batch(4096)
                assert batch.keys[0] == first and np.ptp(batch.data["x"][:, 0]) == 0
            speed = 10 * limit / (time.perf_counter() - began)
            measured = f"{speed / MIB:,.0f} MiB/s, the disk {disk / MIB:,.0f}; {verdict(speed / disk, 0.5)}; {report()}"
            yield [f"Draining a {'durable ' * durable}map of 10 times the limit, from a cold cache", measured]


def main() -> None:
    parts = {part.__name__: part for part in (puts, restart, snapshot, spill)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default=".", help="a folder on the disk to measure")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options, rows = parser.parse_args(), []
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.dir) as folder:
            rows += parts[name](folder)
    print(table(["What", "Measured"], rows))


if __name__ == "__main__":
    main()
