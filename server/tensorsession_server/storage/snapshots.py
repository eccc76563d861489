"""Writes snapshots, one at a time. Each replaces the last only when it is whole and on disk."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Collection
from pathlib import Path

from tensorsession_server.sessions.host import Host
from tensorsession_server.storage import disk
from tensorsession_server.storage.capture import capture, records_of
from tensorsession_server.storage.documents import Document
from tensorsession_server.storage.journal import Batch, Journal, Outcome
from tensorsession_server.storage.maps import MapName
from tensorsession_server.storage.record_file import RecordFile

_EFFECT = "no snapshot was saved, and the last one stays"
_SMALL_PAGE, _LARGE_PAGE = 1024, 65536
_LARGE_STATE_BYTES = 16 * 1024**2


class Snapshots:
    """`serial` is how many there have been. `deletions` is as `Recovered` has it."""

    def __init__(
        self, path: Path, host: Host, journal: Journal, serial: int, deletions: dict[int, tuple[MapName, int]]
    ) -> None:
        self._path = path
        self._host = host
        self._journal = journal
        self._serial = self._saved = serial
        self._deletions = deletions
        self._lock = asyncio.Lock()

    def note_deletion(self, name: MapName) -> Callable[[Batch], None]:
        """A snapshot may have the map from before it was durable, and must not bring that back."""
        serial = self._serial

        def write(batch: Batch) -> None:
            number = batch.add({"kind": "deletion", "name": name, "cuts": serial})

            def note(outcome: Outcome) -> None:
                if outcome.result() is None:
                    self._deletions[number] = name, serial

            batch.outcome.add_done_callback(note)

        return write

    async def save(self, session_ids: Collection[str], *, last: bool = False) -> None:
        """Returns once a snapshot that was taken during this call is on disk. Calls that wait together share one."""
        needed = self._serial + 1
        async with self._lock:
            if self._saved >= needed and not last:
                return
            self._serial += 1
            header = {"kind": "snapshot", "serial": self._serial, "ended_epoch": self._host.epoch if last else 0}
            documents = [header, *capture(self._host, session_ids)]
            await self._journal.committed()  # a snapshot leaves out a map that has just become durable
            page_size = _LARGE_PAGE if self._host.account.held > _LARGE_STATE_BYTES else _SMALL_PAGE
            await asyncio.to_thread(self._write, documents, page_size)
            self._saved = self._serial
            for number, (_, serial) in list(self._deletions.items()):
                if serial < self._saved:
                    del self._deletions[number]
                    self._journal.pending.remove(number)

    def _write(self, documents: list[Document], page_size: int) -> None:
        try:
            with disk.writing(self._path, _EFFECT):
                RecordFile.create(
                    disk.start_draft(self._path), enumerate(records_of(documents), 1), page_size=page_size
                )
                disk.publish_draft(self._path)
        finally:
            documents.clear()
            with contextlib.suppress(OSError):
                disk.draft_of(self._path).unlink()
