"""The one background thread of a process. Its event loop renews leases, and carries the calls that nobody waits on.

A caller's thread only ever hands it work, by calls that take no lock, so Ctrl-C there cannot leave it stuck.
"""

from __future__ import annotations

import _thread
import asyncio
import atexit
import contextlib
import logging
import math
import os
import queue
import sys
import time
from collections.abc import Callable, Coroutine
from concurrent import futures
from typing import Any, Protocol, TypeVar

from tensorsession._transport import link

log = logging.getLogger("tensorsession")
T = TypeVar("T")

_TICK_SECONDS = 0.1


class Tended(Protocol):
    def tick(self) -> bool:
        """False once there is no more need."""

    def after_fork(self) -> None: ...


def start_thread(work: Callable[..., object], *arguments: Any) -> None:
    """`threading` takes locks that Ctrl-C can leave held. At the end of the process, the work may be done here."""
    try:
        _thread.start_new_thread(work, arguments)
    except RuntimeError:
        work(*arguments)


class _Thread:
    def __init__(self) -> None:
        self.ident = 0
        self.loop: asyncio.AbstractEventLoop | None = None
        self.tended: dict[Tended, None] = {}
        self.tasks: set[asyncio.Task[Any]] = set()
        self.callbacks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.claim = [None]

    def run(self) -> None:
        try:
            self.claim.pop()
        except IndexError:  # two were started
            return
        self.ident, loop = _thread.get_ident(), asyncio.SelectorEventLoop()
        _thread.start_new_thread(self._call_back, ())
        loop.call_soon(self._tick)
        self.loop = loop
        loop.run_forever()

    def do_jobs(self) -> None:
        while not self.jobs.empty():
            self.jobs.get()()

    def _tick(self) -> None:
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        self.do_jobs()
        for each in list(self.tended):
            if not each.tick():
                self.tended.pop(each, None)

    def _call_back(self) -> None:
        while True:
            try:
                self.callbacks.get()()
            except Exception:
                log.exception("a future's callback failed")


_background = _Thread()
at_exit: list[Callable[[], object]] = []


@atexit.register
def _exit() -> None:
    for each in at_exit:
        each()


def _wake() -> None:
    if (loop := _background.loop) is not None:
        loop.call_soon_threadsafe(_background.do_jobs)
    elif _background.claim:
        if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process() is not None:
            util.Finalize(None, _exit, exitpriority=0)  # a forked worker runs these, and not those of atexit
        _thread.start_new_thread(_background.run, ())


def is_current() -> bool:
    return _background.ident == _thread.get_ident()


def tend(each: Tended) -> None:
    _background.tended[each] = None
    if _background.loop is None:
        _wake()


def call_soon(job: Callable[[], object]) -> None:
    """Jobs run in the order in which they were given."""
    _background.jobs.put(job)
    _wake()


def start_task(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """On the background thread."""
    _background.tasks.add(task := asyncio.create_task(coroutine))
    task.add_done_callback(_background.tasks.discard)
    return task


def spawn(work: Callable[..., Coroutine[Any, Any, object]], *arguments: Any) -> None:
    call_soon(lambda: start_task(work(*arguments)))


def _after_fork() -> None:
    global _background
    link.disown_all()
    link.inherited.append(parents := _background)
    _background = _Thread()
    _background.tended = parents.tended.copy()  # from when this process makes a call
    for each in parents.tended:
        each.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Lock(_thread.RLock):  # type: ignore[misc]
    """A `Condition` is entered by Python code, where Ctrl-C can leave it held. Nobody waits on this one."""

    def notify_all(self) -> None:
        pass

    def wait(self, timeout: float | None = None) -> None:
        pass


class Future(futures.Future[T]):
    """Callbacks run on a thread of their own, where they may make blocking calls."""

    def __init__(self, on_cancel: Callable[[], object] | None = None) -> None:
        super().__init__()
        self._condition = _Lock()  # type: ignore[assignment]
        self._on_cancel = on_cancel

    def wait(self, timeout: float | None = None) -> None:
        if self.done():
            return
        woken: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.when_done(woken.put)
        give_up = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.done() and (left := give_up - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                woken.get(timeout=min(left, _TICK_SECONDS))  # a signal that another thread got would not end the wait
        with self._condition:
            if not self.done():
                self._done_callbacks.remove(woken.put)  # type: ignore[attr-defined]

    async def wait_on_loop(self) -> None:
        """A cancellation leaves this future alone."""
        if not self.done():
            loop, done = asyncio.get_running_loop(), asyncio.Event()
            self.when_done(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
            await done.wait()

    def result(self, timeout: float | None = None) -> T:
        self.wait(timeout)
        try:
            return super().result()
        finally:
            del self  # no cycle through the traceback

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait(timeout)
        return super().exception()

    def when_done(self, callback: Callable[[Any], object]) -> None:
        """For a callback of ours, which is quick."""
        super().add_done_callback(callback)

    def add_done_callback(self, fn: Callable[[futures.Future[T]], object]) -> None:
        self.when_done(lambda _: _background.callbacks.put(lambda: fn(self)) if is_current() else fn(self))

    def cancel(self) -> bool:
        if self.done() or not super().cancel():
            return self.cancelled()
        if (on_cancel := vars(self).pop("_on_cancel", None)) is not None:  # once, however many threads cancel it
            on_cancel()
            self.set_running_or_notify_cancel()  # which `concurrent.futures.wait` looks for
        return True

    def settle(self, result: Any = None, error: BaseException | None = None) -> None:
        """Does nothing if it has been cancelled."""
        try:
            self.set_result(result) if error is None else self.set_exception(error)
        except futures.InvalidStateError:
            return
        self._on_cancel = None


def in_thread(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.settle(work())
        except Exception as error:
            future.settle(error=error)

    start_thread(run)
    return future
