"""What an item is made of: the names of its fields, and how they nest. `docs/protocol.md` defines the JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession.v1.staging_map_pb2 import ITEM_FORM_ARRAY, ITEM_FORM_DICT, ITEM_FORM_TUPLE

K = TypeVar("K")
V = TypeVar("V")

MAX_DEPTH = 64
MAX_NAME_LENGTH = 1024
MAX_STRUCTURE_BYTES = 16 * 1024**2
DICTS = "dict", "ordered_dict"
_SEQUENCES = "list", "tuple"


class Node(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A container. Each of its values is a container, the position of a field, or None."""

    type: Literal["dict", "ordered_dict", "list", "tuple", "namedtuple", "dataclass", "tensordict"]
    values: tuple[Node | int | None, ...] = ()
    keys: tuple[str | int, ...] = ()
    name: str = ""
    batch_dims: Annotated[int, Meta(ge=0, le=MAX_DEPTH)] = 0


class Stacked(Struct, frozen=True, forbid_unknown_fields=True):
    """A sequence that became a tensor's first axis. One value stands for all of its elements."""

    type: Literal["list", "tuple"]
    values: Annotated[tuple[Hint, ...], Meta(min_length=1)]


Nest: TypeAlias = Node | int | None
# What a field was in Python.
Hint: TypeAlias = Literal["tensor", "scalar", "bool", "int", "float", "complex", "str", "bytes"] | Stacked
_TENSOR: tuple[Hint, ...] = ("tensor",)


class _Structure(Struct, omit_defaults=True, forbid_unknown_fields=True):
    nest: Nest | UnsetType = UNSET
    python: tuple[Hint, ...] = ()


class Interned(dict[K, V]):
    """Makes each value once, so that a million items share it. It does not keep what `is_large`."""

    def __init__(self, make: Callable[[K], V], is_large: Callable[[V], bool], most: int) -> None:
        self._make, self._is_large, self._most = make, is_large, most

    def __missing__(self, key: K) -> V:
        value = self._make(key)
        if not self._is_large(value):
            if len(self) >= self._most:
                self.clear()
            self[key] = value
        return value


class Layout:
    """From `layout_of` or `LAYOUTS`. Two are equal if their `encoded` is."""

    __slots__ = ("encoded", "flat", "form", "hints", "names", "nest", "structure")

    def __init__(self, encoded: bytes) -> None:
        try:
            form, self.names, self.structure = _decode_layout(encoded)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidArgument(f"this is no layout of an item: {error}") from None
        self.encoded: bytes = encoded
        self.form: Any = _checked_form(form, self.names)
        described = _parse(self.structure, len(self.names))
        self.nest: Nest = _nest_of_names(self.form, self.names) if described.nest is UNSET else described.nest
        self.hints: tuple[Hint, ...] = described.python or _TENSOR * len(self.names)
        # Whether it is a dict of tensors, each under its field's name.
        self.flat = self.nest == Node("dict", tuple(range(len(self.names))), self.names)

    def positions(self) -> list[int]:
        """Where a graph op's components 0, 1, ... are: it sees a dict's fields in sorted order."""
        return sorted(range(len(self.names)), key=self.names.__getitem__)

    def path(self, position: int) -> str:
        """A field's name, or else its place in a tuple."""
        if self.form != ITEM_FORM_TUPLE or not isinstance(self.nest, Node):
            return self.names[position]
        return str(self.nest.keys[position] if position < len(self.nest.keys) else position)

    def label(self, position: int) -> str:
        return f"field {quote(path)}" if (path := self.path(position)) else "the item"

    def with_hints(self, hints: Sequence[Hint]) -> Layout:
        return described_layout(self.form, self.names, self.nest, tuple(hints))


_decode_layout = msgspec.msgpack.Decoder(tuple[int, tuple[str, ...], str]).decode
_decode_structure = msgspec.json.Decoder(_Structure).decode
LAYOUTS: Interned[bytes, Layout] = Interned(Layout, lambda layout: len(layout.encoded) > 32 * 1024, 256)


def layout_of(form: int, names: Sequence[str], structure: str = "") -> Layout:
    form = form or (ITEM_FORM_DICT if any(names) else ITEM_FORM_ARRAY if len(names) == 1 else ITEM_FORM_TUPLE)
    return LAYOUTS[msgspec.msgpack.encode((form, names, structure))]


def unnamed(count: int) -> Layout:
    return layout_of(0, ("",) * count)


def described_layout(form: int, names: Sequence[str], nest: Nest, hints: tuple[Hint, ...]) -> Layout:
    """Its structure has only what the names do not say."""
    described = _Structure(
        UNSET if nest == _nest_of_names(form, names) else nest, () if set(hints) <= {"tensor"} else hints
    )
    return layout_of(form, names, "" if described == _Structure() else msgspec.json.encode(described).decode())


def layout_of_nest(nest: Nest, hints: tuple[Hint, ...]) -> Layout:
    """Names the fields by their paths. A nest with no tensor has one field all the same, which it does not use."""
    if not (hints and isinstance(nest, Node)):
        return described_layout(ITEM_FORM_ARRAY, ("",), nest, hints)
    if nest.type in (*_SEQUENCES, "namedtuple") and all(type(value) is int for value in nest.values):
        return described_layout(ITEM_FORM_TUPLE, ("",) * len(hints), nest, hints)
    names = list(paths(nest).values())
    if _fault_of_names(names):
        names = [f"{position}:{name.replace('/', '.')}"[:MAX_NAME_LENGTH] for position, name in enumerate(names)]
    return described_layout(ITEM_FORM_DICT, names, nest, hints)


