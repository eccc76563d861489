"""Replay buffers."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import LAYOUTS
from tensorsession._protocol.methods import MAX_MESSAGE_BYTES
from tensorsession._protocol.stacks import Stack
from tensorsession._protocol.text import format_bytes
from tensorsession.errors import InvalidArgument, ResourceExhausted
from tensorsession_server.dispatch.call import DEFAULT_MAX_REPLY_BYTES, Call
from tensorsession_server.dispatch.dispatcher import handles
from tensorsession_server.dispatch.handlers.map_items import check_batch, inputs_of
from tensorsession_server.kernels import work
from tensorsession_server.kernels.pool import until_done
from tensorsession_server.resources.containers import DEFAULT_CONTAINER
from tensorsession_server.resources.replay_buffer import pace
from tensorsession_server.resources.replay_buffer.buffer import Add, ReplayBuffer, Sample
from tensorsession_server.resources.replay_buffer.contents import Drawn, Insert
from tensorsession_server.resources.replay_buffer.names import describe_buffer, find_buffer, open_buffer
from tensorsession_server.resources.replay_buffer.pages import Page
from tensorsession_server.resources.replay_buffer.schema import Schema
from tensorsession_server.resources.waiting import calling_session

# More bytes or rows than these are copied off the event loop. Compressed bytes take about eight times as long.
_MANY_BYTES, _MANY_ROWS = 32 * 1024**2, 16_384
_MOST_DRAWN_ROWS = 1 << 20
_MOST_WINDOW = 1 << 14
# Of a reply, for each draw and besides its tensors; and of the work on each row.
_DRAW_BYTES, _ROW_BYTES = 40, 200


def _open(call: Call, ref: m.ReplayRef) -> ReplayBuffer:
    if call.session_id:
        call.use_session()
    else:
        calling_session.set("")
    tenant = call.tenant
    buffer: ReplayBuffer | None = tenant.containers.opened.get(ref)
    if buffer is None:
        storage = tenant.require_storage("a durable buffer") if ref.durable else tenant.storage
        buffer, changed = open_buffer(tenant.containers, ref)
        if storage is not None:
            storage.changed |= changed
            if buffer.contents.settings.durable and buffer.journal is None:
                storage.make_durable(tenant, ref.container or DEFAULT_CONTAINER, ref.name, buffer)
        if buffer.journal is None and tenant.containers.shard is None:  # or else its settings may change under `ref`
            tenant.containers.remember(ref, buffer)
    call.maps = (buffer,)
    return buffer


def _priorities(packed: bytes, count: int, of_what: str) -> Array:
    priorities = m.doubles(packed)
    if len(priorities) != count:
        raise InvalidArgument(f"there are {len(priorities)} priorities for {count} {of_what}; give one for each")
    return priorities + 0.0  # which makes -0 a 0


def _follows(request: m.ReplayAdd, count: int) -> Array | None:
    starts = m.int64s(request.episode_starts)
    if not request.steps:
        if len(starts) or request.after_key is not None:
            raise InvalidArgument("after_key and episode_starts need `steps`")
        return None
    if len(starts) and not (starts.min() >= 0 and starts.max() < count):
        raise InvalidArgument(f"each of episode_starts must be the position of one of the {count} steps, from 0")
    follows = np.ones(count, bool)
    follows[starts] = False
    return follows


async def _pages(call: Call, buffer: ReplayBuffer, schema: Schema, columns: Sequence[Array], share: bool) -> list[Page]:
    count, contents = len(columns[0]), buffer.contents
    compress = contents.settings.compression == "lz4"
    step = max(1, contents.pages.most_bytes // max(1, schema.row_bytes))

    def make() -> list[Page]:
        if count <= step:
            return [Page(schema.chunk(columns, compress=compress, share=share), 0)]
        parts = ([column[start : start + step] for column in columns] for start in range(0, count, step))
        return [Page(schema.chunk(part, compress=compress, share=False), 0) for part in parts]

    size = count * schema.row_bytes
    if size * (8 if compress or schema.has_strings or count > step else 1) <= _MANY_BYTES:
        return make()
    call.tenant.account.pin(columns)
    try:
        return await work.off_loop(call.tenant.account, make)
    finally:
        call.tenant.account.unpin(columns)


@handles(m.ReplayAdd)
async def add(call: Call, request: m.ReplayAdd) -> m.Added:
    if call.session_id:
        call.use_session()
    given, account = request.stack, call.tenant.account
    if given is None or given.keys or given.lengths:
        raise InvalidArgument("stack is required, with no keys, which the buffer chooses, and no lengths")
    layout = LAYOUTS[given.layout]
    columns = inputs_of(call, layout, given.fields.tensors, batch_axes=1)
    count = len(Stack.of(m.MapItemStack(b"", given.layout, m.Fields(columns))).columns[0])
    check_batch(call, count)
    priorities = _priorities(request.priorities, count, "items") if request.priorities else None
    buffer = _open(call, request.buffer)
    if priorities is not None:
        buffer.contents.check_priorities(priorities)
    account.require(_DRAW_BYTES * count)  # rows may be empty, so a few bytes can stand for any number of them
    follows, schema = _follows(request, count), buffer.contents.schema or Schema.of(layout, columns)
    columns = schema.matched(buffer.label, layout, columns)
    pages = await _pages(call, buffer, schema, columns, share=not any(map(account.holds, columns)))
    request.stack = None  # or a blocked call would hold it beside its pages
    del given, columns
    if buffer.deleted:
        raise buffer.was_deleted()
    for position, page in enumerate(pages):
        try:
            page.chunk.hold(account, page.overhead)
        except ResourceExhausted:
            for held in pages[:position]:
                held.chunk.release(held.overhead)
            raise
    insert = Insert(schema, pages, count, priorities, follows, request.after_key)
    keys: Any = await buffer.add(Add(count, insert), call.timeout)
    shelf = buffer.contents.pages.shelf
    if shelf is not None and not shelf.logged and shelf.spiller.is_behind(account):
        with contextlib.suppress(asyncio.CancelledError):  # too late: the items are in
            await shelf.spiller.catch_up()
    call.reply_bytes += keys.nbytes
    return m.Added(keys.tobytes(), pace.batch_hint(buffer.contents.settings))


def _require_room(call: Call, buffer: ReplayBuffer, request: m.ReplaySample, rows: int) -> None:
    """Before anything is drawn, as far as the buffer's items tell."""
    contents = buffer.contents
    if contents.schema is None:
        return
    row_bytes = contents.schema.row_bytes + contents.counts.largest_item * contents.schema.has_strings
    size = rows * row_bytes + request.count * _DRAW_BYTES + len(contents.schema.layout.encoded)
    limit = min(request.max_reply_bytes or DEFAULT_MAX_REPLY_BYTES, MAX_MESSAGE_BYTES)
    if call.peer is None and size > limit:
        raise ResourceExhausted(
            f"the reply would be {format_bytes(size)}, over the caller's limit of {format_bytes(limit)}; ask for "
            "fewer, raise max_reply_bytes and the channel's limit, or use Stream",
            "MESSAGE_LIMIT",
        )
    if size > work.LARGE_BYTES:
        call.tenant.account.require(size + rows * _ROW_BYTES)


