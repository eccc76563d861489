"""The timed cases. Each starts from ordinary arrays, and ends when every element of the result has been checked."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from peers.base import BACK, CHAIN_NODES, LOOP_STEPS, THERE, Array, Client, Item, Peer, Step
from workers import Worker

BATCH_ROWS = 256
SMALL, FIELDS, VARYING, MEDIUM, LARGE = "1 KiB", "five small fields", "about 1 KiB, 200 shapes", "1 MiB", "64 MiB"
BATCH = "256 rows of 1 KiB"
HAND_OVERS = SMALL, FIELDS, VARYING, MEDIUM, LARGE, BATCH
_BULK_BYTES = 2**30


def vector(size: int) -> Array:
    return np.random.default_rng(size).random(size // 4, np.float32)


def checksum(item: Item) -> int:
    return sum([int(np.add.reduce(field.view(np.uint32), None, np.uint32)) for field in item.values()])


@functools.cache
def items_of(case: str) -> list[tuple[Item, int]]:
    """To be sent in turn, each with its checksum."""
    if case == FIELDS:
        small = {"obs": vector(192), "action": np.ones(1, np.int64), "reward": vector(4), "done": vector(4)}
        items = [small | {"next": vector(192)}]
    elif case == BATCH:
        items = [{"x": np.tile(vector(2**10), (BATCH_ROWS, 1))}]
    else:
        sizes = range(624, 1424, 4) if case == VARYING else [{SMALL: 2**10, MEDIUM: 2**20, LARGE: 2**26}[case]]
        items = [{"x": vector(size)} for size in sizes]
    return [(item, checksum(item)) for item in items]


def _receive(case: str, queue: str, like: Item, expected: int) -> Iterator[Step]:
    if case != BATCH:
        yield (step := Step("pop", queue, like))
        assert checksum(step.result) == expected
        return
    rows = like["x"]
    while len(rows):
        yield (step := Step("pop_batch", queue, {"x": rows}))
        got = step.result["x"]
        assert checksum({"x": got}) == len(got) * items_of(SMALL)[0][1] % 2**32
        rows = rows[len(got) :]


def _echo(client: Client, case: str, count: int) -> Callable[[], None]:
    def steps() -> Iterator[Step]:
        for item, expected in itertools.islice(itertools.cycle(items_of(case)), count):
            yield from _receive(case, THERE, item, expected)
            yield Step("put_batch" if case == BATCH else "put", BACK, item)

    items_of(case)
    return lambda: client.exchange(steps())


def hand_over(case: str, peer: Peer, client: Client, echo: Worker, count: int) -> list[float]:
    """Seconds one way to a consumer that waits: half of a round trip through another process."""
    times = []

    def steps() -> Iterator[Step]:
        for item, expected in itertools.islice(itertools.cycle(items_of(case)), count + 1):
            start = time.perf_counter()
            yield Step("put_batch" if case == BATCH else "put", THERE, item)
            yield from _receive(case, BACK, item, expected)
            times.append((time.perf_counter() - start) / 2)

    echo.prepare(peer, _echo, case, count + 1)
    echo.start()
    client.exchange(steps())
    echo.result()
    return times[1:]  # the first follows another system's turn


class Flow(NamedTuple):
    """Items of 1 KiB from some processes to others, as fast as they go."""

    name: str
    producers: int
    consumers: int
    sent_as: str
    received_as: str


CROWD = Flow("32 producers, 4 consumers", 32, 4, SMALL, SMALL)
BATCHED = Flow("4 producers, in batches", 4, 1, BATCH, BATCH)
SINGLES_IN = Flow("singles in, batches out", 1, 1, SMALL, BATCH)


def _produce(client: Client, case: str, count: int) -> Callable[[], None]:
    ((item, _),) = items_of(case)
    step, calls = (
        (Step("put_batch", THERE, item), count // BATCH_ROWS) if case == BATCH else (Step("put", THERE, item), count)
    )
    return lambda: client.exchange(itertools.repeat(step, calls))


def _consume(client: Client, case: str, count: int) -> Callable[[], None]:
    ((item, expected),) = items_of(case)
    calls = count // BATCH_ROWS if case == BATCH else count
    return lambda: client.exchange(step for _ in range(calls) for step in _receive(case, THERE, item, expected))


def flow(case: Flow, peer: Peer, workers: list[Worker], count: int) -> float:
    """Seconds for each item, of about `count`."""
    unit = BATCH_ROWS * min(case.producers, 4)
    count = max(1, count // unit) * unit
    for worker in workers[: case.producers]:
        worker.prepare(peer, _produce, case.sent_as, count // case.producers)
    for worker in workers[case.producers :]:
        worker.prepare(peer, _consume, case.received_as, count // case.consumers)
    start = time.perf_counter()
    for worker in reversed(workers):
        worker.start()
    for worker in workers:
        worker.result()
    return (time.perf_counter() - start) / count


_FOUR = np.arange(4, dtype=np.float32)
SMALL_RUN = "small run"
# The name of the graph, its input and its output.
RUNS = {
    SMALL_RUN: ("small", _FOUR, _FOUR + 1),
    "400-node chain": ("chain", _FOUR, _FOUR + CHAIN_NODES // 2),
    "1,000-step loop": ("loop", *[np.array(LOOP_STEPS, np.int32)] * 2),
}


def run_of(case: str, client: Client) -> Callable[[], None] | None:
    """None if its system runs no graphs."""
    name, value, expected = RUNS[case]
    function, wanted = client.graph(name), expected.tobytes()

    def once() -> None:
        assert function is not None and function(value).tobytes() == wanted

    return None if function is None else once


def sample(once: Callable[[], object], seconds: float) -> list[float]:
    """The time of each call, for about that long. The first is left out: it follows another system's turn."""
    once()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        once()
        times.append(time.perf_counter() - start)
    return times


def spaced(once: Callable[[], object]) -> float:
    """A millisecond after the last. Back to back, the many quick calls would hide the few that are held up."""
    time.sleep(0.001)
    start = time.perf_counter()
    once()
    return time.perf_counter() - start


@functools.cache
def _bulk() -> Item:
    return {"x": np.ones(_BULK_BYTES // 4, np.float32)}


def _transfer(client: Client) -> Callable[[], float]:
    item = _bulk()

    def there_and_back() -> float:
        start = time.perf_counter()
        client.put(THERE, item)
        assert client.pop(THERE, item)["x"].min() == 1
        return time.perf_counter() - start

    return there_and_back


def transfer(peer: Peer, worker: Worker, beside: Callable[[], Any] | None) -> tuple[float, list[float]]:
    """The seconds in which another process puts and pops 1 GiB, and those of the calls that are made meanwhile."""
    times = []
    worker.prepare(peer, _transfer)
    worker.start()
    while beside is not None and not worker.done():
        times.append(spaced(beside))
    return worker.result(), times
