"""The server's last moments: no call starts, none waits, and those that compute may finish."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any

from tensorsession._wire.methods import DRAINING
from tensorsession.errors import Unavailable
from tensorsession_server.rpc import dispatch
from tensorsession_server.rpc.call import Call
from tensorsession_server.rpc.conversation import Conversation
from tensorsession_server.sessions import census
from tensorsession_server.sessions.host import Host

_POLL_SECONDS = 0.02
# These only end what was begun.
_STILL_SERVED = {
    "MapCommit",
    "MapGiveBack",
    "RenewSession",
    "CloseSession",
    "DeleteSessionTensor",
    "TensorArrayClose",
    "UnloadModel",
}


def stopping() -> Unavailable:
    return Unavailable("the server is stopping; try again when it is back", DRAINING)


def _refuse(call: Call, request: object, response: object) -> None:
    raise stopping()


async def drain(host: Host, conversations: Callable[[], Iterable[Conversation[Any]]], timeout: float) -> bool:
    """Returns whether every call had its reply in time."""
    dispatch.intercept(lambda name, handler: handler if name in _STILL_SERVED else _refuse)
    give_up, quiet = time.monotonic() + timeout, False
    while True:
        for tenant in host.tenants.values():  # again and again, as a run that computes now may block later
            for wait in [wait for place in census.places(tenant) for wait in census.waits(place)]:
                wait.waiter.fail(stopping())
        await asyncio.sleep(_POLL_SECONDS)
        sessions = [session for tenant in host.tenants.values() for session in tenant.sessions.values()]
        was_quiet = quiet
        quiet = not any(session.calls for session in sessions) and all(each.idle for each in conversations())
        if (quiet and was_quiet) or time.monotonic() >= give_up:  # twice, so that the last reply has left its door
            return quiet
