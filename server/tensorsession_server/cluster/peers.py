"""A shard's way to the others.

To them it is a client, with the client's routing, connections and retries. This is the one module of the server that
imports those, so that there is no second copy of them.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from tensorsession._protocol import messages as m
from tensorsession._protocol.address import Address
from tensorsession._protocol.credentials import Credentials
from tensorsession._protocol.dtypes import TO_WIRE
from tensorsession._protocol.placement import Placement
from tensorsession._routing import takes
from tensorsession._routing.batches import add_up as add_up
from tensorsession._routing.maps import MapRouter
from tensorsession._routing.shards import Shards, all_answered
from tensorsession._transport.background import Future
from tensorsession._transport.call import Call
from tensorsession._transport.dialer import Dialer
from tensorsession._transport.directory import Directory
from tensorsession._transport.drivers import Execution, Op, Together
from tensorsession._transport.endpoint import Endpoint
from tensorsession.errors import Cancelled, Error
from tensorsession_server import jobs
from tensorsession_server.cluster.position import Position
from tensorsession_server.dispatch.dispatcher import stopping
from tensorsession_server.resources.staging_map.ops import MapOp, MapOpResult
from tensorsession_server.sessions.tenant import Tenant

T = TypeVar("T")


def call_once(address: Address, credentials: Credentials, timeout: float) -> None:
    """Raises what a shard would meet there."""

    def ask() -> Op[None]:
        yield Call(endpoint, m.GetServerInfo())

    with contextlib.closing(Endpoint(Dialer(address, "stream", credentials), 0, timeout)) as endpoint:
        Execution().block(ask())


class OwnDirectory(Directory):
    """A shard is told the addresses and the placement, and takes no other shard's word for either."""

    def __init__(self, cluster_id: str, members: int, position: Position) -> None:
        self.id, self.addresses, self.position = cluster_id, [""] * members, position

    @property
    def placement(self) -> Placement:  # type: ignore[override]
        return self.position.placement

    def learn(self, info: m.ClusterInfo, lost_shard: int | None = None) -> None:
        pass


