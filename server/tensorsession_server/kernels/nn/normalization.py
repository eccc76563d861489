"""Batch normalization and local response normalization, with their gradients."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow, require_same_shape
from tensorsession_server.kernels.arrays import expect_loop, require_rank, require_shape, widened, zeros
from tensorsession_server.kernels.nn.activations import sum_by_channel
from tensorsession_server.kernels.registry import FLOAT, AnyArray, Array, kernel

_Format: TypeAlias = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]
_Five: TypeAlias = tuple[Array, Array, Array, Array, Array]

_OUTPUTS = ("y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2")
_GRADIENTS = ("x_backprop", "scale_backprop", "offset_backprop")


class _Channels:
    """The channel axis of a batch, and the vectors that hold a number for each channel."""

    def __init__(self, x: Array, data_format: _Format, **vectors: Array) -> None:
        if x.ndim not in (4, 5):
            raise InvalidArgument(f"x needs rank 4 or 5, but has shape {x.shape}")
        self._axis = x.ndim - 1 if data_format[-1] == "C" else 1
        self._shape = (x.shape[self._axis],) + (1,) * (x.ndim - 1 - self._axis)
        self.samples = x.size // max(self._shape[0], 1)
        for name, vector in vectors.items():
            if vector.dtype not in FLOAT:
                raise InvalidArgument(f"{name} must hold floats")
            require_shape(vector, self._shape[:1], name)

    def spread(self, vector: Array) -> Array:
        return widened(vector).reshape(self._shape)

    def sum(self, batch: Array) -> Array:
        return sum_by_channel(batch, self._axis)


@kernel("FusedBatchNorm", "FusedBatchNormV2", dtypes=FLOAT, output_names=_OUTPUTS)
def fused_batch_norm(
    x: Array,
    scale: AnyArray,
    offset: AnyArray,
    mean: AnyArray,
    variance: AnyArray,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: _Format = "NHWC",
    is_training: bool = True,
) -> _Five:
    """Gives y, the new running mean and variance, and the mean and variance that y was normalized by."""
    uses_running = not is_training or exponential_avg_factor != 1
    running = {"mean": mean, "variance": variance} if uses_running else {}
    channels = _Channels(x, data_format, scale=scale, offset=offset, **running)
    if is_training:
        used_mean = channels.sum(x) / channels.samples
        y = widened(x) - channels.spread(used_mean)
        used_variance = channels.sum(np.square(y)) / channels.samples
        new_mean, new_variance = used_mean, used_variance * (channels.samples / max(channels.samples - 1, 1))
        if uses_running:
            new_mean = (1 - exponential_avg_factor) * mean + exponential_avg_factor * new_mean
            new_variance = (1 - exponential_avg_factor) * variance + exponential_avg_factor * new_variance
    else:
        new_mean, new_variance = used_mean, used_variance = mean, variance
        y = widened(x) - channels.spread(mean)
    if not x.size:  # as in TensorFlow, even when not training
        new_mean = new_variance = np.full(scale.shape, np.nan, scale.dtype)
    y *= channels.spread(scale / np.sqrt(used_variance + epsilon))
    y += channels.spread(offset)
    return (
        narrow(y, x.dtype),
        narrow(new_mean, scale.dtype),
        narrow(new_variance, scale.dtype),
        narrow(used_mean, scale.dtype),
        narrow(used_variance, scale.dtype),
    )


@kernel("FusedBatchNormV3", dtypes=FLOAT, output_names=(*_OUTPUTS, "reserve_space_3"))
def fused_batch_norm_v3(
    x: Array,
    scale: AnyArray,
    offset: AnyArray,
    mean: AnyArray,
    variance: AnyArray,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: _Format = "NHWC",
    is_training: bool = True,
) -> tuple[Array, Array, Array, Array, Array, Array]:
    outputs = fused_batch_norm(
        x,
        scale,
        offset,
        mean,
        variance,
        epsilon=epsilon,
        exponential_avg_factor=exponential_avg_factor,
        data_format=data_format,
        is_training=is_training,
    )
    return (*outputs, np.zeros((), scale.dtype))


@kernel(
    "FusedBatchNormGrad",
    "FusedBatchNormGradV2",
    dtypes=FLOAT,
    output_names=(*_GRADIENTS, "reserve_space_3", "reserve_space_4"),
)
def fused_batch_norm_grad(
    y_backprop: Array,
    x: Array,
    scale: AnyArray,
    mean: AnyArray,
    variance: AnyArray,
    *,
    epsilon: float = 1e-4,
    data_format: _Format = "NHWC",
    is_training: bool = True,
) -> _Five:
    require_same_shape(y_backprop=y_backprop, x=x)
    channels = _Channels(x, data_format, scale=scale, reserve_space_1=mean, reserve_space_2=variance)
    unused = np.zeros(0, scale.dtype)
    if not x.size:
        return x, zeros(scale.shape, scale.dtype), zeros(scale.shape, scale.dtype), unused, unused
    dy, centered = widened(y_backprop), widened(x) - channels.spread(mean)
    inverse_deviation = 1 / np.sqrt(variance + epsilon)
    offset_backprop = channels.sum(dy)
    scale_backprop = channels.sum(dy * centered) * inverse_deviation
    if is_training:  # x also acts through the batch's mean and variance
        centered *= channels.spread(scale_backprop * inverse_deviation / channels.samples)
        centered += channels.spread(offset_backprop / channels.samples)
        dy = np.subtract(dy, centered, out=centered)
    x_backprop = np.multiply(dy, channels.spread(scale * inverse_deviation), out=centered)
    return (
        narrow(x_backprop, x.dtype),
        narrow(scale_backprop, scale.dtype),
        narrow(offset_backprop, scale.dtype),
        unused,
        unused,
    )


@kernel("FusedBatchNormGradV3", dtypes=FLOAT, output_names=(*_GRADIENTS, "reserve_space_4", "reserve_space_5"))
def fused_batch_norm_grad_v3(
    y_backprop: Array,
    x: Array,
    scale: AnyArray,
    mean: AnyArray,
    variance: AnyArray,
    _unused: AnyArray,
    *,
    epsilon: float = 1e-4,
    data_format: _Format = "NHWC",
    is_training: bool = True,
) -> _Five:
    return fused_batch_norm_grad(
        y_backprop, x, scale, mean, variance, epsilon=epsilon, data_format=data_format, is_training=is_training
    )


def _neighbourhood_sums(x: Array, radius: int) -> Array:
    """For each channel, the sum of those within `radius` of it."""
    require_rank(x, 4, "the input")
    if radius < 0:
        raise InvalidArgument(f"depth_radius must be 0 or more, but is {radius}")
    sums = x.copy()
    distances = range(1, min(radius + 1, x.shape[-1] if x.size else 0))
    expect_loop(len(distances), x.size)
    for distance in distances:
        sums[..., distance:] += x[..., :-distance]
        sums[..., :-distance] += x[..., distance:]
    return sums


@kernel("LRN", dtypes=FLOAT)
def lrn(image: Array, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5) -> Array:
    x = widened(image)
    return narrow(x * (bias + alpha * _neighbourhood_sums(x * x, depth_radius)) ** -beta, image.dtype)


@kernel("LRNGrad", dtypes=FLOAT)
def lrn_grad(
    input_grads: Array,
    input_image: Array,
    output_image: Array,
    *,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
) -> Array:
    require_same_shape(input_grads=input_grads, input_image=input_image, output_image=output_image)
    dy, x, y = widened(input_grads), widened(input_image), widened(output_image)
    norm = bias + alpha * _neighbourhood_sums(x * x, depth_radius)
    dx = dy * norm**-beta - 2 * alpha * beta * x * _neighbourhood_sums(dy * y / norm, depth_radius)
    return narrow(dx, input_image.dtype)
