"""Calls as the messages of the `Stream` RPC."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.message import DecodeError, EncodeError

from tensorsession import errors
from tensorsession._protocol import protobuf
from tensorsession._protocol.codec import Admit, Codec, Encoded, Receiver
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.messages import Envelope
from tensorsession._protocol.methods import HELLO, Method
from tensorsession._protocol.payloads import Payload, Payloads, slabs
from tensorsession._protocol.protobuf import BINDINGS
from tensorsession._protocol.strings import read_varint, varint
from tensorsession._protocol.text import shortened
from tensorsession.v1.stream_pb2 import CallError, StreamRequest, StreamResponse

_CHUNK_BYTES = 512 * 1024  # larger ones move no faster
_ID_TAG = bytes([StreamRequest.ID_FIELD_NUMBER << 3])
_CHUNK_TAG = bytes([StreamRequest.CHUNK_FIELD_NUMBER << 3 | 2])
_BY_REQUEST_FIELD = {binding.request_field: method for method, binding in BINDINGS.items()}
_BY_RESPONSE_FIELD = {binding.response_field: method for method, binding in BINDINGS.items() if method is not HELLO}


def serialized(message: Any) -> bytes:
    try:
        return message.SerializeToString()  # type: ignore[no-any-return]
    except EncodeError:
        raise errors.ResourceExhausted(
            "a message would be over 2 GiB, the most that one holds", "MESSAGE_LIMIT"
        ) from None


class StreamCodec(Codec[bytes]):
    """A server's has its `epoch`, and a client's has none."""

    def __init__(self, epoch: int = 0) -> None:
        self._epoch = epoch

    def twin(self) -> StreamCodec:
        return self

    def request(self, number: int, method: Method, envelope: Envelope, request: Any) -> Encoded:
        message, payloads = StreamRequest(id=number), Payloads()
        proto = getattr(message, BINDINGS[method].request_field)
        if request is not None:
            protobuf.write(request, proto, payloads)
        protobuf.write_envelope(method, envelope, proto)
        message.payload_sizes.extend(payloads.sizes)
        return serialized(message), payloads

    def response(self, number: int, method: Method, response: Any) -> Encoded:
        message, payloads = StreamResponse(id=number), Payloads()
        proto = getattr(message, BINDINGS[method].response_field)
        protobuf.write(response, proto, payloads)
        proto.epoch = self._epoch
        message.payload_sizes.extend(payloads.sizes)
        return serialized(message), payloads

    def error(self, number: int, error: errors.Error) -> bytes:
        proto = CallError(code=error.code, message=shortened(error.message), reason=error.reason, epoch=self._epoch)
        return serialized(StreamResponse(id=number, error=proto))

    def cancellation(self, number: int) -> bytes:
        return serialized(StreamRequest(id=number, cancel=True))

    def pieces(self, number: int, payloads: Sequence[Payload]) -> Iterator[bytes]:
        """Built by hand, as protobuf would copy the data twice more."""
        start = _ID_TAG + varint(number) + _CHUNK_TAG
        for payload in payloads:
            for array in payload:
                for slab in slabs(array, _CHUNK_BYTES):
                    yield b"".join((start, varint(len(slab)), slab))

    def decode(self, kind: Any, body: Any, payloads: Sequence[Array], admit: Admit | None = None) -> Any:
        return protobuf.read(kind, body, protobuf.Source(payloads, admit, writable=not self._epoch))

    def feed(self, data: bytes, receiver: Receiver) -> None:
        """Hands on one message. InvalidArgument: it is so wrong that the stream cannot go on."""
        if (chunk := _as_chunk(data)) is not None:
            _fill(receiver, *chunk)
            return
        try:
            message: Any = (StreamRequest if self._epoch else StreamResponse).FromString(data)
        except DecodeError:
            raise errors.InvalidArgument("a message on the stream is not a StreamRequest") from None
        number, field = message.id, message.WhichOneof("body")
        method = (_BY_REQUEST_FIELD if self._epoch else _BY_RESPONSE_FIELD).get(field)
        if method is not None:
            body = getattr(message, field)
            try:
                envelope = protobuf.read_envelope(method, body) if self._epoch else Envelope()
            except errors.Error as error:
                receiver.on_error(number, error)
                return
            envelope.payload_sizes = message.payload_sizes[:]
            receiver.on_message(number, method, envelope, body, len(data))
        elif field == "chunk":
            _fill(receiver, number, message.chunk)
        elif field == "cancel":
            receiver.on_cancel(number)
        elif field == "error":
            error_ = message.error
            receiver.on_error(number, errors._from_status(error_.code, error_.message, error_.reason))
        elif field != "pace":
            advice = "the message has no body that this server knows; upgrade the server"
            receiver.on_error(number, errors.Unimplemented(advice))


def _fill(receiver: Receiver, number: int, data: bytes | memoryview) -> None:
    if (space := receiver.chunk_space(number, len(data))) is not None:
        space[:] = data
        receiver.on_chunk(number, len(data))


def _as_chunk(message: bytes) -> tuple[int, memoryview] | None:
    """The call and data of a message that is laid out as by `pieces`. Any other is left to protobuf."""
    if len(message) < 1024 or message[:1] != _ID_TAG:
        return None
    try:
        number, position = read_varint(message, 1)
        if message[position] != _CHUNK_TAG[0]:
            return None
        length, position = read_varint(message, position + 1)
    except IndexError:
        return None
    return (number, memoryview(message)[position:]) if position + length == len(message) else None
