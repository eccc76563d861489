"""Staging maps."""

from __future__ import annotations

import secrets
from typing import Any

from tensorsession._text import format_bytes
from tensorsession._wire.methods import MAX_MESSAGE_BYTES
from tensorsession.errors import Error, InvalidArgument, ResourceExhausted
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession_server.rpc.call import Call, seconds
from tensorsession_server.rpc.dispatch import handles
from tensorsession_server.rpc.handlers.map_codec import (
    decode_item,
    decode_stack,
    describe_map,
    encode_item,
    encode_items,
)
from tensorsession_server.sessions.replies import MAX_NAME_LENGTH
from tensorsession_server.sessions.session import Session
from tensorsession_server.sessions.takes import Peer, Takes
from tensorsession_server.state.containers import DEFAULT_CONTAINER, Containers, check_names
from tensorsession_server.state.map_items import Item
from tensorsession_server.state.shared_maps import find_maps, open_map, open_partition, require_whole_here
from tensorsession_server.state.staging_map import StagingMap
from tensorsession_server.state.waiting import calling_session

_DEFAULT_MAX_REPLY_BYTES = 4 * 1024**2
_EPOCH_AND_TAKE_ID_BYTES = 80


def _containers(call: Call, ref: pb.MapRef) -> Containers:
    if session_id := ref.session_id:
        return call.use_session(session_id).state.containers
    calling_session.set("")
    return call.tenant.containers


def _owner(call: Call, ref: pb.MapRef) -> Session:
    if not ref.session_id:
        raise InvalidArgument("map needs a shared_name, or a session_id for that session's private map")
    if ref.container:
        raise InvalidArgument("a private map has no container; give a shared_name too, or no container")
    return call.use_session(ref.session_id)


def open_ref(call: Call, ref: pb.MapRef) -> StagingMap:
    stated = {field.name: value for field, value in ref.ListFields()}
    ordered, durable = stated.get("ordered"), stated.get("durable")
    settings = stated.get("capacity"), stated.get("memory_limit"), ordered, durable
    if durable:
        _check_may_be_durable(call, ref)
    name, container, route = stated.get("shared_name"), stated.get("container", ""), stated.get("route", 0)
    if not name:
        if stated.get("partitioned"):
            raise InvalidArgument("a private map is on its session's shard; give it a shared_name to partition it")
        staging = _owner(call, ref).open_private_map()
    elif route > pb.MAP_ROUTE_WHOLE:
        create = settings if route == pb.MAP_ROUTE_NEW_PARTITION else None
        staging = open_partition(_containers(call, ref), container, name, create)
    else:
        containers = _containers(call, ref)
        require_whole_here(containers, container, name)
        staging = open_map(containers, container, name, ordered)
    staging.state_settings(*settings)
    if (durable or route == pb.MAP_ROUTE_NEW_PARTITION) and staging.durable and staging.journal is None:
        storage = call.tenant.require_storage("a durable map")
        storage.make_durable(call.tenant, ref.container or DEFAULT_CONTAINER, ref.shared_name, staging)
    return staging


def _existing(call: Call, ref: pb.MapRef) -> list[StagingMap]:
    containers = _containers(call, ref)
    check_names(ref.container, ref.shared_name)
    if ref.route <= pb.MAP_ROUTE_WHOLE:
        require_whole_here(containers, ref.container, ref.shared_name)
    return find_maps(containers, ref.container, ref.shared_name)


def takes_of(call: Call, session_id: str) -> Takes:
    """A take from another shard's session belongs to its connection alone."""
    if not session_id and call.peer is not None and call.tenant.containers.shard is not None:
        return call.tenant.takes
    return call.use_session(session_id).takes


def taker(call: Call, request: pb.MapTakeRequest) -> Peer | None:
    """The connection with which the take is to end."""
    peer = call.peer or call.tenant.peers.get(request.client)
    if peer is None and request.client:
        raise InvalidArgument("client names no open Stream")
    if len(request.take_id) > MAX_NAME_LENGTH:
        raise InvalidArgument(f"take_id has at most {MAX_NAME_LENGTH} bytes")
    return peer


def reply_limit(call: Call, request: Any) -> int:
    """0 if there is none, as on a stream, unless a shard is passing a unary call on by it."""
    if call.peer is not None and not (request.map.forwarded and request.max_reply_bytes):
        return 0
    return min(request.max_reply_bytes or _DEFAULT_MAX_REPLY_BYTES, MAX_MESSAGE_BYTES)


def _check_may_be_durable(call: Call, ref: pb.MapRef) -> None:
    if not ref.shared_name or _containers(call, ref) is not call.tenant.containers:
        raise InvalidArgument("a map that ends with its session cannot be durable; give it a shared_name")
    call.tenant.require_storage("a durable map")


def _hand_over(call: Call, staging: StagingMap, items: list[Item], request: Any, response: Any) -> None:
    """Encodes claimed items, or gives them back if the caller could not receive them."""
    limit = reply_limit(call, request)
    if unary := bool(limit):
        call.reply_payloads = None
    try:
        size = sum([item.nbytes for item in items]) if unary else 0
        if size <= limit:
            if isinstance(response, pb.MapPopResponse):
                encode_item(call, items[0], response.item)
            else:
                encode_items(call, items, response, request.accept_stack)
            size = response.ByteSize() + _EPOCH_AND_TAKE_ID_BYTES if unary else 0
        if size > limit:
            raise ResourceExhausted(
                f"the reply would be {format_bytes(size)}, over the caller's limit of {format_bytes(limit)}, so "
                f"{staging.label} keeps its items; raise max_reply_bytes and the channel's limit, or use Stream",
                "MESSAGE_LIMIT",
            )
    except (Error, MemoryError):
        staging.give_back(items)
        raise


