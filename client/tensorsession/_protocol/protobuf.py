"""The values of `messages.py` to and from their protobuf messages, field by field of the same name."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from msgspec import inspect

from tensorsession._protocol import messages as m
from tensorsession._protocol import tensors
from tensorsession._protocol.codec import OBJECT_BYTES, Admit
from tensorsession._protocol.dtypes import RESOURCE, Array, dtype_from_wire
from tensorsession._protocol.layouts import LAYOUTS, layout_of
from tensorsession._protocol.methods import HELLO, METHODS, Method
from tensorsession._protocol.payloads import Payloads
from tensorsession._protocol.stacks import tensors_of
from tensorsession._protocol.strings import split_strings, total_length
from tensorsession._protocol.text import quote
from tensorsession.errors import Error, InvalidArgument
from tensorsession.v1 import stream_pb2, tensor_pb2

DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"
_HANDLE_CONTAINER = "TensorHandle"


class Binding(NamedTuple):
    """A method's messages, and their fields in `StreamRequest` and `StreamResponse`."""

    request: Any
    response: Any
    request_field: str
    response_field: str


def _bind(method: Method) -> Binding:
    def find(stream: Any, name: str) -> Any:
        return next(field for field in stream.DESCRIPTOR.fields if getattr(field.message_type, "name", "") == name)

    names = (
        ("Hello", "GetServerInfoResponse") if method is HELLO else (f"{method.name}Request", f"{method.name}Response")
    )
    request, response = find(stream_pb2.StreamRequest, names[0]), find(stream_pb2.StreamResponse, names[1])
    kinds = GetMessageClass(request.message_type), GetMessageClass(response.message_type)
    return Binding(*kinds, request.name, response.name)


BINDINGS = {method: _bind(method) for method in METHODS}


class Source(NamedTuple):
    """What the tensors of a message are read with."""

    payloads: Sequence[Array] = ()
    admit: Admit | None = None
    writable: bool = False


def read(kind: Any, proto: Any, source: Source = Source()) -> Any:  # noqa: B008 (it is immutable)
    return kind(*[field.read(proto, source) for field in _fields(kind, proto.DESCRIPTOR)])


def write(value: Any, proto: Any, payloads: Payloads | None = None) -> None:
    """Large tensors join `payloads`, if there are any."""
    proto.SetInParent()
    kind: Any = type(value)
    for field, each in zip(_fields(kind, proto.DESCRIPTOR), msgspec.structs.astuple(value), strict=True):
        if each is not None or field.writes_none:
            field.write(proto, each, payloads)


@functools.cache
def _session_holder(descriptor: Any) -> Callable[[Any], Any] | None:
    if "map" in descriptor.fields_by_name:
        return lambda request: request.map
    return (lambda request: request) if "session_id" in descriptor.fields_by_name else None


def read_envelope(method: Method, request: Any) -> m.Envelope:
    holder = _session_holder(request.DESCRIPTOR)
    return m.Envelope(
        holder(request).session_id if holder else "",
        _read_seconds("timeout", request) if method.waits else None,
        read(m.CallId, request.call_id) if method.changes_state and request.HasField("call_id") else None,
    )


def write_envelope(method: Method, envelope: m.Envelope, request: Any) -> None:
    request.SetInParent()
    if envelope.session_id and (holder := _session_holder(request.DESCRIPTOR)):
        holder(request).session_id = envelope.session_id
    if envelope.timeout is not None and method.waits:
        _write_seconds("timeout", request, envelope.timeout)
    if envelope.call_id is not None:
        write(envelope.call_id, request.call_id)


def read_tensor(proto: tensor_pb2.TensorProto, source: Source, label: str) -> m.Tensor:
    try:
        elsewhere = proto.WhichOneof("elsewhere")
        if elsewhere == "handle":
            if not source.writable:  # a request's dtype and shape are ignored
                return m.Reference(m.HANDLE, proto.handle)
            shape = tensors.decode_shape(proto.tensor_shape)
            return m.Reference(m.HANDLE, proto.handle, dtype_from_wire(proto.dtype), shape)
        if elsewhere == "tensor_array":
            return m.Reference(m.TENSOR_ARRAY, proto.tensor_array)
        if proto.dtype == tensor_pb2.DT_RESOURCE:
            return m.Reference(m.RESOURCE_HANDLE, _resource_handle(proto))
        if source.admit is None:
            return tensors.decode_tensor(proto, source.payloads, writable=source.writable)
        return _admitted_tensor(proto, source, source.admit)
    except Error as error:
        raise type(error)(f"{label}: {error.message}", error.reason) from None


