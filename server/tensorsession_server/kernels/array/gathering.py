"""Ops that read or write the parts of a tensor that indices name."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import (
    axis_in,
    full,
    require_integers,
    require_min_rank,
    require_rank,
    require_shape,
    reserve_result,
    scalar_int,
    shape_operand,
    zeros,
)
from tensorsession_server.kernels.registry import BOOL, NUMERIC, PLAIN, REAL, AnyArray, Array, DType, Index, kernel

BadIndicesPolicy: TypeAlias = Literal["", "DEFAULT", "ERROR", "IGNORE"]


def _position(flat_position: int, shape: tuple[int, ...]) -> str:
    return str([int(number) for number in np.unravel_index(flat_position, shape)]) if shape else ""


def check_indices(indices: Array, limit: int, name: str = "indices") -> None:
    """Refuses any index outside [0, limit). NumPy would count a negative one from the end."""
    require_integers(indices, name)
    if indices.size == 1:
        if 0 <= indices.item() < limit:
            return
    elif not indices.size or (indices.min() >= 0 and indices.max() < limit):
        return
    flat = indices.reshape(-1)
    bad = int(np.argmax((flat < 0) | (flat >= limit)))
    raise InvalidArgument(f"{name}{_position(bad, indices.shape)} is {flat[bad]}, which is not in [0, {limit})")


def gather(params: Array, indices: Array, axis: int = 0, batch_dims: int = 0) -> Array:
    """A new array of the slices of `params` along `axis`. The first `batch_dims` axes of the two are paired."""
    require_min_rank(params, 1, "params")
    axis = axis_in(axis, params.ndim)
    if batch_dims:
        batch_dims = _checked_batch_dims(params, indices, axis, batch_dims)
    before, length, after = params.shape[:axis], params.shape[axis], params.shape[axis + 1 :]
    shape = before + indices.shape[batch_dims:] + after
    require_integers(indices, "indices")
    if 0 in shape:
        return zeros(shape, params.dtype)
    check_indices(indices, length)
    reserve_result(shape, params.dtype)
    if not batch_dims:
        return params.take(indices.reshape(-1), axis).reshape(shape)
    batches = math.prod(before[:batch_dims])
    slices = params.reshape(batches, -1, length, math.prod(after))
    rows = np.arange(batches)[:, None, None], np.arange(slices.shape[1])[:, None], indices.reshape(batches, 1, -1)
    return slices[rows].reshape(shape)


def _checked_batch_dims(params: Array, indices: Array, axis: int, given: int) -> int:
    batch_dims = given + indices.ndim if given < 0 else given
    if not 0 <= batch_dims <= min(indices.ndim, axis):
        raise InvalidArgument(
            f"batch_dims is {given}, but can exceed neither axis, {axis}, nor the rank of indices, {indices.ndim}"
        )
    if params.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise InvalidArgument(
            f"params has shape {params.shape} and indices has shape {indices.shape}, "
            f"but their first {batch_dims} sizes must be equal"
        )
    return batch_dims


@kernel("Gather")
def gather_v1(params: Array, indices: AnyArray) -> Array:
    return gather(params, indices)


@kernel("GatherV2")
def gather_v2(params: Array, indices: AnyArray, axis: Index, *, batch_dims: int = 0) -> Array:
    return gather(params, indices, scalar_int(axis, "axis"), batch_dims)


def _index_depth(indices: Array, shape: tuple[int, ...]) -> int:
    """How many leading axes of `shape` each index names."""
    require_integers(indices, "indices")
    require_min_rank(indices, 1, "indices")
    depth: int = indices.shape[-1]
    if depth > len(shape):
        raise InvalidArgument(f"each index has {depth} numbers, which is too many for shape {shape}")
    return depth


def _flat_rows(indices: Array, shape: tuple[int, ...], ignore_bad: bool) -> tuple[Array, Array | slice]:
    """For the indices within `shape`: their rows once the indexed axes are merged, and which indices they are."""
    count, depth = math.prod(indices.shape[:-1]), indices.shape[-1]
    reserve_result((count,), np.dtype(np.intp))
    points = indices.reshape(count, depth)
    inside = ((points >= 0) & (points < np.array(shape[:depth], np.int64))).all(axis=1)
    kept: Array | slice = slice(None)
    if not inside.all():
        if not ignore_bad:
            bad = int(np.argmin(inside))
            where = _position(bad, indices.shape[:-1])
            raise InvalidArgument(f"indices{where} is {points[bad].tolist()}, which is outside shape {shape}")
        kept = np.flatnonzero(inside)
    row_strides = np.array([math.prod(shape[axis + 1 : depth]) for axis in range(depth)], np.intp)
    return points[kept].astype(np.intp, copy=False) @ row_strides, kept


def gather_nd(params: Array, indices: Array, ignore_bad: bool = False) -> Array:
    """A new array of the slices of `params` that the last axis of `indices` names."""
    require_min_rank(params, 1, "params")
    depth = _index_depth(indices, params.shape)
    count = math.prod(indices.shape[:-1])
    shape = indices.shape[:-1] + params.shape[depth:]
    if not count:
        return zeros(shape, params.dtype)
    if not params.size:
        raise InvalidArgument(f"{count} slices are asked of params, which has the empty shape {params.shape}")
    rows, kept = _flat_rows(indices, params.shape, ignore_bad)
    reserve_result(shape, params.dtype)
    found = params.reshape(math.prod(params.shape[:depth]), -1).take(rows, 0)
    if len(found) == count:
        return found.reshape(shape)
    result = zeros(shape, params.dtype)
    result.reshape(count, -1)[kept] = found
    return result


@kernel("GatherNd")
def gather_nd_op(params: Array, indices: AnyArray, *, bad_indices_policy: BadIndicesPolicy = "") -> Array:
    return gather_nd(params, indices, bad_indices_policy == "IGNORE")


def scatter_nd_into(
    target: Array, indices: Array, updates: Array, combine: np.ufunc | None = None, ignore_bad: bool = False
) -> None:
    """Changes slices of `target`, a C-contiguous array that the caller owns, or raises and changes nothing.

    A slice becomes `combine(slice, update)`, once for each time that it is named; with no `combine`, its last update.
    """
    require_min_rank(target, 1, "the tensor to update")
    if indices.ndim == 1:  # a vector stands for a column
        indices = indices[:, None]
    depth = _index_depth(indices, target.shape)
    require_shape(updates, indices.shape[:-1] + target.shape[depth:], "updates")
    if not depth:
        raise InvalidArgument(f"each index needs a number or more, but indices has shape {indices.shape}")
    if not target.size and indices.size:
        raise InvalidArgument(f"there are indices into a tensor with the empty shape {target.shape}")
    if not updates.size:
        return
    rows, kept = _flat_rows(indices, target.shape, ignore_bad)
    width = math.prod(target.shape[depth:])
    slices, changes = target.reshape(-1, width), updates.reshape(-1, width)[kept]
    if combine is None:
        slices[rows] = changes
    elif width == 1:  # `at` is far quicker on vectors
        combine.at(slices[:, 0], rows, changes[:, 0])
    else:
        combine.at(slices, rows, changes)


def _scattered(
    target: Array, indices: Array, updates: Array, combine: np.ufunc | None, policy: BadIndicesPolicy
) -> Array:
    if indices.ndim == 1:  # unlike the variable ops, these also hold a vector to the rule for a single index
        require_shape(updates, target.shape[len(indices) :], "updates")
    scatter_nd_into(target, indices, updates, combine, policy == "IGNORE")
    return target


@kernel("ScatterNd", dtypes=PLAIN)
def scatter_nd(
    indices: AnyArray, updates: Array, shape: AnyArray, *, bad_indices_policy: BadIndicesPolicy = ""
) -> Array:
    require_integers(shape, "shape")
    result = zeros(shape_operand(shape, "shape"), updates.dtype)
    return _scattered(result, indices, updates, np.add, bad_indices_policy)


def _register_tensor_scatter(op: str, combine: np.ufunc | None, dtypes: frozenset[DType]) -> None:
    @kernel(op, dtypes=dtypes)
    def tensor_scatter(
        tensor: Array, indices: AnyArray, updates: Array, *, bad_indices_policy: BadIndicesPolicy = ""
    ) -> Array:
        return _scattered(tensor.copy(), indices, updates, combine, bad_indices_policy)


_register_tensor_scatter("TensorScatterUpdate", None, PLAIN)
_register_tensor_scatter("TensorScatterAdd", np.add, NUMERIC | BOOL)
_register_tensor_scatter("ScatterNdNonAliasingAdd", np.add, NUMERIC | BOOL)
_register_tensor_scatter("TensorScatterSub", np.subtract, NUMERIC)
_register_tensor_scatter("TensorScatterMin", np.minimum, REAL | BOOL)
_register_tensor_scatter("TensorScatterMax", np.maximum, REAL | BOOL)


@kernel("SparseToDense", dtypes=PLAIN)
def sparse_to_dense(
    sparse_indices: Index,
    output_shape: Index,
    sparse_values: Array,
    default_value: Array,
    *,
    validate_indices: bool = True,
) -> Array:
    if sparse_indices.ndim > 2:
        raise InvalidArgument(f"sparse_indices needs rank 2 or less, but has shape {sparse_indices.shape}")
    points = sparse_indices if sparse_indices.ndim == 2 else sparse_indices.reshape(-1, 1)
    require_shape(output_shape, points.shape[1:], "output_shape")
    if sparse_values.ndim:
        require_shape(sparse_values, points.shape[:1], "sparse_values")
    require_rank(default_value, 0, "default_value")
    result = full(shape_operand(output_shape, "output_shape"), default_value)
    rows, _ = _flat_rows(points, result.shape, ignore_bad=False)
    if validate_indices and (disordered := np.flatnonzero(rows[1:] <= rows[:-1])).size:
        bad = disordered[0] + 1
        raise InvalidArgument(f"sparse_indices[{bad}] is {points[bad].tolist()}, which is repeated or out of order")
    result.reshape(-1)[rows] = sparse_values
    return result
