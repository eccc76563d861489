"""Staging maps."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.methods import MAX_MESSAGE_BYTES
from tensorsession._protocol.text import format_bytes
from tensorsession.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from tensorsession.v1.staging_map_pb2 import MAP_ROUTE_NEW_PARTITION, MAP_ROUTE_WHOLE
from tensorsession_server import jobs
from tensorsession_server.dispatch.call import DEFAULT_MAX_REPLY_BYTES, Call
from tensorsession_server.dispatch.dispatcher import handles
from tensorsession_server.dispatch.handlers.map_items import (
    batch_for,
    batch_from,
    check_batch,
    in_time,
    item_for,
    item_from,
    items_for,
    part_from,
    protobuf_bytes,
)
from tensorsession_server.resources.containers import DEFAULT_CONTAINER, Containers, check_may_partition, check_names
from tensorsession_server.resources.staging_map.map import KEYS_PER_TURN, StagingMap
from tensorsession_server.resources.staging_map.names import (
    describe_map,
    find_maps,
    open_map,
    open_partition,
    require_whole_here,
)
from tensorsession_server.resources.staging_map.partition import Partition
from tensorsession_server.resources.staging_map.pipeline.dead_letters import open_dead_letters
from tensorsession_server.resources.staging_map.pipeline.selection import projected
from tensorsession_server.resources.staging_map.pipeline.settings import rules_in
from tensorsession_server.resources.staging_map.pipeline.stale import drop_below
from tensorsession_server.resources.staging_map.puts import Put, check_count
from tensorsession_server.resources.staging_map.store import Part, count_of, key_array, keys_of
from tensorsession_server.resources.waiting import calling_session
from tensorsession_server.sessions.session import Session

_SORTED_ON_LOOP = 100_000


def _containers(call: Call) -> Containers:
    if call.session_id:
        return (call.session or call.use_session()).state.containers
    calling_session.set("")
    return call.tenant.containers


def _owner(call: Call, ref: m.MapRef) -> Session:
    if not call.session_id:
        raise InvalidArgument("map needs a shared_name, or a session_id for that session's private map")
    if ref.container:
        raise InvalidArgument("a private map has no container; give a shared_name too, or no container")
    return call.use_session()


def open_ref(call: Call, ref: m.MapRef, containers: Containers | None = None) -> StagingMap:
    if containers is None:
        containers = _containers(call)
    staging: StagingMap | None = containers.opened.get(ref)
    if staging is None:
        return _open_anew(call, containers, ref)
    call.maps = (staging,)
    return staging


def _open_anew(call: Call, containers: Containers, ref: m.MapRef) -> StagingMap:
    name, container, settings = (
        ref.shared_name,
        ref.container,
        (ref.capacity, ref.memory_limit, ref.ordered, ref.durable, ref.spill),
    )
    rules = rules_in(containers, ref)
    if ref.partitioned:
        check_may_partition(container)
    if ref.durable:
        if not name or containers is not call.tenant.containers:
            raise InvalidArgument("a map that ends with its session cannot be durable; give it a shared_name")
        call.tenant.require_storage("a durable map")
    elif ref.spill and not find_maps(containers, container, name) and not containers.shard:
        _require_spill_directory(call)  # before the map is made
    if not name:
        if ref.partitioned:
            raise InvalidArgument("a private map is on its session's shard; give it a shared_name to partition it")
        staging = _owner(call, ref).open_private_map()
    elif ref.route > MAP_ROUTE_WHOLE:
        staging = open_partition(
            containers, container, name, settings if ref.route == MAP_ROUTE_NEW_PARTITION else None
        )
    else:
        require_whole_here(containers, container, name)
        staging = open_map(containers, container, name, ref.ordered)
    call.maps = (staging,)
    if ref.spill and not (ref.durable or staging.durable or staging.spill):
        _require_spill_directory(call)
    if (staging.state_settings(*settings, **rules) or not staging.was_opened) and call.tenant.storage is not None:
        call.tenant.storage.changed = True
    staging.was_opened = True
    if (ref.durable or ref.route == MAP_ROUTE_NEW_PARTITION) and staging.durable and staging.journal is None:
        storage = call.tenant.require_storage("a durable map")
        storage.make_durable(call.tenant, container or DEFAULT_CONTAINER, name, staging)
    if staging.dead_letter and (ref.dead_letter or ref.durable):
        open_dead_letters(
            containers, container or DEFAULT_CONTAINER, staging.dead_letter, durable=bool(staging.journal)
        )
    if name and staging.journal is None:  # a failed write may undo a durable map's settings
        containers.remember(ref, staging)
    return staging


def _require_spill_directory(call: Call) -> None:
    spiller = call.tenant.account.root.spiller
    if spiller is None or spiller.files is None:
        raise FailedPrecondition(
            "spill=True needs a server that was started with --spill-dir, or a map that is durable", "NO_SPILL_DIR"
        )


def _existing(call: Call, ref: m.MapRef) -> list[StagingMap]:
    containers = _containers(call)
    check_names(ref.container, ref.shared_name)
    if ref.route <= MAP_ROUTE_WHOLE:
        require_whole_here(containers, ref.container, ref.shared_name)
    call.maps = maps = find_maps(containers, ref.container, ref.shared_name)
    return maps


def reply_limit(call: Call, request: m.MapPop | m.MapPopMany) -> int:
    """0 if there is none, as on a stream, unless a shard is passing a unary call on by it."""
    if call.peer is not None and not (request.map.forwarded and request.max_reply_bytes):
        return 0
    return min(request.max_reply_bytes or DEFAULT_MAX_REPLY_BYTES, MAX_MESSAGE_BYTES)


def _items(call: Call, parts: Sequence[Part], request: object) -> m.Items:
    if call.method.request is m.MapPop:
        return m.Items([item_for(call, parts[0].item())])
    if isinstance(request, m.MapPopMany) and request.as_stack:
        return batch_for(call, parts, request.pad)
    return items_for(call, parts, isinstance(request, m.MapPopMany) and request.accept_stack)


def popped_response(call: Call, parts: Sequence[Part]) -> m.Popped | m.Items:
    """For the retry of a pop that ran before a restart."""
    items = _items(call, parts, call.request)
    return m.Popped(items.items[0]) if call.method.request is m.MapPop else items


def _commit(call: Call, staging: StagingMap, parts: list[Part]) -> None:
    if staging.journal is not None:
        call.popped = parts if all(staging.store.still_claimed(part) is part for part in parts) else ()
    staging.commit(parts)


def _within_reply_limit(
    call: Call, staging: StagingMap, request: m.MapPop | m.MapPopMany, parts: Sequence[Part]
) -> m.Items:
    handed = _items(call, parts, request)
    if (limit := reply_limit(call, request)) and (size := protobuf_bytes(handed)) > limit:
        raise ResourceExhausted(
            f"the reply would be {format_bytes(size)}, over the caller's limit of {format_bytes(limit)}, so "
            f"{staging.label} keeps its items; raise max_reply_bytes and the channel's limit, or use Stream",
            "MESSAGE_LIMIT",
        )
    return handed


async def hand_over(
    call: Call, staging: StagingMap, parts: list[Part], request: m.MapPopMany, fields: tuple[str, ...] = ()
) -> m.Items:
    """Claimed items as a response has them. It raises if the caller could not receive them."""

    def read(found: Sequence[Part]) -> m.Items:
        return _within_reply_limit(call, staging, request, projected(found, fields) if fields else found)

    return await in_time(call, parts, request.as_stack or request.accept_stack, read)


def check_asking(request: m.MapPopMany) -> None:
    if not request.count or request.min_count > request.count:
        raise InvalidArgument(f"count ({request.count}) must be 1 or more, and no less than min_count")
    if request.pad is not None and (not request.as_stack or isinstance(request.pad, m.Reference) or request.pad.ndim):
        raise InvalidArgument("pad must be a scalar, and needs as_stack")


async def _once(waiting: Awaitable[None], response: Callable[[], m.Message]) -> m.Message:
    await waiting
    return response()


def put_of(call: Call, given: m.MapItem, all_fields: tuple[str, ...], replace: bool) -> Put:
    item = part_from(call, given, all_fields) if all_fields else item_from(call, given)
    if replace and (all_fields or item.key is None):
        raise InvalidArgument(
            "replace swaps a whole item, so it cannot be put in parts; give all its fields at once"
            if all_fields
            else "replace needs the key of each item; the server cannot choose it"
        )
    keys, in_parts = () if item.key is None else (item.key,), bool(all_fields) and not item.whole
    return Put((item,), 1, item.nbytes, keys, in_parts, replace)


async def put_of_many(call: Call, request: m.MapPutMany) -> Put:
    entries: list[Any] = await batch_from(call, request)
    keys, count = keys_of(entries) if request.replace else key_array(entries), count_of(entries)
    check_batch(call, count)
    if (request.replace or request.put_back) and len(keys) < count:
        what = "put_back" if request.put_back else "replace"
        raise InvalidArgument(f"{what} needs the key of each item; the server cannot choose it")
    return Put(entries, count, sum([entry.nbytes for entry in entries]), keys, False, request.replace)


@handles(m.MapPut)
def put(call: Call, request: m.MapPut) -> Any:
    containers = _containers(call)  # the session first, for its handles; the map last, so that a bad item makes none
    one = put_of(call, request.item, request.all_fields, request.replace)
    staging = open_ref(call, request.map, containers)
    awaited = type(staging) is Partition and staging.awaits(one)
    waiting, item = staging.put(one, call.timeout), one.entries[0]
    return m.Key(item.key, awaited) if waiting is None else _once(waiting, lambda: m.Key(item.key))


@handles(m.MapPutMany)
async def put_many(call: Call, request: m.MapPutMany) -> m.PutKeys:
    containers = _containers(call)
    put = await put_of_many(call, request)
    staging = open_ref(call, request.map, containers)
    awaited = type(staging) is Partition and staging.awaits(put)
    if request.put_back:
        staging.put_back(put.entries)
    elif put.entries and (waiting := staging.put(put, call.timeout)):
        await waiting
    call.reply_bytes += 8 * put.count
    return m.PutKeys(key_array(put.entries).tobytes(), awaited)


@handles(m.MapPeek)
async def peek(call: Call, request: m.MapPeek) -> m.Peeked:
    if request.key is None:
        raise InvalidArgument("a peek needs a key")
    item = await open_ref(call, request.map).peek(request.key, call.timeout, request.newer_than)
    return m.Peeked(item_for(call, item), item.version)


@handles(m.MapPeekMany)
async def peek_many(call: Call, request: m.MapPeekMany) -> m.Items:
    check_batch(call, len(request.keys) // 8)
    keys = m.int64s(request.keys).tolist()
    if len(set(keys)) < len(keys):
        raise InvalidArgument(f"key {Counter(keys).most_common(1)[0][0]} is among the keys twice; ask for each once")
    staging = open_ref(call, request.map)
    check_count(staging, len(keys))
    parts = await staging.peek_many(keys, call.timeout)
    return await in_time(call, parts, request.accept_stack, lambda found: items_for(call, found, request.accept_stack))


@handles(m.MapKeys)
async def keys(call: Call, request: m.MapKeys) -> m.Keys:
    store = open_ref(call, request.map).store
    if request.among:
        check_batch(call, len(request.among) // 8)
        among, there = m.int64s(request.among), list[int]()
        for start in range(0, len(among), KEYS_PER_TURN):
            if start:
                await asyncio.sleep(0)
            there += filter(store.find_ready, among[start : start + KEYS_PER_TURN].tolist())
        found = np.array(there, np.int64)
    else:
        pieces = store.ready_keys()
        found = await asyncio.to_thread(_in_order, pieces) if store.size > _SORTED_ON_LOOP else _in_order(pieces)
    return m.Keys(found[: request.limit or None].tobytes())


def _in_order(pieces: Iterable[tuple[Array, Array]]) -> Array:
    keys, ranks = map(np.concatenate, zip(*pieces, strict=True))
    return keys[np.argsort(ranks, kind="stable")]


@handles(m.MapPop)
async def pop(call: Call, request: m.MapPop) -> m.Popped:
    staging = open_ref(call, request.map)
    if request.key is None:
        parts = await staging.claim(1, 1, call.timeout)
    else:
        parts = [await staging.claim_key(request.key, call.timeout)]
    try:
        response = _within_reply_limit(call, staging, request, parts)
    except Exception:
        staging.give_back(parts)
        raise
    _commit(call, staging, parts)
    return m.Popped(response.items[0])


@handles(m.MapPopMany)
async def pop_many(call: Call, request: m.MapPopMany) -> m.Items:
    staging = open_ref(call, request.map)
    check_asking(request)
    parts = await staging.claim(request.min_count or request.count, request.count, call.timeout, request.linger)
    try:
        response = await hand_over(call, staging, parts, request)
    except BaseException:
        staging.give_back(parts)
        raise
    _commit(call, staging, parts)
    return response


@handles(m.MapDropBelow)
async def drop_stale(call: Call, request: m.MapDropBelow) -> m.Dropped:
    staging = open_ref(call, request.map)
    return m.Dropped(await drop_below(staging, request.field, call.input(request.value, "value")))


@handles(m.GetMapStats)
def stats(call: Call, request: m.GetMapStats) -> m.DescribedMap:
    return m.DescribedMap(describe_map(open_ref(call, request.map), request.map.container, request.map.shared_name))


@handles(m.MapClear)
async def clear(call: Call, request: m.MapClear) -> m.Cleared:
    ref = request.map
    maps = _existing(call, ref) if ref.shared_name else list(filter(None, [_owner(call, ref).private_map]))
    response = m.Cleared(bool(maps), 0, 0)
    durable = any(staging.journal for staging in maps)
    for removed in [staging.clear() for staging in maps]:
        response.dropped_items += removed.count
        response.dropped_bytes += removed.nbytes
        if durable:  # the reply commits with the change only if no wait comes between them
            jobs.start(removed.free())
        else:
            await removed.free()
    return response


@handles(m.MapClose)
def close(call: Call, request: m.MapClose) -> m.Done:
    open_ref(call, request.map).close()
    return m.Done()


@handles(m.MapDelete)
def delete(call: Call, request: m.MapDelete) -> m.Deleted:
    ref = request.map
    if not ref.shared_name:
        return m.Deleted(_owner(call, ref).delete_private_map())
    maps = _existing(call, ref)
    for staging in maps:
        _containers(call).delete(type(staging), ref.container, ref.shared_name)
    return m.Deleted(bool(maps))
