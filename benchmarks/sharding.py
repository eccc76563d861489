"""What a cluster costs, on a Ray of two nodes on this machine. docs/scaling.md has the method and the figures."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import tensorsession as ts
from isolation import enter_own_network
from tensorsession._protocol.placement import shard_of_key, shard_of_map

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.ray_nodes import ENVIRONMENT, HEAD, Nodes, cluster
from support.shards import name_on

ITEM = np.arange(256, dtype=np.float32)
BATCH = 100
SHARD_COUNTS = 1, 2, 4


def table(headings: Sequence[str], rows: dict[str, Sequence[str]]) -> None:
    print(f"\n| {' | '.join(headings)} |\n|---{'|--:' * (len(headings) - 1)}|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def cpu_seconds(pids: Sequence[int]) -> np.ndarray[Any, Any]:
    return np.array([sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids])


# Each of these moves some items through a partitioned map, and says how many.
def by_key(session: ts.Session, staging: ts.StagingMap, serial: int) -> int:
    staging.put(serial, ITEM)
    assert staging.pop(serial)[1][-1] == ITEM[-1]
    return 1


def any_key(session: ts.Session, staging: ts.StagingMap, serial: int) -> int:
    staging.put(None, ITEM)
    assert staging.pop()[1][-1] == ITEM[-1]
    return 1


def in_batches(session: ts.Session, staging: ts.StagingMap, serial: int) -> int:
    staging.put_many([(None, ITEM)] * BATCH)
    return len(staging.pop_many(BATCH))


def to_a_waiting_consumer(session: ts.Session, staging: ts.StagingMap, serial: int) -> int:
    waiting = session.submit(staging.pop)
    time.sleep(0.02)
    staging.put(None, ITEM)
    assert waiting.result()[1][-1] == ITEM[-1]
    return 1


# With each, how many items lie in the map meanwhile.
WORK: dict[str, tuple[Callable[[ts.Session, ts.StagingMap, int], int], int]] = {
    "By key": (by_key, 0),
    "Any key, with a backlog": (any_key, 1000),
    f"Batches of {BATCH}, with a backlog": (in_batches, 4000),
    "To a consumer that waits on an empty map": (to_a_waiting_consumer, 0),
}


def cpu_per_item(shards: list[dict[str, Any]], name: str, seconds: float) -> np.ndarray[Any, Any]:
    """Each shard's microseconds, for each item that passes through the cluster."""
    (work, backlog), pids = WORK[name], [shard["pid"] for shard in shards]
    with ts.connect(shards[0]["address"], transport="stream") as session:
        staging = session.staging_map(shared_name="work", partitioned=True)
        for _ in range(backlog // 50):
            staging.put_many([(None, ITEM)] * 50)
        for serial in range(8):
            work(session, staging, -1 - serial)
        before, began, items = cpu_seconds(pids), time.monotonic(), 0
        while time.monotonic() - began < seconds:
            items += work(session, staging, items)
        spent = cpu_seconds(pids) - before
        staging.delete()
    return spent / items * 1e6


def forwarding(shards: list[dict[str, Any]], seconds: float) -> None:
    """Plain unary calls on a map of shard 1's, sent there and to shard 0 by turns."""
    rows = {}
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(ts.connect(shards[n]["address"], transport="unary")) for n in (1, 0)]
        maps = [session.staging_map(shared_name=name_on(1, len(shards))) for session in sessions]
        for name, item in (("1 KiB", ITEM), ("1 MiB", np.tile(ITEM, 1024))):
            times: list[list[float]] = [[], []]
            before, began = cpu_seconds([shards[0]["pid"]]), time.monotonic()
            while time.monotonic() - began < 2 * seconds:
                for staging, taken in zip(maps, times, strict=True):
                    start = time.perf_counter()
                    assert staging.pop(staging.put(None, item))[1][-1] == item[-1]
                    taken.append(time.perf_counter() - start)
            spent = (cpu_seconds([shards[0]["pid"]]) - before)[0] / len(times[1])
            direct, passed_on = map(statistics.median, times)
            figures = direct * 1e3, passed_on * 1e3, passed_on / direct, spent * 1e3
            rows[name] = [f"{figure:.1f}" for figure in figures]
    table(["Put and pop", "To the owner, ms", "Through another shard, ms", "Ratio", "That shard's CPU, ms"], rows)


