"""What a tenant holds and waits for: the source of `ls`, `top` and the status page."""

from __future__ import annotations

import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any

import msgspec

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import dtype_name
from tensorsession._protocol.text import format_count
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import handles
from tensorsession_server.memory.values import size_of
from tensorsession_server.resources.registry import Wait
from tensorsession_server.resources.replay_buffer.buffer import ReplayBuffer
from tensorsession_server.resources.replay_buffer.names import describe_buffer
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.names import describe_map
from tensorsession_server.sessions import census
from tensorsession_server.sessions.session import Session
from tensorsession_server.sessions.tenant import Tenant

_DEFAULT_LIMIT = 100
MAX_LIMIT = 1000
_MAX_HANDLES_SEEN = 100_000
# Eight lists of this size fit in gRPC's default limit on a reply.
_MAX_LIST_BYTES = 490 * 1024
_MAX_FIELDS = 2000
_TAKERS_NAMED = 3
_TAG_BYTES = 32  # what protobuf adds to an entry


@handles(m.ListResources)
def list_resources(call: Call, request: m.ListResources) -> m.Listing:
    return listing_of(call.tenant, list_length(request), tensors=request.tensors)


def list_length(request: m.ListResources) -> int:
    return min(request.limit or _DEFAULT_LIMIT, MAX_LIMIT)


