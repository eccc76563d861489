"""Items as columns: one tensor for each field, with a row for each item. Servers and routers join batches here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsession._protocol import messages as m
from tensorsession._protocol.arrays import as_array
from tensorsession._protocol.dtypes import STRING, Array, DType, dtype_name, kind_of
from tensorsession._protocol.layouts import LAYOUTS, Layout, rebuilt
from tensorsession._protocol.rows import ROW_TYPES
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument

MAX_LISTED_FIELDS = 64
_MISMATCH = "BATCH_MISMATCH"
_STAY = "The items stay in the map"


class Stack(NamedTuple):
    layout: Layout
    keys: Array  # empty in a put that leaves them to the server
    columns: Sequence[Array]
    # By field and item: the true length of a first axis, or -1 for a scalar. None if nothing is padded.
    lengths: Array | None = None

    @classmethod
    def of(cls, message: m.MapItemStack) -> Stack:
        """Checks it. Its fields have no references."""
        layout, columns, lengths = LAYOUTS[message.layout], message.fields.tensors, message.lengths
        keys = m.int64s(message.keys)
        count = len(keys) or (len(columns[0]) if columns and columns[0].ndim else 0)
        if not count or len(columns) != len(layout.names) or any(each.shape[:1] != (count,) for each in columns):
            raise InvalidArgument("each field of a stack needs a first axis with one row for each item, and each key")
        if not lengths:
            return cls(layout, keys, columns)
        if len(table := m.int64s(lengths)) != count * len(columns):
            raise InvalidArgument("a stack's lengths need an entry for each field of each item")
        for column, own in zip(columns, table := table.reshape(-1, count), strict=True):
            if column.ndim > 1 and not (own.min() >= 0 and own.max() <= column.shape[1]):
                raise InvalidArgument("each of a stack's lengths must lie within the second axis of its field")
        return cls(layout, keys, columns, table)

    @classmethod
    def of_item(cls, item: m.MapItem) -> Stack:
        tensors = tensors_of(item)
        return cls(LAYOUTS[item.layout], np.array([item.key], np.int64), [each[np.newaxis] for each in tensors])

    def message(self) -> m.MapItemStack:
        lengths = b"" if self.lengths is None else self.lengths.tobytes()
        return m.MapItemStack(self.keys.tobytes(), self.layout.encoded, m.Fields(self.columns), lengths)

    def select(self, rows: Array) -> Stack:
        lengths = None if self.lengths is None else self.lengths[:, rows]
        keys = self.keys[rows] if len(self.keys) else self.keys
        return Stack(self.layout, keys, [column[rows] for column in self.columns], lengths)

    def rows(self) -> Iterator[list[Array]]:
        """Copies with no padding, so that an item which is kept does not keep its whole batch."""
        for row in range(len(self.columns[0])):
            tensors = [column[row, ...] for column in self.columns]
            if self.lengths is not None:
                tensors = [
                    each[:n] if each.ndim else each for each, n in zip(tensors, self.lengths[:, row], strict=True)
                ]
            yield [tensor.copy() for tensor in tensors]


def tensors_of(item: m.MapItem) -> Sequence[Any]:
    return ROW_TYPES[item.row_type].tensors(item.row) if item.fields is None else item.fields.tensors


def stacks_of(response: m.Items) -> list[Stack]:
    return [*map(Stack.of_item, response.items), *([Stack.of(response.stack)] if response.stack else [])]


def merged_fields(fields: Iterable[m.MapField]) -> list[m.MapField]:
    """One of each name, whose shape has None wherever theirs differ."""
    merged: dict[str, m.MapField] = {}
    for field in fields:
        first = merged.setdefault(field.name, field)
        if first.shape is None or field.shape is None or len(first.shape) != len(field.shape):
            first.shape = None
        elif first.shape != field.shape:
            first.shape = tuple(
                [one if one == other else None for one, other in zip(first.shape, field.shape, strict=True)]
            )
    return list(merged.values())[:MAX_LISTED_FIELDS]


def join(stacks: Sequence[Stack], pad: Array | None, admit: Callable[[int], None] | None = None) -> Stack:
    """One stack, or an error that names the field. `admit` may refuse the bytes that padding would add."""
    first = stacks[0]
    if len(stacks) == 1 and pad is None:
        return first
    layout = first.layout
    if any(stack.layout.encoded != layout.encoded for stack in stacks):
        stacks = [_in_order_of(first, stack) for stack in stacks]
        hints = zip(*[stack.layout.hints for stack in stacks], strict=True)
        layout = layout.with_hints([each[0] if len(set(each)) == 1 else "tensor" for each in hints])
    fields = [_Field(layout, position, stacks) for position in range(len(layout.names))]
    added = sum([field.check(pad) for field in fields])
    if added and admit is not None:
        admit(added)
    keys = np.concatenate([stack.keys for stack in stacks])
    lengths = None if pad is None else np.array([field.lengths() for field in fields], np.int64)
    return Stack(layout, keys, [field.joined(len(keys), pad) for field in fields], lengths)


def matching_order(mine: Layout, theirs: Layout) -> list[int] | None:
    """Where they have each of my fields. Dicts with the same keys match, in whichever order each has them."""
    if (mine.names, mine.nest) == (theirs.names, theirs.nest):
        return list(range(len(mine.names)))
    place = {name: position for position, name in enumerate(mine.names)}
    if all(mine.names) and place.keys() == set(theirs.names):
        positions = [place[name] for name in theirs.names]
        if _unordered(rebuilt(theirs.nest, positions)) == _unordered(mine.nest):
            return sorted(range(len(positions)), key=positions.__getitem__)
    return None


def _in_order_of(first: Stack, stack: Stack) -> Stack:
    mine, theirs = first.layout, stack.layout
    if (mine.names, mine.nest) == (theirs.names, theirs.nest):
        return stack
    if (order := matching_order(mine, theirs)) is not None:
        layout = mine.with_hints([theirs.hints[position] for position in order])
        return Stack(layout, stack.keys, [stack.columns[position] for position in order])
    odd = sorted(filter(None, set(mine.names) ^ set(theirs.names)))
    what = f"only one of them has field {quote(odd[0])}" if odd else "their structures differ"
    raise InvalidArgument(
        f"items {first.keys[0]} and {stack.keys[0]} cannot be in one batch, as {what}; pop them as a list. {_STAY}",
        _MISMATCH,
    )


def _unordered(nest: Any) -> Any:
    if nest is None or isinstance(nest, int):
        return nest
    values = map(_unordered, nest.values)
    return nest.type, nest.name, dict(zip(nest.keys or range(len(nest.values)), values, strict=True))


class _Field:
    """One field of the stacks that are to be joined."""

    def __init__(self, layout: Layout, position: int, stacks: Sequence[Stack]) -> None:
        self._layout, self._position, self._stacks = layout, position, stacks
        self._parts = [stack.columns[position] for stack in stacks]
        # An empty Python list has no dtype of its own.
        self._model = next((part for part in self._parts if part.size), self._parts[0])
        self._longest = max([part.shape[1:2] for part in self._parts])
        self._ragged = any(part.shape[1:2] != self._longest for part in self._parts)

    def check(self, pad: Array | None) -> int:
        """Returns the bytes of its padding."""
        model, same = self._model, slice(1 if pad is None else 2, None)
        for stack, part in zip(self._stacks, self._parts, strict=True):
            if pad is not None and part.shape[1:] == (0,) and model.ndim > 1:
                continue
            if part.dtype != model.dtype or part.ndim != model.ndim or part.shape[same] != model.shape[same]:
                paddable = (part.dtype, part.ndim, part.shape[2:]) == (model.dtype, model.ndim, model.shape[2:])
                other = next(each for each in self._stacks if each.columns[self._position] is model)
                raise InvalidArgument(
                    f"{self._layout.label(self._position)} is {_described(model)} in item {other.keys[0]}, but "
                    f"{_described(part)} in item {stack.keys[0]}; "
                    + ("pass `pad` to fill its first axis" if paddable else "only a first axis can be padded")
                    + f", or pop them as a list. {_STAY}",
                    _MISMATCH,
                )
        if pad is None or not self._ragged:
            return 0
        self._filler = self._filler_from(pad, model.dtype)
        elements = sum(map(len, self._parts)) * math.prod((*self._longest, *model.shape[2:]))
        return (elements - sum([part.size for part in self._parts])) * model.itemsize

    def lengths(self) -> Array:
        lengths = [part.shape[1] if part.ndim > 1 else -1 for part in self._parts]
        return np.repeat(lengths, list(map(len, self._parts)))

    def joined(self, count: int, pad: Array | None) -> Array:
        if not self._ragged:
            return (
                np.concatenate(self._parts, dtype=self._model.dtype, casting="unsafe")
                if self._parts[1:]
                else self._model
            )
        column = np.empty((count, *self._longest, *self._model.shape[2:]), self._model.dtype)
        column[...] = self._filler
        start = 0
        for part in self._parts:
            if part.size:
                column[start : start + len(part), : part.shape[1]] = part
            start += len(part)
        return column

    def _filler_from(self, pad: Array, dtype: DType) -> Array:
        value = pad.item()
        try:
            if value == 0:  # the zero of any dtype
                value = b"" if dtype == STRING else False if dtype.kind == "b" else value
            if isinstance(value, float) and value.is_integer() and kind_of(dtype) == "i":
                value = int(value)
            return as_array(value, dtype)
        except InvalidArgument:
            raise InvalidArgument(
                f"{self._layout.label(self._position)} is {dtype_name(dtype)}, which cannot hold pad={value!r}; "
                f"choose a value that every padded field can hold, such as 0. {_STAY}",
                _MISMATCH,
            ) from None


def _described(column: Array) -> str:
    return f"{dtype_name(column.dtype)} {column.shape[1:]}"