def paths(nest: Nest) -> dict[int, str]:
    """Of each field, by its position."""

    def walk(nest: Nest, path: str) -> Iterator[tuple[int, str]]:
        if isinstance(nest, Node):
            for key, value in zip(nest.keys or range(len(nest.values)), nest.values, strict=True):
                yield from walk(value, f"{path}/{key}")
        elif nest is not None:
            yield nest, path[1:]

    return dict(walk(nest, ""))


def rebuilt(nest: Nest, positions: Sequence[int] | None = None, batch_dims: int = 0) -> Nest:
    """With each field moved to its place in `positions`, and that many more axes in front of each."""
    if not isinstance(nest, Node):
        return nest if nest is None or positions is None else positions[nest]
    values = tuple([rebuilt(value, positions, batch_dims) for value in nest.values])
    return replace(nest, values=values, batch_dims=max(0, nest.batch_dims + batch_dims) * (nest.type == "tensordict"))


def without(nest: Nest, positions: set[int]) -> Nest:
    """A dict, less each value whose fields are all among these."""
    if not (isinstance(nest, Node) and nest.type in DICTS):
        return nest
    pairs = zip(nest.keys, nest.values, strict=True)
    kept = {key: without(value, positions) for key, value in pairs if not set() < paths(value).keys() <= positions}
    return Node(nest.type, tuple(kept.values()), tuple(kept))


def merged(first: Nest, second: Nest) -> Nest:
    """Two parts of a dict as one, in the order of their fields."""
    if not (isinstance(first, Node) and isinstance(second, Node) and first.type in DICTS and second.type in DICTS):
        if first == second:
            return first
        raise InvalidArgument("only a dict can be put in parts, and whatever else is in it must come in one part")
    values = dict(zip(first.keys, first.values, strict=True))
    for key, value in zip(second.keys, second.values, strict=True):
        values[key] = merged(values[key], value) if key in values else value
    keys = sorted(values, key=lambda key: min(paths(values[key]), default=2**63))
    return Node(first.type, tuple([values[key] for key in keys]), tuple(keys))


def _checked_form(form: int, names: tuple[str, ...]) -> int:
    if not names:
        raise InvalidArgument("an item needs at least one field")
    if form == ITEM_FORM_DICT:
        if fault := _fault_of_names(names):
            raise InvalidArgument(fault)
    elif any(names) or not (form == ITEM_FORM_TUPLE or (form, len(names)) == (ITEM_FORM_ARRAY, 1)):
        raise InvalidArgument("an item is an array (one field) or a tuple, with no names, or a dict with names")
    return form


def _fault_of_names(names: Sequence[str]) -> str | None:
    distinct = set(names)
    if not all(names) or len(distinct) < len(names) or max(map(len, names)) > MAX_NAME_LENGTH:
        return f"each field of a dict needs a name of its own, of 1 to {MAX_NAME_LENGTH} characters"
    for name in names:
        parent = name
        while "/" in parent:
            if (parent := parent.rpartition("/")[0]) in distinct:
                return f"field {quote(parent)} is a tensor, so {quote(name)} cannot be nested in it"
    return None


def _nest_of_names(form: int, names: Sequence[str]) -> Nest:
    """A "/" is nesting, down to the greatest depth."""
    if form != ITEM_FORM_DICT:
        return 0 if form == ITEM_FORM_ARRAY else Node("tuple", tuple(range(len(names))))
    root: dict[str, Any] = {}
    for position, name in enumerate(names):
        *parents, leaf = name.split("/", MAX_DEPTH - 1)
        level = root
        for parent in parents:
            level = level.setdefault(parent, {})
        level[leaf] = position

    def node(level: dict[str, Any]) -> Node:
        return Node("dict", tuple([each if type(each) is int else node(each) for each in level.values()]), tuple(level))

    return node(root)


def _parse(structure: str, count: int) -> _Structure:
    if not structure:
        return _Structure()
    try:
        if len(structure) > MAX_STRUCTURE_BYTES:
            raise ValueError(f"it is over {MAX_STRUCTURE_BYTES} bytes")
        described = _decode_structure(structure)
        if len(described.python) not in (0, count):
            raise ValueError(f"`python` needs an entry for each of the {count} fields")
        for hint in described.python:
            _fields_in(hint, 0)
        if described.nest is not UNSET:
            used = sorted(_fields_in(described.nest, 0))
            if used != list(range(count)) and (used or count > 1):
                raise ValueError(f"`nest` must have the position of each of the {count} fields once")
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument(f"the item's structure is not valid: {str(error)[:200]}") from None
    return described


def _fields_in(part: Nest | Hint, depth: int) -> list[int]:
    if not isinstance(part, Node | Stacked):
        return [part] if isinstance(part, int) else []
    if depth >= MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    if isinstance(part, Node):
        keys = part.keys
        if len(set(keys)) != len(keys) or len(keys) != (0 if part.type in _SEQUENCES else len(part.values)):
            raise ValueError("a list or a tuple has no keys, and any other container a different one for each value")
        if part.type not in DICTS and not all(isinstance(key, str) for key in keys):
            raise ValueError(f"the keys of a {part.type} are strings")
    return [position for value in part.values for position in _fields_in(value, depth + 1)]
