"""A server's state directory, from its start to its last snapshot."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tensorsession._protocol.messages import CallId
from tensorsession.errors import Aborted, Error, FailedPrecondition
from tensorsession_server.resources import fields
from tensorsession_server.resources.journaled import Journaled
from tensorsession_server.resources.registry import import_kinds
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.sessions.durability import StoredReply
from tensorsession_server.sessions.host import Host
from tensorsession_server.sessions.replies import not_kept
from tensorsession_server.sessions.session import Running, Session
from tensorsession_server.sessions.tenant import Tenant
from tensorsession_server.storage import disk
from tensorsession_server.storage.call_records import CallRecords
from tensorsession_server.storage.capture import session_document
from tensorsession_server.storage.durable_map import DurableMap
from tensorsession_server.storage.durable_resource import DurableResource, Stored
from tensorsession_server.storage.journal import Journal, Outcome
from tensorsession_server.storage.log import JOURNAL, Log
from tensorsession_server.storage.maps import MapName
from tensorsession_server.storage.migration import OldJournal, format_of, state_format
from tensorsession_server.storage.recovery import Recovered, memory_limits
from tensorsession_server.storage.restore import SnapshotLoader, restore_session
from tensorsession_server.storage.segment import FORMAT, Record
from tensorsession_server.storage.snapshot_file import SnapshotFile
from tensorsession_server.storage.snapshots import Snapshots

log = logging.getLogger(__name__)

SNAPSHOT = "snapshot.db"
_REMEMBERED_EPOCHS = 1000
_NOT_STARTED = "the server did not start"


class Loaded(NamedTuple):
    log: Log
    recovered: Recovered
    snapshot: SnapshotFile
    loader: SnapshotLoader


def load(path: Path, host: Host) -> Loaded:
    """Puts the directory's state into `host`, and writes nothing.

    Under the limits that the last server had, it loads even what is over them: a snapshot and the journal are of
    different moments.
    """
    import_kinds()
    recovered, records, journal = Recovered(), Log(path), path / JOURNAL
    way_out = "restore the directory from a backup, or move the journal.* files away to start with no durable maps"
    with disk.reading(journal, way_out):
        if (version := format_of(path)) == FORMAT:
            records.load()
            recovered.load(records.places, host)
        elif version:
            (recovered := OldJournal()).load_from(path, host)
    deleted = dict(sorted(recovered.deletions.values(), key=lambda deletion: deletion[1]))
    alive = recovered.sessions if recovered.history.start else None
    snapshot, loader = (
        SnapshotFile(path / SNAPSHOT),
        SnapshotLoader(
            host,
            alive,
            lambda name, serial: (
                name in recovered.maps or name in recovered.resources or serial <= deleted.get(name, -1)
            ),
            recovered.shared,
        ),
    )
    with disk.reading(snapshot.path, "restore it from a backup, or move it away to start with only the durable maps"):
        if snapshot.path.exists():
            loader.load(snapshot)
    recovered.shared.clear()
    if loader.header.serial < recovered.history.snapshots:
        log.warning("%s is missing or out of date; of what came after it, only durable maps are back", snapshot.path)
    elif loader.header.serial and not version:
        log.warning("%s has a snapshot but no journal, so any durable maps that it had are gone", path)
    with disk.reading(journal, way_out):
        for session_id, (_, document) in recovered.sessions.items():
            if session_id not in loader.sessions:
                interval = fields.maybe(fields.seconds)(document["renew_interval"])
                loader.sessions[session_id] = restore_session(host, document), document["tenant"], interval
    host.account.lenient = False
    lost_nothing = recovered.history.epochs[-1:] == [loader.header.ended_epoch]
    for session, _, renew_interval in loader.sessions.values():
        session.renew_interval, session.last_used = renew_interval, time.monotonic()
        session.restored |= not lost_nothing
    return Loaded(records, recovered, snapshot, loader)


def _lock(path: Path) -> None:
    """For as long as this process lives."""
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        message = f"another server is using {path}; stop it, or give this one another --state-dir"
        raise FailedPrecondition(message, "STATE_DIR_IN_USE") from None
    except OSError as error:
        cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise FailedPrecondition(f"cannot use {path} as --state-dir: {cause}", "DISK_ERROR") from None


class StateDirectory:
    """The `Storage` of a host that serves nobody yet. Call `start` next.

    `fence` keeps out servers on other machines, and says whether it took the directory from one that fell silent.
    """

    def __init__(self, directory: str, host: Host, fence: Callable[[Path], bool] | None = None) -> None:
        path = Path(os.path.expanduser(directory))
        _lock(path)
        taken_over = fence is not None and fence(path)
        records, recovered, snapshot, loader = load(path, host)
        with disk.writing(path / JOURNAL, _NOT_STARTED):
            disk.draft_of(snapshot.path).unlink(missing_ok=True)
            records.start()
            if taken_over:  # that machine's cache may yet add to the ends of the files that it had open
                records.leave_segment()
                snapshot.leave_file()
        carried = recovered.records if isinstance(recovered, OldJournal) else {}
        taken = (*records.places, *carried, *(found.identity for found in recovered.maps.values()))
        self._journal = Journal(records, max(taken, default=0) + 1)
        self._journal.pending.added.update(carried)
        self.changed = False
        self.running: set[Running] = set()
        self._path = path
        self._host = host
        self._history, self._history_record = recovered.history, recovered.history_record
        serial = max(
            [loader.header.serial, self._history.snapshots, *(serial for _, serial in recovered.deletions.values())]
        )
        self._snapshots = Snapshots(snapshot, host, self._journal, serial, recovered.deletions)
        self._session_records = {session_id: number for session_id, (number, _) in recovered.sessions.items()}
        self._calls: dict[str, CallRecords] = {}
        self._periodic: asyncio.Task[None] | None = None
        for session, tenant, _ in loader.sessions.values():
            if session.id not in self._session_records:
                self.session_began(host.tenant(tenant), session)
        for name, found in recovered.maps.items():
            durable = self._durable(name, found.staging, found.identity, found.since)
            durable.record = found.record
            if found.record is None:
                durable.take_over()
            for entry in found.changed:
                durable.on_change(entry)
        for name, own in recovered.resources.items():
            self._keep(name, *own)
        for tenant, kept in sorted(recovered.calls, key=lambda call: call[1].record):
            self._calls_of(tenant).add(kept)
        host.use_storage(self)

    async def start(self, snapshot_interval: float) -> None:
        self._history.start += 1
        self._history.epochs = [*self._history.epochs, self._host.epoch][-_REMEMBERED_EPOCHS:]
        self._history.limits = memory_limits(self._host)
        self._write_history()
        self._journal.flush()
        await self._journal.committed()
        with disk.writing(self._path / JOURNAL, _NOT_STARTED):
            state_format(self._path)
            with contextlib.suppress(PermissionError):
                disk.sync(self._path.absolute().parent)
        if snapshot_interval:
            self._periodic = asyncio.create_task(self._snapshot_every(snapshot_interval))
        sessions = len(self._session_records)
        log.info("keeping state in %s, from which %d sessions came back", self._path, sessions)

    async def close(self) -> bool:
        """Call it once the listeners are closed. Returns whether the last snapshot was saved."""
        if self._periodic is not None:
            self._periodic.cancel()
        self._journal.flush()
        try:
            await self._save(last=True)
        except Error as error:
            log.error("the last snapshot failed: %s", error.message)
            return False
        await self._journal.close()
        return True

    async def snapshot(self) -> None:
        self.changed = False
        saving = asyncio.create_task(self._save())
        saving.add_done_callback(self._note_failure)
        await asyncio.shield(saving)  # its thread cannot be stopped

    def commit(self) -> Outcome | None:
        return self._journal.outcome()

    def session_began(self, tenant: Tenant, session: Session) -> None:
        self._session_records[session.id] = self._journal.pending.add(Record(session_document(tenant.name, session)))
        self._journal.flush()

    def session_ended(self, session: Session) -> None:
        if session.id in self._session_records:
            self.changed = True
            self._journal.pending.remove(self._session_records.pop(session.id))
            self._journal.flush()

    def make_durable(
        self, tenant: Tenant, container: str, name: str, resource: StagingMap | Journaled, *, moved: bool = False
    ) -> None:
        start = 0 if moved else self._history.start
        map_name, identity = MapName(tenant.name, resource.kind, container, name), next(self._journal.pending.numbers)
        if isinstance(resource, Journaled):
            self._keep(map_name, resource, identity, start if resource.was_used else 0, None)
            return
        was_used = resource.total_put or resource.incomplete or resource.closed
        self._durable(map_name, resource, identity, start if was_used else 0).take_over()

    def keep_reply(self, tenant: Tenant, call_id: CallId, reply: StoredReply) -> None:
        self._calls_of(tenant.name).keep(call_id, reply, self._history.start)

    def acknowledge(self, tenant: Tenant, call_id: CallId) -> None:
        if (calls := self._calls.get(tenant.name)) is not None:
            calls.acknowledge(call_id)

    async def earlier_reply(self, tenant: Tenant, call_id: CallId) -> StoredReply | None:
        start = self._history.start_of(call_id.retry_of_epoch)
        if not start:
            message = "this call was first sent to a server with other state, and may have run; it was not run here"
            raise Aborted(message, "SERVER_RESTARTED")
        reply = await self._calls_of(tenant.name).reply(call_id)
        if reply is None and start <= self._history.unsure_through:
            raise not_kept()
        return reply

    def was_durable(self, resource: StagingMap | Journaled, epoch: int) -> bool:
        journal = resource.journal
        return isinstance(journal, DurableMap | DurableResource) and journal.since < self._history.start_of(epoch)

    async def _save(self, *, last: bool = False) -> None:
        await self._snapshots.save(self._session_records, last=last)
        if self._snapshots.saved > self._history.snapshots:
            self._history.snapshots = self._snapshots.saved
            self._write_history()

    def _durable(self, name: MapName, staging: StagingMap, identity: int, since: int) -> DurableMap:
        containers = self._host.tenant(name.tenant).containers
        return DurableMap(self._journal, containers, name, staging, identity, since, self._snapshots.note_deletion)

    def _keep(self, name: MapName, resource: Journaled, identity: int, since: int, stored: Stored | None) -> None:
        containers, on_delete = self._host.tenant(name.tenant).containers, self._snapshots.note_deletion
        DurableResource(self._journal, containers, name, resource, identity, since, on_delete, stored)

    def _calls_of(self, tenant: str) -> CallRecords:
        if tenant not in self._calls:
            limit = self._host.limits.max_kept_replies
            self._calls[tenant] = CallRecords(self._journal, tenant, limit, self._lose_track)
        return self._calls[tenant]

    def _lose_track(self, start: int) -> None:
        if start > self._history.unsure_through:
            self._history.unsure_through = start
            self._write_history()

    def _write_history(self) -> None:
        if self._history_record is not None:
            self._journal.pending.remove(self._history_record)
        self._history_record = self._journal.pending.add(self._history.record())

    def _note_failure(self, saving: asyncio.Task[None]) -> None:
        if not saving.cancelled() and (error := saving.exception()) is not None:
            self.changed = True
            log.error("a snapshot failed: %s", error, exc_info=None if isinstance(error, Error) else error)

    async def _snapshot_every(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            if self.changed or not all(call.atomic for call in self.running):
                with contextlib.suppress(Exception):  # it has been logged
                    await self.snapshot()
