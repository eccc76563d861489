"""Solves, inverses and determinants."""

from __future__ import annotations

import numpy as np

from tensorsession.errors import FailedPrecondition, InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow, require_same_shape, reserve_broadcast
from tensorsession_server.kernels.arrays import (
    expect_loop,
    require_min_rank,
    require_rank,
    require_shape,
    widened,
    zeros,
)
from tensorsession_server.kernels.math.matrices import (
    LAPACK,
    adjoint_of,
    double,
    expect_factorization,
    require_right_side,
    require_square,
)
from tensorsession_server.kernels.registry import REAL, AnyArray, Array, kernel

# A larger triangle is cut in two, which leaves most of the work to matrix products.
_LARGEST_TRIANGLE = 48


def _solve(matrix: Array, right: Array) -> Array:
    try:
        return np.linalg.solve(matrix, right)
    except np.linalg.LinAlgError:
        raise InvalidArgument("the matrix is not invertible") from None


@kernel("MatrixSolve", dtypes=LAPACK)
def matrix_solve(matrix: Array, rhs: Array, *, adjoint: bool = False) -> Array:
    require_square(matrix)
    require_right_side(matrix, rhs, matrix.shape[-1])
    if not rhs.size:
        return rhs
    expect_factorization((*rhs.shape[:-1], matrix.shape[-1] + rhs.shape[-1]), rhs.dtype)
    return _solve(adjoint_of(matrix) if adjoint else matrix, rhs)


def _substitute_back(upper: Array, values: Array) -> None:
    """Turns a right side into the solution, in place. It reads only the upper triangle."""
    size = upper.shape[-1]
    if size == 1:
        values /= upper
    elif size <= _LARGEST_TRIANGLE and np.diagonal(upper, axis1=-2, axis2=-1).all():
        values[...] = _solve(np.triu(upper), values)  # it finds no rows to exchange
    else:
        half = size // 2
        _substitute_back(upper[..., half:, half:], values[..., half:, :])
        values[..., :half, :] -= upper[..., :half, half:] @ values[..., half:, :]
        _substitute_back(upper[..., :half, :half], values[..., :half, :])


@kernel("MatrixTriangularSolve", dtypes=LAPACK)
def matrix_triangular_solve(matrix: Array, rhs: Array, *, lower: bool = True, adjoint: bool = False) -> Array:
    require_square(matrix)
    require_right_side(matrix, rhs, matrix.shape[-1], broadcast=True)
    values = zeros((*reserve_broadcast(matrix.shape[:-2], rhs.shape[:-2], rhs.dtype), *rhs.shape[-2:]), rhs.dtype)
    if not values.size:
        return values
    expect_factorization((*values.shape[:-1], values.shape[-1] + min(matrix.shape[-1], _LARGEST_TRIANGLE)), rhs.dtype)
    if adjoint:
        matrix, lower = adjoint_of(matrix), not lower
    # A lower triangle is an upper one with its rows and columns in reverse.
    order = slice(None, None, -1 if lower else 1)
    values[...] = rhs[..., order, :]
    _substitute_back(np.ascontiguousarray(matrix[..., order, order]), values)
    return np.ascontiguousarray(values[..., order, :])


