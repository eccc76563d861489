"""The replies of calls that changed durable maps, for retries that come after a restart. They stay on disk."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from tensorsession._protocol.messages import CallId
from tensorsession_server.memory.chunks import decode_chunk
from tensorsession_server.resources import fields
from tensorsession_server.resources.staging_map.blocks import Span
from tensorsession_server.resources.staging_map.images import BlockImage
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.store import Part
from tensorsession_server.sessions.durability import StoredReply
from tensorsession_server.sessions.replies import MAX_CLIENTS, RETRY_WINDOW_SECONDS, not_kept
from tensorsession_server.storage import disk
from tensorsession_server.storage.documents import read_item
from tensorsession_server.storage.durable_map import Saved
from tensorsession_server.storage.journal import Batch, Journal
from tensorsession_server.storage.log import JOURNAL
from tensorsession_server.storage.segment import Place, Record

_MAX_RECORDS = MAX_CLIENTS


class Kept(Struct):
    """A call that ran."""

    client: str
    sequence: int
    # Of its reply. 0 if the reply was dropped, and only the fact that the call ran is left.
    size: int
    acknowledged_below: int
    # Which start of the server it ran in.
    start: int
    since: float
    record: int = 0
    # What it popped.
    items: Sequence[Saved] = ()

    @classmethod
    def read(cls, number: int, about: dict[str, Any]) -> Kept:
        sequence, size, below, start = (
            fields.count(about[name]) for name in ("sequence", "size", "acknowledged_below", "start")
        )
        return cls(fields.text(about["client"]), sequence, size, below, start, time.monotonic(), number)

    def about(self, tenant: str) -> dict[str, Any]:
        return {
            "kind": "call",
            "tenant": tenant,
            "client": self.client,
            "sequence": self.sequence,
            "size": self.size,
            "acknowledged_below": self.acknowledged_below,
            "start": self.start,
        }


class CallRecords:
    """One tenant's. `lose_track` is told the start of a call that is forgotten while it may yet be retried."""

    def __init__(self, journal: Journal, tenant: str, limit: int, lose_track: Callable[[int], None]) -> None:
        self.journal = journal
        self.tenant = tenant
        self._limit = limit
        self._lose_track = lose_track
        self._clients: dict[str, dict[int, Kept]] = {}
        self._all: OrderedDict[int, Kept] = OrderedDict()  # by id, oldest first
        self._with_replies: OrderedDict[int, Kept] = OrderedDict()
        self._bytes = 0

    def keep(self, call_id: CallId, reply: StoredReply, start: int) -> None:
        size = 1 + len(reply.body) + sum([each.nbytes for each in (*reply.payloads, *reply.popped)])
        if size > self._limit:
            size, reply = 0, StoredReply()
        kept = Kept(call_id.client, call_id.sequence, size, call_id.acknowledged_below, start, time.monotonic())
        kept.items = [(part if type(part) is Item else part.block).saved for part in reply.popped]  # type: ignore[union-attr]
        for saved in kept.items:
            saved.replies += 1
        self.journal.add_change(_NewRecord(self, kept, reply))

    def add(self, kept: Kept) -> None:
        """Notes a record that is in the journal."""
        if (earlier := self._clients.get(kept.client, {}).get(kept.sequence)) is not None:
            self._forget(earlier)
        self._clients.setdefault(kept.client, {})[kept.sequence] = self._all[id(kept)] = kept
        if kept.size:
            self._with_replies[id(kept)] = kept
            self._bytes += kept.size
        while self._bytes > self._limit:
            self._release(oldest := next(iter(self._with_replies.values())))
            oldest.record = self.journal.pending.add(Record(oldest.about(self.tenant)))
        while self._all:
            oldest = next(iter(self._all.values()))
            if kept.since - oldest.since < RETRY_WINDOW_SECONDS:
                if len(self._all) <= _MAX_RECORDS:
                    break
                self._lose_track(oldest.start)
            self._forget(oldest)

    def acknowledge(self, call_id: CallId) -> None:
        if calls := self._clients.get(call_id.client):
            for kept in list(calls.values()):
                if kept.sequence < call_id.acknowledged_below:
                    self._forget(kept)

    async def reply(self, call_id: CallId) -> StoredReply | None:
        calls = self._clients.get(call_id.client, {})
        kept = calls.get(call_id.sequence)
        if kept is None and all(call_id.sequence >= each.acknowledged_below for each in calls.values()):
            return None
        if kept is None or not kept.size:
            raise not_kept()
        numbers = [number for saved in kept.items if saved.committed for number in saved.committed.numbers[:2]]
        places = {number: self.journal.log.places[number] for number in (kept.record, *numbers)}
        return await asyncio.to_thread(_read_reply, places, kept.record)

    def _forget(self, kept: Kept) -> None:
        self._release(kept)
        del self._all[id(kept)], self._clients[kept.client][kept.sequence]
        if not self._clients[kept.client]:
            del self._clients[kept.client]

    def _release(self, kept: Kept) -> None:
        self.journal.pending.remove(kept.record)
        for saved in kept.items:
            saved.let_go(self.journal)
        self._with_replies.pop(id(kept), None)
        self._bytes -= kept.size
        kept.size, kept.items = 0, ()


class _NewRecord:
    def __init__(self, records: CallRecords, kept: Kept, reply: StoredReply) -> None:
        self._records = records
        self._kept = kept
        self._reply = reply

    def write(self, batch: Batch) -> None:
        about, reply = self._kept.about(self._records.tenant), self._reply
        about["reply"] = reply.body
        if reply.popped:  # whose map has written them already
            about["popped"] = [
                (saved.written.numbers[0], part.numbers.astype(np.uint32).tobytes() if isinstance(part, Span) else None)
                for saved, part in zip(self._kept.items, reply.popped, strict=True)
                if saved.written is not None
            ]
        self._kept.record = batch.add(Record(about, reply.payloads))

    def finish(self, *, committed: bool) -> None:
        if committed:
            self._records.add(self._kept)
        else:
            for saved in self._kept.items:
                saved.let_go(self._records.journal)


def _read_reply(places: dict[int, Place], number: int) -> StoredReply:
    def part(number: int, rows: bytes | None) -> Part:
        record = places[number].read()
        if rows is None:
            return read_item(record, {}).entry()
        chunk = decode_chunk(*places[record.about["chunk"]].read())
        numbers = np.frombuffer(rows, np.uint32).astype(np.int64)
        return Span(BlockImage.read(chunk, record.about["labels"], b"", bytes).entry(), numbers, len(numbers))

    with disk.reading(Path(JOURNAL), "restore --state-dir from a backup"):
        about, payloads = places[number].read()
        return StoredReply(about["reply"], payloads, [part(*each) for each in about.get("popped", ())])
