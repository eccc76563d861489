"""The threads that work beside the event loop, shared fairly among tenants."""

from __future__ import annotations

import asyncio
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from heapq import heappop, heappush
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_MOST_THREADS = 256


class FairPool:
    """`width` pieces of work run at a time, and a free place goes to the owner that has the fewest running.

    Work cannot be interrupted, so an owner with none running starts at once, even past `width`.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "kernel", initializer=lambda: np.seterr(all="ignore"))
        self._lock = threading.Lock()
        self._running: Counter[Hashable] = Counter()
        self._queued: dict[Hashable, list[tuple[float, int, Callable[[], Any], Future[Any]]]] = {}  # heaps
        self._serials = itertools.count()

    def submit(self, owner: Hashable, function: Callable[[], T], since: float) -> Future[T]:
        """An owner's work goes by `since`, so that a run ends, and frees its memory, before many more begin."""
        future: Future[T] = Future()
        with self._lock:
            if owner in self._running and (self._queued or self._running.total() >= self._width):
                heappush(self._queued.setdefault(owner, []), (since, next(self._serials), function, future))
                return future
            self._running[owner] += 1
        self._threads.submit(self._work, [(owner, function, future)])
        return future

    def _work(self, turns: list[tuple[Hashable, Callable[[], Any], Future[Any]]]) -> None:
        while turns:
            owner, function, future = turns.pop()
            finish: Callable[[Any], None] | None = None
            if future.set_running_or_notify_cancel():
                try:
                    outcome, finish = function(), future.set_result
                except BaseException as error:
                    outcome, finish = error, future.set_exception
            function = _nothing  # what it refers to is freed before its caller goes on
            turns += self._after(owner)
            if finish is not None:
                finish(outcome)
            outcome = finish = None
            del future

    def _after(self, finished: Hashable) -> list[tuple[Hashable, Callable[[], Any], Future[Any]]]:
        with self._lock:
            self._running -= Counter([finished])
            if not self._queued:
                return []
            owner = min(self._queued, key=self._running.__getitem__)
            if owner in self._running and self._running.total() >= self._width:
                return []
            self._running[owner] += 1
            queue = self._queued.pop(owner)
            turn = heappop(queue)[2:]
            if queue:
                self._queued[owner] = queue  # last, so that equals take turns
            return [(owner, *turn)]


def _nothing() -> None:
    pass


POOL = FairPool(max(2, os.cpu_count() or 1))


async def until_done(future: asyncio.Future[Any]) -> bool:
    """Waits for work that cannot be stopped. Returns whether the caller was cancelled meanwhile."""
    cancelled = False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled = True
    return cancelled
