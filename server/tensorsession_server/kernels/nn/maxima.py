"""The ops that need to know where in each window its maximum lies: dilation, and the rarer forms of max pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import float_format, narrow, sum_dtype
from tensorsession_server.kernels.arrays import (
    INT64,
    full,
    per_axis,
    require_index_dtype,
    require_rank,
    require_shape,
    widened,
    zeros,
)
from tensorsession_server.kernels.nn.sliding import spatial_windows, taps_of
from tensorsession_server.kernels.nn.windows import Format2D, Format3D, Window
from tensorsession_server.kernels.registry import FLOAT, REAL, Array, DType, Index, kernel
from tensorsession_server.kernels.work import reserve

Padding: TypeAlias = Literal["SAME", "VALID"]


class _Maxima:
    """Each window's largest sum of an element and its tap's offset, and the first tap and element that give it."""

    def __init__(self, value: Array, windows: Sequence[Window], offsets: Array | None = None) -> None:
        self.shape = (len(value), *(window.places for window in windows), value.shape[-1])
        least = float_format(value.dtype).min if value.dtype in FLOAT else np.iinfo(value.dtype).min
        value = widened(value)
        self.values = full(self.shape, np.array(least, value.dtype))
        self.taps, self.elements = zeros(self.shape, INT64), full(self.shape, np.array(-1, INT64))
        if not value.size or not self.values.size:
            return
        reserve(value.shape, INT64)
        numbers = np.arange(value.size).reshape(value.shape)
        for tap, to, source in taps_of(windows, 6 * self.values.size):
            offered = value[source] if offsets is None else value[source] + offsets[tap]
            wins = (offered > self.values[to]) | (self.elements[to] < 0)
            np.fmax(self.values[to], offered, out=self.values[to])
            np.copyto(self.taps[to], tap, where=wins)
            np.copyto(self.elements[to], numbers[source], where=wins)


def added_at(places: Array, amounts: Array, shape: Sequence[int]) -> Array:
    """Zeros, with each amount added at its place, which is counted in row-major order."""
    totals = zeros(shape, sum_dtype(amounts.dtype))
    np.add.at(totals.reshape(-1), places.reshape(-1), widened(amounts).reshape(-1))
    return narrow(totals, amounts.dtype)


def _dilate(image: Array, offsets: Array, strides: Sequence[int], rates: Sequence[int], padding: Padding) -> _Maxima:
    require_rank(image, 4, "input")
    if offsets.ndim != 3 or offsets.shape[2] != image.shape[3]:
        raise InvalidArgument(
            f"the filter needs shape (height, width, {image.shape[3]}), but has shape {offsets.shape}"
        )
    height, width, channels = offsets.shape
    windows = spatial_windows(image.shape, (1, height, width, 1), strides, rates, padding)
    return _Maxima(image, windows, widened(offsets).reshape(height * width, channels))


@kernel("Dilation2D", dtypes=REAL)
def dilation(
    image: Array, offsets: Array, *, strides: tuple[int, ...], rates: tuple[int, ...], padding: Padding
) -> Array:
    return narrow(_dilate(image, offsets, strides, rates, padding).values, image.dtype)


@kernel("Dilation2DBackpropInput", dtypes=REAL)
def dilation_input_grad(
    image: Array, offsets: Array, grad: Array, *, strides: tuple[int, ...], rates: tuple[int, ...], padding: Padding
) -> Array:
    maxima = _dilate(image, offsets, strides, rates, padding)
    require_shape(grad, maxima.shape, "out_backprop")
    seen = maxima.elements >= 0
    return added_at(maxima.elements[seen], grad[seen], image.shape)


@kernel("Dilation2DBackpropFilter", dtypes=REAL)
def dilation_filter_grad(
    image: Array, offsets: Array, grad: Array, *, strides: tuple[int, ...], rates: tuple[int, ...], padding: Padding
) -> Array:
    maxima, channels = _dilate(image, offsets, strides, rates, padding), image.shape[3]
    require_shape(grad, maxima.shape, "out_backprop")
    return added_at(maxima.taps * channels + np.arange(channels), grad, offsets.shape) if grad.size else offsets * 0


@kernel("MaxPoolWithArgmax", dtypes=REAL, output_names=("output", "argmax"))
def max_pool_with_argmax(
    value: Array,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Padding,
    Targmax: DType = INT64,
    include_batch_in_index: bool = False,
) -> tuple[Array, Array]:
    require_index_dtype(Targmax, "Targmax")
    maxima = _Maxima(value, spatial_windows(value.shape, ksize, strides, None, padding))
    places = maxima.elements if include_batch_in_index else maxima.elements % max(math.prod(value.shape[1:]), 1)
    return narrow(maxima.values, value.dtype), narrow(places, Targmax)


def _places(value: Array, argmax: Array, include_batch_in_index: bool) -> Array:
    require_rank(value, 4, "input")
    if argmax.ndim != 4 or len(argmax) != len(value):
        raise InvalidArgument(f"argmax, of shape {argmax.shape}, does not go with an input of shape {value.shape}")
    each = 0 if include_batch_in_index else math.prod(value.shape[1:])
    places = argmax + np.arange(len(value)).reshape(-1, 1, 1, 1) * each if argmax.size else argmax
    if ((places < 0) | (places >= value.size)).any():
        raise InvalidArgument(f"argmax points outside the input, of shape {value.shape}")
    return places


@kernel("MaxPoolGradWithArgmax", dtypes=REAL)
def max_pool_grad_by_argmax(value: Array, grad: Array, argmax: Index, *, include_batch_in_index: bool = False) -> Array:
    require_shape(grad, argmax.shape, "grad")
    return added_at(_places(value, argmax, include_batch_in_index), grad, value.shape)


@kernel("MaxPoolGradGradWithArgmax", dtypes=REAL)
def max_pool_grad_grad_by_argmax(
    value: Array, grad: Array, argmax: Index, *, include_batch_in_index: bool = False
) -> Array:
    require_shape(grad, value.shape, "grad")
    return grad.take(_places(value, argmax, include_batch_in_index))


def _at_maxima(
    value: Array,
    output: Array,
    grad: Array,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    layout: str,
) -> Array:
    require_rank(value, len(layout), "orig_input")
    require_shape(grad, value.shape, "grad")
    if not len(ksize) == len(strides) == len(layout):
        raise InvalidArgument(f"ksize and strides need a number for each axis of {layout}")
    order = sorted(range(len(layout)), key=lambda axis: layout[axis] == "C")
    value = value.transpose(order)
    windows = spatial_windows(value.shape, [ksize[at] for at in order], [strides[at] for at in order], None, padding)
    places = _Maxima(value, windows).elements.transpose(np.argsort(order))
    require_shape(output, places.shape, "orig_output")
    return grad.transpose(order).take(places) if grad.size else np.zeros_like(output)


@kernel("MaxPoolGradGrad", dtypes=REAL)
def max_pool_grad_grad(
    orig_input: Array,
    orig_output: Array,
    grad: Array,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Padding,
    data_format: Format2D = "NHWC",
) -> Array:
    return _at_maxima(orig_input, orig_output, grad, ksize, strides, padding, data_format)


@kernel("MaxPoolGradGradV2", dtypes=REAL)
def max_pool_grad_grad_v2(
    orig_input: Array,
    orig_output: Array,
    grad: Array,
    ksize: Index,
    strides: Index,
    *,
    padding: Padding,
    data_format: Format2D = "NHWC",
) -> Array:
    sizes, steps = per_axis(ksize, "ksize"), per_axis(strides, "strides")
    return _at_maxima(orig_input, orig_output, grad, sizes, steps, padding, data_format)


@kernel("MaxPool3DGradGrad", dtypes=FLOAT)
def max_pool_3d_grad_grad(
    orig_input: Array,
    orig_output: Array,
    grad: Array,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Padding,
    data_format: Format3D = "NDHWC",
) -> Array:
    return _at_maxima(orig_input, orig_output, grad, ksize, strides, padding, data_format)
