"""Graph values: immutable expressions that belong to no session."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tensorsession._graph.attributes import encode_attr, shape_attr
from tensorsession._protocol.arguments import integer
from tensorsession._protocol.arrays import as_array, is_python_value
from tensorsession._protocol.dtypes import DType, as_dtype, dtype_name, kind_of
from tensorsession.errors import InvalidArgument
from tensorsession.v1.graph_pb2 import NodeDef

# A larger array in an expression is fed with each run, so that new data adds no node.
_MAX_CONSTANT_ELEMENTS = 64
_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\-/]*")
BOOL = np.dtype(bool)


class Node:
    """One use of an op. `distinct` means that an equal node is still another one, as for a random op."""

    __slots__ = ("__weakref__", "after", "distinct", "feed", "inputs", "lowered", "name", "op", "template")

    def __init__(
        self,
        op: str,
        inputs: Iterable[Value] = (),
        attrs: Mapping[str, object] | None = None,
        *,
        name: str | None = None,
        distinct: bool = False,
        feed: object = None,
        after: Iterable[Value] = (),
    ) -> None:
        if name is not None and not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InvalidArgument(f"name {name!r} must start with a letter or digit, then have only those and _ . - /")
        definition = NodeDef(op=op)
        for key, value in (attrs or {}).items():
            encode_attr(key, value, definition.attr[key])
        self.op = op
        self.template = definition.SerializeToString(deterministic=True)
        self.inputs = tuple(inputs)
        self.after = tuple(after)
        self.name = name
        self.distinct = distinct
        self.feed = feed  # for a hidden feed, what to send
        self.lowered: Any = None


class Operand(ABC):
    """Whatever has NumPy's operators, and gives a `Value` for them. `==` is identity: use `ts.ops.equal`."""

    __slots__ = ()
    __array_ufunc__ = None  # so that `array + value` comes to __radd__

    @abstractmethod
    def _as_value(self) -> Value: ...

    # fmt: off
    def __add__(self, other: object) -> Value: return binary("AddV2", self, other)
    def __radd__(self, other: object) -> Value: return binary("AddV2", other, self)
    def __sub__(self, other: object) -> Value: return binary("Sub", self, other)
    def __rsub__(self, other: object) -> Value: return binary("Sub", other, self)
    def __mul__(self, other: object) -> Value: return binary("Mul", self, other)
    def __rmul__(self, other: object) -> Value: return binary("Mul", other, self)
    def __truediv__(self, other: object) -> Value: return true_divide(self, other)
    def __rtruediv__(self, other: object) -> Value: return true_divide(other, self)
    def __floordiv__(self, other: object) -> Value: return binary("FloorDiv", self, other)
    def __rfloordiv__(self, other: object) -> Value: return binary("FloorDiv", other, self)
    def __mod__(self, other: object) -> Value: return binary("FloorMod", self, other)
    def __rmod__(self, other: object) -> Value: return binary("FloorMod", other, self)
    def __pow__(self, other: object) -> Value: return binary("Pow", self, other)
    def __rpow__(self, other: object) -> Value: return binary("Pow", other, self)
    def __matmul__(self, other: object) -> Value: return binary("NumpyMatMul", self, other)
    def __rmatmul__(self, other: object) -> Value: return binary("NumpyMatMul", other, self)
    def __lt__(self, other: object) -> Value: return binary("Less", self, other, BOOL)
    def __le__(self, other: object) -> Value: return binary("LessEqual", self, other, BOOL)
    def __gt__(self, other: object) -> Value: return binary("Greater", self, other, BOOL)
    def __ge__(self, other: object) -> Value: return binary("GreaterEqual", self, other, BOOL)
    def __and__(self, other: object) -> Value: return _bitwise("And", self, other)
    def __rand__(self, other: object) -> Value: return _bitwise("And", other, self)
    def __or__(self, other: object) -> Value: return _bitwise("Or", self, other)
    def __ror__(self, other: object) -> Value: return _bitwise("Or", other, self)
    def __neg__(self) -> Value: return unary("Neg", self)
    def __abs__(self) -> Value: return absolute(self)
    # fmt: on

    def __invert__(self) -> Value:
        return unary("LogicalNot" if self._as_value().dtype == BOOL else "Invert", self)

    @property
    def T(self) -> Value:
        """With its axes reversed."""
        return transpose(self, None)

    def __getitem__(self, index: object) -> Value:
        return _strided_slice(self._as_value(), index if isinstance(index, tuple) else (index,))

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no elements here to iterate over; fetch it with session.run or session.get")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(f"{self!r} has no elements here; fetch it with session.run or session.get")


