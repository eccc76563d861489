"""Maps and their items, to and from messages."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tensorsession._codec import PAYLOAD_BYTES, stack_length
from tensorsession._text import quote
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession_server.rpc.call import Call
from tensorsession_server.state.containers import DEFAULT_CONTAINER, MAX_NAME_LENGTH
from tensorsession_server.state.ledger import TENSOR_OVERHEAD
from tensorsession_server.state.map_items import Item, Layout
from tensorsession_server.state.partition import Partition
from tensorsession_server.state.staging_map import StagingMap


@functools.lru_cache(maxsize=256)  # so that a million items share one layout
def layout_of(form: pb.ItemForm, names: tuple[str, ...]) -> Layout:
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


def decode_item(call: Call, proto: pb.MapItem, all_fields: Sequence[str] = ()) -> Item:
    fields = proto.fields[:]
    names = tuple([field.name for field in fields])
    layout = layout_of(proto.form, names)
    key = proto.key if proto.HasField("key") else None
    positions: Sequence[int] = range(len(names))
    if all_fields:
        layout = layout_of(pb.ITEM_FORM_DICT, tuple(all_fields))
        places = {name: position for position, name in enumerate(layout.names)}
        if key is None or not set(names) <= places.keys():
            raise InvalidArgument("a part of an item needs a key, and fields whose names are among all the item's")
        positions = [places[name] for name in names]
    tensors = {
        position: call.decode(field.tensor, f"field {quote(name)}" if name else "the item")
        for position, name, field in zip(positions, names, fields, strict=True)
    }
    return Item(key, layout, dict(sorted(tensors.items())) if all_fields else tensors)


def decode_stack(call: Call, proto: pb.MapItemStack) -> list[Item]:
    layout = layout_of(proto.form, tuple([field.name for field in proto.fields]))
    stacks = [call.decode(field.tensor, f"field {quote(field.name)} of the stack") for field in proto.fields]
    count = stack_length(proto.keys, stacks)
    call.tenant.account.require(sum(stack.nbytes + count * TENSOR_OVERHEAD for stack in stacks))
    keys: Sequence[int | None] = proto.keys[:] or [None] * count
    size = None if any(stack.dtype.hasobject for stack in stacks) else sum(stack.nbytes for stack in stacks) // count
    # Copies, so that each row is freed with its own item.
    columns = [[stack[row, ...].copy() for row in range(count)] for stack in stacks]
    if len(columns) == 1:
        return [Item(key, layout, {0: row}, size) for key, row in zip(keys, columns[0], strict=True)]
    return [Item(key, layout, dict(enumerate(rows)), size) for key, *rows in zip(keys, *columns, strict=True)]


def encode_item(call: Call, item: Item, proto: pb.MapItem) -> None:
    proto.key = item.key
    proto.form, names = item.layout
    for position, tensor in item.fields.items():
        call.encode(tensor, proto.fields.add(name=names[position]).tensor)


def encode_items(
    call: Call, items: list[Item], response: pb.MapPopManyResponse | pb.MapTakeResponse, stack: bool
) -> None:
    if stack and _can_stack(items):
        response.stack.keys.extend([item.key for item in items])
        response.stack.form, names = items[0].layout
        for position, first in items[0].fields.items():
            rows = np.array([item.fields[position] for item in items], first.dtype)
            call.encode(rows, response.stack.fields.add(name=names[position]).tensor)
    else:
        for item in items:
            encode_item(call, item, response.items.add())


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


def describe_map(staging: StagingMap, container: str, name: str, proto: pb.MapStats) -> None:
    producers, consumers = staging.count_waiters()
    described = pb.MapStats(
        container=(container or DEFAULT_CONTAINER) if name else "",
        shared_name=name,
        capacity=staging.capacity,
        memory_limit=staging.memory_limit,
        ordered=bool(staging.ordered),
        durable=bool(staging.durable),
        partitioned=isinstance(staging, Partition),
        closed=staging.closed,
        size=len(staging.ready),
        incomplete_size=len(staging.incomplete),
        taken=len(staging.claimed),
        held_bytes=staging.nbytes,
        waiting_producers=producers,
        waiting_consumers=consumers,
        total_put=staging.total_put,
        total_popped=staging.total_popped,
    )
    proto.CopyFrom(described)
