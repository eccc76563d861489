"""Keeps a map in the journal: a record for the map, one for each single item, and two for each block.

What changes of an item or a block, its gaps and its notes, is one more record, so that its tensors are written once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tensorsession.errors import Aborted
from tensorsession_server.resources.containers import Containers
from tensorsession_server.resources.staging_map.blocks import GONE, Block
from tensorsession_server.resources.staging_map.images import (
    BlockImage,
    ItemImage,
    MapImage,
    image_of,
    packed_notes,
    put_in,
)
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.store import Part, count_of
from tensorsession_server.storage import disk
from tensorsession_server.storage.documents import DocumentWriter, chunk_record
from tensorsession_server.storage.journal import Batch, Entry, Journal
from tensorsession_server.storage.maps import MapName
from tensorsession_server.storage.segment import Record


class Version(NamedTuple):
    """An item's record, or a block's own and its chunk's; then that of its gaps and notes, if it has any."""

    numbers: tuple[int, ...]
    image: Any


class Saved:
    """What the log has of an item or a block.

    The stored reply of a pop names the records of its items, instead of holding a copy, and so keeps them in the log.
    """

    __slots__ = ("committed", "dead", "entry", "replies", "written")

    def __init__(self, entry: Item | Block | None, version: Version | None = None) -> None:
        self.entry = entry
        self.committed = self.written = version
        self.dead = entry is None  # whether it has left its map, as far as the log knows
        self.replies = 0

    def let_go(self, journal: Journal) -> None:
        """One reply less names it."""
        self.replies -= 1
        self.remove_if_unused(journal)

    def remove_if_unused(self, journal: Journal) -> None:
        if self.dead and not self.replies and self.committed is not None:
            for number in self.committed.numbers:
                journal.pending.remove(number)
            self.committed = self.written = None


class DurableMap:
    """`since` is the last start of the server in which the map may have changed without the journal, or 0.

    `on_delete` is told of the map's deletion, and gives what adds that to a batch.
    """

    def __init__(
        self,
        journal: Journal,
        containers: Containers,
        name: MapName,
        staging: StagingMap,
        identity: int,
        since: int,
        on_delete: Callable[[MapName], Callable[[Batch], None]],
    ) -> None:
        self.journal = journal
        self.containers = containers
        self.name = name
        self.staging = staging
        self.identity = identity
        self.since = since
        self.record: int | None = None  # it has none until its first commit
        self.deleted = False
        self.has_revoked = False
        self._on_delete = on_delete
        self._change: _MapChange | None = None
        self._undoing: dict[Saved, None] = {}
        self._image_before: MapImage | None = None
        staging.keep_in(self, self._may_copy)

    def before_change(self) -> None:
        self.change()

    def on_change(self, entry: Item | Block) -> None:
        saved = entry.saved = entry.saved or Saved(entry)
        self.change().entries[saved] = entry

    def require_room(self, size: int) -> None:
        if not self.journal.has_room(size):
            raise disk.no_room()

    def before_commit(self, parts: Sequence[Part]) -> None:
        if self.has_revoked and count_of(list(filter(None, map(self.staging.store.still_claimed, parts)))) < count_of(
            parts
        ):
            self.staging.give_back(parts)
            raise Aborted("the taken items were cleared or replaced, or went back after a failed write", "TAKE_ENDED")
        if parts:
            self.change()

    def before_serving(self) -> None:
        self.journal.wake()

    def before_all_change(self) -> None:
        self.change()
        for entry in self.staging.entries():
            self.on_change(entry)

    def take_over(self) -> None:
        """For a map that has just become durable. An undo goes back to what it has now."""
        self.change()
        for entry in self.staging.entries():
            entry.saved = Saved(
                entry, Version((), ItemImage.of(entry) if isinstance(entry, Item) else BlockImage.of(entry))
            )
            self.on_change(entry)

    def before_destroy(self) -> None:
        self.before_all_change()
        self.change().write_deletion = self._on_delete(self.name)
        self.deleted = True

    async def committed(self) -> None:
        await self.journal.committed()

    def change(self) -> _MapChange:
        change = self._change
        if change is None or change.batch is not self.journal.pending:
            change = self._change = _MapChange(self)
            self.journal.pending.changes.append(change)
        if not change.batch.wanted and self._image_before is None:  # what an undo does waits for the next call
            self.journal.flush()
        return change

    def undo(self, entries: Iterable[Saved], image: MapImage) -> None:
        """It is told of the later changes first, and undoes them all together."""
        if self._image_before is None:
            self.journal.after_undo.append(self._go_back)
        self._undoing |= dict.fromkeys(entries)
        self._image_before = image

    def _may_copy(self, size: int) -> bool:
        return self._image_before is None and not self.journal.failing and (not size or self.journal.has_room(size))

    def _go_back(self) -> None:
        staging, undoing, self._undoing = self.staging, self._undoing, {}
        assert self._image_before is not None
        if not self.deleted:
            for saved in undoing:
                assert saved.entry is not None
                self.has_revoked |= staging.discard(saved.entry) or saved.committed is not None
            self._image_before.apply(staging)
            self.change().start_anew()
            self.journal.pending.overdue |= self.record is None
            for saved in undoing:
                if saved.committed is not None:
                    if isinstance(image := saved.committed.image, BlockImage):
                        image.chunk = image.chunk.twin()
                    entry = saved.entry = image.entry()
                    entry.saved, saved.written = saved, saved.committed
                    put_in(staging, entry, force=True)
                    self.on_change(entry)  # in case it has yet to be written
        self._image_before = None
        staging.settle()


