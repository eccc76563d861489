"""Convolution in any number of dimensions, and its two gradients, for tensors whose channels are last.

The patches under the filter are laid out as a matrix, a block at a time, and multiplied by the filter through BLAS.
A depthwise convolution has no sum over channels for BLAS to do, so it is summed straight from the input.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorsession._protocol.dtypes import Array, DType
from tensorsession_server.kernels.array.padding import interior, pad_with
from tensorsession_server.kernels.arrays import along, empty, expect_loop, zeros
from tensorsession_server.kernels.nn.windows import Window
from tensorsession_server.kernels.work import reserve

# Enough rows to keep BLAS busy, and few enough to stay in the cache.
_BLOCK_BYTES = 2 * 1024 * 1024


class Convolution:
    """The filter has shape (*taps, inputs of a group, outputs). No tensor may be empty."""

    def __init__(self, batch: int, windows: Sequence[Window], channels: int, filter_shape: tuple[int, ...]) -> None:
        self.batch, self.windows, self.channels, self.filter_shape = batch, windows, channels, filter_shape
        self.places = tuple(window.places for window in windows)
        self.taps, self.group_inputs, self.outputs = filter_shape[:-2], filter_shape[-2], filter_shape[-1]
        self.groups = channels // self.group_inputs
        self.is_depthwise = self.group_inputs == 1 and self.groups > 1
        self.borders = [(0, 0), *((window.before, window.after) for window in windows), (0, 0)]

    def output(self, image: Array, weights: Array) -> Array:
        weights = np.ascontiguousarray(weights)
        result = empty((self.batch, *self.places, self.outputs), image.dtype)
        patches = self._patches(self._padded(image))
        for block in self._blocks(image.dtype):
            if self.is_depthwise:
                lanes, taps, rows = self._lanes(patches[block])
                repeated = np.tile(weights[..., 0, :], lanes.shape[-1] // self.outputs)
                out = result[block].reshape(lanes.shape[len(taps) :])
                np.einsum(f"{taps}{rows}x,{taps}x->{rows}x", lanes, repeated, out=out)
            else:
                matrices = self._matrices(patches[block])
                np.matmul(matrices, self._by_group(weights), out=self._by_group(result[block]))
        return result

    def filter_gradient(self, image: Array, grad: Array) -> Array:
        result = zeros(self.filter_shape, image.dtype)
        patches = self._patches(self._padded(image))
        for block in self._blocks(image.dtype):
            if self.is_depthwise:
                lanes, taps, rows = self._lanes(patches[block])
                sums = np.einsum(
                    f"{taps}{rows}x,{rows}x->{taps}x", lanes, grad[block].reshape(lanes.shape[len(taps) :])
                )
                result += sums.reshape(*self.taps, -1, self.outputs).sum(axis=-2, keepdims=True)
            else:
                total = self._by_group(result)
                total += self._matrices(patches[block]).swapaxes(1, 2) @ self._by_group(grad[block])
        return result

    def input_gradient(self, weights: Array, grad: Array) -> Array:
        space = [window.before + window.length + window.after for window in self.windows]
        padded = zeros((self.batch, *space, self.channels), grad.dtype)
        patches = self._patches(padded)
        expect_loop(math.prod(self.taps), grad.size)
        for block in self._blocks(grad.dtype):
            rows = np.ascontiguousarray(grad[block])
            # Patches overlap, but the elements under one tap do not.
            for tap in itertools.product(*map(range, self.taps)):
                under_tap = patches[block][along(1 + len(self.taps), *tap)]
                under_tap += self._through_tap(rows, weights[tap])
        return np.ascontiguousarray(interior(padded, self.borders))

    def _through_tap(self, grad: Array, weights: Array) -> Array:
        """The gradient at the input's channels, from that at the outputs and one tap's weights."""
        if self.is_depthwise and self.outputs == self.channels:
            product: Array = grad * weights[0]
            return product
        result = np.empty((*grad.shape[:-1], self.channels), grad.dtype)
        transposed = self._by_group(weights).swapaxes(1, 2)
        np.matmul(self._by_group(grad), transposed, out=self._by_group(result))
        return result

    def _padded(self, image: Array) -> Array:
        if self.is_depthwise and self.outputs > self.channels:  # each output gets its own copy of its input
            reserve((*image.shape[:-1], self.outputs), image.dtype)
            image = image.repeat(self.outputs // self.channels, axis=-1)
        return np.ascontiguousarray(pad_with(image, self.borders, np.zeros((), image.dtype)))

    def _patches(self, padded: Array) -> Array:
        """A view of shape (batch, *places, *taps, channels)."""
        image_step, *steps, channel_step = padded.strides
        axes = list(zip(steps, self.windows, strict=True))
        return as_strided(
            padded,
            (self.batch, *self.places, *self.taps, padded.shape[-1]),
            (
                image_step,
                # A stride or dilation that is never taken may be too large for an offset in bytes.
                *(step * min(window.stride, padded.size) for step, window in axes),
                *(step * min(window.dilation, padded.size) for step, window in axes),
                channel_step,
            ),
        )

    def _blocks(self, dtype: DType) -> Iterator[tuple[slice, slice]]:
        """Cuts the output into runs of whole images, or else runs of one image's rows."""
        height = self.places[0]
        row_size = (
            math.prod(self.places[1:]) * math.prod(self.taps) * (self.outputs if self.is_depthwise else self.channels)
        )
        rows = min(max(1, _BLOCK_BYTES // (row_size * dtype.itemsize)), self.batch * height)
        reserve((rows, row_size), dtype)
        images = max(1, rows // height)
        for image, row in itertools.product(range(0, self.batch, images), range(0, height, rows)):
            yield slice(image, image + images), slice(row, row + rows)

    def _by_group(self, tensor: Array) -> Array:
        """Shape (groups, rows, that group's part of the last axis): a view, if `tensor` is contiguous."""
        return tensor.reshape(-1, self.groups, tensor.shape[-1] // self.groups).swapaxes(0, 1)

    def _taps_first(self, patches: Array) -> Array:
        rank = len(self.taps)
        return patches.transpose(*range(rank + 1, 2 * rank + 1), *range(rank + 1), -1)

    def _lanes(self, patches: Array) -> tuple[Array, str, str]:
        """A view of shape (*taps, *rows, a run of adjacent elements), with einsum's letters for the taps and rows."""
        lanes = self._taps_first(patches)
        if self.windows[-1].stride == 1:  # einsum is several times quicker on a whole row than on a few channels
            lanes = lanes.reshape(*lanes.shape[:-2], -1)
        return lanes, "ijk"[: len(self.taps)], "abcd"[: lanes.ndim - len(self.taps) - 1]

    def _matrices(self, patches: Array) -> Array:
        """For each group, a matrix with a row for each patch."""
        patch_size = math.prod(self.taps) * self.group_inputs
        if self.groups > 1:
            patches = np.moveaxis(patches.reshape(*patches.shape[:-1], self.groups, -1), -2, 0)
        elif self.taps[-1] * self.channels < self.places[-1]:  # copy along whichever gives the longer runs
            transposed = np.ascontiguousarray(np.moveaxis(self._taps_first(patches), -1, len(self.taps)))
            return transposed.reshape(1, patch_size, -1).swapaxes(1, 2)
        return np.ascontiguousarray(patches).reshape(self.groups, -1, patch_size)
