"""One call on a partitioned map: to a key's shard, to any, or to all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.placement import NO_PARTITION, RESIZING, Placement
from tensorsession._routing import takes
from tensorsession._routing.batches import add_up, by_shard, split_batch
from tensorsession._routing.shards import Deadline, Shards, all_answered, answered
from tensorsession._transport.call import Call
from tensorsession._transport.drivers import Op, Together
from tensorsession.errors import Error, Unavailable
from tensorsession.v1.staging_map_pb2 import MAP_ROUTE_NEW_PARTITION, MAP_ROUTE_PARTITION

R = TypeVar("R", bound=m.OnMap)

_LONGEST_STAY = 32


def routed(request: R, route: int, placement: Placement) -> R:
    return replace(request, map=replace(request.map, route=route, resizes=placement.resizes))


class ShardDown(Unavailable):
    """A call that another shard can serve as well was not sent."""


class Partitions:
    def __init__(self, shards: Shards, ref: m.MapRef, deadline: Deadline) -> None:
        self.shards = shards
        self.ref = ref
        self.deadline = deadline
        self.placement = shards.placement
        self.count = self.placement.count
        self.owner = self.placement.shard_of_map(ref.container, ref.shared_name)

    def send(self, shard: int, request: m.OnMap, *, movable: bool = False, waits: bool = True) -> Op[Any]:
        """With `waits` False, a shard that is down fails the call at once."""
        request = routed(request, MAP_ROUTE_PARTITION, self.placement)
        while True:
            call = Call(self.shards.endpoint(shard), request, "", self.deadline.left())
            call.movable, call.persistent = movable, waits
            try:
                return (yield from takes.perform(self.shards, shard, call))
            except Error as error:
                if movable and error.reason == "CONNECTION_LOST" and not call.first_epoch:
                    raise ShardDown(error.message, error.reason) from None
                if error.reason != NO_PARTITION:
                    raise
            yield from self.make(shard)

    def make(self, shard: int) -> Op[None]:
        """Makes a partition like the others. NO_PARTITION: there are none, and the caller has not asked for any."""
        look = routed(m.GetMapStats(self.ref), MAP_ROUTE_PARTITION, self.placement)
        try:
            model = (yield from self.shards.call(self.owner, look)).stats
        except Error as error:
            if error.reason != NO_PARTITION:
                raise
            # The map is new, or its owner has lost its state.
            survivors: list[m.DescribedMap] = answered((yield self.shards.ask_others(self.owner, look)))
            if not (survivors or self.ref.partitioned):
                raise
            model = yield from self._make_like(self.owner, survivors[0].stats if survivors else None)
        if shard != self.owner:
            yield from self._make_like(shard, model)

    def _make_like(self, shard: int, model: m.MapStats | None) -> Op[m.MapStats]:
        ref = replace(self.ref, route=MAP_ROUTE_NEW_PARTITION, resizes=self.placement.resizes)
        if model is not None:
            stated = {"ordered": model.ordered or None, "durable": model.durable or None, "spill": model.spill or None}
            stated |= {"capacity": model.capacity, "memory_limit": model.memory_limit}  # type: ignore[dict-item]
            ref = replace(ref, **{name: value for name, value in stated.items() if value is not None})
        stats: m.MapStats = (yield from self.shards.call(shard, m.GetMapStats(ref))).stats
        if model is not None and model.closed:
            stats.closed = True
            yield from self.shards.call(shard, m.MapClose(ref))
        return stats

    def next_up(self, purpose: str) -> int | None:
        return self.shards.next_up((purpose, self.ref.container, self.ref.shared_name))

    def to_key(self, key: int, request: m.OnMap) -> Op[Any]:
        return self.send(self.placement.shard_of_key(key), request)

    def to_any(self, request: m.OnMap) -> Op[Any]:
        """The shard chooses keys that are its own.

        While a consumer takes each put as it comes, the next few go to the same shard. That leaves no item there, and
        costs less than to wake another shard each time.
        """
        stay = self.shards.stays.pop(self.ref, None)
        for _ in range(self.count):
            shard, left = stay if stay and stay[0] < self.count else (self.next_up("put"), _LONGEST_STAY)
            stay = None
            if shard is not None:
                try:
                    response = yield from self.send(shard, request, movable=True)
                    if response.awaited and left:
                        self.shards.stays[self.ref] = shard, left - 1
                    return response
                except ShardDown:
                    pass
        return (yield from self.send(self.owner, request))

    def to_all(self, request: m.OnMap) -> Op[Any]:
        """The owner comes last: until a delete has reached it, the map is still known to be partitioned."""
        others = {shard: self.send(shard, request) for shard in range(self.count) if shard != self.owner}
        responses: list[m.Message] = all_answered((yield Together(others)))
        total = yield from self.send(self.owner, request)
        add_up(total, responses)
        return total

    def put_many(self, request: m.MapPutMany) -> Op[Any]:
        if not ((request.stack and request.stack.keys) or any(item.key is not None for item in request.items)):
            return (yield from self.to_any(request))
        return (yield from self._put_in_shares(request))

    def _put_in_shares(self, request: m.MapPutMany) -> Op[m.PutKeys]:
        spare = self.next_up("put")
        shares = split_batch(request, self.placement, self.owner if spare is None else spare)
        puts = {shard: self._put_share(shard, share.request) for shard, share in shares.items()}
        if len(puts) == 1:
            outcomes: dict[int, m.Keys | Error] = {next(iter(puts)): (yield from next(iter(puts.values())))}
        else:
            outcomes = yield Together(puts)
        keys: dict[int, int] = {}
        for shard, outcome in outcomes.items():
            if not isinstance(outcome, Error):
                keys.update(zip(shares[shard].positions, m.int64s(outcome.keys).tolist(), strict=True))
        for error in outcomes.values():
            if isinstance(error, Error):
                if not keys or error.reason == NO_PARTITION:  # then what was put has gone with the map
                    raise error
                total = sum(len(share.positions) for share in shares.values())
                raise type(error)(
                    f"{error.message}; {len(keys)} of the {total} items went to other shards", error.reason
                )
        return m.PutKeys(np.array([*map(keys.get, range(len(keys)))], np.int64).tobytes())

    def _put_share(self, shard: int, share: m.MapPutMany) -> Op[Any]:
        """If a resize comes between the shares of a batch, only those that it refused are put again."""
        while (partitions := Partitions(self.shards, self.ref, self.deadline)).placement is self.placement:
            try:
                return (yield from self.send(shard, share))
            except Error as error:
                if error.reason != RESIZING:
                    raise
                yield from self.shards.outlast_resize(self.placement, self.deadline, error)
        return (yield from partitions._put_in_shares(share))

    def keys(self, request: m.MapKeys) -> Op[m.Keys]:
        if not request.among:
            keys = m.int64s((yield from self.to_all(request)).keys)
        else:
            among = m.int64s(request.among)
            answers = yield from self._to_each(among, lambda own: m.MapKeys(request.map, own))
            keys = among[np.isin(among, m.int64s(b"".join([answer.keys for answer in answers])))]
        return m.Keys(keys[: request.limit or None].tobytes())

    def peek_many(self, request: m.MapPeekMany) -> Op[m.Items]:
        keys = m.int64s(request.keys)
        answers = yield from self._to_each(keys, lambda own: m.MapPeekMany(request.map, own))
        items = {item.key: item for answer in answers for item in answer.items}
        return m.Items([items[key] for key in keys.tolist()])

    def _to_each(self, keys: Array, request_for: Callable[[bytes], m.OnMap]) -> Op[list[Any]]:
        shares = by_shard(keys, self.placement)
        calls = {shard: self.send(shard, request_for(keys[rows].tobytes())) for shard, rows in shares.items()}
        return all_answered((yield Together(calls)))
