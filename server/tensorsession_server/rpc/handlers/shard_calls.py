"""The private calls on maps that only a cluster needs."""

from __future__ import annotations

from tensorsession._dtypes import dtype_from_wire
from tensorsession.v1 import cluster_pb2 as pb
from tensorsession.v1.staging_map_pb2 import MAP_ROUTE_WHOLE
from tensorsession_server.rpc.call import Call, seconds
from tensorsession_server.rpc.dispatch import handles
from tensorsession_server.rpc.handlers.maps import open_ref, takes_of
from tensorsession_server.state.map_ops import MapOp, apply, begin_unstage
from tensorsession_server.state.shared_maps import open_map_for_op, open_partition, require_whole_here, settled_by_op


@handles(pb.MapWatchRequest)
async def watch(call: Call, request: pb.MapWatchRequest, response: pb.MapWatchResponse) -> None:
    partition = open_partition(call.tenant.containers, request.map.container, request.map.shared_name)
    open_ref(call, request.map)  # for the settings that it states
    await partition.watch(request.size, request.phase, seconds(request))
    response.size, response.phase = len(partition.ready), partition.phase


@handles(pb.MapOpRequest)
async def map_op(call: Call, request: pb.MapOpRequest, response: pb.MapOpResponse) -> None:
    containers, container, name = call.tenant.containers, request.map.container, request.map.shared_name
    settings = request.ordered, min(request.capacity, 2**63 - 1), min(request.memory_limit, 2**63 - 1)
    key = request.key if request.HasField("key") else None
    dtypes, values = map(dtype_from_wire, request.dtypes), [call.decode(each, "a value") for each in request.values]
    op = MapOp(request.action, *settings, key, request.indices[:], tuple(dtypes), values)
    op.check()
    if request.map.route > MAP_ROUTE_WHOLE:
        staging = settled_by_op(open_partition(containers, container, name), *settings)
    else:
        require_whole_here(containers, container, name)
        staging = open_map_for_op(containers, container, name, *settings)
    if op.unstages:
        takes = takes_of(call, "")
        unstaging = await begin_unstage(staging, op)
        takes.add(request.take_id, unstaging, [unstaging.item], call.peer, None)
        result, response.take_id, response.durable = unstaging.result, request.take_id, bool(staging.journal)
        call.repeatable = True  # a retry means that the connection broke, and gave the item back
    else:
        result = await apply(staging, op)
    response.number = result.number
    for output in result.values:
        call.encode(output, response.values.add())
