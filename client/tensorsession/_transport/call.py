"""A call in progress."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorsession._protocol.messages import CallId, Message
from tensorsession._protocol.methods import METHOD_OF, Undo
from tensorsession.errors import Cancelled, Error

if TYPE_CHECKING:
    from tensorsession._transport.connection import Connection
    from tensorsession._transport.endpoint import Endpoint


class Call:
    """A request, and what becomes of it. Its `outcome` is the response, or an error."""

    # What is the same for most calls is here, and not set for each.
    outcome: Any = None
    # Whether the outcome is the server's. If not, and the call was sent, it may or may not have run.
    answered = False
    # Whether it waits for a server that cannot be reached.
    persistent = True
    # Whether another shard would do, so that it waits for one that cannot be reached only if that may have got it.
    movable = False
    # Whether a user's own coroutine waits for it.
    spins = False
    # In place of the method's `undo`.
    undone_by: Undo | None = None
    on_outcome: Callable[[], object] | None = None
    connection: Connection | None = None
    call_id: CallId | None = None
    # The epoch of the server to which it was first sent. 0 until then.
    first_epoch = 0
    number = size = 0
    withdrawn = False

    def __init__(
        self, endpoint: Endpoint, request: Message, session_id: str = "", timeout: float | None = None
    ) -> None:
        self.endpoint = endpoint
        self.request: Any = request
        self.method = METHOD_OF[type(request)]
        self.session_id = session_id
        self.timeout = timeout
        self.started = time.monotonic()

    @property
    def in_doubt(self) -> bool:
        return bool(self.first_epoch) and not self.answered and self.call_id is not None

    def withdrawal(self) -> Call:
        """The call that asks what came of this one, and cancels it if it still waits."""
        assert self.call_id is not None
        asking = Call(self.endpoint, self.request)
        asking.call_id = CallId(self.call_id.client, self.call_id.sequence, 0, self.first_epoch, withdraw=True)
        asking.request, asking.first_epoch = None, self.first_epoch
        return asking

    def undo(self, outcome: Any) -> Call | None:
        """The call that leaves no trace of this one, given what came of it."""
        undo, succeeded = None, outcome is not None and not isinstance(outcome, Error)
        if succeeded and self.undone_by is not None:
            undo = self.undone_by
        elif self.method.undo is not None and (succeeded or (self.method.lends and isinstance(outcome, Cancelled))):
            undo = self.method.undo(self.request, outcome)
        return undo and Call(
            self.endpoint, undo.request, self.session_id if undo.session_id is None else undo.session_id
        )
