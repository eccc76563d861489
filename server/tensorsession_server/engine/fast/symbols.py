"""Stand-ins for arrays. A kernel that is called with them makes its checks now, and leaves only its NumPy calls.

So compiled code has no second set of formulas: it gives the kernels' own results, bit for bit. A kernel that looks at
an element, or that does anything not listed here, raises `Untraceable`, and compiled code calls it whole.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import EllipsisType, NoneType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from tensorsession._protocol.dtypes import DType
from tensorsession_server.engine.fast.source import Line, Variable, constant, scalar_operator
from tensorsession_server.kernels.arithmetic import broadcast_shape

_MAX_CALLS = 200
_BASIC_INDEX = (int, slice, EllipsisType, NoneType)


class Untraceable(BaseException):
    pass


def stand_in(shape: tuple[int, ...], dtype: DType) -> Any:
    """An array of zeros that takes no memory."""
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), 0, (0,) * len(shape))


class Tracer:
    """Collects the lines of one kernel."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        # NumPy clears some errors, and tries another way.
        self.has_refused = False

    def require(self, condition: object) -> None:
        if not condition:
            self.has_refused = True
            raise Untraceable

    def write(
        self, expression: str, operands: Sequence[Any], shape: Sequence[int], dtype: DType, overwrite: str = ""
    ) -> Symbol:
        self.require(len(self.lines) < _MAX_CALLS and not dtype.hasobject)
        result = Variable(tuple(shape), dtype, is_new=True)
        inputs = [each.variable if isinstance(each, Symbol) else constant(each) for each in operands]
        self.lines.append(Line(f"{{out}} = {expression}", inputs, [result], overwrite))
        return Symbol(self, result, is_private=True)


def _places(start: int, stop: int) -> str:
    return ", ".join(f"{{{place}}}" for place in range(start, stop))