async def _claim_many(staging: StagingMap, request: pb.MapPopManyRequest | pb.MapTakeRequest) -> list[Item]:
    if not request.count or request.min_count > request.count:
        raise InvalidArgument(f"count ({request.count}) must be 1 or more, and no less than min_count")
    return await staging.claim(request.min_count or request.count, request.count, seconds(request))


def _check_may_replace(items: list[Item], *, in_parts: bool = False) -> None:
    if in_parts:
        raise InvalidArgument("replace swaps a whole item, so it cannot be put in parts; give all its fields at once")
    if any(item.key is None for item in items):
        raise InvalidArgument("replace needs the key of each item; the server cannot choose it")


@handles(pb.MapPutRequest)
async def put(call: Call, request: pb.MapPutRequest, response: pb.MapPutResponse) -> None:
    ref = request.map
    _containers(call, ref)  # the session first, for its handles; the map last, so that a bad item makes none
    item, timeout = decode_item(call, request.item, request.all_fields), seconds(request)
    if request.replace:
        _check_may_replace([item], in_parts=bool(request.all_fields))
    await open_ref(call, ref).put([item], timeout, replace=request.replace)
    response.key = item.key


@handles(pb.MapPutManyRequest)
async def put_many(call: Call, request: pb.MapPutManyRequest, response: pb.MapPutManyResponse) -> None:
    _containers(call, request.map)
    items, timeout = [decode_item(call, item) for item in request.items], seconds(request)
    if request.HasField("stack"):
        items += decode_stack(call, request.stack)
    if request.replace:
        _check_may_replace(items)
    staging = open_ref(call, request.map)
    if items:
        await staging.put(items, timeout, replace=request.replace)
    response.keys.extend([item.key for item in items])


@handles(pb.MapPeekRequest)
async def peek(call: Call, request: pb.MapPeekRequest, response: pb.MapPeekResponse) -> None:
    if not request.HasField("key"):
        raise InvalidArgument("a peek needs a key")
    item = await open_ref(call, request.map).peek(request.key, seconds(request), request.newer_than)
    encode_item(call, item, response.item)
    response.version = item.version


@handles(pb.MapPopRequest)
async def pop(call: Call, request: pb.MapPopRequest, response: pb.MapPopResponse) -> None:
    staging, timeout = open_ref(call, request.map), seconds(request)
    if request.HasField("key"):
        items = [await staging.claim_key(request.key, timeout)]
    else:
        items = await staging.claim(1, 1, timeout)
    _hand_over(call, staging, items, request, response)
    staging.commit(items)


@handles(pb.MapPopManyRequest)
async def pop_many(call: Call, request: pb.MapPopManyRequest, response: pb.MapPopManyResponse) -> None:
    staging = open_ref(call, request.map)
    items = await _claim_many(staging, request)
    _hand_over(call, staging, items, request, response)
    staging.commit(items)


@handles(pb.MapTakeRequest)
async def take(call: Call, request: pb.MapTakeRequest, response: pb.MapTakeResponse) -> None:
    takes = takes_of(call, request.map.session_id)
    hold, lease, peer = seconds(request, "give_back_after"), seconds(request, "stream_lease"), taker(call, request)
    staging = open_ref(call, request.map)
    items = await _claim_many(staging, request)
    _hand_over(call, staging, items, request, response)
    response.take_id = request.take_id or secrets.token_hex(16)
    takes.add(response.take_id, staging, items, peer, hold)
    if lease and peer is not None:
        peer.renew(lease)
    call.repeatable = peer is not None  # a retry means that the connection broke, and gave the items back


@handles(pb.MapCommitRequest)
def commit(call: Call, request: pb.MapCommitRequest, response: pb.MapCommitResponse) -> None:
    count = request.count if request.HasField("count") else None
    takes_of(call, request.session_id).commit(request.take_id, count)


@handles(pb.MapGiveBackRequest)
def give_back(call: Call, request: pb.MapGiveBackRequest, response: pb.MapGiveBackResponse) -> None:
    takes_of(call, request.session_id).give_back(request.take_id)


@handles(pb.MapStatsRequest)
def stats(call: Call, request: pb.MapStatsRequest, response: pb.MapStatsResponse) -> None:
    describe_map(open_ref(call, request.map), request.map.container, request.map.shared_name, response.stats)


@handles(pb.MapClearRequest)
async def clear(call: Call, request: pb.MapClearRequest, response: pb.MapClearResponse) -> None:
    ref = request.map
    maps = _existing(call, ref) if ref.shared_name else list(filter(None, [_owner(call, ref).private_map]))
    response.found = bool(maps)
    durable = any(staging.journal for staging in maps)
    for removed in [staging.clear() for staging in maps]:
        response.dropped_items += removed.count
        response.dropped_bytes += removed.nbytes
        if durable:  # the reply commits with the change only if no wait comes between them
            removed.free()
        else:
            await removed.free_in_turns()


@handles(pb.MapCloseRequest)
def close(call: Call, request: pb.MapCloseRequest, response: pb.MapCloseResponse) -> None:
    open_ref(call, request.map).close()


@handles(pb.MapDeleteRequest)
def delete(call: Call, request: pb.MapDeleteRequest, response: pb.MapDeleteResponse) -> None:
    ref = request.map
    if not ref.shared_name:
        response.found = _owner(call, ref).delete_private_map()
        return
    for staging in _existing(call, ref):
        response.found = _containers(call, ref).delete(type(staging), ref.container, ref.shared_name)
