"""Cuts a request up for several shards, and puts their responses together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from tensorsession._protocol import messages as m
from tensorsession._protocol.placement import shard_of_key
from tensorsession._protocol.tensors import stack_length

# The same on each shard, or that of the first.
_NOT_ADDED = {m.MapStats: ("capacity", "memory_limit"), m.Listing: ("epoch",)}


def add_up(total: m.Message, parts: Iterable[m.Message]) -> None:
    """Adds counts, joins lists and takes any flag that is set. Of all else it keeps the first."""
    for part in parts:
        for name in total.__struct_fields__:
            mine, theirs = getattr(total, name), getattr(part, name)
            if mine is None or theirs is None or name in _NOT_ADDED.get(type(total), ()):
                setattr(total, name, theirs if mine is None else mine)
            elif isinstance(mine, m.Message):
                add_up(mine, [theirs])
            elif type(mine) is int:
                setattr(total, name, min(mine + theirs, 2**63 - 1))
            else:
                setattr(total, name, mine + theirs if isinstance(mine, list) else mine or theirs)


class Share(NamedTuple):
    """One shard's part of a batch, and where its items were in the whole."""

    request: m.MapPutMany
    positions: list[int]


def split_batch(request: m.MapPutMany, count: int, spare: int) -> dict[int, Share]:
    """By shard. Items with no key go to `spare`."""
    shares: defaultdict[int, Share] = defaultdict(
        lambda: Share(m.MapPutMany(request.map, [], None, request.replace, request.put_back), [])
    )
    for position, item in enumerate(request.items):
        share = shares[spare if item.key is None else shard_of_key(item.key, count)]
        share.request.items.append(item)
        share.positions.append(position)
    if (stack := request.stack) is None:
        return shares
    keys, rows_by_shard = stack.keys, defaultdict[int, list[int]](list)
    tensors: Any = stack.fields.tensors
    for row in range(stack_length(keys, tensors)):
        rows_by_shard[shard_of_key(keys[row], count) if keys else spare].append(row)
    for shard, rows in rows_by_shard.items():
        fields = m.Fields(stack.fields.names, [tensor[rows] for tensor in tensors])
        shares[shard].request.stack = m.MapItemStack([keys[row] for row in rows] if keys else (), stack.form, fields)
        shares[shard].positions.extend([len(request.items) + row for row in rows])
    return shares
