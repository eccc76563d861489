"""A map's items, from requests and for responses."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.payloads import PAYLOAD_BYTES
from tensorsession._protocol.tensors import header, stack_length
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession_server.dispatch.call import Call
from tensorsession_server.memory.ledger import TENSOR_OVERHEAD
from tensorsession_server.memory.values import size_of
from tensorsession_server.resources.containers import MAX_NAME_LENGTH
from tensorsession_server.resources.staging_map.items import Item, Layout


@functools.lru_cache(maxsize=256)  # so that a million items share one layout
def layout_of(form: Any, names: tuple[str, ...]) -> Layout:
    if not names:
        raise InvalidArgument("an item needs at least one field")
    form = form or (pb.ITEM_FORM_DICT if any(names) else Layout.unnamed(len(names)).form)
    if form == pb.ITEM_FORM_DICT:
        distinct = set(names)
        if not all(names) or len(distinct) < len(names) or max(map(len, names)) > MAX_NAME_LENGTH:
            raise InvalidArgument(f"each field of a dict needs a name of its own, of 1 to {MAX_NAME_LENGTH} characters")
        for name in names:
            parents = (name[:position] for position, character in enumerate(name) if character == "/")
            if clash := next((parent for parent in parents if parent in distinct), None):
                raise InvalidArgument(f"field {quote(clash)} is a tensor, so {quote(name)} cannot be nested in it")
    elif any(names) or (form, len(names) == 1) not in (
        (pb.ITEM_FORM_ARRAY, True),
        (pb.ITEM_FORM_TUPLE, True),
        (pb.ITEM_FORM_TUPLE, False),
    ):
        raise InvalidArgument("an item is an array (one field) or a tuple, with no names, or a dict with names")
    return Layout(form, names)


def _inputs(call: Call, fields: m.Fields) -> Sequence[Array]:
    most = call.tenant.limits.max_rank
    for tensor in fields.tensors:
        if type(tensor) is not np.ndarray or tensor.ndim > most:
            named = zip(fields.names, fields.tensors, strict=True)
            return [call.input(each, f"field {quote(name)}" if name else "the item") for name, each in named]
    return fields.tensors  # type: ignore[return-value]


def item_from(call: Call, given: m.MapItem, all_fields: tuple[str, ...] = ()) -> Item:
    names = given.fields.names
    layout, tensors = layout_of(given.form, names), _inputs(call, given.fields)
    if not all_fields:
        return Item(given.key, layout, dict(enumerate(tensors)))
    layout = layout_of(pb.ITEM_FORM_DICT, all_fields)
    places = {name: position for position, name in enumerate(all_fields)}
    if given.key is None or not set(names) <= places.keys():
        raise InvalidArgument("a part of an item needs a key, and fields whose names are among all the item's")
    return Item(given.key, layout, dict(sorted(zip([places[name] for name in names], tensors, strict=True))))


def items_from(call: Call, stack: m.MapItemStack) -> list[Item]:
    layout, stacks = layout_of(stack.form, stack.fields.names), _inputs(call, stack.fields)
    count = stack_length(stack.keys, stacks)
    call.tenant.account.require(sum(each.nbytes + count * TENSOR_OVERHEAD for each in stacks))
    keys: Sequence[int | None] = stack.keys or [None] * count
    size = None if any(each.dtype.hasobject for each in stacks) else sum(each.nbytes for each in stacks) // count
    # Copies, so that each row is freed with its own item.
    columns = [[each[row, ...].copy() for row in range(count)] for each in stacks]
    if len(columns) == 1:
        return [Item(key, layout, {0: row}, size) for key, row in zip(keys, columns[0], strict=True)]
    return [Item(key, layout, dict(enumerate(rows)), size) for key, *rows in zip(keys, *columns, strict=True)]


def item_for(call: Call, item: Item) -> m.MapItem:
    form, names = item.layout
    if len(item.fields) < len(names):
        names = tuple([names[position] for position in item.fields])
    return m.MapItem(item.key, form, m.Fields(names, [*map(call.output, item.fields.values())]))


def items_for(call: Call, items: list[Item], may_stack: bool) -> tuple[list[m.MapItem], m.MapItemStack | None]:
    if not (may_stack and _can_stack(items)):
        return [item_for(call, item) for item in items], None
    form, names = items[0].layout
    columns = [
        call.output(np.array([item.fields[position] for item in items], first.dtype))
        for position, first in items[0].fields.items()
    ]
    return [], m.MapItemStack([item.key for item in items], form, m.Fields(names, columns))


def _can_stack(items: list[Item]) -> bool:
    """Only small items gain: large ones travel uncopied."""
    first = items[0]
    if len(items) < 2 or first.nbytes >= PAYLOAD_BYTES or len({(item.layout, len(item.fields)) for item in items}) > 1:
        return False
    return first.whole and all(
        not tensor.dtype.hasobject
        and tensor.ndim < 32
        and len({(item.fields[position].dtype, item.fields[position].shape) for item in items}) == 1
        for position, tensor in first.fields.items()
    )


def protobuf_bytes(items: list[m.MapItem], stack: m.MapItemStack | None) -> int:
    """The size of a unary response with these, or a few bytes a field more."""
    size = 80 + 20 * len(items) + (0 if stack is None else 20 + 10 * len(stack.keys))
    for fields in [item.fields for item in items] + ([] if stack is None else [stack.fields]):
        for name, tensor in zip(fields.names, fields.tensors, strict=True):
            assert not isinstance(tensor, m.Reference)
            size += 20 + len(name.encode()) + len(header(tensor.dtype, tensor.shape)) + size_of(tensor)
            if tensor.dtype.hasobject:
                size += sum([2 + len(string).bit_length() // 7 for string in tensor.flat])
    return size
