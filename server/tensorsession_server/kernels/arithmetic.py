"""Rules that the math kernels share: broadcasting, the precision of sums, and integer division."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tensorsession._protocol.dtypes import DType
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import FLOAT32, reserve_result
from tensorsession_server.kernels.registry import HALF, Array


def sum_dtype(dtype: DType) -> DType:
    """The dtype to compute in. Sums in 16-bit floats stall: a thousand bfloat16 ones add up to 256."""
    return FLOAT32 if dtype in HALF else dtype


def float_format(dtype: DType) -> np.finfo[Any]:
    """`np.finfo`, for bfloat16 too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]


def narrow(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else x.astype(dtype)


def broadcast_shape(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that both broadcast to, if there is one."""
    longer, shorter = (first, second) if len(first) >= len(second) else (second, first)
    shape = list(longer)
    for axis, size in enumerate(shorter, len(longer) - len(shorter)):
        if shape[axis] == 1:
            shape[axis] = size
        elif size != 1 and size != shape[axis]:
            return None
    return tuple(shape)


def reserve_broadcast(first: tuple[int, ...], second: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    """The shape that both broadcast to, with room reserved for a result that is larger than either."""
    shape = broadcast_shape(first, second)
    if shape is None:
        raise InvalidArgument(f"the shapes {first} and {second} do not broadcast together")
    if shape != first and shape != second:
        reserve_result(shape, dtype)
    return shape


def require_same_shape(**tensors: Array) -> None:
    (first_name, first), *others = tensors.items()
    for name, other in others:
        if other.shape != first.shape:
            raise InvalidArgument(f"{first_name} has shape {first.shape}, but {name} has shape {other.shape}")


def divide_toward_zero(x: Array, y: Array) -> Array:
    """Integer division as in C."""
    quotient: Array = np.floor_divide(x - np.fmod(x, y), y)
    return quotient


def join_parts(real: Array, imaginary: Array) -> Array:
    """Complex numbers. Adding `1j * imaginary` would turn an infinite part into NaN."""
    dtype = np.result_type(real, np.complex64)
    result = np.empty(reserve_broadcast(real.shape, imaginary.shape, dtype), dtype)
    result.real, result.imag = real, imaginary
    return result
