"""The resize methods in which a new pixel is a weighted sum of several old ones: bicubic, area, and the filters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow, sum_dtype
from tensorsession_server.kernels.arrays import FLOAT32, INT64, expect_loop, require_rank, require_shape
from tensorsession_server.kernels.image.pixels import floats
from tensorsession_server.kernels.image.resizing import (
    add_into,
    checked_size,
    shrinking_first,
    size_operand,
    step_between,
    zeros_resized,
)
from tensorsession_server.kernels.registry import FLOAT, REAL, AnyArray, Array, Index, kernel
from tensorsession_server.kernels.work import reserve

# From an axis, its old length and its new: old positions and their weights, each of shape (taps, new length).
Taps: TypeAlias = Callable[[int, int, int], tuple[Array, Array]]

# TensorFlow reads bicubic weights from a table with so many entries to a pixel.
_BICUBIC_STEPS = 1024


def _resample(images: Array, shape: Sequence[int], taps: Taps) -> Array:
    reserve((2, *shape), FLOAT32)
    result = narrow(images, FLOAT32)
    for axis in shrinking_first(images.shape, shape):
        positions, weights = taps(axis, images.shape[axis], shape[axis])
        source, result = result, zeros_resized(result, axis, shape[axis])
        expect_loop(3 * len(positions), result.size)
        for at, weight in zip(positions, weights, strict=True):
            part = source.take(at, axis)
            part *= weight.reshape((-1,) + (1,) * (3 - axis))
            result += part
    return result


def _gradient(grads: Array, original: Array, taps: Taps, *, corners: bool = False, centers: bool = False) -> Array:
    require_rank(original, 4, "original_image")
    shape = checked_size(floats(grads, "grads"), original.shape[1:3], corners, centers)
    require_shape(original, shape, "original_image")
    result = narrow(grads, sum_dtype(original.dtype))
    for axis in shrinking_first(grads.shape, shape):
        positions, weights = taps(axis, shape[axis], grads.shape[axis])
        shares, result = result, zeros_resized(result, axis, shape[axis])
        expect_loop(8 * len(positions), shares.size)
        for at, weight in zip(positions, weights, strict=True):
            add_into(result, axis, at, shares * weight.reshape((-1,) + (1,) * (3 - axis)))
    return narrow(result, original.dtype)


def _runs(starts: Array, taps: int) -> Array:
    reserve((4, taps, len(starts)), INT64)
    runs: Array = starts + np.arange(taps, dtype=FLOAT32)[:, None]
    return runs


def _new_pixels(count: int) -> Array:
    reserve((4, count), INT64)
    return np.arange(count, dtype=FLOAT32)


def _inside(positions: Array, length: int) -> Array:
    inside: Array = np.nan_to_num(positions).clip(0, length - 1).astype(np.intp).clip(0, length - 1)
    return inside


def _cubic(x: Array, a: float) -> Array:
    """Keys's kernel."""
    return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, np.where(x < 2, a * (((x - 5) * x + 8) * x - 4), 0))


def _bicubic_taps(align_corners: bool, half_pixel_centers: bool, axis: int, old: int, new: int) -> tuple[Array, Array]:
    half = np.float32(0.5 * half_pixel_centers)
    centers = (_new_pixels(new) + half) * step_between(old, new, align_corners) - half
    whole = np.floor(centers)
    positions = _runs(whole - 1, 4)
    distances = np.abs(positions - whole - np.rint((centers - whole) * _BICUBIC_STEPS) / _BICUBIC_STEPS)
    weights = _cubic(distances, -0.5 if half_pixel_centers else -0.75)
    if half_pixel_centers:
        weights *= (positions >= 0) & (positions < old)
        weights /= weights.sum(0)
    return _inside(positions, old), weights


