"""What the kernels of linear algebra share. Each works on a stack of matrices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import FLOAT64, expect_loop, require_min_rank, zeros
from tensorsession_server.kernels.registry import HALF, INEXACT, Array, DType
from tensorsession_server.kernels.work import reserve

LAPACK = INEXACT - HALF
# A result, and the copies and the workspace of LAPACK.
_COPIES = 4


def require_square(matrix: Array) -> None:
    require_min_rank(matrix, 2, "the matrix")
    if matrix.shape[-1] != matrix.shape[-2]:
        raise InvalidArgument(f"the matrix must be square, but has shape {matrix.shape}")


def require_right_side(matrix: Array, right: Array, rows: int, *, broadcast: bool = False) -> None:
    require_min_rank(right, 2, "the right side")
    if right.shape[-2] != rows or not (broadcast or matrix.shape[:-2] == right.shape[:-2]):
        raise InvalidArgument(f"a matrix of shape {matrix.shape} does not go with a right side of shape {right.shape}")


def double(dtype: DType) -> DType:
    """NumPy's linear algebra works in double precision, whatever it is given."""
    return np.result_type(dtype, FLOAT64)


def expect_factorization(shape: Sequence[int], dtype: DType) -> None:
    """Reserves its scratch space, and leaves the event loop if its cubic cost is too high."""
    reserve((_COPIES, *shape), double(dtype))
    expect_loop(min(shape[-2:]), int(np.prod(shape)))


def adjoint_of(matrix: Array) -> Array:
    return matrix.conj().mT


def identities(shape: Sequence[int], dtype: DType) -> Array:
    result = zeros(shape, dtype)
    if result.size:
        diagonal = np.arange(min(shape[-2:]))
        result[..., diagonal, diagonal] = 1
    return result
