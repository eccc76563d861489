"""Convolution in any number of dimensions, and its two gradients, for tensors whose channels are last.

The patches under the filter are laid out as a matrix, a block at a time, and multiplied by the filter through BLAS.
A depthwise convolution has no sum over channels for BLAS to do, so it is summed straight from the input.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorsession._protocol.dtypes import Array, DType
from tensorsession_server.kernels.array.padding import interior, pad_with
from tensorsession_server.kernels.arrays import along, expect_loop, reserve_result, zeros
from tensorsession_server.kernels.nn.windows import Window
from tensorsession_server.kernels.threads import cut, product, share, threads_for
from tensorsession_server.kernels.work import reserve

# A block of patches stays in a core's own cache, unless that would leave too few to be worth a pass over the filter.
_BLOCK_BYTES = 512 * 1024
_LEAST_PATCHES = 256
# Einsum takes about as long for a multiply-add as BLAS does for this many, and so does copying an element of a patch.
_SLOWNESS = 12

# Images, and their rows.
_Block: TypeAlias = tuple[slice, slice]


class Convolution:
    """The filter has shape (*taps, inputs of a group, outputs). No tensor may be empty."""

    def __init__(self, batch: int, windows: Sequence[Window], channels: int, filter_shape: tuple[int, ...]) -> None:
        self.batch, self.windows, self.channels, self.filter_shape = batch, windows, channels, filter_shape
        self.places = tuple(window.places for window in windows)
        self.taps, self.group_inputs, self.outputs = filter_shape[:-2], filter_shape[-2], filter_shape[-1]
        self.groups = channels // self.group_inputs
        self.is_depthwise = self.group_inputs == 1 and self.groups > 1
        self.borders = [(0, 0), *((window.before, window.after) for window in windows), (0, 0)]
        elements = batch * math.prod(self.places) * math.prod(self.taps)
        self.threads = threads_for(elements * (self.group_inputs * self.outputs + _SLOWNESS * channels))

    def output(self, image: Array, weights: Array) -> Array:
        weights = np.ascontiguousarray(weights)
        shape = (self.batch, *self.places, self.outputs)
        reserve_result(shape, image.dtype)
        patches = self._patches(self._padded(image))
        blocks = self._blocks(image.dtype)
        if self.groups == 1 and (len(blocks) == 1 or (patches.flags.c_contiguous and math.prod(self.taps) == 1)):
            (matrix,) = self._matrices(patches)
            return product(matrix, weights.reshape(-1, self.outputs), (len(matrix), self.outputs)).reshape(shape)
        result = np.empty(shape, image.dtype)
        if self.is_depthwise:
            weights = weights.repeat(self._lanes(patches)[0].shape[-1] // self.outputs, -2).reshape(*self.taps, -1)

        def convolve(block: _Block) -> None:
            if self.is_depthwise:
                lanes, taps, rows = self._lanes(patches[block])
                out = result[block].reshape(lanes.shape[len(taps) :])
                np.einsum(f"{taps}{rows}x,{taps}x->{rows}x", lanes, weights, out=out)
            else:
                np.matmul(self._matrices(patches[block]), self._by_group(weights), out=self._by_group(result[block]))

        share(convolve, blocks, self.threads)
        return result

    def filter_gradient(self, image: Array, grad: Array) -> Array:
        patches = self._patches(self._padded(image))
        blocks = self._blocks(image.dtype)
        if self.groups == 1 and len(blocks) == 1:
            (matrix,) = self._matrices(patches)
            reserve_result(self.filter_shape, image.dtype)
            shape = matrix.shape[1], self.outputs
            return product(matrix.T, grad.reshape(-1, self.outputs), shape).reshape(self.filter_shape)
        # A total for each run of blocks, so that the sum does not depend on which thread takes which.
        runs = cut(len(blocks), self.threads)
        totals = zeros((len(runs), *self.filter_shape), image.dtype)

        def add_up(run: int) -> None:
            for block in blocks[runs[run]]:
                if self.is_depthwise:
                    lanes, taps, rows = self._lanes(patches[block])
                    shares = grad[block].reshape(lanes.shape[len(taps) :])
                    sums = np.einsum(f"{taps}{rows}x,{rows}x->{taps}x", lanes, shares)
                    totals[run] += sums.reshape(*self.taps, -1, self.outputs).sum(axis=-2, keepdims=True)
                else:
                    total = self._by_group(totals[run])
                    total += self._matrices(patches[block]).swapaxes(1, 2) @ self._by_group(grad[block])

        share(add_up, range(len(runs)), self.threads)
        result: Array = totals.sum(axis=0)
        return result

    def input_gradient(self, weights: Array, grad: Array) -> Array:
        if mirror := self._mirror():
            flipped = np.flip(weights, tuple(range(len(self.taps))))
            return mirror.output(grad, flipped if self.is_depthwise else flipped.swapaxes(-1, -2))
        space = [window.before + window.length + window.after for window in self.windows]
        padded = zeros((self.batch, *space, self.channels), grad.dtype)
        patches = self._patches(padded)
        expect_loop(math.prod(self.taps), grad.size)

        def spread(blocks: Sequence[_Block]) -> None:
            for block in blocks:
                rows = np.ascontiguousarray(grad[block])
                # Patches overlap, but the elements under one tap do not.
                for tap in itertools.product(*map(range, self.taps)):
                    under_tap = patches[block][along(1 + len(self.taps), *tap)]
                    under_tap += self._through_tap(rows, weights[tap])

        by_images = itertools.groupby(self._blocks(grad.dtype), lambda block: block[0])
        share(spread, [list(blocks) for _, blocks in by_images], self.threads)
        return np.ascontiguousarray(interior(padded, self.borders))

    def _mirror(self) -> Convolution | None:
        """The convolution that gives the input's gradient from the output's and the flipped filter, if one is quick."""
        if self.outputs > (self.channels if self.is_depthwise else 4 * self.channels if self.groups == 1 else 0):
            return None
        windows = []
        for length, size, stride, dilation, before, after, places in self.windows:
            reach = (size - 1) * dilation
            if stride > 1 or max(before, after) > reach or reach > length:
                return None
            windows.append(Window(places, size, 1, dilation, reach - before, reach - after, length))
        inputs = 1 if self.is_depthwise else self.outputs
        return Convolution(self.batch, windows, self.outputs, (*self.taps, inputs, self.channels))

    def _through_tap(self, grad: Array, weights: Array) -> Array:
        """The gradient at the input's channels, from that at the outputs and one tap's weights."""
        if self.is_depthwise and self.outputs == self.channels:
            scaled: Array = grad * weights[0]
            return scaled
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

    def _blocks(self, dtype: DType) -> list[_Block]:
        """Cuts the output into runs of whole images, or else runs of one image's rows."""
        height, width = self.places[0], math.prod(self.places[1:])
        row_size = width * (self.outputs if self.is_depthwise else math.prod(self.taps) * self.channels)
        rows = max(1, _BLOCK_BYTES // (row_size * dtype.itemsize))
        if self.is_depthwise:
            rows = min(rows, -(-self.batch * height // self.threads))
        else:
            rows = min(max(rows, _LEAST_PATCHES // width), self.batch * height)
        reserve((self.threads, rows, row_size), dtype)
        if rows < height:
            runs = cut(height, -(-height // rows))
            return [(slice(image, image + 1), run) for image in range(self.batch) for run in runs]
        return [(images, slice(None)) for images in cut(self.batch, -(-self.batch // (rows // height)))]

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
