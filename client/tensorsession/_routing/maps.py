"""Finds a shared map in a cluster: whole on its owner, or in partitions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from tensorsession._protocol import messages as m
from tensorsession._protocol.methods import METHOD_OF, Route
from tensorsession._protocol.placement import NO_PARTITION, PARTITIONED, RESIZING
from tensorsession._routing import takes
from tensorsession._routing.batches import add_up
from tensorsession._routing.consuming import Consumer
from tensorsession._routing.partitions import Partitions, routed
from tensorsession._routing.replay import ReplayRouter
from tensorsession._routing.shards import Deadline, Shards, answered
from tensorsession._routing.watching import Watches
from tensorsession._transport.call import Call
from tensorsession._transport.drivers import Op, Together
from tensorsession.errors import Error, FailedPrecondition
from tensorsession.v1.staging_map_pb2 import MAP_ROUTE_PARTITION, MAP_ROUTE_WHOLE

_REMEMBERED_MAPS = 10_000


class MapRouter:
    """Its calls name no session, which is on one shard alone."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.replay = ReplayRouter(shards)
        self._partitioned: set[tuple[str, str]] = set()  # as last heard; a shard corrects a wrong guess
        self._watches: dict[m.MapRef, Watches] = {}

    def open(self, ref: m.MapRef) -> Op[None]:
        """States the map's settings. Of the shards, only its owner need be up."""
        yield from self._either(m.GetMapStats(ref), None, _open)

    def call(self, request: m.OnMap, timeout: float | None) -> Op[Any]:
        if isinstance(request, m.MapDelete):  # or a new map of that name would hear that it has been deleted
            self._watches = {
                ref: watches
                for ref, watches in self._watches.copy().items()
                if ref.shared_name != request.map.shared_name
            }
        response = yield from self._either(request, timeout, self._spread)
        if _empties(request) and (isinstance(request, m.MapDelete) or not self._is_partitioned(request.map)):
            # For partitions that the owner does not know of: it lost its state, or a put came during the delete.
            owner = self.shards.owner_of(request.map.container, request.map.shared_name)
            strays = self.shards.ask_others(owner, routed(request, MAP_ROUTE_PARTITION, self.shards.placement))
            add_up(response, answered((yield strays)))
        return response

    def _either(self, request: m.OnMap, timeout: float | None, spread: Callable[[Partitions, Any], Op[Any]]) -> Op[Any]:
        deadline = Deadline(timeout)
        while True:
            ref, placement = request.map, self.shards.placement
            try:
                if self._is_partitioned(ref):
                    return (yield from spread(Partitions(self.shards, ref, deadline), request))
                owner = placement.shard_of_map(ref.container, ref.shared_name)
                call = Call(
                    self.shards.endpoint(owner), routed(request, MAP_ROUTE_WHOLE, placement), "", deadline.left()
                )
                return (yield from takes.perform(self.shards, owner, call))
            except Error as error:
                if error.reason == RESIZING and isinstance(error, FailedPrecondition):
                    yield from self.shards.outlast_resize(placement, deadline, error)
                elif error.reason == NO_PARTITION:
                    self._partitioned.discard((ref.container, ref.shared_name))
                elif error.reason != PARTITIONED:
                    raise
                elif ref.partitioned is not None and not _empties(request):
                    raise FailedPrecondition(
                        f"{error.message}, but this call states partitioned=False; state the same or nothing, or "
                        "delete the map first",
                        "MAP_SETTINGS_DIFFER",
                    ) from None
                else:
                    request.map = replace(ref, partitioned=None)
                    if len(self._partitioned) >= _REMEMBERED_MAPS:
                        self._partitioned.clear()
                    self._partitioned.add((ref.container, ref.shared_name))

    def _is_partitioned(self, ref: m.MapRef) -> bool:
        return (ref.container, ref.shared_name) in self._partitioned if ref.partitioned is None else ref.partitioned

    def _spread(self, partitions: Partitions, request: Any) -> Op[Any]:
        route = METHOD_OF[type(request)].route
        if route is Route.PUT:
            return (
                partitions.to_any(request) if request.item.key is None else partitions.to_key(request.item.key, request)
            )
        if route is Route.PUT_MANY:
            return partitions.put_many(request)
        if route is Route.KEYS:
            return partitions.keys(request) if isinstance(request, m.MapKeys) else partitions.peek_many(request)
        if route is Route.PEEK or (isinstance(request, m.MapPop | m.MapOp) and request.key is not None):
            return partitions.to_key(request.key or 0, request)
        if route is Route.CONSUME or (route is Route.GRAPH_OP and request.action == "UnstageNoKey"):
            return Consumer(partitions, self._watches_of(partitions), request).consume()
        return partitions.to_all(request)

    def _watches_of(self, partitions: Partitions) -> Watches:
        watches = self._watches.get(partitions.ref)
        if watches is None or not watches.suits(partitions.placement):
            if len(self._watches) >= _REMEMBERED_MAPS:
                self._watches.clear()
            watches = self._watches[partitions.ref] = Watches(self.shards, partitions.ref, partitions.placement)
        return watches


def _empties(request: m.OnMap) -> bool:
    return METHOD_OF[type(request)].route is Route.EMPTY


def _open(partitions: Partitions, request: m.GetMapStats) -> Op[None]:
    """Makes the other partitions now, so that they can serve while the owner is down."""
    yield from partitions.send(partitions.owner, request)
    shards = partitions.shards
    others = [shard for shard in range(shards.count) if shard != partitions.owner and shards.is_up(shard)]
    yield Together({shard: partitions.send(shard, m.MapWatch(request.map), waits=False) for shard in others})
