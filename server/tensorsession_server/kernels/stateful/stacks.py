"""The stack ops. A stack lives for its run."""

from __future__ import annotations

from tensorsession_server.kernels.arrays import scalar_int
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import AnyArray, DType, Index, kernel
from tensorsession_server.kernels.stateful.references import (
    both_forms,
    reference_to,
    resolve_either,
)
from tensorsession_server.kernels.stateful.resources import handle_to, lookup_or_create, name_for_this_run
from tensorsession_server.resources.resource_name import ResourceName
from tensorsession_server.resources.stack import Stack


def _new_stack(context: Context, label: str, dtype: DType, max_size: int) -> ResourceName:
    name = name_for_this_run(context, Stack, label)
    lookup_or_create(context, Stack, name, lambda account: Stack(account, label, dtype, max_size))
    return name


@kernel("StackV2")
def create(context: Context, max_size: Index, *, node_name: str, elem_type: DType, stack_name: str = "") -> AnyArray:
    return handle_to(_new_stack(context, stack_name or node_name, elem_type, scalar_int(max_size, "max_size")))


@kernel("Stack")
def create_reference(context: Context, *, node_name: str, elem_type: DType, stack_name: str = "") -> AnyArray:
    return reference_to(_new_stack(context, stack_name or node_name, elem_type, -1))


@kernel(*both_forms("StackPush"))
def push(context: Context, handle: AnyArray, elem: AnyArray) -> AnyArray:
    resolve_either(context, handle, Stack).push(elem)
    return elem


@kernel(*both_forms("StackPop"))
def pop(context: Context, handle: AnyArray, *, elem_type: DType) -> AnyArray:
    return resolve_either(context, handle, Stack).pop(elem_type)


@kernel(*both_forms("StackClose"))
def close(context: Context, handle: AnyArray) -> None:
    resolve_either(context, handle, Stack).destroy()
