"""Which shared staging map a name means.

Through the API a name is one map, whose order is a setting. To graph ops, as in TensorFlow, the ordered and the
unordered map of a name are two, so a name can have a second map, of the order that its first has not.
"""

from __future__ import annotations

from tensorsession._text import quote
from tensorsession_server.state.containers import DEFAULT_CONTAINER, Containers, check_names
from tensorsession_server.state.staging_map import StagingMap


class SecondMap(StagingMap):
    """A kind of its own, so that it can share a name with the first."""


def find_maps(containers: Containers, container: str, name: str) -> list[StagingMap]:
    check_names(container, name)
    return [found for kind in (StagingMap, SecondMap) if (found := containers.find(kind, container, name))]


def open_map(containers: Containers, container: str, name: str, ordered: bool | None) -> StagingMap:
    first = containers.find(StagingMap, container, name) or create_map(containers, StagingMap, container, name)
    if ordered is None or first.ordered in (None, ordered):
        return first
    return containers.find(SecondMap, container, name) or first


def open_map_for_op(
    containers: Containers, container: str, name: str, ordered: bool, capacity: int, memory_limit: int
) -> StagingMap:
    """The first op to use a map fixes its limits. Those of later ops are ignored."""
    found = containers.find(StagingMap, container, name)
    kind = StagingMap if found is None or found.ordered in (None, ordered) else SecondMap
    found = containers.find(kind, container, name)
    if found is None:
        found = create_map(containers, kind, container, name)
        found.state_settings(capacity, memory_limit, ordered)
    elif found.ordered is None:  # made through the API, where it may yet be given limits
        found.state_settings(
            (capacity or None) if found.capacity is None else None,
            (memory_limit or None) if found.memory_limit is None else None,
            ordered,
        )
    return found


def create_map(containers: Containers, kind: type[StagingMap], container: str, name: str) -> StagingMap:
    check_names(container, name)
    label = f"map {quote(name)}" + ("" if container in ("", DEFAULT_CONTAINER) else f" of container {quote(container)}")
    return containers.find_or_create(
        kind, container, name, lambda: kind(label, containers.account, containers.waiting_room)
    )
