"""This server as a member of its cluster."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from tensorsession._protocol.address import Address
from tensorsession._protocol.credentials import DEFAULT_TENANT, Credentials, Tls
from tensorsession._protocol.placement import Placement
from tensorsession.errors import Error, FailedPrecondition
from tensorsession_server.cluster import layout
from tensorsession_server.cluster.fence import Fence
from tensorsession_server.cluster.peers import OwnDirectory, Peers, call_once
from tensorsession_server.cluster.position import Position
from tensorsession_server.cluster.resizing import Resizer
from tensorsession_server.dispatch.dispatcher import Serve
from tensorsession_server.listeners.authentication import shard_token
from tensorsession_server.sessions.durability import Storage
from tensorsession_server.sessions.host import Host
from tensorsession_server.sessions.tenant import Tenant

_CHECK_SECONDS = 10


@dataclass(frozen=True)
class Membership:
    """What a shard is told as it starts."""

    cluster_id: str
    shard: int
    # How many shards run, and each number that has had slots. A state directory knows the second better.
    count: int
    sizes: Sequence[int]
    secret: str = field(repr=False)
    # If shards on other machines may see its folder: how long it may go without renewing its hold on that.
    fence_seconds: float | None = None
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
        call_once(Address.parse(address), credentials, _CHECK_SECONDS)
    except Error as error:
        raise FailedPrecondition(
            f"the shards cannot call each other: {error.message.partition('; ')[0]}; pass --tls-ca and "
            "--tls-server-name, and with --tls-client-ca, a --tls-cert that it signed for clients too"
        ) from None


class Member:
    """`directory` is the cluster's --state-dir."""

    def __init__(self, membership: Membership, tls: Tls | None, directory: str | None) -> None:
        cluster_id, shard, (first, *resizes) = membership.cluster_id, membership.shard, membership.sizes
        self.membership = membership
        self.fence = Fence(membership.fence_seconds) if directory and membership.fence_seconds else None
        self._label = layout.Label(cluster_id, shard, first, tuple(resizes))
        self._state_dir = directory
        self._position = Position(shard, Placement(*self._label.sizes))
        self.directory = OwnDirectory(cluster_id, membership.count, self._position)
        self._tls = tls
        self._peers: list[Peers] = []
        self._read_label()

    def join(self, tenant: Tenant) -> Peers:
        credentials = Credentials(shard_token(self.membership.secret, tenant.name), self._tls)
        self._peers.append(Peers(self.directory, credentials))
        return self._peers[-1]

    async def start(self, host: Host, storage: Storage | None) -> Serve:
        """Once its state is loaded. Returns what serves the calls that are its own."""
        self._read_label()  # the last shard in the folder may have changed it as it ended
        self._loop = asyncio.get_running_loop()
        self._resizer = Resizer(host, storage, self._position, self._label, self._state_dir)
        await self._resizer.resume()
        return self._resizer.gate.serve

    def perform(self, step: dict[str, Any]) -> Future[dict[str, Any]]:
        """A step of a resize, from any thread."""
        return asyncio.run_coroutine_threadsafe(self._resizer.perform(**step), self._loop)

    def stop_waiting(self) -> None:
        for peers in self._peers:
            peers.stop_waiting()

    def _read_label(self) -> None:
        if self._state_dir:
            self._label = layout.own_label(self._state_dir, self._label.cluster, self._label.shard)
            self._position.placement = Placement(*self._label.sizes)
