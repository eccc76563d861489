"""Cholesky, LU, QR, singular values and eigenvalues, and the functions of a matrix that are built on them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow
from tensorsession_server.kernels.arrays import INT32, expect_loop, require_index_dtype, require_min_rank, zeros
from tensorsession_server.kernels.math import signs
from tensorsession_server.kernels.math.matrices import (
    LAPACK,
    adjoint_of,
    double,
    expect_factorization,
    identities,
    require_square,
)
from tensorsession_server.kernels.registry import COMPLEX, Array, DType, kernel

# Eigenvectors that are nearer than this to being dependent would lose half of a double's digits.
_WORST_CONDITION = 1e7
_MOST_ITERATIONS = 100


def _each_or_nan(function: Callable[[Array], Array], matrices: Array, calls: int) -> Array:
    """`function` of each matrix, or NaN where it fails. It makes about so many NumPy calls."""
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    expect_loop(calls * len(stack), stack[0].size)
    results = np.full_like(stack, np.nan)
    for at, matrix in enumerate(stack):
        with contextlib.suppress(np.linalg.LinAlgError):
            results[at] = function(matrix)
    return results.reshape(matrices.shape)


def _finite_only(matrices: Array) -> tuple[Array, Array]:
    """LAPACK may never end on an infinity, so such a matrix becomes zeros. Also gives a mask of those."""
    spoiled = np.asarray(~np.isfinite(matrices).all((-2, -1)))
    return np.where(spoiled[..., None, None], 0, matrices) if spoiled.any() else matrices, spoiled


@kernel("Cholesky", dtypes=LAPACK)
def cholesky(matrix: Array) -> Array:
    require_square(matrix)
    if not matrix.size:
        return matrix
    expect_factorization(matrix.shape, matrix.dtype)
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return np.tril(_each_or_nan(np.linalg.cholesky, matrix, calls=4))


@kernel("Lu", dtypes=LAPACK, output_names=("lu", "p"))
def lu(matrix: Array, *, output_idx_type: DType = INT32) -> tuple[Array, Array]:
    """Crout's method with partial pivoting, since NumPy keeps its own factors to itself."""
    require_square(matrix)
    require_index_dtype(output_idx_type, "output_idx_type")
    if not matrix.size:
        return matrix, zeros(matrix.shape[:-1], output_idx_type)
    expect_factorization(matrix.shape, matrix.dtype)
    size = matrix.shape[-1]
    factors = matrix.reshape(-1, size, size).copy()
    each = np.arange(len(factors))
    order = np.tile(np.arange(size, dtype=output_idx_type), (len(factors), 1))
    for at in range(size):
        here, rest = slice(at, at + 1), slice(at + 1, None)
        factors[:, at:, here] -= factors[:, at:, :at] @ factors[:, :at, here]
        pivots = at + np.abs(factors[:, at:, at]).argmax(1)
        for rows in (factors, order):
            rows[each, pivots], rows[:, at] = rows[:, at].copy(), rows[each, pivots]
        if not factors[:, at, at].all():
            raise InvalidArgument("the matrix is not invertible")
        factors[:, here, rest] -= factors[:, here, :at] @ factors[:, :at, rest]
        factors[:, rest, here] /= factors[:, here, here]
    return factors.reshape(matrix.shape), order.reshape(matrix.shape[:-1])


@kernel("Qr", dtypes=LAPACK, output_names=("q", "r"))
def qr(matrix: Array, *, full_matrices: bool = False) -> tuple[Array, Array]:
    require_min_rank(matrix, 2, "the matrix")
    *batch, rows, columns = matrix.shape
    inner = rows if full_matrices else min(rows, columns)
    if not matrix.size:
        return identities((*batch, rows, inner), matrix.dtype), zeros((*batch, inner, columns), matrix.dtype)
    expect_factorization((*batch, rows, max(inner, columns)), matrix.dtype)
    q, r = np.linalg.qr(matrix, "complete" if full_matrices else "reduced")
    return q, r


@kernel("Svd", dtypes=LAPACK, output_names=("s", "u", "v"))
def svd(matrix: Array, *, compute_uv: bool = True, full_matrices: bool = False) -> tuple[Array, Array, Array]:
    require_min_rank(matrix, 2, "the matrix")
    *batch, rows, columns = matrix.shape
    rank, unused = min(rows, columns), np.zeros(0, matrix.dtype)
    shapes = [(*batch, size, size if full_matrices else rank) for size in (rows, columns)]
    if not matrix.size:
        u, v = (identities(shape, matrix.dtype) if compute_uv else unused for shape in shapes)
        return zeros((*batch, rank), matrix.dtype), u, v
    for shape in shapes if compute_uv else [matrix.shape]:
        expect_factorization(shape, matrix.dtype)
    matrix, spoiled = _finite_only(matrix)
    if compute_uv:
        u, values, turned = np.linalg.svd(matrix, full_matrices)
        v = adjoint_of(turned)
        signs.turn_singular_vectors(matrix, u, v)
        u[spoiled] = v[spoiled] = np.nan
    else:
        u, values, v = unused, np.linalg.svd(matrix, compute_uv=False), unused
    values[spoiled] = np.nan
    return narrow(values, matrix.dtype), u, v


