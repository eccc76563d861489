"""Writes snapshots, one at a time. Each replaces the last only when it is whole and on disk."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection

from tensorsession_server.resources.registry import Document
from tensorsession_server.sessions.host import Host
from tensorsession_server.storage import disk
from tensorsession_server.storage.capture import capture, records_of
from tensorsession_server.storage.documents import Outside
from tensorsession_server.storage.journal import Batch, Journal, Outcome
from tensorsession_server.storage.maps import MapName
from tensorsession_server.storage.segment import Record
from tensorsession_server.storage.snapshot_file import SnapshotFile

_EFFECT = "no snapshot was saved, and the last one stays"


class Snapshots:
    """`serial` is how many there have been. `deletions` is as `Recovered` has it."""

    def __init__(
        self, file: SnapshotFile, host: Host, journal: Journal, serial: int, deletions: dict[int, tuple[MapName, int]]
    ) -> None:
        self._file = file
        self._host = host
        self._journal = journal
        self._serial = self.saved = serial
        self._deletions = deletions
        self._lock = asyncio.Lock()

    def note_deletion(self, name: MapName) -> Callable[[Batch], None]:
        """A snapshot may have the map from before it was durable, and must not bring that back."""
        serial = self._serial

        def write(batch: Batch) -> None:
            number = batch.add(Record({"kind": "deletion", "name": name, "cuts": serial}))

            def note(outcome: Outcome) -> None:
                if outcome.result() is None:
                    self._deletions[number] = name, serial

            batch.outcome.add_done_callback(note)

        return write

    async def save(self, session_ids: Collection[str], *, last: bool = False) -> None:
        """Returns once a snapshot that was taken during this call is on disk. Calls that wait together share one."""
        needed = self._serial + 1
        async with self._lock:
            if self.saved >= needed and not last:
                return
            self._serial += 1
            header = {"kind": "snapshot", "serial": self._serial, "ended_epoch": self._host.epoch if last else 0}
            documents = [header, *capture(self._host, session_ids)]
            with self._host.account.keeping_what_is_freed():
                await self._journal.committed()  # a snapshot leaves out a map that has just become durable
                await asyncio.to_thread(self._write, documents)
            self.saved = self._serial
            for number, (_, serial) in list(self._deletions.items()):
                if serial < self.saved:
                    del self._deletions[number]
                    self._journal.pending.remove(number)

    def _write(self, documents: list[Document]) -> None:
        outside: Outside = {}
        with disk.writing(self._file.path, _EFFECT):
            self._file.write(records_of(documents, outside), outside)
