"""Ops that find elements: those that are true, distinct, largest, or next to a value."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from tensorsession._protocol.dtypes import STRING
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import (
    INT32,
    INT64,
    axis_in,
    empty,
    expect_loop,
    require_index_dtype,
    require_integers,
    require_min_rank,
    require_rank,
    require_shape,
    reserve_result,
    scalar_int,
    widened,
)
from tensorsession_server.kernels.registry import (
    BOOL,
    FLOAT,
    NUMERIC,
    PLAIN,
    REAL,
    SIGNED,
    AnyArray,
    Array,
    DType,
    Index,
    kernel,
)


@kernel("Where", dtypes=NUMERIC | BOOL)
def where(condition: Array) -> Array:
    require_min_rank(condition, 1, "condition")
    reserve_result((int(np.count_nonzero(condition)), condition.ndim), INT64)
    return np.argwhere(condition).astype(INT64, order="C", copy=False)


def _number_by_value(values: Array) -> tuple[Array, Array]:
    """For a vector, or a matrix's rows: where each distinct one first is, in order, and which of those each one is."""
    reserve_result((4, values.size), INT64)
    values = widened(values)
    if values.ndim > 1:
        values = np.unique(values, return_inverse=True, axis=0)[1].reshape(-1)
    order = values.argsort()  # `np.unique` would sort stably, which takes several times as long
    if not order.size:
        return order, order
    ordered, is_start = values[order], np.ones(len(order), bool)
    is_start[1:] = ordered[1:] != ordered[:-1]
    firsts = np.minimum.reduceat(order, is_start.nonzero()[0])
    by_place, ranks, numbers = firsts.argsort(), np.empty_like(firsts), np.empty_like(order)
    ranks[by_place] = np.arange(len(firsts))
    numbers[order] = ranks[is_start.cumsum() - 1]
    return firsts[by_place], numbers


@kernel("Unique", dtypes=PLAIN, output_names=("y", "idx"))
def unique(x: Array, *, out_idx: DType = INT32) -> tuple[Array, Array]:
    require_rank(x, 1, "x")
    require_index_dtype(out_idx, "out_idx")
    firsts, numbers = _number_by_value(x)
    return x[firsts], numbers.astype(out_idx)


@kernel("UniqueV2", dtypes=PLAIN, output_names=("y", "idx"))
def unique_v2(x: Array, axis: Index, *, out_idx: DType = INT32) -> tuple[Array, Array]:
    if axis.shape not in ((0,), (1,)):
        raise InvalidArgument(f"axis must be a vector of one number or none, but has shape {axis.shape}")
    along = axis_in(axis.item(), x.ndim) if axis.size else 0
    if x.ndim == 1 or not axis.size:
        return unique(x, out_idx=out_idx)
    require_index_dtype(out_idx, "out_idx")
    slices = np.moveaxis(x, along, 0)
    _, elements = _number_by_value(slices.reshape(-1))  # NumPy compares rows of numbers, but not of strings
    reserve_result(slices.shape[:1], INT64)
    firsts, numbers = _number_by_value(elements.reshape(len(slices), -1) if x.size else np.zeros(len(slices)))
    return x.take(firsts, along), numbers.astype(out_idx)


@kernel("UniqueWithCounts", dtypes=PLAIN, output_names=("y", "idx", "count"))
def unique_with_counts(x: Array, *, out_idx: DType = INT32) -> tuple[Array, Array, Array]:
    y, numbers = unique(x, out_idx=out_idx)
    return y, numbers, np.bincount(numbers).astype(out_idx)


@kernel("UniqueWithCountsV2", dtypes=PLAIN, output_names=("y", "idx", "count"))
def unique_with_counts_v2(x: Array, axis: Index, *, out_idx: DType = INT32) -> tuple[Array, Array, Array]:
    y, numbers = unique_v2(x, axis, out_idx=out_idx)
    return y, numbers, np.bincount(numbers).astype(out_idx)


@kernel("ListDiff", dtypes=REAL | {STRING}, output_names=("out", "idx"))
def list_diff(x: Array, y: Array, *, out_idx: DType = INT32) -> tuple[Array, Array]:
    require_rank(x, 1, "x")
    require_rank(y, 1, "y")
    require_index_dtype(out_idx, "out_idx")
    firsts, numbers = _number_by_value(np.concatenate([y, x]))
    kept = np.flatnonzero(firsts[numbers[len(y) :]] >= len(y))
    return x[kept], kept.astype(out_idx)


def _descending_order(rows: Array) -> Array:
    """Each row's positions from its largest value down, the earlier of two equal values first."""
    order: Array = rows.shape[1] - 1 - np.argsort(rows[:, ::-1], axis=1, kind="stable")[:, ::-1]
    return order


