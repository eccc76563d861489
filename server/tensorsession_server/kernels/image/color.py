"""Hue, saturation, value and contrast."""

from __future__ import annotations

import numpy as np

from tensorsession.errors import Error, FailedPrecondition, InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow
from tensorsession_server.kernels.arrays import FLOAT32, require_min_rank, widened
from tensorsession_server.kernels.image.pixels import scalar_float
from tensorsession_server.kernels.registry import FLOAT, AnyArray, Array, kernel
from tensorsession_server.kernels.work import reserve


def _planes(images: Array, least_rank: int, refusal: type[Error] = InvalidArgument) -> Array:
    """The three channels, each in one piece: NumPy is slow along an axis so short."""
    require_min_rank(images, least_rank, "images")
    if images.shape[-1] != 3:
        raise refusal(f"images needs 3 channels, but has shape {images.shape}")
    reserve((3, images.size), FLOAT32)
    return np.ascontiguousarray(widened(images).reshape(-1, 3).T)


def _like(images: Array, planes: list[Array]) -> Array:
    return narrow(np.stack(planes, -1), images.dtype).reshape(images.shape)


def _analyse(planes: Array) -> tuple[Array, Array, Array]:
    """Each pixel's hue in turns, its brightest channel, and how far below that its darkest is."""
    red, green, blue = planes
    top = planes.max(0)
    spread = top - planes.min(0)
    rise = np.where(red == top, green - blue, np.where(green == top, blue - red + 2 * spread, red - green + 4 * spread))
    hue = np.where(spread > 0, rise / (6 * spread), 0)
    return hue + (hue < 0), top, spread


def _compose(hue: Array, top: Array, spread: Array) -> list[Array]:
    sixths = hue * 6
    shortfalls = 2 - np.abs(sixths - 3), np.abs(sixths - 2) - 1, np.abs(sixths - 4) - 1
    return [top - spread * shortfall.clip(0, 1) for shortfall in shortfalls]


@kernel("RGBToHSV", dtypes=FLOAT)
def rgb_to_hsv(images: Array) -> Array:
    hue, top, spread = _analyse(_planes(images, 1, FailedPrecondition))
    return _like(images, [hue, np.where(top > 0, spread / top, 0), top])


@kernel("HSVToRGB", dtypes=FLOAT)
def hsv_to_rgb(images: Array) -> Array:
    hue, saturation, value = _planes(images, 1, FailedPrecondition)
    return _like(images, _compose(hue, value, saturation * value))


@kernel("AdjustHue", dtypes=FLOAT)
def adjust_hue(images: Array, delta: AnyArray) -> Array:
    hue, top, spread = _analyse(_planes(images, 3))
    hue += scalar_float(delta, "delta")
    return _like(images, _compose(hue - np.floor(hue), top, spread))


@kernel("AdjustSaturation", dtypes=FLOAT)
def adjust_saturation(images: Array, scale: AnyArray) -> Array:
    planes, factor = _planes(images, 3), np.maximum(scalar_float(scale, "scale"), 0)
    top = planes.max(0)
    spread = top - planes.min(0)
    # Each channel's distance below the brightest grows alike, until the darkest reaches zero.
    growth = np.where((top > 0) & (spread > 0), np.minimum(factor, top / spread), 0)
    return _like(images, [top - (top - plane) * growth for plane in planes])


@kernel("AdjustContrastv2", dtypes=FLOAT)
def adjust_contrast(images: Array, contrast_factor: AnyArray) -> Array:
    require_min_rank(images, 3, "images")
    factor, values = scalar_float(contrast_factor, "contrast_factor"), widened(images)
    if not images.size:
        return images
    mean = values.mean(-3, keepdims=True).mean(-2, keepdims=True)
    return narrow((values - mean) * factor + mean, images.dtype)