class Value(Operand):
    """An output of a graph node. Get one from `ts.placeholder`, `ts.ops`, or an operator."""

    __slots__ = ("__weakref__", "_dtype", "_node", "_output")

    def __init__(self, node: Node, dtype: DType | None, output: int = 0) -> None:
        self._node = node
        self._dtype = dtype
        self._output = output

    @property
    def dtype(self) -> DType | None:
        """None for a `ts.ops.raw` op whose dtype was not given."""
        return self._dtype

    def _as_value(self) -> Value:
        return self

    def __bool__(self) -> NoReturn:
        raise TypeError("a graph value has no truth until it is run; use ts.ops.where, or & and | for masks")

    def __repr__(self) -> str:
        name = f" {self._node.name!r}" if self._node.name else ""
        return f"<ts.Value {self._node.op}{name}{'' if self._dtype is None else ' ' + dtype_name(self._dtype)}>"


@dataclass(frozen=True, eq=False)
class Kept:
    """A fetch whose tensor stays on the server."""

    fetch: Value | str


def keep(fetch: object) -> Kept:
    """Marks a fetch, so that `run` gives a `Handle` for it and sends no elements. It adds no node."""
    return Kept(fetch if isinstance(fetch, str) else as_value(fetch))


def placeholder(dtype: object, shape: Iterable[int | None] | None = None, *, name: str | None = None) -> Value:
    """A value that each run feeds. None in `shape` is any length, and for the whole of it any shape."""
    element = as_dtype(dtype)
    node = Node("Placeholder", (), {"dtype": element, "shape": shape_attr(shape)}, name=name, distinct=name is None)
    return Value(node, element)


def hidden_feed(source: object, dtype: DType) -> Value:
    return Value(Node("Placeholder", (), {"dtype": dtype}, distinct=True, feed=source), dtype)


def as_value(thing: object, dtype: DType | None = None) -> Value:
    """`dtype` is for what is not in the graph yet: an array is cast to it, and Python numbers take it."""
    if hasattr(thing, "_as_value"):
        return thing._as_value()  # type: ignore[no-any-return]
    if isinstance(thing, Kept):
        raise InvalidArgument("ts.keep marks a fetch, so it must be outermost; use the value itself in an expression")
    array = as_array(thing, dtype, rounds=True)  # as NumPy does in arithmetic
    if array.size > _MAX_CONSTANT_ELEMENTS:
        return hidden_feed(array.copy(), array.dtype)  # a copy, as the caller may change the array
    return Value(Node("Const", (), {"dtype": array.dtype, "value": array}), array.dtype)


def alike(op: str, things: Iterable[object]) -> list[Value]:
    """The things as values of one dtype: that of the graph's values among them, or else of the first array."""
    given = [thing._as_value() if isinstance(thing, Operand) else thing for thing in things]
    dtypes = {thing.dtype for thing in given if isinstance(thing, Value) and thing.dtype is not None}
    if len(dtypes) > 1:
        names = " and ".join(sorted(map(dtype_name, dtypes)))
        raise InvalidArgument(f"{op} needs inputs of one dtype, but got {names}; use ts.ops.cast")
    if not dtypes:
        plain = [thing for thing in given if not isinstance(thing, Value)]
        arrays = [as_array(thing) for thing in [thing for thing in plain if not is_python_value(thing)][:1] or plain]
        dtypes = {np.result_type(*(array.dtype for array in arrays))} if arrays else set()
    dtype = dtypes.pop() if dtypes else None
    return [as_value(thing, dtype) for thing in given]


