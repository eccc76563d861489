"""Max and average pooling. Both are separable, so a tensor is pooled along one axis at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from tensorsession.errors import InvalidArgument, Unimplemented
from tensorsession_server.kernels.arithmetic import narrow
from tensorsession_server.kernels.arrays import (
    along,
    empty,
    expect_loop,
    full,
    per_axis,
    require_shape,
    shape_operand,
    widened,
    zeros,
)
from tensorsession_server.kernels.nn.windows import (
    Format2D,
    Format3D,
    Padding,
    Window,
    channel_axis,
    check_per_axis,
    slide,
)
from tensorsession_server.kernels.registry import FLOAT, REAL, Array, Index, kernel
from tensorsession_server.kernels.threads import cut, share, threads_for

_Implicit: TypeAlias = Literal["SAME", "VALID"]
_PART_BYTES = 384 * 1024
_EFFORT_PER_BYTE = 10


class _Pooling:
    def __init__(
        self,
        shape: tuple[int, ...],
        ksize: Sequence[int],
        strides: Sequence[int],
        padding: Padding,
        data_format: str,
        explicit_paddings: Sequence[int] = (),
    ) -> None:
        check_per_axis("ksize", ksize, data_format)
        check_per_axis("strides", strides, data_format)
        if ksize[0] != 1 or strides[0] != 1:
            raise Unimplemented("pooling across the batch is not supported: ksize and strides must begin with 1")
        windows = slide(shape, ksize, strides, [1] * len(ksize), padding, explicit_paddings, data_format)
        channels = windows[channel_axis(data_format)]
        if channels.size != channels.stride or channels.length % channels.size:
            raise Unimplemented(
                "pooling across channels needs a window that equals its stride and divides their number"
            )
        if any(max(window.before, window.after) >= window.size for window in windows):
            raise InvalidArgument(
                f"each of explicit_paddings, {list(explicit_paddings)}, must be under ksize, {list(ksize)}"
            )
        self.input_shape = shape
        self.output_shape = tuple(window.places for window in windows)
        self.is_empty = 0 in shape or 0 in self.output_shape
        # The last axis goes first, so that of equal maxima the first in row-major order is the one that is found.
        self.passes = [(axis, w) for axis, w in reversed(list(enumerate(windows))) if w.size > 1 or w.stride > 1]
        if not self.is_empty:
            taps = sum(min(window.size, window.length * window.places) for _, window in self.passes)
            expect_loop(taps, math.prod(shape))

    def average(self, value: Array) -> Array:
        if self.is_empty:
            return zeros(self.output_shape, value.dtype)
        means = widened(value)
        for axis, window in reversed(self.passes):
            means = _fold(np.add, means, axis, window, 0)
            means /= _coverage(means, axis, window)
        return narrow(means, value.dtype)

    def average_gradient(self, grad: Array) -> Array:
        require_shape(grad, self.output_shape, "grad")
        if self.is_empty:
            return zeros(self.input_shape, grad.dtype)
        spread = widened(grad)
        for axis, window in self.passes:
            shares = spread / _coverage(spread, axis, window)
            spread = zeros(_resized(shares.shape, axis, window.length), shares.dtype)
            for places, elements in _taps(axis, window):
                spread[elements] += shares[places]
        return narrow(spread, grad.dtype)

    def maximum(self, value: Array) -> Array:
        """As in TensorFlow, a NaN loses to any number, and no result is below the least finite one."""
        if self.is_empty:
            return zeros(self.output_shape, value.dtype)
        least = (ml_dtypes.finfo if value.dtype in FLOAT else np.iinfo)(value.dtype).min

        def pool(maxima: Array) -> Array:
            for axis, window in reversed(self.passes):  # the early axes are the quick ones, and leave less for the rest
                maxima = _fold(np.fmax, maxima, axis, window, least)
            return maxima

        return narrow(_by_images(pool, self.output_shape, widened(value)), value.dtype)

    def maximum_gradient(self, value: Array, output: Array, grad: Array) -> Array:
        require_shape(output, self.output_shape, "orig_output")
        require_shape(grad, self.output_shape, "grad")
        if self.is_empty:
            return zeros(self.input_shape, grad.dtype)
        tiles = all(w.size == w.stride and w.size * w.places == w.length for _, w in self.passes)
        route = self._route_in_tiles if tiles and 0 < len(self.passes) < 4 else self._route
        return narrow(_by_images(route, self.input_shape, widened(grad), widened(value)), grad.dtype)

    def _route_in_tiles(self, grad: Array, value: Array) -> Array:
        """When the windows just cover the input, each tap's elements can be gathered, so that every pass is long."""
        sizes = [1] * value.ndim
        for axis, window in self.passes:
            sizes[axis] = window.size
        split = [size for pair in zip(grad.shape, sizes, strict=True) for size in pair]
        taps_first = [*range(1, len(split), 2), *range(0, len(split), 2)]
        taps = value.reshape(split).transpose(taps_first).reshape(-1, *grad.shape)
        won = taps == np.fmax.reduce(taps)
        unmatched = ~won[0]
        for matched in won[1:]:
            matched &= unmatched
            unmatched ^= matched
        spread = np.empty(value.shape, grad.dtype)
        spread.reshape(split).transpose(taps_first)[...] = _where(won, grad).reshape(*sizes, *grad.shape)
        return spread

    def _route(self, spread: Array, value: Array) -> Array:
        for axis, window, winners in reversed(self._winners(value)):
            shares, spread = spread, np.zeros(_resized(spread.shape, axis, window.length), spread.dtype)
            for (places, elements), won in zip(_taps(axis, window), winners, strict=True):
                spread[elements] += _where(won, shares[places])
        return spread

    def _winners(self, value: Array) -> list[tuple[int, Window, Iterator[Array]]]:
        """For each pass, and each of its taps, the places at which that tap is the first to hold the maximum."""
        passes = []
        least = -np.inf if value.dtype in FLOAT else np.iinfo(value.dtype).min
        for axis, window in self.passes:
            maxima = _fold(np.fmax, value, axis, window, least)
            passes.append((axis, window, _first_matches(value, maxima, axis, window)))
            value = maxima
        return passes


