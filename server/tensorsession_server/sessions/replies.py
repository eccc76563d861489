"""The replies kept so that a retried call is never applied twice."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.messages import CallId
from tensorsession._protocol.methods import Method
from tensorsession.errors import Aborted, Error, InvalidArgument
from tensorsession_server.memory.ledger import Account

MAX_CLIENTS = 100_000
MAX_NAME_LENGTH = 64
# No client retries a call for longer than this.
RETRY_WINDOW_SECONDS = 3600
_REPLY_OVERHEAD = 300
# Work on more tensors or items than this, one by one, leaves the event loop.
MANY_PARTS = 2000


class Reply(Struct, gc=False):
    """A response, with the bytes of its small tensors, and its large ones."""

    method: Method
    response: Any
    small_bytes: int
    tensors: Sequence[Array]
    parts: int = 0

    @property
    def nbytes(self) -> int:
        return self.small_bytes + sum([tensor.nbytes for tensor in self.tensors])


class Caller:
    """What is known of one `CallId.client`."""

    __slots__ = ("calls", "forgotten_below", "last_seen")

    def __init__(self) -> None:
        self.calls: dict[int, Any] = {}  # each outcome, or the call while it waits
        self.forgotten_below = 0
        self.last_seen = 0.0


def not_kept() -> Aborted:
    return Aborted(
        "this call may have run already, and its reply is no longer kept, so it was not run again; check the state, "
        "or raise --max-kept-replies",
        "REPLY_NOT_KEPT",
    )


class KeptReplies:
    def __init__(self, account: Account, limit: int) -> None:
        self.nbytes = 0
        self._account = account
        self._limit = limit
        self._callers: OrderedDict[str, Caller] = OrderedDict()  # least recently seen first
        # Oldest first: what each adds to `nbytes`, toward the limit, and to the ledger besides its pinned tensors.
        self._sizes: OrderedDict[tuple[Caller, int], tuple[int, int, int]] = OrderedDict()
        self._limited_bytes = 0
        self._unsure_until = 0.0

    def caller(self, call_id: CallId) -> Caller:
        """Notes what the call acknowledges. Its earlier attempt, if there was one, is in the result's `calls`."""
        name, sequence = call_id.client, call_id.sequence
        now = time.monotonic()
        caller = self._callers.get(name)
        if caller is not None:
            self._callers.move_to_end(name)
        elif not 0 < len(name) <= MAX_NAME_LENGTH or not sequence:
            raise InvalidArgument(f"call_id needs a client of 1 to {MAX_NAME_LENGTH} bytes, and a sequence from 1")
        elif call_id.retry_of_epoch and now < self._unsure_until:
            raise not_kept()
        else:
            self._forget_callers(now)
            caller = self._callers[name] = Caller()
        caller.last_seen = now
        self.drop_below(caller, call_id.acknowledged_below)
        if sequence < caller.forgotten_below and sequence not in caller.calls:
            raise not_kept()
        return caller

    def acknowledge(self, call_id: CallId) -> None:
        caller = self._callers.get(call_id.client)
        if caller is not None:
            self.drop_below(caller, call_id.acknowledged_below)

    def keep(self, caller: Caller, sequence: int, outcome: Reply | Error, needed: bool = False) -> None:
        """One that is `needed` is kept even if it alone is over the limit."""
        size = charged = _REPLY_OVERHEAD
        if type(outcome) is Reply:
            size = charged = charged + outcome.small_bytes
            if outcome.tensors:
                size = _REPLY_OVERHEAD + outcome.nbytes
        limited = size if size <= self._limit else 0
        if not (limited or needed):
            caller.calls.pop(sequence, None)
            caller.forgotten_below = max(caller.forgotten_below, sequence + 1)
            return
        caller.calls[sequence] = outcome
        self._sizes[caller, sequence] = size, limited, charged
        self.nbytes += size
        self._limited_bytes += limited
        self._account.charge(charged, force=True)
        if size != charged:
            self._account.pin(caller.calls[sequence].tensors)
        while self._limited_bytes > self._limit:
            self._drop(*next(key for key, sizes in self._sizes.items() if sizes[1]))

    def shed(self, enough: Callable[[], bool]) -> None:
        """Drops the oldest replies, until that is `enough`."""
        while self._sizes and not enough():
            self._drop(*next(iter(self._sizes)))

    def drop_below(self, caller: Caller, below: int) -> None:
        if below > caller.forgotten_below:
            caller.forgotten_below = below
        for sequence in [*caller.calls] if below else ():
            if sequence < below and (caller, sequence) in self._sizes:
                self._drop(caller, sequence)

    def _drop(self, caller: Caller, sequence: int) -> None:
        size, limited, charged = self._sizes.pop((caller, sequence))
        self.nbytes -= size
        self._limited_bytes -= limited
        self._account.refund(charged)
        outcome = caller.calls.pop(sequence)
        if size != charged:
            self._account.unpin(outcome.tensors)
        if sequence >= caller.forgotten_below:
            caller.forgotten_below = sequence + 1

    def _forget_callers(self, now: float) -> None:
        while self._callers:
            name, caller = next(iter(self._callers.items()))
            if len(self._callers) < MAX_CLIENTS and now - caller.last_seen < RETRY_WINDOW_SECONDS:
                return
            if (
                any((caller, sequence) not in self._sizes for sequence in caller.calls)
                and len(self._callers) < MAX_CLIENTS
            ):
                caller.last_seen = now  # it waits, however long ago it came
                self._callers.move_to_end(name)
                continue
            self._unsure_until = max(self._unsure_until, caller.last_seen + RETRY_WINDOW_SECONDS)
            self.drop_below(caller, 2**64)
            del self._callers[name]
