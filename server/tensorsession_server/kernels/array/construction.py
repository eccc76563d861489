"""Ops that fill a new tensor with a value, or with copies of a tensor."""

from __future__ import annotations

import math

import numpy as np

from tensorsession._protocol.dtypes import VARIANT
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import (
    axis_in,
    empty,
    full,
    require_integers,
    require_rank,
    require_shape,
    scalar_int,
    shape_operand,
    zeros,
)
from tensorsession_server.kernels.registry import BOOL, NUMERIC, PLAIN, AnyArray, Array, DType, Index, kernel
from tensorsession_server.memory.values import box


@kernel("Fill")
def fill(dims: Index, value: Array) -> Array:
    if value.shape not in ((), (1,)):
        raise InvalidArgument(f"value must be a scalar, but has shape {value.shape}")
    return full(shape_operand(dims if dims.ndim else dims.reshape(1), "dims"), value.reshape(()))


@kernel("Empty")
def uninitialized(shape: Index, *, dtype: DType) -> Array:
    if dtype not in PLAIN:
        raise InvalidArgument("dtype must be a type of number, bool or string")
    return zeros(shape_operand(shape, "shape"), dtype)  # stale memory could hold another tenant's data


@kernel("ZerosLike", dtypes=PLAIN | {VARIANT})
def zeros_like(x: Array) -> Array:
    if x.dtype != VARIANT:
        return zeros(x.shape, x.dtype)
    require_rank(x, 0, "a variant")
    (thing,) = x.item()
    if not hasattr(thing, "zeros_like"):
        raise InvalidArgument(f"a variant that holds a {type(thing).__name__} has no zero")
    return box(thing.zeros_like(), VARIANT)


@kernel("OnesLike", dtypes=NUMERIC | BOOL)
def ones_like(x: Array) -> Array:
    return np.ones(x.shape, x.dtype)


@kernel("BroadcastTo")
def broadcast_to(value: Array, shape: Index) -> Array:
    target = shape_operand(shape, "shape")
    if target == value.shape:
        return value
    if value.ndim > len(target) or any(
        size not in (1, wanted) for size, wanted in zip(value.shape[::-1], target[::-1], strict=False)
    ):
        raise InvalidArgument(f"shape {value.shape} does not broadcast to {target}")
    return full(target, value)


@kernel("Tile")
def tile(value: Array, multiples: Index) -> Array:
    require_shape(multiples, (value.ndim,), "multiples")
    pairs = list(zip(shape_operand(multiples, "multiples"), value.shape, strict=True))
    result = empty([count * size for count, size in pairs], value.dtype)
    if result.size:
        # Each axis splits in two, along the first of which `value` broadcasts. Axes of size 1 only add rank.
        axes = [axis for count, size in pairs for axis in ((count, 1), (size, size)) if axis[0] != 1]
        result.reshape([size for size, _ in axes])[...] = value.reshape([size for _, size in axes])
    return result


@kernel("OneHot", dtypes=PLAIN)
def one_hot(indices: AnyArray, depth: Index, on_value: Array, off_value: Array, *, axis: int = -1) -> Array:
    require_integers(indices, "indices")
    require_rank(on_value, 0, "on_value")
    require_rank(off_value, 0, "off_value")
    classes = scalar_int(depth, "depth")
    if classes < 0:
        raise InvalidArgument(f"depth must be 0 or more, but is {classes}")
    if axis < -1:
        raise InvalidArgument(f"axis must be -1, or in [0, {indices.ndim}], but is {axis}")
    axis = axis_in(axis, indices.ndim + 1)
    result = full((*indices.shape[:axis], classes, *indices.shape[axis:]), off_value)
    if result.size:
        inner = math.prod(indices.shape[axis:])
        chosen = indices.reshape(-1, inner)
        rows, columns = np.nonzero((chosen >= 0) & (chosen < classes))
        result.reshape(-1, classes, inner)[rows, chosen[rows, columns], columns] = on_value
    return result
