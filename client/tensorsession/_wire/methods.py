"""The calls of SessionService, and their messages on a stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.message_factory import GetMessageClass

from tensorsession._codec import read_varint, varint
from tensorsession._dtypes import Array
from tensorsession.v1 import stream_pb2

SERVICE = "tensorsession.v1.SessionService"
ERROR_DOMAIN = "tensorsession"
# The reason of an UNAVAILABLE call that had no effect, so that the next server can have it as a new call.
DRAINING = "SERVER_DRAINING"
# The largest message that protobuf can hold, less room for its envelope.
MAX_MESSAGE_BYTES = 2**31 - 2**20


def field_tag(number: int) -> bytes:
    """What precedes the length of a field that holds bytes or a message."""
    return varint(number << 3 | 2)


def _envelope_tag(name: str) -> bytes:
    return field_tag(stream_pb2.StreamRequest.DESCRIPTOR.fields_by_name[name].number)


_ID_TAG = b"\x08"
_SIZES_TAG = _envelope_tag("payload_sizes")
_CHUNK_TAG = _envelope_tag("chunk")


@dataclass(frozen=True, slots=True)
class Method:
    name: str
    tag: bytes  # of its field, in StreamRequest and StreamResponse alike; empty for TensorFlow's
    request: Any
    response: Any
    takes_call_id: bool


def _methods() -> dict[str, Method]:
    methods = {}
    request: Any
    response: Any
    for response in stream_pb2.StreamResponse.DESCRIPTOR.oneofs_by_name["body"].fields:
        request = stream_pb2.StreamRequest.DESCRIPTOR.fields_by_name.get(response.name)
        if request is not None and request.message_type not in (None, response.message_type):
            methods[request.name] = Method(
                request.message_type.name.removesuffix("Request"),
                field_tag(request.number),
                GetMessageClass(request.message_type),
                GetMessageClass(response.message_type),
                "call_id" in request.message_type.fields_by_name,
            )
    return methods


METHODS_BY_FIELD = _methods()
METHODS_BY_REQUEST = {method.request: method for method in METHODS_BY_FIELD.values()}


def envelope(call: int, method: Method, body: bytes, payloads: Sequence[Array] | None) -> bytes:
    """A serialized StreamRequest or StreamResponse around a message that is serialized already."""
    sizes = b""
    if payloads:
        sizes = b"".join([varint(payload.nbytes) for payload in payloads])
        sizes = _SIZES_TAG + varint(len(sizes)) + sizes
    return b"".join((_ID_TAG, varint(call), sizes, method.tag, varint(len(body)), body))


def chunk_message(call: int, data: memoryview) -> bytes:
    """Built by hand, as protobuf would copy the data twice more."""
    return b"".join((_ID_TAG, varint(call), _CHUNK_TAG, varint(len(data)), data))


def as_chunk(message: bytes) -> tuple[int, memoryview] | None:
    """The call and data of a message that is laid out as by `chunk_message`. Any other is left to protobuf."""
    if len(message) < 1024 or message[:1] != _ID_TAG:
        return None
    try:
        call, position = read_varint(message, 1)
        if message[position] != _CHUNK_TAG[0]:
            return None
        length, position = read_varint(message, position + 1)
    except IndexError:
        return None
    return (call, memoryview(message)[position:]) if position + length == len(message) else None
