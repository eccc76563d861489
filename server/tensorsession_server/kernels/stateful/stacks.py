"""The stack ops. A stack lives for its run."""

from __future__ import annotations

from tensorsession_server.kernels.arrays import scalar_int
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import AnyArray, DType, Index, kernel
from tensorsession_server.kernels.stateful.resources import handle_to, lookup_or_create, name_for_this_run, resolve
from tensorsession_server.resources.stack import Stack


@kernel("StackV2")
def create(context: Context, max_size: Index, *, node_name: str, elem_type: DType, stack_name: str = "") -> AnyArray:
    label, limit = stack_name or node_name, scalar_int(max_size, "max_size")
    name = name_for_this_run(context, Stack, label)
    lookup_or_create(context, Stack, name, lambda account: Stack(account, label, elem_type, limit))
    return handle_to(name)


@kernel("StackPushV2")
def push(context: Context, handle: AnyArray, elem: AnyArray) -> AnyArray:
    resolve(context, handle, Stack).push(elem)
    return elem


@kernel("StackPopV2")
def pop(context: Context, handle: AnyArray, *, elem_type: DType) -> AnyArray:
    return resolve(context, handle, Stack).pop(elem_type)


@kernel("StackCloseV2")
def close(context: Context, handle: AnyArray) -> None:
    resolve(context, handle, Stack).destroy()
