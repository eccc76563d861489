"""What the sparse kernels share: checking a sparse tensor, and ordering and matching its indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import require_index_dtype, require_rank, require_shape, shape_operand
from tensorsession_server.kernels.registry import AnyArray

SparseOutputs: TypeAlias = tuple[AnyArray, AnyArray, AnyArray]
OUTPUTS = ("output_indices", "output_values", "output_shape")


class Sparse(NamedTuple):
    """The indices are an int64 matrix with a row for each value."""

    indices: Array
    values: Array
    shape: tuple[int, ...]

    def outputs(self) -> SparseOutputs:
        return self.indices, self.values, np.array(self.shape, np.int64)

    def select(self, which: Array) -> Sparse:
        return Sparse(self.indices[which], self.values[which], self.shape)

    def ordered(self) -> Sparse:
        return self.select(order_of(self.indices))


def sparse(indices: Array, values: Array, dense_shape: Array, *, bounded: bool = True) -> Sparse:
    """The three inputs, checked. Unless `bounded` is off, that includes that the indices are inside the shape."""
    require_index_dtype(indices.dtype, "a sparse tensor's indices")
    require_index_dtype(dense_shape.dtype, "a sparse tensor's shape")
    shape = shape_operand(dense_shape, "a sparse tensor's shape")
    require_rank(values, 1, "a sparse tensor's values")
    require_shape(indices, (len(values), len(shape)), "a sparse tensor's indices")
    if bounded:
        require_inside(indices, shape)
    return Sparse(indices.astype(np.int64, copy=False), values, shape)


def require_inside(indices: Array, shape: Sequence[int]) -> None:
    outside = (indices < 0) | (indices >= np.array(shape, np.int64))
    if outside.any():
        row = outside.any(1).argmax()
        raise InvalidArgument(f"indices[{row}] is {indices[row].tolist()}, which is outside the shape {tuple(shape)}")


def order_of(indices: Array) -> Array:
    """The stable order that sorts the rows."""
    return np.lexsort(indices.T[::-1]) if indices.shape[1] else np.arange(len(indices))


def run_starts(ordered: Array) -> Array:
    """Where each run of equal rows begins."""
    is_new = np.ones(len(ordered), bool)
    is_new[1:] = (ordered[1:] != ordered[:-1]).any(1)
    return np.flatnonzero(is_new)


def distinct_rows(*matrices: Array) -> tuple[Array, list[Array]]:
    """The distinct rows of them all in order, and for each matrix, which of those its own rows are."""
    rows = np.concatenate(matrices)
    order = order_of(rows)
    starts = run_starts(rows[order])
    numbers = np.empty(len(rows), np.int64)
    numbers[order] = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
    return rows[order[starts]], np.split(numbers, np.cumsum([len(matrix) for matrix in matrices[:-1]], dtype=int))


def values_at(wanted: Array, indices: Array, values: Array) -> Array:
    """The values that a sparse tensor has at the `wanted` indices, which is zero where it has no entry."""
    require_rank(values, 1, "the gradient")
    require_rank(wanted, 2, "the input's indices")
    require_shape(indices, (len(values), wanted.shape[1]), "the output's indices")
    distinct, (places, wanted_places) = distinct_rows(indices, wanted)
    spread = np.zeros(len(distinct), values.dtype)
    spread[places] = values
    found: Array = spread[wanted_places]
    return found
