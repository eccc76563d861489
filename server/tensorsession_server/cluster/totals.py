"""The calls that cover the whole cluster: stats, listings, snapshots, and TensorFlow's reset."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from msgspec.structs import replace

from tensorsession._protocol import messages as m
from tensorsession._protocol.placement import DEFAULT_CONTAINER
from tensorsession.errors import Error
from tensorsession.v1.staging_map_pb2 import MAP_ROUTE_PARTITION
from tensorsession.v1.tensorflow_master_pb2 import MasterResetRequest
from tensorsession_server.cluster.peers import Peers, add_up
from tensorsession_server.dispatch.handlers.sessions import MAX_MAPS_IN_STATS
from tensorsession_server.monitoring.listing import MAX_LIMIT, list_length, rank

T = TypeVar("T")


async def widen(peers: Peers, request: Any, response: Any) -> None:
    """Adds the other shards' part to a response that has this one's."""
    if isinstance(request, MasterResetRequest) or not request.this_shard:
        await _WIDENINGS[type(request)](peers, request, response)


async def _add_others(peers: Peers, request: m.Message, response: m.Stats | m.Listing) -> None:
    outcomes = await peers.ask_others(request)
    add_up(response, [outcome for outcome in outcomes.values() if not isinstance(outcome, Error)])
    response.missing_shards += [shard for shard, outcome in outcomes.items() if isinstance(outcome, Error)]


def _join_partitions(entries: list[T], stats_of: Callable[[T], m.MapStats]) -> list[T]:
    joined, firsts = [], dict[tuple[str, str], m.MapStats]()
    for entry in entries:
        stats = stats_of(entry)
        first = firsts.setdefault((stats.container, stats.shared_name), stats) if stats.partitioned else stats
        if first is stats:
            joined.append(entry)
        else:
            add_up(first, [stats])
    return joined


def _join_buffers(buffers: list[m.ReplayStats]) -> list[m.ReplayStats]:
    firsts: dict[tuple[str, str], m.ReplayStats] = {}
    for stats in buffers:
        if (first := firsts.setdefault((stats.buffer.container, stats.buffer.name), stats)) is not stats:
            add_up(first, [stats])
    return list(firsts.values())


async def _stats(peers: Peers, request: m.GetStats, response: m.Stats) -> None:
    await _add_others(peers, m.GetStats(this_shard=True), response)
    response.maps = _join_partitions(response.maps, lambda stats: stats)[:MAX_MAPS_IN_STATS]


async def _listing(peers: Peers, request: m.ListResources, listing: m.Listing) -> None:
    def first(entries: list[T], weight: Callable[[Any], Any] = lambda entry: entry.held_bytes) -> list[T]:
        return sorted(entries, key=weight, reverse=True)[: list_length(request)]

    await _add_others(peers, replace(request, this_shard=True), listing)
    maps = _join_partitions(listing.maps, lambda listed: listed.stats)
    listing.map_count -= len(listing.maps) - len(maps)
    listing.maps = first(maps, lambda listed: _map_rank(request, listed.stats))
    listing.waits = first(listing.waits, lambda wait: wait.age_seconds)
    listing.sessions, listing.handles = first(listing.sessions), first(listing.handles)
    buffers = _join_buffers(listing.replay_buffers)
    listing.replay_buffer_count -= len(listing.replay_buffers) - len(buffers)
    listing.replay_buffers = first(buffers, lambda stats: _buffer_rank(request, stats))
    listing.resources = first(listing.resources)
    listing.tensor_arrays, listing.models = first(listing.tensor_arrays), first(listing.models)


def _map_rank(request: m.ListResources, stats: m.MapStats) -> tuple[bool, bool, int]:
    blocked = bool(stats.waiting_producers or stats.waiting_consumers)
    return rank(request, stats.container, stats.shared_name, blocked, stats.held_bytes)


def _buffer_rank(request: m.ListResources, stats: m.ReplayStats) -> tuple[bool, bool, int]:
    blocked = bool(stats.waiting_inserters or stats.waiting_samplers)
    return rank(request, stats.buffer.container, stats.buffer.name, blocked, stats.held_bytes)


async def _snapshots(peers: Peers, request: m.Snapshot, response: object) -> None:
    await peers.call_others(m.Snapshot(this_shard=True))


async def _reset(peers: Peers, request: MasterResetRequest, response: object) -> None:
    """Of a container's state, maps and replay buffers are the cluster's. A shard's other resources are its own."""
    containers = {container or DEFAULT_CONTAINER for container in request.container or [""]}
    route: Any = {"route": MAP_ROUTE_PARTITION, "resizes": peers.placement.resizes}
    for shard in range(peers.placement.count):
        found = shard != peers.index
        while found:
            listed = (await peers.call(shard, m.GetStats(this_shard=True))).maps
            doomed = [stats for stats in listed if stats.container in containers]
            for stats in doomed:
                await peers.call(shard, m.MapDelete(m.MapRef(stats.shared_name, stats.container, **route)))
            found = bool(doomed) and len(listed) == MAX_MAPS_IN_STATS
        listing = await peers.call(shard, m.ListResources(MAX_LIMIT, this_shard=True))
        for ref in [stats.buffer for stats in listing.replay_buffers if stats.buffer.container in containers]:
            await peers.call(shard, m.ReplayDelete(m.ReplayRef(ref.name, ref.container, **route)))


_WIDENINGS: dict[type, Callable[[Peers, Any, Any], Coroutine[Any, Any, None]]] = {
    m.GetStats: _stats,
    m.ListResources: _listing,
    m.Snapshot: _snapshots,
    MasterResetRequest: _reset,
}