def listing_of(tenant: Tenant, limit: int, *, tensors: bool = False) -> m.Listing:
    now, limit = time.time(), min(limit, MAX_LIMIT)
    sessions = list(tenant.sessions.values())
    places = list(census.places(tenant))
    maps = [(place.resource, place) for place in places if isinstance(place.resource, StagingMap)]
    buffers = [(place.resource, place) for place in places if isinstance(place.resource, ReplayBuffer)]
    others = [place for place in places if not isinstance(place.resource, StagingMap | ReplayBuffer)]
    waits = [(place, wait) for place in places for wait in place.resource.waits()]
    takers: defaultdict[object, Counter[str]] = defaultdict(Counter)
    for session in sessions:
        for take in session.takes:
            takers[take.staging][session.label] += take.count
    for take in tenant.takes:
        takers[take.staging]["(on some shard)"] += take.count
    largest = heapq.nlargest(limit, sessions, key=lambda session: session.account.held)
    fullest = heapq.nlargest(limit, maps, key=lambda pair: pair[0].nbytes)
    longest = heapq.nsmallest(limit, waits, key=lambda pair: pair[1].waiter.since)
    return m.Listing(
        tenant=tenant.name,
        held_bytes=tenant.account.held,
        used_bytes=tenant.account.used,
        memory_limit=tenant.account.tightest_limit,
        sessions=_bounded(_session(session, now) for session in largest),
        session_count=len(sessions),
        handles=_bounded(_handles(sessions, limit, now) if tensors else ()),
        handle_count=sum(len(session.handles) for session in sessions),
        tensor_arrays=_bounded(_tensor_arrays(sessions, limit, now) if tensors else ()),
        tensor_array_count=sum(session.tensor_array_count for session in sessions),
        maps=_bounded(_map(staging, place, now, _MAX_FIELDS // len(fullest)) for staging, place in fullest),
        map_count=len(maps),
        waits=_bounded(_wait(place, wait, takers[place.resource], now) for place, wait in longest),
        wait_count=len(waits),
        models=_bounded(_models(tenant, limit, now) if len(tenant.models) else ()),
        model_count=len(tenant.models),
        resources=_bounded(_resources(others, limit) if tensors else ()),
        resource_count=len(others),
        missing_shards=[],
        epoch=tenant.epoch,
        replay_buffers=_bounded(
            describe_buffer(buffer, place.container, place.name, _MAX_FIELDS // min(limit, len(buffers)))
            for buffer, place in heapq.nlargest(limit, buffers, key=lambda pair: pair[0].usage().held_bytes)
        ),
        replay_buffer_count=len(buffers),
    )


def _bounded(entries: Iterable[Any]) -> list[Any]:
    kept, size = [], 0
    for entry in entries:
        size += _TAG_BYTES + len(msgspec.msgpack.encode(entry))
        if size > _MAX_LIST_BYTES:
            break
        kept.append(entry)
    return kept


def _age(since: float, now: float) -> float:
    return round(max(0.0, now - since), 3)


def _session(session: Session, now: float) -> m.ListedSession:
    return m.ListedSession(
        label=session.label,
        held_bytes=session.account.held,
        handles=len(session.handles),
        tensor_arrays=session.tensor_array_count,
        graph_nodes=session.runner.node_count,
        calls=len(session.calls),
        taken_items=sum(take.count for take in session.takes),
        age_seconds=_age(session.created, now),
    )


def _handles(sessions: list[Session], limit: int, now: float) -> Iterable[m.ListedHandle]:
    seen = islice(((session, *entry) for session in sessions for entry in session.handles), _MAX_HANDLES_SEEN)
    for session, handle, tensor, created in heapq.nlargest(limit, seen, key=lambda entry: entry[2].nbytes):
        yield m.ListedHandle(
            label=handle.split(";")[-2][-8:],
            session=session.label,
            dtype=dtype_name(tensor.dtype),
            shape=tensor.shape,
            held_bytes=size_of(tensor),
            age_seconds=_age(created, now),
        )


def _tensor_arrays(sessions: list[Session], limit: int, now: float) -> Iterable[m.ListedTensorArray]:
    listed = (
        m.ListedTensorArray(
            label=name[-8:],
            session=session.label,
            dtype=dtype_name(array.dtype),
            size=array.size(),
            held_bytes=array.nbytes,
            age_seconds=_age(array.created, now),
        )
        for session in sessions
        for name, array in session.tensor_arrays.items()
        if not array.closed
    )
    return heapq.nlargest(limit, islice(listed, MAX_LIMIT), key=lambda entry: entry.held_bytes)


def _models(tenant: Tenant, limit: int, now: float) -> Iterable[m.ListedModel]:
    users = Counter(
        model
        for session in tenant.sessions.values()
        for model in {entry.model for _, entry in session.state.models.items()}
    )
    for model in heapq.nlargest(limit, tenant.models, key=lambda model: model.nbytes):
        yield m.ListedModel(
            label=model.version.source.key[:8],
            name=model.version.source.name,
            held_bytes=model.nbytes,
            sessions=users[model],
            calls=model.calls,
            age_seconds=_age(model.created, now),
            stats=model.stats(),
        )


def _map(staging: StagingMap, place: census.Place, now: float, most_fields: int) -> m.ListedMap:
    return m.ListedMap(
        describe_map(staging, place.container, place.name, most_fields), place.owner, _age(staging.created, now)
    )


def _resources(places: list[census.Place], limit: int) -> list[m.ListedResource]:
    listed = (
        m.ListedResource(place.resource.noun, place.container, place.name, place.owner, *place.resource.usage())
        for place in islice(places, MAX_LIMIT)
    )
    return heapq.nlargest(limit, listed, key=lambda each: each.held_bytes)


def _wait(place: census.Place, wait: Wait, takers: Counter[str], now: float) -> m.ListedWait:
    """`takers` has how many of the resource's items each session has taken, by its label."""
    cause = place.resource.cause_of(wait)
    if takers:
        names = ", ".join(label for label, _ in takers.most_common(_TAKERS_NAMED))
        others = " and others" if len(takers) > _TAKERS_NAMED else ""
        cause += f"; session {names}{others} took {format_count(takers.total(), 'item')} and has not committed"
    return m.ListedWait(
        session=wait.waiter.session_id[-8:],
        producer=wait.producing,
        kind=place.resource.noun,
        container=place.container,
        name=place.name,
        key=wait.key,
        age_seconds=_age(wait.waiter.since, now),
        cause=cause,
    )
