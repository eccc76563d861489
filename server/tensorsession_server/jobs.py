"""Coroutines that start at once.

Most calls never wait. A job runs its coroutine up to the first real wait before `start` returns, so those calls
cost no turn of the event loop, and calls begin in the order in which they arrived. A job is not an asyncio task:
code under it must not use `asyncio.current_task`, `asyncio.timeout` or `asyncio.wait_for`. Use `within`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Job(asyncio.Future[T]):
    """Drives a coroutine whose first `send` has yielded `awaited`. `cancel` reaches it as it would reach a task."""

    def __init__(self, coroutine: Coroutine[Any, Any, T], awaited: asyncio.Future[Any] | None) -> None:
        super().__init__()
        self._coroutine = coroutine
        self._must_cancel = False
        self._resume_after(awaited)

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        if self._awaited is None or not self._awaited.cancel():
            self._must_cancel = True
        return True

    def _resume_after(self, awaited: asyncio.Future[Any] | None) -> None:
        self._awaited = awaited
        if awaited is None:  # asyncio.sleep(0)
            self.get_loop().call_soon(self._step, None)
        else:
            awaited._asyncio_future_blocking = False  # the protocol by which a future knows that it has a driver
            awaited.add_done_callback(self._step)

    def _step(self, _: object) -> None:
        must_cancel, self._must_cancel, self._awaited = self._must_cancel, False, None
        try:
            awaited = self._coroutine.throw(asyncio.CancelledError()) if must_cancel else self._coroutine.send(None)
        except StopIteration as finished:
            self.set_result(finished.value)
        except asyncio.CancelledError:
            super().cancel()
        except Exception as error:
            self.set_exception(error)
        else:
            self._resume_after(awaited)
            if self._must_cancel and awaited is not None and awaited.cancel():  # it was cancelled during this step
                self._must_cancel = False


def start(coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Runs `coroutine` until it ends or first waits. The future is done already if it ended."""
    try:
        return Job(coroutine, coroutine.send(None))
    except StopIteration as finished:
        future: asyncio.Future[T] = asyncio.Future()
        future.set_result(finished.value)
    except Exception as error:
        future = asyncio.Future()
        future.set_exception(error)
    return future


async def within(seconds: float, coroutine: Coroutine[Any, Any, T], expired: Callable[[], Exception]) -> T:
    """Awaits `coroutine`. If it takes over `seconds`, cancels it and raises `expired()`."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    job = start(coroutine)
    if job.done():
        return job.result()
    timed_out = False

    def expire() -> None:
        nonlocal timed_out
        timed_out = job.cancel()

    timer = loop.call_at(deadline, expire)
    try:
        return await job
    except asyncio.CancelledError:
        if timed_out:
            raise expired() from None
        raise
    finally:
        timer.cancel()
