"""Iterating over a map: one batch is handed out while the next is on its way."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from tensorsession._operations import staging_map
from tensorsession._operations.drivers import Op, submit
from tensorsession._operations.staging_map import StagingMapBase, Taken
from tensorsession.errors import DeadlineExceeded, Error, OutOfRange


class Prefetcher:
    def __init__(self, staging: StagingMapBase, count: int, timeout: float | None) -> None:
        self._staging = staging
        self._count = count
        self._timeout = timeout
        self._batch: Taken | None = None
        self._handed_out = 0
        self._next: Future[Taken] | None = None

    def advance(self) -> Op[bool]:
        """Commits the last batch, and waits for the next. False once the map is closed and empty."""
        yield from self._commit()
        if self._next is not None:
            with contextlib.suppress(DeadlineExceeded, OutOfRange):
                self._batch = yield self._next
            self._next = None
        try:
            self._batch = self._batch or (yield from self._take(self._timeout))
        except OutOfRange:
            return False
        # It does not wait: a consumer that is busy should not stand in line ahead of one that is idle.
        self._next = submit(self._staging._connection, self._take(0))
        return True

    def hand_out(self) -> Iterator[tuple[int, Any]]:
        assert self._batch is not None
        items = self._batch.items
        items.reverse()
        while items:
            self._handed_out += 1
            yield items.pop()

    def finish(self) -> Op[None]:
        """Commits what was handed out, and gives the rest back."""
        if self._staging._client.closed:
            return
        try:
            yield from self._commit()
        finally:
            if self._next is not None:
                with contextlib.suppress(Error):
                    yield from staging_map.give_back(self._staging, (yield self._next).name)

    def _take(self, timeout: float | None) -> Op[Taken]:
        return staging_map.take(self._staging, self._count, timeout, None, min_count=1)

    def _commit(self) -> Op[None]:
        batch, count, self._batch, self._handed_out = self._batch, self._handed_out, None, 0
        if batch is not None:
            yield from staging_map.commit(self._staging, batch.name, count)
