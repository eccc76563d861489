"""An item as Python has it, to and from a layout with its tensors."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorsession._protocol.arguments import INT64_MAX, text
from tensorsession._protocol.arrays import PLAIN_DTYPES, as_array, as_torch
from tensorsession._protocol.dtypes import STRING, Array, kind_of
from tensorsession._protocol.layouts import (
    DICTS,
    MAX_DEPTH,
    Hint,
    Interned,
    Layout,
    Nest,
    Node,
    Stacked,
    layout_of_nest,
)
from tensorsession._protocol.messages import Reference
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument

C = TypeVar("C", bound=type)

_PYTHON: dict[Hint, type] = {"bool": bool, "int": int, "float": float, "complex": complex, "str": str, "bytes": bytes}
_HINT_OF_KIND = {"b": "bool", "i": "int", "f": "float", "c": "complex"}
_UNUSED_FIELD = np.zeros(0, bool)
_registered: dict[tuple[str, str, frozenset[str | int]], type] = {}


def register_item_type(cls: C) -> C:
    """Has this process's maps give a record back as this class: a named tuple, a dataclass, or `TensorDict`.

    A record matches by its class's name and the names of its fields. It works as a decorator too.
    """
    kind = _kind_of(cls) if isinstance(cls, type) else None
    if kind not in ("namedtuple", "dataclass", "tensordict"):
        raise InvalidArgument(f"register_item_type takes a named tuple class, a dataclass or TensorDict, not {cls!r}")
    if kind == "tensordict":
        _registered[kind, "", frozenset()] = cls
    else:
        _registered[kind, cls.__name__, frozenset(field_names(cls))] = cls
    return cls


def is_record(value: object) -> bool:
    return _kind_of(type(value)) in ("namedtuple", "dataclass")


def field_names(cls: Any) -> tuple[str, ...]:
    return cls._fields if issubclass(cls, tuple) else tuple([field.name for field in dataclasses.fields(cls)])


def _kind_of_class(cls: type) -> Any:
    """The type of its `Node`, or its hint."""
    if issubclass(cls, np.generic):
        return "str" if cls is np.str_ else "bytes" if cls is np.bytes_ else "scalar"
    if hasattr(cls, "__array__") and not issubclass(cls, Mapping) and not dataclasses.is_dataclass(cls):
        return "tensor"
    tensordict = sys.modules.get("tensordict")
    kinds: list[tuple[Any, str]] = [
        (tensordict.TensorDictBase if tensordict else (), "tensordict"),
        (collections.OrderedDict, "ordered_dict"),
        (tuple, "namedtuple" if hasattr(cls, "_fields") else "tuple"),
        (list | range, "list"),
        (Mapping, "dict"),
        *[(python, str(hint)) for hint, python in _PYTHON.items()],
    ]
    found = next((kind for base, kind in kinds if issubclass(cls, base)), None)
    return found or ("dataclass" if dataclasses.is_dataclass(cls) else "tensor")


_kind_of: Callable[[Any], Any] = functools.lru_cache(maxsize=1024)(_kind_of_class)


class _Refused(Exception):
    def __init__(self, error: InvalidArgument) -> None:
        self.error = error
        self.path: list[object] = []


class _Flattener:
    __slots__ = ("hints", "reference", "tensors")

    def __init__(self, reference: Callable[[object], Reference | None]) -> None:
        self.tensors: list[Any] = []
        self.hints: list[Hint] = []
        self.reference = reference

    def walk(self, value: Any, depth: int) -> Nest:
        hint: Any = "tensor" if type(value) is np.ndarray else _kind_of(type(value))
        if hint != "tensor" or type(value) is not np.ndarray or value.dtype not in PLAIN_DTYPES:
            if value is None:
                return None
            if hint in _CONTAINERS:
                # The item itself may be a tuple of numbers, each of which is a field.
                stacked = _stacked(value) if hint == "list" or (hint == "tuple" and depth) else None
                if stacked is None:
                    return self._node(hint, value, depth + 1)
                value, hint = stacked
            else:
                value = (hint == "tensor" and self.reference(value)) or as_array(value)
        self.tensors.append(value)
        self.hints.append(hint)
        return len(self.hints) - 1

    def _node(self, kind: Any, container: Any, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise InvalidArgument(f"an item nests {MAX_DEPTH} deep at most, and cannot hold itself")
        keys: tuple[Any, ...] = ()
        name, batch_dims, values = "", 0, container
        if kind in DICTS or kind == "tensordict":
            keys, values = tuple(container.keys()), container.values()
            if not (_ONLY_STR.issuperset(map(type, keys)) and "".join(keys).isascii()):
                keys = tuple(map(_key, keys))
            batch_dims = container.batch_dims if kind == "tensordict" else 0
        elif kind in ("namedtuple", "dataclass"):
            name, keys = type(container).__name__, field_names(type(container))
            values = [getattr(container, key, None) for key in keys]
        nests: list[Nest] = []
        try:
            for value in values:
                nests.append(self.walk(value, depth))
        except (InvalidArgument, _Refused) as error:
            refused = error if isinstance(error, _Refused) else _Refused(error)
            refused.path.insert(0, keys[len(nests)] if keys else len(nests))
            raise refused from None
        return Node(kind, tuple(nests), keys, name, batch_dims)


_CONTAINERS = frozenset(("dict", "ordered_dict", "list", "tuple", "namedtuple", "dataclass", "tensordict"))
_ONLY_STR = frozenset((str,))
_LAYOUTS: Interned[tuple[Nest, tuple[Hint, ...]], Layout] = Interned(
    lambda key: layout_of_nest(*key), lambda layout: len(layout.encoded) > 256 * 1024, 256
)


def flatten(item: object, reference: Callable[[object], Reference | None]) -> tuple[Layout, list[Any]]:
    """`reference` gives what stands for a handle."""
    flattener = _Flattener(reference)
    try:
        nest = flattener.walk(item, 0)
    except _Refused as refused:
        path = quote("/".join(map(str, refused.path)))
        raise InvalidArgument(f"field {path} of the item: {refused.error.message}", refused.error.reason) from None
    except InvalidArgument as error:
        raise InvalidArgument(f"the item: {error.message}", error.reason) from None
    return _LAYOUTS[nest, tuple(flattener.hints)], flattener.tensors or [_UNUSED_FIELD]


def _key(key: Any) -> str | int:
    if isinstance(key, str):
        return str.__str__(text(key, "each key of an item"))
    if isinstance(key, bool) or not isinstance(key, int | np.integer) or not -INT64_MAX - 1 <= key <= INT64_MAX:
        raise InvalidArgument(f"each key of a dict must be a string or a 64-bit integer, not {quote(repr(key))}")
    return int(key)


def _stacked(sequence: Any) -> tuple[Array, Hint] | None:
    """As one tensor, if it has numbers or text that one dtype holds exactly, or is a list of arrays that are alike."""
    tensors: list[Any] = []
    hint = _hint_of(sequence, tensors, 0)
    try:
        if hint is None or len({(array.dtype, array.shape) for array in map(as_array, tensors)}) > 1:
            return None
        return as_array(sequence), hint
    except InvalidArgument:  # its elements will be fields, and one that is at fault will be named
        return None


def _hint_of(sequence: Any, tensors: list[Any], depth: int) -> Hint | None:
    kind, kinds = _kind_of(type(sequence)), set(map(_kind_of, set(map(type, sequence))))
    if depth >= MAX_DEPTH or kinds & _CONTAINERS - {"list", "tuple"}:
        return None
    if "tensor" in kinds:
        tensors += sequence
        return Stacked(kind, ("tensor",)) if kinds == {"tensor"} and kind == "list" else None
    if len(kinds) < 2 and not kinds & _CONTAINERS:
        return Stacked(kind, tuple(kinds) or ("float",))
    hints: list[Any] = []
    before = len(tensors)
    for each in sequence:
        hint = _kind_of(type(each))
        hints.append(_hint_of(each, tensors, depth + 1) if hint in _CONTAINERS else hint)
        if hints[-1] is None:
            return None
    if len(tensors) > before and (kind == "tuple" or len(set(hints)) > 1):
        return None
    return Stacked(kind, tuple(hints[:1] if len(set(hints)) == 1 else hints))


def assemble(layout: Layout, values: Sequence[Any]) -> Any:
    if layout.flat:
        return dict(zip(layout.names, values, strict=False))
    return values[0] if layout.nest == 0 else build(layout.nest, values)


def build(nest: Nest, values: Sequence[Any], *, tensordicts: bool = True) -> Any:
    if not isinstance(nest, Node):
        return None if nest is None else values[nest]
    parts = [
        values[each] if type(each) is int else build(each, values, tensordicts=tensordicts) for each in nest.values
    ]
    if nest.type in ("list", "tuple"):
        return parts if nest.type == "list" else tuple(parts)
    fields: dict[Any, Any] = dict(zip(nest.keys, parts, strict=True))
    if nest.type in DICTS:
        return fields if nest.type == "dict" else collections.OrderedDict(fields)
    if nest.type == "tensordict":
        cls = _registered.get((nest.type, "", frozenset()))
        return _tensordict(cls, fields, nest.batch_dims) if cls and tensordicts else fields
    cls = _registered.get((nest.type, nest.name, frozenset(nest.keys)))
    if cls is None:
        return _stand_in(nest.name, nest.keys, parts) if nest.type == "namedtuple" else fields
    return new_record(cls, fields)


def new_record(cls: Any, fields: Mapping[str, Any]) -> Any:
    """As `copy` makes one: no code of the class runs, which might change a value."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, [fields[name] for name in field_names(cls)])
    record = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _tensordict(cls: Any, fields: dict[str, Any], batch_dims: int) -> Any:
    tensors = {key: as_torch(value) if isinstance(value, np.ndarray) else value for key, value in fields.items()}
    shapes = {tuple(each.shape[:batch_dims]) for each in tensors.values() if hasattr(each, "shape")}
    return cls(tensors, batch_size=shapes.pop() if len(shapes) == 1 else ())


