"""The ops that give a serialized `Summary`, which the client writes to its own event file."""

from __future__ import annotations

import struct
from functools import cache
from typing import Any

import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tensorsession._protocol.dtypes import STRING
from tensorsession._protocol.strings import join_strings
from tensorsession._protocol.tensors import encode_tensor
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession.v1.tensor_pb2 import TensorProto
from tensorsession_server.kernels.arrays import FLOAT64, require_rank
from tensorsession_server.kernels.registry import PLAIN, REAL, AnyArray, Array, kernel
from tensorsession_server.kernels.strings.texts import require_strings
from tensorsession_server.kernels.work import reserve, reserve_bytes
from tensorsession_server.memory.values import size_of

# TensorFlow's field numbers. These few fields are written by hand, so that its messages need not join our protos.
_VALUE = 1
_TAG, _SIMPLE_VALUE, _HISTOGRAM, _TENSOR, _METADATA = 1, 2, 5, 8, 9
_BUCKET_LIMITS, _BUCKET_COUNTS = 6, 7
_FIXED_64, _DELIMITED, _FIXED_32 = 1, 2, 5
_LARGEST = float(np.finfo(np.float64).max)
_BYTES_PER_VALUE = 100


def delimited_field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | _DELIMITED]) + join_strings([content])


def _contents(message: bytes, number: int) -> list[bytes]:
    fields: Any = UnknownFieldSet(Empty.FromString(message))  # its stubs do not say that it iterates
    return [field.data for field in fields if (field.field_number, field.wire_type) == (number, _DELIMITED)]


def summary_of(values: list[bytes]) -> AnyArray:
    return np.array(b"".join(delimited_field(_VALUE, value) for value in values), STRING)


def _reserve_copy(*arrays: AnyArray) -> None:
    reserve_bytes(sum(size_of(array) + _BYTES_PER_VALUE * array.size for array in arrays))


def _strings(array: AnyArray, name: str) -> list[bytes]:
    require_strings(array, name)
    _reserve_copy(array)
    return list(array.flat)


def _string(array: AnyArray, name: str) -> bytes:
    require_rank(array, 0, name)
    return _strings(array, name)[0]


@kernel("ScalarSummary", dtypes=REAL)
def scalar_summary(tags: AnyArray, values: Array) -> AnyArray:
    if tags.shape != values.shape:
        raise InvalidArgument(f"tags and values need the same shape, but have shapes {tags.shape} and {values.shape}")
    key = bytes([_SIMPLE_VALUE << 3 | _FIXED_32])
    pairs = zip(_strings(tags, "tags"), values.astype("<f4").flat, strict=True)
    return summary_of([delimited_field(_TAG, tag) + key + value.tobytes() for tag, value in pairs])


@cache
def _bucket_limits() -> AnyArray:
    limits = [1e-12]
    while limits[-1] * 1.1 < 1e20:
        limits.append(limits[-1] * 1.1)
    positive = np.array([*limits, _LARGEST])
    return np.concatenate([-positive[::-1], [0], positive])


@kernel("HistogramSummary", dtypes=REAL)
def histogram_summary(tag: AnyArray, values: Array) -> AnyArray:
    name = _string(tag, "tag")
    reserve((2, values.size), FLOAT64)
    flat, limits = values.astype(np.float64).ravel(), _bucket_limits()
    if not np.isfinite(flat).all():
        raise InvalidArgument(f"the values of histogram {quote(name)} hold a NaN or an infinity")
    counts = np.bincount(np.searchsorted(limits[:-1], flat, side="right"), minlength=len(limits))
    kept = (counts > 0) | np.append(counts[1:] > 0, True)  # a run of empty buckets becomes one
    figures = flat.min(initial=_LARGEST), flat.max(initial=-_LARGEST), flat.size, flat.sum(), flat @ flat
    histogram = b"".join(struct.pack("<Bd", number << 3 | _FIXED_64, x) for number, x in enumerate(figures, 1))
    histogram += delimited_field(_BUCKET_LIMITS, limits[kept].astype("<f8").tobytes())
    histogram += delimited_field(_BUCKET_COUNTS, counts[kept].astype("<f8").tobytes())
    return summary_of([delimited_field(_TAG, name) + delimited_field(_HISTOGRAM, histogram)])


@kernel("TensorSummaryV2", dtypes=PLAIN)
def tensor_summary(tag: AnyArray, tensor: Array, metadata: AnyArray) -> AnyArray:
    reserve_bytes(3 * size_of(tensor))
    proto = TensorProto()
    encode_tensor(tensor, proto)
    fields = {_TAG: _string(tag, "tag"), _TENSOR: proto.SerializeToString(), _METADATA: _string(metadata, "metadata")}
    return summary_of([b"".join(delimited_field(number, content) for number, content in fields.items())])


@kernel("MergeSummary")
def merge_summary(*summaries: AnyArray) -> AnyArray:
    _reserve_copy(*summaries)
    try:
        values = [value for each in summaries for text in _strings(each, "inputs") for value in _contents(text, _VALUE)]
        tags = [tag for value in values for tag in _contents(value, _TAG) if tag]
    except DecodeError:
        raise InvalidArgument("an input is not a serialized Summary") from None
    seen = set()
    for tag in tags:
        if tag in seen:
            raise InvalidArgument(f"tag {quote(tag)} comes twice")
        seen.add(tag)
    return summary_of(values)
