"""Reads a node's attributes as the Python values that a kernel's annotations ask for."""

from __future__ import annotations

import math
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args, get_origin

import numpy as np

from tensorsession._protocol import dtypes as _dtypes
from tensorsession._protocol.tensors import decode_partial_shape, decode_shape, decode_tensor
from tensorsession._protocol.text import quote
from tensorsession.errors import Error, InvalidArgument
from tensorsession.v1 import graph_pb2, tensor_pb2
from tensorsession_server.kernels.registry import Array, DType, Shape

Attributes: TypeAlias = Mapping[str, graph_pb2.AttrValue]
# May refuse the bytes of a tensor attribute before they are allocated.
Admit: TypeAlias = Callable[[int], None]

_REFERENCE_OFFSET = 100  # TensorFlow numbers the type of a reference edge this far above its element type
_KIND_NAMES = {
    "i": "an integer",
    "f": "a float",
    "b": "a boolean",
    "s": "a string",
    "type": "a type",
    "shape": "a shape",
    "tensor": "a tensor",
    "func": "a function",
    "list": "a list",
    "placeholder": "a function's attribute that the caller left out",
    None: "empty",
}


def _dtype(number: int, admit: Admit) -> DType:
    return _dtypes.dtype_from_wire(number - _REFERENCE_OFFSET if number > _REFERENCE_OFFSET else number)


def _text(value: bytes, admit: Admit) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"{quote(value)} is not UTF-8 text") from None


def _tensor(proto: tensor_pb2.TensorProto, admit: Admit) -> Array:
    admit(proto.ByteSize())
    if proto.dtype == tensor_pb2.DT_VARIANT:
        shape = decode_shape(proto.tensor_shape)
        admit(math.prod(shape) * _dtypes.VARIANT.itemsize)
        array = np.empty(shape, _dtypes.VARIANT)  # opaque: it can be passed on, and an op that opens it refuses it
    else:
        array = decode_tensor(proto, admit=admit)
    array.flags.writeable = False
    return array


def _unchanged(value: Any, admit: Admit) -> Any:
    return value


# By annotation: the field of AttrValue, and how to convert it.
_FIELDS: dict[Any, tuple[str, Callable[[Any, Admit], Any]]] = {
    int: ("i", _unchanged),
    float: ("f", _unchanged),
    bool: ("b", _unchanged),
    bytes: ("s", _unchanged),
    str: ("s", _text),
    DType: ("type", _dtype),
    Shape: ("shape", lambda proto, admit: decode_partial_shape(proto)),
    Array: ("tensor", _tensor),
    _dtypes.Array: ("tensor", _tensor),
    graph_pb2.NameAttrList: ("func", _unchanged),
}


def _admit_nothing(size: int) -> None:
    raise AssertionError("a tensor attribute needs an `admit`")


@dataclass(frozen=True)
class Reader:
    """Reads attributes of one annotation."""

    field: str
    convert: Callable[[Any, Admit], Any]
    is_list: bool = False
    choices: tuple[Any, ...] = ()

    @staticmethod
    def of(annotation: Any) -> Reader:
        if annotation in _FIELDS:
            return Reader(*_FIELDS[annotation])
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Literal:
            return Reader(*_FIELDS[type(arguments[0])], choices=arguments)
        if origin is tuple:
            item = Reader.of(arguments[0])
            return Reader(item.field, item.convert, True, item.choices)
        assert origin in (typing.Union, types.UnionType), f"{annotation} is no annotation for an attribute"
        return Reader.of(arguments[0])

    def read(self, attributes: Attributes, name: str, admit: Admit = _admit_nothing) -> Any:
        if name not in attributes:
            raise InvalidArgument(f"attribute {name} is missing", "BAD_ATTRIBUTE")
        value = attributes[name]
        found = value.WhichOneof("value")
        try:
            if not self.is_list:
                self._require(found, self.field, "it")
                return self._item(getattr(value, self.field), admit)
            self._require(found or "list", "list", "it")
            for field, _ in value.list.ListFields():
                self._require(field.name, self.field, "each item")
            return tuple([self._item(item, admit) for item in getattr(value.list, self.field)])
        except Error as error:
            reason = "BAD_ATTRIBUTE" if error.reason == "INVALID_ARGUMENT" else error.reason
            raise type(error)(f"attribute {name}: {error.message}", reason) from None

    @staticmethod
    def _require(found: str | None, wanted: str, subject: str) -> None:
        if found != wanted:
            raise InvalidArgument(f"{subject} must be {_KIND_NAMES[wanted]}, but is {_KIND_NAMES[found]}")

    def _item(self, raw: Any, admit: Admit) -> Any:
        item = self.convert(raw, admit)
        if self.choices and item not in self.choices:
            shown = quote(item) if isinstance(item, str | bytes) else item
            raise InvalidArgument(f"{shown} is not one of {', '.join(map(repr, self.choices))}")
        return item


INT = Reader.of(int)
BOOL = Reader.of(bool)
TEXT = Reader.of(str)
TYPE = Reader.of(DType)
SHAPE = Reader.of(Shape)
FUNCTION = Reader.of(graph_pb2.NameAttrList)
FUNCTIONS = Reader.of(tuple[graph_pb2.NameAttrList, ...])
