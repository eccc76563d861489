"""Python values as a node's attributes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from tensorsession._protocol.arguments import integer
from tensorsession._protocol.arrays import as_array
from tensorsession._protocol.dtypes import TO_WIRE, as_dtype
from tensorsession._protocol.tensors import encode_shape, encode_tensor
from tensorsession.errors import InvalidArgument
from tensorsession.v1.graph_pb2 import AttrValue
from tensorsession.v1.tensor_pb2 import TensorShapeProto


def shape_attr(shape: Iterable[int | None] | None) -> TensorShapeProto:
    proto = TensorShapeProto()
    if shape is not None:
        sizes = shape if isinstance(shape, Iterable) else (shape,)
        shape = [None if size is None else integer(size, "each size of a shape", -1) for size in sizes]
    encode_shape(shape, proto)
    return proto


def encode_attr(key: str, value: object, proto: AttrValue) -> None:
    if isinstance(value, np.ndarray):
        encode_tensor(as_array(value), proto.tensor)
    elif isinstance(value, list | tuple):
        proto.list.SetInParent()
        for item in value:
            kind, encoded = _attr_kind(key, item)
            getattr(proto.list, kind).append(encoded)
    else:
        kind, encoded = _attr_kind(key, value)
        proto.MergeFrom(AttrValue(**{kind: encoded}))


def _attr_kind(key: str, value: object) -> tuple[Literal["b", "i", "f", "s", "type", "shape"], Any]:
    if isinstance(value, bool | np.bool_):
        return "b", bool(value)
    if isinstance(value, int | np.integer):
        return "i", integer(value, key)
    if isinstance(value, float | np.floating):
        return "f", float(value)
    if isinstance(value, str | bytes):
        return "s", value.encode() if isinstance(value, str) else value
    if isinstance(value, np.dtype | type):
        return "type", TO_WIRE[as_dtype(value)]
    if isinstance(value, TensorShapeProto):
        return "shape", value
    raise InvalidArgument(f"attribute {key} cannot be a {type(value).__name__}")
