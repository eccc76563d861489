"""What our Run and TensorFlow's RunStep share."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable

from tensorsession._dtypes import Array
from tensorsession._text import quote
from tensorsession.errors import InvalidArgument
from tensorsession.v1.tensor_pb2 import TensorProto
from tensorsession_server.engine.runner import RunOutcome
from tensorsession_server.kernels.work import LARGE_BYTES
from tensorsession_server.rpc.call import Call
from tensorsession_server.sessions.session import Session


def decode_feeds(call: Call, named: Iterable[tuple[str, TensorProto]]) -> dict[str, Array]:
    feeds: dict[str, Array] = {}
    for name, proto in named:
        if name in feeds:
            raise InvalidArgument(f"{quote(name)} is fed twice")
        feeds[name] = call.decode(proto, f"feed {quote(name)}", in_graph=True)
    return feeds


async def run_graph(
    session: Session,
    feeds: dict[str, Array],
    fetches: tuple[str, ...],
    targets: tuple[str, ...],
    timeout: float | None,
    *,
    trace: bool,
    cast_feeds: bool = False,
) -> RunOutcome:
    # Held, and not charged, so that a feed which the run stores still counts once.
    large = [feed for feed in feeds.values() if feed.nbytes >= LARGE_BYTES]
    session.account.hold_all(large)
    try:
        run = session.runner.run(feeds, fetches, targets, trace=trace, cast_feeds=cast_feeds)
        outcome = await session.with_deadline(run, timeout)
        if session.state.removals:
            with contextlib.suppress(asyncio.CancelledError):  # too late: the run has the items
                await asyncio.wait(session.state.removals)
        return outcome
    finally:
        session.account.release_all(large)