async def _columns(call: Call, buffer: ReplayBuffer, drawn: Drawn, front: tuple[int, ...]) -> list[Array]:
    def gather() -> list[Array]:
        return drawn.schema.columns(*drawn.sources.arrays(), front)

    rows, compressed = len(drawn.sources.rows), buffer.contents.settings.compression == "lz4"
    size, account = rows * drawn.schema.row_bytes, call.tenant.account
    if not drawn.sources.spilled and rows <= _MANY_ROWS and size * (8 if compressed else 1) <= _MANY_BYTES:
        return gather()
    account.charge(size, force=True)
    await until_done(gathered := work.off_loop(account, gather))  # it is too late to cancel: the draws are made
    account.refund(size)
    return gathered.result()


@handles(m.ReplaySample)
async def sample(call: Call, request: m.ReplaySample) -> m.Sampled:
    window, beta = 1 if request.window is None else request.window, 1.0 if request.beta is None else request.beta
    if not (request.count and 0 < window <= _MOST_WINDOW and request.count * window <= _MOST_DRAWN_ROWS):
        raise InvalidArgument(
            f"count ({request.count}) must be 1 or more, window ({window}) from 1 to {_MOST_WINDOW}, and their "
            f"product at most {_MOST_DRAWN_ROWS}"
        )
    if not 0 <= beta < math.inf:
        raise InvalidArgument(f"beta must be finite and not negative, not {beta}")
    buffer = _open(call, request.buffer)
    contents = buffer.contents
    if request.buffer.route and request.shuffle_pass > contents.counts.shuffle_pass:
        contents.begin_pass(min(request.shuffle_pass, 2**62))
    call.stores_reply = bool(contents.settings.max_times_sampled)
    want = Sample(request.count, window, lambda: _require_room(call, buffer, request, request.count * window))
    drawn = await buffer.sample(want, call.timeout)
    if drawn is None:
        return m.Sampled(None, b"", b"", b"", 0)
    front = (len(drawn.keys),) if request.window is None else (len(drawn.keys), window)
    columns = await _columns(call, buffer, drawn, front)
    stack = m.MapItemStack(drawn.keys.tobytes(), drawn.schema.layout.encoded, m.Fields([*map(call.output, columns)]))
    weights = (drawn.least_probabilities / drawn.probabilities) ** beta
    call.reply_bytes += _DRAW_BYTES * len(drawn.keys)
    least = float(drawn.least_probabilities[0])
    return m.Sampled(stack, drawn.probabilities.tobytes(), weights.tobytes(), drawn.times.tobytes(), least)


