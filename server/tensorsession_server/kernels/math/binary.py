"""Functions of two tensors that broadcast together, element by element, and AddN."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import STRING, VARIANT, DType
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import (
    choose,
    divide_toward_zero,
    join_parts,
    narrow,
    require_same_shape,
    reserve_broadcast,
    sum_dtype,
)
from tensorsession_server.kernels.arrays import widened
from tensorsession_server.kernels.registry import (
    BOOL,
    COMPLEX,
    FLOAT,
    HALF,
    INEXACT,
    INTEGER,
    NUMERIC,
    REAL,
    SIGNED,
    UNSIGNED,
    Array,
    kernel,
)
from tensorsession_server.kernels.work import reserve_bytes
from tensorsession_server.memory.values import box, size_of

Formula: TypeAlias = Callable[[Array, Array], Any]

_FULL_FLOAT = FLOAT - HALF


def _concatenate(x: Array, y: Array) -> Array:
    count = math.prod(reserve_broadcast(x.shape, y.shape, STRING))
    if count:
        reserve_bytes(size_of(x) * (count // x.size) + size_of(y) * (count // y.size))
    return np.asarray(np.add(x, y), STRING)


def _by_nonzero(divide: Formula) -> Formula:
    def checked(x: Array, y: Array) -> Any:
        if x.size and np.count_nonzero(y) != y.size:
            raise InvalidArgument("integer division by zero")
        return divide(x, y)

    return checked


def _integer_power(x: Array, y: Array) -> Any:
    if x.size and y.size and y.min() < 0:
        raise InvalidArgument(f"an integer cannot be raised to a negative power, such as {y.min()}")
    return np.power(x, y)


def _float_power(x: Array, y: Array) -> Any:
    """`np.power` takes a hundred times as long as a product when the base is negative."""
    exponent = None if y.ndim else float(y)
    if exponent in (1, 2, 3):
        return x if exponent == 1 else x * x if exponent == 2 else x * x * x
    return np.power(x, y)


def _shift(shift: Formula) -> Formula:
    return lambda x, y: shift(x, np.clip(y, 0, 8 * y.itemsize - 1))


def _zero_where(is_zero: Any, values: Array) -> Array:
    return choose(is_zero, np.zeros((), values.dtype), values)


def _squared_distance(x: Array, y: Array) -> Any:
    difference = x - y
    return difference.conjugate() * difference


# For each op, its formula for each set of dtypes.
_FORMULAS: dict[tuple[str, ...], dict[frozenset[DType], Formula]] = {
    ("Add", "AddV2"): {NUMERIC: np.add, frozenset({STRING}): _concatenate},
    ("Sub",): {NUMERIC: np.subtract},
    ("Mul",): {NUMERIC: np.multiply},
    ("Div", "RealDiv"): {INEXACT: np.divide, INTEGER: _by_nonzero(divide_toward_zero)},
    ("TruncateDiv",): {FLOAT: lambda x, y: np.trunc(x / y), INTEGER: _by_nonzero(divide_toward_zero)},
    ("FloorDiv",): {FLOAT: lambda x, y: np.floor(x / y), INTEGER: _by_nonzero(np.floor_divide)},
    ("FloorMod",): {FLOAT: np.remainder, INTEGER: _by_nonzero(np.remainder)},
    ("Mod", "TruncateMod"): {FLOAT: np.fmod, INTEGER: _by_nonzero(np.fmod)},
    ("Pow",): {_FULL_FLOAT: _float_power, HALF | COMPLEX | UNSIGNED: np.power, SIGNED: _integer_power},
    ("Maximum",): {REAL: np.maximum},
    ("Minimum",): {REAL: np.minimum},
    ("SquaredDifference",): {REAL: lambda x, y: np.square(x - y), COMPLEX: _squared_distance},
    ("MulNoNan",): {INEXACT: lambda x, y: _zero_where(y == 0, x * y)},
    ("DivNoNan",): {INEXACT: lambda x, y: _zero_where(y == 0, x / y)},
    ("Xdivy",): {INEXACT: lambda x, y: _zero_where(x == 0, x / y)},
    ("Xlogy",): {INEXACT: lambda x, y: _zero_where(x == 0, x * np.log(y))},
    ("Xlog1py",): {INEXACT: lambda x, y: _zero_where(x == 0, x * np.log1p(y))},
    ("Atan2",): {FLOAT: np.arctan2},
    ("NextAfter",): {_FULL_FLOAT: np.nextafter},
    ("Complex",): {_FULL_FLOAT: join_parts},
    ("BitwiseAnd",): {INTEGER: np.bitwise_and},
    ("BitwiseOr",): {INTEGER: np.bitwise_or},
    ("BitwiseXor",): {INTEGER: np.bitwise_xor},
    ("LeftShift",): {INTEGER: _shift(np.left_shift)},
    ("RightShift",): {INTEGER: _shift(np.right_shift)},
    ("Less",): {REAL: np.less},
    ("LessEqual",): {REAL: np.less_equal},
    ("Greater",): {REAL: np.greater},
    ("GreaterEqual",): {REAL: np.greater_equal},
    ("LogicalAnd",): {BOOL: np.logical_and},
    ("LogicalOr",): {BOOL: np.logical_or},
}


def _register_broadcasting(ops: tuple[str, ...], rules: Mapping[frozenset[DType], Formula]) -> None:
    formulas = {dtype: formula for dtypes, formula in rules.items() for dtype in dtypes}
    ufuncs = {dtype: formula for dtype, formula in formulas.items() if isinstance(formula, np.ufunc)}

    @kernel(*ops, dtypes=frozenset(formulas), ufuncs=ufuncs)
    def apply(x: Array, y: Array) -> Array:
        if x.shape != y.shape and x.ndim and y.ndim:
            reserve_broadcast(x.shape, y.shape, x.dtype)
        result: Array = formulas[x.dtype](x, y)
        return result


for _ops, _rules in _FORMULAS.items():
    _register_broadcasting(_ops, _rules)

# The gradient at a function's input, from its output `y` and the gradient `dy` there.
# For Tanh and Sigmoid, it is the graph that takes the conjugate of a complex `y`.
_GRADIENTS: dict[tuple[str, ...], Formula] = {
    ("TanhGrad",): lambda y, dy: dy * (1 - y * y),
    ("SigmoidGrad",): lambda y, dy: dy * y * (1 - y),
    ("SqrtGrad",): lambda y, dy: _zero_where(dy == 0, 0.5 * dy / y.conjugate()),
    ("RsqrtGrad",): lambda y, dy: _zero_where(dy == 0, -0.5 * dy * (y * y * y).conjugate()),
    ("ReciprocalGrad", "InvGrad"): lambda y, dy: _zero_where(dy == 0, -dy * (y * y).conjugate()),
}


def _register_gradient(ops: tuple[str, ...], formula: Formula) -> None:
    @kernel(*ops, dtypes=INEXACT)
    def gradient(y: Array, dy: Array) -> Array:
        if y.size != dy.size:
            require_same_shape(y=y, dy=dy)
        return narrow(formula(widened(y), widened(dy).reshape(y.shape)), y.dtype)


for _ops, _formula in _GRADIENTS.items():
    _register_gradient(_ops, _formula)


@kernel("AddN", "AccumulateNV2", dtypes=NUMERIC | {VARIANT})
def add_n(first: Array, *rest: Array) -> Array:
    for position, term in enumerate(rest, 1):
        if term.shape != first.shape:
            raise InvalidArgument(f"input 0 has shape {first.shape}, but input {position} has shape {term.shape}")
    if not rest:
        return first
    if first.dtype == VARIANT:
        return _add_variants(first, *rest)
    total: Array = np.add(first, rest[0], dtype=sum_dtype(first.dtype))
    for term in rest[1:]:
        total += term
    return narrow(total, first.dtype)


def _add_variants(*terms: Array) -> Array:
    if terms[0].ndim:
        raise InvalidArgument(f"variants are added as scalars, but these have shape {terms[0].shape}")
    things = [term.item()[0] for term in terms]
    kinds = {type(thing) for thing in things}
    if len(kinds) > 1 or not hasattr(things[0], "add"):
        raise InvalidArgument(f"variants that hold {' and '.join(sorted(k.__name__ for k in kinds))} cannot be added")
    return box(functools.reduce(lambda total, thing: total.add(thing), things), VARIANT)
