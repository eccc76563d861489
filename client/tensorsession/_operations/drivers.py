"""Runs an operation: on the caller's thread, as a future, or as a coroutine."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, InvalidStateError
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar

from tensorsession._transport.calls import Call
from tensorsession._transport.connection import Connection, before_waiting_for_callbacks

P = ParamSpec("P")
T = TypeVar("T")

# Yields a call and is sent its `Answer`, or a future and is sent its result. A failure is raised at the yield.
Op: TypeAlias = Generator["Call | Future[Any]", Any, T]


class HasConnection(Protocol):
    @property
    def _connection(self) -> Connection: ...


S = TypeVar("S", bound=HasConnection)


def drive(connection: Connection, operation: Op[T]) -> T:
    try:
        step = next(operation)
        while True:
            try:
                answer = (step.connection or connection).call(step) if isinstance(step, Call) else _wait_for(step)
            except BaseException as error:
                step = operation.throw(error)
            else:
                step = operation.send(answer)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


def _wait_for(future: Future[T]) -> T:
    before_waiting_for_callbacks()
    return future.result()


class _Submitted(Future[T]):
    """The future of an operation. Cancelling it cancels the call in progress."""

    def __init__(self, connection: Connection, operation: Op[T]) -> None:
        super().__init__()
        self._connection = connection
        self._operation = operation
        self._call: Call | None = None
        self._advance(None)

    def cancel(self) -> bool:
        if self.done():
            return self.cancelled()
        if not super().cancel():
            return False
        with contextlib.suppress(RuntimeError):  # another thread cancelled it too
            self.set_running_or_notify_cancel()  # which `concurrent.futures.wait` looks for
        self._abandon()
        return True

    def _advance(self, outcome: Any) -> None:
        self._call = None
        try:
            step = self._operation.throw(outcome) if isinstance(outcome, Exception) else self._operation.send(outcome)
        except StopIteration as finished:
            with contextlib.suppress(InvalidStateError):  # it was cancelled
                self.set_result(finished.value)
        except Exception as error:
            with contextlib.suppress(InvalidStateError):
                self.set_exception(error)
        else:
            if not isinstance(step, Call):
                step.add_done_callback(self._advance_after)
            else:
                self._call = step
                try:
                    (step.connection or self._connection).submit(step, self._advance)
                except Exception as error:
                    self._advance(error)
            if self.cancelled():
                self._abandon()

    def _advance_after(self, done: Future[Any]) -> None:
        self._advance(done.exception() or done.result())

    def _abandon(self) -> None:
        call, self._call = self._call, None
        if call is not None:
            (call.connection or self._connection).abandon(call)
        with contextlib.suppress(ValueError):  # its answer has just come, and it is running
            self._operation.close()


def submit(connection: Connection, operation: Op[T]) -> Future[T]:
    return _Submitted(connection, operation)


async def await_operation(connection: Connection, operation: Op[T]) -> T:
    future = submit(connection, operation)
    try:
        return await asyncio.wrap_future(future)
    finally:
        future.cancel()  # now, and not a turn later, so that the caller's next call cannot pass the cancellation


def blocking(
    operation: Callable[Concatenate[S, P], Op[T]], shortcut: Callable[..., T | None] | None = None
) -> Callable[Concatenate[S, P], T]:
    """An operation as a method of a synchronous class. `shortcut` is tried first, with the same arguments."""

    @functools.wraps(operation)
    def method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if shortcut is not None and (result := shortcut(self, *args, **kwargs)) is not None:
            return result
        return drive(self._connection, operation(self, *args, **kwargs))

    method._operation = operation  # type: ignore[attr-defined]  # for Session.submit
    return method


def awaitable(
    operation: Callable[Concatenate[S, P], Op[T]],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """An operation as a method of an asyncio class."""

    @functools.wraps(operation)
    async def method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await await_operation(self._connection, operation(self, *args, **kwargs))

    return method