@kernel("ResizeBicubic", dtypes=REAL)
def bicubic(images: Array, size: Index, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Array:
    shape = checked_size(images, size_operand(size), align_corners, half_pixel_centers)
    return _resample(images, shape, partial(_bicubic_taps, align_corners, half_pixel_centers))


@kernel("ResizeBicubicGrad", dtypes=FLOAT)
def bicubic_grad(
    grads: AnyArray, original_image: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    taps = partial(_bicubic_taps, align_corners, half_pixel_centers)
    return _gradient(grads, original_image, taps, corners=align_corners, centers=half_pixel_centers)


@kernel("ResizeArea", dtypes=REAL)
def area(images: Array, size: Index, *, align_corners: bool = False) -> Array:
    def taps(axis: int, old: int, new: int) -> tuple[Array, Array]:
        step = step_between(old, new, align_corners)
        edges = _new_pixels(new + 1) * step
        positions = _runs(np.floor(edges[:-1]), math.ceil(step) + 1)
        covered = np.minimum(positions + 1, edges[1:]) - np.maximum(positions, edges[:-1])
        return _inside(positions, old), np.maximum(covered, 0) / step

    return _resample(images, checked_size(images, size_operand(size), align_corners, False), taps)


def _lanczos(radius: int) -> tuple[float, Callable[[Array], Array]]:
    return radius, lambda x: np.where(x > radius, 0, np.sinc(x) * np.sinc(x / radius))


def _mitchell(x: Array) -> Array:
    far = ((-7 / 18 * x + 2) * x - 10 / 3) * x + 16 / 9
    return np.where(x < 1, (7 / 6 * x - 2) * x * x + 8 / 9, np.where(x < 2, far, 0))


# Each filter's radius, and its weight at a distance.
_FILTERS: dict[str, tuple[float, Callable[[Array], Array]]] = {
    "lanczos1": _lanczos(1),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "gaussian": (1.5, lambda x: np.where(x < 1.5, np.exp(-2 * x * x), 0)),
    "box": (1, lambda x: (1 + np.sign(0.5 - x)) / 2),
    "triangle": (1, lambda x: np.maximum(1 - x, 0)),
    "keyscubic": (2, lambda x: _cubic(x, -0.5)),
    "mitchellcubic": (2, _mitchell),
}


def _filter_taps(scale: Array, translation: Array, kernel_type: str, antialias: bool) -> Taps:
    if kernel_type.lower() not in _FILTERS:
        raise InvalidArgument(f"kernel_type is {quote(kernel_type)}, and not one of {', '.join(_FILTERS)}")
    radius, weigh = _FILTERS[kernel_type.lower()]
    require_shape(floats(scale, "scale"), (2,), "scale")
    require_shape(floats(translation, "translation"), (2,), "translation")
    if not (scale > 0).all():
        raise InvalidArgument(f"scale must be positive, but is {scale.tolist()}")

    def taps(axis: int, old: int, new: int) -> tuple[Array, Array]:
        step = 1 / scale[axis - 1]
        width = max(step, np.float32(1)) if antialias else np.float32(1)
        centers = (_new_pixels(new) + 0.5) * step - step * translation[axis - 1]
        first, last = np.ceil(centers - radius * width - 0.5), np.floor(centers + radius * width - 0.5)
        positions = _runs(first.clip(0, old - 1), int(min(2 * np.ceil(radius * width) + 1, old)))
        used = (positions <= last.clip(0, old - 1)) & (centers >= 0) & (centers <= old)
        weights = np.where(used, weigh(np.abs((positions + 0.5 - centers) * (1 / width))), 0)
        total = weights.sum(0)
        return _inside(positions, old), np.where(np.abs(total) > 1e-35, weights / total, 0)

    return taps


@kernel("ScaleAndTranslate", dtypes=REAL)
def scale_and_translate(
    images: Array,
    size: Index,
    scale: AnyArray,
    translation: AnyArray,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Array:
    shape = checked_size(images, size_operand(size), False, False)
    return _resample(images, shape, _filter_taps(scale, translation, kernel_type, antialias))


@kernel("ScaleAndTranslateGrad", dtypes={FLOAT32})
def scale_and_translate_grad(
    grads: Array,
    original_image: Array,
    scale: Array,
    translation: Array,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Array:
    return _gradient(grads, original_image, _filter_taps(scale, translation, kernel_type, antialias))
