"""A server under a memory limit, and another client that makes small calls on it all the while."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

import cases
import tensorsession as ts
from peers.base import Client
from peers.ours import Ours
from report import verdict

MIB = 2**20


def _probe(target: str, longest: Any, ready: Any) -> None:
    size = ts.connect(target).staging_map().size
    ready.set()
    while True:
        longest.value = max(longest.value, cases.spaced(size))


@contextlib.contextmanager
def watched(
    limit: int, *flags: str, transport: str = "local"
) -> Iterator[tuple[ts.Session, Client, Callable[[], str]]]:
    """Gives a session, a client, and what reports the peak memory and the other client's longest wait so far."""
    context, peer = multiprocessing.get_context("spawn"), Ours(transport, "--max-memory", str(limit), *flags)
    longest, ready = context.RawValue("d"), context.Event()
    process = context.Process(target=_probe, args=(peer.address[0], longest, ready))
    process.start()
    try:
        client: Any = peer.connect(*peer.address)
        ready.wait()
        idle = peer.peak_memory()

        def report() -> str:
            memory = verdict(round((peer.peak_memory() - idle) / MIB), 1.25 * limit / MIB + 64, at_most=True)
            return (
                f"MiB over idle {memory}; longest wait in ms {verdict(round(1000 * longest.value), 100, at_most=True)}"
            )

        yield client.session, client, report
    finally:
        process.kill()
        process.join()
        peer.stop()
