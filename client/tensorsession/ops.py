"""Graph ops, named and broadcast as in NumPy. Each takes values, handles, arrays or Python numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, overload

import numpy as np

from tensorsession._graph import value as _build
from tensorsession._graph.value import Value, cast, transpose
from tensorsession._graph.value import absolute as abs
from tensorsession._protocol.dtypes import as_dtype
from tensorsession.errors import InvalidArgument

# fmt: off
__all__ = [
    "abs", "add", "all", "any", "argmax", "argmin", "cast", "clip", "concat", "constant", "cos", "divide", "equal",
    "exp", "expand_dims", "floor", "gather", "identity", "log", "log_softmax", "matmul", "max", "maximum", "mean",
    "min", "minimum", "multiply", "not_equal", "one_hot", "ones_like", "prod", "random_normal", "random_uniform",
    "raw", "relu", "reshape", "shape", "sigmoid", "sign", "sin", "softmax", "sqrt", "square", "stack", "subtract",
    "sum", "tanh", "transpose", "where", "zeros_like",
]
# fmt: on

_Axes: TypeAlias = "int | Sequence[int] | None"
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def _unary(op: str, meaning: str, *, fractional: bool = False) -> Callable[[object], Value]:
    def build(x: object, /) -> Value:
        return _build.unary(op, _build.inexact(_build.as_value(x)) if fractional else x)

    build.__doc__ = meaning
    return build


def _binary(op: str, meaning: str, *, compares: bool = False) -> Callable[[object, object], Value]:
    def build(x: object, y: object, /) -> Value:
        return _build.binary(op, x, y, _build.BOOL if compares else None)

    build.__doc__ = meaning
    return build


def _reduce(op: str, x: object, axis: _Axes, keepdims: bool) -> Value:
    value = _build.as_value(x)
    if value.dtype == _build.BOOL and op in ("Sum", "Prod"):
        value = cast(value, _INT64)
    axes = _build.all_axes(value) if axis is None else _build.indices(axis)
    return _build.apply(op, (value, axes), value.dtype, keep_dims=bool(keepdims))


def _position_of(op: str, x: object, axis: int | None) -> Value:
    value = reshape(x, (-1,)) if axis is None else _build.as_value(x)
    return _build.apply(op, (value, _build.indices(axis or 0)), _INT64)


def _random(op: str, shape: object, dtype: object, seed: int | None) -> Value:
    seeds = {} if seed is None else {"seed": seed, "seed2": 1}
    node = _build.Node(op, (_build.indices(shape),), {"dtype": as_dtype(dtype), **seeds}, distinct=True)
    return Value(node, as_dtype(dtype))


cos = _unary("Cos", "The cosine of each element.", fractional=True)
exp = _unary("Exp", "e to the power of each element.", fractional=True)
floor = _unary("Floor", "Each element, rounded down.", fractional=True)
log = _unary("Log", "The natural logarithm of each element.", fractional=True)
log_softmax = _unary("LogSoftmax", "The logarithm of `softmax`, worked out without underflow.")
ones_like = _unary("OnesLike", "Ones, with the dtype and shape of `x`.")
relu = _unary("Relu", "Each element, or 0 if it is negative.")
sigmoid = _unary("Sigmoid", "1 / (1 + exp(-x)).", fractional=True)
sign = _unary("Sign", "-1, 0 or 1 for each element.")
sin = _unary("Sin", "The sine of each element.", fractional=True)
softmax = _unary("Softmax", "Probabilities from logits, along the last axis.")
sqrt = _unary("Sqrt", "The square root of each element.", fractional=True)
square = _unary("Square", "Each element times itself.")
tanh = _unary("Tanh", "The hyperbolic tangent of each element.", fractional=True)
zeros_like = _unary("ZerosLike", "Zeros, with the dtype and shape of `x`.")

add = _binary("AddV2", "x + y.")
equal = _binary("Equal", "Whether the elements are equal. `==` compares values by identity.", compares=True)
matmul = _binary("NumpyMatMul", "x @ y.")
maximum = _binary("Maximum", "The greater of each pair of elements.")
minimum = _binary("Minimum", "The lesser of each pair of elements.")
multiply = _binary("Mul", "x * y.")
not_equal = _binary("NotEqual", "Whether the elements differ.", compares=True)
subtract = _binary("Sub", "x - y.")


def divide(x: object, y: object, /) -> Value:
    """x / y. Integers give float64."""
    return _build.true_divide(x, y)


def constant(value: object, dtype: object = None) -> Value:
    """An array or a Python value, as a graph value."""
    return _build.as_value(value, None if dtype is None else as_dtype(dtype))


def identity(x: object, *, name: str | None = None) -> Value:
    """`x`, with a name by which a run can fetch it and a trace shows it."""
    value = _build.as_value(x)
    return Value(_build.Node("Identity", (value,), name=name), value.dtype)


def sum(x: object, axis: _Axes = None, *, keepdims: bool = False) -> Value:
    """The sum along `axis`, or of everything. Integers keep their dtype, and bools give int64."""
    return _reduce("Sum", x, axis, keepdims)


def prod(x: object, axis: _Axes = None, *, keepdims: bool = False) -> Value:
    """The product along `axis`, or of everything."""
    return _reduce("Prod", x, axis, keepdims)


def mean(x: object, axis: _Axes = None, *, keepdims: bool = False) -> Value:
    """The mean along `axis`, or of everything. Integers and bools give float64."""
    return _reduce("Mean", _build.inexact(_build.as_value(x)), axis, keepdims)


def max(x: object, axis: _Axes = None, *, keepdims: bool = False) -> Value:
    """The greatest element along `axis`, or of all."""
    return _reduce("Max", x, axis, keepdims)


def min(x: object, axis: _Axes = None, *, keepdims: bool = False) -> Value:
    """The least element along `axis`, or of all."""
    return _reduce("Min", x, axis, keepdims)


def all(x: object, axis: _Axes = None, *, keepdims: bool = False) -> Value:
    """Whether every bool is true, along `axis` or at all."""
    return _reduce("All", x, axis, keepdims)


def any(x: object, axis: _Axes = None, *, keepdims: bool = False) -> Value:
    """Whether some bool is true, along `axis` or at all."""
    return _reduce("Any", x, axis, keepdims)


def argmax(x: object, axis: int | None = None) -> Value:
    """Where the greatest element is, along `axis` or in the flattened tensor."""
    return _position_of("ArgMax", x, axis)


def argmin(x: object, axis: int | None = None) -> Value:
    """Where the least element is, along `axis` or in the flattened tensor."""
    return _position_of("ArgMin", x, axis)


def clip(x: object, low: object, high: object) -> Value:
    """Each element, brought within `low` and `high`."""
    return minimum(maximum(x, low), high)


def where(condition: object, x: object, y: object) -> Value:
    """From `x` where `condition` is true, and else from `y`."""
    left, right = _build.alike("where", (x, y))
    return _build.apply("SelectV2", (_build.as_value(condition), left, right), left.dtype)


def shape(x: object) -> Value:
    """The shape of `x` when it runs, as int32."""
    return _build.unary("Shape", x, _INT32)


def reshape(x: object, shape: object) -> Value:
    """The same elements in another shape, of which one size may be -1."""
    value = _build.as_value(x)
    sizes = _build.indices((shape,) if isinstance(shape, int | np.integer) else shape)
    return _build.apply("Reshape", (value, sizes), value.dtype)


def expand_dims(x: object, axis: int) -> Value:
    """With a new axis of length 1."""
    value = _build.as_value(x)
    return _build.apply("ExpandDims", (value, _build.indices(axis)), value.dtype)


def _joinable(op: str, values: Iterable[object]) -> list[Value]:
    joined = _build.alike(op, values)
    if not joined:
        raise InvalidArgument(f"{op} needs at least one value")
    return joined


def concat(values: Iterable[object], axis: int = 0) -> Value:
    """Joins along an axis that they have."""
    joined = _joinable("concat", values)
    if len(joined) == 1:
        return joined[0]
    return _build.apply("ConcatV2", (*joined, _build.indices(axis)), joined[0].dtype)


def stack(values: Iterable[object], axis: int = 0) -> Value:
    """Joins along a new axis."""
    joined = _joinable("stack", values)
    return _build.apply("Pack", joined, joined[0].dtype, axis=axis)


def gather(x: object, indices: object, axis: int = 0) -> Value:
    """The slices of `x` at `indices`, which count from 0, along `axis`."""
    value = _build.as_value(x)
    return _build.apply("GatherV2", (value, _build.as_value(indices), _build.indices(axis)), value.dtype)


def one_hot(indices: object, depth: object, dtype: object = "float32") -> Value:
    """With a new last axis of length `depth`: 1 at each index, and 0 elsewhere."""
    on, off = (constant(np.array(number, as_dtype(dtype))) for number in (1, 0))
    return _build.apply("OneHot", (_build.as_value(indices), _build.indices(depth), on, off), on.dtype)


def random_normal(shape: object, dtype: object = "float32", *, seed: int | None = None) -> Value:
    """New numbers in each run, with mean 0 and deviation 1. With a `seed`, each session draws the same series."""
    return _random("RandomStandardNormal", shape, dtype, seed)


def random_uniform(shape: object, dtype: object = "float32", *, seed: int | None = None) -> Value:
    """New numbers in each run, from 0 up to 1. With a `seed`, each session draws the same series."""
    return _random("RandomUniform", shape, dtype, seed)


@overload
def raw(
    op: str,
    *inputs: object,
    attrs: dict[str, object] | None = None,
    dtype: object = None,
    name: str | None = None,
    after: Iterable[Value] = (),
    outputs: None = None,
) -> Value: ...
@overload
def raw(
    op: str,
    *inputs: object,
    attrs: dict[str, object] | None = None,
    dtype: object = None,
    name: str | None = None,
    after: Iterable[Value] = (),
    outputs: int,
) -> list[Value]: ...
def raw(
    op: str,
    *inputs: object,
    attrs: dict[str, object] | None = None,
    dtype: object = None,
    name: str | None = None,
    after: Iterable[Value] = (),
    outputs: int | None = None,
) -> Value | list[Value]:
    """Any op of the server's, by TensorFlow's name and with its inputs and `attrs`, in which a type is a NumPy dtype.

    `dtype` says what it gives, so that Python numbers beside it take that dtype. It runs after the values in `after`.
    With `outputs`, the result is a list of that many. An op with no output can be one of a run's `targets`.
    """
    node = _build.Node(op, map(_build.as_value, inputs), attrs, name=name, distinct=name is None, after=after)
    element = None if dtype is None else as_dtype(dtype)
    return Value(node, element) if outputs is None else [Value(node, element, output) for output in range(outputs)]
