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
from tensorsession_server.monitoring.names import client_name, place_path, printable, spellings
from tensorsession_server.resources.registry import Resource, Wait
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
    return listing_of(call.tenant, request)


def list_length(request: m.ListResources) -> int:
    return min(request.limit or _DEFAULT_LIMIT, MAX_LIMIT)


def rank(request: m.ListResources, container: str, name: str, blocked: bool, held_bytes: int) -> tuple[bool, bool, int]:
    """Of maps and of replay buffers, the highest are listed first."""
    exact = bool(request.filter) and request.filter in spellings(container, name)
    return exact, request.blocked_first and blocked, held_bytes


def place_matches(text: str, place: census.Place) -> bool:
    if not text or text.casefold() in f"{place_path(place.container, place.name)} {place.owner}".casefold():
        return True
    return text in spellings(place.container, place.name)


def session_matches(text: str, session: Session) -> bool:
    return not text or text.casefold() in f"{session.label} {client_name(session.client)}".casefold()


def listing_of(tenant: Tenant, request: m.ListResources) -> m.Listing:
    now, limit, tensors, text = time.time(), list_length(request), request.tensors, request.filter
    sessions = [session for session in tenant.sessions.values() if session_matches(text, session)]
    places = [place for place in census.places(tenant) if place_matches(text, place)]
    models = [model for model in tenant.models if text.casefold() in model.label.casefold()]
    maps = [(place.resource, place) for place in places if isinstance(place.resource, StagingMap)]
    buffers = [(place.resource, place) for place in places if isinstance(place.resource, ReplayBuffer)]
    others = [place for place in places if not isinstance(place.resource, StagingMap | ReplayBuffer)]
    waits = [(place, wait) for place in places for wait in place.resource.waits()]
    blocked, takers = {place.resource for place, _ in waits}, takers_of(tenant)

    def ranked(pair: tuple[Resource, census.Place]) -> tuple[bool, bool, int]:
        resource, place = pair
        return rank(request, place.container, place.name, resource in blocked, resource.usage().held_bytes)

    largest = heapq.nlargest(limit, sessions, key=lambda session: session.account.held)
    fullest = heapq.nlargest(limit, maps, key=ranked)
    longest = heapq.nsmallest(limit, waits, key=lambda pair: pair[1].waiter.since)
    return m.Listing(
        tenant=tenant.name,
        held_bytes=tenant.account.held,
        used_bytes=tenant.account.used,
        memory_limit=tenant.account.tightest_limit,
        sessions=_bounded(listed_session(session, now) for session in largest),
        session_count=len(sessions),
        handles=_bounded(_handles(sessions, limit, now) if tensors else ()),
        handle_count=sum(len(session.handles) for session in sessions),
        tensor_arrays=_bounded(_tensor_arrays(sessions, limit, now) if tensors else ()),
        tensor_array_count=sum(session.tensor_array_count for session in sessions),
        maps=_bounded(listed_map(staging, place, now, _MAX_FIELDS // len(fullest)) for staging, place in fullest),
        map_count=len(maps),
        waits=_bounded(listed_wait(tenant, place, wait, takers[place.resource], now) for place, wait in longest),
        wait_count=len(waits),
        models=_bounded(listed_models(tenant, models, limit, now) if models else ()),
        model_count=len(models),
        resources=_bounded(listed_resources(others, limit) if tensors else ()),
        resource_count=len(others),
        missing_shards=[],
        epoch=tenant.epoch,
        replay_buffers=_bounded(
            describe_buffer(buffer, place.container, place.name, _MAX_FIELDS // min(limit, len(buffers)))
            for buffer, place in heapq.nlargest(limit, buffers, key=ranked)
        ),
        replay_buffer_count=len(buffers),
    )


def takers_of(tenant: Tenant) -> defaultdict[object, Counter[str]]:
    """For each map, how many of its items each session has taken, by the session's id. "" is a session elsewhere."""
    takers: defaultdict[object, Counter[str]] = defaultdict(Counter)
    for session_id, takes in (("", tenant.takes), *((each.id, each.takes) for each in tenant.sessions.values())):
        for take in takes:
            takers[take.staging][session_id] += take.count
    return takers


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


def listed_session(session: Session, now: float) -> m.ListedSession:
    return m.ListedSession(
        label=session.label,
        held_bytes=session.account.held,
        handles=len(session.handles),
        tensor_arrays=session.tensor_array_count,
        graph_nodes=session.runner.node_count,
        calls=len(session.calls),
        taken_items=sum(take.count for take in session.takes),
        age_seconds=_age(session.created, now),
        client=session.client,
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


def listed_models(tenant: Tenant, models: Iterable[Any], limit: int, now: float) -> Iterable[m.ListedModel]:
    users = Counter(
        model
        for session in tenant.sessions.values()
        for model in {entry.model for _, entry in session.state.models.items()}
    )
    for model in heapq.nlargest(limit, models, key=lambda model: model.nbytes):
        yield m.ListedModel(
            label=model.version.source.key[:8],
            name=model.version.source.name,
            held_bytes=model.nbytes,
            sessions=users[model],
            calls=model.calls,
            age_seconds=_age(model.created, now),
            stats=model.stats(),
        )


def listed_map(staging: StagingMap, place: census.Place, now: float, most_fields: int) -> m.ListedMap:
    return m.ListedMap(
        describe_map(staging, place.container, place.name, most_fields), place.owner, _age(staging.created, now)
    )


def listed_resources(places: list[census.Place], limit: int) -> list[m.ListedResource]:
    listed = (
        m.ListedResource(place.resource.noun, place.container, place.name, place.owner, *place.resource.usage())
        for place in heapq.nlargest(limit, places, key=lambda place: place.resource.usage().held_bytes)
    )
    return list(listed)


def client_of(tenant: Tenant, session_id: str) -> m.ClientInfo | None:
    session = tenant.sessions.get(session_id)
    return None if session is None else session.client


def who_holds(tenant: Tenant, takers: Counter[str]) -> str:
    """The end of a cause, if any of the resource's items are taken."""

    def named(session_id: str) -> str:
        client = client_of(tenant, session_id)
        label = session_id[-8:] or "(on some shard)"
        return f"{label} ({printable(client.name)})" if client and client.name else label

    if not takers:
        return ""
    names = ", ".join(named(session_id) for session_id, _ in takers.most_common(_TAKERS_NAMED))
    others = " and others" if len(takers) > _TAKERS_NAMED else ""
    return f"; session {names}{others} took {format_count(takers.total(), 'item')} and has not committed"


def listed_wait(tenant: Tenant, place: census.Place, wait: Wait, takers: Counter[str], now: float) -> m.ListedWait:
    return m.ListedWait(
        session=wait.waiter.session_id[-8:],
        producer=wait.producing,
        kind=place.resource.noun,
        container=place.container,
        name=place.name,
        key=wait.key,
        age_seconds=_age(wait.waiter.since, now),
        cause=place.resource.cause_of(wait) + who_holds(tenant, takers),
        client=client_of(tenant, wait.waiter.session_id),
    )
