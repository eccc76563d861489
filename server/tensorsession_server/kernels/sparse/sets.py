"""Ops that take the last axis of a tensor as sets, or as sequences to compare."""

from __future__ import annotations

import itertools
from typing import Literal, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import STRING
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import FLOAT32, INT32, INT64, expect_loop, require_min_rank, zeros
from tensorsession_server.kernels.ragged.rows import coordinates
from tensorsession_server.kernels.registry import INTEGER, PLAIN, AnyArray, Array, Index, kernel
from tensorsession_server.kernels.sparse.entries import (
    Sparse,
    SparseOutputs,
    distinct_rows,
    order_of,
    require_inside,
    run_starts,
    sparse,
)
from tensorsession_server.kernels.strings.texts import STRING_OVERHEAD
from tensorsession_server.kernels.work import reserve, reserve_bytes

Operation: TypeAlias = Literal["a-b", "b-a", "intersection", "union"]

_MEMBERS = INTEGER | {STRING}
_RESULTS = ("result_indices", "result_values", "result_shape")


def _sets_in_dense(tensor: Array) -> Sparse:
    require_min_rank(tensor, 2, "a tensor of sets")
    reserve((tensor.size, 4 * tensor.ndim), INT64)
    return Sparse(np.argwhere(np.ones(tensor.shape, bool)), tensor.reshape(-1), tensor.shape)


def _sets_in_sparse(indices: Array, values: Array, shape: Array, validate: bool) -> Sparse:
    tensor = sparse(indices, values, shape)
    if len(tensor.shape) < 2:
        raise InvalidArgument(f"the sparse tensor needs rank 2 or more, but has shape {tensor.shape}")
    count = len(values)
    if validate and (len(run_starts(indices)) < count or (order_of(indices) != np.arange(count)).any()):
        raise InvalidArgument("the indices are repeated or out of order; sort them with tf.sparse.reorder")
    return tensor


def _numbered(a: Array, b: Array) -> tuple[Array, AnyArray, AnyArray]:
    """The distinct values of both in order, and which of them each value of `a` and of `b` is."""
    reserve_bytes((a.size + b.size) * STRING_OVERHEAD * (a.dtype == STRING))
    members, numbers = np.unique(np.concatenate((a, b)), return_inverse=True, equal_nan=False)
    return members, numbers[: len(a)], numbers[len(a) :]


def _combine(a: Sparse, b: Sparse, operation: Operation) -> Sparse:
    if a.shape[:-1] != b.shape[:-1]:
        raise InvalidArgument(f"the shapes {a.shape} and {b.shape} may differ only in their last size")
    members, a_numbers, b_numbers = _numbered(a.values, b.values)
    rows, (a_places, b_places) = distinct_rows(
        np.column_stack((a.indices[:, :-1], a_numbers)), np.column_stack((b.indices[:, :-1], b_numbers))
    )
    in_a, in_b = np.zeros((2, len(rows)), bool)
    in_a[a_places] = in_b[b_places] = True
    rows = rows[{"a-b": ~in_b, "b-a": ~in_a, "intersection": in_a & in_b, "union": in_a | in_b}[operation]]
    values = members[rows[:, -1]]
    sizes = np.diff(run_starts(rows[:, :-1]), append=len(rows))
    rows[:, -1] = coordinates(sizes)[1]
    return Sparse(rows, values, (*a.shape[:-1], int(sizes.max(initial=0))))


@kernel("DenseToDenseSetOperation", dtypes=_MEMBERS, output_names=_RESULTS)
def dense_with_dense(set1: Array, set2: Array, *, set_operation: Operation) -> SparseOutputs:
    return _combine(_sets_in_dense(set1), _sets_in_dense(set2), set_operation).outputs()


@kernel("DenseToSparseSetOperation", dtypes=_MEMBERS, output_names=_RESULTS)
def dense_with_sparse(
    set1: Array,
    set2_indices: Index,
    set2_values: Array,
    set2_shape: Index,
    *,
    set_operation: Operation,
    validate_indices: bool = True,
) -> SparseOutputs:
    second = _sets_in_sparse(set2_indices, set2_values, set2_shape, validate_indices)
    return _combine(_sets_in_dense(set1), second, set_operation).outputs()


@kernel("SparseToSparseSetOperation", dtypes=_MEMBERS, output_names=_RESULTS)
def sparse_with_sparse(
    set1_indices: Index,
    set1_values: Array,
    set1_shape: Index,
    set2_indices: Index,
    set2_values: Array,
    set2_shape: Index,
    *,
    set_operation: Operation,
    validate_indices: bool = True,
) -> SparseOutputs:
    first = _sets_in_sparse(set1_indices, set1_values, set1_shape, validate_indices)
    second = _sets_in_sparse(set2_indices, set2_values, set2_shape, validate_indices)
    return _combine(first, second, set_operation).outputs()


@kernel("SetSize", dtypes=_MEMBERS)
def set_size(set_indices: Index, set_values: Array, set_shape: Index, *, validate_indices: bool = True) -> AnyArray:
    sets = _sets_in_sparse(set_indices, set_values, set_shape, validate_indices)
    sizes = zeros(sets.shape[:-1], INT32)
    np.add.at(sizes, tuple(_combine(sets, sets, "union").indices.T[:-1]), 1)
    return sizes


def _levenshtein(first: AnyArray, second: AnyArray) -> int:
    shorter, longer = sorted((first, second), key=len)
    steps = np.arange(len(longer) + 1)
    costs = steps.copy()
    for symbol in shorter.tolist():
        costs[1:] = np.minimum(costs[1:] + 1, costs[:-1] + (longer != symbol))
        costs[0] += 1
        costs = np.minimum.accumulate(costs - steps) + steps  # the insertions of a whole row at once
    return int(costs[-1])


@kernel("EditDistance", dtypes=PLAIN)
def edit_distance(
    hypothesis_indices: Index,
    hypothesis_values: Array,
    hypothesis_shape: Index,
    truth_indices: Index,
    truth_values: Array,
    truth_shape: Index,
    *,
    normalize: bool = True,
) -> AnyArray:
    guess = sparse(hypothesis_indices, hypothesis_values, hypothesis_shape, bounded=False).ordered()
    truth = sparse(truth_indices, truth_values, truth_shape, bounded=False).ordered()
    if not 2 <= len(guess.shape) == len(truth.shape):
        raise InvalidArgument(f"the shapes {guess.shape} and {truth.shape} need one rank, of 2 or more")
    distances = zeros(tuple(map(max, guess.shape, truth.shape))[:-1], FLOAT32)
    groups, owners = distinct_rows(guess.indices[:, :-1], truth.indices[:, :-1])
    require_inside(groups, distances.shape)
    expect_loop(2 * (len(groups) + min(len(guess.values), len(truth.values))), 0)
    guesses, truths = (
        [symbols[start:stop] for start, stop in itertools.pairwise(np.searchsorted(owner, np.arange(len(groups) + 1)))]
        for symbols, owner in zip(_numbered(guess.values, truth.values)[1:], owners, strict=True)
    )
    found = np.array(list(map(_levenshtein, guesses, truths)), np.float32)
    distances[tuple(groups.T)] = found / np.array(list(map(len, truths)), np.float32) if normalize else found
    return distances
