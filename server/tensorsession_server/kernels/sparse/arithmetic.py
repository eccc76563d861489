"""Arithmetic on sparse tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np

from tensorsession._protocol.dtypes import dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import broadcast_shape, divide_toward_zero, narrow, sum_dtype
from tensorsession_server.kernels.arrays import (
    FLOAT32,
    axis_in,
    expect_loop,
    per_axis,
    require_rank,
    require_shape,
    widened,
    zeros,
)
from tensorsession_server.kernels.registry import FLOAT, INTEGER, NUMERIC, REAL, AnyArray, Array, DType, Index, kernel
from tensorsession_server.kernels.sparse.entries import (
    OUTPUTS,
    Sparse,
    SparseOutputs,
    distinct_rows,
    require_inside,
    run_starts,
    sparse,
    values_at,
)
from tensorsession_server.kernels.work import reserve

# BLAS multiplies this many zeros in the time that NumPy takes to gather, multiply and add one entry.
_DENSE_ADVANTAGE = 64
_MOST_DENSE_ELEMENTS = 2**22
_ELEMENTS_PER_PASS = 2**15


def _aligned(a: Sparse, b: Sparse) -> tuple[AnyArray, Array, Array, AnyArray]:
    """Every index of either, the value that each has there, and whether both have an entry."""
    if a.shape != b.shape:
        raise InvalidArgument(f"the sparse tensors must have one shape, but have {a.shape} and {b.shape}")
    indices, (a_places, b_places) = distinct_rows(a.indices, b.indices)
    a_values, b_values = np.zeros((2, len(indices)), a.values.dtype)
    np.add.at(a_values, a_places, a.values)
    np.add.at(b_values, b_places, b.values)
    in_a, in_b = np.zeros((2, len(indices)), bool)
    in_a[a_places] = in_b[b_places] = True
    return indices, a_values, b_values, in_a & in_b


@kernel("SparseAdd", dtypes=NUMERIC, output_names=("sum_indices", "sum_values", "sum_shape"))
def add(
    a_indices: Index,
    a_values: Array,
    a_shape: Index,
    b_indices: Index,
    b_values: Array,
    b_shape: Index,
    thresh: AnyArray,
) -> SparseOutputs:
    require_rank(thresh, 0, "thresh")
    if thresh.dtype not in REAL:
        raise InvalidArgument(f"thresh must be a real number, not {dtype_name(thresh.dtype)}")
    a, b = sparse(a_indices, a_values, a_shape, bounded=False), sparse(b_indices, b_values, b_shape, bounded=False)
    indices, first, second, in_both = _aligned(a, b)
    sums = first + second
    return Sparse(indices, sums, a.shape).select(~(in_both & (np.abs(sums) < thresh))).outputs()


@kernel("SparseAddGrad", dtypes=NUMERIC, output_names=("a_val_grad", "b_val_grad"))
def add_gradient(
    backprop_val_grad: Array, a_indices: Index, b_indices: Index, sum_indices: Index
) -> tuple[Array, Array]:
    return values_at(a_indices, sum_indices, backprop_val_grad), values_at(b_indices, sum_indices, backprop_val_grad)


def _register_extreme(op: str, ufunc: np.ufunc) -> None:
    @kernel(op, dtypes=REAL, output_names=OUTPUTS[:2])
    def extreme(
        a_indices: Index, a_values: Array, a_shape: Index, b_indices: Index, b_values: Array, b_shape: Index
    ) -> tuple[Index, Array]:
        a, b = sparse(a_indices, a_values, a_shape, bounded=False), sparse(b_indices, b_values, b_shape, bounded=False)
        indices, first, second, _ = _aligned(a, b)
        return indices, ufunc(first, second)


_register_extreme("SparseSparseMaximum", np.maximum)
_register_extreme("SparseSparseMinimum", np.minimum)


def _divide(x: Array, y: Array) -> Array:
    if x.dtype not in INTEGER:
        return np.true_divide(x, y)
    if not y.all():
        raise InvalidArgument("an integer is divided by zero")
    return divide_toward_zero(x, y)


def _register_with_dense(op: str, function: Callable[[Array, Array], Array]) -> None:
    @kernel(op, dtypes=NUMERIC)
    def with_dense(sp_indices: Index, sp_values: Array, sp_shape: Index, dense: Array) -> Array:
        indices, values, shape = sparse(sp_indices, sp_values, sp_shape)
        if broadcast_shape(dense.shape, shape) != shape:
            raise InvalidArgument(f"the dense shape {dense.shape} does not broadcast to the sparse shape {shape}")
        columns = indices.T[len(shape) - dense.ndim :]
        return function(
            values, dense[tuple(column * (size > 1) for column, size in zip(columns, dense.shape, strict=True))]
        )


_register_with_dense("SparseDenseCwiseAdd", np.add)
_register_with_dense("SparseDenseCwiseMul", np.multiply)
_register_with_dense("SparseDenseCwiseDiv", _divide)


@kernel("SparseTensorDenseAdd", dtypes=NUMERIC)
def add_to_dense(a_indices: Index, a_values: Array, a_shape: Index, b: Array) -> Array:
    indices, values, shape = sparse(a_indices, a_values, a_shape)
    require_shape(b, shape, "the dense tensor")
    total = b[None].copy()
    np.add.at(total, (np.zeros(len(values), np.int64), *indices.T), values)
    return total[0, ...]


def _sums_by_row(rows: AnyArray, columns: AnyArray, values: Array, b: Array, product: Array) -> None:
    order = np.argsort(rows, kind="stable")
    step = max(_ELEMENTS_PER_PASS // b.shape[1], 1)
    for start in range(0, len(order), step):
        chosen = order[start : start + step]
        terms = b.take(columns[chosen], 0)
        terms *= values[chosen, None]
        targets = rows[chosen]
        starts = run_starts(targets[:, None])
        product[targets[starts]] += np.add.reduceat(terms, starts, 0, terms.dtype)


@kernel("SparseTensorDenseMatMul", dtypes=NUMERIC)
def matmul_with_dense(
    a_indices: Index, a_values: Array, a_shape: Index, b: Array, *, adjoint_a: bool = False, adjoint_b: bool = False
) -> Array:
    require_shape(a_shape, (2,), "a_shape")
    require_rank(b, 2, "b")
    indices, values, shape = sparse(a_indices, widened(a_values), a_shape)
    if adjoint_a:
        indices, values, shape = indices[:, ::-1], values.conj(), shape[::-1]
    b = widened(b).T.conj() if adjoint_b else widened(b)
    if shape[1] != len(b):
        raise InvalidArgument(f"a matrix of shape {shape} cannot be multiplied by one of shape {b.shape}")
    product = zeros((shape[0], b.shape[1]), values.dtype)
    if product.size and values.size:
        expect_loop(1, 2 * values.size * b.shape[1])
        is_dense_enough = shape[0] * shape[1] <= min(_DENSE_ADVANTAGE * values.size, _MOST_DENSE_ELEMENTS)
        if is_dense_enough and b.shape[1] >= 8 and b.dtype not in INTEGER and np.isfinite(b).all():
            a = zeros(shape, values.dtype)
            np.add.at(a.reshape(-1), indices[:, 0] * shape[1] + indices[:, 1], values)
            np.matmul(a, b, out=product)
        else:
            _sums_by_row(indices[:, 0], indices[:, 1], values, np.ascontiguousarray(b), product)
    return narrow(product, a_values.dtype)


@kernel("SparseMatMul")
def matmul_of_mostly_zeros(
    a: AnyArray, b: AnyArray, *, transpose_a: bool = False, transpose_b: bool = False
) -> AnyArray:
    """Both are dense: the op's name is only a hint."""
    if a.dtype not in FLOAT or b.dtype not in FLOAT:
        raise InvalidArgument(f"the matrices must hold floats, not {dtype_name(a.dtype)} and {dtype_name(b.dtype)}")
    a, b = a.T if transpose_a else a, b.T if transpose_b else b
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != len(b):
        raise InvalidArgument(f"a tensor of shape {a.shape} cannot be multiplied by one of shape {b.shape}")
    reserve((len(a), b.shape[1]), FLOAT32)
    product: AnyArray = narrow(a, FLOAT32) @ narrow(b, FLOAT32)
    return product


