"""Processes that act as other clients of the systems."""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from peers.base import Peer


class Worker:
    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe

    def prepare(self, peer: Peer, job: Callable[..., Callable[[], object]], *arguments: Any) -> None:
        """`job` gets a client and the arguments, and gives the work that `start` begins."""
        self._pipe.send((peer.name, job, arguments))
        self._pipe.recv()

    def start(self) -> None:
        self._pipe.send("go")

    def done(self) -> bool:
        return bool(self._pipe.poll())

    def result(self) -> Any:
        return self._pipe.recv()


def _work(pipe: Any, addresses: dict[str, Any]) -> None:
    connect = functools.cache(lambda name: addresses[name][0](*addresses[name][1]))
    while True:
        name, job, arguments = pipe.recv()
        work = job(connect(name), *arguments)
        pipe.send("ready")
        pipe.recv()
        pipe.send(work())


@contextmanager
def workers(count: int, peers: Iterable[Peer]) -> Iterator[list[Worker]]:
    context, addresses = (
        multiprocessing.get_context("spawn"),
        {each.name: (each.connect, each.address) for each in peers},
    )
    pipes = [context.Pipe() for _ in range(count)]
    processes = [context.Process(target=_work, args=(theirs, addresses)) for _, theirs in pipes]
    for process, (_, theirs) in zip(processes, pipes, strict=True):
        process.start()
        theirs.close()
    try:
        yield [Worker(ours) for ours, _ in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()
