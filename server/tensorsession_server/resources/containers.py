"""What the sessions of a tenant share, by container and name."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from tensorsession._protocol.placement import DEFAULT_CONTAINER as DEFAULT_CONTAINER
from tensorsession._protocol.placement import is_colocated
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument, ResourceExhausted
from tensorsession_server.limits import Limits
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources.registry import Resource
from tensorsession_server.resources.waiting import WaitingRoom

if TYPE_CHECKING:
    from tensorsession_server.resources.shard import Shard

MAX_NAME_LENGTH = 1024
_CONTAINER_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9.\-/]*")
_RESOURCE_OVERHEAD = 2048
_MAX_OPENED = 1024


R = TypeVar("R", bound=Resource)


def check_names(container: str, shared_name: str) -> None:
    """TensorFlow's rules for the `container` and `shared_name` attributes, and a container may be in braces."""
    if container and not _CONTAINER_NAME.fullmatch(container[1:-1] if is_colocated(container) else container):
        raise InvalidArgument(
            f"container {quote(container)} may hold only letters, digits, '.', '-' and '/', with or without braces "
            "around them all",
            "INVALID_NAME",
        )
    if shared_name.startswith("_"):
        raise InvalidArgument(f"shared_name {quote(shared_name)} may not start with '_'", "INVALID_NAME")
    if max(len(container), len(shared_name)) > MAX_NAME_LENGTH:
        raise InvalidArgument(f"a container or shared_name has at most {MAX_NAME_LENGTH} characters", "INVALID_NAME")


def check_may_partition(container: str) -> None:
    if is_colocated(container):
        raise InvalidArgument(
            f"the braces keep all of container {quote(container)} on one shard, so nothing in it can be partitioned; "
            "leave out the braces or `partitioned`"
        )


class Containers:
    """Resources of different kinds may have the same name. The container "" is the default one."""

    def __init__(self, account: Account, limits: Limits) -> None:
        self.account = account
        self.waiting_room = WaitingRoom(limits.max_waiters, account)
        self.shard: Shard | None = None  # in a cluster, whose other shards have some of the maps
        # The map that each reference has meant, with settings that agree. Any new or deleted resource may change that.
        self.opened: dict[Hashable, Any] = {}
        # With a state directory: puts a resource into the log, after its container and name.
        self.make_durable: Callable[[str, str, Any], None] | None = None
        self._limit = limits.max_resources
        self._resources: dict[tuple[type, str, str], Resource] = {}

    def remember(self, reference: Hashable, resource: Resource) -> None:
        if len(self.opened) >= _MAX_OPENED:
            self.opened.clear()
        self.opened[reference] = resource

    def find(self, kind: type[R], container: str, name: str) -> R | None:
        return self._resources.get((kind, container or DEFAULT_CONTAINER, name))  # type: ignore[return-value]

    def find_or_create(self, kind: type[R], container: str, name: str, create: Callable[[], R]) -> R:
        resource = self.find(kind, container, name)
        if resource is None:
            if len(self._resources) >= self._limit:
                raise ResourceExhausted(
                    f"there are {self._limit} shared maps, variables, queues and tables already; delete some, "
                    "or raise --max-resources",
                    "RESOURCE_LIMIT",
                )
            self.account.require(_RESOURCE_OVERHEAD)
            self.opened.clear()
            resource = self._resources[kind, container or DEFAULT_CONTAINER, name] = create()
            self.account.charge(_RESOURCE_OVERHEAD, force=True)
        return resource

    def delete(self, kind: type, container: str, name: str) -> bool:
        resource = self._resources.pop((kind, container or DEFAULT_CONTAINER, name), None)
        if resource is None:
            return False
        self.account.refund(_RESOURCE_OVERHEAD)
        self.opened.clear()
        resource.destroy()
        return True

    def put_back(self, container: str, name: str, resource: Resource) -> None:
        """Undoes a `delete`, whatever the limits, and deletes what has taken the name since."""
        self.delete(type(resource), container, name)
        self._resources[type(resource), container or DEFAULT_CONTAINER, name] = resource
        self.account.charge(_RESOURCE_OVERHEAD, force=True)

    def reset(self, container: str) -> None:
        for key in [key for key in self._resources if key[1] == (container or DEFAULT_CONTAINER)]:
            self.delete(*key)

    def __iter__(self) -> Iterator[tuple[str, str, Resource]]:
        """Each resource, after its container and name."""
        return iter([(container, name, resource) for (_, container, name), resource in self._resources.items()])
