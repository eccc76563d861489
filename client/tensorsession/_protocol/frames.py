"""The framed socket's encoding and its parser, with no I/O.

A frame is a header, and then an envelope and a message, or a chunk of a payload, or nothing. The framing is private,
and may change in any release: an offer of another version is ignored, and gRPC is used.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from tensorsession import errors
from tensorsession._protocol import memory
from tensorsession._protocol.codec import Admit, Codec, Encoded, Receiver
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.messages import CallError, Envelope
from tensorsession._protocol.methods import METHODS, Method
from tensorsession._protocol.packing import Packer, Unpacker
from tensorsession._protocol.payloads import Payload, slabs
from tensorsession._protocol.text import format_bytes, shortened

MESSAGE, ERROR, CANCEL, CHUNK, FILE = range(5)
# Kind, method, length of the envelope, length of the envelope and all that follows it, call.
HEADER = struct.Struct("<HHIQQ")
CHUNK_BYTES = 1024**2
READ_BYTES = 64 * 1024
SECRET_BYTES = 16
_VERSION = b"frames1 "
_HEADER_BYTES = HEADER.size
_unpack_header = HEADER.unpack_from
_MAX_BUFFERS = 512  # of one write
_METHOD_NUMBERS = {method: number for number, method in enumerate(METHODS)}
_NO_ENVELOPE = Envelope()
_nbytes = attrgetter("nbytes")
_encode = msgspec.msgpack.encode
_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
_decode_error = msgspec.msgpack.Decoder(CallError).decode


class Offer(msgspec.Struct, frozen=True):
    """What gRPC tells an authenticated client. It sends `ticket`, gets `proof`, and only then sends `secret`, so that
    whoever else answers at the address learns nothing."""

    ticket: bytes
    proof: bytes
    secret: bytes
    # An abstract address: like loopback, it is reached from the server's network namespace, and leaves no file.
    local_address: bytes = b""
    # With no host, the port is on the one that gRPC reached.
    host: str = ""
    port: int = 0

    def encode(self) -> bytes:
        return _VERSION + _encode(self)

    @classmethod
    def decode(cls, data: bytes) -> Offer | None:
        return msgspec.msgpack.decode(data[len(_VERSION) :], type=cls) if data.startswith(_VERSION) else None


class FrameError(Exception):
    """The connection has ended, or has carried something that is no frame."""


class Frame(NamedTuple):
    """A part of a payload on its way out. With no buffers, it only lets other work have a turn."""

    buffers: list[Any]
    file: memory.Descriptor | None = None


def too_large(size: int, limit: int) -> errors.Error:
    return errors.ResourceExhausted(
        f"the request is {format_bytes(size)}, over the server's limit of {format_bytes(limit)} for one message; send "
        "less at a time, or raise --max-message-size",
        "MESSAGE_LIMIT",
    )


class FrameCodec(Codec[Frame]):
    """With `passes_files`, a payload that is a memory file goes as that. With `makes_files`, any large one does."""

    def __init__(self, *, passes_files: bool = False, makes_files: bool = False) -> None:
        self._passes_files = passes_files
        self._makes_files = makes_files
        self._pack = Packer().pack
        self._unpack = Unpacker().unpack

    def twin(self) -> FrameCodec:
        return FrameCodec(passes_files=self._passes_files, makes_files=self._makes_files)

    def request(self, number: int, method: Method, envelope: Envelope, request: Any) -> Encoded:
        body, payloads = self._pack(request)
        envelope.payload_sizes = payloads.sizes
        head = _encode(envelope)
        header = HEADER.pack(MESSAGE, _METHOD_NUMBERS[method], len(head), len(head) + len(body), number)
        return b"".join((header, head, body)), payloads

    def response(self, number: int, method: Method, response: Any) -> Encoded:
        body, payloads = self._pack(response)
        head = _encode(Envelope(payload_sizes=payloads.sizes)) if payloads.sizes else b""
        header = HEADER.pack(MESSAGE, _METHOD_NUMBERS[method], len(head), len(head) + len(body), number)
        return b"".join((header, head, body)), payloads

    def error(self, number: int, error: errors.Error) -> bytes:
        body = _encode(CallError(error.code, shortened(error.message), error.reason))
        return HEADER.pack(ERROR, 0, 0, len(body), number) + body

    def cancellation(self, number: int) -> bytes:
        return HEADER.pack(CANCEL, 0, 0, 0, number)

    def decode(self, kind: Any, body: Any, payloads: Sequence[Array], admit: Admit | None = None) -> Any:
        return self._unpack(kind, body, payloads, admit)

    def pieces(self, number: int, payloads: Sequence[Payload]) -> Iterator[Frame]:
        for payload in payloads:
            if self._passes_files and (size := sum(map(_nbytes, payload))) >= memory.FILE_BYTES:
                try:
                    file = memory.file_of(payload[0]) if len(payload) == 1 else None
                    if file is None and self._makes_files:
                        file = memory.new_file(size)
                        parts = (slab for array in payload for slab in slabs(array, memory.HUGE_PAGE_BYTES))
                        yield from (Frame([]) for _ in memory.fill(file, size, parts))
                except (memory.NoFile, MemoryError):  # out of descriptors or of shared memory
                    file = None
                if file is not None:
                    yield Frame([HEADER.pack(FILE, 0, 0, 0, number)], file)
                    continue
            yield from _chunks(number, payload)


def _chunks(number: int, payload: Payload) -> Iterator[Frame]:
    buffers: list[memoryview] = []
    size = 0
    for array in payload:
        for slab in slabs(array, CHUNK_BYTES):
            if size + len(slab) > CHUNK_BYTES or len(buffers) == _MAX_BUFFERS:
                yield Frame([HEADER.pack(CHUNK, 0, 0, size, number), *buffers])
                buffers, size = [], 0
            buffers.append(slab)
            size += len(slab)
    yield Frame([HEADER.pack(CHUNK, 0, 0, size, number), *buffers])


class FrameParser:
    """While there is `space`, what comes next is read straight into it. Anything else is given to `feed`."""

    def __init__(self, receiver: Receiver, max_message_bytes: int) -> None:
        self.space: memoryview | None = None
        # Those that have come for FILE frames. None stands for one that was lost.
        self.files: deque[memory.Descriptor | None] = deque()
        self._receiver = receiver
        self._max_message_bytes = max_message_bytes
        self._unparsed = b""
        self._skipping = 0
        self._filling: tuple[tuple[int, ...], memoryview] | None = None  # a header, and all the space for its frame

    def feed(self, data: bytes) -> None:
        """Hands on each frame that is then whole."""
        if self._unparsed:
            data = self._unparsed + data
        position, end = self._skipping, len(data)
        while (start := position + _HEADER_BYTES) <= end:
            header = kind, _, _, length, number = _unpack_header(data, position)
            if kind <= ERROR and (position := start + length) <= end and length <= self._max_message_bytes:
                self._on_message(header, data[start:position])
                if position == end:
                    self._skipping, self._unparsed = 0, b""
                    return
                continue
            if kind == CHUNK and length <= CHUNK_BYTES:
                space = self._receiver.chunk_space(number, length)
            elif kind > ERROR:
                self._on_signal(kind, length, number)
                space = None
            elif length > self._max_message_bytes:
                self._receiver.on_error(number, too_large(length, self._max_message_bytes))
                space = None
            elif length < READ_BYTES:
                position = start - _HEADER_BYTES
                break
            else:
                space = memory.allocate(length).data if self._receiver.reserve(number, length) else None
            position = start + length
            if space is not None:
                here = memoryview(data)[start:position]
                space[: len(here)] = here
                self._filling, self.space = (header, space), space
                self.advance(len(here))
                position = min(position, end)
        self._skipping, self._unparsed = max(0, position - end), data[position:]

    def advance(self, count: int) -> None:
        """That many bytes of `space` have been filled."""
        assert self.space is not None and self._filling is not None
        if count < len(self.space):
            self.space = self.space[count:]
            return
        (header, whole), self.space, self._filling = self._filling, None, None
        if header[0] == CHUNK:
            self._receiver.on_chunk(header[4], header[3])
        else:
            self._on_message(header, whole)

    def _on_signal(self, kind: int, length: int, number: int) -> None:
        if kind == CANCEL and not length:
            self._receiver.on_cancel(number)
        elif kind == FILE and not length and self.files:
            self._receiver.on_file(number, self.files.popleft())
        else:
            raise FrameError(f"a frame of kind {kind} and length {length} is not allowed")

    def _on_message(self, header: tuple[int, ...], data: bytes | memoryview) -> None:
        kind, method_number, head, length, number = header
        try:
            if kind == ERROR:
                failure = _decode_error(data)
            else:
                method = METHODS[method_number]
                envelope = _decode_envelope(data[:head]) if head else _NO_ENVELOPE
        except (msgspec.DecodeError, IndexError, UnicodeError, RecursionError) as error:
            raise FrameError(f"a frame cannot be read: {error}") from None
        if kind == ERROR:
            self._receiver.on_error(number, errors._from_status(failure.code, failure.message, failure.reason))
        else:
            self._receiver.on_message(number, method, envelope, data[head:], length)
