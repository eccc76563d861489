"""The values of `messages.py` as MessagePack, for the framed socket.

A small tensor is `[dtype, shape, bytes]`, a large one `[dtype, shape, payload, offset, size]`, and a reference
`[kind, name, dtype, shape]`. An item's large tensors share one payload, and so one buffer or memory file.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from tensorsession._protocol import messages as m
from tensorsession._protocol.codec import OBJECT_BYTES, Admit
from tensorsession._protocol.dtypes import FROM_WIRE, STRING, TO_WIRE, Array
from tensorsession._protocol.payloads import PAYLOAD_BYTES, Payloads
from tensorsession._protocol.stream import serialized
from tensorsession._protocol.strings import content_of, total_length
from tensorsession._protocol.tensors import from_content
from tensorsession.errors import InvalidArgument
from tensorsession.v1.graph_pb2 import GraphDef

# A smaller tensor stays out of its item's payload, so that keeping a reward does not keep the frames beside it.
_SHARING_BYTES = 4096
_ALIGNMENT = 64
_PADDING = np.zeros(_ALIGNMENT, np.uint8)
# Those of which any bytes are valid elements.
_PLAIN = {number: dtype for number, dtype in FROM_WIRE.items() if not dtype.hasobject and dtype.kind != "b"}
_REFERENCES = m.HANDLE, m.TENSOR_ARRAY, m.RESOURCE_HANDLE


class Packer:
    def __init__(self) -> None:
        self._payloads = Payloads()
        self._encode = msgspec.msgpack.Encoder(enc_hook=self._pack).encode

    def pack(self, value: Any) -> tuple[bytes, Payloads]:
        self._payloads = Payloads()
        try:
            return self._encode(value), self._payloads
        finally:
            del self._payloads  # which would keep the tensors

    def _pack(self, value: Any) -> Any:
        if type(value) is m.Fields:
            return self._fields(value.tensors)
        return serialized(value) if type(value) is GraphDef else self._tensor(value)

    def _tensor(self, tensor: m.Tensor) -> tuple[Any, ...]:
        if isinstance(tensor, m.Reference):
            return tensor.kind, tensor.name, 0 if tensor.dtype is None else TO_WIRE[tensor.dtype], tensor.shape
        dtype = tensor.dtype
        content = content_of(tensor) if dtype.hasobject else tensor
        if self._payloads.stays_inline(content.nbytes):
            return TO_WIRE[dtype], tensor.shape, content.tobytes()
        return TO_WIRE[dtype], tensor.shape, self._payloads.add([content]), 0, content.nbytes

    def _fields(self, tensors: Sequence[Any]) -> list[tuple[Any, ...]]:
        if len(tensors) == 1:
            return [self._tensor(tensors[0])]
        large = [each for each in tensors if _shares(each)]
        if len(large) < 2 or sum([each.nbytes for each in large]) < PAYLOAD_BYTES:
            return [*map(self._tensor, tensors)]
        packed, parts, offsets, size = [], list[Array](), [], 0
        for tensor in tensors:
            if not _shares(tensor):
                packed.append(self._tensor(tensor))
                continue
            if padding := -size % _ALIGNMENT:
                parts.append(_PADDING[:padding])
            offsets.append(size := size + padding)
            packed.append((TO_WIRE[tensor.dtype], tensor.shape, None, size, tensor.nbytes))
            parts.append(tensor)
            size += tensor.nbytes
        index = self._payloads.add(_whole_buffer(large, offsets, size) or parts)
        return [(*each[:2], index, *each[3:]) if each[2] is None else each for each in packed]


def _shares(tensor: Any) -> bool:
    return type(tensor) is np.ndarray and tensor.nbytes >= _SHARING_BYTES and not tensor.dtype.hasobject


def _whole_buffer(tensors: list[Array], offsets: list[int], size: int) -> list[Array] | None:
    """The buffer in which they arrived, if they still lie in it just so. It may be a memory file to pass on."""
    base = tensors[0].base
    if type(base) is not np.ndarray or base.nbytes != size or not base.flags.c_contiguous:
        return None
    start = base.ctypes.data
    for tensor, offset in zip(tensors, offsets, strict=True):
        if tensor.base is not base or not tensor.flags.c_contiguous or tensor.ctypes.data != start + offset:
            return None
    return [base]


class Unpacker:
    def __init__(self) -> None:
        self._payloads: Sequence[Array] = ()
        self._admit: Admit | None = None
        self._decoders: dict[type, Any] = {}

    def unpack(self, kind: Any, data: Any, payloads: Sequence[Array], admit: Admit | None = None) -> Any:
        decode = self._decoders.get(kind)
        if decode is None:
            decode = self._decoders[kind] = msgspec.msgpack.Decoder(kind, dec_hook=self._unpack).decode
        self._payloads, self._admit = payloads, admit
        try:
            return decode(data)
        except (msgspec.DecodeError, DecodeError, LookupError, OverflowError, RecursionError, UnicodeError) as error:
            raise InvalidArgument(f"the frame is not a valid {kind.__name__}: {str(error)[:200]}") from None
        finally:
            self._payloads = ()

    def _unpack(self, kind: Any, packed: Any) -> Any:
        """msgspec reports a TypeError or a ValueError from here as it does any other fault of the message."""
        if self._admit is not None:
            self._admit(OBJECT_BYTES * (len(packed) if kind is m.Fields and packed else 1))
        if packed is None:
            return None
        if kind is m.Fields:
            return m.Fields([*map(self._tensor, packed)])
        return GraphDef.FromString(packed) if kind is GraphDef else self._tensor(packed)

    def _tensor(self, packed: Any) -> m.Tensor:
        if len(packed) == 3:
            number, shape, content = packed
            if type(content) is not bytes:
                raise TypeError("a tensor's content is bytes")
            content = bytearray(content)
        elif len(packed) == 5:
            number, shape, index, offset, size = packed
            payload = self._payloads[index]
            content = payload if size == len(payload) else payload[offset : offset + size]
            if offset % _ALIGNMENT:
                raise ValueError("a tensor is not aligned")
        else:
            kind, name, number, shape = packed
            if kind not in _REFERENCES or type(name) is not str:
                raise ValueError("this is no reference")
            return m.Reference(kind, name, FROM_WIRE.get(number), tuple(shape))
        if (dtype := _PLAIN.get(number)) is not None and len(content):
            array: Array = np.ndarray(shape, dtype, content)
            if array.nbytes == len(content):
                return array
        if not all(type(size) is int and size >= 0 for size in shape) or len(shape) > 64:
            raise ValueError("this is no shape")
        if self._admit is None or FROM_WIRE[number] != STRING:
            return from_content(FROM_WIRE[number], tuple(shape), content)
        self._admit(len(content), min(math.prod(shape), len(content)))
        total_length(array := from_content(STRING, tuple(shape), content))  # counted here, which may be off the loop
        return array