def apply(op: str, inputs: Iterable[Value], dtype: DType | None, **attrs: object) -> Value:
    return Value(Node(op, inputs, attrs), dtype)


def unary(op: str, x: object, dtype: DType | None = None) -> Value:
    value = as_value(x)
    return apply(op, (value,), value.dtype if dtype is None else dtype)


def binary(op: str, x: object, y: object, dtype: DType | None = None) -> Value:
    left, right = alike(op, (x, y))
    return apply(op, (left, right), next((known for known in (dtype, left.dtype) if known is not None), right.dtype))


def cast(x: object, dtype: object) -> Value:
    """Converts, as `astype` does."""
    value, wanted = as_value(x), as_dtype(dtype)
    return value if value.dtype is not None and value.dtype == wanted else apply("Cast", (value,), wanted, DstT=wanted)


def inexact(x: object) -> object:
    """Integers and bools as float64, for the ops to which NumPy gives a fractional result."""
    if isinstance(x, np.ndarray | np.generic) and kind_of(x.dtype) in "bi":
        return x.astype(np.float64)
    dtype = x._as_value().dtype if isinstance(x, Operand) else None
    return cast(x, np.float64) if dtype is not None and kind_of(dtype) in "bi" else x


def true_divide(x: object, y: object) -> Value:
    left, right = alike("RealDiv", (inexact(x), inexact(y)))
    return binary("RealDiv", inexact(left), inexact(right))


def absolute(x: object) -> Value:
    """The magnitude of each element."""
    value = as_value(x)
    if value.dtype is None or value.dtype.kind != "c":
        return unary("Abs", value)
    real = np.finfo(value.dtype).dtype
    return apply("ComplexAbs", (value,), real, Tout=real)


def indices(thing: object) -> Value:
    """Axes or sizes, of which some may be graph values."""
    if isinstance(thing, list | tuple) and any(isinstance(item, Operand) for item in thing):
        return apply("Pack", [cast(indices(item), np.int32) for item in thing], np.dtype(np.int32))
    return as_value(thing, np.dtype(np.int32))


def all_axes(value: Value) -> Value:
    return apply("Range", (indices(0), unary("Rank", value, np.dtype(np.int32)), indices(1)), np.dtype(np.int32))


def transpose(x: object, axes: Iterable[int] | None = None) -> Value:
    """Reorders the axes, or with no `axes` reverses them."""
    value = as_value(x)
    if axes is None:
        order = all_axes(value)[::-1]
    else:
        given = list(axes)
        order = indices([integer(axis, "each of axes", -len(given), len(given) - 1) % len(given) for axis in given])
    return apply("Transpose", (value, order), value.dtype)


def _bitwise(name: str, x: object, y: object) -> Value:
    left, right = alike(name, (x, y))
    return binary(f"Logical{name}" if left.dtype == BOOL else f"Bitwise{name}", left, right)


def _strided_slice(value: Value, index: tuple[object, ...]) -> Value:
    masks = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    bounds: list[tuple[Any, ...]] = []
    for position, part in enumerate(index):
        if part is None or part is Ellipsis:
            masks["new_axis_mask" if part is None else "ellipsis_mask"] |= 1 << position
            bounds.append((0, 0, 1))
        elif isinstance(part, slice):
            masks["begin_mask"] |= (part.start is None) << position
            masks["end_mask"] |= (part.stop is None) << position
            given = zip((part.start, part.stop, part.step), (0, 0, 1), strict=True)
            bounds.append(tuple(default if bound is None else bound for bound, default in given))
        elif isinstance(part, Operand | int | np.integer) and not isinstance(part, bool):
            masks["shrink_axis_mask"] |= 1 << position
            bounds.append((part, part + 1, 1))
        else:
            raise InvalidArgument("an index is an integer, a slice, None or ...; for an array, use ts.ops.gather")
    columns = [indices([bound[column] for bound in bounds]) for column in range(3)]
    return apply("StridedSlice", (value, *columns), value.dtype, **masks)
