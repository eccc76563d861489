"""Runs, and what TensorFlow's RunStep shares with them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable

import numpy as np

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import STRING, Array, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import handles
from tensorsession_server.engine.runner import Connections, RunOutcome
from tensorsession_server.resources.waiting import WAITER_BYTES
from tensorsession_server.sessions.session import Session

_COUNTED_FEED_BYTES = WAITER_BYTES // 2


@handles(m.Run)
async def run(call: Call, request: m.Run) -> m.Outputs:
    session = call.use_session()
    fetches, targets, kept = request.fetches, request.targets, request.keep
    if request.release:
        session.release(request.release)
    if kept and max(kept) >= len(fetches):
        raise InvalidArgument(f"keep holds position {max(kept)}, but there are {len(fetches)} fetches, counted from 0")
    feeds = feeds_of(call, request.feeds)
    if request.graph is not None:
        await session.runner.extension(request.graph, feeds, fetches, targets)
    call.atomic = not await session.runner.check(feeds, fetches, targets)
    call.repeatable = call.atomic and not kept
    call.changed = not call.repeatable or request.graph is not None or bool(request.release)
    outcome = await run_graph(session, feeds, fetches, targets, call.timeout, trace=request.trace, cast_feeds=True)
    call.reply_bytes += len(outcome.metadata)
    if kept:
        outputs = _keep(call, session, outcome.outputs, fetches, set(kept))
    else:
        outputs = [*map(call.output, outcome.outputs)]
    return m.Outputs(outputs, outcome.metadata, bool(request.release))


def _keep(
    call: Call, session: Session, values: list[Array], fetches: tuple[str, ...], kept: set[int]
) -> list[m.Tensor]:
    for position in kept:
        if (dtype := values[position].dtype).names:
            raise InvalidArgument(
                f"{quote(fetches[position])} is a {dtype_name(dtype)}, which cannot be kept by handle"
            )
    outputs = [value if position in kept else call.output(value) for position, value in enumerate(values)]
    # Last, so that a run which fails makes no handle.
    for position, handle in zip(kept, session.keep([values[position] for position in kept]), strict=True):
        outputs[position] = m.Reference(m.HANDLE, handle, values[position].dtype, values[position].shape)
    return outputs


def feeds_of(call: Call, given: Iterable[m.Feed]) -> dict[str, Array]:
    feeds: dict[str, Array] = {}
    for feed in given:
        name, tensor = feed.name, feed.tensor
        if name in feeds:
            raise InvalidArgument(f"{quote(name)} is fed twice")
        plain = type(tensor) is np.ndarray and tensor.ndim <= call.tenant.limits.max_rank
        feeds[name] = tensor if plain else call.input(tensor, f"feed {quote(name)}", in_graph=True)  # type: ignore[assignment]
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
    connections: Connections = (),
) -> RunOutcome:
    # Held, and not charged, so that a feed which the run stores still counts once.
    large = [feed for feed in feeds.values() if feed.nbytes >= _COUNTED_FEED_BYTES or feed.dtype == STRING]
    session.account.hold_all(large)
    try:
        run = session.runner.run(feeds, fetches, targets, trace=trace, cast_feeds=cast_feeds, connections=connections)
        outcome = await session.with_deadline(run, timeout)
        if session.state.removals:
            with contextlib.suppress(asyncio.CancelledError):  # too late: the run has the items
                await asyncio.wait(session.state.removals)
        return outcome
    finally:
        session.account.release_all(large)
