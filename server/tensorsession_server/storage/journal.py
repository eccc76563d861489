"""Group commit: changes gather on the event loop while a thread writes and syncs those before them."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from tensorsession.errors import Error
from tensorsession_server.storage import disk
from tensorsession_server.storage.log import JOURNAL, Log
from tensorsession_server.storage.segment import Place, Record

log = logging.getLogger(__name__)

# A record, where one lies already, or what makes one on the journal's thread.
Entry: TypeAlias = Record | Place | Callable[[], Record]
_TIDY_SECONDS = 0.5


class Outcome(asyncio.Future[Error | None]):
    """Many calls wait for it, and none may leave without knowing what became of its change."""

    def cancel(self, msg: Any = None) -> bool:
        return False


class Change(Protocol):
    """Something that has happened in memory, and is undone if it cannot be written."""

    def write(self, batch: Batch) -> None:
        """Adds its records to a batch that takes no more changes."""

    def finish(self, *, committed: bool) -> None: ...


class Batch:
    __slots__ = ("added", "changes", "growth", "numbers", "outcome", "overdue", "removed", "wanted")

    def __init__(self, numbers: Iterator[int], outcome: Outcome | None = None) -> None:
        self.numbers = numbers
        self.outcome = outcome or Outcome()
        self.changes: list[Change] = []
        self.added: dict[int, Entry] = {}
        self.removed: list[int] = []
        self.growth = 0  # in bytes, as far as it is known
        self.wanted = False  # whether anyone waits for it
        self.overdue = False  # whether it has something that failed to be written, and could not be undone

    def add(self, entry: Entry) -> int:
        number = next(self.numbers)
        self.added[number] = entry
        return number

    def remove(self, number: int) -> None:
        if self.added.pop(number, None) is None:
            self.removed.append(number)


class Journal:
    """What is added to `pending` directly is never undone: it goes with the next commit that succeeds."""

    def __init__(self, records: Log, first_number: int) -> None:
        self.log = records
        self.pending = Batch(itertools.count(first_number))
        # Called once all the changes of a failed commit have been told.
        self.after_undo: list[Callable[[], None]] = []
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[tuple[Batch, Batch, bool]] = queue.SimpleQueue()
        self._writing: Batch | None = None
        self._busy = self._woken = self.failing = False
        self._commits = 0
        self._tidying = False
        threading.Thread(target=self._work, name="journal", daemon=True).start()
        self._loop.call_later(_TIDY_SECONDS, self._tidy, 0)

    def add_change(self, change: Change) -> None:
        self.pending.changes.append(change)
        self.flush()

    def has_room(self, size: int) -> bool:
        """Takes that much of the disk's room, if it is there."""
        if self.pending.growth + (self._writing.growth if self._writing else 0) + size > self.log.room():
            return False
        self.pending.growth += size
        self.flush()
        return True

    def wake(self) -> None:
        """A call may have been woken. It runs in the next turn of the loop, and the batch must wait for its reply."""
        self._woken = True

    def flush(self) -> None:
        self.pending.wanted = True
        if not self._busy:
            self._busy = True
            self._loop.call_soon(self._start)

    def outcome(self) -> Outcome | None:
        """Of every change so far. None if they are all on disk."""
        if self.pending.wanted or self.pending.overdue:
            self.flush()
            return self.pending.outcome
        return None if self._writing is None else self._writing.outcome

    async def committed(self) -> None:
        outcome = self.outcome()
        if outcome is not None and (error := await outcome) is not None:
            raise type(error)(error.message, error.reason)

    async def close(self) -> None:
        """Writes what was left for later, and gives back what space it can."""
        with contextlib.suppress(Error):
            for _ in range(2):  # the first may leave a segment all but empty
                self._tidying = True
                self.flush()
                await self.committed()

    def _tidy(self, commits_before: int) -> None:
        """In a quiet moment, gives back the space that a busy log leaves for later."""
        quiet, pause = self._commits == commits_before and not self._busy and not self.failing, _TIDY_SECONDS
        if quiet and (self.pending.removed or self.log.is_untidy()):
            self._tidying, pause = True, _TIDY_SECONDS / 20
            self.flush()
        self._loop.call_later(pause, self._tidy, self._commits)

    def _start(self) -> None:
        if self._woken:
            self._woken = False
            self._loop.call_soon(self._start)
            return
        lasting, self.pending = self.pending, Batch(self.pending.numbers)
        batch = self._writing = Batch(lasting.numbers, lasting.outcome)
        batch.changes, batch.growth = lasting.changes, lasting.growth
        for change in batch.changes:
            change.write(batch)
        tidy, self._tidying = self._tidying, False
        self._commits += not tidy
        self._jobs.put((lasting, batch, tidy))

    def _work(self) -> None:
        while True:
            self._commit(*self._jobs.get())

    def _commit(self, lasting: Batch, batch: Batch, tidy: bool) -> None:
        """On the thread."""

        def records() -> Iterator[tuple[int, Any]]:
            for number, entry in (*lasting.added.items(), *batch.added.items()):
                yield number, entry() if callable(entry) else entry

        failure = None
        try:
            if lasting.added or batch.added or lasting.removed or batch.removed or tidy:
                self.log.commit(records, lasting.removed + batch.removed, tidy=tidy)
        except Exception as error:
            failure = disk.write_failure(Path(JOURNAL), error, "the change was undone")
        batch.added = {}
        self._loop.call_soon_threadsafe(self._finish, lasting, batch, failure)

    def _finish(self, lasting: Batch, batch: Batch, failure: Error | None) -> None:
        if failure is not None and self._woken:
            self._woken = False
            self._loop.call_soon(self._finish, lasting, batch, failure)
            return
        batch.outcome.set_result(failure)
        was_failing, self.failing = self.failing, failure is not None
        if failure is None:
            for change in batch.changes:
                change.finish(committed=True)
        else:
            self._undo(lasting, batch, failure)
        if was_failing != self.failing:
            if failure is None:
                log.info("the journal can be written again")
            else:
                log.error("%s", failure.message)
        batch.changes.clear()  # which refer to it, and would keep their tensors until a collection
        self._writing, self._busy = None, False
        if self.pending.wanted:
            self.flush()

    def _undo(self, lasting: Batch, batch: Batch, failure: Error) -> None:
        """The changes that came later may rest on these, so they go too."""
        later, self.pending = self.pending, Batch(batch.numbers)
        self.pending.added, self.pending.removed = lasting.added | later.added, lasting.removed
        for number in later.removed:
            self.pending.remove(number)
        for change in reversed(batch.changes + later.changes):
            change.finish(committed=False)
        while self.after_undo:
            self.after_undo.pop()()
        later.changes.clear()
        later.outcome.set_result(failure)
