"""Frames over a socket that does not block: Unix, TCP or TLS. Client and server each have one for a connection."""

from __future__ import annotations

import array
import socket
import ssl
from typing import Any

from tensorsession._protocol.codec import Receiver
from tensorsession._protocol.frames import READ_BYTES, Frame, FrameError, FrameParser
from tensorsession._protocol.memory import Descriptor
from tensorsession._protocol.payloads import Outbox

_LOCAL_BUFFER_BYTES = 2 * 1024**2
_MESSAGE_BYTES_PER_WRITE = 256 * 1024
_MAX_FILES = 8  # one read brings one at most from a peer that keeps to the framing
_WOULD_BLOCK = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError
# Finds a dead peer within a minute, as gRPC's pings do, even during a blocked call. The last, in milliseconds, is
# for bytes that were sent to a dead machine, which the system would otherwise send again for a quarter of an hour.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 30_000}
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))


def configure(connection: socket.socket, *, local: bool) -> None:
    if local:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOCAL_BUFFER_BYTES)
        return
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if (option := getattr(socket, name, None)) is not None:
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _ended(error: OSError) -> Exception:
    """An OSError with no number is not the socket's. A signal handler raised it, as for a timeout of its own."""
    return error if error.errno is None else FrameError(str(error))


class FramedSocket:
    """Each method raises FrameError once the connection has ended."""

    def __init__(self, connection: socket.socket, receiver: Receiver, max_message_bytes: int, *, local: bool) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.outbox: Outbox[Frame] = Outbox()
        self.moved_bytes = 0  # of large frames, either way
        self._parser = FrameParser(receiver, max_message_bytes)
        self._tls = connection if isinstance(connection, ssl.SSLSocket) else None
        self._gathers = self._tls is None and hasattr(connection, "sendmsg")
        self._flags = 0 if self._tls else _NO_SIGNAL
        self._rights_bytes = socket.CMSG_SPACE(4 * _MAX_FILES) if local else 0
        self._unsent: list[Any] = []  # of a frame that is partly written, and so goes before any other
        self._file: Descriptor | None = None  # which goes with those

    @property
    def backlog(self) -> bool:
        return bool(self._unsent or self.outbox.messages or self.outbox.transfers)

    def read(self) -> None:
        """Reads what has come, up to about a chunk, and hands on the frames that are then whole."""
        parser = self._parser
        while True:
            space = parser.space
            try:
                if space is not None:
                    count = self.socket.recv_into(space)
                elif self._rights_bytes:
                    data, rights, flags, _ = self.socket.recvmsg(READ_BYTES, self._rights_bytes, _CLOSE_ON_EXEC)
                    if rights or flags & _TRUNCATED:
                        self._take_files(rights)
                    count = len(data)
                else:
                    count = len(data := self.socket.recv(READ_BYTES))
            except _WOULD_BLOCK:
                return
            except OSError as error:
                raise _ended(error) from None
            if not count:
                raise FrameError("the connection was closed")
            if space is None:
                parser.feed(data)
            else:
                self.moved_bytes += count
                parser.advance(count)
            # The rest of a frame is likely there already. What TLS has decrypted would wake nobody.
            if parser.space is None and not (self._tls and self._tls.pending()):
                return

    def send(self, message: bytes) -> bool:
        """Writes a message now if nothing is ahead of it. True if that leaves nothing to `flush`."""
        if self._unsent or self.outbox.messages:
            self.outbox.add_message(message)
            return False
        try:
            sent = self.socket.send(message, self._flags)
        except _WOULD_BLOCK:
            sent = 0
        except OSError as error:
            raise _ended(error) from None
        if sent < len(message):
            self._unsent = [memoryview(message)[sent:]]
            return False
        return not self.outbox.transfers

    def flush(self) -> bool:
        """Writes the waiting messages and one frame of a payload, as far as there is room. True if nothing is left."""
        if not self._unsent:
            self._take_next()
        while self._unsent:
            buffers = self._unsent
            try:
                if self._file is not None:
                    sent = socket.send_fds(self.socket, buffers, [self._file.number], self._flags)
                    self._file = None
                elif self._gathers:
                    sent = self.socket.sendmsg(buffers, (), self._flags)
                else:
                    sent = self.socket.send(buffers[0])
            except _WOULD_BLOCK:
                return False
            except OSError as error:
                raise _ended(error) from None
            self.moved_bytes += sent
            while buffers and sent >= len(buffers[0]):
                sent -= len(buffers.pop(0))
            if sent:
                buffers[0] = memoryview(buffers[0])[sent:]
        return not self.outbox

    def close(self) -> None:
        self.socket.close()
        self.outbox.clear()
        self._unsent, self._file = [], None
        self._parser.files.clear()

    def _take_next(self) -> None:
        outbox, messages = self.outbox, []
        enough = outbox.message_bytes - _MESSAGE_BYTES_PER_WRITE
        while outbox.messages and outbox.message_bytes > enough:
            messages.append(outbox.pop_message())
        self._unsent = [b"".join(messages)] if messages else []
        if not outbox.messages and (frame := outbox.pop_piece()) is not None:
            self._unsent += frame.buffers
            self._file = frame.file

    def _take_files(self, rights: list[tuple[int, int, bytes]]) -> None:
        files = self._parser.files
        for _, _, numbers in rights:
            files.extend(map(Descriptor, array.array("i", numbers[: len(numbers) // 4 * 4])))
        if not rights:
            files.append(None)
        if len(files) > _MAX_FILES:
            raise FrameError("descriptors came with no frames")


_CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_TRUNCATED = int(getattr(socket, "MSG_CTRUNC", 0))
