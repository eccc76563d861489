"""Blocked operations. Each is a future in a queue, never a held thread."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from tensorsession._protocol.text import quote
from tensorsession.errors import Error, ResourceExhausted
from tensorsession_server.memory.ledger import Account

Want = TypeVar("Want")
Result = TypeVar("Result")

# What Python spends on a call that waits.
WAITER_BYTES = 8 * 1024
# So many may wait even when memory is full, since they may be the consumers that will free it.
_ASSURED_WAITERS = 256

# The session of the call that is running, so that a listing can say whose a waiter is.
calling_session = ContextVar("calling_session", default="")


# What the run in progress was waiting on when it was cancelled, so that a timeout can say.
cancelled_waits: ContextVar[list[str] | None] = ContextVar("cancelled_waits", default=None)


@contextlib.contextmanager
def waiting_on(kind: str, name: str) -> Iterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        if (waits := cancelled_waits.get()) is not None:
            waits.append(f"{kind} {quote(name)}")
        raise


class WaitingRoom:
    """Counts a tenant's waiters, and charges for them."""

    def __init__(self, limit: int, account: Account) -> None:
        self.count = 0
        self._limit = limit
        self._account = account

    def enter(self) -> None:
        if self.count >= self._limit:
            raise ResourceExhausted(
                f"{self.count} operations are blocked already; let some finish, or raise --max-waiters", "WAITER_LIMIT"
            )
        self._account.charge(WAITER_BYTES, force=self.count < _ASSURED_WAITERS)
        self.count += 1

    def leave(self) -> None:
        self._account.refund(WAITER_BYTES)
        self.count -= 1


class Waiter(asyncio.Future[Result], Generic[Want, Result]):
    """One place in a queue. It leaves the queue in the same moment that it is served, fails or is cancelled."""

    __slots__ = ("_queue", "session_id", "since", "want")
    want: Want
    since: float
    session_id: str
    _queue: WaitQueue[Want, Result]

    def serve(self, result: Result) -> None:
        self._queue.unlink(self)
        self.set_result(result)

    def fail(self, error: Error) -> None:
        self._queue.unlink(self)
        self.set_exception(error)

    def cancel(self, msg: Any = None) -> bool:
        if not super().cancel():
            return False
        self._queue.unlink(self)
        self._queue.settle()
        return True

    async def outcome(
        self,
        timeout: float | None = None,
        expired: Callable[[], Error] | None = None,
        undo: Callable[[Result], None] | None = None,
    ) -> Result:
        """Waits to be served, or raises `expired()` after `timeout` seconds.

        A waiter can be served and cancelled in one turn of the loop. Then `undo` gets the result back; with no
        `undo`, what was done stands, and the result is returned.
        """
        timer = None
        if timeout is not None and not self.done():
            assert expired is not None
            if timeout > 0:
                timer = self.get_loop().call_later(timeout, self._expire, expired)
            else:
                self._expire(expired)
        try:
            return await self
        except asyncio.CancelledError:
            if not self.cancel() and not self.cancelled() and self.exception() is None:
                if undo is None:
                    return self.result()
                undo(self.result())
            raise
        finally:
            if timer is not None:
                timer.cancel()

    def _expire(self, expired: Callable[[], Error]) -> None:
        if not self.done():
            self.fail(expired())
            self._queue.settle()


class WaitQueue(OrderedDict[Waiter[Want, Result], None]):
    """Waiters, first come first served. `settle` is called when one gives up, since the next may be servable."""

    __slots__ = ("_room", "settle")

    def __init__(self, room: WaitingRoom, settle: Callable[[], None]) -> None:
        super().__init__()
        self.settle = settle
        self._room = room

    def waiters(self) -> list[Waiter[Want, Result]]:
        """A copy of the queue, so that waiters may be served on the way."""
        return list(self)

    @property
    def first(self) -> Waiter[Want, Result]:
        return next(iter(self))

    def park(self, want: Want) -> Waiter[Want, Result]:
        self._room.enter()
        waiter: Waiter[Want, Result] = Waiter()
        waiter.want, waiter.since, waiter.session_id, waiter._queue = want, time.time(), calling_session.get(), self
        self[waiter] = None
        return waiter

    def unlink(self, waiter: Waiter[Want, Result]) -> None:
        del self[waiter]
        self._room.leave()


class WaitersByKey(Generic[Want, Result]):
    """Finds some of a queue's waiters by the keys that they name, with no walk of the queue."""

    def __init__(self) -> None:
        self._waiters: dict[int, dict[Waiter[Want, Result], None]] = {}

    @contextlib.contextmanager
    def noting(self, waiter: Waiter[Want, Result], keys: Sequence[int]) -> Iterator[None]:
        for key in keys:
            self._waiters.setdefault(key, {})[waiter] = None
        try:
            yield
        finally:
            for key in keys:
                del self._waiters[key][waiter]
                if not self._waiters[key]:
                    del self._waiters[key]

    def __len__(self) -> int:
        return len(self._waiters)

    def first(self, key: int) -> Waiter[Want, Result] | None:
        return next((waiter for waiter in self._waiters.get(key, ()) if not waiter.done()), None)

    def firsts(self, among: Callable[[int], object], few: Sequence[int] | None) -> Iterator[Waiter[Want, Result]]:
        """The first waiter for each key that is `among` those wanted. `few` lists them, if that is shorter."""
        return filter(None, map(self.first, list(filter(among, self._waiters) if few is None else few)))
