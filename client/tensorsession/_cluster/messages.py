"""Cuts a request up for several shards, and puts their replies together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from google.protobuf.descriptor import FieldDescriptor

from tensorsession._cluster.placement import shard_of_key
from tensorsession._codec import Payloads, decode_tensor, encode_tensor, stack_length
from tensorsession._dtypes import Array
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession.v1.tensor_pb2 import TensorProto


def tensors_in(message: Any) -> Iterator[TensorProto]:
    for field, value in message.ListFields():
        if field.message_type is not None and not field.message_type.GetOptions().map_entry:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from [each] if isinstance(each, TensorProto) else tensors_in(each)


def has_handles(request: Any) -> bool:
    items = [request.item] if isinstance(request, pb.MapPutRequest) else getattr(request, "items", ())
    return any(field.tensor.handle for item in items for field in item.fields)


def add_up(total: Any, parts: Iterable[Any]) -> None:
    """Adds counts, joins lists and takes any flag that is set. Of all else it keeps the first."""
    for part in parts:
        for field, value in part.ListFields():
            name, mine = field.name, getattr(total, field.name)
            if hasattr(mine, "extend"):
                mine.extend(value)
            elif field.message_type is not None:
                add_up(mine, [value])
            elif field.type in (FieldDescriptor.TYPE_UINT64, FieldDescriptor.TYPE_INT64) and _adds(total, name):
                setattr(total, name, min(mine + value, 2**63 - 1))
            else:
                setattr(total, name, mine or value)


def _adds(message: Any, name: str) -> bool:
    """A map's limits are the same on each shard."""
    return name != "epoch" and not (isinstance(message, pb.MapStats) and name in ("capacity", "memory_limit"))


def move_item(item: pb.MapItem, payloads: Sequence[Array], into: Any, new_payloads: Payloads) -> None:
    """Adds an item to another message's list, with the payloads that it names."""
    moved = into.add()
    moved.CopyFrom(item)
    for field in moved.fields:
        if field.tensor.HasField("payload"):
            if field.tensor.payload >= len(payloads):
                raise InvalidArgument("a tensor names a payload that its call did not send", "MALFORMED_TENSOR")
            new_payloads.append(payloads[field.tensor.payload])
            field.tensor.payload = len(new_payloads) - 1


class Share(NamedTuple):
    """One shard's part of a batch, and where its items were in the whole."""

    request: pb.MapPutManyRequest
    payloads: Payloads
    positions: list[int]


def split_batch(request: pb.MapPutManyRequest, payloads: Sequence[Array], count: int, spare: int) -> dict[int, Share]:
    """By shard. Items with no key go to `spare`."""
    shares: defaultdict[int, Share] = defaultdict(
        lambda: Share(pb.MapPutManyRequest(map=request.map, replace=request.replace), Payloads(), [])
    )
    for position, item in enumerate(request.items):
        share = shares[shard_of_key(item.key, count) if item.HasField("key") else spare]
        move_item(item, payloads, share.request.items, share.payloads)
        share.positions.append(position)
    if not request.HasField("stack"):
        return shares
    stack, keys = request.stack, request.stack.keys[:]
    tensors = [decode_tensor(field.tensor, payloads) for field in stack.fields]
    rows_by_shard: defaultdict[int, list[int]] = defaultdict(list)
    for row in range(stack_length(keys, tensors)):
        rows_by_shard[shard_of_key(keys[row], count) if keys else spare].append(row)
    for shard, rows in rows_by_shard.items():
        share = shares[shard]
        share.request.stack.form = stack.form
        share.request.stack.keys.extend([keys[row] for row in rows] if keys else ())
        for field, tensor in zip(stack.fields, tensors, strict=True):
            encode_tensor(tensor[rows], share.request.stack.fields.add(name=field.name).tensor, share.payloads)
        share.positions.extend([len(request.items) + row for row in rows])
    return shares
