"""The replies kept so that a retried call is never applied twice."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tensorsession._dtypes import Array
from tensorsession.errors import Aborted, Error, InvalidArgument
from tensorsession.v1.call_pb2 import CallId
from tensorsession_server.state.ledger import Account

MAX_CLIENTS = 100_000
MAX_NAME_LENGTH = 64
# No client retries a call for longer than this.
RETRY_WINDOW_SECONDS = 3600
_REPLY_OVERHEAD = 300


class Reply(NamedTuple):
    body: bytes
    payloads: Sequence[Array] | None = None
    method: str = ""  # that it answers, if known


class Running:
    """A call that waits, and is cancelled when its last listener leaves."""

    __slots__ = ("job", "listeners", "method")

    def __init__(self, job: asyncio.Future[Reply | Error], method: str = "") -> None:
        self.job = job
        self.method = method
        self.listeners = 1

    def leave(self) -> None:
        self.listeners -= 1
        if not self.listeners:
            self.job.cancel()


class Caller:
    """What is known of one `CallId.client`."""

    __slots__ = ("calls", "forgotten_below", "last_seen")

    def __init__(self) -> None:
        self.calls: dict[int, Reply | Error | Running] = {}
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
        self._sizes: OrderedDict[tuple[Caller, int], int] = OrderedDict()  # oldest first
        self._unsure_until = 0.0

    def caller(self, call_id: CallId) -> Caller:
        """Notes what the call acknowledges. Its earlier attempt, if there was one, is in the result's `calls`."""
        caller = self.find(call_id.client, call_id.sequence, call_id.retry_of_epoch)
        self.drop_below(caller, call_id.acknowledged_below)
        if call_id.sequence < caller.forgotten_below and call_id.sequence not in caller.calls:  # it acknowledged itself
            raise not_kept()
        return caller

    def find(self, name: str, sequence: int, retry_of_epoch: int) -> Caller:
        """As `caller`, but it acknowledges nothing."""
        now = time.monotonic()
        caller = self._callers.get(name)
        if caller is not None:
            self._callers.move_to_end(name)
        elif not 0 < len(name) <= MAX_NAME_LENGTH or not sequence:
            raise InvalidArgument(f"call_id needs a client of 1 to {MAX_NAME_LENGTH} bytes, and a sequence from 1")
        elif retry_of_epoch and now < self._unsure_until:
            raise not_kept()
        else:
            self._forget_callers(now)
            caller = self._callers[name] = Caller()
        caller.last_seen = now
        if sequence < caller.forgotten_below and sequence not in caller.calls:
            raise not_kept()
        return caller

    def acknowledge(self, call_id: CallId) -> None:
        caller = self._callers.get(call_id.client)
        if caller is not None:
            self.drop_below(caller, call_id.acknowledged_below)

    def keep(self, caller: Caller, sequence: int, outcome: Reply | Error) -> None:
        size = _REPLY_OVERHEAD
        if isinstance(outcome, Reply):
            size += len(outcome.body)
            for payload in outcome.payloads or ():
                size += payload.nbytes
        if size > self._limit:
            caller.calls.pop(sequence, None)
            caller.forgotten_below = max(caller.forgotten_below, sequence + 1)
            return
        caller.calls[sequence] = outcome
        self._sizes[caller, sequence] = size
        self.nbytes += size
        self._account.charge(size, force=True)
        if self.nbytes > self._limit:
            self.shed(self.nbytes - self._limit)

    def shed(self, size: int) -> None:
        """Drops the oldest replies, to free `size` bytes."""
        goal = self.nbytes - size
        while self._sizes and self.nbytes > goal:
            self._drop(*next(iter(self._sizes)))

    def drop_below(self, caller: Caller, below: int) -> None:
        if below > caller.forgotten_below:
            caller.forgotten_below = below
        for sequence in [*caller.calls] if below else ():
            if sequence < below and type(caller.calls[sequence]) is not Running:
                self._drop(caller, sequence)

    def _drop(self, caller: Caller, sequence: int) -> None:
        size = self._sizes.pop((caller, sequence))
        self.nbytes -= size
        self._account.refund(size)
        del caller.calls[sequence]
        if sequence >= caller.forgotten_below:
            caller.forgotten_below = sequence + 1

    def _forget_callers(self, now: float) -> None:
        while self._callers:
            name, caller = next(iter(self._callers.items()))
            if len(self._callers) < MAX_CLIENTS and now - caller.last_seen < RETRY_WINDOW_SECONDS:
                return
            if any(isinstance(call, Running) for call in caller.calls.values()) and len(self._callers) < MAX_CLIENTS:
                caller.last_seen = now  # it waits, however long ago it came
                self._callers.move_to_end(name)
                continue
            self._unsure_until = max(self._unsure_until, caller.last_seen + RETRY_WINDOW_SECONDS)
            self.drop_below(caller, 2**64)
            del self._callers[name]