@handles(m.ReplaySetPriorities)
def set_priorities(call: Call, request: m.ReplaySetPriorities) -> m.Done:
    keys = m.int64s(request.keys)
    check_batch(call, len(keys))
    priorities = _priorities(request.priorities, len(keys), "keys")
    _open(call, request.buffer).set_priorities(keys, priorities)
    return m.Done()


@handles(m.GetReplayStats)
def stats(call: Call, request: m.GetReplayStats) -> m.DescribedReplay:
    ref = request.buffer
    return m.DescribedReplay(describe_buffer(_open(call, ref), ref.container, ref.name))


@handles(m.ReplayClear)
def clear(call: Call, request: m.ReplayClear) -> m.Cleared:
    buffer = find_buffer(call.tenant.containers, request.buffer)
    if buffer is None:
        return m.Cleared(False, 0, 0)
    call.maps, response = (buffer,), m.Cleared(True, *buffer.usage())
    buffer.clear()
    return response


@handles(m.ReplayClose)
def close(call: Call, request: m.ReplayClose) -> m.Done:
    _open(call, request.buffer).close()
    return m.Done()


@handles(m.ReplayDelete)
def delete(call: Call, request: m.ReplayDelete) -> m.Deleted:
    ref, containers = request.buffer, call.tenant.containers
    call.maps = list(filter(None, [find_buffer(containers, ref)]))
    return m.Deleted(containers.delete(ReplayBuffer, ref.container, ref.name))


@handles(m.ReplayWeigh)
async def weigh(call: Call, request: m.ReplayWeigh) -> m.Weight:
    if not 0 < request.window <= _MOST_WINDOW:
        raise InvalidArgument(f"window ({request.window}) must be from 1 to {_MOST_WINDOW}")
    buffer = _open(call, request.buffer)
    if request.seen_revision == buffer.revision:
        await buffer.revised(call.timeout)
    contents = buffer.contents
    among, sampler, counts = contents.choices(request.window), contents.settings.sampler, contents.counts
    mass, least_mass = among.masses if sampler == "prioritized" else (0.0, 0.0)
    return m.Weight(
        contents.table.size,
        among.count,
        mass,
        least_mass,
        among.draws_left(_MOST_DRAWN_ROWS),
        counts.shuffle_pass,
        among.undrawn if sampler == "shuffle" else 0,
        counts.closed,
        buffer.revision,
    )


@handles(m.ReplayPace)
async def keep_pace(call: Call, request: m.ReplayPace) -> m.Done:
    buffer = _open(call, request.buffer)
    if max(abs(request.inserts), abs(request.draws)) > 2**32:
        raise InvalidArgument("inserts and draws count one batch")
    if request.inserts > 0:
        await buffer.add(Add(request.inserts), call.timeout)
    elif request.draws > 0:
        await buffer.sample(Sample(request.draws), call.timeout)
    else:
        buffer.take_back(-request.inserts, -request.draws)
    return m.Done()
