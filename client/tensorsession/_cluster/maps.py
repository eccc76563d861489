"""Finds a shared map in a cluster: whole on its owner, or in partitions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorsession._cluster import takes
from tensorsession._cluster.consuming import Consumer
from tensorsession._cluster.messages import add_up
from tensorsession._cluster.partitions import Deadline, Partitions
from tensorsession._cluster.placement import NO_PARTITION, PARTITIONED, shard_of_map
from tensorsession._cluster.shards import Shards
from tensorsession._dtypes import Array
from tensorsession._operations.drivers import Op
from tensorsession._transport.connection import Connection
from tensorsession._transport.link import Answer
from tensorsession.errors import Error, FailedPrecondition
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession.v1.cluster_pb2 import MapOpRequest, MapWatchRequest

_REMEMBERED_MAPS = 10_000


class MapRouter:
    """Its calls name no session, which is on one shard alone. It changes the requests that it is given."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self._partitioned: set[tuple[str, str]] = set()  # as last heard; a shard corrects a wrong guess

    def direct(self, ref: pb.MapRef) -> tuple[Connection, pb.MapRef] | None:
        """The connection to a whole map, and its name there."""
        if self._is_partitioned(ref):
            return None
        routed = pb.MapRef()
        routed.CopyFrom(ref)
        routed.session_id, routed.route = "", pb.MAP_ROUTE_WHOLE
        return self.shards.connection(self._owner(ref)), routed

    def open(self, ref: pb.MapRef) -> Op[None]:
        """States the map's settings. Of the shards, only its owner need be up."""
        request = pb.MapStatsRequest(map=ref)
        yield from self._either(request, (), None, lambda partitions: _open(partitions, request))

    def call(self, request: Any, payloads: Sequence[Array], timeout: float | None) -> Op[Answer]:
        answer = yield from self._either(request, payloads, timeout, lambda parts: _spread(parts, request, payloads))
        if empties(request) and (isinstance(request, pb.MapDeleteRequest) or not self._is_partitioned(request.map)):
            # For partitions that the owner does not know of: it lost its state, or a put came during the delete.
            request.map.route = pb.MAP_ROUTE_PARTITION
            outcomes = yield from self.shards.ask_others(self._owner(request.map), request)
            add_up(answer.message, [outcome.message for outcome in outcomes.values() if isinstance(outcome, Answer)])
        return answer

    def _either(
        self, request: Any, payloads: Sequence[Array], timeout: float | None, spread: Callable[[Partitions], Op[Answer]]
    ) -> Op[Answer]:
        ref, deadline = request.map, Deadline(timeout)
        ref.session_id = ""
        while True:
            try:
                if self._is_partitioned(ref):
                    return (yield from spread(Partitions(self.shards, ref, deadline)))
                return (yield from self._to_owner(request, payloads, deadline))
            except Error as error:
                if error.reason == NO_PARTITION:
                    self._partitioned.discard((ref.container, ref.shared_name))
                elif error.reason != PARTITIONED:
                    raise
                elif ref.HasField("partitioned") and not empties(request):
                    raise FailedPrecondition(
                        f"{error.message}, but this call states partitioned=False; state the same or nothing, or "
                        "delete the map first",
                        "MAP_SETTINGS_DIFFER",
                    ) from None
                else:
                    ref.ClearField("partitioned")
                    if len(self._partitioned) >= _REMEMBERED_MAPS:
                        self._partitioned.clear()
                    self._partitioned.add((ref.container, ref.shared_name))

    def _to_owner(self, request: Any, payloads: Sequence[Array], deadline: Deadline) -> Op[Answer]:
        request.map.route, owner = pb.MAP_ROUTE_WHOLE, self._owner(request.map)
        send = functools.partial(self.shards.call, owner, request, payloads, deadline.left())
        return takes.tracked(self.shards, owner, request, send)

    def _is_partitioned(self, ref: pb.MapRef) -> bool:
        return ref.partitioned if ref.HasField("partitioned") else (ref.container, ref.shared_name) in self._partitioned

    def _owner(self, ref: pb.MapRef) -> int:
        return shard_of_map(ref.container, ref.shared_name, self.shards.count)


def empties(request: Any) -> bool:
    """Such a call ignores settings, and goes to every shard."""
    return isinstance(request, pb.MapClearRequest | pb.MapDeleteRequest)


def _open(partitions: Partitions, request: pb.MapStatsRequest) -> Op[Answer]:
    """Makes the other partitions now, so that they can serve while the owner is down."""
    answer = yield from partitions.send(partitions.owner, request)
    shards = partitions.shards
    others = [shard for shard in range(shards.count) if shard != partitions.owner and shards.is_up(shard)]
    look = MapWatchRequest(map=request.map)
    yield from shards.together({shard: partitions.send(shard, look, waits=False) for shard in others})
    return answer


def _spread(partitions: Partitions, request: Any, payloads: Sequence[Array]) -> Op[Answer]:
    keyed = getattr(request, "item", request)
    if hasattr(keyed, "key") and (keyed.HasField("key") or isinstance(request, pb.MapPeekRequest)):
        return partitions.to_key(keyed.key, request, payloads)
    if isinstance(request, pb.MapPutRequest):
        return partitions.to_any(request, payloads)
    if isinstance(request, pb.MapPutManyRequest):
        return partitions.put_many(request, payloads)
    if hasattr(request, "max_reply_bytes") or (isinstance(request, MapOpRequest) and request.action == "UnstageNoKey"):
        return Consumer(partitions, request).consume()
    return partitions.to_all(request)
