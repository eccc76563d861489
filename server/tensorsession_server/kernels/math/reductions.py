"""Reductions and running totals along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import DType, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import divide_toward_zero, narrow, sum_dtype, sum_over
from tensorsession_server.kernels.arrays import INT64, axis_in, scalar_int, widened
from tensorsession_server.kernels.registry import BOOL, FLOAT, INTEGER, NUMERIC, REAL, SIGNED, Array, Index, kernel
from tensorsession_server.kernels.work import reserve

# Takes a tensor, and its axes to reduce.
Reducer: TypeAlias = Callable[[Array, tuple[int, ...]], Any]

_LEAST = {dtype: np.iinfo(dtype).min for dtype in INTEGER} | dict.fromkeys(FLOAT, -math.inf)
_GREATEST = {dtype: np.iinfo(dtype).max for dtype in INTEGER} | dict.fromkeys(FLOAT, math.inf)


def _mean(x: Array, axes: tuple[int, ...]) -> Any:
    count = math.prod([x.shape[axis] for axis in axes])
    if x.dtype not in INTEGER:
        return sum_over(x, axes) / count
    total = np.add.reduce(x, axes, np.int64 if x.dtype in SIGNED else np.uint64)
    return divide_toward_zero(total, np.array(max(count, 1), total.dtype))


def _euclidean_norm(x: Array, axes: tuple[int, ...]) -> Any:
    squares = sum_over(x * x.conjugate(), axes)
    return np.sqrt(squares.astype(np.float64) if x.dtype in INTEGER else squares)


_REDUCERS: dict[str, tuple[Reducer, Collection[DType]]] = {
    "Sum": (sum_over, NUMERIC),
    "Mean": (_mean, NUMERIC),
    "Prod": (lambda x, axes: np.multiply.reduce(x, axes, x.dtype), NUMERIC),
    "Max": (lambda x, axes: np.maximum.reduce(x, axes, initial=_LEAST[x.dtype]), REAL),
    "Min": (lambda x, axes: np.minimum.reduce(x, axes, initial=_GREATEST[x.dtype]), REAL),
    "All": (np.logical_and.reduce, BOOL),
    "Any": (np.logical_or.reduce, BOOL),
    "EuclideanNorm": (_euclidean_norm, NUMERIC),
}


def _register_reduction(op: str, reducer: Reducer, dtypes: Collection[DType]) -> None:
    @kernel(op, dtypes=dtypes)
    def reduce(x: Array, indices: Index, *, keep_dims: bool = False) -> Array:
        if indices.size > x.ndim:
            raise InvalidArgument(f"{indices.size} axes were given for a tensor of rank {x.ndim}")
        axes = tuple([axis_in(axis, x.ndim) for axis in indices.ravel().tolist()])
        if len(set(axes)) != len(axes):
            raise InvalidArgument(f"the axes {axes} name a dimension twice")
        if not x.size:
            reserve((size for axis, size in enumerate(x.shape) if axis not in axes), x.dtype)
        result = narrow(reducer(widened(x), axes), x.dtype)
        return (
            result.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)]) if keep_dims else result
        )


for _op, (_reducer, _dtypes) in _REDUCERS.items():
    _register_reduction(_op, _reducer, _dtypes)


def _register_search(op: str, search: Callable[[Array, int], Any], worst: float) -> None:
    @kernel(op, dtypes=REAL | BOOL)
    def position(x: Array, dimension: Index, *, output_type: DType = INT64) -> Array:
        axis = axis_in(scalar_int(dimension, "the axis"), x.ndim)
        if not x.shape[axis]:
            raise InvalidArgument(f"axis {axis} of shape {x.shape} is empty")
        if output_type not in INTEGER:
            raise InvalidArgument(f"output_type must be an integer type, not {dtype_name(output_type)}")
        if x.dtype in FLOAT:  # NumPy would choose a NaN, and TensorFlow passes over it
            x = widened(x)
            is_nan = np.isnan(x)
            if np.count_nonzero(is_nan):
                x = np.where(is_nan, worst, x)
        return narrow(search(x, axis), output_type)


_register_search("ArgMax", np.ndarray.argmax, -math.inf)
_register_search("ArgMin", np.ndarray.argmin, math.inf)


def _register_scan(op: str, ufunc: np.ufunc, dtypes: Collection[DType]) -> None:
    @kernel(op, dtypes=dtypes)
    def scan(x: Array, axis: Index, *, exclusive: bool = False, reverse: bool = False) -> Array:
        along = axis_in(scalar_int(axis, "the axis"), x.ndim)
        if not x.size:
            return x
        result = np.empty(x.shape, sum_dtype(x.dtype))
        terms, totals = widened(x).swapaxes(0, along), result.swapaxes(0, along)
        if reverse:
            terms, totals = terms[::-1], totals[::-1]
        if exclusive:
            totals[0] = ufunc.identity
            terms, totals = terms[:-1], totals[1:]
        ufunc.accumulate(terms, 0, result.dtype, totals)
        return narrow(result, x.dtype)


_register_scan("Cumsum", np.add, NUMERIC)
_register_scan("Cumprod", np.multiply, NUMERIC)
_register_scan("CumulativeLogsumexp", np.logaddexp, FLOAT)


@kernel("L2Loss", dtypes=FLOAT)
def l2_loss(x: Array) -> Array:
    return narrow(np.add.reduce(np.square(widened(x)), None) / 2, x.dtype)
