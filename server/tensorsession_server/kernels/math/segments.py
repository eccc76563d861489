"""Reductions of the rows that share an id."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import DType
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import combine_rows, divide_toward_zero, float_format, narrow, sum_dtype
from tensorsession_server.kernels.arrays import INT64, reserve_result, scalar_int, widened, zeros
from tensorsession_server.kernels.registry import FLOAT, HALF, INTEGER, NUMERIC, REAL, Array, Index, kernel
from tensorsession_server.kernels.work import reserve


def _bounds(dtype: DType) -> Any:
    return np.iinfo(dtype) if dtype in INTEGER else float_format(dtype)


@dataclass(frozen=True)
class _Reduction:
    ufunc: np.ufunc
    dtypes: Collection[DType]
    # The result for a segment with no rows.
    identity: Callable[[DType], Any]
    # What a segment's total is divided by, given its number of rows.
    divisor: Callable[[Array], Array] | None = None


_SUM = _Reduction(np.add, NUMERIC, lambda _: 0)
_MEAN = _Reduction(np.add, NUMERIC, lambda _: 0, divisor=np.positive)
_SQRT_N = _Reduction(np.add, FLOAT, lambda _: 0, divisor=np.sqrt)
_PROD = _Reduction(np.multiply, NUMERIC, lambda _: 1)
_MAX = _Reduction(np.maximum, REAL, lambda dtype: _bounds(dtype).min)
_MIN = _Reduction(np.minimum, REAL, lambda dtype: _bounds(dtype).max)


def _divide_rows(rows: Array, divisors: Array) -> Array:
    divisors = divisors.reshape((-1,) + (1,) * (rows.ndim - 1))
    if rows.dtype in INTEGER:
        return divide_toward_zero(rows, divisors.astype(np.uint64 if rows.dtype.kind == "u" else np.int64))
    quotient: Array = rows / divisors.astype(rows.dtype)
    return quotient


def _reduce_runs(reduction: _Reduction, rows: Array, sorted_ids: Array, count: int, empty: Any) -> Array:
    shape = (count, *rows.shape[1:])
    reserve_result(shape, rows.dtype)
    result = np.full(shape, empty, rows.dtype)
    if rows.size:
        is_bound = np.ones(len(rows) + 1, bool)
        is_bound[1:-1] = sorted_ids[1:] != sorted_ids[:-1]
        (bounds,) = is_bound.nonzero()
        starts = bounds[:-1]
        totals = reduction.ufunc.reduceat(widened(rows), starts, 0, sum_dtype(rows.dtype))
        if reduction.divisor:
            totals = _divide_rows(totals, reduction.divisor(bounds[1:] - starts))
        result[sorted_ids[starts]] = totals
    return result


def _reduce_unsorted(reduction: _Reduction, rows: Array, ids: Array, count: int) -> Array:
    """Rows with a negative id are dropped."""
    if reduction is _SUM and rows.size and ids.min() >= 0:
        totals = zeros((count, *rows.shape[1:]), sum_dtype(rows.dtype))
        combine_rows(np.add, totals, ids, widened(rows))
        return narrow(totals, rows.dtype)
    order = np.argsort(ids, kind="stable")[np.count_nonzero(ids < 0) :]
    identity = np.array(reduction.identity(rows.dtype), rows.dtype)
    result = _reduce_runs(reduction, rows[order], ids[order], count, identity)
    if reduction in (_MAX, _MIN):  # a segment starts from the finite bound, which an infinity beyond it leaves as it is
        reduction.ufunc(result, identity, out=result)
    return result


def _require_within(values: Array, bound: int, name: str, *, negative_too: bool = False) -> None:
    if values.size:
        for extreme in (int(values.max()), int(values.min())):
            if extreme >= bound or (extreme < 0 and not negative_too):
                raise InvalidArgument(f"{name} holds {extreme}, which is outside [0, {bound})")


def _require_one_for_each(ids: Array, shape: tuple[int, ...], name: str) -> None:
    if ids.ndim != 1 or ids.shape != shape[:1]:
        raise InvalidArgument(f"segment_ids has shape {ids.shape}, but needs one id for each row of {name} {shape}")


def _segment_count(tensor: Array, name: str = "num_segments") -> int:
    count = scalar_int(tensor, name)
    if count < 0:
        raise InvalidArgument(f"{name} is {count}, but cannot be negative")
    return count


def _count_sorted(ids: Array, num_segments: Array | None) -> int:
    """Checks that the ids ascend, and gives the number of segments."""
    falls = np.flatnonzero(ids[1:] < ids[:-1])
    if falls.size:
        raise InvalidArgument(f"segment_ids must be sorted, but {ids[falls[0]]} comes before {ids[falls[0] + 1]}")
    needed = max(int(ids[-1]) + 1, 0) if ids.size else 0
    count = needed if num_segments is None else _segment_count(num_segments)
    _require_within(ids, count, "segment_ids")
    return count


def _register_sorted(op: str, reduction: _Reduction, empty: int) -> None:
    @kernel(op, dtypes=reduction.dtypes)
    def reduce(data: Array, segment_ids: Index) -> Array:
        _require_one_for_each(segment_ids, data.shape, "data")
        return _reduce_runs(reduction, data, segment_ids, _count_sorted(segment_ids, None), empty)


def _register_counted(name: str, reduction: _Reduction) -> None:
    @kernel(f"UnsortedSegment{name}", f"Segment{name}V2", dtypes=reduction.dtypes)
    def reduce(data: Array, segment_ids: Index, num_segments: Index) -> Array:
        count = _segment_count(num_segments)
        if data.shape[: segment_ids.ndim] != segment_ids.shape:
            raise InvalidArgument(f"data's shape {data.shape} must start with that of segment_ids, {segment_ids.shape}")
        rows = data.reshape(segment_ids.size, *data.shape[segment_ids.ndim :])
        if rows.size:
            _require_within(segment_ids, count, "segment_ids", negative_too=True)
        return _reduce_unsorted(reduction, rows, segment_ids.ravel(), count)


def _pick_rows(data: Array, indices: Array, name: str) -> Array:
    if not data.ndim:
        raise InvalidArgument(f"{name} picks rows, but the tensor is a scalar")
    _require_within(indices, len(data), name)
    reserve((len(indices), *data.shape[1:]), data.dtype)
    return data.take(indices, 0)


def _require_paired(indices: Array, segment_ids: Array) -> None:
    if indices.ndim != 1 or indices.shape != segment_ids.shape:
        raise InvalidArgument(
            f"indices and segment_ids must be vectors of one length, not {indices.shape} and {segment_ids.shape}"
        )


def _register_sparse(name: str, reduction: _Reduction) -> None:
    op, dtypes = f"SparseSegment{name}", FLOAT if reduction.divisor else REAL

    def reduce(data: Array, indices: Array, segment_ids: Array, num_segments: Array | None) -> Array:
        _require_paired(indices, segment_ids)
        count = _count_sorted(segment_ids, num_segments)
        return _reduce_runs(reduction, _pick_rows(data, indices, "indices"), segment_ids, count, 0)

    @kernel(op, dtypes=dtypes)
    def uncounted(data: Array, indices: Index, segment_ids: Index) -> Array:
        return reduce(data, indices, segment_ids, None)

    @kernel(f"{op}WithNumSegments", dtypes=dtypes)
    def counted(data: Array, indices: Index, segment_ids: Index, num_segments: Index) -> Array:
        return reduce(data, indices, segment_ids, num_segments)

    def shares(grad: Array, indices: Array, segment_ids: Array, output_dim0: Array) -> Array:
        """For each index, its share of its segment's gradient."""
        _require_paired(indices, segment_ids)
        _require_within(indices, _segment_count(output_dim0, "output_dim0"), "indices")
        rows = widened(_pick_rows(grad, segment_ids, "segment_ids"))
        if not reduction.divisor:
            return rows
        reserve((len(grad),), INT64)
        return _divide_rows(rows, reduction.divisor(np.bincount(segment_ids))[segment_ids])

    @kernel(f"{op}Grad", dtypes=FLOAT)
    def dense_gradient(grad: Array, indices: Index, segment_ids: Index, output_dim0: Index) -> Array:
        rows = shares(grad, indices, segment_ids, output_dim0)
        return narrow(_reduce_unsorted(_SUM, rows, indices, int(output_dim0)), grad.dtype)

    @kernel(f"{op}GradV2", dtypes=FLOAT, output_names=("output", "sorted_unique_indices"))
    def sparse_gradient(grad: Array, indices: Index, segment_ids: Index, output_dim0: Index) -> tuple[Array, Index]:
        rows = shares(grad, indices, segment_ids, output_dim0)
        distinct, positions = np.unique(indices, return_inverse=True)
        return narrow(_reduce_unsorted(_SUM, rows, positions, len(distinct)), grad.dtype), distinct


