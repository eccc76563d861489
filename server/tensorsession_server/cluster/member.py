"""This server as a member of its cluster."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from typing import Any

from tensorsession._protocol.address import Address
from tensorsession._protocol.credentials import DEFAULT_TENANT, Credentials, Tls
from tensorsession.errors import Error, FailedPrecondition
from tensorsession_server.cluster.peers import Directory, Peers, call_once
from tensorsession_server.listeners.authentication import shard_token
from tensorsession_server.sessions.tenant import Tenant

_CHECK_SECONDS = 10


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
        call_once(Address.parse(address), credentials, _CHECK_SECONDS)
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
        self._peers: list[Peers] = []

    def join(self, tenant: Tenant) -> Peers:
        credentials = Credentials(shard_token(self.membership.secret, tenant.name), self._tls)
        self._peers.append(Peers(self.directory, self.membership.shard, credentials))
        return self._peers[-1]

    def stop_waiting(self) -> None:
        for peers in self._peers:
            peers.stop_waiting()


def peers_of(tenant: Tenant) -> Peers:
    assert isinstance(tenant.containers.shard, Peers)
    return tenant.containers.shard
