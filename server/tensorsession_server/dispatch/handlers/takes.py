"""Takes from staging maps, and their commits."""

from __future__ import annotations

import copy
import secrets

import numpy as np

from tensorsession._protocol import messages as m
from tensorsession._protocol.layouts import LAYOUTS, MAX_NAME_LENGTH
from tensorsession._protocol.placement import ONE_SHARD
from tensorsession._protocol.stacks import Stack
from tensorsession.errors import Aborted, FailedPrecondition, InvalidArgument
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import handles
from tensorsession_server.dispatch.handlers.map_items import check_batch, inputs_of, item_from
from tensorsession_server.dispatch.handlers.maps import check_asking, hand_over, open_ref, put_of, put_of_many
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.map import StagingMap, label_of
from tensorsession_server.resources.staging_map.names import is_whole_here, not_partitioned
from tensorsession_server.resources.staging_map.partition import Partition
from tensorsession_server.resources.staging_map.pipeline.commits import Commit
from tensorsession_server.resources.staging_map.pipeline.dead_letters import MAX_ERROR_LENGTH
from tensorsession_server.resources.staging_map.pipeline.loans import Ending, Loan
from tensorsession_server.resources.staging_map.pipeline.selection import EVERYTHING, Selection
from tensorsession_server.resources.staging_map.puts import Put
from tensorsession_server.resources.staging_map.wants import Batch
from tensorsession_server.sessions import replies
from tensorsession_server.sessions.takes import Peer, Take, Takes

_MAX_FIELDS = 1024
_NO_REASON = "its consumer gave it back"


def takes_of(call: Call) -> Takes:
    """A take from another shard's session belongs to its connection alone."""
    if not call.session_id and call.peer is not None and call.tenant.containers.shard is not None:
        return call.tenant.takes
    return call.use_session().takes


def taker(call: Call, request: m.MapTake) -> Peer | None:
    """The connections with which the take is to end."""
    peer = call.peer or call.tenant.peers.get(request.client)
    if peer is None and request.client:
        raise InvalidArgument("client names no open Stream")
    if len(request.take_id) > replies.MAX_NAME_LENGTH:
        raise InvalidArgument(f"take_id has at most {replies.MAX_NAME_LENGTH} bytes")
    return peer


def _selection(request: m.MapTake) -> Selection:
    fields, size = request.fields, request.group_size
    if not (fields or size or request.group_by):
        return EVERYTHING
    if len(fields) > _MAX_FIELDS or not all(0 < len(each) <= MAX_NAME_LENGTH for each in fields):
        raise InvalidArgument(f"fields needs at most {_MAX_FIELDS} paths, of 1 to {MAX_NAME_LENGTH} characters")
    if bool(size) != bool(request.group_by) or len(request.group_by) > MAX_NAME_LENGTH:
        raise InvalidArgument("group_by, the path of a field, and group_size are given together")
    if size and (request.count % size or request.min_count % size):
        raise InvalidArgument(
            f"count ({request.count}) and min_count are in items, and must be multiples of group_size ({size})"
        )
    return Selection(tuple(sorted(set(fields))), request.group_by, size)


async def _borrow(call: Call, staging: StagingMap, request: m.MapTake) -> Loan:
    check_asking(request)
    selection, name, least = _selection(request), request.consumer_group, request.min_count or request.count
    if selection is EVERYTHING and not (name or staging.max_attempts):
        return Loan(staging, await staging.claim(least, request.count, call.timeout, request.linger), None, 1)
    if isinstance(staging, Partition):
        raise not_partitioned(staging.label, "consumer_group, fields and group_by")
    want = Batch(least, request.count, 0 if call.timeout == 0 else request.linger or 0)
    group = staging.pipeline.group(name)
    parts = await staging.pipeline.claim(name, selection, want, call.timeout)
    return Loan(staging, parts, group, selection.group_size or 1)


@handles(m.MapTake)
async def take(call: Call, request: m.MapTake) -> m.Taken:
    takes, peer = takes_of(call), taker(call, request)
    if call.call_id is not None and call.call_id.retry_of_epoch:  # its items may be lent to an attempt that was cut off
        takes.give_back(request.take_id)
    staging = open_ref(call, request.map)
    loan = await _borrow(call, staging, request)
    try:
        attempts, parts = loan.attempts(), loan.parts
        if staging.incomplete:  # which may get more parts while they are read
            parts = [copy.copy(part) if isinstance(part, Item) else part for part in parts]
        if staging.store.shelf is not None:
            await staging.loaded(parts, claimed=False)
        handed = await hand_over(call, staging, parts, request, request.fields and tuple(sorted(set(request.fields))))
    except BaseException:
        loan.give_back(None)
        staging.settle()
        raise
    loan.handed_over()
    call.take_id = request.take_id or secrets.token_hex(16)
    takes.add(call.take_id, staging, (), handed.count, peer, request.give_back_after, loan)
    if request.stream_lease and peer is not None:
        peer.renew(request.stream_lease)
    call.repeatable, call.changed = peer is not None, False
    return m.Taken(handed.items, handed.stack, call.take_id, b"" if attempts is None else attempts.tobytes())


