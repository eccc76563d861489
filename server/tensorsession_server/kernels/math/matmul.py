"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from tensorsession._protocol.dtypes import DType, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import broadcast_shape, narrow, sum_dtype
from tensorsession_server.kernels.arrays import widened, zeros
from tensorsession_server.kernels.registry import NUMERIC, AnyArray, Array, kernel
from tensorsession_server.kernels.threads import product
from tensorsession_server.kernels.work import LARGE_BYTES, reserve


def multiply_matrices(x: Array, y: Array) -> Array:
    """The products of two stacks of matrices, whose leading dimensions broadcast."""
    if x.shape[-1] != y.shape[-2]:
        raise InvalidArgument(
            f"matrices of shapes {x.shape} and {y.shape}, after any transposing, cannot be multiplied: "
            f"{x.shape[-1]} columns meet {y.shape[-2]} rows"
        )
    batch = x.shape[:-2] if y.ndim == 2 else broadcast_shape(x.shape[:-2], y.shape[:-2])
    if batch is None:
        raise InvalidArgument(f"the batch dimensions of shapes {x.shape} and {y.shape} do not broadcast together")
    shape = (*batch, x.shape[-2], y.shape[-1])
    if not (x.size and y.size):
        return zeros(shape, x.dtype)
    if math.prod(shape) * x.itemsize >= LARGE_BYTES:
        reserve(shape, sum_dtype(x.dtype))
    if y.ndim == 2 and x.ndim > 2:  # one large product is faster than many small ones
        rows = widened(x).reshape(-1, x.shape[-1])
        return narrow(product(rows, widened(y), (len(rows), shape[-1])), x.dtype).reshape(shape)
    return narrow(product(widened(x), widened(y), shape), x.dtype)


@kernel("MatMul", dtypes=NUMERIC)
def matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    if a.ndim != 2 or b.ndim != 2:
        raise InvalidArgument(f"both inputs must be matrices, but they have shapes {a.shape} and {b.shape}")
    return multiply_matrices(a.T if transpose_a else a, b.T if transpose_b else b)


@kernel("BatchMatMulV2", dtypes=NUMERIC)
def batch_matmul(x: Array, y: Array, *, adj_x: bool = False, adj_y: bool = False) -> Array:
    if x.ndim < 2 or y.ndim < 2:
        raise InvalidArgument(f"both inputs need rank 2 or more, but they have shapes {x.shape} and {y.shape}")
    return multiply_matrices(x.mT.conjugate() if adj_x else x, y.mT.conjugate() if adj_y else y)


@kernel("BatchMatMul", dtypes=NUMERIC)
def batch_matmul_of_equal_batches(x: Array, y: Array, *, adj_x: bool = False, adj_y: bool = False) -> Array:
    if x.shape[:-2] != y.shape[:-2]:
        raise InvalidArgument(f"the batch dimensions of shapes {x.shape} and {y.shape} differ")
    return batch_matmul(x, y, adj_x=adj_x, adj_y=adj_y)


@kernel("BatchMatMulV3")
def batch_matmul_of_mixed_types(
    x: AnyArray, y: AnyArray, *, Tout: DType | None = None, adj_x: bool = False, adj_y: bool = False
) -> Array:
    dtype = x.dtype if Tout is None else Tout
    for operand in (x, y):
        if dtype not in NUMERIC or operand.dtype not in NUMERIC or not np.can_cast(operand.dtype, dtype, "same_kind"):
            raise InvalidArgument(f"a product of {dtype_name(operand.dtype)} cannot be made in {dtype_name(dtype)}")
    return batch_matmul(narrow(x, dtype), narrow(y, dtype), adj_x=adj_x, adj_y=adj_y)


@kernel("NumpyMatMul", dtypes=NUMERIC)
def numpy_matmul(x: Array, y: Array) -> Array:
    """Not one of TensorFlow's ops: the `@` of NumPy, where a vector is a row on the left and a column on the right."""
    if x.ndim > 1 and y.ndim > 1:
        return multiply_matrices(x, y)
    if not (x.ndim and y.ndim) or x.shape[-1] != y.shape[-min(y.ndim, 2)]:
        raise InvalidArgument(f"tensors of shapes {x.shape} and {y.shape} have no matrix product")
    product = multiply_matrices(x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y)
    return product.squeeze(tuple(axis for axis, operand in ((-2, x), (-1, y)) if operand.ndim == 1))
