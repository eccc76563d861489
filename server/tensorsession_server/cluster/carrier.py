"""Runs one of the client's operations on the event loop, so that a cancellation loses nothing."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from tensorsession._operations.drivers import Op
from tensorsession._transport.calls import Call
from tensorsession.errors import Cancelled, Error

T = TypeVar("T")


class Carrier:
    """A call that changes another shard may succeed just as it is cancelled here. Then its result stands.

    `on_fan_out` is told when the operation runs on several shards at once, after which a cancellation may leave it
    half done. `only_takes` says that it changes nothing but by takes, which it gives back when it is closed.
    """

    def __init__(self, on_fan_out: Callable[[], None] = lambda: None, *, only_takes: bool = False) -> None:
        self.cancelled = False
        self._on_fan_out = on_fan_out
        self._only_takes = only_takes
        self._committing = False

    async def carry(self, operation: Op[T]) -> T:
        try:
            step = next(operation)
            while True:
                outcome = await (self._call(step) if isinstance(step, Call) else self._wait(step))
                if self.cancelled and isinstance(outcome, Cancelled):
                    raise asyncio.CancelledError
                step = operation.throw(outcome) if isinstance(outcome, Exception) else operation.send(outcome)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        finally:
            operation.close()

    async def _call(self, call: Call) -> Any:
        connection = call.connection
        assert connection is not None
        if self.cancelled and not self._committing:
            raise asyncio.CancelledError
        self._committing |= call.method.name == "MapCommit"
        outcome, settle = _mailbox()
        try:
            connection.submit(call, settle)
        except Error as error:
            return error
        while not outcome.done():
            if self.cancelled and not self._committing:
                if self._only_takes or not call.changes_state or call.method.name == "MapTake":
                    connection.abandon(call)
                    raise asyncio.CancelledError
                connection.withdraw(call)
            try:
                await asyncio.shield(outcome)
            except asyncio.CancelledError:
                self.cancelled = True
        if self.cancelled and not call.first_epoch:  # it was never sent
            raise asyncio.CancelledError
        return outcome.result()

    async def _wait(self, future: Future[Any]) -> Any:
        outcome, settle = _mailbox()
        future.add_done_callback(lambda done: settle(done.exception() or done.result()))
        self._on_fan_out()
        if self.cancelled:
            raise asyncio.CancelledError
        return await asyncio.shield(outcome)


def _mailbox() -> tuple[asyncio.Future[Any], Callable[[Any], None]]:
    """A future, and what any thread may call with its result."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def settle(outcome: Any) -> None:
        loop.call_soon_threadsafe(future.set_result, outcome)

    return future, settle
