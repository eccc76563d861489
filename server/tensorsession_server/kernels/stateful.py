"""What the kernels of state share: reading small inputs, and finding the thing that a node means."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tensorsession._dtypes import Array
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.context import Context
from tensorsession_server.state.containers import Resource, check_names
from tensorsession_server.state.ledger import Account

R = TypeVar("R", bound=Resource)

_RUN_RESOURCE_OVERHEAD = 1024


def scalar_int(tensor: Array, what: str) -> int:
    if tensor.ndim:
        raise InvalidArgument(f"{what} must be a scalar, but has shape {tensor.shape}")
    return int(tensor)


def int_list(tensor: Array, what: str) -> list[int]:
    if tensor.ndim != 1:
        raise InvalidArgument(f"{what} must be a vector, but has shape {tensor.shape}")
    numbers: list[int] = tensor.tolist()
    return numbers


def for_this_run(context: Context, resource: R) -> R:
    """Destroys `resource` when the run ends. It is charged for, since a loop can make any number."""
    account = context.session.account
    account.charge(_RUN_RESOURCE_OVERHEAD)

    def end() -> None:
        account.refund(_RUN_RESOURCE_OVERHEAD)
        resource.destroy()

    context.at_exit(end)
    return resource


def shared_or_private(
    context: Context, kind: type[R], container: str, shared_name: str, node_name: str, create: Callable[[Account], R]
) -> R:
    """The resource of that name, made on first use. With no `shared_name`, the node has one of its own."""
    session = context.session
    check_names(container, shared_name)
    if shared_name:
        return session.containers.find_or_create(
            kind, container, shared_name, lambda: create(session.containers.account)
        )
    resource = session.private.get(node_name)
    if not isinstance(resource, kind):
        resource = session.private[node_name] = create(session.account)
    return resource
