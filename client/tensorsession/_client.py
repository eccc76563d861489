"""What the objects of one session share in this process: its endpoints, its lease, and its end."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import sys
import weakref
from dataclasses import dataclass
from typing import Any, Literal, get_args

from tensorsession._embedded import EmbeddedServer
from tensorsession._graph.lowering import SentNodes
from tensorsession._lease import LONGEST_RENEW_INTERVAL, LeaseRenewer
from tensorsession._protocol import messages as m
from tensorsession._protocol.address import Address
from tensorsession._protocol.arguments import duration, text
from tensorsession._protocol.credentials import Credentials, Tls
from tensorsession._protocol.placement import shard_of_session
from tensorsession._routing.maps import MapRouter
from tensorsession._routing.shards import Shards
from tensorsession._submitted import Submitted
from tensorsession._transport import background
from tensorsession._transport.call import Call
from tensorsession._transport.dialer import Dialer, Transport
from tensorsession._transport.drivers import Execution, Op, Pending
from tensorsession._transport.endpoint import Endpoint
from tensorsession.errors import Error, InvalidArgument, NotFound

# How long submitted calls that make no progress are waited for.
_CLOSE_SECONDS, _EXIT_SECONDS = 1, 5


@dataclass(frozen=True)
class Options:
    """The arguments of `connect`, checked."""

    target: str | None
    session_id: str | None
    lease: float | None
    close_on_exit: bool
    transport: Transport
    timeout: float
    reconnect_timeout: float | None  # None for "auto"
    credentials: Credentials
    name: str

    @classmethod
    def of(
        cls,
        target: str | None,
        session_id: str | None = None,
        lease: float | None = None,
        close_on_exit: bool = True,
        transport: Transport = "auto",
        timeout: float | None = 3,
        reconnect_timeout: float | Literal["auto"] | None = "auto",
        token: str | None = None,
        tls: bool | Tls | None = None,
        name: str | None = None,
    ) -> Options:
        if session_id is not None and (target is None or lease is not None or name is not None):
            raise InvalidArgument("to join a session, give its server's address, and no lease or name: it has its own")
        if len(name := text("" if name is None else name, "name")) > m.LONGEST_CLIENT_TEXT:
            raise InvalidArgument(f"name has {len(name)} characters, and may have at most {m.LONGEST_CLIENT_TEXT}")
        if transport not in get_args(Transport):
            raise InvalidArgument(f"transport must be one of {get_args(Transport)}, not {transport!r}")
        if target is None and (token or tls):
            raise InvalidArgument("a private server has no token or TLS; give the address of the server that has")
        credentials = Credentials() if target is None else Credentials.resolve(token, tls)
        timeouts = (
            _patience(timeout, "timeout"),
            None if reconnect_timeout == "auto" else _patience(reconnect_timeout, "reconnect_timeout"),
        )
        session_id = None if session_id is None else text(session_id, "session_id")
        return cls(target, session_id, duration(lease, "lease"), close_on_exit, transport, *timeouts, credentials, name)


def _this_process(name: str) -> m.ClientInfo:
    """The program's arguments are left out, as they may hold secrets."""
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    if program == "__main__.py":
        program = os.path.basename(os.path.dirname(sys.argv[0]))
    if program in ("", "-", "-c", "-m"):
        program = "python"
    host, program = (
        each.encode(errors="replace").decode()[: m.LONGEST_CLIENT_TEXT] for each in (socket.gethostname(), program)
    )
    return m.ClientInfo(name, host, os.getpid(), program)


def _patience(given: float | None, name: str) -> float:
    return math.inf if (seconds := duration(given, name)) is None else seconds


class Client:
    """Only the user's objects refer to it, so that its session is closed once they have all gone."""

    def __init__(self, options: Options, embedded: EmbeddedServer | None = None) -> None:
        self.options = options
        self.session_id = options.session_id or ""
        self.is_open = False
        self.router: MapRouter | None = None  # in a cluster, it takes calls straight to a shared map's shards
        self.sent_nodes = SentNodes()
        address = embedded.address if embedded else Address.parse(options.target)  # type: ignore[arg-type]
        # If a private server has died, it will not be back.
        reconnect_timeout = 0 if embedded else options.reconnect_timeout
        dialer = Dialer(address, options.transport, options.credentials)
        self.endpoint = Endpoint(dialer, reconnect_timeout, options.timeout)
        self.lease = LeaseRenewer(self.endpoint)
        self.pending = Pending()
        self.lifetime = Lifetime(self, embedded)

    @property
    def target(self) -> str:
        return str(self.endpoint.address)

    @property
    def closed(self) -> bool:
        return self.lifetime.closed

    def call(self, request: m.Message, timeout: float | None = None) -> Call:
        return Call(self.endpoint, request, self.session_id, timeout)

    def open(self, *, or_start_one: bool = False) -> Op[None]:
        """Starts the session, or joins it. With `or_start_one`, one that has ended is no error."""
        options, dialer = self.options, self.endpoint.dialer
        self.lifetime.begin()
        yield self.call(m.GetServerInfo())
        # Plain calls all go to one address, and that shard passes them on.
        if dialer.directory is not None and options.transport != "unary" and self.router is None:
            self.lease.shards = Shards(dialer, options.reconnect_timeout)
            self.router = MapRouter(self.lease.shards)
            home = shard_of_session(self.session_id, len(dialer.directory.addresses))
            if not self.session_id:  # a shard that is leaving waits for its sessions to end
                home = dialer.shard % dialer.directory.placement.count
            if home is not None and home != dialer.shard:
                self.endpoint.close()
                self.endpoint = Endpoint(dialer.to_shard(dialer.directory, home), options.reconnect_timeout)
                self.lease.endpoint = self.endpoint
        response = None
        if options.session_id is not None:
            with contextlib.suppress(*[NotFound] * or_start_one):
                response = yield self.call(m.RenewSession())
        if response is None:
            # A session that is meant to outlive this process can promise nothing.
            interval = min((options.lease or math.inf) / 4, LONGEST_RENEW_INTERVAL) if options.close_on_exit else None
            response = yield self.call(m.CreateSession(None, options.lease, interval, _this_process(options.name)))
            self.session_id, self.lifetime.ends_session = response.session_id, True
        self.lease.begin(self.session_id, response.lease)
        self.is_open = True

    def freeing_first(self) -> Op[None]:
        """For a call that may need the room of what has been dropped."""
        if self.lease.urgent():
            yield from self.lease.flush()