def _by_images(function: Callable[..., Array], shape: tuple[int, ...], *batches: Array) -> Array:
    """`function(*batches)`, which has that shape, on as many images at a time as stay in a core's cache."""
    largest = max(batch.nbytes for batch in batches)
    parts = cut(shape[0], -(-largest // _PART_BYTES))
    if len(parts) == 1 or any(map(operator.gt, shape, batches[-1].shape)):  # padding can make a pass of any size
        return function(*batches)
    result = empty(shape, batches[0].dtype)

    def apply(images: slice) -> None:
        result[images] = function(*(batch[images] for batch in batches))

    share(apply, parts, threads_for(largest * _EFFORT_PER_BYTE))
    return result


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _taps(axis: int, window: Window) -> Iterator[tuple[Any, Any]]:
    return ((along(axis, places), along(axis, elements)) for _, places, elements in window.taps())


def _fold(combine: np.ufunc, value: Array, axis: int, window: Window, identity: Any) -> Array:
    result = full(_resized(value.shape, axis, window.places), np.array(identity, value.dtype))
    for places, elements in _taps(axis, window):
        combine(result[places], value[elements], out=result[places])
    return result


def _coverage(pooled: Array, axis: int, window: Window) -> Array:
    """How many elements each place covers. Padding does not count toward an average."""
    counts = np.zeros(window.places, pooled.dtype)
    for _, places, _ in window.taps():
        counts[places] += 1
    return counts.reshape((-1,) + (1,) * (pooled.ndim - 1 - axis))


def _first_matches(value: Array, maxima: Array, axis: int, window: Window) -> Iterator[Array]:
    unmatched = np.ones(maxima.shape, bool)
    for places, elements in _taps(axis, window):
        matched = value[elements] == maxima[places]
        matched &= unmatched[places]
        unmatched[places] ^= matched
        yield matched


def _where(mask: Array, value: Array) -> Array:
    """`value` or zero. Masking the bits is quicker than `np.where`, and unlike a product it clears a NaN."""
    kept: Array = value.view(f"u{value.itemsize}") * mask
    return kept.view(value.dtype)


@kernel("MaxPool", dtypes=REAL)
def max_pool(
    value: Array,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Padding,
    explicit_paddings: tuple[int, ...] = (),
    data_format: Format2D = "NHWC",
) -> Array:
    return _Pooling(value.shape, ksize, strides, padding, data_format, explicit_paddings).maximum(value)


@kernel("MaxPoolGrad", dtypes=REAL)
def max_pool_grad(
    orig_input: Array,
    orig_output: Array,
    grad: Array,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Padding,
    explicit_paddings: tuple[int, ...] = (),
    data_format: Format2D = "NHWC",
) -> Array:
    pooling = _Pooling(orig_input.shape, ksize, strides, padding, data_format, explicit_paddings)
    return pooling.maximum_gradient(orig_input, orig_output, grad)


@kernel("MaxPoolV2", dtypes=REAL)
def max_pool_v2(
    value: Array, ksize: Index, strides: Index, *, padding: _Implicit, data_format: Format2D = "NHWC"
) -> Array:
    pooling = _Pooling(value.shape, per_axis(ksize, "ksize"), per_axis(strides, "strides"), padding, data_format)
    return pooling.maximum(value)


@kernel("MaxPoolGradV2", dtypes=REAL)
def max_pool_grad_v2(
    orig_input: Array,
    orig_output: Array,
    grad: Array,
    ksize: Index,
    strides: Index,
    *,
    padding: _Implicit,
    data_format: Format2D = "NHWC",
) -> Array:
    pooling = _Pooling(orig_input.shape, per_axis(ksize, "ksize"), per_axis(strides, "strides"), padding, data_format)
    return pooling.maximum_gradient(orig_input, orig_output, grad)


@kernel("MaxPool3D", dtypes=FLOAT)
def max_pool_3d(
    value: Array,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: _Implicit,
    data_format: Format3D = "NDHWC",
) -> Array:
    return _Pooling(value.shape, ksize, strides, padding, data_format).maximum(value)


@kernel("MaxPool3DGrad", dtypes=FLOAT)
def max_pool_3d_grad(
    orig_input: Array,
    orig_output: Array,
    grad: Array,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: _Implicit,
    data_format: Format3D = "NDHWC",
) -> Array:
    return _Pooling(orig_input.shape, ksize, strides, padding, data_format).maximum_gradient(
        orig_input, orig_output, grad
    )


@kernel("AvgPool", dtypes=FLOAT)
def avg_pool(
    value: Array,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: _Implicit,
    data_format: Format2D = "NHWC",
) -> Array:
    return _Pooling(value.shape, ksize, strides, padding, data_format).average(value)


@kernel("AvgPool3D", dtypes=FLOAT)
def avg_pool_3d(
    value: Array,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: _Implicit,
    data_format: Format3D = "NDHWC",
) -> Array:
    return _Pooling(value.shape, ksize, strides, padding, data_format).average(value)


@kernel("AvgPoolGrad", dtypes=FLOAT)
def avg_pool_grad(
    orig_input_shape: Index,
    grad: Array,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: _Implicit,
    data_format: Format2D = "NHWC",
) -> Array:
    shape = shape_operand(orig_input_shape, "orig_input_shape")
    return _Pooling(shape, ksize, strides, padding, data_format).average_gradient(grad)


@kernel("AvgPool3DGrad", dtypes=FLOAT)
def avg_pool_3d_grad(
    orig_input_shape: Index,
    grad: Array,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: _Implicit,
    data_format: Format3D = "NDHWC",
) -> Array:
    shape = shape_operand(orig_input_shape, "orig_input_shape")
    return _Pooling(shape, ksize, strides, padding, data_format).average_gradient(grad)
