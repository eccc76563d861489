"""Slices, plain and strided."""

from __future__ import annotations

from types import EllipsisType
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.tensors import MAX_RANK
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import require_shape, reserve_result, shape_operand, zeros
from tensorsession_server.kernels.registry import PLAIN, AnyArray, Array, Index, kernel

BasicIndex: TypeAlias = tuple[int | slice | EllipsisType | None, ...]


@kernel("Slice", constant_time=True)
def plain_slice(value: Array, begin: Index, size: Index) -> Array:
    require_shape(begin, (value.ndim,), "begin")
    require_shape(size, (value.ndim,), "size")
    index: list[slice | EllipsisType] = [...]
    for start, count, length in zip(begin.tolist(), size.tolist(), value.shape, strict=True):
        stop = length if count == -1 else start + count
        if not 0 <= start <= stop <= length:
            raise InvalidArgument(
                f"a slice with begin {begin.tolist()} and size {size.tolist()} does not lie within shape {value.shape}"
            )
        index.append(slice(start, stop))
    return value[tuple(index)]


def strided_index(
    shape: tuple[int, ...],
    begin: Array,
    end: Array,
    strides: Array,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> BasicIndex:
    """The NumPy index for a strided slice of `shape`. It holds an ellipsis, so it always gives a view."""
    if not (begin.ndim == 1 and begin.shape == end.shape == strides.shape and len(begin) < 32):
        raise InvalidArgument(
            "begin, end and strides must be vectors of one length, under 32, "
            f"but have shapes {begin.shape}, {end.shape} and {strides.shape}"
        )
    if not begin.dtype.kind == end.dtype.kind == strides.dtype.kind == "i":
        raise InvalidArgument("begin, end and strides must hold signed integers")
    if ellipsis_mask & (ellipsis_mask - 1):
        raise InvalidArgument(f"a slice may have one ellipsis, but ellipsis_mask is {ellipsis_mask:#b}")
    count = len(begin)
    used = (1 << count) - 1
    indexed_axes = count - ((ellipsis_mask | new_axis_mask) & used).bit_count()
    if indexed_axes > len(shape):
        raise InvalidArgument(f"the slice indexes {indexed_axes} axes, but the tensor has shape {shape}")

    index: list[int | slice | EllipsisType | None] = []
    axis, bit = 0, 1
    for start, stop, step in zip(begin.tolist(), end.tolist(), strides.tolist(), strict=True):
        if ellipsis_mask & bit:
            index.append(...)
            axis += len(shape) - indexed_axes
        elif new_axis_mask & bit:
            index.append(None)
        elif step == 0:
            raise InvalidArgument(f"a stride cannot be 0, but strides are {strides.tolist()}")
        elif shrink_axis_mask & bit:
            if step < 0:
                raise InvalidArgument(f"axis {axis} has a single index, so its stride cannot be {step}")
            if not -shape[axis] <= start < shape[axis]:
                raise InvalidArgument(f"index {start} is out of range for axis {axis} of shape {shape}")
            index.append(start)
            axis += 1
        else:
            index.append(slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step))
            axis += 1
        bit <<= 1
    if not ellipsis_mask & used:
        index.append(...)
    if new_axis_mask and len(shape) + index.count(None) > MAX_RANK:
        raise InvalidArgument(f"the slice would have over {MAX_RANK} dimensions")
    return tuple(index)


def assign_slice(target: Array, index: BasicIndex, value: Array) -> None:
    """Writes `value`, broadcast, to a slice of `target`, which the caller owns."""
    window = target[index]
    try:
        window[...] = value
    except ValueError:
        raise InvalidArgument(
            f"a value of shape {value.shape} does not broadcast to the slice, which has shape {window.shape}"
        ) from None


@kernel("StridedSlice", constant_time=True)
def strided_slice(
    value: Array,
    begin: AnyArray,
    end: AnyArray,
    strides: AnyArray,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    return value[strided_index(value.shape, begin, end, strides, *masks)]


@kernel("StridedSliceGrad", dtypes=PLAIN)
def strided_slice_grad(
    shape: Index,
    begin: Index,
    end: Index,
    strides: Index,
    dy: Array,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    sizes = tuple(shape_operand(shape, "shape"))
    reserve_result(sizes, dy.dtype)
    dx = zeros(sizes, dy.dtype) if dy.dtype.hasobject else np.zeros(sizes, dy.dtype, like=dy)
    index = strided_index(
        sizes, begin, end, strides, begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    )
    require_shape(dy, np.ndarray(sizes, bool, b"0", 0, (0,) * len(sizes))[index].shape, "dy")
    dx[index] = dy
    return dx


@kernel("TensorStridedSliceUpdate")
def tensor_strided_slice_update(
    tensor: Array,
    begin: Index,
    end: Index,
    strides: Index,
    value: Array,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    result = tensor[...].copy()
    assign_slice(result, strided_index(tensor.shape, begin, end, strides, *masks), value)
    return result