def _admitted_tensor(proto: tensor_pb2.TensorProto, source: Source, admit: Admit) -> Array:
    if proto.dtype != tensor_pb2.DT_STRING:
        admit(OBJECT_BYTES)
        return tensors.decode_tensor(proto, source.payloads, admit=admit)
    apart = proto.HasField("payload") and proto.payload < len(source.payloads)
    count = max(math.prod(tensors.decode_shape(proto.tensor_shape)), len(proto.string_val))
    admit(OBJECT_BYTES + (len(source.payloads[proto.payload]) if apart else 0), count)
    total_length(strings := tensors.decode_tensor(proto, source.payloads, admit=admit))  # here, perhaps off the loop
    return strings


def write_tensor(tensor: m.Tensor, proto: tensor_pb2.TensorProto, payloads: Payloads | None) -> None:
    if not isinstance(tensor, m.Reference):
        tensors.encode_tensor(tensor, proto, payloads)
    elif tensor.kind == m.RESOURCE_HANDLE:
        proto.MergeFromString(tensors.header(RESOURCE, ()))
        proto.resource_handle_val.add(device=DEVICE, container=_HANDLE_CONTAINER, name=tensor.name)
    else:
        if tensor.dtype is not None:
            proto.MergeFromString(tensors.header(tensor.dtype, tensor.shape))
        setattr(proto, tensor.kind, tensor.name)


def _resource_handle(proto: tensor_pb2.TensorProto) -> str:
    """A session handle as a DT_RESOURCE tensor, which is how TensorFlow's client feeds it."""
    resources = list(proto.resource_handle_val)
    if content := proto.tensor_content:
        try:
            resources = [tensor_pb2.ResourceHandleProto.FromString(split_strings(memoryview(content), 1)[0])]
        except DecodeError:
            resources = []
    if len(resources) != 1 or resources[0].container != _HANDLE_CONTAINER:
        raise InvalidArgument(
            f"the only resource that can be sent is one session handle, in container {_HANDLE_CONTAINER}",
            "UNSUPPORTED_DTYPE",
        )
    return resources[0].name


def _read_seconds(name: str, parent: Any) -> float | None:
    if not parent.HasField(name):
        return None
    duration = getattr(parent, name)
    seconds: float = duration.seconds + duration.nanos / 1e9
    if seconds < 0:
        raise InvalidArgument(f"{name} is {seconds:g} s, and may not be negative; leave it out for no limit")
    return min(seconds, m.LONGEST_SECONDS)


def _write_seconds(name: str, parent: Any, seconds: float) -> None:
    getattr(parent, name).FromNanoseconds(round(seconds * 1e9))


def _read_fields(proto: Any, source: Source) -> tuple[bytes, m.Fields]:
    """The layout and the tensors of an item or a stack."""
    fields = proto.fields[:]
    layout = layout_of(proto.form, [field.name for field in fields], proto.structure)
    return layout.encoded, m.Fields([read_tensor(each.tensor, source, _label(each.name)) for each in fields])


def _label(name: str) -> str:
    return f"field {quote(name)}" if name else "the item"


def _write_fields(proto: Any, encoded_layout: bytes, given: Sequence[Any], payloads: Payloads | None) -> None:
    layout = LAYOUTS[encoded_layout]
    proto.form, proto.structure = layout.form, layout.structure
    for name, tensor in zip(layout.names, given, strict=True):
        write_tensor(tensor, proto.fields.add(name=name).tensor, payloads)


def _read_item(proto: Any, source: Source) -> m.MapItem:
    layout, fields = _read_fields(proto, source)
    return m.MapItem(proto.key if proto.HasField("key") else None, layout, b"", bytearray(), fields)


def _write_item(item: m.MapItem, proto: Any, payloads: Payloads | None) -> None:
    if item.key is not None:
        proto.key = item.key
    _write_fields(proto, item.layout, tensors_of(item), payloads)


def _read_stack(proto: Any, source: Source) -> m.MapItemStack:
    return m.MapItemStack(_packed(proto.keys), *_read_fields(proto, source), _packed(proto.lengths))


