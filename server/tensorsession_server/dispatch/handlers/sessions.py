"""A session's life and its graph, and what the tenant holds."""

from __future__ import annotations

from itertools import islice

from tensorsession._protocol import messages as m
from tensorsession.errors import InvalidArgument
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import handles
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.names import describe_map

MAX_MAPS_IN_STATS = 1000
_MAX_FIELDS_IN_STATS = 2000


@handles(m.CreateSession)
async def create_session(call: Call, request: m.CreateSession) -> m.NewSession:
    tenant, client = call.tenant, request.client
    if client and max(map(len, (client.name, client.host, client.program))) > m.LONGEST_CLIENT_TEXT:
        raise InvalidArgument(f"a client's name, host and program may each have {m.LONGEST_CLIENT_TEXT} characters")
    session = await tenant.create_session(request.graph, request.lease, request.renew_interval)
    session.client = client
    if tenant.storage is not None:
        tenant.storage.session_began(tenant, session)
    return m.NewSession(session.id, session.lease)


@handles(m.RenewSession)
def renew_session(call: Call, request: m.RenewSession) -> m.Lease:
    tenant = call.tenant
    for call_id in request.acknowledged:
        tenant.acknowledge(call_id)
    if not call.session_id and call.peer and tenant.containers.shard and not request.acknowledged:
        call.peer.renew()  # its session is on another shard
        return m.Lease()
    if not call.session_id and request.acknowledged and not request.release:
        return m.Lease()
    session = tenant.session(call.session_id)
    session.release(request.release)
    call.changed = bool(request.release)
    return m.Lease(session.lease)


@handles(m.CloseSession)
def close_session(call: Call, request: m.CloseSession) -> m.Done:
    call.tenant.close_session(call.tenant.session(call.session_id))
    return m.Done()


@handles(m.ExtendSession)
async def extend_session(call: Call, request: m.ExtendSession) -> m.Done:
    session = call.use_session()
    if request.graph is not None:
        await session.runner.extend(request.graph)
    return m.Done()


@handles(m.Snapshot)
async def snapshot(call: Call, request: m.Snapshot) -> m.Done:
    if call.session_id:
        call.tenant.session(call.session_id)
    await call.tenant.require_storage("a snapshot").snapshot()
    return m.Done()


@handles(m.GetStats)
def get_stats(call: Call, request: m.GetStats) -> m.Stats:
    tenant, own = call.tenant, None
    if call.session_id:
        session = call.use_session()
        counts = len(session.handles), session.tensor_array_count, session.runner.node_count
        own = m.SessionStats(session.account.held, *counts)
    maps = ((found, container, name) for container, name, found in tenant.containers if isinstance(found, StagingMap))
    listed = list(islice(maps, MAX_MAPS_IN_STATS))
    return m.Stats(
        held_bytes=tenant.account.held,
        kept_reply_bytes=tenant.replies.nbytes,
        used_bytes=tenant.account.used,
        memory_limit=tenant.account.tightest_limit,
        sessions=len(tenant.sessions),
        waiters=tenant.containers.waiting_room.count,
        maps=[describe_map(*each, _MAX_FIELDS_IN_STATS // len(listed)) for each in listed],
        session=own,
        models=len(tenant.models),
        model_bytes=sum(model.nbytes for model in tenant.models),
        missing_shards=[],
    )
