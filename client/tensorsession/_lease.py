"""Renews a session's lease, and frees on the server what Python has dropped."""

from __future__ import annotations

import math
import time
import weakref
from typing import Any

from tensorsession._protocol import messages as m
from tensorsession._routing.shards import Shards
from tensorsession._transport.call import Call
from tensorsession._transport.drivers import Execution, Op
from tensorsession._transport.endpoint import Endpoint
from tensorsession.errors import NotFound

LONGEST_RENEW_INTERVAL = 10.0
# With this much dropped, a call that may need the room frees it first.
_URGENT_BYTES = 1024**2


class Owned(weakref.ref[Any]):
    """Something on the server that is freed when its Python object goes.

    It then adds itself to a set. That runs no Python code, which as a `__del__` would swallow a KeyboardInterrupt.
    """

    __slots__ = ("name", "size")
    __hash__ = object.__hash__
    __eq__ = object.__eq__
    name: str
    size: int


class LeaseRenewer:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.session_id = ""
        self.shards: Shards | None = None
        self.owned: dict[str, Owned] = {}
        self.dropped: set[Owned] = set()
        self._interval = self._due = self._shards_due = math.inf
        self._renewing = False

    def begin(self, session_id: str, lease: float) -> None:
        self.session_id, self._interval = session_id, min(lease / 4, LONGEST_RENEW_INTERVAL)
        self._due = self._shards_due = time.monotonic() + self._interval
        if self.shards is not None:
            self.shards.lease = lease

    def own(self, thing: object, name: str, size: int = 0) -> None:
        owned = Owned(thing, self.dropped.add)
        owned.name, owned.size = name, size
        self.owned[name] = owned

    def urgent(self) -> list[Owned]:
        """What has been dropped, if that is much."""
        dropped = list(self.dropped.copy())
        return dropped if sum([each.size for each in dropped]) >= _URGENT_BYTES else []

    def forget(self, freed: list[Owned]) -> None:
        """Only once the server has freed them, so that a flush on another thread does not miss them."""
        self.dropped.difference_update(freed)
        for each in freed:
            self.owned.pop(each.name, None)

    def flush(self, *, persistent: bool = True) -> Op[None]:
        """Frees what has been dropped, now."""
        if self.dropped:
            yield from self._renew(persistent)

    def tick(self) -> None:
        now = time.monotonic()
        if (self.dropped or now >= self._due) and not self._renewing:
            self._renewing, self._due = True, now + self._interval
            Execution().start(self._renew_in_background())
        if self.shards is not None and now >= self._shards_due:  # the session's shard may be down while they are up
            self._shards_due = now + self._interval
            self.shards.renew()

    def after_fork(self) -> None:
        """What this process inherited is the parent's to free."""
        self.owned, self.dropped, self._renewing = {}, set(), False

    def _renew(self, persistent: bool) -> Op[None]:
        dropped = list(self.dropped.copy())
        call = Call(self.endpoint, m.RenewSession([each.name for each in dropped]), self.session_id)
        call.persistent = persistent
        yield call
        self.forget(dropped)

    def _renew_in_background(self) -> Op[None]:
        try:
            yield from self._renew(True)
        except NotFound:  # the session has ended, as its user's next call will say
            self.dropped.clear()
            if self.shards is not None:  # they have not heard, and would go on serving it
                self.shards.close()
        finally:
            self._renewing = False