class _MapChange:
    """What one batch does to one map."""

    def __init__(self, durable: DurableMap) -> None:
        self.batch = durable.journal.pending
        self.entries: dict[Saved, Item | Block] = {}
        self.write_deletion: Callable[[Batch], None] | None = None
        self._durable = durable
        self._image_before = image_of(durable.staging)
        self._record: int | None = None
        self._gone: list[Saved] = []

    def start_anew(self) -> None:
        self.entries, self._image_before = {}, image_of(self._durable.staging)

    def write(self, batch: Batch) -> None:
        durable, staging = self._durable, self._durable.staging
        for saved, entry in self.entries.items():
            there = not durable.deleted and staging.has(entry)
            old = saved.committed if saved.committed is not None and saved.committed.numbers else None
            if not there:
                self._gone.append(saved)
            if not (there or saved.replies):
                saved.written = None
            elif isinstance(entry, Item):
                saved.written = self._item(batch, old, ItemImage.of(entry), there)
            else:
                saved.written = self._block(batch, old, entry, there)
            if old is not None:
                batch.removed += set(old.numbers).difference(saved.written.numbers if saved.written else ())
        if self.write_deletion is not None:
            self.write_deletion(batch)
        image, self._record = image_of(staging), durable.record
        if durable.record is not None and (durable.deleted or image != self._image_before):
            batch.remove(durable.record)
            self._record = None
        if self._record is None and not durable.deleted:
            about = {"kind": "map", "id": durable.identity, "name": durable.name, "since": durable.since, "map": image}
            self._record = batch.add(Record(about))

    def finish(self, *, committed: bool) -> None:
        durable = self._durable
        if not committed:
            self._undo()
            return
        durable.record, places = self._record, durable.journal.log.places
        for saved, entry in self.entries.items():
            is_new, saved.committed = not (saved.committed and saved.committed.numbers), saved.written
            if is_new and saved.written is not None and isinstance(entry, Block):
                entry.chunk.place = places[saved.written.numbers[1]]
                if entry.chunk.shelf is not None and entry.chunk.account is not None and entry.chunk.arrays is not None:
                    entry.chunk.shelf.spiller.offer(entry.chunk)
        for saved in self._gone:
            saved.dead, saved.entry = True, None
            saved.committed = saved.written = saved.committed and Version(saved.committed.numbers, None)
            saved.remove_if_unused(durable.journal)
        self.entries, self._gone = {}, []

    def _item(self, batch: Batch, old: Version | None, image: ItemImage, there: bool) -> Version:
        if old is None or old.image.fields is not image.fields or old.image.complete != image.complete:
            number = batch.add(self._item_record(image))
        elif there and old.image.notes == image.notes:
            return Version(old.numbers, image)
        else:
            number = old.numbers[0]
        if there and image.notes and (notes := packed_notes(image.notes)):
            about = {"kind": "gaps", "block": number, "gaps": b"", "notes": notes}
            return Version((number, batch.add(Record(about))), image)
        return Version((number,), image)

    def _item_record(self, image: ItemImage) -> Entry:
        owner = self._durable.identity
        if image.row_type is None:
            return lambda: DocumentWriter().record({"item": image._replace(notes=())}, kind="item", map=owner)
        packed = image.key, image.rank, image.layout.encoded, image.version, image.row_type.encoded, image.row
        return Record({"kind": "item", "map": owner, "packed": packed})

    def _block(self, batch: Batch, old: Version | None, block: Block, there: bool) -> Version:
        image, owner = BlockImage.of(block), self._durable.identity
        if not there:
            image.states, image.notes = bytes([GONE]) * block.count, b""
        if old is None:
            chunk = batch.add(chunk_record(block.chunk))
            about = {"kind": "block", "map": owner, "chunk": chunk, "count": block.count}
            numbers: tuple[int, ...] = batch.add(lambda: Record(about | {"labels": image.labels()})), chunk
        elif old.image.states.count(GONE) == image.states.count(GONE) and old.image.notes == image.notes:
            return Version(old.numbers, image)
        else:
            numbers = old.numbers[:2]
        if image.states or image.notes:
            changed = {"kind": "gaps", "block": numbers[0]} | ({"notes": image.notes} if image.notes else {})
            numbers += (batch.add(lambda: Record(changed | {"gaps": image.gaps()})),)
        return Version(numbers, image)

    def _undo(self) -> None:
        durable, staging = self._durable, self._durable.staging
        if self.write_deletion is not None:
            durable.deleted = staging.deleted = False
            _, _, container, name = durable.name
            successor = durable.containers.find(type(staging), container, name)
            if successor is not None and isinstance(successor.journal, DurableMap):  # nothing of it is on disk
                successor.journal.deleted, successor.journal = True, None
            durable.containers.put_back(container, name, staging)
        durable.undo(self.entries, self._image_before)
