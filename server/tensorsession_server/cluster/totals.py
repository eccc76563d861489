"""The calls that cover the whole cluster: stats, listings, snapshots, and TensorFlow's reset."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeAlias

from tensorsession._cluster.messages import add_up
from tensorsession._cluster.placement import DEFAULT_CONTAINER
from tensorsession._cluster.shards import all_answered
from tensorsession._operations.drivers import Op
from tensorsession._transport.link import Answer
from tensorsession.errors import Error
from tensorsession.v1.listing_pb2 import ListResourcesRequest, ListResourcesResponse
from tensorsession.v1.session_pb2 import GetStatsRequest, GetStatsResponse, SnapshotRequest
from tensorsession.v1.staging_map_pb2 import MapDeleteRequest
from tensorsession_server.cluster.member import Peers, peers_of
from tensorsession_server.rpc import dispatch
from tensorsession_server.rpc.call import Call
from tensorsession_server.rpc.handlers.listing import list_length
from tensorsession_server.rpc.handlers.sessions import MAX_MAPS_IN_STATS

# Adds the other shards' part to a response that has this one's.
_Widening: TypeAlias = Callable[[Peers, Any, Any], Op[None]]


def cover_cluster(name: str, handler: dispatch.Handler) -> dispatch.Handler:
    widenings: dict[str, _Widening] = {
        "GetStats": _stats,
        "ListResources": _listing,
        "Snapshot": _snapshots,
        "MasterReset": _reset,
    }
    if name not in widenings:
        return handler

    async def covering(call: Call, request: Any, response: Any) -> None:
        waiting: Coroutine[Any, Any, None] | None = handler(call, request, response)
        if waiting is not None:
            await waiting
        if not getattr(request, "this_shard", False):
            peers = peers_of(call.tenant)
            await peers.carry(widenings[name](peers, request, response))

    return covering


def _others(peers: Peers) -> list[int]:
    return [shard for shard in range(peers.count) if shard != peers.index]


def _add_others(peers: Peers, request: Any, response: Any) -> Op[None]:
    """It does not wait for a shard that is down."""
    outcomes = yield from peers.shards.ask_others(peers.index, request)
    add_up(response, [outcome.message for outcome in outcomes.values() if isinstance(outcome, Answer)])
    response.missing_shards.extend([shard for shard, outcome in outcomes.items() if isinstance(outcome, Error)])


def _join_partitions(entries: Iterable[Any], stats_of: Callable[[Any], Any]) -> list[Any]:
    joined, firsts = [], dict[tuple[str, str], Any]()
    for entry in entries:
        stats = stats_of(entry)
        first = firsts.setdefault((stats.container, stats.shared_name), stats) if stats.partitioned else stats
        if first is stats:
            joined.append(entry)
        else:
            add_up(first, [stats])
    return joined


def _replace(entries: Any, kept: list[Any]) -> None:
    copies = [type(entry).FromString(entry.SerializeToString()) for entry in kept]
    del entries[:]
    entries.extend(copies)


def _stats(peers: Peers, request: GetStatsRequest, response: GetStatsResponse) -> Op[None]:
    yield from _add_others(peers, GetStatsRequest(this_shard=True), response)
    _replace(response.maps, _join_partitions(response.maps, lambda stats: stats)[:MAX_MAPS_IN_STATS])


def _listing(peers: Peers, request: ListResourcesRequest, response: ListResourcesResponse) -> Op[None]:
    asked = ListResourcesRequest(limit=request.limit, tensors=request.tensors, this_shard=True)
    yield from _add_others(peers, asked, response)
    maps = _join_partitions(response.maps, lambda listed: listed.stats)
    response.map_count -= len(response.maps) - len(maps)
    _replace(response.maps, maps)
    for field, entries in response.ListFields():
        if field.message_type is not None:
            _replace(entries, sorted(entries, key=_weight, reverse=True)[: list_length(request)])


def _weight(listed: Any) -> float:
    return getattr(getattr(listed, "stats", listed), "held_bytes", listed.age_seconds)  # type: ignore[no-any-return]


def _snapshots(peers: Peers, request: SnapshotRequest, response: object) -> Op[None]:
    shards, asked = peers.shards, SnapshotRequest(this_shard=True)
    all_answered((yield from shards.together({shard: shards.call(shard, asked) for shard in _others(peers)})))


def _reset(peers: Peers, request: Any, response: object) -> Op[None]:
    """Of a container's state, its maps are the cluster's. Each other shard's variables and queues are its own."""
    containers = {container or DEFAULT_CONTAINER for container in request.container or [""]}
    for shard in _others(peers):
        found = True
        while found:
            listed = (yield from peers.shards.call(shard, GetStatsRequest(this_shard=True))).message.maps
            doomed = [stats for stats in listed if stats.container in containers]
            for stats in doomed:
                ref = {"container": stats.container, "shared_name": stats.shared_name, "route": "MAP_ROUTE_PARTITION"}
                yield from peers.shards.call(shard, MapDeleteRequest(map=ref))
            found = bool(doomed) and len(listed) == MAX_MAPS_IN_STATS
