"""Equality, and choosing between tensors element by element. The orderings, such as Less, are in `binary.py`."""

from __future__ import annotations

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import (
    broadcast_shape,
    choose,
    join_parts,
    require_same_shape,
    reserve_broadcast,
)
from tensorsession_server.kernels.registry import BOOL, COMPLEX, NUMERIC, PLAIN, Array, Mask, kernel
from tensorsession_server.kernels.work import reserve


def _register_equality(op: str, ufunc: np.ufunc, if_incompatible: bool) -> None:
    @kernel(op, dtypes=PLAIN, ufuncs=dict.fromkeys(NUMERIC | BOOL, ufunc))
    def compare(x: Array, y: Array, *, incompatible_shape_error: bool = True) -> Array:
        if x.shape != y.shape and x.ndim and y.ndim:
            if not incompatible_shape_error and broadcast_shape(x.shape, y.shape) is None:
                return np.array(if_incompatible)
            reserve_broadcast(x.shape, y.shape, np.dtype(bool))
        result: Array = ufunc(x, y)
        return result


_register_equality("Equal", np.equal, if_incompatible=False)
_register_equality("NotEqual", np.not_equal, if_incompatible=True)


@kernel("ApproximateEqual", dtypes=NUMERIC)
def approximate_equal(x: Array, y: Array, *, tolerance: float = 1e-5) -> Array:
    require_same_shape(x=x, y=y)
    distance = np.abs(x - y)
    close: Array = distance <= np.array(tolerance).astype(distance.dtype)
    return close


@kernel("Select")
def select(condition: Mask, then: Array, otherwise: Array) -> Array:
    """The condition is a scalar, a vector that picks rows, or of the branches' shape."""
    if then.shape != otherwise.shape:
        require_same_shape(then=then, otherwise=otherwise)
    if condition.ndim == 0:
        return then if condition else otherwise
    if condition.shape != then.shape:
        if condition.shape != then.shape[:1]:
            raise InvalidArgument(
                f"the condition has shape {condition.shape}, but must be a scalar, or match the branches' shape "
                f"{then.shape} or its first dimension"
            )
        condition = condition.reshape(condition.shape + (1,) * (then.ndim - 1))
    return choose(condition, then, otherwise)


@kernel("SelectV2")
def select_broadcasting(condition: Mask, then: Array, otherwise: Array) -> Array:
    if not condition.shape == then.shape == otherwise.shape:
        branches = broadcast_shape(then.shape, otherwise.shape)
        shape = None if branches is None else broadcast_shape(condition.shape, branches)
        if shape is None:
            raise InvalidArgument(
                f"the shapes {condition.shape}, {then.shape} and {otherwise.shape} do not broadcast together"
            )
        if shape != then.shape and shape != otherwise.shape:
            reserve(shape, then.dtype)
    return choose(condition, then, otherwise)


@kernel("ClipByValue", dtypes=NUMERIC)
def clip_by_value(tensor: Array, low: Array, high: Array) -> Array:
    """A bound that is NaN does not clip. The parts of a complex number are clipped separately."""
    for bound in (low, high):
        if bound.ndim and bound.shape != tensor.shape:
            raise InvalidArgument(f"a bound has shape {bound.shape}, but must be a scalar or of shape {tensor.shape}")
    if tensor.dtype in COMPLEX:
        return join_parts(*(clip_by_value(part(tensor), part(low), part(high)) for part in (np.real, np.imag)))
    capped = np.where(high < tensor, high, tensor)
    return np.where(capped < low, low, capped)
