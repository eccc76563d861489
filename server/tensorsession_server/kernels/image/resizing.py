"""Ops that resize images of shape (batch, height, width, channels), with their gradients.

Positions are worked in float32, as in TensorFlow: float64 would pick another pixel where one falls on a boundary.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow, sum_dtype
from tensorsession_server.kernels.arrays import (
    FLOAT32,
    INT64,
    along,
    require_rank,
    require_shape,
    reserve_result,
    widened,
    zeros,
)
from tensorsession_server.kernels.registry import FLOAT, REAL, AnyArray, Array, Index, kernel


def checked_size(images: Array, size: Sequence[int], align_corners: bool, half_pixel_centers: bool) -> tuple[int, ...]:
    """The shape of `images` at the new size."""
    require_rank(images, 4, "images")
    if align_corners and half_pixel_centers:
        raise InvalidArgument("align_corners and half_pixel_centers cannot both be set")
    if min(size) < 1 or 0 in images.shape[1:]:
        raise InvalidArgument(
            f"images of shape {images.shape} cannot be resized to {list(size)}: an image cannot be empty"
        )
    return (len(images), *size, images.shape[3])


def size_operand(size: Array) -> list[int]:
    require_shape(size, (2,), "size")
    return [int(length) for length in size]


def step_between(old: int, new: int, align_corners: bool) -> np.float32:
    """How many old pixels apart the new ones are."""
    return np.float32(old - 1) / np.float32(new - 1) if align_corners and new > 1 else np.float32(old) / np.float32(new)


def _centers(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    """Where each new pixel falls along the old axis."""
    reserve_result((4, new), INT64)
    scale = step_between(old, new, align_corners)
    centers: Array = (np.arange(new, dtype=FLOAT32) + np.float32(0.5 * half_pixel_centers)) * scale
    return centers


def _nearest(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    centers = _centers(old, new, align_corners, half_pixel_centers).astype(np.float64)
    nearest: Array = np.minimum((centers + 0.5 * align_corners).astype(np.intp), old - 1)
    return nearest


def _neighbours(
    old: int, new: int, axis: int, align_corners: bool, half_pixel_centers: bool
) -> tuple[Array, Array, Array]:
    """The old pixels on either side of each new one, and the weight of the second, shaped to broadcast."""
    centers = _centers(old, new, align_corners, half_pixel_centers) - np.float32(0.5 * half_pixel_centers)
    lower, upper = np.floor(centers), np.ceil(centers)
    weights = (centers - lower).reshape((new,) + (1,) * (3 - axis))
    return lower.astype(np.intp).clip(0, old - 1), upper.astype(np.intp).clip(0, old - 1), weights


def shrinking_first(old: Sequence[int], new: Sequence[int]) -> tuple[int, int]:
    """An order of the two axes in which the image between the passes is no larger than the one before or after."""
    return (2, 1) if old[1] * new[2] <= new[1] * old[2] else (1, 2)


def add_into(target: Array, axis: int, positions: Array, value: Array) -> None:
    """Adds each slice of `value` along `axis` to the slice of `target` at its position. Positions are in order."""
    distinct, starts = np.unique(positions, return_index=True)
    target[along(axis, distinct)] += np.add.reduceat(value, starts, axis, target.dtype)


def zeros_resized(images: Array, axis: int, length: int) -> Array:
    return zeros((*images.shape[:axis], length, *images.shape[axis + 1 :]), images.dtype)


@kernel("ResizeNearestNeighbor", dtypes=REAL)
def resize_nearest(
    images: Array, size: Index, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    shape = checked_size(images, size_operand(size), align_corners, half_pixel_centers)
    reserve_result(shape, images.dtype)
    for axis in shrinking_first(images.shape, shape):
        images = images.take(_nearest(images.shape[axis], shape[axis], align_corners, half_pixel_centers), axis)
    return images


@kernel("ResizeNearestNeighborGrad", dtypes=REAL)
def resize_nearest_grad(
    grads: Array, size: Index, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    shape = checked_size(grads, size_operand(size), align_corners, half_pixel_centers)
    result = widened(grads)
    for axis in shrinking_first(grads.shape, shape):
        shares, result = result, zeros_resized(result, axis, shape[axis])
        add_into(result, axis, _nearest(shape[axis], grads.shape[axis], align_corners, half_pixel_centers), shares)
    return narrow(result, grads.dtype)


@kernel("ResizeBilinear", dtypes=REAL)
def resize_bilinear(
    images: Array, size: Index, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    shape = checked_size(images, size_operand(size), align_corners, half_pixel_centers)
    reserve_result((2, *shape), FLOAT32)
    result = narrow(images, FLOAT32)
    if shape == images.shape:
        return result
    for axis in shrinking_first(images.shape, shape):
        lower, upper, weights = _neighbours(images.shape[axis], shape[axis], axis, align_corners, half_pixel_centers)
        start, result = result.take(lower, axis), result.take(upper, axis)
        result -= start
        result *= weights
        result += start
    return result


@kernel("ResizeBilinearGrad", dtypes=FLOAT)
def resize_bilinear_grad(
    grads: AnyArray, original_image: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    require_rank(original_image, 4, "original_image")
    if grads.dtype != FLOAT32:
        raise InvalidArgument("grads must be float32")
    shape = checked_size(grads, original_image.shape[1:3], align_corners, half_pixel_centers)
    require_shape(original_image, shape, "original_image")
    result = narrow(grads, sum_dtype(original_image.dtype))
    for axis in shrinking_first(grads.shape, shape):
        lower, upper, weights = _neighbours(shape[axis], grads.shape[axis], axis, align_corners, half_pixel_centers)
        shares, result = result, zeros_resized(result, axis, shape[axis])
        add_into(result, axis, lower, shares * (1 - weights))
        add_into(result, axis, upper, shares * weights)
    return narrow(result, original_image.dtype)