def _require_finite(matrix: Array) -> None:
    if not np.isfinite(matrix).all():
        raise InvalidArgument("the matrix holds a NaN or an infinity, so it has no eigenvalues")


@kernel("SelfAdjointEigV2", dtypes=LAPACK, output_names=("e", "v"))
def self_adjoint_eig(matrix: Array, *, compute_v: bool = True) -> tuple[Array, Array]:
    require_square(matrix)
    unused = np.zeros(0, matrix.dtype)
    if not matrix.size:
        return zeros(matrix.shape[:-1], matrix.dtype), matrix if compute_v else unused
    expect_factorization(matrix.shape, matrix.dtype)
    matrix = np.tril(matrix)
    _require_finite(matrix)
    values, vectors = np.linalg.eigh(matrix) if compute_v else (np.linalg.eigvalsh(matrix), unused)
    if compute_v:
        signs.turn_eigenvectors(matrix, vectors)
    return narrow(values, matrix.dtype), vectors


@kernel("Eig", dtypes=LAPACK, output_names=("e", "v"))
def eig(matrix: Array, *, compute_v: bool = True) -> tuple[Array, Array]:
    """As in TensorFlow, the eigenvalues of a complex matrix rise in magnitude, and those of a real one are unsorted."""
    require_square(matrix)
    dtype = np.result_type(matrix.dtype, np.complex64)
    unused = np.zeros(0, dtype)
    if not matrix.size:
        return zeros(matrix.shape[:-1], dtype), zeros(matrix.shape, dtype) if compute_v else unused
    expect_factorization(matrix.shape, dtype)
    _require_finite(matrix)
    values, vectors = np.linalg.eig(matrix) if compute_v else (np.linalg.eigvals(matrix), unused)
    if matrix.dtype in COMPLEX:
        order = np.abs(values).argsort(kind="stable")
        values = np.take_along_axis(values, order, -1)
        vectors = np.take_along_axis(vectors, order[..., None, :], -1) if compute_v else unused
    return narrow(values, dtype), narrow(vectors, dtype)


def _square_root(matrix: Array) -> Array:
    matrix = narrow(matrix, double(matrix.dtype))
    values, vectors = np.linalg.eig(matrix)
    is_real = matrix.dtype not in COMPLEX
    if is_real and ((values.imag == 0) & (values.real < 0)).any():
        raise np.linalg.LinAlgError
    if np.linalg.cond(vectors) < _WORST_CONDITION:
        root: Array = (vectors * np.sqrt(values)) @ np.linalg.inv(vectors)
        return root.real if is_real else root
    root, inverse = matrix, np.eye(len(matrix))
    for _ in range(_MOST_ITERATIONS):  # of Denman and Beavers
        before = root
        root, inverse = (root + np.linalg.inv(inverse)) / 2, (inverse + np.linalg.inv(root)) / 2
        if np.abs(root - before).max() <= 1e-12 * np.abs(root).max():
            return np.asarray(root)
    raise np.linalg.LinAlgError


def _logarithm(matrix: Array) -> Array:
    """Takes square roots until the matrix is near the identity, where the series of log(1 + x) is quick."""
    identity = np.eye(len(matrix))
    for roots in range(_MOST_ITERATIONS):
        excess = matrix - identity
        if np.linalg.norm(excess, 1) < 0.25:
            total: Array = np.zeros_like(excess)
            for order in range(26, 0, -1):
                total = excess @ (identity / order - total)
            return total * 2.0**roots
        matrix = _square_root(matrix)
    raise np.linalg.LinAlgError


def _register(op: str, function: Callable[[Array], Array], dtypes: frozenset[DType], calls: int) -> None:
    @kernel(op, dtypes=dtypes)
    def apply(matrix: Array) -> Array:
        require_square(matrix)
        if not matrix.size:
            return matrix
        expect_factorization((2, *matrix.shape), matrix.dtype)
        return _each_or_nan(function, matrix, calls)


_register("MatrixSquareRoot", _square_root, LAPACK, calls=64)
_register("MatrixLogarithm", _logarithm, COMPLEX, calls=256)
