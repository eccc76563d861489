"""How the server starts, what memory it takes, and whether its calls slow as it fills."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import grpc
import numpy as np

import cases
import tensorsession as ts
from peers.base import Item
from peers.ours import Ours
from report import milliseconds, table, verdict
from tensorsession.v1 import service_pb2_grpc, session_pb2

MIB, GIB, MILLION = 2**20, 2**30, 10**6
Rows = Iterator[list[str]]


@contextlib.contextmanager
def server(*flags: str, transport: str = "local") -> Iterator[tuple[Ours, ts.Session]]:
    peer = Ours(transport, *flags)
    try:
        with ts.connect(peer.address[0], transport=peer.address[1]) as session:
            yield peer, session
    finally:
        peer.stop()


def resident(peer: Ours) -> str:
    return f"{peer.processes()[0].memory_info().rss / MIB:,.1f} MiB"


def start() -> Rows:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        with server() as (peer, _):
            times.append(time.perf_counter() - began)
            idle = resident(peer)
    yield ["From launch to a session, median of 5", f"{np.median(times):.2f} s"]
    yield ["Idle memory", idle]


def rounds() -> Rows:
    with server() as (peer, session):
        x, array, readings = ts.placeholder("float32"), cases.vector(2**14), []
        total = ts.ops.sum(x * 2)
        for count in (1000, 10_000):
            for _ in range(count):
                handle = session.put(array)
                session.run([total], {x: handle})
                session.delete_session_tensor(handle)
            readings.append(resident(peer))
        yield ["Memory before and after 10,000 rounds of put, run and delete", " and ".join(readings)]


def in_turns(*sessions: ts.Session) -> str:
    """Put and pop of 1 KiB in the second session's server, over that in the first's."""
    array, maps = {"x": cases.vector(2**10)}, [session.staging_map(shared_name="items") for session in sessions]
    times: list[list[float]] = [[], []]
    for _ in range(20):
        for staging, own in zip(maps, times, strict=True):
            own += cases.sample(lambda staging=staging: (staging.put(None, array), staging.pop()), 0.1)
    (base, base_p99), (median, p99) = (np.percentile(own, [50, 99]) for own in times)
    return f"median {median / base:.2f} times; p99 {milliseconds(p99)} ms against {milliseconds(base_p99)} ms"


def grown(peer: Ours) -> int:
    """Resident bytes, once the server has had time to hand back what it freed."""
    time.sleep(2)
    return int(peer.processes()[0].memory_info().rss)


def fill(session: ts.Session, count: int, item: Item) -> ts.StagingMap:
    staging = session.staging_map(shared_name="items")
    batch = {name: np.repeat(field[None], cases.BATCH_ROWS, 0) for name, field in item.items()}
    for done in range(0, count, cases.BATCH_ROWS):
        staging.put_batch({name: column[: count - done] for name, column in batch.items()})
    return staging


def held() -> Rows:
    ((small, _),), ((fields, _),) = cases.items_of(cases.SMALL), cases.items_of(cases.FIELDS)
    with server() as (peer, session):
        idle, staging = grown(peer), fill(session, MILLION, small)
        yield [
            "A million 1 KiB items in batches, over their bytes",
            verdict((grown(peer) - idle) / (MILLION * 2**10), 1.15, at_most=True),
        ]
        for key in range(MILLION):
            if key % 100:
                staging.pop(key)
        left = (grown(peer) - idle) / (MILLION // 100 * 2**10)
        yield ["After popping 99 of each 100 by key, over what is left", verdict(left, 3, at_most=True)]
    with server() as (peer, session):
        idle, staging = grown(peer), session.staging_map(shared_name="items")
        for _ in range(MILLION):
            staging.put(None, small)
        yield ["The same million put singly", verdict((grown(peer) - idle) / (MILLION * 2**10), 1.3, at_most=True)]
    with server() as (peer, session):
        idle, staging = grown(peer), fill(session, MILLION, fields)
        overhead = (grown(peer) - idle - staging.stats().held_bytes) / MILLION
        yield ["Bytes of overhead for a five-field item in batches", verdict(overhead, 100, at_most=True)]


def cleared() -> Rows:
    ((fields, _),) = cases.items_of(cases.FIELDS)
    with server() as (peer, session), ts.connect(session.target) as other:
        probe, _ = other.staging_map(), fill(session, 10 * MILLION, fields)
        before, began, times = resident(peer), time.perf_counter(), []
        clearing = session.submit(session.map_clear, shared_name="items")
        while not clearing.done():
            times.append(cases.spaced(probe.size))
        took, end = time.perf_counter() - began, time.perf_counter() + 3
        while time.perf_counter() < end:  # in which the memory goes back to the system
            times.append(cases.spaced(probe.size))
        assert clearing.result().dropped_items == 10 * MILLION
        yield ["Clearing 10 million five-field items", f"{took:.1f} s; memory falls from {before} to {resident(peer)}"]
        yield ["The longest wait of another call meanwhile, in ms", verdict(1000 * max(times), 50, at_most=True)]


def scale() -> Rows:
    ((item, _),) = cases.items_of(cases.SMALL)
    with server() as (_, small), server() as (_, large):
        fill(small, 10, item)
        fill(large, MILLION, item)
        yield ["Put and pop with a million items held, against ten", in_turns(small, large)]
        large.map_clear(shared_name="items")
        fill(large, 10, item)
        for session, count in ((small, 9), (large, 999)):
            with grpc.insecure_channel(session.target, [("grpc.enable_http_proxy", 0)]) as channel:
                for _ in range(count):
                    service_pb2_grpc.SessionServiceStub(channel).CreateSession(session_pb2.CreateSessionRequest())
        yield ["Put and pop with 1,000 sessions, against ten", in_turns(small, large)]


def guards() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--token-file", f"{folder}/tokens", "--anonymous-tenant", "a", "--metrics-listen", "127.0.0.1:0"
        flags += "--max-tenant-memory", "8GiB", "--max-session-memory", "4GiB", "--max-run-time", "1h"
        with open(f"{folder}/tokens", "w") as tokens:
            tokens.write(f"a {'0123456789abcdef' * 2}\n")
        for transport in ("local", "tcp"):
            with server(transport=transport) as (_, plain), server(*flags, transport=transport) as (_, guarded):
                yield [f"Put and pop with tenants, limits and metrics on, {transport}", in_turns(plain, guarded)]


def _huge_put(target: str, session_id: str, transport: str, size: int) -> tuple[str, float, int]:
    with ts.connect(target, session_id=session_id, transport=transport) as session:
        tensor = np.full(size, 7, np.uint8)
        began = time.perf_counter()
        return session.put(tensor).export(), time.perf_counter() - began, _own_peak()


def _huge_get(target: str, session_id: str, transport: str, handle: str) -> tuple[float, int]:
    with ts.connect(target, session_id=session_id, transport=transport) as session:
        began = time.perf_counter()
        array = session.get(handle)
        assert array.min() == array.max() == 7
        return time.perf_counter() - began, _own_peak()


def _own_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def huge() -> Rows:
    size = 5 * GIB

    def in_new_process(*call: Any) -> Any:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(*call).result()

    for transport in ("tcp", "local"):
        with server(transport=transport) as (peer, session):
            handle, *put = in_new_process(_huge_put, session.target, session.id, transport, size)
            session.run([ts.ops.max(session.handle(handle))])  # so that a memory file counts as the server's
            get = in_new_process(_huge_get, session.target, session.id, transport, handle)
            sides = [
                f"{name} {took:.1f} s, client's peak {peak / size:.2f}"
                for name, (took, peak) in (("put", put), ("get", get))
            ]
            yield [
                f"5 GiB, {transport}; memory as a multiple of it",
                f"{'; '.join(sides)}; server's peak {peer.peak_memory() / size:.2f}",
            ]


def main() -> None:
    parts = {part.__name__: part for part in (start, rounds, held, cleared, scale, guards, huge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="`huge` needs 11 GiB of memory")
    print(table(["What", "Measured"], (row for name in parser.parse_args().only for row in parts[name]())))


if __name__ == "__main__":
    main()
