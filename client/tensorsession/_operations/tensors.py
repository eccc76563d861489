"""Tensors in requests and answers."""

from __future__ import annotations

from typing import Any

from tensorsession._arrays import as_array
from tensorsession._codec import Payloads, decode_shape, decode_tensor, encode_tensor
from tensorsession._dtypes import Array, DType, dtype_from_wire
from tensorsession._handle import Handle, attach
from tensorsession._operations.client import Client
from tensorsession._transport.link import Answer
from tensorsession.v1.tensor_pb2 import TensorProto


def write_tensor(value: object, proto: TensorProto, payloads: Payloads | None, dtype: DType | None = None) -> None:
    if isinstance(value, Handle):
        proto.handle = value._name
    else:
        encode_tensor(as_array(value, dtype), proto, payloads)


def read_tensor(proto: TensorProto, answer: Answer) -> Array:
    return decode_tensor(proto, answer.payloads, writable=True)


def read_handle(client: Client, proto: Any, *, owned: bool) -> Handle:
    return attach(client, proto.handle, dtype_from_wire(proto.dtype), decode_shape(proto.tensor_shape), owned=owned)
