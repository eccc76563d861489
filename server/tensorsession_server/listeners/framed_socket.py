"""The framed socket: on this host, and over TCP or TLS."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import secrets
import socket
import ssl
from collections.abc import Callable
from typing import Any, TypeVar

from tensorsession._protocol.address import Address
from tensorsession._protocol.frames import SECRET_BYTES, Frame, FrameCodec, FrameError, Offer
from tensorsession._protocol.sockets import FramedSocket, configure
from tensorsession.errors import Error
from tensorsession_server.dispatch.dispatcher import Dispatcher
from tensorsession_server.listeners.authentication import Authenticator
from tensorsession_server.listeners.connection import MAX_UNREAD_BYTES, Connection
from tensorsession_server.sessions.tenant import Tenant

log = logging.getLogger(__name__)
T = TypeVar("T")

_HANDSHAKE_SECONDS = 10
_MAX_HANDSHAKES = 1024
_BACKLOG = 4096


class FramedListener:
    """It lets in whoever shows an offer, which gRPC gives only to a caller that it has authenticated."""

    def __init__(self, dispatcher: Dispatcher, authenticator: Authenticator, registry: set[Connection[Any]]) -> None:
        self._authenticator = authenticator
        self._dispatcher = dispatcher
        self._registry = registry
        self._where: dict[str, Any] = {}
        # One for each tenant and credential, so that it ends with the token that got it.
        self._offers: dict[tuple[Tenant, bytes], Offer] = {}
        self._holders: dict[bytes, tuple[Tenant, bytes]] = {}  # by ticket
        self._accepting: dict[socket.socket, asyncio.Task[None]] = {}
        self._handshakes: dict[asyncio.Task[None], None] = {}

    def listen_locally(self) -> None:
        listener, address = socket.socket(socket.AF_UNIX), b"\0tensorsession-" + secrets.token_hex(16).encode()
        listener.bind(address)
        self._listen(listener, None, local=True)
        self._where["local_address"] = address

    def listen_on(self, listener: socket.socket, tls: ssl.SSLContext | None, advertised: Address) -> None:
        self._listen(listener, tls, local=False)
        self._where.update(host=advertised.host, port=advertised.port)

    def offer(self, tenant: Tenant, credential: bytes) -> bytes:
        if not self._where:
            return b""
        if (holder := (tenant, credential)) not in self._offers:
            ticket, proof, secret = (secrets.token_bytes(SECRET_BYTES) for _ in range(3))
            self._offers[holder], self._holders[ticket] = Offer(ticket, proof, secret, **self._where), holder
        return self._offers[holder].encode()

    async def close(self) -> None:
        if tasks := [*self._accepting.values(), *self._handshakes]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for listener in self._accepting:
            listener.close()

    def _listen(self, listener: socket.socket, tls: ssl.SSLContext | None, *, local: bool) -> None:
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._accepting[listener] = asyncio.create_task(self._accept(listener, tls, local))

    async def _accept(self, listener: socket.socket, tls: ssl.SSLContext | None, local: bool) -> None:
        while True:
            try:
                connection, _ = await _when_ready(listener, listener.accept)
            except OSError as error:
                log.warning("the framed socket cannot accept a client: %s", error)
                await asyncio.sleep(1)
                continue
            if len(self._handshakes) >= _MAX_HANDSHAKES:  # the oldest, so that silent callers keep nobody out
                oldest = next(iter(self._handshakes))
                del self._handshakes[oldest]
                oldest.cancel()
            task = asyncio.create_task(self._admit(connection, tls, local))
            self._handshakes[task] = None
            task.add_done_callback(lambda done: self._handshakes.pop(done, None))
            await asyncio.sleep(0)

    async def _admit(self, connection: socket.socket, tls: ssl.SSLContext | None, local: bool) -> None:
        holder = None
        try:
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                connection.setblocking(False)
                configure(connection, local=local)
                if tls is not None:
                    connection = tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
                shown = await asyncio.wait_for(self._handshake(connection), _HANDSHAKE_SECONDS)
                if shown is not None and self._authenticator.still_admits(shown[0].name, shown[1]):
                    holder = shown
        finally:
            if holder is None:
                connection.close()
        if holder is not None:
            admitted = _Connection(self._dispatcher, holder[0], self._registry, connection, local)
            admitted.credential = holder[1]
            admitted.read()

    async def _handshake(self, connection: socket.socket) -> tuple[Tenant, bytes] | None:
        if isinstance(connection, ssl.SSLSocket):
            await _when_ready(connection, connection.do_handshake)
        holder = self._holders.get(await _receive_secret(connection))
        if holder is None:
            return None
        offer = self._offers[holder]
        await _when_ready(connection, lambda: connection.send(offer.proof))
        return holder if hmac.compare_digest(await _receive_secret(connection), offer.secret) else None


async def _receive_secret(connection: socket.socket) -> bytes:
    data = b""
    while len(data) < SECRET_BYTES:
        wanted = SECRET_BYTES - len(data)
        if not (more := await _when_ready(connection, lambda wanted=wanted: connection.recv(wanted))):  # type: ignore[misc]
            break
        data += more
    return data


async def _when_ready(connection: socket.socket, attempt: Callable[[], T]) -> T:
    """The loop's own socket calls refuse a TLS socket."""
    loop = asyncio.get_running_loop()
    while True:
        try:
            return attempt()
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
            writes = isinstance(error, ssl.SSLWantWriteError)
        ready = asyncio.Event()
        (loop.add_writer if writes else loop.add_reader)(connection.fileno(), ready.set)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if writes else loop.remove_reader)(connection.fileno())


class _Connection(Connection[Frame]):
    def __init__(
        self, dispatcher: Dispatcher, tenant: Tenant, registry: set[Any], connection: socket.socket, local: bool
    ) -> None:
        super().__init__(dispatcher, tenant, FrameCodec(passes_files=local), registry)
        self.local = local
        self._framed = FramedSocket(connection, self, tenant.limits.max_message_size, local=local)
        self.outbox = self._framed.outbox
        self._descriptor = connection.fileno()
        self._loop = asyncio.get_running_loop()
        self._writing = self._paused = False
        self._loop.add_reader(self._descriptor, self.read)

    @property
    def idle(self) -> bool:
        return super().idle and not self._framed.backlog

    def read(self) -> None:
        try:
            self._framed.read()
        except (FrameError, Error):
            self.end()
        except Exception:  # or its client would wait for ever
            if not self.ended:
                log.exception("a call on the framed socket failed")
            self.end()

    def send(self, message: bytes, more: bool) -> None:
        if self.ended:
            return
        try:
            if more:
                self.outbox.add_message(message)
            elif self._framed.send(message):
                return
        except FrameError:
            self._loop.call_soon(self.end)  # not in the middle of a call's end
            return
        self._flush()

    def hang_up(self) -> None:
        self._loop.remove_reader(self._descriptor)
        self._loop.remove_writer(self._descriptor)
        self._framed.close()

    def _flush(self) -> None:
        try:
            backlog = not self._framed.flush()
        except FrameError:
            self._loop.call_soon(self.end)
            return
        self.count_unread()
        if backlog != self._writing:
            self._writing = backlog
            if backlog:
                self._loop.add_writer(self._descriptor, self._flush)
            else:
                self._loop.remove_writer(self._descriptor)
        if (self.outbox.message_bytes > MAX_UNREAD_BYTES) != self._paused:
            self._paused = not self._paused
            if self._paused:
                self._loop.remove_reader(self._descriptor)
            else:
                self._loop.add_reader(self._descriptor, self.read)
