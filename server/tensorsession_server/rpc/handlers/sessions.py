"""A session's life, its graph and its runs."""

from __future__ import annotations

from itertools import islice

from tensorsession._text import quote
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import session_pb2 as pb
from tensorsession_server.rpc.call import Call, encode_handle, require_plain, seconds
from tensorsession_server.rpc.dispatch import handles
from tensorsession_server.rpc.handlers.map_codec import describe_map
from tensorsession_server.rpc.handlers.runs import decode_feeds, run_graph
from tensorsession_server.state.staging_map import StagingMap

MAX_MAPS_IN_STATS = 1000


@handles(pb.CreateSessionRequest)
def create_session(call: Call, request: pb.CreateSessionRequest, response: pb.CreateSessionResponse) -> None:
    graph = request.graph if request.HasField("graph") else None
    session = call.tenant.create_session(graph, seconds(request, "lease"), seconds(request, "renew_interval"))
    response.session_id = session.id
    response.lease.FromNanoseconds(round(session.lease * 1e9))


@handles(pb.RenewSessionRequest)
def renew_session(call: Call, request: pb.RenewSessionRequest, response: pb.RenewSessionResponse) -> None:
    for call_id in request.acknowledged:
        call.tenant.replies.acknowledge(call_id)
    if not request.session_id and call.peer and call.tenant.containers.shard:  # its session is on another shard
        call.peer.renew()
        return
    session = call.tenant.session(request.session_id)
    session.release(request.release)
    response.lease.FromNanoseconds(round(session.lease * 1e9))


@handles(pb.CloseSessionRequest)
def close_session(call: Call, request: pb.CloseSessionRequest, response: pb.CloseSessionResponse) -> None:
    call.tenant.close_session(call.tenant.session(request.session_id))


@handles(pb.ExtendSessionRequest)
def extend_session(call: Call, request: pb.ExtendSessionRequest, response: pb.ExtendSessionResponse) -> None:
    call.use_session(request.session_id).runner.extend(request.graph)


@handles(pb.RunRequest)
async def run(call: Call, request: pb.RunRequest, response: pb.RunResponse) -> None:
    session = call.use_session(request.session_id)
    if request.release:
        session.release(request.release)
        response.released = True
    fetches, targets, kept = tuple(request.fetches[:]), tuple(request.targets[:]), request.keep[:]
    if kept and max(kept) >= len(fetches):
        raise InvalidArgument(f"keep holds position {max(kept)}, but there are {len(fetches)} fetches, counted from 0")
    timeout = seconds(request)
    feeds = decode_feeds(call, [(feed.name, feed.tensor) for feed in request.feeds[:]])
    if request.HasField("graph"):
        session.runner.extension(request.graph, feeds, fetches, targets)
    call.atomic = not session.runner.check(tuple(feeds), fetches, targets)
    call.repeatable = call.atomic and not kept
    outcome = await run_graph(session, feeds, fetches, targets, timeout, trace=request.trace, cast_feeds=True)
    response.metadata = outcome.metadata
    keeping = set(kept)
    for position, output in enumerate(outcome.outputs):
        proto = response.outputs.add()
        if position in keeping:
            require_plain(output, quote(fetches[position]))
        else:
            call.encode(output, proto)
    if keeping:  # last, so that a run which fails makes no handle
        tensors = [outcome.outputs[position] for position in keeping]
        for position, tensor, handle in zip(keeping, tensors, session.keep(tensors), strict=True):
            encode_handle(handle, tensor, response.outputs[position])


@handles(pb.SnapshotRequest)
async def snapshot(call: Call, request: pb.SnapshotRequest, response: pb.SnapshotResponse) -> None:
    if request.session_id:
        call.tenant.session(request.session_id)
    await call.tenant.require_storage("a snapshot").snapshot()


@handles(pb.GetStatsRequest)
def get_stats(call: Call, request: pb.GetStatsRequest, response: pb.GetStatsResponse) -> None:
    tenant = call.tenant
    if request.session_id:
        session = call.use_session(request.session_id)
        response.session.held_bytes = session.account.held
        response.session.handles = len(session.handles)
        response.session.tensor_arrays = session.tensor_array_count
        response.session.graph_nodes = session.runner.node_count
    response.held_bytes = tenant.account.held
    response.kept_reply_bytes = tenant.replies.nbytes
    response.used_bytes = tenant.account.used
    response.memory_limit = tenant.account.tightest_limit
    response.sessions = len(tenant.sessions)
    response.models = len(tenant.models)
    response.model_bytes = sum(model.nbytes for model in tenant.models)
    response.waiters = tenant.containers.waiting_room.count
    maps = ((found, container, name) for container, name, found in tenant.containers if isinstance(found, StagingMap))
    for staging, container, name in islice(maps, MAX_MAPS_IN_STATS):
        describe_map(staging, container, name, response.maps.add())
