"""Keeps a map in the journal: one record for the map, and one for each key."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tensorsession.errors import Aborted
from tensorsession_server.resources.containers import Containers
from tensorsession_server.resources.staging_map.images import ItemImage, image_of, images_at, restore
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.store import Part, count_of, keys_of
from tensorsession_server.storage.journal import Batch, Journal
from tensorsession_server.storage.maps import MapName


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
        # The numbers of its committed records. It has none until its first commit.
        self.record: int | None = None
        self.item_records: dict[int, int] = {}
        self.deleted = False
        # Whether an undo has ever put back items that a take still thinks are its own.
        self.has_revoked = False
        self._on_delete = on_delete
        self._change: _MapChange | None = None
        staging.journal = self

    def before_change(self, keys: Iterable[int | None]) -> None:
        self.journal.wake()
        self.change().remember(keys)

    def after_put(self, keys: Iterable[int]) -> None:
        before = self.change().items_before
        for key in keys:
            before.setdefault(key, [])

    def before_commit(self, parts: Sequence[Part]) -> None:
        keys = keys_of(list(filter(None, map(self.staging.store.still_claimed, parts))))
        if self.has_revoked and len(keys) < count_of(parts):
            self.staging.give_back(parts)
            raise Aborted("the taken items were cleared or replaced, or went back after a failed write", "TAKE_ENDED")
        if keys:
            self.before_change(keys)

    def before_serving(self) -> None:
        self.journal.wake()

    def before_destroy(self) -> None:
        self.before_change(self.staging.all_keys())
        self.change().write_deletion = self._on_delete(self.name)
        self.deleted = True

    async def committed(self) -> None:
        await self.journal.committed()

    def change(self, *, flush: bool = True) -> _MapChange:
        if self._change is None or self._change.batch is not self.journal.pending:
            self._change = _MapChange(self)
            self.journal.pending.changes.append(self._change)
        if flush:
            self.journal.flush()
        return self._change


class _MapChange:
    """What one batch does to one map. It keeps what was there before, on the ledger, until that is of no more use."""

    def __init__(self, durable: DurableMap) -> None:
        self.batch = durable.journal.pending
        self.items_before: dict[int, list[ItemImage]] = {}
        self.write_deletion: Callable[[Batch], None] | None = None
        self._durable = durable
        self._map_before = image_of(durable.staging)
        self._had_claims = False
        self._record: int | None = None
        self._item_records: dict[int, int | None] = {}

    def remember(self, keys: Iterable[int | None]) -> None:
        durable = self._durable
        for key in keys:
            if key is not None and key not in self.items_before:
                images = self.items_before[key] = images_at(durable.staging, key)
                for image in images:
                    durable.containers.account.pin(image.fields.values())
                    self._had_claims |= image.complete and not durable.staging.store.find_ready(key)

    def write(self, batch: Batch) -> None:
        durable, staging = self._durable, self._durable.staging
        if durable.record is not None:
            batch.remove(durable.record)
        if self.write_deletion is not None:
            self.write_deletion(batch)
        if not durable.deleted:
            about = {"id": durable.identity, "name": durable.name, "since": durable.since}
            self._record = batch.add({"kind": "map", **about, "map": image_of(staging)})
        for key in staging.all_keys() if durable.record is None else self.items_before:
            if key in durable.item_records:
                batch.remove(durable.item_records[key])
            images = [] if durable.deleted else images_at(staging, key)
            document = {"kind": "key", "map": durable.identity, "entries": images}
            self._item_records[key] = batch.add(document) if images else None

    def finish(self, *, committed: bool) -> None:
        durable = self._durable
        images = [image for images in self.items_before.values() for image in images]
        if committed:
            durable.record = self._record
            for key, number in self._item_records.items():
                if number is None:
                    durable.item_records.pop(key, None)
                else:
                    durable.item_records[key] = number
        else:
            self._undo(images)
        durable.containers.account.unpin([tensor for image in images for tensor in image.fields.values()])
        self.items_before = {}

    def _undo(self, images: list[ItemImage]) -> None:
        durable, staging = self._durable, self._durable.staging
        if self.write_deletion is not None:
            durable.deleted = staging.deleted = False
            _, _, container, name = durable.name
            successor = durable.containers.find(type(staging), container, name)
            if successor is not None and isinstance(successor.journal, DurableMap):  # nothing of it is on disk
                successor.journal.deleted, successor.journal = True, None
            durable.containers.put_back(container, name, staging)
        durable.has_revoked |= self._had_claims
        restore(staging, self._map_before, self.items_before, images, force=True)
        durable.journal.after_undo.append(self._resume)

    def _resume(self) -> None:
        if self._durable.record is None and not self._durable.deleted:  # it stays durable, to be written later
            self._durable.change(flush=False)
        self._durable.staging.settle()
