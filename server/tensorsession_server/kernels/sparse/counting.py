"""Ops that count the values in each row of a sparse or ragged tensor, or that give their counts as a sparse one."""

from __future__ import annotations

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import require_rank, require_shape, scalar_int, zeros
from tensorsession_server.kernels.ragged.rows import check_splits, coordinates
from tensorsession_server.kernels.registry import HALF, REAL, AnyArray, Array, Index, kernel
from tensorsession_server.kernels.sparse.entries import Sparse, SparseOutputs, distinct_rows, sparse

_WEIGHTS = REAL - HALF
_COUNTS = ("output_indices", "output_values", "output_dense_shape")


def _sparse_rows(indices: AnyArray, values: AnyArray, dense_shape: AnyArray) -> tuple[AnyArray, tuple[int, ...]]:
    """The row of each value, as a matrix of one column, or of none for a vector; and the shape that those index."""
    indices, _, shape = sparse(indices, values, dense_shape)
    if not shape:
        raise InvalidArgument("the sparse tensor needs rank 1 or more")
    return indices[:, :-1][:, :1], shape[:-1][:1]


def _ragged_rows(splits: AnyArray, values: AnyArray) -> tuple[AnyArray, tuple[int, ...]]:
    require_rank(values, 1, "values")
    check_splits(splits, len(values))
    return coordinates(np.diff(splits))[0][:, None], (len(splits) - 1,)


def _counted(
    rows: AnyArray, values: AnyArray, weights: Array, limit: int | None, binary: bool
) -> tuple[AnyArray, Array]:
    """Each pair of a row and a value below the limit that occurs, and its total weight."""
    if values.size and values.min() < 0:
        raise InvalidArgument(f"the values to count cannot be negative, but one is {values.min()}")
    if weights.size:
        require_shape(weights, values.shape, "weights")
    values = values.reshape(-1)
    wanted = values >= 0 if limit is None else values < limit
    pairs, (places,) = distinct_rows(np.column_stack((rows, values))[wanted])
    if binary:
        return pairs, np.ones(len(pairs), weights.dtype)
    totals = np.zeros(len(pairs), weights.dtype)
    np.add.at(totals, places, weights.reshape(-1)[wanted] if weights.size else weights.dtype.type(1))
    return pairs, totals


def _bins(
    rows: AnyArray, batch: tuple[int, ...], values: AnyArray, size: AnyArray, weights: Array, binary: bool
) -> Array:
    bins = zeros((*batch, scalar_int(size, "size")), weights.dtype)
    pairs, totals = _counted(rows, values, weights, bins.shape[-1], binary)
    bins[tuple(pairs.T)] = totals
    return bins


@kernel("SparseBincount", dtypes=_WEIGHTS)
def sparse_bincount(
    indices: Index, values: Index, dense_shape: Index, size: Index, weights: Array, *, binary_output: bool = False
) -> Array:
    return _bins(*_sparse_rows(indices, values, dense_shape), values, size, weights, binary_output)


@kernel("RaggedBincount", dtypes=_WEIGHTS)
def ragged_bincount(splits: Index, values: Index, size: Index, weights: Array, *, binary_output: bool = False) -> Array:
    return _bins(*_ragged_rows(splits, values), values, size, weights, binary_output)


def _counts(
    rows: AnyArray, batch: tuple[int, ...], values: AnyArray, weights: AnyArray, least: int, most: int, binary: bool
) -> SparseOutputs:
    if weights.dtype not in _WEIGHTS:
        raise InvalidArgument("weights must be integers, float32 or float64")
    pairs, totals = _counted(rows, values, weights, most if most >= 0 else None, binary)
    width = most if most >= 0 else max(min(int(pairs[:, -1].max(initial=0)) + 1, 2**63 - 1), least)
    return Sparse(pairs, totals, (*batch, width)).outputs()


@kernel("DenseCountSparseOutput", output_names=_COUNTS)
def count_dense(
    values: Index, weights: AnyArray, *, binary_output: bool, minlength: int = -1, maxlength: int = -1
) -> SparseOutputs:
    if values.ndim not in (1, 2):
        raise InvalidArgument(f"the values to count need rank 1 or 2, but have shape {values.shape}")
    rows = np.argwhere(np.ones(values.shape, bool))[:, :-1]
    return _counts(rows, values.shape[:-1], values, weights, minlength, maxlength, binary_output)


@kernel("SparseCountSparseOutput", output_names=_COUNTS)
def count_sparse(
    indices: Index,
    values: Index,
    dense_shape: Index,
    weights: AnyArray,
    *,
    binary_output: bool,
    minlength: int = -1,
    maxlength: int = -1,
) -> SparseOutputs:
    return _counts(*_sparse_rows(indices, values, dense_shape), values, weights, minlength, maxlength, binary_output)


@kernel("RaggedCountSparseOutput", output_names=_COUNTS)
def count_ragged(
    splits: Index, values: Index, weights: AnyArray, *, binary_output: bool, minlength: int = -1, maxlength: int = -1
) -> SparseOutputs:
    return _counts(*_ragged_rows(splits, values), values, weights, minlength, maxlength, binary_output)