def _stand_in(name: str, keys: tuple[Any, ...], values: Sequence[Any]) -> Any:
    """A named tuple whose class is not registered. Pickles name this function and its arguments."""
    try:
        return _stand_in_class(name, keys)._make(values)
    except (ValueError, SyntaxError):  # they are no names in Python
        return dict(zip(keys, values, strict=True))


@functools.lru_cache(maxsize=1024)
def _stand_in_class(name: str, keys: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    cls = make(name, keys, rename=True)
    cls.__reduce__ = lambda self: (_stand_in, (name, keys, tuple(self)))
    return cls


def as_python(hint: Hint, array: Array) -> Any:
    """The value that became this array. A hint that does not fit it, as another language may send, is ignored."""
    if isinstance(hint, Stacked):
        if not array.ndim:
            return array
        if array.ndim == 1 and hint.values == (_HINT_OF_KIND.get(kind_of(array.dtype)),):
            elements = array.tolist()
        else:
            hints = zip(range(len(array)), itertools.cycle(hint.values))
            elements = [as_python(each, array[index, ...]) for index, each in hints]
        return elements if hint.type == "list" else tuple(elements)
    if hint == "tensor" or array.ndim or (array.dtype == STRING) != (hint in ("str", "bytes")):
        return array
    if hint == "scalar":
        return array[()]
    value = array.item()
    try:
        if hint == "str":
            return value.decode(errors="surrogatepass")
        python = _PYTHON[hint](value.real if isinstance(value, complex) and hint != "complex" else value)
    except (ValueError, OverflowError):
        return array
    return python if python == value or value != value else array
