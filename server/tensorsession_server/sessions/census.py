"""Walks what a tenant holds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorsession_server.resources.registry import Resource
from tensorsession_server.sessions.tenant import Tenant


class Place(NamedTuple):
    """`owner` is the label of the session that alone can reach the resource, if one does."""

    resource: Resource
    container: str
    name: str
    owner: str


def places(tenant: Tenant) -> Iterator[Place]:
    for container, name, shared in tenant.containers:
        yield Place(shared, container, name, "")
    for session in list(tenant.sessions.values()):
        own: list[tuple[str, str, object]] = [("", "", session.private_map)]
        own += [("", name, found) for name, found in session.state.private.items()]
        if session.state.containers is not tenant.containers:
            own += session.state.containers
        for container, name, found in own:
            if isinstance(found, Resource):
                yield Place(found, container, name, session.label)
