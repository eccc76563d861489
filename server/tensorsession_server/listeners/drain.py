"""The server's last moments: no call starts, none waits, and those that compute may finish."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from typing import Any

from tensorsession_server.dispatch.dispatcher import stopping
from tensorsession_server.listeners.connection import Connection
from tensorsession_server.sessions import census
from tensorsession_server.sessions.host import Host

_POLL_SECONDS = 0.02


async def drain(host: Host, connections: Iterable[Connection[Any]], timeout: float) -> bool:
    """Returns whether every call had its reply in time."""
    give_up, quiet = time.monotonic() + timeout, False
    while True:
        for tenant in host.tenants.values():  # again and again, as a run that computes now may block later
            for wait in [wait for place in census.places(tenant) for wait in place.resource.waits()]:
                wait.waiter.fail(stopping())
        await asyncio.sleep(_POLL_SECONDS)
        sessions = [session for tenant in host.tenants.values() for session in tenant.sessions.values()]
        was_quiet = quiet
        quiet = not any(session.calls for session in sessions) and all(each.idle for each in connections)
        if (quiet and was_quiet) or time.monotonic() >= give_up:  # twice, so that the last reply has been written
            return quiet
