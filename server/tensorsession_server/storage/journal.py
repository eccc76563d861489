"""Group commit: changes gather on the event loop while a thread writes and syncs those before them."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tensorsession.errors import Error
from tensorsession_server.storage import disk
from tensorsession_server.storage.documents import Document, DocumentWriter, TensorTable, parse
from tensorsession_server.storage.record_file import Record, RecordFile

log = logging.getLogger(__name__)

_MARK = struct.Struct("<QI")


class Outcome(asyncio.Future[Error | None]):
    """Many calls wait for it, and none may leave without knowing what became of its change."""

    def cancel(self, msg: Any = None) -> bool:
        return False


class Change(Protocol):
    """Something that has happened in memory, and is undone if it cannot be written."""

    def write(self, batch: Batch) -> None:
        """Adds its records to a batch that takes no more changes."""

    def finish(self, *, committed: bool) -> None: ...


@dataclass
class Batch:
    numbers: Iterator[int]
    outcome: Outcome = field(default_factory=Outcome)
    changes: list[Change] = field(default_factory=list)
    added: dict[int, Document] = field(default_factory=dict)
    removed: list[int] = field(default_factory=list)
    # Whether anyone waits for it.
    wanted: bool = False

    def add(self, document: Document) -> int:
        number = next(self.numbers)
        self.added[number] = document
        return number

    def remove(self, number: int) -> None:
        if self.added.pop(number, None) is None:
            self.removed.append(number)


def read_mark(path: Path) -> int:
    """How many commits the journal had at least. SQLite drops a damaged end of its log without a word."""
    with contextlib.suppress(FileNotFoundError, struct.error):
        data = path.read_bytes()
        commits, checksum = _MARK.unpack(data)
        if checksum == zlib.crc32(data[:8]):
            return int(commits)
    return 0


class Journal:
    """What is added to `pending` directly is never undone: it goes with the next commit that succeeds."""

    def __init__(self, file: RecordFile, mark: Path, next_number: int) -> None:
        self.pending = Batch(itertools.count(next_number))
        # Called once all the changes of a failed commit have been undone.
        self.after_undo: list[Callable[[], None]] = []
        self._file = file
        self._mark = os.open(mark, os.O_WRONLY | os.O_CREAT, 0o600)
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "journal")
        self._writer = DocumentWriter()
        self._writing: Batch | None = None
        self._busy = False
        self._woken = False
        self._failing = False

    def add_change(self, change: Change) -> None:
        self.pending.changes.append(change)
        self.flush()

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
        if self.pending.wanted or self.pending.changes:
            self.flush()
            return self.pending.outcome
        return None if self._writing is None else self._writing.outcome

    async def committed(self) -> None:
        outcome = self.outcome()
        if outcome is not None and (error := await outcome) is not None:
            raise type(error)(error.message, error.reason)

    async def read(self, number: int) -> tuple[Document, TensorTable]:
        def read() -> tuple[Document, TensorTable]:
            with disk.reading(Path(self._file.path.name), "restore --state-dir from a backup"):
                record = self._file.read(number)
                definitions, document = parse(record)
                return document, TensorTable().read(record, definitions)

        return await self._loop.run_in_executor(self._thread, read)

    async def close(self) -> None:
        await self._loop.run_in_executor(self._thread, self._file.close)

    def _start(self) -> None:
        if self._woken:
            self._woken = False
            self._loop.call_soon(self._start)
            return
        lasting, self.pending = self.pending, Batch(self.pending.numbers)
        batch = self._writing = Batch(lasting.numbers, lasting.outcome, lasting.changes)
        for change in batch.changes:
            change.write(batch)
        self._thread.submit(self._commit, lasting, batch)

    def _commit(self, lasting: Batch, batch: Batch) -> None:
        """On the thread."""

        def records() -> Iterator[tuple[int, Record]]:
            for number, document in (*lasting.added.items(), *batch.added.items()):
                yield number, self._writer.record(document)
                self._writer.forget()

        failure = None
        try:
            self._file.commit_to_log(records, lasting.removed + batch.removed)
            commits = self._file.seal.commits
            with contextlib.suppress(OSError):  # a mark that lags is still true
                os.pwrite(self._mark, _MARK.pack(commits, zlib.crc32(commits.to_bytes(8, "little"))), 0)
        except Exception as error:
            self._writer.forget()
            failure = disk.write_failure(self._file.path, error, "the change was undone")
        self._loop.call_soon_threadsafe(self._finish, lasting, batch, failure)

    def _finish(self, lasting: Batch, batch: Batch, failure: Error | None) -> None:
        if failure is None:
            for change in batch.changes:
                change.finish(committed=True)
        elif self._woken:
            self._woken = False
            self._loop.call_soon(self._finish, lasting, batch, failure)
            return
        else:
            self._undo(lasting, batch, failure)
        if self._failing != (failure is not None):
            self._failing = failure is not None
            if failure is None:
                log.info("the journal can be written again")
            else:
                log.error("%s", failure.message)
        batch.outcome.set_result(failure)
        self._writing, self._busy = None, False
        if self.pending.wanted:
            self.flush()

    def _undo(self, lasting: Batch, batch: Batch, failure: Error) -> None:
        """The changes that came later may rest on these, so they go too."""
        later, self.pending = self.pending, Batch(batch.numbers, added=lasting.added, removed=lasting.removed)
        self.pending.added.update(later.added)
        for number in later.removed:
            self.pending.remove(number)
        for change in reversed(batch.changes + later.changes):
            change.finish(committed=False)
        while self.after_undo:
            self.after_undo.pop()()
        later.outcome.set_result(failure)
