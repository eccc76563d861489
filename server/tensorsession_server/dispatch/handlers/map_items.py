"""A map's items, from requests and for responses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import LAYOUTS, Layout, layout_of
from tensorsession._protocol.payloads import PAYLOAD_BYTES
from tensorsession._protocol.rows import ROW_TYPES
from tensorsession._protocol.stacks import Stack, join, tensors_of
from tensorsession._protocol.tensors import header
from tensorsession.errors import InvalidArgument, ResourceExhausted
from tensorsession.v1.staging_map_pb2 import ITEM_FORM_DICT
from tensorsession_server.dispatch.call import STRINGS_PER_PART, Call
from tensorsession_server.kernels import work
from tensorsession_server.memory.chunks import ColumnChunk
from tensorsession_server.memory.ledger import TENSOR_OVERHEAD
from tensorsession_server.memory.values import size_of
from tensorsession_server.resources.staging_map.blocks import Block, Span
from tensorsession_server.resources.staging_map.chunking import chunked
from tensorsession_server.resources.staging_map.items import NO_ROW, Item, item_of, part_layout
from tensorsession_server.resources.staging_map.store import Part, count_of
from tensorsession_server.sessions.replies import MANY_PARTS

T = TypeVar("T")

# Fewer rows cost less as single items.
_LEAST_CHUNK_ROWS = 8
_MANY_KEYS, _MANY_BYTES = 100_000, 32 * 1024**2


def inputs_of(call: Call, layout: Layout, tensors: Sequence[Any], batch_axes: int = 0) -> Sequence[Array]:
    if len(tensors) != len(layout.names):
        raise InvalidArgument("each field of an item needs one tensor")
    most = call.tenant.limits.max_rank + batch_axes
    return [
        tensor if type(tensor) is np.ndarray and tensor.ndim <= most else call.input(tensor, layout.label(position))
        for position, tensor in enumerate(tensors)
    ]


def item_from(call: Call, given: m.MapItem) -> Item:
    layout = LAYOUTS[given.layout]
    if given.fields is not None:
        tensors = inputs_of(call, layout, given.fields.tensors)
        # A handle's tensor is shared, and not copied.
        if any(type(each) is m.Reference for each in given.fields.tensors):
            return Item.of(given.key, layout, dict(enumerate(tensors)))
        return item_of(given.key, layout, tensors)
    row_type, row = ROW_TYPES[given.row_type], given.row
    if len(row) != row_type.nbytes or row_type.count != len(layout.names):
        raise InvalidArgument("the item's bytes are not those of its fields")
    if row_type.rank > call.tenant.limits.max_rank:
        inputs_of(call, layout, row_type.tensors(row))
    for place in row_type.bools:
        if row[place].strip(b"\0\1"):
            raise InvalidArgument("each byte of a bool tensor must be 0 or 1", "MALFORMED_TENSOR")
    return Item(given.key, layout, row_type.nbytes, row_type, row)  # type: ignore[arg-type]


def part_from(call: Call, given: m.MapItem, all_fields: tuple[str, ...]) -> Item:
    item, whole = item_from(call, given), layout_of(ITEM_FORM_DICT, all_fields)
    places = {name: position for position, name in enumerate(all_fields)}
    if given.key is None or not set(item.layout.names) <= places.keys():
        raise InvalidArgument(
            "a part of an item needs a key, and fields whose paths, such as 'obs/image', are among all the item's"
        )
    positions = [places[name] for name in item.layout.names]
    fields = dict(sorted(zip(positions, item.tensors().values(), strict=True)))
    return Item.of(given.key, part_layout(whole, item.layout, positions), fields)


def check_batch(call: Call, count: int) -> None:
    if count > (most := call.tenant.limits.max_batch_items):
        raise ResourceExhausted(
            f"the call has {count} items, and the most is {most}; send fewer at a time, or raise --max-batch-items",
            "COUNT_LIMIT",
        )


async def batch_from(call: Call, request: m.MapPutMany) -> list[Item | Block]:
    """It empties `request`, or a blocked put would hold that beside its items. Many single items become chunks."""
    items, stack, singly = request.items, request.stack, request.replace or request.put_back
    request.items, request.stack = [], None
    check_batch(call, len(items))

    def entries() -> list[Any]:
        stacked = [] if stack is None else entries_from(call, stack, singly=singly)
        return [*(item_from(call, item) for item in items), *stacked]

    columns = stack.fields.tensors if stack else []
    rows = max([each.shape[0] for each in columns if each.shape], default=0)
    strings = sum([each.size for each in columns if type(each) is np.ndarray and each.dtype.hasobject])
    parts = len(items) + (rows if singly or (stack and stack.lengths) else strings // STRINGS_PER_PART)
    if parts <= MANY_PARTS and (stack is None or len(stack.keys) <= 8 * _MANY_KEYS):
        return entries()
    return await work.in_pool(call.tenant.account, lambda: entries() if singly else chunked(entries(), _own(call)))


def _own(call: Call) -> Callable[[Array], bool]:
    return lambda tensor: not call.tenant.account.holds(tensor)


def entries_from(call: Call, given: m.MapItemStack, *, singly: bool) -> list[Item] | list[Block]:
    tensors = given.fields.tensors
    columns = inputs_of(call, LAYOUTS[given.layout], tensors, batch_axes=1)
    stack = Stack.of(m.MapItemStack(given.keys, given.layout, m.Fields(columns), given.lengths))
    count, account = len(columns[0]), call.tenant.account
    check_batch(call, count)
    if singly or stack.lengths is not None or count < _LEAST_CHUNK_ROWS:
        work.require(account, sum(each.nbytes + count * TENSOR_OVERHEAD for each in columns))
        keys = stack.keys.tolist() or [None] * count
        return [item_of(key, stack.layout, row) for key, row in zip(keys, stack.rows(), strict=True)]
    work.require(account, 32 * count)  # rows may be empty, so a few bytes can stand for any number of them
    own = [  # a chunk's rows leave the ledger one by one, so it shares no tensor with a handle
        column.copy() if type(tensor) is m.Reference or account.holds(column) else column
        for tensor, column in zip(tensors, columns, strict=True)
    ]
    return [Block(ColumnChunk(stack.layout, own), stack.keys if len(stack.keys) else None)]


def item_for(call: Call, item: Item) -> m.MapItem:
    layout = item.layout
    if item.row_type is not None:
        call.reply_bytes += item.nbytes
        call.reply_parts += 1
        return m.MapItem(item.key, layout.encoded, item.row_type.encoded, item.row)
    fields = item.tensors()
    if not item.whole:  # a graph has popped the others
        layout = layout_of(layout.form, [layout.names[position] for position in fields])
    return m.MapItem(item.key, layout.encoded, b"", NO_ROW, m.Fields([*map(call.output, fields.values())]))


def items_for(call: Call, parts: Sequence[Part], may_stack: bool) -> m.Items:
    parts = _unmixed(parts)
    if may_stack and count_of(parts) > 1 and all(map(_is_small, parts)):  # large items travel uncopied
        stacks = list(_stacks(parts))
        if len({(each.layout.encoded, *[(c.dtype, c.shape[1:]) for c in each.columns]) for each in stacks}) == 1:
            return _reply_of(call, join(stacks, None))
    items = [item for part in parts for item in (part.items() if isinstance(part, Span) else (part,))]
    return m.Items([item_for(call, item) for item in items])


def batch_for(call: Call, parts: Sequence[Part], pad: m.Tensor | None) -> m.Items:
    assert not isinstance(pad, m.Reference)
    return _reply_of(call, join(list(_stacks(_unmixed(parts))), pad, partial(work.require, call.tenant.account)))


async def in_time(call: Call, parts: Sequence[Part], may_stack: bool, read: Callable[[Sequence[Part]], T]) -> T:
    """Calls `read` here, or off the loop if it has many items to handle one by one, or much to copy."""
    if may_stack and len(parts) == 1 and _lies_in_columns(parts[0]):
        return read(parts)
    if count_of(parts) <= MANY_PARTS and not (may_stack and sum([part.nbytes for part in parts]) > _MANY_BYTES):
        return read(parts)
    # A chunk may spill meanwhile, and a twin keeps its arrays.
    twins = {block: block.twin() for block in {part.block for part in parts if isinstance(part, Span)}}

    def kept(part: Part) -> Part:
        return Span(twins[part.block], part.rows, part.count) if isinstance(part, Span) else part

    return await work.in_pool(call.tenant.account, lambda: read([*map(kept, parts)]))


def _lies_in_columns(part: Part) -> bool:
    return isinstance(part, Span) and type(part.block.chunk) is ColumnChunk


def _unmixed(parts: Sequence[Part]) -> list[Part]:
    """Only rows that lie in columns stay together."""
    return [
        each
        for part in parts
        for each in (part.items() if isinstance(part, Span) and not _lies_in_columns(part) else (part,))
    ]


def _is_small(part: Part) -> bool:
    return part.row_type is not None if isinstance(part, Item) else part.nbytes < PAYLOAD_BYTES * part.count


def _reply_of(call: Call, stack: Stack) -> m.Items:
    for column in stack.columns:
        call.output(column)
    call.reply_bytes += stack.keys.nbytes
    return m.Items([], stack.message())


def _stacks(parts: Sequence[Part]) -> Iterator[Stack]:
    for alike, run in groupby(
        parts, lambda part: type(part) is Item and part.row_type and (part.layout, part.row_type)
    ):
        if alike:
            items: list[Any] = list(run)
            keys = np.array([item.key for item in items], np.int64)
            yield Stack(alike[0], keys, alike[1].columns([item.row for item in items]))
        else:
            yield from (part.stack() if isinstance(part, Span) else _stack_of(part) for part in run)


def _stack_of(item: Item) -> Stack:
    fields = item.tensors()
    layout = item.layout if item.whole else layout_of(item.layout.form, [item.layout.names[each] for each in fields])
    return Stack(layout, np.array([item.key], np.int64), [tensor[np.newaxis] for tensor in fields.values()])


def protobuf_bytes(response: m.Items) -> int:
    """The size of a unary response with these, or a few bytes a field more."""
    size, stack = 80 + 20 * len(response.items), response.stack
    described = [(item.layout, tensors_of(item)) for item in response.items]
    if stack is not None:
        size += 20 + (len(stack.keys) + len(stack.lengths)) * 10 // 8
        described.append((stack.layout, stack.fields.tensors))
    for layout, tensors in described:
        size += len(layout)
        for tensor in tensors:
            size += 20 + len(header(tensor.dtype, tensor.shape)) + size_of(tensor)
            if tensor.dtype.hasobject:
                size += sum([2 + len(string).bit_length() // 7 for string in tensor.flat])
    return size
