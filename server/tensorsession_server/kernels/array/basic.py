"""Constants, placeholders, and ops that hand a value on unchanged."""

from __future__ import annotations

import time

import numpy as np

from tensorsession._protocol.dtypes import STRING, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import PLAIN, AnyArray, Array, DType, Mask, Shape, kernel

_MAX_ASSERT_TEXT = 1000


@kernel("Const")
def const(*, value: Array, dtype: DType | None = None) -> Array:
    if dtype is not None and dtype != value.dtype:
        raise InvalidArgument(f"dtype is {dtype_name(dtype)}, but value is a tensor of {dtype_name(value.dtype)}")
    return value


@kernel("Placeholder", "PlaceholderV2")
def placeholder(*, dtype: DType, shape: Shape = None) -> Array:
    of_shape = "" if shape is None else f" of shape {shape}"
    raise InvalidArgument(
        f"the run needs this placeholder, so feed it a {dtype_name(dtype)} tensor{of_shape}", "MISSING_FEED"
    )


@kernel("PlaceholderWithDefault", constant_time=True)
def placeholder_with_default(default: Array, *, dtype: DType | None = None) -> Array:
    if dtype is not None and dtype != default.dtype:
        raise InvalidArgument(f"dtype is {dtype_name(dtype)}, but the default is {dtype_name(default.dtype)}")
    return default


@kernel("NoOp", "ControlTrigger")
def no_op() -> None:
    pass


@kernel("Identity", "RefIdentity", "Snapshot", "StopGradient", "PreventGradient", constant_time=True)
@kernel("DeepCopy", "GuaranteeConst", "DebugGradientIdentity", constant_time=True)
def identity(value: Array) -> Array:
    return value


@kernel("IdentityN", outputs="T", constant_time=True)
def identity_n(*values: AnyArray) -> list[AnyArray]:
    return list(values)


@kernel("LoopCond")
def loop_cond(predicate: Mask) -> Mask:
    if predicate.ndim:
        raise InvalidArgument(f"the loop's condition must be a scalar, but has shape {predicate.shape}")
    return predicate


@kernel("FakeParam")
def fake_param(*, dtype: DType) -> Array:
    """Fills an output of a branch that no one reads."""
    return np.full((), b"", STRING) if dtype == STRING else np.zeros((), dtype)


def is_true(value: Array) -> bool:
    """Python's truth for a scalar. A tensor of higher rank is true unless it is empty."""
    return bool(value.size if value.ndim else value)


@kernel("ToBool", dtypes=PLAIN, constant_time=True)
def to_bool(value: Array) -> Mask:
    return np.array(is_true(value))


@kernel("Timestamp", changes_state=False)
def timestamp(context: Context) -> AnyArray:
    return np.array(time.time())


@kernel("DeviceIndex")
def device_index(*, device_names: tuple[str, ...]) -> AnyArray:
    return np.array((*device_names, "CPU").index("CPU"), np.int32)


@kernel("Assert")
def assert_(context: Context, condition: Mask, *data: AnyArray, summarize: int = 3) -> None:
    if condition.ndim:
        raise InvalidArgument(f"condition must be a scalar, but has shape {condition.shape}")
    if not condition:
        shown = _MAX_ASSERT_TEXT if summarize < 0 else min(summarize, _MAX_ASSERT_TEXT)
        text = " ".join(f"[{_summary(tensor, shown)}]" for tensor in data[:_MAX_ASSERT_TEXT])
        raise InvalidArgument(f"assertion failed: {quote(text, _MAX_ASSERT_TEXT)[1:-1]}", "ASSERTION_FAILED")


def _summary(tensor: Array, shown: int) -> str:
    if tensor.dtype not in PLAIN:
        return dtype_name(tensor.dtype)
    words = [
        item[:_MAX_ASSERT_TEXT].decode(errors="replace") if isinstance(item, bytes) else str(item)
        for item in tensor.flat[:shown]
    ]
    return " ".join(words) + ("..." if tensor.size > shown else "")