def _largest(rows: Array, k: int) -> Array:
    width = rows.shape[1]
    if rows.dtype.kind == "f":
        rows = np.fmax(rows, -np.inf)  # a NaN ranks last
    if k == 1:
        return np.asarray(rows.argmax(axis=1, keepdims=True))
    if 4 * k > width:
        return _descending_order(rows)[:, :k]
    # Only k values of each row need sorting: those over the k-th largest, and the first few that equal it.
    threshold = np.partition(rows, width - k, axis=1)[:, width - k, None]
    chosen = rows >= threshold
    if np.count_nonzero(chosen) > k * len(rows):
        above, tied = rows > threshold, rows == threshold
        chosen = above | (tied & (tied.cumsum(axis=1) <= k - above.sum(axis=1, keepdims=True)))
    columns = chosen.reshape(-1).nonzero()[0].reshape(-1, k) % width
    return _of_each_row(columns, _descending_order(rows[chosen].reshape(-1, k)))


def _of_each_row(rows: Array, positions: Array) -> Array:
    picked: Array = rows[np.arange(len(rows))[:, None], positions]
    return picked


@kernel("TopK", dtypes=REAL, output_names=("values", "indices"))
def top_k(value: Array, *, k: int, index_type: DType = INT32) -> tuple[Array, Array]:
    require_min_rank(value, 1, "input")
    width = value.shape[-1]
    if not 0 <= k <= width:
        raise InvalidArgument(f"k must be from 0 to {width}, the last size of the input, but is {k}")
    if index_type not in SIGNED or width - 1 > np.iinfo(index_type).max:
        raise InvalidArgument(f"index_type must be a signed integer type that can index {width} values")
    shape = (*value.shape[:-1], k)
    if not math.prod(shape):
        return empty(shape, value.dtype), empty(shape, index_type)
    reserve_result(value.shape, INT64)
    rows = value.reshape(-1, width)
    positions = _largest(widened(rows), k)
    return _of_each_row(rows, positions).reshape(shape), positions.astype(index_type).reshape(shape)


@kernel("TopKV2", dtypes=REAL, output_names=("values", "indices"))
def top_k_v2(value: Array, k: AnyArray, *, index_type: DType = INT32) -> tuple[Array, Array]:
    require_integers(k, "k")
    return top_k(value, k=scalar_int(k, "k"), index_type=index_type)


@kernel("ApproxTopK", dtypes=FLOAT, output_names=("values", "indices"))
def approximate_top_k(
    value: Array, *, k: int, reduction_dimension: int = -1, is_max_k: bool = True
) -> tuple[Array, Array]:
    """It is exact, as it is on TensorFlow's CPU."""
    axis = axis_in(reduction_dimension, value.ndim, "reduction_dimension")
    positions = np.moveaxis(top_k(np.moveaxis(value if is_max_k else -value, axis, -1), k=k)[1], -1, axis)
    return np.take_along_axis(value, positions, axis), positions


@kernel("NthElement", dtypes=REAL)
def nth_element(value: Array, n: Index, *, reverse: bool = False) -> Array:
    require_min_rank(value, 1, "input")
    place, width = scalar_int(n, "n"), value.shape[-1]
    if not 0 <= place < width:
        raise InvalidArgument(f"n is {place}, but must be in [0, {width})")
    place = width - 1 - place if reverse else place
    return np.partition(widened(value), place)[..., place].astype(value.dtype)


@kernel("InTopK")
def in_top_k(predictions: AnyArray, targets: Index, *, k: int) -> Array:
    """False for a target that is out of range, and for a row with a prediction that is not finite."""
    if predictions.dtype not in FLOAT:
        raise InvalidArgument("predictions must hold floats")
    require_rank(predictions, 2, "predictions")
    require_shape(targets, predictions.shape[:1], "targets")
    valid: Array = (targets >= 0) & (targets < predictions.shape[1]) & np.isfinite(predictions).all(axis=1)
    if predictions.size:
        scores = np.take_along_axis(predictions, np.where(valid, targets, 0)[:, None], axis=1)
        valid &= (predictions > scores).sum(axis=1) < k
    return valid


@kernel("InTopKV2")
def in_top_k_v2(predictions: AnyArray, targets: Index, k: Index) -> Array:
    return in_top_k(predictions, targets, k=scalar_int(k, "k"))


def _register_bound(op: str, side: Literal["left", "right"]) -> None:
    @kernel(op, dtypes=REAL | {STRING})
    def bound(sorted_inputs: Array, values: Array, *, out_type: DType = INT32) -> Array:
        require_rank(sorted_inputs, 2, "sorted_inputs")
        require_rank(values, 2, "values")
        require_shape(values, (len(sorted_inputs), values.shape[1]), "values")
        require_index_dtype(out_type, "out_type")
        positions = empty(values.shape, out_type)
        rows = len(values) if values.size else 0
        expect_loop(rows, values.shape[1])
        for row in range(rows):
            positions[row] = np.searchsorted(widened(sorted_inputs[row]), widened(values[row]), side)
        return positions


_register_bound("LowerBound", "left")
_register_bound("UpperBound", "right")
