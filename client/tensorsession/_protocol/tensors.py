"""Arrays to and from `TensorProto`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import FROM_WIRE, STRING, TO_WIRE, Array, DType, dtype_from_wire, dtype_name
from tensorsession._protocol.payloads import Payloads
from tensorsession._protocol.strings import content_of, in_slices, split_strings, string_array
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import tensor_pb2 as pb

MAX_RANK = 64  # NumPy's
_MANY_VALUES = 4096
_BOOL = np.dtype(bool)
# The typed field for each dtype, and the type that its values have.
_TYPED_FIELDS: dict[int, tuple[str, type]] = {
    pb.DT_FLOAT: ("float_val", np.float32),
    pb.DT_DOUBLE: ("double_val", np.float64),
    pb.DT_HALF: ("half_val", np.int32),
    pb.DT_BFLOAT16: ("half_val", np.int32),
    pb.DT_INT64: ("int64_val", np.int64),
    pb.DT_UINT32: ("uint32_val", np.uint32),
    pb.DT_UINT64: ("uint64_val", np.uint64),
    pb.DT_COMPLEX64: ("scomplex_val", np.float32),
    pb.DT_COMPLEX128: ("dcomplex_val", np.float64),
    pb.DT_BOOL: ("bool_val", np.bool_),
    pb.DT_STRING: ("string_val", object),
    **dict.fromkeys((pb.DT_INT8, pb.DT_INT16, pb.DT_INT32, pb.DT_UINT8, pb.DT_UINT16), ("int_val", np.int32)),
}


def _malformed(message: str) -> InvalidArgument:
    return InvalidArgument(message, "MALFORMED_TENSOR")


def encode_shape(shape: Iterable[int | None] | None, proto: pb.TensorShapeProto) -> None:
    proto.SetInParent()
    if shape is None:
        proto.unknown_rank = True
    for size in shape or ():
        proto.dim.add(size=-1 if size is None else size)


def decode_partial_shape(proto: pb.TensorShapeProto) -> tuple[int | None, ...] | None:
    """A shape in which None stands for any length, or, for the whole, any rank."""
    if proto.unknown_rank:
        return None
    if len(proto.dim) > MAX_RANK or any(dim.size < -1 for dim in proto.dim):
        raise _malformed(f"a shape has at most {MAX_RANK} dimensions, each -1 (any length) or more")
    return tuple(None if dim.size == -1 else dim.size for dim in proto.dim)


@functools.lru_cache(maxsize=1024)
def header(dtype: DType, shape: tuple[int, ...]) -> bytes:
    """A serialized TensorProto with no elements. Merging it in is quicker than setting its fields."""
    proto = pb.TensorProto(dtype=TO_WIRE[dtype])
    encode_shape(shape, proto.tensor_shape)
    return proto.SerializeToString()


def encode_tensor(array: Array, proto: pb.TensorProto, payloads: Payloads | None = None) -> None:
    """Fills `proto`. If there are `payloads`, a large array joins them instead."""
    proto.MergeFromString(header(array.dtype, array.shape))
    strings = array.dtype.hasobject
    size = array.size + sum([sum(map(len, some)) for some in in_slices(array)]) if strings else array.nbytes
    if payloads is not None and not payloads.stays_inline(size):
        proto.payload = payloads.add([content_of(array)])
    elif strings:
        for some in in_slices(array):
            proto.string_val.extend(some)
    else:
        proto.tensor_content = array.tobytes()


def decode_tensor(
    proto: pb.TensorProto,
    payloads: Sequence[Array] = (),
    *,
    admit: Callable[[int], None] | None = None,
    writable: bool = False,
) -> Array:
    """Reads a tensor. `admit` may refuse a size in bytes before a few typed values are expanded to it."""
    dtype = FROM_WIRE.get(proto.dtype)
    if dtype is None:
        dtype = dtype_from_wire(proto.dtype)
    shape = decode_shape(proto.tensor_shape)
    content: Any = proto.tensor_content
    if not content:
        if not proto.HasField("payload"):
            return _from_typed_values(proto, dtype, shape, admit)
        if proto.payload >= len(payloads):
            raise _malformed(f"the tensor names payload {proto.payload}, but its call sent {len(payloads)} payloads")
        content = payloads[proto.payload]
    elif writable:
        content = bytearray(content)
    return from_content(dtype, shape, content)


def decode_shape(proto: pb.TensorShapeProto) -> tuple[int, ...]:
    dims = proto.dim
    if len(dims) > MAX_RANK:
        raise _malformed(f"tensor_shape has {len(dims)} dimensions, and the most is {MAX_RANK}")
    shape = tuple([dim.size for dim in dims[:]])
    if proto.unknown_rank or (shape and min(shape) < 0):
        raise _malformed(f"tensor_shape must be fully known, with no negative size, but is {list(shape) or 'unknown'}")
    return shape


def from_content(dtype: DType, shape: tuple[int, ...], content: Any) -> Array:
    """Views bytes in the layout of `tensor_content` as an array."""
    count = math.prod(shape)
    if dtype.hasobject:
        _require_string(dtype)
        return _shaped(split_strings(memoryview(content), count), shape)
    if len(content) != count * dtype.itemsize:
        raise _malformed(
            f"shape {shape} of {dtype.name} needs {count * dtype.itemsize} bytes, but the content has {len(content)}"
        )
    if not count:
        return _shaped(np.empty(0, dtype), shape)
    if dtype is _BOOL and np.frombuffer(content, np.uint8).max() > 1:
        raise _malformed("each byte of a bool tensor must be 0 or 1")
    return np.ndarray(shape, dtype, content)


def _from_typed_values(
    proto: pb.TensorProto, dtype: DType, shape: tuple[int, ...], admit: Callable[[int], None] | None
) -> Array:
    if dtype.hasobject:
        _require_string(dtype)
    field, field_type = _TYPED_FIELDS[proto.dtype]
    given = getattr(proto, field)
    count = math.prod(shape)
    if not given:
        _require_no_stray_values(proto, dtype, field)
    elif admit is not None and len(given) > _MANY_VALUES:
        admit(len(given) * 8)
    values = string_array(given) if dtype == STRING else numbers(given, field_type)
    if dtype.kind == "c":
        if len(values) % 2:
            raise _malformed(f"{field} holds real, imaginary pairs, but has {len(values)} values")
        values = values.view(dtype)
    elif field == "half_val":
        values = values.astype(np.uint16).view(dtype)
    else:
        values = values.astype(dtype, copy=False)
    if len(values) >= count:
        return _shaped(values if len(values) == count else values[:count].copy(), shape)
    filler = values[-1] if len(values) else b"" if dtype == STRING else 0
    if admit is not None:
        admit(count * (dtype.itemsize + (len(filler) if isinstance(filler, bytes) else 0)))
    expanded = np.empty(count, dtype)
    expanded[: len(values)] = values
    expanded[len(values) :].fill(filler)
    return _shaped(expanded, shape)


def numbers(given: Any, field_type: type) -> Array:
    """Of a repeated field."""
    return np.fromiter(chain.from_iterable(in_slices(given)), field_type, len(given))


def _require_no_stray_values(proto: pb.TensorProto, dtype: DType, field: str) -> None:
    # TensorFlow would read zeros, which hides the slip from someone who writes JSON by hand.
    for other, _ in proto.ListFields():
        if other.name.endswith("_val") or other.name in ("handle", "tensor_array"):
            raise _malformed(f"a {dtype_name(dtype)} tensor here takes {field} or tensor_content, not {other.name}")


def _require_string(dtype: DType) -> None:
    if dtype != STRING:
        raise InvalidArgument(f"a {dtype_name(dtype)} tensor cannot be sent by value", "UNSUPPORTED_DTYPE")


def _shaped(flat: Array, shape: tuple[int, ...]) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError:
        raise _malformed(f"shape {shape} is too large to index, though it has no elements") from None
