"""Activation functions and biases, with their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow, require_same_shape, sum_over
from tensorsession_server.kernels.arrays import require_min_rank, reserve_result, widened
from tensorsession_server.kernels.registry import FLOAT, NUMERIC, REAL, Array, DType, kernel

_SELU_SCALE = 1.0507009873554804934193349852946
_SELU_FLOOR = 1.7580993408473768599402175208123  # the function tends to minus this


def _register_activation(op: str, formula: Callable[[Array], Any], dtypes: frozenset[DType]) -> None:
    @kernel(op, dtypes=dtypes)
    def activation(features: Array) -> Array:
        return narrow(formula(widened(features)), features.dtype)


_register_activation(
    "Relu", lambda x: x.clip(0, np.inf) if x.dtype.kind == "f" else np.maximum(x, 0), REAL
)  # clip is quicker
_register_activation("Relu6", lambda x: x.clip(0, 6), REAL)
_register_activation("Elu", lambda x: np.where(x < 0, np.expm1(x), x), FLOAT)
_register_activation("Selu", lambda x: np.where(x < 0, _SELU_FLOOR * np.expm1(x), _SELU_SCALE * x), FLOAT)
_register_activation("Softplus", lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))), FLOAT)
_register_activation("Softsign", lambda x: x / (1 + abs(x)), FLOAT)


def _register_gradient(op: str, formula: Callable[[Array, Array], Any], dtypes: frozenset[DType]) -> None:
    @kernel(op, dtypes=dtypes)
    def gradient(gradients: Array, features: Array) -> Array:
        require_same_shape(gradients=gradients, features=features)
        return narrow(formula(widened(gradients), widened(features)), features.dtype)


# Those of Elu and Selu are given the function's output, and the others its input.
_register_gradient("ReluGrad", lambda dy, x: dy * (x > 0), REAL)
_register_gradient("Relu6Grad", lambda dy, x: dy * ((x > 0) & (x < 6)), REAL)
_register_gradient("EluGrad", lambda dy, y: np.where(y < 0, dy * (y + 1), dy), FLOAT)
_register_gradient("SeluGrad", lambda dy, y: dy * np.where(y >= 0, _SELU_SCALE, y + _SELU_FLOOR), FLOAT)
_register_gradient("SoftplusGrad", lambda dy, x: dy / (1 + np.exp(-x)), FLOAT)
_register_gradient("SoftsignGrad", lambda dy, x: dy / np.square(1 + abs(x)), FLOAT)

_DEFAULT_ALPHA = float(np.float32(0.2))


@kernel("LeakyRelu", dtypes=FLOAT)
def leaky_relu(features: Array, *, alpha: float = _DEFAULT_ALPHA) -> Array:
    if 0 < alpha <= 1:  # several times quicker than choosing by sign
        result: Array = np.maximum(features, features * features.dtype.type(alpha))
        return result
    return leaky_relu_grad(features, features, alpha=alpha)


@kernel("LeakyReluGrad", dtypes=FLOAT)
def leaky_relu_grad(gradients: Array, features: Array, *, alpha: float = _DEFAULT_ALPHA) -> Array:
    require_same_shape(gradients=gradients, features=features)
    return np.where(features > 0, gradients, gradients * gradients.dtype.type(alpha))


def _channel_axis(value: Array, data_format: str) -> int:
    require_min_rank(value, 2, "the input")
    return 1 if data_format == "NCHW" else value.ndim - 1


@kernel("BiasAdd", "BiasAddV1", dtypes=NUMERIC)
def bias_add(value: Array, bias: Array, *, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Array:
    axis = _channel_axis(value, data_format)
    if bias.shape != (value.shape[axis],):  # NumPy would broadcast a bias of length 1
        raise InvalidArgument(f"bias has shape {bias.shape}, but axis {axis} of value has size {value.shape[axis]}")
    result: Array = value + bias.reshape(bias.shape + (1,) * (value.ndim - 1 - axis))
    return result


def sum_by_channel(value: Array, axis: int) -> Array:
    """Sums over every other axis."""
    reserve_result(value.shape[axis : axis + 1], value.dtype)
    total: Array = sum_over(widened(value), [other for other in range(value.ndim) if other != axis])
    return total


@kernel("BiasAddGrad", dtypes=NUMERIC)
def bias_add_grad(out_backprop: Array, *, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Array:
    return narrow(sum_by_channel(out_backprop, _channel_axis(out_backprop, data_format)), out_backprop.dtype)
