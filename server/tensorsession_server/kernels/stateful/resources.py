"""What the kernels of state share: making resources, and finding the one that a handle means."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from tensorsession._protocol.dtypes import RESOURCE, Array
from tensorsession.errors import InvalidArgument, NotFound
from tensorsession_server.kernels.context import Context
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import box, unbox
from tensorsession_server.resources.containers import check_names
from tensorsession_server.resources.resource_name import ResourceName

R = TypeVar("R")

_RUN_RESOURCE_OVERHEAD = 1024
_serial_numbers = itertools.count()


def at_end_of_run(context: Context, cleanup: Callable[[], object]) -> None:
    """`context.at_exit`, charged for, since a loop can make any number of resources."""
    account = context.session.account
    account.charge(_RUN_RESOURCE_OVERHEAD)

    def end() -> None:
        account.refund(_RUN_RESOURCE_OVERHEAD)
        cleanup()

    context.at_exit(end)


def new_name(kind: type, label: str) -> ResourceName:
    return ResourceName(kind, None, f"{label} #{next(_serial_numbers)}")  # no node's name has a space


def name_for_this_run(context: Context, kind: type, label: str) -> ResourceName:
    """A new name. Whatever has it when the run ends is destroyed."""
    name = new_name(kind, label)
    at_end_of_run(context, lambda: delete(context, name))
    return name


def name_from_attributes(kind: type, container: str, shared_name: str, node_name: str) -> ResourceName:
    """With no `shared_name`, the node has a resource of its own, which ends with the session."""
    check_names(container, shared_name)
    return ResourceName(kind, container, shared_name) if shared_name else ResourceName(kind, None, node_name)


def name_in_session(kind: type, container: str, shared_name: str, node_name: str) -> ResourceName:
    """For a resource that nodes may share by name, but sessions may not."""
    name = name_from_attributes(kind, container, shared_name, node_name)
    return name if name.container is None else ResourceName(kind, None, f"{kind.__name__} {container}/{shared_name}")


def handle_to(name: ResourceName) -> Array:
    return box(name, RESOURCE)


def name_in(handle: Array, kind: type) -> ResourceName:
    name = unbox(handle, ResourceName)
    if name.kind is not kind:
        raise InvalidArgument(f"a {kind.__name__} is needed, but the handle names {name}")
    return name


def lookup(context: Context, kind: type[R], name: ResourceName) -> R | None:
    if name.container is not None:
        shared: Any = kind
        return context.session.containers.find(shared, name.container, name.name)
    resource = context.session.private.get(name.name)
    return resource if isinstance(resource, kind) else None


def lookup_or_create(context: Context, kind: type[R], name: ResourceName, create: Callable[[Account], R]) -> R:
    session = context.session
    resource = lookup(context, kind, name)
    if resource is not None:
        return resource
    if name.container is not None:
        containers: Any = session.containers
        return containers.find_or_create(kind, name.container, name.name, lambda: create(containers.account))  # type: ignore[no-any-return]
    delete(context, name)  # a node of another function may have left another kind under this name
    resource = session.private[name.name] = create(session.account)
    return resource


def resolve(context: Context, handle: Array, kind: type[R]) -> R:
    name = name_in(handle, kind)
    resource = lookup(context, kind, name)
    if resource is None:
        raise NotFound(f"{name} does not exist: it was never initialized, or has been destroyed")
    return resource


def delete(context: Context, name: ResourceName) -> bool:
    """Destroys the resource, and says whether there was one."""
    if name.container is not None:
        return context.session.containers.delete(name.kind, name.container, name.name)
    resource = context.session.private.pop(name.name, None)
    if hasattr(resource, "destroy"):
        resource.destroy()
    return resource is not None
