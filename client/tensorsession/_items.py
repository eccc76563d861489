"""Map items and batches, between their Python forms and their messages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorsession._handle import Handle, reference_to
from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import integer, text
from tensorsession._protocol.arrays import as_array
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import LAYOUTS, Hint, Layout, Stacked, described_layout, rebuilt
from tensorsession._protocol.nests import as_python, assemble, build, flatten
from tensorsession._protocol.rows import ROW_TYPES, pack
from tensorsession._protocol.stacks import Stack
from tensorsession._results import Batch
from tensorsession.errors import InvalidArgument


def item_to_send(key: int | None, item: object) -> m.MapItem:
    layout, tensors = flatten(item, reference_to)
    if key is not None:
        key = integer(key, "key")
    if packed := pack(tensors):
        return m.MapItem(key, layout.encoded, packed[0].encoded, packed[1])
    return m.MapItem(key, layout.encoded, b"", bytearray(), m.Fields(tensors))


def items_to_send(pairs: Sequence[Any]) -> tuple[list[m.MapItem], m.MapItemStack | None]:
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise InvalidArgument("put_many takes (key, item) pairs; with the key None, the server chooses one")
    return stacked([item_to_send(key, item) for key, item in pairs])


def stacked(items: list[m.MapItem]) -> tuple[list[m.MapItem], m.MapItemStack | None]:
    """Small items that are all alike go as one tensor for each field."""
    kinds = {(item.layout, item.row_type, item.key is None) for item in items}
    if len(items) < 2 or len(kinds) > 1 or items[0].fields is not None:
        return items, None
    keys = np.array([item.key for item in items if item.key is not None], np.int64)
    columns = ROW_TYPES[items[0].row_type].columns([item.row for item in items])
    return [], m.MapItemStack(keys.tobytes(), items[0].layout, m.Fields(columns))


def keys_to_send(keys: Iterable[int], name: str = "keys") -> bytes:
    if isinstance(keys, np.ndarray) and keys.dtype == np.int64 and keys.ndim == 1:
        return keys.tobytes()
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable) or getattr(keys, "ndim", 1) != 1:
        raise InvalidArgument(f"{name} must be a list of integers, not this {type(keys).__name__}")
    return np.array([integer(key, f"each of {name}") for key in keys], np.int64).tobytes()


def batch_to_send(data: object, keys: Iterable[int] | None) -> m.MapItemStack | None:
    return counted_batch(data, keys)[0]


def counted_batch(data: object, keys: Iterable[int] | None) -> tuple[m.MapItemStack | None, int]:
    """With its count of rows. None if that is 0."""
    shapes: dict[str, tuple[int, ...]] = {}

    def reference(value: object) -> m.Reference | None:
        if isinstance(value, Handle):
            shapes[value._name] = value.shape
        return reference_to(value)

    layout, columns = flatten(data, reference)
    counts = [(shapes[each.name] if isinstance(each, m.Reference) else each.shape)[:1] for each in columns]
    for position, count in enumerate(counts):
        if not count or count != counts[0]:
            fault = f"{count[0]} rows, but {layout.label(0)} has {counts[0][0]}" if count else "no first axis"
            raise InvalidArgument(
                f"{layout.label(position)} has {fault}; each field of a batch needs one row for each item. For items "
                "that differ in shape, use put_many"
            )
    packed = b"" if keys is None else keys_to_send(keys)
    if keys is not None and len(packed) // 8 != counts[0][0]:
        raise InvalidArgument(f"there are {len(packed) // 8} keys for a batch of {counts[0][0]} rows")
    if layout.structure:
        hints = tuple(map(_row_hint, layout.hints))
        layout = described_layout(layout.form, layout.names, rebuilt(layout.nest, batch_dims=-1), hints)
    return m.MapItemStack(packed, layout.encoded, m.Fields(columns)) if counts[0][0] else None, counts[0][0]


def _row_hint(hint: Hint) -> Hint:
    return hint.values[0] if isinstance(hint, Stacked) and len(hint.values) == 1 else "tensor"


def names_to_send(names: Iterable[str], what: str) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InvalidArgument(
            f"{what} must be a list of names, not the {'string' if isinstance(names, str) else 'value'} {names!r}"
        )
    return tuple([text(name, f"each of {what}") for name in names])


def pad_to_send(pad: object) -> Array | None:
    if pad is None:
        return None
    if (array := as_array(pad)).ndim:
        raise InvalidArgument(f"pad must be one number or string, such as 0, not this {type(pad).__name__}")
    return array


def _assembled(layout: Layout, tensors: Sequence[Array], python_types: bool) -> Any:
    return assemble(layout, [*map(as_python, layout.hints, tensors)] if python_types else tensors)


def pair_from(item: m.MapItem, python_types: bool) -> tuple[int, Any]:
    tensors = ROW_TYPES[item.row_type].tensors(item.row) if item.fields is None else item.fields.tensors
    return item.key, _assembled(LAYOUTS[item.layout], tensors, python_types)  # type: ignore[return-value]


def pairs_from(response: m.Items, python_types: bool) -> list[tuple[int, Any]]:
    if response.stack is None:
        return [pair_from(item, python_types) for item in response.items]
    stack = Stack.of(response.stack)
    items = [_assembled(stack.layout, tensors, python_types) for tensors in stack.rows()]
    return list(zip(stack.keys.tolist(), items, strict=True))


def data_from(stack: m.MapItemStack, python_types: bool, axes: int, padded: Sequence[bool] = ()) -> Any:
    """Like one item, with that many more axes in front of each field."""
    layout, columns = LAYOUTS[stack.layout], list(stack.fields.tensors)
    for position, hint in enumerate(layout.hints if python_types else ()):
        if hint not in ("tensor", "scalar") and not (padded and padded[position]):
            for _ in range(axes):
                hint = Stacked("list", (hint,))
            columns[position] = as_python(hint, columns[position])
    return build(rebuilt(layout.nest, batch_dims=axes), columns) if layout.structure else assemble(layout, columns)


def batch_from(response: m.Items, python_types: bool) -> Batch:
    assert response.stack is not None
    layout, keys, columns, lengths = Stack.of(response.stack)
    padded = [lengths is not None and column.ndim > 1 for column in columns]
    data = data_from(response.stack, python_types, 1, padded)
    if lengths is None:
        return Batch(keys=keys.copy(), data=data, lengths=None)
    each = [row.copy() if is_padded else None for row, is_padded in zip(lengths, padded, strict=True)]
    return Batch(keys=keys.copy(), data=data, lengths=build(layout.nest, each, tensordicts=False))
