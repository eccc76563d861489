"""The local lane's framing: the stream's messages over a Unix socket, with large payloads as sealed memory files.

It is private, and may change in any release: an offer of another version is ignored, and gRPC is used.
"""

from __future__ import annotations

import array
import os
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensorsession._dtypes import Array
from tensorsession._wire.memory import CORES, allocate
from tensorsession._wire.transfer import Receiver, slabs

MESSAGE, CHUNK, FILE = range(3)
HEADER = struct.Struct("<IIQ")  # kind, length of what follows, call
CHUNK_BYTES = 1024**2
SOCKET_BUFFER_BYTES = 2 * CHUNK_BYTES
SECRET_BYTES = 16
# Waking a sleeping process costs as much as a small call. While each message comes within this time, its
# reader polls for the next. With one core that would only keep the other end waiting.
SPIN_SECONDS = 0.0002 if CORES > 1 else 0.0

_VERSION = b"lane1"
_HEADER_BYTES = HEADER.size
_READ_BYTES = 64 * 1024
_MAX_DESCRIPTORS = 8  # one read brings one at most from a peer that keeps to the framing
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
_RECEIVE_FLAGS = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_TRUNCATED = int(socket.MSG_CTRUNC)


class Offer(NamedTuple):
    """What gRPC tells an authenticated client. It sends `ticket`, gets `proof`, and only then sends `secret`, so
    that whoever has taken the socket's name on another host learns nothing."""

    name: bytes
    ticket: bytes
    proof: bytes
    secret: bytes

    @property
    def address(self) -> bytes:
        # An abstract address: like loopback, it is reached from the server's network namespace, and leaves no file.
        return b"\0tensorsession-" + self.name.hex().encode()

    def encode(self) -> bytes:
        return _VERSION + b"".join(self)

    @classmethod
    def decode(cls, data: bytes) -> Offer | None:
        if not data.startswith(_VERSION) or len(data) != len(_VERSION) + 4 * SECRET_BYTES:
            return None
        return cls(*(data[start : start + SECRET_BYTES] for start in range(len(_VERSION), len(data), SECRET_BYTES)))


class _Descriptor:
    """Closed when it is dropped, whether or not its frame was sent."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self) -> None:
        os.close(self.number)


class Frame:
    """A frame on its way out."""

    __slots__ = ("_buffers", "_descriptor")

    def __init__(self, buffers: list[bytes | memoryview], descriptor: _Descriptor | None = None) -> None:
        self._buffers = buffers
        self._descriptor = descriptor

    def send(self, connection: socket.socket, flags: int = 0) -> bool:
        """Writes what the socket takes. True once all is written."""
        if self._descriptor is None:
            sent = connection.sendmsg(self._buffers, (), flags)
        else:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", self._descriptor.number))]
            sent = connection.sendmsg(self._buffers, rights, flags)
            self._descriptor = None
        if sent == sum(map(len, self._buffers)):
            return True
        while sent >= len(self._buffers[0]):
            sent -= len(self._buffers.pop(0))
        if sent:
            self._buffers[0] = memoryview(self._buffers[0])[sent:]
        return False


def framed(message: bytes) -> bytes:
    return HEADER.pack(MESSAGE, len(message), 0) + message


def message_frame(parts: list[bytes | memoryview]) -> Frame:
    """As `framed`, with no copy."""
    return Frame([HEADER.pack(MESSAGE, sum(map(len, parts)), 0), *parts])


def payload_frames(call: int, payloads: Sequence[Array], file_of: Callable[[Array], int | None]) -> Iterator[Frame]:
    for payload in payloads:
        try:
            descriptor = file_of(payload)
        except (OSError, MemoryError):  # out of descriptors or of shared memory
            descriptor = None
        if descriptor is not None:
            yield Frame([HEADER.pack(FILE, 0, call)], _Descriptor(descriptor))
        else:
            for slab in slabs(payload, CHUNK_BYTES):
                yield Frame([HEADER.pack(CHUNK, len(slab), call), slab])


class FrameReader:
    def __init__(self, receiver: Receiver, max_message_bytes: int) -> None:
        self._receiver = receiver
        self._max_message_bytes = max_message_bytes
        self._unparsed = b""
        self._descriptors: deque[int] = deque()
        # The frame whose body is being read straight to its place: kind, call, the whole place, the unfilled part.
        self._body: tuple[int, int, memoryview, memoryview] | None = None

    @property
    def in_frame(self) -> bool:
        return self._body is not None

    def read(self, connection: socket.socket) -> None:
        """Reads once, and hands on each frame that is then whole. ConnectionError: the end, or a broken frame."""
        if self._body is not None:
            kind, call, place, unfilled = self._body
            count = connection.recv_into(unfilled)
            if not count:
                raise ConnectionError("the connection was closed")
            self._fill(kind, call, place, unfilled[count:])
            return
        data, ancillary, flags, _ = connection.recvmsg(_READ_BYTES, _ANCILLARY_BYTES, _RECEIVE_FLAGS)
        if ancillary or flags & _TRUNCATED:
            for _, _, rights in ancillary:
                self._descriptors.extend(array.array("i", rights[: len(rights) // 4 * 4]))
            if not ancillary:
                self._descriptors.append(-1)
            if len(self._descriptors) > _MAX_DESCRIPTORS:
                raise ConnectionError("descriptors came with no frames")
        if not data:
            raise ConnectionError("the connection was closed")
        self._parse(self._unparsed + data)

    def close(self) -> None:
        self._body = None
        while self._descriptors:
            if (descriptor := self._descriptors.pop()) >= 0:
                os.close(descriptor)

    def _parse(self, data: bytes) -> None:
        position, end = 0, len(data)
        while (start := position + _HEADER_BYTES) <= end:
            kind, length, call = HEADER.unpack_from(data, position)
            position = start + length
            if kind == MESSAGE and position <= end:
                self._receiver.on_message(data[start:position])
            elif kind == FILE and not length and self._descriptors:
                self._receiver.on_file(call, self._descriptors.popleft())
            else:
                if kind == MESSAGE and length <= self._max_message_bytes:
                    place = None
                elif kind == CHUNK and length <= CHUNK_BYTES:
                    place = self._receiver.chunk_space(call, length)
                    kind = kind if place is not None else -1
                else:
                    raise ConnectionError(f"a frame of kind {kind} and length {length} is not allowed")
                place = allocate(length).data if place is None else place
                here = memoryview(data)[start:position]
                place[: len(here)] = here
                self._fill(kind, call, place, place[len(here) :])
        self._unparsed = data[position:]

    def _fill(self, kind: int, call: int, place: memoryview, unfilled: memoryview) -> None:
        self._body = (kind, call, place, unfilled) if unfilled else None
        if unfilled:
            return
        if kind == MESSAGE:
            self._receiver.on_message(place)
        elif kind == CHUNK:
            self._receiver.on_chunk(call, len(place))
