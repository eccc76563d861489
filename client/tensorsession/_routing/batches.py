"""Cuts a request up for several shards, and puts their responses together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.placement import Placement
from tensorsession._protocol.stacks import Stack, merged_fields

# The same on each shard, or that of the first.
_NOT_ADDED = {m.MapStats: ("capacity", "memory_limit"), m.Listing: ("epoch",)}


def add_up(total: m.Message, parts: Iterable[m.Message]) -> None:
    """Adds counts, joins lists and takes any flag that is set. Of all else it keeps the first."""
    for part in parts:
        for name in total.__struct_fields__:
            mine, theirs = getattr(total, name), getattr(part, name)
            if mine is None or theirs is None or name in _NOT_ADDED.get(type(total), ()):
                setattr(total, name, theirs if mine is None else mine)
            elif isinstance(total, m.MapStats | m.ReplayStats) and name == "fields":
                total.fields = merged_fields(mine + theirs)
            elif isinstance(mine, m.Message):
                add_up(mine, [theirs])
            elif type(mine) is int:
                setattr(total, name, min(mine + theirs, 2**63 - 1))
            else:
                setattr(total, name, mine + theirs if isinstance(mine, list | bytes) else mine or theirs)


class Share(NamedTuple):
    """One shard's part of a batch, and where its items were in the whole."""

    request: m.MapPutMany
    positions: list[int]


def split_batch(request: m.MapPutMany, placement: Placement, spare: int) -> dict[int, Share]:
    """By shard. Items with no key go to `spare`."""
    shares: defaultdict[int, Share] = defaultdict(
        lambda: Share(m.MapPutMany(request.map, [], None, request.replace, request.put_back), [])
    )
    for position, item in enumerate(request.items):
        share = shares[spare if item.key is None else placement.shard_of_key(item.key)]
        share.request.items.append(item)
        share.positions.append(position)
    if (stack := request.stack) is None:
        return shares
    whole = Stack.of(stack)
    for shard, rows in (
        by_shard(whole.keys, placement).items() if stack.keys else [(spare, np.arange(len(whole.columns[0])))]
    ):
        shares[shard].request.stack = whole.select(rows).message()
        shares[shard].positions.extend((len(request.items) + rows).tolist())
    return shares


def by_shard(keys: Array, placement: Placement) -> dict[int, Array]:
    """The positions of each shard's keys."""
    shards = placement.shards_of_keys(keys)
    return {shard: np.flatnonzero(shards == shard) for shard in np.unique(shards).tolist()}
