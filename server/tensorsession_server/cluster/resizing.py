"""One shard's steps in a resize. `coordinator.py` says in which order they come, and why."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorsession._protocol import messages as m
from tensorsession._protocol.placement import Placement
from tensorsession.errors import Aborted, Cancelled, Error, FailedPrecondition
from tensorsession_server.cluster import layout, moves
from tensorsession_server.cluster.gate import Gate
from tensorsession_server.cluster.peers import peers_of
from tensorsession_server.cluster.position import Position, resizing
from tensorsession_server.cluster.transfer import Transfers
from tensorsession_server.dispatch.call import Call
from tensorsession_server.resources.registry import Resource
from tensorsession_server.resources.staging_map.pipeline.commits import Commit
from tensorsession_server.resources.staging_map.pipeline.loans import take_ended
from tensorsession_server.sessions.durability import Storage
from tensorsession_server.sessions.host import Host
from tensorsession_server.sessions.takes import Take, give_back

_POLL_SECONDS = 0.01


class Resizer:
    """With a state `directory`, the label there always says what a restart needs to know."""

    def __init__(
        self, host: Host, storage: Storage | None, position: Position, label: layout.Label, directory: str | None
    ) -> None:
        self.gate = Gate(position, self._receive)
        self._host = host
        self._storage = storage
        self._position = position
        self._label = label
        self._directory = directory
        self._transfers = Transfers(host, layout.folder_of(directory, label.shard) if directory else None)
        self._lock = asyncio.Lock()

    async def resume(self) -> None:
        """Before the server serves."""
        self._transfers.forget()
        if self._label.stage == layout.PAUSED:
            self._expect(self._label.target)
            self._position.paused = True
        elif self._label.stage:
            await self._tidy()

    async def perform(self, step: str, attempt: int = 0, **arguments: Any) -> dict[str, Any]:
        """A step of an attempt is refused once the shard has had one of a later attempt."""
        if step == "report":
            return self._report()
        async with self._lock:
            if step == "begin":
                attempt = max(time.time_ns(), self._label.attempt + 1)
            if attempt < self._label.attempt:
                raise _superseded()
            if attempt > self._label.attempt:
                self._note(attempt=attempt)
            steps: dict[str, Callable[..., Any]] = {
                "settle": self._settle,
                "drain": self._drain,
                "pause": self._pause,
                "copy": self._copy,
                "retire": self._retire,
            }
            return ((step != "begin" and await steps[step](**arguments)) or {}) | self._report()

    def _report(self) -> dict[str, Any]:
        return {"attempt": self._label.attempt, "sizes": self._label.sizes, "resizing": bool(self._position.change)}

    async def _settle(self, sizes: Sequence[int]) -> None:
        """Ends any resize: with new `sizes` it has happened, and with the same it is called off."""
        if len(sizes) < len(self._label.sizes):
            raise _superseded()
        self._transfers.forget()
        if len(sizes) > len(self._label.sizes):
            self._note(resizes=tuple(sizes[1:]), stage=layout.MOVED)
            self._position.placement = Placement(*sizes)
        elif self._label.stage == layout.PAUSED:
            self._note(stage=layout.CALLED_OFF)
        if self._label.stage:
            await self._tidy()
        self._position.change, self._position.paused = None, False

    async def _drain(self, count: int, seconds: float) -> None:
        """Lends nothing more that is to move, and gives the takes in progress a while to end."""
        self._expect(count)
        for tenant in self._host.tenants.values():
            moves.check_stays_whole(tenant, Placement(*self._label.sizes, count))
        for resource in self._moving():
            for wait in [wait for wait in resource.waits() if not wait.producing]:
                wait.waiter.fail(resizing())
        end = time.monotonic() + seconds
        await asyncio.sleep(_POLL_SECONDS)  # for a waiter that has just been served to make its take
        while self._takes() and time.monotonic() < end:
            await asyncio.sleep(_POLL_SECONDS)

    async def _pause(self, count: int) -> None:
        """From its end, what is to move stays as it is, across a restart too."""
        self._expect(count)
        self._position.paused = True
        for tenant in self._host.tenants.values():
            tenant.containers.opened.clear()
        quiet = False
        while True:
            waits, takes = [wait for resource in self._moving() for wait in resource.waits()], self._takes()
            give_back(takes, None)
            for waiter in [wait.waiter for wait in waits]:
                if not waiter.done():
                    waiter.fail(take_ended() if isinstance(waiter.want, Commit) else resizing())
            was_quiet, quiet = quiet, not (waits or takes or self.gate.is_busy())
            if quiet and was_quiet:
                break
            await asyncio.sleep(_POLL_SECONDS)
        self._note(stage=layout.PAUSED, target=count)
        await self._save()

    async def _copy(self) -> None:
        if self._label.stage != layout.PAUSED or self._position.change is None:
            raise Aborted("the shard restarted during the resize")
        for tenant in list(self._host.tenants.values()):
            for shard, documents in moves.departures(tenant, self._label.shard, *self._position.change).items():
                await self._transfers.send(peers_of(tenant), shard, self._label.attempt, documents)

    async def _retire(self, force: bool) -> dict[str, Any]:
        """For a shard with no slots. Once its sessions have ended, its heir gets their variables, queues and tables."""
        tenants = list(self._host.tenants.values())
        sessions = sum([len(tenant.sessions) for tenant in tenants])
        if sessions and not force:
            return {"kept_by": f"it has {sessions} open session{'s' * (sessions > 1)}"}
        heir = self._label.shard % self._position.placement.count
        for tenant in tenants:
            for session in list(tenant.sessions.values()):
                tenant.close_session(session, "its shard left the cluster")
            for container, name, resource in tenant.containers:
                try:
                    if document := moves.captured(container, name, resource):
                        await self._transfers.send(peers_of(tenant), heir, self._label.attempt, [document])
                except FailedPrecondition as error:
                    if not force:
                        await self._save()
                        return {"kept_by": error.message}
                tenant.containers.delete(type(resource), container, name)
        await self._save()
        return {"kept_by": None}

    async def _receive(self, call: Call, request: m.MoveResources) -> m.Done:
        is_leaving = self._position.placement.count <= request.sender < peers_of(call.tenant).members
        if request.attempt != self._label.attempt or not (self._position.paused or is_leaving):
            raise Aborted("this shard is not at that attempt to resize the cluster")
        self._transfers.receive(call.tenant, request)
        if request.piece is None:
            call.atomic = False
            await self._save()
        return m.Done()

    async def _tidy(self) -> None:
        for tenant in self._host.tenants.values():
            moves.tidy(tenant, self._label.shard, self._position.placement, moved=self._label.stage == layout.MOVED)
        await self._save()
        self._note(stage="", target=0)

    async def _save(self) -> None:
        """It must come in the same step of the loop as the changes, or a failed write could undo them unnoticed."""
        if self._storage is not None:
            failure: Error | None = await outcome if (outcome := self._storage.commit()) is not None else None
            if failure is not None:
                raise type(failure)(failure.message, failure.reason)
            await self._storage.snapshot()

    def _expect(self, count: int) -> None:
        placement = self._position.placement
        self._position.change = placement, Placement(*placement.sizes, count)

    def _note(self, **changes: Any) -> None:
        label = self._label._replace(**changes)
        if self._directory:
            layout.write_labels(self._directory, [label])
        self._label = label

    def _moving(self) -> Iterator[Resource]:
        for tenant in self._host.tenants.values():
            for container, name, resource in tenant.containers:
                if moves.is_partition(resource) or (
                    moves.is_placed(resource) and self._position.moves(container, name)
                ):
                    yield resource

    def _takes(self) -> list[Take]:
        moving: set[object] = set(self._moving())
        tenants = self._host.tenants.values()
        lists = [each.takes for each in tenants] + [own.takes for each in tenants for own in each.sessions.values()]
        return [take for takes in lists for take in takes if take.staging in moving]


def _superseded() -> Cancelled:
    return Cancelled("another `tensorsession cluster resize` has begun, and takes over from this one")