def _write_stack(stack: m.MapItemStack, proto: Any, payloads: Payloads | None) -> None:
    proto.keys.extend(m.int64s(stack.keys).tolist())
    proto.lengths.extend(m.int64s(stack.lengths).tolist())
    _write_fields(proto, stack.layout, stack.fields.tensors, payloads)


def _packed(integers: Any) -> bytes:
    return tensors.numbers(integers, np.int64).tobytes()


_Read: TypeAlias = Callable[[Any, Source], Any]
_Write: TypeAlias = Callable[[Any, Any, Payloads | None], None]


class _Field(NamedTuple):
    """Both functions take the message that has the field."""

    read: _Read
    write: _Write
    writes_none: bool = False


@functools.cache
def _fields(kind: Any, descriptor: Any) -> list[_Field]:
    described: Any = inspect.type_info(kind)
    return [_field(kind, each.type, descriptor.fields_by_name[each.name]) for each in described.fields]


def _field(owner: Any, declared: Any, descriptor: Any) -> _Field:
    name, message = descriptor.name, descriptor.message_type and descriptor.message_type.name
    optional = isinstance(declared, inspect.UnionType)
    declared = declared.types[0] if optional else declared
    if message == "Duration":
        return _Field(
            lambda parent, _: _read_seconds(name, parent), lambda parent, s, _: _write_seconds(name, parent, s)
        )
    if message == "TensorShapeProto":
        return _Field(
            lambda parent, _: tensors.decode_partial_shape(getattr(parent, name)) if parent.HasField(name) else None,
            lambda parent, shape, _: tensors.encode_shape(shape, getattr(parent, name)),
            writes_none=True,
        )
    if isinstance(declared, inspect.BytesType) and descriptor.type == descriptor.TYPE_INT64:
        return _Field(
            lambda parent, _: _packed(getattr(parent, name)),
            lambda parent, packed, _: getattr(parent, name).extend(m.int64s(packed).tolist()),
        )
    if isinstance(declared, inspect.BytesType) and descriptor.type == descriptor.TYPE_DOUBLE:
        return _Field(
            lambda parent, _: tensors.numbers(getattr(parent, name), np.float64).tobytes(),
            lambda parent, packed, _: getattr(parent, name).extend(m.doubles(packed).tolist()),
        )
    if isinstance(declared, inspect.CollectionType):
        return _repeated(name, declared, message is not None)
    if message is None:
        field = _Field(lambda parent, _: getattr(parent, name), lambda parent, value, _: setattr(parent, name, value))
    else:
        read_one, write_one = _converters(declared.cls, name)
        if owner is m.Feed:
            field = _Field(
                lambda feed, source: read_tensor(feed.tensor, source, f"feed {quote(feed.name)}"),
                lambda feed, tensor, payloads: write_tensor(tensor, feed.tensor, payloads),
            )
        else:
            field = _Field(
                lambda parent, source: read_one(getattr(parent, name), source),
                lambda parent, value, payloads: write_one(value, getattr(parent, name), payloads),
            )
    if not optional:
        return field
    return field._replace(read=lambda parent, source: field.read(parent, source) if parent.HasField(name) else None)


def _repeated(name: str, declared: Any, of_messages: bool) -> _Field:
    if not of_messages:
        collect = tuple if isinstance(declared, inspect.VarTupleType) else list
        return _Field(
            lambda parent, _: collect(getattr(parent, name)[:]),
            lambda parent, values, _: getattr(parent, name).extend(values),
        )
    read_one, write_one = _converters(declared.item_type.cls, name)

    def write_all(parent: Any, values: Any, payloads: Payloads | None) -> None:
        for value in values:
            write_one(value, getattr(parent, name).add(), payloads)

    return _Field(lambda parent, source: [read_one(each, source) for each in getattr(parent, name)], write_all)


def _converters(kind: Any, name: str) -> tuple[_Read, _Write]:
    """From a message to a value, and from a value into a message."""
    if kind is m.Tensor:
        return functools.partial(read_tensor, label=name), write_tensor
    if kind in (m.MapItem, m.MapItemStack):
        return (_read_item, _write_item) if kind is m.MapItem else (_read_stack, _write_stack)
    if issubclass(kind, msgspec.Struct):
        return functools.partial(read, kind), write
    return lambda proto, _: proto, lambda value, proto, _: proto.CopyFrom(value)  # a graph stays as it is
