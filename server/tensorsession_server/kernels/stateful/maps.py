"""The `Map*` and `OrderedMap*` ops."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.placement import PARTITIONED, RESIZING
from tensorsession.errors import FailedPrecondition, InvalidArgument
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import AnyArray, DType, Index, kernel
from tensorsession_server.resources.containers import check_names
from tensorsession_server.resources.staging_map.names import is_whole_here, open_map_for_op
from tensorsession_server.resources.staging_map.ops import MapOp, MapOpResult, apply
from tensorsession_server.resources.waiting import waiting_on


async def _perform(context: Context, container: str, name: str, op: MapOp) -> MapOpResult:
    with waiting_on("map", name):
        return await _perform_on_its_shard(context, container, name, op)


async def _perform_on_its_shard(context: Context, container: str, name: str, op: MapOp) -> MapOpResult:
    containers = context.session.containers
    op.check()
    if is_whole_here(containers, container, name):
        staging = open_map_for_op(containers, container, name, op.ordered, op.capacity, op.memory_limit)
        try:
            result = await apply(staging, op)
        except FailedPrecondition as error:
            if error.reason not in (PARTITIONED, RESIZING):  # which came about while this op waited
                raise
        else:
            if staging.journal is not None:  # a graph sees no change to a durable map that a crash could undo
                await staging.journal.committed()
            return result
    assert containers.shard is not None
    check_names(container, name)
    result = await containers.shard.perform(container, name, op)
    if result.removal is not None:
        context.session.removals.add(result.removal)
        result.removal.add_done_callback(context.session.removals.discard)
    return result


def _key(key: Index, *, any_rank: bool = False) -> int:
    if key.size != 1 or (key.ndim and not any_rank):
        raise InvalidArgument(f"key must be a scalar, but has shape {key.shape}")
    return int(key.item())


def _register(prefix: str, ordered: bool) -> None:
    # fmt: off
    @kernel(f"{prefix}Stage")
    async def stage(
        context: Context, key: Index, indices: Index, *values: AnyArray, dtypes: tuple[DType, ...], node_name: str,
        capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
    ) -> None:
        inputs = _key(key, any_rank=True), indices.ravel().tolist(), dtypes, values
        op = MapOp("Stage", ordered, capacity, memory_limit, *inputs)
        await _perform(context, container, shared_name or node_name, op)

    def by_key(action: str) -> None:
        @kernel(prefix + action, outputs="dtypes")
        async def read(
            context: Context, key: Index, indices: Index, *, dtypes: tuple[DType, ...], node_name: str,
            capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
        ) -> list[AnyArray]:
            op = MapOp(action, ordered, capacity, memory_limit, _key(key), indices.ravel().tolist(), dtypes)
            return list((await _perform(context, container, shared_name or node_name, op)).values)

    @kernel(f"{prefix}UnstageNoKey", outputs="dtypes", output_names=("key", "values"))
    async def unstage_no_key(
        context: Context, indices: Index, *, dtypes: tuple[DType, ...], node_name: str,
        capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
    ) -> tuple[AnyArray, list[AnyArray]]:
        op = MapOp("UnstageNoKey", ordered, capacity, memory_limit, None, indices.ravel().tolist(), dtypes)
        result = await _perform(context, container, shared_name or node_name, op)
        return np.array(result.number, np.int64), list(result.values)

    def counting(action: str) -> None:
        @kernel(prefix + action, blocks=False)
        async def count(
            context: Context, *, node_name: str,
            capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
        ) -> AnyArray:
            op = MapOp(action, ordered, capacity, memory_limit)
            return np.array((await _perform(context, container, shared_name or node_name, op)).number, np.int32)

    @kernel(f"{prefix}Clear", blocks=False)
    async def clear(
        context: Context, *, node_name: str,
        capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
    ) -> None:
        await _perform(context, container, shared_name or node_name, MapOp("Clear", ordered, capacity, memory_limit))
    # fmt: on

    by_key("Peek")
    by_key("Unstage")
    counting("Size")
    counting("IncompleteSize")


_register("Map", ordered=False)
_register("OrderedMap", ordered=True)
