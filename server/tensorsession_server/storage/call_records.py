"""The replies of calls that changed durable maps, for retries that come after a restart. They stay on disk."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from tensorsession._protocol.messages import CallId
from tensorsession_server.resources import fields
from tensorsession_server.sessions.durability import StoredReply
from tensorsession_server.sessions.replies import MAX_CLIENTS, RETRY_WINDOW_SECONDS, not_kept
from tensorsession_server.storage.documents import Document
from tensorsession_server.storage.journal import Batch, Journal

_MAX_RECORDS = MAX_CLIENTS


class Kept(NamedTuple):
    record: int
    # Of its reply. 0 if the reply was dropped, and only the fact that the call ran is left.
    size: int
    acknowledged_below: int
    # Which start of the server it ran in.
    start: int
    since: float


def read_kept(number: int, document: Document) -> tuple[str, int, Kept]:
    size, below, start = (fields.count(document[name]) for name in ("size", "acknowledged_below", "start"))
    kept = Kept(number, size, below, start, time.monotonic())
    return fields.text(document["client"]), fields.count(document["sequence"]), kept


class CallRecords:
    """One tenant's. `lose_track` is told the start of a call that is forgotten while it may yet be retried."""

    def __init__(self, journal: Journal, tenant: str, limit: int, lose_track: Callable[[int], None]) -> None:
        self._journal = journal
        self._tenant = tenant
        self._limit = limit
        self._lose_track = lose_track
        self._clients: dict[str, dict[int, Kept]] = {}
        self._all: OrderedDict[tuple[str, int], None] = OrderedDict()  # oldest first
        self._with_replies: OrderedDict[tuple[str, int], None] = OrderedDict()
        self._bytes = 0

    def keep(self, call_id: CallId, reply: StoredReply, start: int) -> None:
        size = 1 + len(reply.body) + sum([payload.nbytes for payload in reply.payloads])
        kept = Kept(0, size if size <= self._limit else 0, call_id.acknowledged_below, start, time.monotonic())
        document = self._document(call_id.client, call_id.sequence, kept)
        if kept.size:
            document.update(reply=reply.body, payloads=list(reply.payloads))
        self._journal.add_change(_NewRecord(self, document, kept))

    def add(self, client: str, sequence: int, kept: Kept) -> None:
        """Notes a record that is in the journal."""
        if (client, sequence) in self._all:
            self._forget(client, sequence)
        self._clients.setdefault(client, {})[sequence] = kept
        self._all[client, sequence] = None
        if kept.size:
            self._with_replies[client, sequence] = None
            self._bytes += kept.size
        while self._bytes > self._limit:
            self._drop_reply(*next(iter(self._with_replies)))
        while self._all:
            client, sequence = next(iter(self._all))
            oldest = self._clients[client][sequence]
            if kept.since - oldest.since < RETRY_WINDOW_SECONDS:
                if len(self._all) <= _MAX_RECORDS:
                    break
                self._lose_track(oldest.start)
            self._forget(client, sequence)

    def acknowledge(self, call_id: CallId) -> None:
        for sequence in list(self._clients.get(call_id.client, ())):
            if sequence < call_id.acknowledged_below:
                self._forget(call_id.client, sequence)

    async def reply(self, call_id: CallId) -> StoredReply | None:
        calls = self._clients.get(call_id.client, {})
        kept = calls.get(call_id.sequence)
        if kept is None and all(call_id.sequence >= each.acknowledged_below for each in calls.values()):
            return None
        if kept is None or not kept.size:
            raise not_kept()
        document, tensor = await self._journal.read(kept.record)
        return StoredReply(tensor(document["reply"]).tobytes(), fields.many(tensor)(document["payloads"]))

    def _document(self, client: str, sequence: int, kept: Kept) -> Document:
        about = {"size": kept.size, "acknowledged_below": kept.acknowledged_below, "start": kept.start}
        return {"kind": "call", "tenant": self._tenant, "client": client, "sequence": sequence, **about}

    def _drop_reply(self, client: str, sequence: int) -> None:
        kept = self._clients[client][sequence]
        self._release(client, sequence, kept)
        kept = kept._replace(size=0)
        number = self._journal.pending.add(self._document(client, sequence, kept))
        self._clients[client][sequence] = kept._replace(record=number)

    def _forget(self, client: str, sequence: int) -> None:
        self._release(client, sequence, self._clients[client].pop(sequence))
        del self._all[client, sequence]
        if not self._clients[client]:
            del self._clients[client]

    def _release(self, client: str, sequence: int, kept: Kept) -> None:
        self._journal.pending.remove(kept.record)
        self._with_replies.pop((client, sequence), None)
        self._bytes -= kept.size


class _NewRecord:
    def __init__(self, records: CallRecords, document: Document, kept: Kept) -> None:
        self._records = records
        self._document = document
        self._kept = kept

    def write(self, batch: Batch) -> None:
        self._kept = self._kept._replace(record=batch.add(self._document))

    def finish(self, *, committed: bool) -> None:
        if committed:
            self._records.add(self._document["client"], self._document["sequence"], self._kept)
