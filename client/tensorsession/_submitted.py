"""The calls of `Session.submit`, which run in the background within a window."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tensorsession._protocol.methods import Route
from tensorsession._transport import background
from tensorsession._transport.background import Future
from tensorsession._transport.call import Call
from tensorsession._transport.drivers import Execution, Op, Pending

T = TypeVar("T")

_CALL_BYTES = 2048
_POLL_SECONDS = 0.005


class _Window:
    def __init__(self) -> None:
        self.futures: dict[Future[Any], int] = {}
        self.nbytes = 0


class Submitted:
    def __init__(self, pending: Pending) -> None:
        self._pending = pending
        self._windows: dict[object, _Window] = {}
        # Those that should have their effect before the process ends. A pop or a read has nobody to go to.
        self._writes: set[Future[Any]] = set()

    def submit(self, operation: Op[T], target: object, size: int, window_bytes: int) -> Future[T]:
        """Waits first, if the calls on `target` that have tensors fill their window."""
        execution = Execution(self._pending)
        future: Future[T] = Future(execution.abandon)
        try:
            first = operation.send(None)  # here, which checks the arguments and converts them
        except StopIteration as finished:
            future.settle(finished.value)
            return future
        except Exception as error:
            future.settle(error=error)
            return future
        try:
            if size:
                self._enter_window(future, target, size + _CALL_BYTES, window_bytes)
            if (
                not isinstance(first, Call)
                or size
                or (first.method.changes_state and first.method.route is not Route.CONSUME)
            ):
                self._writes.add(future)
                future.when_done(self._writes.discard)
            self._pending.add(future)
            execution.start_for(future, operation, first)
        except BaseException:
            future.cancel()
            raise
        return future

    def flushed(self, patience: float, progress: Callable[[], object]) -> Future[int] | None:
        """Ends when every write and undoing has, or nothing has moved for `patience`. It gives the number left."""
        if not (self._writes or self._pending.undoing):
            return None
        future: Future[int] = Future()

        async def watch() -> None:
            seen, since = None, time.monotonic()
            while (left := len(self._writes) + len(self._pending.undoing)) and time.monotonic() - since < patience:
                if seen != (state := (left, progress())):
                    seen, since = state, time.monotonic()
                await asyncio.sleep(_POLL_SECONDS)
            future.settle(left)

        background.spawn(watch)
        return future

    def _enter_window(self, future: Future[Any], target: object, size: int, limit: int) -> None:
        while (window := self._windows.get(target)) is not None and window.nbytes + size > limit:
            try:
                next(iter(window.futures)).wait(10 * _POLL_SECONDS)
            except (StopIteration, RuntimeError):  # it has just changed
                if not window.futures:
                    break
        window = self._windows.setdefault(target, _Window())

        def leave(_: object) -> None:
            window.nbytes -= window.futures.pop(future, 0)
            if not window.futures:
                self._windows.pop(target, None)

        future.when_done(leave)
        window.futures[future] = size
        window.nbytes += size
