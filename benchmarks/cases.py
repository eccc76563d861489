"""The timed cases. Each starts from an ordinary array, and ends when every element of the result has been checked."""

from __future__ import annotations

import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from peers.base import CHAIN_NODES, LOOP_STEPS, Array, Client, Peer

PRODUCERS = 4
BATCH = 256
_BULK_BYTES = 2**30


class Case(NamedTuple):
    name: str
    # What to time for a client, or None if its system has no such thing.
    prepare: Callable[[Client], Callable[[], None] | None]


def vector(size: int) -> Array:
    return np.random.default_rng(size).random(size // 4, np.float32)


def checksum(array: Array) -> int:
    return int(np.bitwise_xor.reduce(array.view(np.uint64)))


def _round_trip(size: int, client: Client) -> Callable[[], None]:
    array = vector(size)
    expected = checksum(array)

    def once() -> None:
        client.stage(array)
        assert checksum(client.unstage()) == expected

    return once


def _graph(name: str, value: Array, expected: Array, client: Client) -> Callable[[], None] | None:
    function, wanted = client.graph(name), expected.tobytes()

    def once() -> None:
        assert function is not None and function(value).tobytes() == wanted

    return None if function is None else once


_FOUR = np.arange(4, dtype=np.float32)
CASES = [
    Case("small run", functools.partial(_graph, "small", _FOUR, _FOUR + 1)),
    Case("400-node chain", functools.partial(_graph, "chain", _FOUR, _FOUR + CHAIN_NODES // 2)),
    Case("1,000-step loop", functools.partial(_graph, "loop", *[np.array(LOOP_STEPS, np.int32)] * 2)),
    Case("stage + unstage, 1 KiB", functools.partial(_round_trip, 2**10)),
    Case("stage + unstage, 1 MiB", functools.partial(_round_trip, 2**20)),
    Case("stage + unstage, 64 MiB", functools.partial(_round_trip, 2**26)),
]


def sample(once: Callable[[], None], seconds: float) -> list[float]:
    """The time of each call, for about that long. The first is left out: it follows another system's turn."""
    once()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        once()
        times.append(time.perf_counter() - start)
    return times


def _produce(pipe: Any) -> None:
    connect = functools.cache(lambda kind, address: kind(*address))
    batch = [vector(2**10) for _ in range(BATCH)]
    while job := pipe.recv():
        kind, address, batches = job
        client = connect(kind, address)
        pipe.send("ready")
        pipe.recv()
        for _ in range(batches):
            client.stage_many(batch)
        pipe.send("done")


def _transfer(pipe: Any) -> None:
    array = np.ones(_BULK_BYTES // 4, np.float32)
    while job := pipe.recv():
        client = job[0](*job[1])
        pipe.send("ready")
        client.stage(array)
        assert client.unstage().sum(dtype=np.float64) == len(array)
        pipe.send("done")


@contextmanager
def _workers(work: Callable[[Any], None], count: int) -> Iterator[list[Any]]:
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(count)]
    processes = [context.Process(target=work, args=(theirs,)) for _, theirs in pipes]
    for process, (_, theirs) in zip(processes, pipes, strict=True):
        process.start()
        theirs.close()
    try:
        yield [ours for ours, _ in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextmanager
def throughput() -> Iterator[Callable[[Peer, Client, int], float]]:
    """Items a second from the producer processes to this one, for a number of batches from each."""
    expected = checksum(vector(2**10))

    def measure(peer: Peer, client: Client, batches: int) -> float:
        for pipe in pipes:
            pipe.send((peer.connect, peer.address, batches))
        for pipe in pipes:
            pipe.recv()
        start, left = time.perf_counter(), PRODUCERS * batches * BATCH
        for pipe in pipes:
            pipe.send("go")
        while left:
            items = client.unstage_many(min(left, BATCH))
            assert (np.bitwise_xor.reduce(np.array(items).view(np.uint64), axis=1) == expected).all()
            left -= len(items)
        elapsed = time.perf_counter() - start
        for pipe in pipes:
            pipe.recv()
        return PRODUCERS * batches * BATCH / elapsed

    with _workers(_produce, PRODUCERS) as pipes:
        yield measure


def beside_another_client(peer: Peer, once: Callable[[], None], rounds: int) -> list[float]:
    """The times of small calls while another process stages and unstages 1 GiB."""
    times: list[float] = []
    with _workers(_transfer, 1) as (pipe,):
        for _ in range(rounds):
            pipe.send((peer.connect, peer.address))
            pipe.recv()
            while not pipe.poll():
                times += _spaced(once)
            pipe.recv()
    return times


def beside_own_transfer(client: Any, once: Callable[[], None], rounds: int) -> list[float]:
    """The same, while the same connection carries the 1 GiB."""
    array, times = np.ones(_BULK_BYTES // 4, np.float32), []
    for _ in range(rounds):
        for call in ((client.map.put, None, array), (client.map.pop,)):
            future = client.session.submit(*call)
            while not future.done():
                times += _spaced(once)
        assert future.result()[1].sum(dtype=np.float64) == len(array)
    return times


def _spaced(once: Callable[[], None]) -> list[float]:
    # A millisecond apart. Back to back, the many quick calls would hide the few that a transfer holds up.
    time.sleep(0.001)
    start = time.perf_counter()
    once()
    return [time.perf_counter() - start]
