"""The barrier ops."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.dtypes import STRING, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument, OutOfRange, Unimplemented
from tensorsession_server.kernels.arrays import INT64, require_min_rank, require_shape, scalar_int
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import AnyArray, DType, Index, Shape, kernel
from tensorsession_server.kernels.stateful.queues import check_spec, take_batch
from tensorsession_server.kernels.stateful.references import reference_to, resolve_either
from tensorsession_server.kernels.stateful.resources import lookup_or_create, name_from_attributes
from tensorsession_server.kernels.strings.texts import require_strings
from tensorsession_server.resources.barrier import HEAD, Barrier
from tensorsession_server.resources.elements import ENTRY_OVERHEAD, rows
from tensorsession_server.resources.queue import Queue, QueueSpec


@kernel("Barrier")
def create(
    context: Context,
    *,
    node_name: str,
    component_types: tuple[DType, ...],
    shapes: tuple[Shape, ...] = (),
    capacity: int = -1,
    container: str = "",
    shared_name: str = "",
) -> AnyArray:
    if capacity != -1:
        raise InvalidArgument("a barrier's capacity must be -1, as in TensorFlow")
    check_spec(QueueSpec(component_types, shapes, -1))
    spec = QueueSpec((INT64, STRING, *component_types), shapes and ((), (), *shapes), -1, priority=True)
    name = name_from_attributes(Barrier, container, shared_name, node_name)
    room = context.session.containers.waiting_room
    found = lookup_or_create(
        context, Barrier, name, lambda account: Barrier(account, Queue(account, room, name.name, spec))
    )
    if found.ready.spec != spec:
        raise InvalidArgument(f"{name} has other component_types or shapes than this node asks for")
    return reference_to(name)


@kernel("BarrierInsertMany")
def insert_many(context: Context, handle: AnyArray, keys: AnyArray, values: AnyArray, *, component_index: int) -> None:
    barrier = resolve_either(context, handle, Barrier)
    dtypes, shapes = barrier.ready.spec.component_types[HEAD:], barrier.ready.spec.shapes[HEAD:]
    if not 0 <= component_index < len(dtypes) or values.dtype != dtypes[component_index]:
        raise InvalidArgument(f"the barrier has no component {component_index} of {dtype_name(values.dtype)}")
    require_strings(keys, "keys")
    require_min_rank(values, 1, "values")
    require_shape(keys, values.shape[:1], "keys")
    if shapes and values.shape[1:] != shapes[component_index]:
        raise InvalidArgument(f"each value needs shape {shapes[component_index]}, but has {values.shape[1:]}")
    context.session.containers.account.require(len(keys) * len(dtypes) * ENTRY_OVERHEAD)
    barrier.insert(component_index, keys.tolist(), rows(values))


@kernel("BarrierTakeMany", outputs="component_types", output_names=("indices", "keys", "values"))
async def take_many(
    context: Context,
    handle: AnyArray,
    num_elements: Index,
    *,
    component_types: tuple[DType, ...],
    allow_small_batch: bool = False,
) -> tuple[AnyArray, AnyArray, list[AnyArray]]:
    barrier = resolve_either(context, handle, Barrier)
    ready, count = barrier.ready, scalar_int(num_elements, "num_elements")
    if component_types != ready.spec.component_types[HEAD:]:
        raise InvalidArgument(f"barrier {quote(ready.name)} has other component_types than the op")
    if not ready.spec.shapes:
        raise Unimplemented(f"barrier {quote(ready.name)} was made with no shapes, so it cannot give a batch")
    if barrier.closed:
        available = ready.size() + (0 if allow_small_batch else len(barrier.incomplete))
        count = min(count, available) if allow_small_batch else count
        if available < max(count, 1):
            raise OutOfRange(
                f"barrier {quote(ready.name)} is closed, and has only {available} elements", "QUEUE_CLOSED"
            )
    numbers, keys, *values = await take_batch(context, ready, count, may_be_short=allow_small_batch)
    return numbers, keys, values


@kernel("BarrierClose")
def close(context: Context, handle: AnyArray, *, cancel_pending_enqueues: bool = False) -> None:
    resolve_either(context, handle, Barrier).close(drop_incomplete=cancel_pending_enqueues)


@kernel("BarrierReadySize")
def ready_size(context: Context, handle: AnyArray) -> AnyArray:
    return np.array(len(resolve_either(context, handle, Barrier).ready.elements), np.int32)


@kernel("BarrierIncompleteSize")
def incomplete_size(context: Context, handle: AnyArray) -> AnyArray:
    return np.array(len(resolve_either(context, handle, Barrier).incomplete), np.int32)
