"""Ops that round floats to the levels that a few bits could hold, for training a model that will be quantized."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow, require_same_shape
from tensorsession_server.kernels.arrays import FLOAT32, axis_in, require_min_rank, require_shape, scalar_int, widened
from tensorsession_server.kernels.registry import FLOAT, Array, Index, kernel


class _Levels:
    """Even steps from about `low` to about `high`, moved so that zero is one of them."""

    def __init__(self, low: Array, high: Array, num_bits: int, narrow_range: bool) -> None:
        if not 2 <= num_bits <= 16:
            raise InvalidArgument(f"num_bits is {num_bits}, but must be from 2 to 16")
        first, last = int(narrow_range), 2**num_bits - 1
        # A range that has not been learned yet gives zeros, and lets every gradient through.
        self.unset = (low == 0) & (high == 0)
        self.step = (high - low) / (last - first)
        zero = np.floor(np.clip(first - low / self.step, first, last) + 0.5)
        self.low, self.high = (first - zero) * self.step, (last - zero) * self.step

    def nearest(self, inputs: Array) -> Array:
        steps = (inputs.clip(self.low, self.high) - self.low) / self.step - np.floor(0.5 - self.low / self.step)
        return np.where(self.unset, 0, np.floor(steps + 0.5) * self.step)

    def gradients(self, grad: Array, inputs: Array) -> tuple[Array, Array, Array]:
        require_same_shape(gradients=grad, inputs=inputs)
        axes = tuple(range(inputs.ndim - self.step.ndim))
        inside = self.unset | ((inputs >= self.low) & (inputs <= self.high))
        return grad * inside, (grad * (inputs < self.low)).sum(axes), (grad * (inputs > self.high)).sum(axes)


def _fixed(low: float, high: float, num_bits: int, narrow_range: bool) -> _Levels:
    if not low < high:
        raise InvalidArgument(f"min must be less than max, but they are {low} and {high}")
    return _Levels(np.array(low, FLOAT32), np.array(high, FLOAT32), num_bits, narrow_range)


@kernel("FakeQuantWithMinMaxArgs", dtypes={FLOAT32})
def fake_quant(
    inputs: Array, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    return _fixed(min, max, num_bits, narrow_range).nearest(inputs)


@kernel("FakeQuantWithMinMaxArgsGradient", dtypes={FLOAT32})
def fake_quant_grad(
    gradients: Array, inputs: Array, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    return _fixed(min, max, num_bits, narrow_range).gradients(gradients, inputs)[0]


def _register_learned(op: str, per_channel: bool) -> None:
    def levels(inputs: Array, low: Array, high: Array, num_bits: int, narrow_range: bool) -> _Levels:
        require_min_rank(inputs, per_channel, "inputs")
        require_shape(low, inputs.shape[-1:] if per_channel else (), "min")
        require_same_shape(min=low, max=high)
        return _Levels(low, high, num_bits, narrow_range)

    @kernel(op, dtypes={FLOAT32})
    def forward(inputs: Array, low: Array, high: Array, *, num_bits: int = 8, narrow_range: bool = False) -> Array:
        return levels(inputs, low, high, num_bits, narrow_range).nearest(inputs)

    names = ("backprops_wrt_input", "backprop_wrt_min", "backprop_wrt_max")

    @kernel(f"{op}Gradient", dtypes={FLOAT32}, output_names=names)
    def backward(
        gradients: Array, inputs: Array, low: Array, high: Array, *, num_bits: int = 8, narrow_range: bool = False
    ) -> tuple[Array, Array, Array]:
        return levels(inputs, low, high, num_bits, narrow_range).gradients(gradients, inputs)


_register_learned("FakeQuantWithMinMaxVars", per_channel=False)
_register_learned("FakeQuantWithMinMaxVarsPerChannel", per_channel=True)


def _bounds(value: Array, low: Array, high: Array, axis: int) -> tuple[Array, Array]:
    """Shaped to broadcast. An `axis` of -1 means one range for the whole tensor."""
    require_shape(low, () if axis == -1 else (value.shape[axis_in(axis, value.ndim)],), "input_min")
    require_same_shape(input_min=low, input_max=high)
    shape = [size if at == axis else 1 for at, size in enumerate(value.shape)]
    return low.reshape(shape), high.reshape(shape)


def _other_axes(value: Array, axis: int) -> tuple[int, ...]:
    if not -1 <= axis < value.ndim:
        raise InvalidArgument(f"axis is {axis}, but must be -1 or an axis of shape {value.shape}")
    return tuple(at for at in range(value.ndim) if at != axis)


@kernel("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4", dtypes=FLOAT)
def quantize_and_dequantize(
    value: Array,
    input_min: Array,
    input_max: Array,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: Literal["HALF_TO_EVEN", "HALF_UP"] = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Array:
    if not 0 < num_bits < 63 - signed_input:
        raise InvalidArgument(f"num_bits is {num_bits}, but must be from 1 to {62 - signed_input}")
    axes, wide = _other_axes(value, axis), widened(value)
    if not value.size:
        return value
    if range_given:
        low, high = _bounds(value, widened(input_min), widened(input_max), axis)
        if (low > high).any():
            raise InvalidArgument("input_min cannot be more than input_max")
    else:
        low, high = wide.min(axes, keepdims=True), wide.max(axes, keepdims=True)
    last = float(2 ** (num_bits - signed_input) - 1)
    first = -(last + 1 - narrow_range) if signed_input else 0.0
    largest = np.finfo(wide.dtype).max
    by_low, by_high = np.where(first * low > 0, first / low, largest), np.where(last * high > 0, last / high, largest)
    step = np.where(by_low < by_high, low / first, high / last)
    scaled = (wide.clip(first * step, last * step) if range_given else wide) * np.minimum(by_low, by_high)
    return narrow((np.rint(scaled) if round_mode == "HALF_TO_EVEN" else np.floor(scaled + 0.5)) * step, value.dtype)


@kernel("QuantizeAndDequantizeV3", dtypes=FLOAT)
def quantize_and_dequantize_v3(
    value: Array,
    input_min: Array,
    input_max: Array,
    num_bits: Index,
    *,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
) -> Array:
    return quantize_and_dequantize(
        value,
        input_min,
        input_max,
        signed_input=signed_input,
        num_bits=scalar_int(num_bits, "num_bits"),
        range_given=range_given,
        narrow_range=narrow_range,
        axis=axis,
    )


@kernel(
    "QuantizeAndDequantizeV4Grad",
    dtypes=FLOAT,
    output_names=("input_backprop", "input_min_backprop", "input_max_backprop"),
)
def quantize_and_dequantize_grad(
    gradients: Array, value: Array, input_min: Array, input_max: Array, *, axis: int = -1
) -> tuple[Array, Array, Array]:
    require_same_shape(gradients=gradients, input=value)
    _other_axes(value, axis)
    low, high = _bounds(value, input_min, input_max, axis)
    inside = (value >= low) & (value <= high)
    return np.where(inside, gradients, np.zeros_like(gradients)), np.zeros_like(input_min), np.zeros_like(input_max)
