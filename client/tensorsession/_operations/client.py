"""What the objects of one session share in this process: its connection, its keeper, and its end."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
from typing import Any, NoReturn

from tensorsession._address import Address
from tensorsession._arguments import duration, set_duration, text
from tensorsession._cluster.maps import MapRouter
from tensorsession._cluster.placement import shard_of_session
from tensorsession._cluster.shards import Shards
from tensorsession._codec import Payloads
from tensorsession._credentials import Credentials, Tls
from tensorsession._embedded import EmbeddedServer
from tensorsession._graph.lowering import SentNodes
from tensorsession._operations.keeper import LONGEST_RENEW_INTERVAL, Keeper
from tensorsession._transport.calls import Call
from tensorsession._transport.connection import Connection
from tensorsession._transport.dialer import Dialer, Transport
from tensorsession.errors import Error, InvalidArgument
from tensorsession.v1 import session_pb2 as pb

_open: set[Client] = set()


class Client:
    def __init__(
        self,
        target: str | None,
        *,
        session_id: str | None,
        lease: float | None,
        close_on_exit: bool,
        transport: Transport,
        timeout: float | None,
        reconnect_timeout: float | None,
        token: str | None,
        tls: bool | Tls | None,
    ) -> None:
        if session_id is not None and (target is None or lease is not None):
            raise InvalidArgument("to join a session, give its server's address, and no lease: it has one")
        if target is None and (token or tls):
            raise InvalidArgument("a private server has no token or TLS; give the address of the server that has")
        credentials = Credentials() if target is None else Credentials.resolve(token, tls)
        lease = duration(lease, "lease")
        patience, repatience = (
            math.inf if seconds is None else seconds
            for seconds in (duration(timeout), duration(reconnect_timeout, "reconnect_timeout"))
        )
        # With which another process can `connect` as this one did.
        self.options: dict[str, Any] = {"transport": transport, "reconnect_timeout": reconnect_timeout}
        self.options.update(token=credentials.token, tls=credentials.tls or False)
        self.sent_nodes = SentNodes()
        self.closed = False
        self.close_on_exit = close_on_exit
        self.router: MapRouter | None = None  # in a cluster, it takes calls straight to a shared map's shards
        self._made_session = session_id is None
        self._embedded: EmbeddedServer | None = None
        with contextlib.ExitStack() as undo:
            if target is None:
                self._embedded = EmbeddedServer()
                undo.callback(self._embedded.stop)
                address, repatience = self._embedded.address, 0  # if it has died, it will not be back
            else:
                address = Address.parse(target)
            dialer = Dialer(address, transport, credentials)
            self.connection = Connection(dialer, patience, repatience)
            undo.callback(self._disconnect)
            # Plain calls all go to one address, and that shard passes them on.
            if dialer.directory is not None and transport != "unary":
                self.router = MapRouter(Shards(dialer, repatience))
                home = shard_of_session(text(session_id or "", "session_id"), dialer.directory.count)
                if home is not None and home != dialer.shard:
                    self.connection.close()
                    self.connection = Connection(dialer.to_shard(dialer.directory, home), None, repatience)
            if session_id is None:
                reply = self.connection.call(Call(_create_request(lease, close_on_exit))).message
                self.session_id: str = reply.session_id
            else:
                self.session_id = text(session_id, "session_id")
                reply = self.connection.call(Call(pb.RenewSessionRequest(session_id=session_id))).message
            undo.pop_all()
        self._lease: float = reply.lease.ToNanoseconds() / 1e9
        if self.router is not None:
            self.router.shards.lease = self._lease
        self._keeper: Keeper | None = self._new_keeper()
        _open.add(self)

    @property
    def target(self) -> str:
        return str(self.connection.address)

    @property
    def keeper(self) -> Keeper:
        if self._keeper is None:  # in a forked child
            self._keeper = self._new_keeper()
        return self._keeper

    def _new_keeper(self) -> Keeper:
        return Keeper(self.connection, self.session_id, self._lease, self.router.shards if self.router else None)

    def new_payloads(self) -> Payloads | None:
        return None if self.connection.transport == "unary" else Payloads()

    def close(self, *, end_session: bool = True) -> None:
        if self.closed:
            return
        self.closed = True
        _open.discard(self)
        if self._keeper is not None:
            self._keeper.stop()
        try:
            with contextlib.suppress(Error):  # it has ended already, or its lease will end it
                if self._made_session and end_session:
                    self.connection.call(Call(pb.CloseSessionRequest(session_id=self.session_id), persistent=False))
                elif self._keeper is not None:
                    for call in self._keeper.flush():
                        assert isinstance(call, Call)
                        call.persistent = False
                        self.connection.call(call)
        finally:
            self._disconnect()
            if self._embedded is not None:
                self._embedded.stop()

    def _disconnect(self) -> None:
        self.connection.close()
        if self.router is not None:
            self.router.shards.close()

    def after_fork(self) -> None:
        """The child can use the session, but it is the parent's to close."""
        self.connection.after_fork()
        if self.router is not None:
            self.router.shards.after_fork()
        if self._embedded is not None:
            self._embedded.disown()
        if self._keeper is not None:
            self._keeper.stop()  # so that the handles which this process inherited free nothing
        self._made_session, self._embedded, self._keeper = False, None, None


class Attached:
    """An object that acts through a client."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._connection = client.connection

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be pickled; pass session.target and session.id to the other process, and "
            "there call ts.connect(target, session_id=...)"
        )


def _create_request(lease: float | None, close_on_exit: bool) -> pb.CreateSessionRequest:
    request = pb.CreateSessionRequest()
    set_duration(request.lease, lease)
    if close_on_exit:  # a session that is meant to outlive this process can promise nothing
        set_duration(request.renew_interval, min((lease or math.inf) / 4, LONGEST_RENEW_INTERVAL))
    return request


@atexit.register
def _close_all() -> None:
    for client in list(_open):
        client.close(end_session=client.close_on_exit)


def _after_fork() -> None:
    for client in _open:
        client.after_fork()


os.register_at_fork(after_in_child=_after_fork)
