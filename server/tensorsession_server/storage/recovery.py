"""Reads a journal, and changes nothing in it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from tensorsession_server.resources import fields
from tensorsession_server.resources.staging_map import images
from tensorsession_server.resources.staging_map.images import ItemImage
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.sessions.host import Host
from tensorsession_server.storage import maps
from tensorsession_server.storage.call_records import Kept, read_kept
from tensorsession_server.storage.documents import Document, TensorTable, parse
from tensorsession_server.storage.record_file import RecordFile


@dataclass
class History:
    """The starts of servers on a directory, counted from 1."""

    start: int = 0
    # Those of the latest starts, oldest first.
    epochs: list[int] = field(default_factory=list)
    # Up to this start, a call that has no record may have run all the same.
    unsure_through: int = 0

    def start_of(self, epoch: int) -> int:
        """0 for an epoch of another directory, or of long ago."""
        return self.start - self.epochs[::-1].index(epoch) if epoch in self.epochs else 0

    def document(self) -> Document:
        return {"kind": "history", "start": self.start, "epochs": self.epochs[:], "unsure_through": self.unsure_through}


class RecoveredMap(NamedTuple):
    staging: StagingMap
    identity: int
    since: int
    record: int
    item_records: dict[int, int]


class Recovered:
    """What a journal holds, with the number of each record. Its maps are in the host already."""

    def __init__(self) -> None:
        self.history = History()
        self.history_record: int | None = None
        self.sessions: dict[str, tuple[int, Document]] = {}
        self.maps: dict[maps.MapName, RecoveredMap] = {}
        # By record: a durable map that was deleted, and the serial of the latest snapshot then.
        self.deletions: dict[int, tuple[maps.MapName, int]] = {}
        self.calls: list[tuple[str, str, int, Kept]] = []
        self.last_number = 0

    def load(self, file: RecordFile, host: Host) -> None:
        map_documents: list[tuple[int, Document]] = []
        items: defaultdict[int, dict[int, list[ItemImage]]] = defaultdict(dict)
        room = host.account.limit
        for record in file:
            definitions, document = parse(record)
            number = self.last_number = fields.between(1, 2**62)(record.number)
            kind = document["kind"]
            if kind == "key":
                room -= sum(record.blob_sizes)
                if room < 0:
                    raise host.account.refusal(host.account.available() - room)
                tensors = TensorTable().read(record, definitions)
                items[document["map"]][number] = [images.read_item(entry, tensors) for entry in document["entries"]]
                continue
            record.check_blobs()
            if kind == "map":
                map_documents.append((number, document))
            else:
                self._note(number, document)
        for number, document in map_documents:
            name, identity = maps.MapName.read(document["name"]), fields.length(document["id"])
            staging, its_items = name.create(host), items.pop(identity, {})
            images.fill(staging, images.read_map_image(document["map"]), list(chain(*its_items.values())))
            numbers = {own[0].key: record for record, own in its_items.items()}
            self.maps[name] = RecoveredMap(staging, identity, fields.length(document["since"]), number, numbers)
        fields.require(not items, "an item of no map")

    def _note(self, number: int, document: Document) -> None:
        kind = document["kind"]
        if kind == "call":
            self.calls.append((fields.text(document["tenant"]), *read_kept(number, document)))
        elif kind == "session":
            self.sessions[fields.text(document["session"])] = number, document
        elif kind == "deletion":
            self.deletions[number] = maps.MapName.read(document["name"]), fields.length(document["cuts"])
        else:
            fields.require(kind == "history", "an unknown kind")
            epochs = list(fields.many(fields.count)(document["epochs"]))
            self.history = History(fields.length(document["start"]), epochs, fields.length(document["unsure_through"]))
            self.history_record = number