def _ending(request: m.MapCommit) -> Ending:
    if not (request.give_back or request.errors):
        return Ending(request.count)
    keys = m.int64s(request.give_back).tolist()
    if len(request.errors) not in (0, len(keys)):
        raise InvalidArgument(f"errors needs a text for each of the {len(keys)} keys of give_back, or none")
    errors = [error[:MAX_ERROR_LENGTH] or _NO_REASON for error in request.errors] or [_NO_REASON] * len(keys)
    return Ending(request.count, dict(zip(keys, errors, strict=True)))


@handles(m.MapCommit)
async def commit(call: Call, request: m.MapCommit) -> m.Done:
    takes = takes_of(call)
    call.maps = takes.maps_of(request.take_id)
    found = takes.find(request.take_id)
    if (loan := found.loan) is None:
        takes.commit(request.take_id, request.count)
        return m.Done()
    if len(request.give_back) // 8 > loan.count and not isinstance(loan.staging, Partition):
        raise InvalidArgument(f"give_back has more keys than the take's {loan.count} items")
    try:
        loan.check(ending := _ending(request), all_its_own=not isinstance(loan.staging, Partition))
        if request.outputs or request.add_fields or found.committing:
            await _commit_with_outputs(call, found, loan, ending, request)
        else:
            loan.commit(ending)
            loan.staging.give_back(())
    except Aborted:
        if not found.committing and not loan.ended:
            takes.give_back(request.take_id)
        raise
    found.end()
    return m.Done()


async def _commit_with_outputs(call: Call, found: Take, loan: Loan, ending: Ending, request: m.MapCommit) -> None:
    given, request.outputs = request.outputs, ()  # or a blocked commit would hold them beside its items
    check_batch(call, len(given) + len(request.add_fields))
    outputs: dict[StagingMap, list[Put]] = {}
    with found.commit_under_way():
        try:
            for output in given:
                _require_same_shard(call, loan, output.map)
            added = [stack for addition in request.add_fields for stack in _stacks(call, addition)]
            for output in given:
                if puts := await _puts(call, output):
                    outputs.setdefault(open_ref(call, output.map), []).extend(puts)
        finally:
            call.maps = [loan.staging, *outputs]
        await Commit(loan, ending, outputs, added).run(call.timeout)


def _require_same_shard(call: Call, loan: Loan, ref: m.MapRef) -> None:
    containers = call.tenant.containers
    if containers.shard is None:
        return
    is_here = is_whole_here(containers, ref.container, ref.shared_name) if ref.shared_name else bool(call.session_id)
    if ref.partitioned or ref.route or not is_here or isinstance(loan.staging, Partition):
        raise FailedPrecondition(
            f"{label_of(ref.container, ref.shared_name)} and {loan.staging.label} are not whole on one shard, so they "
            f"cannot be in one commit, and nothing was done; {ONE_SHARD}",
            "NOT_ON_ONE_SHARD",
        )


async def _puts(call: Call, output: m.MapOutput) -> list[Put]:
    items, stack, output.items, output.stack = output.items, output.stack, [], None
    if not output.all_fields:
        put = await put_of_many(call, m.MapPutMany(output.map, items, stack, output.replace))
        return [put] if put.count else []
    if stack is not None:
        raise InvalidArgument("an output with all_fields has its parts in `items`, and no `stack`")
    check_batch(call, len(items))
    return [put_of(call, item, output.all_fields, output.replace) for item in items]


def _stacks(call: Call, addition: m.MapAddition) -> list[Stack]:
    check_batch(call, len(addition.items))
    stacks = []
    if any(item.key is None for item in addition.items) or (addition.stack and not addition.stack.keys):
        raise InvalidArgument("add_fields needs the key of each item")
    for item in (item_from(call, each) for each in addition.items):
        columns = [tensor[np.newaxis] for tensor in item.tensors().values()]
        stacks.append(Stack(item.layout, np.array([item.key], np.int64), columns))
    if (given := addition.stack) is not None:
        inputs = inputs_of(call, LAYOUTS[given.layout], given.fields.tensors, batch_axes=1)
        stack = Stack.of(m.MapItemStack(given.keys, given.layout, m.Fields(inputs), given.lengths))
        if stack.lengths is None:
            return [*stacks, stack]
        for place, row in enumerate(stack.rows()):
            stacks.append(Stack(stack.layout, stack.keys[place : place + 1], [each[np.newaxis] for each in row]))
    return stacks


@handles(m.MapGiveBack)
def give_back(call: Call, request: m.MapGiveBack) -> m.Done:
    takes_of(call).give_back(request.take_id, None if request.unused else request.error or _NO_REASON)
    call.changed = not request.unused
    return m.Done()


@handles(m.MapRenewTake)
def renew(call: Call, request: m.MapRenewTake) -> m.Done:
    takes_of(call).find(request.take_id).renew(request.give_back_after)
    return m.Done()
