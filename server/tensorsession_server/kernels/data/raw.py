"""Tensors from the bytes of strings, and back."""

from __future__ import annotations

import io

import numpy as np
from google.protobuf.message import DecodeError

from tensorsession._protocol.dtypes import STRING, TO_WIRE, dtype_name
from tensorsession._protocol.tensors import decode_tensor, encode_tensor
from tensorsession.errors import InvalidArgument
from tensorsession.v1.tensor_pb2 import TensorProto
from tensorsession_server.kernels.arrays import reserve_result
from tensorsession_server.kernels.data import records
from tensorsession_server.kernels.data.dataset import at_least
from tensorsession_server.kernels.data.file_datasets import text_of
from tensorsession_server.kernels.registry import PLAIN, AnyArray, Array, DType, Index, kernel
from tensorsession_server.kernels.strings.texts import Meter
from tensorsession_server.kernels.work import LARGE_BYTES, reserve_bytes
from tensorsession_server.memory.values import size_of

_STRING_BYTES = 64
_LARGEST_MESSAGE = 2**31 - 1024


def _numbers(strings: Array, length: int, dtype: DType, little_endian: bool) -> Array:
    """Each string, cut or padded with zeros to `length` bytes, as a row of numbers."""
    if dtype.hasobject:
        raise InvalidArgument(f"out_type must be numeric or bool, not {dtype_name(dtype)}")
    if length % dtype.itemsize:
        raise InvalidArgument(f"{length} bytes are not a whole number of {dtype.name} values")
    shape = (*strings.shape, length // dtype.itemsize)
    reserve_result(shape, dtype)
    reserve_bytes(strings.size * (length + _STRING_BYTES))
    data = bytearray().join([string[:length].ljust(length, b"\0") for string in strings.flat])
    if dtype.kind == "b":
        return np.ndarray(shape, np.uint8, data).astype(dtype)
    numbers: Array = np.ndarray(shape, dtype, data)
    return numbers if little_endian else numbers.byteswap(inplace=True)


@kernel("DecodeRaw", dtypes={STRING})
def decode_raw(strings: Array, *, out_type: DType, little_endian: bool = True) -> AnyArray:
    lengths = set(map(len, strings.flat))
    if len(lengths) > 1:
        raise InvalidArgument(
            f"the strings must be equally long, but have from {min(lengths)} to {max(lengths)} bytes; give fixed_length"
        )
    return _numbers(strings, max(lengths, default=0), out_type, little_endian)


@kernel("DecodePaddedRaw", dtypes={STRING})
def decode_padded_raw(strings: Array, fixed_length: Index, *, out_type: DType, little_endian: bool = True) -> AnyArray:
    return _numbers(strings, at_least(1, fixed_length, "fixed_length"), out_type, little_endian)


@kernel("DecodeCompressed", dtypes={STRING})
def decode_compressed(strings: Array, *, compression_type: bytes = b"") -> Array:
    bits = records.window_bits(compression_type)
    reserve_bytes(LARGE_BYTES)  # a short string may take long
    results, meter = [], Meter()
    for string in strings.flat:
        results.append(records.read_up_to(records.inflated(io.BytesIO(string), bits), 2**63))
        meter.add(len(results[-1]))
    return np.array(results, STRING).reshape(strings.shape)


@kernel("SerializeTensor", dtypes=PLAIN)
def serialize_tensor(tensor: Array) -> AnyArray:
    size = size_of(tensor) + (8 * tensor.size if tensor.dtype == STRING else 0)
    if size > _LARGEST_MESSAGE:
        raise InvalidArgument("a serialized tensor must be under 2 GiB; serialize it in parts")
    reserve_bytes(3 * size)
    proto = TensorProto()
    encode_tensor(tensor, proto)
    return np.array(proto.SerializeToString(), STRING)


@kernel("ParseTensor")
def parse_tensor(serialized: AnyArray, *, out_type: DType) -> AnyArray:
    data = text_of(serialized, "serialized")
    reserve_bytes(3 * len(data))
    try:
        proto = TensorProto.FromString(data)
    except DecodeError:
        raise InvalidArgument("the string is not a serialized tensor") from None
    if proto.dtype != TO_WIRE[out_type]:
        raise InvalidArgument(f"the serialized tensor is not of out_type, which is {dtype_name(out_type)}")
    reserve_bytes(_STRING_BYTES * sum(len(values) for field, values in proto.ListFields() if field.is_repeated))
    return decode_tensor(proto, admit=reserve_bytes)
