"""One pass through a dataset, as the ops that consume it see it."""

from __future__ import annotations

import asyncio
import dataclasses
from collections import ChainMap
from collections.abc import Coroutine
from time import perf_counter
from typing import Any, cast

from tensorsession.errors import Error, ResourceExhausted
from tensorsession_server import jobs
from tensorsession_server.kernels.context import SessionState
from tensorsession_server.kernels.data.dataset import Cursor, Dataset, Scope
from tensorsession_server.resources.elements import Element

_TURN_SECONDS = 0.002


class Pass:
    """Work on an element goes on only while someone waits for it.

    A cancelled caller leaves that work suspended where it is, and the next caller resumes it. So nothing is lost,
    and an endless search costs nothing once it is given up.
    """

    def __init__(self, session: SessionState, dataset: Dataset) -> None:
        # What the nodes of its functions keep, such as a seeded generator, begins anew with each pass.
        self._own: dict[str, Any] = {}
        private = cast("dict[str, Any]", ChainMap(self._own, session.private))
        self.scope = Scope(dataclasses.replace(session, private=private))
        self.root = Cursor(self.scope)
        self._lock = asyncio.Lock()
        self._loop_turn_ends = perf_counter() + _TURN_SECONDS
        self._callers = 0
        self.closed = False
        self._work: Coroutine[Any, Any, list[Element]] | None = None
        self._awaited: asyncio.Future[Any] | None = None
        try:
            self._cursor: Cursor | None = self.root.adopt(dataset)
        except Error:
            self._release()
            raise

    def __enter__(self) -> Pass:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def next(self) -> Element | None:
        """None at the end."""
        self._callers += 1
        try:
            async with self._lock:
                return await self._advance()
        finally:
            self._callers -= 1
            if self.closed and not self._callers:
                self._free()

    def __aiter__(self) -> Pass:
        return self

    async def __anext__(self) -> Element:
        """For a kernel that goes through the whole dataset, and so must give the event loop its turns itself."""
        if perf_counter() > self._loop_turn_ends:
            await asyncio.sleep(0)
            self._loop_turn_ends = perf_counter() + _TURN_SECONDS
        element = await self.next()
        if element is None:
            raise StopAsyncIteration
        return element

    def close(self) -> None:
        """Frees all that it holds, once those who wait for an element have been served."""
        self.closed = True
        if not self._callers:
            self._free()

    async def _advance(self) -> Element | None:
        while self._cursor is not None:
            if self._awaited is not None and not self._awaited.done():
                await asyncio.wait([self._awaited])  # which, if it is cancelled, leaves the future alone
            self.scope.turn_ends = perf_counter() + _TURN_SECONDS
            work, self._work, self._awaited = self._work or self._cursor.take(1), None, None
            try:
                self._awaited = work.send(None)
            except StopIteration as finished:
                if finished.value:
                    return cast("Element", finished.value[0])
                self._free()
            except RecursionError:
                raise ResourceExhausted(
                    "datasets and their functions are nested too deeply; use fewer transformations", "GRAPH_LIMIT"
                ) from None
            else:
                self._work = work
                if self._awaited is None:
                    await asyncio.sleep(0)
                else:
                    self._awaited._asyncio_future_blocking = False  # tells the future that it has a driver
        return None

    def _free(self) -> None:
        if self._cursor is None:
            return
        work, awaited = self._work, self._awaited
        self._cursor = self._work = self._awaited = None
        if work is not None:  # it must unwind first, since it refunds as it goes
            unwinding = jobs.Job(work, awaited)
            unwinding.add_done_callback(self._unwound)
            unwinding.cancel()
        else:
            self._release()

    def _unwound(self, job: asyncio.Future[Any]) -> None:
        if not job.cancelled():
            job.exception()  # or asyncio would log it
        self._release()

    def _release(self) -> None:
        self.root.close()
        while self._own:
            if hasattr(thing := self._own.popitem()[1], "destroy"):
                thing.destroy()
