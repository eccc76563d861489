"""Who has lately put to or taken from each map and replay buffer, and who keeps trying in vain."""

from __future__ import annotations

import time
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from tensorsession.errors import Cancelled, DeadlineExceeded, Error
from tensorsession_server.dispatch.call import Call
from tensorsession_server.monitoring.readings import HISTORY_SECONDS
from tensorsession_server.resources.registry import Resource, Wait
from tensorsession_server.sessions.replies import Reply
from tensorsession_server.sessions.tenant import Tenant

# A caller that has not tried again for this long, and for twice its last pause, has given up.
_PATIENCE_SECONDS = 5


@dataclass(slots=True)
class Use:
    """The calls of one session on one side of a resource. Times are of `time.perf_counter`."""

    tenant: Tenant
    calls: int = 0  # that succeeded
    last_call: float = 0
    last_success: float | None = None
    timeouts: int = 0  # in a row
    failing_since: float = 0
    pause: float = 0  # between the last two of those


class Blocked(NamedTuple):
    """A caller that waits now, or else is between two tries."""

    session_id: str
    producing: bool
    seconds: float
    timeouts: int
    wait: Wait | None


class Users:
    def __init__(self) -> None:
        self._uses: dict[object, dict[tuple[str, bool], Use]] = {}

    def note(self, call: Call, outcome: Reply | Error, started: float) -> None:
        if not (call.maps and call.method.waits):
            return
        uses, key = self._uses.setdefault(call.maps[0], {}), (call.session_id, call.method.produces)
        use, now = uses.get(key) or uses.setdefault(key, Use(call.tenant)), time.perf_counter()
        if not isinstance(outcome, Error):
            use.calls, use.timeouts, use.last_success = use.calls + 1, 0, now
        elif isinstance(outcome, DeadlineExceeded | Cancelled):  # a gRPC deadline comes as a cancellation
            if not use.timeouts:
                use.failing_since = started
            use.pause = started - use.last_call if use.timeouts else 0
            use.timeouts += 1
        else:
            use.timeouts = 0
        use.last_call = now

    def of(self, resource: Resource) -> dict[tuple[str, bool], Use]:
        """By session id, and whether it is as a producer."""
        return self._uses.get(resource, {})

    def blocked_on(self, resource: Resource) -> list[Blocked]:
        waits, uses = list(resource.waits()), self.of(resource)
        if not (waits or uses):
            return []
        now, clock, blocked = time.perf_counter(), time.time(), []
        for wait in waits:
            key, seconds = (wait.waiter.session_id, wait.producing), max(0.0, clock - wait.waiter.since)
            if (use := uses.get(key)) and _still_tries(use, now - seconds):
                blocked.append(Blocked(*key, max(seconds, now - use.failing_since), use.timeouts, wait))
            else:
                blocked.append(Blocked(*key, seconds, 0, wait))
        waiting = {each[:2] for each in blocked}
        for key, use in uses.items():
            if use.timeouts > 1 and key not in waiting and _still_tries(use, now) and _is_open(use, key[0]):
                blocked.append(Blocked(*key, now - use.failing_since, use.timeouts, None))
        return blocked

    def forget_all_but(self, resources: Container[object]) -> None:
        oldest = time.perf_counter() - HISTORY_SECONDS
        self._uses = {
            resource: recent
            for resource, uses in self._uses.items()
            if resource in resources
            and (recent := {key: use for key, use in uses.items() if use.last_call > oldest and _is_open(use, key[0])})
        }


def _still_tries(use: Use, now: float) -> bool:
    return use.timeouts > 0 and now - use.last_call <= max(_PATIENCE_SECONDS, 2 * use.pause)


def _is_open(use: Use, session_id: str) -> bool:
    return not session_id or session_id in use.tenant.sessions
