"""Ops that let datasets and queues carry a sparse tensor, as three strings, three variants or a handle."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError

from tensorsession._protocol.dtypes import STRING, VARIANT, dtype_name
from tensorsession._protocol.tensors import decode_tensor, encode_tensor
from tensorsession.errors import InvalidArgument
from tensorsession.v1.tensor_pb2 import TensorProto
from tensorsession_server.kernels import work
from tensorsession_server.kernels.arrays import INT64, require_rank
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import PLAIN, AnyArray, Array, DType, Index, kernel
from tensorsession_server.kernels.sparse.entries import Sparse, SparseOutputs, sparse
from tensorsession_server.kernels.stateful.resources import lookup_or_create, name_from_attributes
from tensorsession_server.kernels.stateful.variants import OptionalValue, kept, things_in, variants_of
from tensorsession_server.kernels.strings.texts import Meter, strings_of, texts_of
from tensorsession_server.memory.values import size_of
from tensorsession_server.resources.sparse_store import SparseStore

_OUTPUTS = ("sparse_indices", "sparse_values", "sparse_shape")
# For each sparse tensor of a batch, which is handled in Python.
_EFFORT = 2048


def _rows_of(batch: Sparse) -> list[Sparse]:
    if len(batch.shape) < 2:
        raise InvalidArgument(f"a batch of sparse tensors needs rank 2 or more, but has shape {batch.shape}")
    work.reserve_bytes(batch.shape[0] * _EFFORT)
    indices, values, shape = batch.select(np.argsort(batch.indices[:, 0], kind="stable"))
    bounds = itertools.pairwise(np.searchsorted(indices[:, 0], np.arange(shape[0] + 1)).tolist())
    return [Sparse(indices[start:stop, 1:].copy(), values[start:stop].copy(), shape[1:]) for start, stop in bounds]


def _stacked(parts: Sequence[Sparse], batch_shape: tuple[int, ...], dtype: DType) -> SparseOutputs:
    """Each size of the result is the greatest that any part has."""
    if not parts:
        raise InvalidArgument("at least one sparse tensor is needed, to give the rank")
    for part in parts:
        if part.values.dtype != dtype or len(part.shape) != len(parts[0].shape):
            raise InvalidArgument(
                f"the sparse tensors must all be {dtype_name(dtype)} of rank {len(parts[0].shape)}, but one is "
                f"{dtype_name(part.values.dtype)} of shape {part.shape}"
            )
    counts = [len(part.values) for part in parts]
    work.reserve((sum(counts), 2 * (len(batch_shape) + len(parts[0].shape) + 1)), INT64)
    leading = np.repeat(np.argwhere(np.ones(batch_shape, bool)), counts, 0)
    indices = np.hstack((leading, np.concatenate([part.indices for part in parts])))
    shape = batch_shape + tuple(map(max, zip(*(part.shape for part in parts), strict=True)))
    return Sparse(indices, np.concatenate([part.values for part in parts]), shape).outputs()


def _encoded(tensor: AnyArray) -> bytes:
    proto = TensorProto()
    encode_tensor(tensor, proto)
    return proto.SerializeToString()


def _serialized(parts: Sequence[Sparse], batch_shape: tuple[int, ...], out_type: DType) -> AnyArray:
    tensors = [tensor for part in parts for tensor in part.outputs()]
    if out_type == VARIANT:
        return variants_of((OptionalValue.of([kept(tensor)]) for tensor in tensors), (*batch_shape, 3))
    if out_type != STRING:
        raise InvalidArgument(f"out_type must be string or variant, not {dtype_name(out_type)}")
    work.reserve_bytes(2 * sum(map(size_of, tensors)))
    return strings_of(map(_encoded, tensors), (*batch_shape, 3))


@kernel("SerializeSparse", dtypes=PLAIN)
def serialize(
    sparse_indices: Index, sparse_values: Array, sparse_shape: Index, *, out_type: DType = STRING
) -> AnyArray:
    return _serialized([sparse(sparse_indices, sparse_values, sparse_shape, bounded=False)], (), out_type)


@kernel("SerializeManySparse", dtypes=PLAIN)
def serialize_rows(
    sparse_indices: Index, sparse_values: Array, sparse_shape: Index, *, out_type: DType = STRING
) -> AnyArray:
    rows = _rows_of(sparse(sparse_indices, sparse_values, sparse_shape))
    return _serialized(rows, (len(rows),), out_type)


def _tensors_in(serialized: AnyArray) -> list[AnyArray]:
    if serialized.dtype == VARIANT:
        things = things_in(serialized)
        if all(isinstance(thing, OptionalValue) and thing.components for thing in things):
            work.reserve_bytes(size_of(serialized))
            return [thing.components[0] for thing in things]
    elif serialized.dtype == STRING:
        meter = Meter()
        try:
            return [decode_tensor(TensorProto.FromString(text), admit=meter.add) for text in texts_of(serialized)]
        except DecodeError:
            pass
    raise InvalidArgument("the input does not hold serialized sparse tensors")


@kernel("DeserializeSparse", "DeserializeManySparse", output_names=_OUTPUTS)
def deserialize(serialized_sparse: AnyArray, *, dtype: DType) -> SparseOutputs:
    if serialized_sparse.shape[-1:] != (3,):
        raise InvalidArgument(f"the last size of the input must be 3, but its shape is {serialized_sparse.shape}")
    batch_shape = serialized_sparse.shape[:-1]
    work.reserve_bytes(math.prod(batch_shape) * _EFFORT)
    tensors = _tensors_in(serialized_sparse)
    parts = [sparse(*tensors[start : start + 3], bounded=False) for start in range(0, len(tensors), 3)]
    return _stacked(parts, batch_shape, dtype)


def _store(context: Context, container: str, name: str) -> SparseStore:
    return lookup_or_create(context, SparseStore, name_from_attributes(SparseStore, container, name, name), SparseStore)


def _register_add(op: str, by_row: bool) -> None:
    @kernel(op, dtypes=PLAIN, blocks=False)
    async def add(
        context: Context,
        sparse_indices: Index,
        sparse_values: Array,
        sparse_shape: Index,
        *,
        node_name: str,
        container: str = "",
        shared_name: str = "",
    ) -> AnyArray:
        def elements() -> list[SparseOutputs]:
            tensor = sparse(sparse_indices, kept(sparse_values), sparse_shape, bounded=by_row)
            return [part.outputs() for part in (_rows_of(tensor) if by_row else [tensor])]

        parts = await work.compute(context.session.account, sparse_indices.nbytes, elements)
        handles = _store(context, container, shared_name or node_name).add(parts)
        return np.array(handles if by_row else handles[0], np.int64)


_register_add("AddSparseToTensorsMap", by_row=False)
_register_add("AddManySparseToTensorsMap", by_row=True)


@kernel("TakeManySparseFromTensorsMap", output_names=_OUTPUTS, blocks=False)
async def take(
    context: Context, sparse_handles: Index, *, dtype: DType, container: str = "", shared_name: str = ""
) -> SparseOutputs:
    require_rank(sparse_handles, 1, "sparse_handles")
    store, handles = _store(context, container, shared_name), sparse_handles.tolist()
    elements = store.find(handles)
    batch = await work.compute(
        context.session.account,
        len(elements) * _EFFORT,
        lambda: _stacked([sparse(*element, bounded=False) for element in elements], (len(elements),), dtype),
    )
    store.remove(handles)
    return batch