class Symbol(NDArrayOperatorsMixin):
    # A kernel asks only so as to reserve room for a copy.
    flags = SimpleNamespace(c_contiguous=False)

    def __init__(self, tracer: Tracer, variable: Variable, is_private: bool = False) -> None:
        assert variable.shape is not None and variable.dtype is not None
        self._tracer = tracer
        self.variable = variable
        # The kernel made it, and has no view of it, so a write to it can be treated as a new value.
        self._is_private = is_private
        self.shape, self.dtype = variable.shape, variable.dtype
        self.ndim, self.size, self.itemsize = len(self.shape), math.prod(self.shape), self.dtype.itemsize
        self.nbytes = self.size * self.itemsize

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self._tracer.has_refused = True
        raise Untraceable

    # An array's `**` has short cuts that round otherwise than the ufunc.
    __getattr__ = __array__ = __bool__ = __iter__ = __index__ = __float__ = __pow__ = __ipow__ = _refuse

    def __len__(self) -> int:
        return self.shape[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Symbol:
        (out,) = options.pop("out", (None,))
        self._tracer.require(method in ("__call__", "reduce"))
        if method == "reduce":
            result = self._reduce(ufunc, **options)
        else:
            dtype = options.pop("dtype", None)
            result = self._call(ufunc, operands)
            self._tracer.require(not options and (dtype is None or dtype == result.dtype == self.dtype))
        if out is None:
            return result
        self._tracer.require(isinstance(out, Symbol) and out._is_private)
        self._tracer.require((out.shape, out.dtype) == (result.shape, result.dtype))
        out.variable = result.variable
        return out  # type: ignore[no-any-return]

    def _call(self, ufunc: np.ufunc, operands: Sequence[Any]) -> Symbol:
        kinds = [type(each) if type(each) in (int, float, complex) else each.dtype for each in operands]
        *dtypes, dtype = ufunc.resolve_dtypes((*kinds, None))
        # A ufunc takes an array of rank 0 more quickly than a number.
        operands = [
            each if isinstance(each, Symbol | np.ndarray) else np.array(each, its_dtype)
            for each, its_dtype in zip(operands, dtypes, strict=True)
        ]
        call = f"{{0}}({_places(1, len(operands) + 1)}"
        if ufunc is np.matmul:
            x, y = (each.shape for each in operands)
            self._tracer.require(min(len(x), len(y)) > 1 and x[-1] == y[-2])
            shape = (*self._broadcast([x[:-2], y[:-2]]), x[-2], y[-1])
            return self._tracer.write(f"{call})", [ufunc, *operands], shape, dtype)
        self._tracer.require(ufunc.signature is None)
        shape = self._broadcast([each.shape for each in operands])
        if not shape and (operator := scalar_operator(ufunc, [each.dtype for each in operands])):
            scalars = [each if isinstance(each, Symbol) else each[()] for each in operands]
            # An array of rank 0 would go the long way, through the ufunc.
            is_array = [isinstance(each, Symbol) and not each.variable.may_be_scalar for each in operands]
            terms = [f"{{{place}}}{'[()]' * unwrap}" for place, unwrap in enumerate(is_array)]
            return self._tracer.write(operator.format(*terms), scalars, (), dtype)
        out = "out={0}" if ufunc in (np.maximum, np.minimum) else "{0}"
        return self._tracer.write(f"{call}{{into}})", [ufunc, *operands], shape, dtype, out)

    def _broadcast(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        shape = shapes[0]
        for other in shapes[1:]:
            if other != shape:
                shape = self._refuse() if (both := broadcast_shape(shape, other)) is None else both
        return shape

    def _reduce(
        self, ufunc: np.ufunc, axis: Any = 0, dtype: Any = None, keepdims: bool = False, **options: Any
    ) -> Symbol:
        self._tracer.require(self.size and options.keys() <= {"initial"})
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        shape = [1 if each in axes else size for each, size in enumerate(self.shape) if keepdims or each not in axes]
        operands = [ufunc.reduce, self, axes, dtype, None, keepdims, *options.values()]
        dtype = ufunc.reduce(np.zeros(1, self.dtype), 0, dtype).dtype
        return self._tracer.write(f"{{0}}({_places(1, len(operands))})", operands, shape, dtype)

    def sum(self, axis: Any = None, **options: Any) -> Symbol:
        return self._reduce(np.add, axis, **options)

    def max(self, axis: Any = None, **options: Any) -> Symbol:
        return self._reduce(np.maximum, axis, **options)

    def __array_function__(self, function: Any, _: Any, operands: Sequence[Any], options: dict[str, Any]) -> Symbol:
        self._tracer.require(not options and function in (np.where, np.concatenate, np.zeros))
        if function is np.zeros:
            return self._tracer.write("{0}({1}, {2})", [function, *operands], *operands)
        if function is np.where:
            dtype = np.result_type(*(each.dtype if isinstance(each, Symbol) else each for each in operands[1:]))
            shape = self._broadcast([getattr(each, "shape", ()) for each in operands])
            return self._tracer.write("{0}({1}, {2}, {3})", [function, *operands], shape, dtype)
        parts, axis = operands
        self._tracer.require(all(part.dtype == self.dtype for part in parts))
        sizes = list(self.shape)
        sizes[axis] = sum(part.shape[axis] for part in parts)
        expression = f"{{0}}(({_places(2, len(parts) + 2)},), {{1}})"
        return self._tracer.write(expression, [function, axis, *parts], sizes, self.dtype)

    def astype(self, dtype: Any) -> Symbol:
        return self._tracer.write("{0}.astype({1})", [self, np.dtype(dtype)], self.shape, np.dtype(dtype))

    def copy(self) -> Symbol:
        return self._tracer.write("{0}.copy()", [self], self.shape, self.dtype)

    def clip(self, low: float, high: float) -> Symbol:
        self._tracer.require(self.dtype.kind == "f")
        bounds = [np.array(bound, self.dtype) for bound in (low, high)]
        return self._tracer.write("{0}.clip({1}, {2}{into})", [self, *bounds], self.shape, self.dtype, "{0}")

    def conjugate(self) -> Any:
        self._is_private = False
        return np.conjugate(self) if self.dtype.kind == "c" else self

    def _view(self, method: str, *arguments: Any) -> Symbol:
        self._tracer.require(not any(isinstance(argument, Symbol) for argument in arguments))
        like = getattr(stand_in(self.shape, self.dtype), method)(*arguments)
        keeps_order = method in ("reshape", "squeeze", "view") or (
            method == "__getitem__" and like.size == self.size and not any(getattr(i, "step", 0) for i in arguments[0])
        )
        self._is_private = False
        if keeps_order and (like.shape, like.dtype) == (self.shape, self.dtype):
            return self
        expression = "{0}[{1}]" if method == "__getitem__" else f"{{0}}.{method}({_places(1, len(arguments) + 1)})"
        view = self._tracer.write(expression, [self, *arguments], like.shape, like.dtype)
        view.variable.make_view_of([self.variable], is_whole=keeps_order)
        view._is_private = False
        return view

    def __getitem__(self, index: Any) -> Symbol:
        index = index if isinstance(index, tuple) else (index,)
        self._tracer.require(all(type(part) in _BASIC_INDEX for part in index))
        return self._view("__getitem__", index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._tracer.require(self._is_private and self.ndim and isinstance(value, Symbol) and value.dtype == self.dtype)
        self._tracer.require(type(index) is tuple and all(type(part) in _BASIC_INDEX for part in index))
        self._tracer.require(stand_in(self.shape, self.dtype)[index].shape == value.shape)
        changed = self._tracer.write("{0}; {0}[{1}] = {2}", [self, index, value], self.shape, self.dtype)
        changed.variable.make_view_of([self.variable], is_whole=True)
        self.variable = changed.variable

    def reshape(self, *shape: Any) -> Symbol:
        return self._view("reshape", stand_in(self.shape, self.dtype).reshape(*shape).shape)

    def squeeze(self, *axes: Any) -> Symbol:
        return self._view("squeeze", *axes)

    def view(self, dtype: Any) -> Symbol:
        self._tracer.require(np.dtype(dtype).itemsize == self.itemsize)
        return self._view("view", np.dtype(dtype))

    def transpose(self, *axes: Any) -> Symbol:
        return self._view("transpose", *axes)

    def swapaxes(self, one: int, other: int) -> Symbol:
        return self._view("swapaxes", one, other)

    @property
    def T(self) -> Symbol:
        return self.transpose()

    @property
    def mT(self) -> Symbol:
        return self.swapaxes(-1, -2)