def _reduced(ufunc: np.ufunc, tensor: Sparse, reduction_axes: AnyArray, keep_dims: bool) -> Sparse:
    rank = len(tensor.shape)
    axes = {axis_in(axis, rank) for axis in per_axis(reduction_axes.reshape(-1), "reduction_axes")}
    kept = [axis for axis in range(rank) if keep_dims or axis not in axes]
    indices = tensor.indices[:, kept] * np.array([axis not in axes for axis in kept], np.int64)
    shape = tuple(1 if axis in axes else tensor.shape[axis] for axis in kept)
    indices, values, _ = Sparse(indices, tensor.values, shape).ordered()
    starts = run_starts(indices)
    totals = ufunc.reduceat(widened(values), starts, dtype=sum_dtype(values.dtype))
    return Sparse(indices[starts], narrow(totals, values.dtype), shape)


def _register_reduction(op: str, ufunc: np.ufunc, dtypes: Collection[DType]) -> None:
    @kernel(f"{op}Sparse", dtypes=dtypes, output_names=OUTPUTS)
    def to_sparse(
        input_indices: Index, input_values: Array, input_shape: Index, reduction_axes: Index, *, keep_dims: bool = False
    ) -> SparseOutputs:
        tensor = sparse(input_indices, input_values, input_shape, bounded=False)
        return _reduced(ufunc, tensor, reduction_axes, keep_dims).outputs()

    @kernel(op, dtypes=dtypes)
    def to_dense(
        input_indices: Index, input_values: Array, input_shape: Index, reduction_axes: Index, *, keep_dims: bool = False
    ) -> Array:
        tensor = sparse(input_indices, input_values, input_shape, bounded=False)
        indices, values, shape = _reduced(ufunc, tensor, reduction_axes, keep_dims)
        require_inside(indices, shape)
        dense = zeros(shape, values.dtype)
        if values.size:
            dense[tuple(indices.T)] = values if shape else values[0]
        return dense


_register_reduction("SparseReduceSum", np.add, NUMERIC)
_register_reduction("SparseReduceMax", np.maximum, REAL)


@kernel("SparseSoftmax", dtypes=FLOAT)
def softmax(sp_indices: Index, sp_values: Array, sp_shape: Index) -> Array:
    indices, values, shape = sparse(sp_indices, widened(sp_values), sp_shape, bounded=False).ordered()
    if len(shape) < 2:
        raise InvalidArgument(f"the sparse tensor needs rank 2 or more, but has shape {shape}")
    starts = run_starts(indices[:, :-1])
    lengths = np.diff(starts, append=len(values))
    powers = np.exp(values - np.repeat(np.maximum.reduceat(values, starts), lengths))
    return narrow(powers / np.repeat(np.add.reduceat(powers, starts), lengths), sp_values.dtype)
