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
from peers.ours import Ours
from report import milliseconds, table
from tensorsession.v1 import service_pb2_grpc, session_pb2

MIB, GIB = 2**20, 2**30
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
    """Stage and unstage of 1 KiB in the second session's server, over that in the first's."""
    array, maps = cases.vector(2**10), [session.staging_map(shared_name="items") for session in sessions]
    times: list[list[float]] = [[], []]
    for _ in range(20):
        for staging, own in zip(maps, times, strict=True):
            own += cases.sample(lambda staging=staging: (staging.put(None, array), staging.pop()), 0.1)
    (base, base_p99), (median, p99) = (np.percentile(own, [50, 99]) for own in times)
    return f"median {median / base:.2f} times; p99 {milliseconds(p99)} ms against {milliseconds(base_p99)} ms"


def fill(session: ts.Session, count: int, size: int) -> None:
    staging, batch = session.staging_map(shared_name="items"), [(None, cases.vector(size))] * min(count, 2**22 // size)
    for done in range(0, count, len(batch)):
        staging.put_many(batch[: count - done])


def cleared(peer: Ours, session: ts.Session) -> str:
    before, began = resident(peer), time.perf_counter()
    clearing, times = session.submit(session.map_clear, shared_name="items"), [began]
    while not clearing.done():
        session.stats()
        times.append(time.perf_counter())
    clearing.result()
    took, longest = time.perf_counter() - began, max(np.diff(times), default=0)
    time.sleep(2)
    memory = f"{before}, then {resident(peer)} two seconds after"
    return f"{memory}; the clear took {took:.2f} s, and held up other calls for {longest:.2f} s at most"


def scale() -> Rows:
    with server() as (_, small), server() as (peer, large):
        fill(small, 10, 2**10)
        fill(large, 10**6, 2**10)
        yield ["Stage + unstage with a million items held, against ten", in_turns(small, large)]
        yield ["Descriptors open with those held", str(peer.processes()[0].num_fds())]
        yield ["Memory around `map_clear` of a million 1 KiB items", cleared(peer, large)]
        fill(large, 2**10, MIB)
        yield ["Memory around `map_clear` of 1,024 1 MiB items", cleared(peer, large)]
        fill(large, 10, 2**10)
        for session, count in ((small, 9), (large, 999)):
            with grpc.insecure_channel(session.target, [("grpc.enable_http_proxy", 0)]) as channel:
                for _ in range(count):
                    service_pb2_grpc.SessionServiceStub(channel).CreateSession(session_pb2.CreateSessionRequest())
        yield ["Stage + unstage with 1,000 sessions, against ten", in_turns(small, large)]


def guards() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--token-file", f"{folder}/tokens", "--anonymous-tenant", "a", "--metrics-listen", "127.0.0.1:0"
        flags += "--max-tenant-memory", "8GiB", "--max-session-memory", "4GiB", "--max-run-time", "1h"
        with open(f"{folder}/tokens", "w") as tokens:
            tokens.write(f"a {'0123456789abcdef' * 2}\n")
        for transport in ("local", "stream"):
            with server(transport=transport) as (_, plain), server(*flags, transport=transport) as (_, guarded):
                yield [f"Stage + unstage with tenants, limits and metrics on, {transport}", in_turns(plain, guarded)]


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

    for transport in ("stream", "local"):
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
    parts = {part.__name__: part for part in (start, rounds, scale, guards, huge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="`huge` needs 11 GiB of memory")
    print(table(["What", "Measured"], (row for name in parser.parse_args().only for row in parts[name]())))


if __name__ == "__main__":
    main()
