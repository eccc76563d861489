"""One call on a partitioned map: to a key's shard, to any, or to all."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from tensorsession._cluster import takes
from tensorsession._cluster.messages import add_up, split_batch
from tensorsession._cluster.placement import NO_PARTITION, shard_of_key, shard_of_map
from tensorsession._cluster.shards import Shards, all_answered
from tensorsession._dtypes import Array
from tensorsession._operations.drivers import Op
from tensorsession._transport.link import Answer
from tensorsession.errors import Error, Unavailable
from tensorsession.v1 import staging_map_pb2 as pb


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._started = time.monotonic()

    def left(self) -> float | None:
        return None if self.timeout is None else max(0.0, self._started + self.timeout - time.monotonic())


class ShardDown(Unavailable):
    """A call that another shard can serve as well was not sent."""


class Partitions:
    def __init__(self, shards: Shards, ref: pb.MapRef, deadline: Deadline) -> None:
        self.shards = shards
        self.ref = ref
        self.deadline = deadline
        self.owner = shard_of_map(ref.container, ref.shared_name, shards.count)

    def send(
        self, shard: int, request: Any, payloads: Sequence[Array] = (), *, movable: bool = False, waits: bool = True
    ) -> Op[Answer]:
        """With `waits` False, a shard that is down fails the call at once."""
        return takes.tracked(self.shards, shard, request, lambda: self._send(shard, request, payloads, movable, waits))

    def _send(self, shard: int, request: Any, payloads: Sequence[Array], movable: bool, waits: bool) -> Op[Answer]:
        request.map.route = pb.MAP_ROUTE_PARTITION
        while True:
            call = self.shards.prepare(shard, request, payloads, self.deadline.left())
            call.movable, call.persistent = movable, waits
            try:
                return (yield call)  # type: ignore[no-any-return]
            except Error as error:
                if movable and error.reason == "CONNECTION_LOST" and not call.first_epoch:
                    raise ShardDown(error.message, error.reason) from None
                if error.reason != NO_PARTITION:
                    raise
            yield from self.make(shard)

    def make(self, shard: int) -> Op[None]:
        """Makes a partition like the others. NO_PARTITION: there are none, and the caller has not asked for any."""
        look = pb.MapStatsRequest(map=self.ref)
        look.map.route = pb.MAP_ROUTE_PARTITION
        try:
            model = (yield from self.shards.call(self.owner, look)).message.stats
        except Error as error:
            if error.reason != NO_PARTITION:
                raise
            # The map is new, or its owner has lost its state.
            outcomes = yield from self.shards.ask_others(self.owner, look)
            survivors = [outcome.message.stats for outcome in outcomes.values() if isinstance(outcome, Answer)]
            if not (survivors or self.ref.partitioned):
                raise
            model = yield from self._make_like(self.owner, survivors[0] if survivors else pb.MapStats())
        if shard != self.owner:
            yield from self._make_like(shard, model)

    def _make_like(self, shard: int, model: pb.MapStats) -> Op[pb.MapStats]:
        request = pb.MapStatsRequest(map=self.ref)
        request.map.route = pb.MAP_ROUTE_NEW_PARTITION
        for field, value in model.ListFields():
            if field.name in ("capacity", "memory_limit", "ordered", "durable"):
                setattr(request.map, field.name, value)
        stats: pb.MapStats = (yield from self.shards.call(shard, request)).message.stats
        if model.closed:
            stats.closed = True
            yield from self.shards.call(shard, pb.MapCloseRequest(map=request.map))
        return stats

    def next_up(self, purpose: str) -> int | None:
        return self.shards.next_up((purpose, self.ref.container, self.ref.shared_name))

    def to_key(self, key: int, request: Any, payloads: Sequence[Array]) -> Op[Answer]:
        return self.send(shard_of_key(key, self.shards.count), request, payloads)

    def to_any(self, request: Any, payloads: Sequence[Array]) -> Op[Answer]:
        """The shard chooses keys that are its own."""
        for _ in range(self.shards.count):
            if (shard := self.next_up("put")) is not None:
                try:
                    return (yield from self.send(shard, request, payloads, movable=True))
                except ShardDown:
                    pass
        return (yield from self.send(self.owner, request, payloads))

    def to_all(self, request: Any) -> Op[Answer]:
        """The owner comes last: until a delete has reached it, the map is still known to be partitioned."""
        others = {shard: self.send(shard, request) for shard in range(self.shards.count) if shard != self.owner}
        answers = all_answered((yield from self.shards.together(others)))
        total = (yield from self.send(self.owner, request)).message
        add_up(total, [answer.message for answer in answers])
        return Answer(total, ())

    def put_many(self, request: pb.MapPutManyRequest, payloads: Sequence[Array]) -> Op[Answer]:
        if not (request.stack.keys or any(item.HasField("key") for item in request.items)):
            return (yield from self.to_any(request, payloads))
        spare = self.next_up("put")
        shares = split_batch(request, payloads, self.shards.count, self.owner if spare is None else spare)
        puts = {shard: self.send(shard, share.request, share.payloads) for shard, share in shares.items()}
        if len(puts) == 1:
            outcomes: dict[int, Answer | Error] = {next(iter(puts)): (yield from next(iter(puts.values())))}
        else:
            outcomes = yield from self.shards.together(puts)
        keys: dict[int, int] = {}
        for shard, outcome in outcomes.items():
            if isinstance(outcome, Answer):
                keys.update(zip(shares[shard].positions, outcome.message.keys, strict=True))
        for error in outcomes.values():
            if isinstance(error, Error):
                if not keys or error.reason == NO_PARTITION:  # then what was put has gone with the map
                    raise error
                total = sum(len(share.positions) for share in shares.values())
                raise type(error)(
                    f"{error.message}; {len(keys)} of the {total} items went to other shards", error.reason
                )
        return Answer(pb.MapPutManyResponse(keys=[keys[position] for position in range(len(keys))]), ())