class Lifetime:
    """Keeps a client's session alive, and ends it: on request, once the client is dropped, or at exit."""

    def __init__(self, client: Client, embedded: EmbeddedServer | None) -> None:
        self.client = weakref.ref(client)
        self.closed = False
        self.ends_session = False
        self.submitted = Submitted(client.pending)
        self._close_on_exit = client.options.close_on_exit
        self._lease = client.lease
        self._pending = client.pending
        self._embedded = embedded
        self._inherited = False

    def begin(self) -> None:
        _lifetimes[self] = None
        background.tend(self)

    def tick(self) -> bool:
        if self.client() is None and not (self.closed or self._pending.all):
            Execution().start(self.leave())
        elif not self.closed:
            self._lease.tick()
        return not self.closed

    def leave(self, patience: float = _CLOSE_SECONDS) -> Op[None]:
        """As the end of a `with` block does."""
        return self.close(self._close_on_exit, patience)

    def close(self, end_session: bool = True, patience: float = _CLOSE_SECONDS) -> Op[None]:
        if self.closed:
            return
        self.closed, lease = True, self._lease
        try:
            flushed = self.submitted.flushed(patience, lambda: lease.endpoint.moved_bytes)
            if flushed is not None and (left := (yield flushed)):
                background.log.warning(
                    "%d calls were still waiting when their session was closed, and are cancelled", left
                )
            with contextlib.suppress(Error):  # it has ended already, or its lease will end it
                if self.ends_session and end_session:
                    call = Call(lease.endpoint, m.CloseSession(), lease.session_id)
                    call.persistent = False
                    yield call
                else:
                    if self._inherited:  # what a forked child has made goes with it
                        lease.dropped.update(lease.owned.values())
                    yield from lease.flush(persistent=False)
        finally:
            stopped = self.disconnect()
        if stopped is not None:
            yield stopped

    def disconnect(self) -> background.Future[None] | None:
        """The future is that of a private server's end."""
        self.closed = True
        _lifetimes.pop(self, None)
        self._lease.endpoint.close()
        if self._lease.shards is not None:
            self._lease.shards.close()
        return None if self._embedded is None else background.in_thread(self._embedded.stop)

    def at_exit(self) -> None:
        Execution(self._pending).block(self.leave(_EXIT_SECONDS))

    def after_fork(self) -> None:
        """The child can use the session, but it is the parent's to close."""
        self._pending.all.clear()
        self._pending.undoing.clear()
        self.submitted = Submitted(self._pending)
        self._lease.after_fork()
        if self._lease.shards is not None:
            self._lease.shards.after_fork()
        if self._embedded is not None:
            self._embedded.disown()
        self.ends_session, self._embedded, self._inherited = False, None, True


class Attached:
    """An object that acts through a client."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._pending = client.pending

    def __reduce__(self) -> Any:
        raise TypeError(
            f"a {self._public_name} cannot be pickled; pass session.target and session.id to the other process, and "
            "there call ts.connect(target, session_id=...)"
        )

    @property
    def _public_name(self) -> str:
        return type(self).__name__.removeprefix("Async")


_lifetimes: dict[Lifetime, None] = {}
# Those that unpickled maps use. They are kept, as a pool sends a map anew with each task.
_joined: dict[tuple[str | None, str | None], Client] = {}


def client_for(options: Options) -> Client:
    """The one that this process has for that session, or else one that is yet to `open`."""
    key = options.target, options.session_id
    for client in filter(None, [lifetime.client() for lifetime in list(_lifetimes)]):
        if (client.target, client.session_id) == key:
            return client
    if key not in _joined or _joined[key].closed:
        _joined[key] = Client(options)
    return _joined[key]


def _close_all() -> None:
    for lifetime in list(_lifetimes):
        lifetime.at_exit()


background.at_exit.append(_close_all)
