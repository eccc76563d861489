"""The FIFO, padding FIFO, priority and random shuffle queue ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from tensorsession._protocol.dtypes import dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels import work
from tensorsession_server.kernels.arrays import INT64, require_min_rank, require_shape, sole_int, zeros
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import AnyArray, DType, Index, Shape, kernel
from tensorsession_server.kernels.stateful.joining import stacked
from tensorsession_server.kernels.stateful.references import (
    MakeHandle,
    both_forms,
    handle_makers,
    reference_to,
    resolve_either,
)
from tensorsession_server.kernels.stateful.resources import (
    lookup_or_create,
    name_from_attributes,
    name_in,
)
from tensorsession_server.memory.values import compact
from tensorsession_server.resources.elements import ENTRY_OVERHEAD, Element, rows
from tensorsession_server.resources.queue import Queue, QueueSpec
from tensorsession_server.resources.resource_name import ResourceName
from tensorsession_server.resources.shapes import compatible, describe, is_known


def _open(context: Context, spec: QueueSpec, container: str, shared_name: str, node_name: str) -> ResourceName:
    check_spec(spec)
    name = name_from_attributes(Queue, container, shared_name, node_name)
    room = context.session.containers.waiting_room
    existing = lookup_or_create(context, Queue, name, lambda account: Queue(account, room, name.name, spec)).spec
    if existing != spec:
        for field in dataclasses.fields(spec):
            has, wants = getattr(existing, field.name), getattr(spec, field.name)
            if has != wants and not _is_tolerated(field.name, existing, spec):
                raise InvalidArgument(f"{name} has {field.name} {has}, but this node asks for {wants}")
    return name


def _is_tolerated(difference: str, existing: QueueSpec, wanted: QueueSpec) -> bool:
    if difference == "shapes":
        return len(existing.shapes) == len(wanted.shapes) and all(map(compatible, existing.shapes, wanted.shapes))
    return difference == "seeds" and not any(wanted.seeds)


def check_spec(spec: QueueSpec) -> None:
    count = len(spec.component_types)
    if not count:
        raise InvalidArgument("a queue needs at least one of component_types")
    if (spec.shapes or spec.padding) and len(spec.shapes) != count:
        raise InvalidArgument(f"the queue has {count} components, but {len(spec.shapes)} shapes")
    for shape in spec.shapes:
        if shape is None or not (spec.padding or is_known(shape)):
            needed = "a known rank" if spec.padding else "to be fully known"
            raise InvalidArgument(f"this queue's shapes need {needed}, but one is {describe(shape)}")
    if spec.shuffle and (spec.min_after_dequeue < 0 or 0 <= spec.capacity <= spec.min_after_dequeue):
        raise InvalidArgument(
            f"min_after_dequeue is {spec.min_after_dequeue}, but must be 0 or more, and below the capacity "
            f"({spec.capacity})"
        )


def _register_ordered(op: str, make_handle: MakeHandle, *, padding: bool = False, priority: bool = False) -> None:
    @kernel(op)
    def ordered_queue(
        context: Context,
        *,
        node_name: str,
        component_types: tuple[DType, ...] = (),
        shapes: tuple[Shape, ...] = (),
        capacity: int = -1,
        container: str = "",
        shared_name: str = "",
    ) -> AnyArray:
        if priority:
            component_types, shapes = (INT64, *component_types), shapes and ((), *shapes)
        spec = QueueSpec(component_types, shapes, max(capacity, -1), padding=padding, priority=priority)
        return make_handle(_open(context, spec, container, shared_name, node_name))


def _register_shuffled(op: str, make_handle: MakeHandle) -> None:
    @kernel(op)
    def random_shuffle_queue(
        context: Context,
        *,
        node_name: str,
        component_types: tuple[DType, ...],
        shapes: tuple[Shape, ...] = (),
        capacity: int = -1,
        min_after_dequeue: int = 0,
        seed: int = 0,
        seed2: int = 0,
        container: str = "",
        shared_name: str = "",
    ) -> AnyArray:
        spec = QueueSpec(
            component_types,
            shapes,
            max(capacity, -1),
            shuffle=True,
            min_after_dequeue=min_after_dequeue,
            seeds=(seed, seed2),
        )
        return make_handle(_open(context, spec, container, shared_name, node_name))


for _form in handle_makers("FIFOQueue"):
    _register_ordered(*_form)
for _form in handle_makers("PaddingFIFOQueue"):
    _register_ordered(*_form, padding=True)
for _form in handle_makers("PriorityQueue"):
    _register_ordered(*_form, priority=True)
for _form in handle_makers("RandomShuffleQueue"):
    _register_shuffled(*_form)


@kernel("FakeQueue")
def as_reference(context: Context, resource: AnyArray) -> AnyArray:
    return reference_to(name_in(resource, Queue))


def _queue(context: Context, handle: AnyArray, dtypes: tuple[DType, ...], timeout_ms: int) -> Queue:
    if timeout_ms != -1:
        raise InvalidArgument("timeout_ms must be -1, as in TensorFlow; give the run a timeout instead")
    queue = resolve_either(context, handle, Queue)
    if dtypes != queue.spec.component_types:
        has, wants = (", ".join(map(dtype_name, types[:20])) for types in (queue.spec.component_types, dtypes))
        raise InvalidArgument(f"queue {quote(queue.name)} holds ({has}), but the op has ({wants})")
    return queue


def _require_shapes(queue: Queue, components: Sequence[AnyArray], leading: tuple[int, ...]) -> None:
    if queue.spec.priority:
        require_shape(components[0], leading, "the priority")
    for position, component in enumerate(components):
        shape = queue.spec.shapes[position] if queue.spec.shapes else component.shape[len(leading) :]
        assert shape is not None
        if not compatible(leading + shape, component.shape):
            raise InvalidArgument(
                f"component {position} has shape {component.shape}, but queue {quote(queue.name)} needs "
                f"{leading + shape}"
            )


@kernel(*both_forms("QueueEnqueue"))
async def enqueue(context: Context, handle: AnyArray, *components: AnyArray, timeout_ms: int = -1) -> None:
    queue = _queue(context, handle, tuple(component.dtype for component in components), timeout_ms)
    _require_shapes(queue, components, ())
    await queue.enqueue([tuple(map(compact, components))])


@kernel(*both_forms("QueueEnqueueMany"))
async def enqueue_many(context: Context, handle: AnyArray, *components: AnyArray, timeout_ms: int = -1) -> None:
    queue = _queue(context, handle, tuple(component.dtype for component in components), timeout_ms)
    require_min_rank(components[0], 1, "component 0")
    count = len(components[0])
    _require_shapes(queue, components, (count,))
    if count:
        context.session.containers.account.require(count * len(components) * ENTRY_OVERHEAD)
        await queue.enqueue(list(zip(*map(rows, components), strict=True)))


@kernel(*both_forms("QueueDequeue"), outputs="component_types")
async def dequeue(
    context: Context, handle: AnyArray, *, component_types: tuple[DType, ...], timeout_ms: int = -1
) -> list[AnyArray]:
    queue = _queue(context, handle, component_types, timeout_ms)
    taken = await queue.take(1)
    queue.commit(taken)
    return list(taken[0])


def _batch(spec: QueueSpec, elements: list[Element]) -> list[AnyArray]:
    """Stacks each component, padded with zeros to the greatest length along any axis that may vary."""
    batch = []
    for position, (dtype, shape) in enumerate(zip(spec.component_types, spec.shapes, strict=True)):
        assert shape is not None
        tensors = [element[position] for element in elements]
        if is_known(shape):
            batch.append(stacked(tensors, shape, dtype))
            continue
        sizes = [max((tensor.shape[axis] for tensor in tensors), default=size or 0) for axis, size in enumerate(shape)]
        batch.append(zeros((len(tensors), *sizes), dtype))
        for row, tensor in enumerate(tensors):
            batch[-1][row][tuple(map(slice, tensor.shape))] = tensor
    return batch


async def take_batch(context: Context, queue: Queue, count: int, *, may_be_short: bool) -> list[AnyArray]:
    if count < 0:
        raise InvalidArgument(f"cannot dequeue {count} elements")
    if not queue.spec.shapes:
        raise InvalidArgument(f"queue {quote(queue.name)} was made with no shapes, so it cannot give a batch")
    taken = await queue.take(count, may_be_short=may_be_short) if count else []
    try:
        batch = await work.compute(
            context.session.account, len(taken) * ENTRY_OVERHEAD, lambda: _batch(queue.spec, taken)
        )
    except BaseException:
        queue.give_back(taken)
        raise
    queue.commit(taken)
    return batch


def _register_dequeue_batch(op: str, may_be_short: bool) -> None:
    @kernel(*both_forms(op), outputs="component_types")
    async def dequeue_batch(
        context: Context, handle: AnyArray, n: Index, *, component_types: tuple[DType, ...], timeout_ms: int = -1
    ) -> list[AnyArray]:
        queue = _queue(context, handle, component_types, timeout_ms)
        return await take_batch(context, queue, sole_int(n, "n"), may_be_short=may_be_short)


_register_dequeue_batch("QueueDequeueMany", may_be_short=False)
_register_dequeue_batch("QueueDequeueUpTo", may_be_short=True)


@kernel(*both_forms("QueueClose"))
async def close(context: Context, handle: AnyArray, *, cancel_pending_enqueues: bool = False) -> None:
    await resolve_either(context, handle, Queue).close(cancel_pending_enqueues=cancel_pending_enqueues)


@kernel(*both_forms("QueueIsClosed"))
def is_closed(context: Context, handle: AnyArray) -> AnyArray:
    return np.array(resolve_either(context, handle, Queue).closed)


@kernel(*both_forms("QueueSize"))
def size(context: Context, handle: AnyArray) -> AnyArray:
    return np.array(resolve_either(context, handle, Queue).size(), np.int32)
