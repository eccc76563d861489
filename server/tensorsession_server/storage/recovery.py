"""Reads a journal into a host, and changes nothing on disk."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorsession._protocol.dtypes import Array
from tensorsession_server.memory.chunks import Chunk, decode_chunk
from tensorsession_server.resources import fields
from tensorsession_server.resources.journaled import Journaled
from tensorsession_server.resources.registry import Document
from tensorsession_server.resources.staging_map.blocks import GONE, Block
from tensorsession_server.resources.staging_map.images import BlockImage, MapImage, put_in, read_gaps
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.sessions.host import Host
from tensorsession_server.storage.call_records import Kept
from tensorsession_server.storage.documents import read_item
from tensorsession_server.storage.durable_map import Saved, Version
from tensorsession_server.storage.durable_resource import Stored, recover
from tensorsession_server.storage.maps import MapName
from tensorsession_server.storage.segment import Place, Record


@dataclass
class History:
    """The starts of servers on a directory, counted from 1."""

    start: int = 0
    # Those of the latest starts, oldest first.
    epochs: list[int] = field(default_factory=list)
    # Up to this start, a call that has no record may have run all the same.
    unsure_through: int = 0
    # The serial of the last snapshot that is known to have been saved.
    snapshots: int = 0
    # The memory limits of the last start: the server's, a tenant's and a session's.
    limits: Sequence[int] = ()

    def start_of(self, epoch: int) -> int:
        """0 for an epoch of another directory, or of long ago."""
        return self.start - self.epochs[::-1].index(epoch) if epoch in self.epochs else 0

    def record(self) -> Record:
        return Record({"kind": "history", **vars(self)})


def memory_limits(host: Host) -> list[int]:
    return [host.account.limit, host.limits.max_tenant_memory or 2**62, host.limits.max_session_memory or 2**62]


class RecoveredMap(NamedTuple):
    staging: StagingMap
    identity: int
    since: int
    record: int | None
    # What the map has made of its stored items, or which of them it no longer has as they are.
    changed: list[Item | Block]


class Gaps(NamedTuple):
    """What has changed of a block or an item."""

    record: int
    gaps: bytes
    notes: bytes


class Recovered:
    """What a journal holds, with the number of each record."""

    def __init__(self) -> None:
        self.history = History()
        self.history_record: int | None = None
        self.sessions: dict[str, tuple[int, Document]] = {}
        self.maps: dict[MapName, RecoveredMap] = {}
        # Each with its identity and its `since`.
        self.resources: dict[MapName, tuple[Journaled, int, int, Stored]] = {}
        # By record: a durable map that was deleted, and the serial of the latest snapshot then.
        self.deletions: dict[int, tuple[MapName, int]] = {}
        self.calls: list[tuple[str, Kept]] = []
        # The buffers that have been read, by token, so that those which were one are one again.
        self.shared: dict[int, Array] = {}

    def load(self, places: dict[int, Place], host: Host) -> None:
        # A record names only earlier ones, so from the last down each is known for what it is before it is read.
        maps: list[tuple[int, Document]] = []
        entries: defaultdict[int, list[tuple[int, Any]]] = defaultdict(list)
        gaps: dict[int, Gaps] = {}
        popped: dict[int, Saved] = {}
        chunks: set[int] = set()
        others: defaultdict[int, list[tuple[int, Document]]] = defaultdict(list)  # by the identity of their resource
        for number in sorted(places, reverse=True):
            if number in chunks:
                continue
            about = places[number].about()
            if about["kind"] == "changes":
                others[about["resource"]].append((number, {"kind": "changes"}))
                continue
            if about["kind"] != "item":
                about = places[number].read().about if about["kind"] != "call" else _checked(places[number], about)
            if about["kind"] == "map":
                maps.append((number, about))
            elif about["kind"] in ("resource", "label"):
                chunks.add(about.get("chunk", 0))
                others[about["id" if about["kind"] == "resource" else "resource"]].append((number, about))
            elif about["kind"] == "gaps":
                gaps[about["block"]] = Gaps(number, about["gaps"], about.get("notes", b""))
            elif about["kind"] in ("item", "block"):
                chunks.add(about.get("chunk", 0))
                entries[about["map"]].append((number, about))
            else:
                self.note(number, about, popped)
        host.account.lenient = bool(self.history.limits) and all(
            map(int.__ge__, memory_limits(host), self.history.limits)
        )
        alive = {about["id"]: self._create(number, about, host) for number, about in reversed(maps)}
        for owner, own in entries.items():
            for number, about in reversed(own):
                if not _is_kept_for_a_reply(number, about, places, gaps, popped):
                    fields.require(owner in alive, "an item of no map")
                    place = places[about.get("chunk", number)]
                    if place.size > host.account.limit:
                        raise host.account.refusal(place.size)
                    self._put_in(alive[owner], number, about, _read(place), gaps.get(number), popped)
        fields.require(all(saved.committed for saved in popped.values()), "a reply whose items are missing")
        for identity, records in others.items():
            self._load_resource(identity, records[::-1], places, host)

    def _load_resource(
        self, identity: int, records: list[tuple[int, Document]], places: dict[int, Place], host: Host
    ) -> None:
        (number, about), rest = records[0], records[1:]
        resource = (name := MapName.read(about["name"])).create(host)
        documents = [each for each, other in rest if other["kind"] == "changes"]
        stored = recover(resource, number, documents, [each for each in rest if each[1]["kind"] == "label"], places)
        self.resources[name] = resource, identity, fields.length(about["since"]), stored

    def note(self, number: int, about: Document, popped: dict[int, Saved]) -> None:
        kind = about["kind"]
        if kind == "call":
            kept = Kept.read(number, about)
            kept.items = [popped.setdefault(named, Saved(None)) for named, _ in about.get("popped", ())]
            for saved in kept.items:
                saved.replies += 1
            self.calls.append((fields.text(about["tenant"]), kept))
        elif kind == "session":
            self.sessions[fields.text(about["session"])] = number, about
        elif kind == "deletion":
            self.deletions[number] = MapName.read(about["name"]), fields.length(about["cuts"])
        else:
            fields.require(kind == "history", "an unknown kind")
            start, unsure_through = fields.length(about["start"]), fields.length(about["unsure_through"])
            epochs, limits = (list(fields.many(fields.count)(about.get(name, []))) for name in ("epochs", "limits"))
            self.history = History(start, epochs, unsure_through, fields.length(about.get("snapshots", 0)), limits)
            self.history_record = number

    def _create(self, number: int | None, about: Document, host: Host) -> RecoveredMap:
        name = MapName.read(about["name"])
        staging = name.create(host)
        found = self.maps[name] = RecoveredMap(
            staging, fields.length(about["id"]), fields.length(about["since"]), number, []
        )
        MapImage.read(about["map"]).apply(staging)
        if number is not None:
            staging.store.on_change, staging.store.may_copy = found.changed.append, lambda _: False
        return found

    def _put_in(
        self,
        found: RecoveredMap,
        number: int,
        about: Document,
        read: Record | Chunk,
        gaps: Gaps | None,
        popped: dict[int, Saved],
    ) -> None:
        image: Any
        if isinstance(read, Chunk):
            image = BlockImage.read(read, about["labels"], gaps.gaps if gaps else b"", bytes, gaps and gaps.notes)
            numbers: tuple[int, ...] = (number, about["chunk"], *(gaps or ())[:1])
        else:
            image, numbers = read_item(read, self.shared), (number, *(gaps or ())[:1])
            if gaps is not None:
                image = image._replace(notes=tuple(memoryview(gaps.notes).cast("H")))
        entry = image.entry()
        saved = entry.saved = popped.get(number) or Saved(entry)
        saved.entry, saved.dead = entry, False
        saved.committed = saved.written = Version(numbers, image)
        put_in(found.staging, entry)
        if found.changed[-1:] == [entry] and found.staging.has(entry):
            found.changed.pop()


def _checked(place: Place, about: Document) -> Document:
    place.check()
    return about


def _is_kept_for_a_reply(
    number: int, about: Document, places: dict[int, Place], gaps: dict[int, Gaps], popped: dict[int, Saved]
) -> bool:
    """Notes it if so."""
    numbers: tuple[int, ...] = (number,)
    if about["kind"] == "block":
        count = fields.between(1, 2**32)(about["count"])
        if number not in gaps or read_gaps(gaps[number].gaps, count).count(GONE) < count:
            return False
        numbers = number, about["chunk"], gaps[number].record
    elif number not in popped:
        return False
    for each in numbers:
        places[each].check()
    popped[number].committed = popped[number].written = Version(numbers, None)
    return True


def _read(place: Place) -> Record | Chunk:
    record = place.read()
    if record.about["kind"] != "chunk":
        return record
    chunk = decode_chunk(*record)
    chunk.place = place
    return chunk