@kernel("BandedTriangularSolve", dtypes=LAPACK)
def banded_triangular_solve(bands: Array, rhs: Array, *, lower: bool = True, adjoint: bool = False) -> Array:
    require_min_rank(bands, 2, "the bands")
    *batch, count, size = bands.shape
    if not bands.size or count > size:
        raise InvalidArgument(
            f"a matrix of size {size} needs from 1 to {size} bands, but they have shape {bands.shape}"
        )
    matrix = zeros((*batch, size, size), bands.dtype)
    expect_loop(count, matrix.size // size)
    for distance in range(count):
        near, far = np.arange(size - distance), np.arange(distance, size)
        if lower:
            matrix[..., far, near] = bands[..., distance, distance:]
        else:
            matrix[..., near, far] = bands[..., count - 1 - distance, : size - distance]
    return matrix_triangular_solve(matrix, rhs, lower=lower, adjoint=adjoint)


@kernel("MatrixSolveLs", dtypes=LAPACK)
def least_squares(matrix: Array, rhs: Array, l2_regularizer: AnyArray, *, fast: bool = True) -> Array:
    require_min_rank(matrix, 2, "the matrix")
    *batch, rows, columns = matrix.shape
    require_right_side(matrix, rhs, rows)
    require_rank(l2_regularizer, 0, "l2_regularizer")
    if l2_regularizer.dtype != np.float64 or not l2_regularizer >= 0:
        raise InvalidArgument("l2_regularizer must be a float64 that is not negative")
    result = zeros((*batch, columns, rhs.shape[-1]), rhs.dtype)
    if not matrix.size or not rhs.size:
        return result
    expect_factorization((*batch, rows, columns + rhs.shape[-1]), rhs.dtype)
    matrix, rhs = narrow(matrix, double(rhs.dtype)), narrow(rhs, double(rhs.dtype))
    if not fast:
        finite = np.isfinite(matrix).all((-2, -1), keepdims=True)
        negligible = float(np.finfo(result.dtype).eps) * min(rows, columns)
        result[...] = np.where(finite, np.linalg.pinv(np.where(finite, matrix, 0), negligible) @ rhs, np.nan)
        return result
    turned = adjoint_of(matrix)
    gram = (turned @ matrix if rows >= columns else matrix @ turned) + l2_regularizer * np.eye(min(rows, columns))
    try:
        np.linalg.cholesky(gram)
        result[...] = np.linalg.solve(gram, turned @ rhs) if rows >= columns else turned @ np.linalg.solve(gram, rhs)
    except np.linalg.LinAlgError:
        raise InvalidArgument("the matrix lacks full rank; set fast=False, or raise l2_regularizer") from None
    return result


@kernel("TridiagonalSolve", dtypes=LAPACK)
def tridiagonal_solve(
    diagonals: Array, rhs: Array, *, partial_pivoting: bool = True, perturb_singular: bool = False
) -> Array:
    """Gaussian elimination. A singular system gives NaN, as in TensorFlow."""
    if diagonals.ndim < 2 or diagonals.shape[-2] != 3:
        raise InvalidArgument(f"diagonals needs shape (..., 3, size), but has shape {diagonals.shape}")
    size = diagonals.shape[-1]
    require_right_side(diagonals, rhs, size)
    if perturb_singular and not partial_pivoting:
        raise InvalidArgument("perturb_singular needs partial_pivoting")
    if not rhs.size:
        return rhs
    # Each row: three coefficients from its first that is not zero, then its right sides.
    rows = zeros((size + 2, *rhs.shape[:-2], 3 + rhs.shape[-1]), rhs.dtype)
    expect_loop(16 * size, rows[0].size)
    rows[:size, ..., :3], rows[:size, ..., 3:] = np.moveaxis(diagonals[..., ::-1, :], -1, 0), np.moveaxis(rhs, -2, 0)
    rows[size - 1, ..., 2] = 0
    for at in range(size):
        rows[at, ..., :2] = rows[at, ..., 1:3]
        rows[at, ..., 2] = 0
        if at + 1 < size:
            pair = rows[at : at + 2]
            if partial_pivoting:
                pair[...] = np.where(np.abs(pair[1, ..., :1]) > np.abs(pair[0, ..., :1]), pair[::-1], pair)
            pair[1] -= np.where(pair[1, ..., :1] == 0, 0, pair[1, ..., :1] / pair[0, ..., :1]) * pair[0]
    pivots, values = rows[:size, ..., :1], rows[..., 3:]
    if perturb_singular:
        least = np.finfo(rhs.dtype).eps * np.abs(rows[..., :3]).max((0, -1))[..., None]
        pivots = np.where(np.abs(pivots) < least, least, pivots)
    for at in reversed(range(size)):
        known = rows[at, ..., 1:2] * values[at + 1] + rows[at, ..., 2:3] * values[at + 2]
        values[at] = (values[at] - known) / pivots[at]
    return np.moveaxis(np.where(pivots.all(0), values[:size], np.nan), 0, -2)


@kernel("TridiagonalMatMul", dtypes=LAPACK)
def tridiagonal_matmul(superdiag: Array, maindiag: Array, subdiag: Array, rhs: Array) -> Array:
    require_min_rank(rhs, 2, "rhs")
    require_same_shape(maindiag=maindiag, superdiag=superdiag, subdiag=subdiag)
    require_shape(maindiag, (*rhs.shape[:-2], 1, rhs.shape[-2]), "maindiag")
    product: Array = maindiag.mT * rhs
    product[..., :-1, :] += superdiag.mT[..., :-1, :] * rhs[..., 1:, :]
    product[..., 1:, :] += subdiag.mT[..., 1:, :] * rhs[..., :-1, :]
    return product


@kernel("MatrixInverse", dtypes=LAPACK)
def matrix_inverse(matrix: Array, *, adjoint: bool = False) -> Array:
    require_square(matrix)
    if not matrix.size:
        return matrix
    expect_factorization(matrix.shape, matrix.dtype)
    return _solve(adjoint_of(matrix) if adjoint else matrix, np.eye(matrix.shape[-1], dtype=matrix.dtype))


@kernel("MatrixDeterminant", dtypes=LAPACK)
def matrix_determinant(matrix: Array) -> Array:
    require_square(matrix)
    if not matrix.size:
        return zeros(matrix.shape[:-2], matrix.dtype) + 1
    expect_factorization(matrix.shape, matrix.dtype)
    return np.asarray(np.linalg.det(matrix))


@kernel("LogMatrixDeterminant", dtypes=LAPACK, output_names=("sign", "log_abs_determinant"))
def log_determinant(matrix: Array) -> tuple[Array, Array]:
    require_square(matrix)
    if not matrix.size:
        logarithm = zeros(matrix.shape[:-2], matrix.dtype)
        return logarithm + 1, logarithm
    expect_factorization(matrix.shape, matrix.dtype)
    sign, logarithm = np.linalg.slogdet(matrix)
    return sign, logarithm.astype(matrix.dtype)


@kernel("Cross", dtypes=REAL)
def cross(a: Array, b: Array) -> Array:
    require_same_shape(a=a, b=b)
    if a.shape[-1:] != (3,):
        raise FailedPrecondition(f"the last axis needs size 3, but a and b have shape {a.shape}")
    return narrow(np.cross(widened(a), widened(b)), a.dtype)
