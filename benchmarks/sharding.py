"""What a cluster costs, with all of its shards on this machine. docs/performance.md has the method and the figures."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import tensorsession as ts
from isolation import enter_own_network

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.ray_nodes import ENVIRONMENT, Nodes, cluster
from support.shards import RunningShards, name_on

ITEM = np.arange(256, dtype=np.float32)
BATCH = np.tile(ITEM, (256, 1))
SHARD_COUNTS = 1, 2, 8
ROUNDS = 5
# Each kind of work: the rows of a put, whether it has a key, how many items lie in the map meanwhile, and the seconds
# for which the producer pauses.
WORK = {
    "Single items, to a consumer that waits": (1, False, 0, 0.001),
    "The same, with keys": (1, True, 0, 0.001),
    "Batches of 256, to a consumer that waits": (len(BATCH), False, 0, 0.002),
    "Single items, from a backlog": (1, False, 4096, 0),
    "Batches of 256, from a backlog": (len(BATCH), False, 16_384, 0),
}


def table(headings: Sequence[str], rows: dict[str, Sequence[str]]) -> None:
    print(f"\n| {' | '.join(headings)} |\n|---{'|--:' * (len(headings) - 1)}|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def cpu_seconds(pids: Sequence[int]) -> float:
    """Of all their threads. It is the scheduler's own count, as the usual one is in ticks."""
    threads = [path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def pop(staging: ts.StagingMap, rows: int) -> None:
    assert (staging.pop()[1] if rows == 1 else staging.pop_batch(rows).data[-1])[-1] == ITEM[-1]


def consume(target: str, name: str, rows: int) -> None:
    with ts.connect(target, transport="tcp") as session, contextlib.suppress(ts.errors.OutOfRange):
        staging = session.staging_map(shared_name=name)
        while True:
            pop(staging, rows)


def cpu_per_item(shards: RunningShards, work: str, seconds: float) -> float:
    """The microseconds that all shards together spend on an item of a partitioned map."""
    (rows, has_keys, backlog, pause), pids = WORK[work], [each.process.pid for each in shards.servers]
    keys = itertools.count() if has_keys else itertools.repeat(None)

    def step() -> None:
        staging.put(next(keys), ITEM) if rows == 1 else staging.put_batch(BATCH)
        pop(staging, rows) if backlog else time.sleep(pause)

    with ts.connect(shards.target, transport="tcp") as session:
        staging = session.staging_map(shared_name=work, partitioned=True)
        consumer = multiprocessing.get_context("forkserver").Process(target=consume, args=(shards.target, work, rows))
        for _ in range(backlog // len(BATCH)):
            staging.put_batch(BATCH)
        if not backlog:
            consumer.start()
            while not staging.stats().waiting_consumers:
                time.sleep(0.01)
        for _ in range(50):
            step()
        before, began, items = cpu_seconds(pids), time.monotonic(), 0
        while time.monotonic() - began < seconds:
            step()
            items += rows
        spent = cpu_seconds(pids) - before
        if not backlog:
            staging.close()
            consumer.join()
            assert consumer.exitcode == 0
        staging.delete()
    return spent / items * 1e6


@contextlib.contextmanager
def running(count: int, state_dir: str | None = None) -> Iterator[RunningShards]:
    """With no Ray, which takes no part in a call."""
    shards = RunningShards(count, state_dir=state_dir)
    try:
        yield shards
    finally:
        shards.stop()


def hand_over(seconds: float) -> None:
    multiprocessing.set_forkserver_preload(["__main__"])
    rows: dict[str, Sequence[str]] = {}
    with contextlib.ExitStack() as stack:
        clusters = [stack.enter_context(running(count)) for count in SHARD_COUNTS]
        for work in WORK:
            rounds = [[cpu_per_item(shards, work, seconds / ROUNDS) for shards in clusters] for _ in range(ROUNDS)]
            costs = np.median(rounds, axis=0)
            rows[work] = [*(f"{cost:.{int(cost < 20)}f}" for cost in costs), f"{costs[-1] / costs[0]:.2f}"]
        table(["CPU µs an item, over all shards", "1 shard", "2 shards", "8 shards", "8 against 1"], rows)
        forwarding(clusters[1], seconds / 2)


def forwarding(shards: RunningShards, seconds: float) -> None:
    """Plain unary calls on a map of shard 1's, sent there and to shard 0 by turns."""
    rows = {}
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(ts.connect(shards.servers[n].target, transport="unary")) for n in (1, 0)]
        maps = [session.staging_map(shared_name=name_on(1, shards.count())) for session in sessions]
        for name, item in (("1 KiB", ITEM), ("1 MiB", np.tile(ITEM, 1024))):
            times: list[list[float]] = [[], []]
            before, began = cpu_seconds([shards.process.pid]), time.monotonic()
            while time.monotonic() - began < 2 * seconds:
                for staging, taken in zip(maps, times, strict=True):
                    start = time.perf_counter()
                    assert staging.pop(staging.put(None, item))[1][-1] == item[-1]
                    taken.append(time.perf_counter() - start)
            spent = (cpu_seconds([shards.process.pid]) - before) / len(times[1])
            direct, passed_on = map(statistics.median, times)
            figures = direct * 1e3, passed_on * 1e3, passed_on / direct, spent * 1e3
            rows[name] = [f"{figure:.1f}" for figure in figures]
    table(["Put and pop", "To the owner, ms", "Through another shard, ms", "Ratio", "That shard's CPU, ms"], rows)


def resizing(seconds: float) -> None:
    """A client looks at the size of the map all the while."""

    def look() -> None:
        while not done.wait(0.005):
            began = time.monotonic()
            assert staging.size() == items
            waits.append(time.monotonic() - began)

    rows: dict[str, Sequence[str]] = {}
    with tempfile.TemporaryDirectory() as state, running(2, state) as shards, ts.connect(shards.target) as session:
        staging = session.staging_map(shared_name="resized", partitioned=True, durable=True)
        items = sum(len(staging.put_batch(BATCH)) for _ in range(400))
        for name, count in (("From 2 shards to 4", 4), ("From 4 to 3", 3)):
            done, waits, began = threading.Event(), list[float](), time.monotonic()
            (client := threading.Thread(target=look)).start()
            shards.resize(count)
            rows[name] = [f"{time.monotonic() - began:.1f}"]
            done.set()
            client.join()
            rows[name] = [*rows[name], f"{max(waits):.1f}"]
    table([f"A resize with {items:,} durable items of 1 KiB", "Seconds", "The longest that a call waited"], rows)


def recovery(seconds: float) -> None:
    """On a Ray with its default health checks, whose nodes each have a network namespace."""

    def seconds_after(fault: Callable[[psutil.Process], Any]) -> list[str]:
        server = psutil.Process(cluster("status", *on_ray)["shards"][1]["pid"])
        size, began = staging.size(), time.monotonic()
        fault(server)
        assert staging.size() == size
        return [f"{time.monotonic() - began:.1f}"]

    os.environ.update({name: value for name, value in ENVIRONMENT.items() if "health" not in name})
    with contextlib.closing(Nodes(bridged=True)) as nodes, tempfile.TemporaryDirectory() as state:
        nodes.add(None, None)
        on_ray, flags = ("--address", nodes.head), ("--listen", "0.0.0.0:0", "--allow-unauthenticated")
        first = cluster("up", "--shards", 2, "--state-dir", state, *on_ray, *flags)["shards"][0]
        server = psutil.Process(first["pid"])
        sizes = [each.memory_info().rss >> 20 for each in (server, server.parents()[1])]
        print("\nA shard's server takes {} MiB, and its actor {} MiB.".format(*sizes))
        with ts.connect(first["address"], transport="tcp") as session:
            staging = session.staging_map(shared_name=name_on(1, 2), durable=True)
            for _ in range(400):
                staging.put_batch(BATCH)
            rows: dict[str, Sequence[str]] = {"Its server is killed": seconds_after(psutil.Process.kill)}
            rows["Its node falls silent"] = seconds_after(nodes.kill_node_of)
        cluster("down", *on_ray)
    table(["Until a shard with 100 MiB of durable items answers again", "Seconds"], rows)


PARTS = {"hand-over": hand_over, "resizing": resizing, "recovery": recovery}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each figure")
    parser.add_argument("--only", choices=PARTS, action="append")
    arguments = parser.parse_args()
    for name in arguments.only or PARTS:
        PARTS[name](arguments.seconds)


if __name__ == "__main__":
    enter_own_network()
    main()