def balance() -> None:
    chance = np.random.default_rng(0)
    placings: dict[str, Callable[[int], list[int]]] = {
        "100,000 keys in a row": lambda count: [shard_of_key(key, count) for key in range(100_000)],
        "100,000 keys, 100 apart": lambda count: [shard_of_key(key * 100, count) for key in range(100_000)],
        "100,000 random keys": lambda count: [shard_of_key(int(k), count) for k in chance.integers(2**62, size=10**5)],
        "1,000 whole maps": lambda count: [shard_of_map("", f"map{number}", count) for number in range(1000)],
    }
    counts = 2, 4, 100
    rows = {
        name: [
            f"{max(Counter(placed).values()) * count / len(placed):.2f}"
            for count in counts
            for placed in [place(count)]
        ]
        for name, place in placings.items()
    }
    table(["Fullest shard over the mean", *[f"{count} shards" for count in counts]], rows)


def recovery(nodes: Nodes, address: str, count: int) -> None:
    def seconds_after(fault: Callable[[psutil.Process], None]) -> str:
        server = psutil.Process(cluster("status", "--address", HEAD)["shards"][1]["pid"])
        size = staging.size()
        began = time.monotonic()
        fault(server)
        assert staging.size() == size
        return f"{time.monotonic() - began:.1f}"

    with ts.connect(address, transport="stream", reconnect_timeout=None) as session:
        staging = session.staging_map(shared_name=name_on(1, count), durable=True)
        rows = {"Its server is killed; it holds nothing": [seconds_after(psutil.Process.kill)]}
        for _ in range(100):
            staging.put_many([(None, ITEM)] * 1000)
        rows["The same, with 100,000 durable items of 1 KiB"] = [seconds_after(psutil.Process.kill)]
        staging.clear()
        rows["Its node is killed; it holds nothing"] = [seconds_after(nodes.kill_node_of)]
    table(["A shard answers again", "Seconds"], rows)


@contextlib.contextmanager
def running(count: int) -> Iterator[list[dict[str, Any]]]:
    with tempfile.TemporaryDirectory() as state:
        flags = "--listen", "0.0.0.0:0", "--allow-unauthenticated", "--state-dir", state, "--snapshot-interval", "0"
        try:
            yield cluster("up", "--shards", count, "--address", HEAD, *flags)["shards"]
        finally:
            cluster("down", "--address", HEAD)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each figure")
    seconds = parser.parse_args().seconds
    os.environ.update({name: value for name, value in ENVIRONMENT.items() if "health" not in name})
    rows: dict[str, list[str]] = {name: [] for name in WORK}
    with contextlib.closing(Nodes()) as nodes:
        nodes.add(None, None)
        for count in SHARD_COUNTS:
            with running(count) as shards:
                for name, cells in rows.items():
                    each = cpu_per_item(shards, name, seconds)
                    cells.append(f"{each.sum():,.0f}" + f" ({', '.join(f'{one:,.0f}' for one in each)})" * (count > 1))
                if count == SHARD_COUNTS[-1]:
                    table(["CPU µs an item: all shards (each)", "1 shard", "2 shards", "4 shards"], rows)
                    server = psutil.Process(shards[0]["pid"])
                    sizes = [each.memory_info().rss >> 20 for each in (server, server.parent())]
                    print("\nA shard's server takes {} MiB, and its actor {} MiB.".format(*sizes))
                    forwarding(shards, seconds)
                    recovery(nodes, shards[0]["address"], count)
    balance()


if __name__ == "__main__":
    enter_own_network()
    main()
