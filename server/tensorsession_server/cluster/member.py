"""This server as a member of its cluster."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tensorsession._address import Address
from tensorsession._cluster import takes
from tensorsession._cluster.maps import MapRouter
from tensorsession._cluster.shards import Shards
from tensorsession._codec import Payloads, decode_tensor, encode_tensor
from tensorsession._credentials import DEFAULT_TENANT, Credentials, Tls
from tensorsession._dtypes import TO_WIRE
from tensorsession._operations.drivers import Op
from tensorsession._transport.connection import Connection
from tensorsession._transport.dialer import Dialer
from tensorsession._transport.directory import Directory
from tensorsession.errors import Error, FailedPrecondition
from tensorsession.v1.cluster_pb2 import ClusterInfo, MapOpRequest
from tensorsession_server import jobs
from tensorsession_server.cluster.carrier import Carrier
from tensorsession_server.rpc.admission import shard_token
from tensorsession_server.rpc.drain import stopping
from tensorsession_server.sessions.tenant import Tenant
from tensorsession_server.state.map_ops import MapOp, MapOpResult

T = TypeVar("T")

# Longer than Ray takes, by default, to find a node dead and restart its shards.
_RECONNECT_SECONDS = 120
_CHECK_SECONDS = 10
_ACKNOWLEDGE_SECONDS = 0.5


@dataclass(frozen=True)
class Membership:
    """What a shard is told as it starts."""

    cluster_id: str
    shard: int
    count: int
    secret: str = field(repr=False)
    # How it checks the other shards' certificates, if they have any.
    tls_ca: str | None = None
    tls_server_name: str | None = None

    def tls(self, cert: str | None, key: str | None, client_ca: str | None) -> Tls | None:
        """From the server's own flags. Where clients need a certificate, a shard presents the one that it serves."""
        if not cert:
            return None
        identity = {"cert": cert, "key": key} if client_ca else {}
        return Tls(ca=self.tls_ca, server_name=self.tls_server_name, **identity)


def check_reachable(told: dict[str, Any], directory: str, tls_files: list[str | None], address: str) -> None:
    """Calls a shard as another would."""
    membership = Membership(**told)
    with contextlib.suppress(OSError):
        os.chdir(directory)
    credentials = Credentials(shard_token(membership.secret, DEFAULT_TENANT), membership.tls(*tls_files))
    try:
        Connection(Dialer(Address.parse(address), "stream", credentials), _CHECK_SECONDS, 0).close()
    except Error as error:
        raise FailedPrecondition(
            f"the shards cannot call each other: {error.message.partition('; ')[0]}; pass --tls-ca and "
            "--tls-server-name, and with --tls-client-ca, a --tls-cert that it signed for clients too"
        ) from None


class Member:
    def __init__(self, membership: Membership, tls: Tls | None) -> None:
        self.membership = membership
        self.directory = Directory(membership.cluster_id, [""] * membership.count)
        self._tls = tls
        self._carried: set[asyncio.Future[object]] = set()
        self._stopping = False

    def join(self, tenant: Tenant) -> Peers:
        credentials = Credentials(shard_token(self.membership.secret, tenant.name), self._tls)
        dialer = Dialer(Address("", 0), "auto", credentials)
        return Peers(
            self, MapRouter(Shards(dialer.to_shard(self.directory, self.membership.shard), _RECONNECT_SECONDS))
        )

    async def carry(self, operation: Op[T], carrier: Carrier) -> T:
        job = jobs.start(carrier.carry(operation))
        self._carried.add(job)  # type: ignore[arg-type]
        try:
            return await job
        except asyncio.CancelledError:
            if job.done() and not job.cancelled():  # it came between the job's end and this step
                carrier.cancelled = True
                return job.result()
            if self._stopping:
                raise stopping() from None
            raise
        finally:
            self._carried.discard(job)

    def stop_waiting(self) -> None:
        """Ends the calls that wait on other shards, as the drain does those that wait here."""
        self._stopping = True
        for job in list(self._carried):
            job.cancel()


class Peers:
    """One tenant's way to the other shards."""

    def __init__(self, member: Member, router: MapRouter) -> None:
        self.index, self.count = member.membership.shard, member.membership.count
        self.router = router
        self.shards = router.shards
        self._member = member
        self._acknowledging: asyncio.TimerHandle | None = None

    def info(self) -> ClusterInfo:
        directory = self._member.directory
        return ClusterInfo(id=directory.id, shard=self.index, addresses=directory.addresses)

    async def carry(self, operation: Op[T], on_fan_out: Callable[[], None] = lambda: None) -> T:
        return await self._carry(operation, Carrier(on_fan_out))

    async def _carry(self, operation: Op[T], carrier: Carrier) -> T:
        try:
            return await self._member.carry(operation, carrier)
        finally:
            if self._acknowledging is None:
                self._acknowledging = asyncio.get_running_loop().call_later(_ACKNOWLEDGE_SECONDS, self._acknowledge)

    def _acknowledge(self) -> None:
        self._acknowledging = None
        self.shards.acknowledge()

    async def perform(self, container: str, name: str, op: MapOp) -> MapOpResult:
        request = MapOpRequest(
            map={"container": container, "shared_name": name},
            action=op.action,
            ordered=op.ordered,
            capacity=op.capacity,
            memory_limit=op.memory_limit,
            key=op.key,
            indices=op.indices,
            dtypes=[TO_WIRE[dtype] for dtype in op.dtypes],
        )
        payloads, carrier = Payloads(), Carrier(only_takes=op.unstages)
        for value in op.values:
            encode_tensor(value, request.values.add(), payloads)
        reply, payloads_back = await self._carry(self.router.call(request, payloads, None), carrier)
        if carrier.cancelled:
            takes.abandon(self.shards, reply.take_id)
            raise asyncio.CancelledError
        removal = None
        if reply.durable:  # a graph sees no change to a durable map that a crash could undo
            await self.carry(takes.commit(self.shards, reply.take_id))
        elif reply.take_id:  # with no wait here, at which a cancellation would lose the item
            removal = jobs.start(self._commit_if_possible(reply.take_id))
        return MapOpResult(reply.number, [decode_tensor(value, payloads_back) for value in reply.values], removal)

    async def _commit_if_possible(self, take_id: str) -> None:
        with contextlib.suppress(Error):
            await self.carry(takes.commit(self.shards, take_id))


def peers_of(tenant: Tenant) -> Peers:
    assert isinstance(tenant.containers.shard, Peers)
    return tenant.containers.shard
