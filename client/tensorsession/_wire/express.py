"""Express calls: a short form of a put, a pop or a run that has the same outline as an earlier one.

A loop repeats its calls with new elements, and building and reading their messages costs several times what the calls
do. So an express call is a fixed header, an outline, and the tensors' bare bytes. The outline is the ordinary message
with no elements in it, which each side reads once and remembers. The server serves such a call only if it succeeds at
once. Any other it declines, with no effect, and the client sends the ordinary call, which alone can wait or fail.

The form is private, and is used only between a client and a server that have the same VERSION.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorsession._codec import decode_shape, from_content, header
from tensorsession._dtypes import Array, DType, dtype_from_wire
from tensorsession._wire.methods import field_tag
from tensorsession.errors import InvalidArgument
from tensorsession.v1.stream_pb2 import StreamRequest
from tensorsession.v1.tensor_pb2 import TensorProto

VERSION = 1
MAX_BYTES = 2 * 1024**2  # of a call's tensors
MAX_OUTLINE_BYTES = 2048
MAX_OUTLINES = 256  # that one side remembers

# Each message is a StreamRequest or StreamResponse with one field, `express`, whose length is padded to four bytes.
TAG = field_tag(StreamRequest.EXPRESS_FIELD_NUMBER)[0]
_ENVELOPE_BYTES = 5
# Tag, length, has a key, outline size; call, key; and its CallId: client, sequence, retry_of_epoch.
REQUEST = struct.Struct("<BIBH Qq 16sQQ 8x")
# Tag, length, was served, outline size; call, key.
REPLY = struct.Struct("<BIBH Qq 8x")

# A lone tensor of this size stays in its message, uncopied.
_IN_PLACE_BYTES = 32 * 1024

Spec: TypeAlias = tuple[DType, tuple[int, ...], int]  # with its size in bytes
Buffer: TypeAlias = bytes | memoryview


@functools.lru_cache(MAX_OUTLINES)
def padded_length(message_bytes: int) -> int:
    """The four bytes of a varint, as a little-endian number."""
    n = message_bytes - _ENVELOPE_BYTES
    return 0x808080 | n & 0x7F | (n << 1) & 0x7F00 | (n << 2) & 0x7F0000 | (n << 3) & 0x7F000000


def outline_of(message: Any) -> bytes:
    """Padded, so that the tensors after it are aligned."""
    serialized: bytes = message.SerializeToString()
    return struct.pack("<I", len(serialized)) + serialized + bytes(-(len(serialized) + 4) % 16)


def read_outline(kind: Any, outline: bytes) -> Any:
    return kind.FromString(outline[4 : 4 + int.from_bytes(outline[:4], "little")])


def describe(dtype: DType, shape: tuple[int, ...], proto: TensorProto) -> None:
    proto.MergeFromString(header(dtype, shape))


def specs_of(protos: Iterable[TensorProto]) -> list[Spec]:
    specs = []
    for proto in protos:
        dtype, shape = dtype_from_wire(proto.dtype), decode_shape(proto.tensor_shape)
        if dtype.hasobject:
            raise InvalidArgument("an express call has no strings")
        specs.append((dtype, shape, math.prod(shape) * dtype.itemsize))
    return specs


def bytes_of(array: Array) -> Buffer:
    if array.nbytes < _IN_PLACE_BYTES or not array.flags.c_contiguous:
        return array.tobytes()
    return array.reshape(-1).view(np.uint8).data


def read_tensors(specs: Sequence[Spec], message: Buffer, start: int, *, writable: bool) -> list[Array]:
    if len(specs) == 1:
        dtype, shape, size = specs[0]
        if 0 < size == len(message) - start < _IN_PLACE_BYTES and dtype.kind != "b":  # with nothing more to check
            return [np.ndarray(shape, dtype, bytearray(message[start:]))]
    tensors = []
    view = memoryview(message)
    for dtype, shape, size in specs:
        content: Any = view[start : start + size]
        start += size
        if size >= _IN_PLACE_BYTES and len(specs) == 1 and not (writable and view.readonly):
            content = np.frombuffer(content, np.uint8)
        else:
            content = bytearray(content)
        tensors.append(from_content(dtype, shape, content))
    if start != len(message):
        raise InvalidArgument("an express call's bytes disagree with its outline")
    return tensors
