"""Ops that deal a tensor's slices out among several tensors, and put them back together."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.array.gathering import check_indices
from tensorsession_server.kernels.arrays import require_index_dtype, require_one_dtype, require_shape, reshaped, zeros
from tensorsession_server.kernels.registry import AnyArray, Array, Index, kernel


@kernel("DynamicPartition", outputs="num_partitions")
def dynamic_partition(data: Array, partitions: Index, *, num_partitions: int) -> list[Array]:
    if data.shape[: partitions.ndim] != partitions.shape:
        raise InvalidArgument(
            f"the shape of data, {data.shape}, must begin with that of partitions, {partitions.shape}"
        )
    check_indices(partitions, num_partitions, "partitions")
    slices = reshaped(data, (partitions.size, *data.shape[partitions.ndim :]))
    owners = partitions.reshape(-1)
    order = np.argsort(owners, kind="stable")
    bounds = np.searchsorted(owners[order], np.arange(num_partitions + 1))
    return [slices[order[start:stop]] for start, stop in pairwise(bounds.tolist())]


@kernel("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(*inputs: AnyArray) -> Array:
    """Where indices repeat, the last wins. A row that no index names is zero."""
    count = len(inputs) // 2
    if not count or len(inputs) % 2:
        raise InvalidArgument(f"the inputs must be some indices and as many data, but there are {len(inputs)}")
    all_indices, all_data = inputs[:count], inputs[count:]
    require_one_dtype(all_data, "the data")
    slice_shape = all_data[0].shape[all_indices[0].ndim :]
    for position, (indices, data) in enumerate(zip(all_indices, all_data, strict=True)):
        require_index_dtype(indices.dtype, f"indices[{position}]")
        require_shape(data, indices.shape + slice_shape, f"data[{position}]")
    length = max([0, *(int(indices.max()) + 1 for indices in all_indices if indices.size)])
    merged = zeros((length, *slice_shape), all_data[0].dtype)
    for position, (indices, data) in enumerate(zip(all_indices, all_data, strict=True)):
        check_indices(indices, length, f"indices[{position}]")
        merged[indices.reshape(-1)] = data.reshape(indices.size, *slice_shape)
    return merged
