"""The server's end of one socket to a worker. It never blocks, whatever the worker does."""

from __future__ import annotations

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from tensorsession_server.models.blocks import Block
from tensorsession_server.models.worker import wire

_READ_BYTES = 256 * 1024


class Channel:
    """It has one request at a time. `broken` is called when the worker has gone, or has said something senseless."""

    def __init__(self, index: int, connection: socket.socket, broken: Callable[[], None]) -> None:
        self.index = index
        # The blocks that the worker has been given on this socket.
        self.mapped: set[Block] = set()
        # Whether the worker ended without having read the request.
        self.unread = False
        self._connection = connection
        self._broken = broken
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[tuple[bytes | memoryview, Block | None]] = deque()
        self._received = bytearray()
        self._reply: Any = None
        self._waiter: asyncio.Future[None] | None = None
        self._open = True
        connection.setblocking(False)
        self._loop.add_reader(connection.fileno(), self._read)

    def send(self, message: wire.Message, block: Block | None = None) -> None:
        if self._open:
            self._unsent.append((wire.encode(message), block))
            if len(self._unsent) == 1 and not self._write():
                self._loop.add_writer(self._connection.fileno(), self._resume_writing)

    async def receive(self) -> Any:
        """If this is cancelled, the reply stays for the next."""
        if self._reply is None:
            self._waiter = self._loop.create_future()
            await self._waiter
        reply, self._reply = self._reply, None
        return reply

    @property
    def has_reply(self) -> bool:
        return self._reply is not None

    def deliver(self, reply: object) -> None:
        self._reply = reply
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def close(self) -> None:
        """For a worker that has ended."""
        if self._open:
            self._read()  # for its last words, or to learn that it left a request unread
        self._stop()
        self._connection.close()

    def _stop(self) -> None:
        if self._open:
            self._open = False
            self._unsent.clear()
            self._loop.remove_reader(self._connection.fileno())
            self._loop.remove_writer(self._connection.fileno())
            self._broken()

    def _write(self) -> bool:
        """False if it must wait for room."""
        while self._unsent:
            data, block = self._unsent[0]
            try:
                if block is None:
                    sent = self._connection.send(data)
                else:
                    sent = socket.send_fds(self._connection, [data], [block.descriptor])
            except BlockingIOError:
                return False
            except OSError:
                self.unread = True
                self._stop()
                break
            if sent < len(data):
                self._unsent[0] = memoryview(data)[sent:], None
            else:
                self._unsent.popleft()
        return True

    def _resume_writing(self) -> None:
        if self._write() and self._open:
            self._loop.remove_writer(self._connection.fileno())

    def _read(self) -> None:
        received, start = self._received, wire.LENGTH.size
        try:
            data = self._connection.recv(_READ_BYTES)
            received += data
            if len(received) >= start and len(received) >= start + wire.LENGTH.unpack_from(received)[0]:
                self._received = bytearray()
                self.deliver(wire.decode_reply(memoryview(received)[start:]))
        except BlockingIOError:
            return
        except (OSError, msgspec.DecodeError) as error:
            data, self.unread = b"", isinstance(error, ConnectionResetError)
        if not data:
            self._stop()
