"""Ops that read or change a tensor's shape, and leave its elements in their order."""

from __future__ import annotations

import math
from itertools import zip_longest

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import (
    INT32,
    axis_in,
    per_axis,
    require_index_dtype,
    reserve_result,
    reshaped,
    shape_operand,
    sole_int,
)
from tensorsession_server.kernels.registry import INDEX, Array, DType, Index, Shape, kernel
from tensorsession_server.resources.shapes import compatible


def _sizes(sizes: int | tuple[int, ...], out_type: DType) -> Array:
    require_index_dtype(out_type, "out_type")
    try:
        return np.array(sizes, out_type)
    except OverflowError:
        raise InvalidArgument(f"{sizes} does not fit in int32; set out_type to int64") from None


@kernel("Shape", constant_time=True)
def shape_of(value: Array, *, out_type: DType = INT32) -> Array:
    return _sizes(value.shape, out_type)


@kernel("ShapeN", outputs="N", constant_time=True)
def shape_n(*values: Array, out_type: DType = INT32) -> list[Array]:
    return [_sizes(value.shape, out_type) for value in values]


@kernel("Size", constant_time=True)
def size_of(value: Array, *, out_type: DType = INT32) -> Array:
    return _sizes(value.size, out_type)


@kernel("Rank", constant_time=True)
def rank_of(value: Array) -> Array:
    return np.array(value.ndim, INT32)


@kernel("Reshape", constant_time=True)
def reshape(tensor: Array, shape: Index) -> Array:
    sizes = per_axis(shape if shape.ndim else shape.reshape(1), "shape")
    if sizes and min(sizes) < 0:
        _infer_size(sizes, tensor.shape)
    if math.prod(sizes) != tensor.size:
        raise InvalidArgument(
            f"a tensor of shape {tensor.shape} has {tensor.size} elements, which cannot take shape {shape.tolist()}"
        )
    if not tensor.flags.c_contiguous:  # it may have to be copied
        reserve_result(tensor.shape, tensor.dtype)
    return reshaped(tensor, sizes)


def _infer_size(sizes: list[int], old_shape: tuple[int, ...]) -> None:
    """Replaces the -1 in `sizes`."""
    if min(sizes) < -1 or sizes.count(-1) > 1:
        raise InvalidArgument(f"shape may have one size of -1 and no other negative size, but is {sizes}")
    if 0 in sizes:  # any size would do, so TensorFlow leaves the zeros of both shapes out of the count
        inferred = math.prod(filter(None, old_shape)) // -math.prod(filter(None, sizes))
    else:
        inferred = math.prod(old_shape) // -math.prod(sizes)
    sizes[sizes.index(-1)] = inferred


@kernel("ExpandDims", constant_time=True)
def expand_dims(value: Array, dim: Index) -> Array:
    axis = axis_in(sole_int(dim, "dim"), value.ndim + 1, "dim")
    return reshaped(value, (*value.shape[:axis], 1, *value.shape[axis:]))


@kernel("Squeeze", constant_time=True)
def squeeze(value: Array, *, squeeze_dims: tuple[int, ...] = ()) -> Array:
    if not squeeze_dims:
        return value.squeeze()
    axes = {axis_in(axis, value.ndim, "an axis to squeeze") for axis in squeeze_dims}
    for axis in axes:
        if value.shape[axis] != 1:
            raise InvalidArgument(f"axis {axis} of shape {value.shape} cannot be squeezed, as its size is not 1")
    return value.squeeze(tuple(axes))


@kernel("EnsureShape", constant_time=True)
def ensure_shape(value: Array, *, shape: Shape) -> Array:
    if not compatible(shape, value.shape):
        raise InvalidArgument(f"the tensor has shape {value.shape}, which does not match {shape}")
    return value


def _aligned_sizes(s0: Array, s1: Array) -> list[tuple[int, int]]:
    """The sizes of two shapes that broadcast, paired axis by axis."""
    first, second = shape_operand(s0, "s0"), shape_operand(s1, "s1")
    pairs = list(zip_longest(first[::-1], second[::-1], fillvalue=1))
    for left, right in pairs:
        if left != right and left != 1 and right != 1:
            raise InvalidArgument(f"shapes {first} and {second} do not broadcast")
    return pairs[::-1]


@kernel("BroadcastArgs", dtypes=INDEX)
def broadcast_args(s0: Array, s1: Array) -> Array:
    return np.array([right if left == 1 else left for left, right in _aligned_sizes(s0, s1)], s0.dtype)


@kernel("BroadcastGradientArgs", dtypes=INDEX, output_names=("r0", "r1"))
def broadcast_gradient_args(s0: Array, s1: Array) -> tuple[Array, Array]:
    """The axes over which each operand's gradient is summed."""
    pairs = _aligned_sizes(s0, s1)
    if s0.tolist() == s1.tolist():
        pairs = []
    return (
        np.array([axis for axis, (left, _) in enumerate(pairs) if left == 1], s0.dtype),
        np.array([axis for axis, (_, right) in enumerate(pairs) if right == 1], s0.dtype),
    )
