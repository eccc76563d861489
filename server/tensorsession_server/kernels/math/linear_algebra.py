"""Factorizations and solves, each over a stack of matrices."""

from __future__ import annotations

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import require_min_rank, zeros
from tensorsession_server.kernels.registry import HALF, INEXACT, Array, kernel
from tensorsession_server.kernels.work import reserve

_LAPACK = INEXACT - HALF


def _require_square(matrix: Array) -> None:
    require_min_rank(matrix, 2, "the matrix")
    if matrix.shape[-1] != matrix.shape[-2]:
        raise InvalidArgument(f"the matrix must be square, but has shape {matrix.shape}")


def _solve(matrix: Array, right: Array, adjoint: bool) -> Array:
    require_min_rank(right, 2, "the right side")
    if right.shape[-2] != matrix.shape[-1]:
        raise InvalidArgument(f"a matrix of shape {matrix.shape} cannot solve a right side of shape {right.shape}")
    shape = (*np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2]), *right.shape[-2:])
    if 0 in shape:
        return zeros(shape, right.dtype)
    reserve(shape, np.result_type(right.dtype, np.float64))  # NumPy works in double precision
    try:
        return np.linalg.solve(matrix.conj().mT if adjoint else matrix, right)
    except np.linalg.LinAlgError:
        raise InvalidArgument("the matrix is not invertible") from None


@kernel("MatrixSolve", dtypes=_LAPACK)
def matrix_solve(matrix: Array, rhs: Array, *, adjoint: bool = False) -> Array:
    _require_square(matrix)
    if matrix.shape[:-2] != rhs.shape[:-2]:
        raise InvalidArgument(f"the batch dimensions of shapes {matrix.shape} and {rhs.shape} differ")
    return _solve(matrix, rhs, adjoint)


@kernel("MatrixTriangularSolve", dtypes=_LAPACK)
def matrix_triangular_solve(matrix: Array, rhs: Array, *, lower: bool = True, adjoint: bool = False) -> Array:
    _require_square(matrix)
    if not matrix.size:  # `tril` would make a mask of its last two sizes, which may be huge
        return _solve(matrix, rhs, adjoint)
    return _solve(np.tril(matrix) if lower else np.triu(matrix), rhs, adjoint)


@kernel("MatrixInverse", dtypes=_LAPACK)
def matrix_inverse(matrix: Array, *, adjoint: bool = False) -> Array:
    _require_square(matrix)
    return _solve(matrix, np.eye(matrix.shape[-1], dtype=matrix.dtype), adjoint) if matrix.size else matrix


@kernel("MatrixDeterminant", dtypes=_LAPACK)
def matrix_determinant(matrix: Array) -> Array:
    _require_square(matrix)
    if not matrix.size:
        return zeros(matrix.shape[:-2], matrix.dtype) + 1
    return np.asarray(np.linalg.det(matrix))


@kernel("Qr", dtypes=_LAPACK, output_names=("q", "r"))
def qr(matrix: Array, *, full_matrices: bool = False) -> tuple[Array, Array]:
    require_min_rank(matrix, 2, "the matrix")
    *batch, rows, columns = matrix.shape
    inner = rows if full_matrices else min(rows, columns)
    if not matrix.size:
        q = zeros((*batch, rows, inner), matrix.dtype)
        if q.size:
            q[..., range(inner), range(inner)] = 1
        return q, zeros((*batch, inner, columns), matrix.dtype)
    reserve((*batch, rows, inner), np.result_type(matrix.dtype, np.float64))
    q, r = np.linalg.qr(matrix, "complete" if full_matrices else "reduced")
    return q, r
