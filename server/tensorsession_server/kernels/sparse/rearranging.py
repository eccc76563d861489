"""Ops that move the entries of sparse tensors, and leave their values as they are."""

from __future__ import annotations

import math

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.array.gathering import check_indices
from tensorsession_server.kernels.arrays import (
    INT64,
    axis_in,
    expect_loop,
    full,
    per_axis,
    require_one_dtype,
    require_rank,
    require_shape,
    scalar_int,
    shape_operand,
    zeros,
)
from tensorsession_server.kernels.registry import NUMERIC, PLAIN, AnyArray, Array, Index, kernel
from tensorsession_server.kernels.sparse.entries import OUTPUTS, Sparse, SparseOutputs, sparse, values_at
from tensorsession_server.kernels.work import reserve


@kernel("SparseReorder", output_names=OUTPUTS[:2])
def reorder(input_indices: Index, input_values: Array, input_shape: Index) -> tuple[Index, Array]:
    return sparse(input_indices, input_values, input_shape, bounded=False).ordered()[:2]


def _strides(shape: list[int] | tuple[int, ...]) -> AnyArray:
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)


@kernel("SparseReshape", output_names=("output_indices", "output_shape"))
def reshape(input_indices: Index, input_shape: Index, new_shape: Index) -> tuple[Index, Index]:
    old, new = shape_operand(input_shape, "input_shape"), per_axis(new_shape, "new_shape")
    require_rank(input_indices, 2, "input_indices")
    require_shape(input_indices, (len(input_indices), len(old)), "input_indices")
    size, known = math.prod(old), math.prod(each for each in new if each != -1)
    if new.count(-1) == 1 and known > 0:
        new[new.index(-1)] = size // known
    if min(new, default=0) < 0 or math.prod(new) != size:
        raise InvalidArgument(f"a sparse tensor of shape {old} cannot take the shape {new_shape.tolist()}")
    if max(math.prod(filter(None, shape)) for shape in (old, new)) >= 2**63:
        raise InvalidArgument(f"shape {old} has more elements than an int64 can count")
    if tuple(new) == old:
        return input_indices, input_shape
    if not size and len(input_indices):
        raise InvalidArgument(f"a sparse tensor of shape {old} cannot have entries")
    reserve((len(input_indices), len(new)), INT64)
    indices = (input_indices @ _strides(old))[:, None] // _strides(new)
    indices[:, 1:] %= np.array(new[1:], np.int64)
    return indices, np.array(new, np.int64)


@kernel("SparseConcat", output_names=OUTPUTS)
def concat(*inputs: AnyArray, concat_dim: int) -> SparseOutputs:
    count = len(inputs) // 3
    if not count or len(inputs) % 3:
        raise InvalidArgument(f"each sparse tensor is three inputs, but the op has {len(inputs)}")
    parts = [sparse(*inputs[position::count], bounded=False) for position in range(count)]
    require_one_dtype([part.values for part in parts], "the values")
    first = parts[0].shape
    axis, length, shifted = axis_in(concat_dim, len(first), "concat_dim"), 0, []
    for indices, _, shape in parts:
        if len(shape) != len(first) or shape[:axis] + shape[axis + 1 :] != first[:axis] + first[axis + 1 :]:
            raise InvalidArgument(f"the shapes {first} and {shape} may differ only at axis {axis}")
        shifted.append(indices.copy())
        shifted[-1][:, axis] += length
        length += shape[axis]
        if length >= 2**63:
            raise InvalidArgument(f"axis {axis} of the result would be longer than an int64 can count")
    values = np.concatenate([part.values for part in parts])
    return Sparse(np.concatenate(shifted), values, (*first[:axis], length, *first[axis + 1 :])).ordered().outputs()


def _window(tensor: Sparse, start: list[int], size: list[int]) -> Sparse:
    shape = tuple(
        max(min(most, whole - first), 0) for first, most, whole in zip(start, size, tensor.shape, strict=True)
    )
    indices = tensor.indices - np.array(start, np.int64)
    inside = np.flatnonzero(((indices >= 0) & (indices < np.array(shape, np.int64))).all(1))
    return Sparse(indices, tensor.values, shape).select(inside)


@kernel("SparseSlice", output_names=OUTPUTS)
def sparse_slice(indices: Index, values: Array, shape: Index, start: Index, size: Index) -> SparseOutputs:
    tensor = sparse(indices, values, shape, bounded=False)
    require_shape(start, shape.shape, "start")
    require_shape(size, shape.shape, "size")
    return _window(tensor, start.tolist(), size.tolist()).outputs()


