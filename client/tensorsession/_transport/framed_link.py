"""The framed socket, from the client's side."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import os
import select
import socket
from collections.abc import Callable

from tensorsession._protocol import finalizers
from tensorsession._protocol.address import Address
from tensorsession._protocol.channels import tls_context
from tensorsession._protocol.codec import Encoded
from tensorsession._protocol.credentials import Tls
from tensorsession._protocol.frames import SECRET_BYTES, FrameCodec, FrameError, Offer
from tensorsession._protocol.methods import MAX_MESSAGE_BYTES
from tensorsession._protocol.sockets import FramedSocket, configure
from tensorsession._transport.link import Deliver, Link, LinkBroken, Replies
from tensorsession._transport.spinning import Spinner
from tensorsession.errors import Error

_READABLE, _WRITABLE = 1, 4  # as poll has them


def connect_locally(offer: Offer, timeout: float) -> FramedLink:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        configure(connection, local=True)
        connection.connect(offer.local_address)
        _shake_hands(connection, offer)
    except OSError as error:
        connection.close()
        raise LinkBroken(f"the local socket cannot be reached: {error}") from None
    return FramedLink(connection, "local")


def connect_by_tcp(offer: Offer, host: str, tls: Tls | None, patience: float, timeout: float) -> FramedLink:
    """`patience` is for the port to accept, and `timeout` for each answer after that."""
    address = Address(offer.host or host, offer.port)
    with contextlib.ExitStack() as undo:
        try:
            connection = undo.enter_context(socket.create_connection(address, patience))
            connection.settimeout(timeout)
            configure(connection, local=False)
            if tls is not None:
                secure = tls_context(tls).wrap_socket(connection, server_hostname=tls.server_name or host)
                connection = undo.enter_context(secure)
            _shake_hands(connection, offer)
        except (OSError, ValueError, Error) as error:
            raise LinkBroken(f"its direct port, {address}, cannot be reached: {error}") from None
        undo.pop_all()
    return FramedLink(connection, "tcp")


def _shake_hands(connection: socket.socket, offer: Offer) -> None:
    connection.sendall(offer.ticket)
    proof = b""
    while len(proof) < SECRET_BYTES and (more := connection.recv(SECRET_BYTES - len(proof))):
        proof += more
    if not hmac.compare_digest(proof, offer.proof):
        raise ConnectionError("what answers there is not this server")
    connection.sendall(offer.secret)


class _Select:
    """Stands in for a poll object where there is none, as on Windows."""

    def register(self, connection: socket.socket, events: int) -> None:
        self._lists = [connection], [connection] if events & _WRITABLE else []

    def poll(self, milliseconds: float) -> list[tuple[int, int]]:
        readable, writable, _ = select.select(*self._lists, [], milliseconds / 1000)
        return [(0, _READABLE if readable else _WRITABLE)] if readable or writable else []


class FramedLink(Link):
    def __init__(self, connection: socket.socket, transport: str) -> None:
        local = transport == "local"
        codec = FrameCodec(passes_files=local, makes_files=local)
        self.transport = transport
        self._socket = connection
        self._replies = Replies(codec, lambda *_: None)
        self._framed = FramedSocket(connection, self._replies, MAX_MESSAGE_BYTES, local=local)
        self._descriptor = connection.fileno()
        self._poller = getattr(select, "poll", _Select)()
        self._poller.register(connection, _READABLE)
        self._poll = self._poller.poll
        self._spinner = Spinner()
        self._spinning = False
        self._writing = False
        self._loop: asyncio.AbstractEventLoop | None = None
        super().__init__(codec)
        # Not in `close`: another thread may be using the descriptor then, and its number could be reused.
        finalizers.finalize(self, connection.close)

    @property
    def moved_bytes(self) -> int:
        return self._framed.moved_bytes

    def deliver_to(self, deliver: Deliver) -> None:
        self._replies.deliver = deliver

    def check(self) -> None:
        if self._poll(0):
            self.wait(0)

    def stop_payloads(self, number: int) -> None:
        self._framed.outbox.drop(number)

    def wait(self, timeout: float) -> bool:
        events = None
        if timeout and not self._writing and self._spinner.begin():
            poll, pause = self._poll, self._spinner.pause
            while pause() and not (events := poll(0)):
                pass
        if not (events or (events := self._poll(1000 * timeout))):
            return False
        try:
            if events[0][1] != _WRITABLE:
                self._framed.read()
            if self._writing:
                self._flush()
        except FrameError as error:
            raise LinkBroken(str(error)) from None
        return True

    def watch(self, loop: asyncio.AbstractEventLoop, on_break: Callable[[LinkBroken], None]) -> None:
        self._loop, self._on_break = loop, on_break
        loop.add_reader(self._descriptor, self._on_ready, self._framed.read)

    def expect_reply(self, has_come: Callable[[], bool]) -> None:
        if not self._spinning and not self._writing and self._spinner.begin():
            self._spinning = True
            self._spin(has_come)

    def _spin(self, has_come: Callable[[], bool]) -> None:
        """The loop looks at its sockets between turns, and does not sleep while it has a callback to run."""
        assert self._loop is not None
        self._spinning = not has_come() and self._spinner.pause()
        if self._spinning:
            self._loop.call_soon(self._spin, has_come)

    def close(self) -> None:
        if self.pid == os.getpid():
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # not TLS's own, which is for one thread

    def disown(self) -> None:
        self._socket.close()

    def _write(self, number: int, encoded: Encoded | tuple[bytes, None]) -> None:
        message, payloads = encoded
        try:
            if payloads is not None and payloads.parts:
                self._framed.outbox.add_message(message)
                self._framed.outbox.add_transfer(number, self._codec.pieces(number, payloads.parts))
            elif self._framed.send(message):
                return
            self._flush()
        except FrameError as error:
            raise LinkBroken(str(error)) from None

    def _flush(self) -> None:
        writing = not self._framed.flush()
        if writing == self._writing:
            return
        self._writing = writing
        if self._loop is None:
            self._poller.register(self._socket, _READABLE | _WRITABLE * writing)
        elif writing:
            self._loop.add_writer(self._descriptor, self._on_ready, self._flush)
        else:
            self._loop.remove_writer(self._descriptor)

    def _on_ready(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:  # after a KeyboardInterrupt too, bytes may have been lost
            assert self._loop is not None
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self._on_break(LinkBroken(str(error)))
            if not isinstance(error, FrameError):
                raise
