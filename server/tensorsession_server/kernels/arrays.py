"""What the array and neural-network kernels share: reading small operands, and allocating results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import Array, DType, dtype_name
from tensorsession._protocol.tensors import MAX_RANK
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.registry import HALF, INDEX
from tensorsession_server.kernels.work import LARGE_BYTES, reserve, reserve_bytes
from tensorsession_server.resources import elements

INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

_MOST_BYTES = 2**63 - 1
# A step of a Python loop over NumPy calls takes about as long as work on this many elements.
_ELEMENTS_PER_CALL = 8192


def require_rank(array: Array, rank: int, name: str) -> None:
    if array.ndim != rank:
        raise InvalidArgument(f"{name} needs rank {rank}, but has shape {array.shape}")


def require_min_rank(array: Array, rank: int, name: str) -> None:
    if array.ndim < rank:
        raise InvalidArgument(f"{name} needs rank {rank} or more, but has shape {array.shape}")


def require_shape(array: Array, shape: tuple[int, ...], name: str) -> None:
    if array.shape != shape:
        raise InvalidArgument(f"{name} needs shape {shape}, but has shape {array.shape}")


def require_integers(array: Array, name: str) -> None:
    if array.dtype.kind not in "iu":
        raise InvalidArgument(f"{name} must hold integers, not {dtype_name(array.dtype)}")


def require_one_dtype(arrays: Sequence[Array], name: str) -> None:
    for array in arrays:
        if array.dtype != arrays[0].dtype:
            raise InvalidArgument(
                f"{name} must have one dtype, but have {dtype_name(arrays[0].dtype)} and {dtype_name(array.dtype)}"
            )


def require_index_dtype(dtype: DType, name: str) -> None:
    if dtype not in INDEX:
        raise InvalidArgument(f"{name} must be int32 or int64, not {dtype_name(dtype)}")


def scalar_int(array: Array, name: str) -> int:
    require_rank(array, 0, name)
    return int(array)


def sole_int(array: Array, name: str) -> int:
    """For the operands that TensorFlow takes as a scalar or as any tensor of one element."""
    if array.size != 1:
        raise InvalidArgument(f"{name} must be one number, but has shape {array.shape}")
    return int(array.item())


def int_list(tensor: Array, what: str) -> list[int]:
    if tensor.ndim != 1:
        raise InvalidArgument(f"{what} must be a vector, but has shape {tensor.shape}")
    numbers: list[int] = tensor.tolist()
    return numbers


def per_axis(array: Array, name: str) -> list[int]:
    """A vector with a number for each axis of some tensor, and so short enough to show in a message."""
    if array.ndim != 1 or len(array) > MAX_RANK:
        raise InvalidArgument(f"{name} must be a vector of at most {MAX_RANK} numbers, but has shape {array.shape}")
    numbers: list[int] = array.tolist()
    return numbers


def shape_operand(array: Array, name: str) -> tuple[int, ...]:
    """A shape that is given as a vector of sizes."""
    shape = tuple(per_axis(array, name))
    if shape and min(shape) < 0:
        raise InvalidArgument(f"{name} must have no negative size, but is {shape}")
    return shape


def axis_in(axis: int, rank: int, name: str = "axis") -> int:
    """`axis`, counted from the front."""
    if not -rank <= axis < rank:
        raise InvalidArgument(f"{name} is {axis}, but must be in [{-rank}, {rank})")
    return axis + rank if axis < 0 else axis


def along(axis: int, *index: object) -> Any:
    """The NumPy index that applies `index` from `axis` on. It gives an array, even where that has rank 0."""
    return (slice(None),) * axis + index + (...,)


def expect_loop(steps: int, size: int) -> None:
    """Leaves the event loop if a kernel is to make many passes, each over `size` elements, on small inputs."""
    if steps * (size + _ELEMENTS_PER_CALL) >= 4 * LARGE_BYTES:
        reserve_bytes(LARGE_BYTES)


def reserve_result(shape: Sequence[int], dtype: DType) -> None:
    """`reserve`, which also refuses a shape that has no elements but is too large for NumPy to index."""
    reserve(shape, dtype)
    if 0 in shape:
        extent = dtype.itemsize
        for size in shape:
            extent *= size or 1
        if extent > _MOST_BYTES:
            raise InvalidArgument(f"shape {tuple(shape)} is too large to index, though it has no elements")


def empty(shape: Sequence[int], dtype: DType) -> Array:
    """A new array, every element of which the caller must set."""
    reserve_result(shape, dtype)
    return np.empty(shape, dtype)


def zeros(shape: Sequence[int], dtype: DType) -> Array:
    reserve_result(shape, dtype)
    return elements.zeros(shape, dtype)


def full(shape: Sequence[int], value: Array) -> Array:
    """A new array that holds `value`, broadcast."""
    result = empty(shape, value.dtype)
    result[...] = value
    return result


def reshaped(array: Array, shape: Sequence[int]) -> Array:
    """`array` in a shape of the same size, which may have a rank or an extent beyond NumPy's."""
    try:
        return array.reshape(shape)
    except ValueError:
        reserve_result(shape, array.dtype)
        raise


def widened(array: Array) -> Array:
    """`array` in a dtype that is fit for sums: float32 in place of float16 and bfloat16."""
    if array.dtype not in HALF:
        return array
    reserve(array.shape, FLOAT32)
    return array.astype(FLOAT32)