@kernel("SparseSliceGrad", dtypes=NUMERIC)
def slice_gradient(backprop_val_grad: Array, input_indices: Index, input_start: Index, output_indices: Index) -> Array:
    require_rank(output_indices, 2, "output_indices")
    require_shape(input_start, output_indices.shape[1:], "input_start")
    return values_at(input_indices, output_indices + input_start, backprop_val_grad)


@kernel("SparseSplit", outputs=("num_split",) * 3, output_names=OUTPUTS)
def split(split_dim: Index, indices: Index, values: Array, shape: Index, *, num_split: int) -> list[AnyArray]:
    tensor = sparse(indices, values, shape)
    axis = axis_in(scalar_int(split_dim, "split_dim"), len(tensor.shape), "split_dim")
    if not 1 <= num_split <= tensor.shape[axis]:
        raise InvalidArgument(f"num_split is {num_split}, but must be from 1 to {tensor.shape[axis]}")
    expect_loop(4 * num_split, indices.size)
    least, longer = divmod(tensor.shape[axis], num_split)
    start, size, parts = [0] * len(tensor.shape), list(tensor.shape), []
    for position in range(num_split):
        size[axis] = least + (position < longer)
        parts.append(_window(tensor, start, size).outputs())
        start[axis] += size[axis]
    return [part[component] for component in range(3) for part in parts]


def _filled(indices: AnyArray, values: Array, row_count: int, default: Array) -> tuple[AnyArray, ...]:
    """Indices and values in the order of their rows, which rows were empty, and where each given value went."""
    require_rank(default, 0, "default_value")
    rows = indices[:, 0]
    check_indices(rows, row_count, "the row of indices")
    reserve((row_count, 4), INT64)
    is_empty = np.bincount(rows, minlength=row_count) == 0
    places = np.empty(len(rows), np.int64)
    places[np.argsort(rows, kind="stable")] = np.arange(len(rows))
    places += np.cumsum(is_empty)[rows]
    count = len(rows) + int(is_empty.sum())
    all_indices, all_values = zeros((count, indices.shape[1]), INT64), full((count,), default)
    is_filler = np.ones(count, bool)
    is_filler[places] = False
    all_indices[is_filler, 0] = np.flatnonzero(is_empty)
    all_indices[places], all_values[places] = indices, values
    return all_indices, all_values, is_empty, places


_FILL_OUTPUTS = ("output_values", "empty_row_indicator", "reverse_index_map")


@kernel("SparseFillEmptyRows", dtypes=PLAIN, output_names=("output_indices", *_FILL_OUTPUTS))
def fill_empty_rows(
    indices: Index, values: Array, dense_shape: Index, default_value: Array
) -> tuple[Index, Array, AnyArray, Index]:
    tensor = sparse(indices, values, dense_shape, bounded=False)
    if not tensor.shape:
        raise InvalidArgument("a sparse tensor of rank 0 has no rows to fill")
    indices, values, is_empty, places = _filled(tensor.indices, values, tensor.shape[0], default_value)
    return indices, values, is_empty, places


@kernel("RaggedFillEmptyRows", dtypes=PLAIN, output_names=("output_value_rowids", *_FILL_OUTPUTS))
def fill_empty_ragged_rows(
    value_rowids: Index, values: Array, nrows: Index, default_value: Array
) -> tuple[Index, Array, AnyArray, Index]:
    require_rank(values, 1, "values")
    require_shape(value_rowids, values.shape, "value_rowids")
    rows, values, is_empty, places = _filled(value_rowids[:, None], values, scalar_int(nrows, "nrows"), default_value)
    return rows[:, 0], values, is_empty, places


@kernel(
    "SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad", dtypes=NUMERIC, output_names=("d_values", "d_default_value")
)
def fill_empty_rows_gradient(reverse_index_map: Index, grad_values: Array) -> tuple[Array, Array]:
    require_rank(reverse_index_map, 1, "reverse_index_map")
    require_rank(grad_values, 1, "grad_values")
    check_indices(reverse_index_map, len(grad_values), "reverse_index_map")
    return grad_values[reverse_index_map], np.delete(grad_values, reverse_index_map).sum(dtype=grad_values.dtype)
