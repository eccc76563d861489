"""The local lane: a Unix socket for clients on the server's host."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import secrets
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence

from tensorsession._dtypes import Array
from tensorsession._wire import lane, memory
from tensorsession._wire.lane import SECRET_BYTES, Frame, Offer
from tensorsession.errors import Error
from tensorsession_server.rpc.conversation import MAX_UNREAD_BYTES, Conversation
from tensorsession_server.sessions.tenant import Tenant

log = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 10
_MAX_HANDSHAKES = 1024
_MESSAGES_BYTES_PER_WRITE = 256 * 1024
_SMALL_REPLY_BYTES = 16 * 1024
_FRAMES_PER_TURN = 4
_POLL_SECONDS_PER_TURN = 0.00005


class LaneDoor:
    def __init__(self) -> None:
        self.conversations: set[Conversation[Frame]] = set()
        self._watch = _Watch()
        self._name = secrets.token_bytes(SECRET_BYTES)
        self._offers: dict[str, Offer] = {}
        self._tenants: dict[bytes, Tenant] = {}  # by ticket
        self._handshakes: set[asyncio.Task[None]] = set()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        self._listener.bind(Offer(self._name, b"", b"", b"").address)
        self._listener.listen(1024)
        self._accepting = asyncio.create_task(self._accept())

    def offer(self, tenant: Tenant) -> bytes:
        """What lets a client that gRPC has authenticated in, as the same tenant."""
        if tenant.name not in self._offers:
            offer = Offer(self._name, *(secrets.token_bytes(SECRET_BYTES) for _ in range(3)))
            self._offers[tenant.name], self._tenants[offer.ticket] = offer, tenant
        return self._offers[tenant.name].encode()

    async def close(self) -> None:
        tasks = [self._accepting, *self._handshakes]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:
                log.warning("the local lane cannot accept a client: %s", error)
                await asyncio.sleep(1)
                continue
            if len(self._handshakes) >= _MAX_HANDSHAKES:
                connection.close()
                continue
            task = asyncio.create_task(self._admit(connection))
            self._handshakes.add(task)
            task.add_done_callback(self._handshakes.discard)

    async def _admit(self, connection: socket.socket) -> None:
        tenant = None
        try:
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                tenant = await asyncio.wait_for(self._handshake(connection), _HANDSHAKE_SECONDS)
        finally:
            if tenant is None:
                connection.close()
        if tenant is not None:
            _Connection(connection, tenant, self.conversations, self._watch)

    async def _handshake(self, connection: socket.socket) -> Tenant | None:
        loop = asyncio.get_running_loop()
        tenant = self._tenants.get(await loop.sock_recv(connection, SECRET_BYTES))
        if tenant is None:
            return None
        offer = self._offers[tenant.name]
        await loop.sock_sendall(connection, offer.proof)
        return tenant if hmac.compare_digest(await loop.sock_recv(connection, SECRET_BYTES), offer.secret) else None


def _frames(call: int, payloads: Sequence[Array]) -> Iterator[Frame]:
    return lane.payload_frames(call, payloads, memory.file_of)


class _Watch:
    """Polls for the next call of a lone client whose calls come back to back, as waking costs as much as one does.

    The loop still turns meanwhile, so nobody else waits long.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket: socket.socket | None = None  # the last to be read
        self._expected_by = 0.0
        self._next_turn: asyncio.Handle | None = None

    def after_read(self, connection: socket.socket, began: float, read: Callable[[], None]) -> None:
        self.stop()
        if connection is self._socket and began < self._expected_by:
            poll = select.poll()
            poll.register(connection, select.POLLIN)
            self._next_turn = self._loop.call_soon(self._poll, poll.poll, read)
        self._socket, self._expected_by = connection, time.perf_counter() + lane.SPIN_SECONDS

    def stop(self) -> None:
        if self._next_turn is not None:
            self._next_turn.cancel()
            self._next_turn = None

    def _poll(self, poll: Callable[[int], object], read: Callable[[], None]) -> None:
        turn_ends = time.perf_counter() + _POLL_SECONDS_PER_TURN
        while not poll(0):
            if time.perf_counter() > turn_ends:
                if turn_ends < self._expected_by:
                    self._next_turn = self._loop.call_soon(self._poll, poll, read)
                return
        read()


