"""Rules that the math kernels share: broadcasting, the precision of sums, and integer division."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tensorsession._protocol.dtypes import DType
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import FLOAT32, FLOAT64, reserve_result
from tensorsession_server.kernels.registry import HALF, Array

# Below this many elements, NumPy's plain way is the quickest.
_MANY = 2048
# BLAS adds in order, so its sums are kept this short. NumPy adds in pairs, but only along the last axis.
_MOST_TERMS = 4096
_ONES = {dtype: np.frombuffer(np.ones(_MOST_TERMS, dtype).tobytes(), dtype) for dtype in (FLOAT32, FLOAT64)}
_INDICES_AT_ONCE = 32768


def sum_dtype(dtype: DType) -> DType:
    """The dtype to compute in. Sums in 16-bit floats stall: a thousand bfloat16 ones add up to 256."""
    return FLOAT32 if dtype in HALF else dtype


@functools.cache
def float_format(dtype: DType) -> np.finfo[Any]:
    """`np.finfo`, for bfloat16 too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]


def narrow(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else x.astype(dtype)


def sum_over(x: Array, axes: Sequence[int]) -> Any:
    """The sum in `x`'s dtype. Over adjacent axes, a product with ones is up to ten times as quick as NumPy's sum."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    summed = sorted(axis for axis in axes if x.shape[axis] != 1)
    if not summed:
        return x.reshape(kept)
    if x.size >= _MANY and x.dtype in _ONES and math.prod(kept) > 1:
        first, stop = summed[0], summed[-1] + 1
        before, terms, after = (math.prod(part) for part in (x.shape[:first], x.shape[first:stop], x.shape[stop:]))
        if before * after == math.prod(kept):
            if terms <= _MOST_TERMS and after == 1:
                return np.matmul(x.reshape(before, terms), _ONES[x.dtype][:terms, None]).reshape(kept)
            if terms <= _MOST_TERMS:
                return np.matmul(_ONES[x.dtype][None, :terms], x.reshape(before, terms, after)).reshape(kept)
            if len(summed) > 1 and after > 1:
                return sum_over(sum_over(x, [first]).reshape(before, -1, after), [1]).reshape(kept)
    return np.add.reduce(x, tuple(axes), x.dtype)


def choose(condition: Array, then: Array, otherwise: Array) -> Array:
    """`np.where`, which branches on each element. On many, masking their bits is several times as quick."""
    if condition.size < _MANY or condition.size < then.size or then.dtype.kind not in "fiu":
        return np.where(condition, then, otherwise)
    bits = np.dtype(f"u{then.itemsize}")
    chosen: Array = (then.view(bits) ^ otherwise.view(bits)) * condition ^ otherwise.view(bits)
    return chosen.view(then.dtype)


def combine_rows(combine: np.ufunc, target: Array, rows: Array, updates: Array) -> None:
    """`combine.at(target, rows, updates)`, which is several times as quick on the elements of a vector."""
    width = math.prod(target.shape[1:])
    if target.ndim == 1 or not (target.flags.c_contiguous and 0 < width <= _INDICES_AT_ONCE):
        combine.at(target, rows, updates)
        return
    elements, columns, count = target.reshape(-1), np.arange(width), _INDICES_AT_ONCE // width
    for start in range(0, len(rows), count):
        places = rows[start : start + count, None].astype(np.intp) * width + columns
        combine.at(elements, places.reshape(-1), updates[start : start + count].reshape(-1))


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
