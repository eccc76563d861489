"""Keeps a `Journaled` resource in the journal: a record for it, two for each chunk, and one for each document."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession_server.memory.chunks import Chunk, decode_chunk
from tensorsession_server.resources.containers import Containers
from tensorsession_server.resources.journaled import Journaled, with_arrays
from tensorsession_server.resources.registry import Document
from tensorsession_server.storage import disk
from tensorsession_server.storage.documents import DocumentWriter, TensorTable, chunk_record, parse
from tensorsession_server.storage.journal import Batch, Journal
from tensorsession_server.storage.maps import MapName
from tensorsession_server.storage.segment import Place, Record

# A whole document is written when those after the last one have outgrown it by this much.
_SLACK_BYTES = 256 * 1024
_RECORD_BYTES = 512


class Stored(NamedTuple):
    """What the log has of a resource, by the numbers of its records."""

    record: int | None
    documents: list[int]
    chunks: dict[Chunk, tuple[Any, int, int]]  # its label, the record of that, and its own


def _record_of(document: Document, owner: int) -> Record:
    return DocumentWriter().record(document, kind="changes", resource=owner)


def load(resource: Journaled, records: Iterable[Record], chunks: Iterable[tuple[Chunk, Any]]) -> None:
    documents = []
    for about, blobs in records:
        definitions, document = parse(about["text"])
        documents.append(with_arrays(document, TensorTable({}).read(definitions, blobs)))
    resource.load(documents, chunks)


def recover(
    resource: Journaled,
    record: int,
    documents: Sequence[int],
    labels: Sequence[tuple[int, Document]],
    places: dict[int, Place],
) -> Stored:
    stored = Stored(record, list(documents), {})

    def read(number: int, about: Document) -> tuple[Chunk, Any]:
        chunk, label = decode_chunk(*places[about["chunk"]].read()), about["label"]
        chunk.place, label = places[about["chunk"]], label if type(label) is int else np.frombuffer(label, np.int64)
        stored.chunks[chunk] = label, number, about["chunk"]
        return chunk, label

    load(resource, (places[number].read() for number in documents), (read(*each) for each in labels))
    return stored


class DurableResource:
    """`since` and `on_delete` are as for a `DurableMap`. With nothing `stored`, it writes what the resource has now."""

    def __init__(
        self,
        journal: Journal,
        containers: Containers,
        name: MapName,
        resource: Journaled,
        identity: int,
        since: int,
        on_delete: Callable[[MapName], Callable[[Batch], None]],
        stored: Stored | None = None,
    ) -> None:
        self.journal = journal
        self.name = name
        self.resource = resource
        self.identity = identity
        self.since = since
        self.stored = stored or Stored(None, [], {})
        self._containers = containers
        self._on_delete = on_delete
        self._change: _Change | None = None
        self._undoing = self._undeleting = self._disowned = False
        # In bytes: how far the documents after the whole one may yet grow. It is unknown after a restart.
        self.slack = 0
        # What an undo goes back to until the first commit.
        self._first = None if stored else (resource.changes(whole=True), list(resource.chunks()))
        resource.journal = self
        resource.on_journal()
        if stored is None:
            self._write_all()

    def before_change(self, *, urgent: bool) -> None:
        self._current(urgent=urgent)

    def on_chunk(self, chunk: Chunk, label: int | Array | None) -> None:
        if not self._undoing:
            self._current().chunks[chunk] = label

    def on_all_change(self) -> None:
        self._current().whole = True

    def require_room(self, size: int) -> None:
        if not self.journal.has_room(size):
            raise disk.no_room()

    def may_copy(self, size: int) -> bool:
        return not self.journal.failing and self.journal.has_room(size)

    def before_serving(self) -> None:
        self.journal.wake()

    def before_destroy(self) -> None:
        self._current().write_deletion = self._on_delete(self.name)

    def undo(self, *, deleted: bool) -> None:
        """It is told of each change that failed, and then goes back to what the log has."""
        self._undeleting |= deleted
        if not self._undoing:
            self._undoing = True
            self.journal.after_undo.append(self._go_back)

    def committed(self) -> None:
        self._first = None

    def _current(self, *, urgent: bool = True) -> _Change:
        if self._change is None or self._change.batch is not self.journal.pending:
            self._change = _Change(self)
            self.journal.pending.changes.append(self._change)
        if urgent and not self._undoing:
            self.journal.flush()
        return self._change

    def _write_all(self) -> None:
        change = self._current()
        change.chunks, change.whole = dict(self.resource.chunks()), True

    def _go_back(self) -> None:
        resource, stored, (_, _, container, name) = self.resource, self.stored, self.name
        if self._undeleting and not self._disowned:
            successor = self._containers.find(type(resource), container, name)
            if successor is not None and isinstance(successor.journal, DurableResource):  # nothing of it is on disk
                successor.journal._disowned, successor.journal = True, None
            self._containers.put_back(container, name, resource)
        if self._disowned or self._containers.find(type(resource), container, name) is not resource:
            return
        account = self._containers.account.root
        was_lenient, account.lenient = account.lenient, True
        try:
            if self._first is not None:
                twins = [(chunk.twin(), label) for chunk, label in self._first[1]]
                load(resource, [_record_of(self._first[0], 0)], twins)
                self._write_all()
                self.journal.pending.overdue = True
            else:
                self.stored = stored = stored._replace(
                    chunks={chunk.twin(): each for chunk, each in stored.chunks.items()}
                )
                records = [self.journal.log.places[number].read() for number in stored.documents]
                load(resource, records, [(chunk, label) for chunk, (label, _, _) in stored.chunks.items()])
        finally:
            account.lenient, self._undoing, self._undeleting = was_lenient, False, False
        resource.settle()


class _Change:
    """What one batch does to one resource."""

    def __init__(self, durable: DurableResource) -> None:
        self.batch = durable.journal.pending
        self.chunks: dict[Chunk, int | Array | None] = {}
        self.whole = False
        self.write_deletion: Callable[[Batch], None] | None = None
        self._durable = durable
        self._added: dict[Chunk, tuple[Any, int, int]] = {}
        self._record: int | None = None
        self._document = 0

    def write(self, batch: Batch) -> None:
        durable, stored = self._durable, self._durable.stored
        if self.write_deletion is not None:
            self.write_deletion(batch)
            batch.removed += [*filter(None, [stored.record]), *stored.documents]
            batch.removed += [number for _, *numbers in stored.chunks.values() for number in numbers]
            return
        about = {"kind": "resource", "id": durable.identity, "name": durable.name, "since": durable.since}
        self._record = stored.record or batch.add(Record(about))
        for chunk, label in self.chunks.items():
            if label is None:
                batch.removed += stored.chunks[chunk][1:] if chunk in stored.chunks else ()
                continue
            own, text = batch.add(chunk_record(chunk)), label if isinstance(label, int) else label.tobytes()
            about = {"kind": "label", "resource": durable.identity, "chunk": own, "label": text}
            self._added[chunk] = label, batch.add(Record(about)), own
        # On a full disk a consumer must be able to go on, with no room for a whole document.
        self.whole |= durable.slack < 0 and durable.may_copy(durable.resource.usage().size * 40)
        document = durable.resource.changes(whole=self.whole)
        self._document = batch.add(lambda: _record_of(document, durable.identity))
        batch.removed += stored.documents if self.whole else ()

    def finish(self, *, committed: bool) -> None:
        durable, stored = self._durable, self._durable.stored
        if not committed:
            durable.undo(deleted=self.write_deletion is not None)
        elif self.write_deletion is not None:
            durable.stored = Stored(None, [], {})
        else:
            places = durable.journal.log.places
            for chunk in self.chunks:
                stored.chunks.pop(chunk, None)
            stored.chunks.update(self._added)
            for chunk, (_, _, number) in self._added.items():
                chunk.place = places[number]
                if chunk.shelf is not None and chunk.account is not None and chunk.arrays is not None:
                    chunk.shelf.spiller.offer(chunk)
            if self.whole:
                stored.documents.clear()
            stored.documents.append(self._document)
            size = places[self._document].size + _RECORD_BYTES
            durable.slack = size + _SLACK_BYTES if self.whole else durable.slack - size
            durable.stored = stored._replace(record=self._record)
            durable.committed()
        self.chunks, self._added = {}, {}
