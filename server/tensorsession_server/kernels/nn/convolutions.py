"""The convolution ops: their attributes, layouts and checks. `convolving.py` does the arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorsession.errors import Error, InvalidArgument, Unimplemented
from tensorsession_server.kernels.arithmetic import narrow
from tensorsession_server.kernels.arrays import INT32, require_shape, shape_operand, widened, zeros
from tensorsession_server.kernels.nn.convolving import Convolution
from tensorsession_server.kernels.nn.windows import Format2D, Format3D, Padding, channel_axis, check_per_axis, slide
from tensorsession_server.kernels.registry import FLOAT, Array, Index, kernel


@dataclass(frozen=True, slots=True)
class _Op:
    strides: Sequence[int]
    dilations: Sequence[int] | None
    padding: Padding
    explicit_paddings: Sequence[int]
    data_format: str
    # A depthwise filter has shape (*taps, channels, outputs for each channel).
    depthwise: bool

    def output(self, image: Array, weights: Array) -> Array:
        is_conv_2d = len(self.data_format) == 4 and not self.depthwise
        convolution, shape = self._plan(image.shape, weights.shape, Unimplemented if is_conv_2d else InvalidArgument)
        if convolution is None:
            return zeros(shape, image.dtype)
        result = convolution.output(self._to_core(image), widened(weights).reshape(convolution.filter_shape))
        return self._from_core(narrow(result, image.dtype))

    def input_gradient(self, input_shape: tuple[int, ...], weights: Array, grad: Array) -> Array:
        convolution, shape = self._plan(input_shape, weights.shape)
        require_shape(grad, shape, "out_backprop")
        if convolution is None:
            return zeros(input_shape, grad.dtype)
        result = convolution.input_gradient(widened(weights).reshape(convolution.filter_shape), self._to_core(grad))
        return self._from_core(narrow(result, grad.dtype))

    def filter_gradient(self, image: Array, filter_shape: tuple[int, ...], grad: Array) -> Array:
        convolution, shape = self._plan(image.shape, filter_shape)
        require_shape(grad, shape, "out_backprop")
        if convolution is None:
            return zeros(filter_shape, grad.dtype)
        result = convolution.filter_gradient(self._to_core(image), self._to_core(grad))
        return narrow(result, grad.dtype).reshape(filter_shape)

    def _to_core(self, tensor: Array) -> Array:
        return widened(tensor if self.data_format[-1] == "C" else np.moveaxis(tensor, 1, -1))

    def _from_core(self, tensor: Array) -> Array:
        return tensor if self.data_format[-1] == "C" else np.moveaxis(tensor, -1, 1)

    @functools.lru_cache(1024)  # noqa: B019 (an `_Op` is a few numbers)
    def _plan(
        self, input_shape: tuple[int, ...], filter_shape: tuple[int, ...], refusal: type[Error] = InvalidArgument
    ) -> tuple[Convolution | None, tuple[int, ...]]:
        """The convolution, unless a tensor is empty and leaves nothing to compute, and the shape of its output."""
        rank, channel = len(self.data_format), channel_axis(self.data_format)
        dilations = [1] * rank if self.dilations is None else self.dilations
        for name, steps in (("strides", self.strides), ("dilations", dilations)):
            check_per_axis(name, steps, self.data_format)
            if steps[0] != 1 or steps[channel] != 1:
                raise refusal(f"{name} must be 1 for the batch and the channels, but are {list(steps)}")
        if len(filter_shape) != rank:
            raise InvalidArgument(f"the filter needs rank {rank}, but has shape {filter_shape}")
        sizes = [1, *filter_shape[:-2]]
        sizes.insert(channel, 1)
        windows = slide(
            input_shape, sizes, self.strides, dilations, self.padding, self.explicit_paddings, self.data_format
        )
        grouped_shape = self._grouped(filter_shape, input_shape[channel])
        shape = tuple(grouped_shape[-1] if axis == channel else window.places for axis, window in enumerate(windows))
        if 0 in shape or 0 in input_shape or 0 in filter_shape:
            return None, shape
        del windows[channel], windows[0]
        return Convolution(input_shape[0], windows, input_shape[channel], grouped_shape), shape

    def _grouped(self, filter_shape: tuple[int, ...], channels: int) -> tuple[int, ...]:
        """The filter's shape as (*taps, inputs of a group, outputs)."""
        *taps, inputs, outputs = filter_shape
        if self.depthwise:
            if inputs != channels:
                raise InvalidArgument(f"the input has {channels} channels, but the filter is for {inputs}")
            return (*taps, 1, inputs * outputs)
        if 0 in taps:
            raise InvalidArgument(f"the filter needs a tap or more along each axis, but has shape {filter_shape}")
        if not inputs or channels % inputs:
            raise InvalidArgument(f"the input's {channels} channels do not make whole groups of the filter's {inputs}")
        if channels and outputs % (channels // inputs):
            raise InvalidArgument(f"the filter's {outputs} outputs do not divide among {channels // inputs} groups")
        return filter_shape


def _register_2d(name: str, depthwise: bool) -> None:
    dtypes = FLOAT if depthwise else FLOAT | {INT32}

    @kernel(name, dtypes=dtypes)
    def convolve(
        image: Array,
        weights: Array,
        *,
        strides: tuple[int, ...],
        padding: Padding,
        explicit_paddings: tuple[int, ...] = (),
        data_format: Format2D = "NHWC",
        dilations: tuple[int, ...] | None = None,
    ) -> Array:
        return _Op(strides, dilations, padding, explicit_paddings, data_format, depthwise).output(image, weights)

    @kernel(f"{name}BackpropInput", dtypes=dtypes)
    def backprop_input(
        input_sizes: Index,
        weights: Array,
        out_backprop: Array,
        *,
        strides: tuple[int, ...],
        padding: Padding,
        explicit_paddings: tuple[int, ...] = (),
        data_format: Format2D = "NHWC",
        dilations: tuple[int, ...] | None = None,
    ) -> Array:
        shape = shape_operand(input_sizes, "input_sizes")
        if len(shape) == 2 and weights.ndim == out_backprop.ndim == 4:  # the height and width alone
            batch, channels = len(out_backprop), weights.shape[2]
            shape = (batch, *shape, channels) if data_format == "NHWC" else (batch, channels, *shape)
        op = _Op(strides, dilations, padding, explicit_paddings, data_format, depthwise)
        return op.input_gradient(shape, weights, out_backprop)

    @kernel(f"{name}BackpropFilter", dtypes=dtypes)
    def backprop_filter(
        image: Array,
        filter_sizes: Index,
        out_backprop: Array,
        *,
        strides: tuple[int, ...],
        padding: Padding,
        explicit_paddings: tuple[int, ...] = (),
        data_format: Format2D = "NHWC",
        dilations: tuple[int, ...] | None = None,
    ) -> Array:
        op = _Op(strides, dilations, padding, explicit_paddings, data_format, depthwise)
        return op.filter_gradient(image, shape_operand(filter_sizes, "filter_sizes"), out_backprop)


_register_2d("Conv2D", depthwise=False)
_register_2d("DepthwiseConv2dNative", depthwise=True)


@kernel("Conv3D", dtypes=FLOAT)
def conv_3d(
    image: Array,
    weights: Array,
    *,
    strides: tuple[int, ...],
    padding: Padding,
    data_format: Format3D = "NDHWC",
    dilations: tuple[int, ...] | None = None,
) -> Array:
    return _Op(strides, dilations, padding, (), data_format, depthwise=False).output(image, weights)


@kernel("Conv3DBackpropInputV2", dtypes=FLOAT)
def conv_3d_backprop_input(
    input_sizes: Index,
    weights: Array,
    out_backprop: Array,
    *,
    strides: tuple[int, ...],
    padding: Padding,
    data_format: Format3D = "NDHWC",
    dilations: tuple[int, ...] | None = None,
) -> Array:
    op = _Op(strides, dilations, padding, (), data_format, depthwise=False)
    return op.input_gradient(shape_operand(input_sizes, "input_sizes"), weights, out_backprop)


@kernel("Conv3DBackpropFilterV2", dtypes=FLOAT)
def conv_3d_backprop_filter(
    image: Array,
    filter_sizes: Index,
    out_backprop: Array,
    *,
    strides: tuple[int, ...],
    padding: Padding,
    data_format: Format3D = "NDHWC",
    dilations: tuple[int, ...] | None = None,
) -> Array:
    op = _Op(strides, dilations, padding, (), data_format, depthwise=False)
    return op.filter_gradient(image, shape_operand(filter_sizes, "filter_sizes"), out_backprop)
