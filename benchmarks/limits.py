"""Hard loads on a server under a memory limit: its peak memory, and the longest wait of another client."""

from __future__ import annotations

import argparse
import contextlib
import threading
from collections.abc import Callable, Iterator

import grpc
import numpy as np

import tensorsession as ts
from probe import MIB, watched
from report import table
from tensorsession.v1 import graph_pb2, service_pb2_grpc, session_pb2


def _unary(session: ts.Session) -> service_pb2_grpc.SessionServiceStub:
    return service_pb2_grpc.SessionServiceStub(
        grpc.insecure_channel(session.target, [("grpc.max_receive_message_length", -1)])
    )


def unary_readers(session: ts.Session) -> None:
    """24 unary readers of one 32 MiB tensor"""
    request = session_pb2.GetTensorRequest(
        session_id=session.id, handle=(kept := session.put(np.ones(32 * MIB, "u1")))._name
    )
    for reply in [_unary(session).GetTensor.future(request) for _ in range(24)]:
        assert len(reply.result().tensor.tensor_content) == 32 * MIB
    del kept


def repeated_fetch(session: ts.Session) -> None:
    """One run that fetches a 32 MiB handle 32 times"""
    x = ts.placeholder("uint8")
    with contextlib.suppress(ts.errors.ResourceExhausted):
        session.run([x] * 32, {x: session.put(np.ones(32 * MIB, "u1"))})


def waiters(session: ts.Session) -> None:
    """20,000 blocked pops"""
    results, refused = session.staging_map(), threading.Event()
    for key in range(20_000):
        session.submit(results.pop, key).add_done_callback(lambda _: refused.set())
    refused.wait()
    session.stats()


def short_strings(session: ts.Session) -> None:
    """Two million short strings, put and got"""
    assert session.get(session.put(np.full(2_000_000, b"word", object)))[-1] == b"word"


def empty_strings(session: ts.Session) -> None:
    """30 million empty strings, which are refused"""
    with contextlib.suppress(ts.errors.ResourceExhausted):
        session.put(np.full(30_000_000, b"", object))


def _round_trip(session: ts.Session, items: list[tuple[int, object]]) -> None:
    staging = session.staging_map()
    staging.put_many(items)
    assert len(staging.peek_many([key for key, _ in items])) == len(staging.pop_many(len(items))) == len(items)


def alike_items(session: ts.Session) -> None:
    """300,000 items that are alike, put, peeked at and popped in one call each"""
    _round_trip(session, [(key, np.float32(key)) for key in range(300_000)])


def unlike_items(session: ts.Session) -> None:
    """The same with items of seven lengths"""
    _round_trip(session, [(key, np.zeros(key % 7, np.float32)) for key in range(300_000)])


def large_graph(session: ts.Session) -> None:
    """A graph of 100,000 nodes, run three times"""
    graph = graph_pb2.GraphDef()
    graph.node.add(name="0", op="Placeholder").attr["dtype"].type = 1
    for number in range(1, 100_000):
        graph.node.add(name=str(number), op="Neg", input=[str(number - 1)])
    session.extend(graph)
    for fetch in ["99999"] * 3 + ["19999"] * 3:
        assert session.run([fetch], {"0": np.float32(1)}).outputs[0] == -1


def backlog(session: ts.Session) -> None:
    """200 queued products of 1000 by 1000 matrices"""
    x = ts.placeholder("float32", (None, None))
    total, matrix = ts.ops.sum(x @ x), session.put(np.ones((1000, 1000), np.float32))
    for run in [session.submit(session.run, [total], {x: matrix}) for _ in range(200)]:
        run.result()


# With the memory limit of each, in MiB.
LOADS: dict[Callable[[ts.Session], None], int] = {
    unary_readers: 128,
    repeated_fetch: 128,
    waiters: 32,
    short_strings: 512,
    empty_strings: 512,
    alike_items: 512,
    unlike_items: 512,
    large_graph: 512,
    backlog: 512,
}


def measured(names: list[str], transport: str) -> Iterator[list[str]]:
    for load, limit in LOADS.items():
        if load.__name__ in names:
            with watched(limit * MIB, transport=transport) as (session, _, report):
                load(session)
                yield [str(load.__doc__), f"{limit} MiB", report()]


def main() -> None:
    names = [load.__name__ for load in LOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--transport", default="local", choices=["local", "tcp", "stream", "unary"])
    options = parser.parse_args()
    print(table(["Load", "Limit", "Measured"], list(measured(options.only, options.transport))))


if __name__ == "__main__":
    main()
