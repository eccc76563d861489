"""The private calls that only a cluster needs."""

from __future__ import annotations

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import dtype_from_wire
from tensorsession._protocol.placement import NO_PARTITION
from tensorsession.errors import FailedPrecondition
from tensorsession.v1.staging_map_pb2 import MAP_ROUTE_WHOLE
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import handles
from tensorsession_server.dispatch.handlers.maps import open_ref
from tensorsession_server.dispatch.handlers.takes import takes_of
from tensorsession_server.resources.staging_map.names import (
    open_map_for_op,
    open_partition,
    require_whole_here,
    settled_by_op,
)
from tensorsession_server.resources.staging_map.ops import MapOp, apply, begin_unstage
from tensorsession_server.resources.staging_map.partition import Partition


@handles(m.MapWatch)
async def watch(call: Call, request: m.MapWatch) -> m.PartitionState:
    partition = open_ref(call, request.map) if request.map.route > MAP_ROUTE_WHOLE else None
    if type(partition) is not Partition:
        raise FailedPrecondition("only a partition can be watched", NO_PARTITION)
    if request.pass_turn:
        partition.pass_turn()
    await partition.watch(request.size, request.phase, call.timeout)
    return m.PartitionState(partition.store.size, partition.phase, partition.watched)


@handles(m.MapOp)
async def map_op(call: Call, request: m.MapOp) -> m.MapOpResult:
    containers, container, name = call.tenant.containers, request.map.container, request.map.shared_name
    settings = request.ordered, min(request.capacity, 2**63 - 1), min(request.memory_limit, 2**63 - 1)
    dtypes, values = map(dtype_from_wire, request.dtypes), [call.input(each, "a value") for each in request.values]
    op = MapOp(request.action, *settings, request.key, request.indices, tuple(dtypes), values)
    op.check()
    if request.map.route > MAP_ROUTE_WHOLE:
        staging = settled_by_op(open_partition(containers, container, name), *settings)
    else:
        require_whole_here(containers, container, name)
        staging = open_map_for_op(containers, container, name, *settings)
    call.maps = (staging,)
    if op.unstages:
        takes = takes_of(call)
        takes.give_back(request.take_id)  # to an attempt that was cut off
        unstaging = await begin_unstage(staging, op)
        takes.add(request.take_id, unstaging, [unstaging.item], 1, call.peer, None)
        result, call.take_id, call.repeatable = unstaging.result, request.take_id, True
    else:
        result = await apply(staging, op)
    durable = op.unstages and staging.journal is not None
    return m.MapOpResult(result.number, [*map(call.output, result.values)], call.take_id, durable)


@handles(m.MoveResources)
def move_resources(call: Call, request: m.MoveResources) -> m.Done:
    """A shard answers it before it gets here."""
    raise FailedPrecondition("this server is not a shard of a cluster")