class Peers:
    """Those of one tenant."""

    def __init__(self, directory: OwnDirectory, credentials: Credentials) -> None:
        self.index = directory.position.index
        self._directory = directory
        self._shards = Shards(Dialer(Address("", 0), "auto", credentials).to_shard(directory, self.index), None)
        self._router = MapRouter(self._shards)
        self._carried: set[asyncio.Future[Any]] = set()
        self._stopping = False

    @property
    def placement(self) -> Placement:
        return self._directory.placement

    @property
    def members(self) -> int:
        """How many shards run, with those that are joining or leaving."""
        return len(self._directory.addresses)

    def owns(self, container: str, name: str) -> bool:
        return self._directory.position.owns(container, name)

    def info(self) -> m.ClusterInfo:
        """Until the first resize it lists no shard that is joining, as clients route by the number of addresses."""
        directory, placement = self._directory, self.placement
        if placement.resizes:
            return m.ClusterInfo(directory.id, self.index, directory.addresses, placement.sizes)
        return m.ClusterInfo(directory.id, self.index, directory.addresses[: placement.count])

    def stop_waiting(self) -> None:
        """Ends the calls that wait on other shards, as the drain does those that wait here."""
        self._stopping = True
        for job in list(self._carried):
            job.cancel()

    async def call(self, shard: int, request: m.Message, session_id: str = "", timeout: float | None = None) -> Any:
        return await self._carry(self._shards.call(shard, request, timeout, session_id))

    def tell(self, shard: int, request: m.Message, session_id: str) -> None:
        self._shards.tell(shard, request, session_id)

    async def call_map(self, request: m.OnMap, timeout: float | None, on_partly_done: Callable[[], None]) -> Any:
        return await self._carry(self._router.call(request, timeout), on_partly_done)

    async def call_replay(self, request: m.OnReplay, timeout: float | None) -> Any:
        return await self._carry(self._router.replay.call(request, timeout))

    async def ask_others(self, request: m.Message) -> dict[int, Any]:
        """Each one's response or error. It does not wait for a shard that is down."""
        return await self._carry(_step(self._shards.ask_others(self.index, request)))  # type: ignore[no-any-return]

    async def call_others(self, request: m.Message) -> None:
        calls = {shard: self._shards.call(shard, request) for shard in range(self.members) if shard != self.index}
        all_answered(await self._carry(_step(Together(calls))))

    async def on_take(self, request: m.MapCommit | m.MapRenewTake, timeout: float | None = None) -> None:
        await self._carry(takes.send(self._shards, request, timeout))

    async def give_back(self, request: m.MapGiveBack) -> None:
        await self.give_back_later(request).wait_on_loop()

    def give_back_later(self, request: m.MapGiveBack) -> Future[None]:
        return Execution().start(takes.send(self._shards, request))

    async def perform(self, container: str, name: str, op: MapOp) -> MapOpResult:
        dtypes = [TO_WIRE[dtype] for dtype in op.dtypes]
        settings = op.ordered, op.capacity, op.memory_limit
        request = m.MapOp(m.MapRef(name, container), op.action, *settings, dtypes, op.key, op.indices, list(op.values))
        response = await self._until_stopped(Execution().run(self._router.call(request, None)), self._give_back_taken)
        removal = None
        if response.durable:  # a graph sees no change to a durable map that a crash could undo
            await self.on_take(m.MapCommit(response.take_id))
        elif response.take_id:  # with no wait here, at which a cancellation would lose the item
            removal = jobs.start(self._commit_if_possible(response.take_id))
        return MapOpResult(response.number, response.values, removal)

    def _give_back_taken(self, response: m.MapOpResult) -> None:
        self.give_back_later(m.MapGiveBack(response.take_id, unused=True))

    async def _commit_if_possible(self, name: str) -> None:
        with contextlib.suppress(Error):
            await self.on_take(m.MapCommit(name))

    async def _carry(self, operation: Op[T], on_partly_done: Callable[[], None] = lambda: None) -> T:
        """A call that changes another shard may succeed just as it is cancelled here. Then its result stands."""
        cancelled = False

        def outlasts(call: Call) -> bool:
            nonlocal cancelled
            cancelled = True
            may_wait = isinstance(call.request, m.MapCommit) and bool(call.request.outputs)
            if (may_wait or not call.method.ends_work) and call.connection is not None:
                call.connection.withdraw(call)
            return call.method.changes_state or call.method.ends_work

        def until_cancelled() -> Op[T]:
            try:
                step = next(operation)
                while True:
                    if cancelled and not (isinstance(step, Call) and step.method.ends_work):
                        raise asyncio.CancelledError
                    if isinstance(step, Together):
                        on_partly_done()
                    try:
                        outcome = yield step
                    except Error as error:
                        if cancelled and (
                            isinstance(error, Cancelled) or (isinstance(step, Call) and not step.first_epoch)
                        ):
                            raise asyncio.CancelledError from None
                        step = operation.throw(error)
                    else:
                        step = operation.send(outcome)
            except StopIteration as finished:
                return finished.value  # type: ignore[no-any-return]

        return await self._until_stopped(Execution().run(until_cancelled(), outlasts), None)  # type: ignore[no-any-return]

    async def _until_stopped(self, running: Any, undo: Callable[[Any], None] | None) -> Any:
        job = jobs.start(running)
        self._carried.add(job)
        try:
            return await job
        except asyncio.CancelledError:
            if job.done() and not job.cancelled():  # it came between the job's end and this step
                if undo is None:
                    return job.result()
                undo(job.result())
            if self._stopping:
                raise stopping() from None
            raise
        finally:
            self._carried.discard(job)


def peers_of(tenant: Tenant) -> Peers:
    assert isinstance(tenant.containers.shard, Peers)
    return tenant.containers.shard


def _step(step: Together) -> Op[Any]:
    return (yield step)