for _name, _reduction in {"Sum": _SUM, "Mean": _MEAN, "Prod": _PROD, "Max": _MAX, "Min": _MIN}.items():
    _register_sorted(f"Segment{_name}", _reduction, empty=1 if _reduction is _PROD else 0)
    if not _reduction.divisor:
        _register_counted(_name, _reduction)
for _name, _reduction in {"Sum": _SUM, "Mean": _MEAN, "SqrtN": _SQRT_N}.items():
    _register_sparse(_name, _reduction)


def _count_rows(values: Array, size: Array, weights: Array) -> Array:
    """For each row of a matrix, the total weight of each value below `size`. With no weights, each weighs 1."""
    bins = _segment_count(size, "size")
    if values.size and values.min() < 0:
        raise InvalidArgument(f"the values to count cannot be negative, but one is {values.min()}")
    counts = zeros((len(values), bins), weights.dtype)
    rows, columns = np.nonzero(values < bins)
    amounts = weights.reshape(values.shape)[rows, columns] if weights.size else weights.dtype.type(1)
    np.add.at(counts.reshape(-1), rows * bins + values[rows, columns], amounts)
    return counts


def _require_weights_match(values: Array, weights: Array) -> None:
    if weights.size and weights.shape != values.shape:
        raise InvalidArgument(f"weights has shape {weights.shape}, but must be empty or of shape {values.shape}")


@kernel("Bincount", dtypes=REAL - HALF)
def bincount(values: Index, size: Index, weights: Array) -> Array:
    _require_weights_match(values, weights)
    return _count_rows(values.reshape(1, -1), size, weights).squeeze(0)


@kernel("DenseBincount", dtypes=REAL - HALF)
def dense_bincount(values: Index, size: Index, weights: Array, *, binary_output: bool = False) -> Array:
    if values.ndim > 2:
        raise InvalidArgument(f"the values to count can have rank 2 at most, but have shape {values.shape}")
    _require_weights_match(values, weights)
    counts = _count_rows(np.atleast_2d(values), size, np.empty(0, weights.dtype) if binary_output else weights)
    if binary_output:
        np.minimum(counts, 1, out=counts)
    return counts if values.ndim == 2 else counts.squeeze(0)