class _Connection:
    def __init__(
        self, connection: socket.socket, tenant: Tenant, registry: set[Conversation[Frame]], watch: _Watch
    ) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, lane.SOCKET_BUFFER_BYTES)
        self._socket = connection
        self._registry = registry
        self._watch = watch
        self._loop = asyncio.get_running_loop()
        self._conversation = Conversation(
            tenant, _frames, self._wake, self._close, maps_files=True, send_now=self._send_now
        )
        self._outbox = self._conversation.outbox
        self._reader = lane.FrameReader(self._conversation, tenant.limits.max_message_size)
        self._unsent: Frame | None = None
        self._in_read = self._writing = self._paused = self._closed = False
        registry.add(self._conversation)
        self._loop.add_reader(connection, self._read)

    def _read(self) -> None:
        began = time.perf_counter()
        self._in_read = True  # so that the ordinary replies to all that one read brings go in one write
        try:
            self._reader.read(self._socket)
            if self._reader.in_frame:  # the rest is likely there already
                self._reader.read(self._socket)
        except BlockingIOError:
            pass
        except (OSError, Error):
            self._conversation.end()
        except Exception:  # or its client would wait for ever
            log.exception("a call on the local lane failed")
            self._conversation.end()
        self._in_read = False
        self._wake()
        if self._outbox.message_bytes > MAX_UNREAD_BYTES:
            self._paused = self._loop.remove_reader(self._socket)
            self._watch.stop()
        elif not self._closed:
            self._watch.after_read(self._socket, began, self._read)

    def _wake(self) -> None:
        if self._in_read or self._writing or self._closed:
            return
        outbox = self._outbox
        if len(outbox.messages) == 1:
            self._send_now([outbox.pop_message()])
        if (self._unsent or outbox) and not self._writing:
            self._write()

    def _send_now(self, parts: list[bytes | memoryview]) -> bytes:
        """The usual case, in the fewest steps. What it leaves, `_wake` sends."""
        if self._unsent or self._outbox.messages:
            message = b"".join(parts)
            self._outbox.add_message(message)
            return message
        if len(parts[-1]) < _SMALL_REPLY_BYTES:
            data, sent = lane.framed(b"".join(parts)), 0
            try:  # noqa: SIM105
                sent = self._socket.send(data)
            except OSError:  # `_write` meets it again
                pass
            if sent < len(data):
                self._unsent = Frame([data[sent:]])
        else:
            self._unsent = lane.message_frame(parts)
            self._write()
        return b"".join(parts)  # a copy that the client does not wait for

    def _write(self) -> None:
        try:
            for _ in range(_FRAMES_PER_TURN):
                frame = self._unsent = self._unsent or self._next_frame()
                if frame is None or not frame.send(self._socket):
                    break
                self._unsent = None
                if not self._outbox:
                    break
        except BlockingIOError:
            pass
        except OSError:
            self._conversation.end()
            return
        more = self._unsent is not None or bool(self._outbox)
        if more != self._writing:
            self._writing = more
            if more:
                self._loop.add_writer(self._socket, self._write)
            else:
                self._loop.remove_writer(self._socket)
        if self._paused and self._outbox.message_bytes <= MAX_UNREAD_BYTES:
            self._paused = False
            self._loop.add_reader(self._socket, self._read)

    def _next_frame(self) -> Frame | None:
        outbox = self._outbox
        if not outbox.messages:
            return outbox.pop()  # type: ignore[return-value]
        if len(outbox.messages) == 1 or len(outbox.messages[0]) > _MESSAGES_BYTES_PER_WRITE:
            return lane.message_frame([outbox.pop_message()])
        enough = outbox.message_bytes - _MESSAGES_BYTES_PER_WRITE
        messages = []
        while outbox.messages and outbox.message_bytes > enough:
            messages.append(lane.framed(outbox.pop_message()))
        return Frame([b"".join(messages)])

    def _close(self) -> None:
        self._closed = True
        self._watch.stop()
        self._unsent = None
        self._registry.discard(self._conversation)
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        self._reader.close()
