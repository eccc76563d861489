"""Ops that round floats to the levels of a quantized type and leave them floats, for quantization-aware training."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import float_format, require_same_shape
from tensorsession_server.kernels.arrays import FLOAT32, axis_in, require_min_rank, require_shape, scalar_int
from tensorsession_server.kernels.registry import FLOAT, Array, Index, kernel

Rounding: TypeAlias = Literal["HALF_TO_EVEN", "HALF_UP"]

_SINGLE = {FLOAT32}


def _nudged(low: Any, high: Any, num_bits: int, narrow_range: bool) -> tuple[Array, Array, Array, Array]:
    """The range, moved so that zero is exactly a level; the distance between levels; and its inverse."""
    if not 2 <= num_bits <= 16:
        raise InvalidArgument(f"num_bits must be from 2 to 16, but is {num_bits}")
    first, last = np.float32(narrow_range), np.float32(2**num_bits - 1)
    step = (high - low) / (last - first)
    zero = np.floor(np.clip(first - low / step, first, last) + np.float32(0.5))
    return (first - zero) * step, (last - zero) * step, step, (last - first) / (high - low)


def _rounded(inputs: Array, low: Any, high: Any, num_bits: int, narrow_range: bool) -> Array:
    least, most, step, per_step = _nudged(low, high, num_bits, narrow_range)
    levels = np.floor((np.clip(inputs, least, most) - least) * per_step + np.float32(0.5))
    zero = np.floor(-least * per_step + np.float32(0.5))
    return np.where((low == 0) & (high == 0), np.float32(0), (levels - zero) * step)


def _gradients(
    gradients: Array, inputs: Array, low: Any, high: Any, num_bits: int, narrow_range: bool
) -> tuple[Array, Array, Array]:
    require_same_shape(gradients=gradients, inputs=inputs)
    least, most, _, _ = _nudged(low, high, num_bits, narrow_range)
    below, above = inputs < least, inputs > most  # neither, for a range of 0 to 0, whose bounds here are NaN
    axes = tuple(range(inputs.ndim - np.ndim(low)))
    return gradients * ~(below | above), (gradients * below).sum(axes), (gradients * above).sum(axes)


def _fixed_range(low: float, high: float) -> tuple[np.float32, np.float32]:
    if not low < high:
        raise InvalidArgument(f"min must be less than max, but they are {low} and {high}")
    return np.float32(low), np.float32(high)


@kernel("FakeQuantWithMinMaxArgs", dtypes=_SINGLE)
def with_attributes(
    inputs: Array, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    return _rounded(inputs, *_fixed_range(min, max), num_bits, narrow_range)


@kernel("FakeQuantWithMinMaxArgsGradient", dtypes=_SINGLE)
def with_attributes_gradient(
    gradients: Array, inputs: Array, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    return _gradients(gradients, inputs, *_fixed_range(min, max), num_bits, narrow_range)[0]


def _register_with_inputs(op: str, per_channel: bool) -> None:
    def check(inputs: Array, low: Array, high: Array) -> None:
        require_min_rank(inputs, per_channel, "inputs")
        require_shape(low, inputs.shape[-1:] if per_channel else (), "min")
        require_same_shape(min=low, max=high)

    @kernel(op, dtypes=_SINGLE)
    def forward(inputs: Array, low: Array, high: Array, *, num_bits: int = 8, narrow_range: bool = False) -> Array:
        check(inputs, low, high)
        return _rounded(inputs, low, high, num_bits, narrow_range)

    @kernel(
        f"{op}Gradient", dtypes=_SINGLE, output_names=("backprops_wrt_input", "backprop_wrt_min", "backprop_wrt_max")
    )
    def backward(
        gradients: Array, inputs: Array, low: Array, high: Array, *, num_bits: int = 8, narrow_range: bool = False
    ) -> tuple[Array, Array, Array]:
        check(inputs, low, high)
        return _gradients(gradients, inputs, low, high, num_bits, narrow_range)


_register_with_inputs("FakeQuantWithMinMaxVars", per_channel=False)
_register_with_inputs("FakeQuantWithMinMaxVarsPerChannel", per_channel=True)


def _other_axes(input: Array, axis: int) -> tuple[int, ...]:
    """Those over which one range holds. An axis of -1 means none, and not the last."""
    return tuple(each for each in range(input.ndim) if axis == -1 or each != axis_in(axis, input.ndim))


def _given_range(input: Array, low: Array, high: Array, axis: int) -> tuple[Array, Array]:
    others = _other_axes(input, axis)
    require_shape(low, () if axis == -1 else (input.shape[axis],), "input_min")
    require_same_shape(input_min=low, input_max=high)
    return np.expand_dims(low, others), np.expand_dims(high, others)


@kernel("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4", dtypes=FLOAT)
def quantize_and_dequantize(
    input: Array,
    input_min: Array,
    input_max: Array,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: Rounding = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Array:
    if not 0 < num_bits < (62 if signed_input else 63):
        raise InvalidArgument(f"num_bits is {num_bits}, but must be from 1 to {61 if signed_input else 62}")
    others = _other_axes(input, axis)
    if not input.size:
        return input
    if range_given:
        low, high = _given_range(input, input_min, input_max, axis)
        if not (low <= high).all():
            raise InvalidArgument("input_min may not be greater than input_max")
    else:
        low, high = input.min(others, keepdims=True), input.max(others, keepdims=True)
    number = input.dtype.type
    first = number(narrow_range - 2 ** (num_bits - 1) if signed_input else 0)
    last = number(2 ** (num_bits - signed_input) - 1)
    unbounded = float_format(input.dtype).max
    low_scale = np.where(first * low > 0, first / low, unbounded)
    high_scale = np.where(last * high > 0, last / high, unbounded)
    # The end that allows the smaller scale is kept, and the other is moved to suit it.
    keeps_low = low_scale < high_scale
    scale, step = np.minimum(low_scale, high_scale), np.where(keeps_low, low / first, high / last)
    if range_given:
        input = np.clip(input, np.where(keeps_low, low, first * step), np.where(keeps_low, last * step, high))
    levels = np.rint(input * scale) if round_mode == "HALF_TO_EVEN" else np.floor(input * scale + number(0.5))
    return np.asarray(levels * step, input_min.dtype)


@kernel("QuantizeAndDequantizeV3", dtypes=FLOAT)
def quantize_and_dequantize_to_bits(
    input: Array,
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
        input,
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
def quantize_and_dequantize_gradient(
    gradients: Array, input: Array, input_min: Array, input_max: Array, *, axis: int = -1
) -> tuple[Array, Array, Array]:
    require_same_shape(gradients=gradients, input=input)
    low, high = _given_range(input, input_min, input_max, axis)
    inside = (input >= low) & (input <= high)
    return gradients * inside.astype(input.dtype), np.zeros_like(input_min), np.zeros_like(input_max)
